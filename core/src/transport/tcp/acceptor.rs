//! A listening socket, and its callers until each has said a whole hello.
//!
//! Anyone can call, so a caller becomes a request only with its hello. Until then it [waits](Waiting)
//! here, and TLS's handshake runs meanwhile. So strangers hold few descriptors, and use up nothing of
//! `limits.pending_requests`.

use std::collections::VecDeque;
use std::io::{self, ErrorKind};
use std::net::SocketAddr;
use std::os::fd::{AsFd, OwnedFd};
use std::time::{Duration, Instant};

use rustix::process::{Resource, getrlimit};

use super::caller::{Caller, Waiting};
use super::channel::Channel;
use super::greeting::Greeting;
use super::socket::{Socket, SocketSet};
use super::{Setup, sys, tls};
use crate::base::{Watched, new_timer, set_timer};
use crate::config::Settings;
use crate::wire::hello::MAGIC;
use crate::wire::refusal::Refusal;
use crate::{CloseReason, Error, Result, Transport, transport};

pub(crate) const BACKLOG: usize = 4096;
/// The listening socket's key in the set. Callers are counted from the next.
const LISTENER: usize = 0;
/// Anyone can make a handshake fail, so only one in this time is logged as a warning.
const WARN_EVERY: Duration = Duration::from_secs(1);

pub(super) struct Acceptor {
    listener: Socket,
    /// From its first listener on, if that is at `tls://`.
    tls: Option<tls::Server>,
    waiting: Waiting,
    last_key: usize,
    set: SocketSet,
    /// The keys that the set last reported, and that have yet to be heard.
    ready: VecDeque<usize>,
    last_warning: Option<Instant>,
    /// Goes off at the oldest caller's deadline.
    timer: Watched<OwnedFd>,
    /// The longest `timeouts.accept` of its listeners.
    patience: Duration,
    /// Given up when descriptors run out, so that a client can at least be turned away.
    spare: Option<OwnedFd>,
    setup: Setup,
}

pub(super) fn listen_at(address: SocketAddr) -> io::Result<Socket> {
    let socket = Socket::new(address)?;
    // Or a restarted server would have to wait for its old connections' last packets.
    socket.set_reuse_address(true)?;
    if address.is_ipv6() {
        socket.set_only_v6(false)?;
    }
    socket.bind(&address.into())?;
    socket.listen(BACKLOG as i32)?;
    Ok(socket)
}

pub(super) fn listen_failure(transport: Transport, address: SocketAddr, cause: io::Error) -> Error {
    match cause.kind() {
        ErrorKind::AddrInUse => Error::AddressInUse(format!(
            "{transport}://{address} is in use; stop the server that has it, or choose another port"
        )),
        ErrorKind::AddrNotAvailable => Error::Invalid(format!(
            "{} is not an address of this host; use one that is, or 0.0.0.0",
            address.ip()
        )),
        ErrorKind::PermissionDenied if address.port() < 1024 => Error::Host(format!(
            "cannot listen at {transport}://{address}: {cause}; choose a port from 1024 on, or grant \
             CAP_NET_BIND_SERVICE"
        )),
        _ => Error::os(format_args!("listen at {transport}://{address}"), cause),
    }
}

impl Acceptor {
    /// Gives its address too, with the port that was chosen.
    pub(super) fn bind(
        setup: &Setup,
        address: SocketAddr,
        token: u64,
    ) -> Result<(Self, SocketAddr)> {
        let open = || {
            // Two that begin to listen at the same moment can each find the other in its way.
            let listener = listen_at(address).or_else(|_| listen_at(address))?;
            // The kernel keeps a silent caller to itself for a second, so a client's hello is there at the accept.
            let _ = sys::set_tcp_option(listener.as_fd(), libc::TCP_DEFER_ACCEPT, 1);
            let set = SocketSet::new(&setup.epoll, token)?;
            set.add(&listener, LISTENER)?;
            let bound = listener.local_addr()?.as_socket().unwrap_or(address);
            Ok((listener, set, bound))
        };
        let (listener, set, bound) =
            open().map_err(|cause| listen_failure(setup.transport(), address, cause))?;
        let acceptor = Self {
            listener,
            tls: None,
            waiting: Waiting::default(),
            last_key: LISTENER,
            set,
            ready: VecDeque::new(),
            last_warning: None,
            timer: new_timer(&setup.epoll, token)?,
            patience: Duration::ZERO,
            spare: sys::epoll_create().ok(),
            setup: setup.clone(),
        };
        Ok((acceptor, bound))
    }

    /// The next caller in the kernel's queue, if it has not gone again.
    fn take_caller(&mut self) -> io::Result<Option<Caller>> {
        let ((socket, address), refusal) = match self.listener.accept() {
            Ok(accepted) => (accepted, None),
            Err(cause) => match self.on_accept_failure(cause)? {
                Some(refusal) => (self.listener.accept()?, Some(refusal)),
                None => return Ok(None),
            },
        };
        let warn = |cause: &Error| tracing::warn!(%cause, "turned a client away");
        let Ok(cipher) = self.tls.as_mut().map(tls::Server::begin).transpose().inspect_err(warn)
        else {
            return Ok(None);
        };
        Ok(Some(Caller::new(Greeting::new(socket, cipher), address, self.patience, refusal)))
    }

    /// Passes the error on only if the caller is stuck in the queue. Gives a refusal if the caller can
    /// now be taken, but only to be told that.
    fn on_accept_failure(&mut self, cause: io::Error) -> io::Result<Option<Refusal>> {
        match cause.raw_os_error() {
            Some(libc::EMFILE | libc::ENFILE) if !self.waiting.is_empty() => {
                let oldest = self.waiting.pop_least_promising();
                self.make_way(oldest);
            }
            Some(libc::EMFILE | libc::ENFILE) if self.spare.take().is_some() => {
                let why = Error::os("take a client, for it is out of descriptors", cause);
                tracing::warn!(cause = %why, "turned a client away");
                return Ok(Some(Refusal::Unavailable(why.to_string())));
            }
            Some(libc::EAGAIN | libc::ECONNABORTED | libc::EINTR) => {}
            _ => return Err(cause),
        }
        Ok(None)
    }

    fn make_way(&mut self, caller: Option<Caller>) {
        self.dismiss(caller, "it heard no hello, and others were waiting");
    }

    fn dismiss(&mut self, caller: Option<Caller>, why: &str) {
        if let Some(caller) = caller {
            self.set.remove(&caller.greeting.socket);
            caller.turn_away(&Refusal::Unavailable(why.to_owned()));
        }
    }

    fn keep_waiting(&mut self, key: usize, caller: Caller) {
        if self.set.add(&*caller.greeting.socket, key).is_ok() {
            let displaced = self.waiting.insert(key, caller);
            self.make_way(displaced);
        }
    }

    /// Hears what the socket with this key has, and gives a caller that has said its hello.
    fn hear(&mut self, mut key: usize) -> io::Result<Option<Caller>> {
        let caller = if key == LISTENER {
            self.last_key += 1;
            key = self.last_key;
            self.take_caller()?
        } else {
            self.waiting.remove(key).inspect(|caller| self.set.remove(&caller.greeting.socket))
        };
        let Some(mut caller) = caller else { return Ok(None) };
        match caller.has_spoken() {
            Ok(true) if caller.hello.starts_with(&MAGIC) => match caller.refusal.take() {
                Some(refusal) => caller.turn_away(&refusal),
                None => return Ok(Some(caller)),
            },
            Ok(true) => caller.turn_away(&Refusal::NoSuchService),
            Ok(false) => self.keep_waiting(key, caller),
            Err(CloseReason::PeerLost(_)) => {
                caller.turn_away(&Refusal::Refused("the hello is too short".to_owned()))
            }
            Err(reason) => self.log_failure(caller.address, &reason),
        }
        Ok(None)
    }

    /// What an operator can mend, such as a certificate, is a warning.
    fn log_failure(&mut self, address: SocketAddr, reason: &CloseReason) {
        let is_due = self.last_warning.is_none_or(|last| last.elapsed() >= WARN_EVERY);
        if is_due && !matches!(reason, CloseReason::Protocol(_)) {
            self.last_warning = Some(Instant::now());
            tracing::warn!(target: "sidelane::tls", %address, %reason, "a TLS handshake failed");
        } else {
            tracing::debug!(target: "sidelane::tls", %address, %reason, "a TLS handshake failed");
        }
    }

    /// Each ready socket is heard once before any is heard again. Those that wait go first, or a
    /// flood of new ones would push them out unheard.
    fn next_ready(&mut self) -> Option<usize> {
        if self.ready.is_empty() {
            self.set.each_ready(|socket| match socket.key {
                LISTENER => self.ready.push_back(LISTENER),
                key => self.ready.push_front(key),
            });
        }
        self.ready.pop_front()
    }

    fn keep_deadlines(&mut self) {
        let now = Instant::now();
        while let Some((key, deadline)) = self.waiting.next_deadline() {
            if deadline > now {
                return set_timer(&self.timer, deadline - now, Duration::ZERO);
            }
            let late = self.waiting.remove(key);
            self.dismiss(late, "it heard no hello within its timeouts.accept");
        }
    }
}

impl transport::Acceptor for Acceptor {
    fn add_listener(&mut self, settings: &Settings) -> Result<()> {
        match &self.tls {
            Some(server) => server.check_agrees(settings)?,
            None if self.setup.tls.is_some() => self.tls = Some(tls::Server::new(settings)?),
            None => {}
        }
        self.patience = self.patience.max(settings.accept_timeout);
        let descriptors = getrlimit(Resource::Nofile).current.map_or(usize::MAX, |it| it as usize);
        self.waiting.allow_handshakes(settings.pending_requests.min(descriptors / 4));
        Ok(())
    }

    fn accept(&mut self, token: u64) -> Result<Option<Box<dyn transport::Channel>>> {
        let heard = self.next_ready().map_or(Ok(None), |key| self.hear(key));
        self.keep_deadlines();
        if self.spare.is_none() {
            self.spare = sys::epoll_create().ok();
        }
        let caller = heard.map_err(|cause| Error::os("accept a client", cause))?;
        self.set.report_again();
        let Some(Caller { greeting, address, hello, .. }) = caller else { return Ok(None) };
        let warn = |cause: &CloseReason| tracing::warn!(%cause, "turned a client away");
        let channel = Channel::incoming(&self.setup, (greeting, address), hello, token);
        Ok(channel.inspect_err(warn).ok().map(|channel| Box::new(channel) as _))
    }
}

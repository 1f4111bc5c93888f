//! A listening socket, and its callers until each has said a whole hello.
//!
//! Anyone can call, so a caller becomes a request only with its hello. Until then it is one of a few
//! that wait here, of which the oldest makes way for a new one. So strangers hold few descriptors,
//! and use up nothing of `limits.pending_requests`.

use std::collections::BTreeMap;
use std::io::{self, ErrorKind};
use std::net::SocketAddr;
use std::os::fd::{AsFd, OwnedFd};
use std::time::{Duration, Instant};

use super::channel::{Channel, read_up_to, refuse};
use super::socket::{Socket, SocketSet};
use super::{Setup, sys};
use crate::base::{Watched, new_timer, set_timer};
use crate::config::Settings;
use crate::wire::hello::{self, MAGIC};
use crate::wire::refusal::Refusal;
use crate::{Error, Result, transport};

pub(crate) const BACKLOG: usize = 4096;
/// A client's hello comes with its connection, so only strangers and rare delays wait at all.
const MAX_WAITING: usize = 64;
/// The listening socket's key in the set. Callers are counted from the next.
const LISTENER: usize = 0;

struct Caller {
    socket: Socket,
    address: SocketAddr,
    hello: Vec<u8>,
    deadline: Instant,
}

impl Caller {
    /// Says whether it has said all that it needs to: a hello, or the start of something else.
    fn has_spoken(&mut self) -> io::Result<bool> {
        let is_whole = read_up_to(&self.socket, &mut self.hello, hello::LEN)?;
        Ok(is_whole || self.hello.iter().zip(MAGIC).any(|(byte, ours)| *byte != ours))
    }

    fn turn_away(self, refusal: &Refusal) {
        tracing::debug!(address = %self.address, ?refusal, "turned a stranger away");
        refuse(&self.socket, refusal);
    }
}

pub(super) struct Acceptor {
    listener: Socket,
    /// By their keys in the set, so the oldest is first.
    waiting: BTreeMap<usize, Caller>,
    last_key: usize,
    set: SocketSet,
    /// Goes off at the oldest caller's deadline.
    timer: Watched<OwnedFd>,
    /// The longest `timeouts.accept` of its listeners.
    patience: Duration,
    /// Given up when descriptors run out, so that a client can at least be turned away.
    spare: Option<OwnedFd>,
    setup: Setup,
}

fn listen_at(address: SocketAddr) -> io::Result<Socket> {
    let socket = Socket::new(address)?;
    // Or a restarted server would have to wait for its old connections' last packets.
    socket.set_reuse_address(true)?;
    if address.is_ipv6() {
        socket.set_only_v6(false)?;
    }
    // The kernel keeps a silent caller to itself for a second, so a client's hello is there at the accept.
    let _ = sys::set_tcp_option(socket.as_fd(), libc::TCP_DEFER_ACCEPT, 1);
    socket.bind(&address.into())?;
    socket.listen(BACKLOG as i32)?;
    Ok(socket)
}

fn listen_failure(address: SocketAddr, cause: io::Error) -> Error {
    match cause.kind() {
        ErrorKind::AddrInUse => Error::AddressInUse(format!(
            "tcp://{address} is in use; stop the server that has it, or choose another port"
        )),
        ErrorKind::AddrNotAvailable => Error::Invalid(format!(
            "{} is not an address of this host; use one that is, or 0.0.0.0",
            address.ip()
        )),
        ErrorKind::PermissionDenied if address.port() < 1024 => Error::Host(format!(
            "cannot listen at tcp://{address}: {cause}; choose a port from 1024 on, or grant \
             CAP_NET_BIND_SERVICE"
        )),
        _ => Error::os(format_args!("listen at tcp://{address}"), cause),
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
            let set = SocketSet::new(&setup.epoll, token)?;
            set.add(&listener, LISTENER)?;
            let bound = listener.local_addr()?.as_socket().unwrap_or(address);
            Ok((listener, set, bound))
        };
        let (listener, set, bound) = open().map_err(|cause| listen_failure(address, cause))?;
        let acceptor = Self {
            listener,
            waiting: BTreeMap::new(),
            last_key: LISTENER,
            set,
            timer: new_timer(&setup.epoll, token)?,
            patience: Duration::ZERO,
            spare: sys::epoll_create().ok(),
            setup: setup.clone(),
        };
        Ok((acceptor, bound))
    }

    /// The next caller in the kernel's queue, if it has not gone again.
    fn take_caller(&mut self) -> io::Result<Option<Caller>> {
        let (socket, address) = match self.listener.accept() {
            Ok(accepted) => accepted,
            Err(cause) => return self.on_accept_failure(cause).map(|()| None),
        };
        let deadline = Instant::now() + self.patience;
        Ok(Some(Caller { socket, address, hello: Vec::new(), deadline }))
    }

    /// Passes the error on only if the caller is stuck in the queue.
    fn on_accept_failure(&mut self, cause: io::Error) -> io::Result<()> {
        match cause.raw_os_error() {
            Some(libc::EMFILE | libc::ENFILE) if !self.waiting.is_empty() => self.make_way(),
            Some(libc::EMFILE | libc::ENFILE) if self.spare.take().is_some() => {
                let why = Error::os("take a client, for it is out of descriptors", cause);
                tracing::warn!(cause = %why, "turned a client away");
                refuse(&self.listener.accept()?.0, &Refusal::Unavailable(why.to_string()));
            }
            Some(libc::EAGAIN | libc::ECONNABORTED | libc::EINTR) => {}
            _ => return Err(cause),
        }
        Ok(())
    }

    fn make_way(&mut self) {
        self.turn_oldest_away("it heard no hello, and others were waiting");
    }

    fn turn_oldest_away(&mut self, why: &str) {
        if let Some((_, caller)) = self.waiting.pop_first() {
            self.set.remove(&caller.socket);
            caller.turn_away(&Refusal::Unavailable(why.to_owned()));
        }
    }

    fn keep_waiting(&mut self, key: usize, caller: Caller) {
        if self.waiting.len() == MAX_WAITING {
            self.make_way();
        }
        if self.set.add(&caller.socket, key).is_ok() {
            self.waiting.insert(key, caller);
        }
    }

    /// Hears what the socket with this key has, and gives a caller that has said its hello.
    fn hear(&mut self, mut key: usize) -> io::Result<Option<Caller>> {
        let caller = if key == LISTENER {
            self.last_key += 1;
            key = self.last_key;
            self.take_caller()?
        } else {
            self.waiting.remove(&key).inspect(|caller| self.set.remove(&caller.socket))
        };
        let Some(mut caller) = caller else { return Ok(None) };
        match caller.has_spoken() {
            Ok(true) if caller.hello.starts_with(&MAGIC) => return Ok(Some(caller)),
            Ok(true) => caller.turn_away(&Refusal::NoSuchService),
            Ok(false) => self.keep_waiting(key, caller),
            Err(_) => caller.turn_away(&Refusal::Refused("the hello is too short".to_owned())),
        }
        Ok(None)
    }

    fn keep_deadlines(&mut self) {
        let now = Instant::now();
        while let Some((_, oldest)) = self.waiting.first_key_value() {
            if oldest.deadline > now {
                return set_timer(&self.timer, oldest.deadline - now, Duration::ZERO);
            }
            self.turn_oldest_away("it heard no hello within its timeouts.accept");
        }
    }
}

impl transport::Acceptor for Acceptor {
    fn add_listener(&mut self, settings: &Settings) -> Result<()> {
        self.patience = self.patience.max(settings.accept_timeout);
        Ok(())
    }

    fn accept(&mut self, token: u64) -> Result<Option<Box<dyn transport::Channel>>> {
        // A caller that waits goes first, or a flood of new ones would push it out unheard.
        let mut ready = None;
        self.set.each_ready(|socket| ready = ready.max(Some(socket.key)));
        let heard = ready.map_or(Ok(None), |key| self.hear(key));
        self.keep_deadlines();
        if self.spare.is_none() {
            self.spare = sys::epoll_create().ok();
        }
        let caller = heard.map_err(|cause| Error::os("accept a client", cause))?;
        self.set.report_again();
        let Some(Caller { socket, address, hello, .. }) = caller else { return Ok(None) };
        let warn = |cause: &Error| tracing::warn!(%cause, "turned a client away");
        let channel = Channel::incoming(&self.setup, (socket, address), hello, token);
        Ok(channel.inspect_err(warn).ok().map(|channel| Box::new(channel) as _))
    }
}

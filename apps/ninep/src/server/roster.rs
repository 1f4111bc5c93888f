//! The clients: who is let in, and who needs attention.

use std::collections::{BTreeSet, HashMap};
use std::net::{IpAddr, SocketAddr};
use std::time::Duration;

use rustix::io::Errno;
use sidelane::{CloseReason, ConnId, Endpoint, Error, Event, Hello, Request};

use super::extended::Extended;
use super::peer::{Link, Peer, Service};
use super::{Notify, ServerOptions};
use crate::plain::Plain;
use crate::wire::{Reply, extension};

/// Why a client is not let in.
#[derive(Clone, Copy, Debug, thiserror::Error)]
pub(crate) enum Refusal {
    #[error("this address is not in an allowed network")]
    Host,
    #[error("the server has as many clients as it allows")]
    Full,
}

impl Refusal {
    pub(crate) const ALL: [Self; 2] = [Self::Host, Self::Full];

    /// What a caller over TCP is told, in answer to its Tversion.
    pub(crate) fn reply(self) -> Reply {
        match self {
            Self::Host => Errno::ACCESS.into(),
            Self::Full => Errno::USERS.into(),
        }
    }
}

#[derive(Default)]
pub(super) struct Roster {
    pub(super) options: ServerOptions,
    pub(super) peers: HashMap<u64, Peer>,
    pub(super) serials: HashMap<ConnId, u64>,
    /// Mounts that workers are accepting.
    pub(super) arriving: usize,
    /// Those who may have something to do.
    pub(super) due: BTreeSet<u64>,
    /// Those who have lately had no room for a reply.
    pub(super) blocked: BTreeSet<u64>,
    pub(super) failed: Vec<(u64, Error)>,
}

impl Roster {
    pub(super) fn refusal(&self, host: Option<IpAddr>) -> Option<Refusal> {
        if host.is_some_and(|host| !self.options.admits(host)) {
            return Some(Refusal::Host);
        }
        let is_full = self.peers.len() + self.arriving >= self.options.max_clients;
        is_full.then_some(Refusal::Full)
    }

    pub(super) fn on_request(
        &mut self,
        lane: usize,
        endpoint: &mut Endpoint,
        request: Request,
        service: &mut Service,
        notify: &mut Notify<'_>,
    ) {
        let peer = request.peer();
        let name = match peer.credentials.as_ref().and_then(|credentials| credentials.pid) {
            Some(pid) => format!("process {pid}"),
            None => peer.address.to_string(),
        };
        let has_version = peer.data.get(extension::MAGIC.len()).is_some_and(|version| *version > 0);
        let no_version = (!has_version).then(|| "the hello has no version of the extension".into());
        let refusal = self.refusal(peer.address.ip()).map(|why| why.to_string());
        if let Some(why) = refusal.or(no_version) {
            notify(format_args!("refused {name}: {why}"));
            let _ = request.reject(1, why.as_bytes());
            return;
        }
        let transport = peer.address.transport();
        match endpoint.accept_with(request, &Hello::new().data(extension::HELLO)) {
            Ok(conn) => {
                let link = Link::Extended(Extended::new(lane, conn, transport).into());
                let serial = service.next_serial();
                self.serials.insert(conn, serial);
                self.peers.insert(serial, Peer::new(serial, name, link, extension::MSIZE));
            }
            Err(error) => notify(format_args!("refused {name}: {error}")),
        }
    }

    pub(super) fn add_mount(
        &mut self,
        serial: u64,
        from: SocketAddr,
        link: Plain,
        notify: &mut Notify<'_>,
    ) {
        let (name, link) = (format!("the mount from {from}"), Link::Plain(link));
        self.peers.insert(serial, Peer::new(serial, name, link, self.options.msize as u32));
        self.due.insert(serial);
        notify(format_args!("accepted a mount from {from}"));
    }

    pub(super) fn on_event(&mut self, event: Event<'_>, service: &Service) {
        match event {
            Event::Message(message) => self.with(message.conn(), |link| link.on_message(&message)),
            Event::Window { window, header, .. } => {
                self.with(window.conn(), |link| link.on_window(window, header))
            }
            Event::Done { conn, result, .. } => {
                self.with(conn, |link| result.map(|outcome| link.on_done(outcome, service)));
            }
            Event::Writable { conn, .. } => self.with(conn, |_| Ok(())),
            Event::Closed { conn, reason, .. } => {
                self.with(conn, |_| Err(Error::Disconnected(reason.into())))
            }
            Event::PoolReady => self.due.extend(self.serials.values()),
            _ => {}
        }
    }

    /// Fails those who have been blocked for too long, and gives the time until the next could be.
    pub(super) fn check_blocked(&mut self, patience: Duration) -> Option<Duration> {
        let waited = |serial: &u64| Some(self.peers.get(serial)?.blocked_since?.elapsed());
        self.blocked.retain(|serial| waited(serial).is_some());
        for serial in self.blocked.iter().filter(|serial| waited(serial) >= Some(patience)) {
            let reason = CloseReason::TimedOut("it takes no replies");
            self.failed.push((*serial, Error::Disconnected(reason.into())));
        }
        self.blocked.iter().filter_map(waited).max().map(|longest| patience.saturating_sub(longest))
    }

    fn with(&mut self, conn: ConnId, act: impl FnOnce(&mut Extended) -> Result<(), Error>) {
        let Some(&serial) = self.serials.get(&conn) else { return };
        if let Some(Peer { link: Link::Extended(link), .. }) = self.peers.get_mut(&serial) {
            self.due.insert(serial);
            if let Err(error) = act(link) {
                self.serials.remove(&conn);
                self.failed.push((serial, error));
            }
        }
    }
}

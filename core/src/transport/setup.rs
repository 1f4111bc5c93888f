//! The contract's first part: making connections. All of it runs on the control thread, and none
//! of it may wait for a peer.
//!
//! ```text
//! client                                       server
//! Setup::dial                                  Acceptor::accept
//! Step::Reached  -> Channel::request    ---->  Step::Hello    -> Channel::accept or refuse
//! Step::Accepted -> Channel::open       <--->  Step::Accepted -> Channel::open
//! ```

use std::any::Any;
use std::io;
use std::net::SocketAddr;
use std::path::PathBuf;
use std::sync::Arc;

use super::{AnyLink, Local};
use crate::config::Settings;
use crate::wire::WindowKey;
use crate::wire::hello::{HelloPacket, Purpose, VERSION};
use crate::wire::refusal::Refusal;
use crate::{Certificate, CloseReason, ConnId, Credentials, Result, Window};

pub(super) const LEFT_EARLY: CloseReason = CloseReason::PeerLost(
    "it left while connecting; it may speak another protocol, so check the address",
);

/// One of the places that an address comes to on this host.
#[derive(Clone, PartialEq, Eq)]
pub(crate) enum Target {
    Socket(PathBuf),
    Ip(SocketAddr),
    /// A place on this host that has only a random name, and serves one `auto://` meeting.
    Invitation(u64),
}

/// A transport's state for the whole process.
///
/// What it makes is known by a token. It registers its descriptors under that token with the
/// control thread's epoll set, or else gives the token from [`next_ready`](Self::next_ready).
pub(crate) trait Setup {
    /// Fails if this host cannot use the transport at all, which is said before any name is looked up.
    fn check_host(&self) -> Result<()> {
        Ok(())
    }

    /// Puts the chosen port in a `target` whose port is 0.
    fn listen(&mut self, target: &mut Target, token: u64) -> Result<Box<dyn Acceptor>>;

    /// `host` is what the address said, before it came to `target`.
    fn dial(
        &mut self,
        target: &Target,
        host: Option<&str>,
        settings: &Settings,
        token: u64,
    ) -> Result<Box<dyn Channel>, CloseReason>;

    /// Where a meeting's server listens for its client, given the token's name and the server's address.
    fn invitation(&self, _name: u64, server: SocketAddr) -> Target {
        Target::Ip(server)
    }

    /// For a transport whose events all come through one descriptor: whose the next one is.
    fn next_ready(&mut self) -> Option<u64> {
        None
    }

    /// Takes back what it holds open of a window for this endpoint's peers.
    fn withdraw(&mut self, _endpoint: &Local, _window: &Window) {}

    /// Frees what it keeps for an endpoint that has gone.
    fn detach(&mut self, _endpoint: &Local) {}
}

/// Listens at one target.
pub(crate) trait Acceptor {
    /// Hears of each listener that shares it.
    fn add_listener(&mut self, _settings: &Settings) -> Result<()> {
        Ok(())
    }

    /// The next client, whose channel gets `token`. After an error it is asked again later.
    fn accept(&mut self, token: u64) -> Result<Option<Box<dyn Channel>>>;
}

/// One connection's handshake. Once it is open, the channel only watches for the peer's loss.
pub(crate) trait Channel: Any {
    /// Takes the next step, if there is one. It is called at first and whenever its token is ready.
    fn advance(&mut self) -> Result<Option<Step>, CloseReason>;

    /// Sends a client's hello.
    fn request(&mut self, offer: &Offer, service: [u8; 6]) -> Result<(), CloseReason>;

    /// Answers a client's hello with ours.
    fn accept(&mut self, offer: &Offer, theirs: HelloPacket) -> Result<(), CloseReason>;

    fn refuse(&mut self, refusal: &Refusal);

    /// Makes the link. `answer` came with [`Step::Accepted`].
    fn open(&mut self, offer: &Offer, answer: &[u8]) -> Result<Opened, CloseReason>;

    /// The endpoint has been sent the link, and so can be sent what concerns it. Until then, an open
    /// channel reports only the peer's loss.
    fn on_handed_over(&mut self, _offer: &Offer) {}

    /// Sends up to 255 bytes, which come as a [`Step::Note`], between a meeting's hello and its end.
    fn send_note(&mut self, _note: &[u8]) -> Result<(), CloseReason> {
        Err(CloseReason::Protocol("this transport holds no meetings"))
    }

    /// Where the peer has reached this host, on a transport that holds meetings.
    fn local_address(&self) -> io::Result<SocketAddr> {
        Err(io::ErrorKind::Unsupported.into())
    }

    /// Known if the peer is on another host, or could be.
    fn peer_address(&self) -> Option<SocketAddr> {
        None
    }

    /// Known if it is open, and on an RDMA device.
    fn port(&self) -> Option<Port> {
        None
    }

    /// Known if this host's kernel vouches for the peer.
    fn credentials(&self) -> Option<&Credentials> {
        None
    }

    /// Known if TLS vouches for the peer.
    fn certificate(&self) -> Option<Arc<Certificate>> {
        None
    }

    /// Over TLS, until it is open: a secret that only its two sides have, for each label another.
    fn shared_secret(&self, _label: &[u8]) -> Option<[u8; 32]> {
        None
    }
}

/// The port of an RDMA device that a connection goes through. Sizes are in bytes.
pub(crate) struct Port {
    pub(crate) device: String,
    pub(crate) number: u8,
    pub(crate) mtu: usize,
    pub(crate) path_mtu: Option<usize>,
    pub(crate) inline: usize,
    pub(crate) has_atomics: bool,
}

pub(crate) enum Step {
    /// A client can send its hello.
    Reached,
    /// A client's hello has arrived.
    Hello(Vec<u8>),
    /// Both sides have agreed. A client gets the server's hello.
    Accepted(Vec<u8>),
    Refused(Refusal),
    Note(Vec<u8>),
}

/// What this side brings to a connection. It belongs to no transport, so an attempt that fails on
/// one can go on with another.
pub(crate) struct Offer {
    pub(crate) local: Arc<Local>,
    pub(crate) conn: ConnId,
    pub(crate) data: Vec<u8>,
    pub(crate) window: Option<Window>,
    /// That of the next hello.
    pub(crate) purpose: Purpose,
}

/// Kept out of the largest message, for the endpoint's own use of its pool.
const POOL_MARGIN: usize = 128 << 10;

impl Offer {
    /// The longest message that this side takes if each has to land in its own pool.
    pub(super) fn max_pooled_message(&self) -> usize {
        self.local.settings.max_message.min(self.local.pool.size() - POOL_MARGIN)
    }

    /// Our hello, to which each transport adds its own depth and keys. A server has the client's.
    pub(super) fn hello(&self, service: [u8; 6], theirs: Option<&HelloPacket>) -> HelloPacket {
        HelloPacket {
            version: theirs.map_or(VERSION, |theirs| theirs.version.min(VERSION)),
            purpose: self.purpose,
            refuses_reads: false,
            adapts: false,
            starts_deep: false,
            small_message: self.local.settings.small_message,
            depth: 0,
            max_message: self.local.settings.max_message,
            service,
            window: self
                .window
                .as_ref()
                .map(|window| WindowKey::first(window.size(), window.rights())),
            data: self.data.clone(),
        }
    }
}

pub(crate) struct Opened {
    pub(crate) link: AnyLink,
    pub(crate) terms: Terms,
    pub(crate) theirs: HelloPacket,
}

/// What two hellos come to.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Terms {
    pub(crate) version: u8,
    pub(crate) small_message: usize,
    /// The longest message that can arrive in a frame, where the transport at times copies more.
    pub(crate) max_copied: usize,
    pub(crate) max_send: usize,
    pub(crate) max_receive: usize,
    pub(crate) can_lend: bool,
    pub(crate) can_read: bool,
}

impl Terms {
    pub(super) fn between(ours: &HelloPacket, theirs: &HelloPacket) -> Self {
        let small_message = ours.small_message.min(theirs.small_message);
        Self {
            version: ours.version.min(theirs.version),
            small_message,
            max_copied: small_message,
            max_send: theirs.max_message,
            max_receive: ours.max_message,
            can_lend: !ours.refuses_reads,
            can_read: !theirs.refuses_reads,
        }
    }
}

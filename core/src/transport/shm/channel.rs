//! The handshake over a Unix socket, and the packets that follow it.
//!
//! The client sends its hello. The server refuses, or accepts with its hello and its descriptors,
//! and the client confirms with its own. So no memory is opened to anyone before the accept.

use std::mem::replace;
use std::os::fd::{AsFd, OwnedFd};
use std::sync::Arc;

use rustix::event::epoll::EventFlags;
use rustix::io::Errno;
use sidelane_mempool::{Access, Mapping};

use super::half::{Prepared, announced, prepare, takes_knocks, their_segment};
use super::layout;
use super::loans::PeerPool;
use super::socket::{ACCEPT, CONFIRM, Doorbells, FAREWELL, REFUSE, RING, Received, Socket, WINDOW};
use super::{Import, Link, Setup};
use crate::base::{Tally, Watched};
use crate::memory::PoolId;
use crate::transport::knocks::Knocker;
use crate::transport::setup::LEFT_EARLY;
use crate::transport::{self, AnyLink, Local, Offer, OneSided as _, Opened, Pollers, Step};
use crate::wire::WindowKey;
use crate::wire::frame::Grant;
use crate::wire::hello::HelloPacket;
use crate::wire::refusal::Refusal;
use crate::{CloseReason, ConnId, Credentials, Error, Rights, Window};

/// Windows mapped for one connection, including those that its endpoint has yet to hear of.
const MAX_IMPORTS: usize = 4096;

enum State {
    Connected,
    AwaitingHello,
    Deciding,
    AwaitingAnswer(HelloPacket),
    AwaitingConfirm(Box<Prepared>),
    /// The endpoint has yet to get the link, so the peer's windows must stay in the socket.
    Held {
        is_muted: bool,
    },
    Open,
    /// It has been reported as failed, and only its hang-up is still of interest.
    Failed,
}

pub(super) struct Channel {
    socket: Watched<Socket>,
    credentials: Credentials,
    state: State,
    /// The descriptors that came with the peer's accept or confirm.
    files: Vec<OwnedFd>,
    /// A window that the peer has been given before the connection is open.
    exposed: Option<Window>,
    /// Whom to tell of the peer's windows and its hang-up, once it is open.
    link: Option<(Arc<Local>, ConnId)>,
    imports: Tally,
    setup: Setup,
}

impl Channel {
    pub(super) fn incoming(setup: &Setup, socket: Socket, token: u64) -> Result<Self, Error> {
        let socket = Arc::new(socket);
        let watch = || {
            let watched = Watched::new(&setup.epoll, socket.clone(), token, EventFlags::IN);
            let watched = watched.map_err(|cause| Error::os("watch a socket", cause))?;
            Ok((Credentials::of_peer(socket.as_fd())?, watched))
        };
        let tell_peer = |error: &Error| socket.refuse(&Refusal::Unavailable(error.to_string()));
        let (credentials, socket) = watch().inspect_err(tell_peer)?;
        let ((files, exposed, link, imports), setup) = (Default::default(), setup.clone());
        Ok(Self {
            socket,
            credentials,
            state: State::AwaitingHello,
            files,
            exposed,
            link,
            imports,
            setup,
        })
    }

    pub(super) fn outgoing(setup: &Setup, socket: Socket, token: u64) -> Result<Self, Error> {
        let mut channel = Self::incoming(setup, socket, token)?;
        channel.state = State::Connected;
        Ok(channel)
    }

    fn on_worker(&self, errand: impl FnOnce(&mut Pollers, Option<&mut Link>) + Send + 'static) {
        self.link.as_ref().inspect(|(local, conn)| local.on_worker(*conn, errand));
    }

    fn read(&mut self) -> Result<Option<Step>, CloseReason> {
        let received = match self.state {
            State::Connected => return Ok(Some(Step::Reached)),
            State::Failed | State::Held { .. } if self.socket.has_hung_up() => Received::HangUp,
            State::Held { .. } => {
                self.state = State::Held { is_muted: true };
                self.socket.watch_only(EventFlags::RDHUP);
                Received::Nothing
            }
            State::Failed => Received::Nothing,
            _ => self.socket.receive()?,
        };
        match received {
            Received::Packet(bytes, files) => self.on_packet(bytes, files),
            Received::Nothing => Ok(None),
            Received::HangUp if self.link.is_none() => Err(LEFT_EARLY),
            Received::HangUp => {
                self.socket.unwatch();
                self.on_worker(|_, link| link.into_iter().for_each(Link::note_hang_up));
                Err(CloseReason::PeerLost("it died or aborted the connection"))
            }
        }
    }

    fn on_packet(
        &mut self,
        bytes: Vec<u8>,
        files: Vec<OwnedFd>,
    ) -> Result<Option<Step>, CloseReason> {
        match (&self.state, &bytes[..]) {
            (State::AwaitingHello, _) => {
                self.state = State::Deciding;
                Ok(Some(Step::Hello(bytes)))
            }
            (State::AwaitingAnswer(_), [REFUSE, refusal @ ..]) => {
                Ok(Some(Step::Refused(Refusal::decode(refusal))))
            }
            (State::AwaitingAnswer(_), [ACCEPT, ..]) | (State::AwaitingConfirm(_), [CONFIRM]) => {
                self.files = files;
                Ok(Some(Step::Accepted(bytes[1..].to_vec())))
            }
            (State::Open, &[WINDOW, slot, rights, a, b, c, d])
                if usize::from(slot) < WindowKey::SLOTS
                    && files.len() <= 1
                    && self.imports.count() < MAX_IMPORTS =>
            {
                let shipped = u32::from_le_bytes([a, b, c, d]);
                let import =
                    self.import(files.first(), slot, Rights::from_bits(rights), shipped)?;
                self.on_worker(|pollers, link| pollers.shm.import(link, import));
                Ok(None)
            }
            (State::Open, &[RING, depth])
                if files.len() == 1 && self.imports.count() < MAX_IMPORTS =>
            {
                let (mapping, counted) = (map(&files[0], Access::Read)?, self.imports.ticket());
                self.on_worker(move |pollers, link| {
                    pollers.shm.import_ring(link, mapping, depth);
                    drop(counted);
                });
                Ok(None)
            }
            (State::Open, [REFUSE, refusal @ ..]) => Err(Refusal::decode(refusal)
                .into_reason()
                .unwrap_or(CloseReason::Protocol("a redirect came after the accept"))),
            (_, [FAREWELL]) => Err(CloseReason::PeerLost("it aborted the connection")),
            _ => Err(CloseReason::Protocol("an unexpected packet came on the socket")),
        }
    }

    fn import(
        &self,
        file: Option<&OwnedFd>,
        slot: u8,
        rights: Rights,
        shipped: u32,
    ) -> Result<Import, CloseReason> {
        Ok(Import {
            slot,
            shipped,
            mapping: file.map(|file| map(file, rights.access())).transpose()?.map(Arc::new),
            _counted: self.imports.ticket(),
        })
    }

    /// Tells a client why the server has failed. It takes itself for connected, and would
    /// otherwise see only a hang-up.
    fn explain_to_client(&self, reason: &CloseReason) {
        if let CloseReason::Failed(error) = reason {
            self.socket.refuse(&Refusal::Unavailable(error.to_string()));
        }
    }

    fn pass(
        &self,
        packet: &[u8],
        offer: &Offer,
        files: &[Arc<OwnedFd>],
    ) -> Result<(), CloseReason> {
        offer.local.admit_mapping(&self.credentials)?;
        let files = Vec::from_iter(files.iter().map(AsFd::as_fd));
        self.socket.send(packet, &files).map_err(|cause| match cause {
            Errno::PIPE | Errno::CONNRESET => LEFT_EARLY,
            _ => Error::os("pass memory to the peer", cause).into(),
        })
    }

    /// Maps and checks the peer's half.
    fn join(&mut self, offer: &Offer, prepared: Prepared) -> Result<Opened, CloseReason> {
        let Prepared { half, doorbell, terms, theirs } = prepared;
        let mut files = std::mem::take(&mut self.files).into_iter();
        let mut next =
            || files.next().ok_or(CloseReason::Protocol("the peer passed too few descriptors"));
        let segment = their_segment(map(&next()?, Access::Read)?, &theirs, &terms)?;
        let pool = next()?;
        let (id, socket) = (PoolId::of(&pool)?, self.socket.share());
        let pool = PeerPool {
            mapping: self.setup.map_pool(&pool, id)?,
            id,
            socket,
            released: Default::default(),
        };
        let [slot, first_ring] =
            [layout::SLOT, layout::FIRST_RING].map(|at| announced(&segment, at, &terms));
        let mut link = Link::new(half, segment, Doorbells::new(doorbell, next()?)?, pool, offer);
        if let Some(key) = theirs.window {
            link.import(self.import(Some(&next()?), key.slot, key.rights, key.generation)?);
            link.take_grant(&Grant { key, shipped: key.generation })
                .map_err(CloseReason::Protocol)?;
        }
        if let Some(slot) = slot {
            let file = next()?;
            if takes_knocks(&offer.local, &terms) {
                let knocker = Knocker::new(self.setup.map_knocks(&file)?, slot - 1);
                link.use_knocks(
                    knocker.ok_or(CloseReason::Protocol("the peer's memory is too short"))?,
                );
            }
        }
        if let Some(depth) = first_ring {
            link.begin_in_their_ring(map(&next()?, Access::Read)?, depth)
                .map_err(CloseReason::Protocol)?;
        }
        Ok(Opened { link: AnyLink::Shm(link), terms, theirs })
    }
}

impl transport::Channel for Channel {
    fn advance(&mut self) -> Result<Option<Step>, CloseReason> {
        self.read().inspect_err(|reason| {
            if let State::AwaitingConfirm(_) = replace(&mut self.state, State::Failed) {
                self.explain_to_client(reason);
            }
            // The peer may be alive and reading our loans, so its hang-up must still be seen.
            self.socket.watch_only(EventFlags::RDHUP);
        })
    }

    fn request(&mut self, offer: &Offer, service: [u8; 6]) -> Result<(), CloseReason> {
        offer.window.as_ref().map_or(Ok(()), Window::check_shareable)?;
        let ours = hello(offer, service, None);
        match self.socket.send(&ours.encode(), &[]) {
            // If the server has already hung up, its reason is waiting to be read.
            Ok(()) | Err(Errno::PIPE | Errno::CONNRESET) => {
                self.state = State::AwaitingAnswer(ours)
            }
            Err(cause) => return Err(Error::os("send the hello", cause).into()),
        }
        Ok(())
    }

    fn accept(&mut self, offer: &Offer, theirs: HelloPacket) -> Result<(), CloseReason> {
        let ours = hello(offer, theirs.service, Some(&theirs));
        let (prepared, files) = prepare(offer, &ours, theirs)?;
        self.pass(&[&[ACCEPT], &ours.encode()[..]].concat(), offer, &files)?;
        (self.state, self.exposed) =
            (State::AwaitingConfirm(Box::new(prepared)), offer.window.clone());
        Ok(())
    }

    fn refuse(&mut self, refusal: &Refusal) {
        self.socket.refuse(refusal);
    }

    fn open(&mut self, offer: &Offer, answer: &[u8]) -> Result<Opened, CloseReason> {
        let opened = match replace(&mut self.state, State::Held { is_muted: false }) {
            State::AwaitingAnswer(ours) => {
                let theirs = HelloPacket::decode_accept(answer).map_err(CloseReason::Protocol)?;
                let (prepared, files) = prepare(offer, &ours, theirs)?;
                // Confirm last: once the server has our memory, it may start to use it.
                let opened = self.join(offer, prepared)?;
                self.pass(&[CONFIRM], offer, &files)?;
                opened
            }
            State::AwaitingConfirm(prepared) => {
                self.join(offer, *prepared).inspect_err(|reason| self.explain_to_client(reason))?
            }
            _ => unreachable!("only those two states are accepted"),
        };
        self.exposed.clone_from(&offer.window);
        Ok(opened)
    }

    fn on_handed_over(&mut self, offer: &Offer) {
        if let State::Held { is_muted: true } = replace(&mut self.state, State::Open) {
            self.socket.watch_only(EventFlags::IN);
        }
        (self.exposed, self.link) = (None, Some((offer.local.clone(), offer.conn)));
    }

    fn credentials(&self) -> Option<&Credentials> {
        Some(&self.credentials)
    }
}

impl Drop for Channel {
    /// With no link, nothing can tell any more whether that peer is writing to the window.
    fn drop(&mut self) {
        self.exposed.iter().for_each(Window::note_exposure);
    }
}

fn hello(offer: &Offer, service: [u8; 6], theirs: Option<&HelloPacket>) -> HelloPacket {
    let ring = offer.local.settings.ring_for(offer.conn.index());
    let mut hello = HelloPacket { depth: ring.ilog2() as u8, ..offer.hello(service, theirs) };
    if offer.local.settings.copy_received {
        hello.max_message = offer.max_pooled_message();
    }
    hello
}

pub(super) fn map(file: &OwnedFd, access: Access) -> Result<Mapping, CloseReason> {
    Mapping::open(file.as_fd(), access).map_err(|error| match error {
        sidelane_mempool::Error::Unsealed => {
            CloseReason::Protocol("the peer's memory is empty or unsealed")
        }
        other => Error::from(other).into(),
    })
}

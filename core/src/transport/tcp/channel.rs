//! The handshake. Each side reads exactly what it awaits, so all that follows is left to the link.
//!
//! ```text
//! client   | hello, 56 bytes |                                                 | 3 |
//! server                       | 1 accept, 2 refuse | length | hello or refusal |
//! ```

use std::io::{self, ErrorKind};
use std::mem::replace;
use std::net::SocketAddr;
use std::sync::Arc;

use rustix::event::epoll::EventFlags;

use super::socket::Socket;
use super::sys::{Sink, Source};
use super::{Link, Setup, liveness};
use crate::base::Watched;
use crate::memory::CPU_ATOMICS;
use crate::transport::setup::LEFT_EARLY;
use crate::transport::{self, AnyLink, Offer, Opened, Step, Terms};
use crate::wire::hello::{HelloPacket, MAGIC};
use crate::wire::refusal::Refusal;
use crate::{CloseReason, Error};

const ACCEPT: u8 = 1;
const REFUSE: u8 = 2;
const CONFIRM: u8 = 3;

const FOREIGN: CloseReason = CloseReason::Protocol("the server is not Sidelane's; check the port");

enum State {
    Connecting,
    /// The acceptor has read this hello.
    Greeted(Vec<u8>),
    Deciding,
    AwaitingAnswer(HelloPacket),
    /// With our hello and theirs.
    AwaitingConfirm(Box<[HelloPacket; 2]>),
    /// The link has the socket, and finds out by itself if the peer is lost.
    Open,
}

pub(super) struct Channel {
    socket: Watched<Socket>,
    peer: SocketAddr,
    state: State,
    /// What has come of the server's answer.
    answer: Vec<u8>,
    setup: Setup,
}

/// Reads on until `bytes` are `len` long, and says whether they are.
pub(super) fn read_up_to(socket: &Socket, bytes: &mut Vec<u8>, len: usize) -> io::Result<bool> {
    let mut more = vec![0; len.saturating_sub(bytes.len())];
    if !more.is_empty() {
        let read = socket.receive(&mut [Sink::bytes(&mut more)])?;
        bytes.extend(&more[..read]);
    }
    Ok(bytes.len() >= len)
}

/// A new socket has room for the whole handshake.
fn write(socket: &Socket, bytes: &[u8]) -> Result<(), CloseReason> {
    match socket.send(&[Source::bytes(bytes)]) {
        Ok(written) if written == bytes.len() => Ok(()),
        Ok(_) => Err(Error::os("send the handshake", ErrorKind::OutOfMemory).into()),
        Err(_) => Err(LEFT_EARLY),
    }
}

fn answer(socket: &Socket, kind: u8, bytes: &[u8]) -> Result<(), CloseReason> {
    write(socket, &[&[kind, bytes.len() as u8], bytes].concat())
}

pub(super) fn refuse(socket: &Socket, refusal: &Refusal) {
    let _ = answer(socket, REFUSE, &refusal.encode());
}

fn connect_failure(peer: SocketAddr, cause: io::Error) -> CloseReason {
    use ErrorKind::*;
    let unreachable =
        |remedy| CloseReason::Unreachable(format!("cannot reach {peer}: {cause}; {remedy}"));
    match cause.kind() {
        ConnectionRefused => CloseReason::NoListener,
        ConnectionReset | BrokenPipe => LEFT_EARLY,
        AddrNotAvailable => {
            unreachable("check this host's addresses, and net.ipv4.ip_local_port_range")
        }
        _ => unreachable("check the address, the route and the firewall"),
    }
}

impl Channel {
    pub(super) fn outgoing(
        setup: &Setup,
        peer: SocketAddr,
        token: u64,
    ) -> Result<Self, CloseReason> {
        let socket = Socket::new(peer).map_err(|cause| match cause.raw_os_error() {
            Some(libc::EAFNOSUPPORT) => connect_failure(peer, cause),
            _ => Error::os("create a socket", cause).into(),
        })?;
        match socket.connect(&peer.into()) {
            Err(cause) if cause.raw_os_error() != Some(libc::EINPROGRESS) => {
                Err(connect_failure(peer, cause))
            }
            _ => Ok(Self::new(setup, (Arc::new(socket), peer), token, State::Connecting)?),
        }
    }

    pub(super) fn incoming(
        setup: &Setup,
        (socket, peer): (Socket, SocketAddr),
        hello: Vec<u8>,
        token: u64,
    ) -> Result<Self, Error> {
        let socket = Arc::new(socket);
        Self::new(setup, (socket.clone(), peer), token, State::Greeted(hello))
            .inspect_err(|error| refuse(&socket, &Refusal::Unavailable(error.to_string())))
    }

    fn new(
        setup: &Setup,
        (socket, peer): (Arc<Socket>, SocketAddr),
        token: u64,
        state: State,
    ) -> Result<Self, Error> {
        socket.tune_for_latency().map_err(|cause| Error::os("set up a socket", cause))?;
        let events = if let State::Connecting = state { EventFlags::OUT } else { EventFlags::IN };
        let socket = Watched::new(&setup.epoll, socket, token, events)
            .map_err(|cause| Error::os("watch a socket", cause))?;
        Ok(Self { socket, peer, state, answer: Vec::new(), setup: setup.clone() })
    }

    fn check_connected(&mut self) -> Result<Option<Step>, CloseReason> {
        if let Some(cause) = self.socket.take_error().unwrap_or_else(Some) {
            return Err(connect_failure(self.peer, cause));
        }
        let Ok(peer) = self.socket.peer_addr() else { return Ok(None) };
        // A socket that is given the very port that it dials connects to itself.
        if self.socket.local_addr().is_ok_and(|ours| ours == peer) {
            return Err(CloseReason::NoListener);
        }
        self.socket.watch_only(EventFlags::IN);
        Ok(Some(Step::Reached))
    }

    fn has_read(&mut self, len: usize) -> Result<bool, CloseReason> {
        read_up_to(&self.socket, &mut self.answer, len).map_err(|_| LEFT_EARLY)
    }

    fn read_answer(&mut self) -> Result<Option<Step>, CloseReason> {
        if !self.has_read(2 + MAGIC.len())? {
            return Ok(None);
        } else if !matches!(self.answer[0], ACCEPT | REFUSE)
            || !self.answer[2..].starts_with(&MAGIC)
        {
            return Err(FOREIGN);
        }
        Ok(self.has_read(2 + usize::from(self.answer[1]))?.then(|| match self.answer[0] {
            ACCEPT => Step::Accepted(self.answer[2..].to_vec()),
            _ => Step::Refused(Refusal::decode(&self.answer[2..])),
        }))
    }

    /// Our hello. What is likely to fail on this side is done here, while the peer can still be told why.
    fn prepare(
        &self,
        offer: &Offer,
        service: [u8; 6],
        theirs: Option<&HelloPacket>,
    ) -> Result<HelloPacket, Error> {
        let settings = &offer.local.settings;
        offer.window.as_ref().map_or(Ok(()), |window| window.claim_atomics(CPU_ATOMICS))?;
        self.setup.set_of(&offer.local)?;
        liveness::keep_alive(&self.socket, settings.tcp_timeout)
            .map_err(|cause| Error::os("turn on a socket's keep-alive", cause))?;
        Ok(HelloPacket {
            depth: settings.ring_for(offer.conn.index()).ilog2() as u8,
            max_message: offer.max_pooled_message(),
            ..offer.hello(service, theirs)
        })
    }

    fn join(&self, offer: &Offer, [ours, theirs]: [HelloPacket; 2]) -> Result<Opened, CloseReason> {
        let (terms, ring) = (Terms::between(&ours, &theirs), 1 << ours.depth.min(theirs.depth));
        if ring < (4 * terms.small_message).max(4096) {
            return Err(CloseReason::Protocol("the peer's ring is too short"));
        }
        let set = self.setup.set_of(&offer.local)?;
        let mut link = Link::new((self.socket.share(), set), offer, ring, terms)?;
        if theirs.window.is_some() {
            link.expect_operations();
        }
        Ok(Opened { link: AnyLink::Tcp(Box::new(link)), terms, theirs })
    }
}

impl transport::Channel for Channel {
    fn advance(&mut self) -> Result<Option<Step>, CloseReason> {
        match &mut self.state {
            State::Connecting => self.check_connected(),
            State::Greeted(hello) => {
                let hello = std::mem::take(hello);
                self.state = State::Deciding;
                Ok(Some(Step::Hello(hello)))
            }
            State::AwaitingAnswer(_) => self.read_answer(),
            State::Open => Ok(None),
            State::Deciding | State::AwaitingConfirm(_) => match (self.has_read(1)?, &self.state) {
                (false, _) => Ok(None),
                (true, State::AwaitingConfirm(_)) if self.answer == [CONFIRM] => {
                    Ok(Some(Step::Accepted(Vec::new())))
                }
                _ => Err(CloseReason::Protocol("the client sent something out of turn")),
            },
        }
    }

    fn request(&mut self, offer: &Offer, service: [u8; 6]) -> Result<(), CloseReason> {
        let ours = self.prepare(offer, service, None)?;
        let hello = ours.encode();
        self.state = State::AwaitingAnswer(ours);
        // If the server has already hung up, its reason is waiting to be read.
        write(&self.socket, &hello).or_else(|why| if why == LEFT_EARLY { Ok(()) } else { Err(why) })
    }

    fn accept(&mut self, offer: &Offer, theirs: HelloPacket) -> Result<(), CloseReason> {
        let ours = self.prepare(offer, theirs.service, Some(&theirs))?;
        answer(&self.socket, ACCEPT, &ours.encode())?;
        self.state = State::AwaitingConfirm(Box::new([ours, theirs]));
        Ok(())
    }

    fn refuse(&self, refusal: &Refusal) {
        refuse(&self.socket, refusal);
    }

    fn open(&mut self, offer: &Offer, answer: &[u8]) -> Result<Opened, CloseReason> {
        self.socket.unwatch();
        match replace(&mut self.state, State::Open) {
            State::AwaitingConfirm(hellos) => self.join(offer, *hellos),
            State::AwaitingAnswer(ours) => {
                let theirs = HelloPacket::decode_accept(answer).map_err(CloseReason::Protocol)?;
                let opened = self.join(offer, [ours, theirs])?;
                write(&self.socket, &[CONFIRM]).map(|()| opened)
            }
            _ => unreachable!("only those two states are accepted"),
        }
    }

    fn peer_address(&self) -> Option<SocketAddr> {
        Some(self.peer)
    }
}

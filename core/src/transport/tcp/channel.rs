//! The handshake. Each side takes exactly what it awaits, so all that follows is left to the link.
//! For `tls://` it comes after TLS's own, and inside that.
//!
//! ```text
//! client   | hello, 56 bytes |                                                 | 3 |
//! server                       | 1 accept, 2 refuse | length | hello or refusal |
//! ```
//!
//! Between the hello and the last of those, either side of a meeting can send `| 4 | length | note |`.

use std::io::{self, ErrorKind};
use std::mem::replace;
use std::net::SocketAddr;
use std::sync::Arc;

use rustix::event::epoll::EventFlags;

use super::greeting::{ACCEPT, Greeting, REFUSE};
use super::socket::Socket;
use super::tls::Cipher;
use super::{Link, Setup, liveness};
use crate::base::Watched;
use crate::memory::CPU_ATOMICS;
use crate::transport::setup::LEFT_EARLY;
use crate::transport::{self, AnyLink, Offer, Opened, Step, Terms};
use crate::wire::hello::{HelloPacket, MAGIC, Purpose};
use crate::wire::refusal::Refusal;
use crate::{Certificate, CloseReason, Error};

const CONFIRM: u8 = 3;
const NOTE: u8 = 4;

const FOREIGN: CloseReason = CloseReason::Protocol("the server is not Sidelane's; check the port");

enum State {
    Connecting,
    /// A client is in TLS's handshake. A server's is the acceptor's.
    Securing,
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
    greeting: Greeting,
    /// The socket is watched for room too, which it always has, so that the next step is asked for.
    is_prompted: bool,
    peer: SocketAddr,
    certificate: Option<Arc<Certificate>>,
    state: State,
    /// What has come of the server's answer.
    answer: Vec<u8>,
    setup: Setup,
}

fn claim_atomics(offer: &Offer) -> Result<(), Error> {
    offer.window.as_ref().map_or(Ok(()), |window| window.claim_atomics(CPU_ATOMICS))
}

pub(super) fn connect_failure(peer: SocketAddr, cause: io::Error) -> CloseReason {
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
        (peer, cipher): (SocketAddr, Option<Cipher>),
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
            _ => Ok(Self::new(
                setup,
                (Greeting::new(socket, cipher), peer),
                token,
                State::Connecting,
            )?),
        }
    }

    pub(super) fn incoming(
        setup: &Setup,
        caller: (Greeting, SocketAddr),
        hello: Vec<u8>,
        token: u64,
    ) -> Result<Self, CloseReason> {
        let mut channel = Self::new(setup, caller, token, State::Greeted(hello))?;
        channel.identify_peer().inspect_err(|reason| {
            channel.greeting.refuse(&Refusal::Refused(reason.to_string()));
        })?;
        Ok(channel)
    }

    fn new(
        setup: &Setup,
        (mut greeting, peer): (Greeting, SocketAddr),
        token: u64,
        state: State,
    ) -> Result<Self, Error> {
        let is_client = matches!(state, State::Connecting);
        let events = if is_client { EventFlags::OUT } else { EventFlags::IN };
        let socket = greeting.socket.clone();
        let watch = || {
            socket.tune_for_latency().map_err(|cause| Error::os("set up a socket", cause))?;
            Watched::new(&setup.epoll, socket, token, events)
                .map_err(|cause| Error::os("watch a socket", cause))
        };
        let socket = watch().inspect_err(|error| {
            if !is_client {
                greeting.refuse(&Refusal::Unavailable(error.to_string()));
            }
        })?;
        let (is_prompted, certificate, answer) = Default::default();
        Ok(Self {
            socket,
            greeting,
            is_prompted,
            peer,
            certificate,
            state,
            answer,
            setup: setup.clone(),
        })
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
        self.state = State::Securing;
        self.secure()
    }

    fn secure(&mut self) -> Result<Option<Step>, CloseReason> {
        self.greeting.advance_tls()?;
        if self.greeting.is_securing() {
            return Ok(None);
        }
        self.identify_peer().map(|()| Some(Step::Reached))
    }

    fn identify_peer(&mut self) -> Result<(), CloseReason> {
        self.certificate =
            self.greeting.cipher.as_ref().map_or(Ok(None), Cipher::peer_certificate)?;
        Ok(())
    }

    /// The socket does not report what has been decrypted already.
    fn prompt_while_unread(&mut self) {
        let has_unread = !self.greeting.unread.is_empty();
        if replace(&mut self.is_prompted, has_unread) != has_unread {
            let room = if has_unread { EventFlags::OUT } else { EventFlags::empty() };
            self.socket.watch_only(EventFlags::IN | room);
        }
    }

    fn has_read(&mut self, len: usize) -> Result<bool, CloseReason> {
        self.greeting.read_up_to(&mut self.answer, len)
    }

    fn read_answer(&mut self) -> Result<Option<Step>, CloseReason> {
        if !self.has_read(2 + MAGIC.len())? {
            return Ok(None);
        } else if !matches!(self.answer[0], ACCEPT | REFUSE | NOTE)
            || !self.answer[2..].starts_with(&MAGIC)
        {
            return Err(FOREIGN);
        }
        Ok(self.has_read(2 + usize::from(self.answer[1]))?.then(|| match self.answer[0] {
            ACCEPT => Step::Accepted(self.answer[2..].to_vec()),
            NOTE => Step::Note(std::mem::take(&mut self.answer).split_off(2)),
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
        // A meeting's window may yet go to a card.
        if offer.purpose == Purpose::Connect {
            claim_atomics(offer)?;
        }
        self.setup.set_of(&offer.local)?;
        liveness::keep_alive(&self.socket, settings.tcp_timeout)
            .map_err(|cause| Error::os("turn on a socket's keep-alive", cause))?;
        Ok(HelloPacket {
            depth: settings.ring_for(offer.conn.index()).ilog2() as u8,
            max_message: offer.max_pooled_message(),
            ..offer.hello(service, theirs)
        })
    }

    /// Makes the link. A client confirms, before the link takes the cipher.
    fn join(
        &mut self,
        offer: &Offer,
        [ours, theirs]: [HelloPacket; 2],
        is_client: bool,
    ) -> Result<Opened, CloseReason> {
        let (terms, ring) = (Terms::between(&ours, &theirs), 1 << ours.depth.min(theirs.depth));
        if ring < (4 * terms.small_message).max(4096) {
            return Err(CloseReason::Protocol("the peer's ring is too short"));
        }
        if self.greeting.cipher.is_some() {
            offer.local.admit_tls()?;
        }
        let set = self.setup.set_of(&offer.local)?;
        let mut link = Link::new((self.socket.share(), set), offer, ring, terms)?;
        if theirs.window.is_some() {
            link.expect_operations();
        }
        if is_client {
            self.greeting.write(&[CONFIRM])?;
        }
        if let Some((cipher, early)) = self.greeting.end() {
            link.encrypt_with(cipher, early);
        }
        Ok(Opened { link: AnyLink::Tcp(Box::new(link)), terms, theirs })
    }

    fn take_step(&mut self) -> Result<Option<Step>, CloseReason> {
        match &mut self.state {
            State::Connecting => self.check_connected(),
            State::Securing => self.secure(),
            State::Greeted(hello) => {
                let hello = std::mem::take(hello);
                self.state = State::Deciding;
                Ok(Some(Step::Hello(hello)))
            }
            State::AwaitingAnswer(_) => self.read_answer(),
            State::Open => Ok(None),
            State::Deciding | State::AwaitingConfirm(_) => match (self.has_read(1)?, &self.state) {
                (false, _) => Ok(None),
                (true, _) if self.answer[0] == NOTE => self.read_answer(),
                (true, State::AwaitingConfirm(_)) if self.answer == [CONFIRM] => {
                    Ok(Some(Step::Accepted(Vec::new())))
                }
                _ => Err(CloseReason::Protocol("the client sent something out of turn")),
            },
        }
    }
}

impl transport::Channel for Channel {
    fn advance(&mut self) -> Result<Option<Step>, CloseReason> {
        self.take_step().inspect(|_| self.prompt_while_unread())
    }

    fn request(&mut self, offer: &Offer, service: [u8; 6]) -> Result<(), CloseReason> {
        let ours = self.prepare(offer, service, None)?;
        let hello = ours.encode();
        self.state = State::AwaitingAnswer(ours);
        // If the server has already hung up, its reason is waiting to be read.
        self.greeting.write(&hello).or_else(|why| if why == LEFT_EARLY { Ok(()) } else { Err(why) })
    }

    fn accept(&mut self, offer: &Offer, theirs: HelloPacket) -> Result<(), CloseReason> {
        if self.greeting.cipher.is_some() {
            offer.local.check_tls()?;
        }
        let ours = self.prepare(offer, theirs.service, Some(&theirs))?;
        self.greeting.answer(ACCEPT, &ours.encode())?;
        self.state = State::AwaitingConfirm(Box::new([ours, theirs]));
        Ok(())
    }

    fn refuse(&mut self, refusal: &Refusal) {
        self.greeting.refuse(refusal);
    }

    fn open(&mut self, offer: &Offer, answer: &[u8]) -> Result<Opened, CloseReason> {
        self.socket.unwatch();
        match replace(&mut self.state, State::Open) {
            State::AwaitingConfirm(hellos) => self.join(offer, *hellos, false),
            State::AwaitingAnswer(ours) => {
                let theirs = HelloPacket::decode_accept(answer).map_err(CloseReason::Protocol)?;
                claim_atomics(offer)?;
                self.join(offer, [ours, theirs], true)
            }
            _ => unreachable!("only those two states are accepted"),
        }
    }

    fn send_note(&mut self, note: &[u8]) -> Result<(), CloseReason> {
        self.greeting.answer(NOTE, note)
    }

    fn local_address(&self) -> io::Result<SocketAddr> {
        self.socket.local_addr()?.as_socket().ok_or(ErrorKind::InvalidData.into())
    }

    fn peer_address(&self) -> Option<SocketAddr> {
        Some(self.peer)
    }

    fn certificate(&self) -> Option<Arc<Certificate>> {
        self.certificate.clone()
    }

    fn shared_secret(&self, label: &[u8]) -> Option<[u8; 32]> {
        self.greeting.cipher.as_ref()?.export_secret(label)
    }
}

//! A server's side of a meeting: it invites the client to each better transport, and gives the verdicts.
//!
//! Each invitation has a listener of its own, which takes one caller, with the proof, and then
//! closes. So a proof works once, expires with the listener, and has no way round it.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::{Duration, Instant};

use rustix::rand::{GetRandomFlags, getrandom};

use super::{Context, Handshake, Meeting, Moved, OUT_OF_TURN, Role, Side};
use crate::config::Settings;
use crate::transport::{Acceptor, Channel, Port, Step, Target, UPGRADES};
use crate::wire::hello::{Allowed, HelloPacket, Purpose};
use crate::wire::meeting::{Note, Token};
use crate::wire::refusal::Refusal;
use crate::{CloseReason, Error, Fallback, FallbackCause, Transport};

/// Callers that have yet to show a proof. The oldest makes way for a new one.
const MAX_SILENT: usize = 4;

pub(in crate::control) struct ServerSide {
    /// The client's, from the meeting.
    hello: HelloPacket,
    allowed: Allowed,
    /// They decide who is admitted, as at any other address.
    listener: Arc<Settings>,
    current: Option<Invitation>,
    /// The invitations on which the client has yet to report. A report can cross the verdict.
    unreported: Vec<Transport>,
    /// The meeting's own accept has been sent.
    stays: bool,
}

struct Invitation {
    transport: Transport,
    token: Token,
    handshake: Handshake,
    silent: VecDeque<Box<dyn Channel>>,
    /// Until a caller has shown the proof.
    acceptor: Option<Box<dyn Acceptor>>,
    is_client_ready: bool,
    /// The client has left the handshake. Its report will say why.
    loss: Option<CloseReason>,
    time: Duration,
    expiry: Instant,
}

/// A caller that has shown the proof, and its hello.
type Proven = (Box<dyn Channel>, HelloPacket);

fn new_token() -> Result<Token, Error> {
    let mut bytes = [0; Token::LEN];
    // The kernel never cuts so short a read.
    rustix::io::retry_on_intr(|| getrandom(&mut bytes, GetRandomFlags::empty()))
        .map_err(|cause| Error::os("draw a random token", cause))?;
    Ok(Token::from_bytes(&bytes))
}

/// On RoCE a connection takes its client's MTU, and connects even if every full packet will be lost.
fn check_mtu(port: &Port) -> Result<(), Error> {
    let Some(path) = port.path_mtu.filter(|path| *path > port.mtu) else { return Ok(()) };
    Err(Error::Host(format!(
        "the client's MTU is {path}, and {} takes only {}; give both hosts' interfaces the same MTU",
        port.device, port.mtu
    )))
}

impl Invitation {
    /// Listens where the client has reached this host, and gives the note that says so.
    fn open(
        cx: &mut Context<'_>,
        transport: Transport,
        listener: &Settings,
    ) -> Result<(Self, Note), Error> {
        let mut here = cx.channel.local_address().map_err(|it| Error::os("read an address", it))?;
        here.set_ip(here.ip().to_canonical());
        here.set_port(0);
        let (time, token, setup) = (cx.time_for_move(), new_token()?, cx.setups.get(transport)?);
        setup.check_host()?;
        let mut target = setup.invitation(token.name, here);
        let mut acceptor = setup.listen(&mut target, cx.serial)?;
        acceptor.add_listener(listener)?;
        let port = if let Target::Ip(bound) = target { bound.port() } else { 0 };
        let invitation = Self {
            transport,
            token: cx.bind(token, transport),
            handshake: Handshake::default(),
            silent: VecDeque::new(),
            acceptor: Some(acceptor),
            is_client_ready: false,
            loss: None,
            time,
            expiry: cx.now + time,
        };
        Ok((invitation, Note::Invite { transport, port, token }))
    }

    /// Finds the caller that is admitted and has the proof. Any other changes nothing.
    fn find_client(&mut self, serial: u64, listener: &Settings) -> Result<Option<Proven>, Error> {
        let Some(acceptor) = &mut self.acceptor else { return Ok(None) };
        match acceptor.accept(serial)? {
            Some(mut caller) if caller.credentials().is_some_and(|peer| !listener.admits(peer)) => {
                caller.refuse(&Refusal::stranger());
            }
            caller => self.silent.extend(caller),
        }
        for mut caller in std::mem::take(&mut self.silent) {
            match caller.advance() {
                Ok(None) => self.silent.push_back(caller),
                Ok(Some(Step::Hello(hello))) => match HelloPacket::decode(&hello) {
                    Ok(hello) if hello.purpose == Purpose::Move(self.token.client_proof) => {
                        return Ok(Some((caller, hello)));
                    }
                    _ => caller.refuse(&Refusal::no_proof()),
                },
                _ => {}
            }
        }
        self.silent.drain(..self.silent.len().saturating_sub(MAX_SILENT));
        Ok(None)
    }

    fn shake_hands(
        &mut self,
        cx: &mut Context<'_>,
        listener: &Settings,
    ) -> Result<(), CloseReason> {
        if let Some(channel) = &mut self.handshake.channel {
            if let Some(Step::Accepted(answer)) = channel.advance()? {
                channel.port().as_ref().map_or(Ok(()), check_mtu)?;
                self.handshake.opened = Some(channel.open(cx.offer, &answer)?);
            }
        } else if let Some((channel, hello)) = self.find_client(cx.serial, listener)? {
            cx.offer.purpose = Purpose::Move(self.token.server_proof);
            let accepted = self.handshake.channel.insert(channel).accept(cx.offer, hello);
            (self.acceptor, self.silent) = Default::default();
            accepted?;
        }
        Ok(())
    }

    /// Says whether both sides have their links.
    fn advance(&mut self, cx: &mut Context<'_>, listener: &Settings) -> Result<bool, Fallback> {
        match self.shake_hands(cx, listener) {
            Ok(()) => {}
            Err(loss @ CloseReason::PeerLost(_)) => {
                self.handshake.abandon(cx.offer);
                self.loss = Some(loss);
            }
            Err(reason) => return Err(Role::Server.failure(self.transport, reason)),
        }
        let is_late = self.expiry <= cx.now;
        match self.loss.take_if(|_| self.is_client_ready || is_late) {
            Some(loss) => Err(Role::Server.failure(self.transport, loss)),
            None if self.is_client_ready && self.handshake.opened.is_some() => Ok(true),
            None if is_late => Err(Role::Server.timed_out(self.transport, self.time)),
            None => Ok(false),
        }
    }
}

impl ServerSide {
    pub(in crate::control) fn begin(
        (hello, allowed): (HelloPacket, Allowed),
        listener: Arc<Settings>,
        deadline: Instant,
    ) -> Box<Meeting> {
        let (carrier, unreported) = (listener.meeting_transport(), Vec::new());
        let side = Self { hello, allowed, listener, current: None, unreported, stays: false };
        Meeting::new(side, carrier, deadline)
    }

    fn check_listed(&self, transport: Transport, ours: &Settings) -> Result<(), Fallback> {
        match (self.allowed.has(transport), ours.auto_transports.contains(&transport)) {
            (false, _) => Err(Role::Client.unlisted(transport)),
            (_, false) => Err(Role::Server.unlisted(transport)),
            _ => Ok(()),
        }
    }

    fn invite(
        &self,
        cx: &mut Context<'_>,
        transport: Transport,
    ) -> Result<(Invitation, Note), Fallback> {
        self.check_listed(transport, &self.listener)?;
        self.check_listed(transport, &cx.offer.local.settings)?;
        // Every better transport shows the peer the pool.
        if let Some(refusal) =
            cx.record.fallbacks.iter().find(|earlier| earlier.cause == FallbackCause::Refused)
        {
            let reason = format!("it is not tried once {} is refused", refusal.transport);
            return Err(Fallback { transport, cause: FallbackCause::Refused, reason });
        }
        Invitation::open(cx, transport, &self.listener)
            .map_err(|error| Role::Server.failure(transport, error.into()))
    }

    fn give_up(&mut self, cx: &mut Context<'_>, verdict: Fallback) -> Result<(), CloseReason> {
        cx.tell(&Note::Failed(verdict.clone()))?;
        self.current.take().iter_mut().for_each(|it| it.handshake.abandon(cx.offer));
        cx.record.fallbacks.push(verdict);
        Ok(())
    }

    fn stay(&mut self, cx: &mut Context<'_>) -> Result<(), CloseReason> {
        if let Err(verdict) = self.check_listed(cx.record.carrier, &self.listener) {
            let reason = cx.no_transport(&verdict);
            return cx.tell(&Note::Failed(verdict)).and(Err(reason));
        }
        (self.stays, cx.offer.purpose) = (true, Purpose::Connect);
        let accepted = cx.channel.accept(cx.offer, self.hello.clone());
        accepted.inspect_err(|reason| cx.channel.refuse(&Refusal::Unavailable(reason.to_string())))
    }

    /// Takes the client's one report on an invitation, which it gives if that is still open.
    fn take_report(&mut self, on: Transport) -> Result<Option<&mut Invitation>, CloseReason> {
        let at = self.unreported.iter().position(|it| *it == on).ok_or(OUT_OF_TURN)?;
        self.unreported.remove(at);
        Ok(self.current.as_mut().filter(|current| current.transport == on))
    }
}

impl Side for ServerSide {
    fn advance(&mut self, cx: &mut Context<'_>) -> Result<Option<Moved>, CloseReason> {
        while !self.stays {
            match (&mut self.current, UPGRADES.get(cx.record.fallbacks.len())) {
                (Some(current), _) => match current.advance(cx, &self.listener) {
                    Ok(false) => break,
                    Ok(true) => {
                        let (transport, data) = (current.transport, cx.offer.data.clone());
                        cx.tell(&Note::Moved { transport, data })?;
                        return Ok(current.handshake.finish(transport, self.hello.data.clone()));
                    }
                    Err(verdict) => self.give_up(cx, verdict)?,
                },
                (None, Some(&transport)) => match self.invite(cx, transport) {
                    Ok((invitation, note)) => {
                        self.current = Some(invitation);
                        self.unreported.push(transport);
                        return cx.tell(&note).map(|()| None);
                    }
                    Err(verdict) => self.give_up(cx, verdict)?,
                },
                (None, None) => self.stay(cx)?,
            }
        }
        Ok(None)
    }

    fn on_note(&mut self, cx: &mut Context<'_>, note: Note) -> Result<Option<Moved>, CloseReason> {
        match note {
            Note::Ready(transport) => {
                self.take_report(transport)?.into_iter().for_each(|it| it.is_client_ready = true);
            }
            Note::Failed(report) => {
                if self.take_report(report.transport)?.is_some() {
                    self.give_up(cx, report)?;
                }
            }
            Note::Invite { .. } | Note::Moved { .. } => return Err(OUT_OF_TURN),
        }
        self.advance(cx)
    }

    fn expiry(&self) -> Option<Instant> {
        Some(self.current.as_ref()?.expiry)
    }
}

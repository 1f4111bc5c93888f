//! A client's side of a meeting: it follows each invitation, and reports once on each.

use std::time::{Duration, Instant};

use super::{Context, Handshake, Meeting, Moved, OUT_OF_TURN, Role, Side};
use crate::transport::{Step, UPGRADES};
use crate::wire::hello::{HelloPacket, Purpose};
use crate::wire::meeting::{Note, Token};
use crate::{CloseReason, Fallback, FallbackCause, Transport};

#[derive(Default)]
pub(in crate::control) struct ClientSide {
    /// From an invitation until the server's verdict on it.
    current: Option<Move>,
}

struct Move {
    transport: Transport,
    token: Token,
    handshake: Handshake,
    time: Duration,
    /// `None` once the server has the report, and it is for the server to decide.
    expiry: Option<Instant>,
}

impl ClientSide {
    pub(in crate::control) fn begin(carrier: Transport, deadline: Instant) -> Box<Meeting> {
        Meeting::new(Self::default(), carrier, deadline)
    }
}

fn allows(cx: &Context<'_>, transport: Transport) -> bool {
    cx.offer.local.settings.auto_transports.contains(&transport)
}

impl Move {
    /// Only the port is the server's to choose. The host is the one that this side has reached.
    fn dial(&mut self, cx: &mut Context<'_>, port: u16) -> Result<(), CloseReason> {
        let mut server = cx.channel.peer_address().expect("a meeting is between IP addresses");
        server.set_ip(server.ip().to_canonical());
        server.set_port(port);
        let setup = cx.setups.get(self.transport)?;
        setup.check_host()?;
        let target = setup.invitation(self.token.name, server);
        self.handshake.channel =
            Some(setup.dial(&target, None, &cx.offer.local.settings, cx.serial)?);
        Ok(())
    }

    fn shake_hands(&mut self, cx: &mut Context<'_>) -> Result<(), CloseReason> {
        let Some(channel) = &mut self.handshake.channel else { return Ok(()) };
        match channel.advance()? {
            None => Ok(()),
            Some(Step::Reached) => {
                cx.offer.purpose = Purpose::Move(self.token.client_proof);
                channel.request(cx.offer, Default::default())
            }
            Some(Step::Accepted(answer)) => {
                let theirs = HelloPacket::decode_accept(&answer).map_err(CloseReason::Protocol)?;
                if theirs.purpose != Purpose::Move(self.token.server_proof) {
                    return Err(CloseReason::Refused("whoever answered has no proof".to_owned()));
                }
                self.handshake.opened = Some(channel.open(cx.offer, &answer)?);
                Ok(())
            }
            Some(Step::Refused(refusal)) => Err(refusal.into_reason().unwrap_or(OUT_OF_TURN)),
            Some(Step::Hello(_) | Step::Note(_)) => Err(OUT_OF_TURN),
        }
    }

    fn report(&mut self, cx: &mut Context<'_>, note: &Note) -> Result<(), CloseReason> {
        match self.expiry.take().map(|_| cx.tell(note)) {
            // If the server has already hung up, its verdicts are waiting to be read.
            None | Some(Err(CloseReason::PeerLost(_))) => Ok(()),
            Some(outcome) => outcome,
        }
    }

    fn give_up(&mut self, cx: &mut Context<'_>, why: Fallback) -> Result<(), CloseReason> {
        self.handshake.abandon(cx.offer);
        self.report(cx, &Note::Failed(why))
    }

    fn advance(&mut self, cx: &mut Context<'_>) -> Result<(), CloseReason> {
        match self.shake_hands(cx) {
            Err(reason) => self.give_up(cx, Role::Client.failure(self.transport, reason)),
            Ok(()) if self.handshake.opened.is_some() => {
                self.report(cx, &Note::Ready(self.transport))
            }
            Ok(()) if self.expiry.is_some_and(|expiry| expiry <= cx.now) => {
                self.give_up(cx, Role::Client.timed_out(self.transport, self.time))
            }
            Ok(()) => Ok(()),
        }
    }
}

impl Side for ClientSide {
    fn advance(&mut self, cx: &mut Context<'_>) -> Result<Option<Moved>, CloseReason> {
        self.current.as_mut().map_or(Ok(()), |current| current.advance(cx)).map(|()| None)
    }

    fn on_note(&mut self, cx: &mut Context<'_>, note: Note) -> Result<Option<Moved>, CloseReason> {
        let next = UPGRADES.get(cx.record.fallbacks.len()).copied();
        match (note, &mut self.current) {
            (Note::Invite { transport, port, token }, None)
                if Some(transport) == next && allows(cx, transport) =>
            {
                let (handshake, time) = (Handshake::default(), cx.time_for_move());
                let token = cx.bind(token, transport);
                let current =
                    Move { transport, token, handshake, time, expiry: Some(cx.now + time) };
                let current = self.current.insert(current);
                match current.dial(cx, port) {
                    Ok(()) => current.advance(cx)?,
                    Err(reason) => current.give_up(cx, Role::Client.failure(transport, reason))?,
                }
                Ok(None)
            }
            (Note::Failed(verdict), _) if Some(verdict.transport) == next => {
                self.current.take().iter_mut().for_each(|it| it.handshake.abandon(cx.offer));
                cx.record.fallbacks.push(verdict);
                Ok(None)
            }
            (Note::Failed(verdict), None) if verdict.transport == cx.record.carrier => {
                Err(cx.no_transport(&verdict))
            }
            (Note::Moved { transport, data }, Some(current)) if transport == current.transport => {
                let lost = CloseReason::PeerLost("the connection broke as it was made");
                current.handshake.finish(transport, data).map(Some).ok_or(lost)
            }
            _ => Err(OUT_OF_TURN),
        }
    }

    /// A server that does not listen at `auto://` accepts with no verdicts.
    fn on_stay(&mut self, cx: &mut Context<'_>) -> Result<(), CloseReason> {
        if self.current.is_some() {
            return Err(OUT_OF_TURN);
        }
        let carrier = cx.record.carrier;
        for &transport in &UPGRADES[cx.record.fallbacks.len()..] {
            let reason = format!("the server listens at {carrier}://, and not at auto://");
            cx.record.fallbacks.push(match allows(cx, transport) {
                true => Fallback { transport, cause: FallbackCause::Unlisted, reason },
                false => Role::Client.unlisted(transport),
            });
        }
        match allows(cx, carrier) {
            true => Ok(()),
            false => Err(cx.no_transport(&Role::Client.unlisted(carrier))),
        }
    }

    fn expiry(&self) -> Option<Instant> {
        self.current.as_ref()?.expiry
    }
}

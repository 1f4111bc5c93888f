//! `auto://`: moving a pending connection from the set-up on which its two sides met to a better one.
//!
//! The application hears the client's one request at the meeting, and accepts it there. Then the
//! server invites the client to each better transport in turn. Both sides hold the links that they
//! make until the server's verdict, so they always end up on the same transport.
//!
//! ```text
//! client                                      server
//! hello, with what it allows       ---->      Request, and the application's accept
//!                                  <----      Invite, with a token
//!     that transport's own handshake, whose two hellos carry the token's proofs
//! Ready, or Failed                 ---->
//!                                  <----      Moved; or Failed, and so on to the next transport
//!                                  <----      with none left, the meeting's own accept
//! ```

mod client;
mod server;

use std::time::{Duration, Instant};

pub(super) use client::ClientSide;
pub(super) use server::ServerSide;

use super::controller::{Controller, Setups};
use super::session::Session;
use crate::transport::{Channel, Offer, Opened, Step};
use crate::wire::meeting::{Note, Token, shortened};
use crate::{CloseReason, Fallback, FallbackCause, Transport};

const OUT_OF_TURN: CloseReason = CloseReason::Protocol("a note of the meeting came out of turn");

pub(super) struct Meeting {
    side: Box<dyn Side>,
    record: Record,
}

/// What both sides know of a meeting.
struct Record {
    /// The transport that the meeting itself is on.
    carrier: Transport,
    /// The server's verdicts so far, in the order of `UPGRADES`.
    fallbacks: Vec<Fallback>,
    /// When the whole attempt to connect ends.
    deadline: Instant,
}

/// What a side works with.
struct Context<'a> {
    /// The session's, which is also the token of all that is made for it.
    serial: u64,
    now: Instant,
    record: &'a mut Record,
    setups: &'a mut Setups,
    /// The meeting's own.
    channel: &'a mut dyn Channel,
    offer: &'a mut Offer,
}

/// A handshake on a better transport. The link goes before its channel.
#[derive(Default)]
struct Handshake {
    opened: Option<Opened>,
    channel: Option<Box<dyn Channel>>,
}

/// A finished handshake, to which both sides have agreed.
pub(super) struct Moved {
    pub(super) opened: Opened,
    pub(super) channel: Box<dyn Channel>,
    pub(super) transport: Transport,
}

trait Side {
    /// Goes on with the move in hand, and gives it up if its time has passed.
    fn advance(&mut self, cx: &mut Context<'_>) -> Result<Option<Moved>, CloseReason>;

    fn on_note(&mut self, cx: &mut Context<'_>, note: Note) -> Result<Option<Moved>, CloseReason>;

    /// The meeting's own handshake has ended in an accept.
    fn on_stay(&mut self, _cx: &mut Context<'_>) -> Result<(), CloseReason> {
        Ok(())
    }

    /// When the move in hand is given up.
    fn expiry(&self) -> Option<Instant>;
}

/// How far one look at a meeting has got.
enum Progress {
    Moved(Box<Moved>),
    /// A step of the meeting's own handshake, if there was one.
    Own(Option<Step>),
}

impl Meeting {
    fn new(side: impl Side + 'static, carrier: Transport, deadline: Instant) -> Box<Self> {
        let record = Record { carrier, fallbacks: Vec::new(), deadline };
        Box::new(Self { side: Box::new(side), record })
    }

    /// Whether a deadline at this time is only that of a move.
    pub(super) fn has_time(&self, now: Instant) -> bool {
        now < self.record.deadline
    }

    pub(super) fn into_fallbacks(self) -> Vec<Fallback> {
        self.record.fallbacks
    }
}

impl Handshake {
    /// `data` is the application's part of the peer's hello, in whose place the proof has travelled.
    fn finish(&mut self, transport: Transport, data: Vec<u8>) -> Option<Moved> {
        let (mut opened, channel) = (self.opened.take()?, self.channel.take()?);
        opened.theirs.data = data;
        Some(Moved { opened, channel, transport })
    }

    /// Lets go of all that would stand in the next transport's way.
    fn abandon(&mut self, offer: &Offer) {
        *self = Self::default();
        offer.window.iter().for_each(|window| window.release_unused_atomics());
    }
}

impl Context<'_> {
    fn tell(&mut self, note: &Note) -> Result<(), CloseReason> {
        self.channel.send_note(&note.encode())
    }

    /// Over TLS the proofs come from the session itself. Neither side can choose them, and so no
    /// server can pass another's invitation on to its own client.
    fn bind(&self, token: Token, transport: Transport) -> Token {
        let label = format!("EXPORTER-sidelane-auto-{transport}");
        self.channel
            .shared_secret(label.as_bytes())
            .map_or(token, |secret| token.with_proofs(&secret))
    }

    /// A move leaves as much time for what follows it as it may take itself.
    fn time_for_move(&self) -> Duration {
        let left = self.record.deadline.saturating_duration_since(self.now);
        self.offer.local.settings.auto_timeout.min(left / 2)
    }

    /// Why there is no connection, when it may not stay where it is either.
    fn no_transport(&self, last: &Fallback) -> CloseReason {
        let all = || self.record.fallbacks.iter().chain([last]);
        let reasons: Vec<_> = all().map(|fallback| format!("({fallback})")).collect();
        let text = format!("no transport that both sides allow works {}", reasons.join(" "));
        match all().all(|it| matches!(it.cause, FallbackCause::Unlisted | FallbackCause::Refused)) {
            true => CloseReason::Refused(text),
            false => CloseReason::Unreachable(text),
        }
    }
}

#[derive(Clone, Copy, derive_more::Display)]
#[display(rename_all = "lowercase")]
enum Role {
    Client,
    Server,
}

impl Role {
    fn unlisted(self, transport: Transport) -> Fallback {
        let reason = format!("the {self}'s auto.transports does not list it");
        Fallback { transport, cause: FallbackCause::Unlisted, reason }
    }

    fn timed_out(self, transport: Transport, time: Duration) -> Fallback {
        let reason = format!(
            "at the {self}: the handshake did not end within {} ms; check that this transport's \
             packets pass both ways, or raise auto.timeout and timeouts.connect",
            time.as_millis()
        );
        Fallback { transport, cause: FallbackCause::TimedOut, reason }
    }

    fn failure(self, transport: Transport, reason: CloseReason) -> Fallback {
        let (cause, text) = match reason {
            CloseReason::Unreachable(text) => (FallbackCause::Unreachable, text),
            CloseReason::Refused(text) => (FallbackCause::Refused, text),
            CloseReason::NoListener => (
                FallbackCause::Unreachable,
                "the server does not answer at that address; a proxy or NAT may be between".into(),
            ),
            other => (FallbackCause::Failed, other.to_string()),
        };
        Fallback { transport, cause, reason: shortened(&format!("at the {self}: {text}")) }
    }
}

fn look(side: &mut dyn Side, cx: &mut Context<'_>) -> Result<Progress, CloseReason> {
    // The move goes first, since a set-up may keep an event only until it is asked for the next.
    let mut moved = side.advance(cx)?;
    // Each side takes only a few notes in all.
    loop {
        if let Some(moved) = moved {
            return Ok(Progress::Moved(Box::new(moved)));
        }
        moved = match cx.channel.advance()? {
            Some(Step::Note(note)) => {
                side.on_note(cx, Note::decode(&note).map_err(CloseReason::Protocol)?)?
            }
            step @ Some(Step::Accepted(_)) => {
                return side.on_stay(cx).map(|()| Progress::Own(step));
            }
            step => return Ok(Progress::Own(step)),
        };
    }
}

impl Controller {
    /// Takes a meeting as far as it goes now. Gives any step of its own channel that is not a note.
    pub(super) fn advance_meeting(&mut self, serial: u64) -> Result<Option<Step>, CloseReason> {
        let now = self.now();
        let Some(Session {
            meeting: Some(meeting),
            channel: Some(channel),
            party: Some(party),
            ..
        }) = self.sessions.get_mut(&serial)
        else {
            return Ok(None);
        };
        let (Meeting { side, record }, channel) = (&mut **meeting, &mut **channel);
        let offer = party.offer().expect("only endpoints have auto:// addresses");
        let mut cx = Context { serial, now, record, setups: &mut self.setups, channel, offer };
        match look(&mut **side, &mut cx)? {
            Progress::Moved(moved) => {
                self.open_moved(serial, *moved);
                Ok(None)
            }
            Progress::Own(step) => {
                let due = side.expiry().unwrap_or(record.deadline);
                self.set_deadline_at(serial, Some(due));
                Ok(step)
            }
        }
    }
}

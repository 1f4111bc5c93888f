//! A request or connection, as the control thread follows it from first contact to teardown.

use std::sync::Arc;
use std::time::{Duration, Instant};

use super::Party;
use super::controller::Controller;
use super::dial::Dial;
use super::meeting::{ClientSide, Meeting, Moved};
use crate::base::Ticket;
use crate::config::Settings;
use crate::transport::{Channel, Port, Step};
use crate::wire::hello::{Allowed, Purpose};
use crate::wire::refusal::Refusal;
use crate::{Address, CloseReason, Error, Peer, Transport, Window};

pub(super) enum Stage {
    /// A client has reached a bound target, and has yet to say its hello.
    AwaitingHello {
        bound: u64,
        waiting: Option<Ticket>,
    },
    /// The application has the request.
    Deciding {
        hello: Vec<u8>,
        client: Address,
        transport: Transport,
        /// Those of the listener that it has matched.
        listener: Arc<Settings>,
    },
    Accepting {
        client: Address,
        transport: Transport,
    },
    Dialing(Box<Dial>),
    Open,
}

pub(super) struct Session {
    pub(super) stage: Stage,
    /// A server has none until it accepts. It is dropped before the channel.
    pub(super) party: Option<Box<dyn Party>>,
    /// For `auto://`, from a client's hello or a server's accept until it is open.
    pub(super) meeting: Option<Box<Meeting>>,
    /// A client has none between attempts.
    pub(super) channel: Option<Box<dyn Channel>>,
    deadline: Option<Instant>,
}

impl Session {
    pub(super) fn new(
        stage: Stage,
        channel: Option<Box<dyn Channel>>,
        party: Option<Box<dyn Party>>,
    ) -> Self {
        Self { stage, party, meeting: None, channel, deadline: None }
    }

    /// Ends its connecting, and says who is at the other end.
    fn conclude(&mut self) -> Option<Peer> {
        let (address, transport) = match &self.stage {
            Stage::Accepting { client, transport } => (client.clone(), *transport),
            Stage::Dialing(dial) => (dial.target().clone(), dial.transport),
            _ => return None,
        };
        let fallbacks = self.meeting.take().map(|meeting| meeting.into_fallbacks());
        Some(Peer {
            fallbacks: fallbacks.unwrap_or_default(),
            ..peer_on(self.channel.as_deref()?, address, transport)
        })
    }
}

/// The peer as its channel knows it.
pub(super) fn peer_on(channel: &dyn Channel, address: Address, transport: Transport) -> Peer {
    let (fallbacks, data) = Default::default();
    let (credentials, certificate) = (channel.credentials().cloned(), channel.certificate());
    Peer { address, transport, fallbacks, credentials, certificate, data }
}

impl Controller {
    pub(super) fn set_deadline(&mut self, serial: u64, after: Option<Duration>) {
        self.set_deadline_at(serial, after.map(|after| self.now() + after));
    }

    pub(super) fn set_deadline_at(&mut self, serial: u64, deadline: Option<Instant>) {
        let Some(session) = self.sessions.get_mut(&serial) else { return };
        if let Some(old) = std::mem::replace(&mut session.deadline, deadline) {
            self.deadlines.remove(&(old, serial));
        }
        self.deadlines.extend(deadline.map(|deadline| (deadline, serial)));
    }

    pub(super) fn remove(&mut self, serial: u64) -> Option<Session> {
        self.set_deadline(serial, None);
        self.sessions.remove(&serial)
    }

    /// Drops what is left of a connection, which may unmap memory, and then its channel.
    pub(crate) fn retire(&mut self, serial: u64, remains: impl Sized) {
        drop(remains);
        self.remove(serial);
    }

    pub(crate) fn port_of(&self, serial: u64) -> Option<Port> {
        self.sessions.get(&serial)?.channel.as_ref()?.port()
    }

    /// Those of the endpoint with this id.
    pub(super) fn sessions_of(&mut self, endpoint: u64) -> Vec<u64> {
        let owned = self.sessions.iter_mut().filter_map(|(serial, session)| {
            (session.party.as_mut()?.offer()?.local.id == endpoint).then_some(*serial)
        });
        owned.collect()
    }

    /// Has the session's channel take its next step, and acts on that.
    pub(super) fn advance(&mut self, serial: u64) {
        let step = match self.sessions.get_mut(&serial) {
            Some(Session { meeting: Some(_), .. }) => self.advance_meeting(serial),
            Some(Session { channel: Some(channel), .. }) => channel.advance(),
            _ => return,
        };
        let outcome = match step {
            Ok(Some(Step::Hello(hello))) => return self.on_hello(serial, hello),
            Ok(Some(Step::Refused(refusal))) => return self.on_refused(serial, refusal),
            Ok(Some(Step::Reached)) => self.request(serial),
            Ok(Some(Step::Accepted(answer))) => self.open(serial, answer),
            Ok(Some(Step::Note(_))) => Err(CloseReason::Protocol("a note came outside a meeting")),
            outcome => outcome.map(drop),
        };
        outcome.unwrap_or_else(|reason| self.fail(serial, reason));
    }

    fn request(&mut self, serial: u64) -> Result<(), CloseReason> {
        let Some(Session {
            stage: Stage::Dialing(dial),
            party: Some(party),
            meeting,
            channel: Some(channel),
            deadline: Some(deadline),
        }) = self.sessions.get_mut(&serial)
        else {
            return Ok(());
        };
        if let Some(offer) = party.offer() {
            offer.purpose = Purpose::Connect;
            if self.commands.realm.has_meetings(dial.target()) {
                offer.purpose = Purpose::Meet(Allowed::of(&offer.local.settings.auto_transports));
                *meeting = Some(ClientSide::begin(dial.transport, *deadline));
            }
        }
        party.request(&mut **channel, dial.target())
    }

    fn open(&mut self, serial: u64, answer: Vec<u8>) -> Result<(), CloseReason> {
        let Some(session) = self.sessions.get_mut(&serial) else { return Ok(()) };
        let (Some(peer), Some(channel), Some(party)) =
            (session.conclude(), &mut session.channel, &mut session.party)
        else {
            return Ok(());
        };
        party.open(&mut **channel, peer, answer)?;
        session.stage = Stage::Open;
        let heartbeat = party.heartbeat();
        self.set_deadline(serial, heartbeat);
        Ok(())
    }

    /// Opens a meeting's connection on the channel that it has moved to, and closes the meeting's own.
    pub(super) fn open_moved(&mut self, serial: u64, moved: Moved) {
        let Some(session) = self.sessions.get_mut(&serial) else { return };
        let (Some(peer), Some(party)) =
            (session.conclude(), session.party.as_mut().and_then(|party| party.as_endpoint()))
        else {
            return;
        };
        let Moved { opened, mut channel, transport } = moved;
        party.hand_over(&mut *channel, opened, Peer { transport, ..peer });
        (session.stage, session.channel) = (Stage::Open, Some(channel));
        self.set_deadline(serial, None);
    }

    /// Ends the current attempt, or reports the loss of an open connection.
    fn fail(&mut self, serial: u64, reason: CloseReason) {
        match self.sessions.get_mut(&serial) {
            Some(Session { stage: Stage::Open, party: Some(party), .. }) => {
                party.on_loss(reason);
                self.set_deadline(serial, None);
            }
            Some(Session { stage: Stage::Dialing(_), .. }) => {
                self.on_attempt_failed(serial, reason)
            }
            _ => self.cancel(serial, reason),
        }
    }

    /// Ends a session that is not open, and tells its party if it has one.
    pub(crate) fn cancel(&mut self, serial: u64, reason: CloseReason) {
        if self.sessions.get(&serial).is_some_and(|session| !matches!(session.stage, Stage::Open))
            && let Some(Session { meeting, channel, party: Some(mut party), .. }) =
                self.remove(serial)
        {
            drop((meeting, channel));
            party.on_failure(reason);
        }
    }

    pub(super) fn on_deadline(&mut self, serial: u64) {
        let now = self.now();
        let late = |what: &str| Refusal::Unavailable(format!("{what} within its timeouts.accept"));
        // With no session, it is a bound target that could not accept.
        let Some(session) = self.sessions.get_mut(&serial) else { return self.take_client(serial) };
        match (&session.stage, &mut session.party) {
            _ if session.meeting.as_ref().is_some_and(|it| it.has_time(now)) => {
                self.advance(serial)
            }
            (Stage::AwaitingHello { .. }, _) => self.refuse(serial, &late("it heard no hello")),
            (Stage::Deciding { .. }, _) => {
                self.refuse(serial, &late("its application did not answer"))
            }
            (Stage::Dialing(dial), _) if dial.is_resting() => self.begin_attempt(serial),
            (Stage::Open, Some(party)) => {
                party.on_heartbeat();
                let heartbeat = party.heartbeat();
                self.set_deadline(serial, heartbeat);
            }
            _ => self.fail(serial, CloseReason::TimedOut("no answer within timeouts.connect")),
        }
    }

    /// Takes a window out of an endpoint's clients' hellos, and ends the accepts that it is part of.
    pub(super) fn withdraw_from_hellos(&mut self, endpoint: u64, window: &Window) {
        for serial in self.sessions_of(endpoint) {
            let Some(Session { stage, channel, party: Some(party), .. }) =
                self.sessions.get_mut(&serial)
            else {
                continue;
            };
            if party
                .offer()
                .and_then(|offer| offer.window.take_if(|offered| offered == window))
                .is_none()
            {
                continue;
            }
            match stage {
                Stage::Dialing(_) if channel.is_some() => self.begin_attempt(serial),
                Stage::Dialing(_) => {}
                _ => self.cancel(serial, Error::Revoked.into()),
            }
        }
    }
}

//! A request or connection, as the control thread follows it from first contact to teardown.

use std::time::{Duration, Instant};

use super::Party;
use super::controller::Controller;
use super::dial::Dial;
use crate::base::Ticket;
use crate::transport::{Channel, Port, Step};
use crate::wire::refusal::Refusal;
use crate::{Address, CloseReason, Error, Window};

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
    },
    Accepting {
        client: Address,
    },
    Dialing(Box<Dial>),
    Open,
}

pub(super) struct Session {
    pub(super) stage: Stage,
    /// A server has none until it accepts. It is dropped before the channel.
    pub(super) party: Option<Box<dyn Party>>,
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
        Self { stage, party, channel, deadline: None }
    }
}

impl Controller {
    pub(super) fn set_deadline(&mut self, serial: u64, after: Option<Duration>) {
        let deadline = after.map(|after| self.now() + after);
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
        let Some(Session { stage, channel: Some(channel), party, .. }) =
            self.sessions.get_mut(&serial)
        else {
            return;
        };
        let outcome = match (channel.advance(), &*stage, party) {
            (Ok(Some(Step::Hello(hello))), ..) => return self.on_hello(serial, hello),
            (Ok(Some(Step::Refused(refusal))), ..) => return self.on_refused(serial, refusal),
            (Ok(Some(Step::Reached)), Stage::Dialing(dial), Some(party)) => {
                party.request(&mut **channel, dial.target())
            }
            (Ok(Some(Step::Accepted(answer))), ..) => self.open(serial, answer),
            (outcome, ..) => outcome.map(drop),
        };
        outcome.unwrap_or_else(|reason| self.fail(serial, reason));
    }

    fn open(&mut self, serial: u64, answer: Vec<u8>) -> Result<(), CloseReason> {
        let Some(Session { stage, channel: Some(channel), party: Some(party), .. }) =
            self.sessions.get_mut(&serial)
        else {
            return Ok(());
        };
        let peer = match stage {
            Stage::Accepting { client } => client.clone(),
            Stage::Dialing(dial) => dial.target().clone(),
            _ => return Ok(()),
        };
        party.open(&mut **channel, peer, answer)?;
        *stage = Stage::Open;
        let heartbeat = party.heartbeat();
        self.set_deadline(serial, heartbeat);
        Ok(())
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
            && let Some(Session { channel, party: Some(mut party), .. }) = self.remove(serial)
        {
            drop(channel);
            party.on_failure(reason);
        }
    }

    pub(super) fn on_deadline(&mut self, serial: u64) {
        let late = |what: &str| Refusal::Unavailable(format!("{what} within its timeouts.accept"));
        // With no session, it is a bound target that could not accept.
        let Some(session) = self.sessions.get_mut(&serial) else { return self.take_client(serial) };
        match (&session.stage, &mut session.party) {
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

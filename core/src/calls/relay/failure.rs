//! Ending a relay that is refused, cancelled, cut off or overdue.

use std::time::{Duration, Instant};

use super::{Relay, RelayLine, Stage};
use crate::calls::{Calls, send_failure};
use crate::connection::{Connections, MOST_MOVED};
use crate::{CallError, Cause, CloseReason, ConnId, Error, Event, Responder};

/// A caller that reads nothing for this long loses its call rather than hold the upstream back.
pub(crate) const SLOW_CALLER: Duration = Duration::from_secs(1);
pub(crate) const NO_ROOM_FOR_CALLER: Error =
    Error::Denied("the relay has no room for what the caller leaves unread; raise its pool.size");

/// The code and the text with which a relay fails its caller.
pub(crate) fn relayed_failure(error: &CallError) -> (u32, String) {
    match error {
        CallError::Failed { code, message } => (*code, message.clone()),
        CallError::NeverSent(cause) => {
            (CallError::NOT_RELAYED, format!("the call never reached the upstream: {cause}"))
        }
        CallError::OutcomeUnknown(cause) => {
            (CallError::IN_DOUBT, format!("the upstream may have acted on the call: {cause}"))
        }
    }
}

pub(super) fn fail_caller(connections: &mut Connections, caller: Responder, error: &CallError) {
    let (code, text) = relayed_failure(error);
    // If its connection has closed, the caller hears of that.
    let _ = send_failure(connections, caller, code, &text);
}

impl Calls {
    /// Ends a relay that never began.
    #[cold]
    pub(super) fn refuse_relay(
        &mut self,
        connections: &mut Connections,
        responder: Responder,
        token: u64,
        cause: Cause,
    ) {
        let error = CallError::NeverSent(cause);
        fail_caller(connections, responder, &error);
        self.streams.close(responder.into());
        connections.events.push_back(Event::Relayed { responder, token, result: Err(error) });
    }

    /// The upstream's call has ended with no answer.
    pub(in crate::calls) fn on_upstream_lost(
        &mut self,
        connections: &mut Connections,
        key: usize,
        error: CallError,
    ) {
        let (responder, token) = self.report_relay(key);
        connections.events.push_back(Event::Relayed {
            responder,
            token,
            result: Err(error.clone()),
        });
        self.pass_back(connections, key, Err(error));
    }

    /// Ends a relay at any stage, and tells the upstream and the application. Gives the error for its
    /// caller.
    #[cold]
    pub(in crate::calls) fn drop_relay(
        &mut self,
        connections: &mut Connections,
        key: usize,
        cause: Cause,
    ) -> (Responder, CallError) {
        let Relay { responder, token, stage, .. } = self.relays.remove(key);
        self.streams.close(responder.into());
        let unreported = match stage {
            Stage::Waiting(_) => Some(CallError::NeverSent(cause.clone())),
            Stage::Open(call) => {
                self.withdraw(connections, call, cause.clone()).map(|(_, error)| error)
            }
            Stage::Reported | Stage::Responding | Stage::Failing(_) => None,
        };
        let event = |error| Event::Relayed { responder, token, result: Err(error) };
        connections.events.extend(unreported.clone().map(event));
        (responder, unreported.unwrap_or(CallError::OutcomeUnknown(cause)))
    }

    /// The same while its caller still waits.
    pub(super) fn fail_relay(&mut self, connections: &mut Connections, key: usize, cause: Cause) {
        let (caller, error) = self.drop_relay(connections, key, cause);
        fail_caller(connections, caller, &error);
    }

    /// Ends the relays of a closed connection's calls.
    pub(in crate::calls) fn drop_relays_from(
        &mut self,
        connections: &mut Connections,
        caller: ConnId,
    ) {
        let Some(on) = self.relays.connections.get(caller) else { return };
        let mut keys = Vec::from_iter(on.by_responder.values().copied());
        keys.sort_unstable_by_key(|key| self.relays.all[*key].responder.0.serial);
        keys.into_iter().for_each(|key| _ = self.drop_relay(connections, key, Cause::Cancelled));
    }

    /// Sees to the requests that waited for a connection which has closed.
    pub(crate) fn on_superseded(
        &mut self,
        connections: &mut Connections,
        (conn, reason): (ConnId, &CloseReason),
        successor: Option<ConnId>,
    ) {
        successor.into_iter().for_each(|successor| self.move_relays(conn, successor));
        while let Some(key) = self.relays.first(conn, RelayLine::Requests) {
            self.fail_relay(connections, key, Cause::Closed(reason.clone().into()));
        }
        self.relays.connections.remove(conn);
    }

    /// Sets aside what has stayed, and ends the waits that are too long. Says whether any goes on.
    pub(in crate::calls) fn tick_relays(
        &mut self,
        connections: &mut Connections,
        now: Instant,
    ) -> bool {
        let (mut moved, mut is_any_waiting, mut overdue) = (0, false, Vec::new());
        for (key, relay) in &mut self.relays.all {
            if moved < MOST_MOVED {
                moved += relay.to_upstream.set_old_aside(connections);
                moved += relay.to_caller.set_old_aside(connections);
            }
            is_any_waiting |= relay.place.is_some()
                || relay.to_upstream.is_in_a_pool()
                || relay.to_caller.is_in_a_pool();
            overdue.extend(relay.why_overdue(connections, now).map(|cause| (key, cause)));
        }
        for (key, cause) in overdue {
            let line = self.relays.all.get(key).map(|relay| relay.place);
            line.inspect(|_| self.fail_relay(connections, key, cause));
            // Those behind it may ask for less.
            if let Some(Some((conn, ..))) = line {
                self.resume_relays(connections, conn);
            }
        }
        is_any_waiting
    }
}

impl Relay {
    fn why_overdue(&mut self, connections: &mut Connections, now: Instant) -> Option<Cause> {
        if let Stage::Waiting(destination) = &self.stage {
            return (destination.give_up_at <= now).then_some(Cause::TimedOut);
        } else if self.to_caller.is_empty() {
            return None;
        }
        let still_for = now - *self.still_since.get_or_insert(now);
        // A response that waits its turn behind others shows nothing of how fast the caller reads.
        let is_slow = match self.place {
            Some((caller, ..)) => connections.is_stuck(caller.index()),
            None => still_for >= SLOW_CALLER,
        };
        let patience = connections.endpoint.local.settings.operation_timeout;
        let is_overdue = is_slow && self.to_caller.cannot_make_way(connections)
            || self.place.is_some() && still_for >= patience;
        is_overdue.then(|| Cause::Refused(NO_ROOM_FOR_CALLER.into()))
    }
}

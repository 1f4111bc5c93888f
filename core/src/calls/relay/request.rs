//! Sending a relay's request upstream, at once or when there is room.

use std::time::{Duration, Instant};

use super::{Destination, Relay, RelayLine, Stage};
use crate::calls::Calls;
use crate::connection::{Body, Connections, Unread};
use crate::{CallId, Cause, ConnId, Error, Message, Refused, Responder};

impl Calls {
    pub(crate) fn relay(
        &mut self,
        connections: &mut Connections,
        (responder, method, body): (Responder, u32, Message<'_>),
        upstream: ConnId,
        token: u64,
    ) {
        let (prospects, now) = (self.prospects(connections, responder), self.clock.now());
        let is_live = connections.find(upstream).is_some_and(|at| connections.slots[at].is_live());
        let refusal = match self.relay_at(responder.into()) {
            Some(_) => {
                Some(Error::Denied("a call with its serial number is being relayed already"))
            }
            None => (!is_live).then_some(Error::Closed),
        };
        if let Some(cause) = prospects.expiry.or(refusal.map(|error| Cause::Refused(error.into())))
        {
            return self.refuse_relay(connections, responder, token, cause);
        }
        let (deadline, patience) =
            (prospects.deadline, connections.endpoint.local.settings.operation_timeout);
        let give_up_at = deadline.into_iter().fold(now + patience, Instant::min);
        let destination = Destination { upstream, method, deadline, give_up_at };
        let key = self.relays.all.vacant_key();
        let outcome = match self.relays.first(upstream, RelayLine::Requests) {
            Some(_) => Err(Refused { error: Error::Full, buf: body }),
            None => self.call_upstream(connections, (responder, key), destination, body, now),
        };
        let (stage, request) = match outcome {
            Ok(call) => (Stage::Open(call), None),
            Err(Refused { error: Error::Full, buf }) => {
                (Stage::Waiting(destination), Some(connections.keep(buf)))
            }
            Err(Refused { error, .. }) => {
                let cause = Cause::Refused(error.into());
                return self.refuse_relay(connections, responder, token, cause);
            }
        };
        let is_waiting = request.is_some();
        let relay = Relay {
            responder,
            token,
            stage,
            request,
            to_upstream: Unread::default(),
            to_caller: Unread::default(),
            place: None,
            still_since: None,
        };
        self.relays.all.insert(relay);
        self.relays
            .connections
            .get_or_default(responder.conn())
            .by_responder
            .insert(responder, key);
        self.streams.pause(responder.into());
        if is_waiting {
            self.relays.join_line(key, upstream, RelayLine::Requests);
            connections.endpoint.start_ticks();
        }
    }

    /// It is [`Error::Full`] too while the upstream is opening or closing, since then a
    /// successor may take the call.
    fn call_upstream<B: Body>(
        &mut self,
        connections: &mut Connections,
        (responder, key): (Responder, usize),
        Destination { upstream, method, deadline, .. }: Destination,
        request: B,
        now: Instant,
    ) -> Result<CallId, Refused<B>> {
        let slot = &connections.slots[upstream.index()];
        if slot.link.is_none() || !slot.is_usable() {
            return Err(Refused { error: Error::Full, buf: request });
        }
        let left =
            deadline.map_or(Duration::MAX, |deadline| deadline.saturating_duration_since(now));
        let mark =
            |call: CallId| if responder.is_streamed() { call.streamed() } else { call }.relayed();
        let call = connections.on_behalf_of_calls(upstream.index(), |connections| {
            self.call_marked(connections, (upstream, method, request), (left, key as u64), mark)
        })?;
        self.streams.pause(call.into());
        Ok(call)
    }

    /// Gives the relays that wait for room on this connection their turn.
    pub(in crate::calls) fn resume_relays(&mut self, connections: &mut Connections, conn: ConnId) {
        for line in [RelayLine::Responses, RelayLine::Requests] {
            while let Some(key) = self.relays.first(conn, line) {
                self.send_request(connections, key);
                self.advance_relay(connections, key);
                if self.relays.first(conn, line) == Some(key) {
                    break;
                }
            }
        }
    }

    /// Does nothing unless the request is waiting.
    fn send_request(&mut self, connections: &mut Connections, key: usize) {
        let (relay, now) = (&mut self.relays.all[key], self.clock.now());
        let (Stage::Waiting(destination), responder) = (&relay.stage, relay.responder) else {
            return;
        };
        let destination = *destination;
        if destination.give_up_at <= now {
            return self.fail_relay(connections, key, Cause::TimedOut);
        }
        let request = relay.request.take().expect("it is kept until it has been sent");
        match self.call_upstream(connections, (responder, key), destination, request, now) {
            Ok(call) => {
                self.relays.all[key].stage = Stage::Open(call);
                self.relays.leave_line(key);
            }
            Err(Refused { error: Error::Full, buf }) => self.relays.all[key].request = Some(buf),
            Err(Refused { error, .. }) => {
                self.fail_relay(connections, key, Cause::Refused(error.into()))
            }
        }
    }

    /// Has the requests that wait for one upstream wait for its successor.
    pub(in crate::calls) fn move_relays(&mut self, upstream: ConnId, successor: ConnId) {
        while let Some(key) = self.relays.first(upstream, RelayLine::Requests) {
            self.relays.leave_line(key);
            self.relays.join_line(key, successor, RelayLine::Requests);
            if let Stage::Waiting(destination) = &mut self.relays.all[key].stage {
                destination.upstream = successor;
            }
        }
    }
}

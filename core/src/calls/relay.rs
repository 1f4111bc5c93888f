//! Passing a peer's call on to an **upstream**, and what comes of it back.
//!
//! What cannot go on at once is kept, on the account of the connection that it came from. A stream's
//! credit goes back only as its items go on, so each side is held back by the other.

use std::collections::HashMap;
use std::time::{Duration, Instant};

use dlv_list::{Index, VecList};
use slab::Slab;

use super::{Calls, send_failure, tag};
use crate::connection::{Body, Connections, MOST_MOVED, Unread, WhenFull};
use crate::wire::tag::kind;
use crate::{
    CallError, CallId, Cause, CloseReason, ConnId, Error, Event, KeptMessage, Message,
    PerConnection, Refused, Responder, StreamEnd,
};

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

struct Relay {
    responder: Responder,
    token: u64,
    stage: Stage,
    /// While it waits. It is never set aside, since it is meant to hold its caller back.
    request: Option<KeptMessage>,
    to_upstream: Unread<KeptMessage>,
    /// Items, and in the end the response.
    to_caller: Unread<KeptMessage>,
    /// Its place in a line, while its request or its response waits for room.
    place: Option<Place>,
    /// The first tick at which it had something for the caller, since the caller last took anything.
    still_since: Option<Instant>,
}

enum Stage {
    Waiting(Destination),
    Open(CallId),
    /// The application has been told the outcome, which is about to be passed back.
    Reported,
    Responding,
    Failing(CallError),
}

#[derive(Clone, Copy)]
struct Destination {
    upstream: ConnId,
    method: u32,
    deadline: Option<Instant>,
    /// The request waits no longer than this.
    give_up_at: Instant,
}

#[derive(Clone, Copy)]
enum Line {
    Requests,
    Responses,
}

type Place = (ConnId, Line, Index<usize>);

#[derive(Default)]
struct OnConnection {
    /// The relays of the peer's calls.
    by_responder: HashMap<Responder, usize>,
    /// By [`Line`]: the relays that wait for room on it.
    lines: [VecList<usize>; 2],
}

#[derive(Default)]
pub(super) struct Relays {
    all: Slab<Relay>,
    connections: PerConnection<OnConnection>,
}

impl Relays {
    pub(super) fn is_empty(&self) -> bool {
        self.all.is_empty()
    }

    fn first(&self, conn: ConnId, line: Line) -> Option<usize> {
        self.connections.get(conn)?.lines[line as usize].front().copied()
    }

    fn join_line(&mut self, key: usize, conn: ConnId, line: Line) {
        let waiting = &mut self.connections.get_or_default(conn).lines[line as usize];
        self.all[key].place.get_or_insert_with(|| (conn, line, waiting.push_back(key)));
    }

    fn leave_line(&mut self, key: usize) {
        if let Some((conn, line, index)) = self.all[key].place.take() {
            self.connections.get_mut(conn).and_then(|on| on.lines[line as usize].remove(index));
        }
    }

    fn remove(&mut self, key: usize) -> Relay {
        self.leave_line(key);
        let relay = self.all.remove(key);
        if let Some(on) = self.connections.get_mut(relay.responder.conn()) {
            on.by_responder.remove(&relay.responder);
        }
        relay
    }
}

/// The way out.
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
        let outcome = match self.relays.first(upstream, Line::Requests) {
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
            self.relays.join_line(key, upstream, Line::Requests);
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
    pub(super) fn resume_relays(&mut self, connections: &mut Connections, conn: ConnId) {
        for line in [Line::Responses, Line::Requests] {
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
    pub(super) fn move_relays(&mut self, upstream: ConnId, successor: ConnId) {
        while let Some(key) = self.relays.first(upstream, Line::Requests) {
            self.relays.leave_line(key);
            self.relays.join_line(key, successor, Line::Requests);
            if let Stage::Waiting(destination) = &mut self.relays.all[key].stage {
                destination.upstream = successor;
            }
        }
    }
}

/// Items, and the way back.
impl Calls {
    /// The relay that this end of a call, streamed or plain, belongs to.
    pub(super) fn relay_at(&self, end: StreamEnd) -> Option<usize> {
        match end {
            StreamEnd::Caller(call) if call.is_relayed() => {
                self.token_of(call).map(|key| key as usize)
            }
            StreamEnd::Caller(_) => None,
            StreamEnd::Server(call) => {
                self.relays.connections.get(call.conn())?.by_responder.get(&call).copied()
            }
        }
    }

    pub(super) fn relay_item(
        &mut self,
        connections: &mut Connections,
        key: usize,
        from: StreamEnd,
        mut item: Message<'_>,
    ) {
        let relay = &mut self.relays.all[key];
        let (waiting, to) = match (from, &relay.stage) {
            (StreamEnd::Caller(_), _) => (&mut relay.to_caller, Some(relay.responder.into())),
            (_, Stage::Open(call)) => (&mut relay.to_upstream, Some((*call).into())),
            (_, Stage::Waiting(_)) => (&mut relay.to_upstream, None),
            _ => return,
        };
        if let Some(to) = to.filter(|_| waiting.is_empty()) {
            let len = item.len();
            match self.streams.send(connections, to, item) {
                Ok(()) => return self.streams.note_read(connections, from, len),
                Err(refused) => item = refused.buf,
            }
        }
        let item = connections.keep(item);
        waiting.push_item(connections, item);
        connections.endpoint.start_ticks();
        self.advance_relay(connections, key);
    }

    /// The upstream has answered. Gives the responder and the token for the application's event.
    pub(crate) fn report_relay(&mut self, key: usize) -> (Responder, u64) {
        let relay = &mut self.relays.all[key];
        (relay.stage, relay.to_upstream) = (Stage::Reported, Unread::default());
        (relay.responder, relay.token)
    }

    /// Passes on what was [reported](Self::report_relay), unless the application has ended the relay.
    pub(crate) fn pass_back(
        &mut self,
        connections: &mut Connections,
        key: usize,
        outcome: Result<Message<'_>, CallError>,
    ) {
        let Some(relay) = self.relays.all.get_mut(key) else { return };
        let mut response = match outcome {
            Ok(response) => response,
            Err(error) => {
                relay.stage = Stage::Failing(error);
                return self.advance_relay(connections, key);
            }
        };
        if relay.to_caller.is_empty() {
            match respond(connections, relay.responder, response) {
                Ok(()) => return self.complete_relay(key),
                Err(refused) => response = refused.buf,
            }
        }
        let response = connections.keep(response);
        relay.stage = Stage::Responding;
        relay.to_caller.push_item(connections, response);
        connections.endpoint.start_ticks();
        if connections.is_stuck(relay.responder.conn().index())
            && relay.to_caller.cannot_make_way(connections)
        {
            return self.fail_relay(connections, key, Cause::Refused(NO_ROOM_FOR_CALLER.into()));
        }
        self.advance_relay(connections, key);
    }

    /// Sends all that can go now, but for the request.
    pub(super) fn advance_relay(&mut self, connections: &mut Connections, key: usize) {
        if !self.relays.all.contains(key) {
            return;
        }
        let to_upstream = self.feed_upstream(connections, key);
        for outcome in [to_upstream, self.feed_caller(connections, key)] {
            match outcome {
                // A connection that is closing ends the relay when it has closed.
                Ok(()) | Err(Error::Full | Error::Closed) => {}
                Err(error) => {
                    return self.fail_relay(connections, key, Cause::Refused(error.into()));
                }
            }
        }
    }

    fn feed_upstream(&mut self, connections: &mut Connections, key: usize) -> Result<(), Error> {
        let Relay { responder, stage: Stage::Open(call), to_upstream, .. } =
            &mut self.relays.all[key]
        else {
            return Ok(());
        };
        while !to_upstream.is_empty() {
            self.streams.pass_oldest(
                connections,
                to_upstream,
                (*responder).into(),
                (*call).into(),
            )?;
        }
        if self.streams.get((*responder).into()).is_some_and(|stream| stream.is_finished) {
            self.streams.finish(connections, *call);
        }
        Ok(())
    }

    fn feed_caller(&mut self, connections: &mut Connections, key: usize) -> Result<(), Error> {
        let Relay { responder, stage, to_caller, still_since, .. } = &mut self.relays.all[key];
        let responder = *responder;
        // Once the upstream has answered, there is no end to give credit to.
        let from = if let Stage::Open(call) = stage { *call } else { CallId::NONE };
        while to_caller.len() > usize::from(matches!(stage, Stage::Responding)) {
            self.streams.pass_oldest(connections, to_caller, from.into(), responder.into())?;
            *still_since = None;
        }
        match (&*stage, to_caller.oldest()) {
            (Stage::Responding, Some(response)) => {
                if let Err(Refused { error, .. }) = respond(connections, responder, response) {
                    self.relays.join_line(key, responder.conn(), Line::Responses);
                    return Err(error);
                }
            }
            (Stage::Failing(error), _) => fail_caller(connections, responder, error),
            _ => return Ok(()),
        }
        self.complete_relay(key);
        Ok(())
    }

    fn complete_relay(&mut self, key: usize) {
        let Relay { responder, .. } = self.relays.remove(key);
        self.streams.close(responder.into());
    }
}

fn respond<B: Body>(
    connections: &mut Connections,
    to: Responder,
    response: B,
) -> Result<(), Refused<B>> {
    connections.on_behalf_of_calls(to.conn().index(), |connections| {
        connections.send(
            to.conn(),
            tag(to.0, kind::RESPONSE, 0).pack(),
            response,
            WhenFull::QueueOrRefuse,
        )
    })
}

fn fail_caller(connections: &mut Connections, caller: Responder, error: &CallError) {
    let (code, text) = relayed_failure(error);
    // If its connection has closed, the caller hears of that.
    let _ = send_failure(connections, caller, code, &text);
}

/// Failures.
impl Calls {
    /// Ends a relay that never began.
    #[cold]
    fn refuse_relay(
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
    pub(super) fn on_upstream_lost(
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
    pub(super) fn drop_relay(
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
    fn fail_relay(&mut self, connections: &mut Connections, key: usize, cause: Cause) {
        let (caller, error) = self.drop_relay(connections, key, cause);
        fail_caller(connections, caller, &error);
    }

    /// Ends the relays of a closed connection's calls.
    pub(super) fn drop_relays_from(&mut self, connections: &mut Connections, caller: ConnId) {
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
        while let Some(key) = self.relays.first(conn, Line::Requests) {
            self.fail_relay(connections, key, Cause::Closed(reason.clone().into()));
        }
        self.relays.connections.remove(conn);
    }

    /// Sets aside what has stayed, and ends the waits that are too long. Says whether any goes on.
    pub(super) fn tick_relays(&mut self, connections: &mut Connections, now: Instant) -> bool {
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

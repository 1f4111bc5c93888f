//! Calls and their responses, as a layer of tagged messages on connections.
//!
//! The caller keeps a table of its open calls. The server keeps no state for a plain one: a responder is
//! all that an answer needs. A streamed or relayed call has more, and a mark in its id that says so.

mod credit;
mod deadlines;
mod last_call;
mod leaving;
mod relay;
mod sampling;
mod streaming;
mod streams;
mod table;

use std::time::{Duration, Instant};

pub(crate) use deadlines::timeout_of;
pub(crate) use last_call::announce_last_call;
use last_call::is_unserved;
pub(crate) use relay::{NO_ROOM_FOR_CALLER, SLOW_CALLER, relayed_failure};
pub(crate) use table::Calls;

use crate::config::Settings;
use crate::connection::{Body, Connections, Wants, WhenFull};
use crate::wire::tag::{Tag, kind, pack_timeout, unpack_timeout};
use crate::{
    CallError, CallId, Cause, CloseReason, ConnId, Event, Message, Refused, Responder, Result,
    StreamEnd,
};

/// The longest text of a failure.
const MAX_TEXT: usize = 1 << 10;

#[inline(always)]
fn tag(call: CallId, kind: u8, number: u32) -> Tag {
    Tag::new(kind, number, call.serial)
}

/// Sends a failure, and leaves any state that its call has.
fn send_failure(connections: &mut Connections, to: Responder, code: u32, text: &str) -> Result<()> {
    let (index, tag) = (connections.usable(to.conn())?, tag(to.0, kind::FAILURE, code));
    let text = &text.as_bytes()[..text.len().min(MAX_TEXT)];
    connections.answer_with_what_fits(index, tag, text);
    connections.endpoint.board.meters.calls.note_failure_sent(code);
    Ok(())
}

/// How long the peer's call with this budget is worth waiting for.
fn patience(settings: &Settings, budget: u32) -> Duration {
    unpack_timeout(budget).unwrap_or(Duration::MAX).min(settings.operation_timeout)
}

/// The peer's call that a request or a cancel names.
#[inline(always)]
pub(crate) fn responder(conn: ConnId, tag: Tag) -> Responder {
    Responder(CallId { conn, serial: tag.serial })
}

impl Calls {
    #[inline(always)]
    pub(crate) fn call<B: Body>(
        &mut self,
        connections: &mut Connections,
        (conn, method, body): (ConnId, u32, B),
        timeout: Duration,
        token: u64,
    ) -> Result<CallId, Refused<B>> {
        self.open(connections, (conn, method, body), (timeout, token), (kind::CALL, |id| id))
    }

    #[inline(always)]
    fn open<B: Body>(
        &mut self,
        connections: &mut Connections,
        (conn, method, body): (ConnId, u32, B),
        (timeout, token): (Duration, u64),
        (kind, mark): (u8, impl FnOnce(CallId) -> CallId),
    ) -> Result<CallId, Refused<B>> {
        let is_below_limit = connections
            .slots
            .get(conn.index())
            .is_some_and(|found| found.open_calls() < self.per_connection);
        let id = match self.free_id(conn).filter(|_| is_below_limit) {
            Some(id) => id,
            None => match self.admit(connections, conn) {
                Ok(id) => id,
                Err(error) => return Err(Refused { error, buf: body }),
            },
        };
        let timeout = table::nanoseconds(timeout);
        let tag = Tag { budget: pack_timeout(timeout), ..tag(id, kind, method) };
        connections.send(conn, tag.pack(), body, WhenFull::Refuse)?;
        connections.slots[conn.index()].meters.open_calls.add(1);
        let id = mark(id);
        if kind == kind::STREAMED_CALL {
            // How long a stream lasts says nothing of its server's speed.
            self.sampler.pass_over();
        }
        self.insert(id, timeout, token);
        Ok(id)
    }

    #[cold]
    fn admit(&mut self, connections: &mut Connections, conn: ConnId) -> Result<CallId> {
        let index = connections.usable(conn)?;
        if connections.slots[index].open_calls() >= self.per_connection {
            return Err(connections.slots[index].refuse(Wants::CALL));
        }
        self.next_id(conn)
    }

    /// A call that is never sent, and so ends by its timeout unless it is cancelled.
    pub(crate) fn remind(&mut self, timeout: Duration, token: u64) -> Result<CallId> {
        let id = self.next_id(ConnId::NONE)?;
        self.sampler.pass_over();
        self.insert(id, table::nanoseconds(timeout), token);
        Ok(id)
    }

    #[inline(always)]
    pub(crate) fn respond<B: Body>(
        &mut self,
        connections: &mut Connections,
        to: Responder,
        body: B,
        when_full: WhenFull,
    ) -> Result<(), Refused<B>> {
        match connections.send(to.0.conn, tag(to.0, kind::RESPONSE, 0).pack(), body, when_full) {
            // With its mark, the id has matched no connection.
            Err(Refused { buf, .. }) if to.is_streamed() => {
                self.respond_to_streamed(connections, to, buf, when_full)
            }
            // Apart from the errors, so that success copies none of their bytes.
            Ok(()) => Ok(()),
            Err(refused) => Err(refused),
        }
    }

    pub(crate) fn fail(
        &mut self,
        connections: &mut Connections,
        to: Responder,
        code: u32,
        text: &str,
    ) -> Result<()> {
        send_failure(connections, to, code, text)?;
        if to.is_streamed() {
            self.on_answered(connections, to);
        }
        Ok(())
    }

    /// Fails a call for which the pool has had no room.
    pub(crate) fn fail_as_overloaded(&mut self, connections: &mut Connections, call: Responder) {
        let why = "the server's pool had no room for it in time; raise the server's pool.size";
        let _ = self.fail(connections, call, CallError::OVERLOADED, why);
    }

    /// Ends a call if it is open under exactly this id, marks included, and gives its token.
    #[inline(always)]
    pub(crate) fn end(&mut self, connections: &mut Connections, call: CallId) -> Option<u64> {
        let token = self.remove(call)?;
        connections.slots[call.conn.index()].meters.open_calls.subtract(1);
        Some(token)
    }

    /// Ends the call of any kind that a response or a failure is for, unless it has ended. Gives it,
    /// its token and its outcome.
    pub(crate) fn on_answer<'a>(
        &mut self,
        connections: &mut Connections,
        tag: Tag,
        message: Message<'a>,
    ) -> Option<(CallId, u64, Result<Message<'a>, CallError>)> {
        let (call, token) = self.find(message.conn(), tag.serial)?;
        self.end(connections, call);
        if call.is_streamed() {
            self.streams.close(call.into());
        }
        let outcome = match tag.kind {
            kind::RESPONSE => Ok(message),
            _ if is_unserved(connections, call.conn(), call.serial) => {
                Err(CallError::NeverSent(Cause::Draining))
            }
            _ => Err(failure(tag, &message)),
        };
        Some((call, token, outcome.inspect_err(|error| self.meters.calls.note_failure(error))))
    }

    /// Says whether it was still open.
    pub(crate) fn give_up(
        &mut self,
        connections: &mut Connections,
        call: CallId,
        cause: Cause,
    ) -> bool {
        let Some((token, error)) = self.withdraw(connections, call, cause) else { return false };
        match call.is_relayed() {
            true => self.on_upstream_lost(connections, token as usize, error),
            false => {
                connections.events.push_back(Event::Response { call, token, result: Err(error) })
            }
        }
        true
    }

    /// Ends a call before its answer, and tells its server. Gives its token and its error.
    fn withdraw(
        &mut self,
        connections: &mut Connections,
        call: CallId,
        cause: Cause,
    ) -> Option<(u64, CallError)> {
        let token = self.remove(call)?;
        if call.is_streamed() {
            self.streams.close(call.into());
        }
        let mut was_sent = false;
        if let Some(index) = connections.find(call.conn()) {
            connections.slots[index].meters.open_calls.subtract(1);
            was_sent =
                !connections.recall(index, |tag| tag.is_request() && tag.serial == call.serial);
            connections.slots[index].details.layers.has_given_up |= was_sent;
            if was_sent
                && !matches!(cause, Cause::Closed(_))
                && connections.slots[index].is_usable()
            {
                // It may end a wait of the server's that holds our request.
                connections.post(index, tag(call, kind::CANCEL, 0), &[]);
            }
            connections.nudge(index);
        }
        let is_in_doubt = was_sent && !is_unserved(connections, call.conn(), call.serial);
        let error = match is_in_doubt {
            true => CallError::OutcomeUnknown(cause),
            false => CallError::NeverSent(cause),
        };
        if call.conn != ConnId::NONE {
            self.meters.calls.note_failure(&error);
        }
        Some((token, error))
    }

    pub(crate) fn on_closed(
        &mut self,
        connections: &mut Connections,
        index: usize,
        reason: &CloseReason,
    ) {
        let conn = connections.slots[index].id;
        self.drop_relays_from(connections, conn);
        if connections.slots[index].open_calls() > 0 {
            for serial in self.take_list(conn) {
                if let Some((call, _)) = self.find(conn, serial) {
                    self.give_up(connections, call, Cause::Closed(Box::new(reason.clone())));
                }
            }
        }
        for end in self.streams.on(conn) {
            if let StreamEnd::Server(responder) = end {
                connections.events.push_back(Event::Cancelled { responder });
            }
        }
        self.streams.forget(conn);
        self.lookahead.remove(conn);
    }

    /// Says whether to leave a large message unread that has waited so long for the pool: a request
    /// that is overdue, which this fails, or a response or an item that nobody waits for.
    pub(crate) fn forgoes(
        &mut self,
        connections: &mut Connections,
        conn: ConnId,
        tag: Tag,
        waited: Duration,
    ) -> bool {
        if tag.is_request() {
            let is_overdue = waited >= patience(&connections.endpoint.local.settings, tag.budget);
            if is_overdue {
                self.fail_as_overloaded(connections, responder(conn, tag));
            }
            is_overdue
        } else if tag.is_item() {
            self.end_named_by(conn, tag).is_none_or(|end| self.streams.get(end).is_none())
        } else {
            tag.kind == kind::RESPONSE && self.find(conn, tag.serial).is_none()
        }
    }

    /// Does what streams and relays leave to the control thread's ticks. Says whether more are needed.
    pub(crate) fn tick(&mut self, connections: &mut Connections) -> bool {
        // On some hosts, reading the clock is a system call.
        if !self.streams.has_deadlines() && self.relays.is_empty() {
            return self.close_those_left(connections);
        }
        let now = self.clock.now();
        let (overdue, has_deadlines) = self.streams.overdue(now);
        for call in overdue {
            let event = self.end_served(connections, call, Cause::TimedOut);
            connections.events.extend(event);
        }
        has_deadlines | self.tick_relays(connections, now) | self.close_those_left(connections)
    }

    /// Ends the calls that are overdue, and returns the time.
    #[inline(never)]
    pub(crate) fn keep_deadlines(&mut self, connections: &mut Connections) -> Instant {
        let now = self.look();
        while let Some(call) = self.take_overdue(now) {
            self.give_up(connections, call, Cause::TimedOut);
        }
        now
    }

    /// Has the next deadline end a sleep.
    pub(crate) fn prepare_sleep(&mut self, connections: &mut Connections) {
        if !self.is_empty() {
            let now = self.keep_deadlines(connections);
            self.set_alarm(now);
        }
    }
}

/// The error in a failure's message.
fn failure(tag: Tag, text: &[u8]) -> CallError {
    // Copied first, so that the bytes that are checked are the bytes that are kept.
    let text = text[..text.len().min(MAX_TEXT)].to_vec();
    CallError::Failed { code: tag.number, message: String::from_utf8_lossy(&text).into_owned() }
}

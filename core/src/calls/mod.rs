//! Calls and their responses, as a layer of tagged messages on connections.
//!
//! The caller keeps a table of its open calls. The server keeps no state: a responder is all that
//! an answer needs.

mod last_call;
mod sampling;
mod table;

use std::time::{Duration, Instant};

pub(crate) use last_call::{announce_last_call, fail_as_too_late, is_unserved};
pub(crate) use table::Calls;

use crate::config::Settings;
use crate::connection::{Body, Connections, Wants, WhenFull};
use crate::wire::tag::{Tag, kind, pack_timeout, unpack_timeout};
use crate::{
    CallError, CallId, Cause, CloseReason, ConnId, Event, Message, Refused, Responder, Result,
};

/// The longest text of a failure.
const MAX_TEXT: usize = 1 << 10;

#[inline(always)]
fn tag(call: CallId, kind: u8, number: u32) -> Tag {
    Tag::new(kind, number, call.serial)
}

#[inline(always)]
pub(crate) fn respond<B: Body>(
    connections: &mut Connections,
    Responder(call): Responder,
    body: B,
    when_full: WhenFull,
) -> Result<(), Refused<B>> {
    connections.send(call.conn, tag(call, kind::RESPONSE, 0), body, when_full)
}

pub(crate) fn fail(
    connections: &mut Connections,
    Responder(call): Responder,
    code: u32,
    text: &str,
) -> Result<()> {
    let (index, tag) = (connections.usable(call.conn)?, tag(call, kind::FAILURE, code));
    let text = &text.as_bytes()[..text.len().min(MAX_TEXT)];
    connections.answer_with_what_fits(index, tag, text);
    connections.endpoint.board.meters.calls.note_failure_sent(code);
    Ok(())
}

/// Fails a call for which the pool has had no room.
pub(crate) fn fail_as_overloaded(connections: &mut Connections, responder: Responder) {
    let why = "the server's pool had no room for it in time; raise the server's pool.size";
    let _ = fail(connections, responder, CallError::OVERLOADED, why);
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
        let is_below_limit = connections
            .slots
            .get(conn.index())
            .is_some_and(|found| found.open_calls < self.per_connection);
        let id = match self.free_id(conn).filter(|_| is_below_limit) {
            Some(id) => id,
            None => match self.admit(connections, conn) {
                Ok(id) => id,
                Err(error) => return Err(Refused { error, buf: body }),
            },
        };
        let timeout = table::nanoseconds(timeout);
        let tag = Tag { budget: pack_timeout(timeout), ..tag(id, kind::CALL, method) };
        connections.send(conn, tag, body, WhenFull::Refuse)?;
        connections.slots[conn.index()].open_calls += 1;
        self.insert(id, timeout, token);
        Ok(id)
    }

    #[cold]
    fn admit(&mut self, connections: &mut Connections, conn: ConnId) -> Result<CallId> {
        let index = connections.usable(conn)?;
        if connections.slots[index].open_calls >= self.per_connection {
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

    /// Ends the call that a response or a failure is for, unless it has ended.
    #[inline(always)]
    pub(crate) fn on_answer<'a>(
        &mut self,
        connections: &mut Connections,
        tag: Tag,
        message: Message<'a>,
        outcome: impl FnOnce(Message<'a>) -> Result<Message<'a>, CallError>,
    ) -> Option<Event<'a>> {
        let call = CallId { conn: message.conn(), serial: tag.serial };
        let token = self.remove(call)?;
        connections.slots[call.conn.index()].open_calls -= 1;
        let result = outcome(message).inspect_err(|error| self.meters.calls.note_failure(error));
        Some(Event::Response { call, token, result })
    }

    /// Says whether it was still open.
    pub(crate) fn give_up(
        &mut self,
        connections: &mut Connections,
        call: CallId,
        cause: Cause,
    ) -> bool {
        let Some(token) = self.remove(call) else { return false };
        let mut was_sent = false;
        if let Some(index) = connections.find(call.conn) {
            connections.slots[index].open_calls -= 1;
            was_sent = !connections
                .recall(index, |tag| (tag.kind, tag.serial) == (kind::CALL, call.serial));
            connections.slots[index].details.has_given_up |= was_sent;
            if was_sent
                && !matches!(cause, Cause::Closed(_))
                && connections.slots[index].is_usable()
            {
                // It may end a wait of the server's that holds our request.
                connections.post(index, tag(call, kind::CANCEL, 0), &[]);
            }
            connections.nudge(index);
        }
        let is_in_doubt = was_sent && !is_unserved(connections, call.conn, call.serial);
        let error = if is_in_doubt {
            CallError::OutcomeUnknown(cause)
        } else {
            CallError::NeverSent(cause)
        };
        if call.conn != ConnId::NONE {
            self.meters.calls.note_failure(&error);
        }
        connections.events.push_back(Event::Response { call, token, result: Err(error) });
        true
    }

    pub(crate) fn on_closed(
        &mut self,
        connections: &mut Connections,
        index: usize,
        reason: &CloseReason,
    ) {
        if connections.slots[index].open_calls > 0 {
            for call in self.take_list(connections.slots[index].id) {
                self.give_up(connections, call, Cause::Closed(Box::new(reason.clone())));
            }
        }
    }

    /// Says whether to leave a large message unread that has waited so long for the pool: a request
    /// that is overdue, which this fails, or a response that nobody waits for.
    pub(crate) fn forgoes(
        &self,
        connections: &mut Connections,
        conn: ConnId,
        tag: Tag,
        waited: Duration,
    ) -> bool {
        match tag.kind {
            kind::CALL if waited >= patience(&connections.endpoint.local.settings, tag.budget) => {
                fail_as_overloaded(connections, responder(conn, tag));
                true
            }
            kind::RESPONSE => !self.is_open(CallId { conn, serial: tag.serial }),
            _ => false,
        }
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
pub(crate) fn failure(tag: Tag, text: &[u8]) -> CallError {
    // Copied first, so that the bytes that are checked are the bytes that are kept.
    let text = text[..text.len().min(MAX_TEXT)].to_vec();
    CallError::Failed { code: tag.number, message: String::from_utf8_lossy(&text).into_owned() }
}

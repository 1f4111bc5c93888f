//! The life of a streamed call: its request, then items either way, then its answer as its status.

use std::time::Duration;

use super::{Calls, responder, send_failure, tag, timeout_of};
use crate::connection::{Body, Connections, LastCall, WhenFull};
use crate::wire::Violation;
use crate::wire::tag::{Tag, kind};
use crate::{
    CallError, CallId, Cause, ConnId, Error, Event, Message, Refused, Responder, StreamEnd,
};

const NEEDS_VERSION_2: Error = Error::Denied(
    "a streamed call needs wire version 2, and the peer has only 1; upgrade the peer",
);

impl Calls {
    pub(crate) fn stream<B: Body>(
        &mut self,
        connections: &mut Connections,
        (conn, method, body): (ConnId, u32, B),
        timeout: Duration,
        token: u64,
    ) -> Result<CallId, Refused<B>> {
        self.call_marked(connections, (conn, method, body), (timeout, token), CallId::streamed)
    }

    /// Makes a call that is streamed, relayed or both.
    pub(super) fn call_marked<B: Body>(
        &mut self,
        connections: &mut Connections,
        (conn, method, body): (ConnId, u32, B),
        (timeout, token): (Duration, u64),
        mark: impl Fn(CallId) -> CallId,
    ) -> Result<CallId, Refused<B>> {
        let is_streamed = mark(CallId::NONE).is_streamed();
        let slot = connections.find(conn).map(|index| &connections.slots[index]);
        if is_streamed && slot.is_some_and(|slot| slot.link.is_some() && slot.terms.version < 2) {
            return Err(Refused { error: NEEDS_VERSION_2, buf: body });
        }
        let kind = if is_streamed { kind::STREAMED_CALL } else { kind::CALL };
        let call = self.open(connections, (conn, method, body), (timeout, token), (kind, mark))?;
        if is_streamed {
            self.streams.open(call.into(), None);
        }
        Ok(call)
    }

    /// Settles what had to wait for the peer's version. The connection's queue has yet to leave.
    pub(crate) fn on_version(&mut self, connections: &mut Connections, conn: ConnId, version: u8) {
        for end in self.streams.on(conn) {
            if version < 2 {
                self.give_up(connections, end.call(), Cause::Refused(NEEDS_VERSION_2.into()));
            } else if self.streams.get(end).is_some_and(|stream| stream.is_finished) {
                connections.post(conn.index(), tag(end.call(), kind::FINISH, 0), &[]);
            }
        }
    }

    /// Takes any message of a streamed call but its answer and its cancel.
    pub(crate) fn on_streamed<'a>(
        &mut self,
        connections: &mut Connections,
        tag: Tag,
        message: Message<'a>,
    ) -> Result<Option<Event<'a>>, Violation> {
        // What comes for a call that this side has ended is dropped.
        let Some(end) = self.end_named_by(message.conn(), tag) else { return Ok(None) };
        match (tag.kind, end) {
            (kind::STREAMED_CALL, StreamEnd::Server(call)) => {
                self.on_request(connections, call, tag, message)
            }
            (kind::FINISH, StreamEnd::Server(call)) => Ok(self.on_finish(connections, call)),
            _ if tag.is_item() => self.on_item(connections, end, message),
            _ if self.streams.on_credit(end, tag.number) => Ok(self.on_ready(connections, end)),
            _ => Ok(None),
        }
    }

    pub(super) fn end_named_by(&self, conn: ConnId, tag: Tag) -> Option<StreamEnd> {
        match tag.kind {
            kind::RESPONSE_ITEM | kind::CALL_CREDIT => {
                self.find(conn, tag.serial).map(|(call, _)| call.into())
            }
            _ => Some(Responder(responder(conn, tag).0.streamed()).into()),
        }
    }

    fn on_request<'a>(
        &mut self,
        connections: &mut Connections,
        responder: Responder,
        tag: Tag,
        body: Message<'a>,
    ) -> Result<Option<Event<'a>>, Violation> {
        let conn = responder.conn();
        if self.streams.get(responder.into()).is_some() {
            return Err("a streamed call has the serial number of one that is open");
        }
        connections.slots[conn.index()].last_call =
            LastCall { serial: tag.serial, budget: tag.budget };
        if self.streams.count_served(conn) >= connections.endpoint.local.settings.streams {
            let why = "the connection has too many streamed calls open; raise the server's connection.streams";
            let _ = send_failure(connections, responder, CallError::OVERLOADED, why);
            return Ok(None);
        }
        // The caller cancels at its deadline. This one is for a caller that is frozen.
        let deadline = timeout_of(tag.budget).map(|timeout| self.clock.now() + timeout);
        deadline.inspect(|_| connections.endpoint.start_ticks());
        self.streams.open(responder.into(), deadline);
        Ok(Some(Event::Call { responder, method: tag.number, body }))
    }

    fn on_item<'a>(
        &mut self,
        connections: &mut Connections,
        end: StreamEnd,
        item: Message<'a>,
    ) -> Result<Option<Event<'a>>, Violation> {
        if !self.streams.on_item(connections, end, item.len())? {
            return Ok(None);
        }
        if let Some(key) = self.relay_at(end) {
            self.relay_item(connections, key, end, item);
            return Ok(None);
        }
        Ok(match end {
            StreamEnd::Server(responder) => Some(Event::CallItem { responder, item }),
            StreamEnd::Caller(call) => {
                self.token_of(call).map(|token| Event::ResponseItem { call, token, item })
            }
        })
    }

    fn on_finish(
        &mut self,
        connections: &mut Connections,
        responder: Responder,
    ) -> Option<Event<'static>> {
        if !self.streams.on_finish(responder) {
            return None;
        }
        let Some(key) = self.relay_at(responder.into()) else {
            return Some(Event::CallFinished { responder });
        };
        self.advance_relay(connections, key);
        None
    }

    /// An end whose item was refused may have room now.
    fn on_ready(
        &mut self,
        connections: &mut Connections,
        end: StreamEnd,
    ) -> Option<Event<'static>> {
        let Some(key) = self.relay_at(end) else { return Some(Event::StreamReady { end }) };
        self.advance_relay(connections, key);
        None
    }

    /// The connection has opened, or has room for what it refused to a stream or a relay.
    pub(crate) fn on_room(&mut self, connections: &mut Connections, conn: ConnId) {
        self.resume_relays(connections, conn);
        let mut ready = std::mem::take(&mut self.ready);
        self.streams.take_short_of_room(conn, |end| ready.push(end));
        for end in ready.drain(..) {
            // One relay's failure can end another's stream.
            if self.streams.get(end).is_some() {
                let event = self.on_ready(connections, end);
                connections.events.extend(event);
            }
        }
        self.ready = ready;
    }

    #[cold]
    pub(super) fn respond_to_streamed<B: Body>(
        &mut self,
        connections: &mut Connections,
        to: Responder,
        body: B,
        when_full: WhenFull,
    ) -> Result<(), Refused<B>> {
        connections.send(to.conn(), tag(to.0, kind::RESPONSE, 0).pack(), body, when_full)?;
        self.on_answered(connections, to);
        Ok(())
    }

    /// The application has answered a streamed call, which also ends its relay if it has one.
    pub(super) fn on_answered(&mut self, connections: &mut Connections, call: Responder) {
        self.streams.close(call.into());
        if let Some(key) = self.relay_at(call.into()) {
            self.drop_relay(connections, key, Cause::Cancelled);
        }
    }

    pub(crate) fn on_cancel(
        &mut self,
        connections: &mut Connections,
        conn: ConnId,
        tag: Tag,
    ) -> Option<Event<'static>> {
        let plain = responder(conn, tag);
        let streamed = Responder(plain.0.streamed());
        let call = if self.streams.get(streamed.into()).is_some() { streamed } else { plain };
        self.end_served(connections, call, Cause::Cancelled)
    }

    /// Ends a call whose caller has given up, and gives the event for that unless a relay has it.
    pub(super) fn end_served(
        &mut self,
        connections: &mut Connections,
        responder: Responder,
        cause: Cause,
    ) -> Option<Event<'static>> {
        self.streams.close(responder.into());
        let Some(key) = self.relay_at(responder.into()) else {
            return Some(Event::Cancelled { responder });
        };
        self.drop_relay(connections, key, cause);
        None
    }
}

//! A streamed call's items at either end, from their arrival until the application takes them.
//!
//! They are in no queue of the connection's, and their credit goes back only as they are taken. So a
//! stream that is not read holds up nothing else.

use super::Connection;
use super::connection::Shared;
use super::hub::Core;
use super::inbound::Inbound;
use super::lines::Condition;
use super::state::State;
use super::waiter::Unfinished;
use crate::connection::{Connections, MOST_MOVED, Unread};
use crate::{CallError, CallId, Endpoint, Error, KeptMessage, Message, Result, StreamEnd};

#[derive(Default)]
pub(super) struct StreamInbox {
    pub(super) items: Unread<KeptMessage>,
    /// At the caller's end, once it has come and until it is taken.
    pub(super) response: Unread<KeptMessage>,
    /// No more items will come: they are complete, or else this is why not.
    pub(super) ending: Option<Result<()>>,
    /// It is among the streams that the upkeep looks at.
    is_listed: bool,
}

/// One end of a streamed call, on its connection.
#[derive(Clone, Copy)]
pub(super) struct CallEnd<'a> {
    pub(super) connection: &'a Connection,
    pub(super) end: StreamEnd,
}

impl CallEnd<'_> {
    pub(super) async fn recv(self) -> Result<Option<KeptMessage>> {
        let attempt = |core: &mut Core| self.connection.shared.try_item(core, self.end);
        self.connection.hub().until(Condition::Item(self.end.into()), attempt).await
    }

    /// Repeats `send` until there is credit and room for its item.
    pub(super) async fn send(
        self,
        mut send: impl FnMut(&mut Endpoint, StreamEnd) -> Result<()>,
    ) -> Result<()> {
        let attempt = |core: &mut Core| {
            send(core.endpoint()?, self.end).map_err(|error| self.unfinished(core, error))
        };
        self.connection.hub().until(Condition::ItemRoom(self.end.into()), attempt).await
    }

    /// What the refusal of an item means to a future. A caller is given its call's own error.
    pub(super) fn unfinished(self, core: &mut Core, error: Error) -> Unfinished {
        let inbound = core.state.inbound(self.connection.shared.first);
        match (&error, inbound.streams.get(&self.end).and_then(|inbox| inbox.ending.as_ref())) {
            (Error::Closed | Error::StreamEnded, Some(Err(failure @ Error::Call(_)))) => {
                failure.clone().into()
            }
            _ => inbound.unfinished_on(self.end.conn(), error),
        }
    }
}

impl Shared {
    /// The inbox of a stream that has an item to take, or `None` after its last.
    pub(super) fn try_inbox<'a>(
        &self,
        state: &'a mut State,
        end: StreamEnd,
    ) -> Result<Option<&'a mut StreamInbox>, Unfinished> {
        let inbound = state.inbound(self.first);
        let has_closed = inbound.leg(end.conn()).is_none();
        let Some(inbox) = inbound.streams.get(&end) else {
            return if end.call().is_streamed() {
                Err(Error::StreamEnded.into())
            } else {
                Ok(None)
            };
        };
        match &inbox.ending {
            _ if !inbox.items.is_empty() => Ok(inbound.streams.get_mut(&end)),
            None => Err(Unfinished::Later),
            Some(Ok(())) => Ok(None),
            Some(Err(Error::StreamEnded)) if has_closed => {
                Err(inbound.unfinished_on(end.conn(), Error::Closed))
            }
            Some(Err(error)) => Err(error.clone().into()),
        }
    }

    pub(super) fn try_item(
        &self,
        core: &mut Core,
        end: StreamEnd,
    ) -> Result<Option<KeptMessage>, Unfinished> {
        let taken = self.try_inbox(&mut core.state, end)?.and_then(|inbox| inbox.items.take());
        if let (Some((item, _)), Ok(endpoint)) = (&taken, core.endpoint()) {
            endpoint.calls.streams.note_read(&mut endpoint.connections, end, item.len());
        }
        Ok(taken.map(|(item, _)| item))
    }
}

impl Connection {
    /// Its owner has been dropped. A call of this side's is cancelled.
    pub(super) fn forget_stream(&self, end: StreamEnd) {
        let Ok(mut core) = self.hub().lock() else { return };
        core.state.end_items(end, Err(Error::StreamEnded));
        core.state.inbound(self.shared.first).streams.remove(&end);
        if let (StreamEnd::Caller(call), Ok(endpoint)) = (end, core.endpoint()) {
            endpoint.cancel(call);
        }
    }
}

impl Inbound {
    pub(super) fn open_stream(&mut self, endpoint: &mut Endpoint, end: StreamEnd) {
        endpoint.pause_stream(end);
        self.streams.insert(end, StreamInbox::default());
    }
}

impl State {
    fn inbox(&mut self, end: StreamEnd) -> Option<&mut StreamInbox> {
        self.owner_of(end.conn())?.streams.get_mut(&end)
    }

    pub(super) fn on_item(&mut self, endpoint: &mut Endpoint, end: StreamEnd, item: Message<'_>) {
        self.store(endpoint, end, item, |inbox| &mut inbox.items);
        self.lines.wake_first(Condition::Item(end.into()));
    }

    pub(super) fn on_status(
        &mut self,
        endpoint: &mut Endpoint,
        call: CallId,
        status: Result<Message<'_>, CallError>,
    ) {
        let store =
            |response| self.store(endpoint, call.into(), response, |inbox| &mut inbox.response);
        let ending = status.map(store).map_err(Error::from);
        self.end_items(call.into(), ending);
    }

    fn store(
        &mut self,
        endpoint: &mut Endpoint,
        end: StreamEnd,
        message: Message<'_>,
        queue: fn(&mut StreamInbox) -> &mut Unread<KeptMessage>,
    ) {
        let Some(inbox) = self.inbox(end) else { return };
        let message = endpoint.keep(message);
        queue(inbox).push_item(&mut endpoint.connections, message);
        if !std::mem::replace(&mut inbox.is_listed, true) {
            self.aging_streams.push_back((self.first_of(end.conn()), end));
        }
    }

    /// Only the first ending counts, but each may be news to a sender.
    pub(super) fn end_items(&mut self, end: StreamEnd, ending: Result<()>) {
        let Some(inbox) = self.inbox(end) else { return };
        inbox.ending.get_or_insert(ending);
        for condition in [Condition::Item, Condition::ItemRoom, Condition::Status] {
            self.lines.wake_first(condition(end.into()));
        }
    }

    pub(super) fn age_streams(&mut self, connections: &mut Connections) {
        let mut moved = 0;
        for _ in 0..self.aging_streams.len() {
            let Some((first, end)) = self.aging_streams.pop_front() else { break };
            let inbound = self.inbound.get_mut(&first);
            let Some(inbox) = inbound.and_then(|inbound| inbound.streams.get_mut(&end)) else {
                continue;
            };
            moved +=
                inbox.items.set_old_aside(connections) + inbox.response.set_old_aside(connections);
            // What came on a connection that has closed is in nobody's way.
            inbox.is_listed = (inbox.items.is_in_a_pool() || inbox.response.is_in_a_pool())
                && connections.find(end.conn()).is_some();
            self.aging_streams.extend(inbox.is_listed.then_some((first, end)));
            if moved >= MOST_MOVED {
                break;
            }
        }
    }
}

//! The ends of the streamed calls that are open, on either side.
//!
//! An item goes straight into the link or is refused, so nothing of a stream is ever queued here, and
//! its status cannot overtake its items.

use std::collections::HashMap;
use std::time::Instant;

use dlv_list::{Index, VecList};

use super::credit::{FIRST_CREDIT, ReceiveCredit, cost};
use super::tag;
use crate::connection::{Body, Connections, Unread, WhenFull};
use crate::wire::Violation;
use crate::wire::tag::{Tag, kind};
use crate::{CallId, ConnId, Error, KeptMessage, PerConnection, Refused, Responder, StreamEnd};

pub(super) struct StreamState {
    /// For this side's items.
    credit: i64,
    /// For the peer's.
    given: ReceiveCredit,
    /// The peer's items count as read when their reader says so, and not as they are delivered.
    is_paused: bool,
    /// The caller has sent its last item.
    pub(super) is_finished: bool,
    wait: Option<Wait>,
    /// At the server's end. The caller's is in the table of calls.
    pub(super) deadline: Option<Instant>,
}

/// What an item was refused for.
#[derive(Clone, Copy)]
enum Wait {
    Credit,
    Room(Index<StreamEnd>),
}

#[derive(Default)]
struct OnConnection {
    streams: HashMap<StreamEnd, StreamState>,
    /// How many of them the peer has opened.
    served: usize,
    short_of_room: VecList<StreamEnd>,
    /// None of those has an earlier deadline.
    horizon: Option<Instant>,
}

#[derive(Default)]
pub(crate) struct Streams(PerConnection<OnConnection>);

impl StreamEnd {
    fn item_tag(self) -> Tag {
        match self {
            Self::Caller(call) => tag(call, kind::CALL_ITEM, 0),
            Self::Server(Responder(call)) => tag(call, kind::RESPONSE_ITEM, 0),
        }
    }

    fn credit_tag(self, bytes: usize) -> Tag {
        match self {
            Self::Caller(call) => tag(call, kind::RESPONSE_CREDIT, bytes as u32),
            Self::Server(Responder(call)) => tag(call, kind::CALL_CREDIT, bytes as u32),
        }
    }
}

impl Streams {
    pub(super) fn get(&self, end: StreamEnd) -> Option<&StreamState> {
        self.0.get(end.conn())?.streams.get(&end)
    }

    fn get_mut(&mut self, end: StreamEnd) -> Option<&mut StreamState> {
        self.0.get_mut(end.conn())?.streams.get_mut(&end)
    }

    pub(super) fn count_served(&self, conn: ConnId) -> usize {
        self.0.get(conn).map_or(0, |all| all.served)
    }

    pub(super) fn open(&mut self, end: StreamEnd, deadline: Option<Instant>) {
        let all = self.0.get_or_default(end.conn());
        let stream = StreamState {
            credit: FIRST_CREDIT as i64,
            given: ReceiveCredit::default(),
            is_paused: false,
            is_finished: false,
            wait: None,
            deadline,
        };
        all.streams.insert(end, stream);
        all.served += usize::from(matches!(end, StreamEnd::Server(_)));
        all.horizon = all.horizon.into_iter().chain(deadline).min();
    }

    /// Says whether it was open.
    pub(super) fn close(&mut self, end: StreamEnd) -> bool {
        let Some(all) = self.0.get_mut(end.conn()) else { return false };
        let Some(stream) = all.streams.remove(&end) else { return false };
        all.served -= usize::from(matches!(end, StreamEnd::Server(_)));
        if let Some(Wait::Room(place)) = stream.wait {
            all.short_of_room.remove(place);
        }
        true
    }

    /// A connection's ends, oldest first.
    pub(super) fn on(&self, conn: ConnId) -> Vec<StreamEnd> {
        let all = self.0.get(conn).into_iter().flat_map(|all| all.streams.keys().copied());
        let mut ends = Vec::from_iter(all);
        ends.sort_unstable_by_key(|end| (end.call().serial, matches!(end, StreamEnd::Server(_))));
        ends
    }

    pub(super) fn forget(&mut self, conn: ConnId) {
        self.0.remove(conn);
    }

    /// The served calls whose deadlines have passed, and whether any other has a deadline.
    pub(super) fn overdue(&mut self, now: Instant) -> (Vec<Responder>, bool) {
        let (mut overdue, mut has_deadlines) = (Vec::new(), false);
        for (_, all) in self.0.iter_mut() {
            if all.horizon.take_if(|horizon| *horizon <= now).is_some() {
                for (end, stream) in &all.streams {
                    match (*end, stream.deadline) {
                        (StreamEnd::Server(call), Some(due)) if due <= now => overdue.push(call),
                        (_, later) => all.horizon = all.horizon.into_iter().chain(later).min(),
                    }
                }
            }
            has_deadlines |= all.horizon.is_some();
        }
        overdue.sort_unstable_by_key(|call| (call.conn(), call.0.serial));
        (overdue, has_deadlines)
    }

    pub(super) fn has_deadlines(&mut self) -> bool {
        self.0.iter_mut().any(|(_, all)| all.horizon.is_some())
    }

    // Sending.

    pub(crate) fn send<B: Body>(
        &mut self,
        connections: &mut Connections,
        end: StreamEnd,
        item: B,
    ) -> Result<(), Refused<B>> {
        let conn = end.conn();
        let (index, all) = match self.sender(connections, end) {
            Ok(found) => found,
            Err(error) => return Err(Refused { error, buf: item }),
        };
        let stream = all.streams.get_mut(&end).expect("it was just found");
        if stream.credit <= 0 {
            stream.wait.get_or_insert(Wait::Credit);
            return Err(Refused { error: Error::Full, buf: item });
        }
        let mut len = item.max_len();
        // Until the connection is open, nobody knows whether the peer has streams.
        let outcome = match connections.slots[index].link {
            None => Err(Refused { error: Error::Full, buf: item }),
            Some(_) => connections.on_behalf_of_calls(index, |connections| {
                let before = connections.slots[index].meters.sent.bytes.get();
                connections.send(conn, end.item_tag().pack(), item, WhenFull::Refuse)?;
                // An encoder may have written less than it had room for.
                len = (connections.slots[index].meters.sent.bytes.get() - before) as usize;
                Ok(())
            }),
        };
        match &outcome {
            Ok(()) => stream.credit -= cost(len) as i64,
            Err(Refused { error: Error::Full, .. }) if stream.wait.is_none() => {
                stream.wait = Some(Wait::Room(all.short_of_room.push_back(end)));
            }
            Err(_) => {}
        }
        outcome
    }

    /// Sends the oldest of the items that have come at one end on at another, and counts it as read.
    pub(super) fn pass_oldest(
        &mut self,
        connections: &mut Connections,
        items: &mut Unread<KeptMessage>,
        from: StreamEnd,
        to: StreamEnd,
    ) -> Result<(), Error> {
        let Some(item) = items.oldest() else { return Ok(()) };
        self.send(connections, to, item)?;
        self.note_read(connections, from, item.len());
        items.take();
        Ok(())
    }

    /// The connection of an end that may still send.
    fn sender(
        &mut self,
        connections: &mut Connections,
        end: StreamEnd,
    ) -> Result<(usize, &mut OnConnection), Error> {
        if !end.call().is_streamed() {
            let why = "a plain call has no items; its caller must make it with `stream`";
            return Err(Error::Invalid(why.to_owned()));
        }
        let index = connections.usable(end.conn())?;
        let may_send =
            |stream: &StreamState| !stream.is_finished || matches!(end, StreamEnd::Server(_));
        let all =
            self.0.get_mut(end.conn()).filter(|all| all.streams.get(&end).is_some_and(may_send));
        Ok((index, all.ok_or(Error::StreamEnded)?))
    }

    pub(crate) fn finish(&mut self, connections: &mut Connections, call: CallId) {
        // On a closing connection items have been refused, so the server must not think that it has all.
        if let (Some(stream), Ok(index)) =
            (self.get_mut(call.into()), connections.usable(call.conn()))
            && !std::mem::replace(&mut stream.is_finished, true)
            && connections.slots[index].link.is_some()
        {
            connections.post(index, tag(call, kind::FINISH, 0), &[]);
        }
    }

    /// Says whether an item was waiting for this.
    pub(super) fn on_credit(&mut self, end: StreamEnd, bytes: u32) -> bool {
        let Some(stream) = self.get_mut(end) else { return false };
        stream.credit = stream.credit.saturating_add(bytes.into());
        let has_credit = stream.credit > 0;
        stream.wait.take_if(|wait| has_credit && matches!(wait, Wait::Credit)).is_some()
    }

    /// The ends that were waiting for room on the connection. The first of last time comes last, since
    /// it may have taken all the room then.
    pub(super) fn take_short_of_room(&mut self, conn: ConnId, mut wake: impl FnMut(StreamEnd)) {
        let Some(OnConnection { streams, short_of_room, .. }) = self.0.get_mut(conn) else {
            return;
        };
        let first = short_of_room.pop_front();
        for end in std::iter::from_fn(|| short_of_room.pop_front()).chain(first) {
            streams.entry(end).and_modify(|stream| stream.wait = None);
            wake(end);
        }
    }

    // Receiving.

    /// Says whether the item is for an end that is open.
    pub(super) fn on_item(
        &mut self,
        connections: &mut Connections,
        end: StreamEnd,
        len: usize,
    ) -> Result<bool, Violation> {
        let Some(stream) = self.get_mut(end) else { return Ok(false) };
        if stream.is_finished && matches!(end, StreamEnd::Server(_)) {
            return Err("an item follows its stream's finish");
        }
        stream.given.on_arrival(len)?;
        if !stream.is_paused {
            stream.give_credit(connections, end, cost(len));
        }
        Ok(true)
    }

    /// Says whether this finishes a stream that is open.
    pub(super) fn on_finish(&mut self, call: Responder) -> bool {
        self.get_mut(call.into())
            .is_some_and(|stream| !std::mem::replace(&mut stream.is_finished, true))
    }

    pub(crate) fn pause(&mut self, end: StreamEnd) {
        self.get_mut(end).into_iter().for_each(|stream| stream.is_paused = true);
    }

    pub(crate) fn resume(&mut self, connections: &mut Connections, end: StreamEnd) {
        if let Some(stream) = self.get_mut(end) {
            stream.is_paused = false;
            stream.give_credit(connections, end, usize::MAX);
        }
    }

    /// Counts one item of a paused stream as read.
    pub(crate) fn note_read(&mut self, connections: &mut Connections, end: StreamEnd, len: usize) {
        if let Some(stream) = self.get_mut(end) {
            stream.give_credit(connections, end, cost(len));
        }
    }
}

impl StreamState {
    fn give_credit(&mut self, connections: &mut Connections, end: StreamEnd, read: usize) {
        if let (Some(bytes), Some(index)) = (self.given.on_read(read), connections.find(end.conn()))
        {
            connections.post_ahead(index, end.credit_tag(bytes));
        }
    }
}

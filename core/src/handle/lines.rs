//! The futures that wait, each in the line of what it waits for.
//!
//! An event wakes only the first of a line. When that one has finished or is dropped, it wakes the
//! next, and so on until one finds nothing. So a wake costs the same however many wait.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Bound::{Excluded, Included, Unbounded};
use std::task::Waker;

use crate::memory::Residence;
use crate::{ConnId, Payload, StreamEnd, SubscriptionId, TopicId};

/// What a future waits for. All in one line need the same, so if the first is refused, all would be.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Condition {
    /// It has opened or closed.
    Standing(ConnId),
    /// A new status for the watcher with this key.
    Change(usize),
    /// The handle's own drain has begun, or ended.
    Draining,
    Drained,
    /// Nobody waits any more for the answer to the peer's call with this serial number.
    Cancel(ConnId, u64),
    /// At one end of a stream: an item or the end of them, room for one, and the caller's status.
    Item(StreamKey),
    ItemRoom(StreamKey),
    Status(StreamKey),
    /// Nothing but its deadline.
    Nap,
    Message(ConnId),
    Call(ConnId),
    Window(ConnId),
    Notice(ConnId),
    Room(ConnId, Work, Size),
    Request(u64),
    Update(SubscriptionId),
    Topic(TopicId, Size),
    Pool(Size),
}

/// A [`StreamEnd`] that can be ordered.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct StreamKey {
    conn: ConnId,
    serial: u64,
    is_caller: bool,
}

impl From<StreamEnd> for StreamKey {
    fn from(end: StreamEnd) -> Self {
        let is_caller = matches!(end, StreamEnd::Caller(_));
        Self { conn: end.conn(), serial: end.call().serial, is_caller }
    }
}

/// What needs room on a connection.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Work {
    Send,
    Call,
    Respond,
    AllocResponse,
    AllocRead,
    Operation,
    Transfer,
}

/// From this length on, a sixteenth more may well be more than the pool will ever have free.
const EXACT_FROM: usize = 256 << 10;

/// What a message asks of the pool, so that none waits behind one that asks more.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Size {
    /// Sending what lies in the pool is what frees it, so it must not wait behind one that needs memory.
    residence: Residence,
    /// Rounded up by at most a sixteenth, so that messages of mixed lengths stand in few lines.
    len: usize,
}

impl Size {
    pub(super) const NONE: Self = Self { residence: Residence::Outside, len: 0 };

    /// Every length that a frame always holds is one size.
    pub(super) fn of(len: usize) -> Self {
        let len = len.max(64);
        let step = if len < EXACT_FROM { 1 << (len.ilog2() - 4) } else { 1 };
        Self { residence: Residence::Outside, len: len.next_multiple_of(step) }
    }

    pub(super) fn of_buffer(buf: &impl Payload) -> Self {
        Self { residence: buf.residence(), ..Self::of(buf.as_ref().len()) }
    }
}

impl Condition {
    /// One for each of a connection's queues.
    pub(super) const ARRIVALS: [fn(ConnId) -> Self; 4] =
        [Self::Message, Self::Call, Self::Window, Self::Notice];

    /// Whether a newcomer must queue, and may not take the room that others have waited for.
    fn is_served_in_turn(self) -> bool {
        matches!(self, Self::Room(..) | Self::Topic(..) | Self::Pool(_))
    }

    /// Every call asks whether anyone waits for room, or for its cancel. So those lines are kept apart
    /// from the rest, and the answer is mostly that their map is empty.
    fn family(self) -> usize {
        match self {
            Self::Cancel(..) => 0,
            _ if self.is_served_in_turn() => 1,
            _ => 2,
        }
    }
}

/// A line, and the number that orders a future in it.
pub(super) type Place = (Condition, u64);

#[derive(Default)]
pub(super) struct Lines {
    /// By [family](Condition::family).
    asleep: [BTreeMap<Place, Waker>; 3],
    /// Those that were woken ahead of others and have yet to be polled, each with whether that was
    /// before the last upkeep.
    on_turn: BTreeMap<Place, bool>,
    /// The lines that the pool has refused, and that `PoolReady` is for.
    short_of_pool: BTreeSet<Condition>,
    /// To be woken once the lock is let go.
    pub(super) due: Vec<Waker>,
}

impl Lines {
    #[inline]
    fn first(&self, condition: Condition) -> Option<Place> {
        let family = Some(&self.asleep[condition.family()]).filter(|family| !family.is_empty())?;
        let first = family.range((condition, 0)..).next();
        first.map(|(place, _)| *place).filter(|(found, _)| *found == condition)
    }

    pub(super) fn is_awaited(&self, condition: Condition) -> bool {
        self.first(condition).is_some()
    }

    #[inline]
    fn has_one_on_turn(&self, condition: Condition) -> bool {
        !self.on_turn.is_empty()
            && self.on_turn.range((condition, 0)..=(condition, u64::MAX)).next().is_some()
    }

    /// Whether a newcomer has to go behind others that wait for room, without trying for it.
    #[inline]
    pub(super) fn must_queue(&self, condition: Condition) -> bool {
        condition.is_served_in_turn()
            && (self.first(condition).is_some() || self.has_one_on_turn(condition))
    }

    pub(super) fn sleep(&mut self, place: Place, waker: Waker) {
        self.asleep[place.0.family()].insert(place, waker);
    }

    /// Gives its waker, unless it has been woken.
    pub(super) fn leave(&mut self, place: Place) -> Option<Waker> {
        self.on_turn.remove(&place);
        self.asleep[place.0.family()].remove(&place)
    }

    pub(super) fn wake(&mut self, place: Place) {
        self.due.extend(self.asleep[place.0.family()].remove(&place));
    }

    /// Wakes a future that stands in no line.
    #[inline]
    pub(super) fn wake_outside(&mut self, waker: Option<Waker>) {
        self.due.extend(waker);
    }

    /// A future has left this place for good. If it was the first, it is the next one's turn.
    #[inline]
    pub(super) fn pass_on(&mut self, place: Place, was_woken: bool) {
        if was_woken
            || place.0.is_served_in_turn() && self.first(place.0).is_some_and(|first| place < first)
        {
            self.wake_first(place.0);
        }
    }

    #[inline]
    pub(super) fn wake_first(&mut self, condition: Condition) {
        if let Some(place) = self.first(condition) {
            self.give_turn(place);
        }
    }

    fn give_turn(&mut self, place @ (condition, _): Place) {
        let is_in_turn = condition.is_served_in_turn();
        if is_in_turn && self.has_one_on_turn(condition) {
            return;
        }
        self.wake(place);
        if is_in_turn || self.first(condition).is_some() {
            self.on_turn.insert(place, false);
        }
    }

    /// Wakes the first of each line from `start` on, for as long as `is_meant` holds.
    fn wake_each(&mut self, start: Condition, is_meant: impl Fn(Condition) -> bool) {
        let mut from = Included((start, 0));
        while let Some((&(condition, _), _)) =
            self.asleep[start.family()].range((from, Unbounded)).next()
            && is_meant(condition)
        {
            self.wake_first(condition);
            from = Excluded((condition, u64::MAX));
        }
    }

    pub(super) fn wake_for_room(&mut self, conn: ConnId) {
        let is_meant = |condition| matches!(condition, Condition::Room(id, ..) if id == conn);
        self.wake_each(Condition::Room(conn, Work::Send, Size::NONE), is_meant);
    }

    pub(super) fn wake_for_cancels(&mut self, conn: ConnId) {
        let is_meant = |condition| matches!(condition, Condition::Cancel(id, _) if id == conn);
        self.wake_each(Condition::Cancel(conn, 0), is_meant);
    }

    pub(super) fn wake_for_topic(&mut self, topic: TopicId) {
        let is_meant = |condition| matches!(condition, Condition::Topic(id, _) if id == topic);
        self.wake_each(Condition::Topic(topic, Size::NONE), is_meant);
    }

    pub(super) fn await_pool(&mut self, condition: Condition) {
        self.short_of_pool.insert(condition);
    }

    pub(super) fn wake_for_pool(&mut self) {
        std::mem::take(&mut self.short_of_pool)
            .into_iter()
            .for_each(|condition| self.wake_first(condition));
    }

    pub(super) fn wake_all(&mut self) {
        self.due
            .extend(std::mem::take(&mut self.asleep).into_iter().flat_map(BTreeMap::into_values));
    }

    pub(super) fn needs_upkeep(&self) -> bool {
        !self.on_turn.is_empty()
    }

    /// A future may be kept and never polled again, as a stream's is after a timeout. Its turn then
    /// goes to the next.
    pub(super) fn pass_on_unused_turns(&mut self) {
        let mut unused = Vec::new();
        self.on_turn.retain(|(condition, _), is_old| {
            unused.extend(is_old.then_some(*condition));
            !std::mem::replace(is_old, true)
        });
        unused.into_iter().for_each(|condition| self.wake_first(condition));
    }
}

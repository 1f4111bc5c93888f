//! What has come for one reader that has credit of its own: a subscription, or one end of a stream.
//!
//! A kept message counts towards its connection's allowance, or its sender's, and so would in time hold
//! up all else there. Those that stay unread therefore move to the heap, oldest first.

use std::collections::VecDeque;

use super::{Connections, KeptMessage};

/// The bytes that are moved to the heap at one go, which keeps the poll for a few milliseconds.
pub(crate) const MOST_MOVED: usize = 8 << 20;

pub(crate) struct Unread<T> {
    entries: VecDeque<T>,
    /// Counts of the oldest entries: those moved to the heap, and those already here at the last call of `age`.
    moved: usize,
    aged: usize,
}

impl<T> Default for Unread<T> {
    fn default() -> Self {
        Self { entries: VecDeque::new(), moved: 0, aged: 0 }
    }
}

impl<T> Unread<T> {
    pub(crate) fn len(&self) -> usize {
        self.entries.len()
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.entries.is_empty()
    }

    pub(crate) fn iter(&self) -> impl Iterator<Item = &T> {
        self.entries.iter()
    }

    pub(crate) fn oldest(&self) -> Option<&T> {
        self.entries.front()
    }

    pub(crate) fn push(&mut self, entry: T) {
        self.entries.push_back(entry);
    }

    /// Keeps only so many of the oldest.
    pub(crate) fn truncate(&mut self, len: usize) {
        self.entries.truncate(len);
        (self.moved, self.aged) = (self.moved.min(len), self.aged.min(len));
    }

    /// The oldest, and whether it was moved.
    pub(crate) fn take(&mut self) -> Option<(T, bool)> {
        let taken = (self.entries.pop_front()?, self.moved > 0);
        (self.moved, self.aged) = (self.moved.saturating_sub(1), self.aged.saturating_sub(1));
        Some(taken)
    }

    /// Undoes [`take`](Self::take). If it was not moved, any behind it that have been will be again.
    pub(crate) fn put_back(&mut self, entry: T, was_moved: bool) {
        self.entries.push_front(entry);
        (self.moved, self.aged) = (if was_moved { self.moved + 1 } else { 0 }, self.aged + 1);
    }

    /// Whether any has yet to be moved.
    pub(crate) fn is_in_a_pool(&self) -> bool {
        self.moved < self.len()
    }

    /// Moves entries to the heap, oldest first, until `move_one` returns `None`. Returns the sum of the
    /// costs that it reported.
    pub(crate) fn move_all_out(&mut self, move_one: impl FnMut(&mut T) -> Option<usize>) -> usize {
        self.move_out(self.len(), move_one)
    }

    /// The same for those that were already here at the last ageing.
    pub(crate) fn age(&mut self, move_one: impl FnMut(&mut T) -> Option<usize>) -> usize {
        let old = std::mem::replace(&mut self.aged, self.entries.len());
        self.move_out(old, move_one)
    }

    fn move_out(&mut self, count: usize, move_one: impl FnMut(&mut T) -> Option<usize>) -> usize {
        let unmoved = self.entries.range_mut(self.moved..count.max(self.moved));
        unmoved.map_while(move_one).inspect(|_| self.moved += 1).sum()
    }
}

/// A stream's items. The peer chooses how many streams there are, so these move only within the budget
/// for what is [set aside](Connections::set_aside).
impl Unread<KeptMessage> {
    pub(crate) fn push_item(&mut self, connections: &mut Connections, item: KeptMessage) {
        let is_in_the_way = item.is_in_the_way(connections.is_gated(item.conn().index()));
        self.push(item);
        if is_in_the_way {
            self.set_all_aside(connections);
        }
    }

    pub(crate) fn set_all_aside(&mut self, connections: &mut Connections) {
        self.move_all_out(|item| connections.set_aside(item).then(|| item.len()));
    }

    pub(crate) fn set_old_aside(&mut self, connections: &mut Connections) -> usize {
        self.age(|item| connections.set_aside(item).then(|| item.len()))
    }

    /// Sets all aside, and says whether some still hold their sender back, since the budget is used up.
    pub(crate) fn cannot_make_way(&mut self, connections: &mut Connections) -> bool {
        self.set_all_aside(connections);
        self.entries.get(self.moved).is_some_and(|item| connections.is_usable(item.conn()))
    }
}

impl KeptMessage {
    /// Whether the connection's other messages may soon have to wait for the memory that it is in.
    pub(crate) fn is_in_the_way(&self, is_short_of_pool: bool) -> bool {
        if self.is_leased() { self.is_scarce_loan() } else { is_short_of_pool }
    }
}

//! A connection's messages or calls, from their arrival until the application takes them.
//!
//! They count towards the connection's allowance, which holds back the peer, and with it all that lies
//! behind them. So if the application leaves them while it waits for something else from that peer,
//! they are **set aside**: moved to the heap, within a budget.

use std::collections::VecDeque;

use crate::KeptMessage;
use crate::connection::Connections;

/// After so many upkeeps with nothing taken, one whole spell between two has gone by.
const NEGLECTED: u8 = 2;

pub(super) struct Queue<T> {
    /// Each with what goes with it.
    items: VecDeque<(KeptMessage, T)>,
    /// So many of the oldest are set aside.
    aside: usize,
    /// The upkeeps since one was last taken.
    idle: u8,
}

impl<T> Default for Queue<T> {
    fn default() -> Self {
        Self { items: VecDeque::new(), aside: 0, idle: 0 }
    }
}

impl<T> Queue<T> {
    #[inline]
    pub(super) fn push(&mut self, message: KeptMessage, rest: T) {
        self.items.push_back((message, rest));
    }

    #[inline]
    pub(super) fn take(&mut self) -> Option<(KeptMessage, T)> {
        (self.aside, self.idle) = (self.aside.saturating_sub(1), 0);
        self.items.pop_front()
    }

    pub(super) fn newest_first(&mut self) -> impl Iterator<Item = &mut T> {
        self.items.iter_mut().rev().map(|(_, rest)| rest)
    }

    /// Notes an upkeep.
    pub(super) fn age(&mut self) {
        self.idle = if self.items.is_empty() { 0 } else { self.idle.saturating_add(1) };
    }

    pub(super) fn is_neglected(&self) -> bool {
        self.idle >= NEGLECTED
    }

    /// Whether any still counts towards an allowance.
    pub(super) fn is_charged(&self) -> bool {
        self.aside < self.items.len()
    }

    /// If they are neglected, sets them aside until `bytes` of copying are used up.
    pub(super) fn make_way(&mut self, connections: &mut Connections, bytes: &mut usize) {
        while self.is_neglected()
            && *bytes > 0
            && let Some((message, _)) = self.items.get_mut(self.aside)
            && connections.set_aside(message)
        {
            (self.aside, *bytes) = (self.aside + 1, bytes.saturating_sub(message.len()));
        }
    }
}

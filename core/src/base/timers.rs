//! One-shot timers, for a worker's handler and for calls' deadlines.

use std::cmp::Reverse;
use std::collections::BinaryHeap;
use std::time::{Duration, Instant};

use slab::Slab;

/// Far enough to mean never, and near enough to add to any instant.
pub(crate) const LONGEST: Duration = Duration::from_secs(100 * 365 * 24 * 3600);

pub(crate) fn deadline_after(now: Instant, delay: Duration) -> Instant {
    now + delay.min(LONGEST)
}

pub(crate) fn millis(time: Duration) -> u64 {
    time.as_millis().try_into().unwrap_or(u64::MAX)
}

/// Since when a count has stood still.
#[derive(Default)]
pub(crate) struct Standstill(Option<(u64, u64)>);

impl Standstill {
    /// Gives that time, unless the count has moved since the last look or there is none to watch.
    pub(crate) fn look(&mut self, count: Option<u64>, now: u64) -> Option<u64> {
        let standing = self.0.filter(|(seen, _)| count == Some(*seen));
        self.0 = standing.or(count.map(|count| (count, now)));
        standing.map(|(_, since)| since)
    }

    /// That time, if this was the count at the last look.
    pub(crate) fn since(&self, count: u64) -> Option<u64> {
        self.0.filter(|(seen, _)| *seen == count).map(|(_, since)| since)
    }
}

/// Names a timer, so that it can be cancelled.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct TimerId {
    slot: usize,
    serial: u64,
}

impl TimerId {
    /// As [`ConnId::to_bits`](crate::ConnId::to_bits).
    pub fn to_bits(self) -> [u64; 2] {
        [self.slot as u64, self.serial]
    }

    /// As [`ConnId::from_bits`](crate::ConnId::from_bits).
    pub fn from_bits([slot, serial]: [u64; 2]) -> Option<Self> {
        (serial != 0).then_some(Self { slot: slot as usize, serial })
    }
}

/// Allocates only while the number of timers reaches a new height.
#[derive(Default)]
pub(crate) struct Timers {
    /// Deadline, serial number and slot. A cancelled timer's entry stays, and no longer matches.
    queue: BinaryHeap<Reverse<(Instant, u64, usize)>>,
    /// Serial number and token.
    slots: Slab<(u64, u64)>,
    last_serial: u64,
}

fn is_set(slots: &Slab<(u64, u64)>, timer: TimerId) -> bool {
    slots.get(timer.slot).is_some_and(|(serial, _)| *serial == timer.serial)
}

impl Timers {
    #[inline]
    pub(crate) fn is_empty(&self) -> bool {
        self.slots.is_empty()
    }

    /// Makes room for this many in all.
    pub(crate) fn reserve(&mut self, timers: usize) {
        self.queue.reserve((2 * timers.max(32)).saturating_sub(self.queue.len()));
        self.slots.reserve(timers.saturating_sub(self.slots.len()));
    }

    pub(crate) fn set(&mut self, deadline: Instant, token: u64) -> TimerId {
        if self.queue.len() >= 2 * self.slots.len().max(32) {
            self.queue.retain(|&Reverse((_, serial, slot))| {
                is_set(&self.slots, TimerId { slot, serial })
            });
        }
        self.last_serial += 1;
        let slot = self.slots.insert((self.last_serial, token));
        self.queue.push(Reverse((deadline, self.last_serial, slot)));
        TimerId { slot, serial: self.last_serial }
    }

    /// Returns the token if the timer was still to come.
    pub(crate) fn cancel(&mut self, timer: TimerId) -> Option<u64> {
        is_set(&self.slots, timer).then(|| self.slots.remove(timer.slot).1)
    }

    pub(crate) fn next_deadline(&mut self) -> Option<Instant> {
        while let Some(&Reverse((deadline, serial, slot))) = self.queue.peek() {
            if is_set(&self.slots, TimerId { slot, serial }) {
                return Some(deadline);
            }
            self.queue.pop();
        }
        None
    }

    /// The token of a timer that is due.
    pub(crate) fn take_due(&mut self, now: Instant) -> Option<u64> {
        self.next_deadline().filter(|deadline| *deadline <= now)?;
        let Reverse((_, serial, slot)) = self.queue.pop()?;
        self.cancel(TimerId { slot, serial })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn timers_fire_in_order_and_cancelled_ones_take_no_room() {
        let (mut timers, now) = (Timers::default(), Instant::now());
        let at = |seconds| now + Duration::from_secs(seconds);
        timers.set(at(2), 20);
        let fired = timers.set(at(1), 10);
        for _ in 0..10_000 {
            let timer = timers.set(at(3), 30);
            assert_eq!(timers.cancel(timer), Some(30));
        }
        assert!(timers.queue.len() < 100);
        assert_eq!(
            [0, 9, 9, 9].map(|now| timers.take_due(at(now))),
            [None, Some(10), Some(20), None]
        );
        assert!(timers.is_empty() && timers.cancel(fired).is_none());
    }
}

//! How long turns take, by the CPU's counter.
//!
//! It is read after a turn that did work, while the answers are on their way, and only now and then
//! between empty turns. A turn runs from the end of one poll to the end of the next.

use std::sync::Arc;

use sidelane_polling::cycles;

use crate::base::unlikely;
use crate::stats::WorkerMeters;

/// Empty turns between two readings. Fewer would split busy from idle time more exactly, and slow each turn.
const STRIDE: u64 = 32;
/// If `STRIDE` empty turns take more cycles than this, the caller works between polls, so every turn
/// is timed.
const SLOW: u64 = 1 << 18;
/// The value of `read_at` before the first reading and during a sleep. A span measured from it saturates to 0.
const ASLEEP: u64 = u64::MAX;

pub(crate) struct Timing {
    /// Those that have ended since the last reading.
    empty_turns: u64,
    next_reading: NextReading,
    read_at: u64,
    empty_turn: u64,
    meters: Arc<WorkerMeters>,
}

/// The turn after which the counter is next read, if polls find nothing.
#[derive(Clone, Copy, Debug, PartialEq)]
enum NextReading {
    EndOfStride,
    ThisTurn,
    /// The same, and the turn has done work outside its poll.
    ThisBusyTurn,
}

impl Timing {
    pub(super) fn new(meters: Arc<WorkerMeters>) -> Self {
        let next_reading = NextReading::ThisTurn;
        Self { empty_turns: 0, next_reading, read_at: ASLEEP, empty_turn: 0, meters }
    }

    /// About the time at which the current turn began.
    #[inline(always)]
    pub(super) fn turn_began(&self) -> u64 {
        if self.read_at == ASLEEP {
            unlikely();
            return cycles();
        }
        self.read_at
    }

    /// Counts the current turn as a busy one, and gives [its time](Self::turn_began).
    #[inline(always)]
    pub(crate) fn note_work(&mut self) -> u64 {
        self.next_reading = NextReading::ThisBusyTurn;
        self.turn_began()
    }

    /// Gives the time, if it was read.
    #[inline(always)]
    pub(crate) fn end_turn(&mut self, work: usize) -> Option<u64> {
        if work > 0 {
            return Some(self.account(cycles(), true));
        }
        if self.next_reading == NextReading::EndOfStride && self.empty_turns + 1 < STRIDE {
            self.empty_turns += 1;
            return None;
        }
        Some(self.account(cycles(), self.next_reading == NextReading::ThisBusyTurn))
    }

    /// Ends a turn with a reading.
    #[inline(always)]
    fn account(&mut self, now: u64, is_busy: bool) -> u64 {
        let (span, meters) = (now.saturating_sub(self.read_at), &*self.meters);
        self.read_at = now;
        self.next_reading =
            if span > SLOW { NextReading::ThisTurn } else { NextReading::EndOfStride };
        let earlier_turns = std::mem::take(&mut self.empty_turns);
        if !is_busy && earlier_turns + 1 == STRIDE {
            // It rises slowly, so that one interrupt does not spoil it.
            self.empty_turn = (span / STRIDE).min(2 * self.empty_turn + STRIDE);
        }
        let turn = span.saturating_sub(earlier_turns * self.empty_turn);
        if is_busy {
            meters.busy.add(turn);
        }
        meters.longest_turn.raise_to(turn);
        meters.turn_began.set(now);
        now
    }

    pub(super) fn fall_asleep(&mut self) {
        if self.read_at != ASLEEP {
            self.account(cycles(), self.next_reading == NextReading::ThisBusyTurn);
            self.meters.sleeps.add(1);
            self.meters.turn_began.set(0);
        }
        (self.read_at, self.next_reading) = (ASLEEP, NextReading::ThisTurn);
    }

    pub(crate) fn is_asleep(&self) -> bool {
        self.read_at == ASLEEP
    }

    pub(crate) fn wake(&mut self) {
        if self.read_at == ASLEEP {
            self.read_at = cycles();
            self.meters.turn_began.set(self.read_at);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn empty_turns_are_left_out_of_the_busy_one_that_follows() {
        let (mut timing, mut now) = (Timing::new(Arc::default()), 1);
        let mut run = |turns: u64, took: u64, is_busy| {
            (timing.empty_turns, now) = (turns - 1, now + took);
            timing.account(now, is_busy);
            timing.meters.busy.get()
        };
        run(1, 0, false);
        (0..5).for_each(|_| assert_eq!(run(STRIDE, STRIDE * 50, false), 0));
        assert_eq!(run(11, 10 * 50 + 700, true), 700);
        assert_eq!(run(STRIDE, 1 << 30, false), 700);
        assert!(timing.meters.longest_turn.get() > (1 << 30) - 10_000);
        assert_eq!(timing.next_reading, NextReading::ThisTurn);
    }
}

//! How long turns take, by the CPU's counter.
//!
//! It is read after a turn that did work, while the answers are on their way, and only now and then
//! between empty turns. A turn runs from the end of one poll to the end of the next.

use std::sync::Arc;

use sidelane_polling::cycles;

use crate::stats::WorkerMeters;

/// Empty turns between two readings.
const STRIDE: u64 = 32;
/// If `STRIDE` empty turns take more cycles than this, the caller works between polls, so every turn
/// is timed.
const SLOW: u64 = 1 << 18;
/// Stands for the time of the last reading while there is none to count from. No time has passed since it.
const ASLEEP: u64 = u64::MAX;

pub(crate) struct Timing {
    /// Turns since the last reading, and how many call for the next.
    turns: u64,
    stride: u64,
    has_worked: bool,
    read_at: u64,
    empty_turn: u64,
    meters: Arc<WorkerMeters>,
}

impl Timing {
    pub(super) fn new(meters: Arc<WorkerMeters>) -> Self {
        Self { turns: 0, stride: 0, has_worked: false, read_at: ASLEEP, empty_turn: 0, meters }
    }

    /// Counts the current turn as a busy one, and gives about the time at which it began.
    #[inline(always)]
    pub(crate) fn note_work(&mut self) -> u64 {
        (self.stride, self.has_worked) = (0, true);
        if self.read_at == ASLEEP { cycles() } else { self.read_at }
    }

    /// Gives the time, if it was read.
    #[inline(always)]
    pub(crate) fn end_turn(&mut self, work: usize) -> Option<u64> {
        self.turns += 1;
        if work > 0 {
            return Some(self.account(cycles(), true));
        }
        (self.turns >= self.stride).then(|| self.account(cycles(), self.has_worked))
    }

    #[inline(always)]
    fn account(&mut self, now: u64, is_busy: bool) -> u64 {
        let span = now.saturating_sub(self.read_at);
        let turns = std::mem::take(&mut self.turns);
        self.has_worked = false;
        if !is_busy && turns == STRIDE {
            // It rises slowly, so that one interrupt does not spoil it.
            self.empty_turn = (span / STRIDE).min(2 * self.empty_turn + STRIDE);
        }
        let turn = span.saturating_sub((turns - 1) * self.empty_turn);
        if is_busy {
            self.meters.busy.add(turn);
        }
        self.meters.longest_turn.raise_to(turn);
        self.meters.turn_began.set(now);
        (self.read_at, self.stride) = (now, if span > SLOW { 0 } else { STRIDE });
        now
    }

    pub(super) fn fall_asleep(&mut self) {
        if self.read_at != ASLEEP {
            self.turns += 1;
            self.account(cycles(), self.has_worked);
            self.meters.sleeps.add(1);
            self.meters.turn_began.set(0);
        }
        (self.read_at, self.stride) = (ASLEEP, 0);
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
            (timing.turns, now) = (turns, now + took);
            timing.account(now, is_busy);
            timing.meters.busy.get()
        };
        run(1, 0, false);
        (0..5).for_each(|_| assert_eq!(run(STRIDE, STRIDE * 50, false), 0));
        assert_eq!(run(11, 10 * 50 + 700, true), 700);
        assert_eq!(run(STRIDE, 1 << 30, false), 700);
        assert!(timing.meters.longest_turn.get() > (1 << 30) - 10_000 && timing.stride == 0);
    }
}

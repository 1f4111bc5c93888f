//! Which calls are timed for the counters.
//!
//! A call reads no clock, and timing it reads two. So above a modest rate only some are timed,
//! and each of those counts for the calls since the one before. They are chosen by count and at random,
//! since the first call after a tick, or every Nth, would be at the same place in each burst.

use std::time::{Duration, Instant};

/// How often the share of timed calls follows the rate. A shorter one would follow every burst.
const PERIOD: Duration = Duration::from_secs(1);
/// The calls to time in a period. A minute then has some 70 samples above the 99th percentile.
const SAMPLES: u64 = 128;
/// The longest mean gap between samples. At higher rates, more calls are timed.
const MAX_STRIDE: u64 = 1 << 17;

/// A call that is being timed.
#[derive(Clone, Copy)]
pub(super) struct Sample {
    pub(super) began: Instant,
    /// The calls that it stands for, itself included.
    pub(super) weight: u64,
}

pub(super) struct Sampler {
    /// The serial number of the next call to time, and that call's weight.
    pub(super) due: u64,
    gap: u64,
    /// The mean gap.
    stride: u64,
    /// The samples since the stride was set.
    taken: u64,
    period_began: Instant,
    /// The weight of the period's samples.
    calls: u64,
    random: u64,
}

impl Sampler {
    pub(super) fn new(now: Instant, serial: u64) -> Self {
        Self { due: serial, gap: 1, stride: 1, taken: 0, period_began: now, calls: 0, random: 0 }
    }

    /// For the call that is [due](Self::due).
    pub(super) fn take(&mut self, began: Instant) -> Sample {
        let sample = Sample { began, weight: self.gap };
        (self.taken, self.calls) = (self.taken + 1, self.calls + self.gap);
        if self.taken == SAMPLES {
            (self.stride, self.taken) = (MAX_STRIDE.min(2 * self.stride), 0);
        }
        self.gap = self.draw_gap();
        self.due += self.gap;
        sample
    }

    /// The next serial number goes to nothing that is timed, or that a sample stands for.
    pub(super) fn pass_over(&mut self) {
        self.due += 1;
    }

    /// Fits the stride to the rate of the last period, once that is over.
    pub(super) fn follow_rate(&mut self, now: Instant, next_serial: u64) {
        let elapsed = now.duration_since(self.period_began);
        if elapsed < PERIOD {
            return;
        }
        let rate = (self.calls as f64 * PERIOD.div_duration_f64(elapsed)) as u64;
        self.stride = rate.div_ceil(SAMPLES).clamp(1, MAX_STRIDE);
        (self.taken, self.calls, self.period_began) = (0, 0, now);
        // After a busy spell, a quiet caller would otherwise take hours to reach the next sample.
        if self.due - next_serial >= 2 * self.stride - 1 {
            self.gap = self.draw_gap();
            self.due = next_serial + self.gap - 1;
        }
    }

    /// Knuth's linear congruential generator, whose high bits are good enough here.
    fn draw_gap(&mut self) -> u64 {
        self.random =
            self.random.wrapping_mul(6364136223846793005).wrapping_add(1442695040888963407);
        1 + (self.random >> 32) % (2 * self.stride - 1)
    }
}

use std::sync::OnceLock;
use std::time::{Duration, Instant};

/// The cheapest steady clock of the host: the CPU's counter where that is dependable.
#[derive(Clone, Debug)]
pub struct Clock {
    source: quanta::Clock,
    start: u64,
}

impl Clock {
    /// All the clocks of a process agree. The first calibrates the counter, for up to 200 ms.
    pub fn new() -> Self {
        static START: OnceLock<u64> = OnceLock::new();
        let source = quanta::Clock::new();
        Self { start: *START.get_or_init(|| source.raw()), source }
    }

    /// Nanoseconds since the first clock was made.
    #[inline]
    pub fn now(&self) -> u64 {
        self.source.delta_as_nanos(self.start, self.source.raw())
    }

    /// `"cpu counter"` or `"monotonic"`.
    pub fn name(&self) -> &'static str {
        const TICKS: u64 = 1 << 40;
        if self.source.delta_as_nanos(0, TICKS) == TICKS { "monotonic" } else { "cpu counter" }
    }

    /// Measures what one reading costs, in nanoseconds.
    pub fn cost(&self) -> f64 {
        const READINGS: u32 = 200;
        let round = |_| {
            let start = self.now();
            (0..READINGS).fold(start, |_, _| std::hint::black_box(self.now())) - start
        };
        (0..10).map(round).min().unwrap_or(0) as f64 / f64::from(READINGS)
    }

    /// This clock and the monotonic one at the same moment.
    pub(crate) fn mark(&self) -> Mark {
        // The thread can be preempted between two readings, so the tightest of several counts.
        let attempt = |_| {
            let (before, monotonic, after) = (self.now(), Instant::now(), self.now());
            (after.saturating_sub(before), Mark { ours: before.midpoint(after), monotonic })
        };
        (0..8).map(attempt).min_by_key(|(gap, _)| *gap).expect("there were attempts").1
    }

    /// How many parts in a million this clock has gained on the monotonic one.
    pub(crate) fn drift_ppm(&self, since: Mark) -> f64 {
        let now = self.mark();
        let monotonic = nanos(now.monotonic - since.monotonic).max(1);
        (now.ours.saturating_sub(since.ours) as f64 / monotonic as f64 - 1.0) * 1e6
    }
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct Mark {
    ours: u64,
    monotonic: Instant,
}

impl Default for Clock {
    fn default() -> Self {
        Self::new()
    }
}

pub(crate) fn nanos(time: Duration) -> u64 {
    time.as_nanos().try_into().unwrap_or(u64::MAX)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn row_28_the_clock_keeps_within_a_thousandth_of_the_monotonic_one() {
        let clock = Clock::new();
        let start = clock.mark();
        std::thread::sleep(Duration::from_millis(500));
        let drift_ppm = clock.drift_ppm(start);
        assert!(drift_ppm.abs() < 1000.0, "{drift_ppm} parts in a million");
    }
}

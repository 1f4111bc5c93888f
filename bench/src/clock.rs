use std::time::Duration;

/// The cheapest steady clock of the host: the CPU's counter where that is dependable.
#[derive(Clone, Debug)]
pub struct Clock {
    source: quanta::Clock,
    start: u64,
}

impl Clock {
    /// Starts a clock at 0. The first in a process calibrates the counter, for up to 200 ms.
    pub fn new() -> Self {
        let source = quanta::Clock::new();
        Self { start: source.raw(), source }
    }

    /// Nanoseconds since it started.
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
}

impl Default for Clock {
    fn default() -> Self {
        Self::new()
    }
}

pub(crate) fn nanos(time: Duration) -> u64 {
    time.as_nanos().try_into().unwrap_or(u64::MAX)
}

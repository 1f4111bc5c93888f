use std::sync::OnceLock;
use std::time::{Duration, Instant};

use sidelane_polling::cycles;

const CALIBRATION: Duration = Duration::from_millis(20);
const FRACTION_BITS: u32 = 32;
const ONE: u64 = 1 << FRACTION_BITS;
/// A monotonic clock that takes this many nanoseconds to read would be much of what it measures.
const TOO_SLOW: f64 = 500.0;

/// The cheapest steady clock of the host: the CPU's counter where that is dependable, or where the
/// monotonic clock is too slow to use.
#[derive(Clone, Debug)]
pub struct Clock {
    /// `None` for the CPU's counter where nothing vouches for it. A run reports how far it drifted.
    source: Option<quanta::Clock>,
    start: u64,
    /// In fixed point.
    nanos_per_tick: u64,
}

impl Clock {
    /// All the clocks of a process agree. The first calibrates the counter, for up to 220 ms.
    pub fn new() -> Self {
        static FIRST: OnceLock<Clock> = OnceLock::new();
        let calibrated = || {
            let source = quanta::Clock::new();
            let nanos_per_tick =
                if is_monotonic(&source) { ONE } else { measure_tick(|| source.raw()) };
            let usual = Self { start: source.raw(), source: Some(source), nanos_per_tick };
            if usual.name() != "monotonic" || usual.cost() < TOO_SLOW {
                return usual;
            }
            Self { source: None, start: cycles(), nanos_per_tick: measure_tick(cycles) }
        };
        FIRST.get_or_init(calibrated).clone()
    }

    /// Nanoseconds since the first clock was made.
    #[inline]
    pub fn now(&self) -> u64 {
        let ticks =
            self.source.as_ref().map_or_else(cycles, quanta::Clock::raw).saturating_sub(self.start);
        ((u128::from(ticks) * u128::from(self.nanos_per_tick)) >> FRACTION_BITS) as u64
    }

    /// `"cpu counter"` or `"monotonic"`.
    pub fn name(&self) -> &'static str {
        if self.source.as_ref().is_some_and(is_monotonic) { "monotonic" } else { "cpu counter" }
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
        Mark::of(|| self.now())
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

impl Mark {
    /// The thread can be preempted between two readings, so the tightest of several counts.
    fn of(read: impl Fn() -> u64) -> Self {
        let attempt = |_| {
            let (before, monotonic, after) = (read(), Instant::now(), read());
            (after.abs_diff(before), Self { ours: before.midpoint(after), monotonic })
        };
        (0..8).map(attempt).min_by_key(|(gap, _)| *gap).expect("there were attempts").1
    }
}

fn is_monotonic(source: &quanta::Clock) -> bool {
    const TICKS: u64 = 1 << 40;
    source.delta_as_nanos(0, TICKS) == TICKS
}

/// quanta's own rate rests on single readings, so one interrupt can put it out by over 0.1%.
fn measure_tick(read: impl Fn() -> u64) -> u64 {
    let first = Mark::of(&read);
    std::thread::sleep(CALIBRATION);
    let last = Mark::of(&read);
    let ticks = last.ours.saturating_sub(first.ours).max(1);
    (((last.monotonic - first.monotonic).as_nanos() << FRACTION_BITS) / u128::from(ticks)) as u64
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
    use std::cell::Cell;

    use super::*;

    #[test]
    fn an_interruption_at_any_reading_leaves_the_calibration_right() {
        for interrupted in 0..32 {
            let (start, readings) = (Instant::now(), Cell::new(0));
            let four_gigahertz = || {
                if readings.replace(readings.get() + 1) == interrupted {
                    std::thread::sleep(Duration::from_millis(2));
                }
                4 * nanos(start.elapsed())
            };
            let error = 4.0 * measure_tick(four_gigahertz) as f64 / ONE as f64 - 1.0;
            assert!(readings.get() > interrupted && error.abs() < 1e-3, "{interrupted}: {error}");
        }
    }

    #[test]
    fn row_28_the_clock_keeps_within_a_thousandth_of_the_monotonic_one() {
        let clock = Clock::new();
        let start = clock.mark();
        std::thread::sleep(Duration::from_millis(500));
        let drift_ppm = clock.drift_ppm(start);
        assert!(drift_ppm.abs() < 1000.0, "{drift_ppm} parts in a million");
    }
}

//! The measuring thread's half of a measurement.
//!
//! A fixed set of histograms goes round two wait-free queues: filled ones to the collector, and
//! emptied ones back. When none has come back, the current interval simply grows.

use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, mpsc};
use std::time::SystemTime;

use crate::timeline::{MAX_INTERVALS, Span, Times, empty_times};
use crate::{Clock, Collector, Rate};

const SHORTEST_INTERVAL_NS: u64 = 100_000_000;
const SPARE_HISTOGRAMS: usize = 4;

/// Records times to three significant figures, up to an hour, with no allocation or lock. Dropping
/// it ends the measurement.
///
/// ```
/// use sidelane_bench::{Clock, Recorder};
///
/// let (mut recorder, collector) = Recorder::new();
/// std::thread::spawn(move || {
///     let clock = Clock::new();
///     recorder.start();
///     for _ in 0..1000 {
///         let began = clock.now();
///         std::thread::yield_now();
///         recorder.record(began, clock.now());
///     }
/// });
/// let report = collector.report("yield", "the scheduler", 0);
/// assert_eq!(report.messages, 1000);
/// ```
#[derive(Debug)]
pub struct Recorder {
    times: Times,
    /// When next to update the gauge and see whether the interval has ended. Never, until the start.
    ticks_at: u64,
    /// The current interval, by the clock.
    from: u64,
    until: u64,
    /// The time of the latest record, and so the end of the measurement.
    latest: u64,
    handed_count: u64,
    pub(crate) summary: Summary,
    clock: Clock,
    filled: rtrb::Producer<Filled>,
    emptied: rtrb::Consumer<Times>,
    gauge: Arc<Gauge>,
    ending: mpsc::SyncSender<(Filled, Summary)>,
}

/// One interval's times.
#[derive(Debug)]
pub(crate) struct Filled {
    pub(crate) times: Times,
    pub(crate) span: Span,
    /// The start that the span counts from.
    pub(crate) started_at: u64,
}

/// What the histograms do not tell.
#[derive(Clone, Debug)]
pub(crate) struct Summary {
    pub(crate) started_at: u64,
    pub(crate) started_on: SystemTime,
    pub(crate) rate: Option<Rate>,
    pub(crate) is_interrupted: bool,
}

/// How far the measurement is, written ten times a second.
#[derive(Debug, Default)]
pub(crate) struct Gauge {
    /// 0 until the start.
    pub(crate) started_at: AtomicU64,
    pub(crate) count: AtomicU64,
}

impl Recorder {
    /// A recorder for the measuring thread, and its collector for another.
    pub fn new() -> (Self, Collector) {
        let (filled, to_collect) = rtrb::RingBuffer::new(SPARE_HISTOGRAMS);
        let (mut to_refill, emptied) = rtrb::RingBuffer::new(SPARE_HISTOGRAMS);
        while to_refill.push(empty_times()).is_ok() {}
        let (ending, ended) = mpsc::sync_channel(1);
        let (clock, gauge) = (Clock::new(), Arc::<Gauge>::default());
        let collector = Collector::new(to_collect, to_refill, gauge.clone(), ended);
        let now = clock.now();
        let recorder = Self {
            times: empty_times(),
            ticks_at: u64::MAX,
            from: now,
            until: now,
            latest: now,
            handed_count: 0,
            summary: Summary {
                started_at: now,
                started_on: SystemTime::now(),
                rate: None,
                is_interrupted: false,
            },
            clock,
            filled,
            emptied,
            gauge,
            ending,
        };
        (recorder, collector)
    }

    /// Starts the measurement, and returns the [`Clock`]'s time. What was recorded before is
    /// forgotten, as a warm-up.
    pub fn start(&mut self) -> u64 {
        self.times.reset();
        self.summary.started_on = SystemTime::now();
        let now = self.clock.now();
        (self.summary.started_at, self.from, self.latest) = (now, now, now);
        (self.until, self.handed_count) = (now + SHORTEST_INTERVAL_NS, 0);
        self.ticks_at = self.until;
        self.gauge.started_at.store(now.max(1), Ordering::Relaxed);
        now
    }

    /// Records the time between two readings of a [`Clock`], in the interval that it ended in.
    #[inline(always)]
    pub fn record(&mut self, began_at: u64, ended_at: u64) {
        self.move_to(ended_at);
        self.times.saturating_record(ended_at.saturating_sub(began_at));
    }

    /// Counts operations that were not timed.
    #[inline]
    pub(crate) fn count(&mut self, count: u64, now: u64) {
        self.move_to(now);
        self.times.saturating_record_n(0, count);
    }

    /// Makes the measurement last until `now` at least.
    pub(crate) fn extend_to(&mut self, now: u64) {
        self.latest = self.latest.max(now);
    }

    #[inline(always)]
    fn move_to(&mut self, now: u64) {
        if now >= self.ticks_at {
            self.tick(now);
        }
        self.latest = now;
    }

    #[cold]
    fn tick(&mut self, now: u64) {
        // One more for the record that is being made, so that even the slowest run is seen to move.
        self.gauge.count.store(self.handed_count + self.times.len() + 1, Ordering::Relaxed);
        if now >= self.until {
            self.hand_over(now);
        }
        self.ticks_at = self.until.min(now + SHORTEST_INTERVAL_NS);
    }

    fn hand_over(&mut self, now: u64) {
        let started_at = self.summary.started_at;
        // Intervals widen as the run goes on, in step with the collector's merging of older ones.
        let elapsed = now - started_at;
        let width = (elapsed / SHORTEST_INTERVAL_NS / MAX_INTERVALS as u64 + 1).next_power_of_two()
            * SHORTEST_INTERVAL_NS;
        let from = (now - elapsed % width).max(self.until);
        if self.times.is_empty() {
            self.from = from;
        } else if let Ok(empty) = self.emptied.pop() {
            let filled = self.take_interval(empty, self.until);
            self.filled.push(filled).expect("the queue holds every spare histogram");
            self.from = from;
        }
        self.until = now - elapsed % width + width;
    }

    fn take_interval(&mut self, replacement: Times, until: u64) -> Filled {
        let started_at = self.summary.started_at;
        let [from_ns, until_ns] = [self.from, until].map(|time| time.saturating_sub(started_at));
        self.handed_count += self.times.len();
        let times = std::mem::replace(&mut self.times, replacement);
        Filled { times, span: Span { from_ns, until_ns }, started_at }
    }
}

impl Drop for Recorder {
    fn drop(&mut self) {
        let nothing = Times::new(0).expect("the precision is valid");
        let last = self.take_interval(nothing, self.latest.max(self.from));
        let _ = self.ending.try_send((last, self.summary.clone()));
    }
}

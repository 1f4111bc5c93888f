//! The other half of a measurement, away from the measuring thread.

use std::sync::atomic::Ordering;
use std::sync::{Arc, mpsc};
use std::time::Duration;

use crate::clock::Mark;
use crate::recorder::{Filled, Gauge, Summary};
use crate::timeline::{Timeline, Times};
use crate::{Clock, Report};

/// Often enough that the recorder does not run out of histograms.
pub(crate) const COLLECT_EVERY: Duration = Duration::from_millis(250);

/// Gathers the intervals of a [`Recorder`](crate::Recorder), and makes its report.
#[derive(Debug)]
pub struct Collector {
    filled: rtrb::Consumer<Filled>,
    emptied: rtrb::Producer<Times>,
    gauge: Arc<Gauge>,
    ended: mpsc::Receiver<(Filled, Summary)>,
    timeline: Timeline,
    started_at: u64,
    clock: Clock,
    created: Mark,
}

/// All that a measurement came to.
pub(crate) struct Recording {
    pub(crate) timeline: Timeline,
    pub(crate) elapsed_ns: u64,
    pub(crate) summary: Summary,
    pub(crate) clock_drift_ppm: f64,
}

impl Collector {
    pub(crate) fn new(
        filled: rtrb::Consumer<Filled>,
        emptied: rtrb::Producer<Times>,
        gauge: Arc<Gauge>,
        ended: mpsc::Receiver<(Filled, Summary)>,
    ) -> Self {
        let clock = Clock::new();
        let (created, timeline) = (clock.mark(), Timeline::default());
        Self { filled, emptied, gauge, ended, timeline, started_at: 0, clock, created }
    }

    /// Gathers intervals until the recorder is dropped, and reports its times as the round trips of
    /// `op` over `transport`, with `size` bytes in each.
    ///
    /// If this is called late, no time is lost, but the timeline has one long interval until then.
    pub fn report(self, op: &str, transport: &str, size: usize) -> Report {
        Report::new(op, transport, size, self.finish())
    }

    pub(crate) fn finish(mut self) -> Recording {
        let (last, summary) = loop {
            let ended = self.ended.recv_timeout(COLLECT_EVERY);
            self.collect();
            if let Ok(ended) = ended {
                break ended;
            }
        };
        self.keep(&last);
        self.timeline.absorb_sliver();
        Recording {
            timeline: self.timeline,
            elapsed_ns: last.span.until_ns,
            summary,
            clock_drift_ppm: self.clock.drift_ppm(self.created),
        }
    }

    pub(crate) fn collect(&mut self) {
        while let Ok(mut filled) = self.filled.pop() {
            self.keep(&filled);
            filled.times.reset();
            let _ = self.emptied.push(filled.times);
        }
    }

    fn keep(&mut self, filled: &Filled) {
        if std::mem::replace(&mut self.started_at, filled.started_at) != filled.started_at {
            self.timeline = Timeline::default();
        }
        self.timeline.push(filled.span, &filled.times);
    }

    /// About how many have been recorded, and in what time, once the measurement has started.
    pub(crate) fn progress(&self) -> Option<(u64, Duration)> {
        let started_at = self.gauge.started_at.load(Ordering::Relaxed);
        let elapsed = Duration::from_nanos(self.clock.now().saturating_sub(started_at));
        (started_at > 0).then(|| (self.gauge.count.load(Ordering::Relaxed), elapsed))
    }
}

#[cfg(test)]
mod tests {
    use crate::Recorder;
    use crate::timeline::MAX_INTERVALS;

    const MS: u64 = 1_000_000;

    #[test]
    fn a_long_run_keeps_every_time_in_few_intervals_and_a_stall_in_its_place() {
        let (mut recorder, mut collector) = Recorder::new();
        let start = recorder.start();
        let stall = 40_000..45_000;
        for at in (0..200_000).step_by(50).filter(|at| !stall.contains(at)) {
            let time = if at == stall.end { 5000 * MS } else { 100 };
            recorder.record(start + at * MS - time.min(at * MS), start + at * MS);
            collector.collect();
        }
        drop(recorder);
        let timeline = collector.finish().timeline;
        let spans: Vec<_> = timeline.intervals().map(|(span, _)| span).collect();
        assert!(spans.len() <= MAX_INTERVALS && timeline.total().len() == 3900);
        assert!(spans.windows(2).all(|pair| pair[0].until_ns <= pair[1].from_ns));
        let (span, _) = timeline.intervals().find(|(_, times)| times.max() > MS).unwrap();
        assert!(span.from_ns == stall.end * MS && span.until_ns <= 46_000 * MS, "{span:?}");
    }

    #[test]
    fn progress_stays_fresh_when_intervals_have_grown_long() {
        let (mut recorder, collector) = Recorder::new();
        let a_day_in = recorder.start() + 86_400_000 * MS;
        for count in 1..=5 {
            recorder.record(a_day_in, a_day_in + count * 200 * MS);
            assert_eq!(collector.progress().unwrap().0, count);
        }
    }

    #[test]
    fn nothing_is_lost_to_a_late_collector_and_nothing_is_kept_from_before_the_start() {
        let (mut recorder, collector) = Recorder::new();
        for count in [3, 100] {
            let start = recorder.start();
            (1..=count).for_each(|at| recorder.record(start, start + at * 100 * MS));
        }
        drop(recorder);
        let report = collector.report("get", "shm", 8);
        assert_eq!((report.messages, report.seconds), (100, 10.0));
    }
}

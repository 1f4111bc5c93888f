//! A run's results.

mod detail;
mod text;
pub(crate) mod units;

pub(crate) use detail::{Detail, Interval};
use serde::{Deserialize, Serialize};
use sidelane::{Idle, Pages, WorkerReport};

use crate::Clock;
use crate::collector::Recording;
use crate::timeline::{Timeline, Times, time_at};

/// The version of the JSON form. Adding a key does not change it.
pub(crate) const FORMAT: u32 = 1;
/// A clock that strays further from the monotonic one spoils the figures.
const MAX_DRIFT_PPM: f64 = 1000.0;

/// Where one side of a run was.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Placement {
    /// The core that it was pinned to.
    pub core: Option<usize>,
    /// `spin`, `adaptive` or `sleep`.
    pub idle: String,
    /// The size of its pool's pages, in bytes.
    pub page_size: usize,
    /// The kind of those pages, in words.
    pub pages: String,
}

impl Placement {
    pub(crate) fn new(core: Option<usize>, idle: Idle, pages: Pages) -> Self {
        let idle = format!("{idle:?}").to_lowercase();
        Self { core, idle, page_size: pages.size(), pages: pages.to_string() }
    }
}

impl From<&WorkerReport> for Placement {
    fn from(worker: &WorkerReport) -> Self {
        Self::new(worker.core, worker.idle, worker.pool.pages)
    }
}

/// Times in nanoseconds.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
#[allow(missing_docs)]
pub struct Percentiles {
    pub mean: f64,
    pub min: u64,
    pub p50: u64,
    pub p90: u64,
    pub p99: u64,
    pub p99_9: u64,
    pub p99_99: u64,
    pub max: u64,
}

impl Percentiles {
    fn new(times: &Times) -> Self {
        let [p50, p90, p99, p99_9, p99_99] =
            [0.5, 0.9, 0.99, 0.999, 0.9999].map(|quantile| time_at(times, quantile));
        Self {
            mean: times.mean(),
            min: times.min(),
            p50,
            p90,
            p99,
            p99_9,
            p99_99,
            max: times.max(),
        }
    }
}

/// How an open loop fared against its schedule.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Rate {
    /// The schedule's rate.
    pub asked_per_s: f64,
    /// The messages that finished, over the time that they took.
    pub achieved_per_s: f64,
    /// The messages that were due. Those that did not finish are in no percentile.
    pub scheduled: u64,
    /// Whether all of them finished, and the loop was within 1% of its schedule at some moment in
    /// its last tenth. A stall that is caught up passes, and a backlog that lasts does not.
    pub held: bool,
}

/// What a run measured. It displays as text, and serialises as the object that `--json` prints.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Report {
    /// The version of the serialised form.
    pub format: u32,
    /// `shm`, `tcp` or `rdma`.
    /// Of `auto://` it is the one that was used, or several, such as `shm+tcp`, if connections differed.
    pub transport: String,
    /// The operation's name.
    pub op: String,
    /// The bytes in each.
    pub size: usize,
    /// Whether every byte was written and checked.
    pub verify: bool,
    /// The connections that the traffic went round.
    #[serde(default = "one")]
    pub connections: usize,
    /// Those that stayed silent.
    #[serde(default)]
    pub idle_connections: usize,
    /// The most that were allowed to be unfinished at once, if there was such a limit.
    pub in_flight: Option<usize>,
    /// The round trips, or the operations of a stream.
    pub messages: u64,
    /// The payloads that either side found wrong or missing, warm-up included.
    pub errors: u64,
    /// Whether the run was ended before its time.
    #[serde(default)]
    pub interrupted: bool,
    /// When it started, in seconds since 1970.
    #[serde(default)]
    pub started: f64,
    /// The run's length.
    pub seconds: f64,
    /// `messages` over `seconds`.
    pub messages_per_s: f64,
    /// That times `size`.
    pub bytes_per_s: f64,
    /// For an open loop.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub rate: Option<Rate>,
    /// For a latency run.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub round_trip_ns: Option<Percentiles>,
    /// For a paced stream: from when each was due until it was sent, or done if it is one-sided.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub delay_ns: Option<Percentiles>,
    /// The measuring side.
    pub client: Option<Placement>,
    /// The other side.
    pub server: Option<Placement>,
    /// The clock's name.
    pub clock: String,
    /// What one reading of it costs.
    pub clock_read_ns: f64,
    /// The parts in a million that it gained on the monotonic clock over the run.
    #[serde(default)]
    pub clock_drift_ppm: f64,
    /// What may have spoiled the figures.
    pub warnings: Vec<String>,
    /// Too long to print, so only a result file has it.
    #[serde(default, skip_serializing)]
    pub(crate) detail: Detail,
    /// Only a report that was just measured has its histograms.
    #[serde(skip)]
    pub(crate) timeline: Timeline,
}

fn one() -> usize {
    1
}

impl Report {
    pub(crate) fn new(op: &str, transport: &str, size: usize, recording: Recording) -> Self {
        let Recording { timeline, elapsed_ns, summary, clock_drift_ppm } = recording;
        let (times, clock) = (timeline.total(), Clock::new());
        let seconds = elapsed_ns.max(1) as f64 / 1e9;
        let messages_per_s = times.len() as f64 / seconds;
        // Over a short time, the error of comparing the clocks would pass for drift.
        let has_drifted = clock_drift_ppm.abs() > MAX_DRIFT_PPM && seconds > 0.1;
        let warning = "its clock strayed from the monotonic one by more than 0.1%";
        Self {
            format: FORMAT,
            transport: transport.to_owned(),
            op: op.to_owned(),
            size,
            verify: false,
            connections: 1,
            idle_connections: 0,
            in_flight: None,
            messages: times.len(),
            errors: 0,
            interrupted: summary.is_interrupted,
            started: summary
                .started_on
                .duration_since(std::time::UNIX_EPOCH)
                .unwrap_or_default()
                .as_secs_f64(),
            seconds,
            messages_per_s,
            bytes_per_s: messages_per_s * size as f64,
            rate: summary.rate.map(|rate| Rate { achieved_per_s: messages_per_s, ..rate }),
            round_trip_ns: Some(Percentiles::new(&times)),
            delay_ns: None,
            client: None,
            server: None,
            clock: clock.name().to_owned(),
            clock_read_ns: clock.cost(),
            clock_drift_ppm,
            warnings: has_drifted.then(|| warning.to_owned()).into_iter().collect(),
            detail: Detail::new(&times, &timeline),
            timeline,
        }
    }

    /// Why the run has failed, if it has: wrong payloads, an interruption or a rate not held.
    pub fn fault(&self) -> Option<String> {
        if self.errors > 0 {
            return Some(format!("{} payloads were wrong or missing", self.errors));
        } else if self.interrupted {
            return Some("the run was interrupted".to_owned());
        }
        let rate = self.rate.filter(|rate| !rate.held)?;
        let [asked, achieved] = [rate.asked_per_s, rate.achieved_per_s].map(units::rate);
        Some(format!("the rate was not held: {asked} asked, {achieved} achieved"))
    }

    /// Whichever times the run has.
    pub(crate) fn times(&self) -> Option<Percentiles> {
        self.round_trip_ns.or(self.delay_ns)
    }

    /// For a run that only counted.
    pub(crate) fn forget_times(&mut self) {
        self.round_trip_ns = None;
        self.detail.percentiles.clear();
    }
}

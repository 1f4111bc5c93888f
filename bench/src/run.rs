//! Running a workload on a pinned worker, and watching over it.

use std::ops::ControlFlow;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, mpsc};
use std::time::{Duration, Instant};

use sidelane::{Address, CloseReason, Config, Transport};

use crate::client::{self, CutShort, Job, Routes, Tally};
use crate::collector::COLLECT_EVERY;
use crate::schedule::Schedule;
use crate::{Length, Mode, Placement, Recorder, Report, Workload};

/// A run that has finished nothing for this long has failed.
const PATIENCE: Duration = Duration::from_secs(30);
/// The same for one that should be over: it was interrupted, or its time to catch up has passed.
const LAST_PATIENCE: Duration = Duration::from_secs(2);

/// How far a run is.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
#[non_exhaustive]
pub struct Progress {
    /// The connections that are open.
    pub connections: usize,
    /// About how many operations have been measured.
    pub messages: u64,
    /// How much of its length has passed, from 0 to 1.
    pub fraction: f64,
}

/// Why a run gave no report.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Failure {
    /// The library refused something.
    #[error(transparent)]
    Library(#[from] sidelane::Error),
    /// The server could not be reached.
    #[error("cannot connect to {address}: {reason}")]
    Connect {
        /// The server.
        address: String,
        /// Why.
        reason: CloseReason,
    },
    /// The connection ended during the run.
    #[error("the connection to {address} ended during the run: {reason}")]
    Closed {
        /// The server.
        address: String,
        /// Why.
        reason: CloseReason,
    },
    /// The server would not run the workload.
    #[error("the server refused the run, and says of itself: {0}")]
    Rejected(String),
    /// Something else answered.
    #[error("the server is not `sidelane bench serve` of the same version")]
    NotABenchServer,
    /// The server is alive, but silent.
    #[error("the server has not answered for {} s", PATIENCE.as_secs())]
    Stalled,
    /// The watcher ended it too soon for a report.
    #[error("interrupted before anything was measured")]
    Interrupted,
}

/// Runs a workload against a [`Server`](crate::Server), on the one worker that `config` describes.
///
/// `watch` is called a few times a second, on the calling thread. When it breaks, the run ends with
/// what it has measured so far.
///
/// # Errors
///
/// When the run could not be finished. Wrong payloads and a rate that was not held are in the
/// report instead.
pub fn run(
    config: &Config,
    address: &Address,
    workload: &Workload,
    mut watch: impl FnMut(Progress) -> ControlFlow<()>,
) -> Result<Report, Failure> {
    workload.check(config)?;
    let (result, finished) = mpsc::channel();
    let (recorder, mut collector) = Recorder::new();
    let connected = Arc::<AtomicUsize>::default();
    let job = Job {
        address: address.to_string(),
        workload: *workload,
        connected: connected.clone(),
        result,
    };
    let runtime = client::start(config, job, recorder)?;
    let worker = runtime.workers()[0].clone();

    let mut vigil = Vigil::new(workload);
    let outcome = loop {
        match finished.recv_timeout(COLLECT_EVERY) {
            Err(mpsc::RecvTimeoutError::Timeout) => {}
            outcome => break outcome.ok(),
        }
        if workload.keeps_timeline {
            collector.collect();
        }
        let (messages, elapsed) = collector.progress().unwrap_or_default();
        let fraction = match workload.length {
            Length::Count(count) => messages as f64 / count as f64,
            Length::Time(time) => elapsed.div_duration_f64(time),
        };
        let connections = connected.load(Ordering::Relaxed);
        let progress = Progress { connections, messages, fraction: fraction.min(1.0) };
        if watch(progress).is_break() && !std::mem::replace(&mut vigil.is_interrupted, true) {
            vigil.seen_at = Instant::now();
            let _ = runtime.mailbox(0).map(|mailbox| mailbox.send(CutShort));
        } else if vigil.has_run_out(progress, elapsed) {
            break None;
        }
    };
    runtime.shutdown()?;
    let silence = if vigil.is_interrupted { Failure::Interrupted } else { Failure::Stalled };
    let tally = match outcome {
        Some(outcome) => outcome?,
        // Stopping the client has made it report what it has.
        None if vigil.is_interrupted || workload.rate.is_some() => {
            finished.try_recv().map_err(|_| silence)??
        }
        None => return Err(silence),
    };
    let Routes { transports, obstacles } = &tally.routes;
    let names = Vec::from_iter(transports.iter().map(Transport::to_string)).join("+");
    let mut report = collector.report(workload.op.name(), &names, workload.size);
    (report.interrupted, report.client) = (vigil.is_interrupted, Some(Placement::from(&worker)));
    report.warnings.extend(worker.warnings);
    report
        .warnings
        .extend(obstacles.iter().map(|fallback| format!("auto:// fell back; {fallback}")));
    if transports.contains(&Transport::Shm)
        && worker.core.is_some()
        && worker.core == tally.server.core
    {
        let warning = "it shares its core with the server; name another with --cores";
        report.warnings.push(warning.to_owned());
    }
    Ok(complete(report, workload, tally))
}

/// Adds what the recorder could not know.
fn complete(mut report: Report, workload: &Workload, tally: Tally) -> Report {
    (report.verify, report.errors, report.server) =
        (workload.verify, tally.errors, Some(tally.server));
    (report.connections, report.idle_connections) =
        (workload.connections, workload.idle_connections);
    report.in_flight = workload.most_in_flight();
    if !tally.is_confirmed {
        report.warnings.push("the server fell silent, so its own checks are missing".to_owned());
        report.rate.iter_mut().for_each(|rate| rate.held = false);
    }
    match (workload.mode, workload.rate, &mut report.round_trip_ns) {
        (Mode::Stream, Some(_), times) => report.delay_ns = times.take(),
        (Mode::Stream, None, _) => report.forget_times(),
        // Exact, and what other benchmarks give as their mean.
        (Mode::Latency, None, Some(times)) if report.in_flight == Some(1) => {
            times.mean = report.seconds * 1e9 / report.messages.max(1) as f64;
        }
        _ => {}
    }
    report
}

/// Decides when a silent run has been waited for long enough.
struct Vigil {
    /// In an open loop, the silence between two messages, and when it gives up.
    period: Duration,
    gives_up_after: Duration,
    is_interrupted: bool,
    seen: (usize, u64),
    seen_at: Instant,
}

impl Vigil {
    fn new(workload: &Workload) -> Self {
        let open_loop = workload.rate.map(|rate| {
            let gives_up_at = Schedule::new(rate, workload.length, 0).gives_up_at;
            (Duration::from_secs_f64(rate.recip()), Duration::from_nanos(gives_up_at))
        });
        let (period, gives_up_after) = open_loop.unwrap_or((Duration::ZERO, Duration::MAX));
        Self {
            period,
            gives_up_after,
            is_interrupted: false,
            seen: (0, 0),
            seen_at: Instant::now(),
        }
    }

    fn has_run_out(&mut self, progress: Progress, elapsed: Duration) -> bool {
        let seen = (progress.connections, progress.messages);
        if std::mem::replace(&mut self.seen, seen) != seen {
            self.seen_at = Instant::now();
        }
        let is_overdue = self.is_interrupted || elapsed > self.gives_up_after;
        self.seen_at.elapsed() > if is_overdue { LAST_PATIENCE } else { PATIENCE + self.period }
    }
}

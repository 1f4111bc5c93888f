//! Running a workload on a pinned worker, and watching over it.

use std::sync::atomic::Ordering;
use std::sync::{Arc, mpsc};
use std::time::Duration;

use sidelane::{Address, CloseReason, Config, Runtime};

use crate::client::{Client, Job};
use crate::{Clock, Placement, Report, Workload};

/// A run that has begun nothing new for this long has failed.
const PATIENCE: Duration = Duration::from_secs(30);

/// How long a run lasts, after its warm-up.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Length {
    /// This many operations, at least one.
    Count(u64),
    /// This long.
    Time(Duration),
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
}

/// Runs a workload against a [`Server`](crate::Server), on the one worker that `config` describes.
///
/// # Errors
///
/// When the run could not be finished. Wrong payloads are counted in the report instead.
pub fn run(
    config: &Config,
    address: &Address,
    workload: Workload,
    length: Length,
) -> Result<Report, Failure> {
    let (result, finished) = mpsc::channel();
    let (clock, progress) = (Clock::new(), Arc::default());
    let length = if length == Length::Count(0) { Length::Count(1) } else { length };
    let job = Job {
        address: address.to_string(),
        workload,
        length,
        clock: clock.clone(),
        progress: Arc::clone(&progress),
        result,
    };
    // The worker takes the job, so that the channel closes if it panics.
    let job = std::sync::Mutex::new(Some(job));
    let runtime = Runtime::start(config, move |worker| {
        let job = job.lock().ok().and_then(|mut job| job.take());
        Client::new(job.expect("a run has one worker"), worker)
    })?;
    let worker = runtime.workers()[0].clone();
    let mut seen = 0;
    let outcome = loop {
        match finished.recv_timeout(PATIENCE) {
            Ok(outcome) => break outcome,
            Err(mpsc::RecvTimeoutError::Timeout) if progress.load(Ordering::Relaxed) != seen => {
                seen = progress.load(Ordering::Relaxed);
            }
            Err(_) => break Err(Failure::Stalled),
        }
    };
    runtime.shutdown()?;
    let client = Placement::decode(&Placement::encode(&worker)).expect("it was just encoded");
    Ok(Report::new(address.transport(), workload, outcome?, client, worker.warnings, &clock))
}

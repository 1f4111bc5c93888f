//! Driving a hub from a worker's thread.

use std::sync::Arc;
use std::thread::{self, ThreadId};

use rustix::event::{PollFd, PollFlags, poll};
use sidelane_polling::{Work, Workers};

use super::hub::Hub;
use super::{Handle, Owner};
use crate::control::Control;
use crate::runtime::placement::place;
use crate::runtime::worker::seat_endpoint;
use crate::{Clock, Config, Error, Idle, Result, WorkerReport};

/// Dropping it stops the worker, and waits for that.
pub(super) struct Thread {
    workers: Option<Workers>,
    id: ThreadId,
    pub(super) report: WorkerReport,
}

impl Drop for Thread {
    fn drop(&mut self) {
        // A waker that the worker runs may drop the last handle, and a thread cannot join itself.
        if let Some(workers) = self.workers.take_if(|_| thread::current().id() == self.id) {
            workers.stopper().stop();
            std::mem::forget(workers);
        }
    }
}

struct Driver(Arc<Hub>);

impl Work for Driver {
    fn turn(&mut self) -> usize {
        self.0.lock_as_driver().map_or(0, |mut core| core.turn())
    }

    fn sleep(&mut self) {
        let may_sleep = self.0.lock_as_driver().is_ok_and(|mut core| core.prepare_sleep());
        if may_sleep {
            let _ = poll(&mut [PollFd::new(&*self.0.endpoint.local.epoll, PollFlags::IN)], None);
        }
    }
}

impl Drop for Driver {
    fn drop(&mut self) {
        self.0.end();
    }
}

impl Handle {
    /// Starts the one worker that `config` describes: by default pinned and spinning, and with
    /// `idle = "sleep"` and `pinning = "off"` a plain thread in the background.
    ///
    /// Dropping the last handle waits for the worker to end.
    ///
    /// # Errors
    ///
    /// As [`Runtime::start`](crate::Runtime::start), and if `config` has several workers.
    pub fn spawn(config: &Config) -> Result<Self> {
        Self::spawn_with_clock(config, Clock::system())
    }

    /// As [`spawn`](Self::spawn), with the clock that its calls and its waits for room go by.
    ///
    /// # Errors
    ///
    /// As [`spawn`](Self::spawn).
    pub fn spawn_with_clock(config: &Config, clock: Clock) -> Result<Self> {
        let [placement] = <[_; 1]>::try_from(place(config)?).map_err(|all| {
            let workers = all.len();
            Error::Invalid(format!(
                "workers: a handle has one, not {workers}; spawn a handle for each"
            ))
        })?;
        let (plan, control) = (placement.plan.clone(), Control::shared()?);
        let (workers, mut started) = Workers::start(&[plan], move |seat| {
            let (endpoint, report) = seat_endpoint(&placement, &seat, &control, clock.clone())?;
            let hub = match placement.plan.idle {
                Idle::Spin => Hub::for_spinning_worker(endpoint),
                _ => Hub::new(endpoint),
            };
            Ok::<_, Error>((Driver(hub.clone()), (hub, report, thread::current().id())))
        })?;
        let (hub, report, id) = started.remove(0);
        let (backing, worker) = (report.pool, Thread { workers: Some(workers), id, report });
        Ok(Self(Arc::new(Owner { hub, backing, worker: Some(worker) })))
    }
}

//! A future of the library's, as a Python object.

use std::pin::{Pin, pin};
use std::sync::Mutex;
use std::task::{Context, Waker};
use std::time::{Duration, Instant};

use futures_util::FutureExt;
use futures_util::future::{MaybeDone, maybe_done};
use pyo3::IntoPyObjectExt;
use pyo3::exceptions::{PyRuntimeError, PyTimeoutError};
use pyo3::prelude::*;
use sidelane::Result;

use super::engine::{Engine, Limits, Running};
use super::seats::Seat;
use super::sleeper::Waiter;
use super::wakeups::Wakeups;
use crate::errors::{duration, exception};
use crate::exit::end_daemon_thread;
use crate::lock;

/// Copying more than this takes long enough to be worth letting go of the GIL.
pub const MOST_COPIED_WITH_GIL: usize = 64 << 10;
/// A signal ends a sleep at once. This is for a spin, and for one that another thread took.
const SIGNAL_CHECKS: Duration = Duration::from_millis(50);
/// Beyond this, the cost of being woken is lost in the length of the wait.
const LONGEST_SPRINT: Duration = Duration::from_micros(20);

/// Nothing happens until it is waited for or advanced. To give it up, cancel it or let it go.
#[pyclass(frozen, module = "sidelane._native")]
pub struct Operation {
    /// `None` once it is over, and while it is waited for.
    progress: Mutex<Option<Progress>>,
    engine: Engine,
    /// The bytes that it sends or copies, if it does.
    moved: Option<usize>,
}

struct Progress {
    task: Pin<Box<dyn Task>>,
    /// An event loop's wait has a seat from its first refusal on.
    passenger: Option<Passenger>,
}

struct Passenger(Engine);

trait Task: Send {
    fn is_done(self: Pin<&mut Self>, waker: &Waker) -> bool;
    fn result(self: Pin<&mut Self>, py: Python<'_>) -> PyResult<Py<PyAny>>;
}

impl<T, F> Task for MaybeDone<F>
where
    T: for<'py> IntoPyObject<'py> + Send,
    F: Future<Output = Result<T>> + Send,
{
    fn is_done(self: Pin<&mut Self>, waker: &Waker) -> bool {
        self.poll(&mut Context::from_waker(waker)).is_ready()
    }

    fn result(self: Pin<&mut Self>, py: Python<'_>) -> PyResult<Py<PyAny>> {
        self.take_output().ok_or_else(out_of_turn)?.map_err(exception)?.into_py_any(py)
    }
}

impl Operation {
    pub fn new<T: for<'py> IntoPyObject<'py> + Send + 'static>(
        engine: &Engine,
        future: impl Future<Output = Result<T>> + Send + 'static,
    ) -> Self {
        let progress = Progress { task: Box::pin(maybe_done(future)), passenger: None };
        Self { progress: Mutex::new(Some(progress)), engine: engine.clone(), moved: None }
    }

    /// Marks it as one that sends or copies so many bytes.
    pub fn moving(self, len: usize) -> Self {
        Self { moved: Some(len), ..self }
    }

    fn take(&self) -> PyResult<Progress> {
        lock(&self.progress).take().ok_or_else(out_of_turn)
    }

    fn try_now(&self, py: Python<'_>, progress: &mut Progress, waker: &Waker) -> bool {
        let mut is_done = || progress.task.as_mut().is_done(waker);
        if self.moved > Some(MOST_COPIED_WITH_GIL) { py.detach(is_done) } else { is_done() }
    }

    fn finish(&self, py: Python<'_>, mut progress: Progress) -> PyResult<Py<PyAny>> {
        if self.moved.is_some() {
            self.engine.running().map_err(exception)?.flush();
        }
        end_daemon_thread(py)?;
        progress.task.as_mut().result(py)
    }
}

#[pymethods]
impl Operation {
    /// Blocks, without the GIL, until it has a result.
    fn wait(&self, py: Python<'_>, timeout: Option<f64>) -> PyResult<Py<PyAny>> {
        let timeout = timeout.map_or(Ok(Duration::MAX), duration)?;
        let running = self.engine.running().map_err(exception)?;
        let (mut progress, waiter) = (self.take()?, Waiter::of_this_thread().map_err(exception)?);
        if !self.try_now(py, &mut progress, &waiter.waker) {
            block(py, running, &waiter, progress.task.as_mut(), timeout)?;
        }
        self.finish(py, progress)
    }

    /// Says whether it has a result. If not, `token` comes to `wakeups` when it is worth asking again.
    fn advance(&self, py: Python<'_>, wakeups: &Wakeups, token: u64) -> PyResult<bool> {
        let running = self.engine.running().map_err(exception)?;
        let mut progress = self.take()?;
        let is_done = self.try_now(py, &mut progress, &wakeups.waker(token));
        if !is_done && progress.passenger.is_none() {
            running.seats.take(None);
            progress.passenger = Some(Passenger(self.engine.clone()));
        }
        *lock(&self.progress) = Some(progress);
        Ok(is_done)
    }

    fn result(&self, py: Python<'_>) -> PyResult<Py<PyAny>> {
        self.finish(py, self.take()?)
    }

    fn cancel(&self) {
        drop(self.take());
    }
}

/// As [`Operation::wait`], with no object made, for what copies nothing and must be quick.
/// Dropping a future from `begin` must lose nothing.
pub fn wait_for<T: for<'py> IntoPyObject<'py> + Send, F: Future<Output = Result<T>> + Send>(
    py: Python<'_>,
    engine: &Engine,
    begin: impl Fn() -> F + Sync,
    timeout: Option<f64>,
) -> PyResult<Py<PyAny>> {
    let timeout = timeout.map_or(Ok(Duration::MAX), duration)?;
    let running = engine.running().map_err(exception)?;
    let waiter = Waiter::of_this_thread().map_err(exception)?;
    let sprint = LONGEST_SPRINT.min(running.spin).min(timeout);
    let attempt = || begin().now_or_never();
    if !sprint.is_zero()
        && let Some(result) =
            attempt().or_else(|| py.detach(|| running.sprint(&waiter.sleeper, sprint, attempt)))
    {
        end_daemon_thread(py)?;
        return result.map_err(exception)?.into_py_any(py);
    }
    let mut task = pin!(maybe_done(begin()));
    if !task.as_mut().is_done(&waiter.waker) {
        block(py, running, &waiter, task.as_mut(), timeout)?;
    }
    end_daemon_thread(py)?;
    task.result(py)
}

fn block(
    py: Python<'_>,
    running: &Running,
    waiter: &Waiter,
    mut task: Pin<&mut (impl Task + ?Sized)>,
    timeout: Duration,
) -> PyResult<()> {
    let mut now = Instant::now();
    let (deadline, spin_until) = (now.checked_add(timeout), now.checked_add(running.spin));
    loop {
        let check = waiter.is_main_thread.then(|| now + SIGNAL_CHECKS);
        let limits = Limits { spin_until, until: deadline.into_iter().chain(check).min() };
        let is_done = || task.as_mut().is_done(&waiter.waker);
        if py.detach(|| running.block(&waiter.sleeper, &limits, is_done)) {
            return Ok(());
        }
        py.check_signals()?;
        // A handler may have forked, or have waited too and so taken this wait's wake.
        if task.as_mut().is_done(&waiter.waker) {
            return Ok(());
        }
        now = Instant::now();
        if deadline.is_some_and(|deadline| now >= deadline) {
            // As with a socket, the caller's own timeout has no `errno`.
            return Err(PyTimeoutError::new_err("the wait timed out"));
        }
    }
}

impl Drop for Passenger {
    fn drop(&mut self) {
        if let Ok(running) = self.0.running() {
            running.seats.leave(Seat::Passenger);
        }
    }
}

fn out_of_turn() -> PyErr {
    PyRuntimeError::new_err("the operation is over, or has no result yet")
}

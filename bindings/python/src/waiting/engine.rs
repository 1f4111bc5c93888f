//! A handle, the thread in its background, and a blocking wait on it.

use std::os::fd::AsFd;
use std::sync::{Arc, Mutex, Weak};
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use pyo3::Python;
use sidelane::handle::Handle;
use sidelane::polling::fork::{PerProcess, ProcessBound};
use sidelane::{Config, Error, Result};

use super::seats::{Seat, Seats};
use super::sleeper::Sleeper;
use crate::lock;

/// Reading the clock takes as long as a turn.
const SPINS_PER_CLOCK_READ: usize = 16;

/// What all of an endpoint's Python objects hold. The last to go closes it.
#[derive(Clone)]
pub struct Engine(Arc<ProcessBound<Running>>);

pub struct Running {
    pub handle: Handle,
    pub(super) seats: Arc<Seats>,
    /// How long a wait spins before it sleeps.
    pub(super) spin: Duration,
    background: Mutex<Option<JoinHandle<()>>>,
}

/// When a part of a blocking wait stops spinning, and when it ends. `None` is never.
pub(super) struct Limits {
    pub spin_until: Option<Instant>,
    pub until: Option<Instant>,
}

static ENGINES: PerProcess<Mutex<Vec<Weak<ProcessBound<Running>>>>> =
    PerProcess::new(Mutex::default);

impl Engine {
    pub fn start(config: &Config, spin: Duration) -> Result<Self> {
        let (handle, driver) = Handle::with_driver(config)?;
        let seats = Seats::new(driver)?;
        let driven = seats.clone();
        let background = Mutex::new(Some(Self::spawn(move || driven.run_background())?));
        let running = Arc::new(ProcessBound::new(Running { handle, seats, spin, background }));
        let mut engines = lock(ENGINES.get());
        engines.retain(|engine| engine.strong_count() > 0);
        engines.push(Arc::downgrade(&running));
        Ok(Self(running))
    }

    /// Starts a thread that takes no signal, so that Ctrl-C reaches Python's.
    pub fn spawn(run: impl FnOnce() + Send + 'static) -> Result<JoinHandle<()>> {
        sidelane::polling::spawn("sidelane-python", run)
            .map_err(|cause| Error::Host(format!("cannot start a thread: {cause}")))
    }

    /// Fails in a forked child.
    pub fn running(&self) -> Result<&Running> {
        let Some(running) = self.0.get() else { return Err(Error::Inherited) };
        Ok(running)
    }

    /// Closes all that this process has started, side by side.
    pub fn close_all() {
        let engines: Vec<_> = lock(ENGINES.get()).iter().filter_map(Weak::upgrade).collect();
        let all = || engines.iter().filter_map(|engine| engine.get());
        all().for_each(|running| running.seats.close());
        all().for_each(Running::close);
    }
}

impl Running {
    /// For after a send, which must not wait until Python comes back.
    pub fn flush(&self) {
        self.seats.driver.flush();
    }

    pub fn is_open(&self) -> bool {
        !self.seats.is_closed()
    }

    /// Returns once the connections are closed.
    pub fn close(&self) {
        self.seats.close();
        // The lock is held meanwhile, so that a second caller waits too.
        let _ = lock(&self.background).take().map(JoinHandle::join);
    }

    /// Drives for a moment if nobody else waits, and makes an attempt after each turn that did work.
    /// That spares the waking of a future. It misses what another thread's turn has brought.
    pub(super) fn sprint<T>(
        &self,
        sleeper: &Arc<Sleeper>,
        length: Duration,
        attempt: impl Fn() -> Option<T>,
    ) -> Option<T> {
        let seat = Occupied(&self.seats, self.seats.take(Some(sleeper)));
        let start = Instant::now();
        while seat.1 == Seat::Driver && start.elapsed() < length {
            for _ in 0..SPINS_PER_CLOCK_READ {
                if self.seats.driver.turn() > 0
                    && let found @ Some(_) = attempt()
                {
                    return found;
                }
            }
        }
        None
    }

    /// Asks `is_done` after each wake of `sleeper`. Gives up at the limit, and at a signal.
    pub(super) fn block(
        &self,
        sleeper: &Arc<Sleeper>,
        limits: &Limits,
        mut is_done: impl FnMut() -> bool,
    ) -> bool {
        let seat = Occupied(&self.seats, self.seats.take(Some(sleeper)));
        let driver = (seat.1 == Seat::Driver).then_some(&self.seats.driver);
        let mut looks = 1;
        loop {
            for _ in 0..std::mem::replace(&mut looks, 1) {
                driver.map(|driver| driver.turn());
                if sleeper.take_wake() && is_done() {
                    return true;
                }
            }
            let now = Instant::now();
            if limits.until.is_some_and(|until| now >= until) {
                return false;
            }
            if limits.spin_until.is_none_or(|until| now < until) {
                looks = SPINS_PER_CLOCK_READ;
                std::hint::spin_loop();
            } else if driver.is_none_or(|driver| driver.prepare_sleep()) {
                let left = limits.until.map(|until| until - now);
                if sleeper.sleep(driver.map(AsFd::as_fd), left).is_err() {
                    return false;
                }
            }
        }
    }
}

impl Drop for Running {
    fn drop(&mut self) {
        // The close can take seconds, and its peer may be a thread that needs the GIL.
        if Python::try_attach(|py| py.detach(|| self.close())).is_none() {
            self.close();
        }
    }
}

/// Gives a seat back, even after a panic.
struct Occupied<'a>(&'a Seats, Seat);

impl Drop for Occupied<'_> {
    fn drop(&mut self) {
        self.0.leave(self.1);
    }
}

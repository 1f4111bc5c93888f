//! Waiting for a handle's future on a plain thread.

use std::cell::Cell;
use std::pin::pin;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::task::{Context, Poll, Wake, Waker};
use std::thread::{self, Thread};
use std::time::{Duration, Instant};

use super::backoff::Backoff;
use crate::base::timers::deadline_after;
use crate::{Error, Result};

/// How long a thread spins for a spinning worker's answer. Waking it can take as long.
const SPIN: Duration = Duration::from_micros(50);
const SPINS_PER_CLOCK_READ: usize = 32;

/// The kind of driver that a future waits for.
#[derive(Clone, Copy)]
pub(super) enum Awaited {
    Sleeper,
    SpinningWorker,
    /// It runs only when it is told to.
    Simulation,
}

thread_local! {
    /// That of the future last polled on this thread.
    static AWAITED: Cell<Awaited> = const { Cell::new(Awaited::Sleeper) };
    /// Kept between waits, so that they allocate nothing.
    static PARKER: Cell<Option<Parker>> = const { Cell::new(None) };
}

#[inline]
pub(super) fn note_awaited(awaited: Awaited) {
    AWAITED.set(awaited);
}

struct Unpark {
    thread: Thread,
    is_woken: AtomicBool,
}

impl Wake for Unpark {
    fn wake(self: Arc<Self>) {
        self.is_woken.store(true, Ordering::Release);
        self.thread.unpark();
    }
}

struct Parker {
    unpark: Arc<Unpark>,
    waker: Waker,
    backoff: Backoff,
}

impl Parker {
    fn new() -> Self {
        let unpark = Arc::new(Unpark { thread: thread::current(), is_woken: false.into() });
        Self { waker: unpark.clone().into(), unpark, backoff: Backoff::default() }
    }

    fn take_wake(&self) -> bool {
        let is_woken = &self.unpark.is_woken;
        is_woken.load(Ordering::Relaxed) && is_woken.swap(false, Ordering::Acquire)
    }

    /// Says whether it was woken meanwhile.
    fn spin_until(&mut self, end: Instant) -> bool {
        if !self.backoff.is_worth_a_try() {
            return false;
        }
        let spin = |_| {
            std::hint::spin_loop();
            self.take_wake()
        };
        let mut is_woken = false;
        while !is_woken && Instant::now() < end {
            is_woken = (0..SPINS_PER_CLOCK_READ).any(spin);
        }
        self.backoff.note(is_woken);
        is_woken
    }

    fn run<T>(&mut self, future: impl Future<Output = T>, timeout: Duration) -> Result<T> {
        let (mut future, deadline) = (pin!(future), deadline_after(Instant::now(), timeout));
        loop {
            AWAITED.set(Awaited::Sleeper);
            if let Poll::Ready(value) = future.as_mut().poll(&mut Context::from_waker(&self.waker))
            {
                return Ok(value);
            }
            let now = Instant::now();
            match AWAITED.get() {
                Awaited::Simulation => {
                    let why =
                        "a simulation stands still while a thread blocks; use Simulation::block_on";
                    return Err(Error::Invalid(why.to_owned()));
                }
                _ if now > deadline => return Err(Error::TimedOut),
                Awaited::SpinningWorker if self.spin_until(now + SPIN) => {}
                _ => self.park_until(deadline),
            }
        }
    }

    fn park_until(&self, deadline: Instant) {
        while !self.take_wake()
            && let Some(left) = deadline.checked_duration_since(Instant::now())
        {
            thread::park_timeout(left);
        }
    }
}

/// Makes any call of a [handle](super) a blocking one: `connection.recv().wait(timeout)`.
pub trait Blocking<T> {
    /// Blocks this thread until the future is ready. Do not use it in a task.
    ///
    /// For a spinning worker it spins too, for up to 50 µs, unless that has lately been in vain.
    ///
    /// # Errors
    ///
    /// The future's own, or [`Error::TimedOut`], which is the same as dropping it. A
    /// [simulation's](crate::testing::Simulation::start_handle) future that would block gives
    /// [`Error::Invalid`].
    fn wait(self, timeout: Duration) -> Result<T>;
}

impl<T, E: Into<Error>, F: Future<Output = Result<T, E>>> Blocking<T> for F {
    fn wait(self, timeout: Duration) -> Result<T> {
        let mut parker = PARKER.try_with(Cell::take).ok().flatten().unwrap_or_else(Parker::new);
        let outcome = parker.run(self, timeout);
        let _ = PARKER.try_with(|kept| kept.set(Some(parker)));
        outcome?.map_err(Into::into)
    }
}

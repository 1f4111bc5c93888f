//! An endpoint behind a lock, and the futures that wait on it.
//!
//! A future does its work on the endpoint itself, within one poll of its own. So it has either done
//! all of it or none, wherever it is dropped. The driver only polls, files events and wakes. The one
//! exception is a call that is [handed](super::handoff) to a spinning worker.

use std::cell::Cell;
use std::future::poll_fn;
use std::ops::{Deref, DerefMut};
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, Mutex, MutexGuard, TryLockError};
use std::task::Waker;
use std::time::Duration;

use sidelane_polling::fork::ProcessBound;

use super::batching::Batch;
use super::blocking::{Awaited, note_awaited};
use super::lines::Condition;
use super::state::{State, UPKEEP};
use super::trays::Trays;
use super::waiter::{Patience, Unfinished, Waiter};
use crate::base::lock;
use crate::control::EndpointRef;
use crate::{Clock, Endpoint, Error, Result};

/// A turn or an update that nobody takes holds others up for one to two such spells.
const UPKEEP_EVERY: Duration = Duration::from_millis(100);
/// How long a driver stands back for callers before it takes its turn anyway.
const COURTESY_SPINS: usize = 256;

thread_local! {
    /// An empty list of wakers, kept for its capacity.
    static SPARE_WAKERS: Cell<Vec<Waker>> = const { Cell::new(Vec::new()) };
}

pub(super) struct Hub {
    /// A fork may find the lock held by a thread that the child lacks.
    core: ProcessBound<Mutex<Core>>,
    /// Callers that are waiting for the lock, which a spinning driver would otherwise never get.
    contenders: AtomicUsize,
    /// Only a spinning worker has them.
    trays: Option<Arc<Trays>>,
    awaited: Awaited,
    pub(super) endpoint: Arc<EndpointRef>,
    pub(super) clock: Clock,
}

#[repr(align(128))] // A spinning worker writes none of the lines that a caller reads.
pub(super) struct Core {
    /// `None` once the driver has ended.
    endpoint: Option<Endpoint>,
    pub(super) state: State,
    pub(super) driver: Waker,
    pub(super) is_stopping: bool,
    /// The endpoint has been dropped too, so it touches no memory any more.
    pub(super) has_ended: bool,
    pub(super) is_asleep: bool,
    /// A caller has used the endpoint since it was last armed or flushed.
    is_disturbed: bool,
    /// A caller has taken the lock since the driver last cleared this.
    #[cfg_attr(not(feature = "tokio"), allow(dead_code))]
    pub(super) was_used: bool,
    /// Only a driver that is a task has one.
    pub(super) batch: Option<Batch>,
}

/// The lock. Letting go of it arms the endpoint again, and then wakes whoever is due.
pub(super) struct Guard<'a>(Option<MutexGuard<'a, Core>>);

impl Hub {
    pub(super) fn new(endpoint: Endpoint) -> Arc<Self> {
        Self::with_trays(endpoint, None)
    }

    pub(super) fn for_spinning_worker(endpoint: Endpoint) -> Arc<Self> {
        Self::with_trays(endpoint, Some(Arc::new(Trays::new())))
    }

    fn with_trays(endpoint: Endpoint, trays: Option<Arc<Trays>>) -> Arc<Self> {
        let (shared, clock) = (endpoint.shared().clone(), endpoint.calls.clock.clone());
        let awaited = match trays {
            Some(_) => Awaited::SpinningWorker,
            None if shared.queues.commands.realm.is_simulated() => Awaited::Simulation,
            None => Awaited::Sleeper,
        };
        let mut core = Core {
            endpoint: Some(endpoint),
            state: State::default(),
            driver: shared.queues.doorbell.clone().into(),
            is_stopping: false,
            has_ended: false,
            is_asleep: false,
            is_disturbed: false,
            was_used: false,
            batch: None,
        };
        core.state.trays.clone_from(&trays);
        Arc::new(Self {
            core: ProcessBound::new(Mutex::new(core)),
            contenders: 0.into(),
            trays,
            awaited,
            endpoint: shared,
            clock,
        })
    }

    /// Fails only in a forked child.
    #[inline]
    pub(super) fn lock(&self) -> Result<Guard<'_>> {
        let mutex = self.core.get().ok_or(Error::Inherited)?;
        let mut core = mutex.try_lock().ok().unwrap_or_else(|| self.contend(mutex));
        core.was_used = true;
        Ok(self.guard(core))
    }

    #[cold]
    fn contend<'a>(&self, mutex: &'a Mutex<Core>) -> MutexGuard<'a, Core> {
        self.contenders.fetch_add(1, Ordering::Relaxed);
        let core = lock(mutex);
        self.contenders.fetch_sub(1, Ordering::Relaxed);
        core
    }

    pub(super) fn lock_as_driver(&self) -> Result<Guard<'_>> {
        let mutex = self.core.get().ok_or(Error::Inherited)?;
        let is_wanted = |_: &usize| self.contenders.load(Ordering::Relaxed) > 0;
        (0..COURTESY_SPINS).take_while(is_wanted).for_each(|_| std::hint::spin_loop());
        Ok(self.guard(lock(mutex)))
    }

    #[inline]
    fn guard<'a>(&self, core: MutexGuard<'a, Core>) -> Guard<'a> {
        let mut core = Guard(Some(core));
        if let Some(trays) = self.trays.as_deref().filter(|trays| !trays.submitted.is_empty()) {
            core.send_from_trays(trays, trays.submitted.take_all(), &self.clock);
        }
        core
    }

    /// A forked child has none.
    #[inline]
    pub(super) fn trays(&self) -> Option<&Trays> {
        self.trays.as_deref().filter(|_| self.core.get().is_some())
    }

    /// As [`Batch::flush_for_driver`]. The control thread never waits for the lock, and runs no waker.
    pub(super) fn flush_for_driver(&self) -> bool {
        let mut core = match self.core.get().map(Mutex::try_lock) {
            Some(Ok(core)) => core,
            Some(Err(TryLockError::Poisoned(poisoned))) => poisoned.into_inner(),
            Some(Err(TryLockError::WouldBlock)) | None => return true,
        };
        let Core { batch: Some(batch), endpoint: Some(endpoint), .. } = &mut *core else {
            return false;
        };
        batch.flush_for_driver(endpoint)
    }

    /// Does something with the endpoint under the lock, unless it has ended.
    pub(super) fn with_endpoint<T>(&self, action: impl FnOnce(&mut Endpoint) -> T) -> Result<T> {
        self.lock()?.endpoint().map(action)
    }

    /// Repeats `attempt` under the lock, each time that `condition` may have come about.
    pub(super) async fn until<T>(
        &self,
        condition: Condition,
        mut attempt: impl FnMut(&mut Core) -> Result<T, Unfinished>,
    ) -> Result<T> {
        let mut waiter = Waiter::new(self, None);
        poll_fn(|cx| waiter.poll(cx, condition, |core, _| attempt(core))).await
    }

    /// The same with a deadline. `attempt` gets the time that has been waited.
    pub(super) async fn within<T>(
        &self,
        patience: Patience,
        condition: Condition,
        mut attempt: impl FnMut(&mut Core, Duration) -> Result<T, Unfinished>,
    ) -> Result<T> {
        let mut waiter = Waiter::new(self, Some(patience));
        poll_fn(|cx| waiter.poll(cx, condition, &mut attempt)).await
    }

    /// A future has to wait for the driver.
    #[inline]
    pub(super) fn note_wait(&self) {
        note_awaited(self.awaited);
    }

    /// Takes the endpoint away, and lets every future find that out.
    pub(super) fn retire(&self) -> Option<Endpoint> {
        let mut core = self.lock().ok()?;
        core.state.lines.wake_all();
        let endpoint = core.endpoint.take();
        if let Some(trays) = self.trays() {
            core.send_from_trays(trays, trays.submitted.close(), &self.clock);
        }
        endpoint
    }

    /// Drops the endpoint, which may go on with its transfers meanwhile, and only then fails them.
    pub(super) fn end(&self) {
        drop(self.retire());
        let Ok(mut core) = self.lock() else { return };
        core.has_ended = true;
        core.state.give_up_on_results();
    }
}

impl Core {
    #[inline]
    pub(super) fn parts(&mut self) -> Result<(&mut Endpoint, &mut State)> {
        self.is_disturbed = true;
        Ok((self.endpoint.as_mut().ok_or(Error::Closed)?, &mut self.state))
    }

    #[inline]
    pub(super) fn endpoint(&mut self) -> Result<&mut Endpoint> {
        self.parts().map(|(endpoint, _)| endpoint)
    }

    pub(super) fn is_retired(&self) -> bool {
        self.endpoint.is_none()
    }

    fn set_upkeep(&mut self) {
        if !self.state.is_upkeep_set && self.state.needs_upkeep() {
            let reminder =
                self.endpoint().and_then(|endpoint| endpoint.calls.remind(UPKEEP_EVERY, UPKEEP));
            self.state.is_upkeep_set = reminder.is_ok();
        }
    }

    pub(super) fn turn(&mut self) -> usize {
        (self.is_asleep, self.is_disturbed) = (false, false);
        self.batch.iter_mut().for_each(Batch::note_flushed);
        let Some(endpoint) = &mut self.endpoint else { return 0 };
        let work = endpoint.poll(|endpoint, event| self.state.file(endpoint, event));
        if !self.state.newly_called.is_empty() {
            self.state.set_deadlines(endpoint.calls.clock.now());
        }
        work
    }

    /// Sees to it that what a caller has sent gets out, and that the driver hears of any answer.
    fn follow_up(&mut self) {
        if self.is_asleep {
            if !self.prepare_sleep() {
                self.state.lines.wake_outside(Some(self.driver.clone()));
            }
        } else if let (Some(batch), Some(endpoint)) = (&mut self.batch, &mut self.endpoint) {
            batch.hold(endpoint);
        }
        self.is_disturbed = false;
    }

    /// As [`Endpoint::prepare_sleep`].
    pub(super) fn prepare_sleep(&mut self) -> bool {
        self.is_disturbed = false;
        self.is_asleep = self.endpoint.as_mut().is_some_and(Endpoint::prepare_sleep);
        self.is_asleep
    }
}

impl Deref for Guard<'_> {
    type Target = Core;

    #[inline]
    fn deref(&self) -> &Core {
        self.0.as_ref().expect("it is held until the drop")
    }
}

impl DerefMut for Guard<'_> {
    #[inline]
    fn deref_mut(&mut self) -> &mut Core {
        self.0.as_mut().expect("it is held until the drop")
    }
}

impl Drop for Guard<'_> {
    fn drop(&mut self) {
        let core = &mut **self;
        core.set_upkeep();
        if core.is_disturbed {
            core.follow_up();
        }
        if !core.state.lines.due.is_empty() {
            self.unlock_and_wake();
        }
    }
}

impl Guard<'_> {
    /// In this order, since a waker may run any code, such as the drop of a future that takes the lock.
    fn unlock_and_wake(&mut self) {
        let spare = SPARE_WAKERS.try_with(Cell::take).unwrap_or_default();
        let mut due = std::mem::replace(&mut self.state.lines.due, spare);
        self.0 = None;
        due.drain(..).for_each(Waker::wake);
        let _ = SPARE_WAKERS.try_with(|spare| spare.set(due));
    }
}

//! One thread's sleep, which a waker, a descriptor or a signal ends.

use std::cell::RefCell;
use std::os::fd::{BorrowedFd, OwnedFd};
use std::sync::Arc;
use std::sync::atomic::{AtomicU8, Ordering};
use std::task::{Wake, Waker};
use std::time::Duration;

use rustix::event::{EventfdFlags, PollFd, PollFlags, Timespec, eventfd, poll};
use rustix::io::Errno;
use sidelane::polling::fork::Origin;
use sidelane::{Error, Result};

const AWAKE: u8 = 0;
const WOKEN: u8 = 1;
const ASLEEP: u8 = 2;

/// Waking it makes a system call only while it sleeps.
pub struct Sleeper {
    state: AtomicU8,
    event: OwnedFd,
}

/// A signal has ended a sleep.
pub struct Interrupted;

/// What a Python thread waits with.
pub struct Waiter {
    pub sleeper: Arc<Sleeper>,
    pub waker: Waker,
    /// Python runs signal handlers on this thread alone.
    pub is_main_thread: bool,
    origin: Origin,
}

thread_local! {
    static WAITER: RefCell<Option<Arc<Waiter>>> = const { RefCell::new(None) };
}

pub fn new_event() -> Result<OwnedFd> {
    eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK)
        .map_err(|cause| Error::Host(format!("cannot create an eventfd: {cause}")))
}

pub fn raise_event(event: &OwnedFd) {
    // This fails only when the counter is full, and the descriptor is then readable.
    let _ = rustix::io::write(event, &1_u64.to_ne_bytes());
}

pub fn clear_event(event: &OwnedFd) {
    let _ = rustix::io::read(event, &mut [0; 8]);
}

impl Waiter {
    pub fn of_this_thread() -> Result<Arc<Self>> {
        WAITER.with_borrow_mut(|kept| match kept {
            // A forked child would share the descriptor with its parent.
            Some(waiter) if !waiter.origin.is_inherited() => Ok(waiter.clone()),
            _ => {
                let sleeper = Sleeper::new()?;
                let is_main_thread = rustix::thread::gettid() == rustix::process::getpid();
                let (waker, origin) = (sleeper.clone().into(), Origin::here());
                Ok(kept.insert(Arc::new(Self { sleeper, waker, is_main_thread, origin })).clone())
            }
        })
    }
}

impl Sleeper {
    pub fn new() -> Result<Arc<Self>> {
        Ok(Arc::new(Self { state: AtomicU8::new(AWAKE), event: new_event()? }))
    }

    /// Whether it has been woken since this was last asked.
    pub fn take_wake(&self) -> bool {
        self.state.load(Ordering::Relaxed) == WOKEN
            && self.state.swap(AWAKE, Ordering::AcqRel) == WOKEN
    }

    /// Returns at once while a wake has not been [taken](Self::take_wake), and may return early.
    pub fn sleep(
        &self,
        also: Option<BorrowedFd<'_>>,
        timeout: Option<Duration>,
    ) -> Result<(), Interrupted> {
        if !self.change(AWAKE, ASLEEP) {
            return Ok(());
        }
        let own = PollFd::new(&self.event, PollFlags::IN);
        let other = also.map_or(own.clone(), |also| PollFd::from_borrowed_fd(also, PollFlags::IN));
        let timeout = timeout.and_then(|timeout| Timespec::try_from(timeout).ok());
        let mut descriptors = [own, other];
        let outcome = poll(&mut descriptors, timeout.as_ref());
        self.change(ASLEEP, AWAKE);
        if !descriptors[0].revents().is_empty() {
            clear_event(&self.event);
        }
        if outcome == Err(Errno::INTR) { Err(Interrupted) } else { Ok(()) }
    }

    fn change(&self, from: u8, to: u8) -> bool {
        self.state.compare_exchange(from, to, Ordering::AcqRel, Ordering::Acquire).is_ok()
    }
}

impl Wake for Sleeper {
    fn wake(self: Arc<Self>) {
        self.wake_by_ref();
    }

    fn wake_by_ref(self: &Arc<Self>) {
        if self.state.swap(WOKEN, Ordering::AcqRel) == ASLEEP {
            raise_event(&self.event);
        }
    }
}

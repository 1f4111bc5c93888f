//! Getting one thread's attention, with a system call only if it sleeps.
//!
//! Both sides change the same word with read-modify-writes, which puts them in one order: a ring
//! either stops the owner from going to sleep, or sees that it has.

use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::Arc;
use std::sync::atomic::{AtomicU8, Ordering};
use std::task::Wake;

use rustix::event::{EventfdFlags, eventfd};

const QUIET: u8 = 0;
const RUNG: u8 = 1;
const ASLEEP: u8 = 2;

/// A flag that any thread can raise and one thread owns, with a descriptor for it to sleep on.
#[derive(Debug)]
#[repr(align(128))] // The owner reads it every turn, so it shares its cache lines with nothing.
pub struct Doorbell {
    state: AtomicU8,
    event: OwnedFd,
}

impl Doorbell {
    /// A quiet doorbell.
    ///
    /// # Errors
    ///
    /// When descriptors have run out.
    pub fn new() -> io::Result<Arc<Self>> {
        let event = eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK)?;
        Ok(Arc::new(Self { state: AtomicU8::new(QUIET), event }))
    }

    /// Rings. The owner sees all that was done before, once it has [answered](Self::answer).
    pub fn ring(&self) {
        if self.state.fetch_or(RUNG, Ordering::AcqRel) == ASLEEP {
            // This fails only when the counter is full, and the descriptor is then readable.
            let _ = rustix::io::write(&self.event, &1_u64.to_ne_bytes());
        }
    }

    /// Whether there is nothing to [answer](Self::answer). It costs one plain load.
    #[inline]
    pub fn is_quiet(&self) -> bool {
        self.state.load(Ordering::Relaxed) == QUIET
    }

    /// Marks the owner awake, and says whether the bell rang since the last answer.
    pub fn answer(&self) -> bool {
        self.state.swap(QUIET, Ordering::AcqRel) & RUNG != 0
    }

    /// Announces sleep, or returns `false` if there is a ring to answer first.
    ///
    /// The descriptor is never drained, so wait on it with edge-triggered epoll.
    pub fn prepare_sleep(&self) -> bool {
        self.state.fetch_or(ASLEEP, Ordering::AcqRel) & RUNG == 0
    }
}

impl AsFd for Doorbell {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.event.as_fd()
    }
}

impl Wake for Doorbell {
    fn wake(self: Arc<Self>) {
        self.ring();
    }

    fn wake_by_ref(self: &Arc<Self>) {
        self.ring();
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn signals(bell: &Doorbell) -> u64 {
        let mut count = [0; 8];
        rustix::io::read(bell, &mut count).map_or(0, |_| u64::from_ne_bytes(count))
    }

    #[test]
    fn only_the_first_ring_of_a_sleep_touches_the_descriptor() {
        let bell = Doorbell::new().unwrap();
        bell.ring();
        assert!(!bell.prepare_sleep() && bell.answer() && bell.is_quiet());
        assert_eq!(signals(&bell), 0);
        assert!(bell.prepare_sleep());
        bell.ring();
        bell.ring();
        assert_eq!(signals(&bell), 1);
    }
}

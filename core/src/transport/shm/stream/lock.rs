//! A lock in a word of shared memory, for the threads and forked processes of one side.

use std::io;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use crate::CloseReason;

/// A running holder lets go within about so many spins. After them, napping leaves it the core.
const SPINS: usize = 256;
const NAP: Duration = Duration::from_micros(200);
/// At least five seconds of them. It is held for one copy, so by then its holder has been killed.
const NAPS: usize = 25_000;

pub(super) struct Held<'a>(&'a AtomicU64);

#[inline(always)]
pub(super) fn lock(word: &AtomicU64) -> io::Result<Held<'_>> {
    if word.swap(1, Ordering::Acquire) == 0 { Ok(Held(word)) } else { await_turn(word) }
}

#[cold]
fn await_turn(word: &AtomicU64) -> io::Result<Held<'_>> {
    for attempt in 0..SPINS + NAPS {
        if attempt < SPINS {
            std::hint::spin_loop();
        } else {
            std::thread::sleep(NAP);
        }
        if word.load(Ordering::Relaxed) == 0 && word.swap(1, Ordering::Acquire) == 0 {
            return Ok(Held(word));
        }
    }
    Err(CloseReason::TimedOut("a process that shares this stream stopped while using it").into())
}

impl Drop for Held<'_> {
    #[inline(always)]
    fn drop(&mut self) {
        self.0.store(0, Ordering::Release);
    }
}

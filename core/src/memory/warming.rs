//! Taking a returned buffer's cache lines back from the core that read them.
//!
//! The pool hands that buffer out next, and each line of it would then wait for the other core as
//! it is written. An endpoint with nothing to do has time for that beforehand.

use std::ops::Range;

use sidelane_mempool::Pool;

use crate::base::prefetch::{self, LINE};

/// More would not stay in a core's own cache.
const MOST_BYTES: usize = 256 << 10;
/// About as many misses as a core keeps under way, so that a turn never waits for them.
const LINES_IN_A_TURN: usize = 8;

#[derive(Default)]
pub(crate) struct Warming {
    /// The buffer's address, and the offsets in it that are still to be taken.
    buffer: usize,
    left: Range<usize>,
}

impl Warming {
    /// A same-host peer has read the buffer at this address, and the pool has been given it.
    #[inline(always)]
    pub(super) fn begin(&mut self, pool: &Pool, buffer: usize) {
        if let Some(next) = next_at(pool, buffer) {
            *self = Self { buffer, left: 0..next.len().min(MOST_BYTES) };
        }
    }

    #[inline(always)]
    pub(crate) fn use_idle_turn(&mut self, pool: &Pool) {
        if !self.left.is_empty() {
            self.take_some(pool);
        }
    }

    #[inline(never)]
    fn take_some(&mut self, pool: &Pool) {
        // Once it has been handed out, a peer may be reading it again.
        let Some(next) = next_at(pool, self.buffer) else { return self.left = 0..0 };
        prefetch::for_writing::<LINES_IN_A_TURN>(next.as_ptr().wrapping_add(self.left.start));
        self.left.start += LINES_IN_A_TURN * LINE;
    }
}

#[inline(always)]
fn next_at(pool: &Pool, address: usize) -> Option<&[u8]> {
    pool.next_reused().filter(|next| next.as_ptr().addr() == address)
}

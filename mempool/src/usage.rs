//! How much of a pool is in buffers.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use crate::allocator::GRANULE;

/// A gauge of a pool. It does not keep the pool's memory.
#[derive(Clone, Debug, Default)]
pub struct Usage(Arc<Granules>);

/// Two running totals, so that the pool's own thread needs no read-modify-write.
#[derive(Debug, Default)]
#[repr(align(128))]
struct Granules {
    taken: AtomicUsize,
    dropped: AtomicUsize,
}

impl Usage {
    /// The bytes that are in buffers, each rounded up to 64.
    #[inline]
    pub fn bytes(&self) -> usize {
        let dropped = self.0.dropped.load(Ordering::Acquire);
        self.0.taken.load(Ordering::Relaxed).saturating_sub(dropped) * GRANULE
    }

    #[inline]
    pub(crate) fn note_taken(&self, granules: u32) {
        let taken = &self.0.taken;
        taken.store(taken.load(Ordering::Relaxed) + granules as usize, Ordering::Relaxed);
    }

    #[inline]
    pub(crate) fn note_recycled(&self, granules: u32) {
        let taken = &self.0.taken;
        taken.store(taken.load(Ordering::Relaxed) - granules as usize, Ordering::Relaxed);
    }

    pub(crate) fn note_dropped(&self, granules: u32) {
        self.0.dropped.fetch_add(granules as usize, Ordering::Release);
    }
}

//! Handles to a block of a pool.
//!
//! Invariant: from its allocation until it is given back, a block is reached either through one
//! `Buf` or through any number of `SharedBuf`s, and each handle's range lies inside its block.
//! A block's count of sharers is 1 whenever it is free or in a `Buf`.
#![allow(unsafe_code)]

use std::ops::{Bound, Deref, DerefMut, RangeBounds};
use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering, fence};
use std::{fmt, slice};

use crate::allocator::GRANULE;
use crate::pool::Shared;

/// An owned, writable buffer. Dropping it, on any thread, returns it to its pool.
pub struct Buf(SharedBuf);

/// A frozen buffer: read-only, and cheap to clone and slice. Its memory returns to the pool when
/// the last handle drops.
pub struct SharedBuf {
    pool: Arc<Shared>,
    start: *mut u8,
    len: usize,
    /// The block's number, and [`SLICED`].
    block: u32,
    /// The block's size, which is 0 only for bytes on the heap.
    granules: u32,
}

/// Marks a handle that came from [`SharedBuf::slice`]. Block numbers are far below it.
const SLICED: u32 = 1 << 31;

/// What a buffer takes of its pool.
#[doc(hidden)]
#[derive(Clone, Copy)]
pub struct Extent {
    /// Its block's number, which no other block has meanwhile.
    pub block: usize,
    /// The size of that block.
    pub block_bytes: usize,
    /// The whole block, or for a slice its own length.
    pub bytes: usize,
}

// SAFETY: the handle keeps the pool mapped, and the count of sharers is atomic.
unsafe impl Send for SharedBuf {}
// SAFETY: a shared handle only reads.
unsafe impl Sync for SharedBuf {}

impl Buf {
    /// `block` must be freshly allocated, and cover `len` bytes at `offset`.
    pub(crate) fn new(pool: Arc<Shared>, block: u32, offset: usize, len: usize) -> Self {
        let start = pool.start().wrapping_add(offset);
        Self(SharedBuf { pool, start, len, block, granules: len.div_ceil(GRANULE).max(1) as u32 })
    }

    #[inline]
    pub(crate) fn block(&self) -> u32 {
        self.0.block()
    }

    #[inline]
    pub(crate) fn granules(&self) -> u32 {
        self.0.granules
    }

    /// The same block afresh. It must cover `len` bytes at `start`.
    #[inline]
    pub(crate) fn covering(mut self, start: *mut u8, len: usize) -> Self {
        (self.0.start, self.0.len) = (start, len);
        self.0.block = self.block();
        self
    }

    #[doc(hidden)]
    #[inline]
    pub fn extent(&self) -> Extent {
        self.0.extent()
    }

    #[doc(hidden)]
    #[inline]
    pub fn pool_id(&self) -> usize {
        self.0.pool_id()
    }

    /// Shortens the buffer to at most `len` bytes.
    #[inline]
    pub fn truncate(&mut self, len: usize) {
        self.0.len = self.0.len.min(len);
    }

    /// Gives up writing, so that the bytes can be shared.
    #[inline]
    pub fn freeze(self) -> SharedBuf {
        self.0
    }
}

impl SharedBuf {
    /// Bytes that are in no pool. No pool thaws them, so they are never written.
    #[doc(hidden)]
    pub fn on_heap(bytes: Vec<u8>) -> Self {
        let len = bytes.len();
        let pool = Arc::new(Shared::on_heap(bytes));
        Self { start: pool.start(), pool, len, block: 0, granules: 0 }
    }

    #[doc(hidden)]
    #[inline]
    pub fn is_on_heap(&self) -> bool {
        self.granules == 0
    }

    /// As [`Pool::id`](crate::Pool::id).
    #[doc(hidden)]
    #[inline]
    pub fn pool_id(&self) -> usize {
        Arc::as_ptr(&self.pool).addr()
    }

    /// Another handle to a part of the same bytes.
    ///
    /// # Panics
    ///
    /// If the range is out of bounds.
    #[must_use]
    pub fn slice(&self, range: impl RangeBounds<usize>) -> Self {
        let bounds: (Bound<usize>, Bound<usize>) =
            (range.start_bound().cloned(), range.end_bound().cloned());
        let part = &self[bounds];
        let mut handle = self.clone();
        (handle.start, handle.len) = (self.start.with_addr(part.as_ptr().addr()), part.len());
        handle.block |= SLICED;
        handle
    }

    #[doc(hidden)]
    #[inline]
    pub fn extent(&self) -> Extent {
        let block_bytes = self.granules as usize * GRANULE;
        let bytes = if self.block & SLICED == 0 { block_bytes } else { self.len };
        Extent { block: self.block() as usize, block_bytes, bytes }
    }

    #[inline]
    fn block(&self) -> u32 {
        self.block & !SLICED
    }

    /// Writable again, if this is the only handle to a block of `pool`.
    #[inline]
    pub(crate) fn thaw(self, pool: &Arc<Shared>) -> Option<Buf> {
        (Arc::ptr_eq(&self.pool, pool) && self.sharers().load(Ordering::Acquire) == 1)
            .then_some(Buf(self))
    }

    #[inline]
    fn sharers(&self) -> &AtomicU32 {
        &self.pool.sharers[self.block() as usize]
    }
}

impl Clone for SharedBuf {
    fn clone(&self) -> Self {
        // Only leaks come this far, and `Arc` ends them in the same way.
        if self.sharers().fetch_add(1, Ordering::Relaxed) > u32::MAX / 2 {
            std::process::abort();
        }
        Self { pool: self.pool.clone(), ..*self }
    }
}

impl Drop for SharedBuf {
    fn drop(&mut self) {
        let sharers = self.sharers();
        // The only handle cannot be cloned meanwhile, so it needs no read-modify-write.
        if sharers.load(Ordering::Acquire) != 1 {
            if sharers.fetch_sub(1, Ordering::Release) != 1 {
                return;
            }
            fence(Ordering::Acquire);
            sharers.store(1, Ordering::Relaxed);
        }
        self.pool.give_back(self.block(), self.granules);
    }
}

impl Deref for SharedBuf {
    type Target = [u8];

    #[inline]
    fn deref(&self) -> &[u8] {
        // SAFETY: the range is mapped and initialised, and is written only through `&mut Buf`.
        unsafe { slice::from_raw_parts(self.start, self.len) }
    }
}

impl Deref for Buf {
    type Target = [u8];

    #[inline]
    fn deref(&self) -> &[u8] {
        &self.0
    }
}

impl DerefMut for Buf {
    #[inline]
    fn deref_mut(&mut self) -> &mut [u8] {
        // SAFETY: a `Buf` is the only handle to its block, and peers can only read the pool.
        unsafe { slice::from_raw_parts_mut(self.0.start, self.0.len) }
    }
}

impl From<Buf> for SharedBuf {
    #[inline]
    fn from(buf: Buf) -> Self {
        buf.freeze()
    }
}

impl AsRef<[u8]> for Buf {
    #[inline]
    fn as_ref(&self) -> &[u8] {
        self
    }
}

impl AsMut<[u8]> for Buf {
    #[inline]
    fn as_mut(&mut self) -> &mut [u8] {
        self
    }
}

impl AsRef<[u8]> for SharedBuf {
    #[inline]
    fn as_ref(&self) -> &[u8] {
        self
    }
}

impl fmt::Debug for Buf {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Buf({} bytes)", self.len())
    }
}

impl fmt::Debug for SharedBuf {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "SharedBuf({} bytes)", self.len)
    }
}

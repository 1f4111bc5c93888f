//! Where things are in a segment. Its owner writes all of it, and the peer only reads. Words
//! that change at different times are 128 bytes apart, since cache lines are fetched in pairs.

use std::sync::atomic::Ordering;

use crate::transport::frame::{Frame, WORD};

/// The protocol version.
pub(super) const VERSION: usize = 0;
/// Whether the owner sleeps: see `bell`.
pub(super) const SLEEP: usize = 8;
/// How far the peer's ring may be overwritten. Moves a quarter of that ring at a time.
pub(super) const CREDIT: usize = 128;
/// How far the peer's ring has been read. Moves with each batch, and is seldom looked at.
pub(super) const PROGRESS: usize = 256;
/// The generation of the peer's window that the owner is changing at this moment, or 0.
pub(super) const CHANGING: usize = 264;
/// Four words with one bit for each loan number, which flips when that loan is given back.
pub(super) const RETURNS: usize = 384;
/// A word for each window slot: the generation that is granted, or 0.
pub(super) const GRANTED: usize = 512;
pub(super) const RING: usize = 1024;

/// Frames start on a cache line.
pub(super) const LINE: usize = 64;

/// The bytes of the ring that a frame with this much content takes.
#[inline]
pub(super) fn span(content_len: usize) -> usize {
    (WORD + content_len).next_multiple_of(LINE)
}

/// A frame that starts near the ring's end runs on past it, so that it is never cut in two.
pub(super) fn segment_len(ring: usize, small_message: usize) -> usize {
    RING + ring + span(Frame::max_content(small_message))
}

/// The atomic words of a segment. The ring and the bell are written against this, so that the
/// model checker can run the very same code.
pub(super) trait Words {
    fn load(&self, offset: usize, order: Ordering) -> u64;
    fn store(&self, offset: usize, value: u64, order: Ordering);
    /// A sequentially consistent fence.
    fn fence();
}

//! Where things are in a segment. Its owner writes all of it, and the peer only reads. Words
//! that change at different times are 128 bytes apart, since cache lines are fetched in pairs.
//!
//! ```text
//! 0         8       16     24     32      40           48             128      256        264
//! | VERSION | SLEEP | SKEW | SLOT | DEPTH | FIRST_RING | RINGS_MAPPED | CREDIT | PROGRESS | CHANGING |
//!
//! 384       512       1024   + skew  + ring
//! | RETURNS | GRANTED | skew | ring  | overrun |
//! ```

use std::sync::atomic::Ordering;

pub(super) use crate::base::prefetch::LINE;
use crate::wire::frame::{Frame, WORD};

/// The protocol version.
pub(super) const VERSION: usize = 0;
/// Whether the owner sleeps: see `sleep.rs`.
pub(super) const SLEEP: usize = 8;
/// How far behind `RING` the ring starts. Were that the same for all, the lines that a sweep of idle
/// connections polls would fall into the same few sets of the cache.
pub(super) const SKEW: usize = 16;
/// Since version 2, as are the next three. If the owner has passed the word to knock on, its slot plus one.
pub(super) const SLOT: usize = 24;
/// The logarithm of this ring's size, if that is not the hello's.
pub(super) const DEPTH: usize = 32;
/// The same for a large ring that comes with the handshake, in which the frames then begin. Otherwise 0.
pub(super) const FIRST_RING: usize = 40;
/// How many large rings the peer has passed since, and the owner has mapped.
pub(super) const RINGS_MAPPED: usize = 48;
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

/// The bits that a skew can have: whole lines, within a page.
pub(super) const SKEW_MASK: usize = 4096 - LINE;

pub(super) fn segment_len(skew: usize, ring: usize, small_message: usize) -> usize {
    RING + skew + ring_len(ring, small_message)
}

/// A frame that starts near the ring's end runs on past it, so that it is never cut in two.
pub(super) fn ring_len(ring: usize, small_message: usize) -> usize {
    ring + (WORD + Frame::max_content(small_message)).next_multiple_of(LINE)
}

/// The atomic words of a ring. The protocols are written against this and [`Words`], so that the
/// model checker can run the very same code.
pub(super) trait Ring {
    /// Its size, which is a power of two.
    fn ring(&self) -> u64;
    /// The word at a position of the ring.
    fn load_frame(&self, position: u64, order: Ordering) -> u64;
    fn store_frame(&self, position: u64, value: u64, order: Ordering);
    /// Begins to take so many cache lines from the peer, from a position of the ring on.
    fn prefetch_for_writing<const LINES: usize>(&self, _position: u64) {}
}

/// Those of a whole segment.
pub(super) trait Words: Ring {
    /// A word before the ring.
    fn load(&self, offset: usize, order: Ordering) -> u64;
    fn store(&self, offset: usize, value: u64, order: Ordering);
    /// A sequentially consistent fence.
    fn fence();
}

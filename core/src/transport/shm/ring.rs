//! A ring of frames with one writer and one reader.
//!
//! Positions count bytes from the start of the connection. A frame's word shares a cache line with
//! its first 56 bytes and is stored last, so a small message costs the reader one line. The word's
//! low half is the frame's position with its kind in the six spare bits, which no earlier lap's
//! word can equal.
//!
//! Two pairs order everything: (1) the writer releases a frame's word, and the reader acquires it;
//! (2) the reader releases `CREDIT`, and the writer acquires it before it overwrites.

use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use super::layout::{CREDIT, LINE, PROGRESS, RING, Words, span};
use crate::transport::Violation;
use crate::transport::frame::{Frame, WORD};

/// Held back from ordinary frames: a line for the closing frame, and the one after it, whose word
/// a commit may have to clear.
const RESERVE: u64 = 2 * LINE as u64;

/// How far ahead the writer takes lines back from the reader.
const LOOK_AHEAD: u64 = 16 * LINE as u64;

#[inline(always)]
fn is_frame_at(word: u64, position: u64) -> bool {
    (word as u32 ^ position as u32).wrapping_sub(1) < LINE as u32 - 1
}

pub(super) struct Writer {
    mask: u64,
    position: u64,
    /// Frames may end here, going by the last credit seen.
    limit: u64,
    /// Up to here, a line may start with old content instead of an old word.
    dirty_until: u64,
    bad_credit: bool,
}

impl Writer {
    /// `size` is a power of two.
    pub(super) fn new(size: usize) -> Self {
        let size = size as u64;
        Self {
            mask: size - 1,
            position: 0,
            limit: size - RESERVE,
            dirty_until: 0,
            bad_credit: false,
        }
    }

    #[inline(always)]
    fn offset(&self, position: u64) -> usize {
        RING + (position & self.mask) as usize
    }

    #[inline(always)]
    pub(super) fn fits(&mut self, theirs: &impl Words, content_len: usize) -> bool {
        let end = self.position + span(content_len) as u64;
        end <= self.limit || end <= self.refresh(theirs)
    }

    #[cold]
    fn refresh(&mut self, theirs: &impl Words) -> u64 {
        match theirs.load(CREDIT, Acquire) {
            credit if credit <= self.position => self.limit = credit + self.mask + 1 - RESERVE,
            _ => self.bad_credit = true,
        }
        self.limit
    }

    /// Where the next frame's content goes, if it fits.
    #[inline(always)]
    pub(super) fn claim(&mut self, theirs: &impl Words, content_len: usize) -> Option<usize> {
        if !self.fits(theirs, content_len) {
            return None;
        }
        if content_len > LINE - WORD {
            let end = self.position + span(content_len) as u64;
            self.dirty_until = self.dirty_until.max(end + self.mask + 1);
        }
        Some(self.offset(self.position) + WORD)
    }

    /// Publishes what was claimed. One last, empty frame needs no claim.
    #[inline(always)]
    pub(super) fn commit(&mut self, ours: &impl Words, frame: Frame) {
        let next = self.position + span(frame.content_len()) as u64;
        // Old content must not pass for the next word. Looking is cheaper than always clearing,
        // which would take the line away from the reader.
        if next < self.dirty_until && is_frame_at(ours.load(self.offset(next), Relaxed), next) {
            ours.store(self.offset(next), 0, Relaxed);
        }
        let word = frame.encode() | u64::from(self.position as u32);
        ours.store(self.offset(self.position), word, Release);
        self.position = next;
    }

    #[inline(always)]
    pub(super) fn position(&self) -> u64 {
        self.position
    }

    /// A line that will be written soon, and that the reader has finished with.
    #[inline(always)]
    pub(super) fn offset_ahead(&self) -> usize {
        self.offset((self.position + LOOK_AHEAD).min(self.limit))
    }

    pub(super) fn check(&self) -> Result<(), Violation> {
        if self.bad_credit { Err("the peer read further than was written") } else { Ok(()) }
    }

    /// How far the reader is, if it has frames left.
    pub(super) fn backlog(&self, theirs: &impl Words) -> Option<u64> {
        Some(theirs.load(PROGRESS, Relaxed)).filter(|read| *read != self.position)
    }
}

pub(super) struct Reader {
    mask: u64,
    position: u64,
    peeked_end: u64,
    credited: u64,
}

impl Reader {
    pub(super) fn new(size: usize) -> Self {
        Self { mask: size as u64 - 1, position: 0, peeked_end: 0, credited: 0 }
    }

    #[inline(always)]
    fn offset(&self) -> usize {
        RING + (self.position & self.mask) as usize
    }

    #[inline(always)]
    pub(super) fn position(&self) -> u64 {
        self.position
    }

    #[inline(always)]
    pub(super) fn is_ready(&self, theirs: &impl Words) -> bool {
        is_frame_at(theirs.load(self.offset(), Relaxed), self.position)
    }

    /// The next frame, and where its content is.
    #[inline(always)]
    pub(super) fn peek(
        &mut self,
        theirs: &impl Words,
        small_message: usize,
    ) -> Result<Option<(Frame, usize)>, Violation> {
        let word = theirs.load(self.offset(), Acquire);
        if !is_frame_at(word, self.position) {
            return Ok(None);
        }
        let frame = Frame::decode(word, small_message)?;
        self.peeked_end = self.position + span(frame.content_len()) as u64;
        Ok(Some((frame, self.offset() + WORD)))
    }

    #[inline(always)]
    pub(super) fn consume(&mut self) {
        self.position = self.peeked_end;
    }

    /// Says whether the writer was given more room. The longest frame takes under half of a ring,
    /// so a writer never waits for the quarter that is held back.
    #[inline]
    pub(super) fn release(&mut self, ours: &impl Words) -> bool {
        ours.store(PROGRESS, self.position, Relaxed);
        let due = self.position - self.credited > self.mask / 4;
        if due {
            self.credited = self.position;
            ours.store(CREDIT, self.position, Release);
        }
        due
    }
}

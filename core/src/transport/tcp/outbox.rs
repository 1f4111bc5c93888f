//! Frames on their way out, and the credit that lets them in.
//!
//! A position counts the bytes of frames from the start of the connection:
//!
//! ```text
//! taken by the peer <= written to the socket <= queued in the output <= committed <= taken + ring
//! ```

use std::io;

use super::buffer::Buffer;
use crate::wire::Violation;
use crate::wire::frame::{Frame, WORD};

/// The bytes that a frame takes in the stream.
#[inline(always)]
pub(super) fn span(frame: Frame) -> usize {
    WORD + frame.content_len().next_multiple_of(8)
}

pub(super) struct Outbox {
    /// From what is written to what is committed.
    pub(super) buffer: Buffer,
    ring: usize,
    small_message: usize,
    taken: u64,
    queued: u64,
    committed: u64,
}

impl Outbox {
    pub(super) fn new(ring: usize, small_message: usize) -> io::Result<Self> {
        let buffer = Buffer::holding(ring)?;
        Ok(Self { buffer, ring, small_message, taken: 0, queued: 0, committed: 0 })
    }

    #[inline(always)]
    pub(super) fn taken(&self) -> u64 {
        self.taken
    }

    pub(super) fn queued(&self) -> u64 {
        self.queued
    }

    #[inline(always)]
    pub(super) fn committed(&self) -> u64 {
        self.committed
    }

    #[inline(always)]
    pub(super) fn untaken(&self) -> usize {
        (self.committed - self.taken) as usize
    }

    /// The bytes that frames may still take. A word stays free for the closing frame.
    #[inline(always)]
    pub(super) fn credit(&self) -> usize {
        (self.ring - WORD).saturating_sub(self.untaken())
    }

    #[inline]
    pub(super) fn has_room(&self) -> bool {
        self.credit() >= WORD + Frame::max_content(self.small_message)
    }

    #[inline(always)]
    pub(super) fn claim(&mut self, frame: Frame) -> Option<&mut [u8]> {
        let fits = frame.is_within(self.small_message) && span(frame) <= self.credit();
        fits.then(|| &mut self.buffer.room(span(frame))[WORD..WORD + frame.content_len()])
    }

    #[inline(always)]
    pub(super) fn commit(&mut self, frame: Frame) {
        self.buffer.room(WORD).copy_from_slice(&frame.encode().to_le_bytes());
        self.buffer.extend(span(frame));
        self.committed += span(frame) as u64;
    }

    /// Needs [`has_room`](Self::has_room).
    pub(super) fn put(&mut self, kind: u8, header: &[u8], body: &[u8]) {
        let frame = Frame::new(kind, header.len(), body.len());
        frame.fill(self.claim(frame).expect("there is room"), header, body);
        self.commit(frame);
    }

    /// Gives up to `most` bytes of those before `position` to the output, and says how many.
    pub(super) fn queue(&mut self, position: u64, most: usize) -> usize {
        let len = most.min((position - self.queued) as usize);
        self.queued += len as u64;
        len
    }

    pub(super) fn take_credit(&mut self, taken: u64) -> Result<(), Violation> {
        if !(self.taken..=self.committed - self.buffer.len() as u64).contains(&taken) {
            return Err("the peer returned credit that it never had");
        }
        self.taken = taken;
        Ok(())
    }
}

//! Reading a run of small messages from a ring, with all that it takes in registers.

use std::sync::atomic::Ordering::Acquire;

use super::ring::{Shape, Sighting};
use super::segment::{Cutter, Segment};
use crate::transport::unlikely;

/// A place in the peer's ring at which a valid small message was seen.
#[derive(Clone, Copy)]
pub(crate) struct Messages<'a> {
    cutter: Cutter<'a>,
    shape: Shape,
    position: u64,
}

impl<'a> Messages<'a> {
    /// `theirs` must expect frames of this shape.
    #[inline(always)]
    pub(super) fn new(theirs: &'a Segment, shape: Shape, position: u64) -> Self {
        Self { cutter: theirs.cutter(), shape, position }
    }

    /// Steps past the message that was seen, and gives its header and body. Call
    /// [`has_more`](Self::has_more) before the next.
    #[inline(always)]
    pub(crate) fn take(&mut self) -> (&'a [u8], &'a [u8]) {
        let parts = self.cutter.parts_at(self.position);
        self.position = self.shape.end_from(self.position);
        parts
    }

    /// Whether a valid small message follows, which is tagged if the last was.
    ///
    /// One that is shaped like the last takes a single comparison. Nothing then depends on the
    /// loaded word, so the CPU runs on to the messages behind it while its line is on its way.
    #[inline(always)]
    pub(crate) fn has_more(&mut self) -> bool {
        let sighting = Sighting::new(self.cutter.word_at(self.position, Acquire), self.position);
        if sighting.is_shaped(self.shape) {
            return true;
        }
        unlikely();
        let Some((frame, shape)) = sighting.message() else { return false };
        std::mem::replace(&mut self.shape, shape).is_tagged() == shape.is_tagged()
            && self.cutter.adjust(frame)
    }

    #[inline(always)]
    pub(crate) fn position(&self) -> u64 {
        self.position
    }
}

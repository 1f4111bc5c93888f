//! Reading a run of frames from a ring.

use std::sync::atomic::Ordering::Acquire;

use super::ring::{FrameShape, FrameWord};
use super::segment::RingReader;
use crate::base::unlikely;
use crate::wire::frame::Incoming;

pub(crate) struct Frames<'a> {
    /// It cuts frames of `shape`.
    pub(super) reader: RingReader<'a>,
    pub(super) kind: u8,
    pub(super) shape: FrameShape,
    pub(super) position: u64,
}

impl<'a> crate::transport::Frames<'a> for Frames<'a> {
    #[inline(always)]
    fn current(&self) -> Incoming<'a> {
        let (header, body) = self.reader.parts_at(self.position);
        Incoming { kind: self.kind, header, body }
    }

    #[inline(always)]
    fn step_past(&mut self) {
        self.position = self.shape.end_from(self.position);
    }

    /// A frame that is shaped like the last takes a single comparison. Nothing then depends on the
    /// loaded word, so the CPU runs on to the frames behind it while its cache line is on its way.
    #[inline(always)]
    fn has_another(&mut self) -> bool {
        let word = FrameWord::new(self.reader.word_at(self.position, Acquire), self.position);
        if word.is_like(self.shape.likeness()) {
            return true;
        }
        unlikely();
        if !word.is_frame() {
            return false;
        }
        let frame;
        (frame, self.shape) = word.frame();
        frame.kind == self.kind && self.reader.adjust(frame)
    }
}

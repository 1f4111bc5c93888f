//! Reading the frames of a packet.
//!
//! Invariant: a shape's parts lie within its span, and the current frame's span within the packet.
#![allow(unsafe_code)]

use std::marker::PhantomData;
use std::slice;

use super::packet::end_of;
use crate::base::unlikely;
use crate::wire::Violation;
use crate::wire::frame::{Frame, Incoming, MESSAGE, TOO_LONG, WORD};

const CUT: Violation = "a frame runs past its packet";

/// Where the parts of frames with one word are. The next frame is usually like the last, and then
/// needs no second look at its lengths.
#[derive(Clone, Copy)]
pub(crate) struct FrameShape {
    word: u64,
    kind: u8,
    header_len: usize,
    body_at: usize,
    body_len: usize,
    span: usize,
}

impl Default for FrameShape {
    fn default() -> Self {
        Self::of(MESSAGE.into())
    }
}

impl FrameShape {
    #[inline(always)]
    fn of(word: u64) -> Self {
        let frame @ Frame { kind, header_len, body_len } = Frame::unchecked(word);
        let (body_at, span) = (WORD + frame.body_offset(), end_of(0, frame.content_len()));
        Self { word, kind, header_len, body_at, body_len, span }
    }

    /// That of the first of these frames.
    #[inline(always)]
    fn read(frames: &[u8], longest_body: usize) -> Result<Self, Violation> {
        let shape = Self::of(u64::from_le_bytes(*frames.first_chunk().ok_or(CUT)?));
        if !Frame::new(shape.kind, shape.header_len, shape.body_len).is_within(longest_body) {
            return Err(TOO_LONG);
        }
        if shape.span <= frames.len() { Ok(shape) } else { Err(CUT) }
    }

    #[inline(always)]
    fn begins(&self, frames: &[u8]) -> bool {
        // SAFETY: a span has room for its word.
        self.span <= frames.len()
            && u64::from_le(unsafe { frames.as_ptr().cast::<u64>().read_unaligned() }) == self.word
    }
}

/// The frames at the head of what is left of a packet.
pub(crate) struct Frames<'a> {
    current: *const u8,
    /// What has not been stepped past starts here.
    next: *const u8,
    end: *const u8,
    shape: FrameShape,
    longest_body: usize,
    packet: PhantomData<&'a [u8]>,
}

impl<'a> Frames<'a> {
    /// `last` is left as the first frame's shape.
    #[inline(always)]
    pub(crate) fn new(
        unread: &'a [u8],
        last: &mut FrameShape,
        longest_body: usize,
    ) -> Result<Self, Violation> {
        if !last.begins(unread) {
            unlikely();
            *last = FrameShape::read(unread, longest_body)?;
        }
        let (current, end) = (unread.as_ptr(), unread.as_ptr_range().end);
        Ok(Self { current, next: current, end, shape: *last, longest_body, packet: PhantomData })
    }

    /// The bytes of the packet that have not been stepped past.
    #[inline(always)]
    pub(crate) fn unread(&self) -> &'a [u8] {
        // SAFETY: `next` is at most a span beyond the current frame, and so inside the packet.
        unsafe { slice::from_raw_parts(self.next, self.end.addr() - self.next.addr()) }
    }
}

impl<'a> crate::transport::Frames<'a> for Frames<'a> {
    #[inline(always)]
    fn current(&self) -> Incoming<'a> {
        let FrameShape { kind, header_len, body_at, body_len, .. } = self.shape;
        // SAFETY: see the invariant.
        unsafe {
            let header = slice::from_raw_parts(self.current.add(WORD), header_len);
            Incoming {
                kind,
                header,
                body: slice::from_raw_parts(self.current.add(body_at), body_len),
            }
        }
    }

    #[inline(always)]
    fn step_past(&mut self) {
        self.next = self.current.wrapping_add(self.shape.span);
    }

    #[inline(always)]
    fn has_another(&mut self) -> bool {
        if !self.shape.begins(self.unread()) {
            unlikely();
            match FrameShape::read(self.unread(), self.longest_body) {
                Ok(shape) if shape.kind == self.shape.kind => self.shape = shape,
                _ => return false,
            }
        }
        self.current = self.next;
        true
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::transport::Frames as _;

    #[test]
    fn a_frame_cannot_reach_past_its_packet_even_if_it_is_like_the_last() {
        let frame = [Frame::new(MESSAGE, 0, 9).encode().to_le_bytes(), [7; 8], [7; 8]].concat();
        let (packet, last) = (frame.repeat(3), &mut FrameShape::default());
        let mut frames = Frames::new(&packet[..64], last, 64).unwrap();
        for has_another in [true, false] {
            assert_eq!(frames.current().body, [7; 9]);
            frames.step_past();
            assert_eq!(frames.has_another(), has_another);
        }
        assert!(
            Frames::new(frames.unread(), last, 64).is_err() && Frames::new(&[], last, 64).is_err()
        );
    }
}

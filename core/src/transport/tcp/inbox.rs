//! The frames that have arrived. They are a stream of bytes, so the last may be incomplete.
//!
//! ```text
//! | word | content, padded to 8 bytes | word | content | word | part of the content
//! ^ taken
//! ```

use std::collections::VecDeque;
use std::io;

use super::buffer::Buffer;
use super::outbox::span;
use crate::wire::Violation;
use crate::wire::frame::{Frame, Incoming, NOTIFY, TOO_LONG, WORD};

pub(super) struct Inbox {
    buffer: Buffer,
    ring: usize,
    small_message: usize,
    /// The position of the buffer's first byte.
    taken: u64,
    /// The positions of the notifications whose writes met a revoked window.
    void: VecDeque<u64>,
}

impl Inbox {
    pub(super) fn new(ring: usize, small_message: usize) -> io::Result<Self> {
        let buffer = Buffer::holding(ring)?;
        Ok(Self { buffer, ring, small_message, taken: 0, void: VecDeque::new() })
    }

    #[inline(always)]
    pub(super) fn taken(&self) -> u64 {
        self.taken
    }

    /// So many more bytes are about to arrive.
    pub(super) fn expect(&mut self, len: usize) -> Result<(), Violation> {
        self.buffer.tidy();
        if self.buffer.len() + len <= self.ring {
            Ok(())
        } else {
            Err("the peer sent without credit")
        }
    }

    pub(super) fn room(&mut self, len: usize) -> &mut [u8] {
        self.buffer.room(len)
    }

    pub(super) fn extend(&mut self, len: usize) {
        self.buffer.extend(len);
        self.skip_void();
    }

    /// Also if the first is malformed, so that it gets looked at.
    #[inline(always)]
    pub(super) fn has_frame(&self) -> bool {
        self.buffer.len() >= WORD && !matches!(self.frames(), Ok(None))
    }

    #[inline(always)]
    pub(super) fn frames(&self) -> Result<Option<Frames<'_>>, Violation> {
        let (bytes, small_message) = (self.buffer.bytes(), self.small_message);
        let first = first_frame(bytes, small_message)?;
        Ok(first.map(|(current, end)| Frames { bytes, current, end, passed: 0, small_message }))
    }

    /// All the frames that are whole.
    pub(super) fn unread(&self) -> impl Iterator<Item = Incoming<'_>> {
        let mut bytes = self.buffer.bytes();
        std::iter::from_fn(move || {
            let (frame, end) = first_frame(bytes, self.small_message).ok()??;
            bytes = &bytes[end..];
            Some(frame)
        })
    }

    #[inline(always)]
    pub(super) fn consume(&mut self, len: usize) {
        self.take(len);
        self.skip_void();
    }

    #[inline(always)]
    fn take(&mut self, len: usize) {
        self.buffer.take(len);
        self.taken += len as u64;
    }

    /// Has the notification at this position, which has yet to arrive, passed over.
    #[cold]
    pub(super) fn void_notice(&mut self, position: u64) -> Result<(), Violation> {
        let earliest = self.void.back().map_or(self.taken, |last| last + 2 * WORD as u64);
        if !(earliest..self.taken + self.ring as u64).contains(&position) {
            return Err("a write names a notification that cannot follow it");
        }
        self.void.push_back(position);
        Ok(())
    }

    #[inline(always)]
    fn skip_void(&mut self) {
        if !self.void.is_empty() {
            self.skip_void_notices();
        }
    }

    #[cold]
    fn skip_void_notices(&mut self) {
        while let Some(&position) = self.void.front()
            && position <= self.taken
            && let Ok(Some((frame, end))) = first_frame(self.buffer.bytes(), self.small_message)
        {
            if position == self.taken && frame.kind == NOTIFY {
                self.take(end);
            }
            self.void.pop_front();
        }
    }

    pub(super) fn len(&self) -> usize {
        self.buffer.len()
    }

    pub(super) fn is_trimmed(&self) -> bool {
        self.buffer.is_trimmed()
    }

    pub(super) fn trim(&mut self) {
        self.buffer.trim();
    }
}

/// The frame at the start of `bytes` and where it ends, if it is all there.
#[inline(always)]
fn first_frame(bytes: &[u8], small: usize) -> Result<Option<(Incoming<'_>, usize)>, Violation> {
    let Some(word) = bytes.first_chunk() else { return Ok(None) };
    let frame = Frame::unchecked(u64::from_le_bytes(*word));
    if !frame.is_within(small) {
        return Err(TOO_LONG);
    }
    let end = span(frame);
    Ok(bytes.get(WORD..end).map(|content| {
        let body = &content[frame.body_offset()..frame.content_len()];
        (Incoming { kind: frame.kind, header: &content[..frame.header_len], body }, end)
    }))
}

/// A cursor over the inbox. Its two offsets count from where it began.
pub(crate) struct Frames<'a> {
    bytes: &'a [u8],
    current: Incoming<'a>,
    /// Where the current frame ends.
    end: usize,
    /// Where the last one that was stepped past ends.
    passed: usize,
    small_message: usize,
}

impl Frames<'_> {
    #[inline(always)]
    pub(super) fn passed(&self) -> usize {
        self.passed
    }
}

impl<'a> crate::transport::Frames<'a> for Frames<'a> {
    #[inline(always)]
    fn current(&self) -> Incoming<'a> {
        self.current
    }

    #[inline(always)]
    fn step_past(&mut self) {
        self.passed = self.end;
    }

    #[inline(always)]
    fn has_another(&mut self) -> bool {
        let next = first_frame(&self.bytes[self.end..], self.small_message).ok().flatten();
        let next = next.filter(|(frame, _)| frame.kind == self.current.kind);
        next.map(|(frame, len)| (self.current, self.end) = (frame, self.end + len)).is_some()
    }
}

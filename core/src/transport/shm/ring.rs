//! A ring of frames with one writer and one reader.
//!
//! ```text
//!           a lone frame, padded       a burst, packed
//! | free | word | content | padding | word | content | word | content | no word yet | free |
//!        ^ the reader's position                                      ^ the writer's
//! ```
//!
//! Positions count bytes from the start of the connection. A frame's word is stored last, and its
//! low half is the frame's position with its kind in the three spare bits. A lone frame is padded
//! to the end of its cache line, so that the next has word and body in one line. The frames of a
//! burst are packed, so that fewer lines cross between the cores.
//!
//! Two pairs order everything: (1) the writer releases a frame's word, and the reader acquires it;
//! (2) the reader releases `CREDIT`, and the writer acquires it before it overwrites.

use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use super::layout::{CREDIT, LINE, PROGRESS, Words};
use crate::base::unlikely;
use crate::wire::Violation;
use crate::wire::frame::{Frame, KIND_MASK, MESSAGE, WORD};

/// Held back from a frame's content: its word and padding, the closing frame, and the word after
/// that, which a commit may have to clear.
pub(super) const RESERVE: u64 = 3 * LINE as u64;

/// This much with no flush between is a burst.
const BURST: u64 = 8 * LINE as u64;

/// The kind of the frame at `position`, or a number outside the kinds if `word` is not its word.
#[inline(always)]
fn kind_at(word: u64, position: u64) -> u32 {
    word as u32 ^ position as u32
}

/// The position after a frame. `alignment` is that of the next, less one.
#[inline(always)]
fn end_of(position: u64, content_len: usize, alignment: u64) -> u64 {
    ((position + (WORD - 1 + content_len) as u64) | alignment) + 1
}

/// The bit in a frame's word, and the alignment that it stands for, less one.
#[derive(Clone, Copy)]
struct Spacing {
    flag: u64,
    alignment: u64,
}

const PADDED: Spacing = Spacing { flag: 1 << 39, alignment: LINE as u64 - 1 };
const PACKED: Spacing = Spacing { flag: 0, alignment: WORD as u64 - 1 };

pub(super) struct Writer {
    position: u64,
    /// A frame's position plus its content may reach this, going by the last credit seen.
    limit: u64,
    /// The limit, or before it the place where sends turn into a burst.
    checkpoint: u64,
    spacing: Spacing,
    flushed: u64,
    bad_credit: bool,
    is_jammed: bool,
}

impl Writer {
    pub(super) fn new(ours: &impl Words) -> Self {
        let limit = ours.ring() - RESERVE;
        let checkpoint = limit.min(BURST);
        Self {
            position: 0,
            limit,
            checkpoint,
            spacing: PADDED,
            flushed: 0,
            bad_credit: false,
            is_jammed: false,
        }
    }

    #[inline(always)]
    pub(super) fn fits<W: Words>(&mut self, ours: &W, theirs: &W, content_len: usize) -> bool {
        self.position + (content_len as u64) < self.checkpoint
            || self.pass_checkpoint(ours, theirs, content_len)
    }

    /// Fetches credit and begins a burst, if either is due. Says whether the content fits then.
    #[cold]
    #[inline(never)]
    fn pass_checkpoint<W: Words>(&mut self, ours: &W, theirs: &W, content_len: usize) -> bool {
        let end = self.position + content_len as u64;
        if end >= self.limit {
            if self.is_jammed {
                return false;
            }
            match theirs.load(CREDIT, Acquire) {
                credit if credit <= self.position => self.limit = credit + ours.ring() - RESERVE,
                _ => self.bad_credit = true,
            }
        }
        if self.position >= self.flushed + BURST {
            (self.spacing, self.checkpoint) = (PACKED, self.limit);
        }
        end <= self.limit
    }

    /// Publishes a frame that fits. One last, empty frame always does.
    #[inline(always)]
    pub(super) fn commit(&mut self, ours: &impl Words, frame: Frame) {
        let (position, Spacing { flag, alignment }) = (self.position, self.spacing);
        let next = end_of(position, frame.content_len(), alignment);
        // Old content must not pass for the next word. Looking is cheaper than always clearing,
        // which would take the line away from the reader.
        if FrameWord::new(ours.load_frame(next, Relaxed), next).is_frame() {
            unlikely();
            ours.store_frame(next, 0, Relaxed);
        }
        ours.store_frame(position, frame.encode() | flag | u64::from(position as u32), Release);
        self.position = next;
    }

    /// Gives the bytes that were written since the last call, if there were any.
    #[inline(always)]
    pub(super) fn end_burst(&mut self) -> Option<u64> {
        (self.flushed != self.position).then(|| {
            (self.checkpoint, self.spacing) = (self.limit.min(self.position + BURST), PADDED);
            self.position - std::mem::replace(&mut self.flushed, self.position)
        })
    }

    #[inline(always)]
    pub(super) fn position(&self) -> u64 {
        self.position
    }

    /// Has the ring seem full, for a simulation.
    pub(super) fn jam(&mut self, is_jammed: bool) {
        (self.limit, self.checkpoint, self.is_jammed) = (0, 0, is_jammed);
    }

    pub(super) fn check(&self) -> Result<(), Violation> {
        if self.bad_credit { Err("the peer read further than was written") } else { Ok(()) }
    }

    /// How far the reader is, if it has frames left.
    pub(super) fn backlog(&self, theirs: &impl Words) -> Option<u64> {
        Some(theirs.load(PROGRESS, Relaxed)).filter(|read| *read != self.position)
    }
}

/// The word at a reader's position, which may be a frame's.
#[derive(Clone, Copy)]
pub(super) struct FrameWord {
    word: u64,
    pub(super) position: u64,
}

/// All of a frame's word but its position.
#[derive(Clone, Copy)]
pub(super) struct FrameShape {
    word: u64,
    content_len: usize,
    alignment: u64,
}

impl FrameShape {
    pub(super) const EMPTY_MESSAGE: Self =
        Self { word: MESSAGE as u64, content_len: 0, alignment: PACKED.alignment };

    #[inline(always)]
    pub(super) fn end_from(self, position: u64) -> u64 {
        end_of(position, self.content_len, self.alignment)
    }

    /// Whether it was written in a burst.
    #[inline(always)]
    pub(super) fn is_packed(self) -> bool {
        self.alignment == PACKED.alignment
    }
}

impl FrameWord {
    #[inline(always)]
    pub(super) fn new(word: u64, position: u64) -> Self {
        Self { word, position }
    }

    #[inline(always)]
    pub(super) fn is_frame(self) -> bool {
        (1..=KIND_MASK.into()).contains(&kind_at(self.word, self.position))
    }

    #[inline(always)]
    pub(super) fn is_shaped(self, shape: FrameShape) -> bool {
        self.word ^ u64::from(self.position as u32) == shape.word
    }

    /// The frame that is here. Its lengths are the peer's claim, and have yet to be checked.
    #[inline(always)]
    pub(super) fn frame(self) -> (Frame, FrameShape) {
        let (word, frame) =
            (self.word ^ u64::from(self.position as u32), Frame::unchecked(self.word));
        let Spacing { alignment, .. } = if word & PADDED.flag == 0 { PACKED } else { PADDED };
        (frame, FrameShape { word, content_len: frame.content_len(), alignment })
    }
}

#[derive(Default)]
pub(super) struct Reader {
    position: u64,
    credited: u64,
}

impl Reader {
    #[inline(always)]
    pub(super) fn position(&self) -> u64 {
        self.position
    }

    #[inline(always)]
    pub(super) fn look(&self, theirs: &impl Words) -> FrameWord {
        FrameWord::new(theirs.load_frame(self.position, Acquire), self.position)
    }

    /// The frames from here on, each with its position. Their lengths have yet to be checked.
    pub(super) fn unread(&self, theirs: &impl Words) -> impl Iterator<Item = (u64, Frame)> {
        let (mut position, end) = (self.position, self.position + theirs.ring());
        std::iter::from_fn(move || {
            let word = FrameWord::new(theirs.load_frame(position, Acquire), position);
            let (frame, shape) = (position < end && word.is_frame()).then(|| word.frame())?;
            position = shape.end_from(position);
            Some((word.position, frame))
        })
    }

    #[inline(always)]
    pub(super) fn move_to(&mut self, position: u64) {
        self.position = position;
    }

    /// Says whether the writer was given more room. The longest frame takes under half of a ring,
    /// so a writer never waits for the quarter that is held back.
    #[inline(always)]
    pub(super) fn release<W: Words>(&mut self, ours: &W, theirs: &W) -> bool {
        ours.store(PROGRESS, self.position, Relaxed);
        let due = self.position - self.credited >= theirs.ring() / 4;
        if due {
            self.credited = self.position;
            ours.store(CREDIT, self.position, Release);
        }
        due
    }
}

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
//! (2) the reader releases `CREDIT`, and the writer acquires it before it overwrites. Before it
//! moves back to a ring that it has left, it acquires `PROGRESS` in the same way.

use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use super::layout::{CREDIT, LINE, PROGRESS, Ring, Words};
use crate::base::unlikely;
use crate::wire::Violation;
use crate::wire::frame::{Frame, KIND_MASK, MESSAGE, MOVE, WORD};

/// Held back from a frame's content: its word and padding, the closing frame, and the word after
/// that, which a commit may have to clear.
pub(super) const RESERVE: u64 = 3 * LINE as u64;

/// This much with no flush between is a burst. Less would pack frames sooner, and make more of them
/// straddle two cache lines.
const BURST: u64 = 8 * LINE as u64;
/// Within a burst, the writer takes so many lines at a time back from the reader, this far ahead. Between
/// distant cores that doubles a stream's rate, and anything from 1 to 4 KiB does as well.
const LINES_IN_A_STRIDE: usize = 16;
const STRIDE: u64 = (LINES_IN_A_STRIDE * LINE) as u64;
const BURST_LOOK_AHEAD: u64 = 32 * LINE as u64;

/// The kind of the frame at `position`, or a number outside the kinds if `word` is not its word.
#[inline(always)]
fn kind_at(word: u64, position: u64) -> u32 {
    word as u32 ^ position as u32
}

/// A bit in a frame's word, and the alignment of the next frame that it stands for.
#[derive(Clone, Copy)]
struct Spacing {
    flag: u64,
    /// The frame's word and the most padding.
    overhead: u64,
    /// The bits that an aligned position can have.
    mask: u64,
}

const PADDED: Spacing = Spacing::new(1 << 39, LINE);
const PACKED: Spacing = Spacing::new(0, WORD);

impl Spacing {
    const fn new(flag: u64, alignment: usize) -> Self {
        Self { flag, overhead: (WORD + alignment - 1) as u64, mask: !(alignment as u64 - 1) }
    }

    /// The position after a frame.
    #[inline(always)]
    fn end_of(self, position: u64, content_len: usize) -> u64 {
        (position + content_len as u64 + self.overhead) & self.mask
    }
}

/// Publishes a frame whose content is in place, and gives the position after it.
#[inline(always)]
fn commit_at(ring: &impl Ring, position: u64, frame: Frame, spacing: Spacing) -> u64 {
    let next = spacing.end_of(position, frame.content_len());
    // Old content must not pass for the next word. Looking is cheaper than always clearing,
    // which would take the line away from the reader.
    if kind_at(ring.load_frame(next, Relaxed), next) <= KIND_MASK.into() {
        unlikely();
        ring.store_frame(next, 0, Relaxed);
    }
    publish(ring, position, frame, spacing);
    next
}

#[inline(always)]
fn publish(ring: &impl Ring, position: u64, frame: Frame, spacing: Spacing) {
    ring.store_frame(position, frame.encode() + spacing.flag + u64::from(position as u32), Release);
}

/// The same for a frame with cache lines of its own, in a log. The next word is always cleared, since
/// some reader's CPU has nearly always fetched its line, and a look would wait for that.
#[inline(always)]
pub(super) fn commit_alone(ring: &impl Ring, position: u64, frame: Frame) -> u64 {
    let next = PADDED.end_of(position, frame.content_len());
    ring.store_frame(next, 0, Relaxed);
    publish(ring, position, frame, PADDED);
    next
}

/// The bytes that such a frame takes.
pub(super) fn padded_len(content_len: usize) -> usize {
    PADDED.end_of(0, content_len) as usize
}

pub(super) struct Writer {
    position: u64,
    /// A frame's position plus its content may reach this, going by the last credit seen.
    limit: u64,
    /// Where sends leave the fast path: at `limit`, or earlier where a burst begins or is due for its next prefetch.
    checkpoint: u64,
    spacing: Spacing,
    flushed: u64,
    /// The position of the first frame in this ring. What lies before it takes no room here.
    first: u64,
    /// How often the ring was full, and the limit at which it last was.
    fills: u32,
    full_at: u64,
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
            first: 0,
            fills: 0,
            full_at: 0,
            bad_credit: false,
            is_jammed: false,
        }
    }

    #[inline(always)]
    pub(super) fn fits<W: Words>(&mut self, ours: &W, theirs: &W, content_len: usize) -> bool {
        self.fits_at_once(content_len) || self.pass_checkpoint(ours, theirs, content_len)
    }

    /// The same for a frame that is not about to be written, and so need not stop at each checkpoint.
    #[inline(always)]
    pub(super) fn would_fit<W: Words>(&mut self, ours: &W, theirs: &W, content_len: usize) -> bool {
        self.position + (content_len as u64) < self.limit
            || self.pass_checkpoint(ours, theirs, content_len)
    }

    #[inline(always)]
    pub(super) fn fits_at_once(&self, content_len: usize) -> bool {
        self.position + (content_len as u64) < self.checkpoint
    }

    /// While it is diverted no frame fits at once, so the link hears of the next. Needs a flush first.
    pub(super) fn set_diverted(&mut self, is_diverted: bool) {
        debug_assert_eq!(self.flushed, self.position);
        self.checkpoint = if is_diverted { 0 } else { self.limit.min(self.position + BURST) };
    }

    /// Fetches credit and begins a burst, if either is due. Says whether the content fits then.
    #[cold]
    #[inline(never)]
    pub(super) fn pass_checkpoint<W: Words>(
        &mut self,
        ours: &W,
        theirs: &W,
        content_len: usize,
    ) -> bool {
        let end = self.position + content_len as u64;
        if end >= self.limit {
            if self.is_jammed {
                return false;
            }
            match theirs.load(CREDIT, Acquire) {
                credit if credit <= self.position => {
                    self.limit = credit.max(self.first) + ours.ring() - RESERVE
                }
                _ => self.bad_credit = true,
            }
            if end > self.limit && std::mem::replace(&mut self.full_at, self.limit) != self.limit {
                self.fills = self.fills.saturating_add(1);
            }
        }
        if self.position >= self.flushed + BURST {
            (self.spacing, self.checkpoint) = (PACKED, self.limit.min(self.position + STRIDE));
            let ahead = self.position + BURST_LOOK_AHEAD;
            if ahead + STRIDE < self.limit {
                ours.prefetch_for_writing::<LINES_IN_A_STRIDE>(ahead);
            }
        }
        end <= self.limit
    }

    /// Publishes a frame that fits. One last, empty frame always does.
    #[inline(always)]
    pub(super) fn commit(&mut self, ours: &impl Words, frame: Frame) {
        self.position = commit_at(ours, self.position, frame, self.spacing);
    }

    /// Ends its use of one ring with a frame that fits, and goes on in another, which the reader has
    /// finished with.
    pub(super) fn move_ring<W: Words>(&mut self, from: &W, to: &W) {
        self.first = self.spacing.end_of(self.position, 0);
        to.store_frame(self.first, 0, Relaxed);
        self.commit(from, Frame::new(MOVE, 0, 0));
        let limit = if self.is_jammed { 0 } else { self.first + to.ring() - RESERVE };
        (self.limit, self.checkpoint) = (limit, self.checkpoint.min(limit));
    }

    /// How often the ring has been full since [`forget_fills`](Self::forget_fills).
    pub(super) fn fills(&self) -> u32 {
        self.fills
    }

    pub(super) fn forget_fills(&mut self) {
        self.fills = 0;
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
    /// The content and its spacing's overhead.
    most_len: u64,
    mask: u64,
}

/// What the word of a frame with some shape is, apart from its position.
#[derive(Clone, Copy)]
pub(super) struct Likeness(u64);

impl Likeness {
    /// Matches no valid frame: its lengths are too long to be sent, and writers clear stale bytes that
    /// would look like it.
    pub(super) const NONE: Self = Self(u64::MAX << 32 | MESSAGE as u64);
}

impl FrameShape {
    pub(super) const EMPTY_MESSAGE: Self =
        Self { word: MESSAGE as u64, most_len: PACKED.overhead, mask: PACKED.mask };

    #[inline(always)]
    pub(super) fn end_from(self, position: u64) -> u64 {
        (position + self.most_len) & self.mask
    }

    #[inline(always)]
    pub(super) fn likeness(self) -> Likeness {
        Likeness(self.word)
    }

    /// Whether it was written in a burst.
    #[inline(always)]
    pub(super) fn is_packed(self) -> bool {
        self.mask == PACKED.mask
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
    pub(super) fn is_like(self, likeness: Likeness) -> bool {
        self.word ^ u64::from(self.position as u32) == likeness.0
    }

    /// The frame that is here. Its lengths are the peer's claim, and have yet to be checked.
    #[inline(always)]
    pub(super) fn frame(self) -> (Frame, FrameShape) {
        let (word, frame) =
            (self.word ^ u64::from(self.position as u32), Frame::unchecked(self.word));
        let Spacing { overhead, mask, .. } = if word & PADDED.flag == 0 { PACKED } else { PADDED };
        (frame, FrameShape { word, most_len: frame.content_len() as u64 + overhead, mask })
    }
}

#[derive(Default)]
pub(super) struct Reader {
    position: u64,
    credited: u64,
    /// It reads a log, whose positions mean nothing to the ring's writer.
    is_on_detour: bool,
}

impl Reader {
    pub(super) fn on_detour() -> Self {
        Self { is_on_detour: true, ..Self::default() }
    }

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
        if self.is_on_detour {
            return false;
        }
        ours.store(PROGRESS, self.position, Release);
        let due = self.position - self.credited >= theirs.ring() / 4;
        if due {
            self.credited = self.position;
            ours.store(CREDIT, self.position, Release);
        }
        due
    }
}

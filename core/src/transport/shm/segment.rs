//! References into shared memory.
//!
//! Invariant: a segment has one writer, the link that owns it, because the memfd is sealed against
//! all other writes. By the ring's protocol and the loan ledger, bytes that are being read are not
//! being written. A same-host peer is trusted to keep to that. One that does not causes undefined
//! behaviour here, so under `shm.copy_received` none of these slices is made.
//!
//! A segment is long enough for the longest frame at any position, so masking a position is all
//! the bounds check that a frame of an agreed length needs.
#![allow(unsafe_code)]

use std::marker::PhantomData;
use std::slice;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering, fence};

use sidelane_mempool::{Access, Mapping};

use super::layout::{LINE, RING, Ring, SKEW, SKEW_MASK, SLEEP, Words, ring_len, segment_len};
use super::probe::RingView;
use super::sleep::SPINS;
use crate::base::prefetch;
use crate::transport::WatchedWord;
use crate::wire::frame::{Frame, Incoming, WORD};
use crate::wire::tag::Tag;

/// The CPU's own prefetcher has caught up by then.
const MOST_PREFETCHED: usize = 40 * LINE;

pub(super) struct Segment {
    mapping: Arc<Mapping>,
    start: *mut u8,
    /// The same mapping, unless the ring is a large one, or a chunk of a log.
    ring_mapping: Arc<Mapping>,
    ring: *mut u8,
    /// Turns a position into the offset of a word of the ring.
    mask: u64,
    small_message: usize,
    /// The frame layout that the next `RingReader` starts with.
    layout: FrameLayout,
}

// SAFETY: the pointers are into its mappings, which belong to no thread.
unsafe impl Send for Segment {}

impl Segment {
    /// `None` if the mapping is too short. `ring` and `small_message` are powers of two.
    pub(super) fn new(mapping: Mapping, ring: usize, small_message: usize) -> Option<Self> {
        assert!(ring >= WORD && ring.max(small_message) <= isize::MAX as usize / 4);
        assert!(mapping.as_ptr().addr().is_multiple_of(WORD));
        let mut skew = [0; WORD];
        mapping.read(SKEW.min(mapping.size().checked_sub(WORD)?), &mut skew);
        let skew = usize::from_le_bytes(skew) & SKEW_MASK;
        let mapping = Arc::new(mapping);
        (mapping.size() >= segment_len(skew, ring, small_message)).then(|| Self {
            ring: mapping.as_ptr().wrapping_add(RING + skew),
            start: mapping.as_ptr(),
            ring_mapping: mapping.clone(),
            mapping,
            mask: mask_of(ring),
            small_message,
            layout: FrameLayout::default(),
        })
    }

    /// The same words with another ring, unless its mapping is too short.
    pub(super) fn with_ring(&self, mapping: Mapping, ring: usize) -> Option<Self> {
        assert!(ring.is_power_of_two() && (WORD..=isize::MAX as usize / 4).contains(&ring));
        assert!(mapping.as_ptr().addr().is_multiple_of(WORD));
        assert_eq!(mapping.access(), self.mapping.access());
        (mapping.size() >= ring_len(ring, self.small_message)).then(|| Self {
            mapping: self.mapping.clone(),
            ring: mapping.as_ptr(),
            ring_mapping: Arc::new(mapping),
            mask: mask_of(ring),
            layout: FrameLayout::default(),
            ..*self
        })
    }

    /// The peer's words, with a chunk of its pool as their ring, unless that is too short or out of bounds.
    pub(super) fn with_chunk(
        &self,
        pool: &Arc<Mapping>,
        offset: usize,
        len: usize,
    ) -> Option<Self> {
        assert_eq!([pool.access(), self.mapping.access()], [Access::Read; 2]);
        let ring = 1 << len.checked_sub(ring_len(0, self.small_message))?.checked_ilog2()?;
        let start = pool.as_ptr().wrapping_add(offset);
        let is_valid = offset.checked_add(len)? <= pool.size()
            && start.addr().is_multiple_of(WORD)
            && ring >= WORD;
        is_valid.then(|| Self {
            mapping: self.mapping.clone(),
            ring: start,
            ring_mapping: pool.clone(),
            mask: mask_of(ring),
            layout: FrameLayout::default(),
            ..*self
        })
    }

    #[inline(always)]
    pub(super) fn small_message(&self) -> usize {
        self.small_message
    }

    #[inline(always)]
    fn at(&self, position: u64) -> *mut u8 {
        self.ring.wrapping_add((position & self.mask) as usize)
    }

    #[inline(always)]
    fn word(&self, offset: usize) -> &AtomicU64 {
        assert!(offset < RING);
        // SAFETY: aligned, in bounds and mapped while `self` lives. Our own segment is writable,
        // and the peer's gets only relaxed loads, which are valid on a read-only mapping.
        unsafe { AtomicU64::from_ptr(self.start.add(offset & !7).cast()) }
    }

    #[inline(always)]
    fn frame_word(&self, position: u64) -> &AtomicU64 {
        // SAFETY: as above.
        unsafe { AtomicU64::from_ptr(self.at(position).cast()) }
    }

    /// Has `word` watch the frame's word at `position`, and returns what that holds now.
    pub(super) fn watch_frame(&self, position: u64, word: &mut WatchedWord) -> u64 {
        word.watch(&self.ring_mapping, self.at(position).addr() - self.ring_mapping.as_ptr().addr())
    }

    /// Watches the word that says whether the segment's owner spins.
    pub(super) fn watch_sleep(&self) -> WatchedWord {
        WatchedWord::expecting(&self.mapping, SLEEP, SPINS)
    }

    /// Asks for all of a frame's further lines at once. A handler's loads would ask for a few at a time.
    #[inline(never)]
    pub(super) fn prefetch_content(&self, position: u64, len: usize) {
        let (start, end) = (self.at(position), (WORD + len).min(MOST_PREFETCHED));
        (LINE..end).step_by(LINE).for_each(|line| prefetch::for_reading(start.wrapping_add(line)));
    }

    /// Room for content in our own segment, which the peer does not read until it is committed.
    #[inline(always)]
    pub(super) fn content_mut(&mut self, position: u64, frame: Frame) -> &mut [u8] {
        debug_assert_eq!(self.mapping.access(), Access::ReadWrite);
        assert!(frame.is_within(self.small_message));
        // SAFETY: in bounds, and `&mut self` shuts out the only other way to this ring.
        unsafe { slice::from_raw_parts_mut(self.at(position).add(WORD), frame.content_len()) }
    }

    /// Has its readers expect frames like this one from now on, unless it is too long.
    #[inline(always)]
    pub(super) fn expect(&mut self, frame: Frame) -> bool {
        let mut reader = self.reader();
        let is_within = reader.adjust(frame);
        self.layout = reader.layout;
        is_within
    }

    #[inline(always)]
    pub(super) fn reader(&self) -> RingReader<'_> {
        let Self { ring, mask, small_message, layout, .. } = *self;
        RingReader { ring, mask, small_message, layout, mapped: PhantomData }
    }

    /// Copies the content of a frame that the peer has committed, and may be changing, for this
    /// segment's reader. Its word is left out, so that finds no further frame. The peer's segment must
    /// [expect](Self::expect) the frame.
    #[cold]
    #[inline(never)]
    pub(super) fn copy_frame(&mut self, theirs: &Self, position: u64, frame: Frame) {
        assert!(self.expect(frame));
        theirs.copy_content(position, self.content_mut(position, frame));
    }

    /// The tag of a frame that the peer has committed, and may be changing, if it has one.
    pub(super) fn copy_tag(&self, position: u64, frame: Frame) -> Option<Tag> {
        let mut header = [0; Tag::LEN];
        (frame.header_len == Tag::LEN).then(|| self.copy_content(position, &mut header))?;
        Tag::of(Incoming { kind: frame.kind, header: &header, body: &[] })
    }

    fn copy_content(&self, position: u64, into: &mut [u8]) {
        let offset = self.at(position).addr() - self.ring_mapping.as_ptr().addr();
        self.ring_mapping.read(offset + WORD, into);
    }

    /// For the peer's segment.
    pub(super) fn words(&self) -> Arc<Mapping> {
        assert_eq!(self.mapping.access(), Access::Read);
        self.mapping.clone()
    }

    /// Likewise.
    pub(super) fn view(&self) -> RingView {
        self.view_through(self.ring_mapping.clone())
    }

    /// A writable mapping is never shared, since [`content_mut`](Self::content_mut) lends it out.
    pub(super) fn view_through(&self, mapping: Arc<Mapping>) -> RingView {
        assert_eq!(mapping.access(), Access::Read);
        let start = self.ring.addr() - self.ring_mapping.as_ptr().addr();
        RingView { mapping, start, size: self.ring() }
    }

    #[cfg(any(test, fuzzing))]
    pub(super) fn mapping(&self) -> &Mapping {
        &self.mapping
    }
}

fn mask_of(ring: usize) -> u64 {
    ((ring - 1) & !(WORD - 1)) as u64
}

/// Where the parts of a frame are, from its word on. It is no longer than agreed.
#[derive(Clone, Copy, Default)]
struct FrameLayout {
    header_len: usize,
    body_at: usize,
    body_len: usize,
}

/// Cuts frames of one checked size out of a peer's ring.
#[derive(Clone, Copy)]
pub(super) struct RingReader<'a> {
    ring: *mut u8,
    mask: u64,
    small_message: usize,
    layout: FrameLayout,
    mapped: PhantomData<&'a Segment>,
}

impl<'a> RingReader<'a> {
    #[inline(always)]
    fn at(&self, position: u64) -> *mut u8 {
        self.ring.wrapping_add((position & self.mask) as usize)
    }

    /// Goes on with frames like this one, unless it is too long.
    #[inline(always)]
    pub(super) fn adjust(&mut self, frame: Frame) -> bool {
        let is_within = frame.is_within(self.small_message);
        if is_within {
            let Frame { header_len, body_len, .. } = frame;
            self.layout = FrameLayout { header_len, body_at: WORD + frame.body_offset(), body_len };
        }
        is_within
    }

    #[inline(always)]
    pub(super) fn word_at(&self, position: u64, order: Ordering) -> u64 {
        // SAFETY: as in `Segment::word`.
        load(unsafe { AtomicU64::from_ptr(self.at(position).cast()) }, order)
    }

    /// The header and the body of a frame that the peer has committed.
    #[inline(always)]
    pub(super) fn parts_at(&self, position: u64) -> (&'a [u8], &'a [u8]) {
        let (word, FrameLayout { header_len, body_at, body_len }) =
            (self.at(position), self.layout);
        // SAFETY: in bounds and mapped while borrowed. The peer leaves them alone: see the invariant.
        unsafe {
            let header = slice::from_raw_parts(word.add(WORD), header_len);
            (header, slice::from_raw_parts(word.add(body_at), body_len))
        }
    }
}

#[inline(always)]
fn load(word: &AtomicU64, order: Ordering) -> u64 {
    let value = word.load(Ordering::Relaxed);
    if order != Ordering::Relaxed {
        fence(order);
    }
    value
}

impl Words for Segment {
    #[inline(always)]
    fn load(&self, offset: usize, order: Ordering) -> u64 {
        load(self.word(offset), order)
    }

    #[inline(always)]
    fn store(&self, offset: usize, value: u64, order: Ordering) {
        debug_assert_eq!(self.mapping.access(), Access::ReadWrite);
        self.word(offset).store(value, order);
    }

    #[inline]
    fn fence() {
        fence(Ordering::SeqCst);
    }
}

impl Ring for Segment {
    #[inline(always)]
    fn ring(&self) -> u64 {
        self.mask + WORD as u64
    }

    #[inline(always)]
    fn load_frame(&self, position: u64, order: Ordering) -> u64 {
        load(self.frame_word(position), order)
    }

    #[inline(always)]
    fn store_frame(&self, position: u64, value: u64, order: Ordering) {
        debug_assert_eq!(self.mapping.access(), Access::ReadWrite);
        self.frame_word(position).store(value, order);
    }

    #[inline(always)]
    fn prefetch_for_writing<const LINES: usize>(&self, position: u64) {
        prefetch::for_writing::<LINES>(self.at(position));
    }
}

/// Bytes that the peer has lent from its pool or written to a stream, if they are in bounds.
#[inline(always)]
pub(crate) fn lent(mapping: &Mapping, offset: usize, len: usize) -> Option<&[u8]> {
    let in_bounds = offset.checked_add(len).is_some_and(|end| end <= mapping.size());
    // SAFETY: in bounds and mapped while borrowed. The peer leaves them alone: see the invariant.
    in_bounds.then(|| unsafe { slice::from_raw_parts(mapping.as_ptr().add(offset), len) })
}

//! A topic's log: frames that are written once, and read in place by all its same-host subscribers.
//!
//! A log is a series of **chunks**, each a buffer of the pool that is lent to every reader. A `JOIN` frame
//! in a link's own ring sends its reader into the chunk, and a `LEAVE` frame there sends them all back. A
//! link **seals** the chunk with that before it carries anything else, so the order of its frames holds.
//! No reader is ever lapped, since a chunk is written once, and is reused only when all have given it back.
//!
//! ```text
//! chunk   | word | tag | body | padding | word | tag | body | padding | ... | LEAVE | unused |
//! ```
//!
//! Each frame is padded to its cache line, as a lone one is in [a ring](super::ring).
//!
//! Invariant: while `Tail::chunk` is not null, it points at a buffer of `Tail::size` bytes and a longest
//! frame, which `Tail::buffer` keeps allocated. Nothing else in this process reads or writes its bytes: links
//! only lend it. A log and its links belong to one endpoint, and so to one thread at a time.
#![allow(unsafe_code)]

use std::cell::Cell;
use std::ptr::null_mut;
use std::slice;
use std::sync::Arc;
use std::sync::atomic::Ordering::{self, Relaxed};
use std::sync::atomic::{AtomicPtr, AtomicU64};

use sidelane_mempool::Pool;

use super::layout::{LINE, Ring, ring_len};
use super::ring::{RESERVE, commit_alone, padded_len};
use crate::SharedBuf;
use crate::base::prefetch;
use crate::wire::frame::{Frame, LEAVE, MESSAGE, TAGGED, WORD};
use crate::wire::tag::Tag;

/// A larger one would be lent less often, and a slow reader would hold more of the pool.
const LARGEST_CHUNK: usize = 256 << 10;
/// Lending a chunk costs about as much as a few copies, so it is made for this many messages.
const MESSAGES_IN_A_CHUNK: usize = 1024;
/// With room for fewer, copies are cheaper than the loan.
const FEWEST_MESSAGES: usize = 16;
/// A chunk takes at most this part of the pool.
const POOL_DIVISOR: usize = 64;
/// How far ahead the writer takes cache lines back from those who last read this buffer.
const LOOK_AHEAD: u64 = 32 * LINE as u64;

/// Where the next frame goes. Each link that reads the log has it, to seal the chunk.
#[derive(Default)]
pub(crate) struct Tail {
    chunk: AtomicPtr<u8>,
    position: AtomicU64,
    /// A power of two.
    size: AtomicU64,
    /// The open chunk, and its offset in the pool. A sealed one is its readers' alone.
    buffer: Cell<Option<(SharedBuf, usize)>>,
}

// SAFETY: only one thread at a time calls its methods: see the invariant.
unsafe impl Sync for Tail {}

/// An open chunk. It lives only within one call of this module.
struct Chunk {
    start: *mut u8,
    size: u64,
}

impl Chunk {
    #[inline(always)]
    fn at(&self, position: u64) -> *mut u8 {
        self.start.wrapping_add((position & (self.size - WORD as u64)) as usize)
    }

    #[inline(always)]
    fn word(&self, position: u64) -> &AtomicU64 {
        // SAFETY: aligned as the buffer is, and within it by the mask. See the invariant.
        unsafe { AtomicU64::from_ptr(self.at(position).cast()) }
    }

    #[inline(always)]
    fn room_at(&self, position: u64) -> u64 {
        self.size - position
    }
}

impl Ring for Chunk {
    fn ring(&self) -> u64 {
        self.size
    }

    #[inline(always)]
    fn load_frame(&self, position: u64, order: Ordering) -> u64 {
        self.word(position).load(order)
    }

    #[inline(always)]
    fn store_frame(&self, position: u64, value: u64, order: Ordering) {
        self.word(position).store(value, order);
    }
}

impl Tail {
    #[inline(always)]
    fn open_chunk(&self) -> Option<(Chunk, u64)> {
        let chunk = Chunk { start: self.chunk.load(Relaxed), size: self.size.load(Relaxed) };
        (!chunk.start.is_null()).then(|| (chunk, self.position.load(Relaxed)))
    }

    /// The open chunk and the position in it, if a body of this length fits there.
    #[inline(always)]
    fn room_for(&self, len: usize) -> Option<(Chunk, u64)> {
        let needed = len as u64 + Tag::LEN as u64 + RESERVE;
        self.open_chunk().filter(|(chunk, position)| needed <= chunk.room_at(*position))
    }

    /// Sends every reader back to its own ring, unless that has been done.
    pub(super) fn seal(&self) {
        if let Some((chunk, position)) = self.open_chunk() {
            commit_alone(&chunk, position, Frame::new(LEAVE, 0, 0));
            self.chunk.store(null_mut(), Relaxed);
            self.buffer.set(None);
        }
    }
}

#[derive(Default)]
pub(crate) struct Log {
    tail: Arc<Tail>,
}

/// What a link needs to send its reader into an empty chunk.
pub(crate) struct ChunkLoan {
    pub(crate) chunk: SharedBuf,
    pub(super) offset: usize,
    pub(super) tail: Arc<Tail>,
}

impl Log {
    /// Begins a chunk for messages of about this length, unless the pool is too small or too full.
    pub(crate) fn begin(&mut self, pool: &mut Pool, len: usize, small_message: usize) -> bool {
        self.seal();
        let frame = padded_len(Tag::LEN + len);
        let most = LARGEST_CHUNK.min(1 << (pool.size() / POOL_DIVISOR).max(1).ilog2());
        let size = most.min((MESSAGES_IN_A_CHUNK * frame).next_power_of_two());
        let is_worthwhile = size > FEWEST_MESSAGES * frame + RESERVE as usize;
        let Some(buf) = is_worthwhile.then(|| pool.alloc(ring_len(size, small_message))).flatten()
        else {
            return false;
        };
        let offset = pool.offset_of(&buf).expect("it is the pool's");
        let chunk = Chunk { start: pool.memory().as_ptr().wrapping_add(offset), size: size as u64 };
        assert!(chunk.start.addr().is_multiple_of(WORD));
        self.tail.buffer.set(Some((buf.freeze(), offset)));
        chunk.store_frame(0, 0, Relaxed);
        self.tail.position.store(0, Relaxed);
        self.tail.size.store(chunk.size, Relaxed);
        self.tail.chunk.store(chunk.start, Relaxed);
        true
    }

    /// For a chunk that was just begun, unless it has been sealed.
    pub(crate) fn chunk_loan(&mut self) -> Option<ChunkLoan> {
        let (chunk, offset) = self.tail.buffer.take()?;
        self.tail.buffer.set(Some((chunk.clone(), offset)));
        Some(ChunkLoan { chunk, offset, tail: self.tail.clone() })
    }

    #[inline(always)]
    pub(crate) fn has_room(&self, len: usize) -> bool {
        self.tail.room_for(len).is_some()
    }

    /// Adds a message, unless the chunk is full or sealed.
    #[inline(always)]
    pub(crate) fn append(&mut self, tag: Tag, body: &[u8]) -> bool {
        let Some((chunk, position)) = self.tail.room_for(body.len()) else { return false };
        let frame = Frame::new(MESSAGE | TAGGED, Tag::LEN, body.len());
        // SAFETY: it has room for the content, which no reader looks at before the commit.
        let content =
            unsafe { slice::from_raw_parts_mut(chunk.at(position).add(WORD), frame.content_len()) };
        frame.fill(content, &tag.encode(), body);
        let next = commit_alone(&chunk, position, frame);
        self.tail.position.store(next, Relaxed);
        if chunk.room_at(next) > LOOK_AHEAD {
            let lines = (position + LOOK_AHEAD..next + LOOK_AHEAD).step_by(LINE);
            lines.for_each(|line| prefetch::for_writing::<1>(chunk.at(line)));
        }
        true
    }

    pub(crate) fn seal(&mut self) {
        self.tail.seal();
    }
}

impl Drop for Log {
    fn drop(&mut self) {
        // A forked child must not write its parent's memory, so the links are left to find no chunk.
        self.tail.chunk.store(null_mut(), Relaxed);
    }
}

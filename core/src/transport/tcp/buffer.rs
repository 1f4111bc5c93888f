//! A queue of bytes that lie together, in memory that costs nothing until it is used.

use std::io;

use memmap2::{Advice, MmapMut, MmapOptions};

use super::sys;

/// What an idle buffer keeps of its memory.
fn kept() -> usize {
    rustix::param::page_size()
}

/// It starts over whenever it is empty, so light traffic stays within its first page. A byte's
/// address and its count from the first byte ever are the same modulo 8, if bytes are taken in eights.
pub(super) struct Buffer {
    memory: MmapMut,
    start: usize,
    end: usize,
    /// The highest `end` that it has started over from, since it was last trimmed.
    touched: usize,
}

impl Buffer {
    /// With twice the room, no byte is moved more than once to make room for others.
    pub(super) fn holding(most: usize) -> io::Result<Self> {
        let memory = MmapOptions::new().len(2 * most).no_reserve_swap().map_anon()?;
        // A hugepage would make one touch cost 2 MiB.
        let _ = memory.advise(Advice::NoHugePage);
        Ok(Self { memory, start: 0, end: 0, touched: 0 })
    }

    #[inline(always)]
    pub(super) fn len(&self) -> usize {
        self.end - self.start
    }

    #[inline(always)]
    pub(super) fn bytes(&self) -> &[u8] {
        &self.memory[self.start..self.end]
    }

    /// Room behind the bytes, which it may have to move for that.
    #[inline(always)]
    pub(super) fn room(&mut self, len: usize) -> &mut [u8] {
        if self.end + len > self.memory.len() {
            self.move_to_front();
        }
        &mut self.memory[self.end..self.end + len]
    }

    /// Adds what was written to the room.
    #[inline(always)]
    pub(super) fn extend(&mut self, len: usize) {
        self.end += len;
    }

    /// Takes bytes off the front, and leaves them as they are until room is next asked for.
    #[inline(always)]
    pub(super) fn take(&mut self, len: usize) {
        self.start += len;
        if self.start == self.end {
            (self.touched, self.start, self.end) = (self.touched.max(self.end), 0, 0);
        }
    }

    /// Moves the bytes if that is cheap, so that a steady stream stays in the cache.
    #[inline]
    pub(super) fn tidy(&mut self) {
        if self.start > 8 * self.len() {
            self.move_to_front();
        }
    }

    #[cold]
    fn move_to_front(&mut self) {
        self.memory.copy_within(self.start..self.end, 0);
        (self.touched, self.start, self.end) = (self.touched.max(self.end), 0, self.len());
    }

    /// Whether it is empty, and has no memory to free.
    pub(super) fn is_trimmed(&self) -> bool {
        self.end == 0 && self.touched <= kept()
    }

    /// Frees the memory that a burst has used, if it is empty.
    pub(super) fn trim(&mut self) {
        if self.end == 0 && self.touched > kept() {
            sys::release_pages(&mut self.memory, kept()..std::mem::take(&mut self.touched));
        }
    }
}

//! The floor of a stream: 32-byte messages packed two to a cache line, with no header.
//!
//! The count of messages written and the count read each have a line pair in front of the ring.
//! Each side looks at the other's count only when the last one that it saw has run out.

use std::slice;
use std::sync::atomic::{AtomicU64, Ordering};

use super::{LINE_PAIR, Region, prefetch_for_write};
use crate::link::{Receiver, Sender};

pub const MESSAGE: usize = 32;
const HEADER: usize = 2 * LINE_PAIR;

#[derive(Clone, Copy)]
pub struct Layout {
    /// A power of two.
    pub slots: u64,
    /// The sender stores its count once for this many messages: a power of two, at most `slots`.
    pub batch: u64,
    /// How many slots ahead the sender asks for cache lines, or 0.
    pub prefetch: u64,
}

pub struct Ring {
    written: &'static AtomicU64,
    read: &'static AtomicU64,
    messages: *mut u8,
    layout: Layout,
    count: u64,
    /// How far the sender knows that it may write.
    limit: u64,
}

impl Layout {
    pub fn region_len(self) -> usize {
        2 * (HEADER + self.slots as usize * MESSAGE)
    }

    /// One side's sender and receiver.
    pub fn link(self, region: &Region, is_server: bool) -> (Ring, Ring) {
        assert!(self.slots.is_power_of_two() && self.batch.is_power_of_two());
        assert!(self.batch <= self.slots);
        let (ours, theirs) = region.directions(self.region_len() / 2, is_server);
        // SAFETY: the counts are aligned and inside a region, and are only used so.
        let count_at = |place: *mut u8| unsafe { AtomicU64::from_ptr(place.cast()) };
        let at = |start: *mut u8| Ring {
            written: count_at(start),
            read: count_at(start.wrapping_add(LINE_PAIR)),
            messages: start.wrapping_add(HEADER),
            layout: self,
            count: 0,
            limit: 0,
        };
        (at(ours), at(theirs))
    }
}

impl Ring {
    #[inline(always)]
    fn slot(&self, count: u64) -> *mut u8 {
        self.messages.wrapping_add((count & (self.layout.slots - 1)) as usize * MESSAGE)
    }
}

impl Sender for Ring {
    #[inline(always)]
    fn try_send(&mut self, _: usize, fill: impl FnOnce(&mut [u8])) -> bool {
        let count = self.count;
        if count == self.limit {
            self.limit = self.read.load(Ordering::Acquire) + self.layout.slots;
            if count == self.limit {
                return false;
            }
        }
        if self.layout.prefetch != 0 {
            prefetch_for_write(self.slot(count + self.layout.prefetch));
        }
        // SAFETY: the reader's count shows that it has finished with this slot.
        fill(unsafe { slice::from_raw_parts_mut(self.slot(count), MESSAGE) });
        self.count = count + 1;
        if self.count & (self.layout.batch - 1) == 0 {
            self.flush();
        }
        true
    }

    #[inline(always)]
    fn flush(&mut self) {
        self.written.store(self.count, Ordering::Release);
    }
}

impl Receiver for Ring {
    #[inline(always)]
    fn poll(&mut self, mut each: impl FnMut(&[u8])) -> usize {
        // Room goes back a quarter of the ring at a time, so that the writer need not stand still.
        let first = self.count;
        let end = self.written.load(Ordering::Acquire).min(first + self.layout.slots.div_ceil(4));
        if end > first {
            for count in first..end {
                // SAFETY: the writer's count shows that it is written, and ours keeps it so.
                each(unsafe { slice::from_raw_parts(self.slot(count), MESSAGE) });
            }
            self.count = end;
            self.read.store(end, Ordering::Release);
        }
        (end - first) as usize
    }
}

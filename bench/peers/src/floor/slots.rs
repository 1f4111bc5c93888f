//! The floor of a round trip: each way, a ring of slots that begin with the message's number.
//!
//! The number is stored last. A payload of up to 56 bytes shares its cache line. Nothing says that
//! a slot is free but the answer to it, so this is only for traffic that is answered.

use std::slice;
use std::sync::atomic::{AtomicU64, Ordering};

use super::{LINE_PAIR, Region, prefetch_for_write};
use crate::link::{Receiver, Sender};

#[derive(Clone, Copy)]
pub struct Layout {
    pub size: usize,
    /// A power of two.
    pub slots: usize,
    /// Whether the sender asks for its next slot's line as soon as it has sent.
    pub prefetches: bool,
}

pub struct Slots {
    start: *mut u8,
    layout: Layout,
    offset: usize,
    stride: usize,
    count: u64,
}

impl Layout {
    /// Where a line is in memory affects its time, so this form averages over many.
    pub const SMALL: Self = Self { size: 32, slots: 256, prefetches: false };

    fn offset(self) -> usize {
        if self.size <= 56 { 8 } else { 64 }
    }

    fn stride(self) -> usize {
        (self.offset() + self.size).next_multiple_of(LINE_PAIR)
    }

    pub fn region_len(self) -> usize {
        2 * self.slots * self.stride()
    }

    /// One side's sender and receiver.
    pub fn link(self, region: &Region, is_server: bool) -> (Slots, Slots) {
        assert!(self.slots.is_power_of_two());
        let (offset, stride) = (self.offset(), self.stride());
        let (ours, theirs) = region.directions(self.slots * stride, is_server);
        let at = |start| Slots { start, layout: self, offset, stride, count: 0 };
        (at(ours), at(theirs))
    }
}

impl Slots {
    /// The next slot's number and payload.
    #[inline(always)]
    fn next(&self) -> (&'static AtomicU64, *mut u8) {
        let index = self.count as usize & (self.layout.slots - 1);
        let slot = self.start.wrapping_add(index * self.stride);
        // SAFETY: the slot is aligned and inside a region, and its first word is only used so.
        (unsafe { AtomicU64::from_ptr(slot.cast()) }, slot.wrapping_add(self.offset))
    }
}

impl Sender for Slots {
    #[inline(always)]
    fn try_send(&mut self, size: usize, fill: impl FnOnce(&mut [u8])) -> bool {
        assert!(size <= self.layout.size);
        let (number, payload) = self.next();
        // SAFETY: it fits the slot, whose last message was answered and so is no longer read.
        fill(unsafe { slice::from_raw_parts_mut(payload, size) });
        self.count += 1;
        number.store(self.count, Ordering::Release);
        if self.layout.prefetches {
            prefetch_for_write(self.next().1);
        }
        true
    }

    fn window(&self) -> u64 {
        self.layout.slots as u64
    }
}

impl Receiver for Slots {
    #[inline(always)]
    fn poll(&mut self, mut each: impl FnMut(&[u8])) -> usize {
        let (number, payload) = self.next();
        if number.load(Ordering::Acquire) != self.count + 1 {
            return 0;
        }
        self.count += 1;
        // SAFETY: the number shows that it is written, and it stays so until it is answered.
        each(unsafe { slice::from_raw_parts(payload, self.layout.size) });
        1
    }
}

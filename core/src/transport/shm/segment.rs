//! References into shared memory.
//!
//! Invariant: a segment has one writer, the link that owns it, because the memfd is sealed against
//! all other writes. By the ring's protocol and the loan ledger, bytes that are being read are not
//! being written. A same-host peer is trusted to keep to that; if it does not, the bytes change
//! under the reader, but no length or offset is ever read through these slices twice.
#![allow(unsafe_code)]

use std::slice;
use std::sync::atomic::{AtomicU64, Ordering, fence};

use sidelane_mempool::{Access, Mapping};

use super::layout::Words;

pub(super) struct Segment(pub(super) Mapping);

impl Segment {
    #[inline(always)]
    fn word(&self, offset: usize) -> &AtomicU64 {
        let offset = offset & !7;
        assert!(offset < self.0.size() & !7);
        // SAFETY: aligned, in bounds and mapped while `self` lives. Our own segment is writable,
        // and the peer's gets only relaxed loads, which are valid on a read-only mapping.
        unsafe { AtomicU64::from_ptr(self.0.as_ptr().add(offset).cast()) }
    }

    /// Begins to take a cache line from the peer, so that a later store need not wait for it.
    #[inline(always)]
    pub(super) fn prefetch_for_writing(&self, offset: usize) {
        let _line = self.0.as_ptr().wrapping_add(offset);
        // SAFETY: a prefetch changes nothing and never faults, and every x86-64 CPU takes this one.
        #[cfg(target_arch = "x86_64")]
        unsafe {
            std::arch::asm!("prefetchw [{}]", in(reg) _line, options(nostack, readonly, preserves_flags));
        }
    }

    /// Room for content in our own segment, which the peer does not read until it is committed.
    #[inline(always)]
    pub(super) fn bytes_mut(&mut self, offset: usize, len: usize) -> &mut [u8] {
        debug_assert_eq!(self.0.access(), Access::ReadWrite);
        assert!(offset.checked_add(len).is_some_and(|end| end <= self.0.size()));
        // SAFETY: in bounds, and `&mut self` shuts out the only other way to these bytes.
        unsafe { slice::from_raw_parts_mut(self.0.as_ptr().add(offset), len) }
    }
}

impl Words for Segment {
    #[inline(always)]
    fn load(&self, offset: usize, order: Ordering) -> u64 {
        let value = self.word(offset).load(Ordering::Relaxed);
        if order != Ordering::Relaxed {
            fence(order);
        }
        value
    }

    #[inline(always)]
    fn store(&self, offset: usize, value: u64, order: Ordering) {
        debug_assert_eq!(self.0.access(), Access::ReadWrite);
        self.word(offset).store(value, order);
    }

    #[inline]
    fn fence() {
        fence(Ordering::SeqCst);
    }
}

/// Bytes that the peer has committed to its ring or lent from its pool, if they are in bounds.
#[inline(always)]
pub(super) fn published(mapping: &Mapping, offset: usize, len: usize) -> Option<&[u8]> {
    let in_bounds = offset.checked_add(len).is_some_and(|end| end <= mapping.size());
    // SAFETY: in bounds and mapped while borrowed. The peer leaves them alone: see the invariant.
    in_bounds.then(|| unsafe { slice::from_raw_parts(mapping.as_ptr().add(offset), len) })
}

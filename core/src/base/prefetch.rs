//! Asking for cache lines before they are needed. Elsewhere than on x86-64 it does nothing.
//!
//! Invariant: a prefetch changes nothing and never faults, so any address will do.
#![allow(unsafe_code)]

pub(crate) const LINE: usize = 64;

/// Begins to take a line from other cores, so that a later store need not wait for it.
#[inline(always)]
pub(crate) fn for_writing(_line: *const u8) {
    // SAFETY: see the invariant. Every x86-64 CPU takes this instruction.
    #[cfg(target_arch = "x86_64")]
    unsafe {
        std::arch::asm!("prefetchw [{}]", in(reg) _line, options(nostack, readonly, preserves_flags));
    }
}

#[inline(always)]
pub(crate) fn for_reading(_line: *const u8) {
    // SAFETY: as above.
    #[cfg(target_arch = "x86_64")]
    unsafe {
        std::arch::asm!("prefetcht0 [{}]", in(reg) _line, options(nostack, readonly, preserves_flags));
    }
}

//! Asking for cache lines before they are needed. Elsewhere than on x86-64 it does nothing.
//!
//! Invariant: a prefetch changes nothing and never faults, so any address will do.
#![allow(unsafe_code)]

pub(crate) const LINE: usize = 64;

/// Begins to take so many lines from other cores, so that later stores need not wait for them.
#[inline(always)]
pub(crate) fn for_writing<const LINES: usize>(_first: *const u8) {
    // SAFETY: see the invariant. Every x86-64 CPU takes this instruction.
    #[cfg(target_arch = "x86_64")]
    unsafe {
        // The assembler unrolls it, since the compiler would work out each address in a register.
        std::arch::asm!(
            ".set .Lline, 0",
            ".rept {lines}",
            "prefetchw [{first} + {line} * .Lline]",
            ".set .Lline, .Lline + 1",
            ".endr",
            first = in(reg) _first,
            lines = const LINES,
            line = const LINE,
            options(nostack, readonly, preserves_flags),
        );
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

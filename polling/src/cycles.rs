//! The CPU's own counter.
#![allow(unsafe_code)]

/// A count that rises steadily, at a rate that is the host's own. On x86-64 and AArch64, reading
/// it is one instruction and never a system call.
#[inline(always)]
pub fn cycles() -> u64 {
    // SAFETY: every x86-64 CPU has the instruction, and it touches no memory.
    #[cfg(target_arch = "x86_64")]
    let count = unsafe { std::arch::x86_64::_rdtsc() };
    #[cfg(target_arch = "aarch64")]
    let count = {
        let count: u64;
        // SAFETY: Linux lets programs read this register, and the read touches no memory.
        unsafe { std::arch::asm!("mrs {}, cntvct_el0", out(reg) count, options(nomem, nostack)) };
        count
    };
    #[cfg(not(any(target_arch = "x86_64", target_arch = "aarch64")))]
    let count = {
        use std::{sync::LazyLock, time::Instant};
        static START: LazyLock<Instant> = LazyLock::new(Instant::now);
        START.elapsed().as_nanos() as u64
    };
    count
}

//! The floor: shared memory and no library. Nothing here distrusts its peer, sleeps or recovers.
#![allow(unsafe_code)]

mod region;
pub mod ring;
pub mod slots;

pub use region::Region;

/// Processors fetch cache lines in pairs, so what two cores write is kept this far apart.
const LINE_PAIR: usize = 128;

/// Asks for a cache line in order to write it.
#[inline(always)]
fn prefetch_for_write(place: *const u8) {
    #[cfg(target_arch = "x86_64")]
    // SAFETY: a prefetch changes no memory, and faults at no address.
    unsafe {
        std::arch::asm!("prefetchw [{}]", in(reg) place, options(nostack, readonly, preserves_flags));
    }
    let _ = place;
}

//! Copying a body into the pool, for another core to read.
#![allow(unsafe_code)]

/// Much more than a core's own cache holds.
#[cfg(target_arch = "x86_64")]
const LEAST_STREAMED: usize = 4 << 20;

/// # Panics
///
/// If the lengths differ.
pub fn copy(into: &mut [u8], from: &[u8]) {
    #[cfg(target_arch = "x86_64")]
    if from.len() >= LEAST_STREAMED {
        return stream(into, from);
    }
    into.copy_from_slice(from);
}

/// An encoder that copies `body`.
pub fn copier(body: &[u8]) -> impl FnMut(&mut [u8]) -> usize {
    |space| {
        copy(space, body);
        body.len()
    }
}

/// Writes past the caches. An ordinary store first fetches its line, which the buffer's last reader
/// may hold, and glibc avoids that only for copies about as long as the host's whole cache. On two
/// cores of an EPYC, this takes 8 MiB there and back in 1.1 ms, and `memcpy` in 0.9 to 2.1 ms.
#[cfg(target_arch = "x86_64")]
fn stream(into: &mut [u8], from: &[u8]) {
    use std::arch::x86_64::{__m128i, _mm_loadu_si128, _mm_sfence, _mm_stream_si128};

    assert_eq!(into.len(), from.len());
    // SAFETY: any bytes are a valid vector.
    let (head, lines, tail) = unsafe { into.align_to_mut::<[__m128i; 4]>() };
    let (from_head, rest) = from.split_at(head.len());
    let (from_lines, from_tail) = rest.split_at(size_of_val(lines));
    head.copy_from_slice(from_head);
    tail.copy_from_slice(from_tail);
    // SAFETY: every x86-64 has SSE2, each access is of one whole item, and the fence comes before
    // any other use of what was written.
    unsafe {
        for (line, source) in lines.iter_mut().zip(from_lines.as_chunks::<64>().0) {
            for (vector, bytes) in line.iter_mut().zip(source.as_chunks::<16>().0) {
                _mm_stream_si128(vector, _mm_loadu_si128(bytes.as_ptr().cast()));
            }
        }
        _mm_sfence();
    }
}

//! What benchmark messages hold, so that a lost, repeated or damaged one is noticed.

/// Up to this size a message is always written and read whole.
pub(crate) const ALWAYS_WHOLE: usize = 256;
const BLOCK: usize = 32;
/// Payloads from this length go in strides. In a loop over blocks, a round trip of 1 MiB took 1.3 times
/// as long if the linker had put that loop across two cache lines. At 256 bytes, strides are slower.
const LONG: usize = 4 << 10;
const STRIDE: usize = 128;

/// Writes and checks payloads: every byte, or a stamp at each end.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Pattern {
    pub(crate) size: usize,
    pub(crate) is_whole: bool,
}

/// Even its lowest byte differs from the previous message's.
#[inline(always)]
pub(crate) fn stamp(sequence: u64) -> u64 {
    sequence.wrapping_mul(0x9e37_79b9_7f4a_7c15)
}

impl Pattern {
    pub(crate) fn new(size: usize, verify: bool) -> Self {
        Self { size, is_whole: verify || size <= ALWAYS_WHOLE }
    }

    /// The first block is written inline and the rest by a call, since a loop that is quick for a
    /// long payload takes longer to set up than a short one takes to write.
    #[inline(always)]
    pub(crate) fn fill(&self, bytes: &mut [u8], sequence: u64) {
        let value = stamp(sequence);
        if bytes.len() == BLOCK {
            return write_words(bytes, value);
        }
        match bytes.split_first_chunk_mut::<BLOCK>() {
            Some((block, rest)) if self.is_whole => {
                write_words(block, value);
                write_all(rest, value.wrapping_add(BLOCK as u64 / 8));
            }
            Some(_) => {
                bytes[..8].copy_from_slice(&value.to_le_bytes());
                bytes[self.size - 8..].copy_from_slice(&value.to_le_bytes());
            }
            None => write_all(bytes, value),
        }
    }

    #[inline(always)]
    pub(crate) fn holds(&self, bytes: &[u8], sequence: u64) -> bool {
        let value = stamp(sequence);
        if bytes.len() != self.size {
            return false;
        } else if bytes.len() == BLOCK {
            return has_words(bytes, value);
        }
        match bytes.split_first_chunk::<BLOCK>() {
            Some((block, rest)) if self.is_whole => {
                has_words(block, value) && has_all(rest, value.wrapping_add(BLOCK as u64 / 8))
            }
            Some(_) => {
                bytes[..8] == value.to_le_bytes() && bytes[self.size - 8..] == value.to_le_bytes()
            }
            None => has_all(bytes, value),
        }
    }
}

/// Words count up from `first`.
#[inline(always)]
fn write_words(bytes: &mut [u8], first: u64) {
    for (at, word) in bytes.as_chunks_mut().0.iter_mut().enumerate() {
        *word = first.wrapping_add(at as u64).to_le_bytes();
    }
}

#[inline(always)]
fn has_words(bytes: &[u8], first: u64) -> bool {
    let words = bytes.as_chunks().0.iter().enumerate();
    let wrong =
        |(at, word): (usize, &[u8; 8])| u64::from_le_bytes(*word) ^ first.wrapping_add(at as u64);
    words.map(wrong).fold(0, |all, bits| all | bits) == 0
}

#[inline(never)]
fn write_all(bytes: &mut [u8], first: u64) {
    if bytes.len() >= LONG {
        return write_strides(bytes, first);
    }
    write_words(bytes, first);
    let last = first.wrapping_add(bytes.len() as u64 / 8).to_le_bytes();
    bytes.as_chunks_mut::<8>().1.iter_mut().zip(last).for_each(|(byte, value)| *byte = value);
}

#[inline(never)]
fn has_all(bytes: &[u8], first: u64) -> bool {
    if bytes.len() >= LONG {
        return has_strides(bytes, first);
    }
    let last = first.wrapping_add(bytes.len() as u64 / 8).to_le_bytes();
    has_words(bytes, first)
        && bytes.as_chunks::<8>().1.iter().zip(last).all(|(byte, value)| *byte == value)
}

#[inline(never)]
fn write_strides(bytes: &mut [u8], mut first: u64) {
    let (strides, rest) = bytes.as_chunks_mut::<STRIDE>();
    for stride in strides {
        write_words(stride, first);
        first = first.wrapping_add(STRIDE as u64 / 8);
    }
    write_all(rest, first);
}

#[inline(never)]
fn has_strides(bytes: &[u8], mut first: u64) -> bool {
    let (strides, rest) = bytes.as_chunks::<STRIDE>();
    for stride in strides {
        if !has_words(stride, first) {
            return false;
        }
        first = first.wrapping_add(STRIDE as u64 / 8);
    }
    has_all(rest, first)
}

/// A window that a peer writes payloads into.
pub(crate) struct Target {
    pub(crate) window: sidelane::Window,
    pattern: Pattern,
    /// A window is read by copying. Only what is checked is copied.
    copy: Vec<u8>,
}

impl Target {
    pub(crate) fn new(pattern: Pattern, slots: usize) -> sidelane::Result<Self> {
        let window = sidelane::Window::new((pattern.size * slots).max(1), sidelane::Rights::WRITE)?;
        Ok(Self { window, pattern, copy: vec![1; if pattern.is_whole { pattern.size } else { 0 }] })
    }

    /// Whether the payload with this number has arrived in `slot`.
    #[inline]
    pub(crate) fn holds(&mut self, slot: usize, sequence: u64) -> bool {
        let start = slot * self.pattern.size;
        let is_stamped = |at| {
            let mut word = [0; 8];
            self.window.read(at, &mut word).is_ok() && u64::from_le_bytes(word) == stamp(sequence)
        };
        if self.pattern.size >= 8 && !is_stamped(start) {
            false
        } else if self.pattern.is_whole {
            self.window.read(start, &mut self.copy).is_ok()
                && self.pattern.holds(&self.copy, sequence)
        } else {
            is_stamped(start + self.pattern.size - 8)
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_check_fails_for_any_byte_that_it_covers_and_for_the_wrong_message() {
        for (size, verify) in [
            (1, false),
            (13, false),
            (32, false),
            (45, false),
            (256, false),
            (257, false),
            (257, true),
            (LONG + 109, true),
        ] {
            let (pattern, mut bytes) = (Pattern::new(size, verify), vec![0; size]);
            pattern.fill(&mut bytes, 7);
            assert!(
                pattern.holds(&bytes, 7)
                    && !pattern.holds(&bytes, 8)
                    && !pattern.holds(&bytes[1..], 7)
            );
            if verify {
                let words = bytes.as_chunks().0.iter().map(|word| u64::from_le_bytes(*word));
                assert!(
                    words.zip(stamp(7)..).all(|(word, due)| word == due),
                    "as released peers check"
                );
            }
            for at in 0..size {
                bytes[at] ^= 1;
                let is_covered = verify || size <= 256 || at < 8 || at >= size - 8;
                assert_eq!(pattern.holds(&bytes, 7), !is_covered, "byte {at} of {size}");
                bytes[at] ^= 1;
            }
        }
    }
}

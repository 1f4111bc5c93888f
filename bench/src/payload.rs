//! What benchmark messages hold, so that a lost, repeated or damaged one is noticed.

/// Up to this size a message is always written and read whole.
pub(crate) const ALWAYS_WHOLE: usize = 256;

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

    #[inline(always)]
    pub(crate) fn fill(self, bytes: &mut [u8], sequence: u64) {
        let mut value = stamp(sequence);
        if !self.is_whole {
            bytes[..8].copy_from_slice(&value.to_le_bytes());
            return bytes[self.size - 8..].copy_from_slice(&value.to_le_bytes());
        }
        let (words, tail) = bytes.as_chunks_mut();
        for word in words {
            *word = value.to_le_bytes();
            value = value.wrapping_add(1);
        }
        tail.iter_mut().zip(value.to_le_bytes()).for_each(|(byte, value)| *byte = value);
    }

    #[inline(always)]
    pub(crate) fn holds(self, bytes: &[u8], sequence: u64) -> bool {
        let mut value = stamp(sequence);
        if bytes.len() != self.size {
            return false;
        }
        if !self.is_whole {
            return bytes[..8] == value.to_le_bytes()
                && bytes[self.size - 8..] == value.to_le_bytes();
        }
        let (words, tail) = bytes.as_chunks();
        let mut wrong = 0;
        for word in words {
            wrong |= u64::from_le_bytes(*word) ^ value;
            value = value.wrapping_add(1);
        }
        wrong == 0 && tail.iter().zip(value.to_le_bytes()).all(|(byte, value)| *byte == value)
    }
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
        for (size, verify) in [(1, false), (13, false), (256, false), (257, false), (257, true)] {
            let (pattern, mut bytes) = (Pattern::new(size, verify), vec![0; size]);
            pattern.fill(&mut bytes, 7);
            assert!(
                pattern.holds(&bytes, 7)
                    && !pattern.holds(&bytes, 8)
                    && !pattern.holds(&bytes[1..], 7)
            );
            for at in 0..size {
                bytes[at] ^= 1;
                let is_covered = verify || size <= 256 || at < 8 || at >= size - 8;
                assert_eq!(pattern.holds(&bytes, 7), !is_covered, "byte {at} of {size}");
                bytes[at] ^= 1;
            }
        }
    }
}

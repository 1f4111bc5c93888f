//! Keeping a reader off the heels of a streaming writer.
//!
//! A reader that has caught up polls the very line that is being written, and the two then trade
//! that line for every message. So a reader that runs dry in a stream rests for a moment, and finds
//! a batch afterwards. Exchanges never rest, and nor do messages too far apart to fill a rest.

use super::layout::LINE;

/// This much, with no reply and no poll that found nothing, is a stream.
const STREAM: u64 = 16 * LINE as u64;

#[derive(Default)]
pub(super) struct Pace {
    streak_start: u64,
    /// Where our own writer was when the ring last ran dry.
    written: u64,
}

impl Pace {
    #[inline(always)]
    pub(super) fn found_nothing(&mut self, read: u64) {
        self.streak_start = read;
    }

    /// Notes that a batch has emptied the ring, and says whether to rest.
    #[inline(always)]
    pub(super) fn ran_dry(&mut self, read: u64, written: u64) -> bool {
        let has_replied = std::mem::replace(&mut self.written, written) != written;
        let is_long = read - self.streak_start >= STREAM;
        if has_replied || is_long {
            self.streak_start = read;
        }
        is_long && !has_replied
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Each poll gives the lines that it read and wrote.
    fn rests(polls: &[(u64, u64)]) -> usize {
        let (mut pace, mut read, mut written) = (Pace::default(), 0, 0);
        let rests = polls.iter().cycle().take(1600).filter(|(lines_read, lines_written)| {
            (read, written) = (read + lines_read * 64, written + lines_written * 64);
            if *lines_read == 0 {
                pace.found_nothing(read);
            }
            *lines_read > 0 && pace.ran_dry(read, written)
        });
        rests.count()
    }

    #[test]
    fn only_an_unbroken_one_way_stream_rests() {
        assert_eq!(rests(&[(16, 0)]), 1600);
        assert_eq!(rests(&[(1, 0)]), 100, "each rest is earned afresh");
        assert_eq!(rests(&[(32, 1)]), 0, "an exchange");
        assert_eq!(rests(&[(8, 0), (0, 0)]), 0, "short bursts");
    }
}

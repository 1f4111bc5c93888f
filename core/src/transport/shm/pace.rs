//! Keeping a reader off the heels of a streaming writer.
//!
//! A reader that has caught up polls the very line that is being written, and the two then trade
//! that line for every message. So a reader that runs dry in a stream rests for a moment, and finds
//! a batch afterwards. Messages too far apart to fill a rest get none. An exchange rests only behind
//! a burst, and for about as long as the peer needs to take the answers.

use super::layout::LINE;

/// This much, with no reply and no poll that found nothing, is a stream. Less would rest a reader
/// sooner, and delay the message that follows a short burst.
const STREAM: u64 = 16 * LINE as u64;

/// Rests double while a stream lasts. They are in cycles of the CPU's counter, which runs at 2 to 4 GHz
/// everywhere, while one spin takes from 10 to 140 cycles: so from under 1 µs to between 4 and 8.
const FIRST_REST: u32 = 2048;
const LONGEST_REST: u32 = 16_384;
/// About what a peer needs to take a line of answers and ask again.
const CYCLES_FOR_A_LINE: u64 = 128;

#[derive(Default)]
pub(super) struct Pace {
    last_rest: u32,
    streak_start: u64,
    /// Where our own writer was when the ring last ran dry.
    written: u64,
}

impl Pace {
    #[inline(always)]
    pub(super) fn found_nothing(&mut self, read: u64) {
        (self.streak_start, self.last_rest) = (read, 0);
    }

    /// Notes that a batch has emptied the ring, and says for how many cycles to rest.
    #[inline(always)]
    pub(super) fn ran_dry(&mut self, read: u64, written: u64, is_in_burst: bool) -> Option<u32> {
        let has_replied = std::mem::replace(&mut self.written, written) != written;
        if has_replied && !is_in_burst {
            self.found_nothing(read);
            return None;
        }
        let streak = read - self.streak_start;
        if streak < STREAM {
            return None;
        }
        self.streak_start = read;
        let is_first = self.last_rest == 0;
        self.last_rest = match has_replied {
            true => (streak / LINE as u64 * CYCLES_FOR_A_LINE).min(LONGEST_REST.into()) as u32,
            false => (2 * self.last_rest).clamp(FIRST_REST, LONGEST_REST),
        };
        // One long message is no stream.
        (is_in_burst || !is_first).then_some(self.last_rest)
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
            *lines_read > 0 && pace.ran_dry(read, written, false).is_some()
        });
        rests.count()
    }

    #[test]
    fn rests_grow_with_a_stream_and_start_afresh_after_it() {
        let mut pace = Pace::default();
        let rests = [1, 2, 3, 4, 5].map(|batches| pace.ran_dry(batches * STREAM, 0, true));
        assert_eq!(rests, [2048, 4096, 8192, 16_384, 16_384].map(Some));
        pace.found_nothing(5 * STREAM);
        assert_eq!(pace.ran_dry(6 * STREAM, 0, true), Some(FIRST_REST));
    }

    #[test]
    fn answered_bursts_earn_rests_by_their_length() {
        let (mut pace, mut read) = (Pace::default(), 0);
        let rests = [10, 10, 50, 1000].map(|lines| {
            read += lines * LINE as u64;
            pace.ran_dry(read, read, true)
        });
        assert_eq!(rests, [None, Some(2560), Some(6400), Some(LONGEST_REST)]);
    }

    #[test]
    fn outside_bursts_only_an_unbroken_one_way_stream_rests() {
        assert_eq!(rests(&[(16, 0)]), 1599);
        assert_eq!(rests(&[(1, 0)]), 99, "each rest is earned afresh");
        assert_eq!(rests(&[(32, 1)]), 0, "an exchange");
        assert_eq!(rests(&[(8, 0), (0, 0)]), 0, "short bursts");
        assert_eq!(rests(&[(32, 0), (0, 0)]), 0, "long messages that the reader keeps up with");
    }
}

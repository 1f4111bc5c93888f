//! Keeping a reader off the heels of a streaming writer.
//!
//! A reader that has caught up polls the very line that is being written, and the two then trade
//! that line for every message. So once a stream is plain, the reader rests for a few polls each
//! time that it runs dry, and finds a batch afterwards. Exchanges and paced messages never rest.

use super::layout::LINE;

/// This much, with no reply and no poll that found nothing, is a stream.
const STREAM: u64 = 16 * LINE as u64;
/// Polls in a rest: about a microsecond.
const REST: u8 = 32;

#[derive(Default)]
pub(super) struct Pace {
    polls_to_skip: u8,
    /// Where the reader and our own writer were when the ring last ran dry.
    read: u64,
    written: u64,
    streak_start: u64,
}

impl Pace {
    #[inline(always)]
    pub(super) fn is_resting(&mut self) -> bool {
        self.polls_to_skip.checked_sub(1).map(|left| self.polls_to_skip = left).is_some()
    }

    #[inline(always)]
    pub(super) fn ran_dry(&mut self, read: u64, written: u64) {
        if read == self.read || written != self.written {
            self.streak_start = read;
        } else if read - self.streak_start >= STREAM {
            self.polls_to_skip = REST;
        }
        (self.read, self.written) = (read, written);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn ever_rests(positions: impl Fn(u64) -> (u64, u64)) -> bool {
        let mut pace = Pace::default();
        (0..1000).map(positions).any(|(read, written)| {
            pace.ran_dry(read * 64, written * 64);
            pace.is_resting()
        })
    }

    #[test]
    fn only_an_unbroken_one_way_stream_rests() {
        assert!(ever_rests(|poll| (poll, 0)));
        assert!(!ever_rests(|poll| (poll, poll)), "an exchange");
        assert!(!ever_rests(|poll| (poll / 2 * 8, 0)), "short bursts");
    }
}

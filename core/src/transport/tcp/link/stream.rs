//! Telling a stream of small messages from lone ones and bursts.
//!
//! A call to the socket costs as much as a thousand small sends, which is more than a turn usually
//! makes. So while a worker does nothing but stream, its turns share a call.

use sidelane_polling::cycles;

/// A stream is so many quick turns in a row, each of which sends.
const TURNS_TO_BEGIN: u8 = 4;
/// The cycles within which a turn is quick, and after which a poll lets go of what is held back: about 100 µs.
const PATIENCE: u64 = 1 << 18;

#[derive(Default)]
pub(super) struct StreamDetector {
    turns: u8,
    /// The outbox's position at the end of the last turn that sent, and the time then.
    committed: (u64, u64),
    /// The same for the last turn that wrote.
    queued: (u64, u64),
}

/// What becomes of the frames that a turn has left in the outbox.
#[derive(Debug, PartialEq)]
pub(super) enum Verdict {
    Hold,
    /// They have waited long enough, but the stream goes on.
    Write,
    /// This is no stream, or no longer.
    Flush,
}

impl StreamDetector {
    #[inline(always)]
    pub(super) fn end(&mut self) {
        self.turns = 0;
    }

    /// A turn has ended with the outbox at these positions.
    #[inline(always)]
    pub(super) fn after_turn(&mut self, committed: u64, queued: u64) -> Verdict {
        if committed != self.committed.0 {
            return self.after_sends(committed, queued, cycles());
        }
        self.end();
        Verdict::Flush
    }

    fn after_sends(&mut self, committed: u64, queued: u64, now: u64) -> Verdict {
        let is_recent = |time: u64| now.wrapping_sub(time) < PATIENCE;
        self.turns = if is_recent(self.committed.1) { self.turns.saturating_add(1) } else { 1 };
        self.committed = (committed, now);
        if queued != self.queued.0 {
            self.queued = (queued, now);
        }
        match self.turns {
            ..TURNS_TO_BEGIN => Verdict::Flush,
            _ if is_recent(self.queued.1) => Verdict::Hold,
            _ => Verdict::Write,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::Verdict::*;
    use super::*;

    /// The verdicts on turns that each send a byte and take so many tenths of the patience.
    fn verdicts(stream: &mut StreamDetector, tenths: &[u64]) -> Vec<Verdict> {
        let (mut committed, mut now) = stream.committed;
        let mut queued = committed;
        let turn = |tenths: &u64| {
            (committed, now) = (committed + 1, now + tenths * PATIENCE / 10);
            let verdict = stream.after_sends(committed, queued, now);
            queued = if verdict == Hold { queued } else { committed };
            verdict
        };
        tenths.iter().map(turn).collect()
    }

    #[test]
    fn only_quick_turns_share_a_call_and_only_for_a_while() {
        let stream = &mut StreamDetector::default();
        assert!(verdicts(stream, &[11; 9]).iter().all(|verdict| *verdict == Flush));
        assert_eq!(
            verdicts(stream, &[4, 4, 4, 4, 4, 4, 4, 11, 4]),
            [Flush, Flush, Hold, Hold, Hold, Write, Hold, Flush, Flush]
        );
    }

    #[test]
    fn a_turn_that_sends_nothing_ends_a_stream() {
        let stream = &mut StreamDetector::default();
        assert_eq!(verdicts(stream, &[0; 4]), [Flush, Flush, Flush, Hold]);
        assert_eq!(stream.after_turn(4, 3), Flush);
        assert_eq!(verdicts(stream, &[0]), [Flush]);
    }
}

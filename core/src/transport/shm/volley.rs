//! Shortening a volley: an exchange in which each side answers one cache line with one.
//!
//! Each hop waits twice for a line: the writer to take it from the peer that polls it, and that peer
//! to fetch it back. So a reader asks for its answer's line as soon as the question is there, and the
//! first wait overlaps its handler. And it does not look for a second question straight after the
//! answer, since that miss would compete with the answer's. Each saves about 5% of a round trip.
//! With longer messages the peer has taken the line back before the answer is ready, which costs as much.

use super::layout::LINE;
use crate::wire::frame::{Frame, KIND_MASK, MESSAGE, WORD};

/// After a poll that found nothing, so many turns may end without a further look. A backlog is
/// therefore taken in batches again by the third.
const TRUSTED_TURNS: u8 = 2;

#[derive(Clone, Copy, Default, PartialEq)]
enum Stage {
    #[default]
    Off,
    /// A brief frame has had a brief answer.
    Answered,
    /// Another like it is being delivered.
    Answering,
}

#[derive(Default)]
pub(super) struct Volley {
    stage: Stage,
    /// Whether the peer's latest frame is a message of one cache line.
    is_brief: bool,
    trusted_turns: u8,
    most_trusted_turns: u8,
}

impl Volley {
    /// Only an endpoint that [polls on](crate::transport::Local::polls_on) may leave a frame to its next turn.
    pub(super) fn new(polls_on: bool) -> Self {
        Self { most_trusted_turns: if polls_on { TRUSTED_TURNS } else { 0 }, ..Self::default() }
    }

    #[inline(always)]
    pub(super) fn on_unlike_frame(&mut self, frame: Frame) {
        self.is_brief = frame.kind & KIND_MASK == MESSAGE && WORD + frame.content_len() <= LINE;
        self.stage = Stage::Off;
    }

    /// A frame like the last has come. Says whether to ask for the answer's line.
    #[inline(always)]
    pub(super) fn on_like_frame(&mut self) -> bool {
        let is_on = self.stage == Stage::Answered;
        self.stage = if is_on { Stage::Answering } else { Stage::Off };
        is_on
    }

    #[inline(always)]
    pub(super) fn on_flush(&mut self, written: u64) {
        self.stage =
            if self.is_brief && written <= LINE as u64 { Stage::Answered } else { Stage::Off };
    }

    #[inline(always)]
    pub(super) fn found_nothing(&mut self) {
        self.trusted_turns = self.most_trusted_turns;
    }

    /// Whether the turn is to end with the frame that was just delivered.
    #[inline(always)]
    pub(super) fn ends_turn(&mut self) -> bool {
        let ends = self.stage == Stage::Answering && self.trusted_turns > 0;
        if ends {
            self.trusted_turns -= 1;
        }
        ends
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn waiting_after(question: usize, answer: u64, polls_on: bool) -> Volley {
        let mut volley = Volley::new(polls_on);
        volley.on_unlike_frame(Frame::new(MESSAGE, 0, question));
        volley.on_flush(answer);
        volley.found_nothing();
        volley
    }

    #[test]
    fn only_a_brief_answer_to_a_brief_question_prepares_the_next() {
        let prepares = |(question, answer)| waiting_after(question, answer, true).on_like_frame();
        assert_eq!([(56, 64), (57, 64), (56, 128)].map(prepares), [true, false, false]);
        let mut unanswered = waiting_after(32, 64, true);
        assert_eq!([(); 2].map(|()| unanswered.on_like_frame()), [true, false]);
    }

    #[test]
    fn a_backlog_is_soon_taken_in_batches_and_a_lone_poll_always_is() {
        let ends = |polls_on| {
            let mut volley = waiting_after(32, 64, polls_on);
            [(); 4].map(|()| {
                let ends = volley.on_like_frame() && volley.ends_turn();
                volley.on_flush(64);
                ends
            })
        };
        assert_eq!([true, false].map(ends), [[true, true, false, false], [false; 4]]);
    }
}

//! Round trips, one at a time on one connection. Each answer begins the next.

use std::ops::ControlFlow;

use sidelane::{Context, Message};

use super::driver::{Driver, Spell, Stint};
use super::lanes::Lanes;
use crate::protocol::{call_payload, send_payload};

pub(super) struct PingPong {
    stint: Stint,
    answered_at: u64,
}

impl PingPong {
    pub(super) fn new(stint: Stint) -> Self {
        Self { stint, answered_at: 0 }
    }

    /// Checks the answer to a send or a call, and begins the next.
    #[inline(always)]
    fn go_on<const IS_CALL: bool>(
        &mut self,
        cx: &mut Context<'_>,
        lanes: &mut Lanes,
        message: &Message<'_>,
    ) {
        let (pattern, Some(lane)) = (lanes.pattern, lanes.all.first_mut()) else { return };
        let mut issued = lane.issued;
        lane.completed = issued;
        if !pattern.holds(message, issued) {
            lanes.errors += 1;
        }
        if issued < self.stint.limit {
            let sent = match IS_CALL {
                true => call_payload(cx, lane.conn, &pattern, issued + 1),
                false => send_payload(cx, lane.conn, &pattern, issued + 1),
            };
            match sent {
                Ok(()) => {
                    issued += 1;
                    lane.issued = issued;
                }
                Err(error) => lanes.refused(cx, error),
            }
        }
        self.time_round_trip(issued);
    }

    /// Called while the next message is on its way, which keeps the clock off the path.
    #[inline(always)]
    fn time_round_trip(&mut self, issued: u64) {
        let now = self.stint.clock.now();
        self.stint.recorder.record(std::mem::replace(&mut self.answered_at, now), now);
        self.stint.note_time(now, issued);
    }
}

impl Driver for PingPong {
    fn begin(&mut self, _: &mut Context<'_>, lanes: &Lanes, spell: Spell) -> sidelane::Result<()> {
        self.answered_at = self.stint.begin(lanes.issued(), spell);
        Ok(())
    }

    #[inline(always)]
    fn turn(&mut self, cx: &mut Context<'_>, lanes: &mut Lanes) -> ControlFlow<(), usize> {
        let lane = &lanes.all[0];
        if lane.completed < lane.issued {
            ControlFlow::Continue(0)
        } else if lane.issued >= self.stint.limit {
            ControlFlow::Break(())
        } else {
            ControlFlow::Continue(usize::from(!lanes.is_blocked && lanes.issue_on(cx, 0)))
        }
    }

    fn on_answer(&mut self, cx: &mut Context<'_>, lanes: &mut Lanes, number: u64) {
        if number + 1 < self.stint.limit {
            lanes.issue_on(cx, 0);
        }
        self.time_round_trip(lanes.all[0].issued);
    }

    #[inline(always)]
    fn on_message(&mut self, cx: &mut Context<'_>, lanes: &mut Lanes, message: &Message<'_>) {
        self.go_on::<false>(cx, lanes, message);
    }

    #[inline(always)]
    fn on_response(&mut self, cx: &mut Context<'_>, lanes: &mut Lanes, message: &Message<'_>) {
        self.go_on::<true>(cx, lanes, message);
    }

    fn cut_short(&mut self, lanes: &Lanes) {
        self.stint.end_after(lanes.issued());
    }
}

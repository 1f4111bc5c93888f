//! A stream in one direction, as fast as it will go. The clock is read once a burst.

use std::ops::ControlFlow;

use sidelane::{Context, Message};

use super::driver::{Driver, Spell, Stint, burst};
use super::lanes::Lanes;
use crate::protocol::{call_payload, send_payload};
use crate::{Op, Workload};

pub(super) struct Stream {
    stint: Stint,
    burst: u64,
    most_in_flight: u64,
    issued: u64,
    completed: u64,
    /// Of those completed, how many the recorder knows of.
    counted: u64,
}

impl Stream {
    pub(super) fn new(stint: Stint, workload: &Workload) -> Self {
        let most_in_flight = workload.most_in_flight().map_or(u64::MAX, |most| most as u64);
        Self {
            stint,
            burst: burst(workload.size) as u64,
            most_in_flight,
            issued: 0,
            completed: 0,
            counted: 0,
        }
    }
}

/// Sends or calls on the only lane until it has sent `until` in all or is full, and returns how far it got.
#[inline(never)]
fn send_burst<const IS_CALL: bool>(cx: &mut Context<'_>, lanes: &mut Lanes, until: u64) -> u64 {
    let (pattern, conn, mut issued) = (lanes.pattern, lanes.all[0].conn, lanes.all[0].issued);
    while issued < until {
        let sent = match IS_CALL {
            true => call_payload(cx, conn, &pattern, issued + 1),
            false => send_payload(cx, conn, &pattern, issued + 1),
        };
        if let Err(error) = sent {
            lanes.refused(cx, error);
            break;
        }
        issued += 1;
    }
    lanes.all[0].issued = issued;
    issued
}

impl Driver for Stream {
    fn begin(&mut self, _: &mut Context<'_>, _: &Lanes, spell: Spell) -> sidelane::Result<()> {
        self.stint.begin(self.issued, spell);
        Ok(())
    }

    #[inline(always)]
    fn turn(&mut self, cx: &mut Context<'_>, lanes: &mut Lanes) -> ControlFlow<(), usize> {
        let (before, is_send) = (self.issued, lanes.terms.op == Op::Send);
        let until = self.stint.limit.min(before + self.burst);
        let is_plain = lanes.all.len() == 1 && !lanes.is_blocked;
        if is_plain && is_send {
            self.issued = send_burst::<false>(cx, lanes, until);
        } else if is_send && !lanes.is_blocked {
            self.issued += lanes.send_in_turn(cx, until - before);
        } else if is_plain && lanes.terms.op == Op::Call {
            let until = until.min(self.completed.saturating_add(self.most_in_flight));
            self.issued = send_burst::<true>(cx, lanes, until);
        } else {
            while self.issued < until && lanes.issue(cx) {
                self.issued += 1;
            }
        }
        if is_send {
            self.completed = self.issued;
        }
        if self.completed > self.counted {
            let now = self.stint.clock.now();
            self.stint.recorder.count(self.completed - self.counted, now);
            self.stint.note_time(now, self.issued);
            self.counted = self.completed;
        }
        if self.completed >= self.stint.limit {
            return ControlFlow::Break(());
        }
        ControlFlow::Continue((self.issued - before) as usize)
    }

    #[inline(always)]
    fn on_answer(&mut self, _: &mut Context<'_>, _: &mut Lanes, _: u64) {
        self.completed += 1;
    }

    #[inline(always)]
    fn on_response(&mut self, cx: &mut Context<'_>, lanes: &mut Lanes, message: &Message<'_>) {
        let [lane] = &mut lanes.all[..] else { return self.on_message(cx, lanes, message) };
        self.completed += 1;
        lane.completed = self.completed;
        if !lanes.pattern.holds(message, self.completed) {
            lanes.errors += 1;
        }
    }

    fn cut_short(&mut self, _: &Lanes) {
        self.stint.end_after(self.issued);
    }

    /// A stream has arrived only when the server says so.
    fn on_tally(&mut self) {
        self.stint.recorder.extend_to(self.stint.clock.now());
    }
}

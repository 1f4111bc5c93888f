//! Round trips in a closed loop, with several connections or several in flight.

use std::ops::ControlFlow;

use sidelane::Context;

use super::driver::{Driver, Spell, Stint};
use super::lanes::Lanes;

const VACANT: u64 = u64::MAX;

pub(super) struct Pipeline {
    stint: Stint,
    /// When each unfinished operation began, by the low bits of its number.
    began_at: Box<[u64]>,
    issued: u64,
    completed: u64,
    most_in_flight: u64,
}

impl Pipeline {
    pub(super) fn new(stint: Stint, most_in_flight: usize) -> Self {
        // With room to spare, since one lane's answer can come after later ones of other lanes.
        let began_at = vec![VACANT; (4 * most_in_flight).next_power_of_two()].into();
        Self { stint, began_at, issued: 0, completed: 0, most_in_flight: most_in_flight as u64 }
    }

    #[inline(always)]
    fn entry(&mut self, number: u64) -> &mut u64 {
        &mut self.began_at[number as usize & (self.began_at.len() - 1)]
    }

    #[inline(always)]
    fn may_issue(&mut self) -> bool {
        self.issued < self.stint.limit.min(self.completed + self.most_in_flight)
            && *self.entry(self.issued) == VACANT
    }

    #[inline(always)]
    fn note_issued(&mut self, now: u64) {
        *self.entry(self.issued) = now;
        self.issued += 1;
    }
}

impl Driver for Pipeline {
    fn begin(&mut self, _: &mut Context<'_>, _: &Lanes, spell: Spell) -> sidelane::Result<()> {
        self.stint.begin(self.issued, spell);
        Ok(())
    }

    #[inline(always)]
    fn turn(&mut self, cx: &mut Context<'_>, lanes: &mut Lanes) -> ControlFlow<(), usize> {
        if self.completed >= self.stint.limit {
            return ControlFlow::Break(());
        }
        let mut work = 0;
        while !lanes.is_blocked && self.may_issue() {
            let now = self.stint.clock.now();
            if !lanes.issue(cx) {
                break;
            }
            self.note_issued(now);
            work += 1;
        }
        ControlFlow::Continue(work)
    }

    #[inline(always)]
    fn on_answer(&mut self, cx: &mut Context<'_>, lanes: &mut Lanes, number: u64) {
        let began_at = std::mem::replace(self.entry(number), VACANT);
        self.completed += 1;
        let has_issued = self.may_issue() && lanes.issue(cx);
        // One reading ends this round trip and begins the next, which is on its way by now.
        let now = self.stint.clock.now();
        if has_issued {
            self.note_issued(now);
        }
        self.stint.recorder.record(began_at, now);
        self.stint.note_time(now, self.issued);
    }

    fn cut_short(&mut self, _: &Lanes) {
        self.stint.end_after(self.issued);
    }
}

//! Round trips or a stream at a fixed rate.

use std::ops::ControlFlow;

use sidelane::{Context, Idle};

use super::driver::{Driver, Spell, WARM_UP_COUNT, WARM_UP_TIME, burst};
use super::lanes::Lanes;
use crate::clock::nanos;
use crate::{Mode, OpenLoop, Workload};

pub(super) struct Paced {
    open_loop: OpenLoop,
    idle: Idle,
    /// The warm-up's rate and count.
    warm_up: (f64, u64),
    is_stream: bool,
    is_unanswered: bool,
    /// The lanes' number for the open loop's message 0.
    first: u64,
}

impl Paced {
    pub(super) fn new(mut open_loop: OpenLoop, workload: &Workload, idle: Idle) -> Self {
        let is_stream = workload.mode == Mode::Stream;
        open_loop.burst =
            burst(workload.size).min(if is_stream { usize::MAX } else { open_loop.burst });
        // At the run's own rate, unless that would leave a connection unused.
        let seconds = WARM_UP_TIME.as_secs_f64();
        let rate = workload.rate.unwrap_or(0.0).max(workload.connections as f64 / seconds);
        let count = ((rate * seconds) as u64).min(WARM_UP_COUNT).max(workload.connections as u64);
        let is_unanswered = workload.is_unanswered();
        Self { open_loop, idle, warm_up: (rate, count), is_stream, is_unanswered, first: 0 }
    }
}

impl Driver for Paced {
    fn begin(&mut self, cx: &mut Context<'_>, lanes: &Lanes, spell: Spell) -> sidelane::Result<()> {
        self.first = lanes.issued();
        match spell {
            Spell::WarmUp => {
                self.open_loop.warm_up(cx, self.idle, self.warm_up, nanos(WARM_UP_TIME))
            }
            Spell::Measured => self.open_loop.start(cx, self.idle),
        }
    }

    #[inline(always)]
    fn turn(&mut self, cx: &mut Context<'_>, lanes: &mut Lanes) -> ControlFlow<(), usize> {
        let mut sent = 0..0;
        let work = self.open_loop.turn(
            #[inline(always)]
            |number| {
                let is_sent = lanes.issue(cx);
                if is_sent {
                    sent = if sent.is_empty() { number } else { sent.start }..number + 1;
                }
                is_sent
            },
        );
        if self.is_unanswered {
            sent.for_each(|number| self.open_loop.complete(number));
        }
        if self.open_loop.is_settled() {
            self.open_loop.silence();
            return ControlFlow::Break(());
        }
        ControlFlow::Continue(work)
    }

    #[inline(always)]
    fn on_answer(&mut self, _: &mut Context<'_>, _: &mut Lanes, number: u64) {
        self.open_loop.complete(number - self.first);
    }

    fn cut_short(&mut self, _: &Lanes) {
        self.open_loop.cut_short();
    }

    fn on_tally(&mut self) {
        if self.is_stream {
            self.open_loop.extend_to_now();
        }
    }
}

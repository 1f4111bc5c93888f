//! What differs between kinds of run: when to begin an operation, and what to time.

use std::ops::ControlFlow;
use std::time::Duration;

use sidelane::{Context, Message};

use super::lanes::Lanes;
use crate::clock::nanos;
use crate::{Clock, Length, Recorder, Workload};

/// The warm-up ends at whichever comes first.
pub(super) const WARM_UP_TIME: Duration = Duration::from_millis(100);
pub(super) const WARM_UP_COUNT: u64 = 100_000;
/// A turn sends at most this many messages or bytes.
const BURST: usize = 256;
const BURST_BYTES: usize = 1 << 20;

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Spell {
    WarmUp,
    Measured,
}

pub(super) trait Driver {
    fn begin(&mut self, cx: &mut Context<'_>, lanes: &Lanes, spell: Spell) -> sidelane::Result<()>;

    /// Gives the work that it did, or breaks once all of the spell has been issued and answered.
    fn turn(&mut self, cx: &mut Context<'_>, lanes: &mut Lanes) -> ControlFlow<(), usize>;

    /// The operation with this number has finished.
    fn on_answer(&mut self, cx: &mut Context<'_>, lanes: &mut Lanes, number: u64);

    #[inline(always)]
    fn on_message(&mut self, cx: &mut Context<'_>, lanes: &mut Lanes, message: &Message<'_>) {
        if let Some(number) = lanes.take_message(message) {
            self.on_answer(cx, lanes, number);
        }
    }

    #[inline(always)]
    fn on_response(&mut self, cx: &mut Context<'_>, lanes: &mut Lanes, message: &Message<'_>) {
        self.on_message(cx, lanes, message);
    }

    /// Begins no more operations.
    fn cut_short(&mut self, lanes: &Lanes);

    /// The server has confirmed the whole spell, or will not be waited for.
    fn on_tally(&mut self) {}
}

pub(super) fn burst(size: usize) -> usize {
    (BURST_BYTES / size.max(1)).clamp(1, BURST)
}

/// The bounds and the recorder of a run that goes as fast as it can.
pub(super) struct Stint {
    length: Length,
    connections: u64,
    pub(super) clock: Clock,
    pub(super) recorder: Recorder,
    /// The spell ends when this many have been issued in all.
    pub(super) limit: u64,
    /// The spell is not ended by time before this many.
    least: u64,
    ends_at: u64,
}

impl Stint {
    pub(super) fn new(workload: &Workload, recorder: Recorder) -> Self {
        let (length, connections) = (workload.length, workload.connections as u64);
        Self { length, connections, clock: Clock::new(), recorder, limit: 0, least: 0, ends_at: 0 }
    }

    /// Returns the time.
    pub(super) fn begin(&mut self, issued: u64, spell: Spell) -> u64 {
        let (count, time) = match self.length {
            Length::Count(count) => (count, Duration::MAX),
            Length::Time(time) => (u64::MAX, time),
        };
        let (least, count, time, now) = match spell {
            Spell::WarmUp => (
                self.connections,
                count.min(WARM_UP_COUNT),
                time.min(WARM_UP_TIME),
                self.clock.now(),
            ),
            Spell::Measured => (1, count, time, self.recorder.start()),
        };
        (self.least, self.limit) = (issued + least, issued.saturating_add(count.max(least)));
        self.ends_at = now.saturating_add(nanos(time));
        now
    }

    #[inline(always)]
    pub(super) fn note_time(&mut self, now: u64, issued: u64) {
        if now >= self.ends_at {
            self.end_after(issued);
        }
    }

    pub(super) fn end_after(&mut self, issued: u64) {
        self.limit = issued.max(self.least);
    }
}

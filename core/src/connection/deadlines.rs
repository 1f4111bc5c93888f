//! All that depends on time. The control thread brings the time, so that a worker reads no clock.

use super::intake::Blocker;
use super::{Connections, Event, Wants};
use crate::CloseReason;
use crate::base::{Standstill, millis};

/// A peer that has taken none of its many answers for this many milliseconds counts as stuck. Less
/// would end a standoff sooner, and fail the calls of a peer that only pauses.
const STUCK_AFTER: u64 = 500;

/// Watches for a peer that takes nothing, and for a message that finds no room in the pool.
#[derive(Default)]
pub(super) struct Stall {
    link: Standstill,
    answers: Standstill,
    pub(super) pool: Standstill,
    /// The messages in both directions, which a drain watches.
    pub(super) traffic: Standstill,
    is_reported: bool,
    /// See [`STUCK_AFTER`].
    pub(super) is_stuck: bool,
}

impl Connections {
    /// Says whether further ticks are needed. Deadlines are judged by `polled`, the time of the tick
    /// before, which gives what arrived during a long pause its chance to be seen.
    pub(crate) fn tick(&mut self, now: u64, polled: u64) -> bool {
        self.polled_at = polled;
        let mut is_needed = false;
        for index in 0..self.slots.len() {
            if self.schedule.dormant[index] {
                is_needed = true;
            } else if self.slots[index].is_live() {
                let is_watched = self.watch_for_stall(index, now)
                    | self.watch_answers(index, now)
                    | self.watch_pool(index, now)
                    | self.watch_close(index)
                    | self.review_room(index)
                    | self.recall_windows(index, now);
                is_needed |= is_watched | self.tick_link(index, now, polled);
                self.schedule.dormant[index] = !is_watched && self.is_dormant(index);
            }
        }
        self.tick_drain(now);
        is_needed || self.drain.is_some()
    }

    /// Whether a tick would find nothing to do until the connection is next heated.
    fn is_dormant(&self, index: usize) -> bool {
        let conn = &self.slots[index];
        let is_in_use = conn.state().is_hot || conn.marks.is_attended() || conn.open_calls() > 0;
        !is_in_use && conn.link.as_ref().is_some_and(|link| link.is_dormant())
    }

    /// Whether the peer has more answers waiting than its allowance, and has stopped taking them.
    pub(crate) fn is_stuck(&self, index: usize) -> bool {
        self.slots[index].details.stall.is_stuck
    }

    /// Whether the peer takes no answers while the pool runs out. A buffer that waited for it then
    /// would keep other connections from theirs.
    pub(crate) fn is_starving_others(&self, index: usize) -> bool {
        self.is_stuck(index) && self.account.is_short()
    }

    fn watch_for_stall(&mut self, index: usize, now: u64) -> bool {
        let (timeout, conn) =
            (millis(self.endpoint.local.settings.stall_timeout), &mut self.slots[index]);
        let Some(link) = conn.link.as_ref().filter(|_| timeout > 0) else { return false };
        let (stall, conn) = (&mut conn.details.stall, conn.id);
        match (stall.link.look(link.backlog(), now), stall.is_reported) {
            (Some(since), false) if self.polled_at.saturating_sub(since) >= timeout => {
                stall.is_reported = true;
                self.endpoint.report(move |board| tracing::warn!(worker = board.name, %conn, "the peer takes no messages"));
                self.events.push_back(Event::Stalled { conn });
            }
            (None, true) => {
                stall.is_reported = false;
                self.events.push_back(Event::Resumed { conn });
            }
            _ => {}
        }
        true
    }

    fn watch_answers(&mut self, index: usize, now: u64) -> bool {
        let (is_swamped, conn) = (self.is_swamped(index), &mut self.slots[index]);
        let departures = is_swamped.then(|| conn.state().queue.departures);
        let since = conn.details.stall.answers.look(departures, now);
        let stood_for = since.map_or(0, |since| self.polled_at.saturating_sub(since));
        conn.details.stall.is_stuck = stood_for >= STUCK_AFTER;
        conn.is_gated |= is_swamped;
        if stood_for > millis(self.endpoint.local.settings.operation_timeout) {
            let why = "the peer took none of its many responses within timeouts.operation";
            self.cut(index, CloseReason::TimedOut(why));
        } else if conn.wants.contains(Wants::QUEUE | Wants::WRITABLE_EVENT)
            && self.is_starving_others(index)
        {
            self.slots[index].wants |= Wants::NOTHING;
        }
        if self.slots[index].marks.is_blocked && self.slots[index].is_in_standoff() {
            self.nudge(index);
        }
        is_swamped
    }

    /// The receive loop acts on a wait that has grown too long, so it gets a look at each tick.
    fn watch_pool(&mut self, index: usize, now: u64) -> bool {
        let conn = &mut self.slots[index];
        let is_waiting = conn.details.blocker == Blocker::PoolForLarge
            && conn.is_receiving()
            && conn.link.as_ref().is_some_and(|link| link.has_frame());
        conn.details.stall.pool.look(is_waiting.then_some(conn.meters.received.count.get()), now);
        if is_waiting {
            self.nudge(index);
        }
        is_waiting
    }

    fn watch_close(&mut self, index: usize) -> bool {
        let deadline = self.slots[index].state().phase.deadline();
        if deadline.is_some_and(|deadline| self.polled_at >= deadline) {
            self.cut(index, CloseReason::TimedOut("the close did not end within timeouts.close"));
        }
        deadline.is_some()
    }

    fn recall_windows(&mut self, index: usize, now: u64) -> bool {
        let conn = &mut self.slots[index];
        let (Some(link), version) = (&mut conn.link, conn.terms.version) else { return false };
        conn.details
            .grants
            .recall_unused(now, |slot, generation| link.recall_memory(slot, generation, version))
    }

    fn tick_link(&mut self, index: usize, now: u64, polled: u64) -> bool {
        let conn = &mut self.slots[index];
        conn.show_levels();
        let Some(link) = &mut conn.link else { return false };
        link.show_levels(&conn.meters);
        if self.pool_waiters.has_any() {
            link.give_way(now, polled);
        }
        let (outcome, is_needed) = (link.tick(now, polled), link.needs_ticks());
        if let Err(reason) = outcome {
            self.on_link_failure(index, reason);
            self.nudge(index);
        }
        is_needed
    }
}

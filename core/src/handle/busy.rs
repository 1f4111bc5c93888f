//! When a driver that is a task stays awake, and takes turns with the other tasks.
//!
//! Asleep, it costs each send a flush and a fresh arming, and its peer a system call to wake it. So a
//! turn that brings a crowd of events begins a **busy spell**, which lasts while events come or tasks
//! use the handle, and for a moment longer. A lone message or call never begins one.
//!
//! On an EPYC, this makes typed calls over TCP from 256 tasks a third faster.

use std::time::{Duration, Instant};

use super::backoff::Backoff;

/// The events of one turn that begin a spell. With fewer, a light load would keep a core busy.
const CROWD: usize = 4;
/// Each event of a spell pays for so much polling in vain, which bounds the CPU time that is wasted.
const EARNED_BY_EVENT: Duration = Duration::from_nanos(500);
/// A few times what it takes to wake a virtual core.
const MOST_EARNED: Duration = Duration::from_micros(150);

#[derive(Default)]
pub(super) struct BusySpell {
    is_on: bool,
    earned: Duration,
    idle_since: Option<Instant>,
    backoff: Backoff,
}

impl BusySpell {
    /// Takes a turn's events, and whether a task has taken the lock since the turn before. Says whether
    /// to stay awake.
    pub(super) fn goes_on(&mut self, events: usize, was_used: bool) -> bool {
        self.goes_on_at(events, was_used, Instant::now)
    }

    fn goes_on_at(&mut self, events: usize, was_used: bool, now: impl Fn() -> Instant) -> bool {
        self.is_on |= events >= CROWD;
        if !self.is_on {
            return false;
        }
        if events > 0 || was_used {
            if let Some(since) = self.idle_since.take() {
                self.earned = self.earned.saturating_sub(now() - since);
                self.backoff.note(true);
            }
            self.earned = MOST_EARNED.min(self.earned + EARNED_BY_EVENT * events as u32);
            return true;
        }
        match self.idle_since {
            None if self.backoff.is_worth_a_try() => self.idle_since = Some(now()),
            None => self.end(),
            Some(since) if now() - since < self.earned => {}
            Some(_) => {
                self.backoff.note(false);
                self.end();
            }
        }
        self.is_on
    }

    fn end(&mut self) {
        (self.is_on, self.earned, self.idle_since) = (false, Duration::ZERO, None);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// For how many idle turns of a microsecond it goes on after one with so many events.
    fn idle_turns_after(events: usize) -> usize {
        let (mut spell, start) = (BusySpell::default(), Instant::now());
        spell.goes_on_at(events, false, || start);
        let goes_on =
            |turn: &u64| spell.goes_on_at(0, false, || start + Duration::from_micros(*turn));
        (0..).take_while(goes_on).count()
    }

    #[test]
    fn only_a_crowd_keeps_it_awake_and_only_for_what_it_has_earned() {
        assert_eq!([1, 3, 4, 100, 100_000].map(idle_turns_after), [0, 0, 2, 50, 150]);
    }
}

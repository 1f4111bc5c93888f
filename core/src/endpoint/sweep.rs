//! Which connections a poll looks at: the hot ones every turn, and the cold ones a few at a time.

use super::Endpoint;
use super::connection::State;
use crate::transport::Link;
use crate::transport::shm::Lookout;

/// This many connections are served every turn however quiet they are.
const ALWAYS_HOT: usize = 4;
/// A further connection goes cold after one to two such spells with nothing to do.
const TURNS_PER_SPELL: u32 = 2048;
/// So many turns in a row with nothing to do are a lull.
const LULL: u32 = 64;
/// Cold connections looked at in a turn of a lull.
const LOOKS_IN_LULL: usize = 32;
/// And after a turn with work, while its answers are on their way, with one more for each frame.
const LOOKS_AFTER_WORK: usize = 2;

#[derive(Default)]
pub(super) struct Sweep {
    /// One for each slot. They are apart from the connections, so that a sweep reads little memory.
    pub(super) lookouts: Vec<Lookout>,
    cursor: usize,
    turns: u32,
    quiet_turns: u32,
}

impl Sweep {
    /// Moves on by up to `most` slots, and stops at the first in which something may have happened.
    #[inline]
    fn next_stirring(&mut self, most: usize) -> Option<usize> {
        let start = if self.cursor < self.lookouts.len() { self.cursor } else { 0 };
        let end = self.lookouts.len().min(start + most);
        let found = self.lookouts[start..end].iter().position(Lookout::is_stirring);
        self.cursor = found.map_or(end, |at| start + at + 1);
        found.map(|at| start + at)
    }
}

impl Endpoint {
    /// Has the connection served every turn.
    #[inline]
    pub(super) fn heat(&mut self, index: usize) {
        let conn = &mut self.conns[index];
        if conn.is_hot || conn.state == State::Vacant {
            return;
        }
        (conn.is_hot, conn.is_active) = (true, true);
        conn.refresh();
        self.hot.push(index);
        self.sweep.lookouts[index].fix(false);
        if std::mem::take(&mut conn.is_armed) {
            conn.link.iter_mut().filter_map(Link::as_shm).for_each(|link| link.disarm());
            self.unarmed.push(index);
        }
    }

    /// Has the connection looked at afresh before the endpoint next sleeps.
    #[inline]
    pub(super) fn nudge(&mut self, index: usize) {
        self.undisturbed = 0;
        let conn = &mut self.conns[index];
        if conn.state != State::Vacant {
            (conn.is_attentive, conn.is_due, conn.is_blocked) = (true, true, false);
            self.heat(index);
        }
    }

    /// Moves connections between the hot list and the cold rest, and frees slots.
    #[inline]
    pub(super) fn rotate(&mut self, work: usize) {
        if !self.vacated.is_empty() {
            self.free_vacated();
        }
        self.sweep.turns = self.sweep.turns.wrapping_add(1);
        if self.sweep.turns.is_multiple_of(TURNS_PER_SPELL) && self.hot.len() > ALWAYS_HOT {
            self.cool(Cooling::Quiet);
        }
        self.sweep.quiet_turns = if work > 0 { 0 } else { LULL.min(self.sweep.quiet_turns + 1) };
        let has_cold = self.conns.len() > self.free.len() + self.hot.len();
        match self.sweep.quiet_turns {
            0 if has_cold => self.sweep_some(LOOKS_AFTER_WORK + work),
            LULL if has_cold => self.sweep_some(LOOKS_IN_LULL),
            // A program that seldom polls must not wait for a lull.
            _ if has_cold && self.hot.is_empty() => self.sweep_some(LOOKS_IN_LULL),
            _ => {}
        }
    }

    #[cold]
    fn free_vacated(&mut self) {
        for list in [&mut self.hot, &mut self.unarmed] {
            list.retain(|index| self.conns[*index].state != State::Vacant);
        }
        self.free.append(&mut self.vacated);
    }

    #[inline(never)]
    fn sweep_some(&mut self, mut looks: usize) {
        while let Some(index) = self.sweep.next_stirring(looks) {
            if self.conns[index].has_work(self.loan_limit) {
                self.heat(index);
            }
            // A closer look costs several.
            looks = looks.saturating_sub(4);
        }
    }

    /// Takes connections off the hot list.
    pub(super) fn cool(&mut self, cooling: Cooling) {
        // A handler that sleeps leaves its connection in the middle of being served.
        let is_midway = cooling == Cooling::All && self.is_polling;
        self.hot.retain(|index| {
            let (conn, lookout) = (&mut self.conns[*index], &mut self.sweep.lookouts[*index]);
            conn.is_hot =
                cooling == Cooling::Quiet && (std::mem::take(&mut conn.is_active) || conn.is_due);
            if !conn.is_hot {
                conn.flush();
                conn.meter(&mut self.timing);
                conn.refresh();
                let needs_closer_look = is_midway || conn.is_attentive || conn.is_due;
                match conn.link.as_mut().and_then(Link::as_shm) {
                    Some(link) if !needs_closer_look => link.aim(lookout),
                    _ => lookout.fix(needs_closer_look),
                }
            }
            conn.is_hot
        });
    }
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Cooling {
    Quiet,
    All,
}

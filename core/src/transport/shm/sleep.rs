//! Deciding when a peer has to be woken.
//!
//! A side that goes to sleep stores a fresh ticket in `SLEEP`, fences, and looks for work once
//! more. A side that publishes anything fences and loads `SLEEP`. The fences make sure that at
//! least one of them sees the other's store. Each ticket is rung for once.
//!
//! A side that only stops looking at a connection stores a ticket that asks for a [knock](super::knocks)
//! alone. The first frame under a ticket of either kind is knocked for.

use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::compiler_fence;

use super::layout::{SLEEP, Words};
use crate::base::unlikely;

/// The owner only spins, so its peer needs no fence.
pub(super) const SPINS: u64 = 0;
/// The owner is awake but may go to sleep. Tickets are above this.
const AWAKE: u64 = 1;
/// Added to the ticket of an owner that does not sleep.
const KNOCK_ONLY: u64 = 1 << 63;

/// The side that sleeps.
pub(super) struct SleepFlag {
    ticket: u64,
    /// What it says while it looks at the connection: `SPINS` or `AWAKE`.
    while_looking: u64,
}

impl SleepFlag {
    pub(super) fn new(ours: &impl Words, may_sleep: bool) -> Self {
        let flag = Self { ticket: AWAKE, while_looking: if may_sleep { AWAKE } else { SPINS } };
        flag.disarm(ours);
        flag
    }

    /// To be followed by a fence and a last look for work. Returns `true` if the peer had been told
    /// that this side only spins, and so may have a store on its way that no fence covers.
    pub(super) fn arm(&mut self, ours: &impl Words) -> bool {
        self.ticket += 1;
        ours.store(SLEEP, self.ticket, Relaxed);
        std::mem::replace(&mut self.while_looking, AWAKE) == SPINS
    }

    /// No fence covers a frame that is on its way, so the owner has to go on looking for a while.
    pub(super) fn ask_to_knock(&mut self, ours: &impl Words) {
        self.ticket += 1;
        ours.store(SLEEP, self.ticket | KNOCK_ONLY, Relaxed);
    }

    pub(super) fn disarm(&self, ours: &impl Words) {
        ours.store(SLEEP, self.while_looking, Relaxed);
    }
}

#[derive(Clone, Copy, Default, PartialEq, Eq)]
enum Burst {
    #[default]
    None,
    Fenced,
    OwesFence,
}

/// Rings for an answer that has yet to be written, so that the peer's core wakes meanwhile.
/// When they come too early, or for nothing, more and more of them are left out.
#[derive(Default)]
struct HeadStart {
    is_given: bool,
    /// Chances since the last was given, and the logarithm of how many to let pass.
    passed: u16,
    misses: u8,
}

impl HeadStart {
    const MOST_MISSES: u8 = 10;

    fn judge(&mut self, was_in_vain: bool) {
        if std::mem::take(&mut self.is_given) {
            self.misses = match was_in_vain {
                true => Self::MOST_MISSES.min(self.misses + 3),
                false => self.misses.saturating_sub(1),
            };
        }
    }

    fn is_due(&mut self) -> bool {
        self.judge(true);
        self.passed += 1;
        let is_due = self.passed >= 1 << self.misses;
        if is_due {
            self.passed = 0;
        }
        is_due
    }
}

/// The side that wakes. Its methods say whether to ring now.
#[derive(Default)]
pub(super) struct SleepWatch {
    rung: u64,
    knocked: u64,
    burst: Burst,
    head_start: HeadStart,
}

impl SleepWatch {
    /// Whether the peer finds what was just published with no help.
    #[inline(always)]
    pub(super) fn is_spinning(theirs: &impl Words) -> bool {
        compiler_fence(SeqCst);
        theirs.load(SLEEP, Relaxed) == SPINS
    }

    /// Only the first store of a burst pays for a fence. The rest still find a peer that is already
    /// asleep, and [the burst's end](Self::end_burst) finds one that was just dropping off.
    #[inline(always)]
    pub(super) fn published<W: Words>(&mut self, theirs: &W) -> bool {
        if Self::is_spinning(theirs) {
            return false;
        }
        unlikely();
        self.published_to_sleeper(theirs)
    }

    /// Whether to knock for a frame that was just published.
    pub(super) fn must_knock(&mut self, theirs: &impl Words) -> bool {
        let ticket = theirs.load(SLEEP, Relaxed);
        ticket > AWAKE && std::mem::replace(&mut self.knocked, ticket) != ticket
    }

    pub(super) fn published_to_sleeper<W: Words>(&mut self, theirs: &W) -> bool {
        if self.burst == Burst::None {
            self.burst = Burst::Fenced;
            W::fence();
        } else {
            self.burst = Burst::OwesFence;
        }
        let must_ring = self.has_new_ticket(theirs);
        self.head_start.judge(must_ring);
        must_ring
    }

    /// A message has woken this side, and may be answered soon.
    pub(super) fn expects_to_answer(&mut self, theirs: &impl Words) -> bool {
        self.head_start.is_given = self.head_start.is_due() && self.has_new_ticket(theirs);
        self.head_start.is_given
    }

    /// Says whether [`published_burst`](Self::published_burst) is due.
    #[inline(always)]
    pub(super) fn end_burst(&mut self) -> bool {
        self.burst != Burst::None && std::mem::take(&mut self.burst) == Burst::OwesFence
    }

    pub(super) fn published_burst<W: Words>(&mut self, theirs: &W) -> bool {
        W::fence();
        self.has_new_ticket(theirs)
    }

    fn has_new_ticket(&mut self, theirs: &impl Words) -> bool {
        let ticket = theirs.load(SLEEP, Relaxed);
        (AWAKE + 1..KNOCK_ONLY).contains(&ticket)
            && std::mem::replace(&mut self.rung, ticket) != ticket
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn given(head_start: &mut HeadStart, chances: usize, are_in_vain: bool) -> usize {
        let give = |_: &usize| {
            head_start.is_given = head_start.is_due();
            let was_given = head_start.is_given;
            head_start.judge(are_in_vain);
            was_given
        };
        (0..chances).filter(give).count()
    }

    #[test]
    fn head_starts_grow_rare_while_they_are_in_vain_and_come_back_afterwards() {
        let mut head_start = HeadStart::default();
        assert_eq!(given(&mut head_start, 100, false), 100);
        assert!(given(&mut head_start, 10_000, true) < 15);
        given(&mut head_start, 2048, false);
        assert_eq!(given(&mut head_start, 100, false), 100);
    }
}

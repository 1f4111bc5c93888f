//! Deciding when a peer has to be woken.
//!
//! A side that goes to sleep stores a fresh ticket in `SLEEP`, fences, and looks for work once
//! more. A side that publishes anything fences and loads `SLEEP`. The fences make sure that at
//! least one of them sees the other's store. Each ticket is rung for once.

use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::compiler_fence;

use super::layout::{SLEEP, Words};
use crate::transport::unlikely;

/// The owner only spins, so its peer needs no fence.
const SPINS: u64 = 0;
/// The owner is awake but may go to sleep. Tickets are above this.
const AWAKE: u64 = 1;

/// The side that sleeps.
pub(super) struct Sleeper {
    ticket: u64,
}

impl Sleeper {
    pub(super) fn new(ours: &impl Words, may_sleep: bool) -> Self {
        let ticket = if may_sleep { AWAKE } else { SPINS };
        ours.store(SLEEP, ticket, Relaxed);
        Self { ticket }
    }

    /// To be followed by a fence and a last look for work. Returns `true` if the peer had been told
    /// that this side only spins, and so may have a store on its way that no fence covers.
    pub(super) fn arm(&mut self, ours: &impl Words) -> bool {
        let was_spinning = self.ticket == SPINS;
        self.ticket = self.ticket.max(AWAKE) + 1;
        ours.store(SLEEP, self.ticket, Relaxed);
        was_spinning
    }

    /// Only after [`arm`](Self::arm).
    pub(super) fn disarm(&self, ours: &impl Words) {
        ours.store(SLEEP, AWAKE, Relaxed);
    }
}

#[derive(Clone, Copy, Default, PartialEq, Eq)]
enum Burst {
    #[default]
    None,
    Fenced,
    OwesFence,
}

/// The side that wakes. Its methods say whether to ring now.
#[derive(Default)]
pub(super) struct Ringer {
    rung: u64,
    burst: Burst,
}

impl Ringer {
    /// Only the first store of a burst pays for a fence. The rest still find a peer that is already
    /// asleep, and [`flush`](Self::flush) finds one that was just dropping off.
    #[inline(always)]
    pub(super) fn published<W: Words>(&mut self, theirs: &W) -> bool {
        compiler_fence(SeqCst);
        if theirs.load(SLEEP, Relaxed) == SPINS {
            return false;
        }
        unlikely();
        self.published_to_sleeper(theirs)
    }

    fn published_to_sleeper<W: Words>(&mut self, theirs: &W) -> bool {
        if self.burst == Burst::None {
            self.burst = Burst::Fenced;
            W::fence();
        } else {
            self.burst = Burst::OwesFence;
        }
        self.has_new_ticket(theirs)
    }

    #[inline(always)]
    pub(super) fn flush<W: Words>(&mut self, theirs: &W) -> bool {
        if self.burst == Burst::None || std::mem::take(&mut self.burst) == Burst::Fenced {
            return false;
        }
        W::fence();
        self.has_new_ticket(theirs)
    }

    fn has_new_ticket(&mut self, theirs: &impl Words) -> bool {
        let ticket = theirs.load(SLEEP, Relaxed);
        ticket > AWAKE && std::mem::replace(&mut self.rung, ticket) != ticket
    }
}

//! The results of calls, operations and transfers, from their start until a future takes them.

use std::task::Waker;

use slab::Slab;

use super::state::State;
use super::trays::Settled;
use crate::{CallError, KeptMessage, Outcome, Result};

pub(super) enum Ended {
    /// A scattered transfer has no outcome but its success.
    OneSided(Result<Option<Outcome>>),
    Call(Result<KeptMessage, CallError>),
}

pub(super) enum Slot {
    Awaited(Option<Waker>),
    /// The result goes to the tray with this index.
    ForTray(usize),
    /// Nobody waits for it. All that was begun ends exactly once, and its token is kept until then.
    Abandoned,
    Ended(Ended),
}

/// By token. Tokens count from 1, since 0 is the [upkeep's](super::state::UPKEEP).
#[derive(Default)]
pub(super) struct Results(Slab<Slot>);

impl Results {
    #[inline]
    pub(super) fn next_token(&self) -> u64 {
        self.0.vacant_key() as u64 + 1
    }

    /// Under the [next token](Self::next_token).
    #[inline]
    pub(super) fn insert(&mut self, slot: Slot) {
        self.0.insert(slot);
    }

    #[inline]
    pub(super) fn slot(&mut self, token: u64) -> &mut Slot {
        &mut self.0[token as usize - 1]
    }

    /// Gives the result and frees its token, if it has come.
    #[inline(always)]
    pub(super) fn take(&mut self, token: u64) -> Option<Ended> {
        let Slot::Ended(_) = self.slot(token) else { return None };
        let Slot::Ended(ended) = self.0.remove(token as usize - 1) else { unreachable!() };
        Some(ended)
    }

    /// Gives what was in its slot, for the caller to drop once it has let go of the lock.
    pub(super) fn abandon(&mut self, token: u64) -> Slot {
        match self.slot(token) {
            Slot::Ended(_) => self.0.remove(token as usize - 1),
            slot => std::mem::replace(slot, Slot::Abandoned),
        }
    }
}

impl State {
    /// A result that nobody waits for any more is never made.
    #[inline(always)]
    pub(super) fn end(&mut self, token: u64, result: impl FnOnce() -> Ended) {
        match self.results.slot(token) {
            Slot::Awaited(waker) => {
                self.lines.wake_outside(waker.take());
                *self.results.slot(token) = Slot::Ended(result());
            }
            Slot::ForTray(index) => {
                let index = *index;
                self.results.0.remove(token as usize - 1);
                self.settle_tray(index, Settled::Ended(result()));
            }
            Slot::Abandoned => drop(self.results.0.remove(token as usize - 1)),
            Slot::Ended(_) => unreachable!("everything ends once"),
        }
    }

    /// The endpoint has gone, so no further result will come.
    pub(super) fn give_up_on_results(&mut self) {
        let mut trays = Vec::new();
        for (_, slot) in &mut self.results.0 {
            match *slot {
                Slot::Awaited(ref mut waker) => self.lines.wake_outside(waker.take()),
                Slot::ForTray(index) => {
                    *slot = Slot::Abandoned;
                    trays.push(index);
                }
                _ => {}
            }
        }
        trays.into_iter().for_each(|index| self.settle_tray(index, Settled::Lost));
    }
}

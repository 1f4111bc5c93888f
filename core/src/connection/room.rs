//! Waiting for room: who was refused what, and telling them when it is there.
//!
//! What the connection itself can end, by its peer's reading, is found when it is tended. What waits
//! for the pool stands in one line, of which a buffer's return wakes only as many as fit. An
//! allowance that has grown since others let go is noticed at the next tick.

use std::cmp::Reverse;
use std::collections::BinaryHeap;

use smallvec::SmallVec;

use super::intake::Blocker;
use super::schedule::Attention;
use super::{Connection, Connections, Event};
use crate::Error;
use crate::memory::{Account, Claim, Holding, Shortage, Source, Urgency};

bitflags::bitflags! {
    /// What the application was refused, and which events it is owed for that.
    #[derive(Clone, Copy, Default, PartialEq, Eq)]
    pub(crate) struct Wants: u16 {
        const FRAME = 1;
        const LOAN = 1 << 1;
        const OPERATION = 1 << 2;
        const CALL = 1 << 3;
        const TRANSFER = 1 << 4;
        /// Room among the responses that wait.
        const QUEUE = 1 << 5;
        /// Its turn in the line for the pool.
        const POOL = 1 << 6;
        /// The wait is over, so report room.
        const NOTHING = 1 << 7;

        const WRITABLE_EVENT = 1 << 8;
        const POOL_READY_EVENT = 1 << 9;
        /// In place of an event, the layer of calls is told.
        const CALLS_TURN = 1 << 10;
    }
}

/// The room that a message waits for.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Need {
    Frame,
    /// That, and the allowance for a large message.
    Loan(Claim),
    /// Its turn in the line for the pool.
    Pool,
    /// Word from the peer, or the close.
    Credit,
}

/// Why a layer's message was not taken.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Declined {
    Until(Need),
    /// The connection cannot carry it.
    ForGood,
}

/// Why a message was not taken.
pub(crate) enum Obstacle {
    /// The link is full, or has others waiting for it.
    Link,
    Account(Claim, Shortage),
    /// No wait would help.
    Fatal(Error),
}

#[derive(Default)]
pub(super) struct PoolWaiters {
    /// The application is owed a `PoolReady` event for an allocation of its own.
    has_application: bool,
    /// Length, ticket and slot: the smallest first, since the account refuses all that are larger
    /// too. An entry is stale unless its connection still has that ticket.
    line: BinaryHeap<Reverse<(usize, u64, usize)>>,
    last_ticket: u64,
}

impl PoolWaiters {
    pub(super) fn has_any(&self) -> bool {
        self.has_application || !self.line.is_empty()
    }
}

/// What one connection waits for in the line for the pool.
#[derive(Default)]
pub(super) struct Awaited {
    /// The shortest of each source and urgency, since those decide how much must be free too.
    claims: SmallVec<[Claim; 4]>,
    ticket: u64,
}

impl Awaited {
    /// Says whether it is now the shortest of all.
    fn add(&mut self, claim: Claim) -> bool {
        let is_shortest = self.claims.iter().all(|other| claim.len < other.len);
        match self
            .claims
            .iter_mut()
            .find(|other| (other.source, other.urgency) == (claim.source, claim.urgency))
        {
            Some(other) => other.len = other.len.min(claim.len),
            None => self.claims.push(claim),
        }
        is_shortest
    }
}

/// A response of this length that would wait in the pool.
pub(super) fn response_claim(len: usize) -> Claim {
    Claim::new(Holding::Queued, len, Source::FreeSpace).with(Urgency::Promised)
}

impl Connection {
    /// Notes that a `Writable` event is owed.
    #[cold]
    pub(crate) fn refuse(&mut self, wanted: Wants) -> Error {
        self.want(wanted | Wants::WRITABLE_EVENT);
        Error::Full
    }

    pub(super) fn want(&mut self, wanted: Wants) {
        self.meters.refusals.add(1);
        self.wants |= wanted;
        self.marks.attend(Attention::Chores);
    }

    /// Whether one more large message may be lent, as far as the allowance goes.
    #[inline(always)]
    pub(super) fn check_loan(&self, account: &Account, claim: Claim) -> Result<(), Shortage> {
        account.check_allowance(&self.holdings, claim).or_else(|shortage| {
            match self.link.as_ref().is_some_and(|link| link.backlog().is_none()) {
                true => {
                    account.check_allowance(&self.holdings, Claim { is_keeping_up: true, ..claim })
                }
                false => Err(shortage),
            }
        })
    }

    /// Whether the pool would take any claim that it waits with, after `promised` bytes for others.
    fn has_room_in_pool(&self, account: &Account, promised: usize) -> bool {
        let mut claims = self.details.awaited.claims.iter();
        claims.any(|claim| {
            account.leaves_reserve(&self.holdings, Claim { len: promised + claim.len, ..*claim })
        })
    }

    /// Whether a frame would be taken now.
    pub(crate) fn has_room(&mut self) -> bool {
        self.state().queue.is_empty() && self.link.as_mut().is_some_and(|link| link.has_room())
    }

    pub(super) fn has_room_for(&mut self, account: &Account, need: Need) -> bool {
        self.state().queue.is_empty() && self.link_has_room_for(account, need)
    }

    pub(super) fn link_has_room_for(&mut self, account: &Account, need: Need) -> bool {
        let Some(link) = &mut self.link else { return false };
        match need {
            Need::Frame => link.has_room(),
            Need::Loan(claim) => link.can_lend() && self.check_loan(account, claim).is_ok(),
            Need::Pool | Need::Credit => false,
        }
    }
}

impl Connections {
    /// Whether its peer has messages unread, while only a few more of this length would fit.
    #[inline]
    pub(crate) fn lags_in_a_crowded_pool(&self, index: usize, len: usize) -> bool {
        let conn = &self.slots[index];
        len > conn.terms.small_message
            && self.account.is_crowded_for(&conn.holdings, len)
            && conn.link.as_ref().is_some_and(|link| link.backlog().is_some())
    }

    #[cold]
    pub(crate) fn refuse_alloc(&mut self) -> Error {
        self.pool_waiters.has_application = true;
        self.endpoint.board.meters.pool_refusals.add(1);
        Error::PoolEmpty
    }

    /// Sees to it that the connection is looked at when the account may answer otherwise.
    #[cold]
    pub(crate) fn await_account(&mut self, index: usize, claim: Claim, shortage: Shortage) {
        if shortage != Shortage::Own {
            self.endpoint.start_ticks();
        }
        let awaited = &mut self.slots[index].details.awaited;
        if shortage != Shortage::Pool || !awaited.add(claim) {
            return;
        }
        let PoolWaiters { line, last_ticket, .. } = &mut self.pool_waiters;
        *last_ticket += 1;
        awaited.ticket = *last_ticket;
        if line.len() > 2 * self.slots.len() {
            line.retain(|&Reverse((_, ticket, index))| {
                self.slots[index].details.awaited.ticket == ticket
            });
        }
        line.push(Reverse((claim.len, *last_ticket, index)));
        self.account.pool.await_return();
    }

    /// Acts on kept messages and buffers that any thread has dropped.
    pub(crate) fn take_returns(&mut self) {
        for word in 0..self.slots.len().div_ceil(64) {
            let mut released = self.account.totals.take_released(word);
            while released != 0 {
                self.nudge(word * 64 + released.trailing_zeros() as usize);
                released &= released - 1;
            }
        }
        if self.account.pool.take_recovery() {
            self.on_pool_recovery();
        }
    }

    fn on_pool_recovery(&mut self) {
        if std::mem::take(&mut self.pool_waiters.has_application) {
            self.events.push_back(Event::PoolReady);
        }
        // This merges what has come back, so that only a further return counts as a recovery.
        self.account.pool.free_bytes();
        let mut promised = 0;
        while let Some(&Reverse((len, ticket, index))) = self.pool_waiters.line.peek() {
            if self.slots[index].details.awaited.ticket == ticket {
                if !self.slots[index].has_room_in_pool(&self.account, promised) {
                    return self.account.pool.await_return();
                }
                promised += len;
                self.end_wait_for_pool(index);
            }
            self.pool_waiters.line.pop();
        }
    }

    fn end_wait_for_pool(&mut self, index: usize) {
        let conn = &mut self.slots[index];
        conn.details.awaited = Awaited::default();
        if conn.wants.contains(Wants::POOL) {
            conn.wants |= Wants::NOTHING;
        }
        self.nudge(index);
    }

    /// At a tick: has the connection tended if the account now gives what it waits for. Says
    /// whether it waits on the account still.
    pub(super) fn review_room(&mut self, index: usize) -> bool {
        let conn = &mut self.slots[index];
        let is_waiting = !conn.details.awaited.claims.is_empty()
            || conn.marks.is_blocked && conn.details.blocker != Blocker::Elsewhere
            || conn.wants.intersects(Wants::LOAN | Wants::QUEUE)
            || conn.owes_layer()
            || !conn.state().queue.is_empty();
        if conn.has_room_in_pool(&self.account, 0) {
            self.end_wait_for_pool(index);
        } else if is_waiting && self.has_work(index) {
            self.nudge(index);
        }
        is_waiting
    }

    /// Sends for a stream or a relay, so a refusal is followed by the host's
    /// [`on_room_for_calls`](super::Host::on_room_for_calls), and by no `Writable` event.
    pub(crate) fn on_behalf_of_calls<T>(
        &mut self,
        index: usize,
        send: impl FnOnce(&mut Self) -> T,
    ) -> T {
        let owed = self.slots[index].wants & Wants::WRITABLE_EVENT;
        self.slots[index].wants -= owed;
        let (outcome, wants) = (send(self), &mut self.slots[index].wants);
        if wants.contains(Wants::WRITABLE_EVENT) {
            *wants = (*wants - Wants::WRITABLE_EVENT) | Wants::CALLS_TURN;
        }
        *wants |= owed;
        outcome
    }

    /// Gives the events that are owed, if there is room or there will never be. Says whether the layer
    /// of calls is to be told.
    pub(super) fn report_room(&mut self, index: usize) -> bool {
        let conn = &self.slots[index];
        // Its `Closed` event would wait behind messages that wait for the application.
        let is_held_up = conn.state().is_paused || conn.marks.is_blocked;
        if is_held_up && !conn.is_usable() || self.has_wanted_room(index) {
            let conn = &mut self.slots[index];
            let wants = std::mem::take(&mut conn.wants);
            self.events.extend(wants.contains(Wants::POOL_READY_EVENT).then_some(Event::PoolReady));
            let writable = Event::Writable { conn: conn.id };
            self.events.extend(wants.contains(Wants::WRITABLE_EVENT).then_some(writable));
            return wants.contains(Wants::CALLS_TURN);
        }
        false
    }

    pub(super) fn has_wanted_room(&mut self, index: usize) -> bool {
        let (conn, account) = (&mut self.slots[index], &self.account);
        let is_clear = conn.link.is_some() && conn.state().queue.is_empty();
        conn.is_usable()
            && conn.wants.iter().any(|wanted| match wanted {
                Wants::NOTHING => true,
                Wants::QUEUE => account.check_allowance(&conn.holdings, response_claim(0)).is_ok(),
                _ if !is_clear => false,
                Wants::FRAME => conn.has_room(),
                Wants::LOAN => conn
                    .details
                    .wanted_loan
                    .is_some_and(|claim| conn.has_room_for(account, Need::Loan(claim))),
                Wants::OPERATION => conn.link.as_ref().is_some_and(|link| link.can_start()),
                Wants::CALL => conn.open_calls() < self.endpoint.local.settings.calls,
                Wants::TRANSFER => conn.details.transfers_left > 0,
                _ => false,
            })
    }
}

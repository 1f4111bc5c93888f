//! Whether a connection's next message may come in.
//!
//! The application may keep any message that it is given, and must be able to answer any request.
//! So a message waits in its link while the account would refuse a copy of it, and a request waits
//! while the peer has too many answers to take.

use std::time::Duration;

use super::room::response_claim;
use super::{Connection, Connections};
use crate::memory::{Claim, Holding, LEAST_CHARGE, Shortage, Source, Urgency};
use crate::wire::frame::Incoming;
use crate::wire::tag::{Tag, kind};

/// With this many answers waiting, no request comes in, whatever the peer owes us. It is four times
/// the default `connection.calls`, and about 2 MiB of heap.
const MAX_ANSWERS: usize = 1 << 14;

/// What a blocked connection's next frame waits for.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Blocker {
    /// The application has to drop messages, or others have to let go.
    Allowance(Claim),
    /// A small message waits for its turn in the line for the pool.
    Pool,
    /// A large one does, which it may for no longer than `timeouts.operation`.
    PoolForLarge,
    /// The peer has to take some answers.
    Answers,
    /// The transport will say when it has come.
    Elsewhere,
}

/// What becomes of a small message on a gated connection.
pub(super) enum Intake {
    /// The gate is open again, for this one and those behind it.
    Ungated,
    ThisOne,
    /// It is a request that cannot be kept, in a standoff.
    Shed(Tag),
    Blocked,
}

impl Connection {
    fn is_a_caller(&self) -> bool {
        self.open_calls() > 0 || self.details.layers.has_given_up
    }

    fn has_unread_response(&self) -> bool {
        let is_unread = |then| self.link.as_ref().is_some_and(|link| link.backlog() == Some(then));
        self.details.unread_response.is_some_and(is_unread) && self.is_usable()
    }

    /// Whether the peer takes no answers, and may be waiting for this side to read first.
    pub(super) fn is_in_standoff(&self) -> bool {
        self.details.stall.is_stuck
            && self.is_a_caller()
            && self.state().queue.answers < MAX_ANSWERS
    }

    /// Whether a message that the account refuses is failed unread, to get at what is behind it.
    pub(super) fn sheds(&self, tag: Tag) -> bool {
        tag.is_request() && self.is_in_standoff()
    }
}

impl Connections {
    fn copy_claim(&self, index: usize) -> Claim {
        let conn = &self.slots[index];
        Claim::incoming(Holding::Copied, conn.terms.max_copied, conn.is_lost())
    }

    /// A connection with no kept copy may always keep one message, which goes on the heap if the pool is empty.
    fn check_copy(&self, index: usize) -> Result<(), Shortage> {
        let holdings = &self.slots[index].holdings;
        match holdings.bytes(Holding::Copied) {
            0 => Ok(()),
            _ => self.account.admit(holdings, self.copy_claim(index)),
        }
    }

    /// Call it when the connection has been charged for a copy or an answer.
    #[inline]
    pub(super) fn gate_if_needed(&mut self, index: usize) {
        if self.check_copy(index).is_err() || self.is_swamped(index) {
            self.gate(index);
        }
    }

    /// Has each further message looked at by itself, even in a run that is being delivered.
    #[inline]
    fn gate(&mut self, index: usize) {
        (self.slots[index].is_gated, self.run_limit) = (true, 0);
    }

    /// Whether the connection's small messages may have to wait for those that are kept.
    pub(crate) fn is_gated(&self, index: usize) -> bool {
        self.slots[index].is_gated
    }

    /// Whether more answers wait for the peer than its allowance.
    #[inline]
    pub(super) fn is_swamped(&self, index: usize) -> bool {
        self.has_answers_above(index, Urgency::Normal)
    }

    #[inline]
    fn has_answers_above(&self, index: usize, urgency: Urgency) -> bool {
        let conn = &self.slots[index];
        let (queue, claim) = (&conn.state().queue, response_claim(0).with(urgency));
        queue.answers > 0
            && conn.is_usable()
            && (queue.answers >= MAX_ANSWERS
                || conn.holdings.bytes(Holding::Queued) + queue.bare_answers * LEAST_CHARGE
                    > self.account.allowance(&conn.holdings, claim))
    }

    /// Two sides that each left the other's requests unread would wait for ever. So one that has
    /// made calls reads on as far as the account takes its responses, and beyond that in a standoff.
    fn takes_requests(&self, index: usize) -> bool {
        let conn = &self.slots[index];
        !self.is_swamped(index) && !conn.has_unread_response()
            || conn.is_a_caller() && !self.has_answers_above(index, Urgency::Promised)
            || conn.is_in_standoff()
    }

    /// A response has just been sent. If no further large one could be, the peer's calls wait until
    /// it shows that it reads. So a frozen caller does not have a second allowance queued for it.
    #[inline]
    pub(super) fn note_response(&mut self, index: usize) {
        let (conn, next) =
            (&mut self.slots[index], Claim::new(Holding::Lent, 0, Source::FreeSpace));
        if self.account.check_allowance(&conn.holdings, next) == Err(Shortage::Shared) {
            conn.details.unread_response = conn.link.as_ref().and_then(|link| link.backlog());
            self.gate(index);
            self.endpoint.start_ticks();
        }
    }

    /// Says whether the frame is a request that has to wait.
    pub(super) fn holds_request(&mut self, index: usize, incoming: Incoming<'_>) -> bool {
        let is_held = Tag::of(incoming).is_some_and(Tag::is_request) && !self.takes_requests(index);
        if is_held {
            self.slots[index].details.blocker = Blocker::Answers;
        }
        is_held
    }

    pub(super) fn admit_small(&mut self, index: usize, incoming: Incoming<'_>) -> Intake {
        if self.holds_request(index, incoming) {
            return Intake::Blocked;
        }
        let copy = self.check_copy(index).or_else(|_| {
            self.slots[index].holdings.await_release();
            self.check_copy(index)
        });
        let tag = Tag::of(incoming);
        if let Some(request) = tag.filter(|tag| copy.is_err() && self.slots[index].sheds(*tag)) {
            return Intake::Shed(request);
        }
        let can_be_kept = tag.is_none_or(|tag| {
            tag.is_request()
                || tag.is_item()
                || matches!(tag.kind, kind::RESPONSE | kind::PUBLISHED)
        });
        match copy {
            Err(shortage) if can_be_kept => {
                self.block_on(index, self.copy_claim(index), shortage);
                Intake::Blocked
            }
            Ok(()) if !self.is_swamped(index) && !self.slots[index].has_unread_response() => {
                self.slots[index].is_gated = false;
                Intake::Ungated
            }
            _ => Intake::ThisOne,
        }
    }

    pub(super) fn block_on(&mut self, index: usize, claim: Claim, shortage: Shortage) {
        let conn = &mut self.slots[index];
        conn.holdings.await_release();
        conn.details.blocker = match (shortage, claim.holding) {
            (Shortage::Pool, Holding::Fetched) => Blocker::PoolForLarge,
            (Shortage::Pool, _) => Blocker::Pool,
            _ => Blocker::Allowance(claim),
        };
        self.await_account(index, claim, shortage);
    }

    /// Whether what blocked the connection has passed without a nudge.
    pub(super) fn is_unblocked(&self, index: usize) -> bool {
        let conn = &self.slots[index];
        match conn.details.blocker {
            Blocker::Allowance(claim) => {
                self.account.check_allowance(&conn.holdings, claim).is_ok()
            }
            Blocker::Answers => self.takes_requests(index),
            Blocker::Pool => conn.holdings.bytes(Holding::Copied) == 0,
            Blocker::PoolForLarge | Blocker::Elsewhere => false,
        }
    }

    /// How long the connection's next message has waited for the pool, as of the last tick.
    pub(super) fn waited_for_pool(&self, index: usize) -> Duration {
        let conn = &self.slots[index];
        let since = conn.details.stall.pool.since(conn.meters.received.count.get());
        Duration::from_millis(since.map_or(0, |since| self.polled_at.saturating_sub(since)))
    }
}

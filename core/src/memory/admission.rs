//! The one rule by which a connection gets more of the pool. `docs/pool.md` explains it to users.
//!
//! 1. It holds no more than its **allowance** in that way. The allowance shrinks as others hold more.
//! 2. The message leaves the **reserve** free, or fits in the connection's own part of the reserve.

use super::{Account, Holding, Holdings};
use crate::config::Settings;

/// A small buffer is charged as at least this, which is the pool's size for each that it can hold.
pub(crate) const LEAST_CHARGE: usize = 1 << 10;

/// The reserve is this part of the pool: by default, one small message for each of
/// `limits.connections`.
const RESERVE_DIVISOR: usize = 8;
/// An allowance is at most this part of the pool.
pub(super) const ALLOWANCE_DIVISOR: usize = 4;
/// An allowance falls with this power of the room that is left. A frozen peer never gives back what
/// it has, so with a power of 1, as in a switch, a dozen in a row would leave nothing. With 5, the
/// default pool outlasts 32 that are each sent 1 MiB at a time, and thousands with small messages.
const STEEPNESS: i32 = 5;
/// A receiver may keep this many messages while it waits for the next, however full the pool is.
const WORKING_SET: usize = 3;
/// What can wait leaves room for this many of its size.
const ROOM_FOR_OTHERS: usize = 3;

pub(crate) struct Limits {
    pub(super) pool_size: usize,
    /// `connection.loan_bytes`, which takes the place of the allowance.
    pub(crate) fixed_allowance: Option<usize>,
    /// Each connection's own part of the reserve.
    guaranteed: usize,
    /// No allowance is lower.
    least_allowance: usize,
}

impl Limits {
    pub(super) fn new(settings: &Settings, pool_size: usize) -> Self {
        let part = pool_size / RESERVE_DIVISOR / settings.connections;
        let guaranteed = part.max(settings.small_message).max(LEAST_CHARGE);
        let least_allowance = settings.loan_bytes.unwrap_or(guaranteed);
        Self { pool_size, fixed_allowance: settings.loan_bytes, guaranteed, least_allowance }
    }
}

/// Where a message's memory is to come from.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Source {
    FreeSpace,
    /// The application hands a buffer over.
    Application,
    /// Some connection is charged for the buffer already.
    Charged,
}

/// What a refusal would cost.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Urgency {
    /// Only time, so it leaves room for more urgent ones.
    CanWait,
    Normal,
    /// It was promised before its size was known, so a low `connection.loan_bytes` does not refuse it.
    Promised,
    /// It is among the last of a peer that has gone, and the report of that waits behind it.
    Last,
}

/// A message that a connection would hold.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Claim {
    pub(crate) holding: Holding,
    pub(crate) len: usize,
    pub(crate) source: Source,
    pub(crate) urgency: Urgency,
    /// Those that it holds in this way have all reached the application that they are for.
    pub(crate) is_keeping_up: bool,
}

impl Claim {
    #[inline(always)]
    pub(crate) fn new(holding: Holding, len: usize, source: Source) -> Self {
        let len = len.max(LEAST_CHARGE);
        Self { holding, len, source, urgency: Urgency::Normal, is_keeping_up: false }
    }

    /// A message from the peer leaves room for its answer, which is what frees it.
    pub(crate) fn incoming(holding: Holding, len: usize, is_peer_lost: bool) -> Self {
        let urgency = if is_peer_lost { Urgency::Last } else { Urgency::CanWait };
        Self { urgency, is_keeping_up: true, ..Self::new(holding, len, Source::FreeSpace) }
    }

    #[inline(always)]
    pub(crate) fn with(self, urgency: Urgency) -> Self {
        Self { urgency, ..self }
    }
}

/// Why a claim is refused, by who can end that.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Shortage {
    /// The connection itself has to let go of something.
    Own,
    /// It is above an allowance that would grow if others let go.
    Shared,
    /// The pool needs a buffer back, from anyone.
    Pool,
}

impl Account {
    #[inline(always)]
    pub(crate) fn admit(&self, holdings: &Holdings, claim: Claim) -> Result<(), Shortage> {
        self.check_allowance(holdings, claim)?;
        if self.leaves_reserve(holdings, claim) { Ok(()) } else { Err(Shortage::Pool) }
    }

    #[inline(always)]
    pub(crate) fn check_allowance(
        &self,
        holdings: &Holdings,
        claim: Claim,
    ) -> Result<(), Shortage> {
        let held = holdings.bytes(claim.holding);
        if held <= self.limits.least_allowance || held <= self.allowance(holdings, claim) {
            return Ok(());
        }
        let can_grow = self.limits.fixed_allowance.is_none()
            || matches!(claim.urgency, Urgency::Promised | Urgency::Last);
        Err(if can_grow { Shortage::Shared } else { Shortage::Own })
    }

    /// How much a connection may hold in this way, and still get one more message.
    pub(crate) fn allowance(&self, holdings: &Holdings, claim: Claim) -> usize {
        match (self.limits.fixed_allowance, claim.urgency) {
            (None, _) => self.fair_allowance(holdings, claim),
            (Some(fixed), Urgency::CanWait | Urgency::Normal) => fixed,
            (Some(fixed), _) => fixed.max(self.fair_allowance(holdings, claim)),
        }
    }

    fn fair_allowance(&self, holdings: &Holdings, claim: Claim) -> usize {
        let (charged, quarter) = (self.totals.charged(), self.limits.pool_size / ALLOWANCE_DIVISOR);
        let whole = self.room(claim.source, charged) + charged;
        let ceiling = match claim.urgency {
            Urgency::Last => whole,
            _ if claim.is_keeping_up && holdings.messages(claim.holding) <= WORKING_SET => {
                return quarter;
            }
            _ => quarter.min(whole / 2),
        };
        let shareable = whole - whole / RESERVE_DIVISOR;
        // What it holds in other ways counts half, so that a lone peer has room in each.
        let others = charged.saturating_sub((holdings.total() + holdings.bytes(claim.holding)) / 2);
        if others == 0 {
            return self.limits.guaranteed.max(ceiling);
        }
        // Only a signed number converts in one instruction.
        let real = |bytes: usize| bytes as i64 as f64;
        let left = real(shareable.saturating_sub(others)) / real(shareable.max(1));
        self.limits.guaranteed.max((real(ceiling) * left.powi(STEEPNESS)) as i64 as usize)
    }

    /// The bytes that connections could still be given. A buffer that exists already takes no free
    /// space, so what else the application holds does not count against it.
    #[inline]
    fn room(&self, source: Source, charged: usize) -> usize {
        let used = if source == Source::FreeSpace { self.pool.usage().bytes() } else { 0 };
        self.limits.pool_size.saturating_sub(used.max(charged))
    }

    /// The reserve is never more than the other connections hold, so any size works on a quiet pool.
    #[inline]
    pub(crate) fn leaves_reserve(&self, holdings: &Holdings, claim: Claim) -> bool {
        let charged = self.totals.charged();
        let room = self.room(claim.source, charged);
        // The usual case, which needs no closer look.
        if claim.len.saturating_mul(ROOM_FOR_OTHERS + 1) + self.limits.pool_size / RESERVE_DIVISOR
            <= room
        {
            return true;
        }
        let own = holdings.total();
        let (needed, headroom) = match (claim.source, claim.urgency) {
            (Source::Charged, Urgency::CanWait) => (0, ROOM_FOR_OTHERS),
            (Source::Charged, _) => return true,
            (_, Urgency::CanWait | Urgency::Last) => (claim.len, ROOM_FOR_OTHERS),
            // So frozen peers that are sent one size leave room for all smaller ones.
            _ => (claim.len, 1),
        };
        let reserve = match own + claim.len <= self.limits.guaranteed {
            true => 0,
            false => (room + charged) / RESERVE_DIVISOR + headroom * claim.len,
        };
        needed + reserve.min(charged.saturating_sub(own)) <= room
    }

    /// Whether a buffer of the application's of this length would be refused if it could wait.
    #[inline]
    pub(crate) fn is_crowded_for(&self, holdings: &Holdings, len: usize) -> bool {
        let claim = Claim::new(Holding::Lent, len, Source::Application);
        !self.leaves_reserve(holdings, claim.with(Urgency::CanWait))
    }

    /// The most that topics' histories ever hold together.
    pub(crate) fn most_history(&self) -> usize {
        self.limits.pool_size / ALLOWANCE_DIVISOR
    }

    /// What they may hold now, which leaves twice the reserve beside them and the connections.
    pub(crate) fn history_allowance(&self) -> usize {
        let room = self.room(Source::Application, self.totals.charged());
        self.most_history().min(room.saturating_sub(2 * (self.limits.pool_size / RESERVE_DIVISOR)))
    }

    /// Whether one more of a topic's messages may wait for another worker, which has yet to take
    /// `of_topic` bytes of that topic and `of_all` in all. So a stalled worker keeps less than a
    /// quarter of the pool, and each further one a part of what is left.
    pub(crate) fn admits_for_worker(&self, of_topic: usize, of_all: usize, len: usize) -> bool {
        let reserve = self.limits.pool_size / RESERVE_DIVISOR;
        of_all <= reserve / RESERVE_DIVISOR
            || of_topic * ROOM_FOR_OTHERS + len + reserve <= self.room(Source::FreeSpace, 0)
    }

    /// Whether no more than twice the reserve is free.
    pub(crate) fn is_short(&self) -> bool {
        self.room(Source::FreeSpace, 0) <= 2 * (self.limits.pool_size / RESERVE_DIVISOR)
    }
}

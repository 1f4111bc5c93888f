//! A subscription's updates, from their arrival until the application takes them.
//!
//! The publisher sends no more than the subscription's credit, which comes back as they are taken.
//! Those that stay unread move to the heap, so that they keep nothing from either side's pool.

use super::Update;
use super::renewal::{Course, Stage};
use crate::connection::{Connections, Unread};
use crate::memory::{Claim, Holding};
use crate::topics::cost;
use crate::{Endpoint, KeptMessage, Lag};

/// The bytes that may be unread, with an update counted as at least 1 KiB. More would keep a fast
/// subscriber fed across a longer round trip, and tie up more for one that is not read.
pub(super) const CREDIT: usize = 1 << 20;

struct Entry {
    update: Update,
    /// Otherwise its publisher knows no credit, or is closing, and only a pause holds it back.
    is_within_credit: bool,
}

/// An update, and what its taking calls for.
pub(super) struct Taken {
    pub(super) update: Update,
    pub(super) is_within_credit: bool,
    pub(super) was_moved: bool,
}

pub(super) struct Feed {
    pub(super) course: Course,
    /// The topic's instance, as of the updates that have been taken.
    pub(super) instance: u64,
    /// Under `Lag::Latest` it holds one message, which the endpoint keeps asking to replace.
    is_latest: bool,
    updates: Unread<Entry>,
    /// The cost of those that are within the credit.
    used: usize,
    /// The cost of what has been taken since credit was last given. It is below 0 while a new
    /// publisher has more credit than the unread updates leave.
    owed: isize,
    /// It is among the feeds that the upkeep looks at.
    pub(super) is_listed: bool,
}

impl Update {
    pub(super) fn message(&mut self) -> Option<&mut KeptMessage> {
        if let Self::Message { message, .. } = self { Some(message) } else { None }
    }

    fn cost(&self) -> usize {
        match self {
            Self::Message { message, .. } => cost(message.len()),
            Self::Missed(_) => cost(0),
            Self::Restarted { .. } => 0,
        }
    }
}

impl Feed {
    pub(super) fn new(course: Course, lag: Lag) -> Self {
        Self {
            course,
            instance: 0,
            is_latest: lag == Lag::Latest,
            updates: Unread::default(),
            used: 0,
            owed: 0,
            is_listed: false,
        }
    }

    /// Whether the connection's next messages may soon have to wait for the memory that it is in.
    pub(super) fn would_be_in_the_way(
        &self,
        update: &Update,
        connections: &Connections,
        index: usize,
    ) -> bool {
        let Update::Message { message, .. } = update else { return false };
        let (conn, next) = (&connections.slots[index], message.len());
        let is_next_refused = || {
            let claim = Claim::incoming(Holding::Fetched, next, false);
            next > conn.terms.max_copied
                && connections.account.admit(&conn.holdings, claim).is_err()
        };
        message.is_in_the_way(connections.is_gated(index) || self.is_latest && is_next_refused())
    }

    /// Says whether it is within the credit.
    pub(super) fn push(&mut self, update: Update) -> bool {
        if self.is_latest {
            self.replace(update);
            return true;
        }
        let is_within_credit = self.used < CREDIT;
        self.used += if is_within_credit { update.cost() } else { 0 };
        self.updates.push(Entry { update, is_within_credit });
        is_within_credit
    }

    fn replace(&mut self, update: Update) {
        let kept = match (&update, self.updates.oldest().map(|unread| &unread.update)) {
            // A newer message is waiting, perhaps for the very memory that the unread one is in.
            (Update::Missed(_), _) => return self.move_all_out(),
            (Update::Message { .. }, Some(Update::Restarted { .. })) => 1,
            _ => 0,
        };
        self.updates.truncate(kept);
        self.used = update.cost();
        self.updates.push(Entry { update, is_within_credit: true });
    }

    pub(super) fn take(&mut self) -> Option<Taken> {
        let (Entry { update, is_within_credit }, was_moved) = self.updates.take()?;
        self.used -= if is_within_credit { update.cost() } else { 0 };
        self.owed += update.cost() as isize;
        if let Update::Restarted { instance, .. } = update {
            self.instance = instance;
        }
        Some(Taken { update, is_within_credit, was_moved: was_moved && is_within_credit })
    }

    pub(super) fn owes_credit(&self) -> bool {
        self.owed >= CREDIT as isize / 4 && !self.is_latest
    }

    pub(super) fn give_credit(&mut self, endpoint: &mut Endpoint) {
        if let (true, Stage::Live(id)) = (self.owes_credit(), self.course.stage) {
            let bytes = std::mem::take(&mut self.owed) as usize;
            endpoint.topics.give_credit(&mut endpoint.connections, id, bytes);
        }
    }

    /// The first credit for a new publisher: what the unread updates leave, in whole KiB and at least one.
    pub(super) fn renew_credit(&mut self) -> usize {
        let unread: usize = self.updates.iter().map(|unread| unread.update.cost()).sum();
        let credit = (CREDIT.saturating_sub(unread) >> 10).max(1) << 10;
        self.owed = CREDIT as isize - (unread + credit) as isize;
        credit
    }

    pub(super) fn count_beyond_credit(&self) -> usize {
        self.updates.iter().filter(|unread| !unread.is_within_credit).count()
    }

    pub(super) fn move_all_out(&mut self) {
        self.updates.move_all_out(Entry::move_to_heap);
    }

    /// Moves out what was already here at the last upkeep, and gives the cost of that.
    pub(super) fn age(&mut self) -> usize {
        let bytes = self.updates.age(Entry::move_to_heap);
        self.is_listed = self.updates.is_in_a_pool();
        bytes
    }
}

impl Entry {
    /// The credit is what bounds the heap, so one beyond it stays where it is.
    fn move_to_heap(&mut self) -> Option<usize> {
        if !self.is_within_credit {
            return Some(0);
        }
        self.update.message().map(KeptMessage::move_to_heap);
        Some(self.update.cost())
    }
}

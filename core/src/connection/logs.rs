//! A connection whose peer reads [a topic's log](crate::transport::Log) in place of frames of its own.

use super::schedule::Attention;
use super::{Connection, Connections};
use crate::memory::{Claim, Holding, Source, Urgency};
use crate::transport::{ChunkLoan, WatchedWord};

/// A peer that has this part of the pool on loan is lent no further chunk, and so is sent copies. A
/// larger part would keep slow readers in the log longer, and let frozen ones hold more.
const POOL_DIVISOR: usize = 16;

impl Connection {
    pub(crate) fn messages_sent(&self) -> u64 {
        self.meters.sent.count.get()
    }

    /// Whether it could be sent messages of this length that way.
    pub(crate) fn can_read_log(&self, len: usize) -> bool {
        self.is_usable()
            && !self.has_backlog()
            && len <= self.terms.small_message
            && self.link.as_ref().is_some_and(|link| link.can_read_log())
    }
}

impl Connections {
    /// Gives the word that says whether the peer spins, unless the link or the account has no room.
    pub(crate) fn lend_log(&mut self, index: usize, chunk_loan: ChunkLoan) -> Option<WatchedWord> {
        self.heat(index);
        let (conn, account) = (&mut self.slots[index], &mut self.account);
        let extent = chunk_loan.chunk.extent();
        let claim = Claim::new(Holding::Lent, extent.bytes, Source::Application);
        conn.admit_loan(account, claim.with(Urgency::CanWait)).ok()?;
        if conn.holdings.bytes(Holding::Lent) >= account.pool.size() / POOL_DIVISOR {
            return None;
        }
        account.charge(&conn.holdings, Holding::Lent, extent);
        conn.marks.attend(Attention::Chores);
        Some(conn.link.as_mut()?.lend_log(chunk_loan))
    }

    /// Tells a peer that does not spin on this connection of a frame in the log.
    #[inline(never)]
    pub(crate) fn announce_logged(&mut self, index: usize) {
        self.heat(index);
        self.slots[index].link.iter_mut().for_each(|link| link.announce_logged());
    }

    /// The chunk is sealed. Counts what it carried, and has the peer come and give it back.
    pub(crate) fn end_logging(&mut self, index: usize, messages: u64, bytes: u64) {
        self.heat(index);
        let conn = &mut self.slots[index];
        conn.meters.sent.add(messages, bytes as usize);
        if let Some(link) = &mut conn.link {
            link.leave_log();
            link.announce_logged();
            link.flush();
        }
    }
}

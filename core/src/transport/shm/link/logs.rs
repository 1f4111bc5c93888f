//! Sending a link's reader into [a topic's log](super::super::log), and reading the peer's.

use std::mem::replace;

use super::{Link, OUTSIDE_THE_POOL};
use crate::transport::shm::log::ChunkLoan;
use crate::transport::shm::ring::Reader;
use crate::transport::shm::segment::Segment;
use crate::transport::{self, WatchedWord};
use crate::wire::Violation;
use crate::wire::frame::{Incoming, JOIN, Loan};

/// What the reader goes back to, and the loan that it gives back then.
pub(super) struct Detour {
    theirs: Segment,
    reader: Reader,
    loan: u8,
}

/// The side that publishes.
impl Link {
    pub(super) fn send_into_log(&mut self, chunk_loan: ChunkLoan) -> WatchedWord {
        let ChunkLoan { chunk, offset, tail } = chunk_loan;
        let loan =
            Loan { place: offset as u64, len: chunk.len(), key: self.details.lent.add(chunk) };
        assert!(transport::Link::put(self, JOIN, &[], &loan.encode()));
        transport::Link::flush(self);
        self.writer.set_diverted(true);
        self.details.log = Some(tail);
        self.theirs.watch_sleep()
    }

    #[inline(never)]
    pub(super) fn seal_log(&mut self) {
        if let Some(tail) = self.details.log.take() {
            tail.seal();
            self.writer.set_diverted(false);
        }
    }

    /// A frame is about to be written in our own ring.
    #[cold]
    #[inline(never)]
    pub(super) fn pass_checkpoint(&mut self, content_len: usize) -> bool {
        match self.details.log {
            None => self.writer.pass_checkpoint(&self.ours, &self.theirs, content_len),
            Some(_) => self.end_diversion(content_len),
        }
    }

    #[inline(never)]
    fn end_diversion(&mut self, content_len: usize) -> bool {
        self.seal_log();
        self.writer.fits(&self.ours, &self.theirs, content_len)
    }
}

/// The side that subscribes.
impl Link {
    pub(super) fn enter_log(&mut self, join: Incoming<'_>) -> Result<(), Violation> {
        let loan = Loan::decode(join.body, usize::MAX)?;
        if self.details.detour.is_some() || self.details.knocker.is_none() {
            return Err("the peer lends a log that this side cannot read");
        }
        let pool = &self.details.peer_pool.mapping;
        let chunk = self.theirs.with_chunk(pool, loan.place as usize, loan.len);
        let (chunk, loan) =
            (chunk.ok_or(OUTSIDE_THE_POOL)?, self.details.borrowings.add(loan.key)?);
        transport::Link::end_batch(self);
        let reader = replace(&mut self.reader, Reader::on_detour());
        self.details.detour =
            Some(Detour { theirs: replace(&mut self.theirs, chunk), reader, loan });
        self.start_reading_afresh();
        Ok(())
    }

    /// Says whether it was reading one.
    pub(super) fn come_back_from_log(&mut self) -> bool {
        let Some(Detour { theirs, reader, loan }) = self.details.detour.take() else {
            return false;
        };
        (self.theirs, self.reader) = (theirs, reader);
        self.start_reading_afresh();
        self.give_back_loan(loan);
        true
    }
}

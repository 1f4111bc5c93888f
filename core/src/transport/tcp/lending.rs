//! Our large messages. Each body is sent unasked, behind its loan's frame, so it costs no round trip.
//!
//! The buffer stays until the peer has taken that frame. A peer whose pool had no room has thrown
//! the body away, and asks for it again.

use std::collections::VecDeque;

use super::output::Output;
use super::record::{MAX_LOANS, PIECE, Record};
use crate::SharedBuf;
use crate::wire::Violation;

/// Once so many bytes have come back without a moment in which none was on loan, it is a stream.
const STREAM: usize = 16 << 20;
/// A stream is refused while so many bytes wait for the socket. More would only leave the cache
/// before their turn: going round 16 MiB cost 15%. A burst may take its whole allowance.
const STREAM_AHEAD: usize = 1 << 20;

pub(super) struct Lending {
    /// Each with the position at which its frame ends.
    loans: VecDeque<(u64, SharedBuf)>,
    /// The number of the oldest.
    first: u64,
    /// The loan and the offset of the next piece to send.
    next: (u64, usize),
    limit: u64,
    bytes: usize,
    /// The bytes that have come back since none was on loan.
    returned: usize,
}

impl Lending {
    pub(super) fn new() -> Self {
        let (loans, limit) = (VecDeque::with_capacity(MAX_LOANS), MAX_LOANS as u64);
        Self { loans, first: 0, next: (0, 0), limit, bytes: 0, returned: 0 }
    }

    #[inline]
    pub(super) fn has_room(&self) -> bool {
        self.loans.len() < MAX_LOANS && (self.returned < STREAM || self.waiting() < STREAM_AHEAD)
    }

    /// The bytes of bodies that have yet to go to the output.
    fn waiting(&self) -> usize {
        let (loan, offset) = self.next;
        let bodies = self.buffers().skip((loan - self.first) as usize);
        bodies.map(|buf| buf.len()).sum::<usize>() - offset
    }

    #[inline]
    pub(super) fn bytes(&self) -> usize {
        self.bytes
    }

    pub(super) fn buffers(&self) -> impl Iterator<Item = &SharedBuf> {
        self.loans.iter().map(|(_, buf)| buf)
    }

    pub(super) fn add(&mut self, frame_end: u64, buf: SharedBuf) {
        self.bytes += buf.len();
        self.loans.push_back((frame_end, buf));
    }

    /// Whether the peer, which has taken frames up to this position, has finished with a loan.
    #[inline]
    pub(super) fn has_returns(&self, taken: u64) -> bool {
        self.loans.front().is_some_and(|(frame_end, _)| *frame_end <= taken)
    }

    #[inline]
    pub(super) fn take_return(&mut self, taken: u64) -> Option<SharedBuf> {
        let (_, buf) = self.has_returns(taken).then(|| self.loans.pop_front())??;
        (self.first, self.bytes) = (self.first + 1, self.bytes - buf.len());
        self.returned = if self.bytes == 0 { 0 } else { STREAM.min(self.returned + buf.len()) };
        // The peer may have left it unread.
        self.next = self.next.max((self.first, 0));
        Some(buf)
    }

    pub(super) fn set_limit(&mut self, limit: u64) {
        self.limit = limit;
    }

    pub(super) fn resend_from(&mut self, loan: u64) -> Result<(), Violation> {
        if !(self.first..=self.first + self.loans.len() as u64).contains(&loan) {
            return Err("the peer asked for a message that is not on loan");
        }
        self.next = (loan, 0);
        Ok(())
    }

    #[inline]
    fn next_loan(&self) -> Option<&(u64, SharedBuf)> {
        self.loans.get((self.next.0 - self.first) as usize).filter(|_| self.next.0 < self.limit)
    }

    #[inline]
    pub(super) fn has_output(&self) -> bool {
        self.next_loan().is_some()
    }

    /// Adds pieces of the loans whose frames are queued, as they are up to this position.
    pub(super) fn fill(&mut self, output: &mut Output, queued: u64) {
        while output.has_room()
            && let Some((_, buf)) = self.next_loan().filter(|(frame_end, _)| *frame_end <= queued)
        {
            let ((loan, offset), total) = (self.next, buf.len());
            let len = PIECE.min(total - offset);
            output.push(Record::Body { len, loan, offset, total });
            output.push_pooled(buf, offset..offset + len);
            self.next = if offset + len < total { (loan, offset + len) } else { (loan + 1, 0) };
        }
    }
}

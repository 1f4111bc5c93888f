//! Giving the peer's loans back, and copying one that may not be read in place.

use super::{Link, OUTSIDE_THE_POOL};
use crate::memory::{Tab, check_range};
use crate::transport::{self, Borrowed};
use crate::wire::Violation;
use crate::wire::frame::Loan;

impl Link {
    #[inline]
    pub(super) fn give_back_loan(&mut self, number: u8) {
        self.give_back(usize::from(number / 64), 1 << (number % 64));
    }

    /// Gives back the loans whose bits are set in word `at` of the ledger.
    #[inline]
    pub(super) fn give_back(&mut self, at: usize, bits: u64) {
        self.details.borrowings.give_back(&self.ours, at, bits);
        self.wake_peer();
    }

    #[cold]
    #[inline(never)]
    pub(super) fn copy_loan(
        &mut self,
        loan: Loan,
        tab: &mut Tab<'_>,
    ) -> Result<Borrowed<'_>, Violation> {
        let (theirs, offset) = (&self.details.peer_pool.mapping, loan.place as usize);
        check_range(offset, loan.len, theirs.size()).map_err(|_| OUTSIDE_THE_POOL)?;
        let mut copy = match tab.fetch(loan.len) {
            Ok(copy) => copy,
            Err(shortage) => return Ok(Borrowed::NoRoom(shortage)),
        };
        theirs.read(offset, &mut copy.buf);
        transport::Link::forgo(self, loan).map(|()| Borrowed::Fetched(copy))
    }
}

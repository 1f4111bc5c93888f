//! A connection's data path over shared memory.

use std::collections::VecDeque;
use std::sync::Arc;

use sidelane_mempool::{Mapping, Pool};

use super::bell::{Ringer, Sleeper};
use super::loans::{Borrowings, Lent};
use super::one_sided::{self, Import, Imports};
use super::pace::Pace;
use super::ring::{Reader, Writer};
use super::segment::{Segment, published};
use super::socket::{Bells, Socket};
use crate::transport::frame::{self, Frame, Grant, Incoming, Loan};
use crate::transport::{Borrowed, Operation, Violation};
use crate::window::WindowKey;
use crate::{CloseReason, Outcome, Result, SharedBuf};

/// What a borrowed message needs to stay valid: the peer's pool mapped, and the socket open,
/// because its hang-up tells the peer that its buffers are free.
pub(crate) struct Anchor {
    pub(super) pool: Arc<Mapping>,
    pub(super) _socket: Arc<Socket>,
}

/// One side's segment, and the size of the ring in it.
pub(super) struct Half {
    pub(super) segment: Segment,
    pub(super) ring: usize,
}

pub(crate) struct Link {
    ours: Segment,
    theirs: Segment,
    writer: Writer,
    reader: Reader,
    pace: Pace,
    ringer: Ringer,
    small_message: usize,
    rest: Box<Rest>,
}

/// What a small message never touches.
struct Rest {
    sleeper: Sleeper,
    bells: Bells,
    lent: Lent,
    borrowings: Borrowings,
    anchor: Arc<Anchor>,
    imports: Imports,
    done: VecDeque<(u64, Result<Outcome>)>,
    max_operations: usize,
}

impl Link {
    pub(super) fn new(
        (ours, sleeper): (Half, Sleeper),
        theirs: Half,
        bells: Bells,
        anchor: Anchor,
        small_message: usize,
        max_operations: usize,
    ) -> Self {
        let rest = Rest {
            sleeper,
            bells,
            lent: Lent::new(),
            borrowings: Borrowings::default(),
            anchor: Arc::new(anchor),
            imports: Imports::default(),
            done: VecDeque::with_capacity(max_operations),
            max_operations,
        };
        Self {
            writer: Writer::new(ours.ring),
            reader: Reader::new(theirs.ring),
            ours: ours.segment,
            theirs: theirs.segment,
            pace: Pace::default(),
            ringer: Ringer::default(),
            small_message,
            rest: Box::new(rest),
        }
    }

    #[inline(always)]
    pub(crate) fn claim(&mut self, content_len: usize) -> Option<&mut [u8]> {
        let offset = self.writer.claim(&self.theirs, content_len)?;
        Some(self.ours.bytes_mut(offset, content_len))
    }

    #[inline(always)]
    pub(crate) fn commit(&mut self, frame: Frame) {
        self.writer.commit(&self.ours, frame);
        self.ours.prefetch_for_writing(self.writer.offset_ahead());
        self.wake_peer();
    }

    #[inline(always)]
    fn wake_peer(&mut self) {
        if self.ringer.published(&self.theirs) {
            self.rest.bells.ring();
        }
    }

    pub(crate) fn put_close(&mut self) -> bool {
        self.commit(Frame::new(frame::CLOSE, 0, 0));
        true
    }

    /// Makes a grant valid, ahead of the frame that announces it.
    pub(crate) fn grant(&mut self, key: &WindowKey) {
        one_sided::set_granted(&self.ours, key.slot, key.generation);
    }

    pub(crate) fn has_room(&mut self) -> bool {
        self.writer.fits(&self.theirs, Frame::max_content(self.small_message))
    }

    pub(crate) fn can_lend(&mut self, limit: usize) -> bool {
        if !self.rest.lent.has_room(limit) {
            self.rest.lent.reclaim(&self.theirs);
        }
        self.rest.lent.has_room(limit) && self.has_room()
    }

    /// Enters a loan in the ledger, ahead of the frame that announces it.
    pub(crate) fn lend(&mut self, buf: SharedBuf, offset: usize) -> Loan {
        Loan { place: offset as u64, len: buf.len(), key: self.rest.lent.add(buf) }
    }

    #[inline(always)]
    pub(crate) fn flush(&mut self) {
        if self.ringer.flush(&self.theirs) {
            self.rest.bells.ring();
        }
    }

    #[inline(always)]
    pub(crate) fn peek(&mut self) -> Result<Option<Incoming<'_>>, Violation> {
        if self.pace.is_resting() {
            return Ok(None);
        }
        let Some((frame, offset)) = self.reader.peek(&self.theirs, self.small_message)? else {
            self.pace.ran_dry(self.reader.position(), self.writer.position());
            return Ok(None);
        };
        let content = published(&self.theirs.0, offset, frame.content_len());
        Ok(Some(frame.over(content.ok_or("a frame runs past its segment")?)))
    }

    #[inline(always)]
    pub(crate) fn consume(&mut self) {
        self.reader.consume();
    }

    #[inline]
    pub(crate) fn end_batch(&mut self) {
        if self.reader.release(&self.ours) {
            self.wake_peer();
        }
    }

    pub(crate) fn borrow(&mut self, loan: Loan) -> Result<Option<Borrowed<'_>>, Violation> {
        let bytes = published(&self.rest.anchor.pool, loan.place as usize, loan.len);
        let bytes = bytes.ok_or("a loan lies outside the sender's pool")?;
        Ok(Some(Borrowed::Mapped(bytes, self.rest.borrowings.add(loan.key)?)))
    }

    /// Gives back the loans whose bits are set in word `at` of a [`LoanSet`](super::LoanSet).
    pub(crate) fn give_back(&mut self, at: usize, bits: u64) {
        self.rest.borrowings.give_back(&self.ours, at, bits);
        self.wake_peer();
    }

    pub(crate) fn anchor(&self) -> Arc<Anchor> {
        self.rest.anchor.clone()
    }

    pub(crate) fn is_borrowing(&self) -> bool {
        !self.rest.borrowings.is_empty()
    }

    pub(crate) fn can_start(&self) -> bool {
        self.rest.done.len() < self.rest.max_operations
    }

    #[inline]
    pub(crate) fn start(&mut self, operation: Operation) {
        let token = operation.token;
        let result = self.rest.imports.perform(&self.ours, &self.theirs, operation);
        self.rest.done.push_back((token, result));
    }

    /// Whether the operation that was started last succeeded.
    pub(crate) fn last_succeeded(&self) -> bool {
        self.rest.done.back().is_some_and(|(_, result)| result.is_ok())
    }

    #[inline]
    pub(crate) fn take_done(&mut self) -> Option<(u64, Result<Outcome>)> {
        self.rest.done.pop_front()
    }

    pub(crate) fn has_operations(&self) -> bool {
        !self.rest.done.is_empty()
    }

    pub(crate) fn tend(&mut self, _pool: &mut Pool, _held: usize) -> Result<(), CloseReason> {
        if self.is_waiting() {
            self.rest.lent.reclaim(&self.theirs);
        }
        self.writer.check().and(self.rest.lent.check()).map_err(CloseReason::Protocol)
    }

    pub(crate) fn is_waiting(&self) -> bool {
        !self.rest.lent.is_empty()
    }

    /// The peer's own mappings keep all that was sent readable.
    pub(crate) fn is_settled(&self) -> bool {
        true
    }

    pub(crate) fn backlog(&self) -> Option<u64> {
        self.writer.backlog(&self.theirs)
    }

    /// Nothing is ever in flight.
    pub(crate) fn halt(&mut self) {}

    #[inline]
    pub(crate) fn has_frame(&self) -> bool {
        self.reader.is_ready(&self.theirs)
    }

    pub(crate) fn has_returns(&self) -> bool {
        self.rest.lent.has_returns(&self.theirs)
    }

    /// See [`Sleeper::arm`].
    pub(crate) fn arm(&mut self) -> bool {
        self.rest.sleeper.arm(&self.ours)
    }

    pub(crate) fn disarm(&mut self) {
        self.rest.sleeper.disarm(&self.ours);
    }

    /// Returns the import that it replaces, for the control thread to unmap.
    pub(crate) fn import(&mut self, import: Import) -> Option<Import> {
        self.rest.imports.insert(import)
    }

    pub(crate) fn has_imported(&self, grant: &Grant) -> Result<bool, Violation> {
        self.rest.imports.cover(grant)
    }

    #[inline]
    pub(crate) fn is_granted(&self, key: &WindowKey) -> bool {
        one_sided::is_granted(&self.theirs, key)
    }

    pub(crate) fn withdraw(&mut self, slot: u8) {
        one_sided::set_granted(&self.ours, slot, 0);
    }

    pub(crate) fn is_being_changed(&self, generation: u32) -> bool {
        one_sided::is_being_changed(&self.theirs, generation)
    }
}

//! A connection's data path over verbs.

use std::collections::VecDeque;
use std::sync::Arc;
use std::sync::atomic::Ordering;

use sidelane_mempool::Pool;

use super::Completion;
use super::bulk::Bulks;
use super::inbox::Inbox;
use super::outbox::Outbox;
use super::packet::{Frames, Header};
use super::queue_pair::{Place, QueuePair};
use super::transfer::Transfer;
use crate::control::{Port, millis};
use crate::stats::ConnMeters;
use crate::transport::frame::{self, Frame, Grant, Incoming, Loan};
use crate::transport::{Borrowed, Bulk, Errand, Operation, Terms, Violation};
use crate::{CloseReason, Error, Outcome, Result, SharedBuf};

pub(crate) struct Link {
    /// First, so that it is destroyed before any buffer that the card may be using is dropped.
    qp: QueuePair,
    outbox: Outbox,
    inbox: Inbox,
    /// Whether a frame was sent since the last flush, so that more should share a packet.
    in_burst: bool,
    transfers: VecDeque<Transfer>,
    /// The token and starting time of each operation that has no result yet.
    unfinished: VecDeque<(u64, u64)>,
    started: usize,
    bulks: Bulks,
    probed_at: u64,
    port: Arc<Port>,
}

impl Link {
    pub(super) fn new(qp: QueuePair, port: Arc<Port>, credits: usize, terms: Terms) -> Self {
        Self {
            outbox: Outbox::new(credits, terms.small_message),
            inbox: Inbox::new(credits, terms),
            qp,
            in_burst: false,
            transfers: VecDeque::new(),
            unfinished: VecDeque::new(),
            started: 0,
            bulks: Bulks::default(),
            probed_at: port.stamp_time(),
            port,
        }
    }

    /// Makes room for operations, which a connection with no window to reach never needs.
    pub(crate) fn expect_operations(&mut self) {
        let most = self.port.settings.operations;
        self.transfers.reserve(most.saturating_sub(self.transfers.len()));
        self.unfinished.reserve(most.saturating_sub(self.unfinished.len()));
    }

    /// What a window's atomics would be bound to, if this card has atomics.
    pub(crate) fn atomics(&self) -> Option<u64> {
        self.qp.lane.domain.atomics
    }

    /// Says whether the link needs tending, as it does not for a packet of small frames.
    #[inline(always)]
    pub(crate) fn complete(&mut self, completion: Completion) -> bool {
        let Some((buffer, len)) = self.qp.complete(completion) else { return true };
        let credits = self.inbox.arrive(&mut self.qp, buffer, len);
        match credits.and_then(|credits| self.outbox.take_credits(credits)) {
            Ok(()) => self.inbox.has_loans() || self.outbox.has_unposted() || self.has_failed(),
            Err(violation) => {
                self.qp.fail(CloseReason::Protocol(violation));
                true
            }
        }
    }

    /// Room in the open packet, for a frame that is no longer than agreed.
    #[inline(always)]
    pub(crate) fn claim_quickly(&mut self, frame: Frame) -> Option<&mut [u8]> {
        self.outbox.claim_quickly(&mut self.qp, frame.content_len())
    }

    #[inline(always)]
    pub(crate) fn commit_quickly(&mut self, frame: Frame) {
        self.outbox.commit(&mut self.qp, frame);
        if !self.in_burst {
            self.begin_burst();
        }
    }

    #[inline(never)]
    fn begin_burst(&mut self) {
        self.in_burst = true;
        let is_posted = self.transfers.is_empty()
            && self.outbox.post_quickly(&mut self.qp, &mut self.inbox.owed);
        if !is_posted {
            self.post(true);
        }
    }

    pub(crate) fn claim(&mut self, frame: Frame) -> Option<&mut [u8]> {
        self.outbox.claim(&mut self.qp, frame.content_len())
    }

    pub(crate) fn commit(&mut self, frame: Frame) {
        self.commit_quickly(frame);
        if self.outbox.has_sealed() {
            self.post(false);
        }
    }

    /// Packets wait behind an operation that is not wholly posted, so that they arrive after it.
    #[inline(never)]
    fn post(&mut self, all: bool) {
        if self
            .transfers
            .back_mut()
            .is_none_or(|transfer| transfer.is_posted() || transfer.post(&mut self.qp))
        {
            self.outbox.post(&mut self.qp, &mut self.inbox.owed, all);
        }
    }

    #[inline(never)]
    fn return_credit(&mut self) {
        if self.inbox.owed > 0 && self.qp.can_send() {
            let header = Header { is_loan: false, credits: std::mem::take(&mut self.inbox.owed) };
            self.qp.send_word(header.encode());
        }
    }

    pub(crate) fn put_close(&mut self) -> bool {
        let has_room = self.has_room();
        if has_room {
            self.outbox.put_last(&mut self.qp, frame::CLOSE);
            self.post(true);
        }
        has_room
    }

    pub(crate) fn put_grant(&mut self, header: &[u8], grant: Grant) {
        self.outbox.put_grant(&mut self.qp, frame::GRANT, header, grant);
    }

    pub(crate) fn complete_grant(&mut self, address: u64, rkey: u32) {
        self.outbox.complete_grant(&mut self.qp, address, rkey);
    }

    pub(crate) fn has_room(&mut self) -> bool {
        self.outbox.has_room()
    }

    pub(crate) fn can_lend(&mut self, limit: usize) -> bool {
        self.outbox.lent_bytes() <= limit && self.has_room()
    }

    pub(crate) fn lend(&mut self, kind: u8, header: &[u8], buf: SharedBuf, offset: usize) {
        let pool = &self.qp.lane.pool;
        let loan = Loan { place: pool.address + offset as u64, len: buf.len(), key: pool.rkey };
        self.outbox.put_loan(&mut self.qp, (kind, header, &loan.encode()), buf);
        self.post(true);
    }

    #[inline(always)]
    pub(crate) fn flush(&mut self) {
        self.in_burst = false;
        if self.outbox.has_unposted() || self.transfers.back().is_some_and(|last| !last.is_posted())
        {
            self.post(true);
        }
        if self.inbox.owes_urgently() {
            self.return_credit();
        }
    }

    /// What is left of the oldest packet. It stays in place until [`end_batch`](Self::end_batch).
    #[inline(always)]
    pub(crate) fn frames(&self) -> Option<Frames<'_>> {
        self.inbox.frames(&self.qp)
    }

    #[inline(always)]
    pub(crate) fn consume_frames(&mut self, frames: &Frames<'_>) {
        self.inbox.consume_frames(frames);
    }

    pub(crate) fn peek(&mut self) -> Result<Option<Incoming<'_>>, Violation> {
        self.inbox.peek(&mut self.qp)
    }

    #[inline(always)]
    pub(crate) fn has_frame(&self) -> bool {
        self.inbox.has_packet()
    }

    #[inline]
    pub(crate) fn consume(&mut self) {
        self.inbox.consume();
    }

    #[inline(always)]
    pub(crate) fn end_batch(&mut self) {
        self.inbox.release(&mut self.qp);
    }

    pub(crate) fn borrow(&mut self, _loan: Loan) -> Result<Option<Borrowed<'_>>, Violation> {
        Ok(self.inbox.take_fetched(&self.qp)?.map(Borrowed::Fetched))
    }

    pub(crate) fn can_start(&self) -> bool {
        self.transfers.len() < self.port.settings.operations
            && self.transfers.back().is_none_or(Transfer::is_posted)
    }

    pub(crate) fn start(&mut self, operation: Operation) {
        let Operation { token, key, offset, action } = operation;
        // Frames that were sent earlier go first, if they have credit.
        if self.outbox.has_unposted() {
            self.post(true);
        }
        let remote = Place { address: key.address.wrapping_add(offset as u64), key: key.rkey };
        self.transfers.push_back(Transfer::new(action, remote, self.started));
        self.unfinished.push_back((token, self.port.now_ms.load(Ordering::Relaxed)));
        self.started += 1;
        self.post(false);
    }

    #[inline]
    pub(crate) fn take_done(&mut self) -> Option<(u64, Result<Outcome>)> {
        let &(token, _) = self.unfinished.front()?;
        // Once one has been given up on, its transfer stays, and so do all behind it.
        let in_step = self.unfinished.len() == self.transfers.len();
        let outcome =
            in_step.then(|| Transfer::take_if_complete(&mut self.transfers, &self.qp)).flatten();
        if outcome.is_none() && self.qp.failure.is_none() {
            return None;
        }
        self.unfinished.pop_front();
        Some((token, outcome.ok_or(Error::Interrupted)))
    }

    pub(crate) fn has_operations(&self) -> bool {
        !self.unfinished.is_empty()
    }

    pub(crate) fn begin_bulk(&mut self, bulk: Bulk) {
        self.bulks.begin(bulk, &self.qp);
    }

    pub(crate) fn bulk(&self, at: usize) -> Option<&Bulk> {
        self.bulks.get(at)
    }

    pub(crate) fn advance_bulk(&mut self) -> Option<(u64, Result<()>)> {
        self.bulks.advance(&mut self.qp)
    }

    pub(crate) fn take_errand(&mut self) -> Option<Errand> {
        self.bulks.errands.pop_front()
    }

    pub(crate) fn show_levels(&self, meters: &ConnMeters) {
        meters.lent_bytes.set(self.outbox.lent_bytes() as u64);
        meters.credits.set(self.outbox.credits_left() as u64);
        meters.packets_out.set(self.outbox.packets() as u64);
        meters.packets_in.set(self.inbox.packets() as u64);
    }

    #[inline]
    pub(crate) fn tend(&mut self, pool: &mut Pool, held: usize) -> Result<(), CloseReason> {
        if self.inbox.has_loans() && self.qp.failure.is_none() {
            self.inbox.fetch(&mut self.qp, pool, self.port.settings.loan_limit().checked_sub(held));
        }
        self.qp.failure.clone().map_or(Ok(()), Err)
    }

    /// Whether a post has failed, which no completion will report.
    pub(crate) fn has_failed(&self) -> bool {
        self.qp.failure.is_some()
    }

    pub(crate) fn is_waiting(&self) -> bool {
        self.inbox.has_loans()
    }

    pub(crate) fn is_settled(&self) -> bool {
        self.outbox.is_settled(&self.qp)
    }

    pub(crate) fn untaken_bytes(&self) -> usize {
        self.outbox.untaken_bytes()
    }

    pub(crate) fn backlog(&self) -> Option<u64> {
        self.outbox.backlog()
    }

    pub(crate) fn halt(&mut self) {
        self.qp.fail(CloseReason::Aborted);
    }

    /// Sends heartbeats and enforces deadlines. Completions have been polled for since `polled`, so
    /// what was overdue then really is.
    pub(crate) fn tick(&mut self, now: u64, polled: u64) {
        let settings = &self.port.settings;
        let is_overdue =
            |since: u64| polled.saturating_sub(since) > millis(settings.operation_timeout);
        if self.unfinished.front().is_some_and(|(_, started)| is_overdue(*started)) {
            self.qp.fail(CloseReason::TimedOut("an operation took longer than timeouts.operation"));
        } else if self.bulks.standing_since(now).is_some_and(is_overdue) {
            self.qp.fail(CloseReason::TimedOut("a transfer stood still for timeouts.operation"));
        } else if self.inbox.short_of_pool_since(now).is_some_and(is_overdue) {
            self.qp.fail(CloseReason::TimedOut(
                "the pool had no room for a message within timeouts.operation; raise pool.size",
            ));
        }
        if now.saturating_sub(self.probed_at) >= millis(settings.heartbeat)
            && self.qp.can_transfer()
        {
            self.probed_at = now;
            self.qp.probe();
        }
        // Lets the peer tell a quiet receiver from a stalled one.
        self.return_credit();
    }
}

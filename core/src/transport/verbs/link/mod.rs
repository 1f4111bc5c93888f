//! A connection's data path over verbs.

mod completing;
mod windows;

use std::collections::VecDeque;
use std::sync::Arc;

use super::card::Granted;
use super::credit::Credit;
use super::frames::Frames;
use super::heartbeat::Heartbeat;
use super::inbox::Inbox;
use super::operation::PostedOperation;
use super::outbox::{Haste, Outbox};
use super::packet::Flags;
use super::packet_queue::PacketQueue;
use super::request::KeyedAddress;
use super::transfers::Transfers;
use crate::base::{millis, unlikely};
use crate::memory::Tab;
use crate::stats::ConnMeters;
use crate::transport::{self, AnyLink, Borrowed, Local, Offer, Terms};
use crate::wire::Violation;
use crate::wire::frame::{self, Frame, Loan};
use crate::wire::tag::Tag;
use crate::{CloseReason, ConnId, Result, SharedBuf};
pub(super) use completing::Due;

bitflags::bitflags! {
    /// Why the next frame is not to leave at once.
    #[derive(Clone, Copy)]
    struct Holds: u8 {
        /// A frame was sent since the last flush, so more should share a packet.
        const BURST = 1;
        /// Packets, fillers or an operation wait before it. See [`Link::note_backlog`].
        const BACKLOG = 2;
    }
}

pub(crate) struct Link {
    /// First, so that it is destroyed before any buffer that the card may be using is dropped.
    packets: PacketQueue,
    outbox: Outbox,
    inbox: Inbox,
    holds: Holds,
    operations: VecDeque<PostedOperation>,
    /// The newest of them is not wholly staged. Packets wait for it, so that they arrive after it.
    is_operation_waiting: bool,
    /// A request has completed since they were last looked at.
    may_have_results: bool,
    /// So many of the oldest were reported as interrupted, and keep their buffers.
    abandoned: usize,
    started: usize,
    transfers: Transfers,
    granted: Granted,
    heartbeat: Heartbeat,
    conn: ConnId,
    local: Arc<Local>,
}

impl Link {
    pub(super) fn new(
        mut packets: PacketQueue,
        granted: Granted,
        offer: &Offer,
        credit: Credit,
        terms: Terms,
    ) -> Self {
        Self {
            inbox: Inbox::new(&mut packets, credit.shallow_window(), credit.adapts(), terms),
            outbox: Outbox::new(&packets, credit, terms),
            packets,
            holds: Holds::empty(),
            operations: VecDeque::new(),
            is_operation_waiting: false,
            may_have_results: false,
            abandoned: 0,
            started: 0,
            transfers: Transfers::default(),
            granted,
            heartbeat: Heartbeat::default(),
            conn: offer.conn,
            local: offer.local.clone(),
        }
    }

    /// On iWARP, a server may send nothing before its client has. So a client sends a header alone,
    /// which the server waits for.
    pub(super) fn let_client_begin(&mut self, is_client: bool) {
        match is_client {
            true => self.post_header(),
            false => self.packets.qp.withhold_sends(),
        }
    }

    /// The first frame since a flush leaves at once.
    #[inline(never)]
    fn begin_burst(&mut self) {
        debug_assert!(!self.has_backlog());
        self.holds = Holds::BURST;
        if !self.outbox.post_inline(&mut self.packets, &mut self.inbox.next) {
            unlikely();
            self.post(Haste::Flush);
        }
    }

    fn has_backlog(&self) -> bool {
        self.outbox.has_backlog() || self.is_operation_waiting
    }

    /// Updates `BACKLOG`. Call it after sealing a packet, taking a header or staging, so that a lone frame
    /// needs one test.
    fn note_backlog(&mut self) {
        self.holds.set(Holds::BACKLOG, self.has_backlog());
    }

    /// Sends the open packet on its way, to make room for a frame that does not fit in it.
    #[inline(never)]
    fn turn_to_next_packet(&mut self, body_len: usize) {
        self.outbox.open_for(&self.packets, body_len, self.holds.contains(Holds::BURST));
        self.post(Haste::WhenFull);
    }

    #[inline(always)]
    fn stage(&mut self, haste: Haste) {
        if self.is_operation_waiting {
            self.stage_newest_operation();
        }
        if !self.is_operation_waiting && self.outbox.has_unposted() {
            self.outbox.stage(&mut self.packets, &mut self.inbox.next, haste);
        }
        self.note_backlog();
    }

    /// Posts what credit allows, in one chain.
    #[inline(never)]
    fn post(&mut self, haste: Haste) {
        self.stage(haste);
        self.packets.qp.submit();
    }

    fn post_header(&mut self) {
        self.outbox.stage_alone(&mut self.packets, &mut self.inbox.next);
        self.packets.qp.submit();
    }

    #[inline(never)]
    fn post_what_is_due(&mut self) {
        self.post(Haste::Flush);
        if self.inbox.may_be_urgent() && self.inbox.is_urgent() {
            self.post_header();
        }
    }

    #[inline]
    fn check(&self) -> Result<(), CloseReason> {
        self.packets.qp.failure().cloned().map_or(Ok(()), Err)
    }
}

impl transport::Link for Link {
    type Frames<'a> = Frames<'a>;

    #[inline(always)]
    fn of(slot: &mut Option<AnyLink>) -> Option<&mut Self> {
        if let Some(AnyLink::Verbs(link)) = slot { Some(link) } else { None }
    }

    #[inline(always)]
    fn claim(&mut self, frame: Frame) -> Option<&mut [u8]> {
        if !self.outbox.takes(frame) {
            return None;
        }
        if self.outbox.fits(frame) {
            return self.outbox.claim(frame);
        }
        unlikely();
        self.turn_to_next_packet(frame.body_len);
        self.outbox.claim(frame)
    }

    #[inline(always)]
    fn commit(&mut self, frame: Frame) {
        self.outbox.commit(frame);
        if self.holds.is_empty() {
            self.begin_burst();
        }
    }

    /// Sealed packets and operations wait only for a completion, after which the link is tended.
    #[inline(always)]
    fn flush(&mut self) {
        self.holds.remove(Holds::BURST);
        if !self.outbox.is_open_empty() || self.inbox.may_be_urgent() {
            unlikely();
            self.post_what_is_due();
        }
    }

    /// The turn ends in a flush whatever it finds, and its answers can share the packet.
    #[inline(always)]
    fn begin_turn(&mut self) {
        self.holds.remove(Holds::BURST);
    }

    #[inline(always)]
    fn found_nothing(&mut self) {
        self.flush();
    }

    #[inline]
    fn has_room(&mut self) -> bool {
        self.outbox.has_room(&self.packets)
    }

    fn put_close(&mut self) -> bool {
        let has_room = self.has_room();
        if has_room {
            self.outbox.put_close(&self.packets);
            self.post(Haste::Now);
        }
        has_room
    }

    #[inline]
    fn can_lend(&mut self) -> bool {
        self.outbox.can_lend(&self.packets)
    }

    #[inline]
    fn reclaim(&mut self, tab: &mut Tab<'_>) {
        while let Some(buf) = self.outbox.take_return() {
            tab.take_back(buf);
        }
    }

    fn loans(&self) -> Box<dyn Iterator<Item = &SharedBuf> + '_> {
        Box::new(self.outbox.loans())
    }

    /// A deep window takes a message of a few KiB as it is, which spares the peer a READ.
    fn lend(&mut self, kind: u8, header: &[u8], body: SharedBuf, offset: usize) {
        if self.outbox.would_copy(body.len()) {
            self.inbox.next.flags |= Flags::WANTS_DEPTH;
            if self.put(frame::MESSAGE | kind & frame::TAGGED, header, &body) {
                return self.outbox.return_at_once(body);
            }
        }
        let KeyedAddress { address: place, key } = self.packets.card.pool.remote_at(offset);
        let loan = Loan { place, len: body.len(), key };
        self.outbox.put_loan(&self.packets, (kind, header, &loan.encode()), body);
        self.post(Haste::Now);
    }

    #[inline(always)]
    fn has_frame(&self) -> bool {
        self.packets.receives.has_unread()
    }

    #[inline(always)]
    fn frames(&mut self) -> Result<Option<Frames<'_>>, Violation> {
        self.inbox.frames(&mut self.packets)
    }

    #[inline(always)]
    fn consume(&mut self, frames: &Frames<'_>) {
        self.packets.receives.leave_unread(frames.unread().len());
    }

    fn peek_tags(&self, visit: &mut dyn FnMut(Tag)) {
        self.inbox.unread(&self.packets).filter_map(Tag::of).for_each(visit);
    }

    #[inline(always)]
    fn end_batch(&mut self) {
        self.inbox.release(&mut self.packets);
    }

    /// It was fetched ahead of its turn, if [`tend`](transport::Link::tend) found room.
    fn borrow(&mut self, _loan: Loan, tab: &mut Tab<'_>) -> Result<Borrowed<'_>, Violation> {
        if let Some(fetched) = self.inbox.take_fetched(&self.packets)? {
            return Ok(Borrowed::Fetched(fetched));
        }
        Ok(self.inbox.fetch(&mut self.packets, tab).map_or(Borrowed::NotYet, Borrowed::NoRoom))
    }

    fn forgo(&mut self, _loan: Loan) -> Result<(), Violation> {
        self.inbox.forgo();
        Ok(())
    }

    #[inline(always)]
    fn tend(&mut self, tab: &mut Tab<'_>) -> Result<(), CloseReason> {
        self.reclaim(tab);
        if self.has_backlog() {
            self.post(Haste::Flush);
        }
        if self.inbox.has_loans() {
            self.inbox.fetch(&mut self.packets, tab);
        }
        self.check()
    }

    #[inline]
    fn is_waiting(&self) -> bool {
        self.inbox.has_loans() || self.outbox.has_returns()
    }

    #[inline(always)]
    fn shows_what_it_awaits(&self) -> bool {
        !self.inbox.has_loans()
            && !self.holds.contains(Holds::BACKLOG)
            && self.transfers.get(0).is_none()
            && self.packets.qp.failure().is_none()
    }

    #[inline]
    fn has_unreported_work(&self) -> bool {
        self.may_have_results || self.outbox.has_returns()
    }

    fn needs_ticks(&self) -> bool {
        true
    }

    fn tick(&mut self, now: u64, polled: u64) -> Result<(), CloseReason> {
        let (settings, qp) = (&self.local.settings, &mut self.packets.qp);
        let is_overdue =
            |since: u64| polled.saturating_sub(since) > millis(settings.operation_timeout);
        if self.operations.front().is_some_and(|oldest| is_overdue(oldest.started_at)) {
            qp.fail(CloseReason::TimedOut("an operation took longer than timeouts.operation"));
        } else if self.transfers.standing_since(now).is_some_and(is_overdue) {
            qp.fail(CloseReason::TimedOut("a transfer stood still for timeouts.operation"));
        }
        self.heartbeat.keep(&mut self.packets, settings, now, polled);
        if let Err(reason) = self.packets.card.queue.check() {
            self.packets.qp.fail(reason);
        }
        self.inbox.review_window(&mut self.packets, now);
        // Credit lets the peer tell a quiet receiver from a stalled one.
        let finished = self.packets.receives.finished();
        self.inbox.post_receives(&mut self.packets, finished);
        // A packet that waits to be filled would keep a shared buffer for as long as the peer is frozen.
        if self.outbox.has_unposted() || self.is_operation_waiting {
            self.post(Haste::Now);
        }
        if self.inbox.next.credits > 0 || self.inbox.is_urgent() {
            self.post_header();
        }
        self.outbox.release_unused(&self.packets);
        // No completion reports a post that failed.
        self.check()
    }

    fn is_settled(&self) -> bool {
        self.outbox.is_settled(&self.packets)
    }

    fn halt(&mut self) {
        self.packets.qp.fail(CloseReason::Aborted);
    }

    fn backlog(&self) -> Option<u64> {
        self.outbox.backlog()
    }

    fn untaken_bytes(&self) -> usize {
        self.outbox.untaken_bytes()
    }

    #[inline]
    fn show_levels(&self, meters: &ConnMeters) {
        meters.lent_bytes.set(self.outbox.lent_bytes() as u64);
        meters.credits.set(self.outbox.credits_left() as u64);
        meters.packets_out.set(self.outbox.packets() as u64);
        meters.packets_in.set(self.packets.receives.waiting() as u64);
    }
}

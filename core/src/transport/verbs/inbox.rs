//! Packets that have arrived, the fetches of the loans among them, and the credit owed for them.

use std::collections::VecDeque;

use super::card::Demand;
use super::frames::{FrameShape, Frames};
use super::landing::ReadFor;
use super::operation::PostedOperation;
use super::packet::{Flags, HEADER, Header, MOST_HEADERS};
use super::packet_queue::PacketQueue;
use super::receives::Keep;
use super::request::KeyedAddress;
use crate::Outcome;
use crate::base::unlikely;
use crate::memory::{Charged, Receipt, Shortage, Tab};
use crate::transport::{Action, Frames as _, Terms};
use crate::wire::Violation;
use crate::wire::frame::{self, Incoming, Loan};

/// The credits that are returned together from a deep window. Its sender can post four more packets
/// that are not full while they are on their way.
const DEEP_BATCH: usize = 5;
/// While shared buffers are short, a deep window that is not wanted for so many milliseconds goes.
const UNWANTED_MS: u64 = 1000;

const NO_CREDIT: Violation = "the peer sent without credit";

#[derive(Default)]
pub(super) struct Inbox {
    /// What the next packet to the peer will tell it.
    pub(super) next: Header,
    /// Set when that may be too urgent to wait for one, and cleared by a closer look.
    may_be_urgent: bool,
    /// The sender is waiting for a loan's credit, to have its buffer back.
    owes_loan: bool,
    /// So many credits are returned without waiting for a packet to carry them.
    batch: usize,
    /// Finished buffers are posted again once so many credits are owed. That is one short of a batch,
    /// so that in an exchange an answer carries them, or 0 while the oldest packet's loan has been taken.
    repost_at: usize,
    has_taken_loan: bool,
    last_shape: FrameShape,
    /// Loans that have no buffer yet. Older ones, which have one, are in `fetches`.
    announced: VecDeque<Loan>,
    fetches: VecDeque<PostedOperation>,
    /// One for each fetch.
    receipts: VecDeque<Receipt>,
    credits: usize,
    /// The packets that an honest peer can have unacknowledged.
    most_packets: usize,
    adapts: bool,
    /// The first tick since the peer last asked for depth.
    unwanted_since: Option<u64>,
    terms: Terms,
}

impl Inbox {
    pub(super) fn new(
        packets: &mut PacketQueue,
        credits: usize,
        adapts: bool,
        terms: Terms,
    ) -> Self {
        // A client posts its receives before it knows what the server can do.
        if packets.receives.is_deep() && !adapts {
            packets.use_own_buffers();
        }
        let mut inbox = Self {
            announced: VecDeque::with_capacity(credits + 1),
            fetches: VecDeque::with_capacity(credits + 1),
            receipts: VecDeque::with_capacity(credits + 1),
            credits,
            most_packets: if adapts { packets.sizes.receive_slots() } else { credits },
            adapts,
            terms,
            ..Self::default()
        };
        inbox.fit_to_window(packets);
        inbox
    }

    fn fit_to_window(&mut self, packets: &PacketQueue) {
        self.batch = if packets.receives.is_deep() { DEEP_BATCH } else { self.credits.div_ceil(2) };
        self.note_taken_loan(self.has_taken_loan);
    }

    fn note_taken_loan(&mut self, has_taken_loan: bool) {
        self.has_taken_loan = has_taken_loan;
        self.repost_at = if has_taken_loan { 0 } else { self.batch - 1 };
    }

    /// Takes in a packet that is not [plain](Header::plain_credits), and gives its header.
    pub(super) fn arrive(
        &mut self,
        packets: &mut PacketQueue,
        number: usize,
        len: usize,
    ) -> Result<Header, Violation> {
        let (mut header, finished) = (Header::default(), packets.receives.finished());
        let unacknowledged = packets.receives.waiting() + finished + usize::from(self.next.credits);
        packets.receives.arrive(number, len, |packet| {
            header = Header::decode(packet)?;
            if packet.len() == HEADER {
                return Ok(Keep::Nothing);
            } else if unacknowledged >= self.most_packets {
                return Err(NO_CREDIT);
            }
            match header.flags.contains(Flags::LOAN) {
                true => self.announce(packet).map(|()| Keep::Loan),
                false => Ok(Keep::Frames),
            }
        })?;
        if len == HEADER {
            // The peer may send the next as soon as we have used the credit in this one.
            self.post_receives(packets, finished);
            self.count_header(header)?;
        }
        if self.adapts && header.flags.contains(Flags::WANTS_DEPTH) {
            self.deepen(packets);
        }
        Ok(header)
    }

    fn count_header(&mut self, header: Header) -> Result<(), Violation> {
        if self.adapts && !header.flags.contains(Flags::FILLER) {
            if self.next.headers == MOST_HEADERS {
                return Err(NO_CREDIT);
            }
            self.next.headers += 1;
            self.may_be_urgent |= self.next.headers + 1 >= MOST_HEADERS;
        }
        Ok(())
    }

    #[cold]
    fn announce(&mut self, packet: &[u8]) -> Result<(), Violation> {
        let mut frames =
            Frames::new(&packet[HEADER..], &mut FrameShape::default(), self.terms.small_message)?;
        let loan = frames.current();
        frames.step_past();
        if loan.kind & frame::KIND_MASK != frame::LOAN || !frames.unread().is_empty() {
            return Err("a loan is not alone in its packet");
        }
        self.announced.push_back(Loan::decode(loan.body, self.terms.max_receive)?);
        Ok(())
    }

    /// What is left of the oldest packet, which stays in place until it is released.
    #[inline(always)]
    pub(super) fn frames<'a>(
        &mut self,
        packets: &'a mut PacketQueue,
    ) -> Result<Option<Frames<'a>>, Violation> {
        let receives = &packets.receives;
        if receives.unread().is_empty() && !(receives.has_unread() && self.turn_to_next(packets)) {
            return Ok(None);
        }
        Frames::new(packets.receives.unread(), &mut self.last_shape, self.terms.max_copied)
            .map(Some)
    }

    /// The frames of all the packets that have arrived.
    pub(super) fn unread<'a>(
        &self,
        packets: &'a PacketQueue,
    ) -> impl Iterator<Item = Incoming<'a>> {
        let longest_body = self.terms.max_copied;
        packets.receives.all_unread().flat_map(move |mut bytes| {
            std::iter::from_fn(move || {
                let mut frames =
                    Frames::new(bytes, &mut FrameShape::default(), longest_body).ok()?;
                frames.step_past();
                bytes = frames.unread();
                Some(frames.current())
            })
        })
    }

    #[inline(never)]
    fn turn_to_next(&mut self, packets: &mut PacketQueue) -> bool {
        self.release(packets);
        !packets.receives.unread().is_empty()
    }

    /// Lets the oldest packet go, if its frames are all consumed.
    #[inline(always)]
    pub(super) fn release(&mut self, packets: &mut PacketQueue) {
        if packets.receives.finish_oldest()
            && packets.receives.finished() + usize::from(self.next.credits) >= self.repost_at
        {
            self.post_released(packets);
        }
    }

    #[inline(never)]
    fn post_released(&mut self, packets: &mut PacketQueue) {
        if self.has_taken_loan | self.owes_loan {
            unlikely();
            self.owes_loan = self.has_taken_loan || self.next.credits > 0;
            self.note_taken_loan(false);
        }
        self.post_receives(packets, packets.receives.finished());
    }

    /// Posts the finished buffers, of which `credits` held frames.
    #[inline(always)]
    pub(super) fn post_receives(&mut self, packets: &mut PacketQueue, credits: usize) {
        let owed = usize::from(self.next.credits) + credits;
        if owed > self.most_packets {
            return packets.qp.fail_for(NO_CREDIT);
        }
        self.next.credits = owed as u8;
        if self.owes_loan || owed >= self.batch {
            self.may_be_urgent = true;
        }
        packets.post_finished_receives();
    }

    #[inline(always)]
    pub(super) fn may_be_urgent(&self) -> bool {
        self.may_be_urgent
    }

    /// Whether [`next`](Self::next) should go now, without waiting for a packet to carry it.
    pub(super) fn is_urgent(&mut self) -> bool {
        let Header { flags, credits, headers, .. } = self.next;
        self.owes_loan &= credits > 0;
        self.may_be_urgent = self.owes_loan
            || usize::from(credits) >= self.batch
            || headers + 1 >= MOST_HEADERS
            || flags.contains(Flags::RESIZED);
        self.may_be_urgent
    }

    fn deepen(&mut self, packets: &mut PacketQueue) {
        self.unwanted_since = None;
        if !packets.receives.is_deep()
            && self.can_resize(packets)
            && let Some(window) = packets.deep_window(Demand::Shown)
        {
            self.resize(packets, |packets| packets.use_deep_window(window));
        }
    }

    /// Gives up a deep window that others may have more use for.
    pub(super) fn review_window(&mut self, packets: &mut PacketQueue, now: u64) {
        if packets.receives.is_deep()
            && now.saturating_sub(*self.unwanted_since.get_or_insert(now)) >= UNWANTED_MS
            && self.can_resize(packets)
            && !packets.card.has_deep_window()
        {
            self.resize(packets, PacketQueue::use_own_buffers);
        }
    }

    fn can_resize(&self, packets: &PacketQueue) -> bool {
        !packets.receives.is_changing() && !self.next.flags.contains(Flags::RESIZED)
    }

    fn resize(&mut self, packets: &mut PacketQueue, change: impl FnOnce(&mut PacketQueue)) {
        self.post_receives(packets, packets.receives.finished());
        self.next.flags |= Flags::RESIZED;
        (self.next.posts, self.may_be_urgent) = (packets.receives.posts(), true);
        change(packets);
        self.fit_to_window(packets);
    }

    /// Starts to fetch loans, in order, as far as the account admits them. If it refuses the oldest
    /// of all, this says why.
    pub(super) fn fetch(
        &mut self,
        packets: &mut PacketQueue,
        tab: &mut Tab<'_>,
    ) -> Option<Shortage> {
        if packets.qp.failure().is_some() {
            return None;
        }
        while let Some(&Loan { place, len, key }) = self.announced.front() {
            let Charged { receipt, buf } = match tab.fetch(len) {
                Ok(room) => room,
                Err(shortage) if self.fetches.is_empty() => return Some(shortage),
                Err(_) => break,
            };
            self.announced.pop_front();
            self.receipts.push_back(receipt);
            let remote = KeyedAddress { address: place, key };
            self.fetches.push_back(PostedOperation::new(Action::Read(buf), remote, 0));
        }
        let _all_staged = self.fetches.iter_mut().all(|fetch| fetch.stage(packets, ReadFor::Fetch));
        packets.qp.submit();
        None
    }

    /// The bytes of the loan in the oldest packet, once they are here.
    pub(super) fn take_fetched(
        &mut self,
        packets: &PacketQueue,
    ) -> Result<Option<Charged>, Violation> {
        if !packets.receives.is_at_loan() {
            return Err("a loan is not marked in its packet");
        }
        let Some((_, Outcome::Read(buf))) =
            PostedOperation::take_if_complete(&mut self.fetches, packets, drop)
        else {
            return Ok(None);
        };
        self.note_taken_loan(true);
        Ok(self.receipts.pop_front().map(|receipt| Charged { receipt, buf }))
    }

    /// Leaves the oldest loan, whose fetch has not begun, unread.
    pub(super) fn forgo(&mut self) {
        self.announced.pop_front();
        self.note_taken_loan(true);
    }

    #[inline(always)]
    pub(super) fn has_loans(&self) -> bool {
        !self.announced.is_empty() || !self.fetches.is_empty()
    }
}

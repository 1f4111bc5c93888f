//! Packets on their way out.
//!
//! One is open, and collects frames for as long as it cannot or need not be posted. A buffer is free
//! once the peer's card has its packet, so a frozen peer holds none for long. A loan is back when
//! its packet's credit is.

use std::collections::VecDeque;
use std::mem;
use std::ops::Range;

use super::buffers::Buffer;
use super::credit::Credit;
use super::packet::{self, DEEP_BUFFER, DEEP_RECEIVES, Flags, HEADER, Header};
use super::packet_queue::PacketQueue;
use super::request::KeyedAddress;
use crate::SharedBuf;
use crate::transport::Terms;
use crate::wire::Violation;
use crate::wire::frame::{self, Frame, Grant, MAX_HEADER, WORD};

/// A packet that is closed to further frames, and has yet to be posted.
struct Sealed {
    buffer: Buffer,
    len: u32,
    cargo: Cargo,
}

enum Cargo {
    Frames,
    Loan,
    /// A grant that waits for its registration, and where its body is.
    Grant(u8),
    Last,
}

/// A buffer that the card may read until its request completes. The peer's credit frees it sooner only if
/// it is the connection's own, since a shared buffer could be refilled with data for another peer.
struct Posted {
    buffer: Buffer,
    request: u64,
    packet: u64,
}

/// When the open packet is posted.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Haste {
    WhenFull,
    /// Now, unless the peer is far enough behind for it to fill up meanwhile.
    Flush,
    Now,
}

#[derive(Default)]
pub(super) struct Outbox {
    /// It has no bytes while there is no buffer for it.
    open: Buffer,
    /// Where its next frame goes. This and the next are narrow, so that no sum of them can overflow.
    cursor: u32,
    /// The longest body that the peer's window takes.
    longest: u32,
    credit: Credit,
    /// Oldest first. All that is posted is older still.
    sealed: VecDeque<Sealed>,
    posted: VecDeque<Posted>,
    spare: Vec<Buffer>,
    /// Each loan, and how many packets must be acknowledged for it to be back.
    loans: VecDeque<(u64, SharedBuf)>,
    most_loans: usize,
    lent_bytes: usize,
    /// The request that carried the closing frame.
    last_request: Option<u64>,
    terms: Terms,
}

impl Outbox {
    pub(super) fn new(packets: &PacketQueue, credit: Credit, terms: Terms) -> Self {
        let credits = credit.shallow_window();
        let mut spare = Vec::with_capacity(packets.sizes.send_buffers() + 1);
        spare.extend(std::iter::from_fn(|| packets.own_buffers.take(packets.user)));
        let most_packets = if credit.adapts() { DEEP_RECEIVES } else { credits + 1 };
        let mut outbox = Self {
            cursor: HEADER as u32,
            credit,
            sealed: VecDeque::with_capacity(most_packets),
            posted: VecDeque::with_capacity(packets.sizes.send_slots()),
            spare,
            loans: VecDeque::with_capacity(credits + 1),
            most_loans: credits + 1,
            terms,
            ..Self::default()
        };
        outbox.fit_to_window();
        outbox
    }

    fn fit_to_window(&mut self) {
        let Terms { small_message, max_copied, can_lend, .. } = self.terms;
        // A message that could not be lent must not pass only while the window is deep.
        let longest = if self.credit.is_deep() && can_lend { max_copied } else { small_message };
        self.longest = longest as u32;
    }

    /// The length of the peer's own buffers.
    fn short_len(&self) -> usize {
        packet::buffer_len(self.terms.small_message)
    }

    /// The longest packet that the peer's window takes now.
    fn packet_len(&self) -> usize {
        if self.credit.is_deep() { DEEP_BUFFER } else { self.short_len() }
    }

    #[inline(always)]
    fn cursor(&self) -> usize {
        self.cursor as usize
    }

    #[inline(always)]
    pub(super) fn is_open_empty(&self) -> bool {
        self.cursor() == HEADER
    }

    /// Those that the peer has yet to finish with.
    pub(super) fn packets(&self) -> usize {
        self.credit.unacknowledged() + self.sealed.len() + usize::from(!self.is_open_empty())
    }

    pub(super) fn credits_left(&self) -> usize {
        self.credit.left()
    }

    /// A packet counts as full.
    pub(super) fn untaken_bytes(&self) -> usize {
        self.packets() * self.packet_len() + self.lent_bytes
    }

    pub(super) fn lent_bytes(&self) -> usize {
        self.lent_bytes
    }

    /// Whether an empty packet can be had. If so, it has a buffer ready.
    pub(super) fn has_room(&mut self, packets: &PacketQueue) -> bool {
        if self.packets() >= self.credit.most_packets() {
            return false;
        }
        self.recycle(packets);
        if self.spare.is_empty() && (self.open.is_empty() || !self.is_open_empty()) {
            self.spare.extend(packets.card.send_buffer(packets.user));
            return !self.spare.is_empty();
        }
        true
    }

    pub(super) fn can_lend(&mut self, packets: &PacketQueue) -> bool {
        self.loans.len() < self.most_loans && self.has_room(packets)
    }

    /// Whether a message of this length would not be lent in a deep window.
    pub(super) fn would_copy(&self, len: usize) -> bool {
        len <= self.terms.max_copied
    }

    #[inline(always)]
    pub(super) fn takes(&self, frame: Frame) -> bool {
        frame.header_len <= MAX_HEADER && frame.body_len <= self.longest as usize
    }

    /// Where the frame's content would go.
    #[inline(always)]
    fn content(&self, frame: Frame) -> Range<usize> {
        let start = self.cursor() + WORD;
        start..start + frame.content_len()
    }

    /// Whether a frame that it [takes](Self::takes) fits in what is left of the open packet.
    #[inline(always)]
    pub(super) fn fits(&self, frame: Frame) -> bool {
        self.content(frame).end <= self.open.len()
    }

    /// Seals the open packet and opens one for such a body, if there is room. More frames are likely
    /// to follow `in_burst`.
    pub(super) fn open_for(&mut self, packets: &PacketQueue, body_len: usize, in_burst: bool) {
        self.seal(Cargo::Frames);
        if !self.has_room(packets) {
            return;
        }
        let wants_long =
            in_burst || !self.credit.admits_partial() || body_len > self.terms.small_message;
        let long =
            (self.credit.is_deep() && wants_long).then(|| packets.card.send_buffer(packets.user));
        if let Some(buffer) = long.flatten().or_else(|| self.spare.pop()) {
            let unused = mem::replace(&mut self.open, buffer);
            self.put_by(packets, unused);
        }
        self.open.limit_to(self.packet_len());
    }

    /// Room for the content of a frame that [fits](Self::fits).
    #[inline(always)]
    pub(super) fn claim(&mut self, frame: Frame) -> Option<&mut [u8]> {
        let content = self.content(frame);
        self.open.get_mut(content)
    }

    #[inline(always)]
    pub(super) fn commit(&mut self, frame: Frame) {
        let at = self.cursor();
        self.open[at..at + WORD].copy_from_slice(&frame.encode().to_le_bytes());
        self.cursor = packet::end_of(at, frame.content_len()) as u32;
    }

    fn seal(&mut self, cargo: Cargo) {
        if !self.is_open_empty() {
            let buffer = mem::take(&mut self.open);
            let len = mem::replace(&mut self.cursor, HEADER as u32);
            self.sealed.push_back(Sealed { buffer, len, cargo });
        }
    }

    /// Keeps a buffer that is the connection's own, and gives a shared one back.
    fn put_by(&mut self, packets: &PacketQueue, buffer: Buffer) {
        if buffer.is_from(&packets.own_buffers) {
            self.spare.push(buffer);
        }
    }

    /// Takes back the buffers that the card has finished with.
    #[inline]
    pub(super) fn recycle(&mut self, packets: &PacketQueue) {
        while let Some(Posted { buffer, request, packet }) = self.posted.front()
            && (packets.qp.has_completed(*request)
                || *packet <= self.credit.acknowledged() && buffer.is_from(&packets.own_buffers))
            && let Some(Posted { buffer, .. }) = self.posted.pop_front()
        {
            self.put_by(packets, buffer);
        }
    }

    /// Gives back the shared buffers that the card does not have. A packet that waits for credit,
    /// as it would for as long as the peer is frozen, moves to one of the connection's own.
    pub(super) fn release_unused(&mut self, packets: &PacketQueue) {
        self.recycle(packets);
        self.spare.retain(|buffer| buffer.is_from(&packets.own_buffers));
        let (short_len, is_open_empty) = (self.short_len(), self.is_open_empty());
        if is_open_empty && !self.open.is_from(&packets.own_buffers) {
            self.open = Buffer::default();
        }
        let newest = match is_open_empty {
            true => self.sealed.back_mut().map(|sealed| &mut sealed.buffer),
            false => Some(&mut self.open),
        };
        if let Some(waiting) = newest
            && waiting.len() == short_len
            && !waiting.is_from(&packets.own_buffers)
            && let Some(mut own) = self.spare.pop()
        {
            own.limit_to(short_len);
            own.copy_from_slice(waiting);
            *waiting = own;
        }
    }

    /// Puts a frame in a packet of its own. Needs [`has_room`](Self::has_room).
    fn put_alone(
        &mut self,
        packets: &PacketQueue,
        (kind, header, body): (u8, &[u8], &[u8]),
        cargo: Cargo,
    ) {
        let frame = Frame::new(kind, header.len(), body.len());
        self.open_for(packets, body.len(), false);
        frame.fill(self.claim(frame).expect("there is room"), header, body);
        self.commit(frame);
        self.seal(cargo);
    }

    pub(super) fn put_loan(
        &mut self,
        packets: &PacketQueue,
        frame: (u8, &[u8], &[u8]),
        buf: SharedBuf,
    ) {
        self.put_alone(packets, frame, Cargo::Loan);
        self.lent_bytes += buf.len();
        self.loans.push_back((self.credit.posted() + self.sealed.len() as u64, buf));
    }

    /// Counts a buffer that was copied after all as a loan that is back.
    pub(super) fn return_at_once(&mut self, buf: SharedBuf) {
        self.lent_bytes += buf.len();
        self.loans.push_front((0, buf));
    }

    /// The packet, and all behind it, wait for [`complete_grant`](Self::complete_grant).
    pub(super) fn put_grant(&mut self, packets: &PacketQueue, header: &[u8], grant: Grant) {
        let body_at = HEADER + WORD + Frame::new(frame::GRANT, header.len(), 0).body_offset();
        self.put_alone(
            packets,
            (frame::GRANT, header, &grant.encode()),
            Cargo::Grant(body_at as u8),
        );
    }

    pub(super) fn put_close(&mut self, packets: &PacketQueue) {
        self.put_alone(packets, (frame::CLOSE, &[], &[]), Cargo::Last);
    }

    /// Fills in the oldest waiting grant.
    pub(super) fn complete_grant(&mut self, start: KeyedAddress) {
        for sealed in &mut self.sealed {
            if let Cargo::Grant(body_at) = sealed.cargo {
                let body = &mut sealed.buffer[body_at.into()..sealed.len as usize];
                let mut grant = Grant::decode(body).expect("it was written here");
                (grant.key.address, grant.key.rkey) = (start.address, start.key);
                body.copy_from_slice(&grant.encode());
                return sealed.cargo = Cargo::Frames;
            }
        }
    }

    #[inline(always)]
    pub(super) fn has_backlog(&self) -> bool {
        !self.sealed.is_empty() || self.credit.must_fill()
    }

    /// Whether anything has not been posted yet.
    #[inline(always)]
    pub(super) fn has_unposted(&self) -> bool {
        !self.is_open_empty() || self.has_backlog()
    }

    /// Posts the open packet, which has frames, if it can go inline. Its buffer then stays open.
    /// There must be no [backlog](Self::has_backlog).
    #[inline(always)]
    pub(super) fn post_inline(&mut self, packets: &mut PacketQueue, next: &mut Header) -> bool {
        if !self.credit.admits_partial() {
            return false;
        }
        let packet = &mut self.open[..self.cursor as usize];
        if !packets.qp.can_send_inline(packet.len()) {
            return false;
        }
        packet[..HEADER].copy_from_slice(&mem::take(next).encode());
        self.credit.spend_plainly();
        self.cursor = HEADER as u32;
        packets.qp.send_inline(packet);
        true
    }

    /// Stages what credit allows. The first packet gets `next` as its header.
    pub(super) fn stage(&mut self, packets: &mut PacketQueue, next: &mut Header, haste: Haste) {
        while packets.can_send() {
            let is_due = match haste {
                Haste::WhenFull => false,
                Haste::Flush => self.credit.admits_partial(),
                Haste::Now => self.credit.left() > 0,
            };
            if is_due && self.sealed.is_empty() {
                self.seal(Cargo::Frames);
            }
            match self.sealed.front() {
                Some(Sealed { cargo: Cargo::Grant(..), .. }) => return,
                Some(oldest) if self.credit.admits(oldest.len as usize > self.short_len()) => {
                    self.stage_oldest(packets, next)
                }
                _ if self.credit.must_fill() => self.stage_header(packets, next),
                _ => break,
            }
        }
        if self.credit.adapts() && self.has_unposted() && !self.credit.admits_partial() {
            next.flags |= Flags::WANTS_DEPTH;
        }
    }

    fn stage_oldest(&mut self, packets: &mut PacketQueue, next: &mut Header) {
        let Some(Sealed { mut buffer, len, cargo }) = self.sealed.pop_front() else { return };
        let (mut header, len) = (mem::take(next), len as usize);
        header.flags.set(Flags::LOAN, matches!(cargo, Cargo::Loan));
        if len > self.short_len() {
            header.flags |= Flags::WANTS_DEPTH;
        }
        buffer[..HEADER].copy_from_slice(&header.encode());
        self.recycle(packets);
        // Its credit may be long in coming, and somebody may need the buffer before then.
        let is_own = |buffer: &Buffer| buffer.is_from(&packets.own_buffers);
        let is_needed = !is_own(&buffer) || !self.spare.iter().any(is_own);
        let is_last = matches!(cargo, Cargo::Last);
        packets.stage_send(&buffer, len, is_needed || is_last);
        self.credit.spend();
        let (request, packet) = (packets.qp.latest(), self.credit.posted());
        self.posted.push_back(Posted { buffer, request, packet });
        if is_last {
            self.last_request = Some(request);
        }
    }

    fn stage_header(&mut self, packets: &mut PacketQueue, next: &mut Header) {
        let mut header = mem::take(next);
        header.flags |= self.credit.spend_alone();
        packets.stage_word(header.encode());
    }

    /// Stages `next` by itself, if that is possible now.
    pub(super) fn stage_alone(&mut self, packets: &mut PacketQueue, next: &mut Header) {
        if packets.can_send() && self.credit.admits_alone(*next) {
            self.stage_header(packets, next);
        }
    }

    #[inline(always)]
    pub(super) fn take_credits(&mut self, credits: u8) -> Result<(), Violation> {
        self.credit.take_credits(credits)
    }

    /// Takes all that a header of the peer's says about its receives.
    pub(super) fn take_header(
        &mut self,
        packets: &PacketQueue,
        header: Header,
    ) -> Result<(), Violation> {
        self.take_credits(header.credits)?;
        if self.credit.take_rest(header)? {
            // What is open was sized for the former window.
            self.seal(Cargo::Frames);
            let unused = mem::take(&mut self.open);
            self.put_by(packets, unused);
            self.fit_to_window();
        }
        Ok(())
    }

    #[inline(always)]
    pub(super) fn has_loans(&self) -> bool {
        !self.loans.is_empty()
    }

    /// Whether the peer has finished with a loan.
    #[inline(always)]
    pub(super) fn has_returns(&self) -> bool {
        self.loans.front().is_some_and(|(due, _)| *due <= self.credit.acknowledged())
    }

    #[inline]
    pub(super) fn take_return(&mut self) -> Option<SharedBuf> {
        let (_, buf) = self.has_returns().then(|| self.loans.pop_front())??;
        self.lent_bytes -= buf.len();
        Some(buf)
    }

    pub(super) fn loans(&self) -> impl Iterator<Item = &SharedBuf> {
        self.loans.iter().map(|(_, buf)| buf)
    }

    /// Whether the closing frame has reached the peer's card, and every loan has been read.
    pub(super) fn is_settled(&self, packets: &PacketQueue) -> bool {
        self.lent_bytes == 0
            && self.last_request.is_some_and(|request| packets.qp.has_completed(request))
    }

    pub(super) fn backlog(&self) -> Option<u64> {
        (self.credit.unacknowledged() > 0).then_some(self.credit.acknowledged())
    }
}

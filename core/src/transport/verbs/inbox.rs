//! Packets that have arrived, the fetches of the loans among them, and the credit owed for them.

use std::collections::VecDeque;

use sidelane_mempool::Pool;

use super::packet::{self, Frames, HEADER, Header};
use super::queue_pair::{Place, QueuePair};
use super::transfer::Transfer;
use crate::transport::frame::{self, Incoming, Loan};
use crate::transport::{Action, Terms, Violation};
use crate::{Buf, Outcome};

struct Arrived {
    buffer: usize,
    len: usize,
    is_loan: bool,
}

pub(super) struct Inbox {
    packets: VecDeque<Arrived>,
    /// Where the next frame is in the oldest packet, and where the one last peeked at ends.
    cursor: usize,
    peeked_end: usize,
    /// Loans that have no buffer yet, and before them those that have.
    announced: VecDeque<Loan>,
    fetches: VecDeque<Transfer>,
    fetched_bytes: usize,
    is_short_of_pool: bool,
    short_of_pool_since: Option<u64>,
    pub(super) owed: u8,
    /// The sender is waiting for a loan's credit, to have its buffer back.
    owes_loan: bool,
    credits: usize,
    terms: Terms,
}

impl Inbox {
    pub(super) fn new(credits: usize, terms: Terms) -> Self {
        Self {
            packets: VecDeque::with_capacity(credits),
            cursor: HEADER,
            peeked_end: HEADER,
            announced: VecDeque::with_capacity(credits),
            fetches: VecDeque::with_capacity(credits),
            fetched_bytes: 0,
            is_short_of_pool: false,
            short_of_pool_since: None,
            owed: 0,
            owes_loan: false,
            credits,
            terms,
        }
    }

    /// Takes a packet in, and returns the credits that came with it.
    #[inline(always)]
    pub(super) fn arrive(
        &mut self,
        qp: &mut QueuePair,
        buffer: usize,
        len: usize,
    ) -> Result<usize, Violation> {
        let packet = &qp.received(buffer)[..len];
        let Header { is_loan, credits } = Header::decode(packet)?;
        if len == HEADER {
            qp.post_receive(buffer);
            return Ok(credits.into());
        }
        if self.packets.len() + usize::from(self.owed) >= self.credits {
            return Err("the peer sent without credit");
        }
        if is_loan {
            self.announce(packet)?;
        }
        self.packets.push_back(Arrived { buffer, len, is_loan });
        Ok(credits.into())
    }

    #[cold]
    fn announce(&mut self, packet: &[u8]) -> Result<(), Violation> {
        let (frame, content) = packet::frame_at(packet, HEADER, self.terms.small_message)?;
        if frame.kind & frame::KIND_MASK != frame::LOAN
            || HEADER + packet::span(content.len()) != packet.len()
        {
            return Err("a loan is not alone in its packet");
        }
        self.announced.push_back(Loan::decode(frame.over(content).body, self.terms.max_receive)?);
        Ok(())
    }

    /// What is left of the oldest packet, which stays in place until it is released.
    #[inline(always)]
    pub(super) fn frames<'a>(&self, qp: &'a QueuePair) -> Option<Frames<'a>> {
        let arrived = self.packets.front()?;
        let rest = qp.received(arrived.buffer).get(self.cursor..arrived.len)?;
        Some(Frames::new(rest, self.terms.small_message))
    }

    /// Steps past those that were taken.
    #[inline(always)]
    pub(super) fn consume_frames(&mut self, frames: &Frames<'_>) {
        self.cursor += frames.taken();
    }

    #[inline]
    pub(super) fn peek<'a>(
        &mut self,
        qp: &'a mut QueuePair,
    ) -> Result<Option<Incoming<'a>>, Violation> {
        self.release(qp);
        let Some(arrived) = self.packets.front() else { return Ok(None) };
        let packet = &qp.received(arrived.buffer)[..arrived.len];
        let (frame, content) = packet::frame_at(packet, self.cursor, self.terms.small_message)?;
        self.peeked_end = self.cursor + packet::span(content.len());
        Ok(Some(frame.over(content)))
    }

    #[inline]
    pub(super) fn consume(&mut self) {
        self.cursor = self.peeked_end;
    }

    /// Posts the oldest packet's buffer again, if its frames are all consumed.
    #[inline(always)]
    pub(super) fn release(&mut self, qp: &mut QueuePair) {
        if let Some(&Arrived { buffer, len, is_loan }) = self.packets.front()
            && self.cursor >= len
        {
            self.packets.pop_front();
            qp.post_receive(buffer);
            self.owes_loan = is_loan || (self.owes_loan && self.owed > 0);
            self.owed += 1;
            self.cursor = HEADER;
        }
    }

    /// Whether to return credit now, without waiting for a packet to carry it.
    #[inline]
    pub(super) fn owes_urgently(&self) -> bool {
        self.owed > 0 && (self.owes_loan || 2 * usize::from(self.owed) >= self.credits)
    }

    /// Starts to fetch loans, in order, while no more than `allowance` bytes are taken up.
    pub(super) fn fetch(&mut self, qp: &mut QueuePair, pool: &mut Pool, allowance: Option<usize>) {
        self.is_short_of_pool = false;
        while let Some(&Loan { place, len, key }) = self.announced.front()
            && allowance.is_some_and(|allowance| self.fetched_bytes <= allowance)
        {
            let Some(buf) = pool.alloc(len) else {
                self.is_short_of_pool = self.fetches.is_empty();
                break;
            };
            self.announced.pop_front();
            self.short_of_pool_since = None;
            self.fetched_bytes += len;
            self.fetches.push_back(Transfer::new(
                Action::Read(buf),
                Place { address: place, key },
                0,
            ));
        }
        let _all_posted = self.fetches.iter_mut().all(|fetch| fetch.post(qp));
    }

    /// The bytes of the loan in the oldest packet, once they are here.
    pub(super) fn take_fetched(&mut self, qp: &QueuePair) -> Result<Option<Buf>, Violation> {
        if !self.packets.front().is_some_and(|arrived| arrived.is_loan) {
            return Err("a loan is not marked in its packet");
        }
        let Some(Outcome::Read(buf)) = Transfer::take_if_complete(&mut self.fetches, qp) else {
            return Ok(None);
        };
        self.fetched_bytes -= buf.len();
        Ok(Some(buf))
    }

    /// Since when the next loan has waited for room in the pool, counting from `now` if that is new.
    pub(super) fn short_of_pool_since(&mut self, now: u64) -> Option<u64> {
        self.short_of_pool_since =
            self.short_of_pool_since.or(Some(now)).filter(|_| self.is_short_of_pool);
        self.short_of_pool_since
    }

    pub(super) fn packets(&self) -> usize {
        self.packets.len()
    }

    #[inline(always)]
    pub(super) fn has_packet(&self) -> bool {
        !self.packets.is_empty()
    }

    #[inline(always)]
    pub(super) fn has_loans(&self) -> bool {
        !self.announced.is_empty() || !self.fetches.is_empty()
    }
}

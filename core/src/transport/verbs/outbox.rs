//! Packets on their way out, and the credit that lets them go.
//!
//! Send buffers are used in turn. One is open, and collects frames for as long as it cannot or need
//! not be posted. A buffer, and the loan that it announces, is free when its credit comes back.

use std::collections::VecDeque;

use super::packet::{self, HEADER, Header};
use super::queue_pair::QueuePair;
use crate::SharedBuf;
use crate::transport::Violation;
use crate::transport::frame::{Frame, Grant, WORD};

#[derive(Default)]
pub(super) struct Sealed {
    len: usize,
    loan: Option<SharedBuf>,
    /// A grant that waits for its registration, and where its body is.
    grant: Option<(Grant, usize)>,
    is_last: bool,
}

pub(super) struct Outbox {
    /// Oldest first. The first `posted` of them have gone.
    sealed: VecDeque<Sealed>,
    posted: usize,
    credits: usize,
    buffers: usize,
    first_buffer: usize,
    open_buffer: usize,
    open_len: usize,
    capacity: usize,
    lent_bytes: usize,
    acknowledged: u64,
    /// The request that carried the closing frame.
    last_request: Option<u64>,
}

impl Outbox {
    pub(super) fn new(qp: &QueuePair, credits: usize, small_message: usize) -> Self {
        Self {
            sealed: VecDeque::with_capacity(qp.send_buffers()),
            posted: 0,
            credits,
            buffers: qp.send_buffers(),
            first_buffer: 0,
            open_buffer: 0,
            open_len: HEADER,
            capacity: packet::buffer_len(small_message),
            lent_bytes: 0,
            acknowledged: 0,
            last_request: None,
        }
    }

    fn is_open_empty(&self) -> bool {
        self.open_len == HEADER
    }

    /// Whether an empty buffer can be had.
    pub(super) fn has_room(&self) -> bool {
        self.sealed.len() + usize::from(!self.is_open_empty()) < self.buffers
    }

    pub(super) fn lent_bytes(&self) -> usize {
        self.lent_bytes
    }

    #[inline]
    pub(super) fn claim<'a>(
        &mut self,
        qp: &'a mut QueuePair,
        content_len: usize,
    ) -> Option<&'a mut [u8]> {
        if self.open_len + packet::span(content_len) > self.capacity {
            self.seal(Sealed::default());
        }
        let has_buffer = self.sealed.len() < self.buffers;
        has_buffer
            .then(|| &mut qp.send_buffer(self.open_buffer)[self.open_len + WORD..][..content_len])
    }

    #[inline]
    pub(super) fn commit(&mut self, qp: &mut QueuePair, frame: Frame) {
        let word = &mut qp.send_buffer(self.open_buffer)[self.open_len..][..WORD];
        word.copy_from_slice(&frame.encode().to_le_bytes());
        self.open_len += packet::span(frame.content_len());
    }

    fn seal(&mut self, sealed: Sealed) {
        if !self.is_open_empty() {
            self.sealed.push_back(Sealed { len: self.open_len, ..sealed });
            self.open_buffer = self.wrap(self.open_buffer + 1);
            self.open_len = HEADER;
        }
    }

    fn wrap(&self, buffer: usize) -> usize {
        if buffer < self.buffers { buffer } else { buffer - self.buffers }
    }

    /// Puts a frame in a packet of its own. Needs [`has_room`](Self::has_room).
    fn put_alone(
        &mut self,
        qp: &mut QueuePair,
        (kind, header, body): (u8, &[u8], &[u8]),
        sealed: Sealed,
    ) {
        self.seal(Sealed::default());
        let frame = Frame::new(kind, header.len(), body.len());
        frame.fill(self.claim(qp, frame.content_len()).expect("there is room"), header, body);
        self.commit(qp, frame);
        self.seal(sealed);
    }

    pub(super) fn put_loan(
        &mut self,
        qp: &mut QueuePair,
        frame: (u8, &[u8], &[u8]),
        buf: SharedBuf,
    ) {
        self.lent_bytes += buf.len();
        self.put_alone(qp, frame, Sealed { loan: Some(buf), ..Sealed::default() });
    }

    /// The packet, and all behind it, wait for [`complete_grant`](Self::complete_grant).
    pub(super) fn put_grant(&mut self, qp: &mut QueuePair, kind: u8, header: &[u8], grant: Grant) {
        let body_at = HEADER + WORD + Frame::new(kind, header.len(), 0).body_offset();
        let sealed = Sealed { grant: Some((grant, body_at)), ..Sealed::default() };
        self.put_alone(qp, (kind, header, &grant.encode()), sealed);
    }

    pub(super) fn put_last(&mut self, qp: &mut QueuePair, kind: u8) {
        self.put_alone(qp, (kind, &[], &[]), Sealed { is_last: true, ..Sealed::default() });
    }

    /// Fills in the oldest waiting grant.
    pub(super) fn complete_grant(&mut self, qp: &mut QueuePair, address: u64, rkey: u32) {
        let waiting = self
            .sealed
            .iter_mut()
            .enumerate()
            .find_map(|(at, sealed)| Some((at, sealed.grant.take()?)));
        if let Some((at, (mut grant, body_at))) = waiting {
            (grant.key.address, grant.key.rkey) = (address, rkey);
            let body = grant.encode();
            qp.send_buffer(self.wrap(self.first_buffer + at))[body_at..][..body.len()]
                .copy_from_slice(&body);
        }
    }

    /// Whether some frames have not been posted yet.
    #[inline]
    pub(super) fn has_unposted(&self) -> bool {
        self.has_sealed_unposted() || !self.is_open_empty()
    }

    #[inline]
    pub(super) fn has_sealed_unposted(&self) -> bool {
        self.posted < self.sealed.len()
    }

    /// Posts what credit allows, with `all` the open buffer too. The first packet returns `owed`.
    pub(super) fn post(&mut self, qp: &mut QueuePair, owed: &mut u8, all: bool) {
        while self.posted < self.credits && qp.can_send() {
            if all && !self.has_sealed_unposted() {
                self.seal(Sealed::default());
            }
            let Some(sealed) = self.sealed.get(self.posted).filter(|sealed| sealed.grant.is_none())
            else {
                break;
            };
            let buffer = self.wrap(self.first_buffer + self.posted);
            let header = Header { is_loan: sealed.loan.is_some(), credits: std::mem::take(owed) };
            qp.send_buffer(buffer)[..HEADER].copy_from_slice(&header.encode());
            qp.send(buffer, sealed.len, sealed.is_last);
            if sealed.is_last {
                self.last_request = Some(qp.latest());
            }
            self.posted += 1;
        }
    }

    #[inline]
    pub(super) fn take_credits(&mut self, credits: usize) -> Result<(), Violation> {
        self.posted =
            self.posted.checked_sub(credits).ok_or("the peer returned credit that it never had")?;
        self.first_buffer = self.wrap(self.first_buffer + credits);
        self.acknowledged += credits as u64;
        for _ in 0..credits {
            let loan = self.sealed.pop_front().and_then(|sealed| sealed.loan);
            self.lent_bytes -= loan.map_or(0, |buf| buf.len());
        }
        Ok(())
    }

    /// Whether the closing frame has reached the peer's card, and every loan has been read.
    pub(super) fn is_settled(&self, qp: &QueuePair) -> bool {
        self.lent_bytes == 0 && self.last_request.is_some_and(|request| qp.has_completed(request))
    }

    pub(super) fn backlog(&self) -> Option<u64> {
        (self.posted > 0).then_some(self.acknowledged)
    }
}

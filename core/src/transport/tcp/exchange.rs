//! One connection's protocol: what each record does, and which records are owed. It knows no socket.

use std::io;

use super::asking::Asking;
use super::fetching::Fetching;
use super::inbox::Inbox;
use super::input::PayloadSink;
use super::lending::Lending;
use super::outbox::Outbox;
use super::output::Output;
use super::record::{Credit, PIECE, Record, Request, Verb};
use super::serving::Serving;
use crate::memory::Tab;
use crate::transport::Terms;
use crate::wire::Violation;

/// The pieces of large messages in one batch. A message of 1 MiB then takes one call.
const BODY_PIECES: usize = 4;

pub(super) struct Exchange {
    pub(super) outbox: Outbox,
    pub(super) inbox: Inbox,
    pub(super) lending: Lending,
    pub(super) fetching: Fetching,
    pub(super) asking: Asking,
    pub(super) serving: Serving,
    /// The position in the last credit that was sent.
    told: u64,
    /// So many bytes of credit are worth a record of their own.
    credit_step: u64,
    /// Whether the body that is arriving has room.
    keeps_body: bool,
    /// Something has come that only a tending will report: the end of a body, or an answer.
    pub(super) has_ended_work: bool,
}

impl Exchange {
    pub(super) fn new(ring: usize, terms: Terms) -> io::Result<Self> {
        Ok(Self {
            outbox: Outbox::new(ring, terms.small_message)?,
            inbox: Inbox::new(ring, terms.small_message)?,
            lending: Lending::new(),
            fetching: Fetching::new(terms.max_receive),
            asking: Asking::default(),
            serving: Serving::default(),
            told: 0,
            credit_step: ring as u64 / 4,
            keeps_body: false,
            has_ended_work: false,
        })
    }

    #[inline]
    pub(super) fn on_header(&mut self, record: Record, tab: &mut Tab<'_>) -> Result<(), Violation> {
        match record {
            Record::Frames { len, credit } => {
                self.outbox.take_credit(credit.taken)?;
                self.lending.set_limit(credit.loan_limit);
                self.inbox.expect(len)
            }
            Record::Body { len, loan, offset, total } => {
                self.keeps_body = self.fetching.expect((loan, total), (offset, len), tab)?;
                // Its frame may be waiting for it, and has to wait for room instead.
                self.has_ended_work |= !self.keeps_body;
                Ok(())
            }
            Record::Resend { loan } => self.lending.resend_from(loan),
            Record::Request(request) => self.serving.on_request(request),
            Record::Data { len } => self.asking.expect_data(len),
            Record::Answer(value) => {
                self.has_ended_work = true;
                self.asking.on_answer(value)
            }
        }
    }

    /// Where the last `left` bytes of the record's payload go.
    #[inline]
    pub(super) fn sink(&mut self, record: Record, left: usize) -> PayloadSink<'_> {
        match record {
            Record::Frames { .. } => PayloadSink::Bytes(self.inbox.room(left)),
            Record::Body { .. } if self.keeps_body => PayloadSink::Bytes(self.fetching.room(left)),
            Record::Data { .. } => self.asking.sink(left),
            Record::Request(Request { place, verb: Verb::Write { len, .. } }) => {
                self.serving.sink(place, len, left)
            }
            _ => PayloadSink::Nowhere,
        }
    }

    /// So many more of those have landed.
    #[inline]
    pub(super) fn on_payload(
        &mut self,
        record: Record,
        len: usize,
        is_last: bool,
    ) -> Result<(), Violation> {
        match record {
            Record::Frames { .. } => self.inbox.extend(len),
            Record::Body { .. } if self.keeps_body => {
                self.has_ended_work |= self.fetching.extend(len)
            }
            Record::Request(Request { place, verb: Verb::Write { notice, .. } }) if is_last => {
                if let (false, Some(position)) = (self.serving.end_write(place), notice) {
                    return self.inbox.void_notice(position);
                }
            }
            _ => {}
        }
        Ok(())
    }

    /// Throws away the body that has yet to arrive whole.
    pub(super) fn give_way(&mut self) {
        self.fetching.give_way();
        self.keeps_body = false;
    }

    /// Whether the peer has yet to hear of frames that were taken.
    pub(super) fn has_untold_credit(&self) -> bool {
        self.inbox.taken() != self.told
    }

    /// Has the credit sent, without waiting for frames to carry it.
    pub(super) fn hasten_credit(&mut self) {
        self.fetching.has_news = true;
    }

    #[inline(always)]
    fn owes_credit(&self) -> bool {
        self.fetching.has_news || self.inbox.taken() - self.told >= self.credit_step
    }

    /// Whether [`fill`](Self::fill) may have something to add.
    #[inline(always)]
    pub(super) fn has_output(&self) -> bool {
        self.outbox.queued() != self.outbox.committed() || self.has_other_output()
    }

    /// The same, but for frames.
    #[inline(always)]
    pub(super) fn has_other_output(&self) -> bool {
        self.owes_credit()
            || self.lending.has_output()
            || self.serving.has_output()
            || self.asking.has_output()
    }

    /// Fills an empty output with the next batch.
    #[inline]
    pub(super) fn fill(&mut self, output: &mut Output) {
        if self.serving.has_output() {
            output.begin_share(1);
            self.serving.fill(output);
        }
        if self.asking.barrier().is_some() {
            output.begin_share(1);
            self.asking.fill_operations(output);
        }
        self.fill_frames(output);
        if self.lending.has_output() {
            output.begin_share(BODY_PIECES);
            self.lending.fill(output, self.outbox.queued());
        }
        if self.asking.transfer(0).is_some() {
            output.begin_share(1);
            self.asking.fill_transfers(output);
        }
    }

    #[inline]
    fn fill_frames(&mut self, output: &mut Output) {
        let until = self.asking.barrier().unwrap_or(self.outbox.committed());
        let len = self.outbox.queue(until, PIECE);
        if len == 0 && !self.owes_credit() {
            return;
        }
        (self.told, self.fetching.has_news) = (self.inbox.taken(), false);
        let credit = Credit { taken: self.told, loan_limit: self.fetching.limit() };
        output.push(Record::Frames { len, credit });
        output.push_frames(&mut self.outbox.buffer, len);
        // Behind the limit, or the peer would send at once what still has no room.
        if let Some(loan) = self.fetching.take_resend() {
            output.push(Record::Resend { loan });
        }
    }
}

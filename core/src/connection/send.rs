//! The send path. Every message takes it: copied or lent, the application's or a layer's.

use sidelane_mempool::Pool;

use super::body::{Body, Header};
use super::queue::{Content, MAX_EARLY, Queued};
use super::room::response_claim;
use super::schedule::Attention;
use super::{Connection, Connections, Declined, Need, Obstacle, Wants};
use crate::base::unlikely;
use crate::memory::{Account, Claim, Holding, Shortage, Tab, Urgency};
use crate::transport::{Link, dispatch};
use crate::wire::frame::{self, Frame, MAX_HEADER};
use crate::wire::tag::Tag;
use crate::{Buf, ConnId, Error, Refused, Result, SharedBuf};

/// What becomes of a message that finds no room on an open connection.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum WhenFull {
    Refuse,
    /// It is an answer, and waits in the pool. If the account refuses that, it is [`Error::PoolEmpty`].
    Queue,
    /// The same, but with [`Error::Full`], whose event names the connection.
    QueueOrRefuse,
}

/// A message that was not taken, and why.
type Unsent<B> = (Obstacle, B);

pub(crate) fn check_header(len: usize) -> Result<()> {
    Error::check_len(len, MAX_HEADER, "a header holds no more, so put the rest in the body")
}

impl Connections {
    /// Sends for the application, which may do so until it closes the connection.
    #[inline(always)]
    pub(crate) fn send<B: Body>(
        &mut self,
        conn: ConnId,
        header: impl Header,
        mut body: B,
        when_full: WhenFull,
    ) -> Result<(), Refused<B>> {
        if let Err(error) = body.check(&self.account) {
            return Err(Refused { error, buf: body });
        }
        if let Some(found) = self.slots.get_mut(conn.index())
            && found.is_sendable_as(conn)
            && !self.origin.is_inherited()
        {
            let Err(unsent) = found.put_small(header, body, &mut self.account.pool) else {
                return Ok(());
            };
            body = unsent;
        }
        unlikely();
        self.send_with_checks(conn, header, body, when_full)
    }

    #[inline(never)]
    fn send_with_checks<B: Body>(
        &mut self,
        conn: ConnId,
        header: impl Header,
        body: B,
        when_full: WhenFull,
    ) -> Result<(), Refused<B>> {
        let index =
            match check_header(header.bytes().as_ref().len()).and_then(|()| self.usable(conn)) {
                Ok(index) => index,
                Err(error) => return Err(Refused { error, buf: body }),
            };
        let found = &mut self.slots[index];
        match found.transmit(header, body, &mut self.account, Urgency::Normal) {
            Ok(()) if when_full == WhenFull::Refuse => Ok(()),
            Ok(()) => {
                self.note_response(index);
                Ok(())
            }
            Err(unsent) => self.queue_or_refuse(index, header, unsent, when_full),
        }
    }

    #[cold]
    fn queue_or_refuse<B: Body>(
        &mut self,
        index: usize,
        header: impl Header,
        mut unsent: Unsent<B>,
        when_full: WhenFull,
    ) -> Result<(), Refused<B>> {
        let (found, is_answer) = (&self.slots[index], when_full != WhenFull::Refuse);
        let is_early = found.link.is_none() && found.state().queue.len() < MAX_EARLY;
        if (is_answer || is_early) && !matches!(unsent.0, Obstacle::Fatal(_)) {
            let Err(unqueued) = self.enqueue(index, header, unsent.1, is_answer) else {
                return Ok(());
            };
            unsent = unqueued;
        }
        let (obstacle, body) = unsent;
        let (found, wanted) = (
            &mut self.slots[index],
            match obstacle {
                Obstacle::Fatal(error) => return Err(Refused { error, buf: body }),
                Obstacle::Link => Wants::FRAME,
                Obstacle::Account(_, Shortage::Pool) => Wants::POOL,
                Obstacle::Account(..) if is_answer => Wants::QUEUE,
                Obstacle::Account(..) => Wants::FRAME,
            },
        );
        let is_loan = found.link.is_some() && body.max_len() > found.terms.small_message;
        let wanted = if is_loan && wanted == Wants::FRAME { Wants::LOAN } else { wanted };
        if wanted == Wants::LOAN {
            found.details.wanted_loan = Some(body.claim(Holding::Lent, &self.account));
        }
        let error = if when_full == WhenFull::Queue {
            found.want(wanted | Wants::POOL_READY_EVENT);
            self.endpoint.board.meters.pool_refusals.add(1);
            Error::PoolEmpty
        } else {
            found.refuse(wanted)
        };
        if let Obstacle::Account(claim, shortage) = obstacle {
            self.await_account(index, claim, shortage);
        }
        Err(Refused { error, buf: body })
    }

    /// A buffer for a response, if the account would take that now. Otherwise it is [`Error::Full`].
    pub(crate) fn alloc_response(&mut self, conn: ConnId, len: usize) -> Result<Buf> {
        let (index, claim) = (self.usable(conn)?, response_claim(len));
        self.account.check_len(len)?;
        let admitted = self.account.admit(&self.slots[index].holdings, claim);
        admitted.and_then(|()| self.account.pool.alloc(len).ok_or(Shortage::Pool)).map_err(
            |shortage| {
                self.await_account(index, claim, shortage);
                self.slots[index].refuse(if shortage == Shortage::Pool {
                    Wants::POOL
                } else {
                    Wants::QUEUE
                })
            },
        )
    }

    /// See [`Link::prepare_to_send`].
    pub(crate) fn prepare_to_send(&self, conn: ConnId) {
        self.slots[conn.index()].link.iter().for_each(|link| link.prepare_to_send());
    }

    /// Sends a layer's message if there is room for it now. That works on a closing connection too.
    #[inline]
    pub(crate) fn offer(
        &mut self,
        index: usize,
        tag: Tag,
        body: impl Body,
        urgency: Urgency,
    ) -> Result<(), Declined> {
        self.heat(index);
        self.slots[index].transmit(tag.pack(), body, &mut self.account, urgency).map_err(
            |(obstacle, body)| {
                let is_loan = body.max_len() > self.slots[index].terms.small_message;
                let loan = is_loan.then(|| body.claim(Holding::Lent, &self.account).with(urgency));
                self.decline(index, obstacle, loan)
            },
        )
    }

    /// What [`offer`](Self::offer) would answer for a message of this length, which makes this claim
    /// if it is large.
    pub(crate) fn try_out(
        &mut self,
        index: usize,
        len: usize,
        claim: Claim,
    ) -> Result<(), Declined> {
        let conn = &mut self.slots[index];
        let loan = (len > conn.terms.small_message).then_some(claim);
        let outcome = match (conn.check_len(len), conn.has_room()) {
            (Err(error), _) => Err(Obstacle::Fatal(error)),
            (_, false) => Err(Obstacle::Link),
            _ => loan.map_or(Ok(()), |claim| conn.admit_loan(&mut self.account, claim)),
        };
        outcome.map_err(|obstacle| self.decline(index, obstacle, loan))
    }

    #[cold]
    fn decline(&mut self, index: usize, obstacle: Obstacle, loan: Option<Claim>) -> Declined {
        if let Obstacle::Account(claim, shortage) = obstacle {
            self.await_account(index, claim, shortage);
        }
        match obstacle {
            Obstacle::Fatal(_) => Declined::ForGood,
            Obstacle::Account(_, Shortage::Pool) => Declined::Until(Need::Pool),
            _ => Declined::Until(loan.map_or(Need::Frame, Need::Loan)),
        }
    }

    /// Sends or queues a layer's notice, unless the connection has said its last. It takes nothing
    /// from the pool, and its body fits any frame.
    pub(crate) fn post(&mut self, index: usize, tag: Tag, body: &[u8]) {
        if self.must_queue(index, tag, body) {
            self.push(index, Queued::notice(tag, body));
        }
    }

    /// The same for an answer, whose body is left out if the connection or the account refuses it.
    pub(crate) fn answer_with_what_fits(&mut self, index: usize, tag: Tag, body: &[u8]) {
        let conn = &mut self.slots[index];
        let is_taken = match conn.transmit(tag.pack(), body, &mut self.account, Urgency::Normal) {
            Ok(()) => true,
            Err((Obstacle::Fatal(_), _)) => false,
            Err(_) => self.enqueue(index, tag.pack(), body, true).is_ok(),
        };
        if !is_taken && self.must_queue(index, tag, &[]) {
            self.push(index, Queued::bare_answer(tag));
        }
    }

    /// The same for a notice with no body that may pass all that is queued.
    pub(crate) fn post_ahead(&mut self, index: usize, tag: Tag) {
        let conn = &mut self.slots[index];
        if conn.state().phase.can_send()
            && conn.put_small(tag.pack(), &[][..], &mut self.account.pool).is_err()
        {
            self.push(index, Queued::notice(tag, &[]));
            self.change(index, |state| state.queue.move_last_to_front());
        }
        self.heat(index);
    }

    fn must_queue(&mut self, index: usize, tag: Tag, body: &[u8]) -> bool {
        self.slots[index].state().phase.can_send()
            && self.offer(index, tag, body, Urgency::Normal).is_err()
    }

    fn enqueue<B: Body>(
        &mut self,
        index: usize,
        header: impl Header,
        body: B,
        is_answer: bool,
    ) -> Result<(), Unsent<B>> {
        let content = if body.max_len() == 0 {
            body.write(&mut [], &mut self.account.pool);
            Content::Notice([].into())
        } else {
            let conn = &self.slots[index];
            if conn.link.is_none()
                && conn.details.begins_on_tls
                && let Err(error) = self.endpoint.local.admit_tls()
            {
                return Err((Obstacle::Fatal(error), body));
            }
            let urgency = if is_answer { Urgency::Promised } else { Urgency::Normal };
            let (holdings, account) = (&self.slots[index].holdings, &mut self.account);
            let claim = body.claim(Holding::Queued, account).with(urgency);
            if let Err(shortage) = account.admit(holdings, claim) {
                return Err((Obstacle::Account(claim, shortage), body));
            }
            let buf = body.into_buffer(account);
            let buf = buf.map_err(|body| (Obstacle::Account(claim, Shortage::Pool), body))?;
            account.charge(holdings, Holding::Queued, buf.extent());
            Content::Pooled(buf)
        };
        self.push(index, Queued::new(header, content, is_answer));
        Ok(())
    }
}

impl Connection {
    /// Writes a small message into the link, or else gives its body back.
    #[inline(always)]
    pub(super) fn put_small<B: Body>(
        &mut self,
        header: impl Header,
        body: B,
        pool: &mut Pool,
    ) -> Result<(), B> {
        let (kind, header) = (frame::MESSAGE | header.flag(), header.bytes());
        let longest = Frame::new(kind, header.as_ref().len(), body.max_len());
        dispatch!(&mut self.link, link: L => if let Some(content) = link.claim(longest) {
            let body_len = body.write(longest.fill_header(content, header.as_ref()), pool);
            link.commit(Frame { body_len, ..longest });
            self.meters.sent.add(1, body_len);
            return Ok(());
        });
        Err(body)
    }

    /// Hands a message of any size to the link, unless anything is queued.
    #[inline(always)]
    fn transmit<B: Body>(
        &mut self,
        header: impl Header,
        body: B,
        account: &mut Account,
        urgency: Urgency,
    ) -> Result<(), Unsent<B>> {
        let (len, is_clear) = (body.max_len(), self.state().queue.is_empty());
        if len <= self.terms.small_message && is_clear {
            return self
                .put_small(header, body, &mut account.pool)
                .map_err(|body| (Obstacle::Link, body));
        }
        if let Err(error) = self.check_len(len).and_then(|()| account.check_len(len)) {
            return Err((Obstacle::Fatal(error), body));
        } else if !is_clear || self.link.is_none() {
            return Err((Obstacle::Link, body));
        }
        let claim = body.claim(Holding::Lent, account).with(urgency);
        if let Err(obstacle) = self.admit_loan(account, claim) {
            return Err((obstacle, body));
        }
        match body.into_buffer(account) {
            Ok(buf) => self.put_buffer(header, buf, account),
            Err(body) => return Err((Obstacle::Account(claim, Shortage::Pool), body)),
        }
        Ok(())
    }

    #[inline(always)]
    pub(super) fn admit_loan(
        &mut self,
        account: &mut Account,
        claim: Claim,
    ) -> Result<(), Obstacle> {
        self.judge_loan(account, claim).or_else(|_| {
            unlikely();
            let tab = &mut Tab { account, holdings: &self.holdings, is_peer_lost: false };
            self.link.iter_mut().for_each(|link| link.reclaim(tab));
            self.judge_loan(account, claim)
        })
    }

    #[inline(always)]
    fn judge_loan(&mut self, account: &Account, claim: Claim) -> Result<(), Obstacle> {
        if dispatch!(&mut self.link, link: L => link.can_lend()) != Some(true) {
            return Err(Obstacle::Link);
        }
        self.check_loan(account, claim).map_err(|shortage| Obstacle::Account(claim, shortage))?;
        let leaves_reserve = account.leaves_reserve(&self.holdings, claim);
        if leaves_reserve { Ok(()) } else { Err(Obstacle::Account(claim, Shortage::Pool)) }
    }

    /// Lends a buffer, or copies it if it is small. The link must have room for that.
    #[inline(always)]
    pub(super) fn put_buffer(
        &mut self,
        header: impl Header,
        buf: SharedBuf,
        account: &mut Account,
    ) {
        let len = buf.len();
        match account.pool.offset_of(&buf) {
            Some(offset) if len > self.terms.small_message => {
                let (kind, header, extent) =
                    (frame::LOAN | header.flag(), header.bytes(), buf.extent());
                dispatch!(&mut self.link, link: L => {
                    link.lend(kind, header.as_ref(), buf, offset);
                    let attention = Attention::for_waiting(link);
                    self.marks.attend(attention);
                    // Any other is shown when the connection does its chores.
                    if attention == Attention::Results {
                        link.show_levels(&self.meters);
                    }
                })
                .expect("it has room");
                account.charge(&self.holdings, Holding::Lent, extent);
            }
            _ => {
                let link = self.link.as_mut().expect("it has room");
                assert!(link.put(frame::MESSAGE | header.flag(), header.bytes().as_ref(), &buf));
            }
        }
        self.meters.sent.add(1, len);
    }

    /// Any length passes before the connection is open.
    #[inline(always)]
    pub(super) fn check_len(&self, len: usize) -> Result<()> {
        if len <= self.terms.small_message || self.link.is_none() {
            return Ok(());
        }
        if !self.terms.can_lend {
            return Error::check_len(
                len,
                self.terms.small_message,
                "a larger message needs rdma.remote_reads = true",
            );
        }
        let remedy = "raise the peer's connection.max_message, and over RDMA, over TCP or under shm.copy_received its pool.size";
        Error::check_len(len, self.terms.max_send, remedy)
    }
}

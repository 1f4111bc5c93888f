//! What was accepted for a connection that could not take it yet: messages from before it was
//! open, answers, and the layers' own notices. It all leaves before anything newer.

use std::collections::VecDeque;

use smallvec::SmallVec;

use super::body::Header;
use super::{Connection, Connections, Need};
use crate::memory::{Account, Claim, Holding, PoolId, Source};
use crate::wire::frame::{self, MAX_HEADER};
use crate::wire::tag::Tag;
use crate::{CloseReason, SharedBuf};

/// Messages that can be sent before a connection is open.
pub(super) const MAX_EARLY: usize = 16;

/// Notices follow from the peer's subscriptions and ours, two from each, and from our calls, one
/// from each. A peer is owed more than this and our `connection.calls` only if it reuses
/// subscriptions' numbers without hearing of their ends, or publishes without credit.
const MAX_NOTICES: usize = 1 << 19;

pub(super) enum Content {
    /// It is charged to the connection.
    Pooled(SharedBuf),
    /// Nothing, or a topic's name.
    Notice(Box<[u8]>),
}

pub(super) struct Queued {
    flag: u8,
    is_answer: bool,
    header: SmallVec<[u8; MAX_HEADER]>,
    content: Content,
}

impl Queued {
    pub(super) fn new(header: impl Header, content: Content, is_answer: bool) -> Self {
        Self { flag: header.flag(), is_answer, header: header.bytes().as_ref().into(), content }
    }

    /// A layer's own message, which answers nothing.
    pub(super) fn notice(tag: Tag, body: &[u8]) -> Self {
        Self::new(tag.pack(), Content::Notice(body.into()), false)
    }

    /// An answer whose body is left out.
    pub(super) fn bare_answer(tag: Tag) -> Self {
        Self { is_answer: true, ..Self::notice(tag, &[]) }
    }

    fn len(&self) -> usize {
        match &self.content {
            Content::Pooled(buf) => buf.len(),
            Content::Notice(body) => body.len(),
        }
    }

    fn is_bare_answer(&self) -> bool {
        self.is_answer && matches!(self.content, Content::Notice(_))
    }
}

/// A header that was stored with its flag.
impl Header for (u8, &[u8]) {
    fn flag(self) -> u8 {
        self.0
    }

    fn bytes(self) -> impl AsRef<[u8]> {
        self.1
    }
}

#[derive(Default)]
pub(super) struct Queue {
    entries: VecDeque<Queued>,
    /// The responses and failures among them, and those of these that take nothing from the pool.
    pub(super) answers: usize,
    pub(super) bare_answers: usize,
    /// How many have left it.
    pub(super) departures: u64,
}

impl Queue {
    #[inline]
    pub(super) fn is_empty(&self) -> bool {
        self.entries.is_empty()
    }

    #[inline]
    pub(super) fn len(&self) -> usize {
        self.entries.len()
    }

    pub(super) fn longest(&self) -> usize {
        self.entries.iter().map(Queued::len).max().unwrap_or(0)
    }

    fn push_back(&mut self, entry: Queued) {
        self.answers += usize::from(entry.is_answer);
        self.bare_answers += usize::from(entry.is_bare_answer());
        self.entries.push_back(entry);
    }

    pub(super) fn move_last_to_front(&mut self) {
        self.entries.rotate_right(1);
    }

    fn remove(&mut self, at: usize) -> Option<Queued> {
        let entry = self.entries.remove(at)?;
        self.answers -= usize::from(entry.is_answer);
        self.bare_answers -= usize::from(entry.is_bare_answer());
        self.departures += 1;
        Some(entry)
    }
}

impl Connection {
    /// Whether frames of our own are waiting for room.
    #[inline(always)]
    pub(super) fn has_backlog(&self) -> bool {
        let (state, details) = (self.state(), &self.details);
        (!state.queue.is_empty() || details.owes_drain || details.grants.has_untold())
            && state.phase.can_send()
    }

    pub(super) fn can_send_backlog(&mut self, account: &Account) -> bool {
        let need = match self.state().queue.entries.front().map(Queued::len) {
            Some(len) if len > self.terms.small_message => {
                Need::Loan(Claim::new(Holding::Lent, len, Source::Charged))
            }
            _ => Need::Frame,
        };
        self.has_backlog() && self.link_has_room_for(account, need)
    }
}

impl Connections {
    pub(super) fn push(&mut self, index: usize, entry: Queued) {
        let (is_answer, is_pooled) = (entry.is_answer, matches!(entry.content, Content::Pooled(_)));
        // A topic's later messages must not pass it.
        self.link(index).into_iter().for_each(|link| link.leave_log());
        let notices = self.change(index, |state| {
            state.queue.push_back(entry);
            state.queue.len() - state.queue.answers
        });
        if notices > MAX_NOTICES + self.endpoint.local.settings.calls {
            self.cut(
                index,
                CloseReason::Protocol("the peer asks for more and more without reading"),
            );
        }
        if is_answer {
            self.gate_if_needed(index);
        }
        if is_pooled || self.slots[index].is_gated {
            self.endpoint.start_ticks();
        }
        if is_pooled && self.slots[index].link.is_none() {
            let (conn, holdings) = (self.slots[index].id, self.slots[index].holdings.clone());
            self.endpoint.report(move |board| board.note_holder(conn, holdings));
        }
        self.nudge(index);
    }

    /// Takes an entry out, and ends its charge.
    fn unqueue(&mut self, index: usize, at: usize) -> Option<Queued> {
        let entry = self.change(index, |state| state.queue.remove(at))?;
        if let Content::Pooled(buf) = &entry.content {
            self.account.discharge(&self.slots[index].holdings, Holding::Queued, buf);
        }
        Some(entry)
    }

    pub(super) fn discard_queue(&mut self, index: usize) {
        while self.unqueue(index, 0).is_some() {}
        self.change(index, |state| state.queue = Queue::default());
    }

    pub(super) fn send_backlog(&mut self, index: usize) {
        while self.slots[index].can_send_backlog(&self.account) {
            let (next, conn) = (self.unqueue(index, 0), &mut self.slots[index]);
            if let Some(Queued { flag, header, content, .. }) = next {
                let (header, account) = ((flag, &header[..]), &mut self.account);
                match content {
                    Content::Pooled(buf) => conn.put_buffer(header, buf, account),
                    Content::Notice(body) => {
                        assert!(conn.put_small(header, &body[..], &mut account.pool).is_ok())
                    }
                }
            } else if let Some(link) = &mut conn.link {
                match conn.details.grants.take_untold() {
                    Some(generation) => _ = link.put(frame::REVOKE, &[], &generation.to_le_bytes()),
                    None => conn.details.owes_drain = !link.put(frame::DRAIN, &[], &[]),
                }
            }
        }
    }

    /// Takes back a layer's message from before the connection was open, and says whether it was
    /// still there. Those are at the front.
    pub(crate) fn recall(&mut self, index: usize, is_it: impl Fn(Tag) -> bool) -> bool {
        let has_tag =
            |entry: &Queued| entry.flag != 0 && Tag::decode(&entry.header).is_ok_and(&is_it);
        let at = self.slots[index].state().queue.entries.iter().take(MAX_EARLY).position(has_tag);
        at.and_then(|at| self.unqueue(index, at)).is_some()
    }

    /// Takes back all such messages of a connection that has yet to open.
    pub(crate) fn recall_all(&mut self, index: usize, is_one: impl Fn(Tag) -> bool) {
        for _ in 0..self.slots[index].state().queue.len() {
            let entry = &self.slots[index].state().queue.entries[0];
            if entry.flag != 0 && Tag::decode(&entry.header).is_ok_and(&is_one) {
                self.unqueue(index, 0);
            } else {
                self.change(index, |state| state.queue.entries.rotate_left(1));
            }
        }
    }

    /// For a simulation: has each connection to the owner of this pool seem full, or no longer.
    pub(crate) fn jam(&mut self, pool: PoolId, is_jammed: bool) {
        for index in 0..self.slots.len() {
            if let Some(link) = self.link(index) {
                link.jam(pool, is_jammed);
                self.nudge(index);
            }
        }
    }
}

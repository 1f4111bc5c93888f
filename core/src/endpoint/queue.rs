//! What was accepted for a connection that could not take it yet: messages from before it was
//! open, responses, and the layers' own notices. It all leaves before anything newer.

use std::collections::VecDeque;

use sidelane_mempool::Pool;

use super::connection::{Conn, State};
use super::message::LEAST_CHARGE;
use super::tagged::{Tag, kind};
use crate::SharedBuf;
use crate::transport::frame::{self, MAX_HEADER};

/// Messages that can be sent before a connection is open.
pub(super) const MAX_EARLY: usize = 16;
/// More answers than a peer's calls and subscriptions can be waiting for.
const MAX_QUEUED: usize = 1 << 21;

pub(super) struct Queued {
    tagged: u8,
    header: [u8; MAX_HEADER],
    header_len: u8,
    body: Option<SharedBuf>,
}

impl Queued {
    pub(super) fn new(tagged: u8, bytes: &[u8], body: Option<SharedBuf>) -> Self {
        let mut header = [0; MAX_HEADER];
        header[..bytes.len()].copy_from_slice(bytes);
        Self { tagged, header, header_len: bytes.len() as u8, body }
    }

    fn header(&self) -> &[u8] {
        &self.header[..self.header_len.into()]
    }

    pub(super) fn len(&self) -> usize {
        self.body.as_ref().map_or(0, |body| body.len())
    }

    fn charge(&self) -> usize {
        self.len().max(LEAST_CHARGE)
    }
}

#[derive(Default)]
pub(super) struct Queue {
    entries: VecDeque<Queued>,
    charge: usize,
    /// It has outgrown the connection's share of the pool.
    is_over_share: bool,
    /// Since when it has done so with nothing leaving.
    standing_since: Option<u64>,
}

impl Queue {
    #[inline]
    pub(super) fn is_empty(&self) -> bool {
        self.entries.is_empty()
    }

    pub(super) fn len(&self) -> usize {
        self.entries.len()
    }

    pub(super) fn iter(&self) -> impl Iterator<Item = &Queued> {
        self.entries.iter()
    }

    pub(super) fn push(&mut self, entry: Queued, share: usize) {
        self.charge += entry.charge();
        self.is_over_share = self.charge > share;
        self.entries.push_back(entry);
    }

    fn remove(&mut self, at: usize, share: usize) -> Option<Queued> {
        let entry = self.entries.remove(at)?;
        self.charge -= entry.charge();
        (self.is_over_share, self.standing_since) = (self.charge > share, None);
        Some(entry)
    }

    /// Takes out the call with this serial number, and says whether it was still there. Calls are
    /// queued only while connecting, so they are near the front.
    pub(super) fn withdraw_call(&mut self, serial: u64, share: usize) -> bool {
        let is_it = |entry: &Queued| {
            let tag = Tag::decode(entry.header()).ok().filter(|_| entry.tagged != 0);
            tag.is_some_and(|tag| (tag.kind, tag.serial) == (kind::CALL, serial))
        };
        let at = self.entries.iter().take(MAX_EARLY).position(is_it);
        at.and_then(|at| self.remove(at, share)).is_some()
    }
}

impl Conn {
    /// Whether the peer asks for more than it takes, while no call of ours is open.
    pub(super) fn is_swamped(&self) -> bool {
        self.details.queue.is_over_share && self.open_calls == 0 && self.is_usable()
    }

    /// Whether it is not read from until it takes more. That would deadlock with a peer in the same
    /// state, so a side that the peer may owe answers reads on.
    pub(super) fn is_ignored(&self) -> bool {
        let is_flooded = self.details.queue.len() > MAX_QUEUED && self.is_usable();
        is_flooded || self.is_swamped() && !self.details.may_be_owed
    }

    /// Since when it has been swamped with nothing leaving, counting from `now` if that is new.
    pub(super) fn swamped_since(&mut self, now: u64) -> Option<u64> {
        let is_swamped = self.state == State::Open && self.is_swamped();
        let since = &mut self.details.queue.standing_since;
        *since = since.or(Some(now)).filter(|_| is_swamped);
        *since
    }

    /// Whether frames of our own are waiting for room.
    #[inline]
    pub(super) fn has_backlog(&self) -> bool {
        let details = &self.details;
        (!details.queue.is_empty() || details.owes_drain || details.grants.has_untold())
            && !self.is_silent()
    }

    #[inline]
    pub(super) fn can_send_backlog(&mut self, loan_limit: usize) -> bool {
        if !self.has_backlog() || self.state != State::Open {
            return false;
        }
        let next = self.details.queue.entries.front();
        let is_large = next.is_some_and(|next| next.len() > self.terms.small_message);
        let link = self.link.as_mut();
        link.is_some_and(|link| if is_large { link.can_lend(loan_limit) } else { link.has_room() })
    }

    #[inline]
    pub(super) fn send_backlog(&mut self, pool: &mut Pool, loan_limit: usize) {
        while self.can_send_backlog(loan_limit) {
            self.send_next_of_backlog(pool, loan_limit);
        }
    }

    fn send_next_of_backlog(&mut self, pool: &mut Pool, loan_limit: usize) {
        if let Some(mut entry) = self.details.queue.remove(0, loan_limit) {
            match entry.body.take() {
                Some(body) => self.hand_over(pool, entry.tagged, entry.header(), body),
                None => self.put(entry.tagged, entry.header(), &[]),
            }
            self.refresh();
        } else if let Some(link) = &mut self.link {
            match self.details.grants.take_untold() {
                Some(generation) => _ = link.put(frame::REVOKE, &[], &generation.to_le_bytes()),
                None => self.details.owes_drain = !link.put(frame::DRAIN, &[], &[]),
            }
        }
    }
}

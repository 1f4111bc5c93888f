//! One slot of an endpoint, and what the connection in it is waiting for.

use std::sync::Arc;

use super::deadlines::Stall;
use super::fanout::Feeds;
use super::message::Holdings;
use super::queue::Queue;
use super::timing::Timing;
use super::windows::Grants;
use crate::control::{Plan, Port, Ticket};
use crate::stats::{ConnMeters, Flow};
use crate::transport::{Link, Terms};
use crate::{CloseReason, ConnId, Error, Hello, Peer};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum State {
    Connecting,
    Open,
    /// Closed, but one side can still reach the other's memory.
    Lingering,
    Vacant,
}

/// The kinds of room whose lack a call was refused for.
pub(super) mod want {
    pub const FRAME: u8 = 1;
    pub const LOAN: u8 = 2;
    pub const OPERATION: u8 = 4;
    pub const POOL: u8 = 8;
    pub const CALL: u8 = 16;
    pub const TRANSFER: u8 = 32;
}

/// Small messages that the meters have yet to be told of: their number in the upper half, and their
/// bytes in the lower, so that counting one is one addition. They are told every turn, and at least
/// once for each lap of a ring.
#[derive(Clone, Copy, Default)]
pub(super) struct Unmetered(u64);

impl Unmetered {
    #[inline(always)]
    pub(super) fn note(&mut self, len: usize) {
        self.0 += (1 << 32) + len as u64;
    }

    #[inline(always)]
    pub(super) fn absorb(&mut self, other: Self) {
        self.0 += other.0;
    }

    #[inline(always)]
    fn move_to(&mut self, flow: &Flow) {
        let packed = std::mem::take(&mut self.0);
        flow.add(packed >> 32, packed as u32 as usize);
    }
}

pub(super) struct Conn {
    /// Equals `id` while a small message can be sent with no further check.
    pub(super) fast_id: ConnId,
    pub(super) id: ConnId,
    pub(super) link: Option<Link>,
    pub(super) terms: Terms,
    pub(super) state: State,
    pub(super) is_receiving: bool,
    /// The next frame cannot be delivered until something else nudges the connection.
    pub(super) is_blocked: bool,
    pub(super) is_hot: bool,
    /// It has done something since the hot list was last thinned.
    pub(super) is_active: bool,
    pub(super) is_armed: bool,
    /// It is tended whenever it is served.
    pub(super) is_attentive: bool,
    /// It must be served before the endpoint may sleep.
    pub(super) is_due: bool,
    pub(super) wants: u8,
    /// The bytes of our pool that its kept messages take.
    pub(super) held_small: usize,
    pub(super) held_large: usize,
    pub(super) open_calls: usize,
    pub(super) max_calls: usize,
    pub(super) sent: Unmetered,
    pub(super) received: Unmetered,
    pub(super) meters: Arc<ConnMeters>,
    pub(super) details: Box<Details>,
}

/// What a small message never touches.
pub(super) struct Details {
    pub(super) peer: Option<Peer>,
    pub(super) holdings: Arc<Holdings>,
    pub(super) queue: Queue,
    pub(super) feeds: Feeds,
    /// Scattered transfers that it may still begin.
    pub(super) transfers_left: usize,
    pub(super) grants: Grants,
    /// The generation in each of the peer's window slots, or 0.
    pub(super) remote_windows: Vec<u32>,
    pub(super) is_paused: bool,
    /// It has subscribed, or given up on a call, so answers may come that no open call stands for.
    pub(super) may_be_owed: bool,
    pub(super) owes_drain: bool,
    pub(super) peer_is_draining: bool,
    pub(super) stall: Stall,
    pub(super) redial: Option<(Plan, Hello)>,
    pub(super) load: Option<Ticket>,
    pub(super) end: End,
    /// Completions that came before the link did.
    #[cfg(verbs)]
    pub(super) stashed: Vec<crate::transport::verbs::Completion>,
}

/// How far a connection is on its way out.
#[derive(Default)]
pub(super) struct End {
    /// A graceful close is under way: who began it, and its deadline.
    pub(super) closing: Option<(CloseReason, u64)>,
    pub(super) close_sent: bool,
    pub(super) close_received: bool,
    /// Nothing more will arrive. What has is still delivered.
    pub(super) lost: Option<CloseReason>,
    /// It ends at the next chance, and nothing more is delivered.
    pub(super) cut: Option<CloseReason>,
    /// Whether each side has said that it holds none of the other's buffers.
    pub(super) peer_released: bool,
    pub(super) release_sent: bool,
}

impl Conn {
    pub(super) fn new(id: ConnId, holdings: Holdings, port: &Port) -> Self {
        let meters = holdings.meters.clone();
        let details = Details {
            peer: None,
            holdings: Arc::new(holdings),
            queue: Queue::default(),
            feeds: Feeds::default(),
            transfers_left: port.settings.operations,
            grants: Grants::default(),
            remote_windows: Vec::new(),
            is_paused: false,
            may_be_owed: false,
            owes_drain: false,
            peer_is_draining: false,
            stall: Stall::default(),
            redial: None,
            load: Some(port.load.ticket()),
            end: End::default(),
            #[cfg(verbs)]
            stashed: Vec::new(),
        };
        Self {
            fast_id: ConnId::NONE,
            id,
            link: None,
            terms: Terms::default(),
            state: State::Connecting,
            is_receiving: false,
            is_blocked: false,
            is_hot: false,
            is_active: false,
            is_armed: false,
            is_attentive: false,
            is_due: false,
            wants: 0,
            held_small: 0,
            held_large: 0,
            open_calls: 0,
            max_calls: port.settings.calls,
            sent: Unmetered::default(),
            received: Unmetered::default(),
            meters,
            details: Box::new(details),
        }
    }

    pub(super) fn is_live(&self) -> bool {
        matches!(self.state, State::Connecting | State::Open)
    }

    /// Whether the application may still send.
    pub(super) fn is_usable(&self) -> bool {
        let End { closing, lost, cut, .. } = &self.details.end;
        self.is_live() && closing.is_none() && lost.is_none() && cut.is_none()
    }

    /// Recomputes what the fast paths look at, after any change to what they stand for.
    pub(super) fn refresh(&mut self) {
        let is_open = self.state == State::Open;
        let is_fast = is_open && self.is_hot && self.is_usable() && self.details.queue.is_empty();
        self.fast_id = if is_fast { self.id } else { ConnId::NONE };
        let end = &self.details.end;
        let is_held = self.details.is_paused || self.is_ignored();
        self.is_receiving = is_open && !is_held && !end.close_received && end.cut.is_none();
    }

    /// Whether nothing more will ever be sent.
    pub(super) fn is_silent(&self) -> bool {
        let end = &self.details.end;
        end.close_sent || end.lost.is_some() || end.cut.is_some()
    }

    /// Brings the counts of messages up to date.
    #[inline(always)]
    pub(super) fn meter(&mut self, timing: &mut Timing) {
        if self.sent.0 | self.received.0 != 0 {
            self.sent.move_to(&self.meters.sent);
            self.received.move_to(&self.meters.received);
            self.meters.open_calls.set(self.open_calls as u64);
            self.meters.progress_at.set(timing.note_work());
        }
    }

    /// Counts what is not a small message.
    #[inline]
    pub(super) fn count(&self, flow: fn(&ConnMeters) -> &Flow, len: usize, timing: &mut Timing) {
        flow(&self.meters).add(1, len);
        self.meters.progress_at.set(timing.note_work());
    }

    #[inline]
    pub(super) fn show_levels(&self) {
        self.meters.open_calls.set(self.open_calls as u64);
        self.meters.queued.set(self.details.queue.len() as u64);
        if let Some(link) = &self.link {
            link.show_levels(&self.meters);
        }
    }

    #[inline(always)]
    pub(super) fn flush(&mut self) {
        if let Some(link) = &mut self.link {
            link.flush();
        }
    }

    pub(super) fn lose(&mut self, reason: CloseReason) {
        self.details.end.lost.get_or_insert(reason);
        self.link.iter_mut().for_each(Link::halt);
        self.refresh();
    }

    #[cold]
    pub(super) fn cut(&mut self, reason: CloseReason) {
        self.details.end.cut.get_or_insert(reason);
        self.is_attentive = true;
        self.refresh();
    }

    /// Notes that a `Writable` event is owed.
    #[cold]
    pub(super) fn refuse(&mut self, wanted: u8) -> Error {
        self.meters.refusals.add(1);
        self.wants |= wanted;
        self.is_attentive = true;
        Error::Full
    }

    pub(super) fn has_wanted_room(&mut self, loan_limit: usize) -> bool {
        let wants = self.wants;
        if wants == 0 || !self.is_usable() || !self.details.queue.is_empty() {
            return false;
        }
        let Some(link) = &mut self.link else { return false };
        (wants & want::FRAME != 0 && link.has_room())
            || (wants & want::LOAN != 0 && link.can_lend(loan_limit))
            || (wants & want::OPERATION != 0 && link.can_start())
            || (wants & want::CALL != 0 && self.open_calls < self.max_calls)
            || (wants & want::TRANSFER != 0 && self.details.transfers_left > 0)
    }

    /// Whether serving it would achieve anything. A same-host peer gives no other sign of that.
    #[inline]
    pub(super) fn has_work(&mut self, loan_limit: usize) -> bool {
        let Some(link) = &mut self.link else { return self.is_due };
        self.is_due
            || (self.is_receiving && !self.is_blocked && link.has_frame())
            || (self.is_attentive
                && (link.as_shm().is_some_and(|link| link.has_returns())
                    || self.has_wanted_room(loan_limit)
                    || self.can_send_backlog(loan_limit)
                    || self.can_catch_up()))
    }
}

//! One connection, and the state that decides whether it can send and receive.

use std::sync::Arc;

use super::Connections;
use super::deadlines::Stall;
use super::grants::Grants;
use super::intake::Blocker;
use super::phase::Phase;
use super::queue::Queue;
use super::room::{Awaited, Need, Wants};
use super::schedule::Marks;
use super::timing::Timing;
use crate::base::Ticket;
use crate::control::Plan;
use crate::memory::{Claim, Holdings};
use crate::stats::ConnMeters;
use crate::transport::{AnyLink, Terms};
use crate::{ConnId, Hello, Peer};

/// The peer's latest call, as in its tag. Serial numbers count from 1.
#[derive(Clone, Copy, Default)]
pub(crate) struct LastCall {
    pub(crate) serial: u64,
    pub(crate) budget: u32,
}

pub(crate) struct Connection {
    pub(crate) id: ConnId,
    pub(crate) link: Option<AnyLink>,
    pub(crate) terms: Terms,
    state: Box<State>,
    /// Cached from `state`, so that a message costs one comparison. `sendable_as` is `id` while a message can be sent
    /// at once, and `is_receiving` says whether any can be delivered. Only [`Connections::change`] writes these three.
    sendable_as: ConnId,
    is_receiving: bool,
    pub(super) marks: Marks,
    pub(super) wants: Wants,
    /// The account may refuse its next small message, so each is looked at by itself.
    pub(super) is_gated: bool,
    pub(crate) last_call: LastCall,
    pub(crate) holdings: Arc<Holdings>,
    /// The messages that it had sent when its progress was last noted.
    noted_sends: u64,
    pub(crate) meters: Arc<ConnMeters>,
    pub(crate) details: Box<Details>,
}

/// All that can stand in the way of sending and receiving.
#[derive(Default)]
pub(super) struct State {
    pub(super) phase: Phase,
    /// It is looked at every turn, as a connection that sends must be in order to be flushed.
    pub(super) is_hot: bool,
    pub(super) is_paused: bool,
    pub(super) queue: Queue,
}

/// What calls and topics note on a connection, for its intake and its close to go by.
#[derive(Default)]
pub(crate) struct LayerState {
    /// Those among the received messages that were a topic's.
    pub(crate) publications: u64,
    /// A call was given up on, so the peer may have a request to read that no open call stands for.
    pub(crate) has_given_up: bool,
    /// The room that a layer needs, if it has something for the peer that must go before a close.
    pub(crate) need: Option<Need>,
    /// The serial number of the last call of ours that the draining peer serves, once it has said.
    pub(crate) last_served: Option<u64>,
}

/// What a small message never touches.
pub(crate) struct Details {
    pub(crate) peer: Option<Peer>,
    /// Why its next frame waits, while it is marked as blocked.
    pub(super) blocker: Blocker,
    /// The last large message that its allowance refused.
    pub(super) wanted_loan: Option<Claim>,
    pub(super) awaited: Awaited,
    /// The link's [backlog](crate::transport::Link::backlog) when a response last took it above its allowance.
    pub(super) unread_response: Option<u64>,
    pub(crate) layers: LayerState,
    /// Scattered transfers that it may still begin.
    pub(crate) transfers_left: usize,
    pub(crate) grants: Grants,
    pub(super) owes_drain: bool,
    pub(super) peer_is_draining: bool,
    pub(super) stall: Stall,
    pub(crate) redial: Option<(Plan, Hello)>,
    /// It is being made over TLS, so what is sent meanwhile is that connection's plain text.
    pub(super) begins_on_tls: bool,
    pub(super) load: Option<Ticket>,
    /// Present while it is live, if this side accepted it.
    pub(crate) as_client: Option<Ticket>,
}

impl Connections {
    /// The only way to change a connection's [`State`], so that what follows from it cannot go stale.
    #[inline]
    pub(super) fn change<T>(&mut self, index: usize, change: impl FnOnce(&mut State) -> T) -> T {
        let conn = &mut self.slots[index];
        let outcome = change(&mut conn.state);
        conn.derive_from_state();
        if !conn.is_receiving {
            self.run_limit = 0;
        }
        outcome
    }
}

impl Connection {
    pub(super) fn new(
        id: ConnId,
        holdings: Arc<Holdings>,
        load: Ticket,
        max_transfers: usize,
    ) -> Self {
        let details = Details {
            peer: None,
            blocker: Blocker::Elsewhere,
            wanted_loan: None,
            awaited: Awaited::default(),
            unread_response: None,
            layers: LayerState::default(),
            transfers_left: max_transfers,
            grants: Grants::default(),
            owes_drain: false,
            peer_is_draining: false,
            stall: Stall::default(),
            redial: None,
            begins_on_tls: false,
            load: Some(load),
            as_client: None,
        };
        Self {
            id,
            link: None,
            terms: Terms::default(),
            state: Box::default(),
            sendable_as: ConnId::NONE,
            is_receiving: false,
            marks: Marks::default(),
            wants: Wants::empty(),
            is_gated: false,
            last_call: LastCall::default(),
            holdings,
            noted_sends: 0,
            meters: Arc::default(),
            details: Box::new(details),
        }
    }

    fn derive_from_state(&mut self) {
        let (state, is_open) = (&*self.state, self.link.is_some());
        let is_sendable = is_open && state.is_hot && self.is_usable() && state.queue.is_empty();
        self.sendable_as = if is_sendable { self.id } else { ConnId::NONE };
        self.is_receiving = is_open && state.phase.can_receive() && !state.is_paused;
    }

    #[inline(always)]
    pub(super) fn state(&self) -> &State {
        &self.state
    }

    #[inline(always)]
    pub(super) fn is_sendable_as(&self, id: ConnId) -> bool {
        self.sendable_as == id
    }

    #[inline(always)]
    pub(super) fn is_sendable(&self) -> bool {
        self.sendable_as != ConnId::NONE
    }

    #[inline(always)]
    pub(super) fn is_receiving(&self) -> bool {
        self.is_receiving
    }

    pub(crate) fn is_live(&self) -> bool {
        self.state.phase.is_live()
    }

    pub(super) fn is_connecting(&self) -> bool {
        self.link.is_none() && self.is_live()
    }

    #[inline]
    pub(super) fn is_vacant(&self) -> bool {
        matches!(self.state.phase, Phase::Vacant)
    }

    /// Whether the application may still send.
    #[inline]
    pub(crate) fn is_usable(&self) -> bool {
        matches!(self.state.phase, Phase::Active)
    }

    /// Whether nothing more will come from the peer.
    #[inline]
    pub(super) fn is_lost(&self) -> bool {
        matches!(self.state.phase, Phase::Lost(..))
    }

    #[inline(always)]
    pub(crate) fn open_calls(&self) -> usize {
        self.meters.open_calls.get() as usize
    }

    /// It has sent or received something in the turn that began at this time.
    #[inline(always)]
    fn note_progress(&mut self, at: u64) {
        let meters = &*self.meters;
        self.noted_sends = meters.sent.count.get();
        meters.progress_at.set(at);
    }

    /// Records progress if this turn delivered frames, or there were sends since the last record.
    #[inline(always)]
    pub(super) fn end_turn(&mut self, delivered: usize, timing: &mut Timing) {
        match delivered {
            0 => self.look_for_progress(timing),
            _ => self.note_progress(timing.turn_began()),
        }
    }

    /// Records progress if there were new sends. The send path skips this, to stay fast.
    #[inline(always)]
    pub(super) fn look_for_progress(&mut self, timing: &mut Timing) {
        if self.meters.sent.count.get() != self.noted_sends {
            self.note_progress(timing.note_work());
        }
    }
}

//! An endpoint's connections: which to look at, how each closes, one send path and one receive loop.
//!
//! Calls from the application and notices from the control thread only change a connection's state
//! and mark it. A poll then delivers its frames and tends it, which is the one place where a link is
//! taken away. So no handler can pull a message's memory from under itself.

mod body;
mod closing;
mod control_frames;
mod deadlines;
mod drain;
mod event;
mod forward;
mod grants;
mod host;
mod intake;
mod logs;
mod message;
mod opening;
mod phase;
mod queue;
mod receive;
mod room;
mod schedule;
mod send;
mod slot;
mod tend;
mod timing;
mod unread;

use std::collections::VecDeque;
use std::sync::Arc;

pub(crate) use body::{Body, Encoded};
pub(crate) use drain::CUT_BY_DRAIN;
pub use event::Event;
pub(crate) use host::{Handler, Host};
pub use message::{KeptMessage, Message};
pub(crate) use receive::serve_hot;
pub(crate) use room::{Declined, Need, Obstacle, Wants};
use schedule::Schedule;
pub(crate) use send::{WhenFull, check_header};
use sidelane_polling::fork::Origin;
pub(crate) use slot::{Connection, LastCall};
use timing::Timing;
pub(crate) use unread::{MOST_MOVED, Unread};

use crate::control::EndpointRef;
use crate::memory::Account;
use crate::transport::AnyLink;
use crate::{ConnId, Error, Payload, Refused, Result, SharedBuf};

/// The connections of one endpoint, each in a slot, and what they share.
pub(crate) struct Connections {
    /// The endpoint's id. A handler could put another endpoint in the place of this one.
    pub(crate) id: u64,
    pub(crate) origin: Origin,
    pub(crate) slots: Vec<Connection>,
    /// The receive loop stops its run of small messages at this count. It is 0 outside a run, and
    /// set to 0 when a handler does something that may stand in the next message's way.
    run_limit: usize,
    schedule: Schedule,
    /// Whether a poll may rest: not if a Tokio task drives the endpoint.
    pub(crate) may_rest: bool,
    /// Events other than received frames, in order.
    pub(crate) events: VecDeque<Event<'static>>,
    pub(crate) timing: Timing,
    pub(crate) account: Account,
    pool_waiters: room::PoolWaiters,
    /// The time in milliseconds by which deadlines are judged.
    polled_at: u64,
    drain: Option<drain::Drain>,
    pub(crate) endpoint: Arc<EndpointRef>,
}

impl Connections {
    pub(crate) fn new(account: Account, endpoint: Arc<EndpointRef>) -> Self {
        let settings = &endpoint.local.settings;
        Self {
            id: endpoint.local.id,
            origin: Origin::here(),
            slots: Vec::new(),
            run_limit: 0,
            schedule: Schedule::default(),
            may_rest: true,
            events: VecDeque::with_capacity(settings.operations + 64),
            timing: Timing::new(endpoint.board.meters.clone()),
            account,
            pool_waiters: room::PoolWaiters::default(),
            polled_at: 0,
            drain: None,
            endpoint,
        }
    }

    /// In a forked child the links are the parent's, so nothing may touch them.
    #[inline(always)]
    pub(crate) fn check_origin(&self) -> Result<()> {
        if self.origin.is_inherited() { Err(Error::Inherited) } else { Ok(()) }
    }

    /// The index of a connection that is in some slot still, if only to linger.
    pub(crate) fn find(&self, conn: ConnId) -> Option<usize> {
        let found = self.slots.get(conn.index()).filter(|_| !self.origin.is_inherited())?;
        (found.id == conn && !found.is_vacant()).then_some(conn.index())
    }

    pub(crate) fn is_usable(&self, conn: ConnId) -> bool {
        self.find(conn).is_some_and(|index| self.slots[index].is_usable())
    }

    /// The index of a connection that can be sent on, which is hot from now on.
    #[inline(always)]
    pub(crate) fn usable(&mut self, conn: ConnId) -> Result<usize> {
        let is_sendable =
            self.slots.get(conn.index()).is_some_and(|found| found.is_sendable_as(conn));
        if !is_sendable || self.origin.is_inherited() {
            self.heat_if_usable(conn)?;
        }
        Ok(conn.index())
    }

    fn heat_if_usable(&mut self, conn: ConnId) -> Result<()> {
        self.check_origin()?;
        let index = self.find(conn).filter(|index| self.slots[*index].is_usable());
        index.map(|index| self.heat(index)).ok_or(Error::Closed)
    }

    pub(crate) fn link(&mut self, index: usize) -> Option<&mut AnyLink> {
        self.slots[index].link.as_mut()
    }

    /// A payload as a buffer of the application's, which a copy may have to be allocated for.
    #[inline(always)]
    pub(crate) fn take_payload<B: Payload>(&mut self, body: B) -> Result<SharedBuf, Refused<B>> {
        body.into_pool(&mut self.account).map_err(|body| {
            let too_large = self.account.check_len(body.as_ref().len()).err();
            Refused { error: too_large.unwrap_or_else(|| self.refuse_alloc()), buf: body }
        })
    }
}

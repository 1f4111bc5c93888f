//! What is known of a handle's connection, and what has arrived on it.
//!
//! One that reconnects is carried by one connection of the endpoint after another: its **legs**. It
//! goes by the id of the first. While it leaves a server that drains, it has more than one.

use std::collections::{BTreeSet, VecDeque};

use foldhash::HashMap;
use smallvec::{SmallVec, smallvec};

use super::Status;
use super::items::StreamInbox;
use super::lines::{Condition, Lines};
use super::queue::Queue;
use super::served::Arrived;
use super::waiter::Unfinished;
use crate::connection::Connections;
use crate::{
    CloseReason, ConnId, Endpoint, Error, Peer, RemoteWindow, StreamEnd, SubscriptionId, calls,
};

/// With this much unread, a connection is paused until half has been taken.
pub(super) const MOST_UNREAD: usize = 256;

pub(super) struct Leg {
    pub(super) conn: ConnId,
    /// The peer's calls, by serial number, each with whether the peer has given it up.
    pub(super) unanswered: HashMap<u64, bool>,
    /// The serial number of the last call that the application has taken.
    pub(super) last_taken: u64,
    /// The peer has been told that no later call will be served.
    pub(super) has_had_last_call: bool,
}

impl Leg {
    pub(super) fn new(conn: ConnId) -> Self {
        Self { conn, unanswered: HashMap::default(), last_taken: 0, has_had_last_call: false }
    }

    /// Whether closing it would leave a call of either side in doubt.
    pub(super) fn has_calls(&self, connections: &Connections) -> bool {
        !self.unanswered.is_empty() || self.awaits_responses(connections)
    }

    pub(super) fn take_no_more_calls(&mut self, connections: &mut Connections) {
        if !std::mem::replace(&mut self.has_had_last_call, true) {
            calls::announce_last_call(connections, self.conn, self.last_taken);
        }
    }

    fn awaits_responses(&self, connections: &Connections) -> bool {
        connections.find(self.conn).is_some_and(|index| connections.slots[index].open_calls() > 0)
    }
}

/// A connection that some handle still has.
pub(super) struct Inbound {
    pub(super) first: ConnId,
    /// The leg that new work goes on. It may have yet to open, or have closed for good.
    pub(super) current: ConnId,
    /// Those that have not closed.
    pub(super) legs: SmallVec<[Leg; 1]>,
    pub(super) reconnects: bool,
    pub(super) status: Status,
    /// Why the last current leg closed. That is why the whole has, once no leg is left.
    pub(super) last_close: Option<CloseReason>,
    /// The keys of its [`Changes`](super::Changes).
    pub(super) watchers: Vec<usize>,
    /// Known once the first leg has opened.
    pub(super) first_peer: Option<Peer>,
    pub(super) hello_window: Option<RemoteWindow>,
    pub(super) messages: Queue<()>,
    pub(super) calls: Queue<Arrived>,
    pub(super) windows: VecDeque<(RemoteWindow, Vec<u8>)>,
    pub(super) notices: VecDeque<u32>,
    pub(super) streams: HashMap<StreamEnd, StreamInbox>,
    /// Until the application has asked for a notice, those that come hold nobody back.
    pub(super) reads_notices: bool,
    /// It is among the connections that the upkeep looks at.
    pub(super) is_listed: bool,
    pub(super) subscriptions: usize,
    /// Those of them that are to be renewed on the next leg.
    pub(super) lapsed: BTreeSet<SubscriptionId>,
    /// What is unread in those four queues, and beyond its subscriptions' credit.
    pub(super) unread: usize,
    pub(super) is_paused: bool,
    /// The peer's answer to a close comes after its messages, so those must be let in.
    pub(super) is_closing: bool,
}

pub(super) fn disconnected(reason: &CloseReason) -> Error {
    Error::Disconnected(Box::new(reason.clone()))
}

impl Inbound {
    pub(super) fn new(first: ConnId, reconnects: bool) -> Self {
        Self {
            first,
            current: first,
            legs: smallvec![Leg::new(first)],
            reconnects,
            status: Status::Connecting,
            last_close: None,
            watchers: Vec::new(),
            first_peer: None,
            hello_window: None,
            messages: Queue::default(),
            calls: Queue::default(),
            windows: VecDeque::new(),
            notices: VecDeque::new(),
            streams: HashMap::default(),
            reads_notices: false,
            is_listed: false,
            subscriptions: 0,
            lapsed: BTreeSet::new(),
            unread: 0,
            is_paused: false,
            is_closing: false,
        }
    }

    /// Why it is over, if it is.
    pub(super) fn closed(&self) -> Option<&CloseReason> {
        self.last_close.as_ref().filter(|_| self.legs.is_empty())
    }

    pub(super) fn leg(&mut self, conn: ConnId) -> Option<&mut Leg> {
        self.legs.iter_mut().find(|leg| leg.conn == conn)
    }

    /// Whether new work has to wait for another leg to open.
    pub(super) fn is_between_legs(&self) -> bool {
        self.will_reconnect() && !matches!(self.status, Status::Open { .. })
    }

    pub(super) fn will_reconnect(&self) -> bool {
        self.reconnects && !self.is_closing && self.closed().is_none()
    }

    /// What a refusal means to a future whose work can go on any leg.
    pub(super) fn unfinished(&self, error: Error) -> Unfinished {
        match (error, self.closed()) {
            (Error::Closed, Some(reason)) => disconnected(reason).into(),
            (Error::Closed, None) if self.will_reconnect() => Unfinished::Later,
            (error, _) => error.into(),
        }
    }

    /// The same for work that belongs to one leg, as a response does.
    pub(super) fn unfinished_on(&mut self, conn: ConnId, error: Error) -> Unfinished {
        match (error, self.leg(conn).is_none(), &self.last_close) {
            (Error::Closed, true, Some(reason)) => disconnected(reason).into(),
            (error, ..) => error.into(),
        }
    }

    /// Counts one more unread item, which came on this leg.
    pub(super) fn note_arrival(&mut self, endpoint: &mut Endpoint, conn: ConnId) {
        self.unread += 1;
        if self.unread >= MOST_UNREAD && !self.is_closing {
            self.is_paused = true;
            endpoint.pause(conn);
        }
    }

    /// Counts so many as read, and says whether the connection is now to [resume](Self::resume).
    pub(super) fn note_taken(&mut self, count: usize) -> bool {
        self.unread -= count;
        self.unread <= MOST_UNREAD / 2 && std::mem::take(&mut self.is_paused)
    }

    pub(super) fn resume(&self, endpoint: &mut Endpoint) {
        self.legs.iter().for_each(|leg| endpoint.resume(leg.conn));
    }

    pub(super) fn begin_close(&mut self, endpoint: &mut Endpoint) {
        self.is_closing = true;
        self.resume(endpoint);
        self.legs.iter().for_each(|leg| endpoint.close(leg.conn));
    }

    /// Sets aside what is neglected, if this side waits for anything that may lie behind it.
    pub(super) fn make_way(
        &mut self,
        connections: &mut Connections,
        lines: &Lines,
        bytes: &mut usize,
    ) {
        let is_waiting = self.is_closing
            || self.subscriptions > 0
            || !self.streams.is_empty()
            || self.legs.len() > 1
            || self.legs.iter().any(|leg| leg.awaits_responses(connections))
            || Condition::ARRIVALS.into_iter().any(|arrival| lines.is_awaited(arrival(self.first)));
        if is_waiting {
            self.messages.make_way(connections, bytes);
            self.calls.make_way(connections, bytes);
        }
    }
}

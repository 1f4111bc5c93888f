//! Where the driver files events until a future takes them.

use std::collections::{BTreeSet, HashMap, VecDeque};

use super::Update;
use super::lines::{Condition, Lines};
use super::queue::Queue;
use super::unread::{CREDIT, Feed};
use super::waiter::Unfinished;
use crate::connection::Connections;
use crate::{
    CallError, CloseReason, ConnId, Endpoint, Error, Event, KeptMessage, Outcome, Peer,
    RemoteWindow, Request, Responder, Result, SubscriptionId,
};

/// With this much unread, a connection is paused until half has been taken.
pub(super) const MOST_UNREAD: usize = 256;
/// The cancels that a connection remembers: as many as the default `connection.calls`.
const MOST_CANCELS: usize = 4096;
/// The bytes that are moved to the heap at one go, which keeps the poll for a few milliseconds.
const MOST_MOVED: usize = 8 * CREDIT;
/// The token of the reminder for [`State::upkeep`]. Other tokens count from 1.
pub(super) const UPKEEP: u64 = 0;

/// A call of the peer's, less its body.
pub(super) struct Arrived {
    pub(super) responder: Responder,
    pub(super) method: u32,
    /// Its timeout, as it travels.
    pub(super) budget: u32,
}

/// A connection that some handle still has.
#[derive(Default)]
pub(super) struct Inbound {
    /// Known once it has opened.
    pub(super) peer: Option<Peer>,
    pub(super) closed: Option<CloseReason>,
    pub(super) is_peer_draining: bool,
    pub(super) hello_window: Option<RemoteWindow>,
    pub(super) messages: Queue<()>,
    pub(super) calls: Queue<Arrived>,
    /// It is among the connections that the upkeep looks at.
    is_listed: bool,
    pub(super) subscriptions: usize,
    /// The serial numbers of the latest calls that the peer has given up.
    cancelled: BTreeSet<u64>,
    pub(super) windows: VecDeque<(RemoteWindow, Vec<u8>)>,
    /// What is unread in `messages`, `calls`, `windows` and beyond its subscriptions' credit.
    pub(super) unread: usize,
    pub(super) is_paused: bool,
    /// The peer's answer to a close comes after its messages, so those must be let in.
    pub(super) is_closing: bool,
}

impl Inbound {
    /// Sets aside what is neglected, if this side waits for anything that may lie behind it.
    fn make_way(
        &mut self,
        (conn, connections): (ConnId, &mut Connections),
        lines: &Lines,
        bytes: &mut usize,
    ) {
        let receives = [Condition::Message, Condition::Call, Condition::Window];
        let is_waiting = self.is_closing
            || self.subscriptions > 0
            || connections.find(conn).is_some_and(|index| connections.slots[index].open_calls > 0)
            || receives.into_iter().any(|condition| lines.is_awaited(condition(conn)));
        if is_waiting {
            self.messages.make_way(connections, bytes);
            self.calls.make_way(connections, bytes);
        }
    }
}

pub(super) enum Ended {
    /// A scattered transfer has no outcome but its success.
    OneSided(Result<Option<Outcome>>),
    Call(Result<KeptMessage, CallError>),
}

#[derive(Default)]
pub(super) struct State {
    pub(super) inbound: HashMap<ConnId, Inbound>,
    /// By token: the result, once it has come.
    pub(super) results: HashMap<u64, Option<Ended>>,
    pub(super) feeds: HashMap<SubscriptionId, Feed>,
    /// Those that have unread updates in a pool.
    aging: VecDeque<SubscriptionId>,
    /// The connections whose unread messages or calls may be in the way of others.
    backlogged: VecDeque<ConnId>,
    /// By listener.
    pub(super) requests: HashMap<u64, VecDeque<Request>>,
    /// Listeners that are being opened, whose requests may come before they are known.
    pub(super) opening: usize,
    pub(super) lines: Lines,
    /// By token: the line of a wait whose deadline has yet to pass.
    pub(super) alarms: HashMap<u64, Condition>,
    /// The tokens of those that wait to answer a call.
    pub(super) answering: HashMap<Responder, u64>,
    pub(super) is_upkeep_set: bool,
    last_serial: u64,
}

impl State {
    pub(super) fn next_serial(&mut self) -> u64 {
        self.last_serial += 1;
        self.last_serial
    }

    pub(super) fn needs_upkeep(&self) -> bool {
        self.lines.needs_upkeep() || !self.aging.is_empty() || !self.backlogged.is_empty()
    }

    /// Sees to turns, updates, messages and calls that nobody takes.
    fn upkeep(&mut self, connections: &mut Connections) {
        self.is_upkeep_set = false;
        self.lines.pass_on_unused_turns();
        self.age_backlogs(connections);
        let mut moved = 0;
        for _ in 0..self.aging.len() {
            let Some(id) = self.aging.front().copied().filter(|_| moved < MOST_MOVED) else {
                break;
            };
            self.aging.pop_front();
            if let Some(feed) = self.feeds.get_mut(&id) {
                moved += feed.age();
                self.aging.extend(feed.is_listed.then_some(id));
            }
        }
    }

    fn age_backlogs(&mut self, connections: &mut Connections) {
        let mut bytes = MOST_MOVED;
        self.backlogged.retain(|conn| {
            let Some(inbound) = self.inbound.get_mut(conn) else { return false };
            inbound.messages.age();
            inbound.calls.age();
            inbound.make_way((*conn, connections), &self.lines, &mut bytes);
            let is_charged = inbound.messages.is_charged() || inbound.calls.is_charged();
            inbound.is_listed = is_charged && inbound.closed.is_none();
            inbound.is_listed
        });
        // So that the same one is not always first to copy.
        self.backlogged.rotate_left(self.backlogged.len().min(1));
    }

    /// A message or a call of this length has just been queued.
    fn on_queued(&mut self, connections: &mut Connections, conn: ConnId, len: usize) {
        let index = conn.index();
        // Small ones are in nobody's way until they have used up their allowance.
        if len <= connections.slots[index].terms.max_copied && !connections.is_gated(index) {
            return;
        }
        let inbound = self.inbound.get_mut(&conn).expect("the message is in its queue");
        if inbound.messages.is_neglected() || inbound.calls.is_neglected() {
            inbound.make_way((conn, connections), &self.lines, &mut { CREDIT });
        }
        if !std::mem::replace(&mut inbound.is_listed, true) {
            self.backlogged.push_back(conn);
        }
    }

    fn ring_alarm(&mut self, token: u64) {
        self.alarms
            .remove(&token)
            .into_iter()
            .for_each(|condition| self.lines.wake((condition, token)));
    }

    pub(super) fn is_cancelled(&self, call: Responder) -> bool {
        self.inbound
            .get(&call.conn())
            .is_some_and(|inbound| inbound.cancelled.contains(&call.0.serial))
    }

    pub(super) fn inbound(&mut self, conn: ConnId) -> &mut Inbound {
        self.inbound.get_mut(&conn).expect("it lasts as long as its handles")
    }

    /// What a refusal on this connection means to a future.
    pub(super) fn unfinished(&mut self, conn: ConnId, error: Error) -> Unfinished {
        match (error, &self.inbound(conn).closed) {
            (Error::Closed, Some(reason)) => Error::Disconnected(Box::new(reason.clone())).into(),
            (error, _) => error.into(),
        }
    }

    pub(super) fn file(&mut self, endpoint: &mut Endpoint, event: Event<'_>) {
        match event {
            Event::Message(message) => {
                let (conn, len) = (message.conn(), message.len());
                if let Some(inbound) = self.arrival(endpoint, conn, Condition::Message(conn)) {
                    inbound.messages.push(endpoint.keep(message), ());
                    self.on_queued(&mut endpoint.connections, conn, len);
                }
            }
            Event::Call { responder, method, body } => {
                let (conn, len) = (responder.conn(), body.len());
                if let Some(inbound) = self.arrival(endpoint, conn, Condition::Call(conn)) {
                    let budget = endpoint.connections.slots[conn.index()].last_call.unwrap_or(0);
                    inbound.calls.push(endpoint.keep(body), Arrived { responder, method, budget });
                    self.on_queued(&mut endpoint.connections, conn, len);
                }
            }
            Event::Cancelled { responder } => self.on_cancelled(responder),
            Event::Window { window, header } => {
                if let Some(inbound) =
                    self.arrival(endpoint, window.conn(), Condition::Window(window.conn()))
                {
                    inbound.windows.push_back((window, header.to_vec()));
                }
            }
            Event::Response { token: UPKEEP, .. } => self.upkeep(&mut endpoint.connections),
            Event::Response { call, token, .. } if call.conn() == ConnId::NONE => {
                self.ring_alarm(token)
            }
            Event::Response { token, result, .. } => {
                self.end(token, || Ended::Call(result.map(|message| endpoint.keep(message))));
            }
            Event::Done { token, result, .. } => {
                self.end(token, || Ended::OneSided(result.map(Some)))
            }
            Event::Transferred { token, result, .. } => {
                self.end(token, || Ended::OneSided(result.map(|()| None)))
            }
            Event::Published { subscription, sequence, message } => {
                let message = endpoint.keep(message);
                self.on_update(endpoint, subscription, Update::Message { sequence, message });
            }
            Event::Missed { subscription, sequences } => {
                self.on_update(endpoint, subscription, Update::Missed(sequences))
            }
            Event::Subscribed { subscription, .. } => {
                self.feeds.entry(subscription).and_modify(|feed| feed.has_begun = true);
                self.lines.wake_first(Condition::Update(subscription));
            }
            Event::Unsubscribed { subscription, reason } => {
                self.feeds.entry(subscription).and_modify(|feed| feed.ending = Some(reason));
                self.lines.wake_first(Condition::Update(subscription));
            }
            Event::Request(request) => {
                let listener = request.listener().serial;
                if self.opening > 0 || self.requests.contains_key(&listener) {
                    self.requests.entry(listener).or_default().push_back(request);
                    self.lines.wake_first(Condition::Request(listener));
                }
            }
            Event::Connected { conn, window } => {
                self.inbound.entry(conn).and_modify(|inbound| {
                    (inbound.peer, inbound.hello_window) = (endpoint.peer(conn).cloned(), window)
                });
                self.lines.wake_first(Condition::Standing(conn));
            }
            Event::Draining { conn } => {
                self.inbound.entry(conn).and_modify(|inbound| inbound.is_peer_draining = true);
                self.lines.wake_first(Condition::Draining(conn));
            }
            Event::Closed { conn, reason, .. } => {
                self.inbound.entry(conn).and_modify(|inbound| inbound.closed = Some(reason));
                for condition in [
                    Condition::Standing,
                    Condition::Draining,
                    Condition::Message,
                    Condition::Call,
                    Condition::Window,
                ] {
                    self.lines.wake_first(condition(conn));
                }
                self.lines.wake_for_room(conn);
            }
            Event::Writable { conn } => self.lines.wake_for_room(conn),
            Event::PoolReady => self.lines.wake_for_pool(),
            Event::TopicReady { topic } => self.lines.wake_for_topic(topic),
            _ => {}
        }
    }

    /// Counts one more unread item, unless nobody has the connection any more.
    fn arrival(
        &mut self,
        endpoint: &mut Endpoint,
        conn: ConnId,
        condition: Condition,
    ) -> Option<&mut Inbound> {
        self.lines.wake_first(condition);
        let inbound = self.inbound.get_mut(&conn)?;
        inbound.unread += 1;
        if inbound.unread >= MOST_UNREAD && !inbound.is_closing {
            inbound.is_paused = true;
            endpoint.pause(conn);
        }
        Some(inbound)
    }

    fn on_update(&mut self, endpoint: &mut Endpoint, id: SubscriptionId, update: Update) {
        let Some(feed) = self.feeds.get_mut(&id) else { return };
        let is_in_the_way = update.is_in_the_way(endpoint.connections.is_gated(id.conn().index()));
        let is_within_credit = feed.push(update);
        if is_in_the_way {
            feed.move_all_out();
        } else if !std::mem::replace(&mut feed.is_listed, true) {
            self.aging.push_back(id);
        }
        match is_within_credit {
            true => self.lines.wake_first(Condition::Update(id)),
            false => _ = self.arrival(endpoint, id.conn(), Condition::Update(id)),
        }
    }

    fn on_cancelled(&mut self, call: Responder) {
        let Some(Inbound { cancelled, .. }) = self.inbound.get_mut(&call.conn()) else { return };
        cancelled.insert(call.0.serial);
        if cancelled.len() > MOST_CANCELS {
            cancelled.pop_first();
        }
        self.answering.get(&call).copied().into_iter().for_each(|token| self.ring_alarm(token));
    }

    /// A result that nobody waits for any more is dropped.
    fn end(&mut self, token: u64, result: impl FnOnce() -> Ended) {
        if let Some(ended) = self.results.get_mut(&token) {
            *ended = Some(result());
            self.lines.wake_first(Condition::Result(token));
        }
    }
}

//! Where the driver files events until a future takes them.

use std::collections::VecDeque;
use std::sync::Arc;

use foldhash::HashMap;
use slab::Slab;

use super::Update;
use super::drain::Drain;
use super::inbound::Inbound;
use super::lines::{Condition, Lines};
use super::results::{Ended, Results};
use super::status::Watcher;
use super::trays::Trays;
use super::unread::{CREDIT, Feed};
use crate::connection::{Connections, MOST_MOVED};
use crate::{ConnId, Endpoint, Event, Request, Responder, StreamEnd, SubscriptionId, Window};

/// The token of the reminder for [`State::upkeep`]. Other tokens count from 1.
pub(super) const UPKEEP: u64 = 0;

#[derive(Default)]
pub(super) struct State {
    /// By the id of the first leg.
    pub(super) inbound: HashMap<ConnId, Inbound>,
    /// For each later leg, the first.
    pub(super) successors: HashMap<ConnId, ConnId>,
    /// The legs to draining servers, which are closed when they have no call open.
    pub(super) leaving: Vec<ConnId>,
    pub(super) watchers: Slab<Watcher>,
    pub(super) drain: Drain,
    /// The windows that are being revoked, each with its token.
    pub(super) revocations: Vec<(Window, u64)>,
    pub(super) results: Results,
    pub(super) trays: Option<Arc<Trays>>,
    /// The connections with calls that have come in this turn, and have yet to get their deadlines.
    pub(super) newly_called: Vec<ConnId>,
    pub(super) feeds: HashMap<SubscriptionId, Feed>,
    /// For each subscription that renews another, the first.
    pub(super) renewals: HashMap<SubscriptionId, SubscriptionId>,
    /// The feeds that have unread updates in a pool.
    aging: VecDeque<SubscriptionId>,
    /// The streams that have unread items in a pool, each with the first leg of its connection.
    pub(super) aging_streams: VecDeque<(ConnId, StreamEnd)>,
    /// The connections whose unread messages or calls may be in the way of others.
    backlogged: VecDeque<ConnId>,
    /// By listener, until it is dropped or the handle drains.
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

    #[inline]
    pub(super) fn needs_upkeep(&self) -> bool {
        self.lines.needs_upkeep()
            || !self.aging.is_empty()
            || !self.aging_streams.is_empty()
            || !self.backlogged.is_empty()
            || !self.leaving.is_empty()
            || matches!(self.drain, Drain::UnderWay { .. })
    }

    /// Sees to turns, updates, messages and calls that nobody takes, and to connections that are to be left.
    fn upkeep(&mut self, endpoint: &mut Endpoint) {
        self.is_upkeep_set = false;
        self.lines.pass_on_unused_turns();
        self.leave_idle_legs(endpoint);
        self.advance_drain(endpoint);
        self.age_backlogs(&mut endpoint.connections);
        self.age_streams(&mut endpoint.connections);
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
            inbound.make_way(connections, &self.lines, &mut bytes);
            let is_charged = inbound.messages.is_charged() || inbound.calls.is_charged();
            inbound.is_listed = is_charged && inbound.closed().is_none();
            inbound.is_listed
        });
        // So that the same one is not always first to copy.
        self.backlogged.rotate_left(self.backlogged.len().min(1));
    }

    /// A message or a call of this length has just been queued.
    pub(super) fn on_queued(&mut self, connections: &mut Connections, conn: ConnId, len: usize) {
        let index = conn.index();
        // Small ones are in nobody's way until they have used up their allowance.
        if len <= connections.slots[index].terms.max_copied && !connections.is_gated(index) {
            return;
        }
        let first = self.first_of(conn);
        let inbound = self.inbound.get_mut(&first).expect("the message is in its queue");
        if inbound.messages.is_neglected() || inbound.calls.is_neglected() {
            inbound.make_way(connections, &self.lines, &mut { CREDIT });
        }
        if !std::mem::replace(&mut inbound.is_listed, true) {
            self.backlogged.push_back(first);
        }
    }

    pub(super) fn ring_alarm(&mut self, token: u64) {
        self.alarms
            .remove(&token)
            .into_iter()
            .for_each(|condition| self.lines.wake((condition, token)));
    }

    #[inline]
    pub(super) fn inbound(&mut self, first: ConnId) -> &mut Inbound {
        self.inbound.get_mut(&first).expect("it lasts as long as its handles")
    }

    pub(super) fn file(&mut self, endpoint: &mut Endpoint, event: Event<'_>) {
        match event {
            Event::Message(message) => {
                let (conn, len) = (message.conn(), message.len());
                if let Some(inbound) = self.arrival(endpoint, conn, Condition::Message) {
                    inbound.messages.push(endpoint.keep(message), ());
                    self.on_queued(&mut endpoint.connections, conn, len);
                }
            }
            Event::Call { responder, method, body, .. } => {
                self.on_call(endpoint, responder, method, body)
            }
            Event::Cancelled { responder } => self.on_cancelled(responder),
            Event::Window { window, header } => {
                if let Some(inbound) = self.arrival(endpoint, window.conn(), Condition::Window) {
                    inbound.windows.push_back((window, header.to_vec()));
                }
            }
            Event::CallItem { responder, item } => self.on_item(endpoint, responder.into(), item),
            Event::ResponseItem { call, item, .. } => self.on_item(endpoint, call.into(), item),
            Event::CallFinished { responder } => self.end_items(responder.into(), Ok(())),
            Event::StreamReady { end } => self.lines.wake_first(Condition::ItemRoom(end.into())),
            Event::Response { call, result, .. } if call.is_streamed() => {
                self.on_status(endpoint, call, result)
            }
            Event::Response { token: UPKEEP, .. } => self.upkeep(endpoint),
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
            Event::Subscribed { subscription, first, instance } => {
                self.on_subscribed(endpoint, subscription, first, instance)
            }
            Event::Unsubscribed { subscription, reason } => {
                self.on_unsubscribed(endpoint, subscription, reason)
            }
            Event::Request(request) => {
                let listener = request.listener().serial;
                if self.opening > 0 || self.requests.contains_key(&listener) {
                    self.requests.entry(listener).or_default().push_back(request);
                    self.lines.wake_first(Condition::Request(listener));
                }
            }
            Event::Notified { conn, notice } => self.on_notice(endpoint, conn, notice),
            Event::Revoked { window, result } => self.on_revoked(&window, result),
            Event::Connected { conn, window } => self.on_connected(endpoint, conn, window),
            Event::Draining { conn } => self.on_draining(endpoint, conn),
            Event::Closed { conn, reason, successor } => {
                self.note_close_for_drain(&reason);
                self.on_closed(endpoint, conn, reason, successor);
            }
            Event::DrainBegun { .. } => self.on_drain_begun(endpoint),
            Event::Drained => self.on_drained(),
            Event::Writable { conn } => self.wake_for_room(conn, self.first_of(conn)),
            Event::PoolReady => self.lines.wake_for_pool(),
            Event::TopicReady { topic } => self.lines.wake_for_topic(topic),
            _ => {}
        }
    }

    /// Counts one more unread item on a leg, and wakes who waits for one of that kind, unless nobody
    /// has the connection any more.
    pub(super) fn arrival(
        &mut self,
        endpoint: &mut Endpoint,
        conn: ConnId,
        condition: impl FnOnce(ConnId) -> Condition,
    ) -> Option<&mut Inbound> {
        let first = self.first_of(conn);
        self.lines.wake_first(condition(first));
        let inbound = self.inbound.get_mut(&first)?;
        inbound.note_arrival(endpoint, conn);
        Some(inbound)
    }

    pub(super) fn on_update(
        &mut self,
        endpoint: &mut Endpoint,
        id: SubscriptionId,
        update: Update,
    ) {
        let (conn, id) = (id.conn(), self.first_subscription(id));
        let Some(feed) = self.feeds.get_mut(&id) else { return };
        let is_in_the_way = feed.would_be_in_the_way(&update, &endpoint.connections, conn.index());
        feed.course.on_arrival(&update);
        let is_within_credit = feed.push(update);
        if is_in_the_way {
            feed.move_all_out();
        } else if !std::mem::replace(&mut feed.is_listed, true) {
            self.aging.push_back(id);
        }
        match is_within_credit {
            true => self.lines.wake_first(Condition::Update(id)),
            false => _ = self.arrival(endpoint, conn, |_| Condition::Update(id)),
        }
    }
}

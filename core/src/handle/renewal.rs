//! Following a subscription from its start to its end, over the legs of its connection.
//!
//! A handle's subscription goes by the id of its first on the endpoint. When that ends with its leg,
//! or with a draining publisher's topic, it has **lapsed**, and is renewed on the next leg that opens.

use super::lines::Condition;
use super::state::State;
use super::{Status, Update};
use crate::{ConnId, Ending, Endpoint, SubscribeOptions, SubscriptionId};

/// What was asked for, and how far it has come.
pub(super) struct Course {
    topic: String,
    options: SubscribeOptions,
    pub(super) stage: Stage,
    /// The topic's instance and the next number to arrive, once a publisher has taken it.
    pub(super) position: Option<(u64, u64)>,
}

#[derive(Clone, Copy)]
pub(super) enum Stage {
    Asked(SubscriptionId),
    Live(SubscriptionId),
    /// It ends for this reason unless it is renewed.
    Lapsed(Ending),
    Ended(Ending),
}

impl Course {
    pub(super) fn new(topic: &str, options: SubscribeOptions, id: SubscriptionId) -> Self {
        Self { topic: topic.to_owned(), options, stage: Stage::Asked(id), position: None }
    }

    pub(super) fn on_arrival(&mut self, update: &Update) {
        let Some((_, next)) = &mut self.position else { return };
        *next = match update {
            Update::Message { sequence, .. } => sequence.wrapping_add(1),
            Update::Missed(sequences) => sequences.end,
            Update::Restarted { first, .. } => *first,
        };
    }

    /// A publisher of version 1 can neither wait nor resume.
    fn renewal(&self, version: u8) -> SubscribeOptions {
        match (self.position, version) {
            (None, 1) => self.options,
            (Some(_), 1) => SubscribeOptions::new(self.options.lag),
            (None, _) => self.options.wait_for_topic(),
            (Some((instance, next)), _) => self.options.wait_for_topic().resume(instance, next),
        }
    }
}

impl State {
    /// The id that the handle's subscription goes by.
    pub(super) fn first_subscription(&self, id: SubscriptionId) -> SubscriptionId {
        self.renewals.get(&id).copied().unwrap_or(id)
    }

    pub(super) fn on_subscribed(
        &mut self,
        endpoint: &mut Endpoint,
        id: SubscriptionId,
        first: u64,
        instance: u64,
    ) {
        let key = self.first_subscription(id);
        let Some(feed) = self.feeds.get_mut(&key) else { return };
        feed.course.stage = Stage::Live(id);
        feed.give_credit(endpoint);
        match feed.course.position.replace((instance, first)) {
            None => feed.instance = instance,
            // Version 1 does not say which topic it is.
            Some(last) if last == (instance, first) && instance != 0 => {}
            Some(_) => self.on_update(endpoint, id, Update::Restarted { first, instance }),
        }
        self.lines.wake_first(Condition::Update(key));
    }

    pub(super) fn on_unsubscribed(
        &mut self,
        endpoint: &mut Endpoint,
        id: SubscriptionId,
        reason: Ending,
    ) {
        let (key, first) = (self.renewals.remove(&id).unwrap_or(id), self.first_of(id.conn()));
        let (Some(feed), Some(inbound)) = (self.feeds.get_mut(&key), self.inbound.get_mut(&first))
        else {
            return;
        };
        let is_draining =
            inbound.current != id.conn() || matches!(inbound.status, Status::Draining);
        let is_with_its_leg =
            reason == Ending::ConnectionClosed || reason == Ending::TopicClosed && is_draining;
        if is_with_its_leg && inbound.will_reconnect() {
            feed.course.stage = Stage::Lapsed(reason);
            inbound.lapsed.insert(key);
            // Otherwise its leg is the one that is about to be reported closed.
            if is_draining {
                self.renew_subscriptions(endpoint, first);
            }
        } else {
            feed.course.stage = Stage::Ended(reason);
            self.lines.wake_first(Condition::Update(key));
        }
    }

    /// Renews the connection's lapsed subscriptions if it is open, and ends them if it is over.
    pub(super) fn renew_subscriptions(&mut self, endpoint: &mut Endpoint, first: ConnId) {
        let Some(inbound) = self.inbound.get_mut(&first) else { return };
        let (conn, is_over) = (inbound.current, inbound.closed().is_some());
        let slots = &endpoint.connections.slots;
        let leg = endpoint.connections.find(conn).map(|index| &slots[index]);
        let open =
            leg.filter(|leg| leg.is_usable() && matches!(inbound.status, Status::Open { .. }));
        let version = open.map(|leg| leg.terms.version);
        if version.is_none() && !is_over {
            return;
        }
        for key in std::mem::take(&mut inbound.lapsed) {
            let feed = self.feeds.get_mut(&key).expect("a subscription takes itself off the list");
            let Stage::Lapsed(ending) = feed.course.stage else { continue };
            let renewed = version.and_then(|version| {
                let (options, credit) = (feed.course.renewal(version), Some(feed.renew_credit()));
                let (connections, topic) = (&mut endpoint.connections, &feed.course.topic);
                endpoint.topics.subscribe(connections, conn, topic, options, credit).ok()
            });
            feed.course.stage = renewed.map_or(Stage::Ended(ending), Stage::Asked);
            self.renewals.extend(renewed.map(|id| (id, key)));
            self.lines.wake_first(Condition::Update(key));
        }
    }
}

//! Subscriptions that wait for their topic to be opened.

use std::collections::{BTreeMap, HashMap};

use super::members::SubscribeRequest;

/// A connection's index, and the subscriber's number for the subscription.
type SubscriberKey = (usize, u32);

#[derive(Default)]
pub(super) struct Waitlist {
    by_topic: HashMap<String, BTreeMap<SubscriberKey, SubscribeRequest>>,
    /// By the index of the connection, and then by number: the name that is waited for.
    by_connection: HashMap<usize, BTreeMap<u32, String>>,
}

impl Waitlist {
    pub(super) fn count(&self, index: usize) -> usize {
        self.by_connection.get(&index).map_or(0, BTreeMap::len)
    }

    pub(super) fn contains(&self, (index, number): SubscriberKey) -> bool {
        self.by_connection.get(&index).is_some_and(|names| names.contains_key(&number))
    }

    pub(super) fn add(&mut self, name: String, request: SubscribeRequest) {
        let (index, number) = (request.conn.index(), request.number);
        self.by_connection.entry(index).or_default().insert(number, name.clone());
        self.by_topic.entry(name).or_default().insert((index, number), request);
    }

    /// Says whether it was waiting.
    pub(super) fn remove(&mut self, key @ (index, number): SubscriberKey) -> bool {
        let name = self.by_connection.get_mut(&index).and_then(|names| names.remove(&number));
        name.map(|name| self.forget(&name, key)).is_some()
    }

    pub(super) fn remove_connection(&mut self, index: usize) {
        for (number, name) in self.by_connection.remove(&index).unwrap_or_default() {
            self.forget(&name, (index, number));
        }
    }

    fn forget(&mut self, name: &str, key: SubscriberKey) {
        let waiting = self.by_topic.get_mut(name).expect("both maps have each subscription");
        waiting.remove(&key);
        if waiting.is_empty() {
            self.by_topic.remove(name);
        }
    }

    /// Takes out all that wait for this name.
    pub(super) fn take(&mut self, name: &str) -> impl Iterator<Item = SubscribeRequest> + use<> {
        let waiting = self.by_topic.remove(name).unwrap_or_default();
        for (index, number) in waiting.keys() {
            self.by_connection.entry(*index).and_modify(|names| _ = names.remove(number));
        }
        waiting.into_values()
    }
}

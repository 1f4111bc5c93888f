//! Topics' counters: what a worker writes, and what a reader gets.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex};

use serde::{Deserialize, Serialize};

use super::Worker;
use super::meters::Meter;
use super::prometheus::{COUNTER, GAUGE, Metric, label, write_families};
use crate::base::lock;

/// One open topic's counters. A topic across workers has them on each worker, for its subscribers.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Topic {
    /// Its name.
    pub name: String,
    /// The number of its newest message, or 0. Of a topic across workers, one that neither
    /// publishes nor has subscribers or a history does not hear of newer ones.
    pub newest: u64,
    /// Its subscribers.
    pub subscribers: u64,
    /// The messages that they have yet to be sent, counted for each.
    pub waiting: u64,
    /// How many of those are for the one that is furthest behind. It may be too high until the
    /// next publish.
    pub lag: u64,
    /// The messages that its subscribers have missed, counted for each, present or past.
    pub missed: u64,
    /// The subscribers that were ended for falling behind.
    pub too_slow: u64,
    /// How often a publish was refused with [`Error::Full`](crate::Error::Full).
    pub refusals: u64,
    /// The messages in its history.
    pub history_messages: u64,
    /// What those take of the pool, with each counted as at least 1 KiB.
    pub history_bytes: u64,
    /// The messages that left its history early, for lack of room in the pool.
    pub history_dropped: u64,
}

/// As in [`Topic`].
#[derive(Default)]
#[repr(align(128))] // No other worker's words share its cache lines.
pub(crate) struct TopicMeters {
    pub(crate) newest: Meter,
    pub(crate) subscribers: Meter,
    pub(crate) waiting: Meter,
    pub(crate) lag: Meter,
    pub(crate) missed: Meter,
    pub(crate) too_slow: Meter,
    pub(crate) refusals: Meter,
    pub(crate) history_messages: Meter,
    pub(crate) history_bytes: Meter,
    pub(crate) history_dropped: Meter,
}

/// An endpoint's open topics, by name.
#[derive(Default)]
pub(crate) struct TopicList(Mutex<BTreeMap<String, Arc<TopicMeters>>>);

impl TopicList {
    pub(crate) fn list(&self, name: String, meters: Arc<TopicMeters>) {
        lock(&self.0).insert(name, meters);
    }

    pub(crate) fn unlist(&self, name: &str) {
        lock(&self.0).remove(name);
    }

    pub(super) fn clear(&self) {
        lock(&self.0).clear();
    }

    pub(super) fn read(&self) -> Vec<Topic> {
        let read = |(name, meters): (&String, &Arc<TopicMeters>)| Topic {
            name: name.clone(),
            newest: meters.newest.get(),
            subscribers: meters.subscribers.get(),
            waiting: meters.waiting.get(),
            lag: meters.lag.get().min(meters.waiting.get()),
            missed: meters.missed.get(),
            too_slow: meters.too_slow.get(),
            refusals: meters.refusals.get(),
            history_messages: meters.history_messages.get(),
            history_bytes: meters.history_bytes.get(),
            history_dropped: meters.history_dropped.get(),
        };
        lock(&self.0).iter().map(read).collect()
    }
}

#[rustfmt::skip]
const TOPIC: [Metric<Topic>; 10] = [
    ("newest", GAUGE, "The number of the newest message.", |t| t.newest as f64),
    ("subscribers", GAUGE, "Subscribers.", |t| t.subscribers as f64),
    ("waiting", GAUGE, "Messages that subscribers have yet to be sent.", |t| t.waiting as f64),
    ("lag", GAUGE, "Messages that wait for the subscriber furthest behind.", |t| t.lag as f64),
    ("missed_total", COUNTER, "Messages that subscribers have missed.", |t| t.missed as f64),
    ("too_slow_total", COUNTER, "Subscribers ended for falling behind.", |t| t.too_slow as f64),
    ("refusals_total", COUNTER, "Times that the publisher was held back.", |t| t.refusals as f64),
    ("history_messages", GAUGE, "Messages in the history.", |t| t.history_messages as f64),
    ("history_bytes", GAUGE, "Bytes of the pool in the history.", |t| t.history_bytes as f64),
    ("history_dropped_total", COUNTER, "Messages that left the history for lack of room.", |t| t.history_dropped as f64),
];

/// `workers` are given with their labels.
pub(super) fn write_prometheus(text: &mut String, workers: &[(String, &Worker)]) {
    let topics = workers.iter().flat_map(|(labels, worker)| {
        let labelled = move |topic: &Topic| format!("{labels},{}", label("topic", &topic.name));
        worker.topics.iter().map(move |topic| (labelled(topic), topic))
    });
    write_families(text, "topic_", &TOPIC, &Vec::from_iter(topics), |topic| topic);
}

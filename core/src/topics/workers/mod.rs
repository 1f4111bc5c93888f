//! A runtime's topics, which reach the subscribers of all its workers.
//!
//! Each worker has a **replica**: an ordinary topic, with its own members, backlog and history. A
//! publisher takes the next number from a shared counter, and puts its buffer in a **lane** to each
//! worker that has subscribers or a history, itself included. That worker merges its lanes by
//! number, copies each message into its own pool, and publishes it on its replica.
//!
//! A lane is bounded. When one is full its oldest message is dropped, and is a gap on that replica,
//! unless the worker there has subscribers with `Lag::Hold`. Then the publisher is refused.

mod queue;
mod replica;
mod shared;

use std::collections::HashMap;
use std::sync::Arc;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};

use replica::Arrival;
pub(super) use replica::Replica;
use shared::SharedTopic;
pub(crate) use shared::{Exchange, Worker};

use super::opening::name_in_use;
use super::{Lag, Topic, TopicOptions, Topics};
use crate::connection::Connections;
use crate::memory::Source;
use crate::{Error, Event, Result, SharedBuf, TopicId};

/// The messages that a replica takes at one go, so that a poll's work is bounded.
const BATCH: usize = 256;
/// A message takes at most this part of any worker's pool, so that two workers always have room to
/// copy each other's.
const MESSAGE_DIVISOR: usize = 4;

/// One worker's replicas.
#[derive(Default)]
pub(super) struct Replicas {
    /// By the serial number of the shared topic.
    keys: HashMap<u64, usize>,
    /// The topics to look at in the next poll for which the doorbell rings.
    due: Vec<Arc<SharedTopic>>,
}

impl Topic {
    fn replica(&mut self) -> &mut Replica {
        self.replica.as_mut().expect("it is a runtime's topic")
    }

    pub(super) fn tell_workers_of_joining(&mut self, lag: Lag) {
        let Some(replica) = &mut self.replica else { return };
        replica.holders += usize::from(lag == Lag::Hold);
        replica.inlet().has_holders.store(replica.holders > 0, SeqCst);
        if !replica.inlet().wants_messages.swap(true, SeqCst) {
            self.next = replica.next_of_runtime();
            self.meters.newest.set(self.next - 1);
        }
    }

    pub(super) fn tell_workers_of_leaving(&mut self, lag: Lag) {
        let Some(replica) = &mut self.replica else { return };
        replica.holders -= usize::from(lag == Lag::Hold);
        replica.inlet().has_holders.store(replica.holders > 0, SeqCst);
        replica.look_again();
    }
}

impl Topics {
    pub(super) fn open_across_workers(
        &mut self,
        connections: &mut Connections,
        worker: &Worker,
        name: &str,
        options: TopicOptions,
    ) -> Result<TopicId> {
        let listed = self.names.get(name).map(|key| &self.topics[*key].replica);
        if listed.is_some_and(|replica| replica.as_ref().is_none_or(|replica| replica.is_open)) {
            return Err(name_in_use(name));
        }
        let shared = worker.open(name, options)?;
        let key = self.replica_of(connections, &shared);
        if self.names.get(name) != Some(&key) {
            self.list(connections, key);
        }
        self.topics[key].replica().is_open = true;
        Ok(self.topics[key].id)
    }

    pub(super) fn close_across_workers(&mut self, connections: &mut Connections, key: usize) {
        let replica = self.topics[key].replica();
        if std::mem::take(&mut replica.is_open) {
            replica.refused = None;
            replica.worker.close(&replica.shared);
            self.take_news(connections);
        }
    }

    /// Makes one if the topic is new to this worker.
    fn replica_of(&mut self, connections: &mut Connections, shared: &Arc<SharedTopic>) -> usize {
        if let Some(&key) = self.replicas.keys.get(&shared.serial) {
            return key;
        }
        let worker = self.worker.clone().expect("the topic came through the exchange");
        let key = self.insert(&shared.name, shared.options, shared.instance);
        self.topics[key].replica = Some(Replica::new(worker, shared.clone()));
        self.replicas.keys.insert(shared.serial, key);
        // A worker's own topic keeps its name. Of two replicas, at most one is still open.
        let has_name = match self.names.get(&shared.name) {
            Some(other) => self.topics[*other].replica.is_some() && !shared.is_closed.load(SeqCst),
            None => true,
        };
        if has_name {
            self.list(connections, key);
        }
        key
    }

    /// As [`admit`](Self::admit).
    pub(super) fn admit_across_workers(
        &mut self,
        connections: &mut Connections,
        key: usize,
        len: usize,
        source: Source,
    ) -> Result<()> {
        let replica = self.topics[key].replica();
        if !replica.is_open {
            return Err(Error::Closed);
        }
        let remedy =
            "a topic across workers carries a quarter of the smallest pool.size, so raise that";
        Error::check_len(len, replica.worker.exchange.smallest_pool / MESSAGE_DIVISOR, remedy)?;
        if self.have_workers_room(connections, key, len, source) {
            return Ok(());
        }
        self.topics[key].replica().refused = Some((len, source));
        Err(self.topics[key].refuse())
    }

    /// If not, this worker will be told to look at the topic again.
    fn have_workers_room(
        &mut self,
        connections: &mut Connections,
        key: usize,
        len: usize,
        source: Source,
    ) -> bool {
        !self.topics[key].replica().is_held
            && self.have_lanes_room(connections, key, len)
            && self.have_holders_room(connections, key, len, source)
    }

    fn have_lanes_room(&mut self, connections: &mut Connections, key: usize, len: usize) -> bool {
        let full = self.topics[key].replica().full_lane(&connections.account, len);
        let Some(is_empty) = full.map(shared::Lane::is_empty) else { return true };
        if is_empty {
            // Other topics are in the way, and their workers will not notify this one.
            connections.account.pool.await_return();
            connections.endpoint.start_ticks();
            self.await_pool(key);
        }
        false
    }

    fn await_pool(&mut self, key: usize) {
        let replica = self.topics[key].replica();
        if !std::mem::replace(&mut replica.awaits_pool, true) {
            self.replicas.due.push(replica.shared.clone());
        }
    }

    #[inline(never)]
    pub(super) fn publish_across_workers(
        &mut self,
        connections: &mut Connections,
        key: usize,
        body: SharedBuf,
    ) -> u64 {
        let topic = &mut self.topics[key];
        let sequence = topic.replica().send(&connections.account, &body);
        connections.account.pool.recycle(body);
        self.take_arrivals(connections, key);
        sequence
    }

    /// Looks at each topic that has news, and counts the messages that came of it.
    pub(crate) fn take_news(&mut self, connections: &mut Connections) -> usize {
        let Some(worker) = &self.worker else { return 0 };
        worker.collect_news(&mut self.replicas.due);
        let (index, count) = (worker.index, self.replicas.due.len());
        let mut work = 0;
        for at in 0..count {
            let shared = self.replicas.due[at].clone();
            if !shared.inlets[index].has_ended.load(Relaxed) {
                work += self.look_at(connections, &shared);
            }
        }
        self.replicas.due.drain(..count);
        work
    }

    /// The same until nothing is left, or as much has come as was waiting at the start.
    pub(crate) fn take_last_news(&mut self, connections: &mut Connections) {
        let behind = |(_, topic): (usize, &Topic)| {
            topic.replica.as_ref().map(|replica| replica.next_of_runtime() - topic.next)
        };
        self.take_news(connections);
        let mut left: u64 = self.topics.iter().filter_map(behind).sum();
        while left > 0 {
            match self.take_news(connections) {
                0 => return,
                count => left = left.saturating_sub(count as u64),
            }
        }
    }

    fn look_at(&mut self, connections: &mut Connections, shared: &Arc<SharedTopic>) -> usize {
        let key = self.replica_of(connections, shared);
        self.topics[key].replica().awaits_pool = false;
        let is_closed = shared.is_closed.load(SeqCst);
        let work = self.take_arrivals(connections, key);
        let topic = &mut self.topics[key];
        if is_closed && topic.next == shared.next.load(SeqCst) {
            topic.replica().inlet().has_ended.store(true, Relaxed);
            topic.replica = None;
            self.replicas.keys.remove(&shared.serial);
            self.end(connections, key);
        } else if is_closed {
            self.unlist(connections, key);
        } else if let Some((len, source)) = topic.replica().refused
            && self.have_workers_room(connections, key, len, source)
        {
            self.topics[key].replica().refused = None;
            connections.events.push_back(Event::TopicReady { topic: self.topics[key].id });
        }
        work
    }

    /// Publishes on the replica what has come through its lanes, and counts that.
    fn take_arrivals(&mut self, connections: &mut Connections, key: usize) -> usize {
        let topic = &mut self.topics[key];
        let end = topic.replica().next_of_runtime();
        topic.replica().is_held = false;
        if topic.members.is_empty() && topic.options.history == 0 {
            topic.replica().inlet().wants_messages.store(false, SeqCst);
            topic.next = end;
            topic.meters.newest.set(end - 1);
        } else if topic.next + 1 < end {
            self.have_latest_wait(connections, key);
        }
        let mut count = 0;
        while self.topics[key].next < end && self.take_arrival(connections, key) {
            count += 1;
            if count == BATCH {
                self.topics[key].replica().look_again();
                break;
            }
        }
        let topic = &mut self.topics[key];
        let next = topic.next;
        // What has come late, or was not wanted, must not stay in its publisher's pool.
        topic.replica().drop_before(next);
        topic.replica().report_room();
        count
    }

    /// Several messages are about to be published, of which `Lag::Latest` is to get the last.
    fn have_latest_wait(&mut self, connections: &mut Connections, key: usize) {
        for place in 0..self.topics[key].members.len() {
            let member = self.topics[key].members[place];
            if self.members[member].lag == Lag::Latest {
                self.feed_later(connections, member);
            }
        }
    }

    /// Says whether the replica has moved on.
    fn take_arrival(&mut self, connections: &mut Connections, key: usize) -> bool {
        let next = self.topics[key].next;
        let (from, len) = match self.topics[key].replica().find(next) {
            Arrival::Message(from, len) => (from, len),
            Arrival::Gap(end) => {
                self.skip_to(connections, key, end);
                return true;
            }
            Arrival::NotYet => return false,
        };
        if !self.have_holders_room(connections, key, len, Source::Application) {
            self.topics[key].replica().is_held = true;
            return false;
        }
        let body = if from == self.topics[key].replica().worker.index {
            self.topics[key].replica().take(from)
        } else {
            let Some(mut copy) = self.alloc(connections, len) else {
                self.await_pool(key);
                return false;
            };
            copy.copy_from_slice(&self.topics[key].replica().take(from));
            copy.freeze()
        };
        self.fan_out(connections, key, body);
        true
    }
}

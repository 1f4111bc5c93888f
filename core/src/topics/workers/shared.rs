//! What a runtime's workers share of their topics. Only opening and closing one take the lock.
//!
//! The atomics that two workers use to find each other are sequentially consistent, in two pairs:
//!
//! | One worker | The other | So that |
//! | --- | --- | --- |
//! | Takes a number, then reads `wants_messages` | Sets that, then reads the next number | It is sent all from that number on |
//! | Sets `is_awaited`, then looks for room | Makes room, then reads `is_awaited` | No publisher waits for ever |

use std::collections::HashMap;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize};
use std::sync::{Arc, Mutex, OnceLock};

use sidelane_polling::Doorbell;

use super::queue::Queue;
use crate::base::{lock, next_serial};
use crate::memory::Account;
use crate::topics::history::charge;
use crate::topics::opening::new_instance;
use crate::{Error, Result, SharedBuf, TopicOptions};

/// A lane holds at least this many messages, so that a short backlog does not make a worker miss
/// what its subscribers have room for.
const LEAST_DEPTH: usize = 4096;

/// The topics of one runtime, and the ways between its workers.
pub(crate) struct Exchange {
    doorbells: Box<[OnceLock<Arc<Doorbell>>]>,
    /// By the receiving worker, and then by the sending one.
    pairs: Box<[Box<[WorkerPair]>]>,
    /// By name, each with the number of workers that have it open.
    open: Mutex<HashMap<String, (Arc<SharedTopic>, usize)>>,
    pub(super) smallest_pool: usize,
}

#[derive(Default)]
struct WorkerPair {
    /// The topics that the receiving worker should look at.
    news: Queue<Arc<SharedTopic>>,
    /// The sum of [`Lane::bytes`] over all topics.
    bytes: Arc<AtomicUsize>,
}

impl Exchange {
    /// For workers with pools of these sizes.
    pub(crate) fn new(pools: &[usize]) -> Arc<Self> {
        let pairs = || pools.iter().map(|_| WorkerPair::default()).collect();
        Arc::new(Self {
            doorbells: pools.iter().map(|_| OnceLock::new()).collect(),
            pairs: pools.iter().map(|_| pairs()).collect(),
            open: Mutex::default(),
            smallest_pool: pools.iter().copied().min().unwrap_or(0),
        })
    }

    /// A worker's place in it. A lone worker needs none.
    pub(crate) fn seat(self: &Arc<Self>, index: usize, doorbell: &Arc<Doorbell>) -> Option<Worker> {
        // For the news from workers that started earlier.
        self.doorbells[index].get_or_init(|| doorbell.clone()).ring();
        (self.pairs.len() > 1).then(|| Worker { exchange: self.clone(), index })
    }
}

/// One worker's end of the exchange.
#[derive(Clone)]
pub(crate) struct Worker {
    pub(super) exchange: Arc<Exchange>,
    pub(super) index: usize,
}

impl Worker {
    pub(super) fn count(&self) -> usize {
        self.exchange.pairs.len()
    }

    pub(super) fn open(&self, name: &str, options: TopicOptions) -> Result<Arc<SharedTopic>> {
        let mut open = lock(&self.exchange.open);
        let new = || (SharedTopic::new(&self.exchange, name, options), 0);
        let (topic, openers) = open.entry(name.to_owned()).or_insert_with(new);
        if topic.options != options {
            return Err(Error::Invalid(format!(
                "another worker has opened the topic {name:?} with other options; give each the same"
            )));
        }
        *openers += 1;
        if *openers == 1 {
            self.notify_all(topic);
        }
        Ok(topic.clone())
    }

    pub(super) fn close(&self, topic: &Arc<SharedTopic>) {
        let mut open = lock(&self.exchange.open);
        let (_, openers) = open.get_mut(&topic.name).expect("this worker has it open");
        *openers -= 1;
        if *openers == 0 {
            open.remove(&topic.name);
            topic.is_closed.store(true, SeqCst);
            self.notify_all(topic);
        }
    }

    fn notify_all(&self, topic: &Arc<SharedTopic>) {
        (0..self.count()).for_each(|worker| self.notify(worker, topic));
    }

    /// Has a worker, which may be this one, look at the topic in its next poll.
    pub(super) fn notify(&self, worker: usize, topic: &Arc<SharedTopic>) {
        if !topic.inlets[worker].has_news.swap(true, SeqCst) {
            self.exchange.pairs[worker][self.index].news.push(topic.clone());
            self.exchange.doorbells[worker].get().inspect(|doorbell| doorbell.ring());
        }
    }

    /// Adds the topics that this worker has been told to look at.
    pub(super) fn collect_news(&self, topics: &mut Vec<Arc<SharedTopic>>) {
        for WorkerPair { news, .. } in &self.exchange.pairs[self.index] {
            for topic in (0..news.len()).map_while(|_| news.pop()) {
                topic.inlets[self.index].has_news.swap(false, SeqCst);
                topics.push(topic);
            }
        }
    }
}

pub(super) struct SharedTopic {
    pub(super) serial: u64,
    pub(super) name: String,
    pub(super) instance: u64,
    pub(super) options: TopicOptions,
    /// Taking a number from here is what orders the messages.
    pub(super) next: AtomicU64,
    pub(super) is_closed: AtomicBool,
    /// By worker.
    pub(super) inlets: Box<[Inlet]>,
}

impl SharedTopic {
    fn new(exchange: &Exchange, name: &str, options: TopicOptions) -> Arc<Self> {
        let lane = |pair: &WorkerPair| Lane {
            publications: Queue::default(),
            depth: LEAST_DEPTH.max(options.backlog).max(options.history),
            bytes: 0.into(),
            pair_bytes: pair.bytes.clone(),
            is_awaited: false.into(),
        };
        let inlet = |pairs: &[WorkerPair]| Inlet {
            lanes: pairs.iter().map(lane).collect(),
            // Until that worker knows better, since subscribers may be waiting there.
            wants_messages: true.into(),
            has_holders: false.into(),
            has_news: false.into(),
            has_ended: false.into(),
            lost_through: 0.into(),
        };
        Arc::new(Self {
            serial: next_serial(),
            name: name.to_owned(),
            instance: new_instance(),
            options,
            next: 1.into(),
            is_closed: false.into(),
            inlets: exchange.pairs.iter().map(|pairs| inlet(pairs)).collect(),
        })
    }
}

/// Where a topic's messages come in to one worker.
#[repr(align(128))] // Each worker writes to its own.
pub(super) struct Inlet {
    /// By the worker that publishes.
    pub(super) lanes: Box<[Lane]>,
    pub(super) wants_messages: AtomicBool,
    /// It has subscribers with `Lag::Hold`, so a full lane refuses the publisher.
    pub(super) has_holders: AtomicBool,
    has_news: AtomicBool,
    /// The worker has seen the topic to its end.
    pub(super) has_ended: AtomicBool,
    /// The highest number that was dropped for lack of room.
    pub(super) lost_through: AtomicU64,
}

impl Inlet {
    /// Adds a message. Unless the worker has holders, older ones make room for it.
    pub(super) fn put(&self, from: usize, account: &Account, sequence: u64, body: &SharedBuf) {
        let lane = &self.lanes[from];
        while !lane.has_room(account, body.len()) && !self.has_holders.load(SeqCst) {
            let Some(oldest) = lane.pop() else {
                self.lost_through.fetch_max(sequence, SeqCst);
                return;
            };
            self.lost_through.fetch_max(oldest.sequence, SeqCst);
            lane.discharge(&oldest);
        }
        lane.bytes.fetch_add(charge(body), Relaxed);
        lane.pair_bytes.fetch_add(charge(body), Relaxed);
        lane.publications.push(Publication { sequence, body: body.clone() });
    }
}

/// A message in the pool of the worker that published it.
pub(super) struct Publication {
    pub(super) sequence: u64,
    pub(super) body: SharedBuf,
}

/// A topic's messages on their way from one worker to another, in order.
pub(super) struct Lane {
    publications: Queue<Publication>,
    depth: usize,
    /// What they take of the publisher's pool, until each is [discharged](Self::discharge).
    bytes: AtomicUsize,
    pair_bytes: Arc<AtomicUsize>,
    /// The publisher is held back, and must be notified of room.
    pub(super) is_awaited: AtomicBool,
}

impl Lane {
    pub(super) fn is_empty(&self) -> bool {
        self.bytes.load(SeqCst) == 0
    }

    /// `account` is the publisher's.
    pub(super) fn has_room(&self, account: &Account, len: usize) -> bool {
        self.publications.len() < self.depth
            && account.admits_for_worker(self.bytes.load(SeqCst), self.pair_bytes.load(SeqCst), len)
    }

    pub(super) fn pop(&self) -> Option<Publication> {
        self.publications.pop()
    }

    pub(super) fn discharge(&self, publication: &Publication) {
        self.pair_bytes.fetch_sub(charge(&publication.body), SeqCst);
        self.bytes.fetch_sub(charge(&publication.body), SeqCst);
    }
}

impl Drop for Lane {
    fn drop(&mut self) {
        self.pair_bytes.fetch_sub(*self.bytes.get_mut(), Relaxed);
    }
}

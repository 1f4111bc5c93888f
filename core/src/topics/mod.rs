//! Fan-out: one publisher's topic, and its subscribers on any mix of connections.
//!
//! A message goes straight to each subscriber that has room. If some have none, it also goes into
//! the topic's backlog, once for all of them, and they catch up from there. Each one's connection is
//! charged for what it waits for.

mod backlog;
mod feeding;
mod history;
mod lagging;
mod members;
mod opening;
mod options;
mod publishing;
mod sharing;
mod subscribing;
mod waiting;
mod workers;

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;

use backlog::Backlog;
use dlv_list::{Index, VecList};
use feeding::FeedLine;
use history::{Histories, History};
pub use options::{Lag, SubscribeOptions, TopicOptions};
pub use publishing::Subscriber;
use sharing::Group;
use slab::Slab;
use waiting::Waitlist;
pub(crate) use workers::Exchange;
use workers::{Replica, Replicas, Worker};

use crate::memory::{Claim, LEAST_CHARGE, Source};
use crate::stats::TopicMeters;
use crate::{ConnId, Ending, Error, Result, SubscriptionId, TopicId};

/// The most subscriptions on one connection, in each direction.
const MAX_SUBSCRIPTIONS: usize = 1 << 16;
/// At the first publish after a skip, even a slow subscriber may hold nothing.
const PROBATION: u8 = 2;
/// The longest name of a topic, which fits every connection's small message.
const MAX_NAME: usize = 64;

/// On the wire, each is its place here.
const ENDINGS: [Ending; 6] = [
    Ending::Unsubscribed,
    Ending::NoSuchTopic,
    Ending::HoldRefused,
    Ending::TopicClosed,
    Ending::TooSlow,
    Ending::TooLarge,
];

/// An endpoint's topics and subscriptions.
#[derive(Default)]
pub(crate) struct Topics {
    topics: Slab<Topic>,
    names: HashMap<String, usize>,
    members: Slab<Member>,
    /// The members that the message being published could not go to at once.
    laggards: Vec<usize>,
    /// By the index of the connection.
    feeds: Vec<Feeds>,
    histories: Histories,
    waitlist: Waitlist,
    /// Our subscriptions with `Lag::Latest` that have had a message since the last poll began.
    served: Vec<SubscriptionId>,
    /// Whether a topic has formed a group since the last tick.
    has_groups: bool,
    /// Present on one of several workers.
    pub(crate) worker: Option<Worker>,
    replicas: Replicas,
}

impl Topics {
    fn feeds(&mut self, index: usize) -> &mut Feeds {
        self.feeds.resize_with(self.feeds.len().max(index + 1), Feeds::default);
        &mut self.feeds[index]
    }
}

fn ending_code(ending: Ending) -> u64 {
    ENDINGS.iter().position(|known| *known == ending).expect("a publisher can send it") as u64
}

/// The credit that a message or a gap uses.
pub(crate) fn cost(len: usize) -> usize {
    len.max(LEAST_CHARGE)
}

struct Topic {
    id: TopicId,
    name: String,
    instance: u64,
    options: TopicOptions,
    next: u64,
    backlog: Backlog,
    history: History,
    members: Vec<usize>,
    /// How many of those may miss nothing.
    holders: usize,
    /// How many of the first of them are in `group`, and the number at which the next one may form.
    grouped: usize,
    may_group_at: u64,
    group: Option<Box<Group>>,
    /// It stays only until its members have had the rest.
    is_closed: bool,
    /// Present if it is this worker's part of a runtime's topic.
    replica: Option<Box<Replica>>,
    meters: Arc<TopicMeters>,
}

/// A subscription, as its publisher knows it.
#[derive(Clone, Copy)]
struct Member {
    conn: ConnId,
    number: u32,
    topic: usize,
    /// Where it is among its topic's members.
    place: usize,
    lag: Lag,
    /// It waits in the backlog for the messages from `cursor` up to `end`.
    cursor: u64,
    end: u64,
    /// If this is above `end`, it is to be sent the messages between the two from the history.
    replay_end: u64,
    /// It is sent more while this is positive.
    credit: i64,
    /// Where it stands while it has something to be sent, or holds its topic back.
    line: Option<(FeedLine, Index<usize>)>,
    /// Its place in its connection's `sheddable`.
    age: Option<Index<usize>>,
    /// The length of a message that was refused because of it, for which `TopicReady` is owed.
    holds_back: Option<(usize, Source)>,
    /// It has skipped up to its cursor, and has yet to be told. Until then it keeps skipping.
    is_skipping: bool,
    /// After a skip it counts as slow, until it has had all its loans back at so many publishes in a row.
    probation: u8,
    missed: u64,
    /// The messages of its connection less those of its topic, when a group was last due.
    other_traffic: u64,
}

impl Member {
    fn is_replaying(&self) -> bool {
        self.end < self.replay_end
    }

    /// The end of what it has yet to be sent.
    fn due_end(&self) -> u64 {
        self.end.max(self.replay_end)
    }

    fn waiting(&self) -> u64 {
        self.due_end() - self.cursor
    }
}

/// A connection's subscriptions, in both directions.
#[derive(Default)]
struct Feeds {
    /// The peer's, by its numbers for them.
    members: BTreeMap<u32, usize>,
    /// By [`FeedLine`].
    lines: [VecList<usize>; 5],
    /// The last large message that the connection's allowance refused.
    refused_loan: Option<Claim>,
    /// The members whose waiting messages may be given up on, from the one that has waited longest.
    sheddable: VecList<usize>,
    /// Where the peer's next subscription, which has this number, is to start.
    seek: Option<(u32, options::Position)>,
    /// The peer's that a log's messages are for, as we last told it.
    shared_as_told: Option<u32>,
    /// Ours, by our numbers, and the one that the messages in the peer's log are for.
    following: Slab<subscribing::Following>,
    shared: Option<u32>,
}

fn check_name(name: &str) -> Result<()> {
    Error::check_len(name.len(), MAX_NAME, "a topic's name holds no more, so shorten it")
}

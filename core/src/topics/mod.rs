//! Fan-out: one publisher's topic, and its subscribers on any mix of connections.
//!
//! A message goes straight to each subscriber that has room. If some have none, it also goes into
//! the topic's backlog, once for all of them, and they catch up from there. Each one's connection is
//! charged for what it waits for.

mod backlog;
mod feeding;
mod lagging;
mod members;
mod publishing;
mod subscribing;

use std::collections::{BTreeMap, HashMap};

use backlog::Backlog;
use dlv_list::{Index, VecList};
use feeding::Line;
pub use publishing::{Subscriber, TopicOptions};
use slab::Slab;

use crate::memory::{Claim, LEAST_CHARGE, Source};
use crate::{ConnId, Ending, Error, Result, TopicId};

/// The most subscriptions on one connection, in each direction.
const MAX_SUBSCRIPTIONS: usize = 1 << 16;
/// At the first publish after a skip, even a slow subscriber may hold nothing.
const PROBATION: u8 = 2;
/// The longest name of a topic, which fits every connection's small message.
const MAX_NAME: usize = 64;

/// What happens when a subscriber falls a whole [backlog](TopicOptions::backlog) behind, or its
/// connection's allowance of the publisher's pool is used up.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Lag {
    /// The publisher is held back, so nothing is lost.
    Hold,
    /// It goes on from the newest message, and is told which ones it missed.
    Skip,
    /// Its connection is closed.
    Disconnect,
}

/// On the wire, each is its place here.
const LAGS: [Lag; 3] = [Lag::Hold, Lag::Skip, Lag::Disconnect];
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
}

impl Topics {
    fn feeds(&mut self, index: usize) -> &mut Feeds {
        self.feeds.resize_with(self.feeds.len().max(index + 1), Feeds::default);
        &mut self.feeds[index]
    }
}

/// The credit that a message or a gap uses.
pub(crate) fn cost(len: usize) -> usize {
    len.max(LEAST_CHARGE)
}

struct Topic {
    id: TopicId,
    name: String,
    options: TopicOptions,
    next: u64,
    backlog: Backlog,
    members: Vec<usize>,
    /// How many of those may miss nothing.
    holders: usize,
    /// It stays only until its members have had the rest.
    is_closed: bool,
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
    /// It is sent more while this is positive.
    credit: i64,
    /// Where it stands while it has something to be sent, or holds its topic back.
    line: Option<(Line, Index<usize>)>,
    /// Its place in its connection's `sheddable`.
    age: Option<Index<usize>>,
    /// The length of a message that was refused because of it, for which `TopicReady` is owed.
    holds_back: Option<(usize, Source)>,
    /// It has skipped up to its cursor, and has yet to be told. Until then it keeps skipping.
    is_skipping: bool,
    /// After a skip it counts as slow, until it has had all its loans back at so many publishes in a row.
    probation: u8,
    missed: u64,
}

/// A connection's subscriptions, in both directions.
#[derive(Default)]
struct Feeds {
    /// The peer's, by its numbers for them.
    members: BTreeMap<u32, usize>,
    /// By [`Line`].
    lines: [VecList<usize>; 4],
    /// The last large message that the connection's allowance refused.
    refused_loan: Option<Claim>,
    /// The members whose waiting messages may be given up on, from the one that has waited longest.
    sheddable: VecList<usize>,
    /// Ours, by our numbers.
    following: Slab<subscribing::Following>,
}

fn check_name(name: &str) -> Result<()> {
    Error::check_len(name.len(), MAX_NAME, "a topic's name holds no more, so shorten it")
}

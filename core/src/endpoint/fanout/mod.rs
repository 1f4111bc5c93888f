//! Fan-out: one publisher's topic, and its subscribers on any mix of connections.
//!
//! A message goes straight to each subscriber that has room. If some have none, it also goes into
//! the topic's backlog, once for all of them, and they catch up from there.

mod backlog;
mod feeding;
mod members;
mod subscribing;
mod topics;

use std::collections::{HashMap, VecDeque};

use backlog::Backlog;
use slab::Slab;
pub use subscribing::SubscriptionId;
pub use topics::{Subscriber, TopicId, TopicOptions};

use crate::{ConnId, Error, Result};

/// Of one connection, in each direction.
const MAX_SUBSCRIPTIONS: usize = 1 << 16;
/// The longest name of a topic, which fits every connection's small message.
const MAX_NAME: usize = 64;

/// What happens when a subscriber falls a whole [backlog](TopicOptions::backlog) behind.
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

/// Why a subscription is over.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum Ending {
    /// The subscriber ended it.
    #[error("the subscriber ended the subscription")]
    Unsubscribed,
    /// The peer has no topic of that name.
    #[error("the publisher has no such topic; check the name")]
    NoSuchTopic,
    /// The topic does not let subscribers hold it back.
    #[error("the publisher will not be held back; subscribe with Lag::Skip or Lag::Disconnect")]
    HoldRefused,
    /// The publisher closed the topic, after its last message.
    #[error("the publisher closed the topic")]
    TopicClosed,
    /// It fell behind under [`Lag::Disconnect`].
    #[error("the subscriber fell too far behind")]
    TooSlow,
    /// A message is longer than the connection carries.
    #[error(
        "a message is too long for the connection; raise the subscriber's connection.max_message"
    )]
    TooLarge,
    /// The connection closed. Its own event says why.
    #[error("the connection closed")]
    ConnectionClosed,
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

/// An endpoint's topics.
#[derive(Default)]
pub(super) struct Fanout {
    topics: Slab<Topic>,
    names: HashMap<String, usize>,
    members: Slab<Member>,
    /// What all the backlogs take of the pool.
    charge: usize,
    /// Counts all that was ever put in a backlog, so that the oldest can be found.
    backlogged: u64,
}

struct Topic {
    id: TopicId,
    name: String,
    options: TopicOptions,
    next: u64,
    backlog: Backlog,
    members: Vec<usize>,
    /// A `TopicReady` event is owed.
    is_awaited: bool,
    /// It stays only until its members have had the rest.
    is_closed: bool,
}

/// A subscription, as its publisher knows it.
#[derive(Clone, Copy)]
struct Member {
    conn: ConnId,
    number: u32,
    topic: usize,
    lag: Lag,
    /// The first message that it has been neither sent nor told of.
    cursor: u64,
    /// The first message that is not for it, once its topic or its connection is closing.
    until: u64,
    /// It is in its connection's `behind`.
    is_behind: bool,
    /// It has skipped up to its cursor, and has yet to be told. Until then it keeps skipping.
    is_skipping: bool,
    missed: u64,
}

/// A connection's subscriptions, in both directions.
#[derive(Default)]
pub(super) struct Feeds {
    /// The peer's, by its numbers for them.
    members: HashMap<u32, usize>,
    behind: VecDeque<usize>,
    /// What the last of those to be tried was waiting for: room for a loan within this limit, or
    /// else for a frame.
    awaited_loan: Option<usize>,
    /// Ours, by our numbers.
    following: Slab<subscribing::Following>,
}

fn check_name(name: &str) -> Result<()> {
    let remedy = "a topic's name holds no more, so shorten it";
    let error = Error::TooLarge { len: name.len(), limit: MAX_NAME, remedy };
    if name.len() <= MAX_NAME { Ok(()) } else { Err(error) }
}

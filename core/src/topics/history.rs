//! The last messages of a topic, kept for subscribers that start in the past.
//!
//! A history is one more waiter for each of its messages in the backlog. It is the application's
//! part of the pool, so a member that replays it is charged nothing. When a message leaves the
//! history before such a member was sent it, the member waits for it as for one just published.

use super::{Lag, Topic, Topics};
use crate::connection::Connections;
use crate::memory::{Holding, LEAST_CHARGE, Urgency};
use crate::{Buf, Error, Result, SharedBuf};

/// A topic's newest `len` messages.
#[derive(Default)]
pub(super) struct History {
    len: usize,
    bytes: usize,
}

/// All the histories of an endpoint, which share one allowance.
#[derive(Default)]
pub(super) struct Histories {
    /// The topics that keep one.
    topics: Vec<usize>,
    bytes: usize,
    /// Where among those the last search for a large one ended.
    cursor: usize,
}

impl Histories {
    pub(super) fn add(&mut self, key: usize) {
        self.topics.push(key);
    }

    pub(super) fn remove(&mut self, key: usize, history: &History) {
        self.topics.retain(|other| *other != key);
        self.bytes -= history.bytes;
    }
}

/// What a message counts as while it is kept.
pub(super) fn charge(body: &SharedBuf) -> usize {
    body.extent().bytes.max(LEAST_CHARGE)
}

pub(super) fn check_length(connections: &Connections, messages: usize) -> Result<()> {
    let limit = connections.account.most_history() / LEAST_CHARGE;
    let remedy = "a history takes at least 1 KiB for each message, from a quarter of the pool, \
                  so shorten it or raise pool.size";
    if messages <= limit { Ok(()) } else { Err(Error::Limit { limit, remedy }) }
}

impl Topic {
    /// The first message that a new subscriber can still be sent.
    pub(super) fn oldest(&self) -> u64 {
        self.next - self.history.len as u64
    }

    fn show_history(&self) {
        self.meters.history_messages.set(self.history.len as u64);
        self.meters.history_bytes.set(self.history.bytes as u64);
    }
}

impl Topics {
    /// Adds the newest message of the backlog to the history.
    pub(super) fn remember(&mut self, key: usize, sequence: u64) {
        let topic = &mut self.topics[key];
        let bytes = charge(topic.backlog.body(sequence));
        topic.backlog.add_waiter(sequence);
        topic.history.len += 1;
        topic.history.bytes += bytes;
        self.histories.bytes += bytes;
        topic.show_history();
    }

    /// After a publish on this topic: brings its history back to its length, and all of them back
    /// within their allowance.
    pub(super) fn trim_histories(&mut self, connections: &mut Connections, key: usize) {
        if self.topics[key].history.len > self.topics[key].options.history {
            self.forget_oldest(connections, key);
        }
        while self.histories.bytes > connections.account.history_allowance() {
            // The publish was admitted, so this topic's own holders can take what it lets go.
            let large = self.large_history().filter(|other| self.can_forget(connections, *other));
            let own = Some(key).filter(|key| self.topics[*key].history.len > 0);
            let Some(key) = large.or(own) else { return };
            self.cut_short(connections, key);
        }
    }

    /// A buffer for the application. History makes room for it, and so never starves a publisher.
    #[inline(always)]
    pub(crate) fn alloc(&mut self, connections: &mut Connections, len: usize) -> Option<Buf> {
        let buf = connections.account.pool.alloc(len);
        buf.or_else(|| self.alloc_in_place_of_history(connections, len))
    }

    #[cold]
    fn alloc_in_place_of_history(
        &mut self,
        connections: &mut Connections,
        len: usize,
    ) -> Option<Buf> {
        let free = connections.account.pool.free_bytes();
        if len > free + self.histories.bytes {
            return None;
        }
        loop {
            let mut candidates =
                self.large_history().into_iter().chain(self.histories.topics.iter().copied());
            let key = candidates.find(|key| self.can_forget(connections, *key))?;
            self.cut_short(connections, key);
            if let Some(buf) = connections.account.pool.alloc(len) {
                return Some(buf);
            }
        }
    }

    /// One that is no smaller than the average, so that a busy topic does not push out quiet ones.
    fn large_history(&mut self) -> Option<usize> {
        let Histories { topics, bytes, cursor } = &mut self.histories;
        let count = topics.len();
        let is_large = |at: &usize| self.topics[topics[*at]].history.bytes * count >= *bytes;
        *cursor = (0..count).map(|step| (*cursor + step) % count).find(is_large)?;
        Some(topics[*cursor])
    }

    /// The members that have yet to be sent the topic's oldest message, and count on its history.
    fn replaying_oldest(&self, key: usize) -> impl Iterator<Item = usize> {
        let topic = &self.topics[key];
        topic.members.iter().copied().filter(move |member| {
            let member = &self.members[*member];
            member.is_replaying() && member.end == topic.oldest()
        })
    }

    /// Whether it has an oldest message, for which each holder that needs it could be charged.
    fn can_forget(&self, connections: &Connections, key: usize) -> bool {
        let (topic, account) = (&self.topics[key], &connections.account);
        let holders = self.replaying_oldest(key).map(|member| &self.members[member]);
        topic.history.len > 0
            && holders.filter(|member| member.lag == Lag::Hold).all(|member| {
                let extent = topic.backlog.body(member.end).extent();
                let claim = account.claim_for(Holding::HeldBacklog, extent).with(Urgency::Promised);
                account.admit(&connections.slots[member.conn.index()].holdings, claim).is_ok()
            })
    }

    /// Forgets a message that the topic was asked to keep, and says so.
    fn cut_short(&mut self, connections: &mut Connections, key: usize) {
        let Topic { meters, name, options, history, .. } = &self.topics[key];
        if meters.history_dropped.get() == 0 {
            let (topic, asked, kept) = (name.clone(), options.history, history.len - 1);
            connections.endpoint.report(move |board| {
                let remedy = "raise pool.size, of which histories get at most a quarter";
                tracing::warn!(
                    worker = board.name,
                    topic,
                    asked,
                    kept,
                    remedy,
                    "a history is cut short"
                )
            });
        }
        meters.history_dropped.add(1);
        self.forget_oldest(connections, key);
    }

    fn forget_oldest(&mut self, connections: &mut Connections, key: usize) {
        let mut replaying = std::mem::take(&mut self.laggards);
        replaying.extend(self.replaying_oldest(key));
        let topic = &mut self.topics[key];
        let sequence = topic.oldest();
        let bytes = charge(topic.backlog.body(sequence));
        topic.history.len -= 1;
        topic.history.bytes -= bytes;
        self.histories.bytes -= bytes;
        topic.show_history();
        for member in replaying.drain(..) {
            // Making room for another on its connection may have ended it.
            if self.members.contains(member) {
                self.hold_over(connections, member, sequence);
            }
        }
        self.laggards = replaying;
        // A closed topic goes with its last member.
        if let Some(topic) = self.topics.get_mut(key) {
            topic.backlog.remove_waiter(sequence);
        }
    }

    /// Forgets all that no member is replaying.
    pub(super) fn forget_unneeded(&mut self, connections: &mut Connections, key: usize) {
        while self.topics[key].history.len > 0 && self.replaying_oldest(key).next().is_none() {
            self.forget_oldest(connections, key);
        }
    }
}

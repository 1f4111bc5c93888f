//! The publisher's side.

use super::backlog::Backlog;
use super::{Lag, PROBATION, Topic, Topics, check_name};
use crate::base::next_serial;
use crate::connection::Connections;
use crate::memory::{Holding, Source};
use crate::{ConnId, Error, Result, SharedBuf, TopicId};

/// How a topic treats subscribers that fall behind.
#[derive(Clone, Copy, Debug)]
#[must_use]
pub struct TopicOptions {
    pub(super) backlog: usize,
    pub(super) allows_hold: bool,
}

impl TopicOptions {
    /// A backlog of 4,096 messages, and every kind of [`Lag`].
    pub fn new() -> Self {
        Self { backlog: 4096, allows_hold: true }
    }

    /// How many messages a subscriber may be behind, beyond what its connection has taken, and at
    /// least 1. What waits for one connection also keeps within its allowance of the pool, where a
    /// message counts as at least 1 KiB.
    pub fn backlog(self, messages: usize) -> Self {
        Self { backlog: messages.max(1), ..self }
    }

    /// Refuses subscriptions with [`Lag::Hold`], so that no subscriber can slow the topic.
    pub fn refuse_hold(self) -> Self {
        Self { allows_hold: false, ..self }
    }
}

impl Default for TopicOptions {
    fn default() -> Self {
        Self::new()
    }
}

/// How one subscriber of a topic is keeping up.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Subscriber {
    /// Its connection.
    pub conn: ConnId,
    /// What it asked for.
    pub lag: Lag,
    /// The bytes that were sent on its connection and that it has yet to finish with. Over RDMA, a
    /// packet counts as full until its credit is back.
    pub untaken_bytes: usize,
    /// The messages that wait for it in the backlog.
    pub waiting: u64,
    /// The messages that it has skipped so far.
    pub missed: u64,
}

impl Topics {
    pub(crate) fn open(&mut self, name: &str, options: TopicOptions) -> Result<TopicId> {
        check_name(name)?;
        if self.names.contains_key(name) {
            return Err(Error::Invalid(format!(
                "there is a topic {name:?} already; close it first"
            )));
        }
        let id = TopicId { key: self.topics.vacant_key(), serial: next_serial() };
        self.names.insert(name.to_owned(), id.key);
        self.topics.insert(Topic {
            id,
            name: name.to_owned(),
            options,
            next: 1,
            backlog: Backlog::default(),
            members: Vec::new(),
            holders: 0,
            is_closed: false,
        });
        Ok(id)
    }

    #[inline]
    fn find(&self, connections: &Connections, id: TopicId) -> Result<&Topic> {
        connections.check_origin()?;
        match self.topics.get(id.key) {
            Some(topic) if topic.id == id && !topic.is_closed => Ok(topic),
            _ => Err(Error::Closed),
        }
    }

    pub(crate) fn subscribers(
        &self,
        connections: &Connections,
        id: TopicId,
    ) -> impl Iterator<Item = Subscriber> {
        let topic = self.find(connections, id).into_iter();
        topic.flat_map(|topic| &topic.members).map(|key| {
            let member = &self.members[*key];
            let link = &connections.slots[member.conn.index()].link;
            Subscriber {
                conn: member.conn,
                lag: member.lag,
                untaken_bytes: link.as_ref().map_or(0, |link| link.untaken_bytes()),
                waiting: member.end - member.cursor,
                missed: member.missed,
            }
        })
    }

    pub(crate) fn close(&mut self, connections: &mut Connections, id: TopicId) {
        let Ok(topic) = self.find(connections, id) else { return };
        let members = topic.members.clone();
        self.names.remove(&self.topics[id.key].name);
        self.topics[id.key].is_closed = true;
        if members.is_empty() {
            self.topics.remove(id.key);
        }
        for key in members {
            self.members[key].holds_back = None;
            self.leave_line(connections, key);
            self.fall_behind(connections, key);
        }
    }

    /// Makes sure that the topic will take a message of this length now.
    #[inline]
    pub(crate) fn admit(
        &mut self,
        connections: &mut Connections,
        id: TopicId,
        len: usize,
        source: Source,
    ) -> Result<()> {
        let topic = self.find(connections, id)?;
        connections.account.check_len(len)?;
        let holders = topic.members.iter().filter(|key| self.members[**key].lag != Lag::Skip);
        let mut holders = holders.take(topic.holders).copied();
        let Some(key) =
            holders.find(|key| self.check_holder(connections, *key, len, source).is_err())
        else {
            return Ok(());
        };
        self.members[key].holds_back = Some((len, source));
        self.fall_behind(connections, key);
        Err(Error::Full)
    }

    /// Publishes a message that was [admitted](Self::admit), and returns its sequence number.
    pub(crate) fn publish(
        &mut self,
        connections: &mut Connections,
        TopicId { key, .. }: TopicId,
        body: SharedBuf,
    ) -> u64 {
        let topic = &mut self.topics[key];
        let sequence = topic.next;
        topic.next += 1;
        for &member_key in &topic.members {
            let member = &mut self.members[member_key];
            let conn = &connections.slots[member.conn.index()];
            if member.line.is_none() {
                if !conn.is_usable() {
                    continue;
                }
                if member.probation > 0 {
                    let has_all_back = conn.holdings.bytes(Holding::Lent) == 0;
                    member.probation = if has_all_back { member.probation - 1 } else { PROBATION };
                }
                if member.offer(connections, sequence, &body).is_ok() {
                    (member.cursor, member.end) = (sequence + 1, sequence + 1);
                    continue;
                }
            }
            self.laggards.push(member_key);
        }
        if self.laggards.is_empty() && topic.backlog.is_empty() {
            connections.account.pool.recycle(body);
        } else {
            self.keep_for_laggards(connections, key, sequence, body);
        }
        sequence
    }

    #[inline(never)]
    fn keep_for_laggards(
        &mut self,
        connections: &mut Connections,
        key: usize,
        sequence: u64,
        body: SharedBuf,
    ) {
        self.topics[key].backlog.push(sequence, body);
        // Those that wait already are taken first, since what they give up makes room for the others.
        self.laggards.sort_unstable_by_key(|laggard| self.members[*laggard].line.is_some());
        while let Some(laggard) = self.laggards.pop() {
            // Making room for another on its connection may have ended it.
            let Some(member) = self.members.get(laggard) else { continue };
            if connections.slots[member.conn.index()].is_usable() {
                self.hold_over(connections, laggard, sequence);
            } else if member.lag != Lag::Hold {
                self.give_up_if_too_far_behind(connections, laggard, sequence);
            }
        }
        self.topics[key].backlog.remove_waiter(sequence);
    }
}

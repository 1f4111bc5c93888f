//! The publisher's side.

use super::{Lag, PROBATION, Topic, Topics};
use crate::connection::Connections;
use crate::memory::{Holding, Source};
use crate::{ConnId, Error, Result, SharedBuf, TopicId};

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
    /// The messages that wait for it in the backlog or the history.
    pub waiting: u64,
    /// The messages that it has skipped so far.
    pub missed: u64,
}

impl Topic {
    #[cold]
    pub(super) fn refuse(&self) -> Error {
        self.meters.refusals.add(1);
        Error::Full
    }
}

impl Topics {
    #[inline]
    pub(super) fn find(&self, connections: &Connections, id: TopicId) -> Result<&Topic> {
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
                waiting: member.waiting(),
                missed: member.missed,
            }
        })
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
        if topic.replica.is_some() {
            return self.admit_across_workers(connections, id.key, len, source);
        }
        connections.account.check_len(len)?;
        match self.have_holders_room(connections, id.key, len, source) {
            true => Ok(()),
            false => Err(self.topics[id.key].refuse()),
        }
    }

    /// Whether each member that may miss nothing can take a message of this length. One that cannot
    /// [lets the topic go on](Self::let_topic_go_on) when it can.
    #[inline(always)]
    pub(super) fn have_holders_room(
        &mut self,
        connections: &mut Connections,
        key: usize,
        len: usize,
        source: Source,
    ) -> bool {
        self.check_group(connections, key, len);
        let topic = &self.topics[key];
        let mut unchecked = topic.holders;
        for &member_key in topic.ungrouped() {
            if unchecked == 0 {
                break;
            }
            let member = &self.members[member_key];
            if member.lag.may_skip() {
                continue;
            }
            unchecked -= 1;
            if topic.check_holder(connections, member, len, source).is_err() && !member.is_early() {
                self.members[member_key].holds_back = Some((len, source));
                self.fall_behind(connections, member_key);
                return false;
            }
        }
        true
    }

    /// Publishes a message that was [admitted](Self::admit), and returns its sequence number.
    pub(crate) fn publish(
        &mut self,
        connections: &mut Connections,
        TopicId { key, .. }: TopicId,
        body: SharedBuf,
    ) -> u64 {
        match self.topics[key].replica {
            Some(_) => self.publish_across_workers(connections, key, body),
            None => self.fan_out(connections, key, body),
        }
    }

    /// Gives a message the topic's next number, and sends it to this endpoint's subscribers.
    #[inline(always)]
    pub(super) fn fan_out(
        &mut self,
        connections: &mut Connections,
        key: usize,
        body: SharedBuf,
    ) -> u64 {
        if self.topics[key].members.len() > 1 || self.topics[key].grouped > 0 {
            self.share(connections, key, &body);
        }
        let topic = &mut self.topics[key];
        let sequence = topic.next;
        topic.next += 1;
        topic.meters.newest.set(sequence);
        let mut later = topic.ungrouped();
        while let Some(&member_key) = later.split_off_first() {
            // So two cache misses overlap. Any earlier, a reader that spins would take its line back.
            if let Some(&next_key) = later.first() {
                connections.prepare_to_send(self.members[next_key].conn);
            }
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
        if self.laggards.is_empty() && topic.backlog.is_empty() && topic.options.history == 0 {
            connections.account.pool.recycle(body);
        } else {
            self.keep(connections, key, sequence, body);
        }
        sequence
    }

    /// Keeps the newest message for the laggards and the history.
    #[inline(never)]
    fn keep(&mut self, connections: &mut Connections, key: usize, sequence: u64, body: SharedBuf) {
        let has_history = self.topics[key].options.history > 0;
        self.topics[key].backlog.push(sequence, body);
        if has_history {
            self.remember(key, sequence);
        }
        // Those that wait already are taken first, since what they give up makes room for the others.
        self.laggards.sort_unstable_by_key(|laggard| self.members[*laggard].line.is_some());
        let mut lag = 0;
        while let Some(laggard) = self.laggards.pop() {
            // Making room for another on its connection may have ended it.
            if self.members.contains(laggard) {
                self.on_lagging(connections, laggard, sequence);
            }
            lag = self.members.get(laggard).map_or(lag, |member| lag.max(member.waiting()));
        }
        self.topics[key].meters.lag.set(lag);
        self.topics[key].backlog.remove_waiter(sequence);
        if has_history {
            self.trim_histories(connections, key);
        }
    }
}

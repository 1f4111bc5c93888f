//! Publishing a small message once for all same-host subscribers, through [a log](crate::transport::Log).
//!
//! Members that keep up, on connections that carry nothing else, form a **group** for one chunk of the
//! log. While it lasts, a publish does nothing for each of them but see whether it sleeps. Whatever needs
//! their own state **disbands** the group first, and then the usual rules for room and lag apply.

use super::{Lag, Member, Topic, Topics, cost};
use crate::TopicId;
use crate::connection::Connections;
use crate::memory::Urgency;
use crate::transport::{Log, WatchedWord};
use crate::wire::tag::{SHARED, Tag, kind};

/// A group forms after so many small messages in a row, and no sooner than that after the last one.
pub(super) const RUN: u64 = 16;
/// A lone subscriber gets one copy either way, and a copy needs no loan.
const FEWEST_MEMBERS: usize = 2;

#[derive(Default)]
pub(super) struct Group {
    log: Log,
    /// For the first so many of the topic's members: the connection, and the word that says if it spins.
    seats: Vec<(usize, WatchedWord)>,
    first: u64,
    bytes: u64,
    /// The credit that its messages have used, and the least that any member had.
    spent: i64,
    credit: i64,
    longest: usize,
}

impl Group {
    #[inline(always)]
    fn may_take(&self, len: usize) -> bool {
        len <= self.longest && self.spent < self.credit
    }

    #[inline(always)]
    fn append(&mut self, connections: &mut Connections, sequence: u64, body: &[u8]) -> bool {
        let tag = Tag::new(kind::PUBLISHED, SHARED, sequence);
        if !(self.may_take(body.len()) && self.log.append(tag, body)) {
            return false;
        }
        self.bytes += body.len() as u64;
        self.spent += cost(body.len()) as i64;
        for (index, sleep) in &self.seats {
            if !sleep.is_still_spinning() {
                connections.announce_logged(*index);
            }
        }
        true
    }
}

impl Topic {
    /// The members that are sent each message by themselves.
    #[inline(always)]
    pub(super) fn ungrouped(&self) -> &[usize] {
        &self.members[self.grouped..]
    }
}

impl Member {
    fn may_join(&self, connections: &Connections, sequence: u64, len: usize) -> bool {
        let conn = &connections.slots[self.conn.index()];
        self.line.is_none()
            && self.cursor == sequence
            && self.lag != Lag::Latest
            && self.probation == 0
            && self.credit >= RUN as i64 * cost(len) as i64
            && self.other_traffic == conn.messages_sent().wrapping_sub(sequence)
            && conn.can_read_log(len)
    }
}

impl Topics {
    /// Publishes with no buffer, if all of the topic's members are in a group that has room.
    #[inline(always)]
    pub(crate) fn publish_to_group(
        &mut self,
        connections: &mut Connections,
        id: TopicId,
        body: &[u8],
    ) -> Option<u64> {
        let topic = self.topics.get_mut(id.key).filter(|topic| topic.grouped > 0)?;
        let (group, sequence) = (topic.group.as_mut()?, topic.next);
        let needs_no_buffer = topic.grouped == topic.members.len()
            && topic.options.history == 0
            && topic.replica.is_none();
        let is_published = needs_no_buffer
            && topic.id == id
            && connections.check_origin().is_ok()
            && group.append(connections, sequence, body);
        is_published.then(|| {
            topic.next += 1;
            topic.meters.newest.set(sequence);
            sequence
        })
    }

    /// Disbands a group that will not take a message of this length.
    #[inline(always)]
    pub(super) fn check_group(&mut self, connections: &mut Connections, key: usize, len: usize) {
        let topic = &self.topics[key];
        let takes_it = |group: &Group| group.may_take(len) && group.log.has_room(len);
        if topic.grouped > 0 && !topic.group.as_deref().is_some_and(takes_it) {
            self.disband(connections, key);
        }
    }

    /// Sends the topic's next message to its group, which it forms if that is due.
    #[inline(never)]
    pub(super) fn share(&mut self, connections: &mut Connections, key: usize, body: &[u8]) {
        self.check_group(connections, key, body.len());
        let topic = &mut self.topics[key];
        let sequence = topic.next;
        if topic.grouped == 0 && body.len() > connections.endpoint.local.settings.small_message {
            topic.may_group_at = sequence + RUN;
        } else if topic.grouped == 0 && sequence >= topic.may_group_at {
            topic.may_group_at = sequence + RUN;
            self.form_group(connections, key, body.len());
        }
        let topic = &mut self.topics[key];
        let group = topic.group.as_mut().filter(|_| topic.grouped > 0);
        if group.is_some_and(|group| !group.append(connections, sequence, body)) {
            self.disband(connections, key);
        }
    }

    #[cold]
    fn form_group(&mut self, connections: &mut Connections, key: usize, len: usize) {
        let (topic, members) = (&mut self.topics[key], &mut self.members);
        let (sequence, small_message) =
            (topic.next, connections.endpoint.local.settings.small_message);
        let ready =
            topic.members.iter().filter(|key| members[**key].may_join(connections, sequence, len));
        let mut group =
            (ready.count() >= FEWEST_MEMBERS).then(|| topic.group.get_or_insert_default());
        group.take_if(|group| !group.log.begin(&mut connections.account.pool, len, small_message));
        if let Some(group) = &mut group {
            (group.first, group.bytes, group.spent) = (sequence, 0, 0);
            (group.credit, group.longest) = (i64::MAX, small_message);
        }
        for place in 0..topic.members.len() {
            let member = &mut members[topic.members[place]];
            let index = member.conn.index();
            let group = group.as_mut().filter(|_| member.may_join(connections, sequence, len));
            let is_seated = group.is_some_and(|group| {
                let named = &mut self.feeds[index].shared_as_told;
                group.seat(connections, member, named)
            });
            member.other_traffic = connections.slots[index].messages_sent().wrapping_sub(sequence);
            if is_seated {
                topic.members.swap(place, topic.grouped);
                for swapped in [place, topic.grouped] {
                    members[topic.members[swapped]].place = swapped;
                }
                topic.grouped += 1;
            }
        }
        if topic.grouped > 0 {
            self.has_groups = true;
            connections.endpoint.start_ticks();
        } else if let Some(group) = group {
            group.log.seal();
        }
    }

    /// Brings its members' own state up to date, and has their connections go on by themselves.
    #[cold]
    pub(super) fn disband(&mut self, connections: &mut Connections, key: usize) {
        let topic = &mut self.topics[key];
        let Some(group) = topic.group.as_mut().filter(|_| topic.grouped > 0) else { return };
        group.log.seal();
        for ((index, _), member) in group.seats.drain(..).zip(&topic.members) {
            let member = &mut self.members[*member];
            (member.cursor, member.end) = (topic.next, topic.next);
            member.credit -= group.spent;
            connections.end_logging(index, topic.next - group.first, group.bytes);
        }
        (topic.grouped, topic.may_group_at) = (0, group.first + RUN);
    }

    /// No group outlasts a tick. So counters are never far behind, and a quiet topic holds no chunk.
    pub(crate) fn tick(&mut self, connections: &mut Connections) {
        if std::mem::take(&mut self.has_groups) {
            for key in 0..self.topics.capacity() {
                if self.topics.contains(key) {
                    self.disband(connections, key);
                }
            }
        }
    }
}

impl Group {
    /// `named` is the subscription that the connection's peer takes a log's messages to be for.
    fn seat(
        &mut self,
        connections: &mut Connections,
        member: &Member,
        named: &mut Option<u32>,
    ) -> bool {
        let index = member.conn.index();
        if *named != Some(member.number) {
            let naming = member.tag(kind::SHARE, 0);
            if connections.offer(index, naming, &[][..], Urgency::Normal).is_err() {
                return false;
            }
            *named = Some(member.number);
        }
        let chunk_loan = self.log.chunk_loan();
        let Some(sleep) = chunk_loan.and_then(|it| connections.lend_log(index, it)) else {
            return false;
        };
        self.seats.push((index, sleep));
        self.credit = self.credit.min(member.credit);
        self.longest = self.longest.min(connections.slots[index].terms.small_message);
        true
    }
}

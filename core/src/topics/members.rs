//! Subscribers joining and leaving a topic.

use super::options::{Position, Start};
use super::{
    Feeds, Lag, MAX_NAME, MAX_SUBSCRIPTIONS, Member, SubscribeOptions, Topic, Topics, ending_code,
};
use crate::connection::Connections;
use crate::wire::tag::{Tag, kind};
use crate::wire::{Violation, frame};
use crate::{ConnId, Ending, Event};

/// A subscription that the publisher has yet to take.
#[derive(Clone, Copy)]
pub(super) struct SubscribeRequest {
    pub(super) conn: ConnId,
    pub(super) number: u32,
    options: SubscribeOptions,
    credit: i64,
    has_waited: bool,
}

fn end(connections: &mut Connections, index: usize, number: u32, reason: Ending) {
    connections.post(index, Tag::new(kind::END, number, ending_code(reason)), &[]);
}

impl Topic {
    /// The number that a subscription begins with, and the first that it can be sent.
    fn start_of(
        &self,
        SubscribeRequest { options, has_waited, .. }: SubscribeRequest,
    ) -> (u64, u64) {
        // A replica may be behind. One that has waited is owed all that was published since the opening.
        let replica = self.replica.as_ref().filter(|_| !has_waited);
        let next = replica.map_or(self.next, |replica| replica.next_of_runtime());
        let latest = self.oldest().max(next - u64::from(self.options.history > 0));
        let first = match options.start {
            Start::Next => next,
            Start::Latest => latest,
            Start::At(Position { instance: Some(other), .. }) if other != self.instance => 1,
            Start::At(Position { sequence, .. }) => sequence.max(1),
        };
        (first, first.max(if options.lag == Lag::Latest { latest } else { self.oldest() }))
    }
}

impl Topics {
    pub(crate) fn on_seek(&mut self, index: usize, tag: Tag, body: &[u8]) -> Result<(), Violation> {
        let instance = (!body.is_empty()).then(|| frame::snapshot(body)).transpose()?;
        let position =
            Position { instance: instance.map(u64::from_le_bytes), sequence: tag.serial };
        match self.feeds(index).seek.replace((tag.number, position)) {
            None => Ok(()),
            Some(_) => Err("a seek is not followed by its subscription"),
        }
    }

    pub(crate) fn on_subscribe(
        &mut self,
        connections: &mut Connections,
        conn: ConnId,
        tag: Tag,
        name: &[u8],
    ) -> Result<Option<Event<'static>>, Violation> {
        let request = self.read_request(connections, conn, tag)?;
        if name.len() > MAX_NAME {
            return Err("a topic's name is too long");
        }
        // Another worker may just have opened the topic, or published on it.
        self.take_news(connections);
        let name = String::from_utf8(name.to_vec()).ok();
        match (name.as_ref().and_then(|name| self.names.get(name)), name) {
            (Some(&key), _) => self.join(connections, key, request),
            (None, Some(name)) if request.options.waits => self.waitlist.add(name, request),
            _ => end(connections, conn.index(), tag.number, Ending::NoSuchTopic),
        }
        // Taken from the queue, so that `Joined` cannot overtake the `Left` of one that it replaces.
        Ok(if connections.events.len() == 1 { connections.events.pop_back() } else { None })
    }

    fn read_request(
        &mut self,
        connections: &Connections,
        conn: ConnId,
        Tag { number, serial, budget, .. }: Tag,
    ) -> Result<SubscribeRequest, Violation> {
        let (index, seek) = (conn.index(), self.feeds(conn.index()).seek.take());
        if seek.is_some_and(|(sought, _)| sought != number) {
            return Err("a seek is not followed by its subscription");
        }
        let options = SubscribeOptions::decode(serial, seek.map(|(_, position)| position))?;
        let is_version_2 = connections.slots[index].terms.version > 1;
        if options.needs_version_2() && !is_version_2 {
            return Err("a subscription has no known policy");
        }
        let members = &self.feeds[index].members;
        if members.contains_key(&number)
            || self.waitlist.contains((index, number))
            || members.len() + self.waitlist.count(index) >= MAX_SUBSCRIPTIONS
        {
            return Err("a subscription's number is in use, or it is past a limit");
        }
        let credit = match options.lag {
            Lag::Latest => 1,
            _ if budget > 0 && is_version_2 => i64::from(budget) << 10,
            _ => i64::MAX,
        };
        Ok(SubscribeRequest { conn, number, options, credit, has_waited: false })
    }

    /// Takes the subscriptions that have waited for a topic of this one's name.
    pub(super) fn join_waiting(&mut self, connections: &mut Connections, key: usize) {
        for request in self.waitlist.take(&self.topics[key].name) {
            self.join(connections, key, SubscribeRequest { has_waited: true, ..request });
        }
    }

    fn join(&mut self, connections: &mut Connections, topic_key: usize, request: SubscribeRequest) {
        let SubscribeRequest { conn, number, options, credit, .. } = request;
        let (index, lag, topic) = (conn.index(), options.lag, &mut self.topics[topic_key]);
        if lag == Lag::Hold && !topic.options.allows_hold {
            return end(connections, index, number, Ending::HoldRefused);
        }
        topic.tell_workers_of_joining(lag);
        let (first, cursor) = topic.start_of(request);
        let mut member = Member {
            conn,
            number,
            topic: topic_key,
            place: topic.members.len(),
            lag,
            cursor,
            end: cursor,
            replay_end: topic.next,
            credit,
            line: None,
            age: None,
            holds_back: None,
            is_skipping: false,
            probation: 0,
            missed: cursor - first,
            other_traffic: 0,
        };
        let instance = topic.instance.to_le_bytes();
        let is_version_2 = connections.slots[index].terms.version > 1;
        let body = if is_version_2 { &instance[..] } else { &[] };
        connections.post(index, member.tag(kind::START, first), body);
        if first < cursor {
            connections.post(index, member.tag(kind::GAP, cursor), &[]);
            member.credit -= member.gap_cost();
        }
        member.other_traffic = connections.slots[index].messages_sent().wrapping_sub(cursor);
        let key = self.members.insert(member);
        self.feeds[index].members.insert(number, key);
        topic.members.push(key);
        topic.holders += usize::from(!lag.may_skip());
        topic.meters.subscribers.set(topic.members.len() as u64);
        topic.meters.missed.add(member.missed);
        topic.meters.waiting.add(member.waiting());
        topic.meters.lag.raise_to(member.waiting());
        connections.events.push_back(Event::Joined { topic: topic.id, conn });
        if cursor > topic.next {
            self.wait_for_start(key);
        } else if member.is_replaying() {
            self.feed_later(connections, key);
        }
    }

    pub(crate) fn on_unsubscribe(&mut self, connections: &mut Connections, index: usize, tag: Tag) {
        // The publisher may have ended it meanwhile.
        if let Some(&key) = self.feeds(index).members.get(&tag.number) {
            self.dismiss(connections, key, Ending::Unsubscribed);
        } else if self.waitlist.remove((index, tag.number)) {
            end(connections, index, tag.number, Ending::Unsubscribed);
        }
    }

    /// Ends a member, and tells both sides.
    pub(super) fn dismiss(&mut self, connections: &mut Connections, key: usize, reason: Ending) {
        let Member { topic, place, .. } = self.members[key];
        if place < self.topics[topic].grouped {
            self.disband(connections, topic);
        }
        self.release(connections, key, self.members[key].due_end());
        self.leave_line(connections, key);
        let member = self.members.remove(key);
        let (index, topic) = (member.conn.index(), &mut self.topics[member.topic]);
        self.feeds[index].members.remove(&member.number);
        topic.members.swap_remove(member.place);
        if let Some(&moved) = topic.members.get(member.place) {
            self.members[moved].place = member.place;
        }
        topic.holders -= usize::from(!member.lag.may_skip());
        topic.meters.subscribers.set(topic.members.len() as u64);
        topic.tell_workers_of_leaving(member.lag);
        connections.events.push_back(Event::Left { topic: topic.id, conn: member.conn, reason });
        self.remove_if_over(member.topic);
        if reason != Ending::ConnectionClosed {
            end(connections, index, member.number, reason);
        }
    }

    /// Ends all the subscriptions of a connection that is over.
    pub(crate) fn on_closed(&mut self, connections: &mut Connections, index: usize) {
        if index < self.feeds.len() {
            self.end_following(connections, index);
            self.waitlist.remove_connection(index);
            for key in std::mem::take(&mut self.feeds[index].members).into_values() {
                self.dismiss(connections, key, Ending::ConnectionClosed);
            }
            self.feeds[index] = Feeds::default();
        }
    }
}

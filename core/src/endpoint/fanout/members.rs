//! Subscribers joining and leaving a topic.

use super::{Ending, LAGS, Lag, MAX_NAME, MAX_SUBSCRIPTIONS, Member};
use crate::endpoint::tagged::{Tag, kind};
use crate::transport::Violation;
use crate::{Endpoint, Event};

impl Endpoint {
    pub(in crate::endpoint) fn on_subscribe(
        &mut self,
        index: usize,
        tag: Tag,
        name: &[u8],
    ) -> Result<Option<Event<'static>>, Violation> {
        let conn = &mut self.conns[index];
        let members = &mut conn.details.feeds.members;
        let lag = *LAGS.get(tag.serial as usize).ok_or("a subscription has no known policy")?;
        if members.contains_key(&tag.number)
            || members.len() >= MAX_SUBSCRIPTIONS
            || name.len() > MAX_NAME
        {
            return Err("a subscription's number is in use, or it is past a limit");
        }
        let name = String::from_utf8(name.to_vec()).ok();
        let found = name.and_then(|name| self.fanout.names.get(&name)).ok_or(Ending::NoSuchTopic);
        let allowed = found.and_then(|&key| match self.fanout.topics[key].options.allows_hold {
            false if lag == Lag::Hold => Err(Ending::HoldRefused),
            _ => Ok(key),
        });
        let topic_key = match allowed {
            Ok(key) => key,
            Err(ending) => {
                self.post(index, Tag { kind: kind::END, serial: ending as u64, ..tag }, None);
                return Ok(None);
            }
        };
        let topic = &mut self.fanout.topics[topic_key];
        let member = Member {
            conn: conn.id,
            number: tag.number,
            topic: topic_key,
            lag,
            cursor: topic.next,
            until: u64::MAX,
            is_behind: false,
            is_skipping: false,
            missed: 0,
        };
        let key = self.fanout.members.insert(member);
        members.insert(tag.number, key);
        topic.members.push(key);
        let event = Event::Joined { topic: topic.id, conn: conn.id };
        self.post(index, member.tag(kind::START, member.cursor), None);
        // So that it cannot overtake the `Left` of a subscription that it replaces.
        if self.events.is_empty() {
            return Ok(Some(event));
        }
        self.events.push_back(event);
        Ok(None)
    }

    pub(in crate::endpoint) fn on_unsubscribe(&mut self, index: usize, tag: Tag) {
        // The publisher may have ended it meanwhile.
        if let Some(&key) = self.conns[index].details.feeds.members.get(&tag.number) {
            self.dismiss(key, Ending::Unsubscribed);
        }
    }

    /// Ends a member, and tells both sides.
    pub(super) fn dismiss(&mut self, key: usize, reason: Ending) {
        self.release(key, u64::MAX);
        let member = self.fanout.members.remove(key);
        let feeds = &mut self.conns[member.conn.index()].details.feeds;
        feeds.members.remove(&member.number);
        if member.is_behind {
            feeds.behind.retain(|other| *other != key);
            feeds.awaited_loan = None;
        }
        let topic = &mut self.fanout.topics[member.topic];
        let at = topic.members.iter().position(|other| *other == key).expect("it is a member");
        topic.members.swap_remove(at);
        self.events.push_back(Event::Left { topic: topic.id, conn: member.conn, reason });
        if topic.is_closed && topic.members.is_empty() {
            self.fanout.topics.remove(member.topic);
        }
        if reason != Ending::ConnectionClosed {
            self.post(member.conn.index(), member.tag(kind::END, reason as u64), None);
        }
    }

    /// Ends all the subscriptions of a connection that is over.
    pub(in crate::endpoint) fn end_feeds(&mut self, index: usize) {
        self.end_following(index);
        let feeds = std::mem::take(&mut self.conns[index].details.feeds);
        for key in feeds.members.into_values() {
            self.dismiss(key, Ending::ConnectionClosed);
        }
    }
}

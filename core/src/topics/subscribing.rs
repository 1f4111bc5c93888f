//! The subscriber's side.

use std::collections::BTreeSet;

use super::options::Start;
use super::{ENDINGS, Feeds, Lag, MAX_SUBSCRIPTIONS, SubscribeOptions, Topics, check_name};
use crate::base::next_serial;
use crate::connection::Connections;
use crate::wire::tag::{SHARED, Tag, kind};
use crate::wire::{Violation, frame};
use crate::{ConnId, Ending, Error, Event, Message, Result, SubscriptionId};

/// It keeps its number until the publisher has said that it is over.
pub(super) struct Following {
    id: SubscriptionId,
    /// Known once the publisher has taken it.
    next: Option<u64>,
    state: State,
    needs_version_2: bool,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum State {
    Streaming,
    /// Under `Lag::Latest`, it asks for each message after the first.
    OneAtATime,
    /// The application has had its last event.
    Left,
}

fn too_old(subscription: SubscriptionId) -> Event<'static> {
    Event::Unsubscribed { subscription, reason: Ending::PublisherTooOld }
}

impl Topics {
    /// With `credit`, a publisher of version 2 sends only so many bytes until it is
    /// [given more](Self::give_credit). They are whole KiB.
    pub(crate) fn subscribe(
        &mut self,
        connections: &mut Connections,
        conn: ConnId,
        topic: &str,
        options: SubscribeOptions,
        credit: Option<usize>,
    ) -> Result<SubscriptionId> {
        check_name(topic)?;
        let index = connections.usable(conn)?;
        let following = &mut self.feeds(index).following;
        if following.len() >= MAX_SUBSCRIPTIONS {
            let remedy = "a connection has no more subscriptions, so end one";
            return Err(Error::Limit { limit: MAX_SUBSCRIPTIONS, remedy });
        }
        let id =
            SubscriptionId { conn, number: following.vacant_key() as u32, serial: next_serial() };
        let (conn, needs_version_2) = (&connections.slots[index], options.needs_version_2());
        if needs_version_2 && conn.link.is_some() && conn.terms.version == 1 {
            connections.events.push_back(too_old(id));
            return Ok(id);
        }
        if let Start::At(position) = options.start {
            let instance = position.instance.map(u64::to_le_bytes);
            let body = instance.as_ref().map_or(&[][..], |bytes| bytes);
            connections.post(index, Tag::new(kind::SEEK, id.number, position.sequence), body);
        }
        let budget = credit.map_or(0, |bytes| bytes >> 10) as u32;
        let tag = Tag { budget, ..Tag::new(kind::SUBSCRIBE, id.number, options.encode()) };
        connections.post(index, tag, topic.as_bytes());
        let state = if options.lag == Lag::Latest { State::OneAtATime } else { State::Streaming };
        following.insert(Following { id, next: None, state, needs_version_2 });
        Ok(id)
    }

    /// A connection is about to open with a peer of version 1. Takes back the subscriptions that it
    /// would not understand, and gives their last events.
    pub(crate) fn recall_from_version_1(
        &mut self,
        connections: &mut Connections,
        index: usize,
    ) -> Vec<Event<'static>> {
        let (mut numbers, mut events) = (BTreeSet::new(), Vec::new());
        self.feeds(index).following.retain(|_, following| {
            if following.needs_version_2 {
                numbers.insert(following.id.number);
                events.extend((following.state != State::Left).then(|| too_old(following.id)));
            }
            !following.needs_version_2
        });
        connections.recall_all(index, |tag| {
            matches!(tag.kind, kind::SEEK | kind::SUBSCRIBE | kind::UNSUBSCRIBE)
                && numbers.contains(&tag.number)
        });
        events
    }

    pub(crate) fn unsubscribe(
        &mut self,
        connections: &mut Connections,
        subscription: SubscriptionId,
    ) {
        let SubscriptionId { conn, number, .. } = subscription;
        let Some(index) = connections.find(conn) else { return };
        let found = self.feeds(index).following.get_mut(number as usize);
        let found = found.filter(|found| found.id == subscription && found.state != State::Left);
        if let Some(following) = found {
            following.state = State::Left;
            connections
                .events
                .push_back(Event::Unsubscribed { subscription, reason: Ending::Unsubscribed });
            connections.post(index, Tag::new(kind::UNSUBSCRIBE, number, 0), &[]);
        }
    }

    pub(crate) fn give_credit(
        &mut self,
        connections: &mut Connections,
        subscription: SubscriptionId,
        bytes: usize,
    ) {
        let SubscriptionId { conn, number, .. } = subscription;
        let Some(index) = connections.find(conn) else { return };
        let following = self.feeds(index).following.get(number as usize);
        if following.is_some_and(|found| found.id == subscription)
            && connections.slots[index].terms.version > 1
        {
            connections.post_ahead(index, Tag::new(kind::CREDIT, number, bytes as u64));
        }
    }

    /// Asks for the next message under `Lag::Latest`. This waits for the poll after the one that
    /// delivered the last, since a message asked for earlier would grow stale while that is worked on.
    pub(crate) fn ask_for_latest(&mut self, connections: &mut Connections) {
        while let Some(subscription) = self.served.pop() {
            self.give_credit(connections, subscription, 1);
        }
    }

    pub(super) fn end_following(&mut self, connections: &mut Connections, index: usize) {
        let following =
            self.feeds(index).following.drain().filter(|following| following.state != State::Left);
        let ended = |following: Following| Event::Unsubscribed {
            subscription: following.id,
            reason: Ending::ConnectionClosed,
        };
        connections.events.extend(following.map(ended));
    }

    pub(crate) fn on_share(&mut self, index: usize, tag: Tag) {
        self.feeds(index).shared = Some(tag.number);
    }

    /// Takes what a publisher sent.
    #[inline]
    pub(crate) fn on_feed<'a>(
        &mut self,
        connections: &mut Connections,
        index: usize,
        tag: Tag,
        message: Message<'a>,
    ) -> Result<Option<Event<'a>>, Violation> {
        const UNKNOWN: Violation = "there is no such subscription";
        let Feeds { following: all, shared, .. } = self.feeds.get_mut(index).ok_or(UNKNOWN)?;
        let number = if tag.number == SHARED { shared.ok_or(UNKNOWN)? } else { tag.number };
        let following = all.get_mut(number as usize).ok_or(UNKNOWN)?;
        let (subscription, state) = (following.id, following.state);
        let event = match (tag.kind, following.next) {
            (kind::PUBLISHED, Some(sequence)) if tag.serial == sequence => {
                following.next = Some(sequence.wrapping_add(1));
                if state == State::Streaming {
                    return Ok(Some(Event::Published { subscription, sequence, message }));
                } else if state == State::OneAtATime {
                    self.served.push(subscription);
                    connections.endpoint.queues.doorbell.ring();
                }
                Event::Published { subscription, sequence, message }
            }
            (kind::START, None) => {
                following.next = Some(tag.serial);
                let instance = match connections.slots[index].terms.version {
                    1 => 0,
                    _ => u64::from_le_bytes(frame::snapshot(&message)?),
                };
                Event::Subscribed { subscription, first: tag.serial, instance }
            }
            (kind::GAP, Some(next)) if tag.serial > next => {
                following.next = Some(tag.serial);
                connections.endpoint.board.meters.updates_missed.add(tag.serial - next);
                Event::Missed { subscription, sequences: next..tag.serial }
            }
            (kind::END, _) => {
                let reason = *ENDINGS.get(tag.serial as usize).ok_or("an ending is not known")?;
                all.remove(number as usize);
                Event::Unsubscribed { subscription, reason }
            }
            _ => return Err("a subscription's messages are out of order"),
        };
        Ok((state != State::Left).then_some(event))
    }
}

//! Publishing and subscribing.

use std::ops::Range;

use super::connection::{Shared, hand_over};
use super::hub::Core;
use super::lines::{Condition, Size};
use super::unread::{CREDIT, Feed, Taken};
use super::waiter::Unfinished;
use super::{Connection, Handle};
use crate::{
    Ending, Endpoint, Error, KeptMessage, Lag, Payload, Result, Subscriber, SubscriptionId,
    TopicId, TopicOptions,
};

/// A topic of a [`Handle`]. Dropping it closes the topic.
#[derive(Debug)]
pub struct Topic {
    handle: Handle,
    id: TopicId,
}

/// A subscription on a [`Connection`]. Dropping it unsubscribes.
///
/// With 1,024 updates or 1 MiB unread, it is sent no more and follows its [`Lag`]. Nothing else on
/// the connection waits for it.
#[derive(Debug)]
pub struct Subscription {
    pub(super) connection: Connection,
    pub(super) id: SubscriptionId,
}

/// What a [`Subscription`] brings. Each sequence number comes once and in order.
#[derive(Debug)]
#[non_exhaustive]
pub enum Update {
    /// A message.
    #[non_exhaustive]
    Message {
        /// Its number in the topic.
        sequence: u64,
        /// The message.
        message: KeptMessage,
    },
    /// Messages that were skipped under [`Lag::Skip`].
    Missed(Range<u64>),
}

impl Handle {
    /// See [`Endpoint::topic`].
    ///
    /// # Errors
    ///
    /// As there.
    pub fn topic(&self, name: &str, options: TopicOptions) -> Result<Topic> {
        let id = self.hub().lock()?.endpoint()?.topic(name, options)?;
        Ok(Topic { handle: self.clone(), id })
    }
}

impl Topic {
    /// Publishes a copy of `body`, as soon as no subscriber holds the topic back, and returns its
    /// sequence number.
    ///
    /// # Errors
    ///
    /// [`Error::TooLarge`].
    pub async fn publish(&self, body: &[u8]) -> Result<u64> {
        self.insist(Size::of(body.len()), |endpoint| endpoint.publish(self.id, body)).await
    }

    /// As [`publish`](Self::publish), for a buffer from [`Handle::alloc`].
    ///
    /// # Errors
    ///
    /// [`Error::ForeignBuffer`].
    pub async fn publish_buf(&self, body: impl Payload) -> Result<u64> {
        let (size, mut body) = (Size::of_buffer(&body), Some(body));
        self.insist(size, |endpoint| {
            hand_over(&mut body, |body| endpoint.publish_buf(self.id, body))
        })
        .await
    }

    /// Its subscribers, and how far behind each is.
    pub fn subscribers(&self) -> Vec<Subscriber> {
        let list = |endpoint: &mut Endpoint| endpoint.subscribers(self.id).collect();
        self.handle.hub().with_endpoint(list).unwrap_or_default()
    }

    async fn insist(
        &self,
        size: Size,
        mut publish: impl FnMut(&mut Endpoint) -> Result<u64>,
    ) -> Result<u64> {
        let condition = Condition::Topic(self.id, size);
        self.handle.hub().until(condition, |core| Ok(publish(core.endpoint()?)?)).await
    }
}

impl Drop for Topic {
    fn drop(&mut self) {
        let _ = self.handle.hub().with_endpoint(|endpoint| endpoint.close_topic(self.id));
    }
}

impl Connection {
    /// Subscribes to a topic of the peer's, and waits until the publisher has taken that.
    ///
    /// # Errors
    ///
    /// As [`Endpoint::subscribe`], and [`Error::Unsubscribed`] if it is refused.
    pub async fn subscribe(&self, topic: &str, lag: Lag) -> Result<Subscription> {
        let ask = |core: &mut Core| {
            let id = self.shared.attempt(core, |endpoint, conn| {
                endpoint.topics.subscribe(&mut endpoint.connections, conn, topic, lag, Some(CREDIT))
            })?;
            core.state.feeds.insert(id, Feed::default());
            core.state.inbound(self.shared.first).subscriptions += 1;
            Ok(id)
        };
        let id = self.hub().until(Condition::Standing(self.shared.first), ask).await?;
        let subscription = Subscription { connection: self.clone(), id };
        let answer = |core: &mut Core| match core.state.feeds[&id] {
            Feed { has_begun: true, .. } => Ok(()),
            Feed { ending: Some(ending), .. } => Err(Error::Unsubscribed(ending).into()),
            _ => Err(Unfinished::Later),
        };
        self.hub().until(Condition::Update(id), answer).await.map(|()| subscription)
    }
}

impl Subscription {
    /// The next update, or `None` once the publisher has closed the topic.
    ///
    /// # Errors
    ///
    /// [`Error::Unsubscribed`] if it has ended in any other way.
    pub async fn recv(&self) -> Result<Option<Update>> {
        self.connection
            .hub()
            .until(Condition::Update(self.id), |core| {
                self.connection.shared.try_update(core, self.id)
            })
            .await
    }
}

impl Shared {
    pub(super) fn try_update(
        &self,
        core: &mut Core,
        id: SubscriptionId,
    ) -> Result<Option<Update>, Unfinished> {
        let feed = core.state.feeds.get_mut(&id).expect("a feed lasts as long as its subscription");
        match (feed.take(), feed.ending) {
            (Some(Taken { mut update, is_within_credit, was_moved, credit }), _) => {
                self.note_taken(core, usize::from(!is_within_credit));
                if (was_moved || credit > 0)
                    && let Ok(endpoint) = core.endpoint()
                {
                    if let Some(message) = update.message().filter(|_| was_moved) {
                        endpoint.connections.charge_again(message);
                    }
                    if credit > 0 {
                        endpoint.topics.give_credit(&mut endpoint.connections, id, credit);
                    }
                }
                Ok(Some(update))
            }
            (None, Some(Ending::TopicClosed)) => Ok(None),
            (None, Some(ending)) => Err(Error::Unsubscribed(ending).into()),
            (None, None) => Err(Unfinished::Later),
        }
    }
}

impl Drop for Subscription {
    fn drop(&mut self) {
        let Ok(mut core) = self.connection.hub().lock() else { return };
        let unread = core.state.feeds.remove(&self.id).map_or(0, |feed| feed.count_beyond_credit());
        core.state.inbound(self.connection.shared.first).subscriptions -= 1;
        self.connection.shared.note_taken(&mut core, unread);
        let _ = core.endpoint().map(|endpoint| endpoint.unsubscribe(self.id));
    }
}

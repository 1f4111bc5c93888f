//! Publishing and subscribing.

use super::Endpoint;
use crate::memory::Source;
use crate::{
    ConnId, Lag, Payload, Refused, Result, SubscribeOptions, Subscriber, SubscriptionId, TopicId,
    TopicOptions,
};
#[cfg(doc)]
use crate::{Error, Event};

impl Endpoint {
    /// Opens a topic that any peer of this endpoint can [subscribe](Self::subscribe) to.
    ///
    /// # Errors
    ///
    /// If the name is in use, or is longer than 64 bytes, and [`Error::Limit`] for a
    /// [history](TopicOptions::history) that the pool could never hold.
    pub fn topic(&mut self, name: &str, options: TopicOptions) -> Result<TopicId> {
        self.topics.open(&mut self.connections, name, options)
    }

    /// Publishes a copy of `body`, and returns its sequence number. They count from 1.
    ///
    /// # Errors
    ///
    /// [`Error::Full`] while a subscriber holds the topic back, or the pool has no room to lend it to
    /// one that may miss nothing, which
    /// [`Event::TopicReady`](crate::Event::TopicReady) follows; as [`alloc`](Self::alloc); and
    /// [`Error::Closed`] for a closed topic. Nobody was sent anything then.
    #[inline]
    pub fn publish(&mut self, topic: TopicId, body: &[u8]) -> Result<u64> {
        if let Some(sequence) = self.topics.publish_to_group(&mut self.connections, topic, body) {
            return Ok(sequence);
        }
        self.topics.admit(&mut self.connections, topic, body.len(), Source::Application)?;
        let mut copy = self.alloc(body.len())?;
        copy.copy_from_slice(body);
        Ok(self.topics.publish(&mut self.connections, topic, copy.freeze()))
    }

    /// As [`publish`](Self::publish), for a buffer of this endpoint's pool or a
    /// [received message](Payload). A large one is lent to every subscriber, and copied for none.
    ///
    /// # Errors
    ///
    /// As [`publish`](Self::publish), and [`Error::ForeignBuffer`]. The buffer comes back.
    pub fn publish_buf<B: Payload>(&mut self, topic: TopicId, body: B) -> Result<u64, Refused<B>> {
        // An empty buffer cannot be told from another pool's.
        if body.as_ref().is_empty() {
            return self.publish(topic, &[]).map_err(|error| Refused { error, buf: body });
        }
        let Self { connections, topics, .. } = self;
        let is_received = connections.account.has_received(&body);
        let source = if is_received { Source::Charged } else { Source::Application };
        let checked = connections.account.check_own(&body);
        if let Err(error) =
            checked.and_then(|()| topics.admit(connections, topic, body.as_ref().len(), source))
        {
            return Err(Refused { error, buf: body });
        }
        let buf = body.into_pool(&mut connections.account).or_else(|body| {
            drop(topics.alloc(connections, body.as_ref().len()));
            connections.take_payload(body)
        })?;
        let transit = is_received.then(|| buf.extent());
        transit.into_iter().for_each(|extent| connections.account.begin_transit(extent));
        let sequence = topics.publish(connections, topic, buf);
        transit.into_iter().for_each(|extent| connections.account.end_transit(extent));
        Ok(sequence)
    }

    /// The topic's subscribers, and how far behind each is.
    pub fn subscribers(&self, topic: TopicId) -> impl Iterator<Item = Subscriber> {
        self.topics.subscribers(&self.connections, topic)
    }

    /// Ends a topic. Its subscribers still get what was published, and its name is free at once.
    pub fn close_topic(&mut self, topic: TopicId) {
        self.topics.close(&mut self.connections, topic);
    }

    /// Subscribes to a [topic](Self::topic) of the peer's, from its next message on. It begins with
    /// [`Event::Subscribed`] unless it is refused, and ends in one [`Event::Unsubscribed`].
    ///
    /// # Errors
    ///
    /// [`Error::Closed`], a name of over 64 bytes, and [`Error::Limit`] at
    /// 65,536 subscriptions on the connection.
    pub fn subscribe(&mut self, conn: ConnId, topic: &str, lag: Lag) -> Result<SubscriptionId> {
        self.subscribe_with(conn, topic, &SubscribeOptions::new(lag))
    }

    /// As [`subscribe`](Self::subscribe), with options.
    ///
    /// # Errors
    ///
    /// As [`subscribe`](Self::subscribe).
    pub fn subscribe_with(
        &mut self,
        conn: ConnId,
        topic: &str,
        options: &SubscribeOptions,
    ) -> Result<SubscriptionId> {
        self.topics.subscribe(&mut self.connections, conn, topic, *options, None)
    }

    /// Ends a subscription. No more of its messages are delivered. Ending one that is over does
    /// nothing.
    pub fn unsubscribe(&mut self, subscription: SubscriptionId) {
        self.topics.unsubscribe(&mut self.connections, subscription);
    }
}

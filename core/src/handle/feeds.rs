//! Publishing and subscribing.

use std::ops::Range;

use super::connection::{Shared, hand_over};
use super::hub::Core;
use super::lines::{Condition, Size};
use super::renewal::{Course, Stage};
use super::unread::{CREDIT, Feed, Taken};
use super::waiter::Unfinished;
use super::{Connection, Handle};
use crate::{
    Ending, Endpoint, Error, KeptMessage, Lag, Payload, Result, SubscribeOptions, Subscriber,
    SubscriptionId, TopicId, TopicOptions,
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
///
/// Under [`reconnect`](crate::ConnectOptions::reconnect) it is renewed on the next server, where it waits
/// for the topic. The same topic is resumed, and a new one is announced by [`Update::Restarted`].
#[derive(Debug)]
pub struct Subscription {
    pub(super) connection: Connection,
    pub(super) id: SubscriptionId,
}

/// What a [`Subscription`] brings. Each sequence number comes once and in order. Under
/// [`Lag::Latest`] no `Missed` comes, since the next message would grow stale behind it.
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
    /// Messages that were skipped under [`Lag::Skip`], or that the topic's history no longer had.
    Missed(Range<u64>),
    /// It was renewed on a new topic of the same name, whose numbers have nothing to do with the
    /// earlier ones. What the old topic published after its last update here is lost.
    #[non_exhaustive]
    Restarted {
        /// The number that it goes on from. That is 1, unless the publisher has only wire version 1.
        first: u64,
        /// The new [instance](Subscription::instance).
        instance: u64,
    },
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
        // With no subscriber that holds it back, a loop of these would never wait.
        #[cfg(feature = "tokio")]
        super::task::share_thread().await;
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
        self.subscribe_with(topic, &SubscribeOptions::new(lag)).await
    }

    /// As [`subscribe`](Self::subscribe), with options.
    ///
    /// # Errors
    ///
    /// As [`subscribe`](Self::subscribe).
    pub async fn subscribe_with(
        &self,
        topic: &str,
        options: &SubscribeOptions,
    ) -> Result<Subscription> {
        let ask = |core: &mut Core| {
            let id = self.shared.attempt(core, |endpoint, conn| {
                endpoint.topics.subscribe(
                    &mut endpoint.connections,
                    conn,
                    topic,
                    *options,
                    Some(CREDIT),
                )
            })?;
            core.state.feeds.insert(id, Feed::new(Course::new(topic, *options, id), options.lag));
            core.state.inbound(self.shared.first).subscriptions += 1;
            Ok(id)
        };
        let id = self.hub().until(Condition::Standing(self.shared.first), ask).await?;
        let subscription = Subscription { connection: self.clone(), id };
        let answer = |core: &mut Core| match core.state.feeds[&id].course {
            Course { position: Some(_), .. } => Ok(()),
            Course { stage: Stage::Ended(ending), .. } => Err(Error::Unsubscribed(ending).into()),
            _ => Err(Unfinished::Later),
        };
        self.hub().until(Condition::Update(id), answer).await.map(|()| subscription)
    }
}

impl Subscription {
    /// Names the opening of the topic that the last update came from, to
    /// [resume](SubscribeOptions::resume) it elsewhere. It is 0 for a publisher of wire version 1.
    pub fn instance(&self) -> u64 {
        self.connection.hub().lock().map_or(0, |core| core.state.feeds[&self.id].instance)
    }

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
        match (feed.take(), feed.course.stage) {
            (Some(Taken { mut update, is_within_credit, was_moved }), _) => {
                let owes_credit = feed.owes_credit();
                self.note_taken(core, usize::from(!is_within_credit));
                if (was_moved || owes_credit)
                    && let Ok((endpoint, state)) = core.parts()
                {
                    if let Some(message) = update.message().filter(|_| was_moved) {
                        endpoint.connections.charge_again(message);
                    }
                    state.feeds.entry(id).and_modify(|feed| feed.give_credit(endpoint));
                }
                Ok(Some(update))
            }
            (None, Stage::Ended(Ending::TopicClosed)) => Ok(None),
            (None, Stage::Ended(ending)) => Err(Error::Unsubscribed(ending).into()),
            (None, _) => Err(Unfinished::Later),
        }
    }
}

impl Drop for Subscription {
    fn drop(&mut self) {
        let Ok(mut core) = self.connection.hub().lock() else { return };
        let Some(feed) = core.state.feeds.remove(&self.id) else { return };
        let inbound = core.state.inbound(self.connection.shared.first);
        inbound.subscriptions -= 1;
        inbound.lapsed.remove(&self.id);
        self.connection.shared.note_taken(&mut core, feed.count_beyond_credit());
        if let Stage::Asked(id) | Stage::Live(id) = feed.course.stage {
            let _ = core.endpoint().map(|endpoint| endpoint.unsubscribe(id));
        }
    }
}

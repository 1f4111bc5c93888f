//! What a publisher and a subscriber each ask for.

use crate::wire::Violation;

/// What happens when a subscriber falls a whole [backlog](TopicOptions::backlog) behind, or its
/// connection's allowance of the publisher's pool is used up.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Lag {
    /// The publisher is held back, so nothing is lost.
    Hold,
    /// It goes on from the newest message, and is told which ones it missed.
    Skip,
    /// Its connection is closed.
    Disconnect,
    /// It has no backlog. It is sent one message at a time, which is the newest when it has
    /// finished with the last. It needs a publisher of wire version 2.
    Latest,
}

impl Lag {
    #[inline]
    pub(super) fn may_skip(self) -> bool {
        matches!(self, Self::Skip | Self::Latest)
    }
}

/// What a topic keeps, whom it reaches, and how it treats subscribers that fall behind.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[must_use]
pub struct TopicOptions {
    pub(super) backlog: usize,
    pub(super) history: usize,
    pub(super) allows_hold: bool,
    pub(super) is_across_workers: bool,
}

impl TopicOptions {
    /// A backlog of 4,096 messages, no history, and every kind of [`Lag`].
    pub fn new() -> Self {
        Self { backlog: 4096, history: 0, allows_hold: true, is_across_workers: false }
    }

    /// How many messages a subscriber may be behind, beyond what its connection has taken, and at
    /// least 1. What waits for one connection also keeps within its allowance of the pool, where a
    /// message counts as at least 1 KiB.
    pub fn backlog(self, messages: usize) -> Self {
        Self { backlog: messages.max(1), ..self }
    }

    /// Keeps the last so many messages, for subscribers that
    /// [start in the past](SubscribeOptions::start_at).
    ///
    /// An endpoint's histories share a quarter of its pool, where a message counts as at least
    /// 1 KiB, and give way when the pool runs short. One that is cut short logs a warning, and
    /// [counts what it dropped](crate::stats::Topic::history_dropped).
    pub fn history(self, messages: usize) -> Self {
        Self { history: messages, ..self }
    }

    /// Refuses subscriptions with [`Lag::Hold`], so that no subscriber can slow the topic.
    pub fn refuse_hold(self) -> Self {
        Self { allows_hold: false, ..self }
    }

    /// Makes it one topic for all the workers of a [`Runtime`](crate::Runtime), with one order and
    /// one numbering. Each worker that publishes opens it, with the same options, and it ends when
    /// all of those have closed it. A message may take a quarter of the smallest worker's pool.
    pub fn across_workers(self) -> Self {
        Self { is_across_workers: true, ..self }
    }
}

impl Default for TopicOptions {
    fn default() -> Self {
        Self::new()
    }
}

/// Where a subscription begins.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Start {
    Next,
    Latest,
    At(Position),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Position {
    /// The instance of the topic whose number it is, or `None` for any.
    pub(super) instance: Option<u64>,
    pub(super) sequence: u64,
}

/// How to subscribe. Each method here needs a publisher of wire version 2. With an older one, the
/// subscription ends with [`Ending::PublisherTooOld`](crate::Ending::PublisherTooOld).
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[must_use]
pub struct SubscribeOptions {
    pub(crate) lag: Lag,
    pub(super) start: Start,
    pub(super) waits: bool,
}

/// On the wire, each is its place here.
const LAGS: [Lag; 4] = [Lag::Hold, Lag::Skip, Lag::Disconnect, Lag::Latest];
const WAITS: u64 = 1 << 8;
const STARTS_AT_LATEST: u64 = 1 << 9;

impl SubscribeOptions {
    /// From the next message on, of a topic that exists.
    pub fn new(lag: Lag) -> Self {
        Self { lag, start: Start::Next, waits: false }
    }

    /// If the publisher has no such topic, waits for as long as the connection lasts, and begins
    /// as the topic is opened.
    pub fn wait_for_topic(self) -> Self {
        Self { waits: true, ..self }
    }

    /// Begins with the newest message in the topic's [history](TopicOptions::history), or with the
    /// next if that is empty.
    pub fn start_at_latest(self) -> Self {
        Self { start: Start::Latest, ..self }
    }

    /// Begins with this sequence number, even one that is yet to come. What the topic's
    /// [history](TopicOptions::history) no longer has is reported as missed, under any [`Lag`].
    pub fn start_at(self, sequence: u64) -> Self {
        Self { start: Start::At(Position { instance: None, sequence }), ..self }
    }

    /// Goes on where an earlier subscription ended: at `next` if the topic is still the `instance`
    /// that [`Event::Subscribed`](crate::Event::Subscribed) gave, and at 1 if it is a new one.
    pub fn resume(self, instance: u64, next: u64) -> Self {
        Self { start: Start::At(Position { instance: Some(instance), sequence: next }), ..self }
    }

    pub(super) fn needs_version_2(self) -> bool {
        self.lag == Lag::Latest || self != Self::new(self.lag)
    }

    /// A subscribe's serial. A position travels in a seek before it.
    pub(super) fn encode(self) -> u64 {
        let flag = |is_set, flag| if is_set { flag } else { 0 };
        self.lag as u64
            | flag(self.waits, WAITS)
            | flag(self.start == Start::Latest, STARTS_AT_LATEST)
    }

    pub(super) fn decode(serial: u64, seek: Option<Position>) -> Result<Self, Violation> {
        let lag = LAGS.get((serial & !(WAITS | STARTS_AT_LATEST)) as usize);
        let start = match (seek, serial & STARTS_AT_LATEST != 0) {
            (None, false) => Start::Next,
            (None, true) => Start::Latest,
            (Some(position), false) => Start::At(position),
            (Some(_), true) => return Err("a subscription has two starts"),
        };
        let lag = *lag.ok_or("a subscription has no known policy")?;
        Ok(Self { lag, start, waits: serial & WAITS != 0 })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn they_travel_as_documented() {
        let options = SubscribeOptions::new(Lag::Latest).wait_for_topic().start_at_latest();
        assert_eq!(options.encode(), 0x303);
        assert_eq!(SubscribeOptions::decode(0x303, None), Ok(options));

        let seek = Some(Position { instance: Some(7), sequence: 9 });
        let resuming = SubscribeOptions::new(Lag::Skip).resume(7, 9);
        assert_eq!(SubscribeOptions::decode(resuming.encode(), seek), Ok(resuming));
        for (serial, seek) in [(4, None), (0x400, None), (0x200, seek)] {
            assert!(SubscribeOptions::decode(serial, seek).is_err());
        }
    }
}

//! What the tests of history, `Lag::Latest`, waiting and a runtime's topics share.

use std::ops::Range;

use sidelane::testing::{Node, Simulation};
use sidelane::{
    ConnId, Context, Ending, Event, Handler, SubscribeOptions, SubscriptionId, TopicId,
    TopicOptions, stats,
};

use crate::{ADDRESS, config};

pub const KIB: usize = 1 << 10;

/// An event of a subscription. A run of messages is one.
#[derive(Debug, PartialEq)]
pub enum Seen {
    Start(u64),
    Got(Range<u64>),
    Missed(Range<u64>),
    End(Ending),
}

/// A publisher, or a subscriber with one subscription at a time.
#[derive(Default)]
pub struct Party {
    seen: Vec<Seen>,
    pub instance: u64,
    pub is_ready: bool,
}

impl Handler for Party {
    fn event(&mut self, cx: &mut Context<'_>, event: Event<'_>) {
        match event {
            Event::Request(request) => drop(cx.accept(request)),
            Event::Subscribed { first, instance, .. } => {
                self.instance = instance;
                self.seen.push(Seen::Start(first));
            }
            Event::Published { sequence, message, .. } => {
                assert!(*message == body(sequence, message.len()));
                match self.seen.last_mut() {
                    Some(Seen::Got(run)) if run.end == sequence => run.end += 1,
                    _ => self.seen.push(Seen::Got(sequence..sequence + 1)),
                }
            }
            Event::Missed { sequences, .. } => self.seen.push(Seen::Missed(sequences)),
            Event::Unsubscribed { reason, .. } => self.seen.push(Seen::End(reason)),
            Event::TopicReady { .. } => self.is_ready = true,
            _ => {}
        }
    }
}

pub fn body(sequence: u64, len: usize) -> Vec<u8> {
    let mut body = vec![sequence as u8; len];
    body[..8].copy_from_slice(&sequence.to_le_bytes());
    body
}

#[derive(Clone, Copy)]
pub struct Subscriber {
    pub node: Node<Party>,
    pub conn: ConnId,
    pub id: SubscriptionId,
}

/// A publisher, to whose workers the subscribers connect in turn.
pub struct Stage {
    pub sim: Simulation,
    pub publisher: Node<Party>,
}

impl Stage {
    pub fn new(settings: &str) -> Self {
        let mut sim = Simulation::new().unwrap();
        let publisher = sim.start(&config(settings), |_| Party::default()).unwrap();
        sim.listen(publisher, ADDRESS).unwrap();
        Self { sim, publisher }
    }

    pub fn on<T>(&mut self, worker: usize, action: impl FnOnce(&mut Context<'_>) -> T) -> T {
        self.sim.with(self.publisher.worker(worker), |_, cx| action(cx))
    }

    pub fn open(&mut self, options: TopicOptions) -> TopicId {
        self.on(0, |cx| cx.topic("t", options)).unwrap()
    }

    /// From worker 0, while nobody else runs.
    pub fn publish(&mut self, topic: TopicId, sequences: Range<u64>, len: usize) {
        for sequence in sequences {
            assert_eq!(self.on(0, |cx| cx.publish(topic, &body(sequence, len))), Ok(sequence));
        }
    }

    pub fn subscribe(&mut self, options: SubscribeOptions) -> Subscriber {
        let subscriber = self.begin_to_subscribe(options);
        self.sim.settle();
        subscriber
    }

    /// The subscriber is stalled before it has had any answer.
    pub fn subscribe_and_stall(&mut self, options: SubscribeOptions) -> Subscriber {
        let subscriber = self.begin_to_subscribe(options);
        self.sim.stall(subscriber.node);
        self.sim.settle();
        subscriber
    }

    fn begin_to_subscribe(&mut self, options: SubscribeOptions) -> Subscriber {
        let node = self.sim.start(&config(""), |_| Party::default()).unwrap();
        let conn = self.sim.connect(node, ADDRESS).unwrap();
        let id = self.sim.with(node, |_, cx| {
            cx.subscribe_with(conn, "t", &options).inspect(|_| cx.flush()).unwrap()
        });
        Subscriber { node, conn, id }
    }

    /// Lets the subscriber run, and gives what it has seen since the last time.
    pub fn seen(&mut self, subscriber: Subscriber) -> Vec<Seen> {
        self.sim.resume(subscriber.node);
        self.sim.settle();
        std::mem::take(&mut self.sim.handler(subscriber.node).seen)
    }

    pub fn counters(&mut self, worker: usize) -> stats::Worker {
        self.sim.settle();
        self.sim.stats(self.publisher).snapshot().workers.remove(worker)
    }

    pub fn take_ready(&mut self, worker: usize) -> bool {
        self.sim.settle();
        std::mem::take(&mut self.sim.handler(self.publisher.worker(worker)).is_ready)
    }
}

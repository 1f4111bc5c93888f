//! One seed of a world in which long runs of small messages go to same-host subscribers, so that they
//! share a log. Plain messages fall between them, and subscribers stall, leave, die and come back.

use std::cell::RefCell;
use std::collections::VecDeque;
use std::rc::Rc;

use fastrand::Rng;
use sidelane::testing::{Node, Simulation};
use sidelane::{
    Config, ConnId, Context, Error, Event, Handler, Lag, SubscriptionId, TopicId, TopicOptions,
};

use crate::ledger::{BEAT, Counts, Ledger, content, lag, length};

const ADDRESS: &str = "shm://publisher";
const POOL: usize = 2 << 20;
const BEATS: usize = 30;

pub const TROUBLES: [&str; 5] = ["in a log", "publish refused", "gap", "plain message", "killed"];

/// A plain message on its way, with the topic's next number as it was sent.
struct Note {
    next: u64,
    /// Nothing waited in the backlog then, so it passes no publication.
    is_behind_all: bool,
}

type Notes = Rc<RefCell<VecDeque<Note>>>;

fn message(ledger: &Ledger, sequence: u64) -> &'static [u8] {
    let mut random = Rng::with_seed(sequence);
    let longest = if random.u8(..) == 0 { 5000 } else { ledger.longest };
    content(length(&mut random, longest), sequence)
}

#[derive(Default)]
struct Publisher {
    newest_client: Option<ConnId>,
    is_held: bool,
}

impl Handler for Publisher {
    fn event(&mut self, cx: &mut Context<'_>, event: Event<'_>) {
        match event {
            Event::Request(request) => self.newest_client = cx.accept(request).ok(),
            Event::TopicReady { .. } | Event::PoolReady => self.is_held = false,
            _ => {}
        }
    }
}

struct Subscriber {
    ledger: Rc<Ledger>,
    notes: Notes,
    subscription: Option<(SubscriptionId, Lag)>,
    next: Option<u64>,
}

impl Subscriber {
    fn is_held_for(&self) -> bool {
        self.subscription.is_some_and(|(_, lag)| lag == Lag::Hold)
    }
}

impl Handler for Subscriber {
    fn event(&mut self, _: &mut Context<'_>, event: Event<'_>) {
        match event {
            Event::Subscribed { first, .. } => self.next = Some(first),
            Event::Published { sequence, message: body, .. } => {
                assert_eq!(self.next.replace(sequence + 1), Some(sequence));
                assert!(body[..] == *message(&self.ledger, sequence), "a message was changed");
                let passes_one = self.notes.borrow().front().is_some_and(|it| it.next <= sequence);
                assert!(!passes_one, "a publication passed a plain message");
            }
            Event::Missed { sequences, .. } => {
                assert!(!self.is_held_for());
                assert_eq!(self.next.replace(sequences.end), Some(sequences.start));
                self.ledger.note("gap", sequences.end);
            }
            Event::Message(_) => {
                let Note { next, is_behind_all } = self.notes.borrow_mut().pop_front().unwrap();
                let has_passed = is_behind_all && self.next.is_some_and(|ours| ours < next);
                assert!(!has_passed, "a plain message passed a publication");
                self.ledger.note("plain message", next);
            }
            Event::Unsubscribed { .. } => (self.subscription, self.next) = (None, None),
            _ => {}
        }
    }
}

/// A subscriber, with its connection as each side knows it.
struct Client {
    node: Node<Subscriber>,
    conn: ConnId,
    served_on: ConnId,
    notes: Notes,
}

struct World {
    sim: Simulation,
    random: Rng,
    ledger: Rc<Ledger>,
    publisher: Node<Publisher>,
    topic: TopicId,
    next: u64,
    clients: Vec<Client>,
}

fn config(random: &mut Rng) -> Config {
    let builder = Config::builder().pool_size(POOL).ring(16 << 10).close_timeout(BEAT * 10);
    let builder = builder.small_message([512, 2048, 4096][random.usize(..3)]);
    builder.copy_received(random.u8(..10) == 0).build().unwrap()
}

impl World {
    fn start_client(&mut self) -> Client {
        let (ledger, notes) = (&self.ledger, Notes::default());
        let build = |_: &_| Subscriber {
            ledger: ledger.clone(),
            notes: notes.clone(),
            subscription: None,
            next: None,
        };
        let node = self.sim.start(&config(&mut self.random), build).unwrap();
        let conn = self.sim.connect(node, ADDRESS).unwrap();
        let served_on = self.sim.handler(self.publisher).newest_client.unwrap();
        Client { node, conn, served_on, notes }
    }

    fn publish(&mut self, count: u32) {
        for _ in 0..count {
            let (topic, body) = (self.topic, message(&self.ledger, self.next));
            let outcome = self.sim.with(self.publisher, |publisher, cx| {
                let outcome = (!publisher.is_held).then(|| cx.publish(topic, body))?;
                publisher.is_held = outcome.is_err();
                Some(outcome)
            });
            match outcome {
                Some(Ok(sequence)) => assert_eq!(sequence, self.next),
                Some(Err(Error::Full | Error::PoolEmpty)) => {
                    return self.ledger.note("publish refused", self.next);
                }
                other => return assert_eq!(other, None),
            }
            self.next += 1;
            if self.random.u8(..8) == 0 {
                self.sim.step();
            }
        }
    }

    fn send_plain(&mut self, client: usize) {
        let (Client { served_on, notes, .. }, topic) = (&self.clients[client], self.topic);
        self.sim.with(self.publisher, |_, cx| {
            let mut its = cx.subscribers(topic).filter(|one| one.conn == *served_on);
            let is_behind_all = its.next().is_some_and(|one| one.waiting == 0 && one.missed == 0);
            drop(its);
            if cx.send(*served_on, b"").is_ok() {
                notes.borrow_mut().push_back(Note { next: self.next, is_behind_all });
            }
        });
    }

    fn act(&mut self) {
        let client = self.random.usize(..self.clients.len());
        let Client { node, conn, served_on, .. } = self.clients[client];
        match self.random.u8(..60) {
            0..25 => {
                let count = self.random.u32(..200) >> self.random.u32(..4);
                self.publish(count);
            }
            25..31 => self.send_plain(client),
            31..48 => self.sim.with(node, |subscriber, cx| {
                if subscriber.subscription.is_none() {
                    let lag = lag(&mut self.random);
                    subscriber.subscription = cx.subscribe(conn, "ticks", lag).ok().zip(Some(lag));
                }
            }),
            48 => self.sim.with(node, |subscriber, cx| {
                subscriber.subscription.into_iter().for_each(|(id, _)| cx.unsubscribe(id));
            }),
            49..52 => self.sim.stall(node),
            52 => self.sim.fill(node),
            53..56 => self.sim.resume(node),
            56 => self.sim.with(node, |_, cx| cx.close(conn)),
            57 => self.sim.with(self.publisher, |_, cx| cx.abort(served_on)),
            _ => {
                self.sim.kill(node);
                self.ledger.note("killed", client);
                self.clients[client] = self.start_client();
            }
        }
    }

    fn audit(&mut self) {
        for holder in &self.sim.stats(self.publisher).snapshot().workers[0].holders {
            assert!(holder.lent_bytes < POOL as u64 / 8, "{holder:?}");
            // No few messages come to this.
            if holder.lent_bytes >= 32 << 10 {
                self.ledger.note("in a log", holder.lent_bytes);
            }
        }
    }

    fn finish(&mut self) {
        self.clients.iter().for_each(|client| self.sim.resume(client.node));
        self.sim.advance(20 * BEAT);
        assert!(!self.sim.handler(self.publisher).is_held, "the publisher waits for ever");
        for client in &self.clients {
            let subscriber = self.sim.handler(client.node);
            assert!(subscriber.subscription.is_none() || subscriber.next == Some(self.next));
        }
        self.sim.with(self.publisher, |_, cx| cx.close_topic(self.topic));
        self.sim.advance(BEAT);
        let counters = self.sim.stats(self.publisher).snapshot();
        assert_eq!(counters.workers[0].pool_used_bytes, 0, "{counters:#?}");
    }
}

/// Gives the counts of what happened, and a hash of its order.
pub fn run(seed: u64) -> (Counts, u64) {
    let (mut random, mut sim) = (Rng::with_seed(seed), Simulation::new().unwrap());
    let ledger = Ledger::new([32, 500, 2048][random.usize(..3)]);
    let publisher = sim.start(&config(&mut random), |_| Publisher::default()).unwrap();
    sim.listen(publisher, ADDRESS).unwrap();
    let options = TopicOptions::new().backlog([8, 300][random.usize(..2)]);
    let options = options.history([0, 0, 5][random.usize(..3)]);
    let topic = sim.with(publisher, |_, cx| cx.topic("ticks", options)).unwrap();
    let mut world = World { sim, random, ledger, publisher, topic, next: 1, clients: Vec::new() };
    world.clients = (0..4).map(|_| world.start_client()).collect();
    for _ in 0..BEATS {
        (0..world.random.u8(..10)).for_each(|_| world.act());
        world.audit();
        world.sim.advance(BEAT);
    }
    world.finish();
    (world.ledger.counts.take(), world.ledger.trace())
}

//! One seed of a world of topics: a publisher of one to three workers, which is stalled, cut off,
//! killed and upgraded, and subscribers that wait, start in the past and resume.

mod parties;
mod record;

use std::cell::RefCell;
use std::rc::Rc;

use fastrand::Rng;
use parties::{Outlet, Publisher, Subscriber, Task, follow};
use record::{Follower, NAMES, Record, topic_options};
use sidelane::handle::{Connection, Handle};
use sidelane::testing::{Node, Simulation};
use sidelane::{Config, ConnectOptions, Context, Lag, ListenOptions};

use crate::ledger::{BEAT, Counts};

const ADDRESS: &str = "shm://publisher";
const POOL: usize = 512 << 10;
const BEATS: usize = 40;

pub const TROUBLES: [&str; 8] = [
    "publish refused",
    "gap",
    "gone from history",
    "update from the past",
    "latest update",
    "restart",
    "history cut short",
    "worker stalled",
];

struct World {
    sim: Simulation,
    random: Rng,
    record: Rc<Record>,
    /// The publisher's workers.
    workers: Vec<Node<Publisher>>,
    handlers: [Node<Subscriber>; 2],
    handle: Node<Handle>,
    connection: Connection,
    tasks: Vec<Rc<RefCell<Task>>>,
}

fn config(random: &mut Rng, workers: usize) -> Config {
    let builder = Config::builder().count(workers).pool_size(POOL).ring(8 << 10).connections(24);
    let builder = builder.small_message([64, 2048][random.usize(..2)]).close_timeout(BEAT * 10);
    builder.copy_received(random.u8(..3) == 0).build().unwrap()
}

fn start_publisher(
    sim: &mut Simulation,
    random: &mut Rng,
    record: &Rc<Record>,
) -> Vec<Node<Publisher>> {
    let workers = random.usize(1..=3);
    let build = |_: &_| Publisher { record: record.clone(), outlets: [None, None] };
    let node = sim.start(&config(random, workers), build).unwrap();
    sim.listen_with(node, ADDRESS, &ListenOptions::new().wait_for_address(BEAT)).unwrap();
    (0..workers).map(|worker| node.worker(worker)).collect()
}

impl World {
    fn new(mut random: Rng) -> Self {
        let record = Record::new([3 << 10, POOL / 40, POOL / 16, POOL / 5][random.usize(..4)]);
        let mut sim = Simulation::new().unwrap();
        let workers = start_publisher(&mut sim, &mut random, &record);
        let handlers = [(); 2].map(|()| {
            sim.start(&config(&mut random, 1), |_| Subscriber::new(&record, random.fork())).unwrap()
        });
        let (node, handle) = sim.start_handle(&config(&mut random, 1)).unwrap();
        let options = ConnectOptions::new().reconnect();
        let connection =
            sim.block_on(BEAT, handle.connect_with(ADDRESS, &options)).unwrap().unwrap();
        Self { sim, random, record, workers, handlers, handle: node, connection, tasks: Vec::new() }
    }

    fn on_each_worker(&mut self, mut action: impl FnMut(&mut Publisher, &mut Context<'_>)) {
        self.workers.iter().for_each(|worker| self.sim.with(*worker, &mut action));
    }

    /// On the first worker, and on some others.
    fn open(&mut self, name: usize) {
        let (opening, options) = (self.record.open(name), topic_options(&mut self.random));
        let mut random = self.random.fork();
        self.on_each_worker(|publisher, cx| {
            if cx.worker() == 0 || random.bool() {
                let id = cx.topic(NAMES[name], options).unwrap();
                publisher.outlets[name] = Some(Outlet { id, opening, unsent: 0, is_held: false });
            }
        });
    }

    fn close(&mut self, name: usize) {
        self.on_each_worker(|publisher, cx| {
            if let Some(outlet) = publisher.outlets[name].take() {
                cx.close_topic(outlet.id);
                publisher.record.openings.borrow_mut()[outlet.opening].is_closed = true;
            }
        });
    }

    fn replace_publisher(&mut self) {
        self.record.openings.borrow_mut().iter_mut().for_each(|opening| opening.is_closed = true);
        self.workers = start_publisher(&mut self.sim, &mut self.random, &self.record);
    }

    fn work(&mut self) {
        let (name, worker) =
            (self.random.usize(..2), self.random.choice(self.workers.clone()).unwrap());
        match self.random.u8(..12) {
            0..6 if self.record.next_if_open(name).is_none() => self.open(name),
            0..6 => {
                let burst = 1 + (self.random.u32(..60) >> self.random.u32(..5));
                self.sim.with(worker, |publisher, cx| {
                    publisher.outlets[name].iter_mut().for_each(|outlet| outlet.unsent += burst);
                    publisher.publish(cx);
                });
            }
            6..9 => self.sim.with(self.handlers[self.random.usize(..2)], Subscriber::act),
            9 if self.tasks.len() < 4 => {
                let follower = Follower::new(&self.record, &mut self.random, None);
                let task = Rc::new(RefCell::new(Task { follower, is_over: false }));
                let (connection, tasks) = (self.connection.clone(), self.sim.spawner(self.handle));
                let means = (tasks.clone(), self.random.fork());
                tasks.spawn(follow(self.record.clone(), task.clone(), connection, means));
                self.tasks.push(task);
            }
            _ => _ = self.sim.step(),
        }
        self.tasks.retain(|task| !task.borrow().is_over);
    }

    fn strike(&mut self) {
        let worker = self.random.choice(self.workers.clone()).unwrap();
        let handler = self.handlers[self.random.usize(..2)];
        match self.random.u8(..40) {
            0..4 => self.sim.stall(handler),
            4..6 => self.sim.stall(self.handle),
            6..10 => {
                self.sim.stall_worker(worker);
                self.record.ledger.note("worker stalled", ());
            }
            10..15 => self.resume_all(),
            15 => self.close(0),
            16 => self.close(1),
            17..19 => self.sim.with(worker, |_, cx| {
                Vec::from_iter(cx.connections()).into_iter().for_each(|conn| cx.abort(conn))
            }),
            19 => {
                self.sim.kill(worker);
                self.replace_publisher();
            }
            20 => {
                self.sim.resume(worker);
                self.sim.drain(worker, 20 * BEAT);
                self.sim.settle();
                if self.sim.is_running(worker) {
                    (0..2).for_each(|name| self.close(name));
                }
                self.replace_publisher();
            }
            _ => {}
        }
    }

    fn resume_all(&mut self) {
        self.handlers.into_iter().for_each(|handler| self.sim.resume(handler));
        self.sim.resume(self.handle);
        self.sim.resume(self.workers[0]);
    }

    /// The simulation must have settled.
    fn audit(&mut self) {
        let bound = (POOL / 4 + self.record.ledger.longest + 1024) as u64;
        let snapshot = self.sim.stats(self.workers[0]).snapshot();
        for (counters, worker) in snapshot.workers.iter().zip(self.workers.clone()) {
            let history: u64 = counters.topics.iter().map(|topic| topic.history_bytes).sum();
            assert!(history <= POOL as u64 / 4, "{counters:?}");
            for holder in &counters.holders {
                // Each of four subscriptions may take a message past either of two allowances.
                let most = 2 * bound + 8 * self.record.ledger.longest as u64;
                assert!(holder.lent_bytes <= bound && holder.backlog_bytes <= most, "{holder:?}");
            }
            for topic in &counters.topics {
                if topic.history_dropped > 0 {
                    self.record.ledger.note("history cut short", topic.history_dropped);
                }
                let name = NAMES.iter().position(|name| *name == topic.name).unwrap();
                self.sim.with(worker, |publisher, cx| {
                    let Some(outlet) = &publisher.outlets[name] else { return };
                    let waiting = Vec::from_iter(cx.subscribers(outlet.id).map(|one| one.waiting));
                    assert_eq!(topic.subscribers, waiting.len() as u64);
                    assert_eq!(topic.waiting, waiting.iter().sum::<u64>());
                    assert!(waiting.iter().all(|waiting| *waiting <= topic.lag));
                    let mut latest = cx.subscribers(outlet.id).filter(|one| one.lag == Lag::Latest);
                    assert!(latest.all(|one| one.waiting <= 1));
                });
            }
        }
    }

    /// What is still owed to whom.
    fn unfinished(&mut self) -> Vec<String> {
        let mut left = Vec::new();
        self.on_each_worker(|publisher, cx| {
            let is_busy = publisher.outlets.iter().flatten().any(|outlet| outlet.unsent > 0);
            left.extend(is_busy.then(|| format!("worker {}", cx.worker())));
        });
        let mut note = |follower: &Follower| {
            let (options, position) = (follower.options, follower.position);
            left.extend(
                (!follower.is_up_to_date()).then(|| format!("{options:?} at {position:?}")),
            );
        };
        for handler in self.handlers {
            self.sim.handler(handler).followers.values().for_each(&mut note);
        }
        let tasks = self.tasks.iter().map(|task| task.borrow());
        tasks.filter(|task| !task.is_over).for_each(|task| note(&task.follower));
        left
    }

    /// Publishes a little more each beat, since a subscription shows where it is only by an update, and
    /// may start far ahead.
    fn finish(&mut self) {
        self.resume_all();
        self.record.ledger.is_resting.set(true);
        for name in 0..2 {
            if self.record.next_if_open(name).is_none() {
                self.open(name);
            }
        }
        // Long enough for every reconnect and every drain.
        self.sim.advance(100 * BEAT);
        for beat in 0.. {
            self.sim.with(self.workers[0], |publisher, cx| {
                publisher.outlets.iter_mut().flatten().for_each(|outlet| outlet.unsent += 1);
                publisher.publish(cx);
            });
            self.sim.advance(5 * BEAT);
            let left = self.unfinished();
            if left.is_empty() {
                break;
            }
            assert!(
                beat < 3000,
                "never done: {left:?} {:#?}",
                self.sim.stats(self.workers[0]).snapshot()
            );
        }
        self.audit();
        (0..2).for_each(|name| self.close(name));
        self.sim.advance(5 * BEAT);
        assert!(self.tasks.iter().all(|task| task.borrow().is_over));
        assert!(
            self.handlers.iter().all(|handler| self.sim.handler(*handler).followers.is_empty())
        );
        for counters in self.sim.stats(self.workers[0]).snapshot().workers {
            assert_eq!((counters.pool_used_bytes, counters.topics), (0, vec![]));
        }
    }
}

/// Gives the counts of what happened, and a hash of its order.
pub fn run(seed: u64) -> (Counts, u64) {
    let mut world = World::new(Rng::with_seed(seed));
    for _ in 0..BEATS {
        (0..world.random.u8(..8)).for_each(|_| world.work());
        world.strike();
        world.sim.advance(BEAT);
        world.audit();
    }
    world.finish();
    (world.record.ledger.counts.take(), world.record.ledger.trace())
}

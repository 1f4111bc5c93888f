//! One seed of a world of calls: two callers, a relay and a server that forwards what it gets. Calls are
//! plain or streamed, and the servers are stalled, filled, killed and upgraded.

mod handlers;
mod record;
mod tasks;

use std::rc::Rc;

use fastrand::Rng;
use handlers::{Caller, Relay, Server};
use record::Record;
use sidelane::handle::{Connection, Handle};
use sidelane::testing::{Node, Simulation};
use sidelane::{Config, ConnectOptions};
use tasks::Tasks;

use crate::ledger::{BEAT, Counts};

const RELAY: &str = "shm://relay";
const SERVER: &str = "shm://server";
const POOL: usize = 1 << 20;
const BEATS: usize = 40;

pub const TROUBLES: [&str; 12] = [
    "item refused",
    "forwarded item",
    "relayed by a handler",
    "relayed by a handle",
    "expired call skipped",
    "call timed out",
    "call cancelled",
    "call cut off",
    "never sent",
    "not relayed",
    "in doubt",
    "upgrade",
];

#[derive(Clone)]
enum Service {
    Caller(Node<Caller>),
    Relay(Node<Relay>),
    Server(Node<Server>),
    Tasks(Node<Handle>, Tasks),
}

/// Does the same with any kind of node.
macro_rules! with_node {
    ($service:expr, $node:ident => $body:expr) => {
        match $service {
            Service::Caller($node) => $body,
            Service::Relay($node) => $body,
            Service::Server($node) => $body,
            Service::Tasks($node, _) => $body,
        }
    };
}

struct World {
    sim: Simulation,
    random: Rng,
    record: Rc<Record>,
    /// The server, the relay, and the two callers.
    services: Vec<Service>,
    /// Those that have been replaced, and drain.
    leaving: Vec<Service>,
    /// The second caller's, to the relay and to the server.
    connections: Vec<Connection>,
}

impl World {
    fn config(&mut self) -> Config {
        let random = &mut self.random;
        let builder = Config::builder().pool_size(POOL).connections(24).close_timeout(BEAT * 10);
        builder
            .ring(8 << (10 + random.u32(..3)))
            .small_message([64, 2048][random.usize(..2)])
            .calls([3, 4096][random.usize(..2)])
            .streams([4, 1024][random.usize(..2)])
            .copy_received(random.u8(..3) == 0)
            .operation_timeout(BEAT * 100)
            .build()
            .unwrap()
    }

    fn start_handle(&mut self) -> (Node<Handle>, Handle, Tasks) {
        let config = self.config();
        let (node, handle) = self.sim.start_handle(&config).unwrap();
        let (record, spawner) = (self.record.clone(), self.sim.spawner(node));
        (node, handle, Tasks { record, spawner, busy: Rc::default() })
    }

    fn start_server(&mut self) -> Service {
        if self.random.bool() {
            let (node, handle, tasks) = self.start_handle();
            tasks.accept(handle.listen(SERVER).unwrap(), Tasks::serve);
            return Service::Tasks(node, tasks);
        }
        let (config, record) = (self.config(), &self.record);
        let build = |_: &_| Server { record: record.clone(), open: Default::default() };
        let node = self.sim.start(&config, build).unwrap();
        self.sim.listen(node, SERVER).unwrap();
        Service::Server(node)
    }

    fn start_relay(&mut self) -> Service {
        if self.random.bool() {
            let (node, handle, tasks) = self.start_handle();
            let (acceptor, inner) = (handle.listen(RELAY).unwrap(), tasks.clone());
            tasks.spawner.spawn(async move {
                let upstream =
                    handle.connect_with(SERVER, &ConnectOptions::new().reconnect()).await?;
                inner.accept(acceptor, async move |tasks, call| {
                    let is_ok = call.relay(&upstream).await.is_ok();
                    tasks.record.ledger.note("relayed by a handle", is_ok);
                });
                Ok::<(), sidelane::Error>(())
            });
            return Service::Tasks(node, tasks);
        }
        let (config, record) = (self.config(), &self.record);
        let build =
            |_: &_| Relay { record: record.clone(), upstream: vec![], open: Default::default() };
        let node = self.sim.start(&config, build).unwrap();
        self.sim.listen(node, RELAY).unwrap();
        Service::Relay(node)
    }

    fn start(&mut self) {
        self.services = vec![self.start_server(), self.start_relay()];
        let config = self.config();
        let caller = self.sim.start(&config, |_| Caller::new(&self.record)).unwrap();
        let (node, handle, tasks) = self.start_handle();
        self.services.extend([Service::Caller(caller), Service::Tasks(node, tasks)]);
        for address in [RELAY, SERVER] {
            let options = ConnectOptions::new().reconnect();
            let connection = self.sim.block_on(BEAT, handle.connect_with(address, &options));
            self.connections.push(connection.unwrap().unwrap());
        }
    }

    fn begin_call(&mut self) {
        match &self.services[self.random.usize(2..4)] {
            Service::Caller(node) => self.sim.with(*node, |it, cx| it.begin(cx, &mut self.random)),
            Service::Tasks(_, tasks) => {
                let connection = self.connections[self.random.usize(..2)].clone();
                tasks.spawner.spawn(tasks.clone().call(connection, self.random.fork()));
            }
            _ => unreachable!(),
        }
    }

    fn strike(&mut self) {
        let index = self.random.usize(..4);
        let service = self.services[index].clone();
        match (self.random.u8(..20), &service) {
            (0..3, _) => with_node!(service, node => self.sim.stall(node)),
            (3, _) => with_node!(service, node => self.sim.fill(node)),
            (4..8, _) => self.resume_all(),
            (8.., &Service::Caller(node)) => {
                self.sim.with(node, |caller, cx| caller.disturb(cx, &mut self.random))
            }
            (8..10, _) if index < 2 => {
                with_node!(service, node => self.sim.kill(node));
                self.replace(index);
            }
            (10..12, _) if index < 2 => {
                with_node!(service.clone(), node => self.sim.resume(node));
                with_node!(service.clone(), node => self.sim.drain(node, 40 * BEAT));
                self.leaving.push(service);
                self.record.ledger.note("upgrade", index);
                self.replace(index);
            }
            _ => {}
        }
    }

    fn replace(&mut self, index: usize) {
        self.sim.settle();
        self.services[index] = if index == 0 { self.start_server() } else { self.start_relay() };
    }

    fn resume_all(&mut self) {
        for service in self.services.clone() {
            with_node!(service, node => self.sim.resume(node));
        }
    }

    /// How many calls each service still has in hand.
    fn in_hand(&mut self) -> Vec<usize> {
        let count = |service: &Service| match service {
            Service::Caller(_) => 0,
            Service::Relay(node) => self.sim.handler(*node).open.len(),
            Service::Server(node) => self.sim.handler(*node).open.len(),
            Service::Tasks(_, tasks) => tasks.busy.get(),
        };
        self.services.iter().map(count).collect()
    }

    fn finish_calls(&mut self) {
        for beat in 0.. {
            self.sim.advance(5 * BEAT);
            let (open, in_hand) = (self.record.open_calls(), self.in_hand());
            if open.is_empty() && in_hand == [0; 4] {
                break;
            }
            assert!(beat < 300, "never done: {in_hand:?} {open:#?}");
        }
    }

    fn finish(&mut self) {
        self.resume_all();
        let Service::Caller(caller) = self.services[2] else { unreachable!() };
        self.sim.with(caller, Caller::resume_all);
        self.finish_calls();
        // Long enough for every reconnect and every drain.
        self.sim.advance(100 * BEAT);
        self.record.ledger.is_resting.set(true);
        for _ in 0..4 {
            self.begin_call();
            self.finish_calls();
        }
        for service in self.leaving.clone() {
            assert!(!with_node!(service, node => self.sim.is_running(node)), "a drain never ends");
        }
        for service in self.services.clone() {
            let counters = with_node!(service, node => self.sim.stats(node)).snapshot();
            assert_eq!(counters.workers[0].pool_used_bytes, 0, "{counters:#?}");
        }
    }
}

/// Gives the counts of what happened, and a hash of its order.
pub fn run(seed: u64) -> (Counts, u64) {
    let mut random = Rng::with_seed(seed);
    let record = Record::new([300, 3 << 10, POOL / 40, POOL / 10][random.usize(..4)]);
    let (services, leaving, connections) = Default::default();
    let sim = Simulation::new().unwrap();
    let mut world = World { sim, random, record, services, leaving, connections };
    world.start();
    for _ in 0..BEATS {
        (0..world.random.u8(..6) >> world.random.u32(..3)).for_each(|_| world.begin_call());
        // The fault falls in the midst of the work.
        (0..world.random.u8(..6)).for_each(|_| _ = world.sim.step());
        world.strike();
        world.sim.advance(BEAT);
    }
    world.finish();
    (world.record.ledger.counts.take(), world.record.ledger.trace())
}

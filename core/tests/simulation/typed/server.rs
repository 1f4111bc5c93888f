//! A server on a handle, with no Tokio.

use std::pin::pin;
use std::sync::{Arc, Mutex};

use futures_util::future::{join_all, select};
use sidelane::handle::{Connection, Handle};
use sidelane::testing::{Node, Simulation, Task};
use sidelane::typed::{Context, Failure, Method, Server};
use sidelane::{Cause, ConnectOptions};
use tokio::sync::Semaphore;

use super::*;
use crate::{ADDRESS, config};

/// Answers with its request, once the gate lets it through.
const WORK: Method<u32, u32> = Method::new("work");

struct Shop {
    gate: Semaphore,
    started: Mutex<Vec<u32>>,
    /// Each running handler has a clone.
    running: Arc<()>,
}

async fn work(n: u32, call: Context<Arc<Shop>>) -> Result<u32, Failure> {
    let (shop, _running) = (call.state(), call.state().running.clone());
    shop.started.lock().unwrap().push(n);
    shop.gate.acquire().await.unwrap().forget();
    Ok(n)
}

pub(super) struct Scene {
    pub(super) sim: Simulation,
    pub(super) server: (Node<Handle>, Handle),
    serving: Task<sidelane::Result<()>>,
}

impl Scene {
    pub(super) fn new<State: Send + Sync + 'static>(server: Server<State>) -> Self {
        let mut sim = Simulation::new().unwrap();
        let (node, handle) = sim.start_handle(&config("")).unwrap();
        let serving = sim.spawner(node).spawn(server.serve(handle.listen(ADDRESS).unwrap()));
        Self { sim, server: (node, handle), serving }
    }

    pub(super) fn connect(&mut self) -> (Node<Handle>, Connection) {
        let (node, handle) = self.sim.start_handle(&config("")).unwrap();
        let options = ConnectOptions::new().reconnect();
        (node, self.sim.block_on(SECOND, handle.connect_with(ADDRESS, &options)).unwrap().unwrap())
    }

    fn call(
        &mut self,
        (node, connection): &(Node<Handle>, Connection),
        n: u32,
        timeout: Duration,
    ) -> Task<Result<u32, CallError>> {
        let connection = connection.clone();
        let call = async move { connection.call_typed(WORK, &n, timeout).await };
        let task = self.sim.spawner(*node).spawn(call);
        self.sim.settle();
        task
    }
}

impl Shop {
    fn open(max_calls: usize) -> (Arc<Self>, Scene) {
        let (started, running) = Default::default();
        let shop = Arc::new(Self { gate: Semaphore::new(0), started, running });
        let server = Server::with_state(shop.clone()).max_calls(max_calls).method(WORK, work);
        (shop, Scene::new(server))
    }

    fn started(&self) -> Vec<u32> {
        self.started.lock().unwrap().clone()
    }

    fn running(&self) -> usize {
        Arc::strong_count(&self.running) - 1
    }
}

#[test]
fn calls_beyond_the_bound_wait_and_hold_up_no_other_client() {
    let (shop, mut scene) = Shop::open(3);
    let (greedy, other) = (scene.connect(), scene.connect());
    let mut calls = Vec::from_iter((0..1000).map(|n| scene.call(&greedy, n, HOUR)));
    calls.push(scene.call(&other, 1000, HOUR));
    assert_eq!(shop.started(), [0, 1, 2, 1000]);

    for _ in &calls {
        shop.gate.add_permits(1);
        scene.sim.settle();
        assert!(shop.running() <= 4);
    }
    assert!(calls.iter().map(Task::take).eq((0..=1000).map(|n| Some(Ok(n)))));
}

#[test]
fn a_call_that_expires_while_it_waits_is_skipped() {
    let (shop, mut scene) = Shop::open(1);
    let client = scene.connect();
    let calls = [(0, HOUR), (1, SECOND), (2, HOUR)].map(|(n, time)| scene.call(&client, n, time));
    scene.sim.advance(2 * SECOND);
    shop.gate.add_permits(3);
    scene.sim.settle();
    let timed_out = Err(CallError::OutcomeUnknown(Cause::TimedOut));
    assert_eq!(calls.map(|call| call.take().unwrap()), [Ok(0), timed_out, Ok(2)]);
    assert_eq!(shop.started(), [0, 2]);
}

#[test]
fn a_handler_stops_when_its_caller_is_killed_or_frozen_past_the_deadline() {
    let (shop, mut scene) = Shop::open(8);
    let (killed, frozen) = (scene.connect(), scene.connect());
    scene.call(&killed, 0, HOUR);
    scene.call(&frozen, 1, 5 * SECOND);
    scene.sim.stall(frozen.0);
    assert_eq!(shop.running(), 2);
    scene.sim.kill(killed.0);
    scene.sim.advance(SECOND);
    assert_eq!(shop.running(), 1);
    scene.sim.advance(5 * SECOND);
    assert_eq!(shop.running(), 0);
}

#[test]
fn handlers_stop_behind_any_number_of_waiting_calls() {
    for is_killed in [false, true] {
        let (shop, mut scene) = Shop::open(8);
        let (node, connection) = scene.connect();
        let tasks = scene.sim.spawner(node);
        tasks.clone().spawn(async move {
            let requests = Vec::from_iter(0..400);
            let calls = requests.iter().map(|n| connection.call_typed(WORK, n, HOUR));
            select(pin!(join_all(calls)), pin!(tasks.sleep(2 * SECOND))).await;
            // The connection stays open.
            tasks.sleep(HOUR).await;
        });
        scene.sim.advance(SECOND);
        assert_eq!(shop.running(), 8);
        if is_killed {
            scene.sim.kill(node);
        }
        scene.sim.advance(2 * SECOND);
        assert_eq!(shop.running(), 0);
    }
}

#[test]
fn a_handler_knows_how_long_its_caller_waits() {
    const TIME_LEFT: Method<(), Option<Duration>> = Method::new("time_left");
    let mut scene =
        Scene::new(Server::new().method(TIME_LEFT, async |(), call| Ok(call.time_left())));
    let (_, connection) = scene.connect();
    let left = scene.sim.block_on(SECOND, connection.call_typed(TIME_LEFT, &(), 5 * SECOND));
    assert!((5 * SECOND..6 * SECOND).contains(&left.unwrap().unwrap().unwrap()));
}

#[test]
fn a_drain_answers_what_was_sent_and_ends_the_server() {
    let (shop, mut scene) = Shop::open(2);
    let (client, (node, handle)) = (scene.connect(), scene.server.clone());
    let calls = [0, 1, 2].map(|n| scene.call(&client, n, HOUR));
    let drained = scene.sim.spawner(node).spawn(async move { handle.drain(HOUR).await });
    scene.sim.advance(SECOND);
    assert_eq!((drained.take(), scene.serving.take()), (None, None));
    shop.gate.add_permits(3);
    scene.sim.advance(SECOND);
    assert_eq!(calls.map(|call| call.take().unwrap()), [Ok(0), Ok(1), Ok(2)]);
    assert_eq!((drained.take(), scene.serving.take()), (Some(Ok(())), Some(Ok(()))));
}

#[test]
#[should_panic(expected = r#"the methods "costarring" and "liquid" both have the number"#)]
fn two_names_with_one_hash_are_refused() {
    let [first, second] = ["costarring", "liquid"].map(Method::<(), ()>::new);
    drop(Server::new().method(first, async |(), _| Ok(())).method(second, async |(), _| Ok(())));
}

//! Subscriptions on a connection that reconnects.

use std::cell::RefCell;
use std::ops::Range;
use std::rc::Rc;

use sidelane::handle::{Subscription, Topic, Update};
use sidelane::{Ending, Error, Lag, SubscribeOptions, TopicOptions};

use super::*;

/// A server, its topic, and a client's subscription to that.
struct Scene {
    sim: Simulation,
    server: Server,
    topic: Topic,
    client: Party,
    connection: Connection,
    subscription: Subscription,
}

/// A handle that answers each call after as many seconds as its method says.
struct Server {
    party: Party,
    accepted: Rc<RefCell<Vec<Connection>>>,
}

impl Server {
    fn start(sim: &mut Simulation) -> Self {
        let (party, accepted) = (Party::start(sim), Rc::<RefCell<Vec<_>>>::default());
        let (acceptor, list) = (party.handle.listen(ADDRESS).unwrap(), accepted.clone());
        let tasks = sim.spawner(party.node);
        sim.spawner(party.node).spawn(async move {
            while let Ok(connection) = acceptor.accept().await {
                list.borrow_mut().push(connection.clone());
                let clock = tasks.clone();
                tasks.spawn(async move {
                    while let Ok(Some(call)) = connection.next_call().await {
                        clock.sleep(call.method() * SECOND).await;
                        call.respond(b"").await.unwrap();
                    }
                });
            }
        });
        Self { party, accepted }
    }
}

fn open(server: &Server, history: usize) -> Topic {
    server.party.handle.topic("t", TopicOptions::new().history(history)).unwrap()
}

fn publish(sim: &mut Simulation, topic: &Topic, sequences: Range<u64>) {
    for sequence in sequences {
        assert_eq!(sim.block_on(SECOND, topic.publish(b"")), Ok(Ok(sequence)));
    }
}

/// The updates that come within a few seconds, in words.
fn updates(sim: &mut Simulation, subscription: &Subscription) -> String {
    let mut words = Vec::new();
    sim.advance(3 * SECOND);
    while let Ok(update) = sim.block_on(Duration::ZERO, subscription.recv()) {
        words.push(match update {
            Ok(Some(Update::Message { sequence, .. })) => sequence.to_string(),
            Ok(Some(Update::Missed(sequences))) => format!("missed({sequences:?})"),
            Ok(Some(Update::Restarted { first, .. })) => format!("restarted({first})"),
            end => return format!("{} {end:?}", words.join(" ")).trim().to_owned(),
        });
    }
    words.join(" ")
}

impl Scene {
    fn new(lag: Lag, history: usize) -> Self {
        let mut sim = Simulation::new().unwrap();
        let (server, client) = (Server::start(&mut sim), Party::start(&mut sim));
        let topic = open(&server, history);
        let connection = client.connect(&mut sim, &ConnectOptions::new().reconnect());
        let subscription = sim.block_on(SECOND, connection.subscribe("t", lag)).unwrap().unwrap();
        Self { sim, server, topic, client, connection, subscription }
    }

    fn publish(&mut self, sequences: Range<u64>) {
        publish(&mut self.sim, &self.topic, sequences);
        self.sim.settle();
    }

    fn updates(&mut self) -> String {
        updates(&mut self.sim, &self.subscription)
    }

    /// Breaks the connection, and has the server publish before the client is back.
    fn break_during(&mut self, sequences: Range<u64>) {
        let Self { sim, server, client, .. } = self;
        sim.stall(client.node);
        sim.advance(SECOND);
        server.accepted.take().iter().for_each(Connection::abort);
        sim.settle();
        publish(sim, &self.topic, sequences);
        sim.resume(client.node);
    }

    fn replace_server(&mut self, history: usize) {
        self.server = Server::start(&mut self.sim);
        self.sim.advance(3 * SECOND);
        self.topic = open(&self.server, history);
    }
}

#[test]
fn the_same_topic_is_resumed_out_of_its_history_or_with_an_exact_gap() {
    let mut scene = Scene::new(Lag::Hold, 3);
    scene.publish(1..3);
    scene.break_during(3..6);
    assert_eq!(scene.updates(), "1 2 3 4 5");
    scene.break_during(6..12);
    assert_eq!(scene.updates(), "missed(6..9) 9 10 11");
    scene.publish(12..13);
    drop(scene.topic);
    assert_eq!(updates(&mut scene.sim, &scene.subscription), "12 Ok(None)");
}

#[test]
fn a_new_publisher_is_waited_for_and_announced() {
    for (lag, expected) in [(Lag::Skip, "1 2 restarted(1) 1 2 3"), (Lag::Latest, "restarted(1) 3")]
    {
        let mut scene = Scene::new(lag, 0);
        let instance = scene.subscription.instance();
        scene.publish(1..3);
        scene.sim.kill(scene.server.party.node);
        scene.replace_server(0);
        scene.publish(1..4);
        assert_eq!(scene.subscription.instance(), instance);
        assert_eq!(scene.updates(), expected);
        assert_ne!(scene.subscription.instance(), instance);
    }
}

#[test]
fn a_draining_publishers_end_renews_it() {
    // A slow call keeps the old connection, so the topic's own end is seen.
    for slow_call in [0, 60] {
        let mut scene = Scene::new(Lag::Hold, 0);
        let _call = scene.client.call(&mut scene.sim, &scene.connection, slow_call, HOUR);
        scene.publish(1..3);
        let drained = scene.server.party.drain(&mut scene.sim, HOUR);
        let successor = Server::start(&mut scene.sim);
        let next = open(&successor, 2);
        publish(&mut scene.sim, &next, 1..5);
        scene.topic = next;
        assert_eq!(scene.updates(), "1 2 restarted(1) missed(1..3) 3 4");
        scene.sim.advance(60 * SECOND);
        scene.publish(5..6);
        assert_eq!((scene.updates(), drained.take()), ("5".to_owned(), Some(Ok(()))));
    }
}

#[test]
fn an_unread_one_takes_no_more_for_being_renewed_and_holds_up_no_call() {
    let mut scene = Scene::new(Lag::Hold, 0);
    for end in [1100, 500, 500] {
        scene.publish(1..end);
        scene.sim.kill(scene.server.party.node);
        scene.replace_server(0);
    }
    scene.publish(1..500);
    let call = scene.client.call(&mut scene.sim, &scene.connection, 0, HOUR);
    assert_eq!(call.take(), Some(Ok(String::new())));
    let numbers = |end| Vec::from_iter((1..end).map(|sequence| format!("{sequence}"))).join(" ");
    let restarts = "restarted(1) 1 restarted(1) 1 restarted(1)";
    assert_eq!(scene.updates(), format!("{} {restarts} {}", numbers(1025), numbers(500)));
}

#[test]
fn one_that_is_still_waiting_for_its_topic_waits_on_the_successor() {
    let mut scene = Scene::new(Lag::Hold, 0);
    let (connection, options) =
        (scene.connection.clone(), SubscribeOptions::new(Lag::Skip).wait_for_topic());
    let tasks = scene.sim.spawner(scene.client.node);
    let waiting = tasks.spawn(async move { connection.subscribe_with("later", &options).await });
    scene.sim.settle();
    scene.sim.kill(scene.server.party.node);
    scene.replace_server(0);
    let later = scene.server.party.handle.topic("later", TopicOptions::new()).unwrap();
    publish(&mut scene.sim, &later, 1..3);
    scene.sim.settle();
    assert_eq!(updates(&mut scene.sim, &waiting.take().unwrap().unwrap()), "1 2");
}

#[test]
fn it_ends_with_its_connection_and_a_dropped_one_is_not_renewed() {
    let mut scene = Scene::new(Lag::Hold, 0);
    let dropped = scene.sim.block_on(SECOND, scene.connection.subscribe("t", Lag::Hold));
    scene.sim.kill(scene.server.party.node);
    scene.sim.settle();
    drop(dropped);
    scene.replace_server(0);
    assert_eq!((scene.updates(), scene.topic.subscribers().len()), ("restarted(1)".to_owned(), 1));

    scene.sim.kill(scene.server.party.node);
    scene.sim.settle();
    scene.connection.abort();
    let ended = scene.sim.block_on(SECOND, scene.subscription.recv()).unwrap();
    assert_eq!(ended.unwrap_err(), Error::Unsubscribed(Ending::ConnectionClosed));
}

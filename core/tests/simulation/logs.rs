//! Small publications reach same-host subscribers through one log, and nothing else changes for them.

use std::time::Duration;

use sidelane::testing::{Node, Simulation};
use sidelane::{Config, ConnId, Context, Error, Event, Handler, Lag, TopicId, TopicOptions};

use crate::ADDRESS;

const TICK: Duration = Duration::from_millis(100);
const POOL: u64 = 4 << 20;

#[derive(Debug, PartialEq)]
enum Seen {
    Published(u64),
    Message(u64),
    Missed(std::ops::Range<u64>),
    Ended,
}

#[derive(Default)]
struct Party {
    clients: Vec<ConnId>,
    seen: Vec<Seen>,
    readies: usize,
}

fn body(sequence: u64, len: usize) -> Vec<u8> {
    sequence.to_le_bytes().into_iter().cycle().take(len).collect()
}

impl Handler for Party {
    fn event(&mut self, cx: &mut Context<'_>, event: Event<'_>) {
        match event {
            Event::Request(request) => self.clients.push(cx.accept(request).unwrap()),
            Event::Published { sequence, message, .. } => {
                assert!(message[..] == body(sequence, message.len()));
                self.seen.push(Seen::Published(sequence));
            }
            Event::Message(message) => {
                self.seen.push(Seen::Message(u64::from_le_bytes(message[..].try_into().unwrap())));
            }
            Event::Missed { sequences, .. } => self.seen.push(Seen::Missed(sequences)),
            Event::Unsubscribed { .. } => self.seen.push(Seen::Ended),
            Event::TopicReady { .. } => self.readies += 1,
            _ => {}
        }
    }
}

struct Scene {
    sim: Simulation,
    publisher: Node<Party>,
    topic: TopicId,
    subscribers: Vec<(Node<Party>, ConnId)>,
    next: u64,
}

impl Scene {
    /// Each subscriber has its policy and further settings.
    fn new(subscribers: &[(Lag, &str)]) -> Self {
        let mut sim = Simulation::new().unwrap();
        let start = |sim: &mut Simulation, settings| {
            let config: Config =
                format!("pool.size = {POOL}\nconnection.ring = '16KiB'\n{settings}")
                    .parse()
                    .unwrap();
            sim.start(&config, |_| Party::default()).unwrap()
        };
        let publisher = start(&mut sim, "");
        sim.listen(publisher, ADDRESS).unwrap();
        let topic =
            sim.with(publisher, |_, cx| cx.topic("ticks", TopicOptions::new().backlog(100)));
        let subscribers = Vec::from_iter(subscribers.iter().map(|(lag, settings)| {
            let node = start(&mut sim, settings);
            let conn = sim.connect(node, ADDRESS).unwrap();
            sim.with(node, |_, cx| cx.subscribe(conn, "ticks", *lag)).unwrap();
            sim.settle();
            (node, conn)
        }));
        Self { sim, publisher, topic: topic.unwrap(), subscribers, next: 1 }
    }

    fn try_publish(&mut self, len: usize) -> Result<(), Error> {
        let (topic, message) = (self.topic, body(self.next, len));
        let sequence = self.sim.with(self.publisher, |_, cx| cx.publish(topic, &message))?;
        assert_eq!(sequence, self.next);
        self.next += 1;
        Ok(())
    }

    fn publish(&mut self, count: usize, len: usize) {
        for _ in 0..count {
            self.try_publish(len).unwrap();
            self.sim.settle();
        }
    }

    fn take_seen(&mut self, subscriber: usize) -> Vec<Seen> {
        self.sim.with(self.subscribers[subscriber].0, |party, _| std::mem::take(&mut party.seen))
    }

    /// Which subscribers have a chunk on loan.
    fn readers(&self) -> Vec<bool> {
        let snapshot = self.sim.stats(self.publisher).snapshot();
        snapshot.workers[0].connections.iter().map(|conn| conn.lent_bytes > 0).collect()
    }

    fn pool_used(&self) -> u64 {
        self.sim.stats(self.publisher).snapshot().workers[0].pool_used_bytes
    }
}

fn published(sequences: std::ops::Range<u64>) -> Vec<Seen> {
    sequences.map(Seen::Published).collect()
}

const HOLD: (Lag, &str) = (Lag::Hold, "");

#[test]
fn all_get_everything_through_many_chunks_and_a_quiet_topic_holds_none() {
    let mut scene = Scene::new(&[HOLD, (Lag::Skip, ""), (Lag::Hold, "shm.copy_received = true")]);
    for len in [0, 1, 32, 1024, 2048, 5000, 32] {
        scene.publish(200, len);
    }
    assert_eq!(scene.readers(), [true, true, false]);
    scene.sim.advance(2 * TICK);
    assert_eq!((scene.readers(), scene.pool_used()), (vec![false; 3], 0));
    let snapshot = scene.sim.stats(scene.publisher).snapshot();
    for subscriber in 0..3 {
        assert_eq!(scene.take_seen(subscriber), published(1..1401));
        let theirs = scene.sim.stats(scene.subscribers[subscriber].0).snapshot();
        let (ours, theirs) =
            (&snapshot.workers[0].connections[subscriber].traffic, &theirs.workers[0].traffic);
        assert_eq!(
            (ours.messages_sent, ours.bytes_sent),
            (theirs.messages_received, theirs.bytes_received)
        );
    }
}

#[test]
fn other_messages_keep_their_places_among_a_logs() {
    let (mut scene, mut expected) = (Scene::new(&[HOLD; 3]), Vec::new());
    scene.sim.stall(scene.subscribers[0].0);
    for run in [40, 1, 0, 17, 50] {
        expected.extend(published(scene.next..scene.next + run));
        scene.publish(run as usize, 32);
        assert!(run < 40 || scene.readers() == [true; 3]);
        scene
            .sim
            .with(scene.publisher, |party, cx| cx.send(party.clients[0], &run.to_le_bytes()))
            .unwrap();
        expected.push(Seen::Message(run));
    }
    scene.sim.resume(scene.subscribers[0].0);
    scene.sim.settle();
    assert_eq!(scene.take_seen(0), expected);
    assert_eq!(scene.take_seen(1), published(1..scene.next));
}

#[test]
fn a_frozen_reader_holds_little_and_then_follows_its_policy() {
    for lag in [Lag::Hold, Lag::Skip, Lag::Disconnect] {
        let mut scene = Scene::new(&[(lag, ""), HOLD, HOLD]);
        scene.publish(50, 1000);
        assert_eq!(scene.readers(), [true; 3]);
        scene.sim.stall(scene.subscribers[0].0);
        while scene.next < 2000 && scene.try_publish(1000).is_ok() {
            scene.sim.settle();
            assert!(scene.pool_used() < POOL / 6, "{lag:?}");
        }
        assert_eq!(scene.next < 2000, lag == Lag::Hold);
        scene.sim.resume(scene.subscribers[0].0);
        scene.sim.settle();
        let (mut seen, end) = (scene.take_seen(0), scene.next);
        match lag {
            Lag::Hold => assert_eq!(scene.sim.with(scene.publisher, |party, _| party.readies), 1),
            Lag::Disconnect => assert_eq!(seen.pop(), Some(Seen::Ended)),
            _ => {
                assert_eq!(seen.pop(), Some(Seen::Published(end - 1)));
                assert_eq!(seen.pop(), Some(Seen::Missed(seen.len() as u64 + 1..end - 1)));
            }
        }
        assert!(seen.len() > 200 && (lag != Lag::Hold || seen.len() as u64 == end - 1));
        assert_eq!(seen, published(1..seen.len() as u64 + 1));
        assert_eq!(scene.take_seen(1), published(1..end));
    }
}

#[test]
fn readers_that_close_abort_or_die_give_their_chunks_back() {
    let mut scene = Scene::new(&[HOLD; 5]);
    for leaving in 0..3 {
        scene.publish(50, 32);
        assert_eq!(scene.readers(), vec![true; 5 - leaving]);
        let (node, conn) = scene.subscribers[leaving];
        match leaving {
            0 => scene.sim.with(node, |_, cx| cx.close(conn)),
            1 => scene.sim.with(node, |_, cx| cx.abort(conn)),
            _ => scene.sim.kill(node),
        }
    }
    scene.publish(50, 32);
    scene.sim.advance(2 * TICK);
    assert_eq!((scene.take_seen(4), scene.pool_used()), (published(1..201), 0));
}

#[test]
fn a_log_is_read_to_its_end_after_its_topic_or_its_publisher_is_gone() {
    for is_killed in [false, true] {
        let mut scene = Scene::new(&[HOLD; 2]);
        let (node, topic) = (scene.subscribers[0].0, scene.topic);
        scene.publish(20, 1000);
        scene.sim.stall(node);
        scene.publish(80, 1000);
        assert_eq!(scene.readers(), [true; 2]);
        match is_killed {
            true => scene.sim.kill(scene.publisher),
            false => scene.sim.with(scene.publisher, |_, cx| cx.close_topic(topic)),
        }
        scene.sim.resume(node);
        scene.sim.advance(TICK);
        let mut expected = published(1..101);
        expected.push(Seen::Ended);
        assert_eq!(scene.take_seen(0), expected);
    }
}

#[test]
fn a_group_of_one_outlives_the_subscriber_that_was_left_out() {
    let mut scene = Scene::new(&[HOLD; 2]);
    let (topic, left_out) = (scene.topic, scene.subscribers[1].0);
    scene.sim.stall(left_out);
    scene
        .sim
        .with(scene.publisher, |party, cx| cx.send(party.clients[1], &[0; POOL as usize / 8]))
        .unwrap();
    scene.publish(50, 32);
    assert_eq!(scene.readers(), [true; 2]);
    scene.sim.with(scene.publisher, |party, cx| cx.abort(party.clients[1]));
    scene.sim.settle();
    scene.sim.with(scene.publisher, |_, cx| {
        let mut buf = cx.alloc(32).unwrap();
        buf.copy_from_slice(&body(51, 32));
        cx.publish_buf(topic, buf).unwrap();
    });
    scene.sim.settle();
    assert_eq!(scene.take_seen(0), published(1..52));
}

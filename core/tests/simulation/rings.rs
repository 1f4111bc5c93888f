//! An endpoint's large rings go to the connections that stream.

use std::time::Duration;

use sidelane::testing::{Node, Probe, Simulation};
use sidelane::{Config, ConnId};

use crate::ADDRESS;

const TICK: Duration = Duration::from_millis(100);
const MIB: u64 = 1 << 20;

struct Scene {
    sim: Simulation,
    sender: Node<Probe>,
    receiver: Node<Probe>,
    conns: Vec<ConnId>,
    /// The number of the next message, and of the next to arrive.
    sent: u64,
    received: u64,
}

impl Scene {
    fn new(receiver_settings: &str) -> Self {
        let mut sim = Simulation::new().unwrap();
        let [sender, receiver] = ["", receiver_settings].map(|settings| {
            let config: Config = format!("pool.size = '2MiB'\n{settings}").parse().unwrap();
            sim.start(&config, |_| Probe::default()).unwrap()
        });
        sim.listen(receiver, ADDRESS).unwrap();
        let conns = Vec::from_iter((0..10).map(|_| sim.connect(sender, ADDRESS).unwrap()));
        Self { sim, sender, receiver, conns, sent: 0, received: 0 }
    }

    /// The places among its connections of those with more than 1 MiB of room.
    fn large(&self) -> Vec<usize> {
        let snapshot = self.sim.stats(self.sender).snapshot();
        let is_large = |place: &usize| {
            let mut all = snapshot.workers[0].connections.iter();
            all.any(|conn| {
                format!("#{}", conn.id) == self.conns[*place].to_string() && conn.credits > MIB
            })
        };
        (0..self.conns.len()).filter(is_large).collect()
    }

    /// Sends numbered messages of changing lengths until there is no room.
    fn fill(&mut self, place: usize) {
        let (conn, sent) = (self.conns[place], &mut self.sent);
        self.sim.with(self.sender, |_, cx| {
            while cx.send(conn, &sent.to_le_bytes().repeat(100 + *sent as usize % 150)).is_ok() {
                *sent += 1;
            }
        });
    }

    fn deliver(&mut self) {
        self.sim.settle();
        for message in self.sim.handler(self.receiver).messages.drain(..) {
            assert!(
                message == self.received.to_le_bytes().repeat(100 + self.received as usize % 150)
            );
            self.received += 1;
        }
        assert_eq!(self.received, self.sent);
    }

    /// Streams on these for so many ticks.
    fn stream(&mut self, places: &[usize], ticks: usize) {
        for _ in 0..ticks {
            for place in places.repeat(2) {
                self.fill(place);
                self.deliver();
            }
            self.sim.advance(TICK);
        }
    }
}

#[test]
fn a_late_connection_that_streams_takes_the_place_of_a_quiet_one() {
    for settings in ["", "shm.copy_received = true"] {
        let mut scene = Scene::new(settings);
        scene.sim.advance(100 * TICK);
        assert_eq!(scene.large(), [0, 1, 2, 3, 4, 5, 6, 7]);
        scene.stream(&[3, 9], 8);
        assert_eq!(scene.large(), [3, 9]);
        scene.stream(&[0], 5);
        assert_eq!(scene.large(), [0, 3, 9]);
    }
}

#[test]
fn no_more_than_eight_are_large_however_many_stream() {
    let mut scene = Scene::new("");
    scene.stream(&Vec::from_iter(0..10), 4);
    assert_eq!(scene.large().len(), 8);
}

#[test]
fn a_frozen_peer_earns_no_large_ring() {
    let mut scene = Scene::new("");
    scene.sim.stall(scene.receiver);
    for _ in 0..10 {
        scene.fill(9);
        scene.sim.advance(TICK);
    }
    scene.sim.resume(scene.receiver);
    scene.deliver();
    assert_eq!(scene.large(), [0, 1, 2, 3, 4, 5, 6, 7]);
}

#[test]
fn nothing_that_an_earlier_lap_has_left_passes_for_a_frame() {
    const RING: u64 = 16 << 10;
    let mut sim = Simulation::new().unwrap();
    let config: Config = format!("pool.size = '2MiB'\nconnection.ring = {RING}").parse().unwrap();
    let [sender, receiver] = [(); 2].map(|()| sim.start(&config, |_| Probe::default()).unwrap());
    sim.listen(receiver, ADDRESS).unwrap();
    let (conn, mut position, mut sent) = (sim.connect(sender, ADDRESS).unwrap(), 0, 0);
    for likeness in [u64::MAX, u64::MAX << 32 | 1, 1, 312 << 40 | 1 << 39 | 1] {
        for _ in 0..200 {
            // Each frame takes 320 bytes, so a lap later the words fall within these bodies.
            let words = (1..40).map(|word| likeness ^ (position + RING + 8 * word));
            let body = Vec::from_iter(words.flat_map(u64::to_le_bytes));
            sim.with(sender, |_, cx| cx.send(conn, &body)).unwrap();
            sim.settle();
            (position, sent) = (position + 320, sent + 1);
            assert_eq!(sim.stats(receiver).snapshot().workers[0].traffic.messages_received, sent);
        }
    }
}

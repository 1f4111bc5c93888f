//! What forwarding does to the account, where that needs an exact order of events.

use std::time::Duration;

use sidelane::handle::{Connection, Handle};
use sidelane::testing::{Node, Probe, Simulation};

use crate::{ADDRESS, config};

const KIB: usize = 1 << 10;
const SECOND: Duration = Duration::from_secs(1);

/// A stage with a pool of 4 MiB, between an origin with a far larger one and a sink.
struct Chain {
    sim: Simulation,
    stage: (Node<Handle>, Handle),
    origin: Node<Probe>,
    sink: Node<Probe>,
    upstream: Connection,
    downstream: Connection,
}

impl Chain {
    fn new(settings: &str) -> Self {
        let mut sim = Simulation::new().unwrap();
        let stage = sim.start_handle(&config(settings)).unwrap();
        let acceptor = stage.1.listen(ADDRESS).unwrap();
        let [(origin, upstream), (sink, downstream)] = [(); 2].map(|()| {
            let large = "pool.size = '64MiB'".parse().unwrap();
            let peer = sim.start(&large, |_| Probe::default()).unwrap();
            sim.connect(peer, ADDRESS).unwrap();
            (peer, sim.block_on(SECOND, acceptor.accept()).unwrap().unwrap())
        });
        sim.settle();
        Self { sim, stage, origin, sink, upstream, downstream }
    }

    fn receive(&mut self, len: usize) -> sidelane::KeptMessage {
        let body = vec![7; len];
        self.sim.with(self.origin, |probe, cx| cx.send(probe.connections[0], &body)).unwrap();
        self.sim.block_on(SECOND, self.upstream.recv()).unwrap().unwrap().unwrap()
    }

    fn used(&mut self) -> usize {
        self.sim.settle();
        self.sim.stats(self.stage.0).snapshot().workers[0].pool_used_bytes as usize
    }
}

#[test]
fn the_copies_that_stay_with_kept_messages_take_one_allowance_at_most() {
    let (mut chain, len) = (Chain::new(""), 256 * KIB);
    let mut kept = Vec::new();
    for count in 1..=32 {
        kept.push(chain.receive(len));
        chain.sim.block_on(SECOND, chain.downstream.send_buf(&kept[count - 1])).unwrap().unwrap();
        assert_eq!(chain.used(), len * count.min(5));
    }
    assert_eq!(chain.sim.handler(chain.sink).messages, vec![vec![7; len]; 32]);
    kept.clear();
    assert_eq!(chain.used(), 0);
}

#[test]
fn a_message_in_the_pool_passes_sends_that_wait_for_its_room() {
    let (mut chain, len) = (Chain::new("shm.copy_received = true"), 2500 * KIB);
    let (message, downstream) = (chain.receive(len), chain.downstream.clone());
    let copy =
        chain.sim.spawner(chain.stage.0).spawn(async move { downstream.send(&vec![8; len]).await });
    chain.sim.advance(SECOND);
    assert!(copy.take().is_none());
    chain.sim.block_on(SECOND, chain.downstream.send_buf(message)).unwrap().unwrap();
    chain.sim.advance(SECOND);
    assert!(chain.sim.handler(chain.sink).messages == [vec![7; len], vec![8; len]]);
}

#[test]
fn a_copy_waits_for_room_and_holds_its_origin_meanwhile() {
    let (mut chain, len) = (Chain::new(""), 1024 * KIB);
    let all = chain.sim.block_on(SECOND, chain.stage.1.alloc(4096 * KIB)).unwrap().unwrap();
    let (message, downstream) = (chain.receive(len), chain.downstream.clone());
    chain.sim.spawner(chain.stage.0).spawn(async move { downstream.send_buf(message).await });
    let lent = |chain: &mut Chain| {
        chain.sim.advance(SECOND);
        chain.sim.stats(chain.origin).snapshot().workers[0].pool_connection_bytes as usize
    };
    assert_eq!(lent(&mut chain), len);
    drop(all);
    assert_eq!(lent(&mut chain), 0);
    assert!(chain.sim.handler(chain.sink).messages == [vec![7; len]]);
}

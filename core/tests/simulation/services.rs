use std::rc::Rc;
use std::time::Duration;

use sidelane::testing::{Probe, Simulation};
use sidelane::{CloseReason, ConnectOptions, Context, Error, Event, Handler};

use crate::{ADDRESS, config, pair};

const SECOND: Duration = Duration::from_secs(1);

/// Sends its peers the time each second, and holds on to what is refused.
#[derive(Default)]
struct Ticker {
    ticks: u8,
    unsent: Vec<u8>,
    has_stopped: bool,
    _not_send: Rc<()>,
}

impl Ticker {
    fn send(&mut self, cx: &mut Context<'_>) {
        let conn = cx.connections().next();
        self.unsent.retain(|tick| conn.is_none_or(|conn| cx.send(conn, &[*tick]).is_err()));
    }
}

impl Handler for Ticker {
    fn start(&mut self, cx: &mut Context<'_>) -> sidelane::Result<()> {
        cx.set_timer(SECOND, 0);
        cx.listen("rdma://*:7471").map(drop)
    }

    fn event(&mut self, cx: &mut Context<'_>, event: Event<'_>) {
        match event {
            Event::Request(request) => drop(cx.accept(request)),
            Event::Writable { .. } => self.send(cx),
            Event::Message(_) => cx.stop(),
            _ => {}
        }
    }

    fn timer(&mut self, cx: &mut Context<'_>, _: u64) {
        self.ticks += 1;
        self.unsent.push(self.ticks);
        self.send(cx);
        cx.set_timer(SECOND, 0);
    }

    fn stop(&mut self, _: &mut Context<'_>) {
        self.has_stopped = true;
    }
}

#[test]
fn a_real_handler_meets_time_a_full_peer_and_its_own_stop() {
    let mut sim = Simulation::new().unwrap();
    let ticker = sim.start(&config("workers.cores = 999"), |_| Ticker::default()).unwrap();
    let peer = sim.start(&config(""), |_| Probe::default()).unwrap();
    let conn = sim.connect(peer, "rdma://feed.example:7471").unwrap();
    sim.advance(3 * SECOND - Duration::from_nanos(1));
    assert_eq!(sim.handler(peer).messages, [[1], [2]]);
    sim.fill(peer);
    sim.advance(2 * SECOND);
    assert_eq!(sim.handler(ticker).unsent, [3, 4]);
    sim.resume(peer);
    sim.settle();
    assert_eq!(sim.handler(peer).messages, [[1], [2], [3], [4]]);

    sim.with(peer, |_, cx| cx.send(conn, b"stop")).unwrap();
    sim.settle();
    assert!(sim.handler(ticker).has_stopped && !sim.is_running(ticker));
    assert_eq!(sim.handler(peer).closes, [(conn, CloseReason::PeerClosed)]);
}

#[test]
fn a_full_peer_refuses_every_size_from_the_first_message_on() {
    let (mut sim, server, client, conn) = pair("");
    sim.fill(server);
    for len in [0, 100, 100_000] {
        assert_eq!(sim.with(client, |_, cx| cx.send(conn, &vec![0; len])), Err(Error::Full));
    }
}

#[test]
fn the_timeouts_of_the_configuration_go_by_the_clock() {
    let (mut sim, server, client, conn) = pair("");
    sim.stall(server);
    sim.with(client, |_, cx| cx.close(conn));
    let unanswered = sim.connect(client, ADDRESS).unwrap();
    sim.advance(4 * SECOND);
    assert!(sim.handler(client).closes.is_empty());
    sim.advance(2 * SECOND);
    let closes = &sim.handler(client).closes;
    assert!(
        matches!(closes[..], [(first, CloseReason::Unavailable(_)), (second, CloseReason::TimedOut(_))]
        if (first, second) == (unanswered, conn)),
        "{closes:?}"
    );
}

#[test]
fn a_client_reconnects_to_a_killed_servers_successor() {
    let (mut sim, server, client, _) = pair("");
    sim.with(client, |_, cx| cx.connect_with(ADDRESS, &ConnectOptions::new().reconnect())).unwrap();
    sim.settle();
    sim.kill(server);
    sim.advance(60 * SECOND);
    let closes = &sim.handler(client).closes;
    assert!(matches!(closes[..], [(_, CloseReason::PeerLost(_)), (_, CloseReason::PeerLost(_))]));
    let successor = sim.start(&config(""), |_| Probe::default()).unwrap();
    sim.listen(successor, ADDRESS).unwrap();
    sim.advance(SECOND);
    assert_eq!(sim.handler(successor).connections.len(), 1);
}

#[test]
fn several_workers_share_a_listener_and_drain_together() {
    let mut sim = Simulation::new().unwrap();
    let service = sim.start(&config("workers.count = 3"), |_| Probe::default()).unwrap();
    let client = sim.start(&config(""), |_| Probe::default()).unwrap();
    let address = sim.listen(service, "rdma://10.0.0.7:0").unwrap().address().to_string();
    (0..3).for_each(|_| _ = sim.connect(client, &address).unwrap());
    assert_eq!([0, 1, 2].map(|at| sim.handler(service.worker(at)).connections.len()), [1; 3]);
    let elsewhere = sim.connect(client, address.replace(".7", ".8")).unwrap();
    assert_eq!(sim.handler(client).closes, [(elsewhere, CloseReason::NoListener)]);
    sim.drain(service, 10 * SECOND);
    sim.advance(11 * SECOND);
    assert!(!sim.is_running(service) && sim.handler(client).closes.len() == 4);
}

//! Replacing a server under load.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::SeqCst};
use std::time::Duration;

use sidelane::{
    ConnectOptions, Context, Endpoint, Event, Handler, ListenOptions, PerConnection, Runtime,
};

use crate::harness::*;

tests! {
    ALL: row_56_upgrades_with_hand_offs_leave_no_call_in_doubt,
        row_57_a_drain_ends_with_its_own_work;
}

/// Worker 0 is slow, and hands each client to worker 1.
struct Server {
    drains_heard: Arc<AtomicUsize>,
}

impl Handler for Server {
    fn event(&mut self, cx: &mut Context<'_>, event: Event<'_>) {
        match event {
            Event::Request(request) if cx.worker() == 0 => {
                std::thread::sleep(Duration::from_millis(15));
                cx.hand_off(request, 1).unwrap();
            }
            Event::Request(request) => drop(cx.accept(request)),
            Event::Call { responder, body, .. } => cx.respond(responder, &body).unwrap(),
            Event::DrainBegun { .. } => _ = self.drains_heard.fetch_add(1, SeqCst),
            _ => {}
        }
    }
}

#[derive(Default)]
struct Lane {
    open_calls: usize,
    calls_left: usize,
}

/// Keeps four calls open on each connection. It leaves a server that drains, and now and then one
/// that does not, so that some are always connecting.
fn load(address: &str, is_over: &AtomicBool, answered: &AtomicUsize) {
    let (mut client, mut lanes) = (Node::new("").endpoint, PerConnection::<Lane>::new());
    let dial = |client: &mut Endpoint| {
        _ = client.connect_with(address, &ConnectOptions::new().reconnect()).unwrap()
    };
    (0..4).for_each(|_| dial(&mut client));
    while !is_over.load(SeqCst) {
        client.wait(Some(Duration::from_millis(10)));
        client.poll(|client, event| {
            let conn = match event {
                Event::Connected { conn, .. } => {
                    (lanes.insert(conn, Lane { open_calls: 0, calls_left: 200 }), conn).1
                }
                Event::Draining { conn, .. } => {
                    (lanes.get_mut(conn).unwrap().calls_left = 0, conn).1
                }
                Event::Response { call, result, .. } => {
                    result.unwrap();
                    answered.fetch_add(1, SeqCst);
                    (lanes.get_mut(call.conn()).unwrap().open_calls -= 1, call.conn()).1
                }
                Event::Closed { successor: None, .. } => return dial(client),
                _ => return,
            };
            let lane = lanes.get_mut(conn).unwrap();
            while lane.open_calls < 4 && lane.calls_left > 0 {
                client.call(conn, 0, b"work", DEADLINE, 0).unwrap();
                (lane.open_calls, lane.calls_left) = (lane.open_calls + 1, lane.calls_left - 1);
            }
            if lane.open_calls == 0 {
                client.close(conn);
            }
        });
    }
}

fn row_56_upgrades_with_hand_offs_leave_no_call_in_doubt(net: &Net) {
    let (address, drains_heard) = (net.vacant_address(), Arc::new(AtomicUsize::new(0)));
    let start = || {
        let drains_heard = drains_heard.clone();
        let settings = config("workers.count=2 workers.pinning=off pool.size=1MiB");
        Runtime::start(&settings, move |_| Server { drains_heard: drains_heard.clone() }).unwrap()
    };
    let (is_over, answered) = (Arc::new(AtomicBool::new(false)), Arc::new(AtomicUsize::new(0)));
    let upgrades = if net.is_rdma() { repeats(10, 100) } else { 100 };
    let mut server = start();
    server.listen(&address).unwrap();
    let shared = (address.clone(), is_over.clone(), answered.clone());
    let client = std::thread::spawn(move || load(&shared.0, &shared.1, &shared.2));
    for _ in 0..upgrades {
        let (successor, before) = (start(), answered.load(SeqCst));
        eventually("it serves", || answered.load(SeqCst) > before + 20 || client.is_finished());
        let old = std::mem::replace(&mut server, successor);
        // With no deadline in reach, so a client that was never told would keep it for ever.
        let drained = std::thread::spawn(|| old.drain(100 * DEADLINE).unwrap());
        server.listen_with(&address, &ListenOptions::new().wait_for_address(DEADLINE)).unwrap();
        eventually("the drain ends", || drained.is_finished());
    }
    is_over.store(true, SeqCst);
    client.join().unwrap();
    assert_eq!(drains_heard.load(SeqCst), 2 * upgrades);
}

fn row_57_a_drain_ends_with_its_own_work(net: &Net) {
    let (mut node, conn, mut upstream) = net.pair("", |upstream| {
        let conn = upstream.admit();
        let (responder, ..) = upstream.next_call();
        wait_for!(upstream, Seen::Draining(_) => ());
        hear();
        upstream.respond(responder, b"late").unwrap();
        assert!(upstream.closed(conn).is_graceful());
    });
    node.call(conn, 0, b"", DEADLINE, 0).unwrap();
    node.drain(100 * DEADLINE);
    node.linger(Duration::from_millis(500));
    assert!(node.seen.is_empty(), "{:?}", node.seen);
    upstream.say("answer");
    assert_eq!(node.response().1.unwrap(), b"late");
    wait_for!(node, Seen::Other(Event::Drained) => ());
    upstream.finish();
}

//! What a handler can know of its callers' deadlines.

use std::time::{Duration, Instant};

use sidelane::testing::{Node, Probe, Simulation};
use sidelane::{ConnId, Context, Event, Handler, Responder};

use crate::{ADDRESS, config};

const SECOND: Duration = Duration::from_secs(1);

/// Notes each call's method, its deadline and whether it is expired.
#[derive(Default)]
struct Server {
    calls: Vec<(u32, Option<Instant>, bool)>,
    responders: Vec<Responder>,
    /// It takes one call at a time, as if each were much work.
    is_slow: bool,
}

impl Handler for Server {
    fn event(&mut self, cx: &mut Context<'_>, event: Event<'_>) {
        match event {
            Event::Request(request) => drop(cx.accept(request)),
            Event::Call { responder, method, .. } => {
                self.calls.push((method, cx.deadline(responder), cx.is_expired(responder)));
                self.responders.push(responder);
                if self.is_slow {
                    cx.pause(responder.conn());
                }
            }
            _ => {}
        }
    }
}

fn start(settings: &str) -> (Simulation, Node<Server>, Node<Probe>, ConnId) {
    let mut sim = Simulation::new().unwrap();
    let server = sim.start(&config(settings), |_| Server::default()).unwrap();
    let client = sim.start(&config(settings), |_| Probe::default()).unwrap();
    sim.listen(server, ADDRESS).unwrap();
    let conn = sim.connect(client, ADDRESS).unwrap();
    (sim, server, client, conn)
}

fn expired(sim: &mut Simulation, server: Node<Server>) -> Vec<u32> {
    sim.handler(server).calls.iter().filter(|call| call.2).map(|call| call.0).collect()
}

#[test]
fn a_deadline_is_never_early_and_is_known_only_where_it_can_be() {
    let (mut sim, server, client, conn) = start("");
    sim.with(client, |_, cx| {
        cx.stream(conn, 0, b"", SECOND, 0).unwrap();
        cx.call(conn, 1, b"", SECOND, 1).unwrap();
        cx.call(conn, 2, b"", Duration::MAX, 2).unwrap();
    });
    sim.settle();
    let due = sim.now() + SECOND;
    let is_right =
        |at: Option<Instant>| at.is_some_and(|at| (due..due + SECOND / 1000).contains(&at));
    let [(_, streamed, false), (_, plain, false), (_, None, false)] = sim.handler(server).calls[..]
    else {
        panic!("{:?}", sim.handler(server).calls)
    };
    assert!(is_right(streamed) && is_right(plain));
    sim.advance(SECOND / 2);
    let later = sim.with(server, |server, cx| [0, 1].map(|at| cx.deadline(server.responders[at])));
    assert_eq!(later, [streamed, None]);
}

#[test]
fn a_stalled_server_finds_the_cancels_behind_its_old_calls() {
    for settings in ["", "shm.copy_received = true"] {
        let (mut sim, server, client, conn) = start(settings);
        sim.stall(server);
        sim.with(client, |_, cx| {
            cx.call(conn, 0, b"", SECOND, 0).unwrap();
            cx.send(conn, &[0; 16]).unwrap();
            cx.call(conn, 1, b"", 9 * SECOND, 1).unwrap();
            cx.call(conn, 2, &[0; 9000], SECOND, 2).unwrap();
            cx.stream(conn, 3, b"", SECOND, 3).unwrap();
            let cancelled = cx.call(conn, 4, b"", Duration::MAX, 4).unwrap();
            cx.cancel(cancelled);
        });
        sim.advance(2 * SECOND);
        sim.with(client, |_, cx| cx.call(conn, 5, b"", SECOND, 5)).unwrap();
        sim.resume(server);
        sim.settle();
        assert_eq!(
            (sim.handler(server).calls.len(), expired(&mut sim, server)),
            (6, vec![0, 2, 3, 4])
        );
    }
}

#[test]
fn a_slow_server_spends_at_most_one_timeout_on_calls_that_nobody_cancels() {
    let (mut sim, server, client, conn) = start("");
    sim.handler(server).is_slow = true;
    sim.with(client, |_, cx| (0..8).for_each(|n| _ = cx.call(conn, n, b"", SECOND, 0).unwrap()));
    sim.stall(client);
    for _ in 0..8 {
        sim.advance(SECOND * 3 / 10);
        sim.with(server, |server, cx| cx.resume(server.responders[0].conn()));
    }
    assert_eq!(expired(&mut sim, server), [4, 5, 6, 7]);
}

#[test]
fn the_calls_of_a_caller_that_has_died_are_expired() {
    let (mut sim, server, client, conn) = start("");
    sim.stall(server);
    sim.with(client, |_, cx| cx.call(conn, 7, b"", Duration::MAX, 0)).unwrap();
    sim.kill(client);
    sim.settle();
    sim.resume(server);
    sim.settle();
    assert_eq!(expired(&mut sim, server), [7]);
}

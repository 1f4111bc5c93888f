//! A handle's own drain.

use sidelane::testing::Probe;
use sidelane::{Cause, CloseReason, Error};

use super::*;

/// With `timeouts.close` of 5 s, no more calls are taken from 15 s on.
const WITHIN: Duration = Duration::from_secs(20);

#[test]
fn with_no_client_it_ends_at_once_and_so_does_accepting() {
    let mut sim = Simulation::new().unwrap();
    let (server, accepting) = Party::serve(&mut sim, "idle");
    assert!(sim.block_on(SECOND, server.handle.draining()).is_err());
    assert_eq!(server.drain(&mut sim, HOUR).take(), Some(Ok(())));
    assert_eq!(accepting.take(), Some(Error::Closed));
    assert_eq!(sim.block_on(Duration::ZERO, server.handle.draining()), Ok(Ok(())));
}

#[test]
fn a_client_that_never_leaves_has_no_call_in_doubt() {
    let mut sim = Simulation::new().unwrap();
    let ((server, _), client) = (Party::serve(&mut sim, "done"), Party::start(&mut sim));
    let connection = client.connect(&mut sim, &ConnectOptions::new());
    let (changes, drained) = (connection.changes(), server.drain(&mut sim, WITHIN));
    let calls = Vec::from_iter((0..100).map(|_| {
        sim.advance(SECOND / 4);
        client.call(&mut sim, &connection, 2, HOUR)
    }));
    let mut outcomes = Vec::from_iter(calls.iter().map(|call| call.take().unwrap()));
    outcomes.dedup();
    let closed = Cause::Closed(CloseReason::PeerClosed.into());
    let refusals = [Cause::Draining, closed].map(|cause| Err(CallError::NeverSent(cause)));
    assert_eq!(outcomes, [&[Ok("done".to_owned())][..], &refusals].concat());
    assert_eq!(drained.take(), Some(Ok(())));
    assert_eq!(seen(&mut sim, &changes), ["open", "draining", "closed", "end"]);
}

#[test]
fn calls_that_were_never_taken_or_that_cross_the_close_were_never_sent() {
    let mut sim = Simulation::new().unwrap();
    let (server, client) =
        (Party::start(&mut sim), sim.start(&config(""), |_| Probe::default()).unwrap());
    let acceptor = server.handle.listen(ADDRESS).unwrap();
    let accepted = sim.spawner(server.node).spawn(async move { acceptor.accept().await.unwrap() });
    let conn = sim.connect(client, ADDRESS).unwrap();
    let call =
        |sim: &mut Simulation, token| sim.with(client, |_, cx| cx.call(conn, 0, b"", HOUR, token));
    (0..2).for_each(|token| _ = call(&mut sim, token).unwrap());
    sim.settle();
    let served = accepted.take().unwrap();
    let taken = next_call(&mut sim, &served);
    let drained = server.drain(&mut sim, WITHIN);
    sim.stall(client);
    sim.advance(16 * SECOND);
    sim.block_on(SECOND, taken.respond(b"")).unwrap().unwrap();
    sim.advance(SECOND);

    // The server has closed, and the client has yet to hear.
    call(&mut sim, 2).unwrap();
    sim.resume(client);
    sim.advance(SECOND);
    let closed = Cause::Closed(CloseReason::PeerClosed.into());
    let expected = [
        (1, Err(CallError::NeverSent(Cause::Draining))),
        (0, Ok(Vec::new())),
        (2, Err(CallError::NeverSent(closed))),
    ];
    assert_eq!(sim.handler(client).responses, expected);
    assert!(sim.block_on(SECOND, served.next_call()).unwrap().unwrap().is_none());
    assert_eq!(drained.take(), Some(Ok(())));
}

#[test]
fn a_call_that_outlasts_it_is_cut_off_and_that_is_reported() {
    let mut sim = Simulation::new().unwrap();
    let ((server, _), client) = (Party::serve(&mut sim, "late"), Party::start(&mut sim));
    let connection = client.connect(&mut sim, &ConnectOptions::new());
    let call = client.call(&mut sim, &connection, 60, HOUR);
    let drained = server.drain(&mut sim, WITHIN);
    sim.advance(WITHIN + SECOND);
    assert!(matches!(call.take(), Some(Err(CallError::OutcomeUnknown(Cause::Closed(_))))));
    assert!(drained.take().unwrap().unwrap_err().to_string().contains("reached its deadline"));
}

#[test]
fn an_upstream_connection_stays_for_as_long_as_a_call_is_being_served() {
    let mut sim = Simulation::new().unwrap();
    let ([server, client], [served, dialled]) = pair(&mut sim, &ConnectOptions::new());
    let upstream = sim.start(&config(""), |_| Probe::default()).unwrap();
    sim.listen(upstream, "shm://upstream").unwrap();
    let onward = sim.block_on(SECOND, server.handle.connect("shm://upstream")).unwrap().unwrap();
    let asked = client.call(&mut sim, &dialled, 0, HOUR);
    let (call, drained) = (next_call(&mut sim, &served), server.drain(&mut sim, WITHIN));
    sim.advance(17 * SECOND);
    sim.block_on(SECOND, onward.send(b"still needed")).unwrap().unwrap();
    sim.block_on(SECOND, call.respond(b"done")).unwrap().unwrap();
    sim.advance(SECOND);
    assert_eq!((asked.take(), drained.take()), (Some(Ok("done".to_owned())), Some(Ok(()))));
    assert_eq!(sim.handler(upstream).messages, [b"still needed"]);
    assert_eq!(sim.handler(upstream).closes[0].1, CloseReason::PeerClosed);
}

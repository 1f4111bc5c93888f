//! A connection that outlives its server.

use sidelane::testing::Probe;
use sidelane::{Cause, CloseReason, Context, Error, Event, Handler, Hello, Rights, Window};

use super::*;

fn reconnect() -> ConnectOptions {
    ConnectOptions::new().reconnect()
}

#[test]
fn calls_wait_for_the_next_server_within_their_deadlines_and_none_is_sent_twice() {
    let mut sim = Simulation::new().unwrap();
    let ((first, _), client) = (Party::serve(&mut sim, "first"), Party::start(&mut sim));
    let connection = client.connect(&mut sim, &reconnect());
    let (changes, first_id) = (connection.changes(), connection.id());
    let cut_short = client.call(&mut sim, &connection, 60, HOUR);
    sim.kill(first.node);
    sim.advance(SECOND);
    assert!(matches!(cut_short.take(), Some(Err(CallError::OutcomeUnknown(Cause::Closed(_))))));
    assert!(matches!(
        connection.status(),
        Status::Reconnecting { reason: CloseReason::PeerLost(_), .. }
    ));

    // More than an endpoint takes before its connection is open.
    let patient = Vec::from_iter((0..40).map(|_| client.call(&mut sim, &connection, 0, HOUR)));
    let hasty = client.call(&mut sim, &connection, 0, 5 * SECOND);
    sim.advance(6 * SECOND);
    assert_eq!(hasty.take(), Some(Err(CallError::NeverSent(Cause::TimedOut))));

    let (second, _) = Party::serve(&mut sim, "second");
    sim.advance(2 * SECOND);
    patient.iter().for_each(|call| assert_eq!(call.take(), Some(Ok("second".to_owned()))));
    assert_eq!(second.handle.stats().snapshot().workers[0].traffic.messages_received, 40);
    assert_ne!(connection.id(), first_id);
    drop(connection);
    assert_eq!(seen(&mut sim, &changes), ["open", "reconnecting", "open", "closed", "end"]);
}

#[test]
fn a_slow_call_on_a_draining_server_is_answered_and_holds_up_no_new_one() {
    let mut sim = Simulation::new().unwrap();
    let ((old, _), client) = (Party::serve(&mut sim, "old"), Party::start(&mut sim));
    let connection = client.connect(&mut sim, &reconnect());
    let watchers = [(); 2].map(|()| connection.changes());
    let slow = client.call(&mut sim, &connection, 60, HOUR);
    let drained = old.drain(&mut sim, HOUR);
    let meanwhile = client.call(&mut sim, &connection, 0, HOUR);
    let _new = Party::serve(&mut sim, "new");
    sim.advance(2 * SECOND);
    assert_eq!((meanwhile.take(), slow.take()), (Some(Ok("new".to_owned())), None));
    assert_eq!(drained.take(), None);

    sim.advance(59 * SECOND);
    assert_eq!((slow.take(), drained.take()), (Some(Ok("old".to_owned())), Some(Ok(()))));
    for changes in &watchers {
        assert_eq!(seen(&mut sim, changes), ["open", "draining", "open"]);
    }
}

#[test]
fn a_client_stays_until_it_has_answered_the_draining_servers_calls() {
    let mut sim = Simulation::new().unwrap();
    let ([server, _client], [served, dialled]) = pair(&mut sim, &reconnect());
    let asked = server.call(&mut sim, &served, 0, HOUR);
    let drained = server.drain(&mut sim, HOUR);
    sim.advance(10 * SECOND);
    let call = next_call(&mut sim, &dialled);
    sim.block_on(SECOND, call.respond(b"here")).unwrap().unwrap();
    sim.advance(SECOND);
    assert_eq!((asked.take(), drained.take()), (Some(Ok("here".to_owned())), Some(Ok(()))));
}

#[test]
fn messages_of_one_server_come_before_the_nexts_and_sends_wait() {
    let mut sim = Simulation::new().unwrap();
    let ([server, client], [served, dialled]) = pair(&mut sim, &reconnect());
    // Enough to pause the connection, so that the loss lies behind them.
    let sending = sim.spawner(server.node).spawn(async move {
        for n in 0..300u32 {
            served.send(&n.to_le_bytes()).await.unwrap();
        }
        served
    });
    sim.settle();
    let _served = sending.take().unwrap();
    sim.kill(server.node);
    sim.advance(SECOND);
    let sender = dialled.clone();
    let sent = sim.spawner(client.node).spawn(async move { sender.send(b"again").await });
    for n in 0..300u32 {
        let message = sim.block_on(SECOND, dialled.recv()).unwrap().unwrap().unwrap();
        assert_eq!(message[..], n.to_le_bytes());
    }
    assert_eq!(sent.take(), None);

    let next = sim.start(&config(""), |_| Probe::default()).unwrap();
    sim.listen(next, ADDRESS).unwrap();
    sim.advance(2 * SECOND);
    assert_eq!(sent.take(), Some(Ok(())));
    assert_eq!(sim.handler(next).messages, [b"again"]);
    sim.with(next, |probe, cx| cx.send(probe.connections[0], b"new")).unwrap();
    assert_eq!(&sim.block_on(SECOND, dialled.recv()).unwrap().unwrap().unwrap()[..], b"new");
}

#[test]
fn a_close_an_abort_or_a_drop_ends_the_search_for_a_server() {
    for (way, expected) in [
        ("close", CloseReason::Local),
        ("abort", CloseReason::Aborted),
        ("drop", CloseReason::Local),
    ] {
        let mut sim = Simulation::new().unwrap();
        let ((server, _), client) = (Party::serve(&mut sim, "gone"), Party::start(&mut sim));
        let connection = client.connect(&mut sim, &reconnect());
        sim.kill(server.node);
        sim.advance(SECOND);
        let changes = connection.changes();
        let waiting = (way != "drop").then(|| client.call(&mut sim, &connection, 0, HOUR));
        match way {
            "close" => sim.block_on(SECOND, connection.close()).unwrap().unwrap(),
            "abort" => connection.abort(),
            _ => drop(connection),
        }
        let next = sim.start(&config(""), |_| Probe::default()).unwrap();
        sim.listen(next, ADDRESS).unwrap();
        sim.advance(10 * SECOND);
        assert_eq!(sim.handler(next).connections, [], "{way}");
        assert_eq!(seen(&mut sim, &changes), ["reconnecting", "closed", "end"]);
        if let Some(call) = waiting {
            assert_eq!(
                call.take(),
                Some(Err(CallError::NeverSent(Cause::Closed(expected.into()))))
            );
        }
    }
}

#[test]
fn a_server_that_rejects_the_client_ends_the_connection() {
    struct Rejecting;
    impl Handler for Rejecting {
        fn event(&mut self, _: &mut Context<'_>, event: Event<'_>) {
            if let Event::Request(request) = event {
                request.reject(403, b"").unwrap();
            }
        }
    }

    let mut sim = Simulation::new().unwrap();
    let ((server, _), client) = (Party::serve(&mut sim, "gone"), Party::start(&mut sim));
    let connection = client.connect(&mut sim, &reconnect());
    sim.kill(server.node);
    sim.advance(SECOND);
    let waiting = client.call(&mut sim, &connection, 0, HOUR);
    let next = sim.start(&config(""), |_| Rejecting).unwrap();
    sim.listen(next, ADDRESS).unwrap();
    sim.advance(2 * SECOND);
    let rejected = Box::new(CloseReason::Rejected { code: 403, data: Vec::new() });
    assert_eq!(waiting.take(), Some(Err(CallError::NeverSent(Cause::Closed(rejected.clone())))));
    let received = sim.block_on(SECOND, connection.recv()).unwrap();
    assert_eq!(received.unwrap_err(), Error::Disconnected(rejected));
}

#[test]
fn a_window_lasts_as_long_as_its_server() {
    let (mut sim, mut earlier) = (Simulation::new().unwrap(), None);
    let client = Party::start(&mut sim);
    let (dialler, options) = (client.handle.clone(), reconnect());
    let dialled = sim
        .spawner(client.node)
        .spawn(async move { dialler.connect_with(ADDRESS, &options).await.unwrap() });
    let mut connection = None;
    for content in [b"one", b"two"] {
        let (server, window) = (Party::start(&mut sim), Window::new(64, Rights::READ).unwrap());
        window.write(0, content).unwrap();
        let acceptor = server.handle.listen(ADDRESS).unwrap();
        let request = sim.block_on(2 * SECOND, acceptor.request()).unwrap().unwrap();
        let _served = server.handle.accept(request, &Hello::new().window(&window)).unwrap();
        sim.settle();
        let connection = connection.get_or_insert_with(|| dialled.take().unwrap());
        let remote = sim.block_on(SECOND, connection.window()).unwrap().unwrap().unwrap();
        assert_eq!(
            sim.block_on(SECOND, connection.read(&remote, 0, 3)).unwrap().unwrap()[..],
            *content
        );
        if let Some(stale) = earlier.replace(remote) {
            let refused = sim.block_on(SECOND, connection.read(&stale, 0, 3)).unwrap().unwrap_err();
            assert!(refused.to_string().contains("before a reconnect"), "{refused}");
        }
        sim.kill(server.node);
        sim.advance(SECOND);
    }
}

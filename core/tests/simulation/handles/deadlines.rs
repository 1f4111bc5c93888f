//! What a server knows of whether its caller still waits.

use super::*;

/// A task that gives how long the call took to be cancelled.
fn time_to_cancel(sim: &mut Simulation, server: &Party, call: Call) -> Task<Duration> {
    let (clock, start) = (sim.spawner(server.node), sim.now());
    sim.spawner(server.node).spawn(async move {
        call.cancelled().await;
        assert!(call.is_expired());
        clock.now() - start
    })
}

#[test]
fn a_deadline_passes_without_a_word_from_the_caller() {
    let mut sim = Simulation::new().unwrap();
    let ([server, client], [served, dialled]) = pair(&mut sim, &ConnectOptions::new());
    let (_call, sent_at) = (client.call(&mut sim, &dialled, 0, 10 * SECOND), sim.now());
    sim.stall(client.node);
    sim.advance(4 * SECOND);
    let (call, rounding) = (next_call(&mut sim, &served), Duration::from_millis(1));
    assert!(call.deadline().unwrap() - (sent_at + 10 * SECOND) < rounding);
    assert!((6 * SECOND..6 * SECOND + rounding).contains(&call.time_left().unwrap()));
    assert!(!call.is_expired());
    let cancelled = time_to_cancel(&mut sim, &server, call);
    sim.advance(HOUR);
    assert_eq!(cancelled.take().unwrap().as_secs(), 6);
}

#[test]
fn a_call_with_no_deadline_ends_with_its_cancel_or_its_caller() {
    let mut sim = Simulation::new().unwrap();
    let ([server, client], [served, dialled]) = pair(&mut sim, &ConnectOptions::new());
    let _open = client.call(&mut sim, &dialled, 0, Duration::MAX);
    let call = next_call(&mut sim, &served);
    assert_eq!(call.deadline(), None);
    let open = time_to_cancel(&mut sim, &server, call);

    // The wait's end drops the future.
    assert!(sim.block_on(SECOND, dialled.call(0, b"", Duration::MAX)).is_err());
    sim.settle();
    assert!(next_call(&mut sim, &served).is_expired());
    assert_eq!(open.take(), None);

    sim.kill(client.node);
    sim.advance(SECOND);
    assert_eq!(open.take().unwrap().as_secs(), 1);
}

#[test]
fn a_cancel_wakes_a_server_that_waits_for_it() {
    let mut sim = Simulation::new().unwrap();
    let ([server, _client], [served, dialled]) = pair(&mut sim, &ConnectOptions::new());
    let mut calling = Box::pin(dialled.call(0, b"", HOUR));
    assert!(sim.block_on(SECOND, &mut calling).is_err());
    let call = next_call(&mut sim, &served);
    let cancelled = time_to_cancel(&mut sim, &server, call);
    sim.advance(3 * SECOND);
    drop(calling);
    sim.settle();
    assert_eq!(cancelled.take(), Some(3 * SECOND));
}

//! Streamed calls between handles.

use sidelane::handle::CallStream;
use sidelane::{Cause, Error};

use super::*;

/// The output of a future that needs no time.
fn now<T>(sim: &mut Simulation, future: impl Future<Output = T>) -> T {
    sim.block_on(Duration::ZERO, future).unwrap()
}

fn open(sim: &mut Simulation, ends: &[Connection; 2], timeout: Duration) -> (CallStream, Call) {
    let stream = now(sim, ends[1].stream(1, b"open", timeout)).unwrap();
    (stream, next_call(sim, &ends[0]))
}

#[test]
fn items_that_arrived_come_before_the_status() {
    let sim = &mut Simulation::new().unwrap();
    let (_parties, ends) = pair(sim, &ConnectOptions::new());
    let (stream, call) = open(sim, &ends, SECOND);
    assert!(call.is_streamed() && *call == *b"open");
    now(sim, async {
        stream.send(b"up").await.unwrap();
        stream.finish();
        assert_eq!(stream.send(b"late").await, Err(Error::StreamEnded));
        assert_eq!(*call.recv().await.unwrap().unwrap(), *b"up");
        assert!(call.recv().await.unwrap().is_none());
        call.send_with(9, |space| (space[0] = b'!', 1).1).await.unwrap();
        call.respond(b"done").await.unwrap();
        assert_eq!(call.send(b"late").await, Err(Error::StreamEnded));
        assert_eq!(*stream.response().await.unwrap(), *b"done");
        assert_eq!(*stream.recv().await.unwrap().unwrap(), *b"!");
        assert!(stream.recv().await.unwrap().is_none());
    });

    let (stream, call) = open(sim, &ends, SECOND);
    now(sim, call.send(b"last")).unwrap();
    drop(call);
    now(sim, async {
        let failure = stream.response().await.unwrap_err();
        assert!(matches!(failure, CallError::Failed { code: Call::DROPPED, .. }));
        assert_eq!(stream.send(b"").await, Err(failure.clone().into()));
        assert_eq!(*stream.recv().await.unwrap().unwrap(), *b"last");
        assert_eq!(stream.recv().await.unwrap_err(), failure);
    });
}

#[test]
fn a_plain_call_has_no_items() {
    let sim = &mut Simulation::new().unwrap();
    let ([_, client], ends) = pair(sim, &ConnectOptions::new());
    client.call(sim, &ends[1], 0, SECOND);
    let call = next_call(sim, &ends[0]);
    assert!(!call.is_streamed() && now(sim, call.recv()).unwrap().is_none());
    assert!(matches!(now(sim, call.send(b"")), Err(Error::Invalid(_))));
}

#[test]
fn unread_streams_hold_up_nothing_else_and_lose_nothing() {
    for (streams, len) in [(60, 1), (60, 2000), (15, 100_000)] {
        let sim = &mut Simulation::new().unwrap();
        let ([server, client], ends) = pair(sim, &ConnectOptions::new());
        let open_and_flood = |_| {
            let (stream, call) = open(sim, &ends, Duration::MAX);
            sim.spawner(server.node).spawn(async move {
                for n in 0..50 {
                    call.send(&vec![n; len]).await.unwrap();
                }
                call.respond(b"").await.unwrap();
            });
            stream
        };
        let streams = Vec::from_iter((0..streams).map(open_and_flood));
        sim.advance(SECOND);
        assert_eq!(
            server.handle.stats().snapshot().workers[0].pool_connection_bytes,
            streams.len() as u64 * 1024
        );
        assert_eq!(client.handle.stats().snapshot().workers[0].pool_used_bytes, 0);
        let (other, call) = open(sim, &ends, SECOND);
        now(sim, call.respond(&[0; 500_000])).unwrap();
        assert_eq!(now(sim, other.response()).unwrap().len(), 500_000);
        for stream in streams {
            (0..50)
                .for_each(|n| assert!(*now(sim, stream.recv()).unwrap().unwrap() == vec![n; len]));
            assert!(now(sim, stream.recv()).unwrap().is_none());
        }
    }
}

#[test]
fn a_waiting_sender_and_reader_learn_of_each_end() {
    for how in ["drop", "deadline", "frozen", "death", "drain"] {
        let sim = &mut Simulation::new().unwrap();
        let ([server, client], ends) = pair(sim, &ConnectOptions::new());
        let (stream, call) = open(sim, &ends, 10 * SECOND);
        let (call, tasks) = (std::rc::Rc::new(call), sim.spawner(server.node));
        let (reader, mut stream) = (call.clone(), Some(stream));
        let reading = tasks.spawn(async move { reader.recv().await.unwrap_err() });
        let sending = tasks.spawn(async move {
            loop {
                call.send(b"unread").await?;
            }
        });
        sim.settle();
        match how {
            "drop" => stream = None,
            "frozen" => sim.stall(client.node),
            "death" => sim.kill(client.node),
            "drain" => drop(server.drain(sim, SECOND)),
            _ => {}
        }
        sim.advance(if matches!(how, "deadline" | "frozen") { 11 * SECOND } else { 2 * SECOND });
        let sent: sidelane::Result<()> = sending.take().unwrap();
        for error in [reading.take().unwrap(), sent.unwrap_err()] {
            match how {
                "death" | "drain" => {
                    assert!(matches!(error, Error::Disconnected(_)), "{how}: {error}")
                }
                _ => assert_eq!(error, Error::StreamEnded),
            }
        }
        sim.resume(client.node);
        if let Some(stream) = stream {
            assert!(matches!(now(sim, stream.response()), Err(CallError::OutcomeUnknown(_))));
        }
    }
}

#[test]
fn a_stream_waits_for_the_next_server_within_its_deadline() {
    let sim = &mut Simulation::new().unwrap();
    let ([server, client], [_, connection]) = pair(sim, &ConnectOptions::new().reconnect());
    sim.kill(server.node);
    sim.settle();
    let too_soon = sim.block_on(HOUR, connection.stream(0, b"", SECOND)).unwrap();
    assert_eq!(too_soon.unwrap_err(), CallError::NeverSent(Cause::TimedOut));
    let patient = sim.spawner(client.node).spawn(async move {
        connection.stream(0, b"", HOUR).await?.response().await.map(|response| response.to_vec())
    });
    sim.advance(SECOND);
    let _successor = Party::serve(sim, "second");
    sim.advance(10 * SECOND);
    assert_eq!(patient.take(), Some(Ok(b"second".to_vec())));
}

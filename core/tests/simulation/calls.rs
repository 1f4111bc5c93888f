use std::time::Duration;

use sidelane::CallError::{NeverSent, OutcomeUnknown};
use sidelane::{Cause, CloseReason, Error};

use crate::{ADDRESS, pair};

const SECOND: Duration = Duration::from_secs(1);

#[test]
fn each_call_ends_at_its_own_deadline_and_only_once() {
    let (mut sim, server, client, conn) = pair("");
    let timeouts = [3 * SECOND, SECOND, Duration::MAX, Duration::ZERO];
    let calls = [0, 1, 2, 3].map(|at| {
        sim.with(client, |_, cx| cx.call(conn, 0, b"", timeouts[at], at as u64)).unwrap()
    });
    let mut ended_after = |time| {
        sim.advance(time);
        sim.handler(client).responses.drain(..).collect::<Vec<_>>()
    };
    let timed_out = |token| [(token, Err(OutcomeUnknown(Cause::TimedOut)))];
    assert_eq!(ended_after(SECOND - Duration::from_nanos(1)), timed_out(3));
    assert_eq!(ended_after(Duration::from_nanos(1)), timed_out(1));
    assert_eq!(ended_after(3600 * SECOND), timed_out(0));
    assert_eq!(
        calls.map(|call| sim.with(client, |_, cx| cx.cancel(call))),
        [false, false, true, false]
    );

    // Every slot is taken again before the late responses come.
    (4..8).for_each(|token| {
        _ = sim.with(client, |_, cx| cx.call(conn, 0, b"", SECOND, token)).unwrap()
    });
    sim.with(server, |probe, cx| {
        probe.calls.iter().try_for_each(|call| cx.respond(call.0, b"late"))
    })
    .unwrap();
    sim.settle();
    assert_eq!(sim.handler(client).responses, [(2, Err(OutcomeUnknown(Cause::Cancelled)))]);
}

#[test]
fn a_call_that_ends_before_its_connection_opens_is_never_sent() {
    let (mut sim, server, client, _) = pair("");
    sim.stall(server);
    let conn = sim.connect(client, ADDRESS).unwrap();
    sim.with(client, |_, cx| {
        cx.call(conn, 1, b"", SECOND, 1).unwrap();
        let cancelled = cx.call(conn, 2, b"", 60 * SECOND, 2).unwrap();
        cx.call(conn, 3, b"", 60 * SECOND, 3).unwrap();
        cx.cancel(cancelled);
    });
    sim.advance(2 * SECOND);
    sim.resume(server);
    sim.settle();
    assert!(matches!(sim.handler(server).calls[..], [(_, 3, _)]));
    sim.with(client, |_, cx| cx.abort(conn));
    sim.settle();
    let closed = OutcomeUnknown(Cause::Closed(CloseReason::Aborted.into()));
    assert_eq!(
        sim.handler(client).responses,
        [
            (2, Err(NeverSent(Cause::Cancelled))),
            (1, Err(NeverSent(Cause::TimedOut))),
            (3, Err(closed))
        ]
    );
}

#[test]
fn open_calls_are_bounded_for_each_connection() {
    let (mut sim, _, client, conn) = pair("connection.calls = 2");
    let other = sim.connect(client, ADDRESS).unwrap();
    let call = |sim: &mut sidelane::testing::Simulation, conn| {
        sim.with(client, |_, cx| cx.call(conn, 0, b"", SECOND, 0)).map(drop)
    };
    assert_eq!(
        [conn, conn, conn, other].map(|conn| call(&mut sim, conn)),
        [Ok(()), Ok(()), Err(Error::Full), Ok(())]
    );
    sim.advance(SECOND);
    assert_eq!(call(&mut sim, conn), Ok(()));
}

#[test]
fn a_caller_that_takes_no_responses_is_closed_in_the_end() {
    let (mut sim, server, client, conn) = pair("connection.loan_bytes = '4KiB'");
    (0..10).for_each(|_| {
        _ = sim.with(client, |_, cx| cx.call(conn, 0, b"", Duration::MAX, 0)).unwrap()
    });
    sim.settle();
    sim.fill(client);
    sim.with(server, |probe, cx| {
        probe.calls.drain(..).try_for_each(|call| cx.respond(call.0, b""))
    })
    .unwrap();
    sim.with(client, |_, cx| cx.call(conn, 0, b"", Duration::MAX, 0)).unwrap();
    sim.advance(29 * SECOND);
    assert!(sim.handler(server).calls.is_empty() && sim.handler(server).closes.is_empty());
    sim.advance(2 * SECOND);
    assert!(matches!(sim.handler(server).closes[..], [(_, CloseReason::TimedOut(_))]));
    assert_eq!(sim.handler(client).responses.len(), 11);
}

#[test]
fn two_sides_that_owe_much_to_calls_given_up_still_hear_each_other() {
    let (mut sim, server, client, conn) = pair("connection.loan_bytes = '64KiB'");
    let sides = [(client, conn), (server, sim.handler(server).connections[0])];
    for (side, conn) in sides {
        sim.with(side, |_, cx| {
            (0..100).for_each(|n| _ = cx.call(conn, 0, b"", SECOND, n).unwrap())
        });
    }
    sim.advance(SECOND);
    for (side, _) in sides {
        sim.with(side, |probe, cx| {
            assert_eq!((probe.calls.len(), probe.responses.len()), (100, 100));
            probe.calls.iter().for_each(|call| cx.respond(call.0, &[0; 2000]).unwrap());
        });
    }
    sim.settle();
    sim.with(client, |_, cx| cx.send(conn, b"still here")).unwrap();
    sim.settle();
    assert_eq!(sim.handler(server).messages, [b"still here"]);
}

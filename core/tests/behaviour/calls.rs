//! Calls and responses between processes. `tests/simulation` has those that need a clock by hand.

use std::time::{Duration, Instant};

use sidelane::{CallError, Cause, CloseReason, Error};

use crate::harness::*;

tests! {
    ALL: responses_of_any_size_come_in_any_order_among_messages,
        a_sleeping_caller_is_woken_by_its_deadline_and_a_late_response_finds_no_call,
        a_dead_server_fails_each_open_call_once,
        responses_wait_for_a_caller_that_is_not_reading,
        two_sides_that_flood_each_other_with_calls_do_not_deadlock;
    SHM: large_requests_and_responses_are_not_copied;
}

const SIZES: [usize; 6] = [0, 32, 2 * KIB, 2 * KIB + 1, 100 * KIB, 7];

fn responses_of_any_size_come_in_any_order_among_messages(net: &Net) {
    let (mut client, conn, server) = net.pair("", |server| {
        let conn = server.admit();
        let calls = SIZES.map(|_| server.next_call());
        assert_eq!(server.receive(), b"all asked");
        for (responder, method, body) in calls.into_iter().rev() {
            assert!(*body == payload(SIZES[method as usize], 0));
            match method {
                5 => server.fail(responder, 404, "no such\nthing").unwrap(),
                _ => server.respond(responder, &payload(body.len(), 1)).unwrap(),
            }
            server.respond(responder, b"a second answer is ignored").unwrap();
        }
        server.post(conn, b"all answered");
        server.closed(conn);
    });
    for (at, size) in SIZES.into_iter().enumerate() {
        let call = |client: &mut sidelane::Endpoint| {
            client.call(conn, at as u32, &payload(size, 0), DEADLINE, at as u64).map(drop)
        };
        client.insist(call).unwrap();
    }
    client.post(conn, b"all asked");
    let failure = CallError::Failed { code: 404, message: "no such\nthing".into() };
    assert_eq!(client.response(), (5, Err(failure)));
    for at in (0..5).rev() {
        assert!(client.response() == (at as u64, Ok(payload(SIZES[at], 1))));
    }
    assert_eq!(client.receive(), b"all answered");
    assert!(client.seen.is_empty(), "{:?}", client.seen);
    drop(client);
    server.finish();
}

fn a_sleeping_caller_is_woken_by_its_deadline_and_a_late_response_finds_no_call(net: &Net) {
    let (mut client, conn, server) = net.pair("", |server| {
        let conn = server.admit();
        let (late, ..) = server.next_call();
        assert_eq!(wait_for!(server, Seen::Cancelled(responder) => responder), late);
        let (next, ..) = server.next_call();
        server.respond(late, b"late").unwrap();
        server.respond(next, b"in time").unwrap();
        server.closed(conn);
    });
    let (start, timeout) = (Instant::now(), Duration::from_millis(50));
    client.call(conn, 0, b"", timeout, 1).unwrap();
    assert_eq!(client.response(), (1, Err(CallError::OutcomeUnknown(Cause::TimedOut))));
    assert!(start.elapsed() >= timeout);
    client.call(conn, 0, b"", DEADLINE, 2).unwrap();
    assert_eq!(client.response(), (2, Ok(b"in time".to_vec())));
    drop(client);
    server.finish();
}

fn a_dead_server_fails_each_open_call_once(net: &Net) {
    let (mut client, conn, mut server) = net.pair("", |server| (server.admit(), drop(hear())).1);
    (0..5).for_each(|token| _ = client.call(conn, 0, b"?", DEADLINE, token).unwrap());
    client.flush();
    server.kill();
    for token in 0..5 {
        let seen = client.next();
        let Seen::Response(ended, Err(CallError::OutcomeUnknown(Cause::Closed(reason)))) = seen
        else {
            panic!("{seen:?}")
        };
        assert!(ended == token && matches!(*reason, CloseReason::PeerLost(_)));
    }
    assert!(matches!(client.next(), Seen::Closed(..)));
    assert_eq!(client.call(conn, 0, b"?", DEADLINE, 9), Err(Error::Closed));

    let conn = client.connect(net.vacant_address()).unwrap();
    client.call(conn, 0, b"?", DEADLINE, 7).unwrap();
    let never_sent = CallError::NeverSent(Cause::Closed(CloseReason::NoListener.into()));
    assert_eq!(client.response(), (7, Err(never_sent)));
}

fn responses_wait_for_a_caller_that_is_not_reading(net: &Net) {
    const CALLS: u64 = 200;
    let (mut client, conn, mut server) = net.pair("connection.loan_bytes=256KiB", |server| {
        server.admit();
        say("ready");
        let mut answered = 0;
        while answered < CALLS {
            let (mut calls, before) = (0, answered);
            server.endpoint.wait(Some(Duration::from_millis(10)));
            server.endpoint.poll(|endpoint, event| {
                let sidelane::Event::Call { responder, .. } = event else { return };
                endpoint.respond(responder, &payload(20 * KIB, (before + calls) as usize)).unwrap();
                calls += 1;
            });
            answered += calls;
            assert!(server.counters().pool_used_bytes < 600 << 10);
            if before < 20 && answered >= 20 {
                say("swamped");
            }
        }
    });
    server.hear();
    client.pause(conn);
    for token in 0..CALLS {
        client.insist(|client| client.call(conn, 0, b"", DEADLINE, token).map(drop)).unwrap();
    }
    client.flush();
    assert_eq!(server.hear(), "swamped");
    client.resume(conn);
    for token in 0..CALLS {
        assert!(client.response() == (token, Ok(payload(20 * KIB, token as usize))));
    }
    server.finish();
}

fn flood(node: &mut Node, conn: sidelane::ConnId) {
    const CALLS: u64 = 300;
    let (mut made, mut ended, mut served) = (0, 0, 0);
    node.until("every call ends", |node| {
        while made < CALLS && node.call(conn, 0, b"", DEADLINE, made).is_ok() {
            made += 1;
        }
        while let Some(seen) = node.seen.pop_front() {
            match seen {
                Seen::Call(responder, ..) => {
                    served += node.respond(responder, &[0; 3000]).map_or(0, |()| 1)
                }
                Seen::Response(_, result) => ended += result.map(|_| 1).unwrap(),
                _ => {}
            }
        }
        (ended, served) == (CALLS, CALLS)
    });
}

fn two_sides_that_flood_each_other_with_calls_do_not_deadlock(net: &Net) {
    let settings = "connection.loan_bytes=16KiB connection.ring=8KiB connection.calls=100";
    let (mut client, conn, server) = net.pair(settings, |server| {
        let conn = server.admit();
        flood(server, conn);
    });
    flood(&mut client, conn);
    drop(client);
    server.finish();
}

fn large_requests_and_responses_are_not_copied(net: &Net) {
    let (mut client, conn, mut server) = net.pair("", |server| {
        let conn = server.admit();
        let (responder, _, request) = server.next_call();
        let response = server.buf(&payload(MIB, 1));
        say(format!("{:?} {:?}", file_position(&request), file_position(&response)));
        server.respond_buf(responder, response).unwrap();
        server.closed(conn);
    });
    let request = client.buf(&payload(MIB, 0));
    let sent_from = file_position(&request);
    client.call_buf(conn, 0, request, DEADLINE, 0).unwrap();
    let response = wait_for!(client, Seen::Response(_, result) => result.unwrap());
    assert_eq!(server.hear(), format!("{sent_from:?} {:?}", file_position(&response)));
}

use std::time::Duration;

use sidelane::handle::Blocking;
use sidelane::{CallError, Cause, ConnId, Context, Error, Event, Handler, Hello, Lag, Runtime};

use super::{becomes_whole, counters, handle, pool, scaled};
use crate::harness::*;

tests! {
    ALL: row_49_frozen_callers_do_not_hold_up_a_handlers_healthy_one,
        row_50_two_handles_that_echo_over_half_their_pools_recover,
        row_50_what_is_sent_before_connecting_is_limited,
        row_51_a_client_that_calls_cancels_and_never_reads_is_bounded,
        a_response_that_cannot_fit_beside_its_request_says_so;
}

/// Answers with as many bytes as the method says. A refusal fails the call.
struct Filler;

impl Handler for Filler {
    fn event(&mut self, cx: &mut Context<'_>, event: Event<'_>) {
        match event {
            Event::Request(request) => drop(cx.accept(request)),
            Event::Call { responder, method, .. } => {
                let len = method as usize;
                if let Err(error) = cx.respond_with(responder, len, |_| len) {
                    let _ = cx.fail(responder, 1, &error.to_string());
                }
            }
            _ => {}
        }
    }
}

/// A client that has made `calls` calls for `len` bytes each, or as many as there was room for.
pub(super) fn caller(address: &str, calls: u64, len: usize) -> (Node, ConnId, u64) {
    let mut client = Node::new("");
    let conn = client.dial(address);
    let made =
        (0..calls).take_while(|token| client.call(conn, len as u32, b"", DEADLINE, *token).is_ok());
    let made = made.count() as u64;
    client.flush();
    (client, conn, made)
}

/// Frozen callers were not cut off to make room, and lose nothing for waiting.
pub(super) fn expect_every_response(callers: Vec<(Node, ConnId, u64)>, len: usize) {
    for (mut client, _, made) in callers {
        (0..made).for_each(|_| assert_eq!(client.response().1.unwrap().len(), len));
    }
}

fn row_49_frozen_callers_do_not_hold_up_a_handlers_healthy_one(net: &Net) {
    let cases: &[_] = if net.is_rdma() {
        &[(2, MIB), (6, MIB)]
    } else {
        &[(2, MIB), (12, MIB), (3, 5 * MIB), (40, 20 * KIB)]
    };
    for &(count, len) in cases {
        let server = Runtime::start(&config(&pool(net)), |_| Filler).unwrap();
        let (address, len) =
            (server.listen(net.address()).unwrap().address().to_string(), scaled(net, len));
        let frozen = Vec::from_iter((1..=count).map(|holders| {
            let client = caller(&address, 100, len);
            eventually("it holds its part", || counters(&server.stats()).holders.len() == holders);
            client
        }));
        let (mut healthy, ..) = caller(&address, 30, scaled(net, MIB));
        for token in 0..30 {
            assert_eq!(
                healthy.response().1.map(|body| body.len()),
                Ok(scaled(net, MIB)),
                "call {token}"
            );
        }
        drop(healthy);
        expect_every_response(frozen, len);
        becomes_whole(&server.stats());
    }
}

fn row_50_two_handles_that_echo_over_half_their_pools_recover(net: &Net) {
    let (sides, len) = ([(); 2].map(|()| handle(&pool(net))), scaled(net, 34_000_000));
    let acceptor = sides[0].listen(net.address()).unwrap();
    let conns = std::thread::scope(|scope| {
        let accepted = scope.spawn(|| acceptor.accept().wait(DEADLINE).unwrap());
        [sides[1].connect(acceptor.address()).wait(DEADLINE).unwrap(), accepted.join().unwrap()]
    });
    // Both requests exist before either is sent, so neither side has room for its echo.
    let requests = conns.each_ref().map(|conn| conn.handle().alloc(len).wait(DEADLINE).unwrap());
    std::thread::scope(|scope| {
        for conn in &conns {
            scope.spawn(|| {
                while let Some(call) = conn.next_call().wait(DEADLINE).unwrap() {
                    let _ = call.respond(&call).wait(DEADLINE);
                }
            });
        }
        let calls = conns.iter().zip(requests).map(|(conn, request)| {
            scope.spawn(|| conn.call_buf(0, request, Duration::from_secs(1)).wait(DEADLINE))
        });
        for call in Vec::from_iter(calls) {
            match call.join().unwrap() {
                Ok(echo) => assert_eq!(echo.len(), len),
                Err(error) => assert!(matches!(error, Error::Call(_)), "{error}"),
            }
        }
        let next = payload(if net.is_shm() { len } else { len / 2 }, 1);
        // Well within `timeouts.operation`, which would free them too.
        conns.iter().for_each(|conn| {
            assert!(*conn.call(0, &next, DEADLINE / 2).wait(DEADLINE).unwrap() == next)
        });
        conns[0].close().wait(DEADLINE).unwrap();
    });
    sides.iter().for_each(|side| becomes_whole(&side.stats()));
}

fn row_50_what_is_sent_before_connecting_is_limited(net: &Net) {
    for (settings, len, taken) in [
        ("", 3 * MIB / 2, 2),
        ("connection.loan_bytes=100KiB", 60 * KIB, 2),
        ("connection.loan_bytes=0", 5000, 1),
    ] {
        let mut server = Node::new("");
        let address = server.listen(net.address()).unwrap().address().to_string();
        let mut client = Node::new(settings);
        let conn = client.connect(&address).unwrap();
        assert_eq!(client.fill(conn, |n| payload(len, n)), taken);
        eventually("it is shown as a holder", || !client.counters().holders.is_empty());
        let holder = client.counters().holders.remove(0);
        assert!(!holder.is_open && holder.queued_bytes as usize >= taken * len);
        let request = server.request();
        let _served = std::thread::spawn(move || {
            server.accept_with(request, &Hello::new()).unwrap();
            (0..=taken).for_each(|n| assert!(server.receive() == payload(len, n)));
        });
        client.post(conn, &payload(len, taken));
        assert!(client.closed(conn).is_graceful());
        _served.join().unwrap();
    }
}

fn row_51_a_client_that_calls_cancels_and_never_reads_is_bounded(net: &Net) {
    for has_subscribed in [false, true] {
        let mut server = Node::new("timeouts.operation=4s");
        let (address, mut client) =
            (server.listen(net.address()).unwrap().address().to_string(), Node::new(""));
        let conn = client.connect(&address).unwrap();
        let served = server.admit();
        client.established(conn);
        client.pause(conn);
        match has_subscribed {
            true => _ = server.subscribe(served, "any", Lag::Skip).unwrap(),
            false => _ = server.call(served, 0, b"", DEADLINE, 0).unwrap(),
        }
        let (mut answered, mut most_used, mut closed) = (0, 0, None);
        eventually("the server gives up on it", || {
            for _ in 0..10 {
                while let Ok(call) = client.call(conn, 0, b"", DEADLINE, 0) {
                    client.cancel(call);
                }
                client.poll(|_, _| {});
                server.poll(|server, event| match event {
                    Event::Call { responder, .. } => {
                        answered += 1;
                        server
                            .respond(responder, &[0; 1500])
                            .or_else(|_| server.fail(responder, 1, "no room"))
                            .unwrap();
                    }
                    Event::Closed { reason, .. } => closed = Some(reason),
                    _ => {}
                });
            }
            most_used = most_used.max(server.counters().pool_used_bytes as usize);
            closed.is_some()
        });
        assert!(closed.unwrap().to_string().contains("took none of its many responses"));
        assert!((MIB..2 * MIB + 4 * KIB).contains(&most_used), "{most_used} bytes");
        assert!(answered < 17_000, "{answered} calls");
        assert_eq!(server.pool_free(), 8 * MIB);
    }
}

fn a_response_that_cannot_fit_beside_its_request_says_so(net: &Net) {
    let (server, client) = (handle("pool.size=2MiB shm.copy_received=true"), handle(""));
    let (acceptor, body) = (server.listen(net.address()).unwrap(), payload(1200 * KIB, 0));
    std::thread::scope(|scope| {
        scope.spawn(|| {
            let conn = acceptor.accept().wait(DEADLINE).unwrap();
            let mut call = conn.next_call().wait(DEADLINE).unwrap().unwrap();
            let refusal = call.respond(&body).wait(DEADLINE).unwrap_err();
            assert!(refusal.to_string().contains("take_body"), "{refusal}");
            assert!(*call.take_body() == body && call.is_empty());
            let mut response = call.alloc(body.len()).wait(DEADLINE).unwrap();
            response.copy_from_slice(&body);
            call.respond_buf(response).wait(DEADLINE).unwrap();
            assert!(conn.recv().wait(DEADLINE).unwrap().is_none());
        });
        let conn = client.connect(acceptor.address()).wait(DEADLINE).unwrap();
        assert!(*conn.call(0, &body, DEADLINE).wait(DEADLINE).unwrap() == body);
        let Err(Error::Call(error)) = conn.call(0, &vec![0; 9 * MIB], DEADLINE).wait(DEADLINE)
        else {
            panic!()
        };
        assert!(matches!(*error, CallError::NeverSent(Cause::Refused(_))), "{error}");
    });
}

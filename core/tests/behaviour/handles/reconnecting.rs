//! Servers that are killed, replaced and shut down under load.

use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::SeqCst};
use std::thread::{Scope, scope};
use std::time::Duration;

use sidelane::handle::{Acceptor, Blocking, Status};
use sidelane::{CallError, ConnectOptions, Error, ListenOptions};

use super::sleeping;
use crate::harness::*;

tests! {
    ALL: a_connection_outlives_a_killed_server, upgrades_under_load_lose_no_call,
        a_drain_leaves_no_call_in_doubt_for_clients_that_stay;
}

/// Echoes calls, and counts them, until the acceptor ends.
fn serve<'a>(threads: &'a Scope<'a, '_>, acceptor: Acceptor, served: &'a AtomicUsize) {
    threads.spawn(move || {
        while let Ok(conn) = acceptor.accept().wait(DEADLINE) {
            threads.spawn(move || {
                while let Some(call) = conn.next_call().wait(DEADLINE).unwrap() {
                    served.fetch_add(1, SeqCst);
                    call.respond(&call).wait(DEADLINE).unwrap();
                }
            });
        }
    });
}

fn a_connection_outlives_a_killed_server(net: &Net) {
    let (address, client) = (net.vacant_address(), sleeping(""));
    let start = || {
        let mut server = Process::client(&address, "", |node| {
            let (address, patient) =
                (node.address.clone(), ListenOptions::new().wait_for_address(DEADLINE));
            node.listen_with(address, &patient).unwrap();
            say("listening");
            node.echo();
        });
        server.hear();
        server
    };
    let mut server = start();
    let conn =
        client.connect_with(&address, &ConnectOptions::new().reconnect()).wait(DEADLINE).unwrap();
    let changes = conn.changes();
    let next = || changes.next().wait(DEADLINE).unwrap().unwrap();
    for len in [8, 100 * KIB, MIB] {
        assert!(matches!(next(), Status::Open { .. }));
        server.kill();
        assert!(matches!(next(), Status::Reconnecting { .. }));
        let body = payload(len, 1);
        scope(|threads| {
            let call = threads.spawn(|| conn.call(0, &body, DEADLINE).wait(DEADLINE));
            server = start();
            assert!(*call.join().unwrap().unwrap() == body);
        });
    }
}

fn upgrades_under_load_lose_no_call(net: &Net) {
    let (address, client) = (net.vacant_address(), sleeping(""));
    let (served, answered, is_over) =
        (AtomicUsize::new(0), AtomicUsize::new(0), AtomicBool::new(false));
    scope(|threads| {
        let mut server = sleeping("pool.size=4MiB");
        serve(threads, server.listen(&address).unwrap(), &served);
        let conn = client
            .connect_with(&address, &ConnectOptions::new().reconnect())
            .wait(DEADLINE)
            .unwrap();
        let callers = [8, 8, 20 * KIB].map(|len| {
            let (conn, answered, is_over) = (conn.clone(), &answered, &is_over);
            threads.spawn(move || {
                while !is_over.load(SeqCst) {
                    let body = payload(len, answered.fetch_add(1, SeqCst));
                    assert!(*conn.call(0, &body, DEADLINE).wait(DEADLINE).unwrap() == body);
                }
            })
        });
        for _ in 0..if net.is_rdma() { 3 } else { 15 } {
            let (successor, before) = (sleeping("pool.size=4MiB"), served.load(SeqCst));
            eventually("it serves", || {
                served.load(SeqCst) > before + 20 || callers[0].is_finished()
            });
            let old = std::mem::replace(&mut server, successor);
            // With no deadline in reach, so a client that stayed would keep it for ever.
            let drained = threads.spawn(move || old.drain(100 * DEADLINE).wait(DEADLINE));
            let patient = ListenOptions::new().wait_for_address(DEADLINE);
            serve(threads, server.listen_with(&address, &patient).unwrap(), &served);
            drained.join().unwrap().unwrap();
        }
        is_over.store(true, SeqCst);
        callers.into_iter().for_each(|caller| caller.join().unwrap());
        server.drain(100 * DEADLINE).wait(DEADLINE).unwrap();
    });
    assert_eq!(served.load(SeqCst), answered.load(SeqCst));
}

fn a_drain_leaves_no_call_in_doubt_for_clients_that_stay(net: &Net) {
    let (server, client) = (sleeping("timeouts.close=20s"), sleeping(""));
    let (acceptor, served) = (server.listen(net.address()).unwrap(), AtomicUsize::new(0));
    let (address, answered) = (acceptor.address().clone(), AtomicUsize::new(0));
    scope(|threads| {
        serve(threads, acceptor, &served);
        let conn = client.connect(&address).wait(DEADLINE).unwrap();
        for len in [8, 8, 8, 20 * KIB] {
            let (conn, answered) = (conn.clone(), &answered);
            threads.spawn(move || {
                while !matches!(conn.status(), Status::Closed { .. }) {
                    match conn.call(0, &payload(len, 0), DEADLINE).wait(DEADLINE) {
                        Ok(_) => _ = answered.fetch_add(1, SeqCst),
                        Err(Error::Call(error)) if matches!(*error, CallError::NeverSent(_)) => {}
                        Err(error) => panic!("{error}"),
                    }
                    std::thread::yield_now();
                }
            });
        }
        eventually("it serves", || served.load(SeqCst) > 20);
        server
            .drain(Duration::from_secs(if net.is_rdma() { 12 } else { 6 }))
            .wait(DEADLINE)
            .unwrap();
    });
    assert_eq!(served.load(SeqCst), answered.load(SeqCst));
}

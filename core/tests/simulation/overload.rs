//! The account's rule, and the order and cost of waiting.

use std::cell::{Cell, RefCell};
use std::future::poll_fn;
use std::pin::pin;
use std::rc::Rc;
use std::task::Poll;
use std::time::Duration;

use sidelane::handle::{Blocking, Connection, Handle};
use sidelane::testing::{Node, Probe, Simulation};
use sidelane::{CallError, Config, ConnId, Error, Lag, TopicOptions};

use crate::{ADDRESS, config, pair};

const KIB: usize = 1 << 10;
const MIB: usize = 1 << 20;
const SECOND: Duration = Duration::from_secs(1);
const HOUR: Duration = Duration::from_secs(3600);

/// A server, and its connections to one client.
fn fan(server: &Config, count: usize) -> (Simulation, Node<Probe>, Node<Probe>, Vec<ConnId>) {
    let mut sim = Simulation::new().unwrap();
    let server = sim.start(server, |_| Probe::default()).unwrap();
    let client = sim.start(&config(""), |_| Probe::default()).unwrap();
    sim.listen(server, ADDRESS).unwrap();
    sim.with(client, |_, cx| (0..count).for_each(|_| _ = cx.connect(ADDRESS).unwrap()));
    sim.settle();
    let conns = sim.handler(server).connections.clone();
    assert_eq!(conns.len(), count);
    (sim, server, client, conns)
}

/// Sends until there is no room, and says how many messages that took.
fn fill(sim: &mut Simulation, node: Node<Probe>, conn: ConnId, len: usize) -> usize {
    sim.with(node, |_, cx| std::iter::from_fn(|| cx.send_with(conn, len, |_| len).ok()).count())
}

fn handles(settings: &str) -> (Simulation, [Node<Handle>; 2], [Connection; 2]) {
    let mut sim = Simulation::new().unwrap();
    let [(server_node, server), (client_node, client)] =
        [(); 2].map(|()| sim.start_handle(&config(settings)).unwrap());
    let acceptor = server.listen(ADDRESS).unwrap();
    let accepted = sim.spawner(server_node).spawn(async move { acceptor.accept().await.unwrap() });
    let dialled = sim.block_on(SECOND, client.connect(ADDRESS)).unwrap().unwrap();
    sim.settle();
    (sim, [server_node, client_node], [accepted.take().unwrap(), dialled])
}

#[test]
fn as_many_frozen_peers_as_are_admitted_leave_the_last_its_part_of_the_reserve() {
    // The pool has 4 MiB, so each connection's part is 4 KiB.
    for sizes in [&[4 * KIB][..], &[300 * KIB], &[400 * KIB, 100 * KIB, 25 * KIB, 6 * KIB, 4 * KIB]]
    {
        let (mut sim, server, client, conns) = fan(&config("limits.connections = 128"), 128);
        sim.stall(client);
        for (at, conn) in conns[1..].iter().enumerate() {
            sizes
                .iter()
                .cycle()
                .skip(at * sizes.len() / 127)
                .take(sizes.len())
                .for_each(|len| _ = fill(&mut sim, server, *conn, *len));
        }
        assert!(fill(&mut sim, server, conns[0], 4 * KIB) > 0, "{sizes:?}");
    }
}

#[test]
fn the_allowance_is_as_documented() {
    for (others, allowance) in [
        (0, 16 * MIB),
        (4, 11 * MIB),
        (8, 7400 * KIB * 1024 / 1000),
        (16, 3 * MIB),
        (32, 237 * KIB),
    ] {
        let (mut sim, server, client, conns) = fan(&Config::default(), 2);
        sim.stall(client);
        sim.with(server, |_, cx| cx.send_with(conns[0], others * MIB, |_| others * MIB)).unwrap();
        let len = allowance / 100 / 64 * 64;
        let held = len * fill(&mut sim, server, conns[1], len);
        assert!(held.abs_diff(allowance) < allowance / 40, "{held} beside {others} MiB");
    }
}

#[test]
fn a_pool_outlasts_as_many_frozen_callers_as_documented() {
    for (len, outlasted) in [(4 * MIB, 3), (MIB, 14), (256 * KIB, 45), (64 * KIB, 150)] {
        let (mut sim, server, client, conns) = fan(&Config::default(), outlasted + 1);
        sim.with(client, |probe, cx| {
            probe.connections.iter().for_each(|conn| _ = cx.call(*conn, 0, b"", HOUR, 0).unwrap())
        });
        sim.settle();
        sim.stall(client);
        let taken = sim.with(server, |probe, cx| {
            let mut fill =
                |to| std::iter::from_fn(|| cx.respond_with(to, len, |_| len).ok()).count();
            Vec::from_iter(probe.calls.iter().map(|call| fill(call.0)))
        });
        assert!(taken[conns.len() - 1] > 0, "{len} bytes: {taken:?}");
    }
}

#[test]
fn unread_updates_leave_the_connection_loans_for_other_messages() {
    for (len, subscriptions) in [(2049, 1), (4 * KIB, 1), (3000, 3)] {
        let (mut sim, _, [served, dialled]) = handles("");
        let topic = served.handle().topic("unread", TopicOptions::new()).unwrap();
        let mut subscribe = || sim.block_on(SECOND, dialled.subscribe("unread", Lag::Skip));
        let _unread = Vec::from_iter((0..subscriptions).map(|_| subscribe().unwrap().unwrap()));
        for _ in 0..600 {
            sim.block_on(Duration::ZERO, topic.publish(&vec![0; len])).unwrap().unwrap();
            sim.settle();
        }
        sim.block_on(Duration::ZERO, served.send(&vec![0; MIB])).expect("it was held up").unwrap();
        let message = sim.block_on(Duration::ZERO, dialled.recv()).unwrap();
        assert_eq!(message.unwrap().unwrap().len(), MIB);
    }
}

#[test]
fn an_explicit_allowance_holds_beside_others_until_the_reserve() {
    let (mut sim, server, client, conns) = fan(&config("connection.loan_bytes = '1500KiB'"), 3);
    sim.stall(client);
    assert_eq!(
        conns.iter().map(|conn| fill(&mut sim, server, *conn, 100 * KIB)).collect::<Vec<_>>(),
        [16, 16, 2]
    );
}

#[test]
fn a_payload_that_is_lent_to_many_is_counted_once() {
    let (mut sim, server, client, conns) = fan(&config(""), 20);
    sim.stall(client);
    sim.with(server, |_, cx| {
        let frame = cx.alloc(4 * MIB - 100 * KIB).unwrap().freeze();
        conns.iter().for_each(|conn| cx.send_buf(*conn, frame.clone()).unwrap());
    });
    let worker = sim.stats(server).snapshot().workers.remove(0);
    assert_eq!(
        (worker.holders.len(), worker.pool_connection_bytes as usize),
        (20, 4 * MIB - 100 * KIB)
    );
}

#[test]
fn a_receiver_can_keep_a_frame_while_it_waits_for_the_next_in_a_crowded_pool() {
    let (mut sim, [server, _], [served, dialled]) = handles("");
    let _own = sim.block_on(SECOND, served.handle().alloc(3 * MIB)).unwrap().unwrap();
    sim.spawner(server)
        .spawn(async move { while served.send(&vec![0; 300 * KIB]).await.is_ok() {} });
    let mut last_two = std::collections::VecDeque::new();
    for _ in 0..20 {
        last_two.push_front(sim.block_on(Duration::ZERO, dialled.recv()).unwrap().unwrap());
        last_two.truncate(2);
    }
}

#[test]
fn two_sides_that_hold_each_others_requests_back_still_end_every_call() {
    let (mut sim, nodes, conns) = handles("");
    let mut calls = Vec::new();
    for (node, conn) in nodes.into_iter().zip(conns) {
        let (tasks, served) = (sim.spawner(node), conn.clone());
        calls.extend((0..2000).map(|_| {
            let conn = conn.clone();
            tasks.spawn(async move { conn.call(0, b"", HOUR).await.map(|response| response.len()) })
        }));
        sim.spawner(node).spawn(async move {
            while let Ok(Some(call)) = served.next_call().await {
                tasks.spawn(async move { call.respond(&[0; 20 * KIB]).await });
            }
        });
    }
    sim.advance(10 * SECOND);
    let (answered, failed): (Vec<_>, Vec<_>) =
        calls.iter().map(|call| call.take().unwrap()).partition(Result::is_ok);
    assert!(answered.len() > 1000 && answered.iter().all(|len| *len == Ok(20 * KIB)));
    assert!(
        failed.iter().all(|error| matches!(
            error,
            Err(CallError::Failed { code: CallError::OVERLOADED, .. })
        ))
    );
}

#[test]
fn a_response_that_waits_ends_by_a_cancel_the_callers_timeout_or_its_own() {
    let (mut sim, [server, client], [served, dialled]) = handles("");
    let _all = sim.block_on(SECOND, served.handle().alloc(4 * MIB)).unwrap().unwrap();
    let ended = Rc::new(RefCell::new(Vec::new()));
    let (tasks, start, log) = (sim.spawner(server), sim.now(), ended.clone());
    sim.spawner(server).spawn(async move {
        while let Ok(Some(call)) = served.next_call().await {
            let outcome = call.respond(&[0; 5000]).await;
            log.borrow_mut().push((outcome, (tasks.now() - start).as_secs()));
        }
    });
    assert!(sim.block_on(SECOND, dialled.call(0, b"", HOUR)).is_err());
    let hasty = dialled.clone();
    sim.spawner(client).spawn(async move { hasty.call(0, b"", 2 * SECOND).await });
    sim.settle();
    sim.stall(client);
    sim.advance(4 * SECOND);
    sim.resume(client);
    let patient = sim.block_on(HOUR, dialled.call(0, b"", HOUR)).unwrap();
    assert!(matches!(patient, Err(CallError::Failed { code: CallError::OVERLOADED, .. })));
    assert_eq!(*ended.borrow(), [(Ok(()), 1), (Ok(()), 3), (Err(Error::TimedOut), 35)]);
}

#[test]
fn buffers_that_wait_for_a_frozen_caller_do_not_keep_the_pool_from_others() {
    let (mut sim, [server, client], [served, dialled]) = handles("");
    let (tasks, handle) = (sim.spawner(server), served.handle().clone());
    for _ in 0..100 {
        let conn = dialled.clone();
        sim.spawner(client).spawn(async move { conn.call(0, b"", HOUR).await });
    }
    sim.settle();
    sim.stall(client);
    sim.spawner(server).spawn(async move {
        while let Ok(Some(call)) = served.next_call().await {
            let handle = served.handle().clone();
            tasks.spawn(async move { call.respond_buf(handle.alloc(100 * KIB).await?).await });
        }
    });
    sim.settle();
    assert!(sim.block_on(SECOND, handle.alloc(100 * KIB)).is_ok());
}

#[test]
fn row_55_tasks_that_wait_for_room_are_served_in_order_and_each_is_woken_a_few_times() {
    let (mut sim, [server, client], [served, dialled]) = handles("connection.calls = 4");
    let (polls, order) = (Rc::new(Cell::new(0)), Rc::new(RefCell::new(Vec::new())));
    for task in 0..1000 {
        let (conn, polls) = (dialled.clone(), polls.clone());
        sim.spawner(client).spawn(async move {
            for round in 0..3 {
                let mut call = pin!(conn.call(1000 * round + task, b"", HOUR));
                poll_fn(|cx| (polls.set(polls.get() + 1), call.as_mut().poll(cx)).1).await.unwrap();
            }
        });
    }
    let log = order.clone();
    sim.spawner(server).spawn(async move {
        while let Ok(Some(call)) = served.next_call().await {
            log.borrow_mut().push(call.method());
            call.respond(b"").await.unwrap();
        }
    });
    sim.settle();
    let order = order.borrow();
    assert!(order.len() == 3000 && polls.get() < 5 * 3000, "{} polls", polls.get());
    assert!(order.is_sorted(), "{order:?}");
}

#[test]
fn row_55_a_poll_ends_only_some_of_many_connections() {
    let (mut sim, server, client, conns) = fan(&config(""), 100);
    sim.stall(client);
    sim.with(server, |_, cx| {
        conns
            .iter()
            .cycle()
            .take(10_000)
            .for_each(|conn| _ = cx.call(*conn, 0, b"", HOUR, 0).unwrap());
        conns.iter().for_each(|conn| cx.abort(*conn));
    });
    sim.step();
    assert!((1..2000).contains(&sim.handler(server).responses.len()));
    sim.settle();
    assert_eq!(
        (sim.handler(server).responses.len(), sim.handler(server).closes.len()),
        (10_000, 100)
    );
}

#[test]
fn a_subscriber_that_is_up_to_date_is_not_disconnected_for_what_others_hold() {
    let (mut sim, server, frozen, conns) = fan(&config(""), 1);
    let topic = sim.with(server, |_, cx| cx.topic("t", TopicOptions::new())).unwrap();
    let healthy = sim.start(&config(""), |_| Probe::default()).unwrap();
    let conn = sim.connect(healthy, ADDRESS).unwrap();
    sim.with(healthy, |_, cx| cx.subscribe(conn, "t", Lag::Disconnect)).unwrap();
    sim.settle();
    sim.stall(frozen);
    let frame = vec![0; 1500 * KIB];
    assert_eq!(fill(&mut sim, server, conns[0], frame.len()), 1);
    assert_eq!(sim.with(server, |_, cx| cx.publish(topic, &frame)), Err(Error::Full));
    sim.resume(frozen);
    sim.settle();
    assert_eq!(sim.with(server, |_, cx| cx.publish(topic, &frame)), Ok(1));
    sim.settle();
    assert_eq!((sim.handler(healthy).published.len(), sim.handler(healthy).closes.len()), (1, 0));
}

#[test]
fn a_buffer_that_would_free_the_pool_does_not_wait_behind_a_copy_that_needs_it() {
    let (mut sim, [server, client], [served, dialled]) = handles("");
    sim.spawner(client).spawn(async move { while let Ok(Some(_)) = dialled.recv().await {} });
    let buffers =
        [(); 4].map(|()| sim.block_on(SECOND, served.handle().alloc(MIB)).unwrap().unwrap());
    let copying = served.clone();
    let copied = sim.spawner(server).spawn(async move { copying.send(&vec![0; MIB]).await });
    sim.spawner(server).spawn(async move {
        for buf in buffers {
            served.send_buf(buf).await.unwrap();
        }
    });
    sim.settle();
    assert_eq!(copied.take(), Some(Ok(())));
}

#[test]
fn a_drain_waits_for_a_connection_of_its_own_that_is_held_back() {
    let (mut sim, server, client, conn) = pair("");
    sim.stall(server);
    let sent = fill(&mut sim, client, conn, 1000);
    sim.drain(client, 60 * SECOND);
    sim.advance(30 * SECOND);
    assert!(sim.handler(client).closes.is_empty());
    sim.resume(server);
    sim.advance(SECOND);
    assert!(!sim.is_running(client) && sim.handler(server).messages.len() == sent);
}

#[test]
fn a_future_that_is_woken_and_never_polled_again_strands_no_other() {
    let (mut sim, [_, client], [served, dialled]) = handles("");
    let second = dialled.clone();
    let mut abandoned = pin!(dialled.recv());
    assert!(
        sim.block_on(Duration::ZERO, poll_fn(|cx| Poll::Ready(abandoned.as_mut().poll(cx))))
            .unwrap()
            .is_pending()
    );
    let received =
        sim.spawner(client).spawn(async move { second.recv().await.unwrap().unwrap().len() });
    sim.settle();
    sim.block_on(SECOND, served.send(b"one")).unwrap().unwrap();
    sim.advance(SECOND);
    assert_eq!(received.take(), Some(3));
}

#[test]
fn a_close_delivers_the_backlog_of_a_subscription_that_has_no_credit() {
    let (mut sim, _, [served, dialled]) = handles("");
    let topic = served.handle().topic("t", TopicOptions::new()).unwrap();
    let subscription = sim.block_on(SECOND, dialled.subscribe("t", Lag::Hold)).unwrap().unwrap();
    (0..1200).for_each(|_| _ = sim.block_on(SECOND, topic.publish(b"")).unwrap().unwrap());
    sim.advance(SECOND);
    assert_eq!(topic.subscribers()[0].waiting, 1200 - 1024);
    sim.block_on(SECOND, served.close()).unwrap().unwrap();
    assert_eq!(std::iter::from_fn(|| subscription.recv().wait(HOUR).ok()).count(), 1200);
}

#[test]
fn a_simulation_finishes_a_drain_and_never_blocks() {
    let (mut sim, server, client, conn) = pair("");
    sim.with(client, |_, cx| cx.close(conn));
    sim.drain(server, HOUR);
    sim.settle();
    assert!(!sim.is_running(server));

    let (_, handle) = sim.start_handle(&config("")).unwrap();
    let (acceptor, patient) =
        (handle.listen(ADDRESS).unwrap(), sidelane::ListenOptions::new().wait_for_address(HOUR));
    assert!(acceptor.accept().wait(HOUR).unwrap_err().to_string().contains("block_on"));
    assert!(matches!(handle.listen_with(ADDRESS, &patient), Err(Error::AddressInUse(_))));
    let (tasks, start) = (sim.spawner(client), sim.now());
    sim.spawner(client).spawn(async move { (tasks.sleep(60 * SECOND).await, drop(acceptor)) });
    sim.listen_with(client, ADDRESS, &patient).unwrap();
    assert_eq!(sim.now() - start, 60 * SECOND);
}

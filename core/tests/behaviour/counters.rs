//! The counters, from another thread and from another process, and the log.

use std::io::Write;
use std::sync::Mutex;
use std::time::Duration;

use sidelane::stats::Snapshot;
use sidelane::{Error, Event};

use crate::harness::*;

tests! {
    ALL: counters_add_up_and_outlive_their_connections,
        calls_are_timed_and_their_failures_counted_on_both_sides,
        another_process_sees_a_stuck_worker;
    SHM: a_process_that_cannot_be_read_is_explained,
        rare_events_are_traced_from_the_control_thread;
}

fn counters_add_up_and_outlive_their_connections(net: &Net) {
    let (mut client, conn, mut server) = net.pair("", Node::echo);
    let (stats, idle) = (client.stats(), client.counters().pool_used_bytes);
    [10, 0, 100_000].into_iter().for_each(|len| client.round_trip(conn, &payload(len, 0)));
    (0..20).for_each(|_| client.post(conn, &[0; 8]));
    client.keeps = true;
    client.until("the echoes", |client| client.seen.len() == 20);
    client.turn();
    let read = || std::thread::scope(|scope| scope.spawn(|| stats.snapshot()).join().unwrap());
    let worker = read().workers.remove(0);
    let (traffic, peer) = (worker.traffic, &worker.connections[0]);
    assert_eq!((traffic.messages_sent, traffic.bytes_sent), (23, 100_170));
    assert_eq!((traffic.messages_received, traffic.bytes_received), (23, 100_170));
    assert_eq!((peer.traffic, peer.kept_bytes, &peer.peer), (traffic, 160, &server.address));
    assert_eq!(peer.pid, net.is_shm().then(|| server.pid()));
    assert!(worker.pool_used_bytes >= idle + 20 * 64 && worker.busy_share > 0.0);
    client.seen.clear();
    client.until("all is back", |client| client.counters().pool_used_bytes == idle);

    server.freeze();
    // Credit that was on its way must not come after the refusal.
    client.linger(Duration::from_millis(200));
    let sent = client.fill(conn, |_| vec![0; 2000]) as u64;
    let whole = client.alloc(6 * MIB).unwrap();
    assert_eq!(client.alloc(6 * MIB).unwrap_err(), Error::PoolEmpty);
    client.linger(Duration::from_millis(10));
    client.until("the queue shows", |client| client.counters().connections[0].send_queue > 0);
    let worker = client.counters();
    assert_eq!((worker.traffic.refusals, worker.pool_refusals), (1, 1));
    assert_eq!(worker.pool_used_bytes, idle + whole.len() as u64);
    assert!(worker.sleeps > 0);
    assert!(worker.connections[0].credits < if net.is_rdma() { 1 } else { 2000 });

    server.kill();
    client.closed(conn);
    drop(client);
    let worker = read().workers.remove(0);
    assert_eq!((worker.traffic.messages_sent, worker.connections.len()), (23 + sent, 0));
    assert_eq!(Vec::from_iter(worker.closes), [("peer_lost".to_owned(), 1)]);
    assert_eq!(worker.recent_closes[0].peer.as_ref(), Some(&server.address));
    let closes =
        format!("sidelane_closes_total{{worker=\"{}\",reason=\"peer_lost\"}} 1\n", worker.name);
    assert!(read().to_prometheus().contains(&closes));
}

fn calls_are_timed_and_their_failures_counted_on_both_sides(net: &Net) {
    const PAUSE: Duration = Duration::from_millis(30);
    let (mut client, conn, mut server) = net.pair("", |server| {
        server.admit();
        let (slow, ..) = server.next_call();
        std::thread::sleep(PAUSE);
        server.respond(slow, b"").unwrap();
        let (wrong, ..) = server.next_call();
        server.fail(wrong, 7, "wrong").unwrap();
        server.flush();
        hear();
    });
    for (timeout, succeeds) in [(DEADLINE, true), (DEADLINE, false), (PAUSE, false)] {
        client.call(conn, 0, b"", timeout, 0).unwrap();
        assert_eq!(client.response().1.is_ok(), succeeds);
    }
    let sent = Snapshot::of_process(server.pid()).unwrap().workers.remove(0).calls.failures_sent;
    assert_eq!(Vec::from_iter(sent), [("application".to_owned(), 1)]);
    client.call(conn, 0, b"", DEADLINE, 0).unwrap();
    server.kill();
    assert!(client.response().1.is_err());

    let calls = client.counters().calls;
    let expected = serde_json::json!({
        "failed": { "application": 1 },
        "outcome_unknown": { "closed": 1, "timed_out": 1 },
    });
    assert_eq!(serde_json::to_value(calls.failures).unwrap(), expected);
    let latency = calls.latency;
    let quick = latency.bounds_ns.iter().filter(|ns| u128::from(**ns) < PAUSE.as_nanos()).count();
    assert_eq!((latency.counts.iter().sum::<u64>(), latency.samples), (4, 4));
    assert!(latency.counts[quick..].iter().sum::<u64>() >= 2, "{latency:?}");
}

fn another_process_sees_a_stuck_worker(net: &Net) {
    let (mut client, conn, mut server) = net.pair("", |server| {
        server.admit();
        say("ready");
        loop {
            server.endpoint.wait(None);
            server.endpoint.poll(|_, event| {
                if matches!(&event, Event::Message(message) if **message == *b"stick") {
                    say("stuck");
                    hear();
                }
            });
        }
    });
    server.hear();
    client.post(conn, b"stick");
    assert_eq!(server.hear(), "stuck");
    (0..3).for_each(|_| client.post(conn, b"behind"));
    let (pid, long) = (server.pid(), Duration::from_millis(300).as_nanos() as u64);
    let read = || Snapshot::of_process(pid).unwrap().workers.remove(0);
    eventually("it shows as stuck", || read().current_turn_ns > Some(long));
    assert!(read().connections[0].since_progress_ns > long / 2);
    if net.is_shm() {
        assert_eq!(read().connections[0].receive_queue, 4);
    }
    server.say("go on");
    eventually("it goes on", || {
        read().traffic.messages_received == 4 && read().current_turn_ns.is_none()
    });
    assert!(read().longest_turn_ns > long && read().busy_ns > long);
}

fn a_process_that_cannot_be_read_is_explained(net: &Net) {
    let mut server = net.server("stats.serve=false", Node::echo);
    let explanation = |pid| Snapshot::of_process(pid).unwrap_err().to_string();
    assert!(explanation(server.pid()).contains("stats.serve = false"));
    server.kill();
    assert!(explanation(server.pid()).contains("no such process"));
}

static LOG: Mutex<Vec<u8>> = Mutex::new(Vec::new());

struct Log;

impl Write for Log {
    fn write(&mut self, bytes: &[u8]) -> std::io::Result<usize> {
        LOG.lock().unwrap().write(bytes)
    }

    fn flush(&mut self) -> std::io::Result<()> {
        Ok(())
    }
}

fn rare_events_are_traced_from_the_control_thread(net: &Net) {
    let server = net.server("", Node::echo);
    let client = Process::client(&server.address, "", |client| {
        tracing_subscriber::fmt()
            .with_ansi(false)
            .with_thread_names(true)
            .with_writer(|| Log)
            .init();
        let conn = client.dial(&client.address.clone());
        (0..100).for_each(|_| client.round_trip(conn, b"not rare"));
        client.abort(conn);
        client.closed(conn);
        let log = || String::from_utf8(LOG.lock().unwrap().clone()).unwrap();
        eventually("the close is logged", || log().contains("closed"));
        assert!(log().contains("reason=aborted by this side"), "{}", log());
        assert!(
            log().lines().count() == 2 && log().lines().all(|line| line.contains("sidelane-ctl"))
        );
    });
    client.finish();
}

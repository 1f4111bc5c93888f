//! What needs packets that really cross a link.

use std::time::Instant;

use sidelane::{CloseReason, ConnId, Hello, Rights, Window};

use crate::harness::*;

// The last one switches the other host off.
tests! {
    TWO_HOSTS: row_9_every_byte_arrives_through_packet_loss,
        row_7_a_link_that_goes_down_closes_idle_and_busy_connections,
        row_7_a_host_that_loses_power_closes_idle_and_busy_connections;
}

fn serve(server: &mut Node) {
    let window = Window::new(MIB, Rights::ALL).unwrap();
    (0..2).for_each(|_| _ = server.admit_with(&Hello::new().window(&window)));
    std::thread::spawn(|| {
        if hear() == "power off" {
            std::fs::write("/proc/sysrq-trigger", "b").unwrap();
        }
    });
    server.echo();
}

fn connect() -> (Process, Node, [ConnId; 2]) {
    let (server, mut client) = (Process::remote("", serve), Node::new(""));
    let conns = [(); 2].map(|()| client.dial(&server.address));
    conns.iter().for_each(|conn| client.round_trip(*conn, b"connected"));
    (server, client, conns)
}

fn row_9_every_byte_arrives_through_packet_loss(_: &Net) {
    let (_server, mut client, [_, conn]) = connect();
    let (window, message) =
        (client.hello_window.unwrap(), |n| payload([30, 2000, 500, 12_000][n % 4], n));
    shell("tc qdisc add dev rdma0 root netem loss 2%");
    let count = repeats(300, 3000);
    (0..count).for_each(|n| client.post(conn, &message(n)));
    (0..count).for_each(|n| assert!(client.receive() == message(n), "message {n}"));
    client.store(&window, 0, &payload(200 * KIB, 1)).unwrap();
    assert!(client.fetch(&window, 0, 200 * KIB) == payload(200 * KIB, 1));
    shell("tc -s qdisc show dev rdma0 | grep -q 'dropped [1-9]'; tc qdisc del dev rdma0 root");
}

/// Leaves one connection idle and keeps the other busy until both have closed.
fn expect_losses(mut client: Node, [idle, busy]: [ConnId; 2]) {
    let (window, start, mut unfinished) = (client.hello_window.unwrap(), Instant::now(), 0);
    while client.connections().any(|conn| conn == busy) {
        while client.fetch_add(&window, 0, 1, 0).is_ok() {
            unfinished += 1;
        }
        client.until("progress", |client| {
            client.seen.iter().any(|seen| matches!(seen, Seen::Done(..)))
        });
        unfinished -= client.seen.iter().filter(|seen| matches!(seen, Seen::Done(..))).count();
        client.seen.retain(|seen| matches!(seen, Seen::Closed(..)));
    }
    for conn in [busy, idle] {
        assert!(matches!(client.closed(conn), CloseReason::PeerLost(_)));
    }
    eprint!("(both closed after {:.1?}) ", start.elapsed());
    assert_eq!(unfinished, 0, "every operation ends once");
}

fn row_7_a_link_that_goes_down_closes_idle_and_busy_connections(_: &Net) {
    let (_server, client, conns) = connect();
    shell("ip link set rdma0 down");
    expect_losses(client, conns);
    shell("ip link set rdma0 up");
}

fn row_7_a_host_that_loses_power_closes_idle_and_busy_connections(_: &Net) {
    let (mut server, client, conns) = connect();
    server.say("power off");
    expect_losses(client, conns);
}

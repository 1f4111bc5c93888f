//! What needs packets that really cross a link.

use std::time::{Duration, Instant};

use sidelane::{CloseReason, ConnId, Hello, Rights, Transport, Window};

use crate::harness::*;

// The last one switches the other host off.
tests! {
    TWO_HOSTS: a_handshake_whose_last_packet_is_lost_ends_at_the_first_message,
        row_9_every_byte_arrives_through_packet_loss,
        row_10_a_read_that_times_out_never_touches_reused_memory;
    TWO_HOSTS_TCP: row_9_every_byte_arrives_through_packet_loss_over_tcp,
        row_7_behind_a_full_window_a_stopped_peer_lives_until_its_host_falls_silent;
    TWO_HOSTS: row_7_a_link_that_goes_down_closes_idle_and_busy_connections,
        row_7_a_host_that_loses_power_closes_idle_and_busy_connections;
}

/// Mended on drop, so that one failed test does not fail the rest.
struct Fault;

impl Fault {
    fn on_packets(what: &str) -> Self {
        shell(&format!("tc qdisc add dev rdma0 root netem {what}"));
        Self
    }
}

impl Drop for Fault {
    fn drop(&mut self) {
        shell("tc qdisc del dev rdma0 root");
    }
}

fn serve(server: &mut Node) {
    let window = Window::new(MIB, Rights::ALL).unwrap();
    (0..2).for_each(|_| _ = server.admit_with(&Hello::new().window(&window)));
    std::thread::spawn(|| {
        shell(&hear());
    });
    server.echo();
}

fn connect(settings: &str) -> (Process, Node, [ConnId; 2]) {
    connect_over(Transport::Rdma, settings)
}

fn connect_over(transport: Transport, settings: &str) -> (Process, Node, [ConnId; 2]) {
    let (server, mut client) = (Process::remote_over(transport, "", serve), Node::new(settings));
    let conns = [(); 2].map(|()| client.dial(&server.address));
    conns.iter().for_each(|conn| client.round_trip(*conn, b"connected"));
    (server, client, conns)
}

fn a_handshake_whose_last_packet_is_lost_ends_at_the_first_message(_: &Net) {
    // The CM's packets are for queue pair 1, and this one has the attribute 0x14. It is trapped,
    // since Soft-RoCE sends a packet again at once if it hears of a drop.
    shell("tc qdisc add dev rdma0 clsact
           tc filter add dev rdma0 egress protocol ip u32 match u32 1 0xffffff at 32 match u16 0x14 0xffff at 64 action trap");
    let outcome = std::panic::catch_unwind(|| {
        let (server, mut client) = (Process::remote("", Node::echo), Node::new(""));
        let conn = client.dial(&server.address);
        client.round_trip(conn, b"at once");
        shell("tc -s filter show dev rdma0 egress | grep -q 'Sent [1-9]'");
    });
    shell("tc qdisc del dev rdma0 clsact");
    outcome.unwrap();
}

fn row_9_every_byte_arrives_through_packet_loss_over_tcp(net: &Net) {
    row_9_every_byte_arrives_through_packet_loss(net);
}

fn row_9_every_byte_arrives_through_packet_loss(net: &Net) {
    let (_server, mut client, [_, conn]) = connect_over(net.transport, "");
    let (window, message) =
        (client.hello_window.unwrap(), |n| payload([30, 2000, 500, 12_000][n % 4], n));
    let _lossy = Fault::on_packets("loss 2%");
    let count = repeats(300, 3000);
    (0..count).for_each(|n| client.post(conn, &message(n)));
    (0..count).for_each(|n| assert!(client.receive() == message(n), "message {n}"));
    client.store(&window, 0, &payload(200 * KIB, 1)).unwrap();
    assert!(client.fetch(&window, 0, 200 * KIB) == payload(200 * KIB, 1));
    shell("tc -s qdisc show dev rdma0 | grep -q 'dropped [1-9]'");
}

fn row_10_a_read_that_times_out_never_touches_reused_memory(_: &Net) {
    let (mut server, mut client, [_, conn]) =
        connect("pool.size=2MiB timeouts.operation=300ms rdma.ack_timeout=22");
    // It is the answer that is late, so the bytes do come, after their buffer was given up.
    server.say("tc qdisc add dev rdma0 root netem delay 2s; echo slowed; sleep 4; tc qdisc del dev rdma0 root; echo mended");
    server.hear();
    let (window, buf) = (client.hello_window.unwrap(), client.alloc(MIB).unwrap());
    client.read(&window, 0, buf, 0).unwrap();
    assert_eq!(client.done(0).err(), Some(sidelane::Error::Interrupted));
    assert!(client.closed(conn).to_string().contains("timeouts.operation"));
    crate::one_sided::expect_canary_to_survive(&mut client, MIB, Duration::from_secs(3));
    server.hear();
}

/// The guests' Linux probes a full window ever more rarely, so only the peer's keep-alive shows that it lives.
fn row_7_behind_a_full_window_a_stopped_peer_lives_until_its_host_falls_silent(net: &Net) {
    let mut server = Process::remote_over(net.transport, "", |server| {
        (0..3).for_each(|_| _ = server.admit());
        say("no longer polling");
        shell(&hear());
    });
    let mut client = Node::new("");
    let [idle, busy, full] = [(); 3].map(|()| client.dial(&server.address));
    server.hear();
    crate::tcp::fill_window(&mut client, full);
    // By now the probes are more than `tcp.timeout` apart.
    client.linger(Duration::from_secs(13));
    assert!(client.seen.is_empty(), "{:?}", client.seen);

    server.say("tc qdisc add dev rdma0 root netem loss 100%; sleep 8; tc qdisc del dev rdma0 root");
    let start = Instant::now();
    client.linger(Duration::from_secs(1));
    client.post(busy, b"unheard");
    // The link comes back soon, so one that is not given up on in time never is.
    for conn in [idle, busy, full] {
        assert!(
            matches!(client.closed(conn), CloseReason::PeerLost(why) if why.contains("tcp.timeout"))
        );
    }
    eprint!("(all closed {:.1?} after the order to fall silent) ", start.elapsed());
    server.finish();
}

/// Leaves one connection idle and keeps the other busy until both have closed.
fn expect_losses(mut client: Node, [idle, busy]: [ConnId; 2]) {
    let (window, mut answered_at, mut unfinished) =
        (client.hello_window.unwrap(), Instant::now(), 0);
    while client.connections().any(|conn| conn == busy) {
        while client.fetch_add(&window, 0, 1, 0).is_ok() {
            unfinished += 1;
        }
        client.until("progress", |client| {
            client.seen.iter().any(|seen| matches!(seen, Seen::Done(..)))
        });
        if client.seen.iter().any(|seen| matches!(seen, Seen::Done(_, Ok(_)))) {
            answered_at = Instant::now();
        }
        unfinished -= client.seen.iter().filter(|seen| matches!(seen, Seen::Done(..))).count();
        client.seen.retain(|seen| matches!(seen, Seen::Closed(..)));
    }
    for conn in [busy, idle] {
        let reason = client.closed(conn);
        assert!(matches!(reason, CloseReason::PeerLost(_)), "{reason}");
    }
    eprint!("(both closed {:.1?} after the last answer) ", answered_at.elapsed());
    assert_eq!(unfinished, 0, "every operation ends once");
}

fn row_7_a_link_that_goes_down_closes_idle_and_busy_connections(_: &Net) {
    // The peer does not poll meanwhile, because Soft-RoCE takes no more connections once it has
    // tried to disconnect on a link that is down.
    let mut server = Process::remote("", |server| {
        let window = Window::new(8, Rights::ALL).unwrap();
        (0..2).for_each(|_| _ = server.admit_with(&Hello::new().window(&window)));
        shell(&hear());
    });
    let mut client = Node::new("");
    let conns = [(); 2].map(|()| client.dial(&server.address));
    server.say("ip link set rdma0 down; sleep 10; ip link set rdma0 up");
    expect_losses(client, conns);
    server.finish();
}

fn row_7_a_host_that_loses_power_closes_idle_and_busy_connections(_: &Net) {
    let (mut server, client, conns) = connect("");
    server.say("echo b >/proc/sysrq-trigger");
    expect_losses(client, conns);
}

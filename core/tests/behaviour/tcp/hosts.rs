//! Peers that stop, and links that die. Each test has a network of its own, with loopback alone.

use std::time::{Duration, Instant};

use sidelane::{CloseReason, ConnId, Error, Transport};

use crate::harness::*;

tests! {
    TCP_AND_TLS: row_6_a_stopped_peer_behind_a_full_window_is_not_dead,
        row_7_a_dead_link_closes_idle_busy_and_full_connections;
    TCP: wildcards_host_names_and_ipv6_work;
}

pub fn in_own_network(script: Script) {
    in_own_network_over(Transport::Tcp, script);
}

/// The script finds a loopback address of that transport in its node.
fn in_own_network_over(transport: Transport, script: Script) {
    let wrapper = [
        "unshare",
        "--map-root-user",
        "--net",
        "sh",
        "-ec",
        r#"ip link set lo up; exec "$@""#,
        "-",
    ];
    let address = format!("{transport}://127.0.0.1:0");
    Process::wrapped(&wrapper, "client", &address, "pool.size=64MiB", script).finish();
}

/// Sends to a stopped peer until its kernel takes no more, and says how many messages that was.
pub fn fill_window(client: &mut Node, conn: ConnId) -> usize {
    let count = client.fill(conn, |n| payload(MIB, n));
    let port = client.peer(conn).unwrap().address.port().unwrap();
    eventually("the kernel probes a closed window", || {
        client.turn();
        let sockets = std::fs::read_to_string("/proc/net/tcp").unwrap();
        let mut rows = sockets.lines().map(|line| Vec::from_iter(line.split_whitespace()));
        rows.any(|row| row[2].ends_with(&format!(":{port:04X}")) && row[5].starts_with("04:"))
    });
    count
}

fn echo_server(client: &Node) -> Process {
    Process::server(&client.address, "pool.size=64MiB", Node::echo)
}

fn row_6_a_stopped_peer_behind_a_full_window_is_not_dead(net: &Net) {
    in_own_network_over(net.transport, |client| {
        let server = echo_server(client);
        let [idle, full] = [(); 2].map(|()| client.dial(&server.address));
        server.freeze();
        let count = fill_window(client, full);
        // Twice `tcp.timeout`.
        client.linger(Duration::from_secs(repeats(8, 60) as u64));
        assert!(client.seen.is_empty(), "{:?}", client.seen);
        server.thaw();
        (0..count).for_each(|n| assert!(client.receive() == payload(MIB, n)));
        client.round_trip(idle, b"still there");
    });
}

fn row_7_a_dead_link_closes_idle_busy_and_full_connections(net: &Net) {
    in_own_network_over(net.transport, |client| {
        let server = echo_server(client);
        let [idle, busy, late, full] = [(); 4].map(|()| client.dial(&server.address));
        server.freeze();
        fill_window(client, full);
        shell("ip link set lo down");
        let start = Instant::now();
        client.post(busy, b"unheard");
        // This stops the kernel's keep-alive, which was about to give up.
        client.linger(Duration::from_secs(2));
        assert!(matches!(client.send(late, b"unheard"), Ok(()) | Err(Error::Closed)));
        for conn in [idle, busy, late, full] {
            let reason = client.closed(conn);
            assert!(
                matches!(reason, CloseReason::PeerLost(why) if why.contains("tcp.timeout")),
                "{reason}"
            );
        }
        eprint!("(all closed after {:.1?}) ", start.elapsed());
        // By itself the kernel takes 15 s at the least, and a quarter of an hour before Linux 6.15.
        assert!(start.elapsed() < Duration::from_secs(12));
        shell("ip address flush dev lo");
        assert!(matches!(client.refusal(&server.address), CloseReason::Unreachable(_)));
    });
}

fn wildcards_host_names_and_ipv6_work(_: &Net) {
    in_own_network(|client| {
        let mut cases = vec![
            ("*", vec!["127.0.0.1", "127.0.0.2", "localhost"]),
            ("localhost", vec!["localhost"]),
        ];
        if std::fs::read_to_string("/proc/net/if_inet6").is_ok_and(|found| found.contains("lo")) {
            cases.push(("[::]", vec!["[::1]", "127.0.0.1"]));
        }
        for (listen_at, hosts) in cases {
            let server = Process::server(&format!("tcp://{listen_at}:0"), "", Node::echo);
            for host in hosts {
                let conn = client
                    .dial(&format!("tcp://{host}:{}", server.address.rsplit(':').next().unwrap()));
                client.round_trip(conn, b"found");
            }
        }
    });
}

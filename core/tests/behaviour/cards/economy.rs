//! What a message, a transfer and a connection cost a card, seen from this side of the driver.

use std::time::Duration;

use rdma_sys::ibv_wr_opcode::{IBV_WR_RDMA_READ, IBV_WR_RDMA_WRITE, IBV_WR_SEND};
use sidelane::{ConnId, Hello, Piece, Rights, Window};

use super::tap;
use crate::harness::*;

tests! {
    RDMA: a_busy_connection_has_256_kib_in_flight,
        messages_of_up_to_8_kib_need_no_read,
        a_short_message_goes_inline,
        scattered_pieces_and_receives_are_posted_in_chains,
        a_deep_window_goes_to_whoever_is_busy,
        frozen_peers_leave_a_healthy_one_its_depth,
        one_of_many_connections_does_everything,
        frozen_peers_of_lean_connections_hold_no_shared_buffer,
        a_shared_buffer_brings_nothing_from_its_last_connection,
        a_write_that_takes_a_receive_is_no_packet;
    GUEST_RDMA: a_frozen_host_leaves_a_deep_window_for_another;
}

/// The default pool, and so the default buffers.
const DEFAULTS: &str = "pool.size=64MiB rdma.shared_buffers=4MiB";

fn bytes_sent() -> usize {
    tap::posts(IBV_WR_SEND).iter().map(|post| post.len() as usize).sum()
}

fn reads() -> usize {
    tap::posts(IBV_WR_RDMA_READ).len()
}

/// Sends to a peer that takes nothing, until so much is on the wire or there is no room for a while.
fn bytes_in_flight(node: &mut Node, conn: ConnId, len: usize, flushes_each: bool) -> usize {
    let (before, body) = (bytes_sent(), payload(len, 0));
    for _ in 0..3 {
        while node.send(conn, &body).is_ok() {
            if flushes_each {
                node.flush();
            }
        }
        node.linger(Duration::from_millis(100));
    }
    bytes_sent() - before
}

fn a_busy_connection_has_256_kib_in_flight(net: &Net) {
    tap::install();
    for (len, flushes_each) in [(2 * KIB, true), (2 * KIB, false), (1200, true), (32, true)] {
        let (mut client, conn, server) = net.pair(DEFAULTS, Node::echo);
        client.round_trip(conn, b"it is open");
        server.freeze();
        let in_flight = bytes_in_flight(&mut client, conn, len, flushes_each);
        assert!(in_flight >= 256 * KIB, "{in_flight} bytes in messages of {len}");
    }
}

fn messages_of_up_to_8_kib_need_no_read(net: &Net) {
    tap::install();
    let (mut client, conn, _server) = net.pair(DEFAULTS, Node::echo);
    for (token, len) in [8 * KIB, 4 * KIB, 2 * KIB + 1].into_iter().enumerate() {
        let body = payload(len, token);
        client.round_trip(conn, &body);
        client.call(conn, 0, &body, DEADLINE, token as u64).unwrap();
        assert!(client.response() == (token as u64, Ok(body.clone())));
        (0..100).for_each(|_| client.post(conn, &body));
        assert!((0..100).all(|_| client.receive() == body));
    }
    assert_eq!(reads(), 0);
    client.until("the pool is whole", |client| client.counters().connections[0].lent_bytes == 0);
    client.round_trip(conn, &payload(8 * KIB + 1, 0));
    assert_eq!(reads(), 1);
}

fn a_short_message_goes_inline(net: &Net) {
    let is_iwarp = tap::install();
    let (mut client, conn, _server) = net.pair("", Node::echo);
    // siw takes 80 bytes at most.
    let len = if is_iwarp { 64 } else { 200 };
    client.round_trip(conn, &payload(len, 0));
    let posts = tap::posts(IBV_WR_SEND);
    assert!(posts.iter().find(|post| post.len() as usize > len).unwrap().is_inline);
}

fn offer_a_window(server: &mut Node) {
    let window = Window::new(8 * MIB, Rights::READ | Rights::WRITE).unwrap();
    loop {
        match server.next() {
            Seen::Request(request) => {
                drop(server.accept_with(request, &Hello::new().window(&window)))
            }
            Seen::Message(conn, _, body) => server.post(conn, &body),
            _ => {}
        }
    }
}

/// Writes a thousand pieces and reads them back, and gives the calls that each direction took.
fn scatter_and_gather(client: &mut Node, len: usize) -> [usize; 2] {
    let theirs = client.hello_window.unwrap();
    let piece = |at: usize| Piece { local: at * len, remote: (999 - at) * 2 * len, len };
    let (pieces, bytes) = (Vec::from_iter((0..1000).map(piece)), payload(1000 * len, len));
    let [source, sink] = [(); 2].map(|()| Window::new(bytes.len(), Rights::NONE).unwrap());
    source.write(0, &bytes).unwrap();
    let calls = [IBV_WR_RDMA_WRITE, IBV_WR_RDMA_READ].map(|opcode| {
        let chains =
            || tap::posts(opcode).iter().filter(|post| post.is_first && post.len() > 0).count();
        let before = chains();
        match opcode {
            IBV_WR_RDMA_WRITE => client.write_many(&theirs, &source, &pieces, 0).unwrap(),
            _ => client.read_many(&theirs, &sink, &pieces, 0).unwrap(),
        }
        wait_for!(client, Seen::Transferred(_, result) => result).unwrap();
        chains() - before
    });
    let mut gathered = vec![0; bytes.len()];
    sink.read(0, &mut gathered).unwrap();
    assert!(gathered == bytes);
    calls
}

fn scattered_pieces_and_receives_are_posted_in_chains(net: &Net) {
    tap::install();
    let (mut client, conn, _server) = net.pair("", offer_a_window);
    for len in [8, 4 * KIB] {
        let calls = scatter_and_gather(&mut client, len);
        assert!(calls.iter().all(|calls| (1..=1000 / 16).contains(calls)), "{calls:?} for {len}");
    }
    let before = tap::receive_posts();
    (0..60).for_each(|_| client.round_trip(conn, b"ping"));
    assert!((1..60).contains(&(tap::receive_posts() - before)));
}

/// Exchanges messages that are read unless this side's window is deep, until one is not.
fn exchange_until_deep(client: &mut Node, conn: ConnId) {
    let mut seed = 0;
    eventually("the window is deep", || {
        let before = reads();
        seed += 1;
        client.round_trip(conn, &payload(8 * KIB, seed));
        reads() == before
    });
}

fn a_deep_window_goes_to_whoever_is_busy(net: &Net) {
    tap::install();
    let (mut client, first, server) = net.pair("", Node::echo);
    let conns = [first, client.dial(&server.address), client.dial(&server.address)];
    let mut random = random();
    for &busy in conns.iter().cycle().take(6) {
        exchange_until_deep(&mut client, busy);
        for &conn in &conns {
            let mut size = || if conn == busy { random.usize(..10 * KIB) } else { 8 };
            let bodies = Vec::from_iter(
                (0..if conn == busy { 200 } else { 1 }).map(|seed| payload(size(), seed)),
            );
            bodies.iter().for_each(|body| client.post(conn, body));
            assert!(bodies.iter().all(|body| client.receive() == *body));
        }
    }
}

fn frozen_peers_leave_a_healthy_one_its_depth(net: &Net) {
    tap::install();
    let (mut client, healthy, server) = net.pair(DEFAULTS, Node::echo);
    exchange_until_deep(&mut client, healthy);
    let mut frozen = Vec::from_iter((0..5).map(|_| net.server(DEFAULTS, Node::echo)));
    let conns =
        Vec::from_iter(frozen.iter().flat_map(|peer| [(); 3].map(|()| client.dial(&peer.address))));
    conns.iter().for_each(|conn| client.round_trip(*conn, b"it is open"));
    frozen.iter().for_each(Process::freeze);
    // Together they are sent more than the shared buffers hold.
    let body = payload(2 * KIB, 1);
    let mut sent = vec![0; conns.len()];
    eventually("each has its fill", || {
        client.turn();
        conns
            .iter()
            .zip(&mut sent)
            .for_each(|(conn, sent)| *sent += client.fill(*conn, |_| body.clone()));
        sent.iter().all(|sent| sent * body.len() >= 32 * KIB)
    });
    exchange_until_deep(&mut client, healthy);
    server.freeze();
    assert!(bytes_in_flight(&mut client, healthy, 2 * KIB, false) >= 256 * KIB);
    frozen.drain(1..);
    frozen[0].thaw();
    assert!((0..sent[..3].iter().sum()).all(|_| client.receive() == body));
}

fn a_frozen_host_leaves_a_deep_window_for_another(net: &Net) {
    tap::install();
    let (mut client, first, frozen) = net.pair(DEFAULTS, Node::echo);
    let conns = Vec::from_iter((0..7).map(|_| client.dial(&frozen.address)).chain([first]));
    for conn in conns.iter().cycle().take(5 * conns.len()) {
        client.round_trip(*conn, &payload(8 * KIB, 0));
    }
    frozen.freeze();
    // The guest's other address makes it another host.
    let healthy = Process::server("rdma://[2001:db8::1]:0", DEFAULTS, Node::echo);
    let conn = client.dial(&healthy.address);
    exchange_until_deep(&mut client, conn);
}

fn one_of_many_connections_does_everything(net: &Net) {
    tap::install();
    // Room for 32 connections of 76 entries, 8 of 29 and a deep window. 40 of the former would not fit.
    let (mut client, _, server) = net.pair("rdma.completion_queue=2688", offer_a_window);
    let last = (1..40).map(|_| client.dial(&server.address)).last().unwrap();
    exchange_until_deep(&mut client, last);
    for len in [0, 32, 2 * KIB, 8 * KIB, 100 * KIB] {
        let bodies = Vec::from_iter((0..30).map(|seed| payload(len, seed)));
        bodies.iter().for_each(|body| client.post(last, body));
        assert!(bodies.iter().all(|body| client.receive() == *body));
    }
    let calls = scatter_and_gather(&mut client, 64);
    // Its queue holds one chain of 16, and is refilled when half of that has completed.
    assert!(calls.iter().all(|calls| *calls <= 1000 / 8), "{calls:?}");
    let window = client.hello_window.unwrap();
    for token in 0..100 {
        let write = |endpoint: &mut sidelane::Endpoint| {
            let buf = endpoint.alloc(8)?;
            Ok(endpoint.write(&window, 0, buf, token)?)
        };
        client.insist(write).unwrap();
    }
    (0..100).for_each(|token| drop(client.done(token).unwrap()));
}

fn frozen_peers_of_lean_connections_hold_no_shared_buffer(net: &Net) {
    tap::install();
    // 132 buffers, which give one host a third deep window unless more than three are missing.
    let (mut client, _, healthy) = net.pair("rdma.shared_buffers=3185KiB", Node::echo);
    let frozen = net.server("rdma.shared_buffers=0", Node::echo);
    let conns = Vec::from_iter((0..52).map(|_| client.dial(&frozen.address)));
    let late = client.dial(&healthy.address);
    client.round_trip(conns[51], b"it is open");
    frozen.freeze();
    let sent = client.fill(conns[51], |n| payload(2 * KIB, n));
    conns[32..51].iter().for_each(|conn| _ = client.fill(*conn, |n| payload(2 * KIB, n)));
    exchange_until_deep(&mut client, late);
    frozen.thaw();
    for n in 0..sent {
        let echo = wait_for!(client, Seen::Message(id, _, body) if *id == conns[51] => body);
        assert!(echo == payload(2 * KIB, n));
    }
}

fn a_shared_buffer_brings_nothing_from_its_last_connection(net: &Net) {
    const SECRET: [u8; 8 * KIB] = [0xaa; 8 * KIB];
    tap::install();
    let (mut client, first, server) = net.pair(DEFAULTS, Node::echo);
    let second = client.dial(&server.address);
    (0..3).for_each(|_| client.round_trip(first, &SECRET));
    let before = tap::posts(IBV_WR_SEND).len();
    (0..5000).for_each(|_| client.insist(|endpoint| endpoint.send(second, &[1])).unwrap());
    assert!((0..5000).all(|_| client.receive() == [1]));
    let posts = tap::posts(IBV_WR_SEND).split_off(before);
    assert!(posts.iter().any(|post| post.bytes.len() > SECRET.len()));
    assert!(posts.iter().all(|post| !post.bytes.windows(4).any(|four| four == &SECRET[..4])));
}

fn a_write_that_takes_a_receive_is_no_packet(net: &Net) {
    if tap::install() {
        return eprint!("(iWARP has no such write) ");
    }
    let (mut client, _, mut server) = net.pair("", |server| {
        let window = Window::new(MIB, Rights::WRITE).unwrap();
        loop {
            let conn = server.admit_with(&Hello::new().window(&window));
            say(server.closed(conn));
            assert!(server.seen.iter().all(|seen| !matches!(seen, Seen::Message(..))));
        }
    });
    tap::ADDS_WORDS.store(true, std::sync::atomic::Ordering::SeqCst);
    for len in [100 * KIB, 48] {
        let window = client.hello_window.unwrap();
        let _ = client.store(&window, 0, &vec![0; len]);
        let reason = server.hear();
        assert!(reason.contains("a packet is cut short"), "{reason}");
        client.dial(&server.address);
    }
}

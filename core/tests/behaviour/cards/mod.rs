//! Rules that cards keep and software drivers forgive, seen from this side of the driver.

pub mod economy;
mod tap;

use std::io::Write;
use std::sync::atomic::Ordering::SeqCst;

use rdma_sys::ibv_wr_opcode::{IBV_WR_RDMA_READ, IBV_WR_RDMA_WRITE, IBV_WR_RDMA_WRITE_WITH_IMM};
use sidelane::stream::{Listener, Stream};
use sidelane::{CloseReason, Hello, Piece, Rights, Window};

use crate::harness::*;

tests! {
    RDMA: two_grants_of_one_window_never_share_a_name,
        a_failed_poll_ends_its_connections_and_skips_no_message,
        a_heartbeat_has_an_entry_and_a_deadline,
        a_streams_peer_waits_briefly_for_a_receive,
        on_iwarp_alone_reads_land_outside_the_pool_and_a_server_lets_its_client_begin;
}

fn two_grants_of_one_window_never_share_a_name(net: &Net) {
    let is_iwarp = tap::install();
    let (mut client, conn, _server) = net.pair("", |server| {
        let (conn, window) = (server.admit(), Window::new(KIB, Rights::WRITE).unwrap());
        loop {
            server.send_window(conn, &window, &[]).unwrap();
            server.receive();
            server.revoke(&window).unwrap();
            wait_for!(server, Seen::Revoked(result) => result).unwrap();
        }
    });
    for _ in 0..5 {
        let window = wait_for!(client, Seen::Window(window, _) => window);
        client.store(&window, 0, b"mine").unwrap();
        client.post(conn, b"next");
    }
    let writes = tap::posts(IBV_WR_RDMA_WRITE).into_iter().filter(|post| !post.is_heartbeat());
    // siw takes no alias for an address, and draws its keys at random.
    let name =
        |(address, key): (u64, u32)| if is_iwarp { key.into() } else { address / KIB as u64 };
    assert_eq!(
        std::collections::BTreeSet::from_iter(writes.map(|post| name(post.remote))).len(),
        5
    );
}

fn a_failed_poll_ends_its_connections_and_skips_no_message(net: &Net) {
    tap::install();
    let (mut client, busy, server) = net.pair("rdma.heartbeat=60s", Node::echo);
    let idle = client.dial(&server.address);
    client.round_trip(busy, b"before");
    tap::SPOILS_A_POLL.store(true, SeqCst);
    client.post(busy, b"dropped");
    client.until("the poll fails", |_| !tap::SPOILS_A_POLL.load(SeqCst));
    let _ = client.send(busy, b"behind it");
    for conn in [busy, idle] {
        let reason = client.closed(conn);
        assert!(reason.to_string().contains("completions"), "{reason}");
    }
    assert!(client.seen.is_empty(), "{:?}", client.seen);
    for _ in 0..2 {
        let conn = client.dial(&server.address);
        client.round_trip(conn, &payload(100 * KIB, 0));
    }
}

fn a_heartbeat_has_an_entry_and_a_deadline(net: &Net) {
    tap::install();
    let (mut client, conn, _server) = net.pair("timeouts.operation=1s rdma.retries=1", Node::echo);
    client.until("two heartbeats", |_| tap::posts(IBV_WR_RDMA_WRITE).len() > 1);
    let heartbeat = tap::posts(IBV_WR_RDMA_WRITE).remove(0);
    assert!(
        matches!((&heartbeat.entries[..], heartbeat.remote), ([(1.., 0)], (_, 1..))),
        "{heartbeat:?}"
    );
    tap::SILENCES_HEARTBEATS.store(true, SeqCst);
    let reason = client.closed(conn);
    assert!(matches!(reason, CloseReason::PeerLost(why) if why.contains("heartbeat")), "{reason}");
}

fn a_streams_peer_waits_briefly_for_a_receive(net: &Net) {
    let is_iwarp = tap::install();
    let listener = Listener::bind_with(net.address(), &config("")).unwrap();
    let client = Stream::connect_with(listener.local_addr(), &config(""));
    if is_iwarp {
        return assert!(client.unwrap_err().to_string().contains("iWARP"));
    }
    let mut streams = [client.unwrap(), listener.accept().unwrap().0];
    streams.iter_mut().for_each(|stream| stream.write_all(b"hello").unwrap());
    let waits =
        Vec::from_iter(tap::posts(IBV_WR_RDMA_WRITE_WITH_IMM).iter().map(tap::Post::unready_wait));
    assert!(waits.len() > 1 && waits.iter().all(|wait| *wait == 14), "{waits:?}");
}

fn on_iwarp_alone_reads_land_outside_the_pool_and_a_server_lets_its_client_begin(net: &Net) {
    let is_iwarp = tap::install();
    let mut server = Node::new("");
    let address = server.listen(net.address()).unwrap().address().to_string();
    let _client = Process::client(&address, "", |client| {
        let window = Window::new(MIB, Rights::READ).unwrap();
        window.write(0, &payload(MIB, 1)).unwrap();
        let options = sidelane::ConnectOptions::new().hello(Hello::new().window(&window));
        let conn = client.endpoint.connect_with(&client.address, &options).unwrap();
        client.established(conn);
        client.echo();
    });
    let request = server.request();
    let conn = server.accept(request).unwrap();
    server.send(conn, b"the server speaks first").unwrap();
    server.established(conn);
    assert_eq!(server.receive(), b"the server speaks first");
    assert_eq!(matches!(tap::calls()[0], tap::Call::Received), is_iwarp);

    let (theirs, buf) = (server.hello_window.unwrap(), server.alloc(MIB).unwrap());
    let in_pool = buf.as_ptr() as u64;
    server.read(&theirs, 0, buf, 0).unwrap();
    assert!(matches!(server.done(0), Ok(sidelane::Outcome::Read(buf)) if *buf == payload(MIB, 1)));
    assert_eq!(tap::posts(IBV_WR_RDMA_READ)[0].entries[0].0 != in_pool, is_iwarp);

    let ours = Window::new(MIB, Rights::READ).unwrap();
    let pieces =
        [Piece { local: 300_001, remote: 5, len: 700_000 }, Piece { local: 0, remote: 9, len: 3 }];
    server.read_many(&theirs, &ours, &pieces, 0).unwrap();
    wait_for!(server, Seen::Transferred(_, result) => result).unwrap();
    for Piece { local, remote, len } in pieces {
        let mut bytes = vec![0; len];
        ours.read(local, &mut bytes).unwrap();
        assert!(bytes == payload(MIB, 1)[remote..][..len]);
    }
}

//! Peers that break the protocol, written from `docs/wire-formats.md` alone.
#![allow(unsafe_code)]

use std::io::IoSlice;
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, OwnedFd};

use rustix::fs::{MemfdFlags, SealFlags};
use rustix::net::{self, SendAncillaryBuffer, SendAncillaryMessage, SendFlags, SocketAddrUnix};
use sidelane::mempool::{Region, RegionOptions};
use sidelane::{CloseReason, ConnId, Policy};

use crate::harness::*;

tests! {
    SHM: row_13_a_peer_that_breaks_the_rules_loses_only_its_own_connection,
        row_13_short_or_unsealed_memory_is_refused,
        row_13_random_scribbles_are_harmless,
        row_24_a_client_that_says_nothing_times_out;
    BOTH: row_24_a_bad_hello_is_refused_with_a_reason;
}

const RING: usize = 1024;
const PADDED: u64 = 1 << 39;
const TAGGED: u64 = 1 << 63;
const SEGMENT: usize = RING + (64 + 3) * KIB;

fn hello() -> Vec<u8> {
    let mut hello = b"SL\x01\x00\x00\x0b\x10\xd8".to_vec();
    hello.resize(56, 0);
    hello
}

fn open_socket(address: &str) -> OwnedFd {
    let socket = net::socket(net::AddressFamily::UNIX, net::SocketType::SEQPACKET, None).unwrap();
    net::sockopt::set_socket_timeout(&socket, net::sockopt::Timeout::Recv, Some(DEADLINE)).unwrap();
    net::connect(&socket, &SocketAddrUnix::new(address.trim_start_matches("shm://")).unwrap())
        .unwrap();
    socket
}

fn read_packet(socket: &OwnedFd) -> Vec<u8> {
    let mut packet = [0; 256];
    let len = rustix::io::read(socket, &mut packet).unwrap();
    packet[..len].to_vec()
}

fn memory(len: usize) -> Region {
    let mut options = RegionOptions::new(len);
    options.hugepages = Policy::Off;
    let region = Region::new(&options).unwrap();
    region.mapping().write(0, &1_u64.to_le_bytes());
    region
}

/// A server in this process, with an honest client in another.
struct Victim {
    node: Node,
    address: String,
    honest: ConnId,
    _client: Process,
}

impl Victim {
    fn new(net: &Net) -> Self {
        let mut node = Node::new("workers.idle=spin");
        let address = node.listen(net.address()).unwrap().address().to_string();
        let _client = Process::client(&address, "", |client| {
            (client.dial(&client.address.clone()), client.echo()).1
        });
        Self { honest: node.admit(), node, address, _client }
    }

    /// Shakes hands, passing this segment and this wake-up descriptor.
    fn meet(&mut self, segment: &OwnedFd, bell: Option<&OwnedFd>) -> (ConnId, OwnedFd) {
        let socket = open_socket(&self.address);
        rustix::io::write(&socket, &hello()).unwrap();
        let request = self.node.request();
        let conn = self.node.accept(request).unwrap();
        assert_eq!(read_packet(&socket)[..4], *b"\x01SL\x01");
        let (pool, eventfd) = (
            memory(8192).file(),
            rustix::event::eventfd(0, rustix::event::EventfdFlags::CLOEXEC).unwrap(),
        );
        let files = [segment.as_fd(), pool.as_fd(), bell.unwrap_or(&eventfd).as_fd()];
        let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(3))];
        let mut control = SendAncillaryBuffer::new(&mut space);
        control.push(SendAncillaryMessage::ScmRights(&files));
        net::sendmsg(&socket, &[IoSlice::new(&[3])], &mut control, SendFlags::empty()).unwrap();
        (conn, socket)
    }

    /// These peers ring no bell, so this polls.
    #[track_caller]
    fn expect_violation(&mut self, conn: ConnId, expected: &str) {
        eventually(expected, || {
            (self.node.turn(), self.node.connections().all(|open| open != conn)).1
        });
        let reason = self.node.closed(conn);
        assert!(
            matches!(reason, CloseReason::Protocol(text) if text.contains(expected)),
            "{reason}"
        );
        self.node.seen.clear();
        self.node.round_trip(self.honest, &payload(5000, 0));
    }
}

fn put_frame(segment: &Region, position: usize, kind: u64, body_len: u64, body: &[u8]) {
    segment.mapping().write(RING + position + 8, body);
    let word = body_len << 40 | PADDED | position as u64 | kind;
    segment.mapping().write(RING + position, &word.to_le_bytes());
}

fn put_tag(segment: &Region, position: usize, [kind, number, serial]: [u64; 3]) {
    let tag = [(kind | number << 32).to_le_bytes(), serial.to_le_bytes()].concat();
    put_frame(segment, position, 1 | TAGGED | 16 << 32, 0, &tag);
}

fn loan(offset: u64, len: u32, number: u32) -> Vec<u8> {
    [&offset.to_le_bytes()[..], &len.to_le_bytes(), &number.to_le_bytes()].concat()
}

fn row_13_a_peer_that_breaks_the_rules_loses_only_its_own_connection(net: &Net) {
    type Misdeed = fn(&Region, &mut Node, ConnId);
    let misdeeds: [(&str, Misdeed); 13] = [
        ("wrong length", |ring, _, _| put_frame(ring, 0, 1 | TAGGED, 0, &[])),
        ("no known kind", |ring, _, _| put_tag(ring, 0, [11, 0, 0])),
        ("no such subscription", |ring, _, _| put_tag(ring, 0, [8, 0, 1])),
        ("no known policy", |ring, _, _| put_tag(ring, 0, [5, 0, 3])),
        ("out of order", |ring, node, conn| {
            node.subscribe(conn, "prices", sidelane::Lag::Skip).unwrap();
            put_tag(ring, 0, [7, 0, 10]);
            put_tag(ring, 64, [8, 0, 11]);
        }),
        ("longer than agreed", |ring, _, _| put_frame(ring, 0, 1, 0xff_ffff, &[])),
        ("longer than agreed", |ring, _, _| {
            put_frame(ring, 128, 1, 2049, &[]);
            put_frame(ring, 64, 1, 8, &[]);
            put_frame(ring, 0, 1, 8, &[]);
        }),
        ("wrong length", |ring, _, _| put_frame(ring, 0, 2, 15, &[])),
        ("outside the sender's pool", |ring, _, _| {
            put_frame(ring, 0, 2, 16, &loan(u64::MAX - 8, 4096, 0))
        }),
        ("out of range or in use", |ring, _, _| put_frame(ring, 0, 2, 16, &loan(0, 4096, 256))),
        ("out of range or in use", |ring, node, _| {
            node.keeps = true;
            [0, 64]
                .into_iter()
                .for_each(|position| put_frame(ring, position, 2, 16, &loan(0, 4096, 7)));
            eventually("the first is kept", || (node.turn(), !node.seen.is_empty()).1);
            node.keeps = false;
        }),
        ("further than was written", |ring, node, conn| {
            ring.mapping().write(128, &u64::MAX.to_le_bytes());
            node.fill(conn, |_| vec![0; 1000]);
        }),
        ("not lent", |ring, node, conn| {
            let free = node.pool_free();
            (0..2).for_each(|_| node.send(conn, &[0; 8192]).unwrap());
            ring.mapping().write(384, &1_u64.to_le_bytes());
            eventually("the first return counts", || {
                (node.turn(), node.pool_free()).1 >= free - 8192
            });
            ring.mapping().write(384, &0_u64.to_le_bytes());
        }),
    ];
    let mut victim = Victim::new(net);
    for (expected, misdeed) in misdeeds {
        let segment = memory(SEGMENT);
        let (conn, _socket) = victim.meet(&segment.file(), None);
        victim.node.established(conn);
        misdeed(&segment, &mut victim.node, conn);
        victim.expect_violation(conn, expected);
    }
}

fn row_13_short_or_unsealed_memory_is_refused(net: &Net) {
    // A region would be rounded up to whole pages, of whatever size they are here.
    let file = |len: usize, skew: u64, seals| {
        let file =
            rustix::fs::memfd_create("exact", MemfdFlags::CLOEXEC | MemfdFlags::ALLOW_SEALING)
                .unwrap();
        rustix::fs::ftruncate(&file, len as u64).unwrap();
        rustix::io::write(&file, [1, 0, skew].map(u64::to_le_bytes).as_flattened()).unwrap();
        rustix::fs::fcntl_add_seals(&file, seals).unwrap();
        file
    };
    let fixed = SealFlags::SHRINK | SealFlags::GROW | SealFlags::SEAL;
    let (good, pipe) = (memory(SEGMENT).file(), std::io::pipe().unwrap().1.into());
    let mut victim = Victim::new(net);
    for (expected, segment, bell) in [
        ("unsealed", &file(SEGMENT, 0, SealFlags::empty()), None),
        ("too short", &file(4096, 0, fixed), None),
        ("too short", &file(SEGMENT, u64::MAX, fixed), None),
        ("no eventfd", &good, Some(&pipe)),
    ] {
        let (conn, _socket) = victim.meet(segment, bell);
        victim.expect_violation(conn, expected);
    }
}

fn row_13_random_scribbles_are_harmless(net: &Net) {
    let (mut victim, mut random, mut violations) = (Victim::new(net), random(), 0);
    for _ in 0..repeats(300, 20_000) {
        let segment = memory(SEGMENT);
        let (conn, socket) = victim.meet(&segment.file(), None);
        victim.node.established(conn);
        for position in (0..8).map(|line| line * 64) {
            let body: Vec<_> = (0..32)
                .map(|_| if random.bool() { 0 } else { random.u8(..) >> random.u32(..8) })
                .collect();
            put_frame(
                &segment,
                position,
                random.u64(1..8),
                [0, 4, 16, 32][random.usize(..4)],
                &body,
            );
            segment.mapping().write(random.usize(8..RING - 32), &body);
            let _ = (victim.node.send(conn, &[0; 5000]), victim.node.turn());
        }
        drop(socket);
        violations += usize::from(matches!(victim.node.closed(conn), CloseReason::Protocol(_)));
        victim.node.seen.clear();
    }
    assert!(violations > 0);
    victim.node.round_trip(victim.honest, &payload(5000, 0));
}

fn row_24_a_client_that_says_nothing_times_out(net: &Net) {
    let server = net.server("timeouts.accept=1s", Node::echo);
    let (silent, mut client) = (open_socket(&server.address), Node::new(""));
    let conn = client.dial(&server.address);
    client.round_trip(conn, b"served meanwhile");
    assert!(String::from_utf8_lossy(&read_packet(&silent)).contains("no hello"));
    assert_eq!(read_packet(&silent), b"");
}

fn row_24_a_bad_hello_is_refused_with_a_reason(net: &Net) {
    let (mut client, conn, server) = net.pair("", Node::echo);
    let changed = |at: usize, byte| [&hello()[..at], &[byte], &hello()[at + 1..]].concat();
    // An RDMA hello is padded with zeros on its way, and a limit of 0 is then what is wrong.
    let short = (hello()[..5].to_vec(), 5, if net.is_shm() { "too short" } else { "out of range" });
    let cases = [
        short,
        (changed(2, 0), 5, "version"),
        (changed(4, 25), 5, "out of range"),
        (vec![0; 56], 3, ""),
        (vec![1, 2, 1, 128], 3, ""),
    ];
    for (hello, kind, text) in cases {
        let refusal = if net.is_shm() {
            let socket = open_socket(&server.address);
            rustix::io::write(&socket, &hello).unwrap();
            read_packet(&socket)[1..].to_vec()
        } else {
            reject_data(&server.address, &hello)
        };
        assert_eq!(refusal[..4], [b'S', b'L', 1, kind]);
        assert!(String::from_utf8_lossy(&refusal).contains(text), "{refusal:?}");
        client.round_trip(conn, b"served meanwhile");
    }
    if net.is_shm() {
        // Padding is ignored, and a later version is answered with ours.
        let socket = open_socket(&server.address);
        rustix::io::write(&socket, &[changed(2, 9), vec![0xff; 100]].concat()).unwrap();
        assert_eq!(read_packet(&socket)[..4], *b"\x01SL\x02");
    }
}

#[cfg(not(verbs))]
fn reject_data(_: &str, _: &[u8]) -> Vec<u8> {
    panic!("this test needs the feature `rdma`");
}

/// Connects through the bare CM with this private data, and returns that of the reject.
#[cfg(verbs)]
fn reject_data(address: &str, hello: &[u8]) -> Vec<u8> {
    #[cfg(feature = "rdma-dlopen")]
    use rdma_mummy_sys as sys;
    #[cfg(not(feature = "rdma-dlopen"))]
    use rdma_sys as sys;
    use std::ptr::null_mut;

    let target: std::net::SocketAddr = address.trim_start_matches("rdma://").parse().unwrap();
    let (mut target, mut id) = (net::SocketAddrAny::from(target), null_mut());
    // SAFETY: an id with no channel is synchronous, and keeps its last event until it is destroyed.
    unsafe {
        assert_eq!(
            sys::rdma_create_id(
                null_mut(),
                &raw mut id,
                null_mut(),
                sys::rdma_port_space::RDMA_PS_TCP
            ),
            0
        );
        assert_eq!(sys::rdma_resolve_addr(id, null_mut(), target.as_mut_ptr().cast(), 5000), 0);
        assert_eq!(sys::rdma_resolve_route(id, 5000), 0);
        let mut parameters: sys::rdma_conn_param = std::mem::zeroed();
        (parameters.private_data, parameters.private_data_len, parameters.qp_num) =
            (hello.as_ptr().cast(), hello.len() as u8, 9999);
        assert_eq!(sys::rdma_connect(id, &raw mut parameters), -1);
        let reject = (*(*id).event).param.conn;
        let data =
            std::slice::from_raw_parts(reject.private_data.cast(), reject.private_data_len.into())
                .to_vec();
        sys::rdma_destroy_id(id);
        data
    }
}

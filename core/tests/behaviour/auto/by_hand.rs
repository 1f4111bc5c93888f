//! Peers that hold their side of a meeting by hand, as `docs/wire-formats.md` has it.

use std::io::{IoSliceMut, Read, Write};
use std::mem::MaybeUninit;
use std::net::{TcpListener, TcpStream};
use std::os::fd::OwnedFd;
use std::time::Duration;

use rustix::net::{self, AddressFamily, RecvAncillaryBuffer, SocketAddrUnix, SocketType};
use sidelane::FallbackCause::Refused;
use sidelane::{CloseReason, Rights, Window};

use super::*;
use crate::tcp::HELLO;

tests! {
    AUTO: only_the_meetings_proof_gets_descriptors_and_only_once,
        an_abandoned_meeting_expires_and_leaves_nothing,
        a_client_shows_nothing_to_a_socket_that_lacks_the_servers_proof,
        a_window_that_overtakes_the_verdict_is_not_lost,
        a_note_out_of_turn_ends_the_meeting;
}

const SHM: u8 = 0;
pub const RDMA: u8 = 1;
const ACCEPT: u8 = 1;
const NOTE: u8 = 4;

/// One end of a meeting.
pub struct Meeting(TcpStream);

pub struct Invitation {
    pub port: u16,
    name: u64,
    client_proof: [u8; 16],
    server_proof: [u8; 16],
}

impl Meeting {
    /// A client that allows TCP and this transport, and whose request the server has accepted.
    pub fn begin(server: &mut Node, transport: u8) -> (Self, ConnId) {
        let mut socket = TcpStream::connect(server.address.trim_start_matches("auto://")).unwrap();
        let mut hello = HELLO;
        hello[4] = 128 | 32 << transport;
        socket.write_all(&hello).unwrap();
        socket.set_read_timeout(Some(DEADLINE)).unwrap();
        let request = server.request();
        (Self(socket), server.accept(request).unwrap())
    }

    fn tell(&mut self, note: &[u8]) {
        self.0.write_all(&[&[NOTE, note.len() as u8 + 2], &b"SL"[..], note].concat()).unwrap();
    }

    /// The next thing's kind, and what follows its `SL`.
    fn hear(&mut self) -> (u8, Vec<u8>) {
        let mut head = [0; 2];
        self.0.read_exact(&mut head).unwrap();
        let mut body = vec![0; head[1].into()];
        self.0.read_exact(&mut body).unwrap();
        (head[0], body.split_off(2))
    }

    /// Skips the verdicts that come before it.
    pub fn invitation(&mut self) -> Invitation {
        let note = std::iter::repeat_with(|| self.hear().1).find(|note| note[0] == 1).unwrap();
        Invitation {
            port: u16::from_le_bytes([note[2], note[3]]),
            name: u64::from_le_bytes(note[4..12].try_into().unwrap()),
            client_proof: note[12..28].try_into().unwrap(),
            server_proof: note[28..].try_into().unwrap(),
        }
    }

    pub fn await_accept(&mut self) {
        while self.hear().0 != ACCEPT {}
    }

    pub fn give_up(&mut self, transport: u8) {
        self.tell(&[3, transport, 0]);
    }
}

/// What waits in the sockets of this address's clients.
pub fn unread_bytes(address: &str) -> usize {
    let server: std::net::SocketAddrV4 = address.trim_start_matches("auto://").parse().unwrap();
    let remote = format!("{:08X}:{:04X}", u32::from_ne_bytes(server.ip().octets()), server.port());
    let sockets = std::fs::read_to_string("/proc/net/tcp").unwrap();
    let rows = sockets.lines().map(|line| Vec::from_iter(line.split_whitespace()));
    let queues = rows.filter(|row| row[2] == remote).map(|row| row[4][9..].to_owned());
    queues.map(|bytes| usize::from_str_radix(&bytes, 16).unwrap()).sum()
}

fn socket_named(name: u64) -> (OwnedFd, SocketAddrUnix) {
    let address =
        SocketAddrUnix::new_abstract_name(format!("sidelane-auto-{name:016x}").as_bytes());
    (net::socket(AddressFamily::UNIX, SocketType::SEQPACKET, None).unwrap(), address.unwrap())
}

fn call(name: u64) -> rustix::io::Result<OwnedFd> {
    let (socket, address) = socket_named(name);
    net::connect(&socket, &address).map(|()| socket)
}

fn hello_with(version: u8, proof: [u8; 16]) -> [u8; 56] {
    let mut hello = HELLO;
    (hello[2], hello[3]) = (version, 32);
    hello[32..48].copy_from_slice(&proof);
    hello
}

/// The next packet, and whether descriptors came with it.
fn packet(socket: &OwnedFd) -> (Vec<u8>, bool) {
    let (mut bytes, mut space) = ([0; 256], [MaybeUninit::uninit(); 256]);
    let mut control = RecvAncillaryBuffer::new(&mut space);
    let into = &mut [IoSliceMut::new(&mut bytes)];
    let len = net::recvmsg(socket, into, &mut control, net::RecvFlags::empty()).unwrap().bytes;
    (bytes[..len].to_vec(), control.drain().count() > 0)
}

fn only_the_meetings_proof_gets_descriptors_and_only_once(net: &Net) {
    let mut server = listening(&net.address(), "");
    let [(_first, _, other), (_second, _, ours)] = [(); 2].map(|()| {
        let (mut meeting, conn) = Meeting::begin(&mut server, SHM);
        let invitation = meeting.invitation();
        (meeting, conn, invitation)
    });
    let answer_to = |hello: [u8; 56]| {
        let socket = call(ours.name).unwrap();
        rustix::io::write(&socket, &hello).unwrap();
        packet(&socket)
    };
    let silent = [(); 12].map(|()| call(ours.name).unwrap());
    let wrong = [(2, other.client_proof), (2, ours.server_proof), (1, ours.client_proof)];
    for hello in wrong.map(|(version, proof)| hello_with(version, proof)).into_iter().chain([HELLO])
    {
        let (refusal, has_files) = answer_to(hello);
        assert!(!has_files && String::from_utf8_lossy(&refusal).contains("no proof"));
    }
    assert_eq!(packet(&silent[0]), (Vec::new(), false), "the oldest has made way");

    let (accept, has_files) = answer_to(hello_with(2, ours.client_proof));
    assert!(has_files && accept[0] == ACCEPT && accept[33..49] == ours.server_proof);
    eventually("the socket closes", || call(ours.name).is_err());

    // Nor does a proof pass for a request at the listener's own address.
    let mut socket = TcpStream::connect(server.address.trim_start_matches("auto://")).unwrap();
    socket.write_all(&hello_with(2, other.client_proof)).unwrap();
    assert!(String::from_utf8_lossy(&Meeting(socket).hear().1).contains("no proof"));
    server.turn();
    assert!(server.seen.is_empty(), "{:?}", server.seen);
}

fn an_abandoned_meeting_expires_and_leaves_nothing(net: &Net) {
    let mut server = listening(&net.address(), "auto.timeout=50ms timeouts.connect=1s");
    let mut abandon = |count| {
        let meetings = Vec::from_iter((0..count).map(|_| Meeting::begin(&mut server, SHM)));
        for (mut meeting, conn) in meetings {
            let name = meeting.invitation().name;
            meeting.await_accept();
            assert!(call(name).is_err());
            assert!(matches!(server.closed(conn), CloseReason::TimedOut(_)));
        }
        resources(std::process::id())
    };
    assert_eq!(abandon(1), abandon(20));
}

/// A real client, and the server's end of its meeting.
fn visit(settings: &str) -> (Node, ConnId, Meeting) {
    let (listener, mut client) =
        (TcpListener::bind((Net::loopback(), 0)).unwrap(), Node::new(settings));
    let conn = client.connect(format!("auto://{}", listener.local_addr().unwrap())).unwrap();
    let mut socket = listener.accept().unwrap().0;
    socket.read_exact(&mut [0; 56]).unwrap();
    (client, conn, Meeting(socket))
}

fn invite(transport: u8, name: u64) -> Vec<u8> {
    [&[1, transport, 0, 0], &name.to_le_bytes()[..], &[1; 16], &[2; 16]].concat()
}

fn a_client_shows_nothing_to_a_socket_that_lacks_the_servers_proof(_: &Net) {
    let (mut client, conn, mut meeting) = visit("");
    let name = std::process::id().into();
    let (listener, address) = socket_named(name);
    net::bind(&listener, &address).and_then(|()| net::listen(&listener, 1)).unwrap();
    meeting.tell(&invite(SHM, name));
    let socket = net::accept(&listener).unwrap();
    let (hello, has_files) = packet(&socket);
    assert!(!has_files && hello[32..48] == [1; 16]);
    // All that an impostor can do is to send the client's own proof back.
    rustix::io::write(&socket, &[&[ACCEPT], &hello[..]].concat()).unwrap();
    assert_eq!(packet(&socket), (Vec::new(), false));

    let report = meeting.hear().1;
    meeting.tell(&report);
    meeting.0.write_all(&[&[ACCEPT, 56], &HELLO[..]].concat()).unwrap();
    client.established(conn);
    let (transport, fallbacks) = outcome_of(&client, conn);
    assert_eq!((transport, fallbacks[0].cause), (Transport::Tcp, Refused));
    assert!(fallbacks[0].reason.contains("no proof"));
}

/// This test is a proxy between the two, which holds the last note back.
fn a_window_that_overtakes_the_verdict_is_not_lost(net: &Net) {
    let (mut client, ours, mut near) = visit("auto.transports=shm");
    let mut server = listening(&net.address(), "");
    let (mut far, theirs) = Meeting::begin(&mut server, SHM);
    near.tell(&far.hear().1);
    far.tell(&near.hear().1);
    let (verdict, window) = (far.hear().1, Window::new(8, Rights::READ).unwrap());
    server.established(theirs);
    window.write(0, b"granted!").unwrap();
    server.send_window(theirs, &window, &[]).unwrap();
    server.linger(Duration::from_millis(100));
    assert_eq!(client.turn(), 0);
    near.tell(&verdict);
    client.established(ours);
    let window = wait_for!(client, Seen::Window(window, _) => window);
    assert_eq!(client.fetch(&window, 0, 8), b"granted!");
}

fn a_note_out_of_turn_ends_the_meeting(net: &Net) {
    let name = std::process::id().into();
    let unlisted = vec![invite(SHM, name)];
    let (repeated, early) = (vec![vec![3, SHM, 0]; 2], vec![invite(RDMA, name)]);
    for notes in [unlisted, repeated, early, vec![vec![4, SHM]], vec![vec![9, 9]]] {
        let (mut client, conn, mut meeting) = visit("auto.transports=rdma,tcp");
        notes.iter().for_each(|note| meeting.tell(note));
        assert!(matches!(client.closed(conn), CloseReason::Protocol(_)), "{notes:?}");
    }
    let mut server = listening(&net.address(), "");
    for notes in [vec![vec![2, SHM]; 2], vec![vec![2, RDMA]], vec![invite(SHM, name)]] {
        let (mut meeting, conn) = Meeting::begin(&mut server, SHM);
        meeting.invitation();
        notes.iter().for_each(|note| meeting.tell(note));
        assert!(matches!(server.closed(conn), CloseReason::Protocol(_)), "{notes:?}");
    }
}

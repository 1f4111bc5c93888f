//! A peer that writes its records by hand, as `docs/wire-formats.md` has them.

use std::io::{Read, Write};
use std::net::TcpStream;

use sidelane::{CloseReason, ConnId, Hello, Piece, Rights, Window};

use super::open_socket;
use crate::harness::*;

tests! {
    TCP: row_13_a_peer_that_breaks_the_rules_loses_only_its_own_connection,
        row_11_a_revocation_stops_a_read_that_is_half_sent,
        row_11_a_revocation_stops_a_write_that_is_half_received_and_its_notification,
        a_read_that_is_answered_without_its_bytes_shows_nothing,
        a_request_for_a_grant_that_is_yet_to_come_reaches_nothing,
        a_transfer_that_is_answered_early_lets_go_of_its_window,
        a_poll_that_serves_a_request_has_done_work;
}

/// Small messages of 2 KiB, a ring of 8 KiB, and large messages of up to 1 MiB.
pub const HELLO: [u8; 56] = {
    let mut hello = [0; 56];
    (hello[0], hello[1], hello[2]) = (b'S', b'L', 2);
    (hello[5], hello[6], hello[7]) = (11, 13, 17 << 3);
    hello
};

const FRAMES: u8 = 1;
const BODY: u8 = 2;
const RESEND: u8 = 3;
const READ: u8 = 4;
const WRITE: u8 = 5;
const FETCH_ADD: u8 = 7;
const DATA: u8 = 8;
const ANSWER: u8 = 9;
const PIECE: usize = 256 * KIB;

fn record(kind: u8, slot: u8, number: u32, words: [usize; 3]) -> Vec<u8> {
    [&[kind, slot, 0, 0], &number.to_le_bytes()[..], words.map(usize::to_le_bytes).as_flattened()]
        .concat()
}

/// A record with one frame.
pub fn frame(kind: u8, body: &[u8]) -> Vec<u8> {
    let mut frame = [&(usize::from(kind) | body.len() << 40).to_le_bytes(), body].concat();
    frame.resize(frame.len().next_multiple_of(8), 0);
    [record(FRAMES, 0, 0, [frame.len(), 0, 64]), frame].concat()
}

fn loan(len: usize) -> Vec<u8> {
    frame(2, [0, len].map(usize::to_le_bytes).as_flattened())
}

fn contents(window: &Window) -> Vec<u8> {
    let mut bytes = vec![0; window.size()];
    window.read(0, &mut bytes).unwrap();
    bytes
}

/// Connects to a node of this process, which has this window in slot 0.
fn connect(server: &mut Node, address: &str, window: &Window) -> (TcpStream, ConnId) {
    let (mut socket, mut accept) = (open_socket(address), [0; 58]);
    socket.write_all(&HELLO).unwrap();
    let request = server.request();
    let conn = server.accept_with(request, &Hello::new().window(window)).unwrap();
    socket.read_exact(&mut accept).unwrap();
    assert_eq!(accept[..5], [1, 56, b'S', b'L', 2]);
    socket.write_all(&[3]).unwrap();
    (socket, server.established(conn))
}

fn listen(net: &Net) -> (Node, String) {
    let mut server = Node::new("");
    let address = server.listen(net.address()).unwrap().address().to_string();
    (server, address)
}

/// The next record's kind, number and payload.
fn next_record(socket: &mut TcpStream) -> (u8, u8, Vec<u8>) {
    let mut header = [0; 32];
    socket.read_exact(&mut header).unwrap();
    let len = usize::from_le_bytes(header[8..16].try_into().unwrap());
    let mut payload = vec![0; if matches!(header[0], FRAMES | DATA) { len } else { 0 }];
    socket.read_exact(&mut payload).unwrap();
    (header[0], header[4], payload)
}

fn row_13_a_peer_that_breaks_the_rules_loses_only_its_own_connection(net: &Net) {
    let (mut server, address) = listen(net);
    let bystander = net.server("", Node::echo);
    let healthy = server.dial(&bystander.address);
    let (readable, writable) = (Rights::READ, Rights::WRITE | Rights::ATOMIC);
    let write = |offset, len| [record(WRITE, 0, 1, [len, offset, 0]), vec![7; len]].concat();
    let body = |loan, len, total| [record(BODY, 0, total, [len, loan, 0]), vec![7; len]].concat();
    let cases = [
        (readable, vec![0xff; 32], "no known kind"),
        (readable, record(FRAMES, 0, 0, [usize::MAX, 0, 0]), "too long"),
        (readable, record(FRAMES, 0, 0, [8 * KIB + 8, 0, 0]), "without credit"),
        (readable, record(FRAMES, 0, 0, [0, 8, 0]), "credit that it never had"),
        (readable, frame(1, &[0; 2049]), "longer than agreed"),
        (readable, frame(0, &[]), "no known kind"),
        (readable, body(0, 10, u32::MAX), "longer than agreed"),
        (readable, body(0, 10, 9), "longer than agreed"),
        (readable, [body(0, 3000, 3000), loan(4000)].concat(), "not as long as announced"),
        (readable, (0..65).flat_map(|loan| body(loan, 1, 1)).collect(), "too many large"),
        (readable, body(0, 3000, 3000), "without its frame"),
        (readable, record(RESEND, 0, 0, [0, 1, 0]), "not on loan"),
        (readable, record(DATA, 0, 0, [0; 3]), "fits no request"),
        (readable, record(ANSWER, 0, 0, [0; 3]), "fits no request"),
        (readable, record(READ, 1, 1, [1, 0, 0]), "never granted"),
        (readable, record(READ, 0, 1, [2, 99, 0]), "beyond its window"),
        (readable, record(READ, 0, 1, [2, usize::MAX, 0]), "beyond its window"),
        (readable, record(READ, 0, 1, [1, 0, 0]).repeat(65), "too many requests"),
        (readable, write(0, 1), "its rights"),
        (readable, record(FETCH_ADD, 0, 1, [1, 0, 0]), "its rights"),
        (Rights::ATOMIC, write(0, 8), "its rights"),
        (Rights::WRITE, record(FETCH_ADD, 0, 1, [1, 0, 0]), "its rights"),
        (writable, record(READ, 0, 1, [1, 0, 0]), "its rights"),
        (writable, write(90, 11), "beyond its window"),
        (writable, record(FETCH_ADD, 0, 1, [1, 4, 0]), "beyond its window"),
        (writable, record(WRITE, 0, 2, [0, 0, usize::MAX]), "notification"),
    ];
    let free = server.pool_free();
    for (rights, bytes, expected) in cases {
        let window = Window::new(100, rights).unwrap();
        let (mut socket, conn) = connect(&mut server, &address, &window);
        socket.write_all(&bytes).unwrap();
        let reason = server.closed(conn);
        assert!(
            matches!(reason, CloseReason::Protocol(why) if why.contains(expected)),
            "{expected}: {reason}"
        );
        assert_eq!(contents(&window), [0; 100], "{expected}");
        server.round_trip(healthy, b"served meanwhile");
    }
    assert!(server.seen.is_empty(), "{:?}", server.seen);
    eventually("the pool is whole", || server.pool_free() == free);
}

fn revoke(server: &mut Node, window: &Window) {
    server.revoke(window).unwrap();
    wait_for!(server, Seen::Revoked(result) => result).unwrap();
}

fn row_11_a_revocation_stops_a_read_that_is_half_sent(net: &Net) {
    const READS: usize = 64;
    let (mut server, address) = listen(net);
    let window = Window::adopt(vec![1_u8; PIECE], Rights::READ).unwrap();
    let (mut socket, _) = connect(&mut server, &address, &window);
    // The answers are more than the kernel holds, so the server gets stuck in one. The first few
    // leave it less room than a turn's writing takes.
    for reads in [3, READS - 3] {
        let requests = record(READ, 0, 1, [PIECE, 0, 0]).repeat(reads);
        socket.write_all(&[requests, frame(1, b"asked")].concat()).unwrap();
        server.receive();
    }
    (0..READS).for_each(|_| _ = server.turn());
    revoke(&mut server, &window);
    window.into_memory::<Vec<u8>>().unwrap().fill(0xee);

    let waker = server.waker();
    let (sender, outcome) = std::sync::mpsc::channel();
    std::thread::spawn(move || {
        let (mut answers, mut data) = (Vec::new(), Vec::new());
        while answers.len() < READS {
            match next_record(&mut socket) {
                (DATA, _, bytes) => data = bytes,
                (ANSWER, is_revoked, _) => answers.push((is_revoked, std::mem::take(&mut data))),
                _ => {}
            }
        }
        sender.send(answers).unwrap();
        waker.wake();
    });
    let mut answers = None;
    server.until("every read is answered", |_| {
        answers = outcome.try_recv().ok();
        answers.is_some()
    });
    let answers = answers.unwrap();
    let (whole, revoked) = answers.split_at(answers.partition_point(|answer| answer.0 == 0));
    assert!(whole.iter().all(|(_, data)| *data == [1; PIECE]));
    assert!(revoked.iter().all(|(is_revoked, data)| *is_revoked == 1 && !data.contains(&0xee)));
    assert_eq!(revoked[0].1.last(), Some(&0), "no read was half sent");
}

fn row_11_a_revocation_stops_a_write_that_is_half_received_and_its_notification(net: &Net) {
    let (mut server, address) = listen(net);
    let window = Window::new(100, Rights::WRITE).unwrap();
    let (mut socket, conn) = connect(&mut server, &address, &window);
    socket.write_all(&[record(WRITE, 0, 1, [100, 0, 1]), vec![7; 50]].concat()).unwrap();
    server.until("half has landed", |_| contents(&window)[49] == 7);
    revoke(&mut server, &window);
    socket.write_all(&[vec![7; 50], frame(5, &[0; 4]), frame(1, b"behind it")].concat()).unwrap();
    assert!(
        matches!(server.next(), Seen::Message(id, _, body) if id == conn && body == b"behind it")
    );
    assert_eq!(contents(&window), [[7; 50], [0; 50]].concat());
    let answer =
        std::iter::repeat_with(|| next_record(&mut socket)).find(|record| record.0 == ANSWER);
    assert_eq!(answer.unwrap().1, 1);
}

fn a_read_that_is_answered_without_its_bytes_shows_nothing(net: &Net) {
    let (mut server, address) = listen(net);
    let (mut socket, conn) = connect(&mut server, &address, &Window::new(1, Rights::READ).unwrap());
    let grant = [0, 100, 1 << 32, 1 << 40].map(usize::to_le_bytes);
    socket.write_all(&frame(3, grant.as_flattened())).unwrap();
    let (window, buf) =
        (wait_for!(server, Seen::Window(window, _) => window), server.alloc(100).unwrap());
    server.read(&window, 0, buf, 0).unwrap();
    while next_record(&mut socket).0 != READ {}
    socket.write_all(&record(ANSWER, 0, 0, [0; 3])).unwrap();
    assert_eq!(server.done(0).err(), Some(sidelane::Error::Interrupted));
    assert!(matches!(server.closed(conn), CloseReason::Protocol(_)));
}

fn a_request_for_a_grant_that_is_yet_to_come_reaches_nothing(net: &Net) {
    let (mut server, address) = listen(net);
    let window = Window::new(100, Rights::ATOMIC).unwrap();
    let (mut socket, conn) = connect(&mut server, &address, &window);
    let next_answer = |socket: &mut TcpStream| {
        std::iter::repeat_with(|| next_record(socket)).find(|record| record.0 == ANSWER).unwrap().1
    };
    // A write waits for its last bytes, and meanwhile its generation comes to name a window.
    for (generation, offset) in [(2, 0), (3, 1 << 40)] {
        revoke(&mut server, &window);
        let write = [record(WRITE, 0, generation, [100, offset, 0]), vec![7; 50]].concat();
        socket.write_all(&[frame(1, b"before it"), write].concat()).unwrap();
        server.receive();
        server.send_window(conn, &window, b"").unwrap();
        socket.write_all(&[vec![7; 50], frame(1, b"behind it")].concat()).unwrap();
        server.receive();
        assert_eq!(contents(&window), [0; 100]);
        assert_eq!(next_answer(&mut socket), 1);
    }
}

fn a_transfer_that_is_answered_early_lets_go_of_its_window(net: &Net) {
    let (mut server, address) = listen(net);
    let (mut socket, conn) = connect(&mut server, &address, &Window::new(1, Rights::READ).unwrap());
    let grant = [0, PIECE, 1 << 32, 2 << 40].map(usize::to_le_bytes);
    socket.write_all(&frame(3, grant.as_flattened())).unwrap();
    let remote = wait_for!(server, Seen::Window(window, _) => window);
    // The peer reads nothing. So one write stays half sent, and the next is answered before it is asked.
    loop {
        let local = Window::adopt(vec![1_u8; PIECE], Rights::READ).unwrap();
        server
            .write_many(&remote, &local, &[Piece { local: 0, remote: 0, len: PIECE }], 0)
            .unwrap();
        server.turn();
        socket.write_all(&record(ANSWER, 0, 0, [0; 3])).unwrap();
        if wait_for!(server, Seen::Transferred(_, result) => result).is_err() {
            break;
        }
        local.into_memory::<Vec<u8>>().expect("what it holds next must not be sent");
    }
    assert!(matches!(server.closed(conn), CloseReason::Protocol(_)));
}

/// An adaptive worker goes on spinning by that count.
fn a_poll_that_serves_a_request_has_done_work(net: &Net) {
    let (mut server, address) = listen(net);
    let window = Window::new(8, Rights::ATOMIC).unwrap();
    let (mut socket, _) = connect(&mut server, &address, &window);
    socket.write_all(&record(FETCH_ADD, 0, 1, [1, 0, 0]).repeat(3)).unwrap();
    let mut work = 0;
    eventually("all are served", || {
        work += server.turn();
        contents(&window)[0] == 3
    });
    assert_eq!((work + server.turn(), server.turn()), (3, 0));
}

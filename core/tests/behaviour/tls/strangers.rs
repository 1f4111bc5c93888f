//! Callers and servers that speak something else, or stop halfway.

use std::io::{ErrorKind, Read, Write};
use std::net::{TcpListener, TcpStream};

use sidelane::CloseReason;

use super::records::begin_handshake;
use super::{expect_parts, own_authority};
use crate::harness::certificates::{Authority, NAME};
use crate::harness::*;
use crate::tcp::{allow_many_descriptors, open_socket};

tests! {
    TLS: row_24_a_stranger_is_closed_for_what_it_says_or_at_its_deadline,
        row_59_thousands_of_unfinished_handshakes_keep_nobody_out,
        a_rush_of_clients_does_not_push_itself_out,
        a_server_that_speaks_no_tls_or_nothing_is_named;
}

/// What came before the connection's end.
#[track_caller]
fn last_words(mut socket: TcpStream) -> Vec<u8> {
    let mut bytes = Vec::new();
    // A close that leaves bytes unread is a reset.
    let end = socket.read_to_end(&mut bytes).map_err(|error| error.kind());
    assert!(matches!(end, Ok(_) | Err(ErrorKind::ConnectionReset)), "{end:?}");
    bytes
}

fn client_hello(authority: &Authority, protocol: &str) -> Vec<u8> {
    let mut bytes = Vec::new();
    begin_handshake(authority, &[protocol]).write_tls(&mut bytes).unwrap();
    bytes
}

fn call(address: &str, bytes: &[u8]) -> TcpStream {
    let mut socket = open_socket(address);
    // The server may hang up before it has them all.
    let _ = socket.write_all(bytes);
    socket
}

fn settings(authority: &Authority, more: &str) -> String {
    format!("{} {} tls.server_name={NAME} {more}", authority.trust(), authority.issue(NAME, |_| {}))
}

fn row_24_a_stranger_is_closed_for_what_it_says_or_at_its_deadline(net: &Net) {
    let authority = own_authority(net);
    let (mut client, conn, server) =
        net.pair(&settings(&authority, "timeouts.accept=1h"), Node::echo);
    let (hello, record) = (client_hello(&authority, "sidelane"), [22, 3, 1, 0x40, 0]);
    let endless = [
        &record[..],
        &[1, 0, 0xff, 0xff],
        &[0; 0x3ffc],
        &[&record[..], &[0; 0x4000]].concat().repeat(8),
    ];
    let cases = [
        b"GET / HTTP/1.1\r\n\r\n".to_vec(),
        b"SSH-2.0-OpenSSH\r\n".to_vec(),
        payload(10_000, 1),
        [&record[..], &payload(20_000, 1)].concat(),
        client_hello(&authority, "h2"),
        [hello.clone(), payload(20_000, 1)].concat(),
        endless.concat(),
    ];
    for bytes in cases {
        last_words(call(&server.address, &bytes));
        client.round_trip(conn, b"served meanwhile");
    }
    let server = net.server(&settings(&authority, "timeouts.accept=200ms"), Node::echo);
    let callers = [0, 100, hello.len()].map(|len| call(&server.address, &hello[..len]));
    assert_eq!(callers.map(|socket| last_words(socket).is_empty()), [true, true, false]);
}

fn row_59_thousands_of_unfinished_handshakes_keep_nobody_out(net: &Net) {
    allow_many_descriptors();
    let authority = own_authority(net);
    let settings = settings(&authority, "timeouts.accept=1h limits.pending_requests=100");
    let (mut client, conn, server) = net.pair(&settings, Node::echo);
    client.round_trip(conn, b"it has all its descriptors");
    let (before, hello) = (resources(server.pid()).0, client_hello(&authority, "sidelane"));
    let mut callers = Vec::new();
    for n in 0..3000 {
        callers.push(call(&server.address, &hello[..[0, 100, hello.len()][n % 3]]));
        if n % 300 == 0 {
            client.round_trip(conn, b"served meanwhile");
            let visitor = client.dial(&server.address);
            client.abort(visitor);
            client.closed(visitor);
            assert!(resources(server.pid()).0 < before + 64 + 100 + 16);
        }
    }
    // One of each kind has made way.
    callers.drain(..3).for_each(|socket| _ = last_words(socket));
    drop(callers);
    eventually("all is as it was", || resources(server.pid()).0 <= before);
}

/// Each waits for a round trip, as a stranger does.
fn a_rush_of_clients_does_not_push_itself_out(net: &Net) {
    allow_many_descriptors();
    let authority = own_authority(net);
    let server = net.server(&settings(&authority, ""), Node::echo);
    let clients = [(); 200].map(|()| {
        let (mut tls, mut socket) =
            (begin_handshake(&authority, &[]), open_socket(&server.address));
        tls.write_tls(&mut socket).unwrap();
        socket.peek(&mut [0]).unwrap();
        rustls::StreamOwned::new(tls, socket)
    });
    let strangers = [(); 200].map(|()| call(&server.address, &[22]));
    last_words(strangers.into_iter().next().unwrap());
    for mut client in clients {
        let mut answer = [0; 2];
        client.write_all(&crate::tcp::HELLO).and_then(|()| client.read_exact(&mut answer)).unwrap();
        assert_eq!(answer, [1, 56]);
    }
}

fn a_server_that_speaks_no_tls_or_nothing_is_named(_: &Net) {
    let listener = TcpListener::bind((Net::loopback(), 0)).unwrap();
    let address = format!("tls://{}", listener.local_addr().unwrap());
    let redirect = b"\x02\x1aSL\x01\x02\0\0\0\0\x11tls://127.0.0.1:1";
    let mut client = Node::new("");
    for (answer, why) in [
        (&b"HTTP/1.1 400 Bad Request\r\n\r\n"[..], "does not speak TLS"),
        (&[21, 3, 3, 0, 2, 2, 70], "no TLS 1.3"),
        (&[21, 3, 3, 0, 2, 2, 120], "not Sidelane's"),
        (redirect, "speaks plain TCP"),
    ] {
        let conn = client.connect(&address).unwrap();
        let (mut socket, _) = listener.accept().unwrap();
        socket.write_all(answer).unwrap();
        expect_parts(client.closed(conn), &[why]);
    }
    let reason = Node::new("timeouts.connect=200ms").refusal(&address);
    assert!(matches!(reason, CloseReason::TimedOut(_)));
}

//! Callers and servers that do not speak our protocol.

use std::io::{Read, Write};
use std::net::{Shutdown, TcpListener, TcpStream};

use sidelane::{CloseReason, Error};

use super::raw_peer::HELLO;
use super::{allow_many_descriptors, open_socket};
use crate::harness::*;

tests! {
    TCP: row_24_a_stranger_is_closed_with_a_reason,
        row_59_thousands_of_silent_callers_keep_nobody_out,
        a_server_of_another_protocol_is_named,
        a_listener_is_reached_only_at_its_own_address;
}

/// The kind and the text of the refusal, after which the connection must end.
#[track_caller]
fn refusal(mut socket: TcpStream) -> (u8, String) {
    let mut bytes = Vec::new();
    // A close that leaves bytes unread is a reset.
    let end = socket.read_to_end(&mut bytes).map_err(|error| error.kind());
    assert!(matches!(end, Ok(_) | Err(std::io::ErrorKind::ConnectionReset)), "{end:?}");
    assert_eq!(bytes[..5], [2, bytes.len() as u8 - 2, b'S', b'L', 1]);
    (bytes[5], String::from_utf8_lossy(&bytes[11..]).into_owned())
}

fn row_24_a_stranger_is_closed_with_a_reason(net: &Net) {
    // These are closed for what they say, since the time to say it never runs out.
    let (mut client, conn, server) = net.pair("timeouts.accept=1h", Node::echo);
    let changed = |at: usize, byte| [&HELLO[..at], &[byte], &HELLO[at + 1..]].concat();
    let cases = [
        (b"GET / HTTP/1.1\r\n\r\n".to_vec(), 3, ""),
        (b"SSH-2.0-OpenSSH\r\n".to_vec(), 3, ""),
        (vec![0x16], 3, ""),
        (payload(10_000, 1), 3, ""),
        (changed(2, 0), 5, "version"),
        (changed(4, 25), 5, "out of range"),
    ];
    for (bytes, kind, text) in cases {
        let mut socket = open_socket(&server.address);
        socket.write_all(&bytes).unwrap();
        let refusal = refusal(socket);
        assert!(refusal.0 == kind && refusal.1.contains(text), "{refusal:?}");
        client.round_trip(conn, b"served meanwhile");
    }
    let mut socket = open_socket(&server.address);
    socket.write_all(&HELLO[..28]).unwrap();
    socket.shutdown(Shutdown::Write).unwrap();
    assert_eq!(refusal(socket), (5, "the hello is too short".to_owned()));

    let server = net.server("timeouts.accept=200ms", Node::echo);
    let [silent, mut slow] = [(); 2].map(|()| open_socket(&server.address));
    slow.write_all(&HELLO[..28]).unwrap();
    assert!([silent, slow].map(refusal).iter().all(|(_, why)| why.contains("timeouts.accept")));
}

fn row_59_thousands_of_silent_callers_keep_nobody_out(net: &Net) {
    allow_many_descriptors();
    let (mut client, conn, server) =
        net.pair("timeouts.accept=1h limits.pending_requests=2", Node::echo);
    client.round_trip(conn, b"it has all its descriptors");
    let (before, mut callers) = (resources(server.pid()).0, Vec::new());
    for n in 0..3000 {
        let mut socket = open_socket(&server.address);
        socket.write_all(&HELLO[..n % 3]).unwrap();
        callers.push(socket);
        if n % 300 == 0 {
            client.round_trip(conn, b"served meanwhile");
            let visitor = client.dial(&server.address);
            client.abort(visitor);
            client.closed(visitor);
            assert!(resources(server.pid()).0 < before + 80);
        }
    }
    // The first said nothing at all, and the second one byte.
    callers
        .drain(..2)
        .for_each(|socket| assert!(refusal(socket).1.contains("others were waiting")));
    drop(callers);
    eventually("all is as it was", || resources(server.pid()).0 <= before);
}

fn a_server_of_another_protocol_is_named(_: &Net) {
    let listener = TcpListener::bind((Net::loopback(), 0)).unwrap();
    let mut client = Node::new("");
    let conn = client.connect(format!("tcp://{}", listener.local_addr().unwrap())).unwrap();
    let (mut socket, _) = listener.accept().unwrap();
    socket.write_all(b"HTTP/1.1 400 Bad Request\r\n\r\n").unwrap();
    assert!(
        matches!(client.closed(conn), CloseReason::Protocol(why) if why.contains("not Sidelane's"))
    );
}

fn a_listener_is_reached_only_at_its_own_address(net: &Net) {
    let (server, mut client) = (net.server("", Node::echo), Node::new(""));
    let (port, other) =
        (server.address.rsplit(':').next().unwrap(), Net::loopback().to_bits() ^ 1 << 22);
    let other = format!("tcp://{}:{port}", std::net::Ipv4Addr::from(other));
    assert_eq!(client.refusal(&other), CloseReason::NoListener);
    assert!(matches!(client.listen(&server.address), Err(Error::AddressInUse(_))));
}

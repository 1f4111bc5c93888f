//! Peers that write their tags by hand: one of version 1, and ones that break the rules.

use std::io::{Read, Write};
use std::net::{TcpListener, TcpStream};

use sidelane::{
    CallError, Cause, CloseReason, ConnId, Ending, Error, Lag, SubscribeOptions, TopicOptions,
};

use crate::harness::*;
use crate::tcp::{HELLO, frame, open_socket};

tests! {
    TCP: what_needs_version_2_is_never_sent_to_a_publisher_of_version_1,
        a_streamed_call_to_a_server_of_version_1_is_a_clear_error,
        a_peer_that_breaks_the_rules_loses_its_connection;
}

const SUBSCRIBE: u8 = 5;
const STREAMED_CALL: u8 = 12;
const CALL_ITEM: u8 = 13;
const FINISH: u8 = 15;
const SEEK: u8 = 24;
/// The bytes of a record's header, and of a frame's word.
const RECORD: usize = 32;
const WORD: usize = 8;

fn hello(version: u8) -> [u8; 56] {
    let mut hello = HELLO;
    hello[2] = version;
    hello
}

/// A record with one tagged message.
fn tagged(kind: u8, number: u32, serial: u64, body: &[u8]) -> Vec<u8> {
    let tag = [&[kind, 0, 0, 0], &number.to_le_bytes()[..], &serial.to_le_bytes()].concat();
    let mut record = frame(1, &[&tag, body].concat());
    let word = 1 << 63 | (body.len() as u64) << 40 | 16 << 32 | 1;
    record[RECORD..][..WORD].copy_from_slice(&word.to_le_bytes());
    record
}

fn accept_as_version_1(listener: &TcpListener) -> TcpStream {
    let mut socket = listener.accept().unwrap().0;
    socket.set_read_timeout(Some(DEADLINE)).unwrap();
    socket.read_exact(&mut [0; 56]).unwrap();
    socket.write_all(&[&[1, 56][..], &hello(1)].concat()).unwrap();
    socket
}

fn a_streamed_call_to_a_server_of_version_1_is_a_clear_error(_: &Net) {
    let (listener, mut client) = (TcpListener::bind((Net::loopback(), 0)).unwrap(), Node::new(""));
    let conn = client.connect(format!("tcp://{}", listener.local_addr().unwrap())).unwrap();
    // While it is still connecting, the version is not known.
    let early = client.stream(conn, 1, b"", DEADLINE, 0).unwrap();
    assert_eq!(client.send_item(early, b""), Err(Error::Full));
    client.finish(early);
    let _socket = accept_as_version_1(&listener);
    let (_, outcome) = client.response();
    let error = client.stream(conn, 1, b"", DEADLINE, 0).unwrap_err();
    assert!(error.to_string().contains("wire version 2"), "{error}");
    assert_eq!(outcome, Err(CallError::NeverSent(Cause::Refused(error.into()))));
    client.turn();
    assert_eq!(client.counters().traffic.messages_sent, 0);
}

fn what_needs_version_2_is_never_sent_to_a_publisher_of_version_1(_: &Net) {
    let (listener, mut client) = (TcpListener::bind((Net::loopback(), 0)).unwrap(), Node::new(""));
    let conn = client.connect(format!("tcp://{}", listener.local_addr().unwrap())).unwrap();
    let skip = SubscribeOptions::new(Lag::Skip);
    let needs = [
        SubscribeOptions::new(Lag::Latest),
        skip.wait_for_topic(),
        skip.start_at_latest(),
        skip.start_at(1),
        skip.resume(1, 1),
    ];
    let ask = |client: &mut Node| needs.map(|it| client.subscribe_with(conn, "new", &it).unwrap());
    // While it is still connecting, the version is not known.
    let [withdrawn, ..] = ask(&mut client);
    client.subscribe(conn, "old", Lag::Skip).unwrap();
    client.unsubscribe(withdrawn);
    assert_eq!(wait_for!(client, Seen::Unsubscribed(ending) => ending), Ending::Unsubscribed);

    let mut socket = accept_as_version_1(&listener);
    client.established(conn);
    ask(&mut client);
    for _ in 1..2 * needs.len() {
        assert!(matches!(client.next(), Seen::Unsubscribed(Ending::PublisherTooOld)));
    }
    client.send(conn, b"the end").unwrap();
    client.flush();

    let mut sent = Vec::new();
    let has = |sent: &[u8], text: &[u8]| sent.windows(text.len()).any(|bytes| bytes == text);
    while !has(&sent, b"the end") {
        let mut byte = [0];
        socket.read_exact(&mut byte).unwrap();
        sent.extend(byte);
    }
    assert!(has(&sent, b"old") && client.counters().traffic.messages_sent == 2);
}

fn connect(server: &mut Node, address: &str, version: u8) -> (TcpStream, ConnId) {
    let mut socket = open_socket(address);
    socket.write_all(&hello(version)).unwrap();
    let request = server.request();
    let conn = server.accept(request).unwrap();
    socket.read_exact(&mut [0; 58]).unwrap();
    socket.write_all(&[3]).unwrap();
    (socket, server.established(conn))
}

fn a_peer_that_breaks_the_rules_loses_its_connection(net: &Net) {
    let mut server = Node::new("");
    let address = server.listen(net.address()).unwrap().address().to_string();
    let (seek, subscribe) =
        (|number| tagged(SEEK, number, 1, &[]), |serial| tagged(SUBSCRIBE, 0, serial, b"t"));
    let [open, item, finish] = [STREAMED_CALL, CALL_ITEM, FINISH].map(|it| tagged(it, 0, 1, &[]));
    let cases = [
        (1, open.clone(), "no known kind"),
        (2, open.repeat(2), "one that is open"),
        (2, [open, finish, item].concat(), "follows its stream's finish"),
        (1, subscribe(3), "no known policy"),
        (1, subscribe(0x100), "no known policy"),
        (1, seek(0), "no known kind"),
        (2, subscribe(4), "no known policy"),
        (2, tagged(SEEK, 0, 1, &[0; 7]), "wrong length"),
        (2, [seek(0), seek(0)].concat(), "not followed"),
        (2, [seek(1), subscribe(0)].concat(), "not followed"),
        (2, [seek(0), subscribe(0x200)].concat(), "two starts"),
        (2, [subscribe(0x100), subscribe(0x100)].concat(), "in use"),
    ];
    for (version, bytes, expected) in cases {
        let (mut socket, conn) = connect(&mut server, &address, version);
        socket.write_all(&bytes).unwrap();
        let reason = server.closed(conn);
        let is_expected = matches!(reason, CloseReason::Protocol(why) if why.contains(expected));
        assert!(is_expected, "{expected}: {reason}");
    }
    let topic = server.topic("t", TopicOptions::new()).unwrap();
    assert_eq!(server.subscribers(topic).count(), 0);
}

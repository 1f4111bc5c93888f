//! A client that drives rustls by hand, and so chooses where records end and what happens to them.

use std::io::{Read, Write};
use std::net::TcpStream;
use std::sync::Arc;

use rustls::pki_types::CertificateDer;
use rustls::pki_types::pem::PemObject;
use rustls::{ClientConfig, ClientConnection, RootCertStore, StreamOwned};
use sidelane::{CloseReason, ConnId};

use super::{expect_parts, own_authority};
use crate::harness::certificates::{Authority, NAME};
use crate::harness::*;
use crate::tcp::{HELLO, frame, open_socket};

tests! {
    TLS: a_message_in_one_record_with_the_handshakes_end_wakes_a_sleeper,
        keys_can_be_updated_at_any_point,
        row_72_a_changed_repeated_or_missing_record_ends_the_connection,
        no_message_shows_on_the_wire;
}

type RawClient = StreamOwned<ClientConnection, TcpStream>;

pub(super) fn begin_handshake(authority: &Authority, protocols: &[&str]) -> ClientConnection {
    let mut roots = RootCertStore::empty();
    roots.add(CertificateDer::from_pem_file(&authority.file).unwrap()).unwrap();
    #[allow(deprecated)]
    let builder =
        ClientConfig::builder_with_provider(rustls::crypto::ring::default_provider().into());
    let mut config = builder
        .with_safe_default_protocol_versions()
        .unwrap()
        .with_root_certificates(roots)
        .with_no_client_auth();
    config.alpn_protocols = protocols.iter().map(|name| name.as_bytes().to_vec()).collect();
    ClientConnection::new(Arc::new(config), NAME.try_into().unwrap()).unwrap()
}

/// Connects to a new node of this process, and sends `more` together with the last of the handshake.
fn connect(net: &Net, more: &[u8]) -> (Node, ConnId, RawClient) {
    let authority = own_authority(net);
    let mut server = Node::new(&authority.issue(NAME, |_| {}).to_string());
    let socket = open_socket(server.listen(net.address()).unwrap().address().as_ref());
    let mut client = StreamOwned::new(begin_handshake(&authority, &[]), socket);
    client.write_all(&HELLO).unwrap();
    let request = server.request();
    let conn = server.accept(request).unwrap();
    client.read_exact(&mut [0; 58]).unwrap();
    client.write_all(&[&[3], more].concat()).unwrap();
    server.established(conn);
    (server, conn, client)
}

fn a_message_in_one_record_with_the_handshakes_end_wakes_a_sleeper(net: &Net) {
    let second = frame(1, b"second");
    let (mut server, _, mut client) = connect(net, &[&frame(1, b"first"), &second[..9]].concat());
    assert_eq!(server.receive(), b"first");
    client.write_all(&second[9..]).unwrap();
    assert_eq!(server.receive(), b"second");
}

fn keys_can_be_updated_at_any_point(net: &Net) {
    let (mut server, conn, mut client) = connect(net, &[]);
    for cut in 1..48 {
        let (body, mut heard) = (payload(8, cut), Vec::new());
        let bytes = frame(1, &body);
        client.write_all(&bytes[..cut]).unwrap();
        // This asks the server to change its keys too.
        client.conn.refresh_traffic_keys().unwrap();
        client.write_all(&bytes[cut..]).unwrap();
        assert_eq!(server.receive(), body);
        server.post(conn, &body);
        while !heard.ends_with(&body) {
            let mut word = [0; 8];
            client.read_exact(&mut word).unwrap();
            heard.extend(word);
        }
    }
}

fn row_72_a_changed_repeated_or_missing_record_ends_the_connection(net: &Net) {
    type Harm = fn([Vec<u8>; 3]) -> Vec<u8>;
    let harms: [Harm; 3] = [
        |[first, second, _]| [&first, &second[..20], &[!second[20]], &second[21..]].concat(),
        |[first, ..]| first.repeat(2),
        |[first, _, third]| [first, third].concat(),
    ];
    let seal = |client: &mut RawClient, body: &str| {
        let mut record = Vec::new();
        client.conn.writer().write_all(&frame(1, body.as_bytes())).unwrap();
        client.conn.write_tls(&mut record).unwrap();
        record
    };
    for harm in harms {
        let (mut server, conn, mut client) = connect(net, &[]);
        let records = ["first", "second", "third"].map(|body| seal(&mut client, body));
        client.sock.write_all(&harm(records)).unwrap();
        assert_eq!(server.receive(), b"first");
        let Seen::Closed(closed, reason @ CloseReason::Protocol(_), _) = server.next() else {
            panic!()
        };
        expect_parts(reason, &["damaged or forged"]);
        assert_eq!(closed, conn);
    }
    // Only our own last frame makes a close graceful.
    let (mut server, conn, mut client) = connect(net, &frame(1, b"last"));
    client.conn.send_close_notify();
    client.flush().unwrap();
    assert_eq!(server.receive(), b"last");
    assert!(matches!(server.closed(conn), CloseReason::PeerLost(_)));
}

fn no_message_shows_on_the_wire(net: &Net) {
    const SECRET: &[u8] = b"a secret of ours";
    let (mut server, conn, mut client) = connect(net, &[]);
    let bodies = [SECRET.to_vec(), SECRET.repeat(2000)];
    bodies.iter().for_each(|body| server.post(conn, body));
    let mut wire = vec![0; bodies.concat().len()];
    client.sock.read_exact(&mut wire).unwrap();
    assert!(!wire.windows(SECRET.len()).any(|bytes| bytes == SECRET));
    let (mut rest, mut plain) = (&wire[..], Vec::new());
    while !rest.is_empty() {
        client.conn.read_tls(&mut rest).unwrap();
        client.conn.process_new_packets().unwrap();
        let _ = client.conn.reader().read_to_end(&mut plain);
    }
    assert!(plain.windows(SECRET.len()).any(|bytes| bytes == SECRET));
}

//! `auto://`: which transport a connection gets, and what it says of the others.

mod by_hand;
mod cards;
mod one_host;
mod over_tls;

use sidelane::{CloseReason, ConnId, Fallback, FallbackCause, Transport};

use crate::harness::*;

pub fn tests() -> Vec<Test> {
    [one_host::tests(), by_hand::tests(), cards::tests(), over_tls::tests()].concat()
}

/// The one client that is run on every kind of host. It says its transport, and why it has no better one.
fn tell_transport(client: &mut Node) {
    let conn = client.dial(&client.address.clone());
    [32, MIB].into_iter().for_each(|len| client.round_trip(conn, &payload(len, 0)));
    let peer = client.peer(conn).unwrap();
    let reasons = peer.fallbacks.iter().map(|it| format!(" [{}, {it}]", it.cause));
    say(format!("{}{}", peer.transport, reasons.collect::<String>()));
}

/// Runs that client under `wrapper`. It must have this transport, and say each of these parts.
#[track_caller]
fn expect(wrapper: &[&str], (address, settings): (&str, &str), transport: &str, parts: &[&str]) {
    let told = Process::wrapped(wrapper, "client", address, settings, tell_transport).hear();
    let is_right = told.split(' ').next() == Some(transport);
    assert!(is_right && parts.iter().all(|part| told.contains(part)), "{told}");
}

fn listening(address: &str, settings: &str) -> Node {
    let mut server = Node::new(settings);
    server.address = server.listen(address).unwrap().address().to_string();
    server
}

/// Connects two nodes of this process, which must agree on the outcome.
#[track_caller]
fn join(client: &mut Node, server: &mut Node, address: &str) -> (Transport, Vec<Fallback>) {
    let ours = client.connect(address).unwrap();
    let theirs = server.admit();
    client.established(ours);
    let outcome = outcome_of(client, ours);
    assert_eq!(outcome, outcome_of(server, theirs));
    outcome
}

/// What a new client ends up on when `front` redirects it, or why it does not follow.
fn follow_redirect(
    front: &mut Node,
    settings: &str,
    (from, to): (&str, &str),
) -> Result<Transport, &'static str> {
    let mut client = Node::new(settings);
    client.connect(from).unwrap();
    front.request().redirect(to).unwrap();
    match client.next() {
        Seen::Connected(conn, _) => Ok(client.peer(conn).unwrap().transport),
        Seen::Closed(_, CloseReason::Redirected { why, .. }, _) => Err(why),
        other => panic!("{other:?}"),
    }
}

fn outcome_of(node: &Node, conn: ConnId) -> (Transport, Vec<Fallback>) {
    let peer = node.peer(conn).unwrap();
    (peer.transport, peer.fallbacks.clone())
}

fn causes(fallbacks: &[Fallback]) -> Vec<FallbackCause> {
    fallbacks.iter().map(|fallback| fallback.cause).collect()
}

/// Both hellos have a window with atomics, and the server grants another as soon as it can.
fn exchange_windows(address: &str, settings: &str) -> Transport {
    use sidelane::{ConnectOptions, Hello, Outcome, Rights, Window};
    let server = Process::server(address, settings, |server| {
        let [first, second] = [(); 2].map(|()| Window::new(KIB, Rights::ALL).unwrap());
        let conn = server.admit_with(&Hello::new().data(b"welcome").window(&first));
        second.write(0, b"second").unwrap();
        server.send_window(conn, &second, &[]).unwrap();
        assert_eq!(server.peer(conn).unwrap().data, [7; 24]);
        server.store(&server.hello_window.unwrap(), 8, b"stored").unwrap();
        server.post(conn, b"done");
        server.closed(conn);
        assert!(server.seen.iter().all(|seen| !matches!(seen, Seen::Request(_))));
    });
    let (mut client, window) = (Node::new(settings), Window::new(KIB, Rights::ALL).unwrap());
    let options = ConnectOptions::new().hello(Hello::new().data(&[7; 24]).window(&window));
    let conn = client.connect_with(&server.address, &options).unwrap();
    client.established(conn);
    let peer = client.peer(conn).unwrap().clone();
    assert_eq!((&peer.data[..], peer.address.as_ref()), (&b"welcome"[..], &server.address[..]));
    let second = wait_for!(client, Seen::Window(window, _) => window);
    assert_eq!(client.fetch(&second, 0, 6), b"second");
    if client.has_atomics(conn) {
        client.endpoint.fetch_add(&client.hello_window.unwrap(), 0, 1, 0).unwrap();
        assert!(matches!(client.done(0), Ok(Outcome::Previous(0))));
    }
    let mut stored = [0; 6];
    client.receive();
    window.read(8, &mut stored).unwrap();
    assert_eq!(&stored, b"stored");
    client.close(conn);
    client.closed(conn);
    server.finish();
    peer.transport
}

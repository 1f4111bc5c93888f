//! What a worker leaves out to be quick must never leave a message or a deadline waiting.

use std::time::Duration;

use sidelane::{
    CloseReason, ConnId, Context, Error, Event, Handler, Hello, Rights, Runtime, Window,
};

use crate::harness::*;

tests! {
    TCP_AND_TLS: a_busy_socket_wakes_its_endpoint_and_takes_turns_with_others,
        the_end_of_a_runtimes_stream_leaves_without_a_flush,
        an_endpoints_own_poll_lets_go_of_a_stream,
        a_connection_that_was_idle_keeps_its_deadlines;
}

/// Enough messages for a socket to leave its epoll set, and for turns to count as a stream.
const MANY: usize = 200;

fn a_busy_socket_wakes_its_endpoint_and_takes_turns_with_others(net: &Net) {
    let (mut client, first, mut server) = net.pair("", Node::echo);
    let second = client.dial(&server.address);
    for conn in [first, second, first] {
        (0..MANY).for_each(|n| client.round_trip(conn, &payload(32, n)));
        // This has to wait for room in the socket.
        client.round_trip(conn, &payload(4 * MIB, 0));
        (0..MANY).for_each(|n| client.round_trip(conn, &payload(32, n)));
    }
    server.kill();
    for conn in [first, second] {
        assert!(matches!(client.closed(conn), CloseReason::PeerLost(_)));
    }
}

/// Sends its client one message in each turn, up to a count.
#[derive(Default)]
struct Streamer {
    client: Option<ConnId>,
    sent: usize,
}

impl Handler for Streamer {
    fn event(&mut self, cx: &mut Context<'_>, event: Event<'_>) {
        match event {
            Event::Request(request) => drop(cx.accept(request)),
            Event::Connected { conn, .. } => self.client = Some(conn),
            _ => {}
        }
    }

    fn turn(&mut self, cx: &mut Context<'_>) -> usize {
        let Some(client) = self.client.filter(|_| self.sent < MANY) else { return 0 };
        cx.send(client, &self.sent.to_le_bytes()).unwrap();
        self.sent += 1;
        1
    }
}

fn the_end_of_a_runtimes_stream_leaves_without_a_flush(net: &Net) {
    for idle in ["spin", "sleep"] {
        let settings = config(&format!("workers.idle={idle}"));
        let runtime = Runtime::start(&settings, |_| Streamer::default()).unwrap();
        let (listener, mut client) = (runtime.listen(net.address()).unwrap(), Node::new(""));
        client.dial(listener.address().as_ref());
        (0..MANY).for_each(|n| assert_eq!(client.receive(), n.to_le_bytes()));
    }
}

fn an_endpoints_own_poll_lets_go_of_a_stream(net: &Net) {
    let (mut client, conn, mut server) = net.pair("", |server| {
        server.admit();
        (0..2 * MANY).for_each(|n| assert_eq!(server.receive(), n.to_le_bytes()));
        say("all came");
    });
    for n in 0..2 * MANY {
        client.send(conn, &n.to_le_bytes()).unwrap();
        if n % 2 == 1 {
            client.turn();
        }
    }
    server.hear();
}

fn a_connection_that_was_idle_keeps_its_deadlines(net: &Net) {
    let mut server = net.server("", |server| {
        server.admit_with(&Hello::new().window(&Window::new(8, Rights::ALL).unwrap()));
        say("no longer polling");
        hear();
    });
    let mut client = Node::new("timeouts.operation=200ms");
    let (conn, word) = (client.dial(&server.address), client.hello_window.unwrap());
    server.hear();
    client.linger(Duration::from_millis(400));
    assert_eq!(client.store(&word, 0, b"unlanded"), Err(Error::Interrupted));
    assert!(matches!(client.closed(conn), CloseReason::TimedOut(_)));
}

//! Streamed and relayed calls, and a server's view of deadlines. The simulator has their faults.

use std::thread::scope;
use std::time::{Duration, Instant};

use sidelane::handle::{Blocking, CallStream, Connection, Handle};
use sidelane::{CallError, Cause, ConnId, Context, Error, Event, Handler, Runtime};

use crate::handles::sleeping;
use crate::harness::*;

tests! {
    ALL: items_of_every_size_cross_both_ways_and_through_each_kind_of_relay,
        an_unread_stream_holds_back_its_server_alone,
        a_relay_passes_on_the_deadline_and_the_cancel,
        a_server_finds_the_cancel_behind_a_call;
}

const SIZES: [usize; 7] = [0, 1, 2 * KIB, 2 * KIB + 1, 9 * KIB, 300 * KIB, 17];

/// The client's end of a new connection, and the server's.
fn connect(net: &Net, client: &Handle, server: &Handle) -> (Connection, Connection) {
    let acceptor = server.listen(net.address()).unwrap();
    scope(|scope| {
        let accepted = scope.spawn(|| acceptor.accept().wait(DEADLINE).unwrap());
        (client.connect(acceptor.address()).wait(DEADLINE).unwrap(), accepted.join().unwrap())
    })
}

struct Relay {
    server: String,
    upstream: Option<ConnId>,
}

impl Handler for Relay {
    fn start(&mut self, cx: &mut Context<'_>) -> sidelane::Result<()> {
        cx.connect(&self.server).map(|conn| self.upstream = Some(conn))
    }

    fn event(&mut self, cx: &mut Context<'_>, event: Event<'_>) {
        match event {
            Event::Request(request) => drop(cx.accept(request)),
            Event::Call { responder, method, body, .. } => {
                cx.relay(responder, method, body, self.upstream.unwrap(), 0)
            }
            _ => {}
        }
    }
}

/// Runs `check` with the client's and the server's connection: through a handle's relay, and then a handler's.
fn through_each_relay(net: &Net, check: impl Fn(&Connection, &Connection)) {
    let [client, relay, server] = [""; 3].map(sleeping);
    let ((to_relay, from_client), (upstream, served)) =
        (connect(net, &client, &relay), connect(net, &relay, &server));
    scope(|scope| {
        scope.spawn(|| {
            while let Ok(Some(call)) = from_client.next_call().wait(DEADLINE) {
                drop(call.relay(&upstream).wait(DEADLINE));
            }
        });
        check(&to_relay, &served);
        drop(to_relay);
    });

    let acceptor = server.listen(net.address()).unwrap();
    let address = acceptor.address().to_string();
    let build = move |_: &_| Relay { server: address.clone(), upstream: None };
    let relay = Runtime::start(&config("workers.pinning=off"), build).unwrap();
    let served = acceptor.accept().wait(DEADLINE).unwrap();
    let listener = relay.listen(net.address()).unwrap();
    check(&client.connect(listener.address()).wait(DEADLINE).unwrap(), &served);
    relay.shutdown().unwrap();
}

/// Sends more than a stream's credit, which the server forwards back.
fn echo(client: &Connection, server: &Connection) {
    let items = || (0..5 * SIZES.len()).map(|at| payload(SIZES[at % SIZES.len()], at));
    let stream = client.stream(3, b"echo", Duration::MAX).wait(DEADLINE).unwrap();
    scope(|scope| {
        scope.spawn(|| {
            let call = server.next_call().wait(DEADLINE).unwrap().unwrap();
            assert_eq!((call.method(), &*call, call.deadline()), (3, &b"echo"[..], None));
            while let Some(item) = call.recv().wait(DEADLINE).unwrap() {
                call.send_buf(item).wait(DEADLINE).unwrap();
            }
            call.fail(9, "that is all");
        });
        scope.spawn(|| {
            items().for_each(|item| stream.send(&item).wait(DEADLINE).unwrap());
            stream.finish();
        });
        items().for_each(|item| assert!(*stream.recv().wait(DEADLINE).unwrap().unwrap() == item));
    });
    let status = CallError::Failed { code: 9, message: "that is all".into() };
    assert_eq!(stream.recv().wait(DEADLINE).unwrap_err(), status.into());
}

fn items_of_every_size_cross_both_ways_and_through_each_kind_of_relay(net: &Net) {
    let (client, server) = connect(net, &sleeping(""), &sleeping(""));
    echo(&client, &server);
    through_each_relay(net, echo);
}

fn an_unread_stream_holds_back_its_server_alone(net: &Net) {
    let (client, server) = connect(net, &sleeping(""), &sleeping(""));
    let open = || -> (CallStream, _) {
        let stream = client.stream(0, b"", DEADLINE).wait(DEADLINE).unwrap();
        (stream, server.next_call().wait(DEADLINE).unwrap().unwrap())
    };
    let ((unread, flooded), item) = (open(), payload(5 * KIB, 0));
    flooded.send(&item).wait(DEADLINE).unwrap();
    let mut sent = 1;
    while flooded.send(&item).wait(Duration::from_millis(200)).is_ok() {
        sent += 1;
        assert!(sent * item.len() < MIB, "nothing holds it back");
    }
    echo(&client, &server);
    flooded.respond(b"done").wait(DEADLINE).unwrap();
    (0..sent).for_each(|_| assert!(*unread.recv().wait(DEADLINE).unwrap().unwrap() == item));
    assert!(unread.recv().wait(DEADLINE).unwrap().is_none());
    assert_eq!(*unread.response().wait(DEADLINE).unwrap(), *b"done");

    let (dropped, cancelled) = open();
    drop(dropped);
    assert_eq!(cancelled.recv().wait(DEADLINE).unwrap_err(), Error::StreamEnded);
}

fn a_relay_passes_on_the_deadline_and_the_cancel(net: &Net) {
    let hour = Duration::from_secs(3600);
    through_each_relay(net, |client, server| {
        let deadline = Instant::now() + hour;
        let mut waiting = Box::pin(client.call(1, b"slow", hour));
        assert_eq!(waiting.as_mut().wait(Duration::ZERO).unwrap_err(), Error::TimedOut);
        let call = server.next_call().wait(DEADLINE).unwrap().unwrap();
        assert!((deadline..deadline + DEADLINE).contains(&call.deadline().unwrap()));
        assert!(!call.is_expired());
        drop(waiting);
        async {
            call.cancelled().await;
            Ok::<(), Error>(())
        }
        .wait(DEADLINE)
        .unwrap();
        assert!(call.is_expired());
    });
}

fn a_server_finds_the_cancel_behind_a_call(net: &Net) {
    let (mut server, mut client) = (Node::new(""), Node::new(""));
    let conn = client.connect(server.listen(net.address()).unwrap().address()).unwrap();
    scope(|scope| {
        scope.spawn(|| server.admit());
        client.established(conn);
    });
    // The first send leaves at once, and the rest together.
    client.send(conn, b"first").unwrap();
    let calls = [0, 1, 2].map(|method| client.call(conn, method, b"", DEADLINE, 0).unwrap());
    client.cancel(calls[1]);
    client.flush();
    assert_eq!(client.response().1, Err(CallError::OutcomeUnknown(Cause::Cancelled)));

    let mut expired = Vec::new();
    eventually("three calls", || {
        server.endpoint.poll(|server, event| {
            if let Event::Call { responder, .. } = event {
                assert!(server.deadline(responder).is_some());
                expired.push(server.is_expired(responder));
            }
        });
        expired.len() == 3
    });
    assert_eq!(expired, [false, true, false]);
}

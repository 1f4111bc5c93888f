//! Calls that are handed to a spinning worker.

use std::pin::pin;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::sync::mpsc;
use std::task::{Context, Poll, Wake, Waker};
use std::time::Duration;

use futures_util::FutureExt;
use futures_util::future::try_join_all;
use sidelane::handle::{Blocking, Connection};
use sidelane::{CallError, Cause, Error};

use super::spinning;
use crate::harness::*;

tests! {
    ALL: a_handed_call_begins_and_ends_while_another_thread_holds_the_lock,
        handed_calls_keep_their_order_with_and_without_room,
        a_handed_call_keeps_its_place_among_messages_and_is_cancelled_by_its_drop,
        handed_calls_say_whether_they_were_sent;
}

/// Runs `action` while another thread is in an encoder, which has the handle's lock.
fn while_locked<T>(conn: &Connection, action: impl FnOnce() -> T) -> T {
    let ((locked, has_lock), (release, released)) = (mpsc::channel(), mpsc::channel());
    std::thread::scope(|scope| {
        let hold = move |_: &mut [u8]| {
            locked.send(()).unwrap();
            released.recv_timeout(DEADLINE).expect("the call needs no lock");
            0
        };
        scope.spawn(|| conn.send_with(0, hold).wait(DEADLINE).unwrap());
        has_lock.recv().unwrap();
        let outcome = action();
        release.send(()).unwrap();
        outcome
    })
}

#[derive(Default)]
struct Flag(AtomicBool);

impl Wake for Flag {
    fn wake(self: Arc<Self>) {
        self.0.store(true, SeqCst);
    }
}

fn a_handed_call_begins_and_ends_while_another_thread_holds_the_lock(net: &Net) {
    let server = net.server("", Node::echo);
    let conn = spinning("").connect(&server.address).wait(DEADLINE).unwrap();
    let (mut call, flag) = (pin!(conn.call(0, b"ping", DEADLINE)), Arc::new(Flag::default()));
    // Only the latest waker counts.
    server.freeze();
    for waker in [Waker::noop().clone(), flag.clone().into()] {
        let mut poll = || call.as_mut().poll(&mut Context::from_waker(&waker));
        assert!(while_locked(&conn, &mut poll).is_pending());
    }
    server.thaw();
    eventually("the response wakes it", || flag.0.load(SeqCst));
    let poll = || call.poll(&mut Context::from_waker(Waker::noop()));
    assert!(matches!(while_locked(&conn, poll), Poll::Ready(Ok(body)) if *body == *b"ping"));
}

fn pair(net: &Net, settings: &str) -> (Connection, Connection) {
    let (client, server) = (spinning(settings), super::sleeping(""));
    let acceptor = server.listen(net.address()).unwrap();
    let both =
        futures_util::future::try_join(client.connect(acceptor.address()), acceptor.accept());
    both.wait(DEADLINE).unwrap()
}

fn handed_calls_keep_their_order_with_and_without_room(net: &Net) {
    // More than there are trays.
    let bodies: Vec<_> = (0..400).map(|n| payload(32, n)).collect();
    for settings in ["", "connection.calls=3"] {
        let (client, server) = pair(net, settings);
        std::thread::scope(|scope| {
            scope.spawn(|| {
                for body in &bodies {
                    let call = server.next_call().wait(DEADLINE).unwrap().unwrap();
                    assert!(*call == **body);
                    call.respond(&call).wait(DEADLINE).unwrap();
                }
            });
            let calls = try_join_all(bodies.iter().map(|body| client.call(0, body, DEADLINE)));
            let responses = calls.wait(DEADLINE).unwrap();
            assert!(responses.iter().map(|body| &body[..]).eq(&bodies));
        });
    }
}

fn a_handed_call_keeps_its_place_among_messages_and_is_cancelled_by_its_drop(net: &Net) {
    let (client, server) = pair(net, "");
    // More than there are trays, so none may leak.
    for _ in 0..300 {
        let mut call = Box::pin(client.call(0, b"first", DEADLINE));
        assert!(call.as_mut().now_or_never().is_none());
        client.send(b"second").wait(DEADLINE).unwrap();
        server.recv().wait(DEADLINE).unwrap();
        let served = server.next_call().now_or_never().expect("it came first").unwrap().unwrap();
        drop(call);
        served.cancelled().map(Ok::<(), Error>).wait(DEADLINE).unwrap();
    }
    assert!(while_locked(&client, || {
        // Leaked, since a cancel does need the lock.
        Box::leak(Box::new(Box::pin(client.call(0, b"", DEADLINE)))).now_or_never().is_none()
    }));
}

fn handed_calls_say_whether_they_were_sent(net: &Net) {
    let ((client, server), brief) = (pair(net, "connection.calls=1"), Duration::from_millis(30));
    let failure = |timeout| client.call(0, b"", timeout).wait(DEADLINE).unwrap_err();
    assert_eq!(failure(brief), CallError::OutcomeUnknown(Cause::TimedOut).into());
    let mut open = pin!(client.call(1, b"takes the only room", DEADLINE));
    assert!(open.as_mut().now_or_never().is_none());
    assert_eq!(failure(brief), CallError::NeverSent(Cause::TimedOut).into());
    server.abort();
    let Err(Error::Call(lost)) = open.wait(DEADLINE) else { panic!() };
    assert!(matches!(*lost, CallError::OutcomeUnknown(Cause::Closed(_))));
    let Error::Call(late) = failure(DEADLINE) else { panic!() };
    assert!(matches!(*late, CallError::NeverSent(_)));
}

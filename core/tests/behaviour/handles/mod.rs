//! Handles, with each kind of driver.

mod dropping;
#[cfg(feature = "tokio")]
mod on_tokio;
mod reconnecting;
mod spinning;
mod unread;
mod windows;

use std::time::Duration;

use sidelane::handle::{Blocking, Call, Handle, Update};
use sidelane::{
    CallError, Cause, CloseReason, Ending, Error, Hello, Lag, Rights, TopicOptions, Window,
};

use crate::harness::*;

mod own {
    use super::*;

    tests! {
        ALL: plain_threads_block_with_timeouts,
            a_pinned_spinning_worker_serves_several_threads,
            a_calls_deadline_covers_its_wait_for_room;
    }
}

pub fn tests() -> Vec<Test> {
    let mut all =
        [own::tests(), dropping::tests(), reconnecting::tests(), unread::tests(), windows::tests()]
            .concat();
    all.extend(spinning::tests());
    #[cfg(feature = "tokio")]
    all.extend(on_tokio::tests());
    all.sort_by_key(|(name, ..)| *name);
    all
}

pub fn sleeping(settings: &str) -> Handle {
    Handle::spawn(&config(&format!("workers.pinning=off {settings}"))).unwrap()
}

fn spinning(settings: &str) -> Handle {
    sleeping(&format!("workers.idle=spin {settings}"))
}

fn plain_threads_block_with_timeouts(net: &Net) {
    let (server, client, brief) = (sleeping(""), sleeping(""), Duration::from_millis(20));
    let refused = client.connect(net.vacant_address()).wait(DEADLINE).unwrap_err();
    assert_eq!(refused, Error::Disconnected(CloseReason::NoListener.into()));
    let acceptor = server.listen(net.address()).unwrap();
    assert_eq!(acceptor.accept().wait(brief).unwrap_err(), Error::TimedOut);
    let topic = server.topic("news", TopicOptions::new()).unwrap();

    std::thread::scope(|scope| {
        scope.spawn(|| {
            let hello = Hello::new().window(&Window::new(64, Rights::ALL).unwrap());
            let conn = server.accept(acceptor.request().wait(DEADLINE).unwrap(), &hello).unwrap();
            drop(conn.next_call().wait(DEADLINE).unwrap());
            assert_eq!(&conn.recv().wait(DEADLINE).unwrap().unwrap()[..], b"subscribed");
            assert_eq!(topic.publish(b"headline").wait(DEADLINE), Ok(1));
            drop(topic);
            assert!(conn.recv().wait(DEADLINE).unwrap().is_none());
        });
        let conn = client.connect(acceptor.address()).wait(DEADLINE).unwrap();
        assert_eq!(conn.recv().wait(brief).unwrap_err(), Error::TimedOut);
        let Err(Error::Call(dropped)) = conn.call(0, b"", DEADLINE).wait(DEADLINE) else {
            panic!()
        };
        assert!(matches!(*dropped, CallError::Failed { code: Call::DROPPED, .. }));

        let window = conn.window().wait(DEADLINE).unwrap().unwrap();
        let added = conn.fetch_add(&window, 8, 5).wait(DEADLINE);
        let has_atomics = added != Err(Error::Denied("this RDMA device has no atomic operations"));
        if has_atomics {
            assert_eq!(added, Ok(0));
            assert_eq!(conn.compare_swap(&window, 8, 5, 9).wait(DEADLINE), Ok(5));
        }
        let expected = if has_atomics { 9 } else { 0 };
        assert_eq!(conn.read(&window, 8, 1).wait(DEADLINE).unwrap()[..], [expected]);

        let unknown = conn.subscribe("olds", Lag::Hold).wait(DEADLINE).unwrap_err();
        assert_eq!(unknown, Error::Unsubscribed(Ending::NoSuchTopic));
        let news = conn.subscribe("news", Lag::Hold).wait(DEADLINE).unwrap();
        conn.send(b"subscribed").wait(DEADLINE).unwrap();
        let update = news.recv().wait(DEADLINE).unwrap();
        assert!(
            matches!(update, Some(Update::Message { sequence: 1, message, .. }) if *message == *b"headline")
        );
        assert!(news.recv().wait(DEADLINE).unwrap().is_none());
        conn.close().wait(DEADLINE).unwrap();
        assert_eq!(
            conn.send(b"").wait(DEADLINE),
            Err(Error::Disconnected(CloseReason::Local.into()))
        );
    });
}

fn a_pinned_spinning_worker_serves_several_threads(net: &Net) {
    let mut server = net.server("", Node::echo);
    let handle = Handle::spawn(&config("workers.idle=spin")).unwrap();
    assert!(handle.worker().unwrap().core.is_some());
    let conn = handle.connect(&server.address).wait(DEADLINE).unwrap();
    std::thread::scope(|scope| {
        for thread in 0..3 {
            let conn = conn.clone();
            scope.spawn(move || {
                for body in (0..30).map(|n| payload(n * 200, thread)) {
                    assert!(*conn.call(0, &body, DEADLINE).wait(DEADLINE).unwrap() == body);
                }
            });
        }
    });
    server.kill();
    let Err(Error::Disconnected(reason)) = conn.recv().wait(DEADLINE) else { panic!() };
    assert!(matches!(*reason, CloseReason::PeerLost(_)));
    assert!(Handle::spawn(&config("workers.count=2 workers.pinning=off")).is_err());
}

fn a_calls_deadline_covers_its_wait_for_room(net: &Net) {
    let (server, handle) = (net.server("", Node::echo), sleeping(""));
    let conn = handle.connect(&server.address).wait(DEADLINE).unwrap();
    let (call, brief) =
        (|timeout| conn.call(0, &[0; 2000], timeout).wait(DEADLINE), Duration::from_millis(30));
    server.freeze();
    assert_eq!(call(brief).unwrap_err(), CallError::OutcomeUnknown(Cause::TimedOut).into());
    while conn.send(&[0; 2000]).wait(brief).is_ok() {}
    assert_eq!(call(brief).unwrap_err(), CallError::NeverSent(Cause::TimedOut).into());
    server.thaw();
    assert_eq!(call(DEADLINE).unwrap().len(), 2000);
}

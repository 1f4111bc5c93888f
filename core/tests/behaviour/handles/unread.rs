//! What a handle has left unread, in front of what it waits for.

use std::time::Duration;

use sidelane::handle::{Blocking, Connection, Handle, Update};
use sidelane::{Lag, TopicOptions};

use super::sleeping;
use crate::harness::*;

tests! {
    ALL: unread_calls_do_not_hold_up_a_close, unread_messages_hold_up_nothing_that_is_awaited,
        only_so_much_is_set_aside;
}

const LARGE: usize = 100 * KIB;
/// One large message is above it, and so are two small ones.
const TIGHT: &str = "connection.loan_bytes=1KiB";

/// The neglectful side of a connection, and the other with its handle.
pub(super) fn pair(net: &Net, settings: &str) -> (Connection, Connection, Handle) {
    let (ours, theirs) = (sleeping(settings), sleeping(""));
    let acceptor = theirs.listen(net.address()).unwrap();
    std::thread::scope(|scope| {
        let accepted = scope.spawn(|| acceptor.accept().wait(DEADLINE).unwrap());
        let conn = ours.connect(acceptor.address()).wait(DEADLINE).unwrap();
        (conn, accepted.join().unwrap(), theirs.clone())
    })
}

fn unread_calls_do_not_hold_up_a_close(net: &Net) {
    let (conn, peer, theirs) = pair(net, &format!("{TIGHT} timeouts.close=20s"));
    let sent = || theirs.stats().snapshot().workers[0].traffic.messages_sent;
    std::thread::scope(|scope| {
        for _ in 0..3 {
            scope.spawn(|| peer.call(0, &payload(LARGE, 1), DEADLINE).wait(DEADLINE).unwrap_err());
        }
        eventually("the calls are on their way", || sent() == 3);
        assert_eq!(conn.close().wait(DEADLINE), Ok(()));
    });
    for _ in 0..3 {
        assert!(*conn.next_call().wait(DEADLINE).unwrap().unwrap() == payload(LARGE, 1));
    }
}

fn unread_messages_hold_up_nothing_that_is_awaited(net: &Net) {
    const PATIENCE: Duration = Duration::from_secs(20);
    for (len, count) in [(LARGE, 2), (KIB, 4)] {
        let (conn, peer, theirs) = pair(net, TIGHT);
        let topic = theirs.topic("news", TopicOptions::new()).unwrap();
        let mut bodies = (0..).map(|n| payload(len, n));
        let mut block = || {
            bodies.by_ref().take(count).for_each(|body| peer.send(&body).wait(DEADLINE).unwrap());
        };
        std::thread::scope(|scope| {
            block();
            scope.spawn(|| {
                let call = peer.next_call().wait(DEADLINE).unwrap().unwrap();
                call.respond(&call).wait(DEADLINE).unwrap();
            });
            assert_eq!(conn.call(0, &payload(len, 0), PATIENCE).wait(DEADLINE).unwrap().len(), len);

            block();
            let news = conn.subscribe("news", Lag::Hold).wait(PATIENCE).unwrap();
            block();
            topic.publish(b"headline").wait(DEADLINE).unwrap();
            assert!(matches!(news.recv().wait(PATIENCE), Ok(Some(Update::Message { .. }))));

            block();
            scope.spawn(|| peer.call(0, b"behind them", DEADLINE).wait(DEADLINE).unwrap_err());
            assert_eq!(&*conn.next_call().wait(PATIENCE).unwrap().unwrap(), b"behind them");
        });
        for n in 0..4 * count {
            assert!(*conn.recv().wait(DEADLINE).unwrap().unwrap() == payload(len, n));
        }
    }
}

fn only_so_much_is_set_aside(net: &Net) {
    const POOL: usize = 2 * MIB;
    // Half a pool and one message are on the heap, and one more is in the pool.
    const MOST: usize = POOL / 2 / LARGE + 2;
    let (conn, peer, _) = pair(net, &format!("{TIGHT} pool.size={POOL} shm.copy_received=true"));
    let kept = || conn.handle().stats().snapshot().workers[0].connections[0].kept_bytes as usize;
    let wait_for_a_call = || conn.next_call().wait(Duration::from_millis(400)).unwrap_err();
    std::thread::scope(|scope| {
        scope.spawn(|| {
            (0..3 * MOST).for_each(|n| peer.send(&payload(LARGE, n)).wait(DEADLINE).unwrap());
        });
        eventually("the first has come", || kept() > 0);
        std::thread::sleep(Duration::from_millis(400));
        assert_eq!(kept(), LARGE, "nothing is awaited, so the peer is held back");
        // The budget comes back with the messages.
        for round in 0..2 {
            eventually("they are set aside", || {
                wait_for_a_call();
                kept() >= MOST * LARGE
            });
            wait_for_a_call();
            assert_eq!(kept(), MOST * LARGE);
            for n in round * MOST..(round + 1) * MOST {
                assert!(*conn.recv().wait(DEADLINE).unwrap().unwrap() == payload(LARGE, n));
            }
        }
        (0..MOST).for_each(|_| drop(conn.recv().wait(DEADLINE).unwrap()));
    });
}

//! Where subscriptions start, and how they go on after a reconnect.

use std::ops::Range;
use std::thread::scope;

use sidelane::handle::{Blocking, Connection, Handle, Subscription, Topic, Update};
use sidelane::{ConnectOptions, Lag, ListenOptions, SubscribeOptions, TopicOptions};

use super::body;
use crate::harness::*;

tests! {
    ALL: subscribers_join_a_busy_topic_from_its_history_with_no_gap_or_repeat,
        a_slow_handler_gets_the_newest_frame, a_slow_thread_gets_the_newest_frame,
        a_subscription_resumes_after_a_break_and_restarts_after_an_upgrade,
        a_subscription_waits_for_the_topic_of_a_killed_publishers_successor;
    SHM: a_history_that_is_cut_short_is_logged_once;
}

fn handle(settings: &str) -> Handle {
    Handle::spawn(&config(&format!("workers.pinning=off {settings}"))).unwrap()
}

/// The server's end and the client's.
fn connect(server: &Handle, client: &Handle, net: &Net) -> (Connection, Connection) {
    let acceptor = server.listen(net.address()).unwrap();
    let address = acceptor.address().to_string();
    scope(|threads| {
        let served = threads.spawn(|| acceptor.accept().wait(DEADLINE).unwrap());
        let dialled = client.connect(&address).wait(DEADLINE).unwrap();
        (served.join().unwrap(), dialled)
    })
}

fn publish(topic: &Topic, sequences: Range<u64>) {
    for sequence in sequences {
        assert_eq!(topic.publish(&body(sequence)).wait(DEADLINE), Ok(sequence));
    }
}

fn next(subscription: &Subscription) -> Update {
    subscription.recv().wait(DEADLINE).unwrap().unwrap()
}

#[track_caller]
fn expect(subscription: &Subscription, sequences: Range<u64>) {
    for expected in sequences {
        let update = next(subscription);
        let Update::Message { sequence, message, .. } = &update else { panic!("{update:?}") };
        assert!(*sequence == expected && **message == body(expected), "{update:?} for {expected}");
    }
}

fn subscribers_join_a_busy_topic_from_its_history_with_no_gap_or_repeat(net: &Net) {
    let (server, client) = (handle(""), handle(""));
    let (_served, conn) = connect(&server, &client, net);
    let topic = server.topic("t", TopicOptions::new().history(50).backlog(8)).unwrap();
    publish(&topic, 1..101);
    let last = scope(|threads| {
        let readers = threads.spawn(|| {
            for _ in 0..5 {
                let options = SubscribeOptions::new(Lag::Hold).start_at(1);
                let subscription = conn.subscribe_with("t", &options).wait(DEADLINE).unwrap();
                let Update::Missed(gone) = next(&subscription) else { panic!("all is there") };
                assert!(gone.start == 1 && gone.end > 50);
                expect(&subscription, gone.end..gone.end + 150);
            }
        });
        let sequences = (101..).take_while(|_| !readers.is_finished());
        sequences.inspect(|at| publish(&topic, *at..at + 1)).last().unwrap()
    });
    let options = SubscribeOptions::new(Lag::Skip).start_at_latest();
    expect(&conn.subscribe_with("t", &options).wait(DEADLINE).unwrap(), last..last + 1);
}

/// A pool with room for a hundred of them.
const FRAME: usize = 256 * KIB;
const LARGE_POOL: &str = "pool.size=32MiB";

fn publish_frames(topic: &Topic, sequences: Range<u64>) {
    for sequence in sequences {
        assert_eq!(topic.publish(&vec![sequence as u8; FRAME]).wait(DEADLINE), Ok(sequence));
    }
}

fn a_slow_handler_gets_the_newest_frame(net: &Net) {
    let (server, mut client) = (handle(LARGE_POOL), Node::new(LARGE_POOL));
    let acceptor = server.listen(net.address()).unwrap();
    let conn = client.connect(acceptor.address()).unwrap();
    // Before the connection is open, and before there is a topic.
    client.subscribe_with(conn, "t", &SubscribeOptions::new(Lag::Latest).wait_for_topic()).unwrap();
    let _served = acceptor.accept().wait(DEADLINE).unwrap();
    client.established(conn);
    let topic = server.topic("t", TopicOptions::new()).unwrap();
    assert_eq!(wait_for!(client, Seen::Subscribed(first) => first), 1);
    publish_frames(&topic, 1..2);
    for newest in [1, 41, 81] {
        let (sequence, frame) = wait_for!(client, Seen::Published(at, frame) => (at, frame));
        assert!(sequence == newest && *frame == vec![newest as u8; FRAME]);
        // It is at work on that one, and does not poll.
        publish_frames(&topic, newest + 1..newest + 41);
    }
}

fn a_slow_thread_gets_the_newest_frame(net: &Net) {
    let (server, client) = (handle(LARGE_POOL), handle(LARGE_POOL));
    let (served, conn) = connect(&server, &client, net);
    let topic = server.topic("t", TopicOptions::new()).unwrap();
    let subscription = conn.subscribe("t", Lag::Latest).wait(DEADLINE).unwrap();
    for newest in [40, 80] {
        publish_frames(&topic, newest - 39..newest + 1);
        eventually("the newest is sent", || topic.subscribers()[0].waiting == 0);
        served.send(b"behind the frames").wait(DEADLINE).unwrap();
        conn.recv().wait(DEADLINE).unwrap();
        assert!(
            matches!(next(&subscription), Update::Message { sequence, .. } if sequence == newest)
        );
    }
}

fn a_subscription_resumes_after_a_break_and_restarts_after_an_upgrade(net: &Net) {
    let (address, server, client) = (net.vacant_address(), handle(""), handle(""));
    let (acceptor, options) = (server.listen(&address).unwrap(), TopicOptions::new().history(10));
    let topic = server.topic("t", options).unwrap();
    let reconnect = ConnectOptions::new().reconnect();
    let (served, conn) = scope(|threads| {
        let served = threads.spawn(|| acceptor.accept().wait(DEADLINE).unwrap());
        let conn = client.connect_with(&address, &reconnect).wait(DEADLINE).unwrap();
        (served.join().unwrap(), conn)
    });
    let subscription = conn.subscribe("t", Lag::Hold).wait(DEADLINE).unwrap();
    publish(&topic, 1..6);
    expect(&subscription, 1..6);

    served.abort();
    publish(&topic, 6..21);
    let _served = acceptor.accept().wait(DEADLINE).unwrap();
    assert!(matches!(next(&subscription), Update::Missed(gone) if gone == (6..11)));
    expect(&subscription, 11..21);

    server.drain(100 * DEADLINE).wait(DEADLINE).unwrap();
    let successor = handle("");
    let topic = successor.topic("t", options).unwrap();
    publish(&topic, 1..4);
    let patient = ListenOptions::new().wait_for_address(DEADLINE);
    let acceptor = successor.listen_with(&address, &patient).unwrap();
    let _served = acceptor.accept().wait(DEADLINE).unwrap();
    assert!(matches!(next(&subscription), Update::Restarted { first: 1, .. }));
    expect(&subscription, 1..4);
}

fn a_subscription_waits_for_the_topic_of_a_killed_publishers_successor(net: &Net) {
    let (address, client) = (net.vacant_address(), handle(""));
    let start = || {
        Process::client(&address, "", |node| {
            let patient = ListenOptions::new().wait_for_address(DEADLINE);
            node.endpoint.listen_with(&node.address, &patient).unwrap();
            node.admit();
            node.until("it has been asked", |node| node.counters().traffic.messages_received > 0);
            let topic = node.topic("t", TopicOptions::new()).unwrap();
            wait_for!(node, Seen::Joined(_) => ());
            (1..6).for_each(|sequence| _ = node.publish(topic, &body(sequence)).unwrap());
            node.echo();
        })
    };
    let mut server = start();
    let conn =
        client.connect_with(&address, &ConnectOptions::new().reconnect()).wait(DEADLINE).unwrap();
    let options = SubscribeOptions::new(Lag::Hold).wait_for_topic();
    let subscription = conn.subscribe_with("t", &options).wait(DEADLINE).unwrap();
    expect(&subscription, 1..6);
    let instance = subscription.instance();
    server.kill();
    let _successor = start();
    let update = next(&subscription);
    assert!(matches!(update, Update::Restarted { first: 1, instance: new, .. } if new != instance));
    expect(&subscription, 1..6);
}

fn a_history_that_is_cut_short_is_logged_once(net: &Net) {
    let mut publisher = Process::client(&net.address(), "", |node| {
        say_warnings();
        let topic = node.topic("frames", TopicOptions::new().history(100)).unwrap();
        (0..20).for_each(|_| _ = node.publish(topic, &vec![0; MIB]).unwrap());
        // The control thread does this after it has logged.
        node.endpoint.listen(&node.address).unwrap();
    });
    assert_eq!(publisher.hear(), "logging");
    let warning = publisher.hear();
    let words = ["cut short", "\"frames\"", "asked=100", "kept=2", "pool.size"];
    assert!(words.iter().all(|word| warning.contains(word)), "{warning}");
    publisher.finish();
}

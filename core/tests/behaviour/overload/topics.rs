use sidelane::handle::{Blocking, Update};
use sidelane::{ConnId, Error, Lag, TopicOptions, Transport};

use super::{becomes_whole, handle, pool, scaled};
use crate::harness::*;

tests! {
    ALL: row_52_a_frozen_subscriber_of_many_topics_leaves_the_pool_to_others,
        row_52_slow_subscribers_of_large_frames_cost_a_fast_one_nothing,
        row_53_an_unread_subscription_holds_nothing_up;
}

fn subscriber(publisher: &mut Node, settings: &str, topics: &[String], lag: Lag) -> (Node, ConnId) {
    let mut node = Node::new(settings);
    let conn = node.endpoint.connect(&publisher.address).unwrap();
    publisher.admit();
    node.established(conn);
    for topic in topics {
        node.subscribe(conn, topic, lag).unwrap();
        node.flush();
        wait_for!(publisher, Seen::Joined(_) => ());
        wait_for!(node, Seen::Subscribed(_) => ());
    }
    (node, conn)
}

fn publisher(net: &Net) -> Node {
    let mut node = Node::new(&pool(net));
    node.address = node.listen(net.address()).unwrap().address().to_string();
    node
}

/// Polls both until the subscriber has its next message, and gives that one's number.
fn next_frame(publisher: &mut Node, subscriber: &mut Node) -> u64 {
    let mut sequence = None;
    eventually("a frame arrives", || {
        publisher.turn();
        subscriber.turn();
        while sequence.is_none()
            && let Some(seen) = subscriber.seen.pop_front()
        {
            match seen {
                Seen::Published(number, _) => sequence = Some(number),
                Seen::Missed(numbers) => panic!("it missed {numbers:?}"),
                _ => {}
            }
        }
        sequence.is_some()
    });
    subscriber.turn();
    sequence.unwrap()
}

fn row_52_a_frozen_subscriber_of_many_topics_leaves_the_pool_to_others(net: &Net) {
    let (mut publisher, frame) = (publisher(net), vec![7; scaled(net, MIB)]);
    let names = Vec::from_iter((0..=70).map(|n| n.to_string()));
    let topics = Vec::from_iter(
        names.iter().map(|name| publisher.topic(name, TopicOptions::new()).unwrap()),
    );
    let (mut frozen, _) = subscriber(&mut publisher, "", &names[1..], Lag::Hold);
    let (mut healthy, _) = subscriber(&mut publisher, "", &names[..1], Lag::Hold);
    let outcomes = topics[1..].iter().map(|topic| publisher.publish(*topic, &frame));
    let taken = outcomes
        .filter(|outcome| {
            outcome.as_ref().inspect_err(|error| assert_eq!(**error, Error::Full)).is_ok()
        })
        .count();
    assert!(publisher.pool_free() > scaled(net, 36 * MIB), "{taken} were taken");
    for sequence in 1..=80 {
        assert_eq!(publisher.publish(topics[0], &frame), Ok(sequence));
        assert_eq!(next_frame(&mut publisher, &mut healthy), sequence);
    }
    (0..taken).for_each(|_| assert_eq!(next_frame(&mut publisher, &mut frozen), 1));
    // Each topic that was refused is told, once.
    (taken..70).for_each(|_| wait_for!(publisher, Seen::TopicReady => ()));
    publisher.until("the pool is whole", |publisher| publisher.counters().pool_used_bytes == 0);
}

fn row_52_slow_subscribers_of_large_frames_cost_a_fast_one_nothing(net: &Net) {
    let mut random = random();
    (0..if net.is_shm() { 20 } else { 1 })
        .for_each(|_| publish_beside_slow_subscribers(net, &mut random));
}

fn publish_beside_slow_subscribers(net: &Net, random: &mut fastrand::Rng) {
    let (mut publisher, name) = (publisher(net), ["frames".to_owned()]);
    let topic = publisher.topic(&name[0], TopicOptions::new()).unwrap();
    let settings = if net.is_tcp() { "pool.size=40MiB" } else { "" };
    let mut slow = [(); 7].map(|()| subscriber(&mut publisher, settings, &name, Lag::Skip).0);
    let (mut fast, _) = subscriber(&mut publisher, settings, &name, Lag::Skip);
    let mut seen = [0; 7];
    for sequence in 1..=if net.is_shm() { 200 } else { 60 } {
        let frame = publisher.alloc(scaled(net, 8 * MIB)).unwrap();
        assert_eq!(publisher.publish_buf(topic, frame).unwrap(), sequence);
        assert_eq!(next_frame(&mut publisher, &mut fast), sequence);
        // Each works on a frame for a different time, and only then looks for the next.
        for (at, node) in
            slow.iter_mut().enumerate().filter(|(at, _)| sequence.is_multiple_of(*at as u64 + 5))
        {
            node.seen.clear();
            // With few turns, what it has let go of does not reach the publisher yet.
            match net.transport {
                Transport::Shm => (0..random.u8(..4)).for_each(|_| _ = node.turn()),
                Transport::Tcp | Transport::Tls => {
                    (0..random.u8(..40)).for_each(|_| _ = (publisher.turn(), node.turn()))
                }
                _ => node.linger(std::time::Duration::from_millis(100)),
            }
            seen[at] += node.seen.iter().filter(|seen| matches!(seen, Seen::Published(..))).count();
        }
    }
    assert!(seen.iter().all(|frames| *frames > 1), "{seen:?}");
}

fn row_53_an_unread_subscription_holds_nothing_up(net: &Net) {
    let cases = [
        (Lag::Skip, 40, 6000, 1),
        (Lag::Hold, 40, 1500, 1),
        (Lag::Skip, 3000, 1500, 4),
        (Lag::Skip, 900 * KIB, 20, 3),
    ];
    for (lag, len, count, unread) in cases {
        let (server, client) = (handle(""), handle(""));
        let acceptor = server.listen(net.address()).unwrap();
        let [busy, other] =
            ["busy", "other"].map(|name| server.topic(name, TopicOptions::new()).unwrap());
        let snapshot = payload(MIB, 0);
        std::thread::scope(|scope| {
            scope.spawn(|| {
                let conn = acceptor.accept().wait(DEADLINE).unwrap();
                while let Some(call) = conn.next_call().wait(DEADLINE).unwrap() {
                    conn.send(b"a message").wait(DEADLINE).unwrap();
                    other.publish(&snapshot[..5000]).wait(DEADLINE).unwrap();
                    call.respond(&snapshot).wait(DEADLINE).unwrap();
                }
            });
            let conn = client.connect(acceptor.address()).wait(DEADLINE).unwrap();
            let ignored = Vec::from_iter(
                (0..unread).map(|_| conn.subscribe("busy", lag).wait(DEADLINE).unwrap()),
            );
            let followed = conn.subscribe("other", Lag::Hold).wait(DEADLINE).unwrap();
            (0..count).for_each(|_| _ = busy.publish(&vec![1; len]).wait(DEADLINE).unwrap());

            assert!(*conn.call(0, b"", DEADLINE).wait(DEADLINE).unwrap() == snapshot);
            assert_eq!(&conn.recv().wait(DEADLINE).unwrap().unwrap()[..], b"a message");
            assert!(matches!(
                followed.recv().wait(DEADLINE),
                Ok(Some(Update::Message { sequence: 1, .. }))
            ));

            for subscription in ignored {
                let (mut next, mut missed) = (1, 0);
                while next <= count {
                    match subscription.recv().wait(DEADLINE).unwrap().unwrap() {
                        Update::Message { sequence, message, .. }
                            if sequence == next && *message == vec![1; len] =>
                        {
                            next += 1
                        }
                        Update::Missed(range) if range.start == next => {
                            (missed, next) = (missed + 1, range.end)
                        }
                        update => panic!("{update:?} in place of {next}"),
                    }
                }
                assert_eq!(missed > 0, lag == Lag::Skip, "{len} bytes");
            }
            conn.close().wait(DEADLINE).unwrap();
        });
        [server, client].iter().for_each(|side| becomes_whole(&side.stats()));
    }
}

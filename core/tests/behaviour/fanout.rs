//! Topics between processes. `tests/simulation` has the finer points of each policy.

use sidelane::{Ending, Error, Lag, TopicId, TopicOptions};

use crate::harness::*;

tests! {
    ALL: frozen_subscribers_neither_slow_the_others_nor_drain_the_pool,
        a_close_comes_after_the_backlog;
    REMOTE: local_and_remote_subscribers_share_a_topic;
    SHM: a_large_message_is_written_once, small_messages_are_written_once_for_those_who_sleep_too;
}

fn size_of(sequence: u64) -> usize {
    [40, 3 * KIB, 0, 64 * KIB, 2 * KIB][sequence as usize % 5]
}

/// Checks that each number comes once and in order, and tells the test what it got and missed.
fn follow(node: &mut Node, lag: Lag) {
    let conn = node.endpoint.connect(&node.address).unwrap();
    node.subscribe(conn, "prices", lag).unwrap();
    let (mut next, mut got, mut missed) = (wait_for!(node, Seen::Subscribed(first) => first), 0, 0);
    let ending = loop {
        match node.next() {
            Seen::Published(sequence, body) => {
                assert!(sequence == next && *body == payload(size_of(next), next as usize));
                (next, got) = (next + 1, got + 1);
            }
            Seen::Missed(sequences) => {
                assert_eq!(sequences.start, next);
                (next, missed) = (sequences.end, missed + sequences.end - sequences.start);
            }
            Seen::Unsubscribed(ending) => break ending,
            _ => {}
        }
    };
    say(format!("{ending:?} {got} {missed}"));
}

struct Publisher {
    node: Node,
    topic: TopicId,
    address: String,
    published: u64,
}

impl Publisher {
    fn new(net: &Net) -> Self {
        let mut node = Node::new("");
        let address = node.listen(net.address()).unwrap().address().to_string();
        let topic = node.topic("prices", TopicOptions::new().backlog(32)).unwrap();
        Self { node, topic, address, published: 0 }
    }

    fn add(&mut self, script: Script) -> Process {
        let process = Process::client(&self.address, "", script);
        let conn = self.node.admit();
        wait_for!(self.node, Seen::Joined(joined) if *joined == conn => ());
        process
    }

    fn publish(&mut self, count: u64) {
        for sequence in self.published + 1..=self.published + count {
            let body = payload(size_of(sequence), sequence as usize);
            while let Err(error) = self.node.publish(self.topic, &body) {
                assert_eq!(error, Error::Full);
                wait_for!(self.node, Seen::TopicReady => ());
            }
        }
        self.published += count;
    }

    fn end(&mut self, subscribers: usize) {
        self.node.close_topic(self.topic);
        (0..subscribers).for_each(|_| wait_for!(self.node, Seen::Closed(..) => ()));
    }
}

fn frozen_subscribers_neither_slow_the_others_nor_drain_the_pool(net: &Net) {
    let mut publisher = Publisher::new(net);
    let mut keen = publisher.add(|node| follow(node, Lag::Hold));
    let mut strict = publisher.add(|node| follow(node, Lag::Disconnect));
    strict.freeze();
    let strict_conn = publisher.node.subscribers(publisher.topic).last().unwrap().conn;
    // Each freezes while holding other buffers, and four loan limits would be the whole pool.
    let skipping = [(); 5].map(|()| {
        let process = publisher.add(|node| follow(node, Lag::Skip));
        process.freeze();
        publisher.publish(if net.is_rdma() { 70 } else { 400 });
        process
    });
    assert_eq!(
        wait_for!(publisher.node, Seen::Left(conn, reason) => (conn, reason)),
        (strict_conn, Ending::TooSlow)
    );
    let lagging = publisher.node.subscribers(publisher.topic).filter(|one| one.missed > 0);
    assert_eq!(lagging.filter(|one| one.lag == Lag::Skip && one.untaken_bytes > 0).count(), 5);
    assert!(publisher.node.pool_free() > 2 * MIB);

    skipping.iter().chain([&strict]).for_each(Process::thaw);
    publisher.end(7);
    assert_eq!(keen.hear(), format!("TopicClosed {} 0", publisher.published));
    assert!(strict.hear().starts_with("TooSlow"));
    for (at, mut process) in skipping.into_iter().enumerate() {
        let report = process.hear();
        let counts: Vec<u64> = report.split(' ').filter_map(|word| word.parse().ok()).collect();
        assert!(report.starts_with("TopicClosed") && counts[1] > 0, "{report}");
        assert_eq!(counts[0] + counts[1], publisher.published / 5 * (5 - at as u64));
    }
    publisher.node.until("all comes back", |node| node.counters().pool_used_bytes <= 2 << 10);
}

fn a_close_comes_after_the_backlog(net: &Net) {
    let mut publisher = Publisher::new(net);
    let mut subscriber = publisher.add(|node| follow(node, Lag::Hold));
    subscriber.freeze();
    let mut published = 0;
    let body = |sequence: u64| payload(size_of(sequence), sequence as usize);
    while let Ok(sequence) = publisher.node.publish(publisher.topic, &body(published + 1)) {
        published = sequence;
    }
    let held_by = publisher.node.subscribers(publisher.topic).next().unwrap();
    assert_eq!(held_by.waiting, 32);
    publisher.node.close(held_by.conn);
    subscriber.thaw();
    assert!(publisher.node.closed(held_by.conn).is_graceful());
    assert_eq!(subscriber.hear(), format!("ConnectionClosed {published} 0"));
}

fn local_and_remote_subscribers_share_a_topic(net: &Net) {
    let mut publisher = Publisher::new(net);
    let mut remote = publisher.add(|node| follow(node, Lag::Hold));
    publisher.publish(10);
    let local = Net::new(sidelane::Transport::Shm);
    publisher.address = publisher.node.listen(local.address()).unwrap().address().to_string();
    let mut local = publisher.add(|node| follow(node, Lag::Hold));
    publisher.publish(50);
    publisher.end(2);
    assert_eq!([remote.hear(), local.hear()], ["TopicClosed 60 0", "TopicClosed 50 0"]);
}

fn small_messages_are_written_once_for_those_who_sleep_too(net: &Net) {
    const COUNT: u64 = 20_000;
    let mut publisher = Publisher::new(net);
    let subscribers = [(); 3].map(|()| {
        publisher.add(|node| {
            let conn = node.endpoint.connect(&node.address).unwrap();
            node.subscribe(conn, "prices", Lag::Hold).unwrap();
            for expected in 1..=COUNT {
                let (sequence, body) = wait_for!(node, Seen::Published(at, body) => (at, body));
                assert!(sequence == expected && *body == payload(100, sequence as usize));
                if sequence.is_multiple_of(500) {
                    say(format!("{sequence}"));
                }
            }
        })
    });
    let (mut subscribers, mut was_shared) = (subscribers, false);
    for sequence in 1..=COUNT {
        let Publisher { node, topic, .. } = &mut publisher;
        while node.publish(*topic, &payload(100, sequence as usize)).is_err() {
            wait_for!(node, Seen::TopicReady => ());
        }
        // With no poll, so only the publish itself and this flush can wake them.
        if sequence.is_multiple_of(500) && node.subscribers(*topic).all(|one| one.waiting == 0) {
            node.flush();
            for subscriber in &mut subscribers {
                while subscriber.hear() != sequence.to_string() {}
            }
            was_shared |=
                node.counters().holders.iter().filter(|it| it.lent_bytes > 0).count() == 3;
            node.turn();
        }
    }
    publisher.node.until("all have gone", |node| node.counters().connections.is_empty());
    assert!(was_shared);
}

fn a_large_message_is_written_once(net: &Net) {
    let mut publisher = Publisher::new(net);
    let subscribers = [(); 3].map(|()| {
        publisher.add(|node| {
            let conn = node.endpoint.connect(&node.address).unwrap();
            node.subscribe(conn, "prices", Lag::Skip).unwrap();
            say(format!("{:?}", file_position(&wait_for!(node, Seen::Published(_, body) => body))));
        })
    });
    let buf = publisher.node.buf(&payload(MIB, 0));
    let position = format!("{:?}", file_position(&buf));
    publisher.node.publish_buf(publisher.topic, buf).unwrap();
    subscribers.into_iter().for_each(|mut subscriber| assert_eq!(subscriber.hear(), position));
}

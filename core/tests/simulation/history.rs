//! Where a subscription starts: in a topic's history, ahead of it, or before there is a topic.

use sidelane::{Ending, Error, Lag, SubscribeOptions, TopicOptions};

use crate::subscribers::Seen::*;
use crate::subscribers::*;

fn hold() -> SubscribeOptions {
    SubscribeOptions::new(Lag::Hold)
}

fn history(messages: usize) -> TopicOptions {
    TopicOptions::new().history(messages)
}

#[test]
fn a_subscriber_starts_where_it_asks_and_is_told_what_is_gone() {
    let mut stage = Stage::new("");
    let topic = stage.open(history(5));
    stage.publish(topic, 1..11, 8);
    let plain = stage.subscribe(hold());
    let instance = stage.sim.handler(plain.node).instance;
    let cases = [
        (hold().start_at_latest(), vec![Start(10), Got(10..15)]),
        (hold().start_at(6), vec![Start(6), Got(6..15)]),
        (hold().start_at(0), vec![Start(1), Missed(1..6), Got(6..15)]),
        (hold().start_at(11), vec![Start(11), Got(11..15)]),
        (hold().start_at(13), vec![Start(13), Got(13..15)]),
        (hold().start_at(u64::MAX), vec![Start(u64::MAX)]),
        (hold().resume(instance, 9), vec![Start(9), Got(9..15)]),
        (hold().resume(!instance, 9), vec![Start(1), Missed(1..6), Got(6..15)]),
    ]
    .map(|(options, expected)| (stage.subscribe(options), expected));
    stage.publish(topic, 11..15, 8);
    stage.on(0, |cx| cx.close_topic(topic));
    assert_eq!(stage.seen(plain), [Start(11), Got(11..15), End(Ending::TopicClosed)]);
    for (subscriber, mut expected) in cases {
        expected.push(End(Ending::TopicClosed));
        assert_eq!(stage.seen(subscriber), expected);
    }
    assert_eq!(stage.counters(0).pool_used_bytes, 0);

    let reopened = stage.open(TopicOptions::new());
    stage.publish(reopened, 1..3, 8);
    let [resuming, latest] =
        [hold().resume(instance, 15), hold().start_at_latest()].map(|it| stage.subscribe(it));
    assert_eq!(stage.seen(resuming), [Start(1), Missed(1..3)]);
    assert_ne!(stage.sim.handler(resuming.node).instance, instance);
    assert_eq!(stage.seen(latest), [Start(3)]);
}

#[test]
fn a_history_longer_than_the_backlog_is_replayed_whole_under_each_policy() {
    for lag in [Lag::Hold, Lag::Skip, Lag::Disconnect] {
        let mut stage = Stage::new("");
        let topic = stage.open(history(500).backlog(10));
        stage.publish(topic, 1..501, KIB);
        let subscriber = stage.subscribe_and_stall(SubscribeOptions::new(lag).start_at(1));
        assert_eq!(stage.counters(0).pool_connection_bytes, 0);
        stage.publish(topic, 501..511, KIB);
        assert_eq!(stage.seen(subscriber), [Start(1), Got(1..511)]);
    }
}

#[test]
fn one_that_the_history_overtakes_follows_its_policy() {
    for lag in [Lag::Hold, Lag::Skip, Lag::Disconnect] {
        let mut stage = Stage::new("");
        let topic = stage.open(history(100).backlog(10));
        stage.publish(topic, 1..101, KIB);
        let subscriber = stage.subscribe_and_stall(SubscribeOptions::new(lag).start_at(1));
        let in_ring = 100 - stage.counters(0).topics[0].waiting;
        let mut next = 101;
        while next < 201 && stage.on(0, |cx| cx.publish(topic, &body(next, KIB))).is_ok() {
            next += 1;
        }
        let (seen, sent) = (stage.seen(subscriber), Got(1..in_ring + 1));
        match lag {
            Lag::Hold => {
                assert_eq!((seen, next), (vec![Start(1), Got(1..next)], 101 + in_ring + 10));
                assert!(stage.take_ready(0));
            }
            Lag::Skip => {
                assert_eq!(seen, [Start(1), sent, Missed(in_ring + 1..200), Got(200..201)])
            }
            _ => assert_eq!(seen, [Start(1), sent, End(Ending::TooSlow)]),
        }
    }
}

#[test]
fn a_closed_topic_is_replayed_to_its_end_and_then_lets_go() {
    let mut stage = Stage::new("");
    let topic = stage.open(history(100).backlog(1));
    stage.publish(topic, 1..101, KIB);
    let subscriber = stage.subscribe_and_stall(SubscribeOptions::new(Lag::Skip).start_at(1));
    stage.on(0, |cx| cx.close_topic(topic));
    assert_eq!(stage.seen(subscriber), [Start(1), Got(1..101), End(Ending::TopicClosed)]);
    assert_eq!(stage.counters(0).pool_used_bytes, 0);
}

#[test]
fn histories_keep_to_a_quarter_of_the_pool_and_say_so() {
    let mut stage = Stage::new("");
    let refused = stage.on(0, |cx| cx.topic("t", history(1025))).unwrap_err();
    assert!(
        matches!(refused, Error::Limit { limit: 1024, remedy } if remedy.contains("pool.size"))
    );

    let quiet = stage.on(0, |cx| cx.topic("quiet", history(1))).unwrap();
    stage.publish(quiet, 1..2, 8);
    let topic = stage.open(history(100));
    stage.publish(topic, 1..101, 100 * KIB);
    let counters = stage.counters(0);
    let kept = counters.topics.iter().map(|it| (it.history_messages, it.history_dropped));
    assert_eq!(Vec::from_iter(kept), [(1, 0), (10, 90)]);
    assert!(counters.pool_used_bytes <= counters.pool_bytes / 4);
    let subscriber = stage.subscribe(hold().start_at(1));
    assert_eq!(stage.seen(subscriber), [Start(1), Missed(1..91), Got(91..101)]);
}

#[test]
fn history_gives_way_to_the_publishers_own_buffers() {
    let mut stage = Stage::new("");
    let topic = stage.open(history(10));
    stage.publish(topic, 1..11, 100 * KIB);
    let held = stage.on(0, |cx| cx.alloc(2048 * KIB)).unwrap();
    assert_eq!(stage.on(0, |cx| cx.alloc(3072 * KIB)).unwrap_err(), Error::PoolEmpty);
    assert_eq!(stage.counters(0).topics[0].history_dropped, 0, "it could not have helped");
    drop(held);
    stage.on(0, |cx| cx.alloc(4096 * KIB)).unwrap();
    assert_eq!(stage.counters(0).topics[0].history_dropped, 10);
}

#[test]
fn frozen_subscribers_of_a_history_leave_room_for_a_healthy_one() {
    let mut stage = Stage::new("");
    let topic = stage.open(history(20));
    let healthy = stage.subscribe(hold());
    for round in 0..12 {
        stage.subscribe_and_stall(SubscribeOptions::new(Lag::Skip).start_at(1));
        for sequence in 1 + 30 * round..31 + 30 * round {
            stage.publish(topic, sequence..sequence + 1, 40 * KIB);
            stage.sim.settle();
        }
    }
    assert_eq!(stage.seen(healthy), [Start(1), Got(1..361)]);
}

#[test]
fn a_subscriber_can_wait_for_a_topic_and_misses_none_of_it() {
    let mut stage = Stage::new("");
    let skip = SubscribeOptions::new(Lag::Skip).wait_for_topic();
    let [patient, holding, leaving, dying] =
        [skip, hold().wait_for_topic(), skip, skip].map(|options| stage.subscribe(options));
    stage.sim.with(leaving.node, |_, cx| cx.unsubscribe(leaving.id));
    stage.sim.with(dying.node, |_, cx| cx.abort(dying.conn));
    assert_eq!(stage.seen(patient), []);

    let topic = stage.open(TopicOptions::new().refuse_hold());
    stage.publish(topic, 1..4, 8);
    assert_eq!(stage.seen(patient), [Start(1), Got(1..4)]);
    assert_eq!(stage.seen(holding), [End(Ending::HoldRefused)]);
    assert_eq!(stage.seen(leaving), [End(Ending::Unsubscribed)]);
    assert_eq!(stage.seen(dying), [End(Ending::ConnectionClosed)]);
    assert_eq!(stage.counters(0).topics[0].subscribers, 1);
}

#[test]
fn the_counters_show_lag_and_misses() {
    let mut stage = Stage::new("");
    let topic = stage.on(0, |cx| cx.topic("t", TopicOptions::new().backlog(5))).unwrap();
    stage.on(0, |cx| cx.topic("a\"} 1\n", TopicOptions::new())).unwrap();
    let subscribers = [Lag::Skip, Lag::Latest, Lag::Disconnect].map(|lag| {
        let subscriber = stage.subscribe(SubscribeOptions::new(lag));
        stage.sim.fill(subscriber.node);
        subscriber
    });
    let read = |stage: &mut Stage| {
        let it = stage.counters(0).topics.remove(1);
        (it.newest, it.subscribers, it.waiting, it.lag, it.missed, it.too_slow)
    };
    stage.publish(topic, 1..5, 8);
    assert_eq!(read(&mut stage), (4, 3, 9, 4, 3, 0));
    stage.publish(topic, 5..7, 8);
    subscribers.into_iter().for_each(|subscriber| drop(stage.seen(subscriber)));
    assert_eq!(read(&mut stage), (6, 2, 0, 0, 10, 1));
    assert_eq!(stage.sim.stats(subscribers[0].node).snapshot().workers[0].updates_missed, 5);

    let text = stage.sim.stats(stage.publisher).snapshot().to_prometheus();
    assert!(text.contains("sidelane_topic_missed_total{worker=\"sidelane-0\",topic=\"t\"} 10\n"));
    assert!(text.contains(r#"sidelane_topic_lag{worker="sidelane-0",topic="a\"} 1\n"} 0"#));
    stage.on(0, |cx| cx.close_topic(topic));
    assert_eq!(stage.counters(0).topics.len(), 1);
}

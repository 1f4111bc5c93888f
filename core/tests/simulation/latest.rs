//! `Lag::Latest`.

use std::time::Duration;

use sidelane::handle::Update;
use sidelane::{Ending, Lag, SubscribeOptions, TopicOptions};

use crate::subscribers::Seen::*;
use crate::subscribers::*;
use crate::{ADDRESS, config};

fn latest() -> SubscribeOptions {
    SubscribeOptions::new(Lag::Latest)
}

#[test]
fn a_handler_that_stalls_has_one_message_on_its_way_and_then_the_newest() {
    for len in [8, 256 * KIB] {
        let mut stage = Stage::new("");
        let topic = stage.open(TopicOptions::new());
        let subscriber = stage.subscribe_and_stall(latest());
        stage.publish(topic, 1..101, len);
        assert!(stage.counters(0).pool_used_bytes <= 2 * len.max(64) as u64);
        stage.on(0, |cx| cx.close_topic(topic));
        assert_eq!(
            stage.seen(subscriber),
            [Start(1), Got(1..2), Missed(2..100), Got(100..101), End(Ending::TopicClosed)]
        );
    }
}

#[test]
fn nothing_is_sent_while_the_last_message_is_worked_on_between_polls() {
    let mut stage = Stage::new("");
    let topic = stage.open(TopicOptions::new());
    let subscriber = stage.subscribe(latest());
    stage.publish(topic, 1..2, 8);
    stage.sim.step();
    stage.sim.stall(subscriber.node);
    for sequence in 2..10 {
        stage.publish(topic, sequence..sequence + 1, 8);
        stage.sim.settle();
    }
    assert_eq!(stage.seen(subscriber), [Start(1), Got(1..2), Missed(2..9), Got(9..10)]);
}

#[test]
fn one_that_keeps_up_misses_nothing() {
    let mut stage = Stage::new("");
    let topic = stage.open(TopicOptions::new());
    let subscriber = stage.subscribe(latest());
    for sequence in 1..50 {
        stage.publish(topic, sequence..sequence + 1, [8, 64 * KIB][sequence as usize % 2]);
        stage.sim.settle();
    }
    assert_eq!(stage.seen(subscriber), [Start(1), Got(1..50)]);
}

#[test]
fn of_a_history_it_gets_only_the_newest() {
    let mut stage = Stage::new("");
    let topic = stage.open(TopicOptions::new().history(5));
    stage.publish(topic, 1..11, 8);
    let [from_latest, from_earlier] =
        [latest().start_at_latest(), latest().start_at(7)].map(|it| stage.subscribe(it));
    assert_eq!(stage.seen(from_latest), [Start(10), Got(10..11)]);
    assert_eq!(stage.seen(from_earlier), [Start(7), Missed(7..10), Got(10..11)]);
}

#[test]
fn a_slow_task_gets_a_fresh_frame_whatever_the_pools_hold() {
    // In the smaller pools, an unread frame is in the way of the next.
    for (len, lateness) in [(8, 0), (64 * KIB, 0), (600 * KIB, 1), (900 * KIB, 1)] {
        for settings in ["", "shm.copy_received = true"] {
            let mut stage = Stage::new("");
            let topic = stage.open(TopicOptions::new());
            let (_, handle) = stage.sim.start_handle(&config(settings)).unwrap();
            let subscribing =
                async { handle.connect(ADDRESS).await?.subscribe("t", Lag::Latest).await };
            let subscription = stage.sim.block_on(Duration::ZERO, subscribing).unwrap().unwrap();
            let mut worked_on = None;
            for newest in 1..=70 {
                stage.publish(topic, newest..newest + 1, len);
                stage.sim.settle();
                if newest % 7 == 0 {
                    let update = stage.sim.block_on(Duration::ZERO, subscription.recv());
                    let Ok(Ok(Some(Update::Message { sequence, message, .. }))) = update else {
                        panic!("{update:?}")
                    };
                    assert!(
                        sequence + lateness >= newest,
                        "{sequence} of {newest}, {len} {settings}"
                    );
                    assert!(*message == body(sequence, len));
                    worked_on.replace(message);
                }
            }
        }
    }
}

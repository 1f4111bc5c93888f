//! A runtime's topics. Subscribers go to the workers in turn, from worker 0.

use sidelane::{Ending, Error, Lag, SubscribeOptions, TopicId, TopicOptions};

use crate::subscribers::Seen::*;
use crate::subscribers::*;

fn across() -> TopicOptions {
    TopicOptions::new().across_workers()
}

/// Two workers, with a subscriber on each. The one on worker 0 keeps out of the way.
fn with_far_subscriber(options: TopicOptions, lag: Lag) -> (Stage, TopicId, Subscriber) {
    let mut stage = Stage::new("workers.count = 2");
    let topic = stage.open(options);
    stage.subscribe(SubscribeOptions::new(Lag::Latest));
    let far = stage.subscribe(SubscribeOptions::new(lag));
    assert_eq!(stage.counters(1).topics[0].subscribers, 1);
    (stage, topic, far)
}

#[test]
fn every_worker_has_one_order_whichever_publishes() {
    let mut stage = Stage::new("workers.count = 3");
    let waiting = SubscribeOptions::new(Lag::Hold).wait_for_topic();
    let subscribers = [(); 3].map(|()| stage.subscribe(waiting));
    let topics =
        [0, 2].map(|worker| (worker, stage.on(worker, |cx| cx.topic("t", across())).unwrap()));
    let mut random = fastrand::Rng::with_seed(1);
    for sequence in 1..500 {
        let ((worker, topic), len) = (topics[random.usize(..2)], [8, 5000][random.usize(..2)]);
        assert_eq!(stage.on(worker, |cx| cx.publish(topic, &body(sequence, len))), Ok(sequence));
        if random.u8(..20) == 0 {
            stage.sim.step();
        }
    }
    stage.on(0, |cx| cx.close_topic(topics[0].1));
    assert_eq!(stage.on(0, |cx| cx.publish(topics[0].1, b"")), Err(Error::Closed));
    assert_eq!(stage.on(2, |cx| cx.publish(topics[1].1, &body(500, 8))), Ok(500));
    stage.on(2, |cx| cx.close_topic(topics[1].1));
    for subscriber in subscribers {
        assert_eq!(stage.seen(subscriber), [Start(1), Got(1..501), End(Ending::TopicClosed)]);
    }
    for worker in 0..3 {
        let counters = stage.counters(worker);
        assert_eq!((counters.pool_used_bytes, counters.topics), (0, vec![]));
    }
}

#[test]
fn its_history_and_its_instance_are_the_same_on_every_worker() {
    let mut stage = Stage::new("workers.count = 2");
    let topic = stage.open(across().history(5));
    stage.publish(topic, 1..11, 5000);
    let first = stage.subscribe(SubscribeOptions::new(Lag::Hold).start_at(3));
    let instance = stage.sim.handler(first.node).instance;
    let second = stage.subscribe(SubscribeOptions::new(Lag::Hold).resume(instance, 8));
    stage.publish(topic, 11..13, 5000);
    assert_eq!(stage.seen(first), [Start(3), Missed(3..6), Got(6..13)]);
    assert_eq!(stage.seen(second), [Start(8), Got(8..13)]);
}

#[test]
fn a_worker_without_subscribers_is_sent_nothing_until_it_has_one() {
    let mut stage = Stage::new("workers.count = 2");
    let topic = stage.open(across());
    stage.subscribe(SubscribeOptions::new(Lag::Latest).start_at(u64::MAX));
    stage.publish(topic, 1..11, 100 * KIB);
    assert_eq!(stage.on(0, |cx| cx.pool_free()), 4096 * KIB);
    let far = stage.subscribe(SubscribeOptions::new(Lag::Hold));
    stage.publish(topic, 11..13, 8);
    assert_eq!(stage.seen(far), [Start(11), Got(11..13)]);
}

#[test]
fn a_stalled_worker_holds_up_nobody_and_its_subscribers_follow_their_policies() {
    for lag in [Lag::Skip, Lag::Latest, Lag::Disconnect] {
        let (mut stage, topic, far) = with_far_subscriber(across(), lag);
        let near = stage.subscribe(SubscribeOptions::new(Lag::Hold));
        stage.sim.stall_worker(stage.publisher.worker(1));
        for sequence in 1..1001 {
            stage.publish(topic, sequence..sequence + 1, 64 * KIB);
            stage.sim.step();
        }
        assert_eq!(stage.seen(near), [Start(1), Got(1..1001)]);
        assert!(stage.on(0, |cx| cx.pool_free()) > 2900 * KIB);
        stage.sim.resume(stage.publisher);
        match lag {
            Lag::Disconnect => assert_eq!(stage.seen(far), [Start(1), End(Ending::TooSlow)]),
            _ => assert_eq!(stage.seen(far), [Start(1), Missed(1..1000), Got(1000..1001)]),
        }
    }
}

#[test]
fn a_busy_topic_does_not_cost_a_stalled_worker_the_history_of_a_quiet_one() {
    let mut stage = Stage::new("workers.count = 2");
    let quiet = stage.open(across().history(1));
    let busy = stage.on(0, |cx| cx.topic("busy", across())).unwrap();
    stage.publish(quiet, 1..2, 8);
    stage.publish(busy, 1..1001, 64 * KIB);
    for _ in 0..2 {
        let subscriber = stage.subscribe(SubscribeOptions::new(Lag::Skip).start_at_latest());
        assert_eq!(stage.seen(subscriber), [Start(1), Got(1..2)]);
    }
}

#[test]
fn a_holder_on_another_worker_holds_the_publisher_back_until_it_reads_or_leaves() {
    let (mut stage, topic, far) = with_far_subscriber(across().backlog(2), Lag::Hold);
    let mut next = 1;
    let mut fill = |stage: &mut Stage| {
        stage.sim.stall(far.node);
        loop {
            while stage.on(0, |cx| cx.publish(topic, &body(next, 64 * KIB))).is_ok() {
                next += 1;
            }
            if !stage.take_ready(0) {
                assert_eq!(
                    stage.on(0, |cx| cx.publish(topic, &body(0, 64 * KIB))),
                    Err(Error::Full)
                );
                return next;
            }
        }
    };
    let end = fill(&mut stage);
    assert_eq!(stage.seen(far), [Start(1), Got(1..end)]);
    assert!(stage.take_ready(0));

    fill(&mut stage);
    stage.sim.kill(far.node);
    assert!(stage.take_ready(0));
    assert_eq!(stage.counters(0).pool_used_bytes, 0);
}

#[test]
fn a_worker_whose_pool_is_full_goes_on_when_it_has_room() {
    let (mut stage, topic, far) = with_far_subscriber(across(), Lag::Hold);
    let hoard = stage.on(1, |cx| cx.alloc(4096 * KIB)).unwrap();
    stage.publish(topic, 1..4, 64 * KIB);
    assert_eq!(stage.seen(far), [Start(1)]);
    drop(hoard);
    assert_eq!(stage.seen(far), [Got(1..4)]);
}

#[test]
fn it_refuses_what_cannot_work() {
    let mut stage = Stage::new("workers.count = 2");
    let topic = stage.open(across());
    let mut refusal =
        |worker, options| stage.on(worker, |cx| cx.topic("t", options)).unwrap_err().to_string();
    assert!(refusal(0, across()).contains("already"));
    assert!(refusal(1, TopicOptions::new()).contains("already"));
    assert!(refusal(1, across().history(1)).contains("other options"));
    let too_large = stage.on(0, |cx| cx.publish(topic, &vec![0; 1024 * KIB + 1]));
    assert!(matches!(too_large, Err(Error::TooLarge { limit, .. }) if limit == 1024 * KIB));
}

#[test]
fn its_name_is_free_at_once_while_the_old_one_is_still_delivered() {
    let (mut stage, old, far) = with_far_subscriber(across(), Lag::Hold);
    stage.publish(old, 1..4, 8);
    stage.on(0, |cx| cx.close_topic(old));
    let new = stage.open(across().history(1));
    stage.publish(new, 1..2, 8);
    assert_eq!(stage.seen(far), [Start(1), Got(1..4), End(Ending::TopicClosed)]);
    for _ in 0..2 {
        let subscriber = stage.subscribe(SubscribeOptions::new(Lag::Hold).start_at_latest());
        assert_eq!(stage.seen(subscriber), [Start(1), Got(1..2)]);
    }
}

#[test]
fn what_was_published_before_a_stop_is_delivered_on_every_worker() {
    let (mut stage, topic, far) = with_far_subscriber(across(), Lag::Hold);
    stage.publish(topic, 1..801, 8);
    stage.on(0, |cx| cx.stop());
    assert_eq!(stage.seen(far), [Start(1), Got(1..801), End(Ending::ConnectionClosed)]);
}

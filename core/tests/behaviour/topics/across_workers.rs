//! A topic of a runtime whose workers really run at once.

use std::sync::mpsc;

use sidelane::{
    Context, Ending, Error, Event, Handler, Lag, Runtime, SubscribeOptions, TopicId, TopicOptions,
};

use crate::harness::*;

tests! {
    ALL: workers_that_publish_at_once_give_all_subscribers_one_order,
        a_stalled_worker_stalls_no_other;
}

enum Order {
    /// So many more, and then it closes the topic.
    Publish(u64),
    /// Until the sender is dropped. It says when it has begun.
    Stall(mpsc::Sender<()>, mpsc::Receiver<()>),
}

#[derive(Default)]
struct Publisher {
    topic: Option<TopicId>,
    published: u64,
    goal: u64,
    is_held: bool,
}

/// It names its worker, and its place among that worker's.
fn message(worker: u8, number: u64) -> Vec<u8> {
    [&[worker][..], &super::body(number)].concat()
}

impl Handler<Order> for Publisher {
    fn start(&mut self, cx: &mut Context<'_>) -> sidelane::Result<()> {
        self.topic = Some(cx.topic("t", TopicOptions::new().backlog(16).across_workers())?);
        Ok(())
    }

    fn event(&mut self, cx: &mut Context<'_>, event: Event<'_>) {
        match event {
            Event::Request(request) => drop(cx.accept(request)),
            Event::TopicReady { .. } | Event::PoolReady => self.is_held = false,
            _ => {}
        }
    }

    fn mail(&mut self, _: &mut Context<'_>, order: Order) {
        match order {
            Order::Publish(count) => self.goal += count,
            Order::Stall(begun, over) => {
                begun.send(()).unwrap();
                over.recv().unwrap_err();
            }
        }
    }

    fn turn(&mut self, cx: &mut Context<'_>) -> usize {
        let Some(topic) = self.topic.filter(|_| self.published < self.goal && !self.is_held) else {
            return 0;
        };
        let body = message(cx.worker() as u8, self.published);
        match cx.publish(topic, &body) {
            Ok(_) => self.published += 1,
            Err(Error::Full | Error::PoolEmpty) => self.is_held = true,
            Err(error) => panic!("{error}"),
        }
        if self.published == self.goal {
            cx.close_topic(topic);
        }
        1
    }
}

/// A runtime with a subscriber on each worker.
fn start<const N: usize>(net: &Net, lags: [Lag; N]) -> (Runtime<Order>, [Node; N]) {
    let settings = format!("workers.pinning=off workers.count={N}");
    let runtime = Runtime::start(&config(&settings), |_| Publisher::default()).unwrap();
    let address = runtime.listen(net.address()).unwrap().address().to_string();
    let subscribers = lags.map(|lag| {
        let mut node = Node::new("");
        let conn = node.dial(&address);
        node.subscribe_with(conn, "t", &SubscribeOptions::new(lag)).unwrap();
        assert_eq!(wait_for!(node, Seen::Subscribed(first) => first), 1);
        node
    });
    eventually("each worker has one", || {
        let workers = runtime.stats().snapshot().workers;
        workers.iter().all(|worker| worker.topics.first().is_some_and(|it| it.subscribers == 1))
    });
    (runtime, subscribers)
}

fn order(runtime: &Runtime<Order>, worker: usize, order: Order) {
    runtime.mailbox(worker).unwrap().send(order).unwrap();
}

/// The worker of each of so many messages, of which none may be missed.
fn read(node: &mut Node, count: u64) -> Vec<u8> {
    let mut counts = [0; 3];
    let check = |expected| {
        let Seen::Published(sequence, body) = node.next() else { panic!("{expected} is lost") };
        let number = &mut counts[usize::from(body[0])];
        assert!(sequence == expected && *body == message(body[0], *number));
        *number += 1;
        body[0]
    };
    (1..=count).map(check).collect()
}

fn workers_that_publish_at_once_give_all_subscribers_one_order(net: &Net) {
    let each = if net.is_rdma() { 200 } else { 4000 };
    let (runtime, subscribers) = start(net, [Lag::Hold; 3]);
    let readers = subscribers.map(|mut node| {
        std::thread::spawn(move || {
            let workers = read(&mut node, 3 * each);
            assert!(matches!(node.next(), Seen::Unsubscribed(Ending::TopicClosed)));
            workers
        })
    });
    (0..3).for_each(|worker| order(&runtime, worker, Order::Publish(each)));
    let [first, second, third] = readers.map(|reader| reader.join().unwrap());
    assert!(first == second && second == third);
    eventually("the pools are whole", || {
        runtime.stats().snapshot().workers.iter().all(|worker| worker.pool_used_bytes == 0)
    });
}

fn a_stalled_worker_stalls_no_other(net: &Net) {
    // More than its publisher's pool holds.
    const COUNT: u64 = 1600;
    let (runtime, [mut healthy, mut behind]) = start(net, [Lag::Hold, Lag::Skip]);
    let ((begun, has_begun), (stall, over)) = (mpsc::channel(), mpsc::channel());
    order(&runtime, 1, Order::Stall(begun, over));
    has_begun.recv().unwrap();
    order(&runtime, 0, Order::Publish(COUNT));
    read(&mut healthy, COUNT);

    drop(stall);
    let (mut next, mut missed) = (1, 0);
    while next <= COUNT {
        match behind.next() {
            Seen::Published(sequence, body) => {
                assert!(sequence == next && *body == message(0, next - 1));
                next += 1;
            }
            Seen::Missed(gap) if gap.start == next => {
                (next, missed) = (gap.end, missed + gap.end - gap.start)
            }
            other => panic!("{other:?} at {next}"),
        }
    }
    assert!(missed > 0 && missed < COUNT);
    assert_eq!(runtime.stats().snapshot().workers[1].topics[0].missed, missed);
}

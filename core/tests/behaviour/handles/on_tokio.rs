//! Handles on Tokio's multi-threaded runtime.

use std::time::Duration;

use bytes::Bytes;
use futures_util::{FutureExt, SinkExt, StreamExt, TryStreamExt};
use sidelane::Error;
use sidelane::handle::{Blocking, Connection, Handle};
use tokio::runtime::Runtime;
use tokio::task::JoinSet;

use crate::harness::*;

tests! {
    ALL: tasks_that_give_up_at_random_lose_nothing,
        a_connection_is_a_stream_and_a_sink_of_bytes,
        crowds_of_calls_and_lulls_lose_no_wake_up,
        a_send_in_a_crowd_gets_out_though_its_task_then_blocks,
        the_end_of_the_runtime_ends_every_wait;
    SHM: a_loop_of_publishes_lets_other_tasks_run_and_can_be_blocked_on;
}

fn run(test: impl Future<Output = ()>) {
    let runtime = Runtime::new().unwrap();
    runtime.block_on(async { tokio::time::timeout(DEADLINE, test).await.unwrap() });
}

async fn pair(net: &Net) -> (Connection, Connection) {
    let [client, server] =
        [(); 2].map(|()| Handle::on_tokio(&config("connection.ring=8KiB")).unwrap());
    let acceptor = server.listen(net.address()).unwrap();
    tokio::try_join!(client.connect(acceptor.address()), acceptor.accept()).unwrap()
}

/// Gives the future a few polls, and drops it unless it has ended by then.
async fn briefly<T>(random: &mut fastrand::Rng, future: impl Future<Output = T>) -> Option<T> {
    let (mut future, polls) = (std::pin::pin!(future), random.u8(..4));
    for _ in 0..polls {
        if let Some(value) = future.as_mut().now_or_never() {
            return Some(value);
        }
        tokio::task::yield_now().await;
    }
    None
}

fn tasks_that_give_up_at_random_lose_nothing(net: &Net) {
    let (count, mut random) = (if net.is_rdma() { 200 } else { 5000 }, random());
    let body = |n: usize| payload([8, 2000, 5000][n % 3], n);
    run(async {
        let ((client, server), mut tasks) = (pair(net).await, JoinSet::new());
        let (conn, mut chance) = (client.clone(), random.fork());
        tasks.spawn(async move {
            for body in (0..count).map(body) {
                while briefly(&mut chance, conn.send(&body)).await.transpose().unwrap().is_none() {}
            }
        });
        let (conn, mut chance) = (server.clone(), random.fork());
        tasks.spawn(async move {
            let mut received = 0;
            while received < count {
                if let Some(message) = briefly(&mut chance, conn.recv()).await {
                    assert!(*message.unwrap().unwrap() == body(received));
                    received += 1;
                }
            }
        });
        for caller in 0..4 {
            let (conn, mut chance) = (client.clone(), random.fork());
            tasks.spawn(async move {
                for body in (0..count / 4).map(|n| body(4 * n + caller)) {
                    drop(briefly(&mut chance, conn.call(0, b"given up", DEADLINE)).await);
                    assert!(*conn.call(0, &body, DEADLINE).await.unwrap() == body);
                }
            });
        }
        let serving = tokio::spawn(async move {
            while let Some(call) = server.next_call().await.unwrap() {
                let _ = call.respond(&call).await;
            }
        });
        tasks.join_all().await;
        client.close().await.unwrap();
        serving.await.unwrap();
    });
}

fn a_connection_is_a_stream_and_a_sink_of_bytes(net: &Net) {
    run(async {
        let (client, server) = pair(net).await;
        // More than a connection takes in unread, so that it is paused on the way.
        let bodies: Vec<Bytes> =
            (0..600).map(|n| payload(if n % 100 == 0 { 50_000 } else { n }, n).into()).collect();
        let (sink, _) = client.split();
        let sending =
            tokio::spawn(futures_util::stream::iter(bodies.clone()).map(Ok).forward(sink));
        tokio::time::sleep(Duration::from_millis(100)).await;
        let received = server.map_ok(|message| {
            let place = message.as_ptr();
            let bytes = Bytes::from(message);
            assert_eq!(bytes.as_ptr(), place);
            bytes
        });
        assert!(received.try_collect::<Vec<_>>().await.unwrap() == bodies);
        sending.await.unwrap().unwrap();

        let (mut client, mut server) = pair(net).await;
        assert!(server.next().now_or_never().is_none());
        client.feed(Bytes::from("not lost")).await.unwrap();
        client.flush().await.unwrap();
        assert_eq!(&server.next().await.unwrap().unwrap()[..], b"not lost");
        client.abort();
        assert!(matches!(server.next().await, Some(Err(Error::Disconnected(_)))));
        assert!(server.next().await.is_none());
    });
}

/// So many calls at once that the driver stays awake.
async fn crowd(conn: &Connection, size: usize) {
    let call = |n| {
        let (conn, body) = (conn.clone(), payload(32, n));
        async move { assert!(*conn.call(0, &body, DEADLINE).await.unwrap() == body) }
    };
    (0..size).map(call).collect::<JoinSet<()>>().join_all().await;
}

fn crowds_of_calls_and_lulls_lose_no_wake_up(net: &Net) {
    let mut random = random();
    run(async {
        let (client, server) = pair(net).await;
        tokio::spawn(async move {
            while let Ok(Some(call)) = server.next_call().await {
                tokio::spawn(async move { call.respond(&call).await });
            }
        });
        for _ in 0..if net.is_rdma() { 20 } else { repeats(200, 5000) } {
            crowd(&client, random.usize(1..300)).await;
            // About as long as a driver stays awake.
            std::thread::sleep(Duration::from_micros(random.u64(..200)));
            crowd(&client, 1).await;
        }
    });
}

fn a_send_in_a_crowd_gets_out_though_its_task_then_blocks(net: &Net) {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
    let acceptor = super::sleeping("").listen(net.address()).unwrap();
    runtime.block_on(async {
        let handle = Handle::on_tokio(&config("")).unwrap();
        let both = tokio::try_join!(handle.connect(acceptor.address()), acceptor.accept());
        let (client, server) = both.unwrap();
        for _ in 0..20 {
            // The driver finds them all in one turn, since this thread is its only one.
            (0..50).for_each(|_| server.send(b"crowd").wait(DEADLINE).unwrap());
            std::thread::sleep(Duration::from_millis(5));
            for _ in 0..50 {
                client.recv().await.unwrap();
            }
            for body in [b"one", b"two"] {
                client.send(body).await.unwrap();
            }
            for body in [b"one", b"two"] {
                assert_eq!(*server.recv().wait(DEADLINE).unwrap().unwrap(), *body);
            }
        }
    });
}

fn a_loop_of_publishes_lets_other_tasks_run_and_can_be_blocked_on(_: &Net) {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
    runtime.block_on(async {
        let handle = Handle::on_tokio(&config("")).unwrap();
        let topic = handle.topic("ticks", sidelane::TopicOptions::new()).unwrap();
        let other = tokio::spawn(async {});
        while !other.is_finished() {
            assert!(topic.publish(b"").await.unwrap() < 100_000);
        }
        (0..1000).for_each(|_| _ = topic.publish(b"").wait(DEADLINE).unwrap());
    });
}

fn the_end_of_the_runtime_ends_every_wait(net: &Net) {
    assert!(matches!(Handle::on_tokio(&config("")), Err(Error::Invalid(_))));
    let (runtime, server) = (Runtime::new().unwrap(), net.server("", Node::echo));
    let connect = async { Handle::on_tokio(&config("")).unwrap().connect(&server.address).await };
    let conn = runtime.block_on(connect).unwrap();
    std::thread::scope(|scope| {
        let waiting = scope.spawn(|| conn.recv().wait(DEADLINE));
        drop(runtime);
        assert_eq!(waiting.join().unwrap().unwrap_err(), Error::Closed);
    });
    assert_eq!(conn.send(b"").wait(DEADLINE), Err(Error::Closed));
}

//! A server on a single-threaded runtime, where a handler becomes a task only once it waits.

use std::sync::Arc;

use sidelane::CallError;
use sidelane::typed::{Context, Method, Server};
use tokio::sync::{Notify, Semaphore};

use super::{assert_failed, serve};
use crate::harness::*;

tests! {
    ALL: handlers_that_end_at_once_overtake_those_that_wait;
}

const INVERSE: Method<u32, u32> = Method::new("sums.inverse");
const HOLD: Method<(), ()> = Method::new("gate.hold");

struct Gate {
    room: Semaphore,
    is_held: Notify,
}

async fn hold((): (), context: Context<Arc<Gate>>) -> Result<(), sidelane::typed::Failure> {
    let _permit = context.state().room.acquire().await;
    context.state().is_held.notify_one();
    std::future::pending().await
}

fn handlers_that_end_at_once_overtake_those_that_wait(net: &Net) {
    let gate = Arc::new(Gate { room: Semaphore::new(1), is_held: Notify::new() });
    let server = Server::with_state(gate.clone());
    let server = server.method(INVERSE, async |n, _| Ok(1000 / n)).method(HOLD, hold);
    let test = async {
        let conn = serve(net, server).await;
        let overtake = async {
            gate.is_held.notified().await;
            let panicked = conn.call_typed(INVERSE, &0, DEADLINE).await;
            assert_failed(panicked, CallError::PANICKED, "sums.inverse");
            // More at once than Tokio lets a task do in one poll.
            let call = async |n| conn.call_typed(INVERSE, &n, DEADLINE).await.unwrap();
            let answers = futures_util::future::join_all((1..500).map(call)).await;
            assert!(answers.into_iter().eq((1..500).map(|n| 1000 / n)));
        };
        tokio::select! {
            held = conn.call_typed(HOLD, &(), DEADLINE) => panic!("{held:?}"),
            () = overtake => {}
        }
        // The cancel reaches the handler that has become a task.
        drop(gate.room.acquire().await);
    };
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
    runtime.block_on(async { tokio::time::timeout(DEADLINE, test).await.unwrap() });
}

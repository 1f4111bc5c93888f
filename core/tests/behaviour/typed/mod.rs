//! Typed methods, on Tokio's multi-threaded runtime.

mod middleware;
mod one_thread;
mod streams;
mod unary;

use sidelane::CallError;
use sidelane::handle::{Connection, Handle};
use sidelane::typed::Server;
use tokio::runtime::Runtime;

use crate::harness::*;

pub fn tests() -> Vec<Test> {
    [unary::tests(), streams::tests(), middleware::tests(), one_thread::tests()].concat()
}

fn run(test: impl Future<Output = ()>) {
    Runtime::new().unwrap().block_on(async { tokio::time::timeout(DEADLINE, test).await.unwrap() });
}

fn handle() -> Handle {
    Handle::on_tokio(&config("")).unwrap()
}

/// Starts the server, and gives a client's connection to it.
async fn serve<State: Send + Sync + 'static>(net: &Net, server: Server<State>) -> Connection {
    let acceptor = handle().listen(net.address()).unwrap();
    let address = acceptor.address().clone();
    tokio::spawn(server.serve(acceptor));
    handle().connect(address).await.unwrap()
}

#[track_caller]
fn assert_failed<T: std::fmt::Debug>(outcome: Result<T, CallError>, wanted: u32, text: &str) {
    let is_right = matches!(&outcome, Err(CallError::Failed { code, message })
        if *code == wanted && message.contains(text));
    assert!(is_right, "{outcome:?}");
}

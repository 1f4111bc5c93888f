//! tower's own middleware, around clients and served services.

use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering::Relaxed};
use std::time::Duration;

use sidelane::typed::{Client, Failure, Method, Server};
use tokio::sync::{Semaphore, mpsc};
use tower::retry::Policy;
use tower::{Service, ServiceBuilder, ServiceExt};

use super::*;

tests! {
    ALL: a_client_retries_and_times_out,
        a_served_service_sheds_load,
        a_client_can_be_served;
}

const DOUBLE: Method<u32, u32> = Method::new("double");
const BUSY: u32 = 503;

#[derive(Clone)]
struct WhileBusy;

impl Policy<u32, u32, CallError> for WhileBusy {
    type Future = std::future::Ready<()>;

    fn retry(&mut self, _: &mut u32, outcome: &mut Result<u32, CallError>) -> Option<Self::Future> {
        matches!(outcome, Err(CallError::Failed { code: BUSY, .. })).then(|| std::future::ready(()))
    }

    fn clone_request(&mut self, request: &u32) -> Option<u32> {
        Some(*request)
    }
}

fn a_client_retries_and_times_out(net: &Net) {
    run(async {
        let server =
            Server::with_state(AtomicU32::new(0)).method(DOUBLE, async |n, call| {
                match call.state().fetch_add(1, Relaxed) {
                    0..3 => Err(Failure::new(BUSY, "try again")),
                    3 => Ok(2 * n),
                    _ => std::future::pending().await,
                }
            });
        let client = Client::new(serve(net, server).await, DOUBLE, 10 * DEADLINE);
        let mut retrying = ServiceBuilder::new().retry(WhileBusy).service(client.clone());
        assert_eq!(retrying.ready().await.unwrap().call(21).await, Ok(42));
        let hasty = ServiceBuilder::new().timeout(Duration::from_millis(10)).service(client);
        assert!(hasty.oneshot(1).await.unwrap_err().is::<tower::timeout::error::Elapsed>());
    });
}

fn a_served_service_sheds_load(net: &Net) {
    run(async {
        let (gate, (entered, mut entries)) = (Arc::new(Semaphore::new(0)), mpsc::channel(8));
        let held = gate.clone();
        let service =
            ServiceBuilder::new().load_shed().concurrency_limit(1).service_fn(move |n: u32| {
                let (gate, entered) = (held.clone(), entered.clone());
                async move {
                    entered.send(()).await.unwrap();
                    drop(gate.acquire().await);
                    n.checked_mul(2).ok_or(Failure::new(400, "too large"))
                }
            });
        let connection = serve(net, Server::new().service(DOUBLE, service.boxed_clone())).await;
        let call = |n| Client::new(connection.clone(), DOUBLE, DEADLINE).oneshot(n);

        let first = tokio::spawn(call(1));
        entries.recv().await;
        assert_failed(call(2).await, CallError::INTERNAL, "service overloaded");
        gate.add_permits(1);
        assert_eq!(first.await.unwrap(), Ok(2));
        assert_failed(call(u32::MAX).await, 400, "too large");
    });
}

fn a_client_can_be_served(net: &Net) {
    const ABSENT: Method<u32, u32> = Method::new("absent");
    run(async {
        let double = async |n: u32, _| n.checked_mul(2).ok_or(Failure::new(400, "too large"));
        let origin = serve(net, Server::new().method(DOUBLE, double)).await;
        let proxy = [DOUBLE, ABSENT].into_iter().fold(Server::new(), |proxy, method| {
            let client = Client::new(origin.clone(), method, DEADLINE);
            proxy.service(method, ServiceBuilder::new().buffer(4).service(client))
        });
        let proxy = serve(net, proxy).await;
        assert_eq!(proxy.call_typed(DOUBLE, &4, DEADLINE).await, Ok(8));
        assert_failed(proxy.call_typed(DOUBLE, &u32::MAX, DEADLINE).await, 400, "too large");
        // The proxy does have this method.
        assert_failed(
            proxy.call_typed(ABSENT, &0, DEADLINE).await,
            CallError::INTERNAL,
            "no method",
        );
    });
}

//! Futures that run side by side, and end with their owner.

use std::future::poll_fn;
use std::pin::pin;
use std::task::Poll;

use futures_util::StreamExt;
use futures_util::future::BoxFuture;
use futures_util::stream::FuturesUnordered;

/// Within a Tokio runtime each is a task. Elsewhere they run while a method here is awaited.
#[derive(Default)]
pub(super) struct Tasks(FuturesUnordered<BoxFuture<'static, ()>>);

impl Tasks {
    pub(super) fn start(&mut self, work: BoxFuture<'static, ()>) {
        #[cfg(feature = "tokio")]
        if let Ok(runtime) = tokio::runtime::Handle::try_current() {
            return self.spawn(&runtime, work);
        }
        self.0.push(work);
    }

    pub(super) fn len(&self) -> usize {
        self.0.len()
    }

    /// With only one thread, a task gains nothing for work that never waits, and costs more than most calls.
    #[cfg(feature = "tokio")]
    fn spawn(&mut self, runtime: &tokio::runtime::Handle, mut work: BoxFuture<'static, ()>) {
        let has_one_thread =
            runtime.runtime_flavor() == tokio::runtime::RuntimeFlavor::CurrentThread;
        if !has_one_thread || futures_util::FutureExt::now_or_never(&mut work).is_none() {
            self.0.push(Box::pin(Spawned(runtime.spawn(work))));
        }
    }

    /// Keeps them running until `future` has ended.
    pub(super) async fn during<T>(&mut self, future: impl Future<Output = T>) -> T {
        let mut future = pin!(future);
        poll_fn(|cx| {
            while self.0.poll_next_unpin(cx) == Poll::Ready(Some(())) {}
            future.as_mut().poll(cx)
        })
        .await
    }

    pub(super) async fn until_fewer_than(&mut self, count: usize) {
        while self.0.len() >= count {
            self.0.next().await;
        }
    }

    pub(super) async fn finish(&mut self) {
        self.until_fewer_than(1).await;
    }
}

/// A task that is aborted on drop.
#[cfg(feature = "tokio")]
struct Spawned(tokio::task::JoinHandle<()>);

#[cfg(feature = "tokio")]
impl Future for Spawned {
    type Output = ();

    fn poll(mut self: std::pin::Pin<&mut Self>, cx: &mut std::task::Context<'_>) -> Poll<()> {
        std::pin::Pin::new(&mut self.0).poll(cx).map(drop)
    }
}

#[cfg(feature = "tokio")]
impl Drop for Spawned {
    fn drop(&mut self) {
        self.0.abort();
    }
}

//! Driving a hub from a Tokio task.

use std::future::poll_fn;
use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::task::{Context, Poll};
use std::time::Duration;

use tokio::io::Interest;
use tokio::io::unix::AsyncFd;

use super::batching::Batch;
use super::busy::BusySpell;
use super::hub::Hub;
use super::{Handle, Owner};
use crate::{Config, Endpoint, Error, Idle, Result};

/// Tries at falling asleep before other tasks get their turn.
const TURNS: usize = 8;

struct Driver {
    descriptor: AsyncFd<Arc<OwnedFd>>,
    hub: Arc<Hub>,
    spell: BusySpell,
}

enum Next {
    Yield,
    Stop,
}

impl Driver {
    async fn run(mut self) {
        while let Next::Yield = poll_fn(|cx| self.poll(cx)).await {
            tokio::task::yield_now().await;
        }
    }

    /// It is pending while the endpoint sleeps.
    fn poll(&mut self, cx: &mut Context<'_>) -> Poll<Next> {
        let mut was_ready = false;
        // Cleared before the endpoint is looked at, so that what comes meanwhile is a new edge.
        while let Poll::Ready(readiness) = self.descriptor.poll_read_ready(cx) {
            let Ok(mut readiness) = readiness else { return Poll::Ready(Next::Stop) };
            readiness.clear_ready();
            was_ready = true;
        }
        let Ok(mut core) = self.hub.lock_as_driver() else { return Poll::Ready(Next::Stop) };
        if core.is_stopping {
            drop(core);
            let endpoint = self.hub.retire();
            // Closing blocks for as long as a peer is owed something.
            tokio::task::spawn_blocking(move || drop(endpoint));
            return Poll::Ready(Next::Stop);
        }
        core.driver.clone_from(cx.waker());
        if was_ready && !core.is_asleep {
            // A connection that is still armed need not wait for the sweep.
            let _ = core.endpoint().map(|endpoint| endpoint.collect_wakeups(Some(Duration::ZERO)));
        }
        for _ in 0..TURNS {
            let (events, was_used) = (core.turn(), std::mem::take(&mut core.was_used));
            if self.spell.goes_on(events, was_used) {
                break;
            } else if core.prepare_sleep() {
                return Poll::Pending;
            }
        }
        Poll::Ready(Next::Yield)
    }
}

/// Counts towards a Tokio task's budget, and yields once if that is spent. It wakes itself, since
/// another executor may be blocking within that task.
pub(crate) async fn share_thread() {
    let mut has_yielded = false;
    poll_fn(|cx| {
        if std::mem::replace(&mut has_yielded, true) {
            return Poll::Ready(());
        }
        let turn = tokio::task::coop::poll_proceed(cx).map(|budget| budget.made_progress());
        if turn.is_pending() {
            cx.waker().wake_by_ref();
        }
        turn
    })
    .await;
}

impl Drop for Driver {
    /// The runtime may be shutting down.
    fn drop(&mut self) {
        self.hub.end();
    }
}

impl Handle {
    /// Runs an endpoint as a task of the current Tokio runtime. It sleeps on the endpoint's
    /// descriptor and needs no core of its own, so the `[workers]` settings do not apply.
    ///
    /// This faults the pool in, which blocks for some milliseconds.
    ///
    /// # Errors
    ///
    /// As [`Endpoint::new`], and outside a runtime.
    ///
    /// # Panics
    ///
    /// If the runtime was built without I/O.
    pub fn on_tokio(config: &Config) -> Result<Self> {
        let runtime = tokio::runtime::Handle::try_current().map_err(|cause| {
            Error::Invalid(format!("Handle::on_tokio needs a runtime: {cause}"))
        })?;
        let mut endpoint = Endpoint::new(&config.to_builder().idle(Idle::Sleep).build()?)?;
        endpoint.connections.may_rest = false;
        let (backing, hub) = (endpoint.backing(), Hub::new(endpoint));
        // Its successor is unsafe and new, and an `OwnedFd` keeps the promise that it asks for.
        #[allow(deprecated)]
        let descriptor =
            AsyncFd::with_interest(hub.endpoint.local.epoll.clone(), Interest::READABLE)
                .map_err(|cause| Error::os("register with Tokio", cause))?;
        hub.lock()?.batch = Some(Batch::new(Arc::downgrade(&hub)));
        runtime.spawn(Driver { descriptor, hub: hub.clone(), spell: BusySpell::default() }.run());
        Ok(Self(Arc::new(Owner { hub, backing, worker: None })))
    }
}

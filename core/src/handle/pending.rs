//! Waiting for the result of an operation, a transfer or a call.

use std::future::poll_fn;
use std::task::{Context, Poll, Waker};

use super::hub::{Core, Hub};
use super::results::{Ended, Slot};
use crate::{CallId, Endpoint, Error, Outcome, Result};

/// The claim to one result. Dropping it gives that up, and cancels a call. The endpoint owns all
/// the memory that is in use, so nothing else needs to wait.
pub(super) struct PendingResult<'a> {
    hub: &'a Hub,
    token: Option<u64>,
    call: Option<CallId>,
}

impl<'a> PendingResult<'a> {
    pub(super) fn new(hub: &'a Hub) -> Self {
        Self { hub, token: None, call: None }
    }

    /// Has `start` begin something under a fresh token, and gives that.
    pub(super) fn begin(
        &mut self,
        core: &mut Core,
        start: impl FnOnce(&mut Endpoint, u64) -> Result<Option<CallId>>,
    ) -> Result<u64> {
        self.begin_for(core, None, start)
    }

    /// The same, and `waker` is woken for the result. That spares its future a turn at the lock.
    #[inline]
    pub(super) fn begin_for(
        &mut self,
        core: &mut Core,
        waker: Option<&Waker>,
        start: impl FnOnce(&mut Endpoint, u64) -> Result<Option<CallId>>,
    ) -> Result<u64> {
        let (endpoint, state) = core.parts()?;
        let token = state.results.next_token();
        (self.call, self.token) = (start(endpoint, token)?, Some(token));
        state.results.insert(Slot::Awaited(waker.cloned()));
        Ok(token)
    }

    pub(super) fn has_begun(&self) -> bool {
        self.token.is_some()
    }

    #[inline]
    pub(super) fn poll(&mut self, cx: &Context<'_>) -> Poll<Result<Ended>> {
        let token = self.token.expect("it has begun");
        // Declared first, so that it is dropped after the lock.
        let _stale: Slot;
        let mut core = self.hub.lock()?;
        if let Some(ended) = core.state.results.take(token) {
            self.token = None;
            return Poll::Ready(Ok(ended));
        } else if core.has_ended {
            return Poll::Ready(Err(Error::Closed));
        }
        let awaited = Slot::Awaited(Some(cx.waker().clone()));
        _stale = std::mem::replace(core.state.results.slot(token), awaited);
        self.hub.note_wait();
        Poll::Pending
    }

    pub(super) async fn result(mut self) -> Result<Ended> {
        poll_fn(|cx| self.poll(cx)).await
    }

    /// Only an operation has an outcome.
    pub(super) async fn one_sided_result(self) -> Result<Option<Outcome>> {
        match self.result().await? {
            Ended::OneSided(result) => result,
            Ended::Call(_) => unreachable!("a token is for one thing"),
        }
    }
}

impl Drop for PendingResult<'_> {
    #[inline]
    fn drop(&mut self) {
        if let Some(token) = self.token {
            drop(self.hub.lock().map(|mut core| core.abandon(token, self.call)));
        }
    }
}

impl Core {
    /// As [`Results::abandon`](super::results::Results::abandon), and cancels a call.
    pub(super) fn abandon(&mut self, token: u64, call: Option<CallId>) -> Slot {
        if let (Some(call), Ok(endpoint)) = (call, self.endpoint()) {
            endpoint.cancel(call);
        }
        self.state.results.abandon(token)
    }
}

//! Waiting for the result of an operation, a transfer or a call.

use super::hub::{Core, Hub};
use super::lines::Condition;
use super::state::Ended;
use super::waiter::Unfinished;
use crate::{CallId, Endpoint, Outcome, Result};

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
        let (endpoint, state) = core.parts()?;
        let token = state.next_serial();
        (self.call, self.token) = (start(endpoint, token)?, Some(token));
        state.results.insert(token, None);
        Ok(token)
    }

    fn take(&mut self, core: &mut Core) -> Option<Ended> {
        let ended = core.state.results.get_mut(&self.token?)?.take()?;
        core.state.results.remove(&self.token.take()?);
        Some(ended)
    }

    pub(super) async fn result(mut self) -> Result<Ended> {
        let (hub, condition) = (self.hub, Condition::Result(self.token.expect("it has begun")));
        hub.until(condition, |core| self.take(core).ok_or(Unfinished::Later)).await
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
    fn drop(&mut self) {
        let Some(token) = self.token else { return };
        let Ok(mut core) = self.hub.lock() else { return };
        core.state.results.remove(&token);
        if let (Some(call), Ok(endpoint)) = (self.call, core.endpoint()) {
            endpoint.cancel(call);
        }
    }
}

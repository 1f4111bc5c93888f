//! Shutting a server down with no call in doubt.
//!
//! Clients are told, and have most of the time to leave by themselves. Those that stay are then told
//! which of their calls was the **last call**, so that they know the later ones were never served. Their
//! connections are closed as soon as the earlier ones have been answered.

use std::time::Duration;

use super::Handle;
use super::hub::Core;
use super::inbound::{Inbound, disconnected};
use super::lines::Condition;
use super::state::State;
use super::waiter::Unfinished;
use crate::connection::CUT_BY_DRAIN;
use crate::{CloseReason, Endpoint, Result};

#[derive(Default)]
pub(super) enum Drain {
    #[default]
    NotBegun,
    UnderWay {
        has_cut_any: bool,
    },
    Ended {
        has_cut_any: bool,
    },
}

impl Handle {
    /// Shuts down in order, and waits until no connection is left. It goes on if the future is dropped.
    ///
    /// The handle's addresses are given up at once, and its acceptors end. Its peers are told, and all
    /// goes on working while they finish and leave, which those under
    /// [`reconnect`](crate::ConnectOptions::reconnect) do by themselves. `timeouts.close` before the end, or
    /// halfway if that is later, it takes no more calls: they end with
    /// [`NeverSent`](crate::CallError::NeverSent). Each connection is then closed once the calls that
    /// were taken have been answered.
    ///
    /// # Errors
    ///
    /// [`Error::Disconnected`](crate::Error::Disconnected) if some connection had to be cut off at the
    /// end, so that a call may be in doubt.
    pub async fn drain(&self, within: Duration) -> Result<()> {
        {
            let mut core = self.hub().lock()?;
            let (endpoint, state) = core.parts()?;
            endpoint.drain(within);
            state.on_drain_begun(endpoint);
        }
        let attempt = |core: &mut Core| match core.state.drain {
            Drain::Ended { has_cut_any: false } => Ok(()),
            Drain::Ended { has_cut_any: true } => Err(disconnected(&CUT_BY_DRAIN).into()),
            _ => Err(Unfinished::Later),
        };
        self.hub().until(Condition::Drained, attempt).await
    }

    /// Waits until a [drain](Self::drain) has begun, so that work with no end of its own can finish.
    ///
    /// # Errors
    ///
    /// [`Error::Closed`](crate::Error::Closed) if the endpoint has ended with its Tokio runtime.
    pub async fn draining(&self) -> Result<()> {
        let attempt = |core: &mut Core| match core.state.drain {
            Drain::NotBegun => Err(Unfinished::Later),
            _ => Ok(()),
        };
        self.hub().until(Condition::Draining, attempt).await
    }
}

impl State {
    pub(super) fn on_drain_begun(&mut self, endpoint: &mut Endpoint) {
        endpoint.connections.leave_closing_to_caller();
        if !matches!(self.drain, Drain::UnderWay { .. }) {
            self.drain = Drain::UnderWay { has_cut_any: false };
        }
        self.lines.wake_first(Condition::Draining);
        // A request that is dropped is refused as unavailable, so its client can try the successor.
        for (listener, _) in std::mem::take(&mut self.requests) {
            self.lines.wake_first(Condition::Request(listener));
        }
    }

    pub(super) fn note_close_for_drain(&mut self, reason: &CloseReason) {
        if let Drain::UnderWay { has_cut_any } = &mut self.drain {
            *has_cut_any |= *reason == CUT_BY_DRAIN;
        }
    }

    pub(super) fn on_drained(&mut self) {
        if let Drain::UnderWay { has_cut_any } = self.drain {
            self.drain = Drain::Ended { has_cut_any };
            self.lines.wake_first(Condition::Drained);
        }
    }

    /// Once the peers' time is up, closes each connection that no call needs.
    pub(super) fn advance_drain(&mut self, endpoint: &mut Endpoint) {
        if !endpoint.connections.is_drain_due_to_close() {
            return;
        }
        let mut all = Vec::from_iter(self.inbound.values_mut());
        // A simulation must do the same each time.
        all.sort_unstable_by_key(|inbound| inbound.first);
        all.iter_mut().for_each(|inbound| inbound.take_no_more_calls(endpoint));
        let mut legs = all.iter().flat_map(|inbound| &inbound.legs);
        let is_serving = legs.any(|leg| !leg.unanswered.is_empty());
        for inbound in all.into_iter().filter(|inbound| !inbound.is_closing) {
            let connections = &endpoint.connections;
            // Any call that is being served may yet need a connection that this side has made.
            let is_needed = is_serving && !connections.was_accepted(inbound.current);
            if !is_needed && !inbound.legs.iter().any(|leg| leg.has_calls(connections)) {
                inbound.begin_close(endpoint);
            }
        }
    }
}

impl Inbound {
    fn take_no_more_calls(&mut self, endpoint: &mut Endpoint) {
        self.legs.iter_mut().for_each(|leg| leg.take_no_more_calls(&mut endpoint.connections));
        while let Some((_, arrived)) = self.calls.take() {
            let call = arrived.responder;
            self.leg(call.conn()).map(|leg| leg.unanswered.remove(&call.0.serial));
            self.streams.remove(&call.into());
            endpoint.calls.fail_as_too_late(&mut endpoint.connections, call);
            if self.note_taken(1) {
                self.resume(endpoint);
            }
        }
    }
}

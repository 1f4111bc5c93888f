//! What a server's handler has besides its request.

use std::sync::Arc;
use std::time::{Duration, Instant};

use crate::handle::{Call, Connection};

/// The call that a [`Server`](super::Server)'s handler is serving.
#[derive(derive_more::Debug)]
#[debug("Context({call:?})")]
pub struct Context<State = ()> {
    /// The server shares it, to answer it and to learn of its cancellation.
    pub(super) call: Arc<Call>,
    pub(super) connection: Connection,
    pub(super) state: Arc<State>,
}

impl<State> Context<State> {
    /// What the server was [made with](super::Server::with_state).
    pub fn state(&self) -> &Arc<State> {
        &self.state
    }

    /// The caller's connection, which knows its [`peer`](Connection::peer).
    pub fn connection(&self) -> &Connection {
        &self.connection
    }

    /// As [`Call::deadline`].
    pub fn deadline(&self) -> Option<Instant> {
        self.call.deadline()
    }

    /// As [`Call::time_left`]. It is the timeout for calls that are made on this one's behalf.
    pub fn time_left(&self) -> Option<Duration> {
        self.call.time_left()
    }

    /// Waits until the server has begun to [drain](crate::handle::Handle::drain).
    pub async fn draining(&self) {
        // An endpoint that has ended is as good a reason to stop.
        let _ = self.connection.handle().draining().await;
    }
}

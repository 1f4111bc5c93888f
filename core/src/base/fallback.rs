//! Why a connection to an `auto://` address is not on a better transport.

use super::Transport;

/// A transport that an `auto://` connection would have preferred to the one that it has.
#[derive(Clone, Debug, PartialEq, Eq, derive_more::Display)]
#[display("not {transport}: {reason}")]
#[non_exhaustive]
pub struct Fallback {
    /// The transport that it does not have.
    pub transport: Transport,
    /// The kind of obstacle.
    pub cause: FallbackCause,
    /// The obstacle in words, with the side that met it. Both sides have the same text.
    pub reason: String,
}

/// What kept a connection off a transport.
#[derive(Clone, Copy, Debug, PartialEq, Eq, derive_more::Display)]
#[display(rename_all = "snake_case")]
#[non_exhaustive]
pub enum FallbackCause {
    /// One side does not have it in `auto.transports`, or the server does not listen at `auto://`.
    Unlisted,
    /// The two sides share no host, or RDMA has no route between them.
    Unreachable,
    /// One side does not admit the other.
    Refused,
    /// It did not connect within `auto.timeout`.
    TimedOut,
    /// Anything else, such as no device or too little locked memory.
    Failed,
}

impl Fallback {
    /// Whether it follows from the settings or from where the peer is, so that nothing needs mending.
    pub fn is_expected(&self) -> bool {
        self.cause == FallbackCause::Unlisted
            || (self.transport, self.cause) == (Transport::Shm, FallbackCause::Unreachable)
    }
}

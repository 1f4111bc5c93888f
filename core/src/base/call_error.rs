//! Why a call has no response.

use crate::{CloseReason, Error};

/// Why a call has no response.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum CallError {
    /// The server never saw the request and never will, so it is safe to make it again.
    #[error("the call was never sent: {0}")]
    NeverSent(Cause),
    /// The server may have acted on the request, or may yet.
    #[error("the call's outcome is unknown: {0}")]
    OutcomeUnknown(Cause),
    /// The server [failed](crate::Endpoint::fail) it.
    #[error("the server failed the call with code {code}: {}", message.escape_debug())]
    Failed {
        /// The code that it gave.
        code: u32,
        /// The first KiB of the text that it gave.
        message: String,
    },
}

impl CallError {
    /// The code with which the library fails a call that the server's pool had no room for in time.
    pub const OVERLOADED: u32 = u32::MAX - 1;
    pub(crate) const DROPPED: u32 = u32::MAX;
}

/// What ended a call before its response.
#[derive(Clone, Debug, PartialEq, Eq, derive_more::Display)]
#[non_exhaustive]
pub enum Cause {
    /// Its deadline passed.
    #[display("its deadline passed")]
    TimedOut,
    /// This side cancelled it.
    #[display("it was cancelled")]
    Cancelled,
    /// Its connection closed.
    Closed(Box<CloseReason>),
    /// The server was at the end of a [drain](crate::handle::Handle::drain), and took no more calls.
    #[display("the server was shutting down")]
    Draining,
    /// A [handle](crate::handle) could not make it.
    Refused(Box<Error>),
}

/// What causes are counted under.
pub(crate) const CAUSE_LABELS: [&str; 5] =
    ["timed_out", "cancelled", "closed", "draining", "refused"];

impl Cause {
    /// Its place among [`CAUSE_LABELS`].
    pub(crate) fn index(&self) -> usize {
        match self {
            Self::TimedOut => 0,
            Self::Cancelled => 1,
            Self::Closed(_) => 2,
            Self::Draining => 3,
            Self::Refused(_) => 4,
        }
    }
}

/// The library's own codes, and what each is counted under.
pub(crate) const LIBRARY_CODES: [(u32, &str); 2] =
    [(CallError::DROPPED, "dropped"), (CallError::OVERLOADED, "overloaded")];

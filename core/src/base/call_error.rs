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
    #[error("the server failed the call with code {}: {}", named(*code), printable(message))]
    Failed {
        /// The code that it gave.
        code: u32,
        /// The first KiB of the text that it gave.
        message: String,
    },
}

fn named(code: u32) -> String {
    let known = LIBRARY_CODES.iter().find(|(known, _)| *known == code);
    known.map_or_else(|| code.to_string(), |(_, name)| format!("{code} ({name})"))
}

/// A peer's text must not pass for more lines of a log.
fn printable(message: &str) -> String {
    message.escape_debug().to_string().replace("\\'", "'")
}

impl CallError {
    /// The code with which the library fails a call that the server's pool had no room for in time, or a
    /// streamed call beyond the server's `connection.streams`.
    pub const OVERLOADED: u32 = u32::MAX - 1;
    /// The code with which a [relay](crate::Endpoint::relay) fails a call that its upstream never saw and
    /// never will, so that it is safe to make it again.
    pub const NOT_RELAYED: u32 = u32::MAX - 2;
    /// The code with which a relay fails a call that its upstream may have acted on.
    pub const IN_DOUBT: u32 = u32::MAX - 3;
    /// A typed server has no such method.
    pub const UNKNOWN_METHOD: u32 = u32::MAX - 4;
    /// A typed server could not decode the request, or an item of the client's.
    pub const UNDECODABLE: u32 = u32::MAX - 5;
    /// A typed server's handler panicked.
    pub const PANICKED: u32 = u32::MAX - 6;
    /// A typed server met an error that has no code of its own. The message says which.
    pub const INTERNAL: u32 = u32::MAX - 7;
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
    /// It could not be made, or an item of it could not be relayed.
    Refused(Box<Error>),
    /// The server's answer to a typed call did not decode.
    Undecodable(Box<Error>),
}

/// What causes are counted under.
pub(crate) const CAUSE_LABELS: [&str; 6] =
    ["timed_out", "cancelled", "closed", "draining", "refused", "undecodable"];

impl Cause {
    /// Its place among [`CAUSE_LABELS`].
    pub(crate) fn index(&self) -> usize {
        match self {
            Self::TimedOut => 0,
            Self::Cancelled => 1,
            Self::Closed(_) => 2,
            Self::Draining => 3,
            Self::Refused(_) => 4,
            Self::Undecodable(_) => 5,
        }
    }
}

/// The library's own codes, and what each is counted under.
pub(crate) const LIBRARY_CODES: [(u32, &str); 8] = [
    (CallError::DROPPED, "dropped"),
    (CallError::OVERLOADED, "overloaded"),
    (CallError::NOT_RELAYED, "not_relayed"),
    (CallError::IN_DOUBT, "in_doubt"),
    (CallError::UNKNOWN_METHOD, "unknown_method"),
    (CallError::UNDECODABLE, "undecodable"),
    (CallError::PANICKED, "panicked"),
    (CallError::INTERNAL, "internal"),
];

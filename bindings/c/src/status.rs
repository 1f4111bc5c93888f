//! The status codes, and which of them each of the library's errors comes to.

use std::ffi::{c_char, c_int};

use sidelane::{CallError, Cause, CloseReason, Ending, Error};

pub const OK: c_int = 0;
pub const ERR_INVALID: c_int = -1;
pub const ERR_CLOSED: c_int = -2;
pub const ERR_FULL: c_int = -3;
pub const ERR_POOL_EMPTY: c_int = -4;
pub const ERR_TOO_LARGE: c_int = -5;
pub const ERR_LIMIT: c_int = -6;
pub const ERR_OUT_OF_BOUNDS: c_int = -7;
pub const ERR_DENIED: c_int = -8;
pub const ERR_REVOKED: c_int = -9;
pub const ERR_INTERRUPTED: c_int = -10;
pub const ERR_TIMED_OUT: c_int = -11;
pub const ERR_ADDRESS_IN_USE: c_int = -12;
pub const ERR_HOST: c_int = -13;
pub const ERR_FORKED: c_int = -14;
pub const ERR_INTERNAL: c_int = -15;
pub const ERR_ABORTED: c_int = -16;
pub const ERR_PEER_LOST: c_int = -17;
pub const ERR_NO_LISTENER: c_int = -18;
pub const ERR_NO_SUCH_SERVICE: c_int = -19;
pub const ERR_UNREACHABLE: c_int = -20;
pub const ERR_REJECTED: c_int = -21;
pub const ERR_UNAVAILABLE: c_int = -22;
pub const ERR_REDIRECTED: c_int = -23;
pub const ERR_PROTOCOL: c_int = -24;
pub const ERR_CANCELLED: c_int = -25;
pub const ERR_FAILED: c_int = -26;
pub const ERR_NO_SUCH_TOPIC: c_int = -27;
pub const ERR_TOO_SLOW: c_int = -28;
pub const ERR_UNSUPPORTED: c_int = -29;
pub const ERR_OTHER: c_int = -30;

#[unsafe(no_mangle)]
extern "C" fn sidelane_strerror(status: c_int) -> *const c_char {
    let words = match status {
        OK => c"success",
        ERR_INVALID => c"an argument is wrong",
        ERR_CLOSED => c"it is closed",
        ERR_FULL => c"there is no room now",
        ERR_POOL_EMPTY => c"the pool has no room now",
        ERR_TOO_LARGE => c"it is too large",
        ERR_LIMIT => c"a limit was reached",
        ERR_OUT_OF_BOUNDS => c"the range is out of bounds",
        ERR_DENIED => c"it is not allowed",
        ERR_REVOKED => c"the window was revoked",
        ERR_INTERRUPTED => c"the operation was interrupted",
        ERR_TIMED_OUT => c"it timed out",
        ERR_ADDRESS_IN_USE => c"the address is in use",
        ERR_HOST => c"the host lacks something",
        ERR_FORKED => c"it belongs to the parent process",
        ERR_INTERNAL => c"a bug in Sidelane",
        ERR_ABORTED => c"it was aborted",
        ERR_PEER_LOST => c"the peer was lost",
        ERR_NO_LISTENER => c"nobody listens there",
        ERR_NO_SUCH_SERVICE => c"there is no such service",
        ERR_UNREACHABLE => c"the address is unreachable",
        ERR_REJECTED => c"the server rejected it",
        ERR_UNAVAILABLE => c"the server is unavailable",
        ERR_REDIRECTED => c"the server redirected it",
        ERR_PROTOCOL => c"the peer broke the protocol",
        ERR_CANCELLED => c"it was cancelled",
        ERR_FAILED => c"the server failed the call",
        ERR_NO_SUCH_TOPIC => c"there is no such topic",
        ERR_TOO_SLOW => c"the subscriber was too slow",
        ERR_UNSUPPORTED => c"it is not supported",
        ERR_OTHER => c"some other error",
        _ => c"an unknown status",
    };
    words.as_ptr()
}

/// A failure, or a reason why something ended.
pub trait Status: std::fmt::Display {
    fn status(&self) -> c_int;
}

impl Status for Error {
    fn status(&self) -> c_int {
        match self {
            Self::Invalid(_) | Self::Misaligned | Self::ForeignBuffer => ERR_INVALID,
            Self::Closed => ERR_CLOSED,
            Self::Full => ERR_FULL,
            Self::PoolEmpty => ERR_POOL_EMPTY,
            Self::TooLarge { .. } => ERR_TOO_LARGE,
            Self::Limit { .. } => ERR_LIMIT,
            Self::OutOfBounds { .. } => ERR_OUT_OF_BOUNDS,
            Self::Denied(_) => ERR_DENIED,
            Self::Revoked => ERR_REVOKED,
            Self::Interrupted => ERR_INTERRUPTED,
            Self::TimedOut => ERR_TIMED_OUT,
            Self::AddressInUse(_) => ERR_ADDRESS_IN_USE,
            Self::Host(_) => ERR_HOST,
            Self::Inherited => ERR_FORKED,
            Self::Panicked { .. } => ERR_INTERNAL,
            _ => ERR_OTHER,
        }
    }
}

impl Status for CloseReason {
    fn status(&self) -> c_int {
        match self {
            Self::Local | Self::PeerClosed => OK,
            Self::Aborted => ERR_ABORTED,
            Self::PeerLost(_) => ERR_PEER_LOST,
            Self::NoListener => ERR_NO_LISTENER,
            Self::NoSuchService => ERR_NO_SUCH_SERVICE,
            Self::Unreachable(_) => ERR_UNREACHABLE,
            Self::Rejected { .. } => ERR_REJECTED,
            Self::Unavailable(_) => ERR_UNAVAILABLE,
            Self::Refused(_) => ERR_DENIED,
            Self::Redirected { .. } => ERR_REDIRECTED,
            Self::TimedOut(_) => ERR_TIMED_OUT,
            Self::Protocol(_) => ERR_PROTOCOL,
            Self::Failed(error) => error.status(),
            _ => ERR_OTHER,
        }
    }
}

impl Status for CallError {
    fn status(&self) -> c_int {
        match self {
            Self::Failed { .. } => ERR_FAILED,
            Self::NeverSent(cause) | Self::OutcomeUnknown(cause) => match cause {
                Cause::TimedOut => ERR_TIMED_OUT,
                Cause::Cancelled => ERR_CANCELLED,
                Cause::Closed(_) => ERR_CLOSED,
                Cause::Draining => ERR_UNAVAILABLE,
                Cause::Refused(error) => error.status(),
                _ => ERR_OTHER,
            },
            _ => ERR_OTHER,
        }
    }
}

impl Status for Ending {
    fn status(&self) -> c_int {
        match self {
            Self::Unsubscribed | Self::TopicClosed => OK,
            Self::NoSuchTopic => ERR_NO_SUCH_TOPIC,
            Self::HoldRefused => ERR_DENIED,
            Self::TooSlow => ERR_TOO_SLOW,
            Self::TooLarge => ERR_TOO_LARGE,
            Self::ConnectionClosed => ERR_CLOSED,
            Self::PublisherTooOld => ERR_UNSUPPORTED,
            _ => ERR_OTHER,
        }
    }
}

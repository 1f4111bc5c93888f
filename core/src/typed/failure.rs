//! How a server fails a typed call.

use super::BoxError;
use crate::{CallError, Error};

/// A handler's error, which its caller gets as [`CallError::Failed`].
///
/// `?` makes one from the library's errors, from `io::Error` and from a [`BoxError`].
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{message} (code {code})")]
#[non_exhaustive]
pub struct Failure {
    /// The application's own, or one of [`CallError`]'s.
    pub code: u32,
    /// Its first KiB reaches the caller.
    pub message: String,
}

/// The library's own codes start here.
const FIRST_RESERVED: u32 = u32::MAX - 255;

impl Failure {
    /// The 256 highest codes are the library's.
    pub fn new(code: u32, message: impl Into<String>) -> Self {
        Self { code, message: message.into() }
    }

    #[cold]
    pub(super) fn unknown_method(number: u32) -> Self {
        let why = "check that the client has the right address and the method's right name";
        Self::new(CallError::UNKNOWN_METHOD, format!("the server has no method {number}; {why}"))
    }

    #[cold]
    pub(super) fn wrong_kind(method: &str, is_served_streamed: bool) -> Self {
        let kind = if is_served_streamed { "StreamMethod" } else { "Method" };
        let why = format!("{method} is a {kind} on the server; declare it alike on both sides");
        Self::new(CallError::UNKNOWN_METHOD, why)
    }

    /// The panic's text stays with the server's panic hook, since it may hold anything.
    #[cold]
    pub(super) fn panicked(method: &str) -> Self {
        Self::new(
            CallError::PANICKED,
            format!("{method}: the handler panicked; see the server's log"),
        )
    }

    fn internal(error: impl ToString) -> Self {
        Self::new(CallError::INTERNAL, error.to_string())
    }
}

/// An application's failure passes on unchanged, and so does overload. The library's other codes
/// would misdescribe the call that is being served, so they become [`CallError::INTERNAL`].
impl From<CallError> for Failure {
    fn from(error: CallError) -> Self {
        match error {
            CallError::Failed { code, message }
                if code < FIRST_RESERVED || code == CallError::OVERLOADED =>
            {
                Self { code, message }
            }
            other => Self::internal(other),
        }
    }
}

impl From<Error> for Failure {
    fn from(error: Error) -> Self {
        match error {
            Error::Call(error) => (*error).into(),
            Error::Full | Error::PoolEmpty => Self::new(CallError::OVERLOADED, error.to_string()),
            other => Self::internal(other),
        }
    }
}

impl From<std::io::Error> for Failure {
    fn from(error: std::io::Error) -> Self {
        Self::internal(error)
    }
}

/// Middleware boxes and wraps its service's errors, so this looks for a code among the causes.
impl From<BoxError> for Failure {
    fn from(error: BoxError) -> Self {
        let outermost: &(dyn std::error::Error + 'static) = &*error;
        let coded =
            std::iter::successors(Some(outermost), |cause| cause.source()).find_map(|cause| {
                (cause.downcast_ref::<Self>().cloned())
                    .or_else(|| cause.downcast_ref::<CallError>().cloned().map(Self::from))
                    .or_else(|| cause.downcast_ref::<Error>().cloned().map(Self::from))
            });
        coded.unwrap_or_else(|| Self::internal(error))
    }
}

//! The library's errors as Python's exceptions.

use std::io;
use std::time::Duration;

use pyo3::exceptions::{
    PyBrokenPipeError, PyConnectionAbortedError, PyConnectionError, PyIndexError, PyLookupError,
    PyMemoryError, PyOSError, PyPermissionError, PyRuntimeError, PyValueError,
};
use pyo3::prelude::*;
use rustix::io::Errno;
use sidelane::{CallError, Cause, CloseReason, Ending, Error};

mod classes {
    pyo3::import_exception!(sidelane._errors, CallError);
    pyo3::import_exception!(sidelane._errors, CallConnectionError);
    pyo3::import_exception!(sidelane._errors, CallFailedError);
    pyo3::import_exception!(sidelane._errors, CallTimeoutError);
}

pub fn exception(error: impl Into<Error>) -> PyErr {
    let error = error.into();
    let text = error.to_string();
    match error {
        Error::Call(error) => of_call(*error, text),
        Error::Disconnected(reason) => of_close(*reason),
        Error::Unsubscribed(ending) => of_ending(ending),
        Error::Closed => PyBrokenPipeError::new_err((
            Errno::PIPE.raw_os_error(),
            "the connection or its endpoint is closed",
        )),
        Error::Interrupted => with_errno(Errno::CONNRESET, text),
        Error::TimedOut => with_errno(Errno::TIMEDOUT, text),
        Error::AddressInUse(_) => with_errno(Errno::ADDRINUSE, text),
        Error::Denied(_) | Error::Revoked => with_errno(Errno::ACCESS, text),
        Error::Invalid(_) | Error::TooLarge { .. } | Error::Misaligned | Error::ForeignBuffer => {
            PyValueError::new_err(text)
        }
        Error::OutOfBounds { .. } => PyIndexError::new_err(text),
        Error::PoolEmpty => PyMemoryError::new_err(text),
        Error::Inherited => PyRuntimeError::new_err(
            "this belongs to the process that forked this one; connect or listen anew here",
        ),
        _ => PyOSError::new_err(text),
    }
}

/// Python picks the subclass of `OSError` by the number.
fn with_errno(errno: Errno, text: String) -> PyErr {
    PyOSError::new_err((errno.raw_os_error(), text))
}

fn of_close(reason: CloseReason) -> PyErr {
    if let CloseReason::Failed(error) = reason {
        return exception(error);
    }
    let text = reason.to_string();
    let errno = match io::Error::from(reason).kind() {
        io::ErrorKind::BrokenPipe => Errno::PIPE,
        io::ErrorKind::ConnectionAborted => Errno::CONNABORTED,
        io::ErrorKind::ConnectionReset => Errno::CONNRESET,
        io::ErrorKind::HostUnreachable => Errno::HOSTUNREACH,
        io::ErrorKind::TimedOut => Errno::TIMEDOUT,
        _ => Errno::CONNREFUSED,
    };
    with_errno(errno, text)
}

fn of_call(error: CallError, text: String) -> PyErr {
    let (cause, is_in_doubt) = match error {
        CallError::Failed { code, message } => {
            return classes::CallFailedError::new_err((code, message));
        }
        CallError::NeverSent(Cause::Refused(error)) if *error != Error::Closed => {
            return exception(*error);
        }
        CallError::NeverSent(cause) => (cause, false),
        CallError::OutcomeUnknown(cause) => (cause, true),
        _ => return classes::CallError::new_err((text, true)),
    };
    match cause {
        Cause::TimedOut => classes::CallTimeoutError::new_err((text, is_in_doubt)),
        _ => classes::CallConnectionError::new_err((text, is_in_doubt)),
    }
}

fn of_ending(ending: Ending) -> PyErr {
    match ending {
        Ending::NoSuchTopic => PyLookupError::new_err(
            "the publisher has no such topic; check the name, or subscribe with wait=True",
        ),
        Ending::HoldRefused => PyPermissionError::new_err(
            "the publisher will not be held back; subscribe with another lag, such as 'skip'",
        ),
        Ending::TooSlow => PyConnectionAbortedError::new_err(ending.to_string()),
        Ending::ConnectionClosed => PyConnectionError::new_err(ending.to_string()),
        _ => PyOSError::new_err(ending.to_string()),
    }
}

/// A time in seconds. As in `asyncio`, one that is negative has passed already.
pub fn duration(seconds: f64) -> PyResult<Duration> {
    if seconds.is_nan() {
        return Err(PyValueError::new_err("a time in seconds cannot be NaN"));
    }
    Ok(Duration::try_from_secs_f64(seconds.max(0.0)).unwrap_or(Duration::MAX))
}

//! How a function fails: with a status, a message for its thread, and no panic.

use std::any::Any;
use std::cell::RefCell;
use std::ffi::{CStr, CString, c_char, c_int};
use std::fmt::Display;
use std::num::NonZero;
use std::panic::{AssertUnwindSafe, catch_unwind};

use sidelane::Error;

use crate::arguments::c_string;
use crate::status::{ERR_CLOSED, ERR_INTERNAL, ERR_INVALID, OK, Status};

/// The status of a failure whose message has been noted.
pub struct Failed(NonZero<c_int>);

pub type Result<T = ()> = std::result::Result<T, Failed>;

enum Message {
    Fixed(&'static CStr),
    Written(CString),
    /// Put into words only if it is asked for, so that a full connection costs no allocation.
    Unwritten(Error),
}

thread_local! {
    static LAST: RefCell<Message> = const { RefCell::new(Message::Fixed(c"")) };
}

impl Failed {
    #[cold]
    fn noting(status: c_int, message: Message) -> Self {
        // A thread that is ending may have lost its variables.
        let _ = LAST.try_with(|last| last.replace(message));
        Self(NonZero::new(status).expect("a failure is not OK"))
    }

    #[cold]
    pub fn fixed(status: c_int, message: &'static CStr) -> Self {
        Self::noting(status, Message::Fixed(message))
    }

    #[cold]
    pub fn new(status: c_int, message: impl Display) -> Self {
        Self::noting(status, Message::Written(c_string(message)))
    }

    #[cold]
    pub fn invalid(message: impl Display) -> Self {
        Self::new(ERR_INVALID, message)
    }

    #[cold]
    pub fn null(name: &str) -> Self {
        Self::invalid(format_args!("`{name}` is NULL"))
    }

    #[cold]
    pub fn stale(what: &str) -> Self {
        Self::new(ERR_CLOSED, format_args!("the {what} is over, or is not this endpoint's"))
    }

    /// Mends the message of a stale id that is not a connection's.
    #[cold]
    pub fn or_stale(self, what: &str) -> Self {
        if self.0.get() == ERR_CLOSED { Self::stale(what) } else { self }
    }

    #[cold]
    fn panicked(panic: Box<dyn Any + Send>) -> Self {
        let text = panic.downcast_ref::<String>().map(String::as_str);
        let text = text.or_else(|| panic.downcast_ref().copied()).unwrap_or("it gave no cause");
        Self::new(ERR_INTERNAL, format_args!("a bug in Sidelane: {text}"))
    }
}

impl From<Error> for Failed {
    #[cold]
    fn from(error: Error) -> Self {
        Self::noting(error.status(), Message::Unwritten(error))
    }
}

/// Runs the body of an exported function that returns a status.
#[inline(always)]
pub fn guard(body: impl FnOnce() -> Result) -> c_int {
    let outcome = catch_unwind(AssertUnwindSafe(body));
    outcome
        .unwrap_or_else(|panic| Err(Failed::panicked(panic)))
        .map_or_else(|failed| failed.0.get(), |()| OK)
}

/// The same, for one that returns a number when it succeeds.
#[inline(always)]
pub fn guard_number(body: impl FnOnce() -> Result<c_int>) -> c_int {
    match catch_unwind(AssertUnwindSafe(body)) {
        Ok(Ok(number)) => number,
        Ok(Err(Failed(status))) => status.get(),
        Err(panic) => Failed::panicked(panic).0.get(),
    }
}

/// The same, for one that only frees its argument.
pub fn free<T>(object: T) {
    guard(|| {
        drop(object);
        Ok(())
    });
}

/// This thread's last message, for another thread to report.
pub fn last() -> String {
    // SAFETY: the text lasts until this thread's next failure.
    unsafe { CStr::from_ptr(sidelane_last_error()) }.to_string_lossy().into_owned()
}

impl Message {
    fn as_ptr(&mut self) -> *const c_char {
        match self {
            Self::Fixed(text) => text.as_ptr(),
            Self::Written(text) => text.as_ptr(),
            Self::Unwritten(error) => {
                *self = Self::Written(c_string(error));
                self.as_ptr()
            }
        }
    }
}

#[unsafe(no_mangle)]
extern "C" fn sidelane_last_error() -> *const c_char {
    LAST.try_with(|last| last.borrow_mut().as_ptr()).unwrap_or(c"".as_ptr())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_panic_is_a_status_with_a_message() {
        assert_eq!(guard(|| panic!("slot {} is vacant", std::hint::black_box(7))), ERR_INTERNAL);
        assert_eq!(last(), "a bug in Sidelane: slot 7 is vacant");
    }
}

//! Telling an event loop which of its operations can go on.

use std::os::fd::{AsRawFd, OwnedFd, RawFd};
use std::sync::{Arc, Mutex};
use std::task::{Wake, Waker};

use pyo3::prelude::*;

use super::sleeper::{clear_event, new_event, raise_event};
use crate::errors::exception;
use crate::lock;

/// The tokens of the operations that have been woken. Its descriptor is readable while there are any.
#[pyclass(frozen, module = "sidelane._native")]
pub struct Wakeups(Arc<Tokens>);

struct Tokens {
    woken: Mutex<Vec<u64>>,
    event: OwnedFd,
}

struct Token(Arc<Tokens>, u64);

#[pymethods]
impl Wakeups {
    #[new]
    fn new() -> PyResult<Self> {
        let event = new_event().map_err(exception)?;
        Ok(Self(Arc::new(Tokens { woken: Mutex::default(), event })))
    }

    fn fileno(&self) -> RawFd {
        self.0.event.as_raw_fd()
    }

    fn take(&self) -> Vec<u64> {
        clear_event(&self.0.event);
        std::mem::take(&mut lock(&self.0.woken))
    }
}

impl Wakeups {
    pub(super) fn waker(&self, token: u64) -> Waker {
        Arc::new(Token(self.0.clone(), token)).into()
    }
}

impl Wake for Token {
    fn wake(self: Arc<Self>) {
        let Self(tokens, token) = &*self;
        let mut woken = lock(&tokens.woken);
        woken.push(*token);
        let is_first = woken.len() == 1;
        drop(woken);
        if is_first {
            raise_event(&tokens.event);
        }
    }
}

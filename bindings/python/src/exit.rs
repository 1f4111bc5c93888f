//! Closing every endpoint as the process ends, so that what was sent is delivered.
#![allow(unsafe_code)]

use std::sync::atomic::{AtomicBool, Ordering};

use pyo3::exceptions::PySystemExit;
use pyo3::prelude::*;

use crate::waiting::Engine;

static IS_EXITING: AtomicBool = AtomicBool::new(false);

/// Has that done after Python's own end, so that every `atexit` function can still use connections.
/// Says whether Python had room for one more such function.
#[pyfunction]
pub fn close_after_python(_attached: Python<'_>) -> bool {
    extern "C" fn close() {
        Engine::close_all();
    }
    // SAFETY: the GIL is held, the function calls no Python, and this library is never unloaded.
    unsafe { pyo3::ffi::Py_AtExit(Some(close)) == 0 }
}

/// Does it now, for a process that will end with no more of Python's help.
#[pyfunction]
pub fn close_before_exit(py: Python<'_>) {
    IS_EXITING.store(true, Ordering::SeqCst);
    py.detach(Engine::close_all);
}

/// A daemon thread whose wait was ended by that exits, and prints no error.
pub fn end_daemon_thread(py: Python<'_>) -> PyResult<()> {
    let is_daemon =
        || py.import("threading")?.call_method0("current_thread")?.getattr("daemon")?.is_truthy();
    match IS_EXITING.load(Ordering::SeqCst) && is_daemon()? {
        true => Err(PySystemExit::new_err(())),
        false => Ok(()),
    }
}

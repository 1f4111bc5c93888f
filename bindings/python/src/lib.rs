//! `sidelane._native`, which the Python package is a layer on.
//!
//! Whatever may wait returns an [`Operation`](waiting::Operation). The blocking API waits for that,
//! and `sidelane.aio` awaits it, so both have one implementation.

mod calls;
mod connection;
mod endpoint;
mod errors;
mod exit;
mod listener;
mod memory;
mod topics;
mod waiting;
mod windows;

use std::sync::{Mutex, MutexGuard, PoisonError};

#[pyo3::pymodule]
mod _native {
    #[pymodule_export]
    use crate::{
        calls::Call,
        connection::{Connection, Peer},
        endpoint::Endpoint,
        exit::{close_after_python, close_before_exit},
        listener::Listener,
        memory::{Array, Buffer, Message, dtype_names, populate},
        topics::{Subscription, Topic},
        waiting::{Operation, Wakeups},
        windows::{RemoteWindow, Window},
    };

    #[pymodule_export]
    const VERSION: &str = env!("CARGO_PKG_VERSION");
}

/// A panic reaches Python as an exception, and what a lock here guards is whole at any point.
fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

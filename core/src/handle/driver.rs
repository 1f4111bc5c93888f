//! Driving a hub from the caller's own threads.

use std::os::fd::{AsFd, BorrowedFd};
use std::sync::Arc;

use super::hub::Hub;
use super::{Handle, Owner};
use crate::{Config, Endpoint, Result};

/// What keeps the futures of a [`Handle::with_driver`] going, for an event loop or a language that
/// has waits of its own. A thread that turns it while it waits gets its answer with no hand-over
/// between threads.
///
/// Any thread may use it, but one at a time: a turn undoes another thread's
/// [`prepare_sleep`](Self::prepare_sleep).
#[derive(derive_more::Debug)]
#[debug("Driver({:?})", self.0.endpoint.board.name)]
pub struct Driver(Arc<Hub>);

impl Handle {
    /// An endpoint with no thread or task of its own. Nothing happens unless its [`Driver`] is
    /// turned, and it lasts until that is [closed](Driver::close) or dropped.
    ///
    /// # Errors
    ///
    /// As [`Endpoint::new`].
    pub fn with_driver(config: &Config) -> Result<(Self, Driver)> {
        let endpoint = Endpoint::new(config)?;
        let (backing, hub) = (endpoint.backing(), Hub::new(endpoint));
        Ok((Self(Arc::new(Owner { hub: hub.clone(), backing, worker: None })), Driver(hub)))
    }
}

impl Driver {
    /// As [`Endpoint::poll`], and wakes the futures that can go on.
    pub fn turn(&self) -> usize {
        self.0.lock_as_driver().map_or(0, |mut core| core.turn())
    }

    /// As [`Endpoint::flush`], for when the next turn may be a while off. Any thread may call it at
    /// any time.
    pub fn flush(&self) {
        let _ = self.0.with_endpoint(Endpoint::flush);
    }

    /// As [`Endpoint::prepare_sleep`]. It is always `false` after [`close`](Self::close).
    #[must_use = "sleeping after `false` could last for ever"]
    pub fn prepare_sleep(&self) -> bool {
        self.0.lock_as_driver().is_ok_and(|mut core| core.prepare_sleep())
    }

    /// Closes the connections as dropping an [`Endpoint`] does, which may block. Futures then end with
    /// [`Error::Closed`](crate::Error::Closed).
    pub fn close(&self) {
        self.0.end();
    }
}

impl AsFd for Driver {
    /// The descriptor to sleep on after [`prepare_sleep`](Self::prepare_sleep). Do not read it.
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.endpoint.local.epoll.as_fd()
    }
}

impl Drop for Driver {
    fn drop(&mut self) {
        self.close();
    }
}

//! Listening and accepting.

use std::slice;

use super::hub::Core;
use super::lines::Condition;
use super::waiter::Unfinished;
use super::{Connection, Handle};
use crate::{Address, Error, Hello, ListenOptions, Listener, Request, Result};

/// A listener of a [`Handle`]. Dropping it stops listening, which blocks briefly.
#[derive(Debug)]
pub struct Acceptor {
    handle: Handle,
    listener: Listener,
}

impl Handle {
    /// Listens at an [`Address`]. This blocks briefly.
    ///
    /// # Errors
    ///
    /// As [`Endpoint::listen`](crate::Endpoint::listen).
    pub fn listen(&self, address: impl AsRef<str>) -> Result<Acceptor> {
        self.listen_with(address, &ListenOptions::new())
    }

    /// As [`listen`](Self::listen), with options.
    ///
    /// # Errors
    ///
    /// As [`Endpoint::listen`](crate::Endpoint::listen).
    pub fn listen_with(
        &self,
        address: impl AsRef<str>,
        options: &ListenOptions,
    ) -> Result<Acceptor> {
        let (hub, address) = (self.hub(), address.as_ref());
        hub.lock()?.state.opening += 1;
        let opened = Listener::open(slice::from_ref(&hub.endpoint), address, options);
        let mut core = hub.lock()?;
        core.state.opening -= 1;
        let listener = opened?;
        core.state.requests.entry(listener.serial).or_default();
        Ok(Acceptor { handle: self.clone(), listener })
    }

    /// Accepts a request, with bytes or a window for the client. The connection can be used at
    /// once. If it then fails to open, its first receive says why.
    ///
    /// # Errors
    ///
    /// As [`Endpoint::accept_with`](crate::Endpoint::accept_with).
    pub fn accept(&self, request: Request, hello: &Hello) -> Result<Connection> {
        let peer = request.peer().clone();
        Connection::open(self, Some(peer), false, |endpoint| endpoint.accept_with(request, hello))
    }
}

impl Acceptor {
    /// Where clients can connect, with the port that was chosen for port 0.
    pub fn address(&self) -> &Address {
        self.listener.address()
    }

    /// Accepts the next client, as [`Handle::accept`] does. One that comes at `limits.connections`
    /// is turned away, and the wait goes on.
    ///
    /// # Errors
    ///
    /// [`Error::Closed`] once the handle [drains](Handle::drain), or has ended with its Tokio runtime.
    pub async fn accept(&self) -> Result<Connection> {
        loop {
            match self.handle.accept(self.request().await?, &Hello::new()) {
                Err(Error::Limit { .. }) => {}
                outcome => return outcome,
            }
        }
    }

    /// The next client's request, to look at before it is accepted, rejected or redirected.
    ///
    /// # Errors
    ///
    /// As [`accept`](Self::accept).
    pub async fn request(&self) -> Result<Request> {
        let serial = self.listener.serial;
        let attempt = |core: &mut Core| {
            let queue = core.state.requests.get_mut(&serial).ok_or(Error::Closed)?;
            queue.pop_front().ok_or(Unfinished::Later)
        };
        self.handle.hub().until(Condition::Request(serial), attempt).await
    }
}

impl Drop for Acceptor {
    fn drop(&mut self) {
        self.listener.close();
        if let Ok(mut core) = self.handle.hub().lock() {
            core.state.requests.remove(&self.listener.serial);
        }
    }
}

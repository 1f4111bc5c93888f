//! Listening, connecting, accepting and closing.

use std::slice;
use std::time::Duration;

use super::Endpoint;
#[cfg(doc)]
use crate::Event;
use crate::control::Plan;
use crate::wire::refusal::Refusal;
use crate::{CloseReason, ConnId, ConnectOptions, Hello, ListenOptions, Listener, Request, Result};

impl Endpoint {
    /// Listens at an [`Address`](crate::Address). Clients arrive as [`Event::Request`]. This blocks briefly.
    ///
    /// # Errors
    ///
    /// For a wrong address, one that is in use, or a transport that this host lacks.
    pub fn listen(&mut self, address: impl AsRef<str>) -> Result<Listener> {
        self.listen_with(address, &ListenOptions::new())
    }

    /// As [`listen`](Self::listen), with options. Listeners of one process can share an address if
    /// no request could match two of them.
    ///
    /// # Errors
    ///
    /// As [`listen`](Self::listen).
    pub fn listen_with(
        &mut self,
        address: impl AsRef<str>,
        options: &ListenOptions,
    ) -> Result<Listener> {
        Listener::open(slice::from_ref(self.shared()), address.as_ref(), options)
    }

    /// Begins to connect to an [`Address`](crate::Address), without blocking. It ends in [`Event::Connected`] or
    /// [`Event::Closed`]. Up to 16 messages can be sent meanwhile, and leave once it is connected.
    ///
    /// # Errors
    ///
    /// For a wrong address, and at `limits.connections`.
    pub fn connect(&mut self, address: impl AsRef<str>) -> Result<ConnId> {
        self.connect_with(address, &ConnectOptions::new())
    }

    /// As [`connect`](Self::connect), with options.
    ///
    /// # Errors
    ///
    /// As [`connect`](Self::connect), and for a hello that is too long.
    pub fn connect_with(
        &mut self,
        address: impl AsRef<str>,
        options: &ConnectOptions,
    ) -> Result<ConnId> {
        let texts =
            [address.as_ref()].into_iter().chain(options.fallbacks.iter().map(String::as_str));
        let plan = Plan {
            addresses: texts
                .map(|text| self.control.commands.realm.parse(text))
                .collect::<Result<_>>()?,
            patience: if options.reconnect { Duration::MAX } else { options.patience },
            follows_redirects: !options.refuse_redirects,
            is_reconnect: false,
        };
        self.check_hello(&options.hello)?;
        Ok(self.connections.dial(plan, options.hello.clone(), options.reconnect))
    }

    /// Accepts a request, whichever endpoint it came to, without blocking. It ends in
    /// [`Event::Connected`] or [`Event::Closed`].
    ///
    /// # Errors
    ///
    /// At `limits.connections`. The client is told.
    pub fn accept(&mut self, request: Request) -> Result<ConnId> {
        self.accept_with(request, &Hello::new())
    }

    /// As [`accept`](Self::accept), with bytes or a window for the client.
    ///
    /// # Errors
    ///
    /// As [`accept`](Self::accept), and for a hello that is too long.
    pub fn accept_with(&mut self, mut request: Request, hello: &Hello) -> Result<ConnId> {
        request.listener().commands.check_origin()?;
        self.check_hello(hello)
            .inspect_err(|error| request.refuse(Refusal::Unavailable(error.to_string())))?;
        let address = slice::from_ref(request.listener().address());
        let party = self.connections.add(request.serial(), address, hello.clone());
        let conn = party.offer.conn;
        self.connections.slots[conn.index()].details.as_client =
            Some(self.shared().runtime_clients().ticket());
        request.accept_for(party);
        Ok(conn)
    }

    /// Makes sure that a new connection can begin with it.
    fn check_hello(&self, hello: &Hello) -> Result<()> {
        self.connections.check_origin()?;
        Hello::check_len(hello.data.len())?;
        self.connections.check_room(self.shared().local.settings.connections)?;
        hello.window.iter().try_for_each(|window| self.note_grant(window))
    }

    /// Closes gracefully: all that was sent is delivered first, and the peer's messages keep coming
    /// until it has heard. It ends in [`Event::Closed`] within `timeouts.close`. Closing what is
    /// closed does nothing.
    pub fn close(&mut self, conn: ConnId) {
        if let Some(index) = self.connections.find(conn) {
            self.connections.begin_close(index, CloseReason::Local);
        }
    }

    /// Closes at once, whatever is on its way. The next poll reports [`Event::Closed`], or a later
    /// one if it was still connecting.
    pub fn abort(&mut self, conn: ConnId) {
        if let Some(index) = self.connections.find(conn) {
            self.connections.slots[index].details.redial = None;
            self.connections.cut(index, CloseReason::Aborted);
        }
    }

    /// Gives up this endpoint's addresses and tells its peers, who get [`Event::Draining`], to
    /// finish and close. All goes on working meanwhile.
    ///
    /// Once no client is left, the connections that this side has made are closed as they fall idle.
    /// Any that are left are closed gracefully `timeouts.close` before the end, or halfway
    /// if that is later, and cut off at the end. [`Event::Drained`] comes when none is left.
    pub fn drain(&mut self, within: Duration) {
        if !self.connections.origin.is_inherited() {
            self.connections.begin_drain(within, None);
        }
    }
}

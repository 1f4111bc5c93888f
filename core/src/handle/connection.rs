//! A connection's life, and its messages.

use std::sync::{Arc, OnceLock};

use super::hub::{Core, Hub};
use super::inbound::{Inbound, disconnected};
use super::lines::{Condition, Size, Work};
use super::waiter::Unfinished;
use super::{Handle, Status};
#[cfg(doc)]
use crate::Error;
use crate::{CloseReason, ConnId, Endpoint, KeptMessage, Payload, Peer, Refused, Result};

/// A connection of a [`Handle`]. Clones share it, and dropping the last closes it gracefully.
///
/// Under [`reconnect`](crate::ConnectOptions::reconnect) it outlives its server. New work then waits for
/// the next one, and nothing is sent again.
///
/// With 256 messages, calls and windows unread, it takes nothing more in until half of them have
/// been taken. That holds back the peer, and also the responses behind them. Fewer hold the
/// peer back by their size, but move to the heap if this side waits for something else meanwhile.
#[derive(derive_more::Debug)]
#[debug("Connection({:?})", self.shared.first)]
pub struct Connection {
    pub(super) shared: Arc<Shared>,
    /// Made at its first use as a stream or a sink, so that a clone is small and cheap.
    #[cfg(feature = "tokio")]
    pub(super) polled: Option<Box<super::tokio::Polled>>,
}

pub(super) struct Shared {
    pub(super) handle: Handle,
    /// The id of its first leg, by which it goes.
    pub(super) first: ConnId,
    peer: OnceLock<Peer>,
}

impl Connection {
    /// `peer` is known for a connection that is accepted.
    pub(super) fn open(
        handle: &Handle,
        peer: Option<Peer>,
        reconnects: bool,
        begin: impl FnOnce(&mut Endpoint) -> Result<ConnId>,
    ) -> Result<Self> {
        let mut core = handle.hub().lock()?;
        let first = begin(core.endpoint()?)?;
        core.state.inbound.insert(first, Inbound::new(first, reconnects));
        let peer = peer.map_or_else(OnceLock::new, OnceLock::from);
        Ok(Self::from_shared(Arc::new(Shared { handle: handle.clone(), first, peer })))
    }

    fn from_shared(shared: Arc<Shared>) -> Self {
        Self {
            #[cfg(feature = "tokio")]
            polled: None,
            shared,
        }
    }

    /// Waits until it has opened for the first time.
    pub(super) async fn opened(&self) -> Result<()> {
        let first = self.shared.first;
        let attempt = |core: &mut Core| {
            let inbound = core.state.inbound(first);
            match (&inbound.first_peer, inbound.closed()) {
                (Some(peer), _) => Ok(self.shared.peer.get_or_init(|| peer.clone())),
                (None, Some(reason)) => Err(disconnected(reason).into()),
                (None, None) => Err(Unfinished::Later),
            }
        };
        self.hub().until(Condition::Standing(first), attempt).await.map(drop)
    }

    /// What the counters know it by. It changes with each reconnect.
    pub fn id(&self) -> ConnId {
        let first = self.shared.first;
        self.hub().lock().map_or(first, |mut core| core.state.inbound(first).current)
    }

    /// The other side, as it was at first. After a reconnect, [`status`](Self::status) has the new one.
    pub fn peer(&self) -> &Peer {
        self.shared.peer.get().expect("it is known before the connection is handed out")
    }

    /// The handle that it belongs to.
    pub fn handle(&self) -> &Handle {
        &self.shared.handle
    }

    /// Sends a copy of `body`, as soon as there is room. See [`Endpoint::send`] for what success
    /// means. There is no need to flush.
    ///
    /// # Errors
    ///
    /// [`Error::Closed`] while it is closing, [`Error::Disconnected`] afterwards, and
    /// [`Error::TooLarge`].
    pub async fn send(&self, body: &[u8]) -> Result<()> {
        self.insist(Size::of(body.len()), |endpoint, conn| endpoint.send(conn, body)).await
    }

    /// As [`send`](Self::send), behind a header of up to [`Endpoint::MAX_HEADER`] bytes, which the
    /// receiver reads with [`KeptMessage::header`].
    ///
    /// # Errors
    ///
    /// As [`send`](Self::send).
    pub async fn send_with_header(&self, header: &[u8], body: &[u8]) -> Result<()> {
        let send = |endpoint: &mut Endpoint, conn| endpoint.send_with_header(conn, header, body);
        self.insist(Size::of(body.len()), send).await
    }

    /// Sends a message that `encode` writes in place, as in [`Endpoint::send_with`]. It runs once, when
    /// there is room, and under the handle's lock, so it must not use the handle.
    ///
    /// # Errors
    ///
    /// As [`send`](Self::send).
    pub async fn send_with(
        &self,
        max_len: usize,
        mut encode: impl FnMut(&mut [u8]) -> usize,
    ) -> Result<()> {
        let send = |endpoint: &mut Endpoint, conn| endpoint.send_with(conn, max_len, &mut encode);
        self.insist(Size::of(max_len), send).await
    }

    /// As [`send`](Self::send), for a buffer from [`Handle::alloc`]. A large one is not copied.
    ///
    /// # Errors
    ///
    /// As [`send`](Self::send), and [`Error::ForeignBuffer`].
    pub async fn send_buf(&self, body: impl Payload) -> Result<()> {
        self.send_buf_with_header(&[], body).await
    }

    /// As [`send_buf`](Self::send_buf), behind a [header](Self::send_with_header).
    ///
    /// # Errors
    ///
    /// As [`send_buf`](Self::send_buf).
    pub async fn send_buf_with_header(&self, header: &[u8], body: impl Payload) -> Result<()> {
        let (size, mut body) = (Size::of_buffer(&body), Some(body));
        self.insist(size, |endpoint, conn| {
            hand_over(&mut body, |body| endpoint.send_buf_with_header(conn, header, body))
        })
        .await
    }

    /// The next message, or `None` after a graceful close.
    ///
    /// # Errors
    ///
    /// [`Error::Disconnected`] after any other close, once all that arrived has been taken.
    pub async fn recv(&self) -> Result<Option<KeptMessage>> {
        self.hub()
            .until(Condition::Message(self.shared.first), |core| self.shared.try_recv(core))
            .await
    }

    /// Closes gracefully, and waits until the peer has answered. What it sent meanwhile can still
    /// be received. The close goes on if the future is dropped.
    ///
    /// # Errors
    ///
    /// [`Error::Disconnected`] if it did not end gracefully.
    pub async fn close(&self) -> Result<()> {
        self.hub()
            .until(Condition::Standing(self.shared.first), |core| self.shared.try_close(core))
            .await
    }

    /// Closes at once, whatever is on its way.
    pub fn abort(&self) {
        let Ok(mut core) = self.hub().lock() else { return };
        let Ok((endpoint, state)) = core.parts() else { return };
        let inbound = state.inbound(self.shared.first);
        inbound.is_closing = true;
        inbound.legs.iter().for_each(|leg| endpoint.abort(leg.conn));
    }

    pub(super) fn hub(&self) -> &Hub {
        self.shared.handle.hub()
    }

    /// Repeats `action` until it is not refused for lack of room.
    pub(super) async fn insist<T>(
        &self,
        size: Size,
        mut action: impl FnMut(&mut Endpoint, ConnId) -> Result<T>,
    ) -> Result<T> {
        self.hub()
            .until(self.shared.room(Work::Send, size), |core| {
                self.shared.attempt(core, &mut action)
            })
            .await
    }
}

/// Gives `action` the buffer, and puts it back if it is refused.
pub(super) fn hand_over<B, T>(
    place: &mut Option<B>,
    action: impl FnOnce(B) -> Result<T, Refused<B>>,
) -> Result<T> {
    action(place.take().expect("a buffer is offered only until it is taken")).map_err(|refused| {
        *place = Some(refused.buf);
        refused.error
    })
}

impl Shared {
    /// The line for work that can go on any leg.
    pub(super) fn room(&self, work: Work, size: Size) -> Condition {
        Condition::Room(self.first, work, size)
    }

    /// Tries `action` on the leg that new work goes on, once that is open.
    pub(super) fn attempt<T>(
        &self,
        core: &mut Core,
        action: impl FnOnce(&mut Endpoint, ConnId) -> Result<T>,
    ) -> Result<T, Unfinished> {
        core.attempt_on_current_leg(self.first, |core, conn| action(core.endpoint()?, conn))
    }

    pub(super) fn try_recv(&self, core: &mut Core) -> Result<Option<KeptMessage>, Unfinished> {
        self.try_take(core, |inbound| inbound.messages.take().map(|(message, ())| message))
    }

    /// What `take` finds, or `None` after a graceful close.
    pub(super) fn try_take<T>(
        &self,
        core: &mut Core,
        take: impl FnOnce(&mut Inbound) -> Option<T>,
    ) -> Result<Option<T>, Unfinished> {
        let inbound = core.state.inbound(self.first);
        match (take(inbound), inbound.closed()) {
            (Some(item), _) => {
                self.note_taken(core, 1);
                Ok(Some(item))
            }
            (None, Some(reason)) if reason.is_graceful() => Ok(None),
            (None, Some(reason)) => Err(disconnected(reason).into()),
            (None, None) => Err(Unfinished::Later),
        }
    }

    pub(super) fn note_taken(&self, core: &mut Core, count: usize) {
        if core.state.inbound(self.first).note_taken(count)
            && let Ok((endpoint, state)) = core.parts()
        {
            state.inbound(self.first).resume(endpoint);
        }
    }

    pub(super) fn try_close(&self, core: &mut Core) -> Result<(), Unfinished> {
        let inbound = core.state.inbound(self.first);
        match inbound.closed() {
            Some(reason) if reason.is_graceful() => return Ok(()),
            Some(reason) => return Err(disconnected(reason).into()),
            None if !inbound.is_closing => self.begin_close(core),
            None => {}
        }
        Err(Unfinished::Later)
    }

    fn begin_close(&self, core: &mut Core) {
        if let Ok((endpoint, state)) = core.parts() {
            state.inbound(self.first).begin_close(endpoint);
        }
    }
}

impl Core {
    /// As [`Shared::attempt`], for the connection that goes by `first`.
    #[inline]
    pub(super) fn attempt_on_current_leg<T>(
        &mut self,
        first: ConnId,
        action: impl FnOnce(&mut Self, ConnId) -> Result<T>,
    ) -> Result<T, Unfinished> {
        let inbound = self.state.inbound(first);
        if inbound.is_between_legs() {
            return Err(Unfinished::Later);
        }
        let conn = inbound.current;
        action(self, conn).map_err(|error| self.state.inbound(first).unfinished(error))
    }
}

impl Drop for Shared {
    fn drop(&mut self) {
        let Ok(mut core) = self.handle.hub().lock() else { return };
        self.begin_close(&mut core);
        if core.state.inbound(self.first).closed().is_none() {
            core.state.change_status(self.first, Status::Closed { reason: CloseReason::Local });
        }
        core.state.inbound.remove(&self.first);
        // The process may exit before the driver's next turn.
        let _ = core.endpoint().map(Endpoint::flush);
    }
}

impl Clone for Connection {
    fn clone(&self) -> Self {
        Self::from_shared(self.shared.clone())
    }
}

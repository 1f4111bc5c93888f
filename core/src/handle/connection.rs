//! A connection's life, and its messages.

use std::sync::{Arc, OnceLock};

use super::Handle;
use super::hub::{Core, Hub};
use super::lines::{Condition, Size, Work};
use super::state::{Inbound, MOST_UNREAD};
use super::waiter::Unfinished;
use crate::{CloseReason, ConnId, Endpoint, Error, KeptMessage, Payload, Peer, Refused, Result};

/// A connection of a [`Handle`]. Clones share it, and dropping the last closes it gracefully.
///
/// With 256 messages, calls and windows unread, it takes nothing more in until half of them have
/// been taken. That holds back the peer, and also the responses behind them. Fewer hold the
/// peer back by their size, but move to the heap if this side waits for something else meanwhile.
#[derive(derive_more::Debug)]
#[debug("Connection({:?})", self.id())]
pub struct Connection {
    pub(super) shared: Arc<Shared>,
    #[cfg(feature = "tokio")]
    pub(super) polled: super::tokio::Polled,
}

pub(super) struct Shared {
    handle: Handle,
    pub(super) id: ConnId,
    peer: OnceLock<Peer>,
}

fn disconnected(reason: &CloseReason) -> Error {
    Error::Disconnected(Box::new(reason.clone()))
}

impl Connection {
    pub(super) fn open(
        handle: &Handle,
        peer: Option<Peer>,
        begin: impl FnOnce(&mut Endpoint) -> Result<ConnId>,
    ) -> Result<Self> {
        let mut core = handle.hub().lock()?;
        let id = begin(core.endpoint()?)?;
        core.state.inbound.insert(id, Inbound::default());
        let peer = peer.map_or_else(OnceLock::new, OnceLock::from);
        Ok(Self::from_shared(Arc::new(Shared { handle: handle.clone(), id, peer })))
    }

    fn from_shared(shared: Arc<Shared>) -> Self {
        Self {
            #[cfg(feature = "tokio")]
            polled: super::tokio::Polled::new(shared.handle.hub()),
            shared,
        }
    }

    pub(super) async fn opened(&self) -> Result<()> {
        let id = self.id();
        let attempt = |core: &mut Core| match core.state.inbound(id) {
            Inbound { peer: Some(peer), .. } => {
                self.shared.peer.get_or_init(|| peer.clone());
                Ok(())
            }
            Inbound { closed: Some(reason), .. } => Err(disconnected(reason).into()),
            _ => Err(Unfinished::Later),
        };
        self.hub().until(Condition::Standing(id), attempt).await
    }

    /// What the counters know it by.
    pub fn id(&self) -> ConnId {
        self.shared.id
    }

    /// The other side.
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

    /// As [`send`](Self::send), for a buffer from [`Handle::alloc`]. A large one is not copied.
    ///
    /// # Errors
    ///
    /// As [`send`](Self::send), and [`Error::ForeignBuffer`].
    pub async fn send_buf(&self, body: impl Payload) -> Result<()> {
        let (size, mut body) = (Size::of_buffer(&body), Some(body));
        self.insist(size, |endpoint, conn| {
            hand_over(&mut body, |body| endpoint.send_buf(conn, body))
        })
        .await
    }

    /// The next message, or `None` after a graceful close.
    ///
    /// # Errors
    ///
    /// [`Error::Disconnected`] after any other close, once all that arrived has been taken.
    pub async fn recv(&self) -> Result<Option<KeptMessage>> {
        self.hub().until(Condition::Message(self.id()), |core| self.shared.try_recv(core)).await
    }

    /// Waits until the peer [drains](crate::Event::Draining), or the connection has ended. Make new
    /// calls on a new connection from then on, and drop this one when its own have been answered.
    ///
    /// # Errors
    ///
    /// [`Error::Disconnected`] if it ended without a drain.
    pub async fn draining(&self) -> Result<()> {
        let id = self.id();
        let attempt = |core: &mut Core| match core.state.inbound(id) {
            Inbound { is_peer_draining: true, .. } => Ok(()),
            Inbound { closed: Some(reason), .. } => Err(disconnected(reason).into()),
            _ => Err(Unfinished::Later),
        };
        self.hub().until(Condition::Draining(id), attempt).await
    }

    /// Closes gracefully, and waits until the peer has answered. What it sent meanwhile can still
    /// be received. The close goes on if the future is dropped.
    ///
    /// # Errors
    ///
    /// [`Error::Disconnected`] if it did not end gracefully.
    pub async fn close(&self) -> Result<()> {
        self.hub().until(Condition::Standing(self.id()), |core| self.shared.try_close(core)).await
    }

    /// Closes at once, whatever is on its way.
    pub fn abort(&self) {
        let _ = self.hub().with_endpoint(|endpoint| endpoint.abort(self.id()));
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
    pub(super) fn room(&self, work: Work, size: Size) -> Condition {
        Condition::Room(self.id, work, size)
    }

    pub(super) fn attempt<T>(
        &self,
        core: &mut Core,
        action: impl FnOnce(&mut Endpoint, ConnId) -> Result<T>,
    ) -> Result<T, Unfinished> {
        action(core.endpoint()?, self.id).map_err(|error| core.state.unfinished(self.id, error))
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
        let inbound = core.state.inbound(self.id);
        match (take(inbound), &inbound.closed) {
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
        let inbound = core.state.inbound(self.id);
        inbound.unread -= count;
        if inbound.unread <= MOST_UNREAD / 2 && std::mem::take(&mut inbound.is_paused) {
            let _ = core.endpoint().map(|endpoint| endpoint.resume(self.id));
        }
    }

    pub(super) fn try_close(&self, core: &mut Core) -> Result<(), Unfinished> {
        let inbound = core.state.inbound(self.id);
        match &inbound.closed {
            Some(reason) if reason.is_graceful() => return Ok(()),
            Some(reason) => return Err(disconnected(reason).into()),
            None if !std::mem::replace(&mut inbound.is_closing, true) => self.begin_close(core),
            None => {}
        }
        Err(Unfinished::Later)
    }

    fn begin_close(&self, core: &mut Core) {
        if let Ok(endpoint) = core.endpoint() {
            endpoint.resume(self.id);
            endpoint.close(self.id);
        }
    }
}

impl Drop for Shared {
    fn drop(&mut self) {
        let Ok(mut core) = self.handle.hub().lock() else { return };
        core.state.inbound.remove(&self.id);
        self.begin_close(&mut core);
    }
}

impl Clone for Connection {
    fn clone(&self) -> Self {
        Self::from_shared(self.shared.clone())
    }
}

//! Driving a hub from a Tokio task, and the traits of its ecosystem.

use std::os::fd::OwnedFd;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, ready};

use bytes::Bytes;
use futures_core::Stream;
use futures_sink::Sink;
use tokio::io::Interest;
use tokio::io::unix::AsyncFd;

use super::hub::{Core, Hub};
use super::items::Lane;
use super::lines::{Condition, Size, Work};
use super::waiter::{Unfinished, Waiter};
use super::{Call, CallStream, Connection, Handle, Owner, Subscription, Update};
use crate::{Config, Endpoint, Error, Idle, KeptMessage, Result, StreamEnd};

/// Polls of a busy endpoint before other tasks get their turn.
const TURNS: usize = 8;

struct Driver {
    descriptor: AsyncFd<Arc<OwnedFd>>,
    hub: Arc<Hub>,
}

impl Future for Driver {
    type Output = ();

    fn poll(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<()> {
        // Cleared before the endpoint is looked at, so that what comes meanwhile is a new edge.
        while let Poll::Ready(readiness) = self.descriptor.poll_read_ready(cx) {
            let Ok(mut readiness) = readiness else { return Poll::Ready(()) };
            readiness.clear_ready();
        }
        let Ok(mut core) = self.hub.lock_as_driver() else { return Poll::Ready(()) };
        if core.is_stopping {
            drop(core);
            let endpoint = self.hub.retire();
            // Closing blocks for as long as a peer is owed something.
            tokio::task::spawn_blocking(move || drop(endpoint));
            return Poll::Ready(());
        }
        core.driver.clone_from(cx.waker());
        for _ in 0..TURNS {
            core.turn();
            if core.prepare_sleep() {
                return Poll::Pending;
            }
        }
        drop(core);
        cx.waker().wake_by_ref();
        Poll::Pending
    }
}

impl Drop for Driver {
    /// The runtime may be shutting down.
    fn drop(&mut self) {
        self.hub.end();
    }
}

impl Handle {
    /// Runs an endpoint as a task of the current Tokio runtime. It sleeps on the endpoint's
    /// descriptor and needs no core of its own, so the `[workers]` settings do not apply.
    ///
    /// This faults the pool in, which blocks for some milliseconds.
    ///
    /// # Errors
    ///
    /// As [`Endpoint::new`], and outside a runtime.
    ///
    /// # Panics
    ///
    /// If the runtime was built without I/O.
    pub fn on_tokio(config: &Config) -> Result<Self> {
        let runtime = tokio::runtime::Handle::try_current().map_err(|cause| {
            Error::Invalid(format!("Handle::on_tokio needs a runtime: {cause}"))
        })?;
        let endpoint = Endpoint::new(&config.to_builder().idle(Idle::Sleep).build()?)?;
        let (backing, hub) = (endpoint.backing(), Hub::new(endpoint));
        // Its successor is unsafe and new, and an `OwnedFd` keeps the promise that it asks for.
        #[allow(deprecated)]
        let descriptor =
            AsyncFd::with_interest(hub.endpoint.local.epoll.clone(), Interest::READABLE)
                .map_err(|cause| Error::os("register with Tokio", cause))?;
        runtime.spawn(Driver { descriptor, hub: hub.clone() });
        Ok(Self(Arc::new(Owner { hub, backing, worker: None })))
    }
}

impl From<KeptMessage> for Bytes {
    /// With no copy. The message is kept until the last clone or slice is dropped.
    fn from(message: KeptMessage) -> Self {
        Self::from_owner(message)
    }
}

/// What one clone of a connection has for being a stream and a sink.
pub(super) struct Polled {
    receiving: Waiter<Arc<Hub>>,
    sending: Waiter<Arc<Hub>>,
    unsent: Option<Bytes>,
    has_ended: bool,
}

impl Polled {
    pub(super) fn new(hub: &Arc<Hub>) -> Self {
        let (receiving, sending) = (Waiter::new(hub.clone(), None), Waiter::new(hub.clone(), None));
        Self { receiving, sending, unsent: None, has_ended: false }
    }

    /// A stream ends with its first error.
    fn poll_next<T>(
        &mut self,
        cx: &Context<'_>,
        condition: Condition,
        attempt: impl FnOnce(&mut Core) -> Result<Option<T>, Unfinished>,
    ) -> Poll<Option<Result<T>>> {
        if self.has_ended {
            return Poll::Ready(None);
        }
        let next = ready!(self.receiving.poll(cx, condition, |core, _| attempt(core))).transpose();
        self.has_ended = !matches!(next, Some(Ok(_)));
        Poll::Ready(next)
    }
}

/// Its messages, as from [`Connection::recv`]. It ends at the close, after an error if that was not
/// graceful.
impl Stream for Connection {
    type Item = Result<KeptMessage>;

    fn poll_next(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Option<Self::Item>> {
        let Self { shared, polled } = &mut *self;
        polled.poll_next(cx, Condition::Message(shared.first), |core| shared.try_recv(core))
    }
}

/// Each item is one message, as in [`Connection::send`].
impl Sink<Bytes> for Connection {
    type Error = Error;

    fn poll_ready(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Result<()>> {
        self.poll_flush(cx)
    }

    fn start_send(mut self: Pin<&mut Self>, message: Bytes) -> Result<()> {
        assert!(self.polled.unsent.replace(message).is_none(), "poll_ready comes first");
        Ok(())
    }

    fn poll_flush(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Result<()>> {
        let Self { shared, polled } = &mut *self;
        let Some(message) = &polled.unsent else { return Poll::Ready(Ok(())) };
        let sent =
            polled.sending.poll(cx, shared.room(Work::Send, Size::of(message.len())), |core, _| {
                shared.attempt(core, |endpoint, conn| endpoint.send(conn, message))
            });
        polled.unsent.take_if(|_| sent.is_ready());
        sent
    }

    fn poll_close(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Result<()>> {
        ready!(self.as_mut().poll_flush(cx))?;
        let Self { shared, polled } = &mut *self;
        polled.sending.poll(cx, Condition::Standing(shared.first), |core, _| shared.try_close(core))
    }
}

/// Its updates, as from [`Subscription::recv`].
impl Stream for Subscription {
    type Item = Result<Update>;

    fn poll_next(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Option<Self::Item>> {
        let Self { connection, id } = &mut *self;
        let Connection { shared, polled } = connection;
        polled.poll_next(cx, Condition::Update(*id), |core| shared.try_update(core, *id))
    }
}

/// The items that come on a streamed call, as a [`Stream`]. It ends after the last, and after an error if
/// the call has failed, has been cut short or has been dropped.
#[derive(Debug)]
pub struct Items {
    connection: Connection,
    end: StreamEnd,
}

impl CallStream {
    /// Its server's items, as from [`recv`](Self::recv). An error is an [`Error::Call`].
    pub fn items(&self) -> Items {
        self.lane().into()
    }
}

impl Call {
    /// Its caller's items, as from [`recv`](Self::recv).
    pub fn items(&self) -> Items {
        self.lane().into()
    }
}

impl From<Lane<'_>> for Items {
    fn from(Lane { connection, end }: Lane<'_>) -> Self {
        Self { connection: connection.clone(), end }
    }
}

impl Stream for Items {
    type Item = Result<KeptMessage>;

    fn poll_next(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Option<Self::Item>> {
        let Self { connection: Connection { shared, polled }, end } = &mut *self;
        polled.poll_next(cx, Condition::Item((*end).into()), |core| shared.try_item(core, *end))
    }
}

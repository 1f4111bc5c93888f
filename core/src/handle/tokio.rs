//! The traits of Tokio's ecosystem.

use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, ready};

use bytes::Bytes;
use futures_core::Stream;
use futures_sink::Sink;

use super::connection::Shared;
use super::hub::{Core, Hub};
use super::items::CallEnd;
use super::lines::{Condition, Size, Work};
use super::waiter::{Unfinished, Waiter};
use super::{Call, CallStream, Connection, Subscription, Update};
use crate::{Error, KeptMessage, Result, StreamEnd};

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

impl Connection {
    fn polled(&mut self) -> (&Shared, &mut Polled) {
        let Self { shared, polled } = self;
        (shared, polled.get_or_insert_with(|| Box::new(Polled::new(shared.handle.hub()))))
    }
}

impl Polled {
    fn new(hub: &Arc<Hub>) -> Self {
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
        let (shared, polled) = self.polled();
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
        assert!(self.polled().1.unsent.replace(message).is_none(), "poll_ready comes first");
        Ok(())
    }

    fn poll_flush(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Result<()>> {
        let (shared, polled) = self.polled();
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
        let (shared, polled) = self.polled();
        polled.sending.poll(cx, Condition::Standing(shared.first), |core, _| shared.try_close(core))
    }
}

/// Its updates, as from [`Subscription::recv`].
impl Stream for Subscription {
    type Item = Result<Update>;

    fn poll_next(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Option<Self::Item>> {
        let Self { connection, id } = &mut *self;
        let (shared, polled) = connection.polled();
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
        self.call_end().into()
    }
}

impl Call {
    /// Its caller's items, as from [`recv`](Self::recv).
    pub fn items(&self) -> Items {
        self.call_end().into()
    }
}

impl From<CallEnd<'_>> for Items {
    fn from(CallEnd { connection, end }: CallEnd<'_>) -> Self {
        Self { connection: connection.clone(), end }
    }
}

impl Stream for Items {
    type Item = Result<KeptMessage>;

    fn poll_next(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Option<Self::Item>> {
        let Self { connection, end } = &mut *self;
        let (shared, polled) = connection.polled();
        polled.poll_next(cx, Condition::Item((*end).into()), |core| shared.try_item(core, *end))
    }
}

//! Streamed calls, as their callers and their servers see them.

use std::time::Duration;

use super::calls::cause_of;
use super::connection::hand_over;
use super::hub::Core;
use super::items::CallEnd;
use super::lines::{Condition, Size};
use super::waiter::Unfinished;
use super::{Call, Connection};
use crate::connection::Encoded;
use crate::{CallError, CallId, ConnId, Endpoint, Error, KeptMessage, Payload, Result};

/// A streamed call of this side's, from [`Connection::stream`]. Dropping it cancels the call.
///
/// One task can send while another receives. Its items hold up nothing else on the connection while they
/// are unread. It stays with the server that it began with, and ends when that connection does.
#[derive(Debug)]
pub struct CallStream {
    connection: Connection,
    call: CallId,
}

impl Connection {
    /// Makes a streamed call: a request, then items in either direction or both, and then the server's
    /// answer as its status. The server gets a [`Call`].
    ///
    /// This waits only until the request has been taken, for room or for a server to reconnect to.
    /// `timeout` is for the whole call, and `Duration::MAX` means none.
    ///
    /// # Errors
    ///
    /// [`CallError::NeverSent`], also if the peer has only wire version 1.
    pub async fn stream(
        &self,
        method: u32,
        request: &[u8],
        timeout: Duration,
    ) -> Result<CallStream, CallError> {
        self.begin_stream(Size::of(request.len()), timeout, |endpoint, conn, left, token| {
            endpoint.stream(conn, method, request, left, token)
        })
        .await
    }

    /// As [`stream`](Self::stream), with a request that is written in place, as in
    /// [`send_with`](Self::send_with).
    ///
    /// # Errors
    ///
    /// As [`stream`](Self::stream).
    pub async fn stream_with(
        &self,
        method: u32,
        max_len: usize,
        mut encode: impl FnMut(&mut [u8]) -> usize,
        timeout: Duration,
    ) -> Result<CallStream, CallError> {
        self.begin_stream(Size::of(max_len), timeout, |endpoint, conn, left, token| {
            let request = (conn, method, Encoded(max_len, &mut encode));
            Ok(endpoint.calls.stream(&mut endpoint.connections, request, left, token)?)
        })
        .await
    }

    pub(super) async fn begin_stream(
        &self,
        size: Size,
        timeout: Duration,
        mut send: impl FnMut(&mut Endpoint, ConnId, Duration, u64) -> Result<CallId>,
    ) -> Result<CallStream, CallError> {
        let begin = |core: &mut Core, conn, left| {
            let (endpoint, state) = core.parts()?;
            let call = send(endpoint, conn, left, state.next_serial())?;
            state.inbound(self.shared.first).open_stream(endpoint, call.into());
            Ok(call)
        };
        let call = self.begin_call(size, timeout, begin).await?;
        Ok(CallStream { connection: self.clone(), call })
    }
}

impl CallStream {
    /// Sends a copy of `item`, as soon as there is credit and room.
    ///
    /// # Errors
    ///
    /// [`Error::Call`] if the call has failed, [`Error::StreamEnded`] if it has its response or is
    /// [finished](Self::finish), and otherwise as [`Connection::send`].
    pub async fn send(&self, item: &[u8]) -> Result<()> {
        self.call_end().send(|endpoint, end| endpoint.send_item(end, item)).await
    }

    /// As [`send`](Self::send), with an item that is written in place, as in [`Connection::send_with`].
    ///
    /// # Errors
    ///
    /// As [`send`](Self::send).
    pub async fn send_with(
        &self,
        max_len: usize,
        mut encode: impl FnMut(&mut [u8]) -> usize,
    ) -> Result<()> {
        self.call_end()
            .send(|endpoint, end| endpoint.send_item_with(end, max_len, &mut encode))
            .await
    }

    /// As [`send`](Self::send), with an item that is handed over, as in [`Connection::send_buf`].
    ///
    /// # Errors
    ///
    /// As [`send`](Self::send) and [`Connection::send_buf`].
    pub async fn send_buf(&self, item: impl Payload) -> Result<()> {
        self.call_end().send_buf(item).await
    }

    /// Says that the last item has been sent, so the server's [`recv`](Call::recv) gives `None`. The
    /// server can go on sending.
    pub fn finish(&self) {
        let Ok(mut core) = self.connection.hub().lock() else { return };
        let _ = core.endpoint().map(|endpoint| endpoint.finish(self.call));
        core.state.lines.wake_first(Condition::ItemRoom(self.call_end().end.into()));
    }

    /// The server's next item, or `None` once it has responded.
    ///
    /// # Errors
    ///
    /// Why the call has no response, once all the items that arrived have been taken.
    pub async fn recv(&self) -> Result<Option<KeptMessage>, CallError> {
        self.call_end().recv().await.map_err(call_error)
    }

    /// Waits for the call's status, and takes the response out, which leaves an empty one.
    ///
    /// It neither finishes nor reads, so a server that waits for either does not get to respond.
    ///
    /// # Errors
    ///
    /// As [`Connection::call`].
    pub async fn response(&self) -> Result<KeptMessage, CallError> {
        let (first, end) = (self.connection.shared.first, self.call_end().end);
        let attempt = |core: &mut Core| {
            let inbox = core.state.inbound(first).streams.get_mut(&end);
            let inbox = inbox.expect("it lasts as long as its call");
            inbox.ending.clone().ok_or(Unfinished::Later)??;
            Ok(inbox
                .response
                .take()
                .map_or_else(|| KeptMessage::empty(end.conn()), |taken| taken.0))
        };
        self.connection
            .hub()
            .until(Condition::Status(end.into()), attempt)
            .await
            .map_err(call_error)
    }

    pub(super) fn call_end(&self) -> CallEnd<'_> {
        CallEnd { connection: &self.connection, end: self.call.into() }
    }
}

impl Drop for CallStream {
    fn drop(&mut self) {
        self.connection.forget_stream(self.call.into());
    }
}

/// For a call whose request has been sent.
pub(super) fn call_error(error: Error) -> CallError {
    match error {
        Error::Call(error) => *error,
        other => CallError::OutcomeUnknown(cause_of(other)),
    }
}

impl Call {
    /// Whether the caller made it with [`Connection::stream`].
    pub fn is_streamed(&self) -> bool {
        self.served.owed.responder.is_streamed()
    }

    /// The caller's next item, or `None` once it has [finished](CallStream::finish). A plain call has none.
    ///
    /// # Errors
    ///
    /// If the call ends unfinished, once all the items that arrived have been taken:
    /// [`Error::Disconnected`] after its connection's close, and otherwise [`Error::StreamEnded`].
    pub async fn recv(&self) -> Result<Option<KeptMessage>> {
        self.call_end().recv().await
    }

    /// Sends the caller a copy of `item`, as soon as there is credit and room. End the stream with
    /// [`respond`](Self::respond) or [`fail`](Self::fail).
    ///
    /// # Errors
    ///
    /// [`Error::StreamEnded`] once it has been answered or its caller has given up, [`Error::Invalid`] for
    /// a plain call, and otherwise as [`Connection::send`].
    pub async fn send(&self, item: &[u8]) -> Result<()> {
        self.call_end().send(|endpoint, end| endpoint.send_item(end, item)).await
    }

    /// As [`send`](Self::send), with an item that is written in place, as in [`Connection::send_with`].
    ///
    /// # Errors
    ///
    /// As [`send`](Self::send).
    pub async fn send_with(
        &self,
        max_len: usize,
        mut encode: impl FnMut(&mut [u8]) -> usize,
    ) -> Result<()> {
        self.call_end()
            .send(|endpoint, end| endpoint.send_item_with(end, max_len, &mut encode))
            .await
    }

    /// As [`send`](Self::send), with an item that is handed over, as in [`Connection::send_buf`].
    ///
    /// # Errors
    ///
    /// As [`send`](Self::send) and [`Connection::send_buf`].
    pub async fn send_buf(&self, item: impl Payload) -> Result<()> {
        self.call_end().send_buf(item).await
    }

    pub(super) fn call_end(&self) -> CallEnd<'_> {
        CallEnd { connection: &self.served.owed.connection, end: self.served.owed.responder.into() }
    }
}

impl CallEnd<'_> {
    async fn send_buf(self, item: impl Payload) -> Result<()> {
        let mut item = Some(item);
        self.send(|endpoint, end| hand_over(&mut item, |item| endpoint.send_item_buf(end, item)))
            .await
    }
}

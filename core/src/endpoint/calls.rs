//! Making and answering calls.

use std::time::{Duration, Instant};

use super::Endpoint;
#[cfg(doc)]
use crate::Event;
use crate::connection::{Encoded, WhenFull};
use crate::{CallId, Cause, ConnId, Payload, Refused, Responder, Result};

impl Endpoint {
    /// Sends a request, which the peer gets as [`Event::Call`], in order with messages. It ends in
    /// exactly one [`Event::Response`] with `token`: by the response, by `timeout`, by
    /// [`cancel`](Self::cancel), or by the connection's close. The time counts from the next poll.
    ///
    /// # Errors
    ///
    /// As [`send`](Self::send), and [`Error::Full`](crate::Error::Full) with `connection.calls` open. Nothing was sent
    /// then, and no event follows for the call.
    #[inline(always)]
    pub fn call(
        &mut self,
        conn: ConnId,
        method: u32,
        body: &[u8],
        timeout: Duration,
        token: u64,
    ) -> Result<CallId> {
        Ok(self.calls.call(&mut self.connections, (conn, method, body), timeout, token)?)
    }

    /// As [`call`](Self::call), with a request that is written in place, as in
    /// [`send_with`](Self::send_with).
    ///
    /// # Errors
    ///
    /// As [`call`](Self::call).
    #[inline(always)]
    pub fn call_with(
        &mut self,
        conn: ConnId,
        method: u32,
        max_len: usize,
        encode: impl FnOnce(&mut [u8]) -> usize,
        timeout: Duration,
        token: u64,
    ) -> Result<CallId> {
        let request = (conn, method, Encoded(max_len, encode));
        Ok(self.calls.call(&mut self.connections, request, timeout, token)?)
    }

    /// As [`call`](Self::call), with a request that is handed over, as in
    /// [`send_buf`](Self::send_buf).
    ///
    /// # Errors
    ///
    /// As [`call`](Self::call) and [`send_buf`](Self::send_buf).
    pub fn call_buf<B: Payload>(
        &mut self,
        conn: ConnId,
        method: u32,
        body: B,
        timeout: Duration,
        token: u64,
    ) -> Result<CallId, Refused<B>> {
        let request = (conn, method, body);
        self.calls.call(&mut self.connections, request, timeout, token)
    }

    /// Ends a call, whose [`Event::Response`] the next poll brings, and says whether it was still
    /// open. The server is told, after what was sent before.
    pub fn cancel(&mut self, call: CallId) -> bool {
        !self.connections.origin.is_inherited()
            && self.calls.give_up(&mut self.connections, call, Cause::Cancelled)
    }

    /// When the caller of the current [`Event::Call`] gives up at the latest, by this side's clock: the
    /// time that it had left as it sent the call, counted from when this side first saw it.
    ///
    /// Ask in the call's event, and keep the answer. It is `None` later, but for a streamed call, and if
    /// the caller waits for ever or has only wire version 1.
    pub fn deadline(&mut self, call: Responder) -> Option<Instant> {
        self.calls.prospects(&self.connections, call).deadline
    }

    /// Whether nobody waits for the answer to the current [`Event::Call`] any more: its
    /// [deadline](Self::deadline) has passed, its connection is closing, or its cancel has arrived behind it.
    /// So a server that was stalled can skip the calls that it finds.
    ///
    /// `false` proves nothing, since a cancel may be on its way. For a plain call that you have put off,
    /// go by its deadline and by [`Event::Cancelled`].
    pub fn is_expired(&mut self, call: Responder) -> bool {
        self.calls.prospects(&self.connections, call).expiry.is_some()
    }

    /// Answers a call with a copy of `body`.
    ///
    /// If the connection has no room, the response waits in the pool. While more wait there than the
    /// connection's allowance, the peer's further calls are held back.
    ///
    /// # Errors
    ///
    /// [`Error::Closed`](crate::Error::Closed), [`Error::TooLarge`](crate::Error::TooLarge), and
    /// [`Error::PoolEmpty`](crate::Error::PoolEmpty) if the connection gets no more of the pool now.
    /// Then respond again after [`Event::PoolReady`], or [`fail`](Self::fail) the call, which always works.
    #[inline(always)]
    pub fn respond(&mut self, to: Responder, body: &[u8]) -> Result<()> {
        Ok(self.calls.respond(&mut self.connections, to, body, WhenFull::Queue)?)
    }

    /// As [`respond`](Self::respond), with a response that is written in place, as in
    /// [`send_with`](Self::send_with).
    ///
    /// # Errors
    ///
    /// As [`respond`](Self::respond).
    #[inline(always)]
    pub fn respond_with(
        &mut self,
        to: Responder,
        max_len: usize,
        encode: impl FnOnce(&mut [u8]) -> usize,
    ) -> Result<()> {
        Ok(self.calls.respond(
            &mut self.connections,
            to,
            Encoded(max_len, encode),
            WhenFull::Queue,
        )?)
    }

    /// As [`respond`](Self::respond), with a response that is handed over, as in
    /// [`send_buf`](Self::send_buf).
    ///
    /// # Errors
    ///
    /// As [`respond`](Self::respond), and [`Error::ForeignBuffer`](crate::Error::ForeignBuffer).
    pub fn respond_buf<B: Payload>(&mut self, to: Responder, body: B) -> Result<(), Refused<B>> {
        self.calls.respond(&mut self.connections, to, body, WhenFull::Queue)
    }

    /// Answers a call with [`CallError::Failed`](crate::CallError::Failed). The text is cut at
    /// 1 KiB, and left out if the pool has no room for it.
    ///
    /// # Errors
    ///
    /// [`Error::Closed`](crate::Error::Closed).
    pub fn fail(&mut self, to: Responder, code: u32, text: &str) -> Result<()> {
        self.calls.fail(&mut self.connections, to, code, text)
    }
}

//! The server's side of a call. It keeps no state: a responder is all that the answer needs.

use super::{CallId, MAX_TEXT};
use crate::endpoint::send::copy_of;
use crate::endpoint::tagged::{Tag, kind};
use crate::{ConnId, Endpoint, Event, Message, Payload, Refused, Result};

/// Names a peer's call, so that it can be answered at any time and in any order. The caller takes
/// the first answer and ignores any other. With none, it waits until its deadline.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Responder(CallId);

impl Responder {
    /// The connection that the call came on.
    #[inline]
    pub fn conn(self) -> ConnId {
        self.0.conn
    }
}

impl Endpoint {
    /// Answers a call with a copy of `body`.
    ///
    /// It is never refused for lack of room on the connection: the response then waits in the
    /// pool. A peer with more than `connection.loan_bytes` waiting is not read from meanwhile,
    /// unless this side has a call open on the connection, or has ever given one up or subscribed there.
    ///
    /// # Errors
    ///
    /// [`Error::Closed`](crate::Error::Closed), [`Error::TooLarge`](crate::Error::TooLarge) and
    /// [`Error::PoolEmpty`](crate::Error::PoolEmpty).
    #[inline(always)]
    pub fn respond(&mut self, to: Responder, body: &[u8]) -> Result<()> {
        self.respond_with(to, body.len(), copy_of(body))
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
        self.post_with(to.conn(), to.0.tag(kind::RESPONSE, 0), max_len, encode)
    }

    /// As [`respond`](Self::respond), with a response that is handed over, as in
    /// [`send_buf`](Self::send_buf).
    ///
    /// # Errors
    ///
    /// As [`respond`](Self::respond), and [`Error::ForeignBuffer`](crate::Error::ForeignBuffer).
    pub fn respond_buf<B: Payload>(&mut self, to: Responder, body: B) -> Result<(), Refused<B>> {
        self.post_buf(to.conn(), to.0.tag(kind::RESPONSE, 0), body)
    }

    /// Answers a call with [`CallError::Failed`](crate::CallError::Failed). The text is cut at
    /// 1 KiB, and left out if the pool has no room for it.
    ///
    /// # Errors
    ///
    /// [`Error::Closed`](crate::Error::Closed).
    pub fn fail(&mut self, to: Responder, code: u32, text: &str) -> Result<()> {
        let (index, tag) = (self.usable(to.conn())?, to.0.tag(kind::FAILURE, code));
        let text = &text.as_bytes()[..text.len().min(MAX_TEXT)];
        if self.post_with(to.conn(), tag, text.len(), copy_of(text)).is_err() {
            self.post(index, tag, None);
        }
        Ok(())
    }

    #[inline(always)]
    pub(in crate::endpoint) fn on_call(tag: Tag, body: Message<'_>) -> Event<'_> {
        let responder = Responder(CallId::from_tag(body.conn(), tag));
        Event::Call { responder, method: tag.number, body }
    }

    pub(in crate::endpoint) fn on_cancel(tag: Tag, conn: ConnId) -> Event<'static> {
        Event::Cancelled { responder: Responder(CallId::from_tag(conn, tag)) }
    }
}

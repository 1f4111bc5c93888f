//! Relaying calls, and leaving an upstream that drains.

use super::Endpoint;
#[cfg(doc)]
use crate::{CallError, Event};
use crate::{ConnId, Message, Responder};

impl Endpoint {
    /// Passes the call of this [`Event::Call`] on to `upstream`, under any method, and its answer back.
    /// The time that it has left and its cancellation go with it, and so do a streamed call's items, both
    /// ways. It ends in exactly one [`Event::Relayed`] with `token`, and has no other event.
    ///
    /// While the upstream is full, opening or reconnecting, the call waits on its caller's account, which
    /// holds the caller back. It does so until its deadline, and for at most `timeouts.operation`.
    /// Calls reach one upstream in the order in which they were relayed.
    ///
    /// The caller gets the upstream's own response or failure. Otherwise the code is
    /// [`CallError::NOT_RELAYED`] or [`CallError::IN_DOUBT`].
    ///
    /// # Panics
    ///
    /// As [`keep`](Self::keep).
    pub fn relay(
        &mut self,
        responder: Responder,
        method: u32,
        body: Message<'_>,
        upstream: ConnId,
        token: u64,
    ) {
        self.calls.relay(&mut self.connections, (responder, method, body), upstream, token);
    }

    /// Closes a connection once this side's calls on it have ended, which is how to answer
    /// [`Event::Draining`].
    ///
    /// Under [`reconnect`](crate::ConnectOptions::reconnect) its successor is begun at once, and returned.
    /// Make new calls on that. It also takes the relayed calls that were waiting, and the old one's
    /// `Closed` event names no successor.
    pub fn leave(&mut self, conn: ConnId) -> Option<ConnId> {
        self.calls.leave(&mut self.connections, conn)
    }
}

//! Sending messages, and holding received ones.

use super::Endpoint;
#[cfg(doc)]
use crate::Error;
use crate::connection::{Encoded, WhenFull};
use crate::wire::frame::MAX_HEADER;
use crate::{ConnId, KeptMessage, Message, Payload, Refused, Result};

impl Endpoint {
    /// The longest header that can go before a message or with a window.
    pub const MAX_HEADER: usize = MAX_HEADER;

    /// Sends a copy of `body`. It is copied once: into the ring or the packet if it is small, and
    /// into the pool otherwise.
    ///
    /// Success means that the message will arrive, whole, once and in order, or else the connection
    /// will close with a reason. On an idle connection it leaves at once. Behind another it may
    /// wait for the next [`poll`](Self::poll), [`flush`](Self::flush), sleep or close. Over TCP,
    /// a [`Runtime`](crate::Runtime) whose every turn sends lets those turns share a packet.
    ///
    /// # Errors
    ///
    /// [`Error::Full`] if there is no room now, [`Error::Closed`] and [`Error::TooLarge`].
    #[inline(always)]
    pub fn send(&mut self, conn: ConnId, body: &[u8]) -> Result<()> {
        Ok(self.connections.send(conn, &[][..], body, WhenFull::Refuse)?)
    }

    /// As [`send`](Self::send), behind a header of up to [`MAX_HEADER`](Self::MAX_HEADER) bytes.
    ///
    /// # Errors
    ///
    /// As [`send`](Self::send).
    #[inline(always)]
    pub fn send_with_header(&mut self, conn: ConnId, header: &[u8], body: &[u8]) -> Result<()> {
        Ok(self.connections.send(conn, header, body, WhenFull::Refuse)?)
    }

    /// Sends a message that `encode` writes in place. It is given `max_len` bytes with stale
    /// contents, aligned to 8, and returns how many of them to send. It runs only if there is room.
    ///
    /// # Errors
    ///
    /// As [`send`](Self::send).
    ///
    /// # Panics
    ///
    /// If `encode` returns more than `max_len`.
    #[inline(always)]
    pub fn send_with(
        &mut self,
        conn: ConnId,
        max_len: usize,
        encode: impl FnOnce(&mut [u8]) -> usize,
    ) -> Result<()> {
        Ok(self.connections.send(conn, &[][..], Encoded(max_len, encode), WhenFull::Refuse)?)
    }

    /// Sends a buffer from this endpoint's pool. A large one is never copied by a CPU, and returns
    /// to the pool when the peer has finished with it. It also [forwards](Payload) a received message.
    ///
    /// # Errors
    ///
    /// As [`send`](Self::send), and [`Error::ForeignBuffer`]. The buffer comes back with the error.
    #[inline]
    pub fn send_buf<B: Payload>(&mut self, conn: ConnId, body: B) -> Result<(), Refused<B>> {
        self.connections.send(conn, &[][..], body, WhenFull::Refuse)
    }

    /// As [`send_buf`](Self::send_buf), behind a header of up to [`MAX_HEADER`](Self::MAX_HEADER)
    /// bytes. So one frozen buffer can go to several connections, each with a header of its own.
    ///
    /// # Errors
    ///
    /// As [`send_buf`](Self::send_buf).
    pub fn send_buf_with_header<B: Payload>(
        &mut self,
        conn: ConnId,
        header: &[u8],
        body: B,
    ) -> Result<(), Refused<B>> {
        self.connections.send(conn, header, body, WhenFull::Refuse)
    }

    /// Lets go of every send that was held back for batching.
    pub fn flush(&mut self) {
        if !self.connections.origin.is_inherited() {
            self.connections.flush();
        }
    }

    /// Keeps a message beyond its handler: a copy of a small one, and a large one's own memory.
    /// It cannot fail, because a connection that has too much kept is not delivered from.
    ///
    /// # Panics
    ///
    /// If another endpoint delivered the message.
    pub fn keep(&mut self, message: Message<'_>) -> KeptMessage {
        self.connections.keep(message)
    }

    /// Stops delivering what arrives on a connection, which eventually holds its sender back. Even a peer's
    /// close or death is reported only after what came before it.
    pub fn pause(&mut self, conn: ConnId) {
        self.connections
            .find(conn)
            .into_iter()
            .for_each(|index| self.connections.set_paused(index, true));
    }

    /// Undoes [`pause`](Self::pause).
    pub fn resume(&mut self, conn: ConnId) {
        self.connections
            .find(conn)
            .into_iter()
            .for_each(|index| self.connections.set_paused(index, false));
    }
}

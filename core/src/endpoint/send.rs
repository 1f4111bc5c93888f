//! Sending messages.

use sidelane_mempool::Pool;

use super::connection::{Conn, State, want};
use super::{ConnId, Endpoint};
use crate::transport::frame::{self, Frame, MAX_HEADER};
use crate::transport::{Link, unlikely};
use crate::{Buf, Error, Refused, Result, SharedBuf};

/// Messages that can be sent before a connection is open.
const MAX_EARLY: usize = 16;

/// A buffer that can be handed over: a [`Buf`] or a [`SharedBuf`].
pub trait Payload: AsRef<[u8]> + Into<SharedBuf> + sealed::Sealed {}

impl Payload for Buf {}
impl Payload for SharedBuf {}

mod sealed {
    pub trait Sealed {}
    impl Sealed for crate::Buf {}
    impl Sealed for crate::SharedBuf {}
}

pub(super) struct Early {
    header: Vec<u8>,
    pub(super) body: SharedBuf,
}

impl Endpoint {
    /// The longest header that can go before a message or with a window.
    pub const MAX_HEADER: usize = MAX_HEADER;

    /// Sends a copy of `body`. It is copied once: into the ring or the packet if it is small, and
    /// into the pool otherwise.
    ///
    /// Success means that the message will arrive, whole, once and in order, or else the connection
    /// will close with a reason. On an idle connection it leaves at once. Behind another it may
    /// wait for the next [`poll`](Self::poll), [`flush`](Self::flush), sleep or close.
    ///
    /// # Errors
    ///
    /// [`Error::Full`] if there is no room now, [`Error::Closed`] and [`Error::TooLarge`].
    #[inline(always)]
    pub fn send(&mut self, conn: ConnId, body: &[u8]) -> Result<()> {
        self.send_with_header(conn, &[], body)
    }

    /// As [`send`](Self::send), behind a header of up to [`MAX_HEADER`](Self::MAX_HEADER) bytes.
    ///
    /// # Errors
    ///
    /// As [`send`](Self::send).
    #[inline(always)]
    pub fn send_with_header(&mut self, conn: ConnId, header: &[u8], body: &[u8]) -> Result<()> {
        let frame = Frame::new(frame::MESSAGE, header.len(), body.len());
        if let Some(ring) = self.ready_link(conn).and_then(Link::as_shm)
            && let Some(content) = ring.claim_quickly(frame)
        {
            frame.fill(content, header, body);
            ring.commit(frame);
            return Ok(());
        }
        unlikely();
        self.send_copy_otherwise(conn, header, body)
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
        let longest = Frame::new(frame::MESSAGE, 0, max_len);
        if let Some(ring) = self.ready_link(conn).and_then(Link::as_shm)
            && let Some(space) = ring.claim_quickly(longest)
        {
            let body_len = checked_len(encode(space), max_len);
            ring.commit(Frame { body_len, ..longest });
            return Ok(());
        }
        unlikely();
        self.send_otherwise(conn, max_len, encode)
    }

    /// Sends a buffer from this endpoint's pool. A large one is never copied by a CPU, and returns
    /// to the pool when the peer has finished with it.
    ///
    /// # Errors
    ///
    /// As [`send`](Self::send), and [`Error::ForeignBuffer`]. The buffer comes back with the error.
    #[inline]
    pub fn send_buf<B: Payload>(&mut self, conn: ConnId, body: B) -> Result<(), Refused<B>> {
        self.send_buf_with_header(conn, &[], body)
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
        let bytes = body.as_ref();
        match self.check_own(bytes).and_then(|()| self.admit(conn, header.len(), bytes.len())) {
            Ok(index) => self.conns[index].hand_over(&self.pool, header, body.into()),
            Err(error) => return Err(Refused { error, buf: body }),
        }
        Ok(())
    }

    /// Lets go of every send that was held back for batching.
    pub fn flush(&mut self) {
        for index in &self.hot {
            self.conns[*index].flush();
        }
    }

    /// The link of a connection that needs no further check before it is sent on.
    #[inline(always)]
    fn ready_link(&mut self, conn: ConnId) -> Option<&mut Link> {
        self.conns.get_mut(conn.index()).filter(|found| found.fast_id == conn)?.link.as_mut()
    }

    #[inline(always)]
    fn small_link(&mut self, conn: ConnId, frame: Frame) -> Option<&mut Link> {
        let found = self.conns.get_mut(conn.index()).filter(|found| found.fast_id == conn)?;
        found.link.as_mut().filter(|_| frame.is_within(found.terms.small_message))
    }

    #[inline(never)]
    fn send_copy_otherwise(&mut self, conn: ConnId, header: &[u8], body: &[u8]) -> Result<()> {
        self.send_by_any_means(conn, header, body.len(), |space| {
            space.copy_from_slice(body);
            body.len()
        })
    }

    #[inline(never)]
    fn send_otherwise(
        &mut self,
        conn: ConnId,
        max_len: usize,
        encode: impl FnOnce(&mut [u8]) -> usize,
    ) -> Result<()> {
        self.send_by_any_means(conn, &[], max_len, encode)
    }

    /// All but a small message into a ring that is known to have room.
    #[inline(always)]
    fn send_by_any_means(
        &mut self,
        conn: ConnId,
        header: &[u8],
        max_len: usize,
        encode: impl FnOnce(&mut [u8]) -> usize,
    ) -> Result<()> {
        #[cfg(verbs)]
        if let longest = Frame::new(frame::MESSAGE, header.len(), max_len)
            && let Some(link) = self.small_link(conn, longest).and_then(Link::as_verbs)
            && let Some(content) = link.claim_quickly(longest)
        {
            let body_len = checked_len(encode(longest.fill_header(content, header)), max_len);
            link.commit_quickly(Frame { body_len, ..longest });
            return Ok(());
        }
        self.send_slowly(conn, header, max_len, encode)
    }

    #[inline(never)]
    fn send_slowly(
        &mut self,
        conn: ConnId,
        header: &[u8],
        max_len: usize,
        encode: impl FnOnce(&mut [u8]) -> usize,
    ) -> Result<()> {
        let longest = Frame::new(frame::MESSAGE, header.len(), max_len);
        let index = loop {
            if let Some(link) = self.small_link(conn, longest)
                && let Some(content) = link.claim(longest)
            {
                let space = longest.fill_header(content, header);
                let body_len = checked_len(encode(space), max_len);
                link.commit(Frame { body_len, ..longest });
                return Ok(());
            }
            // This heats a cold connection, and finds room that has come meanwhile.
            let index = self.admit(conn, header.len(), max_len)?;
            if self.small_link(conn, longest).is_none() {
                break index;
            }
        };
        let mut buf =
            self.try_alloc(max_len)?.ok_or_else(|| self.conns[index].refuse(want::POOL))?;
        let len = checked_len(encode(&mut buf), max_len);
        buf.truncate(len);
        self.conns[index].hand_over(&self.pool, header, buf.freeze());
        Ok(())
    }

    /// Makes sure that the connection will take such a message now, and returns its index.
    #[inline]
    fn admit(&mut self, conn: ConnId, header_len: usize, len: usize) -> Result<usize> {
        check_header(header_len)?;
        let index = self.usable(conn)?;
        let conn = &mut self.conns[index];
        if conn.state == State::Connecting {
            return if conn.details.early.len() < MAX_EARLY {
                Ok(index)
            } else {
                Err(conn.refuse(want::FRAME))
            };
        }
        conn.check_len(len)?;
        let is_small = len <= conn.terms.small_message;
        let has_room = conn.details.early.is_empty()
            && conn.link.as_mut().is_some_and(|link| match is_small {
                true => link.claim(Frame::new(frame::MESSAGE, header_len, len)).is_some(),
                false => {
                    link.can_lend(self.loan_limit) || {
                        link.as_shm().into_iter().for_each(|link| link.reclaim(&mut self.pool));
                        link.can_lend(self.loan_limit)
                    }
                }
            });
        if has_room {
            Ok(index)
        } else {
            Err(conn.refuse(if is_small { want::FRAME } else { want::LOAN }))
        }
    }

    /// The index of a connection that can be sent on, which is hot from now on.
    #[inline]
    pub(super) fn usable(&mut self, conn: ConnId) -> Result<usize> {
        let found = self.conns.get(conn.index());
        if found.is_none_or(|found| found.fast_id != conn) {
            found.filter(|found| found.id == conn && found.is_usable()).ok_or(Error::Closed)?;
            self.heat(conn.index());
        }
        Ok(conn.index())
    }

    #[inline]
    pub(super) fn check_own(&self, bytes: &[u8]) -> Result<()> {
        if bytes.is_empty() || self.pool.offset_of(bytes).is_some() {
            Ok(())
        } else {
            Err(Error::ForeignBuffer)
        }
    }
}

#[inline]
pub(super) fn check_header(len: usize) -> Result<()> {
    let remedy = "a header holds no more, so put the rest in the body";
    if len <= MAX_HEADER { Ok(()) } else { Err(Error::TooLarge { len, limit: MAX_HEADER, remedy }) }
}

#[inline(always)]
fn checked_len(len: usize, max_len: usize) -> usize {
    assert!(len <= max_len, "the encoder claims more bytes than it was given");
    len
}

impl Conn {
    #[inline]
    pub(super) fn check_len(&self, len: usize) -> Result<()> {
        let (limit, remedy) = match self.terms.can_lend {
            true => (
                self.terms.max_send,
                "raise the peer's connection.max_message, and over RDMA its pool.size",
            ),
            false => (self.terms.small_message, "a larger message needs rdma.remote_reads = true"),
        };
        if len <= limit { Ok(()) } else { Err(Error::TooLarge { len, limit, remedy }) }
    }

    /// Sends or queues a buffer of the pool, for which there is known to be room.
    #[inline]
    fn hand_over(&mut self, pool: &Pool, header: &[u8], body: SharedBuf) {
        match (&mut self.link, pool.offset_of(&body)) {
            (None, _) => self.details.early.push_back(Early { header: header.to_vec(), body }),
            (Some(link), Some(offset)) if body.len() > self.terms.small_message => {
                link.lend(header, body, offset);
                self.is_attentive = true;
            }
            (Some(link), _) => {
                assert!(link.put(frame::MESSAGE, header, &body), "room was checked for")
            }
        }
    }

    /// Whether frames of our own are waiting for room.
    pub(super) fn has_backlog(&self) -> bool {
        let details = &self.details;
        let is_silent =
            details.end.close_sent || details.end.lost.is_some() || details.end.cut.is_some();
        (!details.early.is_empty() || details.owes_drain || details.grants.has_untold())
            && !is_silent
    }

    pub(super) fn can_send_backlog(&mut self, loan_limit: usize) -> bool {
        let is_large = self
            .details
            .early
            .front()
            .is_some_and(|early| early.body.len() > self.terms.small_message);
        self.state == State::Open
            && self.has_backlog()
            && self.link.as_mut().is_some_and(|link| {
                if is_large { link.can_lend(loan_limit) } else { link.has_room() }
            })
    }

    pub(super) fn send_backlog(&mut self, pool: &Pool, loan_limit: usize) {
        while self.can_send_backlog(loan_limit) {
            if let Some(Early { header, body }) = self.details.early.pop_front() {
                self.hand_over(pool, &header, body);
                self.refresh();
            } else if let Some(link) = &mut self.link {
                match self.details.grants.take_untold() {
                    Some(generation) => _ = link.put(frame::REVOKE, &[], &generation.to_le_bytes()),
                    None => self.details.owes_drain = !link.put(frame::DRAIN, &[], &[]),
                }
            }
        }
    }
}

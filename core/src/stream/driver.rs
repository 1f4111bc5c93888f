//! Streams for an event loop of your own, and for a stand-in for sockets such as `sidelane run`.
//!
//! To sleep, put a pipe's [`descriptors`](Pipe::descriptors) in an epoll set, **edge-triggered**
//! and for input. [`arm`](Pipe::arm) it, look at its [`status`](Pipe::status) once more, and wait.
//! After an edge of the second descriptor, call [`check_peer`](Pipe::check_peer). Any number of
//! threads can do this at once, each with an epoll set of its own.

use std::io::{self, IoSlice, IoSliceMut};
use std::net::Shutdown;
use std::os::fd::BorrowedFd;
use std::sync::atomic::{AtomicBool, Ordering};

use sidelane_polling::fork::{ProcessBound, Usage};

use super::front::FrontCopy;
pub use super::spin::Spin;
pub use crate::transport::bytes::{End, Interest, Status};
use crate::transport::shm::lent;
use crate::transport::shm::stream::ByteRings;
pub use crate::transport::shm::stream::{Rings, Side};
use crate::transport::tcp::stream::ByteSocket;
#[cfg(verbs)]
use crate::transport::verbs::rsockets::Rsocket;

pub(super) enum ByteLink {
    Shm(Box<ByteRings>),
    Tcp(Box<ProcessBound<ByteSocket>>),
    #[cfg(verbs)]
    Rdma(Box<ProcessBound<Rsocket>>),
}

/// Runs a fallible call on whichever transport's link the pipe has.
macro_rules! either {
    ($pipe:expr, $inner:ident => $body:expr) => {{
        $pipe.usage.note();
        match &$pipe.link {
            ByteLink::Shm($inner) => $body,
            ByteLink::Tcp(socket) => match socket.get() {
                Some($inner) => $body,
                None => Err(crate::Error::Inherited.into()),
            },
            #[cfg(verbs)]
            ByteLink::Rdma(socket) => match socket.get() {
                Some($inner) => $body,
                None => Err(crate::Error::Inherited.into()),
            },
        }
    }};
}

/// A [`Stream`](super::Stream) without its waiting. A call that would block fails with
/// [`WouldBlock`](io::ErrorKind::WouldBlock).
///
/// Over shared memory, a forked child can use it beside its parent, and its drop closes it only in a
/// process that has made or used it. Over RDMA and TCP, a child's calls fail and its drop does nothing.
pub struct Pipe {
    link: ByteLink,
    has_ended: AtomicBool,
    usage: Usage,
}

impl Pipe {
    pub(super) fn new(link: ByteLink) -> Self {
        Self { link, has_ended: false.into(), usage: Usage::here() }
    }

    /// Whether dropping it, or a half of it, should tell the peer.
    pub(super) fn is_used_here(&self) -> bool {
        self.usage.is_here()
    }

    /// As [`Read::read_vectored`](io::Read::read_vectored).
    ///
    /// # Errors
    ///
    /// [`ConnectionReset`](io::ErrorKind::ConnectionReset) after the last bytes of a lost peer.
    #[inline]
    pub fn read(&self, into: &mut [IoSliceMut<'_>]) -> io::Result<usize> {
        either!(self, link => link.read(into, false))
    }

    /// As [`read`](Self::read), but the bytes stay to be read.
    ///
    /// # Errors
    ///
    /// As [`read`](Self::read).
    pub fn peek(&self, into: &mut [IoSliceMut<'_>]) -> io::Result<usize> {
        either!(self, link => link.read(into, true))
    }

    /// As [`read`](Self::read), but up to `most` bytes are thrown away.
    ///
    /// # Errors
    ///
    /// As [`read`](Self::read).
    pub fn skip(&self, most: usize) -> io::Result<usize> {
        either!(self, link => link.skip(most))
    }

    /// Fails as [`front`](Self::front) would.
    pub(super) fn check_front(&self) -> io::Result<()> {
        either!(self, link => link.front()).map(drop)
    }

    /// The next unread bytes, in place or else in `copy`. The caller must have the stream's reading
    /// to itself while it keeps them.
    pub(super) fn front<'a>(&'a self, copy: Option<&'a mut FrontCopy>) -> io::Result<&'a [u8]> {
        let front = either!(self, link => link.front())?;
        Ok(match copy {
            Some(copy) => copy.of(&front),
            None => {
                lent(front.memory, front.offset, front.len).expect("a run lies inside its ring")
            }
        })
    }

    /// As [`Write::write_vectored`](io::Write::write_vectored). What it takes is on its way.
    ///
    /// # Errors
    ///
    /// [`BrokenPipe`](io::ErrorKind::BrokenPipe) after our shutdown or the peer's close, and
    /// [`ConnectionReset`](io::ErrorKind::ConnectionReset) once it is lost.
    #[inline]
    pub fn write(&self, from: &[IoSlice<'_>]) -> io::Result<usize> {
        either!(self, link => link.write(from))
    }

    pub(super) fn shutdown(&self, how: Shutdown) -> io::Result<()> {
        either!(self, link => link.shutdown(how))
    }

    /// What can be done now. Over TCP it asks the kernel. Otherwise it makes a system call only to
    /// check on a peer that has been silent.
    #[inline]
    pub fn status(&self) -> Status {
        match &self.link {
            ByteLink::Shm(rings) => rings.status(),
            ByteLink::Tcp(socket) => socket.get().map_or(Status::RESET, ByteSocket::status),
            #[cfg(verbs)]
            ByteLink::Rdma(socket) => socket.get().map_or(Status::RESET, Rsocket::status),
        }
    }

    /// Quicker than [`status`](Self::status), for a spin. It may miss a failure.
    #[inline]
    pub fn seems_ready(&self, interest: Interest) -> bool {
        match (&self.link, interest) {
            (ByteLink::Shm(rings), Interest::Read) => rings.has_news(),
            (ByteLink::Tcp(socket), _) => socket.get().is_none_or(|it| it.seems_ready(interest)),
            _ => self.status().is_ready(interest),
        }
    }

    /// Asks for one edge on the descriptors when there is more to read, or fair room to write.
    /// A shutdown or the peer's end brings an edge in any case.
    pub fn arm(&self, interest: Interest) {
        match &self.link {
            ByteLink::Shm(rings) => rings.arm(interest),
            // A socket gives edges unasked, and for room once it was found to have none.
            ByteLink::Tcp(_) => {}
            #[cfg(verbs)]
            ByteLink::Rdma(socket) => socket.get().into_iter().for_each(Rsocket::arm),
        }
    }

    /// What to sleep on. Do not read them.
    pub fn descriptors(&self) -> [BorrowedFd<'_>; 2] {
        match &self.link {
            ByteLink::Shm(rings) => rings.descriptors(),
            ByteLink::Tcp(socket) => socket.peek().descriptors(),
            #[cfg(verbs)]
            ByteLink::Rdma(socket) => socket.peek().descriptors(),
        }
    }

    /// Has the next [`status`](Self::status) say whether the peer is still there.
    pub fn check_peer(&self) {
        match &self.link {
            ByteLink::Shm(rings) => rings.check_peer(),
            ByteLink::Tcp(socket) => socket.get().into_iter().for_each(ByteSocket::check_peer),
            #[cfg(verbs)]
            ByteLink::Rdma(_) => {}
        }
    }

    /// Closes it ahead of its drop. Over RDMA this blocks until the peer's card has all that was
    /// written, for at most `timeouts.close`.
    pub fn close(&self) {
        self.end(true);
    }

    /// As [`close`](Self::close), but the peer gets an error after the bytes, and no clean end.
    /// Over TCP, those that the kernel has yet to send are dropped.
    pub fn abort(&self) {
        self.end(false);
    }

    /// Has its drop say nothing, because a forked process may go on using it. The peer finds it
    /// [`Vanished`](End::Vanished) when the last process lets go.
    pub fn leave_to_others(&self) {
        self.has_ended.store(true, Ordering::Relaxed);
    }

    fn end(&self, is_graceful: bool) {
        if !self.has_ended.swap(true, Ordering::Relaxed) {
            let _: io::Result<()> = either!(self, link => {
                link.close(is_graceful);
                Ok(())
            });
        }
    }
}

impl Drop for Pipe {
    fn drop(&mut self) {
        if self.is_used_here() {
            self.close();
        }
    }
}

//! A connection's socket, and the epoll set that holds an endpoint's.

use std::io::{self, ErrorKind};
use std::mem::MaybeUninit;
use std::net::{Shutdown, SocketAddr};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use sidelane_mempool::fork::CloseOnFork;
use socket2::{Domain, Type};

use super::record::PIECE;
use super::sys::{self, Sink, Source};
use crate::base::{EDGES, Watched};

/// Never blocks. A forked child gets no copy, which would hide this process's death from the peer.
#[derive(derive_more::Deref)]
pub(super) struct Socket(#[deref(forward)] CloseOnFork<socket2::Socket>);

impl Socket {
    /// One that can be bound or connected to `address`.
    pub(super) fn new(address: SocketAddr) -> io::Result<Self> {
        let (domain, kind) = (Domain::for_address(address), Type::STREAM.nonblocking());
        CloseOnFork::open(|| socket2::Socket::new(domain, kind, None)).map(Self)
    }

    pub(super) fn accept(&self) -> io::Result<(Self, SocketAddr)> {
        let mut peer = None;
        let socket = CloseOnFork::open(|| {
            let (socket, address) = self.accept4(libc::SOCK_CLOEXEC | libc::SOCK_NONBLOCK)?;
            peer = address.as_socket();
            io::Result::Ok(socket)
        })?;
        Ok((Self(socket), peer.ok_or(ErrorKind::ConnectionAborted)?))
    }

    /// We gather small sends ourselves. And what the kernel has queued cannot be passed, so it gets
    /// one batch more than it can send at once. A quarter of that cost a stream 11% under BBR.
    pub(super) fn tune_for_latency(&self) -> io::Result<()> {
        // Some sandboxes' kernels lack this one.
        let _ = self.set_tcp_notsent_lowat(4 * PIECE as u32);
        self.set_tcp_nodelay(true)
    }

    /// Gives 0 if there is no room.
    #[inline]
    pub(super) fn send(&self, sources: &[Source<'_>]) -> io::Result<usize> {
        sys::send(self.as_fd(), sources).or_else(nothing_if_busy)
    }

    /// Gives 0 if nothing has come. The end of the stream is an error.
    #[inline]
    pub(super) fn receive(&self, sinks: &mut [Sink<'_>]) -> io::Result<usize> {
        match sys::receive(self.as_fd(), sinks) {
            Ok(0) => Err(ErrorKind::UnexpectedEof.into()),
            outcome => outcome.or_else(nothing_if_busy),
        }
    }

    /// What has come can still be read, and then the stream ends.
    pub(super) fn shut(&self) {
        let _ = self.shutdown(Shutdown::Both);
    }
}

#[inline]
fn nothing_if_busy(cause: io::Error) -> io::Result<usize> {
    if matches!(cause.raw_os_error(), Some(libc::EAGAIN | libc::EINTR)) {
        Ok(0)
    } else {
        Err(cause)
    }
}

impl AsFd for Socket {
    #[inline]
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

impl Drop for Socket {
    fn drop(&mut self) {
        // Closing is not enough while a program that is being spawned has a copy.
        if self.0.is_exclusive() {
            self.shut();
        }
    }
}

/// The most sockets that one look at a set reports.
const BATCH: usize = 64;
const READABLE: u32 = libc::EPOLLIN as u32;
const WRITABLE: u32 = libc::EPOLLOUT as u32;

/// An epoll set that reports a socket for as long as it is ready, and is itself in another set.
pub(super) struct SocketSet {
    epoll: Watched<OwnedFd>,
    len: AtomicUsize,
}

/// A socket that has something to read, unless it only has room.
pub(super) struct Ready {
    pub(super) key: usize,
    pub(super) can_receive: bool,
    pub(super) can_send: bool,
}

impl SocketSet {
    /// `outer` reports `token` when a socket becomes ready.
    pub(super) fn new(outer: &Arc<OwnedFd>, token: u64) -> io::Result<Self> {
        let epoll = Watched::new(outer, Arc::new(sys::epoll_create()?), token, EDGES)?;
        Ok(Self { epoll, len: 0.into() })
    }

    #[inline]
    pub(super) fn len(&self) -> usize {
        self.len.load(Relaxed)
    }

    fn control(
        &self,
        operation: i32,
        socket: BorrowedFd<'_>,
        key: usize,
        events: u32,
    ) -> io::Result<()> {
        sys::epoll_control(
            &self.epoll,
            operation,
            socket,
            libc::epoll_event { events, u64: key as u64 },
        )
    }

    pub(super) fn add(&self, socket: impl AsFd, key: usize) -> io::Result<()> {
        self.control(libc::EPOLL_CTL_ADD, socket.as_fd(), key, READABLE)?;
        self.len.fetch_add(1, Relaxed);
        Ok(())
    }

    /// Has a socket reported when it has room too, or no longer.
    pub(super) fn watch_for_room(
        &self,
        socket: &Socket,
        key: usize,
        is_wanted: bool,
    ) -> io::Result<()> {
        let events = if is_wanted { READABLE | WRITABLE } else { READABLE };
        self.control(libc::EPOLL_CTL_MOD, socket.as_fd(), key, events)
    }

    pub(super) fn remove(&self, socket: &Socket) {
        if self.control(libc::EPOLL_CTL_DEL, socket.as_fd(), 0, 0).is_ok() {
            self.len.fetch_sub(1, Relaxed);
        }
    }

    /// Visits some of the sockets that are ready. Those that stay so take turns with the rest.
    #[inline]
    pub(super) fn each_ready(&self, mut visit: impl FnMut(Ready)) {
        for event in sys::epoll_ready(&self.epoll, &mut [MaybeUninit::uninit(); BATCH]) {
            let (key, events) = (event.u64 as usize, event.events);
            visit(Ready { key, can_receive: events != WRITABLE, can_send: events & WRITABLE != 0 });
        }
    }

    /// Has the outer set report this one again, if any socket is ready.
    pub(super) fn report_again(&self) {
        self.epoll.report_again();
    }
}

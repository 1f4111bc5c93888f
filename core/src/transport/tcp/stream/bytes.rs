//! A stream's socket, with the meanings that streams have on every transport.

use std::io::{self, ErrorKind, IoSlice, IoSliceMut};
use std::net::{Shutdown, SocketAddr};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, Mutex, MutexGuard, OnceLock};
use std::time::Duration;

use rustix::event::epoll::{self, EventData, EventFlags};
use rustix::event::{PollFd, PollFlags, Timespec};
use sidelane_mempool::Mapping;
use smallvec::SmallVec;

use super::host_watch::HostWatch;
use crate::base::{lock, new_epoll};
use crate::config::Settings;
use crate::transport::bytes::{
    End, Front, Interest, PIECE, Span, Status, broken_pipe, would_block,
};
use crate::transport::tcp::liveness;
use crate::transport::tcp::socket::Socket;
use crate::transport::tcp::sys::{self, Sink, Source};
use crate::{Address, CloseReason, Error, Result, Transport};

/// The most slices that one system call takes.
const MAX_SLICES: usize = libc::UIO_MAXIOV as usize;
/// So many need no allocation.
const FEW: usize = 8;

const RESET: CloseReason = CloseReason::PeerLost("it died or aborted the stream");
const SILENT: CloseReason = CloseReason::PeerLost("its host did not answer within tcp.timeout");

#[derive(Default)]
struct Reading {
    /// How many bytes the stream has given.
    position: u64,
    /// The next bytes, which have left the socket for `BufRead`'s buffer, and where they start in it.
    buffered: usize,
    offset: usize,
}

impl Reading {
    fn consume(&mut self, len: usize) -> usize {
        self.position += len as u64;
        (self.offset, self.buffered) = (self.offset + len, self.buffered - len);
        len
    }
}

pub(crate) struct ByteSocket {
    socket: Socket,
    /// Our address, and the peer's.
    addresses: [SocketAddr; 2],
    reading: Mutex<Reading>,
    /// Made when `BufRead` is first used.
    buffer: OnceLock<Mapping>,
    /// The kernel gives a connection's error to one call, and a clean end to every read after that.
    /// So a call that is no read holds this until it has noted its error, and a read waits for that.
    writing: Mutex<()>,
    failure: OnceLock<CloseReason>,
    is_write_shut: AtomicBool,
    is_closed: AtomicBool,
    host: HostWatch,
    /// An epoll set, which turns room in the socket and the watch's timer into input.
    events: Arc<OwnedFd>,
}

impl ByteSocket {
    pub(super) fn new(socket: Socket, peer: SocketAddr, settings: &Settings) -> Result<Self> {
        let events = Arc::new(new_epoll([])?);
        let set_up = || {
            // Until it is shut or closed, so that this process's death does not pass for a clean end.
            socket.set_linger(Some(Duration::ZERO))?;
            socket.set_tcp_nodelay(true)?;
            liveness::keep_alive(&socket, settings.tcp_timeout)?;
            epoll::add(&events, &socket, EventData::new_u64(0), EventFlags::OUT | EventFlags::ET)?;
            socket.local_addr()?.as_socket().ok_or(io::Error::from(ErrorKind::AddrNotAvailable))
        };
        let local = set_up().map_err(|cause| Error::os("set up a socket", cause))?;
        Ok(Self {
            socket,
            addresses: [local, peer],
            reading: Mutex::default(),
            buffer: OnceLock::new(),
            writing: Mutex::default(),
            failure: OnceLock::new(),
            is_write_shut: false.into(),
            is_closed: false.into(),
            host: HostWatch::new(&events, settings.tcp_timeout)?,
            events,
        })
    }

    /// Ours, and the peer's.
    pub(crate) fn addresses(&self) -> (Address, Address) {
        self.addresses.map(|address| Address::of_socket(Transport::Tcp, address)).into()
    }

    pub(crate) fn descriptors(&self) -> [BorrowedFd<'_>; 2] {
        [self.socket.as_fd(), self.events.as_fd()]
    }

    pub(crate) fn read(&self, into: &mut [IoSliceMut<'_>], is_peek: bool) -> io::Result<usize> {
        let mut reading = lock(&self.reading);
        let copied = self.buffer.get().map_or(0, |buffer| {
            let unread = (reading.offset as u64, reading.buffered);
            Span { start: 0, size: PIECE }.scatter(buffer, unread, into, |_| {})
        });
        if copied > 0 && !is_peek {
            return Ok(reading.consume(copied));
        }
        let (socket, mut rest) = (self.socket.as_fd(), sinks_after(copied, into));
        match (is_peek, copied) {
            (false, _) => self
                .received(sys::receive(socket, &mut rest))
                .inspect(|len| reading.position += *len as u64),
            (true, 0) => self.received(sys::peek(socket, &mut rest)),
            // A peek that is repeated must get beyond the buffer. A later read meets any error.
            (true, _) => Ok(copied + self.received(sys::peek(socket, &mut rest)).unwrap_or(0)),
        }
    }

    /// Fills the buffer if it is empty. It stays so only at the end of the stream.
    fn fill(&self) -> io::Result<(&Mapping, MutexGuard<'_, Reading>)> {
        let buffer = self.buffer.get_or_init(|| Mapping::adopt(vec![0; PIECE]));
        let mut reading = lock(&self.reading);
        if reading.buffered == 0 {
            let outcome = sys::receive(self.socket.as_fd(), &mut [Sink::mapped(buffer, 0..PIECE)]);
            (reading.offset, reading.buffered) = (0, self.received(outcome)?);
        }
        Ok((buffer, reading))
    }

    pub(crate) fn front(&self) -> io::Result<Front<'_>> {
        let (memory, reading) = self.fill()?;
        let Reading { position, buffered, offset } = *reading;
        Ok(Front { memory, offset, len: buffered, position })
    }

    pub(crate) fn skip(&self, most: usize) -> io::Result<usize> {
        let mut reading = lock(&self.reading);
        if reading.buffered > 0 {
            let len = most.min(reading.buffered);
            return Ok(reading.consume(len));
        }
        // Not into the buffer, where another thread that sleeps on the socket would miss the rest.
        let mut waste = vec![0; most.min(PIECE)];
        self.received(sys::receive(self.socket.as_fd(), &mut [Sink::bytes(&mut waste)]))
            .inspect(|len| reading.position += *len as u64)
    }

    #[inline]
    fn received(&self, outcome: io::Result<usize>) -> io::Result<usize> {
        match outcome {
            Ok(0) => drop(lock(&self.writing)),
            Ok(len) => return Ok(len),
            Err(cause) if cause.kind() == ErrorKind::WouldBlock => return self.blocked(),
            Err(cause) => self.note(&cause),
        }
        self.check_failure().map(|()| 0)
    }

    pub(crate) fn write(&self, from: &[IoSlice<'_>]) -> io::Result<usize> {
        let parts = from.iter().filter(|slice| !slice.is_empty()).take(MAX_SLICES);
        let sources: SmallVec<[_; FEW]> = parts.map(|slice| Source::bytes(slice)).collect();
        let _writing = lock(&self.writing);
        self.check_failure()?;
        match sys::send(self.socket.as_fd(), &sources) {
            Ok(len) => {
                self.host.on_write();
                Ok(len)
            }
            Err(cause) if cause.kind() == ErrorKind::WouldBlock => self.blocked(),
            Err(cause) => {
                self.note(&cause);
                self.check_failure().and_then(|()| broken_pipe(self.is_write_shut.load(Relaxed)))
            }
        }
    }

    /// One who spins never hears the watch's timer.
    fn blocked<T>(&self) -> io::Result<T> {
        self.check_peer();
        would_block()
    }

    #[cold]
    fn note(&self, cause: &io::Error) {
        match cause.kind() {
            // Either side's orderly end, or an error that another call has had.
            ErrorKind::BrokenPipe => {}
            ErrorKind::ConnectionReset => drop(self.failure.set(RESET)),
            // A timeout, or what a router said of the host before that.
            _ => drop(self.failure.set(SILENT)),
        }
    }

    fn check_failure(&self) -> io::Result<()> {
        self.failure.get().map_or(Ok(()), |reason| Err(reason.clone().into()))
    }

    pub(crate) fn check_peer(&self) {
        if self.host.is_host_dead(&self.socket) {
            let _ = self.failure.set(SILENT);
            // This wakes all who wait, leaves what has come to be read, and sends no clean end.
            let _ = self.socket.shutdown(Shutdown::Read);
        }
    }

    fn readiness(&self, wanted: PollFlags) -> PollFlags {
        let mut socket = [PollFd::new(&self.socket, wanted)];
        let _ = rustix::event::poll(&mut socket, Some(&Timespec::default()));
        socket[0].revents()
    }

    pub(crate) fn seems_ready(&self, interest: Interest) -> bool {
        let wanted = if interest == Interest::Read { PollFlags::IN } else { PollFlags::OUT };
        !self.readiness(wanted).is_empty()
            || (interest == Interest::Read && lock(&self.reading).buffered > 0)
    }

    fn queued(&self) -> usize {
        rustix::io::ioctl_fionread(&self.socket).unwrap_or(0) as usize
    }

    pub(crate) fn status(&self) -> Status {
        let reading = lock(&self.reading);
        let ready = self.readiness(PollFlags::IN | PollFlags::OUT | PollFlags::RDHUP);
        let unread =
            reading.buffered + if ready.contains(PollFlags::IN) { self.queued() } else { 0 };
        let (is_over, is_write_shut) =
            (ready.contains(PollFlags::HUP), self.is_write_shut.load(Relaxed));
        if is_over {
            let _writing = lock(&self.writing);
            self.socket.take_error().ok().flatten().inspect(|cause| self.note(cause));
        }
        let end = match self.failure.get() {
            Some(_) => Some(End::Reset),
            // A peer's close looks like its shutdown, until it has refused a write.
            None => (is_over && !is_write_shut).then_some(End::Closed),
        };
        Status {
            unread,
            received: reading.position + unread as u64,
            has_room: ready.contains(PollFlags::OUT),
            is_read_shut: ready.contains(PollFlags::RDHUP) && end != Some(End::Reset),
            is_write_shut,
            end,
        }
    }

    pub(crate) fn shutdown(&self, how: Shutdown) -> io::Result<()> {
        if self.failure.get().is_some() {
            return Ok(());
        } else if how != Shutdown::Read {
            self.is_write_shut.store(true, Relaxed);
            // What was written is complete now, and must arrive even if this process exits.
            self.socket.set_linger(None)?;
            self.host.on_write();
        }
        // It fails only if the connection is over, which the next read or write reports.
        let _ = self.socket.shutdown(how);
        Ok(())
    }

    pub(crate) fn close(&self, is_graceful: bool) {
        self.is_closed.store(true, Relaxed);
        if is_graceful && self.failure.get().is_none() {
            let _ = self.shutdown(Shutdown::Write);
        } else {
            let _ = self.failure.set(CloseReason::Aborted);
            let _ = rustix::net::connect_unspec(&self.socket);
        }
    }

    /// Takes no more than has come already, however fast the peer sends.
    fn discard_unread(&self) {
        let mut left = lock(&self.reading).buffered + self.queued();
        while left > 0
            && let Ok(len @ 1..) = self.skip(left)
        {
            left -= len;
        }
    }
}

impl Drop for ByteSocket {
    fn drop(&mut self) {
        if self.is_closed.load(Relaxed) {
            // With bytes unread, the kernel would reset the peer and drop what it has yet to send.
            self.discard_unread();
        } else {
            self.close(false);
        }
    }
}

/// The room in `slices` after their first `skipped` bytes.
fn sinks_after<'a>(
    mut skipped: usize,
    slices: &'a mut [IoSliceMut<'_>],
) -> SmallVec<[Sink<'a>; FEW]> {
    let rests = slices.iter_mut().filter_map(|slice| {
        let start = skipped.min(slice.len());
        skipped -= start;
        (start < slice.len()).then(|| Sink::bytes(&mut slice[start..]))
    });
    rests.take(MAX_SLICES).collect()
}

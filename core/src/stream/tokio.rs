//! Streams for Tokio's tasks. They sleep in its reactor, and never spin.

use std::io::{self, IoSlice, IoSliceMut};
use std::net::Shutdown;
use std::os::fd::{AsFd, AsRawFd, OwnedFd};
use std::pin::Pin;
use std::task::{Context, Poll, ready};
use std::time::Duration;

use tokio::io::unix::AsyncFd;
use tokio::io::{AsyncBufRead, AsyncRead, AsyncWrite, ReadBuf};

use super::driver::{Interest, Pipe};
use super::wait_set::WaitSet;
use super::{Listener, Stream};
use crate::{Address, Config, Transport};

// Its successor is unsafe and new, and both callers own the descriptor, as it asks.
#[allow(deprecated)]
fn register<T: AsRawFd>(source: T) -> io::Result<AsyncFd<T>> {
    AsyncFd::with_interest(source, tokio::io::Interest::READABLE)
}

/// A [`Stream`] with Tokio's traits. `tokio::io::split` gives halves for two tasks.
#[derive(derive_more::Debug)]
#[debug("{:?}", self.get_ref())]
pub struct AsyncStream {
    /// For reading and for writing, so that each wakes its own task.
    wait_sets: [AsyncFd<WaitSet>; 2],
    /// Taken by the drop.
    stream: Option<Stream>,
}

impl AsyncStream {
    /// As [`Stream::connect`].
    ///
    /// # Errors
    ///
    /// As [`Stream::connect`].
    pub async fn connect(address: impl AsRef<str>) -> io::Result<Self> {
        Self::connect_with(address, &Config::from_env()?).await
    }

    /// As [`Stream::connect_with`].
    ///
    /// # Errors
    ///
    /// As [`Stream::connect`].
    pub async fn connect_with(address: impl AsRef<str>, config: &Config) -> io::Result<Self> {
        let (address, config) = (address.as_ref().to_owned(), config.clone());
        Self::new(
            tokio::task::spawn_blocking(move || Stream::connect_with(address, &config)).await??,
        )
    }

    /// Registers a stream with the current runtime.
    ///
    /// # Errors
    ///
    /// When descriptors have run out.
    ///
    /// # Panics
    ///
    /// Outside a runtime that has I/O.
    pub fn new(stream: Stream) -> io::Result<Self> {
        let wait_set = || register(WaitSet::new(&stream.pipe)?);
        Ok(Self { wait_sets: [wait_set()?, wait_set()?], stream: Some(stream) })
    }

    /// The stream, for its addresses.
    pub fn get_ref(&self) -> &Stream {
        self.stream.as_ref().expect("it is there until the drop")
    }

    fn poll<'a, T>(
        &'a self,
        cx: &mut Context<'_>,
        interest: Interest,
        mut attempt: impl FnMut(&'a Pipe) -> io::Result<T>,
    ) -> Poll<io::Result<T>> {
        let (pipe, wait_set) = (&self.get_ref().pipe, &self.wait_sets[interest as usize]);
        let budget = ready!(tokio::task::coop::poll_proceed(cx));
        loop {
            match attempt(pipe) {
                Err(error) if error.kind() == io::ErrorKind::WouldBlock => pipe.arm(interest),
                outcome => {
                    budget.made_progress();
                    return Poll::Ready(outcome);
                }
            }
            if !pipe.status().is_ready(interest) {
                ready!(wait_set.poll_read_ready(cx))?.clear_ready();
                wait_set.get_ref().sleep(pipe, Some(Duration::ZERO));
            }
        }
    }
}

impl AsyncRead for AsyncStream {
    fn poll_read(
        self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        into: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        if into.remaining() == 0 {
            return Poll::Ready(Ok(()));
        }
        self.poll(cx, Interest::Read, |pipe| {
            // Only as much is zeroed as there is to read.
            let room = into.initialize_unfilled_to(pipe.status().unread.clamp(1, into.remaining()));
            let len = pipe.read(&mut [IoSliceMut::new(room)])?;
            into.advance(len);
            Ok(())
        })
    }
}

/// As a [`Stream`]'s `BufRead`.
impl AsyncBufRead for AsyncStream {
    fn poll_fill_buf(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<&[u8]>> {
        ready!(self.poll(cx, Interest::Read, Pipe::check_front))?;
        Poll::Ready(self.get_mut().stream.as_mut().expect("it is there until the drop").front())
    }

    fn consume(self: Pin<&mut Self>, len: usize) {
        // The next read meets the same error.
        let _ = self.get_ref().pipe.skip(len);
    }
}

impl AsyncWrite for AsyncStream {
    fn poll_write(
        self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        from: &[u8],
    ) -> Poll<io::Result<usize>> {
        self.poll_write_vectored(cx, &[IoSlice::new(from)])
    }

    fn poll_write_vectored(
        self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        from: &[IoSlice<'_>],
    ) -> Poll<io::Result<usize>> {
        self.poll(cx, Interest::Write, |pipe| pipe.write(from))
    }

    fn is_write_vectored(&self) -> bool {
        true
    }

    fn poll_flush(self: Pin<&mut Self>, _: &mut Context<'_>) -> Poll<io::Result<()>> {
        Poll::Ready(Ok(()))
    }

    fn poll_shutdown(self: Pin<&mut Self>, _: &mut Context<'_>) -> Poll<io::Result<()>> {
        Poll::Ready(self.get_ref().shutdown(Shutdown::Write))
    }
}

impl Drop for AsyncStream {
    /// Closing over RDMA blocks for a round trip.
    fn drop(&mut self) {
        let stream = self.stream.take().filter(|stream| stream.peer.transport() == Transport::Rdma);
        if let (Some(stream), Ok(runtime)) = (stream, tokio::runtime::Handle::try_current()) {
            runtime.spawn_blocking(move || drop(stream));
        }
    }
}

/// A [`Listener`] for Tokio's tasks. It is also an endless `Stream` of what it accepts.
#[derive(Debug)]
pub struct AsyncListener {
    descriptor: AsyncFd<OwnedFd>,
    listener: Listener,
}

impl AsyncListener {
    /// As [`Listener::bind`].
    ///
    /// # Errors
    ///
    /// As [`Listener::bind`].
    pub fn bind(address: impl AsRef<str>) -> io::Result<Self> {
        Self::new(Listener::bind(address)?)
    }

    /// Registers a listener with the current runtime.
    ///
    /// # Errors
    ///
    /// When descriptors have run out.
    ///
    /// # Panics
    ///
    /// Outside a runtime that has I/O.
    pub fn new(listener: Listener) -> io::Result<Self> {
        listener.set_nonblocking(true);
        Ok(Self { descriptor: register(listener.as_fd().try_clone_to_owned()?)?, listener })
    }

    /// As [`Listener::local_addr`].
    pub fn local_addr(&self) -> &Address {
        self.listener.local_addr()
    }

    /// As [`Listener::accept`]. Dropping the future loses no stream.
    ///
    /// # Errors
    ///
    /// As [`Listener::accept`].
    pub async fn accept(&self) -> io::Result<(AsyncStream, Address)> {
        let accept = |_: &OwnedFd| self.listener.accept();
        let (stream, peer) =
            self.descriptor.async_io(tokio::io::Interest::READABLE, accept).await?;
        Ok((AsyncStream::new(stream)?, peer))
    }
}

impl futures_core::Stream for AsyncListener {
    type Item = io::Result<AsyncStream>;

    fn poll_next(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Option<Self::Item>> {
        loop {
            let mut readiness = ready!(self.descriptor.poll_read_ready(cx))?;
            if let Ok(accepted) = readiness.try_io(|_| self.listener.accept()) {
                return Poll::Ready(Some(AsyncStream::new(accepted?.0)));
            }
        }
    }
}

//! Byte streams that feel like `std::net`'s, over shared memory, RDMA or TCP.
//!
//! Over RDMA they speak the protocol of rdma-core's rsockets, so either end can be a stock
//! rsockets program. Over TCP they add nothing, so either end can be any socket program. They need
//! no endpoint and no pool.
//!
//! ```
//! use std::io::{BufRead, Write};
//!
//! use sidelane::stream::{Listener, Stream};
//!
//! # let directory = tempfile::tempdir()?;
//! # let address = format!("shm://{}/lines", directory.path().display());
//! let listener = Listener::bind(&address)?;
//! let mut client = Stream::connect(&address)?;
//! client.write_all(b"hello\n")?;
//!
//! let (server, _) = listener.accept()?;
//! assert_eq!(server.lines().next().unwrap()?, "hello");
//! # Ok::<(), std::io::Error>(())
//! ```

mod carrier;
mod connect;
pub mod driver;
mod front;
mod listener;
#[cfg(verbs)]
mod rdma;
mod spin;
#[cfg(feature = "tokio")]
mod tokio;
#[cfg(feature = "tonic")]
mod tonic;
mod traits;
mod wait_set;

use std::io;
use std::net::Shutdown;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use driver::{ByteLink, Interest, Pipe, Spin};
use front::FrontCopy;
pub use listener::Listener;
use sidelane_polling::fork::ProcessBound;
use wait_set::WaitSet;

#[cfg(feature = "tokio")]
pub use self::tokio::{AsyncListener, AsyncStream};
#[cfg(feature = "tonic")]
pub use self::tonic::{ConnectInfo, Connector};
use crate::base::timers::deadline_after;
use crate::transport::tcp::stream::ByteSocket;
use crate::{Address, Config};

/// A connection that carries bytes both ways. Dropping it closes it.
///
/// `&Stream` reads and writes too, so threads can share one. A read gives 0 only if the peer shut
/// its writing or closed the stream. If it died, a read after its last bytes is an error. Only
/// a plain TCP program's death can look like its close.
#[derive(derive_more::Debug)]
#[debug("Stream {{ local: {local:?}, peer: {peer:?} }}")]
pub struct Stream {
    pipe: Pipe,
    is_nonblocking: AtomicBool,
    /// For reading and for writing, in nanoseconds. A forked child could find a lock held.
    timeouts: [AtomicU64; 2],
    /// Those that no thread is using. Nobody waits for this lock, for the same reason.
    wait_sets: Mutex<Vec<WaitSet>>,
    /// Present if `BufRead` must not lend the receive buffer itself.
    front_copy: Option<FrontCopy>,
    config: Config,
    local: Address,
    peer: Address,
}

const NO_TIMEOUT: u64 = u64::MAX;

impl Stream {
    fn new(link: ByteLink, (local, peer): (Address, Address), config: &Config) -> Self {
        let (is_nonblocking, wait_sets) = Default::default();
        let timeouts = [NO_TIMEOUT.into(), NO_TIMEOUT.into()];
        let must_copy = config.settings.copy_received && matches!(link, ByteLink::Shm(_));
        let (pipe, config) = (Pipe::new(link), config.clone());
        Self {
            pipe,
            is_nonblocking,
            timeouts,
            wait_sets,
            front_copy: must_copy.then(FrontCopy::default),
            config,
            local,
            peer,
        }
    }

    fn over_tcp(socket: ByteSocket, config: &Config) -> Self {
        let addresses = socket.addresses();
        Self::new(ByteLink::Tcp(ProcessBound::new(socket).into()), addresses, config)
    }

    /// This side's address. Over shared memory, both sides have the listener's.
    pub fn local_addr(&self) -> &Address {
        &self.local
    }

    /// The other side's address.
    pub fn peer_addr(&self) -> &Address {
        &self.peer
    }

    /// Ends reading, writing or both. After our writing has ended, the peer reads what was written
    /// and then 0, and may go on writing.
    ///
    /// # Errors
    ///
    /// If a forked process was killed while it wrote to the stream.
    pub fn shutdown(&self, how: Shutdown) -> io::Result<()> {
        self.pipe.shutdown(how)
    }

    /// Has every call that would wait fail with [`WouldBlock`](io::ErrorKind::WouldBlock), or no longer.
    pub fn set_nonblocking(&self, is_nonblocking: bool) {
        self.is_nonblocking.store(is_nonblocking, Ordering::Relaxed);
    }

    /// Has a read that waits for longer fail with [`TimedOut`](io::ErrorKind::TimedOut).
    pub fn set_read_timeout(&self, timeout: Option<Duration>) {
        self.set_timeout(Interest::Read, timeout);
    }

    /// The same for a write.
    pub fn set_write_timeout(&self, timeout: Option<Duration>) {
        self.set_timeout(Interest::Write, timeout);
    }

    fn set_timeout(&self, interest: Interest, timeout: Option<Duration>) {
        let nanos = timeout.and_then(|timeout| timeout.as_nanos().try_into().ok());
        self.timeouts[interest as usize].store(nanos.unwrap_or(NO_TIMEOUT), Ordering::Relaxed);
    }

    /// As a read, but the bytes stay to be read.
    ///
    /// # Errors
    ///
    /// As a read.
    pub fn peek(&self, into: &mut [u8]) -> io::Result<usize> {
        self.until(Interest::Read, |pipe| pipe.peek(&mut [io::IoSliceMut::new(into)]))
    }

    /// Halves for two threads. It closes when both are dropped.
    pub fn split(mut self) -> (ReadHalf, WriteHalf) {
        let (front_copy, stream) = (self.front_copy.take(), Arc::new(self));
        (ReadHalf(stream.clone(), front_copy), WriteHalf(stream))
    }

    /// The stream without its waiting, for an event loop of your own.
    pub fn pipe(&self) -> &Pipe {
        &self.pipe
    }

    #[inline]
    fn until<'a, T>(
        &'a self,
        interest: Interest,
        mut attempt: impl FnMut(&'a Pipe) -> io::Result<T>,
    ) -> io::Result<T> {
        let mut deadline = None;
        loop {
            match attempt(&self.pipe) {
                Err(error)
                    if error.kind() == io::ErrorKind::WouldBlock
                        && !self.is_nonblocking.load(Ordering::Relaxed) =>
                {
                    self.wait(interest, &mut deadline)?;
                }
                outcome => return outcome,
            }
        }
    }

    fn wait(&self, interest: Interest, deadline: &mut Option<Instant>) -> io::Result<()> {
        // A peer can make every spin end early, with nothing to show for it.
        if deadline.is_some_and(|deadline| Instant::now() >= deadline) {
            return Err(crate::Error::TimedOut.into());
        }
        let nanos = self.timeouts[interest as usize].load(Ordering::Relaxed);
        let timeout = (nanos != NO_TIMEOUT).then(|| Duration::from_nanos(nanos));
        if let (Some(timeout), None) = (timeout, &deadline) {
            *deadline = Some(deadline_after(Instant::now(), timeout));
        }
        let mut spin = Spin::new(&self.config).within(timeout);
        while spin.again() {
            if self.pipe.seems_ready(interest) {
                return Ok(());
            }
        }
        let idle =
            std::iter::from_fn(|| self.wait_sets.try_lock().ok()?.pop()).find(WaitSet::is_own);
        let wait_set = idle.map_or_else(|| WaitSet::new(&self.pipe), Ok)?;
        let outcome = loop {
            self.pipe.arm(interest);
            let left = deadline.map(|deadline| deadline.saturating_duration_since(Instant::now()));
            if self.pipe.status().is_ready(interest) {
                break Ok(());
            } else if left == Some(Duration::ZERO) {
                break Err(crate::Error::TimedOut.into());
            }
            wait_set.sleep(&self.pipe, left);
            // Before arming again, which would cost the peer a ring for nothing.
            if self.pipe.status().is_ready(interest) {
                break Ok(());
            }
        };
        if let Ok(mut idle) = self.wait_sets.try_lock() {
            idle.push(wait_set);
        }
        outcome
    }
}

/// The reading half of a [split](Stream::split) stream.
#[derive(derive_more::Debug)]
#[debug("ReadHalf({_0:?})")]
pub struct ReadHalf(Arc<Stream>, Option<FrontCopy>);

/// The writing half of a [split](Stream::split) stream. Dropping it shuts the writing.
#[derive(Debug)]
pub struct WriteHalf(Arc<Stream>);

impl ReadHalf {
    /// As [`Stream::peek`].
    ///
    /// # Errors
    ///
    /// As a read.
    pub fn peek(&self, into: &mut [u8]) -> io::Result<usize> {
        self.0.peek(into)
    }

    /// As [`Stream::set_read_timeout`].
    pub fn set_timeout(&self, timeout: Option<Duration>) {
        self.0.set_read_timeout(timeout);
    }
}

impl WriteHalf {
    /// As [`Stream::set_write_timeout`].
    pub fn set_timeout(&self, timeout: Option<Duration>) {
        self.0.set_write_timeout(timeout);
    }
}

impl Drop for WriteHalf {
    fn drop(&mut self) {
        if self.0.pipe.is_used_here() {
            let _ = self.0.shutdown(Shutdown::Write);
        }
    }
}

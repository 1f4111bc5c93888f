//! A server's side of making a stream.

use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex};

use rustix::event::{PollFd, PollFlags};
use sidelane_polling::fork::ProcessBound;

use super::Stream;
use super::carrier::Carrier;
use super::driver::ByteLink;
use crate::base::lock;
use crate::base::new_epoll;
#[cfg(verbs)]
use crate::raw::backlog::Backlog;
use crate::transport::shm::stream::StreamAcceptor;
use crate::transport::tcp;
use crate::{Address, Config, Error};

/// Takes [`Stream`]s at an address, until it is dropped.
///
/// Its descriptor is readable when [`accept`](Self::accept) may have a stream.
#[derive(derive_more::Debug)]
#[debug("Listener({address:?})")]
pub struct Listener {
    source: ProcessBound<Source>,
    address: Address,
    is_nonblocking: AtomicBool,
    config: Config,
}

enum Source {
    Shm {
        acceptor: Box<Mutex<StreamAcceptor>>,
        epoll: Arc<OwnedFd>,
    },
    Tcp(tcp::stream::StreamAcceptor),
    #[cfg(verbs)]
    Rdma(Backlog<Stream>),
}

impl Listener {
    /// Listens, with the default settings and any `SIDELANE_*` variables.
    ///
    /// Over RDMA it can share its port with this process's other listeners. With a service name,
    /// it takes only Sidelane's streams for that name, and no stock rsockets client. Over TCP it
    /// needs a port of its own, and takes every caller.
    ///
    /// # Errors
    ///
    /// [`AddrInUse`](io::ErrorKind::AddrInUse), or if the address is wrong or has no device.
    pub fn bind(address: impl AsRef<str>) -> io::Result<Self> {
        Self::bind_with(address, &Config::from_env()?)
    }

    /// As [`bind`](Self::bind), with these settings.
    ///
    /// # Errors
    ///
    /// As [`bind`](Self::bind).
    pub fn bind_with(address: impl AsRef<str>, config: &Config) -> io::Result<Self> {
        let (address, carrier) = Carrier::parse(address.as_ref())?;
        let (source, address) = match carrier {
            Carrier::Shm(path) => {
                let epoll = Arc::new(new_epoll([])?);
                let acceptor = Mutex::new(StreamAcceptor::open(&path, epoll.clone(), config)?);
                (Source::Shm { acceptor: acceptor.into(), epoll }, address)
            }
            Carrier::Tcp => {
                let (acceptor, address) = tcp::stream::StreamAcceptor::open(&address)?;
                (Source::Tcp(acceptor), address)
            }
            #[cfg(verbs)]
            Carrier::Rdma => {
                let backlog = super::rdma::listen(address, config)?;
                let address = backlog.listener.address().clone();
                (Source::Rdma(backlog), address)
            }
        };
        Ok(Self {
            source: ProcessBound::new(source),
            address,
            is_nonblocking: false.into(),
            config: config.clone(),
        })
    }

    /// Where clients can connect, with the port that was chosen for port 0.
    pub fn local_addr(&self) -> &Address {
        &self.address
    }

    /// Has [`accept`](Self::accept) fail with [`WouldBlock`](io::ErrorKind::WouldBlock) when no
    /// client waits, or no longer.
    pub fn set_nonblocking(&self, is_nonblocking: bool) {
        self.is_nonblocking.store(is_nonblocking, Ordering::Relaxed);
    }

    /// Waits for the next stream, and gives its peer's address too.
    ///
    /// # Errors
    ///
    /// When descriptors or memory have run out.
    pub fn accept(&self) -> io::Result<(Stream, Address)> {
        loop {
            if let Some(stream) = self.take()? {
                let peer = stream.peer.clone();
                return Ok((stream, peer));
            } else if self.is_nonblocking.load(Ordering::Relaxed) {
                return Err(io::ErrorKind::WouldBlock.into());
            }
            let _ = rustix::event::poll(&mut [PollFd::new(self, PollFlags::IN)], None);
        }
    }

    /// Accepts for ever.
    pub fn incoming(&self) -> impl Iterator<Item = io::Result<Stream>> {
        std::iter::repeat_with(|| self.accept().map(|(stream, _)| stream))
    }

    fn take(&self) -> io::Result<Option<Stream>> {
        match self.source.get().ok_or(Error::Inherited)? {
            Source::Shm { acceptor, .. } => Ok(lock(acceptor).take()?.map(|rings| {
                let addresses = (self.address.clone(), self.address.clone());
                Stream::new(ByteLink::Shm(rings.into()), addresses, &self.config)
            })),
            Source::Tcp(acceptor) => {
                let socket = acceptor.take(&self.config.settings)?;
                Ok(socket.map(|socket| Stream::over_tcp(socket, &self.config)))
            }
            #[cfg(verbs)]
            Source::Rdma(backlog) => Ok(backlog.pop()),
        }
    }
}

impl AsFd for Listener {
    fn as_fd(&self) -> BorrowedFd<'_> {
        match self.source.peek() {
            Source::Shm { epoll, .. } => epoll.as_fd(),
            Source::Tcp(acceptor) => acceptor.as_fd(),
            #[cfg(verbs)]
            Source::Rdma(backlog) => backlog.as_fd(),
        }
    }
}

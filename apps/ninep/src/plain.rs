//! Connections that carry 9P's messages and nothing else, as a mount's do.

use std::io;
use std::os::fd::{AsFd, OwnedFd};

use rustix::event::epoll::{self, EventData, EventFlags};
use sidelane::{CloseReason, Result, raw};

use crate::framed::Framed;

pub(crate) enum Plain {
    Rdma(Box<raw::Connection>),
    Tcp(Box<Framed>),
}

impl Plain {
    /// Gives [`Full`](sidelane::Error::Full) while it has no room.
    pub(crate) fn send(&mut self, message: &[u8]) -> Result<()> {
        match self {
            Self::Rdma(link) => link.send(message),
            Self::Tcp(link) => link.send(message),
        }
    }

    /// Goes on with a message that it has taken. A card does that by itself.
    pub(crate) fn flush(&mut self) -> Result<()> {
        match self {
            Self::Rdma(_) => Ok(()),
            Self::Tcp(link) => link.flush(),
        }
    }

    pub(crate) fn receive(&mut self) -> Result<Option<Vec<u8>>, CloseReason> {
        match self {
            Self::Rdma(link) => link.receive(),
            Self::Tcp(link) => link.receive(),
        }
    }

    /// Whether dropping it would lose nothing that it has taken.
    pub(crate) fn is_flushed(&self) -> bool {
        match self {
            Self::Rdma(link) => link.is_flushed(),
            Self::Tcp(link) => link.is_flushed(),
        }
    }

    /// Says whether an edge in the sets that watch it will announce the next change. If not, send and
    /// receive again first.
    pub(crate) fn prepare_sleep(&mut self) -> bool {
        match self {
            Self::Rdma(link) => link.prepare_sleep(),
            // A socket that was found empty or full has an edge coming.
            Self::Tcp(link) => {
                link.check_peer();
                true
            }
        }
    }

    /// Has `epoll` report its edges under `token`, until it is dropped.
    pub(crate) fn watch(&self, epoll: &OwnedFd, token: u64) -> io::Result<()> {
        match self {
            Self::Rdma(link) => watch_edges(epoll, link, token),
            Self::Tcp(link) => link.watch(epoll, token),
        }
    }
}

pub(crate) fn watch_edges(epoll: &OwnedFd, source: impl AsFd, token: u64) -> io::Result<()> {
    Ok(epoll::add(epoll, source, EventData::new_u64(token), EventFlags::IN | EventFlags::ET)?)
}

//! Listening for streams, and dialling them.

use std::io::ErrorKind;
use std::net::SocketAddr;
use std::os::fd::{AsFd, BorrowedFd};
use std::time::{Duration, Instant};

use super::ByteSocket;
use crate::config::Settings;
use crate::transport::tcp::acceptor::{listen_at, listen_failure};
use crate::transport::tcp::channel::connect_failure;
use crate::transport::tcp::setup::ip_of;
use crate::transport::tcp::socket::Socket;
use crate::transport::{resolve, resolve_to_bind};
use crate::{Address, CloseReason, Error, Result};

const NO_ANSWER: CloseReason =
    CloseReason::TimedOut("the host did not answer within timeouts.connect");

/// Tries each IP address of the host in turn, with an equal share of the time that is left.
pub(crate) fn dial(address: &Address, settings: &Settings) -> Result<ByteSocket, CloseReason> {
    let deadline = Instant::now() + settings.connect_timeout;
    let (targets, mut failure) = (resolve(address)?, NO_ANSWER);
    for (tried, target) in targets.iter().enumerate() {
        let (peer, left) = (ip_of(target), deadline.saturating_duration_since(Instant::now()));
        match connect(peer, left / (targets.len() - tried) as u32) {
            Ok(socket) => return Ok(ByteSocket::new(socket, peer, settings)?),
            Err(reason) => failure = reason,
        }
    }
    Err(failure)
}

fn connect(peer: SocketAddr, timeout: Duration) -> Result<Socket, CloseReason> {
    let socket = Socket::new(peer).map_err(|cause| Error::os("create a socket", cause))?;
    // It leaves the socket blocking.
    let connected = socket.connect_timeout(&peer.into(), timeout);
    match connected.and_then(|()| socket.set_nonblocking(true)).and_then(|()| socket.local_addr()) {
        // The kernel can give a client the vacant port that it dials, and it then meets itself.
        Ok(local) if local.as_socket() == Some(peer) => Err(CloseReason::NoListener),
        Ok(_) => Ok(socket),
        Err(cause) if cause.kind() == ErrorKind::TimedOut => Err(NO_ANSWER),
        Err(cause) => Err(connect_failure(peer, cause)),
    }
}

/// A listening socket, which is readable while a caller waits.
pub(crate) struct StreamAcceptor(Socket);

impl StreamAcceptor {
    /// Gives its address too, with the port that was chosen.
    pub(crate) fn open(address: &Address) -> Result<(Self, Address)> {
        let wanted = ip_of(&resolve_to_bind(address)?);
        let open = || {
            let socket = listen_at(wanted)?;
            let port = socket.local_addr()?.as_socket().unwrap_or(wanted).port();
            Ok((Self(socket), address.with_port(port)))
        };
        open().map_err(|cause| listen_failure(address.transport(), wanted, cause))
    }

    pub(crate) fn take(&self, settings: &Settings) -> Result<Option<ByteSocket>> {
        loop {
            match self.0.accept() {
                Ok((socket, peer)) => return ByteSocket::new(socket, peer, settings).map(Some),
                Err(cause) if cause.kind() == ErrorKind::WouldBlock => return Ok(None),
                Err(cause) if cause.kind() == ErrorKind::ConnectionAborted => {}
                Err(cause) => return Err(Error::os("accept a stream", cause)),
            }
        }
    }
}

impl AsFd for StreamAcceptor {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

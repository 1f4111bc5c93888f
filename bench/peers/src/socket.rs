//! What the contestants on TCP share: meeting over loopback, and messages of one size on a stream of bytes.

use std::cell::RefCell;
use std::fs;
use std::io::{ErrorKind, Read, Write};
use std::net::{Ipv4Addr, TcpListener, TcpStream};

use anyhow::Result;
use clap::Args;
use rustix::net::sockopt::{set_socket_recv_buffer_size, set_socket_send_buffer_size};

use crate::link::{Receiver, Sender};
use crate::peer::Options;

/// One read takes many small messages.
const LEAST_READ: usize = 64 << 10;

#[derive(Args)]
pub struct Tuning {
    /// Leave Nagle's algorithm on, which lets the kernel pack a stream's messages
    #[arg(long)]
    nagle: bool,
    /// The bytes of each of the kernel's two buffers [default: it sizes them itself]
    #[arg(long)]
    buffers: Option<usize>,
    /// The most bytes that the kernel queues unsent
    #[arg(long)]
    unsent: Option<u32>,
}

/// The socket blocks if the side is to sleep.
pub fn connect(peer: &Options, tuning: &Tuning) -> Result<TcpStream> {
    let socket = if peer.server {
        let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, 0))?;
        announce(peer, "address", &listener.local_addr()?.to_string())?;
        listener.accept()?.0
    } else {
        TcpStream::connect(look_up(peer, "address")?)?
    };
    socket.set_nodelay(!tuning.nagle)?;
    socket.set_nonblocking(!peer.sleep)?;
    if let Some(size) = tuning.buffers {
        set_socket_send_buffer_size(&socket, size)?;
        set_socket_recv_buffer_size(&socket, size)?;
    }
    if let Some(most) = tuning.unsent {
        socket2::SockRef::from(&socket).set_tcp_notsent_lowat(most)?;
    }
    Ok(socket)
}

/// Tells the client where the server listens.
pub fn announce(peer: &Options, name: &str, address: &str) -> Result<()> {
    let draft = peer.dir.join("draft");
    fs::write(&draft, address)?;
    Ok(fs::rename(draft, peer.dir.join(name))?)
}

pub fn look_up(peer: &Options, name: &str) -> Result<String> {
    let read = || Ok(fs::read_to_string(peer.dir.join(name)).ok());
    crate::peer::wait_for("the server's address", read)
}

/// The two directions of `stream`, for messages of `size` bytes.
pub fn link<S>(stream: &RefCell<S>, size: usize) -> (Writer<'_, S>, Reader<'_, S>) {
    let writer = Writer { stream, buffer: vec![1; size] };
    (writer, Reader { stream, buffer: vec![1; size.max(LEAST_READ)], filled: 0, size })
}

pub struct Writer<'a, S> {
    stream: &'a RefCell<S>,
    buffer: Vec<u8>,
}

pub struct Reader<'a, S> {
    stream: &'a RefCell<S>,
    buffer: Vec<u8>,
    filled: usize,
    size: usize,
}

impl<S: Write> Sender for Writer<'_, S> {
    fn try_send(&mut self, size: usize, fill: impl FnOnce(&mut [u8])) -> bool {
        fill(&mut self.buffer[..size]);
        let mut rest = &self.buffer[..size];
        while !rest.is_empty() {
            match self.stream.borrow_mut().write(rest) {
                Ok(written) => rest = &rest[written..],
                Err(error) if error.kind() == ErrorKind::WouldBlock => {}
                Err(error) => panic!("cannot write: {error}"),
            }
        }
        true
    }

    fn flush(&mut self) {
        while let Err(error) = self.stream.borrow_mut().flush() {
            assert!(error.kind() == ErrorKind::WouldBlock, "cannot write: {error}");
        }
    }
}

impl<S: Read> Receiver for Reader<'_, S> {
    fn poll(&mut self, each: impl FnMut(&[u8])) -> usize {
        let outcome = self.stream.borrow_mut().read(&mut self.buffer[self.filled..]);
        match outcome {
            Ok(0) => panic!("the other side has gone"),
            Ok(read) => self.filled += read,
            Err(error) if error.kind() == ErrorKind::WouldBlock => return 0,
            Err(error) => panic!("cannot read: {error}"),
        }
        let whole = self.filled / self.size;
        if whole > 0 {
            self.buffer[..self.filled].chunks_exact(self.size).for_each(each);
            self.buffer.copy_within(whole * self.size..self.filled, 0);
            self.filled -= whole * self.size;
        }
        whole
    }
}

//! One side of a loopback TCP connection, which spins on a socket that never blocks.

use std::fs;
use std::io::{ErrorKind, Read, Write};
use std::net::{Ipv4Addr, TcpListener, TcpStream};

use anyhow::Result;
use clap::Parser;
use sidelane_peers::link::{Receiver, Sender};
use sidelane_peers::peer::{Options, pin, wait_for};

/// One read takes many small messages.
const LEAST_READ: usize = 64 << 10;

#[derive(Parser)]
struct Tcp {
    #[command(flatten)]
    peer: Options,
    /// Leave Nagle's algorithm on, which lets the kernel pack a stream's messages
    #[arg(long)]
    nagle: bool,
}

struct Writer<'a> {
    socket: &'a TcpStream,
    buffer: Vec<u8>,
}

struct Reader<'a> {
    socket: &'a TcpStream,
    buffer: Vec<u8>,
    filled: usize,
    size: usize,
}

impl Sender for Writer<'_> {
    fn try_send(&mut self, size: usize, fill: impl FnOnce(&mut [u8])) -> bool {
        fill(&mut self.buffer[..size]);
        let mut rest = &self.buffer[..size];
        while !rest.is_empty() {
            match self.socket.write(rest) {
                Ok(written) => rest = &rest[written..],
                Err(error) if error.kind() == ErrorKind::WouldBlock => {}
                Err(error) => panic!("cannot write: {error}"),
            }
        }
        true
    }
}

impl Receiver for Reader<'_> {
    fn poll(&mut self, each: impl FnMut(&[u8])) -> usize {
        match self.socket.read(&mut self.buffer[self.filled..]) {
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

fn connect(peer: &Options) -> Result<TcpStream> {
    let (draft, path) = (peer.dir.join("port.part"), peer.dir.join("port"));
    if peer.server {
        let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, 0))?;
        fs::write(&draft, listener.local_addr()?.port().to_string())?;
        fs::rename(draft, path)?;
        return Ok(listener.accept()?.0);
    }
    let port = wait_for("the server's port", || Ok(fs::read_to_string(&path).ok()))?;
    Ok(TcpStream::connect((Ipv4Addr::LOCALHOST, port.parse()?))?)
}

fn main() -> Result<()> {
    let Tcp { peer, nagle } = Tcp::parse();
    pin(peer.core)?;
    let (socket, size) = (&connect(&peer)?, peer.size);
    socket.set_nodelay(!nagle)?;
    socket.set_nonblocking(true)?;
    let writer = Writer { socket, buffer: vec![1; size] };
    let reader = Reader { socket, buffer: vec![1; size.max(LEAST_READ)], filled: 0, size };
    peer.run((writer, reader), "loopback")
}

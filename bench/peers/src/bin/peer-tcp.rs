//! One side of a bare TCP connection over loopback.

use std::cell::RefCell;
use std::io::{self, ErrorKind, Read, Write};
use std::net::TcpStream;

use anyhow::Result;
use clap::Parser;
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use sidelane_peers::peer::{Options, pin};
use sidelane_peers::socket::{self, Tuning};

#[derive(Parser)]
struct Tcp {
    #[command(flatten)]
    peer: Options,
    #[command(flatten)]
    tuning: Tuning,
    /// Wait in `poll`, which takes none of the socket's locks, and read only once it is ready
    #[arg(long)]
    poll: bool,
}

/// A socket that is asked whether it is ready before each read, with this timeout.
struct Polled(TcpStream, Option<Timespec>);

impl Read for Polled {
    fn read(&mut self, room: &mut [u8]) -> io::Result<usize> {
        match poll(&mut [PollFd::new(&self.0, PollFlags::IN)], self.1.as_ref())? {
            0 => Err(ErrorKind::WouldBlock.into()),
            _ => self.0.read(room),
        }
    }
}

impl Write for Polled {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.0.write(bytes)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

fn main() -> Result<()> {
    let Tcp { peer, tuning, poll } = Tcp::parse();
    pin(peer.core)?;
    let stream = socket::connect(&peer, &tuning)?;
    if !poll {
        return peer.run(socket::link(&RefCell::new(stream), peer.size), "loopback");
    }
    let polled = Polled(stream, (!peer.sleep).then(Timespec::default));
    peer.run(socket::link(&RefCell::new(polled), peer.size), "loopback")
}

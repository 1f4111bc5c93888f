//! What only TCP has: strangers, a stream that can be cut anywhere, and a worker that does the card's work.

mod calls;
mod containers;
mod flow;
mod hosts;
mod polling;
mod raw_peer;
mod strangers;
mod streams;

pub use hosts::fill_window;
pub use raw_peer::{HELLO, frame};

use crate::harness::*;

pub fn tests() -> Vec<Test> {
    [
        calls::tests(),
        containers::tests(),
        flow::tests(),
        hosts::tests(),
        polling::tests(),
        raw_peer::tests(),
        strangers::tests(),
        streams::tests(),
    ]
    .concat()
}

/// The `IP:PORT` of an address.
fn socket_of(address: &str) -> &str {
    address.split_once("://").unwrap().1
}

pub fn open_socket(address: &str) -> std::net::TcpStream {
    let socket = std::net::TcpStream::connect(socket_of(address)).unwrap();
    socket.set_read_timeout(Some(DEADLINE)).unwrap();
    socket.set_nodelay(true).unwrap();
    socket
}

/// For this process and those that it starts.
pub fn allow_many_descriptors() {
    use rustix::process::{Resource::Nofile, Rlimit, getrlimit, setrlimit};
    let maximum = getrlimit(Nofile).maximum;
    setrlimit(Nofile, Rlimit { current: maximum, maximum }).unwrap();
}

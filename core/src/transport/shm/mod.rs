//! Shared memory between processes of one host.
//!
//! Each side of a connection owns one segment, which only it can write, and maps the other's.
//! They meet on a Unix socket, which carries the descriptors and whose hang-up reports a death.

mod channel;
mod frames;
#[cfg(any(test, fuzzing))]
pub(crate) mod fuzzing;
mod half;
mod invitation;
mod large_ring;
mod layout;
mod link;
mod listening;
mod loans;
mod log;
#[cfg(test)]
mod model;
mod name;
mod one_sided;
mod pace;
mod poller;
mod probe;
mod rendezvous;
mod ring;
mod segment;
mod setup;
mod sleep;
mod socket;
pub(crate) mod stream;
mod volley;

pub(crate) use large_ring::LargeRings;
pub(crate) use link::Link;
use listening::ListeningSocket;
pub(crate) use log::{ChunkLoan, Log};
use one_sided::Import;
pub(crate) use poller::Poller;
pub(crate) use rendezvous::socket_path;
pub(crate) use segment::lent;
pub(crate) use setup::Setup;

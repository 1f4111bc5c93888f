//! RDMA verbs: a reliable connection set up by the RDMA connection manager.
//!
//! Frames travel in SENDs, several to a packet under load. A large message is announced by a
//! frame, and READ by the receiver from pool to pool. Foreign protocols use a [`Bare`] queue pair.

mod acceptor;
mod bare;
mod buffers;
mod card;
mod channel;
mod cm;
mod completions;
mod credit;
mod device;
mod fork;
pub(crate) mod frames;
mod heartbeat;
mod hotplug;
mod inbox;
mod landing;
mod link;
mod operation;
mod outbox;
pub(crate) mod packet;
mod packet_queue;
mod poller;
mod port;
mod presence;
mod queue_pair;
mod receives;
mod request;
pub(crate) mod rsockets;
mod setup;
mod sizes;
mod sys;
mod transfers;

pub(crate) use bare::{Arrival, Bare, Dimensions, News};
pub(crate) use link::Link;
pub(crate) use poller::Poller;
pub(crate) use setup::{Setup, card_numa_node, check_for_device};

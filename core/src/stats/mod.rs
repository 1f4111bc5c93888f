//! Counters for each worker and connection, which any thread can read while the workers run.
//!
//! ```
//! let endpoint = sidelane::Endpoint::new(&sidelane::Config::default())?;
//! let stats = endpoint.stats();
//! let text = std::thread::spawn(move || stats.snapshot().to_prometheus()).join().unwrap();
//! assert!(text.contains("sidelane_messages_sent_total"));
//! # Ok::<(), sidelane::Error>(())
//! ```

mod board;
mod calls;
mod meters;
mod prometheus;
mod server;
mod topics;

use std::collections::BTreeMap;
use std::sync::Arc;

pub(crate) use board::{Board, QueueProbe};
pub use calls::{Calls, Histogram};
pub(crate) use meters::{ConnMeters, WorkerMeters};
use serde::{Deserialize, Serialize};
pub(crate) use server::StatServer;
pub use topics::Topic;
pub(crate) use topics::TopicMeters;

/// The version of the JSON form.
const FORMAT: u32 = 1;

/// The means to read some endpoints' counters. It is cheap to clone, and can outlive them.
#[derive(Clone, derive_more::Debug)]
#[debug("Stats({} workers)", _0.len())]
pub struct Stats(Arc<[Arc<Board>]>);

impl Stats {
    pub(crate) fn of<'a>(boards: impl IntoIterator<Item = &'a Arc<Board>>) -> Self {
        Self(boards.into_iter().cloned().collect())
    }

    /// Reads them now. No worker waits for this, and it waits for none. A forked child finds none
    /// of its parent's workers.
    pub fn snapshot(&self) -> Snapshot {
        let own = self.0.iter().filter(|board| !board.origin.is_inherited());
        let workers = own.map(|board| board.read()).collect();
        Snapshot { format: FORMAT, pid: std::process::id(), workers }
    }
}

/// The counters at about one moment. Messages are counted by the end of the next poll, and a close
/// a moment after its event.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Snapshot {
    /// The version of its JSON form, which is 1.
    pub format: u32,
    /// The process, as it knows itself.
    pub pid: u32,
    /// One for each endpoint.
    pub workers: Vec<Worker>,
}

/// One endpoint's counters.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Worker {
    /// The worker's name, or `endpoint-N`.
    pub name: String,
    /// The time since it was made.
    pub uptime_ns: u64,
    /// The time in turns that did work. A turn runs from the end of one poll to the end of the next.
    pub busy_ns: u64,
    /// That as a share of its uptime, from 0 to 1.
    pub busy_share: f64,
    /// Its longest turn so far, the current one included.
    pub longest_turn_ns: u64,
    /// How long its current turn has lasted, unless it sleeps, has yet to poll or has stopped.
    pub current_turn_ns: Option<u64>,
    /// How often it has gone to sleep.
    pub sleeps: u64,
    /// The size of its pool.
    pub pool_bytes: u64,
    /// How much of that is in buffers.
    pub pool_used_bytes: u64,
    /// How much of that its connections hold, with a buffer that several hold counted once. The rest
    /// is the application's.
    #[serde(default)]
    pub pool_connection_bytes: u64,
    /// The connections that hold any of it, from the one that holds most.
    #[serde(default)]
    pub holders: Vec<Holder>,
    /// How often it has answered [`Error::PoolEmpty`](crate::Error::PoolEmpty).
    pub pool_refusals: u64,
    /// That of all its connections, open or closed.
    #[serde(flatten)]
    pub traffic: Traffic,
    /// Its calls' latency and failures.
    #[serde(default)]
    pub calls: Calls,
    /// How many connections have closed, or failed to open, for each reason.
    pub closes: BTreeMap<String, u64>,
    /// The last 16 of those, newest first.
    pub recent_closes: Vec<Close>,
    /// How many `auto://` connections have opened without a better transport: by that transport, and
    /// then by the [`FallbackCause`](crate::FallbackCause) in snake case.
    #[serde(default)]
    pub fallbacks: BTreeMap<String, BTreeMap<String, u64>>,
    /// Those that are open.
    pub connections: Vec<Connection>,
    /// Its open topics, by name.
    #[serde(default)]
    pub topics: Vec<Topic>,
    /// The messages that its own subscriptions were told they had missed.
    #[serde(default)]
    pub updates_missed: u64,
}

/// Running totals. Calls, responses, publications and their notices count as messages.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Traffic {
    /// Messages sent.
    pub messages_sent: u64,
    /// The bytes in their bodies.
    pub bytes_sent: u64,
    /// Messages received.
    pub messages_received: u64,
    /// The bytes in their bodies.
    pub bytes_received: u64,
    /// One-sided operations and scattered transfers begun.
    pub operations: u64,
    /// The bytes that they were to move.
    pub operation_bytes: u64,
    /// How often a connection has had no room for something.
    pub refusals: u64,
}

impl Traffic {
    fn add(&mut self, other: &Self) {
        self.messages_sent += other.messages_sent;
        self.bytes_sent += other.bytes_sent;
        self.messages_received += other.messages_received;
        self.bytes_received += other.bytes_received;
        self.operations += other.operations;
        self.operation_bytes += other.operation_bytes;
        self.refusals += other.refusals;
    }
}

/// One connection's counters. Its queues and credits count packets over RDMA and bytes over TCP,
/// and are as its worker last saw them. Over shared memory they are read from the rings.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Connection {
    /// The number that its [`ConnId`](crate::ConnId) shows.
    pub id: u64,
    /// As in [`Peer::address`](crate::Peer::address).
    pub peer: String,
    /// A same-host peer's process.
    pub pid: Option<u32>,
    /// What carries it, such as `shm`.
    #[serde(default)]
    pub transport: String,
    /// For `auto://`: why it has no better transport, by that transport.
    #[serde(default)]
    pub fallbacks: BTreeMap<String, String>,
    /// The peer's [`Certificate`](crate::Certificate), as that is shown.
    #[serde(default)]
    pub certificate: Option<String>,
    /// Its totals.
    #[serde(flatten)]
    pub traffic: Traffic,
    /// Messages that the peer has yet to finish with.
    pub send_queue: u64,
    /// Messages that this side has yet to finish with.
    pub receive_queue: u64,
    /// The room for sending: bytes of the ring, or packets.
    pub credits: u64,
    /// The bytes of this side's buffers that the peer holds.
    pub lent_bytes: u64,
    /// The bytes of the peer's messages that this side keeps.
    pub kept_bytes: u64,
    /// This side's calls that wait for their responses.
    pub open_calls: u64,
    /// The time since anything was sent, received or begun on it.
    pub since_progress_ns: u64,
}

/// What one connection is charged for. A buffer counts as at least 1 KiB, and for each connection
/// that holds it.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Holder {
    /// As in [`Connection`].
    pub id: u64,
    /// As in [`Connection`], if it has opened.
    pub peer: Option<String>,
    /// A same-host peer's process.
    pub pid: Option<u32>,
    /// Otherwise it is still connecting, or has closed while a live peer or the application holds on.
    pub is_open: bool,
    /// Large messages that the peer has yet to give back.
    pub lent_bytes: u64,
    /// Responses that wait for room, and messages from before it was open.
    pub queued_bytes: u64,
    /// Publications that wait for its subscriptions.
    pub backlog_bytes: u64,
    /// Messages from the peer that lie in this side's memory.
    pub kept_bytes: u64,
}

impl Holder {
    /// Of all four kinds.
    pub fn bytes(&self) -> u64 {
        self.lent_bytes + self.queued_bytes + self.backlog_bytes + self.kept_bytes
    }
}

/// A connection that has closed, or that failed to open.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Close {
    /// As in [`Connection`].
    pub id: u64,
    /// As in [`Connection`], if it opened.
    pub peer: Option<String>,
    /// The [`CloseReason`](crate::CloseReason)'s variant in snake case, such as `peer_lost`.
    pub reason: String,
    /// The reason in words.
    pub detail: String,
    /// The time since.
    pub ago_ns: u64,
}

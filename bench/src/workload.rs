//! What a run does, and whether it makes sense.

use std::time::Duration;

use sidelane::{Config, Error, Idle};

use crate::protocol::{MAX_WINDOW_BYTES, Terms};
use crate::schedule::check_rate;

/// Unless told otherwise, one-sided operations keep about this much on its way.
const BYTES_IN_FLIGHT: usize = 16 << 20;
const OPERATIONS_IN_FLIGHT: usize = 32;
const CALLS_IN_FLIGHT: usize = 1024;

/// What is measured.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Mode {
    /// Round trips.
    Latency,
    /// A stream in one direction.
    Stream,
}

/// What is timed.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Op {
    /// A message. A round trip is one each way.
    Send,
    /// A one-sided write. A round trip is one each way, each seen by its target.
    Write,
    /// A one-sided read.
    Read,
    /// Fetch-and-add, alternating with compare-and-swap when verifying.
    Atomic,
    /// A request and its response, of the same size.
    Call,
}

impl Op {
    /// Every operation.
    pub const ALL: &[Self] = &[Self::Send, Self::Write, Self::Read, Self::Atomic, Self::Call];

    /// As it is typed on the command line.
    pub fn name(self) -> &'static str {
        ["send", "write", "read", "atomic", "call"][self as usize]
    }

    fn is_one_sided(self) -> bool {
        !matches!(self, Self::Send | Self::Call)
    }
}

/// How long a run lasts, after its warm-up.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Length {
    /// This many operations, at least one.
    Count(u64),
    /// This long.
    Time(Duration),
}

/// What a run does.
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub struct Workload {
    /// Round trips or a stream.
    pub mode: Mode,
    /// The operation.
    pub op: Op,
    /// The bytes in each. Always 8 for atomics.
    pub size: usize,
    /// Whether every byte is written and checked, however large the payload.
    pub verify: bool,
    /// How long it lasts.
    pub length: Length,
    /// Operations a second, over all the connections, for an [open loop](crate::OpenLoop).
    pub rate: Option<f64>,
    /// The connections that the traffic goes round.
    pub connections: usize,
    /// Further connections, which stay silent.
    pub idle_connections: usize,
    /// The most operations that are unfinished at once, over all the connections.
    pub in_flight: Option<usize>,
    /// Whether to keep each interval's figures, which takes some work on the calling thread.
    pub keeps_timeline: bool,
}

impl Workload {
    /// The largest payload.
    pub const MAX_SIZE: usize = 1 << 30;
    /// The highest `in_flight`.
    pub const MAX_IN_FLIGHT: usize = 1 << 16;

    /// Two seconds on one connection, as fast as it will go, without verifying.
    pub fn new(mode: Mode, op: Op, size: usize) -> Self {
        Self {
            mode,
            op,
            size: if op == Op::Atomic { 8 } else { size },
            verify: false,
            length: Length::Time(Duration::from_secs(2)),
            rate: None,
            connections: 1,
            idle_connections: 0,
            in_flight: None,
            keeps_timeline: false,
        }
    }

    /// Checks that it makes sense, and that a client with these settings can run it.
    ///
    /// # Errors
    ///
    /// [`Error::Invalid`], with the cause and the remedy.
    pub fn check(&self, config: &Config) -> sidelane::Result<()> {
        let refuse = |why: String| Err(Error::Invalid(why));
        let Self { size, connections, .. } = *self;
        self.rate.map_or(Ok(()), check_rate)?;
        // A pool is rounded up to whole pages. The run itself knows the exact limit.
        let pool = setting(config, "pool.size").next_multiple_of(2 << 20);
        if size > Self::MAX_SIZE {
            return refuse("size: the most is 1GiB".to_owned());
        } else if size >= pool {
            return refuse(format!("size: {size} bytes do not fit in the pool; raise pool.size"));
        }
        let (total, most) = (self.total_connections(), setting(config, "limits.connections"));
        if connections == 0 {
            return refuse("connections: a run needs at least 1".to_owned());
        } else if total > most {
            return refuse(format!(
                "{total} connections are more than the limit of {most}; raise limits.connections on both sides"
            ));
        }
        if let Some(in_flight) = self.in_flight {
            let operations = setting(config, "connection.operations");
            if self.is_unanswered() {
                return refuse("in-flight: nothing answers a stream of sends, so none is ever waited for; leave it out, or measure latency".to_owned());
            } else if !(1..=Self::MAX_IN_FLIGHT).contains(&in_flight) {
                return refuse(format!("in-flight: choose from 1 to {}", Self::MAX_IN_FLIGHT));
            } else if self.op.is_one_sided() && in_flight > operations * connections {
                return refuse(format!(
                    "in-flight: a connection has at most {operations} unfinished operations; raise connection.operations"
                ));
            }
        }
        if self.op.is_one_sided() && size * self.slots() * connections > MAX_WINDOW_BYTES {
            return refuse("the windows would take more than 4GiB; lower the size, the connections or the number in flight".to_owned());
        }
        Ok(())
    }

    pub(crate) fn total_connections(&self) -> usize {
        self.connections.saturating_add(self.idle_connections)
    }

    pub(crate) fn is_unanswered(&self) -> bool {
        (self.mode, self.op) == (Mode::Stream, Op::Send)
    }

    /// How many may be unfinished at once, if the benchmark sets a limit of its own.
    pub(crate) fn most_in_flight(&self) -> Option<usize> {
        let on_each = if self.op == Op::Call { CALLS_IN_FLIGHT } else { OPERATIONS_IN_FLIGHT };
        let by_size =
            (BYTES_IN_FLIGHT / self.size.max(1)).clamp(1, on_each * self.connections.max(1));
        self.in_flight.or(match (self.mode, self.op, self.rate) {
            (Mode::Latency, _, None) => Some(1),
            (_, Op::Send, _) | (_, Op::Read | Op::Atomic | Op::Call, Some(_)) => None,
            _ => Some(by_size),
        })
    }

    /// Whether each write keeps a slot of the window until its target has answered.
    pub(crate) fn writes_hold_slots(&self) -> bool {
        self.op == Op::Write && (self.verify || self.mode == Mode::Latency)
    }

    fn slots(&self) -> usize {
        match (self.op, self.most_in_flight()) {
            // Two, so that a stale read shows.
            (Op::Read, _) => 2,
            (_, Some(most)) if self.writes_hold_slots() => {
                most.div_ceil(self.connections).next_power_of_two()
            }
            _ => 1,
        }
    }

    pub(crate) fn terms(&self, client_idle: Idle) -> Terms {
        let Self { mode, op, size, verify, .. } = *self;
        let slots = self.slots();
        // Watching many windows would be measured in place of the writes, and a payload of a few
        // bytes could pass for an earlier one in its slot.
        let is_hard_to_watch = self.connections > 1 || size == 0 || (size < 8 && slots > 1);
        let always_notifies = verify || (mode == Mode::Latency && is_hard_to_watch);
        let client_sleeps = client_idle != Idle::Spin;
        Terms { mode, op, size, verify, slots, always_notifies, client_sleeps }
    }
}

pub(crate) fn setting(config: &Config, key: &str) -> usize {
    config.number(key).expect("the key has a default")
}

//! The pieces of work that are timed in alternating rounds.

use clap::ValueEnum;
use serde::{Deserialize, Serialize};

use crate::options::{Options, Transport};
use crate::tcp;

pub const SMALL: usize = 32;
const KIB: usize = 1 << 10;
pub const LARGE: usize = 1 << 20;
pub const LARGEST: usize = 16 << 20;
pub const CONNECTIONS: u64 = 1000;
const MORE_CONNECTIONS: u64 = 4000;
const STREAMS: u64 = 64;
pub const SLOW_RATE: u64 = 1000;
const MODERATE_RATE: u64 = 100_000;
pub const FAST_RATE: u64 = 1_000_000;

#[derive(Clone, Copy, PartialEq, ValueEnum)]
pub enum Group {
    /// 32 B round trip. For rdma: send, write and read
    RoundTrip,
    /// 32 B one way, on one connection and round 64. For rdma: posts, signalled completions and the bytes in flight
    Rate,
    /// 1 MiB round trip, every byte written and read. For rdma: write bandwidth, READs for 4 and 8
    /// KiB, and posts for scattered pieces. For tcp: 1 MiB one way
    Large,
    /// 1 MiB and 16 MiB round trips, only stamped
    Stamped,
    /// p50, p99 and p99.9 of 32 B at 1,000, 100,000 and 1,000,000 a second
    Tail,
    /// Round trips of every size, written and read
    Sweep,
    /// Round trips beside 1,000 idle connections, and on one of 1,000 and of 4,000. For tcp: beside 4,000
    Idle,
    /// 32 B calls, one at a time and pipelined
    Calls,
    /// 32 B round trip between sleeping Tokio tasks
    Tokio,
    /// 32 B calls from 256 Tokio tasks. For tcp: typed ones
    Tasks,
    /// The cost of publishing 32 B and 1 KiB to one subscriber and to eight, and 1 MiB to eight
    Fanout,
    /// 32 B round trip between C programs
    C,
    /// Memory for many connections, and for a long run. For tcp: for each idle connection
    Memory,
    /// For rdma: instructions for a message sent and one received
    Instructions,
    /// For tcp: 32 B round trip between sides that sleep
    Sleeping,
    /// For tcp: 1 MiB one way over TLS
    Tls,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Work {
    /// Closed loop, with every byte written and read.
    RoundTrip {
        size: usize,
    },
    Stream,
    /// One way, with each message on the next connection.
    RoundRobin,
    Stamped {
        size: usize,
    },
    /// Open loop.
    Paced {
        rate: u64,
    },
    FromC {
        is_polled: bool,
    },
    BesideIdle,
    FirstMessage,
    FirstAmongMore,
    Call,
    PipelinedCalls,
    /// Through handles, with a task for each on the server.
    TaskCalls,
    Sleeping {
        shares_core: bool,
    },
    Publish {
        size: usize,
    },
    PublishToOne {
        size: usize,
    },
    Tcp(tcp::Work),
}

/// What is read from a round.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Metric {
    Mean,
    P50,
    P99,
    P99_9,
    Rate,
    /// Of messages of [`LARGE`] bytes.
    Bandwidth,
}

impl Work {
    pub const SMALL_ROUND_TRIP: Self = Self::RoundTrip { size: SMALL };
    pub const SMALL_PUBLISH: Self = Self::Publish { size: KIB };

    /// What the options ask for, with the work that its targets are held against.
    pub fn chosen(options: &Options) -> Vec<Self> {
        if options.transport == Transport::Tcp {
            return tcp::Work::chosen(options).map(Self::Tcp).collect();
        }
        let sweep = options.sizes.iter().map(|&size| Self::RoundTrip { size }).collect();
        let groups = [
            (Group::RoundTrip, vec![Self::SMALL_ROUND_TRIP]),
            (Group::Rate, vec![Self::Stream, Self::RoundRobin]),
            (Group::Large, vec![Self::RoundTrip { size: LARGE }]),
            (Group::Stamped, vec![Self::SMALL_ROUND_TRIP]),
            (Group::Stamped, [LARGE, LARGEST].map(|size| Self::Stamped { size }).into()),
            (
                Group::Tail,
                [SLOW_RATE, MODERATE_RATE, FAST_RATE].map(|rate| Self::Paced { rate }).into(),
            ),
            (Group::Idle, vec![Self::SMALL_ROUND_TRIP, Self::BesideIdle]),
            (Group::Idle, vec![Self::FirstMessage, Self::FirstAmongMore]),
            (
                Group::Calls,
                vec![Self::SMALL_ROUND_TRIP, Self::Stream, Self::Call, Self::PipelinedCalls],
            ),
            (Group::Tokio, [false, true].map(|shares_core| Self::Sleeping { shares_core }).into()),
            (Group::Tasks, vec![Self::PipelinedCalls, Self::TaskCalls]),
            (Group::Fanout, [SMALL, KIB].map(|size| Self::PublishToOne { size }).into()),
            (Group::Fanout, [SMALL, KIB, LARGE].map(|size| Self::Publish { size }).into()),
            (Group::C, vec![Self::SMALL_ROUND_TRIP]),
            (Group::C, [false, true].map(|is_polled| Self::FromC { is_polled }).into()),
            (Group::Sweep, sweep),
        ];
        let mut chosen = Vec::new();
        for (_, works) in groups.into_iter().filter(|(group, _)| options.includes(*group)) {
            for work in works {
                if !chosen.contains(&work) {
                    chosen.push(work);
                }
            }
        }
        chosen
    }

    pub fn size(self) -> usize {
        match self {
            Self::RoundTrip { size } | Self::Stamped { size } | Self::Publish { size } => size,
            Self::PublishToOne { size } => size,
            Self::Tcp(work) => work.size(),
            _ => SMALL,
        }
    }

    pub fn is_one_way(self) -> bool {
        self != Self::PipelinedCalls
            && !self.is_from_tasks()
            && self.metrics()[0].is_better_higher()
    }

    pub fn is_from_tasks(self) -> bool {
        matches!(self, Self::TaskCalls | Self::Tcp(tcp::Work::TypedCalls))
    }

    /// Those that carry its traffic.
    pub fn connections(self) -> u64 {
        match self {
            Self::RoundRobin => STREAMS,
            Self::FirstMessage => CONNECTIONS,
            Self::FirstAmongMore => MORE_CONNECTIONS,
            _ => 1,
        }
    }

    pub fn verifies(self) -> bool {
        matches!(
            self,
            Self::RoundTrip { .. } | Self::Publish { size: ..=KIB } | Self::PublishToOne { .. }
        )
    }

    pub fn subscribers(self) -> Option<usize> {
        match self {
            Self::Publish { .. } => Some(8),
            Self::PublishToOne { .. } => Some(1),
            _ => None,
        }
    }

    pub fn rate(self) -> Option<u64> {
        match self {
            Self::Paced { rate } => Some(rate),
            Self::FirstMessage | Self::FirstAmongMore => Some(SLOW_RATE),
            _ => None,
        }
    }

    pub fn milliseconds(self, closed_loop: u64) -> u64 {
        match self {
            Self::Paced { rate: SLOW_RATE } => 3000,
            Self::Paced { .. } => 200,
            // One message for each connection.
            Self::FirstMessage | Self::FirstAmongMore => 1000 * self.connections() / SLOW_RATE,
            _ => closed_loop,
        }
    }

    /// Whether a round is too long to count on the cores staying where they are. Those that
    /// sleep are moved all the time.
    pub fn outlasts_placements(self) -> bool {
        self.rate() == Some(SLOW_RATE)
            || matches!(self, Self::Sleeping { .. } | Self::Tcp(tcp::Work::SleepingRoundTrip))
    }

    /// Whether it gets more rounds than the rest.
    pub fn is_headline(self) -> bool {
        matches!(
            self,
            Self::Stream
                | Self::RoundRobin
                | Self::RoundTrip { size: SMALL | LARGE }
                | Self::FromC { .. }
                | Self::Call
                | Self::Sleeping { shares_core: false }
        )
    }

    pub fn metrics(self) -> &'static [Metric] {
        match self {
            Self::Stream | Self::RoundRobin | Self::PipelinedCalls | Self::TaskCalls => {
                &[Metric::Rate]
            }
            Self::Paced { .. } => &[Metric::P50, Metric::P99, Metric::P99_9],
            Self::FirstMessage | Self::FirstAmongMore => &[Metric::P50],
            Self::Tcp(work) => work.metrics(),
            _ => &[Metric::Mean],
        }
    }

    pub fn title(self, metric: Metric) -> String {
        let size = size_name(self.size());
        match self {
            Self::RoundTrip { .. } => format!("{size} round trip"),
            Self::Stream => format!("{size} one way"),
            Self::Stamped { .. } => format!("{size} round trip, only stamped"),
            Self::RoundRobin => format!("{size} one way, round {STREAMS} connections"),
            Self::Paced { rate } => format!("{size} at {}/s, {}", with_commas(rate), metric.name()),
            Self::FromC { is_polled: false } => format!("{size} round trip, in C on workers"),
            Self::FromC { is_polled: true } => format!("{size} round trip, in C loops that poll"),
            Self::BesideIdle => format!("{size} round trip beside 1,000 idle connections"),
            Self::FirstMessage | Self::FirstAmongMore => {
                format!("First {size} on an idle one of {}, p50", with_commas(self.connections()))
            }
            Self::Call => format!("{size} call and response"),
            Self::PipelinedCalls => format!("{size} calls, 1,024 in flight"),
            Self::TaskCalls => format!("{size} calls from 256 Tokio tasks, to a task for each"),
            Self::Sleeping { shares_core } => {
                let cores = if shares_core { "one core" } else { "two cores" };
                format!("{size} round trip, sleeping Tokio tasks on {cores}")
            }
            Self::Publish { .. } => {
                let stamped = if self.verifies() { "" } else { ", only stamped," };
                format!("Publishing {size}{stamped} to eight: the publisher's time")
            }
            Self::PublishToOne { .. } => format!("Publishing {size} to one: the publisher's time"),
            Self::Tcp(work) => work.title().to_owned(),
        }
    }
}

impl Metric {
    fn name(self) -> &'static str {
        match self {
            Self::Mean => "mean",
            Self::P50 => "p50",
            Self::P99 => "p99",
            Self::P99_9 => "p99.9",
            Self::Rate => "rate",
            Self::Bandwidth => "bandwidth",
        }
    }

    pub fn is_better_higher(self) -> bool {
        matches!(self, Self::Rate | Self::Bandwidth)
    }

    /// From an object with the keys of `sidelane bench --json`.
    pub fn read(self, figures: &serde_json::Value) -> Option<f64> {
        match self {
            Self::Rate => figures["messages_per_s"].as_f64(),
            Self::Bandwidth => Self::Rate.read(figures).map(|rate| rate * LARGE as f64),
            _ => figures["round_trip_ns"][self.name().replace('.', "_")].as_f64(),
        }
    }
}

fn with_commas(number: u64) -> String {
    match number {
        ..1000 => number.to_string(),
        _ => format!("{},{:03}", with_commas(number / 1000), number % 1000),
    }
}

pub fn size_name(size: usize) -> String {
    match size.trailing_zeros() {
        20.. => format!("{} MiB", size >> 20),
        10.. => format!("{} KiB", size >> 10),
        _ => format!("{size} B"),
    }
}

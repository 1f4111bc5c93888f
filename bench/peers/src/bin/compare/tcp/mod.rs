//! The comparison over loopback TCP: its work, each contestant's settings, and Sidelane's runs.

mod runs;
mod settings;

use serde::{Deserialize, Serialize};

pub use self::runs::{certify, idle_memory, round};
use crate::contestant::Contestant::{self, Bare, Omq, OmqThread, Sidelane, Tonic, Ucp, Zeromq};
use crate::options::Options;
use crate::work::{Group, LARGE, Metric, SMALL};

pub const CONTESTANTS: [Contestant; 7] = [Bare, Sidelane, Ucp, Omq, OmqThread, Zeromq, Tonic];
pub const IDLE_CONNECTIONS: u64 = 4000;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Work {
    RoundTrip,
    SleepingRoundTrip,
    Stream,
    Bulk,
    EncryptedBulk,
    BesideIdle,
    TypedCalls,
}

impl Work {
    /// What the options ask for, with the work that its targets are held against.
    pub fn chosen(options: &Options) -> impl Iterator<Item = Self> {
        let all: [(_, &[_]); _] = [
            (Self::RoundTrip, &[Group::RoundTrip, Group::Idle]),
            (Self::SleepingRoundTrip, &[Group::Sleeping]),
            (Self::Stream, &[Group::Rate]),
            (Self::Bulk, &[Group::Large]),
            (Self::EncryptedBulk, &[Group::Tls]),
            (Self::BesideIdle, &[Group::Idle]),
            (Self::TypedCalls, &[Group::Tasks]),
        ];
        let is_wanted = |groups: &[Group]| groups.iter().any(|&group| options.includes(group));
        all.into_iter().filter(move |(_, groups)| is_wanted(groups)).map(|(work, _)| work)
    }

    pub fn size(self) -> usize {
        if self.metrics() == [Metric::Bandwidth] { LARGE } else { SMALL }
    }

    pub fn metrics(self) -> &'static [Metric] {
        match self {
            Self::Stream | Self::TypedCalls => &[Metric::Rate],
            Self::Bulk | Self::EncryptedBulk => &[Metric::Bandwidth],
            _ => &[Metric::Mean],
        }
    }

    pub fn title(self) -> &'static str {
        match self {
            Self::RoundTrip => "32 B round trip, spinning",
            Self::SleepingRoundTrip => "32 B round trip, sleeping",
            Self::Stream => "32 B one way",
            Self::Bulk => "1 MiB one way, only stamped",
            Self::EncryptedBulk => "1 MiB one way over TLS, only stamped",
            Self::BesideIdle => "32 B round trip beside 4,000 idle connections",
            Self::TypedCalls => "32 B typed calls from 256 Tokio tasks",
        }
    }
}

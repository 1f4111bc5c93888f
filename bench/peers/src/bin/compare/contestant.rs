//! Who takes part in what, and with which settings.

use clap::ValueEnum;
use serde::{Deserialize, Serialize};

use crate::work::{SLOW_RATE, SMALL, Work};

/// The longest message of UCX's `am_short` over shared memory.
const UCT_SHORT: usize = 100;
/// From about this size Aeron's driver must make room more often, and a term may be too short.
const AERON_LARGE: usize = 64 << 10;

#[derive(
    Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, ValueEnum, Serialize, Deserialize,
)]
#[serde(rename_all = "snake_case")]
pub enum Contestant {
    Floor,
    Bare,
    Sidelane,
    Aeron,
    Ucp,
    Uct,
    Iceoryx2,
    Tcp,
    Unix,
    Perftest,
    Omq,
    OmqThread,
    Zeromq,
    Channels,
    Tonic,
}

impl Contestant {
    pub const SHARED_MEMORY: [Self; 9] = [
        Self::Floor,
        Self::Sidelane,
        Self::Aeron,
        Self::Ucp,
        Self::Uct,
        Self::Iceoryx2,
        Self::Tcp,
        Self::Unix,
        Self::Channels,
    ];

    pub fn name(self) -> &'static str {
        match self {
            Self::Floor => "Floor",
            Self::Sidelane => "Sidelane",
            Self::Aeron => "Aeron",
            Self::Ucp => "UCX ucp",
            Self::Uct => "UCX uct",
            Self::Iceoryx2 => "iceoryx2",
            Self::Tcp => "TCP",
            Self::Unix => "Unix",
            Self::Perftest => "perftest",
            Self::Bare => "Bare",
            Self::Omq => "OMQ",
            Self::OmqThread => "OMQ, I/O thread",
            Self::Zeromq => "ZeroMQ",
            Self::Channels => "Tokio channels",
            Self::Tonic => "tonic",
        }
    }

    pub fn is_peer(self) -> bool {
        !matches!(self, Self::Floor | Self::Bare | Self::Sidelane)
    }

    pub fn touches_payload(self) -> bool {
        !matches!(self, Self::Ucp | Self::Uct | Self::Perftest)
    }

    pub fn takes_part(self, work: Work) -> bool {
        match (self, work) {
            (_, Work::Tcp(work)) => !work.settings(self).is_empty(),
            (Self::Sidelane, _) => true,
            (Self::Unix, _) => matches!(work, Work::Sleeping { .. }),
            (Self::Channels, _) => work == Work::TaskCalls,
            (Self::Uct, Work::RoundTrip { size }) => size <= UCT_SHORT,
            (_, Work::RoundTrip { .. } | Work::Stream) => true,
            (Self::Floor | Self::Iceoryx2, Work::Stamped { .. }) => true,
            (Self::Floor | Self::Aeron, Work::Paced { .. }) => true,
            (Self::Aeron | Self::Iceoryx2, Work::Publish { .. }) => work.verifies(),
            (Self::Tcp, Work::FirstMessage) => true,
            _ => false,
        }
    }

    /// Arguments for its program. The best can depend on the placement, so where there are several
    /// sets, each gets rounds of its own and the table shows the best.
    pub fn settings(self, work: Work) -> Vec<String> {
        let listed: &[&str] = match (self, work) {
            (_, Work::Tcp(work)) => work.settings(self),
            (_, Work::Sleeping { .. } | Work::TaskCalls) => &["", "--threaded"],
            (Self::Floor, Work::Stream) => &[
                "--slots 65536 --batch 256 --pauses 64",
                "--slots 65536 --batch 256 --pauses 64 --prefetch 32",
            ],
            (Self::Floor, Work::RoundTrip { .. }) => &["--slots 1", "--slots 4"],
            (Self::Floor, Work::Stamped { .. }) => &["--slots 1"],
            (Self::Aeron, Work::Stream) => {
                &["--term 16m --nap 100us", "--term 16m --nap 100us --pauses 64"]
            }
            // With no core to spare, each waking of the driver interrupts one side.
            (Self::Aeron, Work::Paced { rate: SLOW_RATE }) => &["--nap 20ms"],
            (Self::Aeron, Work::Paced { .. }) => &["--nap 1ms", "--nap 20ms"],
            (Self::Aeron, Work::RoundTrip { size: SMALL }) => &["--pauses 0", "--pauses 1"],
            (Self::Aeron, Work::RoundTrip { size: size @ AERON_LARGE.. }) => {
                let term = (8 * size).next_power_of_two().max(16 << 20);
                return vec![format!("--term {term} --nap 200us")];
            }
            (Self::Iceoryx2, Work::Stream) => &["--queue 16384 --pauses 64"],
            (Self::Iceoryx2, Work::Publish { .. }) => &["--queue 256 --alignment 64"],
            (Self::Iceoryx2, _) => &["--loan-ahead --alignment 64"],
            (Self::Tcp, Work::Stream) => &["", "--nagle"],
            _ => &[""],
        };
        listed.iter().map(|&settings| settings.to_owned()).collect()
    }
}

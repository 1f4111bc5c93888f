//! Who takes part in what, and with which settings.

use clap::ValueEnum;
use serde::{Deserialize, Serialize};

use crate::work::{SMALL, Work};

/// The longest message of UCX's `am_short` over shared memory.
const UCT_SHORT: usize = 100;

#[derive(
    Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, ValueEnum, Serialize, Deserialize,
)]
#[serde(rename_all = "snake_case")]
pub enum Contestant {
    Floor,
    Sidelane,
    Aeron,
    Ucp,
    Uct,
    Iceoryx2,
    Tcp,
    Perftest,
}

impl Contestant {
    pub const SHARED_MEMORY: [Self; 7] =
        [Self::Floor, Self::Sidelane, Self::Aeron, Self::Ucp, Self::Uct, Self::Iceoryx2, Self::Tcp];

    pub fn name(self) -> &'static str {
        match self {
            Self::Floor => "Floor",
            Self::Sidelane => "Sidelane",
            Self::Aeron => "Aeron",
            Self::Ucp => "UCX ucp",
            Self::Uct => "UCX uct",
            Self::Iceoryx2 => "iceoryx2",
            Self::Tcp => "TCP",
            Self::Perftest => "perftest",
        }
    }

    pub fn is_peer(self) -> bool {
        !matches!(self, Self::Floor | Self::Sidelane)
    }

    pub fn touches_payload(self) -> bool {
        !matches!(self, Self::Ucp | Self::Uct | Self::Perftest)
    }

    pub fn takes_part(self, work: Work) -> bool {
        match (self, work) {
            (Self::Sidelane, _) => true,
            (Self::Uct, Work::RoundTrip { size }) => size <= UCT_SHORT,
            (_, Work::RoundTrip { .. } | Work::Stream) => true,
            (Self::Floor | Self::Iceoryx2, Work::Stamped { .. }) => true,
            (Self::Floor | Self::Aeron, Work::Paced { .. }) => true,
            (Self::Tcp, Work::FirstMessage) => true,
            _ => false,
        }
    }

    /// Arguments for its program. Where there are several sets, each gets rounds of its own, and
    /// the table shows the best.
    pub fn settings(self, work: Work) -> Vec<String> {
        let size = work.size();
        let listed: &[&str] = match (self, work) {
            (Self::Floor, Work::Stream) => &["--slots 4096 --batch 64 --pauses 16"],
            (Self::Floor, _) if size <= SMALL => &[""],
            (Self::Floor, _) => &["--slots 1"],
            (Self::Aeron, Work::Stream) => &["--term 16m --nap 100us"],
            (Self::Aeron, _) => {
                return vec![format!(
                    "--term {} --nap 1ms",
                    (8 * size).next_power_of_two().max(16 << 20)
                )];
            }
            (Self::Iceoryx2, Work::Stream) => &["--queue 1024"],
            _ => &[""],
        };
        listed.iter().map(|&settings| settings.to_owned()).collect()
    }
}

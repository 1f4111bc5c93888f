//! Each contestant's best settings over loopback, as found with `--try`.

use super::Work::{self, *};
use crate::contestant::Contestant::{self, Bare, Omq, OmqThread, Sidelane, Tonic, Ucp, Zeromq};

impl Work {
    /// None if the contestant takes no part. One that is quicker asleep may sleep in any work.
    pub fn settings(self, contestant: Contestant) -> &'static [&'static str] {
        match (contestant, self) {
            (Sidelane, TypedCalls) => &["", "--threaded"],
            (Tonic, TypedCalls) => {
                &["--direct", "--direct --connections 2", "--direct --connections 4"]
            }
            (Sidelane, _) => &[""],
            (Bare, RoundTrip) => &["", "--pauses 16"],
            (Bare, SleepingRoundTrip) => &["", "--poll"],
            (Ucp | OmqThread | Zeromq, SleepingRoundTrip) => &[""],
            (Bare, Bulk) => &["", "--poll", "--sleep"],
            (Bare, EncryptedBulk) => {
                &["--sleep", "--read-ahead 262144", "--read-ahead 65536 --batch 262144"]
            }
            (Ucp, RoundTrip) => &["", "-t tag_lat"],
            (Ucp, Stream) => &["UCX_TCP_NODELAY=n"],
            (Ucp, Bulk) => &["-t ucp_put_bw", "UCX_TCP_TX_SEG_SIZE=256k UCX_TCP_RX_SEG_SIZE=256k"],
            (Omq, RoundTrip | SleepingRoundTrip) => &["--exclusive"],
            (Omq, Stream) => &["--sleep"],
            (Omq, Bulk) => &["--queue 4", "--sleep --queue 4 --buffers 2000000"],
            (OmqThread | Zeromq, RoundTrip) => &["--sleep"],
            (OmqThread, Stream) => &["--sleep --queue 16384"],
            (OmqThread, Bulk) => &["--sleep --queue 4", "--sleep --queue 16 --roam"],
            (Zeromq, Stream) => &["--sleep --queue 100000"],
            (Zeromq, Bulk) => &["--sleep --queue 4"],
            _ => &[],
        }
    }
}

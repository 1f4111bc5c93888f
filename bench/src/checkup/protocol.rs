//! What a checkup's client asks of its server.
//!
//! The server's hello has a window. It sends each message back, and answers a notification with the
//! [`digest`] of as many of the window's bytes as the notice says. All else is a call.

use serde::{Deserialize, Serialize};
use sidelane::{ConnId, Endpoint, doctor};

use crate::payload::Pattern;

/// Room for the longest operation, with untouched bytes around it.
pub(super) const WINDOW: usize = 3 << 19;

/// Answers with the request.
pub(super) const ECHO: u32 = 0;
/// Answers with the server's [`Side`], as JSON.
pub(super) const DESCRIBE: u32 = 1;
/// Fills the window with the [`payload`] of the request's number.
pub(super) const FILL: u32 = 2;
/// Answers with the [`digest`] of as many of the window's bytes as the request's number says.
pub(super) const DIGEST: u32 = 3;
/// Answers once the window is revoked.
pub(super) const REVOKE: u32 = 4;
/// Grants the window again.
pub(super) const GRANT: u32 = 5;

/// One end of the connection.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub(super) struct Side {
    #[serde(flatten)]
    pub(super) host: Host,
    #[serde(flatten)]
    pub(super) connection: doctor::Connection,
    pub(super) pool_free_bytes: usize,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub(super) struct Host {
    pub(super) version: String,
    pub(super) kernel: String,
    pub(super) machine: String,
}

impl Host {
    pub(super) fn here() -> Self {
        let system = rustix::system::uname();
        Self {
            version: env!("CARGO_PKG_VERSION").to_owned(),
            kernel: system.release().to_string_lossy().into_owned(),
            machine: system.machine().to_string_lossy().into_owned(),
        }
    }
}

impl Side {
    pub(super) fn of(endpoint: &mut Endpoint, conn: ConnId) -> Option<Self> {
        let connection = doctor::describe(endpoint, conn)?;
        Some(Self { host: Host::here(), connection, pool_free_bytes: endpoint.pool_free() })
    }
}

pub(super) fn payload(len: usize, number: u64) -> Vec<u8> {
    let mut bytes = vec![0; len];
    Pattern::new(len, true).fill(&mut bytes, number);
    bytes
}

/// Changes with any one word, and with the order of two. It is the same in every build.
pub(super) fn digest(bytes: &[u8]) -> [u8; 8] {
    let (words, rest) = bytes.as_chunks::<8>();
    let words = words.iter().map(|word| u64::from_le_bytes(*word));
    let mix =
        |sum: u64, word: u64| (sum ^ word).wrapping_mul(0x9e37_79b9_7f4a_7c15).rotate_left(29);
    words.chain(rest.iter().map(|byte| u64::from(*byte))).fold(1, mix).to_le_bytes()
}

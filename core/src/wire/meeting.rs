//! The notes that pass in an `auto://` meeting, between the client's hello and its end.
//!
//! ```text
//! 0    2      3           4
//! | SL | kind | transport | 1 invite: port 2, name 8, the client's proof 16, the server's proof 16
//!                           2 ready:  nothing
//!                           3 failed: cause 1, text
//!                           4 moved:  the application's bytes of the server's hello
//! ```

use super::Violation;
use super::hello::{MAGIC, MAX_DATA, little_endian};
use super::refusal::printable;
use crate::{Fallback, FallbackCause, Transport};

/// Its length travels in one byte.
const MAX_LEN: usize = 255;
const MAX_REASON: usize = MAX_LEN - 5;
/// Each travels as its position.
const TRANSPORTS: [Transport; 4] =
    [Transport::Shm, Transport::Rdma, Transport::Tcp, Transport::Tls];
const CAUSES: [FallbackCause; 5] = [
    FallbackCause::Failed,
    FallbackCause::Unlisted,
    FallbackCause::Unreachable,
    FallbackCause::Refused,
    FallbackCause::TimedOut,
];

/// Random numbers that serve for one move.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Token {
    /// Names the local socket. Every user of the host can see that, so it proves nothing.
    pub(crate) name: u64,
    pub(crate) client_proof: u128,
    pub(crate) server_proof: u128,
}

impl Token {
    pub(crate) const LEN: usize = 40;

    pub(crate) fn from_bytes(bytes: &[u8; Self::LEN]) -> Self {
        let unproved = Self { name: little_endian(&bytes[..8]), client_proof: 0, server_proof: 0 };
        unproved.with_proofs(bytes.last_chunk().expect("they follow the name"))
    }

    pub(crate) fn with_proofs(self, bytes: &[u8; 32]) -> Self {
        let proof = |at: usize| u128::from_le_bytes(std::array::from_fn(|step| bytes[at + step]));
        Self { client_proof: proof(0), server_proof: proof(16), ..self }
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) enum Note {
    /// The server listens for this client on that transport.
    Invite { transport: Transport, port: u16, token: Token },
    /// The client has its link there.
    Ready(Transport),
    /// From the client it is a report, and from the server the verdict.
    Failed(Fallback),
    /// The server has its link too, and the meeting is over.
    Moved { transport: Transport, data: Vec<u8> },
}

/// As much of a reason as a note holds.
pub(crate) fn shortened(reason: &str) -> String {
    let mut reason = printable(reason.as_bytes());
    while reason.len() > MAX_REASON {
        reason.pop();
    }
    reason
}

fn position<T: PartialEq>(all: &[T], one: &T) -> u8 {
    all.iter().position(|other| other == one).expect("each has a number") as u8
}

impl Note {
    pub(crate) fn encode(&self) -> Vec<u8> {
        let (kind, transport, rest) = match self {
            Self::Invite { transport, port, token } => {
                let proofs = [token.client_proof, token.server_proof].map(u128::to_le_bytes);
                let parts = [&port.to_le_bytes()[..], &token.name.to_le_bytes(), &proofs.concat()];
                (1, transport, parts.concat())
            }
            Self::Ready(transport) => (2, transport, Vec::new()),
            Self::Failed(Fallback { transport, cause, reason }) => {
                (3, transport, [&[position(&CAUSES, cause)], shortened(reason).as_bytes()].concat())
            }
            Self::Moved { transport, data } => (4, transport, data.clone()),
        };
        [&MAGIC[..], &[kind, position(&TRANSPORTS, transport)], &rest].concat()
    }

    pub(crate) fn decode(bytes: &[u8]) -> Result<Self, Violation> {
        const MALFORMED: Violation = "a note of the meeting is malformed";
        let Some([kind, transport, rest @ ..]) = bytes.strip_prefix(&MAGIC) else {
            return Err(MALFORMED);
        };
        let transport = *TRANSPORTS.get(usize::from(*transport)).ok_or(MALFORMED)?;
        Ok(match (kind, rest) {
            (1, [low, high, token @ ..]) => Self::Invite {
                transport,
                port: u16::from_le_bytes([*low, *high]),
                token: Token::from_bytes(token.first_chunk().ok_or(MALFORMED)?),
            },
            (2, _) => Self::Ready(transport),
            (3, [cause, text @ ..]) => Self::Failed(Fallback {
                transport,
                cause: *CAUSES.get(usize::from(*cause)).unwrap_or(&FallbackCause::Failed),
                reason: shortened(&printable(text)),
            }),
            (4, data) if data.len() <= MAX_DATA => Self::Moved { transport, data: data.to_vec() },
            _ => return Err(MALFORMED),
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_invitation_is_laid_out_as_documented() {
        let bytes = [&b"SL\x01\x01\x2f\x1d"[..], &[1; 8], &[2; 16], &[3; 16]].concat();
        let [client_proof, server_proof] = [2, 3].map(|byte| u128::from_le_bytes([byte; 16]));
        let token = Token { name: u64::from_le_bytes([1; 8]), client_proof, server_proof };
        let note = Note::Invite { transport: Transport::Rdma, port: 7471, token };
        assert_eq!((note.encode(), Note::decode(&bytes)), (bytes.clone(), Ok(note)));
        assert!(Note::decode(&bytes[..bytes.len() - 1]).is_err());
    }

    #[test]
    fn a_reason_is_cut_between_characters_and_stays_text() {
        let (transport, cause) = (Transport::Shm, FallbackCause::Refused);
        let note = |reason| Note::Failed(Fallback { transport, cause, reason });
        let bytes = note(format!("\x1b{}", "é".repeat(200))).encode();
        assert_eq!(Note::decode(&bytes), Ok(note(format!("?{}", "é".repeat(124)))));
    }
}

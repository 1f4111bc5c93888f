//! The private data of a reject.
//!
//! ```text
//! 0    2         3      4      8          9      up to 148
//! | SL | version | kind | code | data len | data |
//! ```

use super::hello::{LAYOUT, MAGIC, little_endian};
use crate::CloseReason;

const HEADER: usize = 9;
/// What is left of the 148 bytes that an RDMA reject carries.
pub(crate) const MAX_DATA: usize = 148 - HEADER;

/// Linux answers so for a port that is in use only at another of the host's addresses.
const NO_REASON: &str =
    "it gave no reason; check that it listens at this IP address and port, and see its log";

#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) enum Refusal {
    Application {
        code: u32,
        data: Vec<u8>,
    },
    Redirect(String),
    NoSuchService,
    /// Trying again later may work.
    Unavailable(String),
    /// Trying again will not.
    Refused(String),
}

impl Refusal {
    pub(crate) fn stranger() -> Self {
        let why = "the server does not admit this user; add it to the server's shm.allow_users";
        Self::Refused(why.to_owned())
    }

    pub(crate) fn no_proof() -> Self {
        Self::Refused("the hello has no proof of a meeting that the server awaits here".to_owned())
    }

    pub(crate) fn crowded(limit: usize) -> Self {
        Self::Unavailable(format!(
            "{limit} requests are waiting, which is its limits.pending_requests"
        ))
    }

    pub(crate) fn encode(&self) -> Vec<u8> {
        let (kind, code, data): (u8, u32, &[u8]) = match self {
            Self::Application { code, data } => (1, *code, data),
            Self::Redirect(to) => (2, 0, to.as_bytes()),
            Self::NoSuchService => (3, 0, &[]),
            Self::Unavailable(why) => (4, 0, why.as_bytes()),
            Self::Refused(why) => (5, 0, why.as_bytes()),
        };
        let data = &data[..data.len().min(MAX_DATA)];
        [&MAGIC[..], &[LAYOUT, kind], &code.to_le_bytes(), &[data.len() as u8], data].concat()
    }

    /// Never fails, because any answer but an accept ends the attempt.
    pub(crate) fn decode(bytes: &[u8]) -> Self {
        let header = bytes.first_chunk::<HEADER>().filter(|header| header.starts_with(&MAGIC));
        let parts =
            header.and_then(|header| Some((header, bytes[HEADER..].get(..header[8].into())?)));
        let Some((header, data)) = parts else {
            return Self::Unavailable(NO_REASON.to_owned());
        };
        let text = || printable(data);
        match header[3] {
            1 => {
                Self::Application { code: little_endian(&header[4..8]) as u32, data: data.to_vec() }
            }
            2 => Self::Redirect(text()),
            3 => Self::NoSuchService,
            4 => Self::Unavailable(text()),
            _ => Self::Refused(text()),
        }
    }

    /// How it ends a connection, or else the address that it redirects to.
    pub(crate) fn into_reason(self) -> Result<CloseReason, String> {
        Ok(match self {
            Self::Application { code, data } => CloseReason::Rejected { code, data },
            Self::Redirect(to) => return Err(to),
            Self::NoSuchService => CloseReason::NoSuchService,
            Self::Unavailable(why) => CloseReason::Unavailable(why),
            Self::Refused(why) => CloseReason::Refused(why),
        })
    }
}

/// A peer's text ends up in logs and on terminals.
pub(super) fn printable(text: &[u8]) -> String {
    String::from_utf8_lossy(text).replace(char::is_control, "?")
}

/// Of the failures at two addresses of one host, the one that says more about the server.
pub(crate) fn more_telling(earlier: Option<CloseReason>, later: CloseReason) -> CloseReason {
    let weight = |reason: &CloseReason| match reason {
        CloseReason::Unreachable(_) => 0,
        CloseReason::TimedOut(_) => 1,
        CloseReason::NoListener => 2,
        CloseReason::Unavailable(why) if why == NO_REASON => 3,
        _ => 4,
    };
    earlier.filter(|earlier| weight(earlier) > weight(&later)).unwrap_or(later)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn version_1_is_laid_out_as_documented() {
        let refusal = Refusal::Application { code: 0x0403_0201, data: b"no".to_vec() };
        let mut bytes = b"SL\x01\x01\x01\x02\x03\x04\x02no".to_vec();
        assert_eq!(refusal.encode(), bytes);
        bytes.resize(148, 0);
        assert_eq!(Refusal::decode(&bytes), refusal);
    }

    #[test]
    fn foreign_cut_and_unprintable_answers_are_harmless() {
        let bytes = Refusal::Refused("\x1b[2J".to_owned()).encode();
        assert_eq!(Refusal::decode(&bytes), Refusal::Refused("?[2J".to_owned()));
        for bad in [&[][..], &[0; 148], &bytes[..bytes.len() - 1]] {
            assert!(matches!(Refusal::decode(bad), Refusal::Unavailable(_)));
        }
        assert_eq!(Refusal::Unavailable("x".repeat(500)).encode().len(), 148);
    }
}

//! A record: what follows the handshake on the stream. Some kinds have `length` bytes behind them.
//!
//! ```text
//!               0      1      2   4            8          16       24           32
//! frames        | 1    |          |            | length   | taken  | loan limit |
//! body          | 2    |          | total      | length   | loan   | offset     |
//! resend        | 3    |          |            |          | loan   |            |
//! read          | 4    | slot |   | generation | length   | offset |            |
//! write         | 5    | slot |   | generation | length   | offset | notice + 1 |
//! compare-swap  | 6    | slot |   | generation | expected | offset | new        |
//! fetch-add     | 7    | slot |   | generation | addend   | offset |            |
//! data          | 8    |          |            | length   |        |            |
//! answer        | 9    |          | revoked    |          | value  |            |
//! ```

use crate::wire::Violation;
use crate::wire::hello::little_endian;

pub(super) const HEADER: usize = 32;
/// The most bytes behind one header. Half a record cannot be taken back, so this is how long
/// anything else may have to wait for it.
pub(super) const PIECE: usize = 256 << 10;
/// Large messages that a side may have on their way.
pub(super) const MAX_LOANS: usize = 64;
/// Requests that a side may have unanswered.
pub(super) const MAX_REQUESTS: usize = 64;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Record {
    /// The next bytes of the sender's frames, if any, and its credit.
    Frames {
        len: usize,
        credit: Credit,
    },
    /// A piece of a large message. Loans are counted from 0.
    Body {
        len: usize,
        loan: u64,
        offset: usize,
        total: usize,
    },
    /// The bodies from this loan on were thrown away.
    Resend {
        loan: u64,
    },
    Request(Request),
    /// What the oldest unanswered request has read.
    Data {
        len: usize,
    },
    /// Ends the oldest request, with the value that an atomic found. `None` if the window is revoked.
    Answer(Option<u64>),
}

/// What a side lets its peer send.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Credit {
    /// The position up to which it has finished with the peer's frames, and so with their loans.
    pub(super) taken: u64,
    /// The first loan whose body must wait.
    pub(super) loan_limit: u64,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Request {
    pub(super) place: WindowOffset,
    pub(super) verb: Verb,
}

/// An offset in a granted window.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct WindowOffset {
    pub(super) slot: u8,
    pub(super) generation: u32,
    pub(super) offset: usize,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Verb {
    Read {
        len: usize,
    },
    /// `notice` is the position of a frame that must not be delivered unless this lands.
    Write {
        len: usize,
        notice: Option<u64>,
    },
    CompareSwap {
        expected: u64,
        new: u64,
    },
    FetchAdd(u64),
}

impl Record {
    #[inline]
    pub(super) fn encode(self) -> [u8; HEADER] {
        let (kind, slot, number, words) = match self {
            Self::Frames { len, credit } => {
                (1, 0, 0, [len as u64, credit.taken, credit.loan_limit])
            }
            Self::Body { len, loan, offset, total } => {
                (2, 0, total as u32, [len as u64, loan, offset as u64])
            }
            Self::Resend { loan } => (3, 0, 0, [0, loan, 0]),
            Self::Request(Request { place, verb }) => {
                let (kind, first, last) = match verb {
                    Verb::Read { len } => (4, len as u64, 0),
                    Verb::Write { len, notice } => (5, len as u64, notice.map_or(0, |at| at + 1)),
                    Verb::CompareSwap { expected, new } => (6, expected, new),
                    Verb::FetchAdd(addend) => (7, addend, 0),
                };
                (kind, place.slot, place.generation, [first, place.offset as u64, last])
            }
            Self::Data { len } => (8, 0, 0, [len as u64, 0, 0]),
            Self::Answer(value) => (9, 0, value.is_none().into(), [0, value.unwrap_or(0), 0]),
        };
        let lead = kind | u64::from(slot) << 8 | u64::from(number) << 32;
        let mut header = [0; HEADER];
        header.copy_from_slice(
            [lead, words[0], words[1], words[2]].map(u64::to_le_bytes).as_flattened(),
        );
        header
    }

    #[inline]
    pub(super) fn decode(header: &[u8; HEADER]) -> Result<Self, Violation> {
        let [first, second, last] = [8, 16, 24].map(|at| little_endian(&header[at..at + 8]));
        let number = little_endian(&header[4..8]) as u32;
        let len = || match first as usize {
            len @ ..=PIECE => Ok(len),
            _ => Err("a record is too long"),
        };
        let place = WindowOffset { slot: header[1], generation: number, offset: second as usize };
        let request = |verb| Self::Request(Request { place, verb });
        Ok(match header[0] {
            1 => Self::Frames { len: len()?, credit: Credit { taken: second, loan_limit: last } },
            2 => Self::Body {
                len: len()?,
                loan: second,
                offset: last as usize,
                total: number as usize,
            },
            3 => Self::Resend { loan: second },
            4 => request(Verb::Read { len: len()? }),
            5 => request(Verb::Write { len: len()?, notice: last.checked_sub(1) }),
            6 => request(Verb::CompareSwap { expected: first, new: last }),
            7 => request(Verb::FetchAdd(first)),
            8 => Self::Data { len: len()? },
            9 => Self::Answer((number == 0).then_some(second)),
            _ => return Err("a record is of no known kind"),
        })
    }

    /// How many bytes follow the header.
    #[inline]
    pub(super) fn payload_len(self) -> usize {
        match self {
            Self::Frames { len, .. }
            | Self::Body { len, .. }
            | Self::Data { len }
            | Self::Request(Request { verb: Verb::Write { len, .. }, .. }) => len,
            _ => 0,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_kind_is_laid_out_as_documented() {
        let place = WindowOffset { slot: 2, generation: 3, offset: 5 };
        let request = |verb| Record::Request(Request { place, verb });
        let credit = Credit { taken: 5, loan_limit: 6 };
        let cases = [
            (Record::Frames { len: 4, credit }, [1, 0, 0, 4, 5, 6]),
            (Record::Body { len: 4, loan: 5, offset: 6, total: 3 }, [2, 0, 3, 4, 5, 6]),
            (Record::Resend { loan: 5 }, [3, 0, 0, 0, 5, 0]),
            (request(Verb::Read { len: 4 }), [4, 2, 3, 4, 5, 0]),
            (request(Verb::Write { len: 4, notice: None }), [5, 2, 3, 4, 5, 0]),
            (request(Verb::Write { len: 4, notice: Some(0) }), [5, 2, 3, 4, 5, 1]),
            (request(Verb::CompareSwap { expected: 4, new: 6 }), [6, 2, 3, 4, 5, 6]),
            (request(Verb::FetchAdd(4)), [7, 2, 3, 4, 5, 0]),
            (Record::Data { len: 4 }, [8, 0, 0, 4, 0, 0]),
            (Record::Answer(Some(5)), [9, 0, 0, 0, 5, 0]),
            (Record::Answer(None), [9, 0, 1, 0, 0, 0]),
        ];
        for (record, fields) in cases {
            let mut header = [0; HEADER];
            [0, 1, 4, 8, 16, 24].into_iter().zip(fields).for_each(|(at, byte)| header[at] = byte);
            assert_eq!((record.encode(), Record::decode(&header)), (header, Ok(record)));
        }
    }

    #[test]
    fn a_long_or_unknown_record_is_a_violation() {
        assert!(Record::decode(&Record::Data { len: PIECE }.encode()).is_ok());
        assert!(Record::decode(&Record::Data { len: PIECE + 1 }.encode()).is_err());
        assert!(Record::decode(&[0; HEADER]).is_err() && Record::decode(&[10; HEADER]).is_err());
    }
}

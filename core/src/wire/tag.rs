//! The header of a layer's message. Its frame is flagged, so a plain message can never pass for one.
//!
//! ```text
//! 0      1        4          8                16
//! | kind | budget | number   | serial         |
//! ```

use std::hint::black_box;
use std::time::Duration;

use super::{Violation, frame};

pub(crate) mod kind {
    pub const CALL: u8 = 1;
    pub const RESPONSE: u8 = 2;
    pub const FAILURE: u8 = 3;
    pub const CANCEL: u8 = 4;
    pub const SUBSCRIBE: u8 = 5;
    pub const UNSUBSCRIBE: u8 = 6;
    pub const START: u8 = 7;
    pub const PUBLISHED: u8 = 8;
    pub const GAP: u8 = 9;
    pub const END: u8 = 10;
    /// Since version 2.
    pub const CREDIT: u8 = 11;
    pub const STREAMED_CALL: u8 = 12;
    pub const CALL_ITEM: u8 = 13;
    pub const RESPONSE_ITEM: u8 = 14;
    pub const FINISH: u8 = 15;
    /// For more items of the caller's, and of the server's.
    pub const CALL_CREDIT: u8 = 16;
    pub const RESPONSE_CREDIT: u8 = 17;
    pub const LAST_CALL: u8 = 32;
    /// Since version 2.
    pub const SEEK: u8 = 24;
    pub const SHARE: u8 = 25;
    /// In version 2, a receiver ignores the kinds from here on that it does not know.
    pub const FIRST_OPTIONAL: u8 = 128;
}

/// In place of a subscription's number: the one that the last `SHARE` named.
pub(crate) const SHARED: u32 = u32::MAX;

/// `docs/wire-formats.md` says what the fields hold for each kind.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Tag {
    pub(crate) kind: u8,
    /// 24 bits that version 1 leaves 0 and ignores: a call's timeout, or a subscription's credit.
    pub(crate) budget: u32,
    pub(crate) number: u32,
    pub(crate) serial: u64,
}

impl Tag {
    pub(crate) const LEN: usize = 16;

    #[inline(always)]
    pub(crate) fn new(kind: u8, number: u32, serial: u64) -> Self {
        Self { kind, budget: 0, number, serial }
    }

    /// Whether it opens a call, plain or streamed.
    pub(crate) fn is_request(self) -> bool {
        matches!(self.kind, kind::CALL | kind::STREAMED_CALL)
    }

    pub(crate) fn is_item(self) -> bool {
        matches!(self.kind, kind::CALL_ITEM | kind::RESPONSE_ITEM)
    }

    /// That of a frame, if it has a valid one.
    pub(crate) fn of(incoming: frame::Incoming<'_>) -> Option<Self> {
        Self::decode(incoming.header).ok().filter(|_| incoming.kind & frame::TAGGED != 0)
    }

    #[inline(always)]
    pub(crate) fn encode(self) -> [u8; Self::LEN] {
        self.pack().0.to_le_bytes()
    }

    #[inline(always)]
    pub(crate) fn pack(self) -> PackedTag {
        let low = u64::from(u32::from(self.kind) | self.budget << 8) | u64::from(self.number) << 32;
        PackedTag(u128::from(low) | u128::from(self.serial) << 64)
    }

    #[inline(always)]
    pub(crate) fn decode(header: &[u8]) -> Result<Self, Violation> {
        Self::snapshot(header).map(Self::from_words)
    }

    /// Reads each word once, so that a peer cannot change it between check and use.
    #[inline(always)]
    pub(crate) fn snapshot(header: &[u8]) -> Result<[u64; 2], Violation> {
        let &[low, serial] = header.as_chunks().0 else { return Err(frame::WRONG_LENGTH) };
        Ok([low, serial].map(|word| black_box(u64::from_le_bytes(word))))
    }

    #[inline(always)]
    pub(crate) fn from_words([low, serial]: [u64; 2]) -> Self {
        Self { kind: low as u8, budget: low as u32 >> 8, number: (low >> 32) as u32, serial }
    }
}

/// A tag as it is sent. It is passed in registers, where a [`Tag`] would be stored for every call.
#[derive(Clone, Copy)]
pub(crate) struct PackedTag(pub(crate) u128);

/// A call's budget: the top 24 bits of its nanoseconds as a 32-bit float, plus one. So it is never 0,
/// never early, and late by at most one part in 32,768.
#[inline(always)]
pub(crate) fn pack_timeout(nanoseconds: u64) -> u32 {
    ((nanoseconds as f32).to_bits() >> 8) + 1
}

/// `None` if the caller has not said, or has said what is no time.
pub(crate) fn unpack_timeout(budget: u32) -> Option<Duration> {
    let nanoseconds = f64::from(f32::from_bits(budget << 8)).ceil();
    Duration::try_from_secs_f64(nanoseconds / 1e9).ok().filter(|_| budget != 0)
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    #[test]
    fn it_is_laid_out_as_documented() {
        let tag = Tag::new(kind::GAP, 4, 5);
        assert_eq!(tag.encode(), [9, 0, 0, 0, 4, 0, 0, 0, 5, 0, 0, 0, 0, 0, 0, 0]);
        assert_eq!(Tag::decode(&tag.encode()), Ok(tag));
        assert!(Tag::decode(&[1; 15]).is_err());

        let call = Tag { budget: pack_timeout(1_000_000_000), ..Tag::new(kind::CALL, 0, 0) };
        assert_eq!(call.encode()[..4], [1, 0x6c, 0x6e, 0x4e]);
        assert_eq!(Tag::decode(&call.encode()), Ok(call));
        assert_eq!([0, 0x7f_c000, 0xce_0000].map(unpack_timeout), [None; 3]);
    }

    proptest! {
        #[test]
        fn a_timeout_arrives_no_shorter_and_hardly_longer(bits: u64, shift in 0..64) {
            let sent = u128::from(bits >> shift);
            let got = unpack_timeout(pack_timeout(sent as u64)).unwrap().as_nanos();
            prop_assert!((sent..=sent + sent / 32_000 + 1).contains(&got));
        }
    }
}

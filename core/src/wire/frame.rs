//! Frames: what every transport carries, in order.
//!
//! ```text
//! frame   | word, 8 bytes | header, padded to 8 bytes | body |
//!
//! bit     0      3          32           39       40         63       64
//! word    | kind | position | header len | padded | body len | tagged |     position and padded: rings only
//!
//! byte    0         8        12    16     20           24        28     29       30  32
//! loan    | place   | length | key |
//! grant   | address | length       | rkey | generation | shipped | slot | rights |   |
//! ```

use std::hint::black_box;

use super::hello::little_endian;
use super::{Violation, WindowKey};
use crate::Rights;

/// The bytes in the word that leads each frame.
pub(crate) const WORD: usize = 8;
/// The longest header that the application can put before a body.
pub(crate) const MAX_HEADER: usize = 64;

pub(crate) const WRONG_LENGTH: Violation = "a control frame has the wrong length";
pub(crate) const UNKNOWN_KIND: Violation = "a frame is of no known kind";
pub(crate) const TOO_LONG: Violation = "a frame is longer than agreed";

pub(crate) const KIND_MASK: u8 = 7;
pub(crate) const MESSAGE: u8 = 1;
pub(crate) const LOAN: u8 = 2;
pub(crate) const GRANT: u8 = 3;
pub(crate) const REVOKE: u8 = 4;
pub(crate) const NOTIFY: u8 = 5;
pub(crate) const DRAIN: u8 = 6;
pub(crate) const CLOSE: u8 = 7;
/// Added to the kind of a message or a loan whose header is a layer's tag, not the application's.
pub(crate) const TAGGED: u8 = 8;
/// Since version 2, in a ring: the next frame is in its writer's other ring.
pub(crate) const MOVE: u8 = NOTIFY | TAGGED;
/// Likewise: the next frame is in a chunk of a topic's log, which this one lends.
pub(crate) const JOIN: u8 = GRANT | TAGGED;
/// In such a chunk: the next frame is in the ring again.
pub(crate) const LEAVE: u8 = REVOKE | TAGGED;
/// Where `TAGGED` is in a frame's word.
pub(crate) const TAGGED_BIT: u64 = 1 << 63;

/// A frame's word. The content after it is the header, padded to 8 bytes, and then the body.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Frame {
    pub(crate) kind: u8,
    pub(crate) header_len: usize,
    pub(crate) body_len: usize,
}

impl Frame {
    #[inline]
    pub(crate) fn new(kind: u8, header_len: usize, body_len: usize) -> Self {
        Self { kind, header_len, body_len }
    }

    /// The most content that a frame can have on a connection with this small-message limit.
    pub(crate) fn max_content(small_message: usize) -> usize {
        MAX_HEADER + small_message
    }

    #[inline]
    pub(crate) fn encode(self) -> u64 {
        let tagged = if self.kind & TAGGED == 0 { 0 } else { TAGGED_BIT };
        u64::from(self.kind & KIND_MASK)
            | tagged
            | (self.header_len as u64) << 32
            | (self.body_len as u64) << 40
    }

    #[inline(always)]
    pub(crate) fn unchecked(word: u64) -> Self {
        let kind = word as u8 & KIND_MASK | if word & TAGGED_BIT == 0 { 0 } else { TAGGED };
        Self::new(kind, (word >> 32) as usize & 127, ((word & !TAGGED_BIT) >> 40) as usize)
    }

    /// Whether it is no longer than agreed.
    #[inline(always)]
    pub(crate) fn is_within(self, small_message: usize) -> bool {
        self.header_len <= MAX_HEADER && self.body_len <= small_message
    }

    #[inline]
    pub(crate) fn body_offset(self) -> usize {
        (self.header_len + 7) & !7
    }

    #[inline]
    pub(crate) fn content_len(self) -> usize {
        self.body_offset() + self.body_len
    }

    /// Returns the room for the body.
    #[inline(always)]
    pub(crate) fn fill_header<'a>(self, content: &'a mut [u8], header: &[u8]) -> &'a mut [u8] {
        if !header.is_empty() {
            content[..header.len()].copy_from_slice(header);
        }
        &mut content[self.body_offset()..]
    }

    #[inline(always)]
    pub(crate) fn fill(self, content: &mut [u8], header: &[u8], body: &[u8]) {
        self.fill_header(content, header).copy_from_slice(body);
    }
}

/// A received frame, still in its ring or receive buffer.
#[derive(Clone, Copy)]
pub(crate) struct Incoming<'a> {
    pub(crate) kind: u8,
    pub(crate) header: &'a [u8],
    pub(crate) body: &'a [u8],
}

/// Copies a body once, so that a peer cannot change it between check and use.
pub(crate) fn snapshot<const N: usize>(body: &[u8]) -> Result<[u8; N], Violation> {
    body.try_into().map(black_box).map_err(|_| WRONG_LENGTH)
}

/// Where a large message is: an offset and a loan number, or an address and an rkey.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Loan {
    pub(crate) place: u64,
    pub(crate) len: usize,
    pub(crate) key: u32,
}

impl Loan {
    pub(crate) fn encode(self) -> [u8; 16] {
        (u128::from(self.place) | (self.len as u128) << 64 | u128::from(self.key) << 96)
            .to_le_bytes()
    }

    pub(crate) fn decode(body: &[u8], max_message: usize) -> Result<Self, Violation> {
        let bits = u128::from_le_bytes(snapshot(body)?);
        let loan = Self {
            place: bits as u64,
            len: (bits >> 64) as u32 as usize,
            key: (bits >> 96) as u32,
        };
        (1..=max_message)
            .contains(&loan.len)
            .then_some(loan)
            .ok_or("a message is longer than agreed")
    }
}

/// A window opened to the receiver.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Grant {
    pub(crate) key: WindowKey,
    /// Over shared memory, the generation under which the slot's descriptor was passed.
    pub(crate) shipped: u32,
}

impl Grant {
    pub(crate) fn encode(self) -> [u8; 32] {
        let mut body = [0; 32];
        body[..8].copy_from_slice(&self.key.address.to_le_bytes());
        body[8..16].copy_from_slice(&self.key.len.to_le_bytes());
        body[16..20].copy_from_slice(&self.key.rkey.to_le_bytes());
        body[20..24].copy_from_slice(&self.key.generation.to_le_bytes());
        body[24..28].copy_from_slice(&self.shipped.to_le_bytes());
        (body[28], body[29]) = (self.key.slot, self.key.rights.bits());
        body
    }

    pub(crate) fn decode(body: &[u8]) -> Result<Self, Violation> {
        let body: [u8; 32] = snapshot(body)?;
        let key = WindowKey {
            address: little_endian(&body[..8]),
            len: little_endian(&body[8..16]) as usize,
            rkey: little_endian(&body[16..20]) as u32,
            generation: little_endian(&body[20..24]) as u32,
            slot: body[28],
            rights: Rights::from_bits(body[29]),
        };
        if usize::from(key.slot) >= WindowKey::SLOTS || key.generation == 0 {
            return Err("a window has no valid slot or generation");
        }
        Ok(Self { key, shipped: little_endian(&body[24..28]) as u32 })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn version_1_is_laid_out_as_documented() {
        assert_eq!(Frame::new(LOAN, 3, 0x0102).encode().to_le_bytes(), [2, 0, 0, 0, 3, 2, 1, 0]);
        let tagged = Frame::new(MESSAGE | TAGGED, 16, 1);
        assert_eq!(tagged.encode().to_le_bytes(), [1, 0, 0, 0, 16, 1, 0, 128]);
        assert_eq!(Frame::unchecked(tagged.encode()), tagged);

        let loan = Loan { place: 1, len: 2, key: 3 };
        assert_eq!(loan.encode(), [1, 0, 0, 0, 0, 0, 0, 0, 2, 0, 0, 0, 3, 0, 0, 0]);
        assert_eq!(Loan::decode(&loan.encode(), 2), Ok(loan));

        let key =
            WindowKey { address: 1, len: 2, rkey: 3, generation: 4, slot: 6, rights: Rights::ALL };
        let grant = Grant { key, shipped: 5 };
        let words = grant
            .encode()
            .as_chunks()
            .0
            .iter()
            .map(|word| u32::from_le_bytes(*word))
            .collect::<Vec<_>>();
        assert_eq!(words, [1, 0, 2, 0, 3, 4, 5, 0x0706]);
        assert_eq!(Grant::decode(&grant.encode()), Ok(grant));
    }

    #[test]
    fn lengths_beyond_the_limits_are_violations() {
        assert!(!Frame::unchecked(Frame::new(MESSAGE, MAX_HEADER + 1, 0).encode()).is_within(64));
        assert!(!Frame::unchecked(Frame::new(MESSAGE, 0, 65).encode()).is_within(64));
        assert!(Loan::decode(&Loan { place: 0, len: 65, key: 0 }.encode(), 64).is_err());
        assert!(Loan::decode(&[0; 15], 64).is_err() && Grant::decode(&[0xff; 32]).is_err());
    }
}

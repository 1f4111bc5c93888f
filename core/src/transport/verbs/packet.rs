//! A packet: the bytes of one SEND.
//!
//! ```text
//! 0         1       2         3         4       5        8
//! | version | flags | credits | headers | posts | unused | frame, padded to 8 bytes | frame | ... |
//! ```

use crate::wire::Violation;
use crate::wire::frame::{Frame, WORD};
use crate::wire::hello::LAYOUT;

pub(crate) const HEADER: usize = 8;

/// The most header-only packets that a side may have unacknowledged, if credit windows adapt.
pub(super) const MOST_HEADERS: u8 = 3;
/// A deep window's receives. With a lean connection's own, they fit in a queue of 31.
pub(super) const DEEP_RECEIVES: usize = 24;
pub(super) const DEEP_CREDITS: usize = DEEP_RECEIVES - MOST_HEADERS as usize;
/// The length of each: twelve messages of 2 KiB, or three of 8 KiB.
pub(super) const DEEP_BUFFER: usize = (24 << 10) + 128;

/// The longest body in a deep window. Beyond it, a copy costs about as much as a READ's round trip.
pub(super) fn longest_deep_body(small_message: usize) -> usize {
    (4 * small_message).min(16 << 10)
}

/// The bytes in each of a connection's own buffers: enough for the longest frame, in whole cache lines.
pub(crate) fn buffer_len(small_message: usize) -> usize {
    (HEADER + WORD + Frame::max_content(small_message)).next_multiple_of(64)
}

/// Where the frame behind one at `at` begins.
#[inline(always)]
pub(super) fn end_of(at: usize, content_len: usize) -> usize {
    (at + WORD + content_len + 7) & !7
}

bitflags::bitflags! {
    #[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
    pub(crate) struct Flags: u8 {
        /// The packet's only frame is a loan, which the receiver may fetch ahead of its turn.
        const LOAN = 1;
        /// The sender has had use for more than the receiver's own buffers.
        const WANTS_DEPTH = 2;
        /// The sender's window has turned deep if it was shallow, and shallow if it was deep.
        const RESIZED = 4;
        /// It only uses up a receive of the former size, and is not acknowledged.
        const FILLER = 8;
    }
}

/// All but `credits` and [`Flags::LOAN`] is for windows that adapt.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[repr(C, align(4))]
pub(crate) struct Header {
    pub(crate) flags: Flags,
    /// How many more of the receiver's packets with frames the sender has finished with.
    pub(crate) credits: u8,
    /// The same for its headers alone.
    pub(crate) headers: u8,
    /// With [`Flags::RESIZED`]: all the receives that the sender had posted before, modulo 256.
    pub(crate) posts: u8,
}

impl Header {
    #[inline(always)]
    pub(crate) fn encode(self) -> [u8; HEADER] {
        let fields = [self.flags.bits(), self.credits, self.headers, self.posts];
        (u64::from(LAYOUT) | u64::from(u32::from_le_bytes(fields)) << 8).to_le_bytes()
    }

    pub(crate) fn decode(packet: &[u8]) -> Result<Self, Violation> {
        match packet.first_chunk::<HEADER>() {
            Some(&[LAYOUT, flags, credits, headers, posts, ..])
                if packet.len().is_multiple_of(8) =>
            {
                Ok(Self { flags: Flags::from_bits_truncate(flags), credits, headers, posts })
            }
            _ => Err("a packet is cut short, or of another version"),
        }
    }

    /// The credits of a packet that has frames, and nothing else in its header.
    #[inline(always)]
    pub(super) fn plain_credits(packet: &[u8]) -> Option<u8> {
        let header = packet.first_chunk::<{ HEADER + WORD }>()?.first_chunk()?;
        let credits = (u64::from_le_bytes(*header) ^ u64::from(LAYOUT)).rotate_right(16);
        u8::try_from(credits).ok().filter(|_| packet.len().is_multiple_of(8))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn version_1_is_laid_out_as_documented() {
        let header = Header { flags: Flags::LOAN, credits: 9, ..Header::default() };
        assert_eq!(header.encode(), [1, 1, 9, 0, 0, 0, 0, 0]);
        assert_eq!(Header::decode(&header.encode()), Ok(header));
        assert!(Header::decode(&[1; 7]).is_err() && Header::decode(&[2; 8]).is_err());
    }

    #[test]
    fn only_credits_and_frames_make_a_plain_packet() {
        let flags = Flags::WANTS_DEPTH | Flags::RESIZED | Flags::FILLER;
        let header = Header { flags, credits: 9, headers: 2, posts: 200 };
        assert_eq!(header.encode(), [1, 14, 9, 2, 200, 0, 0, 0]);
        assert_eq!(Header::decode(&header.encode()), Ok(header));
        let credits =
            |header: [u8; 4], len| Header::plain_credits(&[&header[..], &[0; 16]].concat()[..len]);
        assert_eq!(credits([1, 0, 9, 0], 16), Some(9));
        let others = [
            ([1, 0, 9, 0], 8),
            ([1, 0, 9, 0], 17),
            ([2, 0, 9, 0], 16),
            ([1, 1, 9, 0], 16),
            ([1, 0, 9, 1], 16),
        ];
        assert!(others.into_iter().all(|(header, len)| credits(header, len).is_none()));
    }
}

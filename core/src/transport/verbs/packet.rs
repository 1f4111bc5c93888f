//! A packet: the bytes of one SEND.
//!
//! ```text
//! 0         1       2         3         4       5        8
//! | version | flags | credits | headers | posts | unused | frame, padded to 8 bytes | frame | ... |
//! ```

use crate::base::unlikely;
use crate::wire::Violation;
use crate::wire::frame::{Frame, Incoming, TOO_LONG, WORD};
use crate::wire::hello::LAYOUT;

pub(crate) const HEADER: usize = 8;

/// Where windows adapt, the headers alone that a side may have unacknowledged.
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

#[inline]
pub(crate) fn span(content_len: usize) -> usize {
    WORD + ((content_len + 7) & !7)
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
        let (header, frames) = packet.split_first_chunk::<HEADER>()?;
        let is_plain = u64::from_le_bytes(*header) as u32 & 0xff00_ffff == u32::from(LAYOUT);
        (is_plain && !frames.is_empty() && frames.len().is_multiple_of(8)).then_some(header[2])
    }
}

/// The frames at the head of what is left of a packet.
pub(crate) struct Frames<'a> {
    /// From the current frame on.
    unread: &'a [u8],
    /// That frame's, or after a step the last one's. They are within the agreed lengths.
    word: u64,
    frame: Frame,
    span: usize,
    longest_body: usize,
}

impl<'a> Frames<'a> {
    #[inline(always)]
    pub(crate) fn new(unread: &'a [u8], longest_body: usize) -> Result<Self, Violation> {
        const CUT: Violation = "a frame runs past its packet";
        let word = u64::from_le_bytes(*unread.first_chunk().ok_or(CUT)?);
        let frame = Frame::unchecked(word);
        if !frame.is_within(longest_body) {
            return Err(TOO_LONG);
        }
        let span = span(frame.content_len());
        if span > unread.len() {
            Err(CUT)
        } else {
            Ok(Self { unread, word, frame, span, longest_body })
        }
    }

    /// The bytes of the packet that have not been stepped past.
    #[inline(always)]
    pub(crate) fn unread(&self) -> usize {
        self.unread.len()
    }
}

impl<'a> crate::transport::Frames<'a> for Frames<'a> {
    #[inline(always)]
    fn current(&self) -> Incoming<'a> {
        let (frame, content) = (self.frame, &self.unread[WORD..self.span]);
        let (header, body) =
            (&content[..frame.header_len], &content[frame.body_offset()..frame.content_len()]);
        Incoming { kind: frame.kind, header, body }
    }

    #[inline(always)]
    fn step_past(&mut self) {
        self.unread = &self.unread[self.span..];
    }

    /// A frame that is like the last needs no second look at its lengths.
    #[inline(always)]
    fn has_another(&mut self) -> bool {
        let next = self.unread.get(..self.span).and_then(|frame| frame.first_chunk());
        if next.is_some_and(|word| u64::from_le_bytes(*word) == self.word) {
            return true;
        }
        unlikely();
        match Self::new(self.unread, self.longest_body) {
            Ok(next) if next.frame.kind == self.frame.kind => *self = next,
            _ => return false,
        }
        true
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::transport::Frames as _;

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

    #[test]
    fn a_frame_cannot_reach_past_its_packet() {
        let packet = [[0; 8], Frame::new(1, 0, 9).encode().to_le_bytes(), [7; 8], [7; 8]].concat();
        assert_eq!(Frames::new(&packet[HEADER..], 64).unwrap().current().body, [7; 9]);
        assert!(Frames::new(&packet[HEADER..24], 64).is_err() && Frames::new(&[], 64).is_err());
    }
}

//! The header of a SEND. Frames follow it, each padded to 8 bytes.

use crate::connect::greeting::VERSION;
use crate::transport::Violation;
use crate::transport::frame::{Frame, Incoming, WORD};

pub(crate) const HEADER: usize = 8;
const LOAN: u8 = 1;

/// The bytes in a send or receive buffer: enough for the longest frame, in whole cache lines.
pub(crate) fn buffer_len(small_message: usize) -> usize {
    (HEADER + WORD + Frame::max_content(small_message)).next_multiple_of(64)
}

#[inline]
pub(crate) fn span(content_len: usize) -> usize {
    WORD + ((content_len + 7) & !7)
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Header {
    /// The packet's only frame is a loan, which the receiver may fetch ahead of its turn.
    pub(crate) is_loan: bool,
    /// How many more of the receiver's packets the sender has finished with.
    pub(crate) credits: u8,
}

impl Header {
    #[inline]
    pub(crate) fn encode(self) -> [u8; HEADER] {
        [VERSION, if self.is_loan { LOAN } else { 0 }, self.credits, 0, 0, 0, 0, 0]
    }

    #[inline]
    pub(crate) fn decode(packet: &[u8]) -> Result<Self, Violation> {
        match packet.first_chunk::<HEADER>() {
            Some(&[VERSION, flags, credits, ..]) if packet.len().is_multiple_of(8) => {
                Ok(Self { is_loan: flags & LOAN != 0, credits })
            }
            _ => Err("a packet is cut short, or of another version"),
        }
    }
}

/// The frame at `at` in a packet, and its content.
#[inline(always)]
pub(crate) fn frame_at(
    packet: &[u8],
    at: usize,
    small_message: usize,
) -> Result<(Frame, &[u8]), Violation> {
    const CUT: Violation = "a frame runs past its packet";
    let (word, rest) = packet.get(at..).and_then(<[u8]>::split_first_chunk).ok_or(CUT)?;
    let frame = Frame::decode(u64::from_le_bytes(*word), small_message)?;
    Ok((frame, rest.get(..frame.content_len()).ok_or(CUT)?))
}

/// The small messages at the head of what is left of a packet.
pub(crate) struct Frames<'a> {
    rest: &'a [u8],
    len: usize,
    small_message: usize,
}

impl<'a> Frames<'a> {
    #[inline(always)]
    pub(super) fn new(rest: &'a [u8], small_message: usize) -> Self {
        Self { rest, len: rest.len(), small_message }
    }

    /// Steps past the next frame, if it is a valid small message.
    #[inline(always)]
    pub(crate) fn take_message(&mut self) -> Option<Incoming<'a>> {
        let (word, rest) = self.rest.split_first_chunk()?;
        let frame = Frame::plain_message(u64::from_le_bytes(*word), self.small_message)?;
        let content;
        (content, self.rest) = rest.split_at_checked(span(frame.content_len()) - WORD)?;
        Some(frame.over(&content[..frame.content_len()]))
    }

    #[inline(always)]
    pub(crate) fn is_empty(&self) -> bool {
        self.rest.is_empty()
    }

    #[inline(always)]
    pub(super) fn taken(&self) -> usize {
        self.len - self.rest.len()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn version_1_is_laid_out_as_documented() {
        let header = Header { is_loan: true, credits: 9 };
        assert_eq!(header.encode(), [1, 1, 9, 0, 0, 0, 0, 0]);
        assert_eq!(Header::decode(&header.encode()), Ok(header));
        assert!(Header::decode(&[1; 7]).is_err() && Header::decode(&[2; 8]).is_err());
    }

    #[test]
    fn a_frame_cannot_reach_past_its_packet() {
        let packet = [[0; 8], Frame::new(1, 0, 9).encode().to_le_bytes(), [7; 8], [7; 8]].concat();
        assert_eq!(frame_at(&packet, HEADER, 64).unwrap().1, [7; 9]);
        assert!(frame_at(&packet[..24], HEADER, 64).is_err() && frame_at(&packet, 32, 64).is_err());
    }
}

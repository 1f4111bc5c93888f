//! What the peer's posted receives let this side send. `docs/wire-formats.md` has the rules.

use super::packet::{DEEP_CREDITS, Flags, Header, MOST_HEADERS};
use crate::wire::Violation;

/// With so many packets unacknowledged in a deep window, only full ones follow. So frames that are
/// flushed one by one cannot use the window up before 256 KiB are in flight.
const PARTIAL_PACKETS: u64 = 9;
/// More receives than a peer can have posted on a connection whose windows adapt.
const MOST_FORMER: u8 = 64;

#[derive(Default)]
pub(super) struct Credit {
    /// Packets with frames.
    posted: u64,
    acknowledged: u64,
    /// How many of those may be unacknowledged, and how many for one that is not full to be posted.
    window: u64,
    partial_window: u64,
    /// Receives of the old size that the peer still has posted after a resize. They must be used up first.
    former: u8,
    /// Headers alone that are unacknowledged, and all that were sent, modulo 256.
    headers: u8,
    headers_sent: u8,
    is_deep: bool,
    adapts: bool,
    credits: u64,
}

impl Credit {
    pub(super) fn new(credits: usize, adapts: bool, is_deep: bool) -> Self {
        let mut credit = Self { credits: credits as u64, adapts, ..Self::default() };
        credit.set_depth(is_deep);
        credit
    }

    fn set_depth(&mut self, is_deep: bool) {
        self.is_deep = is_deep;
        (self.window, self.partial_window) = match is_deep {
            true => (DEEP_CREDITS as u64, PARTIAL_PACKETS),
            false => (self.credits, self.credits),
        };
    }

    #[inline(always)]
    pub(super) fn unacknowledged(&self) -> usize {
        (self.posted - self.acknowledged) as usize
    }

    #[inline(always)]
    pub(super) fn posted(&self) -> u64 {
        self.posted
    }

    #[inline(always)]
    pub(super) fn acknowledged(&self) -> u64 {
        self.acknowledged
    }

    /// The packets that the peer's own buffers take.
    pub(super) fn shallow_window(&self) -> usize {
        self.credits as usize
    }

    pub(super) fn adapts(&self) -> bool {
        self.adapts
    }

    pub(super) fn is_deep(&self) -> bool {
        self.is_deep
    }

    pub(super) fn left(&self) -> usize {
        (self.window as usize).saturating_sub(self.unacknowledged())
    }

    /// The packets that may be unacknowledged or waiting. One that is too long for the peer's own
    /// buffers must have its credit already, since the window may turn shallow before more comes.
    pub(super) fn most_packets(&self) -> usize {
        self.window as usize + usize::from(!self.is_deep)
    }

    #[inline(always)]
    pub(super) fn must_fill(&self) -> bool {
        self.former > 0
    }

    #[inline(always)]
    pub(super) fn admits_partial(&self) -> bool {
        self.posted - self.acknowledged < self.partial_window
    }

    /// `is_long` if it would not fit in one of the peer's own buffers.
    pub(super) fn admits(&self, is_long: bool) -> bool {
        if self.must_fill() { !(is_long && self.is_deep) } else { self.left() > 0 }
    }

    /// Whether this header may go by itself. The last credit for that is kept for acknowledging the
    /// peer's, so that the two sides never wait for each other.
    pub(super) fn admits_alone(&self, header: Header) -> bool {
        let kept = u8::from(header.headers == 0);
        !self.adapts || !self.must_fill() && self.headers + kept < MOST_HEADERS
    }

    /// Counts a packet with frames. Nothing must be [left to fill](Self::must_fill).
    #[inline(always)]
    pub(super) fn spend_plainly(&mut self) {
        self.posted += 1;
    }

    pub(super) fn spend(&mut self) {
        self.spend_plainly();
        self.former = self.former.saturating_sub(1);
    }

    /// Counts a header alone, and gives the flags that it needs.
    pub(super) fn spend_alone(&mut self) -> Flags {
        self.headers_sent = self.headers_sent.wrapping_add(1);
        if self.must_fill() {
            self.former -= 1;
            return Flags::FILLER;
        }
        self.headers += u8::from(self.adapts);
        Flags::empty()
    }

    #[inline(always)]
    pub(super) fn take_credits(&mut self, credits: u8) -> Result<(), Violation> {
        let acknowledged = self.acknowledged + u64::from(credits);
        if acknowledged > self.posted {
            return Err("the peer returned credit that it never had");
        }
        self.acknowledged = acknowledged;
        Ok(())
    }

    /// Takes what a header has besides credits, and says whether the window has changed.
    pub(super) fn take_rest(&mut self, header: Header) -> Result<bool, Violation> {
        if !self.adapts {
            return Ok(false);
        }
        let headers = self.headers.checked_sub(header.headers);
        self.headers = headers.ok_or("the peer acknowledged a header that it never had")?;
        if !header.flags.contains(Flags::RESIZED) {
            return Ok(false);
        }
        let sent = (self.posted as u8).wrapping_add(self.headers_sent);
        let former = header.posts.wrapping_sub(sent);
        if self.must_fill() || former > MOST_FORMER {
            return Err("the peer changed its window out of turn");
        }
        self.former = former;
        self.set_depth(!self.is_deep);
        Ok(true)
    }
}

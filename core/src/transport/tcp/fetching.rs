//! The peer's large messages, whose bodies go from the socket straight into our pool.
//!
//! A body that finds no room is thrown away, so that what lies behind it can be read. It is asked
//! for again in its turn, and the peer may then send only a few ahead, until that has gone well for
//! a while. So little is sent twice, however long the pool stays short.
//!
//! A body that stops halfway is thrown away too if others wait for the pool, since its sender may be
//! frozen. It gets room again only when it starts anew.

use std::collections::VecDeque;

use super::record::MAX_LOANS;
use crate::memory::{Charged, Tab};
use crate::transport::Borrowed;
use crate::wire::Violation;

/// So many deliveries let the peer send one more body ahead. That makes this the most messages for
/// each one that is sent twice.
const DELIVERIES_PER_STEP: usize = 4;
const LONGEST_STREAK: usize = DELIVERIES_PER_STEP * (MAX_LOANS - 1);

const WRONG_LENGTH: Violation = "a large message is not as long as announced";

pub(super) struct Fetching {
    /// The room for each loan from the oldest on, as far as there is any.
    rooms: VecDeque<Charged>,
    /// The number of the oldest.
    first: u64,
    /// How many of the rooms are full, and the bytes in the next.
    whole: usize,
    filled: usize,
    /// The deliveries since a body was last thrown away.
    streak: usize,
    /// One was, and has had no room since.
    has_missed: bool,
    /// The room of one that had stopped was given up, and that one has yet to start anew.
    has_given_way: bool,
    owes_resend: bool,
    /// The peer is waiting to hear of a returned loan, or of a new limit.
    pub(super) has_news: bool,
    max_message: usize,
}

impl Fetching {
    pub(super) fn new(max_message: usize) -> Self {
        Self {
            rooms: VecDeque::with_capacity(MAX_LOANS),
            first: 0,
            whole: 0,
            filled: 0,
            streak: LONGEST_STREAK,
            has_missed: false,
            has_given_way: false,
            owes_resend: false,
            has_news: false,
            max_message,
        }
    }

    /// The first loan whose body the peer must not send yet.
    #[inline]
    pub(super) fn limit(&self) -> u64 {
        let ahead = if self.has_missed { 0 } else { 1 + self.streak / DELIVERIES_PER_STEP };
        self.first + ahead.max(self.rooms.len()) as u64
    }

    /// The loan from which the peer has to send again, if it has yet to be told.
    #[inline]
    pub(super) fn take_resend(&mut self) -> Option<u64> {
        std::mem::take(&mut self.owes_resend).then_some(self.first + self.whole as u64)
    }

    /// Says whether the piece has room. Any but the next is from before a resend, or is such a
    /// resend of what has come meanwhile.
    pub(super) fn expect(
        &mut self,
        (loan, total): (u64, usize),
        (offset, len): (usize, usize),
        tab: &mut Tab<'_>,
    ) -> Result<bool, Violation> {
        if (loan, offset) != (self.first + self.whole as u64, self.filled) {
            return Ok(false);
        } else if len == 0 || offset + len > total || total > self.max_message {
            return Err("a message is longer than agreed");
        } else if self.whole == MAX_LOANS {
            return Err("the peer has too many large messages on their way");
        }
        if self.whole == self.rooms.len() {
            self.has_given_way = false;
            let Ok(room) = tab.fetch(total) else {
                (self.streak, self.has_missed, self.owes_resend, self.has_news) =
                    (0, true, true, true);
                return Ok(false);
            };
            self.add_room(room);
        }
        if self.rooms[self.whole].buf.len() == total { Ok(true) } else { Err(WRONG_LENGTH) }
    }

    fn add_room(&mut self, room: Charged) {
        self.rooms.push_back(room);
        self.has_news |= std::mem::take(&mut self.has_missed);
    }

    /// Where the next bytes of the expected piece go.
    pub(super) fn room(&mut self, len: usize) -> &mut [u8] {
        &mut self.rooms[self.whole].buf[self.filled..self.filled + len]
    }

    /// Says whether these bytes were a message's last.
    pub(super) fn extend(&mut self, len: usize) -> bool {
        self.filled += len;
        let is_whole = self.filled == self.rooms[self.whole].buf.len();
        if is_whole {
            (self.whole, self.filled) = (self.whole + 1, 0);
        }
        is_whole
    }

    /// The oldest message, whose frame says that it is so long.
    pub(super) fn take(
        &mut self,
        len: usize,
        tab: &mut Tab<'_>,
    ) -> Result<Borrowed<'static>, Violation> {
        match self.rooms.front() {
            Some(room) if room.buf.len() != len => return Err(WRONG_LENGTH),
            Some(_) => {}
            None if tab.is_peer_lost || self.has_given_way => {}
            None => match tab.fetch(len) {
                Ok(room) => self.add_room(room),
                Err(shortage) => return Ok(Borrowed::NoRoom(shortage)),
            },
        }
        let Some(room) = (self.whole > 0).then(|| self.rooms.pop_front()).flatten() else {
            return Ok(Borrowed::NotYet);
        };
        (self.whole, self.streak) = (self.whole - 1, LONGEST_STREAK.min(self.streak + 1));
        self.pass();
        Ok(Borrowed::Fetched(room))
    }

    pub(super) fn has_rooms(&self) -> bool {
        !self.rooms.is_empty()
    }

    /// If a room is not full yet, a number that changes when it gets more.
    pub(super) fn progress(&self) -> Option<u64> {
        let loan = self.first + self.whole as u64;
        (self.whole < self.rooms.len()).then_some(loan << 32 | self.filled as u64)
    }

    /// Gives up the room that is not full yet.
    pub(super) fn give_way(&mut self) {
        self.rooms.truncate(self.whole);
        (self.filled, self.has_given_way, self.owes_resend, self.has_news) = (0, true, true, true);
    }

    /// Moves on from the oldest loan, which has no room.
    pub(super) fn pass(&mut self) {
        (self.first, self.has_news) = (self.first + 1, true);
    }
}

//! When the socket is written and read, and how much in a turn.

use std::sync::atomic::Ordering::Relaxed;

use super::watch::reason_for;
use super::{BURST, Link, Writing};
use crate::CloseReason;
use crate::memory::Tab;
use crate::transport::tcp::exchange::Exchange;
use crate::transport::tcp::output::Written;
use crate::transport::tcp::record::PIECE;

/// The bytes and the calls after which a link lets others have their turn, in each direction.
pub(super) const BYTES_IN_A_TURN: usize = 4 * PIECE;
pub(super) const CALLS_IN_A_TURN: usize = 16;
/// While frames are being delivered, the socket is read only once in so many turns. More would save
/// calls, and keep credit and answers waiting.
const TURNS_PER_READ: u8 = 16;

/// What a turn's reading has brought.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum ReadOutcome {
    Nothing,
    Bytes,
    /// The link needs tending: a loan is back, an operation has ended, or the stream has.
    Chores,
}

impl Link {
    /// The first send since a flush leaves at once, and so does a burst that has grown long.
    #[inline(always)]
    pub(super) fn send_soon(&mut self) {
        if !self.in_burst || self.exchange.outbox.buffer.len() >= self.burst {
            self.in_burst = true;
            self.transmit();
        }
    }

    /// The same for a send that has so many bytes besides its frame.
    pub(super) fn send_bulk_soon(&mut self, len: usize) {
        self.held_back += len;
        self.in_burst &= self.held_back < BURST;
        self.send_soon();
    }

    #[inline(always)]
    pub(super) fn end_burst(&mut self) {
        (self.in_burst, self.is_holding) = (false, false);
        if self.exchange.has_output() {
            self.transmit();
        }
    }

    /// Nothing but frames may wait for a later turn.
    pub(super) fn may_hold_frames(&self) -> bool {
        self.local.polls_on.load(Relaxed) && !self.exchange.has_other_output()
    }

    #[inline(never)]
    pub(super) fn transmit(&mut self) {
        self.is_holding = false;
        if self.writing == Writing::Ready && !self.write_some() {
            self.set_writing(Writing::Waiting);
        }
    }

    /// Does a turn's writing, and says whether that leaves nothing to wait for.
    #[inline(always)]
    fn write_some(&mut self) -> bool {
        let mut bytes = 0;
        self.held_back = 0;
        if self.encryption.is_some() {
            return self.write_encrypted();
        }
        for _ in 0..CALLS_IN_A_TURN {
            if self.output.is_empty() {
                self.exchange.fill(&mut self.output);
            }
            if self.output.is_empty() {
                return true;
            }
            self.liveness.has_written = true;
            let frames = &mut self.exchange.outbox.buffer;
            match self.output.write(frames, |sources| self.socket.send(sources)) {
                Ok(_) if self.output.is_empty() && !self.exchange.has_output() => return true,
                Ok(Written { len, is_whole: true }) if bytes + len < BYTES_IN_A_TURN => {
                    bytes += len
                }
                Ok(_) => break,
                Err(cause) => {
                    self.stop_writing(cause);
                    return true;
                }
            }
        }
        false
    }

    /// The poller has found room in the socket. Says whether the link needs tending.
    pub(crate) fn on_room(&mut self) -> bool {
        if self.writing == Writing::Waiting && self.write_some() && self.writing != Writing::Over {
            self.set_writing(Writing::Ready);
        }
        self.has_sent_close
    }

    /// Whether reading the socket tells all that the set would.
    #[inline]
    pub(crate) fn awaits_only_input(&self) -> bool {
        !self.is_halted && self.writing != Writing::Waiting
    }

    /// Does a turn's reading.
    #[inline]
    pub(crate) fn receive(&mut self, scratch: &mut [u8], tab: &mut Tab<'_>) -> ReadOutcome {
        if self.is_halted || self.is_holding || self.is_busy_delivering() {
            return ReadOutcome::Nothing;
        }
        let bytes = match self.encryption {
            None => self.read_plain(scratch, tab),
            Some(_) => self.read_encrypted(scratch, tab),
        };
        if self.is_halted {
            return ReadOutcome::Chores;
        } else if bytes == 0 {
            return ReadOutcome::Nothing;
        }
        let Exchange { has_ended_work, lending, outbox, .. } = &mut self.exchange;
        let has_chores = std::mem::take(has_ended_work) || lending.has_returns(outbox.taken());
        if has_chores { ReadOutcome::Chores } else { ReadOutcome::Bytes }
    }

    /// Says how many bytes came.
    #[inline(always)]
    fn read_plain(&mut self, scratch: &mut [u8], tab: &mut Tab<'_>) -> usize {
        let mut bytes = 0;
        for _ in 0..CALLS_IN_A_TURN {
            let receiver = (&mut self.exchange, &mut *tab);
            match self.input.read(receiver, scratch, |sinks| self.socket.receive(sinks)) {
                Ok(Ok(read)) => {
                    bytes += read.len;
                    if !read.is_full || bytes >= BYTES_IN_A_TURN {
                        break;
                    }
                }
                Ok(Err(violation)) => self.fail(CloseReason::Protocol(violation)),
                Err(cause) => self.fail(reason_for(cause)),
            }
            if self.is_halted {
                break;
            }
        }
        bytes
    }

    /// A call costs as much as delivering a whole batch, so it is put off while there are batches.
    #[inline]
    fn is_busy_delivering(&mut self) -> bool {
        let (inbox, (turns, taken)) = (&self.exchange.inbox, self.unread_turns);
        let is_busy = turns < TURNS_PER_READ && inbox.taken() != taken && inbox.has_frame();
        self.unread_turns = (if is_busy { turns + 1 } else { 0 }, inbox.taken());
        is_busy
    }
}

//! Our one-sided operations and scattered transfers. Each is cut into requests of a piece at most,
//! which the window's owner answers in order.

use std::collections::VecDeque;

use sidelane_mempool::Pool;

use super::input::PayloadSink;
use super::output::{Output, WindowUse};
use super::record::{MAX_REQUESTS, PIECE, Record, Request, Verb, WindowOffset};
use crate::base::Standstill;
use crate::memory::{Direction, Piece, Transfer};
use crate::transport::{Action, Operation};
use crate::wire::{Violation, WindowKey};
use crate::{Error, Outcome, Result};

/// Transfers leave the other half of the requests to operations, which so pass them.
const TRANSFER_REQUESTS: usize = MAX_REQUESTS / 2;
/// Enough to keep a fast link busy, and little enough that an operation behind it soon has its turn.
const TRANSFER_BYTES: usize = 8 * PIECE;

const UNASKED: Violation = "the peer's answer fits no request";

/// How far the requests of an operation or a transfer have got.
#[derive(Default)]
struct Progress {
    unanswered: usize,
    is_revoked: bool,
}

struct Started {
    operation: Operation,
    /// In milliseconds.
    started_at: u64,
    /// The position of the first frame that was sent after it.
    position: u64,
    /// The bytes that have been asked for.
    asked: usize,
    progress: Progress,
    /// What an atomic found.
    found: u64,
}

/// Whose a request is, by the count of such from the start of the connection.
#[derive(Clone, Copy)]
enum Owner {
    Operation(usize),
    Transfer(usize),
}

struct Unanswered {
    owner: Owner,
    /// Where its bytes are on this side.
    offset: usize,
    len: usize,
    awaits_data: bool,
}

#[derive(Default)]
pub(super) struct Asking {
    operations: VecDeque<Started>,
    /// So many of those have had all their requests queued.
    asked: usize,
    transfers: VecDeque<(Transfer, Progress)>,
    /// How many of each have been reported.
    past_operations: usize,
    past_transfers: usize,
    /// The requests and the bytes that transfers have unanswered.
    transferring: (usize, usize),
    unanswered: VecDeque<Unanswered>,
    answers: u64,
    standstill: Standstill,
    is_halted: bool,
}

fn place(key: &WindowKey, offset: usize) -> WindowOffset {
    WindowOffset { slot: key.slot, generation: key.generation, offset }
}

impl Asking {
    /// Makes room, which a connection with no window to reach never needs.
    pub(super) fn expect_operations(&mut self, most: usize) {
        self.operations.reserve(most.saturating_sub(self.operations.len()));
        self.unanswered.reserve(MAX_REQUESTS - self.unanswered.len());
    }

    #[inline]
    pub(super) fn operations(&self) -> usize {
        self.operations.len()
    }

    pub(super) fn start(&mut self, operation: Operation, position: u64, started_at: u64) {
        let (asked, progress, found) = Default::default();
        self.operations.push_back(Started {
            operation,
            started_at,
            position,
            asked,
            progress,
            found,
        });
    }

    pub(super) fn begin_transfer(&mut self, transfer: Transfer) {
        self.transfers.push_back((transfer, Progress::default()));
    }

    #[inline]
    pub(super) fn transfer(&self, at: usize) -> Option<&Transfer> {
        self.transfers.get(at).map(|(transfer, _)| transfer)
    }

    /// The position from which frames must wait, so that they arrive after the writes before them.
    #[inline]
    pub(super) fn barrier(&self) -> Option<u64> {
        self.operations.get(self.asked).map(|started| started.position)
    }

    #[inline]
    pub(super) fn has_output(&self) -> bool {
        self.asked < self.operations.len() || !self.transfers.is_empty()
    }

    pub(super) fn fill_operations(&mut self, output: &mut Output) {
        while output.has_room()
            && self.unanswered.len() < MAX_REQUESTS
            && let Some(started) = self.operations.get_mut(self.asked)
        {
            let (Operation { key, offset, action, notice, .. }, done) =
                (&started.operation, started.asked);
            let total = match action {
                Action::Read(buf) => buf.len(),
                Action::Write(buf) => buf.len(),
                Action::CompareSwap { .. } | Action::FetchAdd(_) => 0,
            };
            let len = PIECE.min(total - done);
            let is_last = done + len == total;
            let verb = match *action {
                Action::Read(_) => Verb::Read { len },
                Action::Write(_) => Verb::Write {
                    len,
                    notice: notice.filter(|_| is_last).map(|_| started.position),
                },
                Action::CompareSwap { expected, new } => Verb::CompareSwap { expected, new },
                Action::FetchAdd(addend) => Verb::FetchAdd(addend),
            };
            output.push(Record::Request(Request { place: place(key, offset + done), verb }));
            if let Action::Write(buf) = action {
                output.push_pooled(buf, done..done + len);
            }
            let (owner, awaits_data) = (
                Owner::Operation(self.past_operations + self.asked),
                matches!(verb, Verb::Read { .. }),
            );
            self.unanswered.push_back(Unanswered { owner, offset: done, len, awaits_data });
            started.asked += len;
            started.progress.unanswered += 1;
            self.asked += usize::from(is_last);
        }
    }

    pub(super) fn fill_transfers(&mut self, output: &mut Output) {
        for (at, (transfer, progress)) in self.transfers.iter_mut().enumerate() {
            while !progress.is_revoked && !transfer.is_all_begun() {
                let (requests, bytes) = self.transferring;
                let has_room = output.has_room()
                    && self.unanswered.len() < MAX_REQUESTS
                    && requests < TRANSFER_REQUESTS
                    && bytes < TRANSFER_BYTES;
                let Some(Piece { local, remote, len }) =
                    has_room.then(|| transfer.take(PIECE)).flatten()
                else {
                    return;
                };
                let is_read = transfer.direction == Direction::Read;
                let verb =
                    if is_read { Verb::Read { len } } else { Verb::Write { len, notice: None } };
                output.push(Record::Request(Request { place: place(&transfer.key, remote), verb }));
                let number = self.past_transfers + at;
                if !is_read {
                    let range = local..local + len;
                    output.push_window(&transfer.local, WindowUse::Transfer(number), range);
                }
                self.unanswered.push_back(Unanswered {
                    owner: Owner::Transfer(number),
                    offset: local,
                    len,
                    awaits_data: is_read,
                });
                progress.unanswered += 1;
                self.transferring = (requests + 1, bytes + len);
            }
        }
    }

    /// So many bytes are about to arrive for the oldest request.
    pub(super) fn expect_data(&mut self, len: usize) -> Result<(), Violation> {
        let oldest = self.unanswered.front_mut().filter(|read| read.awaits_data && read.len == len);
        oldest.ok_or(UNASKED)?.awaits_data = false;
        Ok(())
    }

    /// Where the last `left` of those go.
    pub(super) fn sink(&mut self, left: usize) -> PayloadSink<'_> {
        let Unanswered { owner, offset, len, .. } = self.unanswered[0];
        let range = offset + len - left..offset + len;
        match owner {
            Owner::Transfer(serial) => {
                PayloadSink::Window(&self.transfers[serial - self.past_transfers].0.local, range)
            }
            Owner::Operation(serial) => {
                match &mut self.operations[serial - self.past_operations].operation.action {
                    Action::Read(buf) => PayloadSink::Bytes(&mut buf[range]),
                    _ => unreachable!("only a read awaits data"),
                }
            }
        }
    }

    pub(super) fn on_answer(&mut self, value: Option<u64>) -> Result<(), Violation> {
        // A read that succeeded without its bytes would show what the buffer held before.
        let oldest =
            self.unanswered.front().filter(|oldest| !oldest.awaits_data || value.is_none());
        let &Unanswered { owner, len, .. } = oldest.ok_or(UNASKED)?;
        self.unanswered.pop_front();
        self.answers += 1;
        let progress = match owner {
            Owner::Operation(serial) => {
                let started = &mut self.operations[serial - self.past_operations];
                started.found = value.unwrap_or(0);
                &mut started.progress
            }
            Owner::Transfer(serial) => {
                let (transfer, progress) = &mut self.transfers[serial - self.past_transfers];
                transfer.moved += value.map_or(0, |_| len);
                self.transferring = (self.transferring.0 - 1, self.transferring.1 - len);
                progress
            }
        };
        progress.unanswered -= 1;
        progress.is_revoked |= value.is_none();
        Ok(())
    }

    #[inline]
    pub(super) fn take_done(&mut self, pool: &mut Pool) -> Option<(u64, Result<Outcome>)> {
        let is_answered = self.asked > 0 && self.operations.front()?.progress.unanswered == 0;
        let Started { operation, progress, found, .. } =
            (is_answered || self.is_halted).then(|| self.operations.pop_front())??;
        (self.asked, self.past_operations) =
            (self.asked.saturating_sub(1), self.past_operations + 1);
        let result = match operation.action {
            _ if !is_answered => Err(Error::Interrupted),
            _ if progress.is_revoked => Err(Error::Revoked),
            Action::Read(buf) => Ok(Outcome::Read(buf)),
            Action::Write(buf) => {
                pool.recycle(buf);
                Ok(Outcome::Written)
            }
            Action::CompareSwap { .. } | Action::FetchAdd(_) => Ok(Outcome::Previous(found)),
        };
        Some((operation.token, result))
    }

    pub(super) fn take_transferred(&mut self, output: &mut Output) -> Option<(u64, Result<()>)> {
        let (transfer, progress) = self.transfers.front()?;
        let result = match progress {
            _ if transfer.is_complete() => Ok(()),
            Progress { unanswered: 0, is_revoked: true } => Err(Error::Revoked),
            _ if self.is_halted => Err(Error::Interrupted),
            _ => return None,
        };
        output.end_transfer(self.past_transfers);
        self.past_transfers += 1;
        self.transfers.pop_front().map(|(transfer, _)| transfer.end(result))
    }

    /// Nothing more is read or written, so whatever is unfinished can end at once.
    pub(super) fn halt(&mut self) {
        self.is_halted = true;
    }

    /// Names the deadline that has passed, if `is_overdue` says that one has.
    pub(super) fn overdue(
        &mut self,
        now: u64,
        is_overdue: impl Fn(u64) -> bool,
    ) -> Option<&'static str> {
        let answers = (!self.transfers.is_empty()).then_some(self.answers);
        if self.operations.front().is_some_and(|oldest| is_overdue(oldest.started_at)) {
            Some(
                "an operation took longer than timeouts.operation; over TCP, its window's owner must poll",
            )
        } else if self.standstill.look(answers, now).is_some_and(is_overdue) {
            Some(
                "a transfer stood still for timeouts.operation; over TCP, its window's owner must poll",
            )
        } else {
            None
        }
    }
}

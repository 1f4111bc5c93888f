//! A READ, WRITE or atomic, and the buffer that it owns while the card may touch it.
//!
//! Invariant: an operation that has posted anything gives its buffer up only when its last request
//! has completed. Otherwise it is dropped by its link, after the queue pair.
#![allow(unsafe_code)]

use std::collections::VecDeque;

use super::landing::{ReadFor, Sink};
use super::packet_queue::{CHUNK, PacketQueue};
use super::request::{KeyedAddress, Verb};
use crate::transport::Action;
use crate::{Outcome, SharedBuf};

pub(super) struct PostedOperation {
    /// For an operation of the application's. The time is in milliseconds.
    pub(super) token: u64,
    pub(super) started_at: u64,
    action: Action,
    /// A buffer's address and length, noted once so that no slice is made while the card writes.
    buffer: (u64, usize),
    remote: KeyedAddress,
    /// Counts the connection's operations, and so picks an atomic's result word.
    serial: usize,
    posted_bytes: usize,
    last_request: Option<u64>,
}

impl PostedOperation {
    /// A buffer in `action` must be from the endpoint's own pool.
    pub(super) fn new(mut action: Action, remote: KeyedAddress, serial: usize) -> Self {
        let buffer = match &mut action {
            Action::Read(buf) => (buf.as_mut_ptr().expose_provenance() as u64, buf.len()),
            Action::Write(buf) => (buf.as_ptr().expose_provenance() as u64, buf.len()),
            Action::CompareSwap { .. } | Action::FetchAdd(_) => (0, 8),
        };
        Self {
            token: 0,
            started_at: 0,
            action,
            buffer,
            remote,
            serial,
            posted_bytes: 0,
            last_request: None,
        }
    }

    /// For a write that has been posted inline, which the card never touches again.
    #[inline(always)]
    pub(super) fn posted_inline(self, request: u64) -> Self {
        assert!(matches!(self.action, Action::Write(_)) && self.posted_bytes == 0);
        Self { last_request: Some(request), ..self }
    }

    #[inline(always)]
    fn is_posted(&self) -> bool {
        self.last_request.is_some()
    }

    #[inline(always)]
    fn is_complete(&self, packets: &PacketQueue) -> bool {
        self.last_request.is_some_and(|request| packets.qp.has_completed(request))
    }

    /// Stages as much as the send queue has room for, and says whether that was all.
    #[inline(always)]
    pub(super) fn stage(&mut self, packets: &mut PacketQueue, read_for: ReadFor) -> bool {
        while !self.is_posted() && self.stage_piece(packets, read_for) {}
        self.is_posted()
    }

    /// Stages its next request, or returns `false` if there is no room.
    #[inline(always)]
    fn stage_piece(&mut self, packets: &mut PacketQueue, read_for: ReadFor) -> bool {
        if !packets.can_operate() {
            return false;
        }
        let (address, len) = self.buffer;
        let pooled = KeyedAddress { address, ..packets.card.pool.local_at(0) };
        let (near, at) = (pooled.plus(self.posted_bytes), self.remote.plus(self.posted_bytes));
        let (verb, local) = match self.action {
            // A busy siw answers an empty READ with a stale key. Neither touches any memory.
            Action::Read(_) if len == 0 && packets.has_landing() => (Verb::Write(at), near),
            Action::Read(_) => (Verb::Read(at), near),
            Action::Write(_) => (Verb::Write(at), near),
            Action::CompareSwap { expected, new } => {
                (Verb::CompareSwap { at, expected, new }, packets.result_address(self.serial))
            }
            Action::FetchAdd(add) => (Verb::FetchAdd(at, add), packets.result_address(self.serial)),
        };
        let most =
            if matches!(verb, Verb::Read(_)) { packets.longest_read(read_for) } else { CHUNK };
        if most == 0 {
            return false;
        }
        let chunk = most.min(len - self.posted_bytes);
        // SAFETY: the bytes are in the registered pool or are this operation's result word, and
        // by the invariant nothing else gets at them while the request is outstanding.
        unsafe {
            match verb {
                Verb::Read(at) => packets.stage_read(
                    (read_for, at),
                    (near, || Sink::Buffer(near.address)),
                    chunk,
                    true,
                ),
                _ => packets.qp.stage(verb, local, chunk, true),
            }
        }
        self.posted_bytes += chunk;
        self.last_request = (self.posted_bytes == len).then(|| packets.qp.latest());
        true
    }

    /// Removes the oldest operation if it has completed, and returns its token and what it came to. `written` gets a
    /// write's buffer.
    #[inline(always)]
    pub(super) fn take_if_complete(
        queue: &mut VecDeque<Self>,
        packets: &PacketQueue,
        written: impl FnOnce(SharedBuf),
    ) -> Option<(u64, Outcome)> {
        queue.front().filter(|oldest| oldest.is_complete(packets))?;
        let Self { token, action, serial, .. } = queue.pop_front()?;
        let outcome = match action {
            Action::Read(buf) => Outcome::Read(buf),
            Action::Write(source) => {
                written(source);
                Outcome::Written
            }
            Action::CompareSwap { .. } | Action::FetchAdd(_) => {
                Outcome::Previous(packets.result(serial))
            }
        };
        Some((token, outcome))
    }
}

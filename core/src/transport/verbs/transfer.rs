//! A READ, WRITE or atomic, and the buffer that it owns while the card may touch it.
//!
//! Invariant: a transfer that has posted anything gives its buffer up only when its last request
//! has completed. Otherwise it is dropped by its link, after the queue pair.
#![allow(unsafe_code)]

use std::collections::VecDeque;

use super::queue_pair::{Place, QueuePair, Verb};
use crate::Outcome;
use crate::transport::Action;

/// The most bytes in one request. Soft-RoCE refuses more than 8 MiB, and at this size a card's
/// cost for each request is already lost in the time on the wire.
pub(super) const CHUNK: usize = 1 << 20;

pub(super) struct Transfer {
    action: Action,
    /// A buffer's address and length, noted once so that no slice is made while the card writes.
    buffer: (u64, usize),
    remote: Place,
    /// Counts the connection's operations, and so picks an atomic's result word.
    serial: usize,
    posted_bytes: usize,
    last_request: Option<u64>,
}

impl Transfer {
    /// A buffer in `action` must be from the endpoint's own pool.
    pub(super) fn new(mut action: Action, remote: Place, serial: usize) -> Self {
        let buffer = match &mut action {
            Action::Read(buf) => (buf.as_mut_ptr().expose_provenance() as u64, buf.len()),
            Action::Write(buf) => (buf.as_ptr().expose_provenance() as u64, buf.len()),
            Action::CompareSwap { .. } | Action::FetchAdd(_) => (0, 8),
        };
        Self { action, buffer, remote, serial, posted_bytes: 0, last_request: None }
    }

    pub(super) fn is_posted(&self) -> bool {
        self.last_request.is_some()
    }

    /// Posts as much as the send queue has room for, and says whether that was all.
    pub(super) fn post(&mut self, qp: &mut QueuePair) -> bool {
        let (address, len) = self.buffer;
        let pooled = Place { address, key: qp.lane.pool.lkey };
        let (verb, local) = match self.action {
            Action::Read(_) => (Verb::Read, pooled),
            Action::Write(_) => (Verb::Write, pooled),
            Action::CompareSwap { expected, new } => {
                (Verb::CompareSwap { expected, new }, qp.result_place(self.serial))
            }
            Action::FetchAdd(add) => (Verb::FetchAdd(add), qp.result_place(self.serial)),
        };
        while !self.is_posted() && qp.can_transfer() {
            let onward = |place: Place| Place {
                address: place.address.wrapping_add(self.posted_bytes as u64),
                ..place
            };
            let chunk = CHUNK.min(len - self.posted_bytes);
            // SAFETY: the bytes are in the registered pool or are this operation's result word, and
            // by the invariant nothing else gets at them while the request is outstanding.
            unsafe { qp.transfer(verb, onward(local), onward(self.remote), chunk, true) };
            self.posted_bytes += chunk;
            self.last_request = (self.posted_bytes == len).then(|| qp.latest());
        }
        self.is_posted()
    }

    /// Removes the oldest transfer if it has completed, and returns what it came to.
    #[inline]
    pub(super) fn take_if_complete(queue: &mut VecDeque<Self>, qp: &QueuePair) -> Option<Outcome> {
        queue.front()?.last_request.filter(|request| qp.has_completed(*request))?;
        let Self { action, serial, .. } = queue.pop_front()?;
        Some(match action {
            Action::Read(buf) => Outcome::Read(buf),
            Action::Write(_) => Outcome::Written,
            Action::CompareSwap { .. } | Action::FetchAdd(_) => {
                Outcome::Previous(qp.result(serial))
            }
        })
    }
}

//! Where READs land on iWARP, which wants their target open to the peer's writes.
//!
//! The pool and a transfer's window must not be, so each connection has a ring for that, and each
//! READ is copied to its place as it completes.
//!
//! ```text
//! | free | the oldest READ's bytes | the next's | ... | free |     A READ is cut at the ring's end.
//!        ^ copied                                     ^ asked
//! ```
//!
//! Invariant: a [`Sink::Buffer`] is written only while its READ is outstanding.
#![allow(unsafe_code)]

use std::collections::VecDeque;
use std::sync::Arc;
use std::{ptr, slice};

use sidelane_mempool::{Mapping, Region};

use super::device::{Domain, Registered};
use super::queue_pair::QueuePair;
use super::request::{KeyedAddress, Verb};
use crate::transport::Local;
use crate::{Result, Window};

/// The bytes that each [`ReadFor`] may have in flight: twice what a 100 Gbit/s link holds in a round
/// trip of 5 µs.
const SHARE: usize = 128 << 10;
const LEN: usize = 3 * SHARE;

/// Each has its own share of the ring, so that none starves another.
#[derive(Clone, Copy)]
pub(super) enum ReadFor {
    Operation,
    Fetch,
    Transfer,
}

/// Where the bytes of a READ belong.
pub(super) enum Sink {
    /// An address in the pool.
    Buffer(u64),
    Window(Window, usize),
}

struct Read {
    request: u64,
    len: usize,
    read_for: ReadFor,
    sink: Sink,
}

pub(super) struct Landing {
    ring: Registered<Arc<Mapping>>,
    reads: VecDeque<Read>,
    /// The bytes that have been asked for, and those that have been copied out.
    asked: usize,
    copied: usize,
    in_flight: [usize; 3],
    latest_completed: u64,
}

impl Landing {
    pub(super) fn new(domain: &Arc<Domain>, local: &Local) -> Result<Self> {
        let memory = Region::new(&local.region("sidelane-landing", LEN))?.into_mapping();
        let ring = Registered::exposed(domain, Arc::new(memory))?;
        Ok(Self {
            ring,
            reads: VecDeque::new(),
            asked: 0,
            copied: 0,
            in_flight: [0; 3],
            latest_completed: 0,
        })
    }

    /// The longest READ that can be posted now.
    pub(super) fn room(&self, read_for: ReadFor) -> usize {
        (SHARE - self.in_flight[read_for as usize]).min(LEN - self.asked % LEN)
    }

    /// Needs [`room`](Self::room) and a free slot.
    ///
    /// # Safety
    ///
    /// Nothing else may touch `len` bytes of a [`Sink::Buffer`] until the request has completed or
    /// this is dropped. The queue pair must be destroyed before this is dropped.
    pub(super) unsafe fn stage_read(
        &mut self,
        qp: &mut QueuePair,
        from: KeyedAddress,
        (read_for, sink): (ReadFor, Sink),
        len: usize,
    ) {
        assert!(len <= self.room(read_for));
        // SAFETY: the range is inside the ring, which is reached by racy copies alone.
        unsafe { qp.stage(Verb::Read(from), self.ring.local_at(self.asked % LEN), len, true) };
        self.asked += len;
        self.in_flight[read_for as usize] += len;
        self.reads.push_back(Read { request: qp.latest(), len, read_for, sink });
    }

    /// Takes a request's completion, and says up to which request all have completed. siw lets later
    /// ones complete before a READ does.
    pub(super) fn complete(&mut self, request: u64) -> u64 {
        if self.reads.front().is_some_and(|read| read.request == request)
            && let Some(Read { len, read_for, sink, .. }) = self.reads.pop_front()
        {
            let (ring, at) = (&self.ring.memory, self.copied % LEN);
            match sink {
                Sink::Window(window, offset) => window.mapping().copy_from(offset, ring, at, len),
                Sink::Buffer(address) => {
                    let start = ptr::with_exposed_provenance_mut(address as usize);
                    // SAFETY: the caller of `stage_read` has left these bytes to this request.
                    ring.read(at, unsafe { slice::from_raw_parts_mut(start, len) });
                }
            }
            self.copied += len;
            self.in_flight[read_for as usize] -= len;
        }
        self.latest_completed = self.latest_completed.max(request);
        self.reads
            .front()
            .map_or(self.latest_completed, |open| self.latest_completed.min(open.request - 1))
    }

    /// Lets go of every sink. The queue pair must take no further completion.
    pub(super) fn abandon(&mut self) {
        self.reads.clear();
    }
}

//! Trays, in which calls go to a spinning worker and their responses come back.
//!
//! Such a worker holds the hub's lock nearly all the time, so a caller would always wait for it, and
//! then pull the endpoint's cache lines over to its own core. A tray belongs to one side at a time:
//! to its caller until it is submitted, and to whoever holds the hub's lock from then until it is
//! settled. So both want a tray's own lock only if its future is polled without having been woken.

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::{Mutex, MutexGuard};
use std::task::Waker;
use std::time::Duration;

use super::results::Ended;
use super::submitted::Submitted;
use super::waiter::Wait;
use crate::base::lock;
use crate::{CallId, ConnId, Error};

/// Further calls at the same time take the hub's lock.
const TRAYS: usize = 256;
/// So do longer requests, which a tray would copy once more.
pub(super) const LONGEST_REQUEST: usize = 4 << 10;

#[derive(Clone, Copy)]
pub(super) struct Request {
    /// The first leg of its connection.
    pub(super) first: ConnId,
    pub(super) method: u32,
    pub(super) timeout: Duration,
}

#[derive(Default)]
pub(super) enum Stage {
    #[default]
    Empty,
    Submitted(Request),
    Open {
        token: u64,
        call: CallId,
    },
    Settled(Settled),
}

pub(super) enum Settled {
    /// It found no room, and has its place in line. Its caller takes over from there.
    Waiting(Wait),
    NeverSent(Error),
    Ended(Ended),
    /// The endpoint has ended while it was open.
    Lost,
}

#[derive(Default)]
#[repr(align(128))] // Callers on different cores share no cache line.
struct Padded(Mutex<Tray>);

#[derive(Default)]
pub(super) struct Tray {
    pub(super) stage: Stage,
    pub(super) waker: Option<Waker>,
    pub(super) body: Vec<u8>,
}

impl Tray {
    /// Hands it back to its caller, and gives the waker for that.
    pub(super) fn settle(&mut self, settled: Settled) -> Option<Waker> {
        self.stage = Stage::Settled(settled);
        self.waker.take()
    }
}

pub(super) struct Trays {
    trays: Box<[Padded]>,
    /// A bit for each tray that a caller has. The lowest are used first, so that they stay in the cache.
    taken: Taken,
    pub(super) submitted: Submitted<TRAYS>,
}

#[derive(Default)]
#[repr(align(128))] // The worker never needs this line.
struct Taken([AtomicU64; TRAYS / 64]);

impl Trays {
    pub(super) fn new() -> Self {
        let trays = (0..TRAYS).map(|_| Padded::default()).collect();
        Self { trays, taken: Taken::default(), submitted: Submitted::new() }
    }

    pub(super) fn take_free(&self) -> Option<usize> {
        self.taken.0.iter().enumerate().find_map(|(at, word)| {
            let with_one_more = |bits: u64| Some(bits | bits.checked_add(1)?);
            let before = word.fetch_update(Acquire, Relaxed, with_one_more).ok()?;
            Some(64 * at + before.trailing_ones() as usize)
        })
    }

    pub(super) fn give_back(&self, index: usize) {
        self.taken.0[index / 64].fetch_and(!(1 << (index % 64)), Release);
    }

    pub(super) fn lock(&self, index: usize) -> MutexGuard<'_, Tray> {
        lock(&self.trays[index].0)
    }
}

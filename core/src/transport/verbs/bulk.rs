//! Scattered READs and WRITEs between a window of ours and one of the peer's.
//!
//! Invariant: a transfer keeps its window, and with it the window's registration, until each of
//! its requests has completed or the queue pair is destroyed.
#![allow(unsafe_code)]

use std::collections::VecDeque;
use std::sync::{Arc, Mutex, OnceLock, PoisonError, Weak};

use super::device::{Lane, Registered};
use super::queue_pair::{Place, QueuePair, Verb};
use super::transfer::CHUNK;
use crate::transport::{Bulk, Direction, Errand, Piece};
use crate::{Error, Result, Window};

/// Enough to keep a fast link busy, and little enough that a message behind it soon has its turn.
const BYTES_IN_FLIGHT: usize = 2 * CHUNK;
const BYTES_BETWEEN_SIGNALS: usize = CHUNK / 4;
/// Windows whose keys a link remembers.
const REMEMBERED: usize = 8;

/// A window's registrations as the near end of transfers. It owns them, so they last as it does.
#[derive(Default)]
pub(crate) struct LocalKeys(Mutex<Vec<LocalKey>>);

struct LocalKey {
    lane: Weak<Lane>,
    pages_id: u64,
    registered: Registered<()>,
}

/// Blocks the first time for each lane.
fn register(window: &Window, lane: &Arc<Lane>) -> Result<Place> {
    let mut keys = window.local_keys().0.lock().unwrap_or_else(PoisonError::into_inner);
    keys.retain(|key| key.lane.strong_count() > 0);
    let (pages_id, weak) = (window.pages_id(), Arc::downgrade(lane));
    let known = keys.iter().position(|key| key.pages_id == pages_id && key.lane.ptr_eq(&weak));
    let at = known.unwrap_or(keys.len());
    if known.is_none() {
        // SAFETY: a window drops its keys before its memory.
        let registered = unsafe { Registered::local(&lane.domain, window.mapping()) }?;
        keys.push(LocalKey { lane: weak, pages_id, registered });
    }
    Ok(Place { address: keys[at].registered.address, key: keys[at].registered.lkey })
}

/// Where a window starts for the card, once the control thread has found out.
type Start = Arc<OnceLock<Result<Place>>>;

#[derive(Default)]
pub(super) struct Bulks {
    queue: VecDeque<(Bulk, Start)>,
    /// Each request's number and length. They are in the order of their transfers.
    in_flight: VecDeque<(u64, usize)>,
    bytes_in_flight: usize,
    bytes_since_signal: usize,
    /// By the window's `pages_id`.
    starts: VecDeque<(u64, Start)>,
    pub(super) errands: VecDeque<Errand>,
    awaits_destruction: bool,
    standing_since: Option<u64>,
}

impl Bulks {
    pub(super) fn begin(&mut self, bulk: Bulk, qp: &QueuePair) {
        self.starts.retain(|(_, start)| !matches!(start.get(), Some(Err(_))));
        let known = self.starts.iter().find(|(pages_id, _)| *pages_id == bulk.local.pages_id());
        let start = known.map(|(_, start)| start.clone());
        let start = start.unwrap_or_else(|| self.ask_for_start(&bulk.local, qp));
        self.queue.push_back((bulk, start));
    }

    fn ask_for_start(&mut self, window: &Window, qp: &QueuePair) -> Start {
        let start = Start::default();
        self.starts.truncate(REMEMBERED - 1);
        self.starts.push_front((window.pages_id(), start.clone()));
        let (window, lane, answer) = (window.clone(), qp.lane.clone(), start.clone());
        self.errands.push_back(Box::new(move || {
            let place = register(&window, &lane);
            // First, so that the owner can have its memory back as soon as the transfer has ended.
            drop(window);
            answer.get_or_init(|| place);
        }));
        start
    }

    pub(super) fn get(&self, at: usize) -> Option<&Bulk> {
        self.queue.get(at).map(|(bulk, _)| bulk)
    }

    /// Gives the oldest transfer's token and result, if it has ended.
    pub(super) fn advance(&mut self, qp: &mut QueuePair) -> Option<(u64, Result<()>)> {
        self.post(qp);
        let (bulk, start) = self.queue.front_mut()?;
        let start = start.get()?.clone();
        while start.is_ok()
            && !bulk.is_complete()
            && let Some(&(request, len)) = self.in_flight.front()
            && qp.has_completed(request)
        {
            self.in_flight.pop_front();
            bulk.moved += len;
            self.bytes_in_flight -= len;
            self.standing_since = None;
        }
        let result = if start.is_err() || bulk.is_complete() {
            start.map(drop)
        } else if qp.failure.is_some() && self.is_quiet(qp) {
            Err(Error::Interrupted)
        } else {
            self.post(qp);
            return None;
        };
        self.standing_since = None;
        self.queue.pop_front().map(|(bulk, _)| bulk.end(result))
    }

    /// Whether a failed queue pair can touch no window. If it can, this sees to its destruction.
    fn is_quiet(&mut self, qp: &QueuePair) -> bool {
        let is_quiet = self.in_flight.is_empty() || qp.is_destroyed();
        if !is_quiet && !std::mem::replace(&mut self.awaits_destruction, true) {
            self.errands.push_back(qp.demolition());
        }
        is_quiet
    }

    fn post(&mut self, qp: &mut QueuePair) {
        for (bulk, start) in &mut self.queue {
            let start = match start.get() {
                Some(Ok(start)) => *start,
                Some(Err(_)) => continue,
                None => return,
            };
            let verb = if bulk.direction == Direction::Read { Verb::Read } else { Verb::Write };
            while self.bytes_in_flight < BYTES_IN_FLIGHT
                && qp.can_scatter()
                && let Some(Piece { local, remote, len }) = bulk.take(CHUNK)
            {
                let local = Place { address: start.address + local as u64, ..start };
                let address = bulk.key.address.wrapping_add(remote as u64);
                let remote = Place { address, key: bulk.key.rkey };
                self.bytes_since_signal += len;
                let signal =
                    bulk.is_all_begun() || self.bytes_since_signal >= BYTES_BETWEEN_SIGNALS;
                if signal {
                    self.bytes_since_signal = 0;
                }
                // SAFETY: the piece lies inside the registered window, which is only ever reached
                // by racy copies, and which stays by the invariant.
                unsafe { qp.transfer(verb, local, remote, len, signal) };
                self.in_flight.push_back((qp.latest(), len));
                self.bytes_in_flight += len;
            }
            if !bulk.is_all_begun() {
                return;
            }
        }
    }

    /// Since when posted requests have made no progress, counting from `now` if that is new.
    pub(super) fn standing_since(&mut self, now: u64) -> Option<u64> {
        let is_waiting = !self.in_flight.is_empty();
        self.standing_since = self.standing_since.or(Some(now)).filter(|_| is_waiting);
        self.standing_since
    }
}

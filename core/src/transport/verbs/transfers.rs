//! Scattered READs and WRITEs between a window of ours and one of the peer's.
//!
//! Invariant: a transfer keeps its window, and with it the window's registration, until each of
//! its requests has completed or the queue pair is destroyed.
#![allow(unsafe_code)]

use std::collections::VecDeque;
use std::sync::{Arc, OnceLock, Weak};

use super::card::CardQueue;
use super::device::Registered;
use super::landing::{ReadFor, Sink};
use super::packet_queue::{CHUNK, PacketQueue};
use super::request::{KeyedAddress, Verb};
use crate::base::Standstill;
use crate::base::lock;
use crate::memory::{Direction, Piece, Transfer};
use crate::transport::Errand;
use crate::{Error, Result, Window};

/// Enough to keep a fast link busy, and little enough that a message behind it soon has its turn.
const BYTES_IN_FLIGHT: usize = 2 * CHUNK;
/// So that room comes back while the link still has most of those to send.
const BYTES_BETWEEN_SIGNALS: usize = CHUNK / 4;
/// Windows whose keys a link remembers.
const REMEMBERED: usize = 8;

/// What a registration of a transfer's near end is good for.
#[derive(Clone, Copy, PartialEq, Eq)]
struct Use {
    pages_id: u64,
    /// Linux pins a mapped file for the card to read, but not for it to write.
    is_written: bool,
}

impl Use {
    fn covers(self, other: Self) -> bool {
        self.pages_id == other.pages_id && self.is_written >= other.is_written
    }
}

/// A window's registration as the near end of transfers. The window owns it.
struct LocalKey {
    card: Weak<CardQueue>,
    serves: Use,
    registered: Registered<()>,
}

/// Blocks the first time for each card and use.
fn register(window: &Window, card: &Arc<CardQueue>, is_written: bool) -> Result<KeyedAddress> {
    let mut registrations = lock(window.registrations());
    registrations
        .retain(|any| any.downcast_ref().is_none_or(|key: &LocalKey| key.card.strong_count() > 0));
    let (wanted, weak) = (Use { pages_id: window.pages_id(), is_written }, Arc::downgrade(card));
    let mut keys = registrations.iter().filter_map(|any| any.downcast_ref::<LocalKey>());
    if let Some(known) = keys.find(|key| key.serves.covers(wanted) && key.card.ptr_eq(&weak)) {
        return Ok(known.registered.local_at(0));
    }
    // SAFETY: a window drops its registrations before its memory.
    let registered = unsafe { Registered::local(&card.domain, window.mapping(), is_written) }?;
    let start = registered.local_at(0);
    registrations.push(Box::new(LocalKey { card: weak, serves: wanted, registered }));
    Ok(start)
}

/// Where a window starts for the card, once the control thread has found out.
type Start = Arc<OnceLock<Result<KeyedAddress>>>;

#[derive(Default)]
pub(super) struct Transfers {
    queue: VecDeque<(Transfer, Start)>,
    /// Each request's number and length. They are in the order of their transfers.
    in_flight: VecDeque<(u64, usize)>,
    bytes_in_flight: usize,
    bytes_since_signal: usize,
    /// When a limit has cut a chain short: the requests in flight at which the next one is posted.
    refill_at: Option<usize>,
    starts: VecDeque<(Use, Start)>,
    pub(super) errands: VecDeque<Errand>,
    awaits_destruction: bool,
    standstill: Standstill,
}

impl Transfers {
    pub(super) fn begin(&mut self, transfer: Transfer, packets: &PacketQueue) {
        self.starts.retain(|(_, start)| !matches!(start.get(), Some(Err(_))));
        let is_written = transfer.direction == Direction::Read && !packets.has_landing();
        let wanted = Use { pages_id: transfer.local.pages_id(), is_written };
        let known = self.starts.iter().find(|(serves, _)| serves.covers(wanted));
        let start = known.map(|(_, start)| start.clone());
        let start = start.unwrap_or_else(|| self.ask_for_start(&transfer.local, wanted, packets));
        self.queue.push_back((transfer, start));
    }

    fn ask_for_start(&mut self, window: &Window, wanted: Use, packets: &PacketQueue) -> Start {
        let start = Start::default();
        self.starts.truncate(REMEMBERED - 1);
        self.starts.push_front((wanted, start.clone()));
        let (window, card, answer) = (window.clone(), packets.card.clone(), start.clone());
        self.errands.push_back(Box::new(move || {
            let start = register(&window, &card, wanted.is_written);
            // First, so that the owner can have its memory back as soon as the transfer has ended.
            drop(window);
            answer.get_or_init(|| start);
        }));
        start
    }

    pub(super) fn get(&self, at: usize) -> Option<&Transfer> {
        self.queue.get(at).map(|(transfer, _)| transfer)
    }

    /// Gives the oldest transfer's token and result, if it has ended.
    pub(super) fn advance(&mut self, packets: &mut PacketQueue) -> Option<(u64, Result<()>)> {
        self.post(packets);
        let (transfer, start) = self.queue.front_mut()?;
        let start = start.get()?.clone();
        while start.is_ok()
            && !transfer.is_complete()
            && let Some(&(request, len)) = self.in_flight.front()
            && packets.qp.has_completed(request)
        {
            self.in_flight.pop_front();
            transfer.moved += len;
            self.bytes_in_flight -= len;
        }
        let result = if start.is_err() || transfer.is_complete() {
            start.map(drop)
        } else if packets.qp.failure().is_some() && self.is_quiet(packets) {
            Err(Error::Interrupted)
        } else {
            self.post(packets);
            return None;
        };
        self.queue.pop_front().map(|(transfer, _)| transfer.end(result))
    }

    /// Whether a failed queue pair can touch no window. If it can, this sees to its destruction.
    fn is_quiet(&mut self, packets: &mut PacketQueue) -> bool {
        let is_quiet = self.in_flight.is_empty() || packets.qp.is_destroyed();
        if is_quiet && !self.in_flight.is_empty() {
            packets.abandon_reads();
        }
        if !is_quiet && !std::mem::replace(&mut self.awaits_destruction, true) {
            self.errands.push_back(packets.qp.destruction());
        }
        is_quiet
    }

    /// Posts one chain. Posting again as each request completes would take a call for every piece.
    fn post(&mut self, packets: &mut PacketQueue) {
        if self.refill_at.is_some_and(|level| self.in_flight.len() > level) {
            return;
        }
        let is_cut_short = self.stage(packets);
        self.refill_at = is_cut_short.then_some(self.in_flight.len() / 2);
        packets.qp.signal_staged();
        packets.qp.submit();
    }

    /// Says whether a limit stopped it.
    fn stage(&mut self, packets: &mut PacketQueue) -> bool {
        for (transfer, start) in &mut self.queue {
            let start = match start.get() {
                Some(Ok(start)) => *start,
                Some(Err(_)) => continue,
                None => return false,
            };
            let is_read = transfer.direction == Direction::Read;
            while self.bytes_in_flight < BYTES_IN_FLIGHT
                && packets.can_scatter()
                && let most @ 1.. =
                    if is_read { packets.longest_read(ReadFor::Transfer) } else { CHUNK }
                && let Some(Piece { local, remote, len }) = transfer.take(most)
            {
                let remote = KeyedAddress { address: transfer.key.address, key: transfer.key.rkey }
                    .plus(remote);
                self.bytes_since_signal += len;
                let signal =
                    transfer.is_all_begun() || self.bytes_since_signal >= BYTES_BETWEEN_SIGNALS;
                if signal {
                    self.bytes_since_signal = 0;
                }
                // SAFETY: the piece lies inside the registered window, which is only ever reached
                // by racy copies, and which stays by the invariant.
                unsafe {
                    let sink = || Sink::Window(transfer.local.clone(), local);
                    match is_read {
                        true => packets.stage_read(
                            (ReadFor::Transfer, remote),
                            (start.plus(local), sink),
                            len,
                            signal,
                        ),
                        false => {
                            packets.qp.stage(Verb::Write(remote), start.plus(local), len, signal)
                        }
                    }
                }
                self.in_flight.push_back((packets.qp.latest(), len));
                self.bytes_in_flight += len;
            }
            if !transfer.is_all_begun() {
                return true;
            }
        }
        false
    }

    /// Since when the oldest request has been in flight.
    pub(super) fn standing_since(&mut self, now: u64) -> Option<u64> {
        self.standstill.look(self.in_flight.front().map(|(request, _)| *request), now)
    }
}

//! A link's queue pair, with the memory that its card uses.
//!
//! Invariant: the queue pair is destroyed before that memory is dropped, and is the only one that
//! `receives` is ever given.
#![allow(unsafe_code)]

use std::sync::Arc;

use super::buffers::{Buffer, Buffers};
use super::card::{CardQueue, Counted, DeepWindow, Demand};
use super::cm::CmId;
use super::completions::Completion;
use super::landing::{Landing, ReadFor, Sink};
use super::queue_pair::{QueuePair, Room};
use super::receives::Receives;
use super::request::{KeyedAddress, Verb};
use super::sizes::{CONTROL_SLOTS, Sizes};
use crate::base::{Tally, next_serial};
use crate::transport::Offer;
use crate::{CloseReason, Result};

/// The most bytes in one request. Soft-RoCE refuses more than 8 MiB, and at this size a card's
/// cost for each request is already lost in the time on the wire.
pub(super) const CHUNK: usize = 1 << 20;

pub(super) struct PacketQueue {
    pub(super) qp: QueuePair,
    pub(super) receives: Receives,
    /// Those that `receives` leaves are for sending. It has a word for each operation's result, and
    /// then one for each slot of the send queue.
    pub(super) own_buffers: Arc<Buffers>,
    /// Its name among the users of buffers.
    pub(super) user: u64,
    landing: Option<Box<Landing>>,
    pub(super) sizes: Sizes,
    pub(super) card: Arc<CardQueue>,
    /// The deep windows that the peer's host has.
    host: Arc<Tally>,
    _counted: Counted,
}

impl PacketQueue {
    /// Creates it with its receives posted: a deep window's if the card has plenty, or else its own.
    pub(super) fn new(
        id: &Arc<CmId>,
        card: &Arc<CardQueue>,
        offer: &Offer,
        sizes: Sizes,
    ) -> Result<Self, CloseReason> {
        let (sends, receives) = (sizes.send_slots(), sizes.receive_buffers());
        let counted = (card.reserve(sends + receives)?, card.connections.ticket());
        let own_buffers = Buffers::new(
            (&card.domain, &offer.local),
            "sidelane-packets",
            (receives + sizes.send_buffers(), sizes.buffer_len()),
            sizes.operations + sends,
        )?;
        let user = next_serial();
        let land = || Landing::new(&card.domain, &offer.local).map(Box::new);
        let landing = card.domain.is_iwarp.then(land).transpose()?;
        let room = Room { sends, receives: sizes.receive_slots(), inline: sizes.inline() };
        let mut queue = Self {
            qp: QueuePair::new(id, (&card.domain, &card.queue), room, offer.conn.index())?,
            receives: Receives::new(
                std::iter::from_fn(|| own_buffers.take(user)).take(receives),
                room.receives,
            ),
            own_buffers,
            user,
            landing,
            sizes,
            card: card.clone(),
            host: card.windows_of_host(id),
            _counted: counted,
        };
        queue.qp.signal_every(sizes.signal_period_without_operations());
        match sizes.adapts.then(|| queue.deep_window(Demand::Expected)).flatten() {
            Some(window) => queue.use_deep_window(window),
            None => queue.use_own_buffers(),
        }
        queue.qp.failure().cloned().map_or(Ok(queue), Err)
    }

    /// One that the card can spare.
    pub(super) fn deep_window(&self, demand: Demand) -> Option<DeepWindow> {
        self.card.deep_window(demand, &self.host, self.user)
    }

    pub(super) fn use_deep_window(&mut self, window: DeepWindow) {
        // SAFETY: see the invariant.
        unsafe { self.receives.use_deep(&mut self.qp, window) };
    }

    pub(super) fn use_own_buffers(&mut self) {
        // SAFETY: see the invariant.
        unsafe { self.receives.use_own(&mut self.qp) };
    }

    #[inline(always)]
    pub(super) fn post_finished_receives(&mut self) {
        // SAFETY: see the invariant.
        unsafe { self.receives.post_finished(&mut self.qp) };
    }

    /// Where the `serial`th operation's atomic result lands.
    pub(super) fn result_address(&self, serial: usize) -> KeyedAddress {
        self.own_buffers.word_address(serial % self.sizes.operations)
    }

    pub(super) fn result(&self, serial: usize) -> u64 {
        u64::from_ne_bytes(self.own_buffers.word(serial % self.sizes.operations))
    }

    #[inline]
    pub(super) fn can_send(&self) -> bool {
        self.qp.free_slots() > 0
    }

    pub(super) fn can_operate(&self) -> bool {
        self.qp.free_slots() > CONTROL_SLOTS
    }

    #[inline(always)]
    pub(super) fn can_write_inline(&self, len: usize) -> bool {
        len > 0 && self.can_operate() && self.qp.can_send_inline(len)
    }

    /// Scattered transfers leave a slot for each credit too, so that messages pass them.
    pub(super) fn can_scatter(&self) -> bool {
        self.qp.free_slots() > CONTROL_SLOTS + self.sizes.credits
    }

    pub(super) fn has_landing(&self) -> bool {
        self.landing.is_some()
    }

    /// The most bytes that a READ can ask for now.
    #[inline]
    pub(super) fn longest_read(&self, read_for: ReadFor) -> usize {
        self.landing.as_ref().map_or(CHUNK, |landing| landing.room(read_for))
    }

    /// Needs a free slot, and no more than the [longest](Self::longest_read).
    ///
    /// # Safety
    ///
    /// As [`QueuePair::stage`] for `into`, and `sink` must name the same bytes.
    #[inline(always)]
    pub(super) unsafe fn stage_read(
        &mut self,
        (read_for, from): (ReadFor, KeyedAddress),
        (into, sink): (KeyedAddress, impl FnOnce() -> Sink),
        len: usize,
        signal: bool,
    ) {
        // SAFETY: the caller vouches for the bytes, and the queue pair is dropped first.
        unsafe {
            match &mut self.landing {
                None => self.qp.stage(Verb::Read(from), into, len, signal),
                Some(landing) => landing.stage_read(&mut self.qp, from, (read_for, sink()), len),
            }
        }
    }

    /// The queue pair is destroyed, and the READs that were in flight count as failed.
    pub(super) fn abandon_reads(&mut self) {
        self.qp.disown_requests();
        self.landing.iter_mut().for_each(|landing| landing.abandon());
    }

    /// Posts a heartbeat. Needs a free slot.
    pub(super) fn probe(&mut self) {
        self.qp.probe(self.own_buffers.word_address(0));
    }

    /// The caller keeps the buffer until the peer's card has the packet. Needs a free slot.
    pub(super) fn stage_send(&mut self, buffer: &Buffer, len: usize, signal: bool) {
        assert!(len <= buffer.len());
        // SAFETY: a SEND only reads, and reads registered memory that outlives the queue pair.
        unsafe { self.qp.stage(Verb::Send, buffer.address(), len, signal) };
    }

    /// Stages a packet that is a header alone. Needs a free slot.
    pub(super) fn stage_word(&mut self, word: [u8; 8]) {
        let number = self.sizes.operations + self.qp.latest() as usize % self.sizes.send_slots();
        self.own_buffers.set_word(number, word);
        // SAFETY: as above.
        unsafe {
            self.qp.stage(Verb::Send, self.own_buffers.word_address(number), word.len(), false)
        };
    }

    /// Accounts for a completion that is no packet's [arrival](QueuePair::arrival).
    #[inline(always)]
    pub(super) fn complete(&mut self, completion: Completion<'_>) {
        let settle =
            |request| self.landing.as_mut().map_or(request, |landing| landing.complete(request));
        self.qp.complete_with(completion, settle);
    }
}

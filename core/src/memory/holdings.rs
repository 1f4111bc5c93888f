//! What each connection holds of its endpoint's pool. Any thread can read it, and can let go of a
//! kept message.

use std::sync::Arc;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize};

use sidelane_polling::Doorbell;

/// The ways in which a connection holds part of the pool.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Holding {
    /// Large messages that the peer has yet to give back.
    Lent,
    /// Responses that wait for room, and messages from before the connection was open.
    Queued,
    /// Publications that wait for its subscriptions with `Lag::Hold`.
    HeldBacklog,
    /// Those that wait for its other subscriptions.
    Backlog,
    /// Copies of small messages that the application keeps.
    Copied,
    /// Large messages that were brought into our pool.
    Fetched,
}

/// A level has a count of messages above this many bits of bytes, so that one addition moves both.
const BYTE_BITS: u32 = 40;

fn one_message(bytes: usize) -> u64 {
    (1 << BYTE_BITS) + bytes as u64
}

pub(crate) struct Holdings {
    /// By [`Holding`]. The worker alone writes the first four.
    levels: [AtomicU64; 6],
    /// The length of the messages that the application keeps, wherever they lie.
    kept_message_bytes: AtomicUsize,
    /// The charge for those that a handle has moved to the heap unread. They are in no level.
    set_aside: AtomicUsize,
    /// The next kept message to be dropped rings the doorbell.
    is_awaited: AtomicBool,
    /// The connection's slot.
    index: usize,
    totals: Arc<Totals>,
}

impl Holdings {
    pub(crate) fn new(index: usize, totals: Arc<Totals>) -> Arc<Self> {
        let (levels, kept_message_bytes, set_aside, is_awaited) = Default::default();
        Arc::new(Self { levels, kept_message_bytes, set_aside, is_awaited, index, totals })
    }

    #[inline]
    pub(crate) fn bytes(&self, holding: Holding) -> usize {
        self.levels[holding as usize].load(SeqCst) as usize & ((1 << BYTE_BITS) - 1)
    }

    pub(super) fn messages(&self, holding: Holding) -> usize {
        (self.levels[holding as usize].load(Relaxed) >> BYTE_BITS) as usize
    }

    /// Of every kind.
    pub(crate) fn total(&self) -> usize {
        let levels = self.levels.iter().map(|level| level.load(Relaxed));
        levels.fold(0, u64::wrapping_add) as usize & ((1 << BYTE_BITS) - 1)
    }

    pub(crate) fn kept_message_bytes(&self) -> usize {
        self.kept_message_bytes.load(Relaxed)
    }

    #[inline]
    pub(super) fn raise(&self, holding: Holding, bytes: usize) {
        let level = &self.levels[holding as usize];
        level.store(level.load(Relaxed).wrapping_add(one_message(bytes)), Relaxed);
    }

    #[inline]
    pub(super) fn lower(&self, holding: Holding, bytes: usize) {
        let level = &self.levels[holding as usize];
        level.store(level.load(Relaxed).wrapping_sub(one_message(bytes)), Relaxed);
    }

    /// Has the next [`Receipt`] to drop say so. Look at the levels again afterwards: either that
    /// look sees a drop, or the drop sees this.
    pub(crate) fn await_release(&self) {
        self.is_awaited.store(true, SeqCst);
    }
}

/// What all of an endpoint's connections hold. A buffer that several hold counts once.
pub(crate) struct Totals {
    /// The charge for what is on its way to peers. The worker alone writes this and `padding`.
    pub(super) outgoing: AtomicUsize,
    /// How much of that is only the rounding up of small buffers.
    pub(super) padding: AtomicUsize,
    /// The charge for what has come from peers.
    incoming: AtomicUsize,
    set_aside: AtomicUsize,
    /// The length of all [spare copies](super::Spare). They are the application's.
    pub(super) spare: AtomicUsize,
    /// A bit for each connection that has let go of something that the worker must hear of.
    released: Box<[AtomicU64]>,
    doorbell: Arc<Doorbell>,
}

impl Totals {
    pub(super) fn new(doorbell: Arc<Doorbell>, slots: usize) -> Arc<Self> {
        let released = (0..slots.div_ceil(64)).map(|_| 0.into()).collect();
        let (outgoing, padding, incoming, set_aside, spare) = Default::default();
        Arc::new(Self { outgoing, padding, incoming, set_aside, spare, released, doorbell })
    }

    #[inline]
    pub(super) fn charged(&self) -> usize {
        self.outgoing.load(Relaxed) + self.incoming.load(SeqCst)
    }

    /// The bytes of the pool that connections hold.
    pub(crate) fn bytes(&self) -> usize {
        self.charged().saturating_sub(self.padding.load(Relaxed))
    }

    /// Takes the bits of the 64 connections from index `64 * word`.
    pub(crate) fn take_released(&self, word: usize) -> u64 {
        let word = &self.released[word];
        if word.load(Relaxed) == 0 { 0 } else { word.swap(0, Acquire) }
    }
}

/// Where the bytes of a received message lie.
#[derive(Clone, Copy)]
enum KeptIn {
    Pool(Holding),
    /// They are charged as a copy, though they take nothing from the pool.
    Heap,
    /// On the heap, where they hold up nothing.
    Aside,
    /// In the sender's pool, and so on its account.
    Sender,
}

/// The charge for one received message, which ends when this is dropped.
pub(crate) struct Receipt {
    holdings: Arc<Holdings>,
    kept_in: KeptIn,
    charge: usize,
    /// The message's length, once the application keeps it.
    kept: usize,
    /// Its buffer has gone to other connections too, whose charges stand for it in the total.
    is_shared: AtomicBool,
}

impl Receipt {
    fn new(holdings: &Arc<Holdings>, kept_in: KeptIn, charge: usize) -> Self {
        Self { holdings: holdings.clone(), kept_in, charge, kept: 0, is_shared: false.into() }
    }

    pub(super) fn in_pool(holdings: &Arc<Holdings>, holding: Holding, charge: usize) -> Self {
        holdings.levels[holding as usize].fetch_add(one_message(charge), Relaxed);
        holdings.totals.incoming.fetch_add(charge, Relaxed);
        Self::new(holdings, KeptIn::Pool(holding), charge)
    }

    pub(crate) fn on_heap(holdings: &Arc<Holdings>, len: usize) -> Self {
        let charge = len.max(super::LEAST_CHARGE);
        holdings.levels[Holding::Copied as usize].fetch_add(one_message(charge), Relaxed);
        Self::new(holdings, KeptIn::Heap, charge)
    }

    /// All connections share `budget`, and each gets one more message while it has no more than is left.
    pub(crate) fn aside(holdings: &Arc<Holdings>, len: usize, budget: usize) -> Option<Self> {
        let levels = [&holdings.set_aside, &holdings.totals.set_aside];
        (levels.iter().map(|level| level.load(Relaxed)).sum::<usize>() <= budget).then(|| {
            let charge = len.max(super::LEAST_CHARGE);
            levels.iter().for_each(|level| _ = level.fetch_add(charge, Relaxed));
            Self::new(holdings, KeptIn::Aside, charge)
        })
    }

    pub(crate) fn at_sender(holdings: &Arc<Holdings>) -> Self {
        Self::new(holdings, KeptIn::Sender, 0)
    }

    /// Counts its message as kept by the application.
    pub(crate) fn keep(mut self, len: usize) -> Self {
        self.holdings.kept_message_bytes.fetch_add(len, Relaxed);
        self.kept = len;
        self
    }

    /// For a message in the pool that others are about to be charged for. It still counts towards its
    /// own connection's allowance, but only once against the pool.
    pub(crate) fn share(&self) {
        if !self.is_shared.swap(true, Relaxed) {
            self.holdings.totals.incoming.fetch_sub(self.charge, SeqCst);
        }
    }
}

impl Drop for Receipt {
    fn drop(&mut self) {
        let Holdings { levels, kept_message_bytes, set_aside, is_awaited, index, totals } =
            &*self.holdings;
        kept_message_bytes.fetch_sub(self.kept, Relaxed);
        let holding = match self.kept_in {
            KeptIn::Pool(holding) => {
                if !*self.is_shared.get_mut() {
                    totals.incoming.fetch_sub(self.charge, SeqCst);
                }
                Some(holding)
            }
            KeptIn::Heap => Some(Holding::Copied),
            KeptIn::Aside => {
                set_aside.fetch_sub(self.charge, Relaxed);
                totals.set_aside.fetch_sub(self.charge, Relaxed);
                return;
            }
            // The worker has to give it back.
            KeptIn::Sender => None,
        };
        if let Some(holding) = holding {
            levels[holding as usize].fetch_sub(one_message(self.charge), SeqCst);
            if !(is_awaited.load(SeqCst) && is_awaited.swap(false, SeqCst)) {
                return;
            }
        }
        totals.released[index / 64].fetch_or(1 << (index % 64), Release);
        totals.doorbell.ring();
    }
}

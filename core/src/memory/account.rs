//! An endpoint's pool, and the account of who holds it.
//!
//! A byte in use is charged to the connection that it is on its way to or has come from, and
//! otherwise to the application. `admission.rs` has the rule by which a connection gets more.

use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

use sidelane_mempool::{Extent, Pool, RegionOptions};
use sidelane_polling::Doorbell;

use super::admission::{ALLOWANCE_DIVISOR, Limits};
use super::warming::Warming;
use super::{Claim, Holding, Holdings, LEAST_CHARGE, Receipt, Residence, Shortage, Source, Totals};
use crate::config::Settings;
use crate::{Buf, Error, Payload, Policy, Result, SharedBuf};

/// The same for a pool in every process.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(crate) struct PoolId(u64, u64);

impl PoolId {
    pub(crate) fn of(file: &OwnedFd) -> Result<Self, Error> {
        let stat = rustix::fs::fstat(file).map_err(|cause| Error::os("look at a pool", cause))?;
        Ok(Self(stat.st_dev, stat.st_ino))
    }
}

pub(crate) struct Account {
    pub(crate) pool: Pool,
    pub(crate) totals: Arc<Totals>,
    pub(crate) limits: Limits,
    pub(crate) warming: Warming,
    /// By block: the sum of the charges for it, of which no more than its size counts in the total.
    block_charges: Vec<usize>,
}

/// A received message's bytes in our pool.
pub(crate) struct Charged {
    /// First, so that whoever is woken by the buffer's return finds the charge gone.
    pub(crate) receipt: Receipt,
    pub(crate) buf: Buf,
}

/// The copy that forwarding a kept message has made, which stays with it for further receivers.
pub(crate) struct Spare {
    pub(crate) buf: SharedBuf,
    totals: Arc<Totals>,
}

impl Drop for Spare {
    fn drop(&mut self) {
        self.totals.spare.fetch_sub(self.buf.len(), Relaxed);
    }
}

impl Account {
    /// Obtains the pool on the calling thread's NUMA node.
    pub(crate) fn new(settings: &Settings, doorbell: &Arc<Doorbell>) -> Result<Self> {
        let mut options = RegionOptions::new(settings.pool_size);
        (options.name, options.closes_on_fork) = ("sidelane-pool", true);
        (options.hugepages, options.numa) = (settings.hugepages, settings.numa);
        if settings.numa != Policy::Off {
            options.numa_node = sidelane_polling::current_numa_node();
        }
        let pool = Pool::new(&options, Some(doorbell.clone().into()))?;
        Ok(Self {
            // A closed connection's successor may need a slot beside it.
            totals: Totals::new(doorbell.clone(), 2 * settings.connections),
            limits: Limits::new(settings, pool.size()),
            warming: Warming::default(),
            block_charges: vec![0; pool.block_count()],
            pool,
        })
    }

    #[inline(always)]
    pub(crate) fn check_len(&self, len: usize) -> Result<()> {
        Error::check_len(len, self.limits.pool_size, "raise pool.size")
    }

    /// Fails for another pool's buffer. Any message passes, since it can be copied.
    #[inline]
    pub(crate) fn check_own(&self, body: &impl Payload) -> Result<()> {
        let (bytes, is_buffer) = (body.as_ref(), body.residence() == Residence::Buffer);
        let is_own = !is_buffer || bytes.is_empty() || self.pool.offset_of(bytes).is_some();
        if is_own { Ok(()) } else { Err(Error::ForeignBuffer) }
    }

    /// Whether it is a message that lies in this pool. Sending it on takes no more of the pool, and
    /// is what frees it.
    #[inline(always)]
    pub(crate) fn has_received(&self, body: &impl Payload) -> bool {
        body.residence() == Residence::Received(self.pool.id())
    }

    /// For a payload that is about to go to a connection.
    #[inline(always)]
    pub(crate) fn claim_for_payload(&self, holding: Holding, body: &impl Payload) -> Claim {
        match body.extent_in(&self.pool) {
            Some(extent) if self.has_received(body) => {
                Claim::new(holding, extent.bytes, Source::Charged)
            }
            Some(extent) => self.claim_for(holding, extent),
            None => Claim::new(holding, body.as_ref().len(), Source::FreeSpace),
        }
    }

    /// Has a buffer count as [charged](Source::Charged) on its way from one connection to others.
    pub(crate) fn begin_transit(&mut self, extent: Extent) {
        self.set_block_charge(extent, self.block_charges[extent.block] + extent.block_bytes);
    }

    pub(crate) fn end_transit(&mut self, extent: Extent) {
        self.set_block_charge(extent, self.block_charges[extent.block] - extent.block_bytes);
    }

    pub(crate) fn copy_in(&mut self, bytes: &[u8]) -> Option<SharedBuf> {
        let mut copy = self.pool.alloc(bytes.len())?;
        copy.copy_from_slice(bytes);
        Some(copy.freeze())
    }

    /// All spares together get one allowance, since a same-host origin is held back by its own pool
    /// and not by ours.
    pub(crate) fn spare(&self, copy: &SharedBuf) -> Option<Spare> {
        (self.totals.spare.load(Relaxed) <= self.limits.pool_size / ALLOWANCE_DIVISOR).then(|| {
            self.totals.spare.fetch_add(copy.len(), Relaxed);
            Spare { buf: copy.clone(), totals: self.totals.clone() }
        })
    }

    /// For a buffer of this pool that is about to go to a connection.
    #[inline]
    pub(crate) fn claim_for(&self, holding: Holding, extent: Extent) -> Claim {
        let is_charged = self.block_charges[extent.block] >= extent.block_bytes;
        let source = if is_charged { Source::Charged } else { Source::Application };
        Claim::new(holding, extent.bytes, source)
    }

    /// Charges a connection for a buffer that is on its way to the peer.
    #[inline]
    pub(crate) fn charge(&mut self, holdings: &Holdings, holding: Holding, extent: Extent) {
        let charge = extent.bytes.max(LEAST_CHARGE);
        holdings.raise(holding, charge);
        self.set_block_charge(extent, self.block_charges[extent.block] + charge);
    }

    /// Undoes [`charge`](Self::charge).
    #[inline]
    pub(crate) fn discharge(&mut self, holdings: &Holdings, holding: Holding, buf: &SharedBuf) {
        let extent = buf.extent();
        let charge = extent.bytes.max(LEAST_CHARGE);
        holdings.lower(holding, charge);
        self.set_block_charge(extent, self.block_charges[extent.block] - charge);
    }

    #[inline]
    fn set_block_charge(&mut self, Extent { block, block_bytes, .. }: Extent, new: usize) {
        let old = std::mem::replace(&mut self.block_charges[block], new);
        let shift = |total: &AtomicUsize, most: usize| {
            total.store(total.load(Relaxed) + new.min(most) - old.min(most), Relaxed)
        };
        shift(&self.totals.outgoing, block_bytes.max(LEAST_CHARGE));
        if block_bytes < LEAST_CHARGE {
            shift(&self.totals.padding, LEAST_CHARGE - block_bytes);
        }
    }

    /// A buffer for a message from the peer, if the pool has one. It must have been admitted.
    pub(crate) fn take(
        &mut self,
        holdings: &Arc<Holdings>,
        holding: Holding,
        len: usize,
    ) -> Option<Charged> {
        let mut buf = self.pool.alloc(len.max(LEAST_CHARGE))?;
        buf.truncate(len);
        Some(Charged { receipt: Receipt::in_pool(holdings, holding, buf.extent().bytes), buf })
    }

    /// Undoes [`take`](Self::take), and keeps the buffer ready for the next message of its length.
    #[inline]
    pub(crate) fn recycle(&mut self, Charged { receipt, buf }: Charged) {
        drop(receipt);
        self.pool.recycle(buf.freeze());
    }
}

/// One connection's part of the account, as its link uses it.
pub(crate) struct Tab<'a> {
    pub(crate) account: &'a mut Account,
    pub(crate) holdings: &'a Arc<Holdings>,
    /// Nothing more will come from the peer.
    pub(crate) is_peer_lost: bool,
}

impl Tab<'_> {
    /// The peer has finished with a buffer that it was lent.
    #[inline]
    pub(crate) fn take_back(&mut self, buf: SharedBuf) {
        self.account.discharge(self.holdings, Holding::Lent, &buf);
        self.account.pool.recycle(buf);
    }

    /// The same, from a peer whose core has read it in place.
    #[inline(always)]
    pub(crate) fn take_back_from_core(&mut self, buf: SharedBuf) {
        let address = buf.as_ptr().addr();
        self.take_back(buf);
        self.account.warming.begin(&self.account.pool, address);
    }

    /// Room for a large message from the peer.
    pub(crate) fn fetch(&mut self, len: usize) -> Result<Charged, Shortage> {
        let claim = Claim::incoming(Holding::Fetched, len, self.is_peer_lost);
        self.account.admit(self.holdings, claim)?;
        self.account.take(self.holdings, Holding::Fetched, len).ok_or(Shortage::Pool)
    }
}

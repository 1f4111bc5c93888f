//! Making our half of a connection, and checking the peer's.

use std::os::fd::{AsFd, OwnedFd};
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use memmap2::MmapMut;
use sidelane_mempool::{Access, Mapping, Region};

use super::large_ring::LargeRing;
use super::layout::{self, Words};
use super::one_sided;
use super::segment::Segment;
use super::sleep::SleepFlag;
use super::socket::Doorbells;
use crate::base::Watched;
use crate::config::Settings;
use crate::memory::CPU_ATOMICS;
use crate::transport::{Local, Offer, Terms};
use crate::wire::frame::WORD;
use crate::wire::hello::{HelloPacket, LAYOUT};
use crate::{CloseReason, Error, Result, Window};

/// Our half of a link, which is made before the peer's is known.
pub(super) struct Half {
    pub(super) segment: Segment,
    pub(super) sleep_flag: SleepFlag,
    /// The segment again, as the peer sees it, for threads that look while we write.
    pub(super) mirror: Arc<Mapping>,
    /// Under `shm.copy_received`, a private segment whose ring holds one frame.
    pub(super) scratch: Option<Segment>,
    /// Whether it may write a large ring at times, and the one that it begins in.
    pub(super) can_move: bool,
    pub(super) first_ring: Option<LargeRing>,
}

/// Our half of a connection, made and passed to the peer.
pub(super) struct Prepared {
    pub(super) half: Half,
    pub(super) doorbell: Watched<OwnedFd>,
    pub(super) terms: Terms,
    pub(super) theirs: HelloPacket,
}

/// A side that does not trust its peers shares no writable memory with them.
pub(super) fn takes_knocks(local: &Local, terms: &Terms) -> bool {
    terms.version > 1 && !local.settings.copy_received
}

/// Makes our half, and returns it with the descriptors for the peer.
pub(super) fn prepare(
    offer: &Offer,
    ours: &HelloPacket,
    theirs: HelloPacket,
) -> Result<(Prepared, Vec<Arc<OwnedFd>>)> {
    let (local, terms, slot) = (&offer.local, Terms::between(ours, &theirs), offer.conn.index());
    let small_ring = local.settings.ring_for(Settings::LARGE_RINGS);
    let can_move = terms.version > 1 && small_ring < local.settings.ring_for(0);
    let ring = if can_move { small_ring } else { 1 << ours.depth };
    let skew = (slot * layout::LINE) & layout::SKEW_MASK;
    let len = |skew, ring| layout::segment_len(skew, ring, terms.small_message);
    let segment_on = |mapping, ring| {
        Segment::new(mapping, ring, terms.small_message).expect("it was made long enough")
    };
    let region = Region::new(&local.region("sidelane-ring", len(skew, ring)))?;
    region.mapping().write(layout::SKEW, &skew.to_le_bytes());
    let (file, segment) = (region.file(), segment_on(region.into_mapping(), ring));
    segment.store(layout::VERSION, LAYOUT.into(), Relaxed);
    let doorbell = Doorbells::ours(local, offer.conn)?;
    let mut files = vec![file.clone(), local.pool.file(), doorbell.share()];
    if let (Some(window), Some(key)) = (&offer.window, ours.window) {
        window.claim_atomics(CPU_ATOMICS)?;
        one_sided::set_granted(&segment, key.slot, key.generation);
    }
    files.extend(offer.window.as_ref().map(Window::file).transpose()?);
    if takes_knocks(local, &terms) {
        segment.store(layout::SLOT, slot as u64 + 1, Relaxed);
        files.push(local.knocks.file());
    }
    let mut first_ring = None;
    if can_move {
        segment.store(layout::DEPTH, ring.ilog2().into(), Relaxed);
        if let Some((large, file)) = LargeRing::make(local, terms.small_message)? {
            segment.store(layout::FIRST_RING, Settings::LARGE_RING.ilog2().into(), Relaxed);
            files.push(file);
            first_ring = Some(large);
        }
    }
    let scratch = local.settings.copy_received.then(|| MmapMut::map_anon(len(0, WORD))).transpose();
    let scratch = scratch.map_err(|cause| Error::os("make room for copies", cause))?;
    let half = Half {
        scratch: scratch.map(|memory| segment_on(Mapping::adopt(memory), WORD)),
        mirror: Arc::new(Mapping::open(file.as_fd(), Access::Read)?),
        sleep_flag: SleepFlag::new(&segment, local.may_sleep.load(Relaxed)),
        segment,
        can_move,
        first_ring,
    };
    Ok((Prepared { half, doorbell, terms, theirs }, files))
}

/// A word of the peer's that version 2 has added, unless it is 0.
pub(super) fn announced(theirs: &Segment, offset: usize, terms: &Terms) -> Option<u64> {
    Some(theirs.load(offset, Relaxed)).filter(|word| terms.version > 1 && *word != 0)
}

/// The size of a ring with this logarithm, unless that is too small for the connection's frames.
pub(super) fn ring_size(depth: u64, small_message: usize) -> Option<usize> {
    Some(1 << depth.min(40)).filter(|ring| *ring >= (4 * small_message).max(4096))
}

pub(super) fn their_segment(
    mapping: Mapping,
    theirs: &HelloPacket,
    terms: &Terms,
) -> Result<Segment, CloseReason> {
    let mut depth = [0; WORD];
    if terms.version > 1 && mapping.size() >= layout::RING {
        mapping.read(layout::DEPTH, &mut depth);
    }
    let depth = Some(u64::from_le_bytes(depth)).filter(|depth| *depth != 0);
    ring_size(depth.unwrap_or(theirs.depth.into()), terms.small_message)
        .and_then(|ring| Segment::new(mapping, ring, terms.small_message))
        .filter(|segment| segment.load(layout::VERSION, Relaxed) == u64::from(LAYOUT))
        .ok_or(CloseReason::Protocol("the peer's segment is too short, or of another version"))
}

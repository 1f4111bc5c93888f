//! An endpoint's few large rings, which go to the connections that stream.
//!
//! Every segment has a small ring. A writer that keeps filling it has the control thread make a large one
//! and pass it to the peer. Once the peer has mapped that, a frame in the small ring says that the rest
//! is in the large one. A quiet writer moves back in the same way when another wants its place.

use std::os::fd::{AsFd, OwnedFd};
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use sidelane_mempool::{Access, Mapping, Region};

use super::layout::ring_len;
use super::segment::Segment;
use crate::Result;
use crate::base::{Tally, Ticket};
use crate::config::Settings;
use crate::transport::Local;

/// A ring that was full so often between two ticks is holding a stream back. A frozen peer's is full once.
pub(super) const FILLS_OF_A_STREAM: u32 = 2;
/// For so many milliseconds after a stream has found no large ring free, quiet writers give theirs up.
const WANTED_FOR: u64 = 300;

/// How many an endpoint has, and whether it needs more.
#[derive(Default)]
pub(crate) struct LargeRings {
    held: Tally,
    wanted_until: AtomicU64,
}

impl LargeRings {
    pub(super) fn has_free(&self) -> bool {
        self.held.count() < Settings::LARGE_RINGS
    }

    pub(super) fn want(&self, now: u64) {
        self.wanted_until.store(now + WANTED_FOR, Relaxed);
    }

    pub(super) fn is_wanted(&self, now: u64) -> bool {
        now < self.wanted_until.load(Relaxed)
    }
}

/// A large ring for this side to write.
pub(super) struct LargeRing {
    pub(super) mapping: Mapping,
    /// As the peer sees it, for threads that look while we write.
    pub(super) mirror: Arc<Mapping>,
    pub(super) place: Ticket,
}

impl LargeRing {
    /// One with its descriptor, if the endpoint has a place free. Only the control thread makes them.
    pub(super) fn make(
        local: &Local,
        small_message: usize,
    ) -> Result<Option<(Self, Arc<OwnedFd>)>> {
        if !local.large_rings.has_free() {
            return Ok(None);
        }
        let len = ring_len(Settings::LARGE_RING, small_message);
        let region = Region::new(&local.region("sidelane-ring", len))?;
        let (file, place) = (region.file(), local.large_rings.held.ticket());
        let mirror = Arc::new(Mapping::open(file.as_fd(), Access::Read)?);
        Ok(Some((Self { mapping: region.into_mapping(), mirror, place }, file)))
    }
}

/// Which ring this side writes.
pub(super) enum Writing {
    /// The settings or a peer of version 1 allow no other.
    Fixed,
    Small,
    /// The control thread is making a large one.
    Asking,
    /// The peer has been passed this one.
    Offered(LargeRing),
    Large {
        small: Segment,
        place: Ticket,
        position_at_tick: u64,
    },
    /// The peer keeps the large one mapped until it has read the frame between these positions.
    Leaving {
        frame: (u64, u64),
        _place: Ticket,
    },
}

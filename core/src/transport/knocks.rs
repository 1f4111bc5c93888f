//! How a spinning endpoint learns which of its cold connections has a frame, without looking at each.
//!
//! All its same-host peers can write one word. A peer that has been asked to **knocks** after its next
//! frame, by adding to that word:
//!
//! ```text
//! bit  0        16                64
//!      | 1      | the connection's slot |
//! ```
//!
//! If the count has risen by one, the rest of the difference is the slot. The peer then writes what the
//! word has become into a log, at the count that it found, so that knocks which came together can be told
//! apart. If the log lacks one, the endpoint sweeps all its connections. A knock is only a hint, so nothing
//! that a peer writes there can do more than cause or delay a look.

use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use sidelane_mempool::{Access, Mapping, Region, RegionOptions};

use crate::wire::frame::WORD;
use crate::{Policy, Result};

const COUNT_BITS: u32 = 16;
/// The log lies apart from the word, whose line the endpoint polls.
const LOG: usize = 128;
const LOG_ENTRIES: usize = 256;
const LEN: usize = LOG + LOG_ENTRIES * WORD;

/// An endpoint's own word and log.
pub(crate) struct Knocks(Region);

/// Who has knocked.
#[derive(Debug, PartialEq, Eq)]
pub(crate) enum Knock {
    /// A peer's claim, which may name no slot at all.
    Slot(usize),
    /// Any number of connections.
    Unknown,
}

/// The log's entry for the knock that found the word like this.
fn entry_after(memory: &Mapping, word: u64) -> &AtomicU64 {
    memory.atomic(LOG + word as usize % LOG_ENTRIES * WORD)
}

/// The slot, if exactly one knock has made this difference to the word.
fn slot_between(before: u64, after: u64) -> Option<usize> {
    let added = after.wrapping_sub(before);
    (added as u16 == 1).then_some((added >> COUNT_BITS) as usize)
}

impl Knocks {
    pub(crate) fn new() -> Result<Self> {
        let mut options = RegionOptions::new(LEN);
        (options.name, options.hugepages) = ("sidelane-knocks", Policy::Off);
        (options.peers, options.closes_on_fork) = (Access::ReadWrite, true);
        Ok(Self(Region::new(&options)?))
    }

    pub(super) fn file(&self) -> Arc<OwnedFd> {
        self.0.file()
    }

    #[inline(always)]
    pub(crate) fn has_any_since(&self, heard: u64) -> bool {
        self.0.mapping().atomic(0).load(Relaxed) != heard
    }

    /// The first knock since the word held `heard`, which this moves past it.
    pub(crate) fn next(&self, heard: &mut u64) -> Option<Knock> {
        let (before, memory) = (*heard, self.0.mapping());
        *heard = memory.atomic(0).load(Acquire);
        if *heard == before {
            return None;
        }
        let slot = slot_between(before, *heard).or_else(|| {
            let logged = entry_after(memory, before).load(Relaxed);
            slot_between(before, logged).inspect(|_| *heard = logged)
        });
        Some(slot.map_or(Knock::Unknown, Knock::Slot))
    }
}

/// A peer's word and log, and what one connection adds to the word.
pub(super) struct Knocker {
    memory: Arc<Mapping>,
    addend: u64,
}

impl Knocker {
    /// `None` if the mapping is too short.
    pub(super) fn new(memory: Arc<Mapping>, slot: u64) -> Option<Self> {
        (memory.size() >= LEN).then_some(Self { memory, addend: slot << COUNT_BITS | 1 })
    }

    pub(super) fn knock(&self) {
        let found = self.memory.atomic(0).fetch_add(self.addend, Release);
        entry_after(&self.memory, found).store(found.wrapping_add(self.addend), Relaxed);
    }
}

#[cfg(test)]
mod tests {
    use std::os::fd::AsFd;

    use super::*;

    fn knockers(slots: [u64; 2]) -> (Knocks, [Knocker; 2]) {
        let knocks = Knocks::new().unwrap();
        let memory = Arc::new(Mapping::open(knocks.file().as_fd(), Access::ReadWrite).unwrap());
        (knocks, slots.map(|slot| Knocker::new(memory.clone(), slot).unwrap()))
    }

    fn all(knocks: &Knocks, heard: &mut u64) -> Vec<Knock> {
        std::iter::from_fn(|| knocks.next(heard)).collect()
    }

    #[test]
    fn knocks_name_their_slots_in_order_even_as_the_count_wraps() {
        let ((knocks, [first, last]), mut heard) = (knockers([0, 1 << 20]), 0);
        for _ in 0..1 << COUNT_BITS {
            [&last, &first, &last].into_iter().for_each(Knocker::knock);
            assert_eq!(all(&knocks, &mut heard), [1 << 20, 0, 1 << 20].map(Knock::Slot));
        }
        assert!(!knocks.has_any_since(heard));
    }

    #[test]
    fn knocks_that_the_log_has_lost_are_unknown_and_the_next_is_heard_again() {
        let ((knocks, [one, other]), mut heard) = (knockers([3, 5]), 0);
        (0..=LOG_ENTRIES).for_each(|_| one.knock());
        assert_eq!(all(&knocks, &mut heard), [Knock::Unknown]);
        // A peer that stopped before it wrote the log.
        one.memory.atomic(0).fetch_add(one.addend, Release);
        other.knock();
        assert_eq!(all(&knocks, &mut heard), [Knock::Unknown]);
        other.knock();
        assert_eq!(all(&knocks, &mut heard), [Knock::Slot(5)]);
    }
}

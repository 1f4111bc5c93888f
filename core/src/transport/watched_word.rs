//! A word in a peer's memory that the schedule can look at without touching the link.
//!
//! Invariant: `word` is `STILL`, or an aligned word of the read-only mapping that is kept beside it. It gets
//! only relaxed loads, which are valid on such a mapping.
#![allow(unsafe_code)]

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering, compiler_fence};

use sidelane_mempool::{Access, Mapping};

static STILL: AtomicU64 = AtomicU64::new(0);

pub(crate) struct WatchedWord {
    word: *const AtomicU64,
    seen: u64,
    mapping: Option<Arc<Mapping>>,
}

// SAFETY: the word is atomic, and stays mapped on any thread.
unsafe impl Send for WatchedWord {}

impl Default for WatchedWord {
    fn default() -> Self {
        Self { word: &raw const STILL, seen: 0, mapping: None }
    }
}

impl WatchedWord {
    /// Counts as changed whenever the word at `offset` does not hold `value`.
    pub(super) fn expecting(mapping: &Arc<Mapping>, offset: usize, value: u64) -> Self {
        Self { word: word_in(mapping, offset), seen: value, mapping: Some(mapping.clone()) }
    }

    /// Watches the word at `offset` for any change, and returns what it holds now.
    pub(super) fn watch(&mut self, mapping: &Arc<Mapping>, offset: usize) -> u64 {
        self.word = word_in(mapping, offset);
        // It is usually the same as last time, and a clone would write to a shared count.
        if !self.mapping.as_ref().is_some_and(|kept| Arc::ptr_eq(kept, mapping)) {
            self.mapping = Some(mapping.clone());
        }
        self.seen = self.load();
        self.seen
    }

    /// Watches nothing, and gives this answer from now on.
    #[inline]
    pub(crate) fn fix(&mut self, has_changed: bool) {
        (self.word, self.seen) = (&raw const STILL, has_changed.into());
    }

    #[inline(always)]
    pub(crate) fn has_changed(&self) -> bool {
        self.load() != self.seen
    }

    /// For a word that says whether the peer spins: whether it finds what was just published with no help.
    #[inline(always)]
    pub(crate) fn is_still_spinning(&self) -> bool {
        compiler_fence(Ordering::SeqCst);
        !self.has_changed()
    }

    #[inline(always)]
    fn load(&self) -> u64 {
        // SAFETY: see the invariant.
        unsafe { &*self.word }.load(Ordering::Relaxed)
    }
}

fn word_in(mapping: &Mapping, offset: usize) -> *const AtomicU64 {
    let word = mapping.as_ptr().wrapping_add(offset).cast::<AtomicU64>();
    assert_eq!(mapping.access(), Access::Read);
    let room = mapping.size().saturating_sub(offset);
    assert!(word.is_aligned() && room >= size_of::<AtomicU64>(), "no word of the mapping");
    word
}

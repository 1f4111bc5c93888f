//! The trays that wait to be sent: a list that any caller adds to, and the holder of the hub's lock empties.
//!
//! One word names the newest tray, and each tray's link names the one before it. Adding is a release
//! and emptying an acquire, both on that word. The close is a value of it too, so a tray is either among
//! the last that are taken, or refused. Nobody ever waits for a thread that was preempted.

use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::{self, Acquire, Relaxed, Release};

const NONE: u32 = u32::MAX;
const CLOSED: u32 = u32::MAX - 1;

/// An atomic word. It is a trait so that the model checker can run the very same code.
pub(super) trait Word: From<u32> {
    fn load(&self, order: Ordering) -> u32;
    fn store(&self, value: u32, order: Ordering);
    /// As `fetch_update`.
    fn change(&self, order: Ordering, change: impl FnMut(u32) -> Option<u32>) -> Option<u32>;
}

impl Word for AtomicU32 {
    #[inline]
    fn load(&self, order: Ordering) -> u32 {
        self.load(order)
    }

    #[inline]
    fn store(&self, value: u32, order: Ordering) {
        self.store(value, order);
    }

    #[inline]
    fn change(&self, order: Ordering, change: impl FnMut(u32) -> Option<u32>) -> Option<u32> {
        self.fetch_update(order, Relaxed, change).ok()
    }
}

#[repr(C, align(128))] // The first few links come with the word that the worker polls.
pub(super) struct Submitted<const TRAYS: usize, W = AtomicU32> {
    newest: W,
    links: [W; TRAYS],
}

impl<const TRAYS: usize, W: Word> Submitted<TRAYS, W> {
    pub(super) fn new() -> Self {
        Self { newest: NONE.into(), links: std::array::from_fn(|_| NONE.into()) }
    }

    /// Adds a tray that is not in it, unless it has been closed.
    #[must_use]
    pub(super) fn add(&self, index: usize) -> bool {
        let link = |newest| {
            self.links[index].store(newest, Relaxed);
            (newest != CLOSED).then_some(index as u32)
        };
        self.newest.change(Release, link).is_some()
    }

    #[inline]
    pub(super) fn is_empty(&self) -> bool {
        self.newest.load(Relaxed) >= CLOSED
    }

    /// Oldest first.
    pub(super) fn take_all(&self) -> impl Iterator<Item = usize> {
        self.replace_with(NONE)
    }

    /// Gives the last ones.
    pub(super) fn close(&self) -> impl Iterator<Item = usize> {
        self.replace_with(CLOSED)
    }

    fn replace_with(&self, end: u32) -> impl Iterator<Item = usize> {
        let taken = self.newest.change(Acquire, |newest| (newest != CLOSED).then_some(end));
        let (mut at, mut oldest) = (taken.unwrap_or(NONE), NONE);
        while let Some(link) = self.links.get(at as usize) {
            let older = link.load(Relaxed);
            link.store(oldest, Relaxed);
            (oldest, at) = (at, older);
        }
        // A link is read before its tray is given out, since that may soon be added again.
        std::iter::from_fn(move || {
            let newer = self.links.get(oldest as usize)?.load(Relaxed);
            Some(std::mem::replace(&mut oldest, newer) as usize)
        })
    }
}

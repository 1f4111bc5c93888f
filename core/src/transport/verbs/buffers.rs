//! The registered buffers that packets pass through: a connection's own, and those that an
//! endpoint's connections on one card share.
//!
//! Invariant: each [`Buffer`] is the only way to its bytes, and keeps them mapped and registered. It
//! exists only while its bit is clear.
#![allow(unsafe_code)]

use std::ops::{Deref, DerefMut};
use std::ptr::NonNull;
use std::slice;
use std::sync::Arc;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicU64, AtomicUsize};

use sidelane_mempool::{Mapping, Region};

use super::device::{Domain, Registered};
use super::request::KeyedAddress;
use crate::Result;
use crate::transport::Local;

/// Registered memory, cut into buffers of one length and after them some words. Any thread can take
/// a buffer or give it back.
pub(super) struct Buffers {
    memory: Registered<Mapping>,
    buffer_len: usize,
    count: usize,
    /// A bit for each buffer. The lowest is taken first, so that few are in the caches.
    free: Box<[AtomicU64]>,
    free_count: AtomicUsize,
    /// One for each buffer, which only its holder touches.
    traces: Box<[Trace]>,
}

/// Who last had a buffer, and how many of its bytes they may have filled. A packet's padding is
/// sent as it lies, so the next user must not find those.
#[derive(Default)]
struct Trace {
    user: AtomicU64,
    len: AtomicUsize,
}

impl Buffers {
    pub(super) fn new(
        (domain, local): (&Arc<Domain>, &Local),
        name: &'static str,
        (count, buffer_len): (usize, usize),
        words: usize,
    ) -> Result<Arc<Self>> {
        let len = count * buffer_len + 8 * words;
        let memory = Region::new(&local.region(name, len))?.into_mapping();
        let bits_from = |first: usize| u64::MAX >> (64 - (count - first).min(64));
        Ok(Arc::new(Self {
            memory: Registered::private(domain, memory)?,
            buffer_len,
            count,
            free: (0..count).step_by(64).map(|first| bits_from(first).into()).collect(),
            free_count: count.into(),
            traces: (0..count).map(|_| Trace::default()).collect(),
        }))
    }

    pub(super) fn count(&self) -> usize {
        self.count
    }

    pub(super) fn free_count(&self) -> usize {
        self.free_count.load(Relaxed)
    }

    fn word_offset(&self, number: usize) -> usize {
        self.count * self.buffer_len + 8 * number
    }

    pub(super) fn word_address(&self, number: usize) -> KeyedAddress {
        self.memory.local_at(self.word_offset(number))
    }

    pub(super) fn word(&self, number: usize) -> [u8; 8] {
        let mut word = [0; 8];
        self.memory.memory.read(self.word_offset(number), &mut word);
        word
    }

    pub(super) fn set_word(&self, number: usize, word: [u8; 8]) {
        self.memory.memory.write(self.word_offset(number), &word);
    }

    /// It holds no other user's bytes, and seems empty until [`Buffer::limit_to`].
    pub(super) fn take(self: &Arc<Self>, user: u64) -> Option<Buffer> {
        let number = self.free.iter().enumerate().find_map(|(at, word)| {
            let without_lowest = |bits: u64| bits.checked_sub(1).map(|below| bits & below);
            let bits = word.fetch_update(Acquire, Relaxed, without_lowest).ok()?;
            Some(64 * at + bits.trailing_zeros() as usize)
        })?;
        self.free_count.fetch_sub(1, Relaxed);
        let offset = number * self.buffer_len;
        let mut buffer = Buffer {
            start: NonNull::new(self.memory.memory.as_ptr().wrapping_add(offset))?,
            len: 0,
            key: self.memory.local_at(0).key,
            number: number as u32,
            home: Some(self.clone()),
        };
        let trace = &self.traces[number];
        if trace.user.load(Relaxed) != user {
            buffer.len = trace.len.swap(0, Relaxed);
            buffer.fill(0);
            buffer.len = 0;
            trace.user.store(user, Relaxed);
        }
        Some(buffer)
    }
}

/// Dropping it gives it back, so its owner must keep it while a card may use it.
pub(super) struct Buffer {
    start: NonNull<u8>,
    len: usize,
    key: u32,
    number: u32,
    home: Option<Arc<Buffers>>,
}

// SAFETY: it owns its bytes, which belong to no thread.
unsafe impl Send for Buffer {}

impl Default for Buffer {
    /// One with no bytes.
    fn default() -> Self {
        Self { start: NonNull::dangling(), len: 0, key: 0, number: 0, home: None }
    }
}

impl Buffer {
    /// Its start, as the card names it. It makes no reference to the bytes.
    #[inline(always)]
    pub(super) fn address(&self) -> KeyedAddress {
        KeyedAddress { address: self.start.as_ptr().expose_provenance() as u64, key: self.key }
    }

    /// Its bytes, with no reference to them.
    #[inline(always)]
    pub(super) fn raw(&self) -> NonNull<[u8]> {
        NonNull::slice_from_raw_parts(self.start, self.len)
    }

    /// Has it be `len` bytes long, or as long as it can be.
    pub(super) fn limit_to(&mut self, len: usize) {
        if let Some(home) = &self.home {
            self.len = home.buffer_len.min(len);
            let touched = &home.traces[self.number as usize].len;
            touched.store(touched.load(Relaxed).max(self.len), Relaxed);
        }
    }

    pub(super) fn is_from(&self, buffers: &Arc<Buffers>) -> bool {
        self.home.as_ref().is_some_and(|home| Arc::ptr_eq(home, buffers))
    }
}

impl Deref for Buffer {
    type Target = [u8];

    #[inline(always)]
    fn deref(&self) -> &[u8] {
        // SAFETY: see the invariant. Whoever lets a card write to it makes no reference meanwhile.
        unsafe { slice::from_raw_parts(self.start.as_ptr(), self.len) }
    }
}

impl DerefMut for Buffer {
    #[inline(always)]
    fn deref_mut(&mut self) -> &mut [u8] {
        // SAFETY: as above.
        unsafe { slice::from_raw_parts_mut(self.start.as_ptr(), self.len) }
    }
}

impl Drop for Buffer {
    fn drop(&mut self) {
        if let Some(home) = &self.home {
            // First, so that the count never falls below zero.
            home.free_count.fetch_add(1, Relaxed);
            home.free[self.number as usize / 64].fetch_or(1 << (self.number % 64), Release);
        }
    }
}

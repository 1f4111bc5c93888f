//! A link's receive buffers. Each is with the card, or holds a packet that waits to be read, or is
//! finished and waits to be posted again with others.
//!
//! Invariant: a buffer is referred to only between its completion and its next post, and is not
//! dropped while it is posted, until the queue pair has been destroyed.
#![allow(unsafe_code)]

use std::collections::VecDeque;
use std::mem;
use std::ops::Range;
use std::ptr::NonNull;

use super::buffers::Buffer;
use super::card::{DeepWindow, Reservation};
use super::queue_pair::QueuePair;

struct Slot {
    buffer: Buffer,
    is_posted: bool,
}

/// A buffer that the card has filled.
struct Packet {
    unread: NonNull<[u8]>,
    number: u16,
    is_loan: bool,
}

impl Packet {
    const NONE: Self = Self {
        unread: NonNull::slice_from_raw_parts(NonNull::dangling(), 0),
        number: u16::MAX,
        is_loan: false,
    };

    #[inline(always)]
    fn is_some(&self) -> bool {
        self.number != Self::NONE.number
    }

    /// # Safety
    ///
    /// Its `Receives` must exist.
    #[inline(always)]
    unsafe fn unread(&self) -> &[u8] {
        // SAFETY: the buffer is not posted for as long as this exists.
        unsafe { self.unread.as_ref() }
    }

    /// Leaves only its last `len` bytes unread.
    #[inline(always)]
    fn leave(&mut self, len: usize) {
        let read = self.unread.len().checked_sub(len).expect("it has so many");
        // SAFETY: inside the buffer.
        self.unread = NonNull::slice_from_raw_parts(unsafe { self.unread.cast().add(read) }, len);
    }
}

pub(super) struct Receives {
    /// It is here as soon as it has arrived, so a lone packet passes through no queue.
    oldest: Packet,
    later: VecDeque<Packet>,
    finished: Vec<u16>,
    /// The connection's own buffers, and then places for those of a deep window.
    slots: Box<[Slot]>,
    own: usize,
    /// The slots that are posted again. The others are leaving, or have left.
    in_use: Range<usize>,
    leaving: usize,
    /// All posts so far, modulo 256.
    posts: u8,
    deep_entries: Option<Reservation>,
}

// SAFETY: the packets point into the buffers, which it owns.
unsafe impl Send for Receives {}

impl Receives {
    /// None is posted until [`use_own`](Self::use_own) or [`use_deep`](Self::use_deep).
    pub(super) fn new(buffers: impl Iterator<Item = Buffer>, slots: usize) -> Self {
        let mut buffers = Vec::from_iter(buffers);
        let own = buffers.len();
        buffers.resize_with(slots, Buffer::default);
        Self {
            oldest: Packet::NONE,
            later: VecDeque::with_capacity(slots),
            finished: Vec::with_capacity(slots),
            slots: buffers.into_iter().map(|buffer| Slot { buffer, is_posted: false }).collect(),
            own,
            in_use: 0..0,
            leaving: 0,
            posts: 0,
            deep_entries: None,
        }
    }

    pub(super) fn is_deep(&self) -> bool {
        self.in_use.start > 0
    }

    /// Whether buffers of the former size are still to be filled or read.
    pub(super) fn is_changing(&self) -> bool {
        self.leaving > 0
    }

    pub(super) fn posts(&self) -> u8 {
        self.posts
    }

    /// Posts the connection's own buffers, and no others from now on.
    ///
    /// # Safety
    ///
    /// `qp` must be the same in every call, and be destroyed before this is dropped.
    pub(super) unsafe fn use_own(&mut self, qp: &mut QueuePair) {
        // SAFETY: the caller vouches for the same.
        unsafe { self.change_to(qp, 0..self.own) };
    }

    /// The same for a deep window's buffers.
    ///
    /// # Safety
    ///
    /// As [`use_own`](Self::use_own).
    pub(super) unsafe fn use_deep(&mut self, qp: &mut QueuePair, window: DeepWindow) {
        assert!(!self.is_deep() && !self.is_changing());
        let deep = self.own..self.slots.len();
        self.slots[deep.clone()]
            .iter_mut()
            .zip(window.buffers)
            .for_each(|(slot, buffer)| slot.buffer = buffer);
        self.deep_entries = Some(window.entries);
        // SAFETY: the caller vouches for the same.
        unsafe { self.change_to(qp, deep) };
    }

    /// # Safety
    ///
    /// As [`use_own`](Self::use_own).
    unsafe fn change_to(&mut self, qp: &mut QueuePair, slots: Range<usize>) {
        assert!(!self.is_changing() && slots != self.in_use);
        self.leaving = mem::replace(&mut self.in_use, slots.clone()).len();
        self.finished.extend(slots.map(|number| number as u16));
        // SAFETY: the caller vouches for the same.
        unsafe { self.post_finished(qp) };
    }

    /// Posts the finished buffers again, in one chain.
    ///
    /// # Safety
    ///
    /// As [`use_own`](Self::use_own).
    #[inline(always)]
    pub(super) unsafe fn post_finished(&mut self, qp: &mut QueuePair) {
        if self.is_changing() {
            self.let_former_size_go();
        }
        self.posts = self.posts.wrapping_add(self.finished.len() as u8);
        let entries = self.finished.iter().map(|&number| {
            let slot = &mut self.slots[usize::from(number)];
            slot.is_posted = true;
            (number.into(), slot.buffer.address(), slot.buffer.raw().len())
        });
        // SAFETY: no packet refers to a finished buffer, and it stays by the invariant.
        unsafe { qp.post_receives(entries) };
        self.finished.clear();
    }

    #[cold]
    fn let_former_size_go(&mut self) {
        let has_left = |number: &mut u16| !self.in_use.contains(&usize::from(*number));
        for number in self.finished.extract_if(.., has_left).map(usize::from) {
            self.leaving -= 1;
            if number >= self.own {
                self.slots[number].buffer = Buffer::default();
            }
        }
        if !self.is_changing() && !self.is_deep() {
            self.deep_entries = None;
        }
    }

    /// Takes back a buffer whose receive has completed, and has `take` look at its bytes. If that fails,
    /// nothing has changed.
    #[inline(always)]
    pub(super) fn arrive<E>(
        &mut self,
        number: usize,
        len: usize,
        take: impl FnOnce(&[u8]) -> Result<Keep, E>,
    ) -> Result<(), E> {
        let slot = &mut self.slots[number];
        assert!(slot.is_posted);
        let buffer = slot.buffer.raw();
        let unread = NonNull::slice_from_raw_parts(buffer.cast(), len.min(buffer.len()));
        let mut packet = Packet { unread, number: number as u16, is_loan: false };
        // SAFETY: it is this one's.
        let keep = take(unsafe { packet.unread() })?;
        slot.is_posted = false;
        let Keep::From { offset, is_loan } = keep else {
            self.finished.push(packet.number);
            return Ok(());
        };
        packet.leave(unread.len() - offset);
        packet.is_loan = is_loan;
        match self.oldest.is_some() {
            false => self.oldest = packet,
            true => self.later.push_back(packet),
        }
        Ok(())
    }

    /// What is left of the oldest packet. It stays in place until [`finish_oldest`](Self::finish_oldest).
    #[inline(always)]
    pub(super) fn unread(&self) -> &[u8] {
        // SAFETY: it is this one's.
        unsafe { self.oldest.unread() }
    }

    #[inline(always)]
    pub(super) fn leave_unread(&mut self, len: usize) {
        self.oldest.leave(len);
    }

    /// Moves on if the oldest packet has been read to its end.
    #[inline(always)]
    pub(super) fn finish_oldest(&mut self) -> bool {
        let is_read = self.oldest.unread.is_empty() && self.oldest.is_some();
        if is_read {
            self.finished.push(self.oldest.number);
            match self.later.pop_front() {
                None => self.oldest.number = Packet::NONE.number,
                Some(next) => self.oldest = next,
            }
        }
        is_read
    }

    #[inline(always)]
    pub(super) fn is_at_loan(&self) -> bool {
        self.oldest.is_loan
    }

    #[inline(always)]
    pub(super) fn has_unread(&self) -> bool {
        !self.oldest.unread.is_empty() || !self.later.is_empty()
    }

    /// The packets that are kept.
    pub(super) fn waiting(&self) -> usize {
        self.later.len() + usize::from(self.oldest.is_some())
    }

    #[inline(always)]
    pub(super) fn finished(&self) -> usize {
        self.finished.len()
    }
}

/// What of a packet is still to be read.
pub(super) enum Keep {
    Nothing,
    From { offset: usize, is_loan: bool },
}

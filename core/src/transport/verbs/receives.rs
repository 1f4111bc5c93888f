//! A link's receive buffers. Each is with the card, or holds a packet that waits to be read, or is
//! finished and waits to be posted again with others. Its request is filled in once.
//!
//! Invariant: a buffer is referred to only while it holds a packet, and it holds none while
//! it is finished or posted. It is not dropped while it is posted, until the queue pair has been
//! destroyed. The slots never move, and are reached through `slots` alone.
#![allow(unsafe_code)]

use std::mem;
use std::ops::Range;
use std::ptr::{self, NonNull};

use super::buffers::Buffer;
use super::card::{Counted, DeepWindow};
use super::packet::HEADER;
use super::queue_pair::QueuePair;
use super::sys;

#[repr(C)]
struct Slot {
    /// First, so that a chain of requests is one of slots too.
    request: sys::ibv_recv_wr,
    entry: sys::ibv_sge,
    buffer: Buffer,
    /// It is finished or posted.
    is_given_up: bool,
    /// Those of its packet, while that waits behind the oldest.
    len: u32,
    is_loan: bool,
}

/// A buffer that the card has filled.
struct Packet {
    unread: NonNull<[u8]>,
    /// Null for no packet, which has nothing unread.
    slot: *mut Slot,
    is_loan: bool,
}

/// What is still to be done with a packet.
pub(super) enum Keep {
    Nothing,
    Frames,
    Loan,
}

pub(super) struct Receives {
    /// It is here as soon as it has arrived, so a lone packet passes through no queue.
    oldest: Packet,
    /// The first and last of the others, which are chained in order.
    later: (*mut Slot, *mut Slot),
    later_count: usize,
    finished: *mut Slot,
    finished_count: usize,
    /// The connection's own buffers, and then places for those of a deep window.
    slots: NonNull<[Slot]>,
    own: usize,
    /// The slots that are posted again. The others are leaving, or have left.
    in_use: Range<usize>,
    leaving: usize,
    /// All posts so far, modulo 256.
    posts: u8,
    deep_counted: Option<Counted>,
}

// SAFETY: the pointers are to what it owns.
unsafe impl Send for Receives {}

impl Receives {
    /// None is posted until [`use_own`](Self::use_own) or [`use_deep`](Self::use_deep).
    pub(super) fn new(buffers: impl Iterator<Item = Buffer>, slots: usize) -> Self {
        let mut buffers = Vec::from_iter(buffers);
        let own = buffers.len();
        buffers.resize_with(slots, Buffer::default);
        // SAFETY: zero is valid for C structs of integers and pointers.
        let slot = |buffer| unsafe {
            Slot {
                request: mem::zeroed(),
                entry: mem::zeroed(),
                buffer,
                is_given_up: false,
                len: 0,
                is_loan: false,
            }
        };
        let unread = NonNull::slice_from_raw_parts(NonNull::dangling(), 0);
        Self {
            oldest: Packet { unread, slot: ptr::null_mut(), is_loan: false },
            later: (ptr::null_mut(), ptr::null_mut()),
            later_count: 0,
            finished: ptr::null_mut(),
            finished_count: 0,
            slots: Box::leak(buffers.into_iter().map(slot).collect::<Box<[_]>>()).into(),
            own,
            in_use: 0..0,
            leaving: 0,
            posts: 0,
            deep_counted: None,
        }
    }

    #[inline(always)]
    fn slot(&self, number: usize) -> *mut Slot {
        assert!(self.has_slot(number));
        self.slots.cast::<Slot>().as_ptr().wrapping_add(number)
    }

    #[inline(always)]
    pub(super) fn has_slot(&self, number: usize) -> bool {
        number < self.slots.len()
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
        let deep = self.own..self.slots.len();
        assert!(!self.is_deep() && !self.is_changing() && deep.len() == window.buffers.len());
        self.deep_counted = Some(window.counted);
        // SAFETY: those slots are neither in use nor leaving, and the caller vouches for the rest.
        unsafe {
            for (number, buffer) in deep.clone().zip(window.buffers) {
                (*self.slot(number)).buffer = buffer;
            }
            self.change_to(qp, deep);
        }
    }

    /// # Safety
    ///
    /// As [`use_own`](Self::use_own).
    unsafe fn change_to(&mut self, qp: &mut QueuePair, slots: Range<usize>) {
        assert!(!self.is_changing() && slots != self.in_use);
        self.leaving = mem::replace(&mut self.in_use, slots.clone()).len();
        // SAFETY: those slots were neither in use nor leaving, and the caller vouches for the rest.
        unsafe {
            for number in slots {
                let slot = self.slot(number);
                (*slot).buffer.limit_to(usize::MAX);
                (*slot).entry = (*slot).buffer.address().entry((*slot).buffer.raw().len());
                (*slot).request.wr_id = qp.receive_id(number);
                ((*slot).request.sg_list, (*slot).request.num_sge) = (&raw mut (*slot).entry, 1);
                self.finish(slot);
            }
            self.post_finished(qp);
        }
    }

    /// # Safety
    ///
    /// It must be one of the slots, not posted, not in the chain, and with no packet.
    #[inline(always)]
    unsafe fn finish(&mut self, slot: *mut Slot) {
        // SAFETY: the caller vouches for it.
        unsafe { ((*slot).request.next, (*slot).is_given_up) = (self.finished.cast(), true) };
        (self.finished, self.finished_count) = (slot, self.finished_count + 1);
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
        self.posts = self.posts.wrapping_add(mem::take(&mut self.finished_count) as u8);
        if let Some(first) = NonNull::new(mem::replace(&mut self.finished, ptr::null_mut())) {
            // SAFETY: the chain's requests name buffers that nothing refers to, and which stay.
            unsafe { qp.post_receives(first.as_ptr().cast()) };
        }
    }

    #[cold]
    fn let_former_size_go(&mut self) {
        let mut next = mem::replace(&mut self.finished, ptr::null_mut());
        self.finished_count = 0;
        while !next.is_null() {
            let (slot, number) =
                (next, (next.addr() - self.slots.addr().get()) / size_of::<Slot>());
            // SAFETY: it was in the chain, and so is not posted and has no packet.
            unsafe {
                next = (*slot).request.next.cast();
                if self.in_use.contains(&number) {
                    self.finish(slot);
                    continue;
                }
                (*slot).is_given_up = false;
                if number >= self.own {
                    (*slot).buffer = Buffer::default();
                }
            }
            self.leaving -= 1;
        }
        if !self.is_changing() && !self.is_deep() {
            self.deep_counted = None;
        }
    }

    /// Takes back a buffer whose receive has completed, and has `look` say what it holds. If that
    /// fails, nothing has changed.
    #[inline(always)]
    pub(super) fn arrive<E>(
        &mut self,
        number: usize,
        len: usize,
        look: impl FnOnce(&[u8]) -> Result<Keep, E>,
    ) -> Result<(), E> {
        let slot = self.slot(number);
        // SAFETY: the card has given the buffer back, and no packet stands for it yet.
        let (bytes, keep) = unsafe {
            assert!((*slot).is_given_up);
            let bytes = (*slot).buffer.raw().as_ref().get(..len).unwrap_or_default();
            (bytes, look(bytes)?)
        };
        if let Keep::Nothing = keep {
            // SAFETY: as above.
            unsafe { self.finish(slot) };
            return Ok(());
        }
        let packet =
            Packet { unread: bytes[HEADER..].into(), slot, is_loan: matches!(keep, Keep::Loan) };
        // SAFETY: it is one of the slots.
        unsafe { (*slot).is_given_up = false };
        match self.oldest.slot.is_null() {
            true => self.oldest = packet,
            false => self.push_later(packet),
        }
        Ok(())
    }

    #[inline]
    fn push_later(&mut self, Packet { unread, slot, is_loan }: Packet) {
        // SAFETY: both are slots with packets, whose requests are in no other chain.
        unsafe {
            ((*slot).len, (*slot).is_loan) = (unread.len() as u32, is_loan);
            match self.later_count {
                0 => self.later.0 = slot,
                _ => (*self.later.1).request.next = slot.cast(),
            }
        }
        (self.later.1, self.later_count) = (slot, self.later_count + 1);
    }

    #[inline]
    fn pop_later(&mut self) -> Option<Packet> {
        self.later_count = self.later_count.checked_sub(1)?;
        let slot = self.later.0;
        // SAFETY: it was the first of the chain.
        let (packet, next) = unsafe { Self::chained(slot) };
        self.later.0 = next;
        Some(packet)
    }

    /// A later packet, and the slot of the one behind it if there is one.
    ///
    /// # Safety
    ///
    /// The slot must be in the chain of later packets, or have just left it.
    #[inline(always)]
    unsafe fn chained(slot: *mut Slot) -> (Packet, *mut Slot) {
        // SAFETY: it is a slot whose packet has so many bytes after its header.
        unsafe {
            let start = (*slot).buffer.raw().cast::<u8>().add(HEADER);
            let unread = NonNull::slice_from_raw_parts(start, (*slot).len as usize);
            (Packet { unread, slot, is_loan: (*slot).is_loan }, (*slot).request.next.cast())
        }
    }

    /// What is left of each packet, oldest first.
    pub(super) fn all_unread(&self) -> impl Iterator<Item = &[u8]> {
        let later = (0..self.later_count).scan(self.later.0, |slot, _| {
            // SAFETY: the chain has so many slots, whose packets stay while `self` is borrowed.
            unsafe {
                let packet;
                (packet, *slot) = Self::chained(*slot);
                Some(packet.unread.as_ref())
            }
        });
        [self.unread()].into_iter().chain(later)
    }

    /// What is left of the oldest packet. It stays in place until [`finish_oldest`](Self::finish_oldest).
    #[inline(always)]
    pub(super) fn unread(&self) -> &[u8] {
        // SAFETY: a packet stands for the buffer, or there are no bytes.
        unsafe { self.oldest.unread.as_ref() }
    }

    /// Leaves only the last `len` bytes of it.
    #[inline(always)]
    pub(super) fn leave_unread(&mut self, len: usize) {
        let unread = self.unread();
        let read = unread.len().checked_sub(len).expect("frames are left in their own packet");
        self.oldest.unread = unread[read..].into();
    }

    /// Moves on if the oldest packet has been read to its end.
    #[inline(always)]
    pub(super) fn finish_oldest(&mut self) -> bool {
        let is_read = self.oldest.unread.is_empty() && !self.oldest.slot.is_null();
        if is_read {
            let slot = mem::replace(&mut self.oldest.slot, ptr::null_mut());
            // SAFETY: its packet is gone.
            unsafe { self.finish(slot) };
            if let Some(next) = self.pop_later() {
                self.oldest = next;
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
        !self.oldest.unread.is_empty() || self.later_count > 0
    }

    /// The packets that are kept.
    pub(super) fn waiting(&self) -> usize {
        self.later_count + usize::from(!self.oldest.slot.is_null())
    }

    #[inline(always)]
    pub(super) fn finished(&self) -> usize {
        self.finished_count
    }
}

impl Drop for Receives {
    fn drop(&mut self) {
        // SAFETY: `new` leaked it, and the queue pair is gone.
        drop(unsafe { Box::from_raw(self.slots.as_ptr()) });
    }
}

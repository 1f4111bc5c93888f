//! A completion queue and the channel that it wakes a sleeper through.
//!
//! Invariant: both pointers are valid until the wrapper drops, and each event is acknowledged at
//! once, so that the drop never waits.
#![allow(unsafe_code)]

use std::ffi::c_int;
use std::io;
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, BorrowedFd};
use std::ptr::{self, NonNull};
use std::sync::Arc;
use std::sync::atomic::{AtomicI32, AtomicU32, Ordering};

use super::device::{Domain, pinning_error};
use super::sys::{self, created, ibv_wc_opcode as opcode, status};
use crate::base::unlikely;
use crate::{CloseReason, Error, Result};

/// Queues take the device's interrupts in turn, so that sleepers do not all share one.
static NEXT_VECTOR: AtomicU32 = AtomicU32::new(0);

type PollCq = unsafe extern "C" fn(*mut sys::ibv_cq, c_int, *mut sys::ibv_wc) -> c_int;

/// Marks the id of every request that is no receive.
pub(super) const SENDING: u64 = 1 << 24;

/// An entry that a provider has written: its id and its status, and the rest as those say.
#[derive(Clone, Copy)]
pub(crate) struct Completion<'a>(&'a MaybeUninit<sys::ibv_wc>);

/// A completion that outlasts its batch.
pub(super) struct KeptCompletion(MaybeUninit<sys::ibv_wc>);

impl KeptCompletion {
    pub(super) fn get(&self) -> Completion<'_> {
        Completion(&self.0)
    }
}

impl Completion<'_> {
    #[inline(always)]
    pub(super) fn id(self) -> u64 {
        // SAFETY: it is always written.
        unsafe { (*self.0.as_ptr()).wr_id }
    }

    #[inline(always)]
    pub(super) fn status(self) -> sys::ibv_wc_status::Type {
        // SAFETY: it is always written.
        unsafe { (*self.0.as_ptr()).status }
    }

    #[inline(always)]
    fn is_arrival(self) -> bool {
        self.status() == sys::ibv_wc_status::IBV_WC_SUCCESS && self.id() & SENDING == 0
    }

    /// The bytes that have arrived.
    #[inline(always)]
    pub(super) fn len(self) -> usize {
        // SAFETY: it is written for a receive that has succeeded.
        if self.is_arrival() { unsafe { (*self.0.as_ptr()).byte_len as usize } } else { 0 }
    }

    /// The same, if they came by a SEND. A WRITE with immediate data has a length too, but leaves
    /// the receive's buffer as it was.
    #[inline(always)]
    pub(super) fn sent_len(self) -> Option<usize> {
        let entry = self.0.as_ptr();
        // SAFETY: the opcode is written for a success, and the length for this opcode.
        unsafe {
            (self.status() == sys::ibv_wc_status::IBV_WC_SUCCESS
                && (*entry).opcode == opcode::IBV_WC_RECV)
                .then(|| (*entry).byte_len as usize)
        }
    }

    /// The immediate data of a WRITE that has arrived.
    #[inline(always)]
    pub(super) fn word(self) -> Option<u32> {
        let entry = self.0.as_ptr();
        // SAFETY: the opcode is written for a success, and the data for this opcode.
        unsafe {
            (self.is_arrival() && (*entry).opcode == opcode::IBV_WC_RECV_RDMA_WITH_IMM)
                .then(|| u32::from_be((*entry).imm_data_invalidated_rkey_union.imm_data))
        }
    }

    pub(super) fn keep(self) -> KeptCompletion {
        // SAFETY: it is plain data, and stays `MaybeUninit`.
        KeptCompletion(unsafe { ptr::read(self.0) })
    }
}

/// Room for what one poll takes.
pub(crate) struct Entries([MaybeUninit<sys::ibv_wc>; Self::LEN]);

impl Entries {
    /// More would save calls to the provider, and delay the first one's message.
    pub(super) const LEN: usize = 16;

    #[inline(always)]
    pub(crate) fn new() -> Self {
        Self([const { MaybeUninit::uninit() }; Self::LEN])
    }
}

/// What one poll has taken.
#[derive(Clone, Copy)]
pub(super) struct Completions<'a> {
    batch: &'a Entries,
    count: c_int,
}

impl<'a> Completions<'a> {
    #[inline(always)]
    pub(super) fn is_empty(self) -> bool {
        self.count == 0
    }

    /// Whether more may be waiting.
    #[inline(always)]
    pub(super) fn is_full(self) -> bool {
        self.count == Entries::LEN as c_int
    }

    /// The only one, if there is exactly one.
    #[inline(always)]
    pub(super) fn lone(self) -> Option<Completion<'a>> {
        (self.count == 1).then(|| Completion(&self.batch.0[0]))
    }

    #[inline(always)]
    pub(super) fn iter(self) -> impl Iterator<Item = Completion<'a>> {
        self.batch.0[..self.count as usize].iter().map(Completion)
    }
}

struct CompletionChannel {
    raw: NonNull<sys::ibv_comp_channel>,
    _domain: Arc<Domain>,
}

impl Drop for CompletionChannel {
    fn drop(&mut self) {
        // SAFETY: its completion queue holds it, and so is gone.
        unsafe { sys::ibv_destroy_comp_channel(self.raw.as_ptr()) };
    }
}

pub(crate) struct CompletionQueue {
    cq: NonNull<sys::ibv_cq>,
    poll_cq: PollCq,
    /// Negative once a poll has failed, as that poll's count was.
    failure: AtomicI32,
    channel: CompletionChannel,
}

// SAFETY: libibverbs' objects may be used from any thread, and from several at once.
unsafe impl Send for CompletionQueue {}
// SAFETY: as above.
unsafe impl Sync for CompletionQueue {}

impl CompletionQueue {
    pub(super) fn new(domain: &Arc<Domain>, capacity: usize) -> Result<Self> {
        let fail = |cause| Error::os("create a completion channel", cause);
        // SAFETY: the domain keeps the context open.
        let raw = created(unsafe { sys::ibv_create_comp_channel(domain.context) }).map_err(fail)?;
        let channel = CompletionChannel { raw, _domain: domain.clone() };
        // SAFETY: the context and the channel are valid, and the result keeps both.
        let cq = created(unsafe {
            let vectors = (*domain.context).num_comp_vectors.max(1) as u32;
            let vector = (NEXT_VECTOR.fetch_add(1, Ordering::Relaxed) % vectors) as i32;
            sys::ibv_create_cq(
                domain.context,
                capacity as i32,
                ptr::null_mut(),
                raw.as_ptr(),
                vector,
            )
        })
        .map_err(|cause| pinning_error("create a completion queue", capacity * 64, cause))?;
        // SAFETY: the context is open.
        let poll_cq = unsafe { (*domain.context).ops.poll_cq }.expect("every provider can poll");
        let queue = Self { cq, poll_cq, failure: 0.into(), channel };
        rustix::io::ioctl_fionbio(&queue, true).map_err(|cause| fail(cause.into()))?;
        Ok(queue)
    }

    pub(super) fn as_ptr(&self) -> *mut sys::ibv_cq {
        self.cq.as_ptr()
    }

    /// Fails once a poll has.
    pub(super) fn check(&self) -> Result<(), CloseReason> {
        let failure = CloseReason::PeerLost("the RDMA device failed to report its completions");
        if self.failure.load(Ordering::Relaxed) < 0 { Err(failure) } else { Ok(()) }
    }

    /// Takes the waiting completions, up to a batch. A poll that fails may have dropped some, so
    /// none is given after it.
    #[inline(always)]
    pub(super) fn poll<'a>(&self, batch: &'a mut Entries) -> Completions<'a> {
        let entries = batch.0.as_mut_ptr().cast();
        // SAFETY: the queue is valid, and `batch` has room for as many as are asked for.
        let count = unsafe { (self.poll_cq)(self.as_ptr(), Entries::LEN as c_int, entries) };
        if count | self.failure.load(Ordering::Relaxed) < 0 {
            unlikely();
            self.failure.store(-1, Ordering::Relaxed);
            return Completions { batch, count: 0 };
        }
        Completions { batch, count }
    }

    /// Asks for the next completion to make the channel readable.
    pub(super) fn arm(&self) {
        // SAFETY: the queue is valid. This fails only on a removed device, which the CM reports.
        unsafe { sys::ibv_req_notify_cq(self.as_ptr(), 0) };
    }

    /// Takes the channel's event, and says whether there was one.
    pub(super) fn take_event(&self) -> io::Result<bool> {
        let (mut cq, mut context) = (ptr::null_mut(), ptr::null_mut());
        // SAFETY: the channel is valid and non-blocking, and `cq` is set on success.
        let outcome = status(unsafe {
            sys::ibv_get_cq_event(self.channel.raw.as_ptr(), &raw mut cq, &raw mut context)
        });
        match outcome {
            Err(error) if error.kind() == io::ErrorKind::WouldBlock => Ok(false),
            Err(error) => Err(error),
            Ok(()) => {
                // SAFETY: the event came from this queue.
                unsafe { sys::ibv_ack_cq_events(cq, 1) };
                Ok(true)
            }
        }
    }
}

impl AsFd for CompletionQueue {
    fn as_fd(&self) -> BorrowedFd<'_> {
        // SAFETY: the channel owns its descriptor for as long as it lives.
        unsafe { BorrowedFd::borrow_raw((*self.channel.raw.as_ptr()).fd) }
    }
}

impl Drop for CompletionQueue {
    fn drop(&mut self) {
        // SAFETY: its queue pairs hold it and so are gone, and every event was acknowledged.
        unsafe { sys::ibv_destroy_cq(self.as_ptr()) };
    }
}

//! A queue pair, and the count of its send queue's slots. Every protocol posts through this.
//!
//! Invariant: the pointer is valid until the queue pair is destroyed, after which nothing is posted: it has
//! failed by then, and a failed one has no free slot.
//!
//! The send queue is counted here, because Soft-RoCE forgives an overflow that a card would not: a
//! slot is free only once a later signalled request has completed.
//!
//! A request's id, which its completion brings back:
//!
//! ```text
//! 64                 44          25         24                                 0
//! | connection index | nonce     | sending  | receive's or request's number    |
//! ```
//!
//! The nonce tells this queue pair from earlier ones with the same index.
#![allow(unsafe_code)]

mod failure;
mod inline;

use std::sync::{Arc, Once};
use std::{mem, ptr};

use super::cm::CmId;
use super::completions::{Completion, CompletionQueue, SENDING};
use super::device::{Domain, pinning_error};
use super::request::{KeyedAddress, Request, Verb};
use super::sys::{self, ibv_send_flags as flags, status};
use crate::base::next_serial;
use crate::transport::Errand;
use crate::{CloseReason, ConnId, Error, Result};

/// One request in this many asks for a completion, unless [`QueuePair::signal_every`] says otherwise.
/// Fewer would save a little of the card's work, and need as many more slots in every send queue.
pub(super) const SIGNAL_EVERY: usize = 16;
/// Inline sizes to try if the requested one fails, since no attribute gives a card's limit.
const SMALLER_INLINE: [u32; 4] = [124, 80, 48, 0];
/// The requests that are posted together at first, and once there is one-sided work.
const SHORT_CHAIN: usize = 3;
const LONG_CHAIN: usize = 32;
/// siw hands TCP the very pages of an unsignalled request of this length, and may count it as
/// complete while TCP still has them.
const SIW_SHARES_PAGES: usize = 4096;

const NUMBER: u64 = SENDING - 1;
const NONCE_SHIFT: u32 = 25;
const INDEX_SHIFT: u32 = 64 - ConnId::INDEX_BITS;

impl Completion<'_> {
    /// The index of the connection that it is for.
    #[inline(always)]
    pub(super) fn index(self) -> usize {
        (self.id() >> INDEX_SHIFT) as usize
    }

    /// Tells its queue pair from all others.
    pub(super) fn owner(self) -> u64 {
        self.id() >> NONCE_SHIFT
    }
}

type Post<R> = unsafe extern "C" fn(*mut sys::ibv_qp, *mut R, *mut *mut R) -> libc::c_int;

/// What a queue pair is asked to hold.
#[derive(Clone, Copy)]
pub(super) struct Room {
    pub(super) sends: usize,
    pub(super) receives: usize,
    /// The most bytes to put in a request itself. A device may take fewer.
    pub(super) inline: u32,
}

pub(crate) struct QueuePair {
    qp: *mut sys::ibv_qp,
    /// The provider's functions, looked up once, and where they leave the request that they refuse.
    post_send: Post<sys::ibv_send_wr>,
    post_recv: Post<sys::ibv_recv_wr>,
    refused: (*mut sys::ibv_send_wr, *mut sys::ibv_recv_wr),
    /// The index and the nonce of its requests' ids.
    owner: u64,
    /// Requests posted to the send queue, and those known to have completed.
    posted: u64,
    retired: u64,
    /// The request that is to be signalled if no earlier one is, and how many lie between two such.
    next_signal: u64,
    signal_period: u64,
    /// `posted` may reach this. It stays there after a failure, and while sends are withheld.
    limit: u64,
    /// The slots that wait for [`allow_sends`](Self::allow_sends).
    withheld: usize,
    max_inline: usize,
    /// Data of this length or more is always signalled.
    signalled_len: usize,
    /// The first `staged` count as posted, and wait for [`submit`](Self::submit).
    chain: Vec<Request>,
    staged: usize,
    /// For unsignalled SENDs. Only a failure brings their id back, so it has no number.
    inline_send: Request,
    failure: Option<CloseReason>,
    id: Arc<CmId>,
    /// Run by the drop, or before it by an errand.
    destruction: Arc<Once>,
}

// SAFETY: a queue pair may be used from any thread.
unsafe impl Send for QueuePair {}

impl QueuePair {
    /// Gives the id a queue pair. The caller keeps the domain and the queue,
    /// which are on the id's device, until it has dropped the result.
    pub(super) fn new(
        id: &Arc<CmId>,
        (domain, queue): (&Domain, &CompletionQueue),
        Room { sends, receives, inline }: Room,
        index: usize,
    ) -> Result<Self> {
        id.use_own_context().map_err(|cause| Error::os("open the RDMA device", cause))?;
        // SAFETY: zero is valid for these attributes, and the id, the domain and the queue are valid.
        let attempt = |inline| unsafe {
            let mut attributes: sys::ibv_qp_init_attr = mem::zeroed();
            (attributes.send_cq, attributes.recv_cq) = (queue.as_ptr(), queue.as_ptr());
            attributes.qp_type = sys::ibv_qp_type::IBV_QPT_RC;
            attributes.cap = sys::ibv_qp_cap {
                max_send_wr: sends as u32,
                max_recv_wr: receives as u32,
                max_send_sge: 1,
                max_recv_sge: 1,
                max_inline_data: inline,
            };
            status(sys::rdma_create_qp(id.as_ptr(), domain.as_ptr(), &raw mut attributes))
                .map(|()| ((*id.as_ptr()).qp, attributes.cap.max_inline_data as usize))
        };
        let smaller = SMALLER_INLINE.into_iter().filter(|less| *less < inline);
        let created = smaller.fold(attempt(inline), |made, less| made.or_else(|_| attempt(less)));
        let (qp, max_inline) =
            created.map_err(|cause| pinning_error("create a queue pair", sends * 256, cause))?;
        let nonce = next_serial() << NONCE_SHIFT & ((1 << INDEX_SHIFT) - 1);
        let (owner, mut inline_send) = ((index as u64) << INDEX_SHIFT | nonce, Request::new());
        (inline_send.raw.wr_id, inline_send.raw.send_flags) =
            (owner | SENDING, flags::IBV_SEND_INLINE.0);
        // SAFETY: the queue pair is valid, and so is its context.
        let provider = unsafe { &(*(*qp).context).ops };
        Ok(Self {
            qp,
            post_send: provider.post_send.expect("every provider can post"),
            post_recv: provider.post_recv.expect("every provider can post"),
            refused: (ptr::null_mut(), ptr::null_mut()),
            owner,
            posted: 0,
            retired: 0,
            next_signal: SIGNAL_EVERY as u64,
            signal_period: SIGNAL_EVERY as u64,
            limit: sends as u64,
            withheld: 0,
            max_inline,
            signalled_len: if domain.is_iwarp { SIW_SHARES_PAGES } else { usize::MAX },
            chain: std::iter::repeat_with(Request::new).take(SHORT_CHAIN).collect(),
            staged: 0,
            inline_send,
            failure: None,
            id: id.clone(),
            destruction: Arc::new(Once::new()),
        })
    }

    pub(super) fn allow_long_chains(&mut self) {
        self.chain.resize_with(LONG_CHAIN, Request::new);
    }

    /// Signals one request in so many. That must leave room in the send queue for any one request that
    /// its owner may wait to post.
    pub(super) fn signal_every(&mut self, requests: usize) {
        self.signal_period = requests as u64;
        self.next_signal = self.next_signal.min(self.posted + self.signal_period);
    }

    /// The requests that can be posted now. A failed queue pair takes none.
    #[inline(always)]
    pub(crate) fn free_slots(&self) -> usize {
        (self.limit - self.posted) as usize
    }

    /// Leaves it no free slot until [`allow_sends`](Self::allow_sends). It has posted no request.
    pub(super) fn withhold_sends(&mut self) {
        self.withheld = mem::take(&mut self.limit) as usize;
    }

    pub(super) fn withholds_sends(&self) -> bool {
        self.withheld > 0
    }

    /// Says whether they were withheld.
    #[inline]
    pub(super) fn allow_sends(&mut self) -> bool {
        let withheld = mem::take(&mut self.withheld);
        self.add_slots(withheld as u64);
        withheld > 0
    }

    #[inline(always)]
    fn add_slots(&mut self, slots: u64) {
        if self.failure.is_none() {
            self.limit += slots;
        }
    }

    /// Has it ignore all further completions.
    pub(super) fn disown_requests(&mut self) {
        self.owner = u64::MAX << NONCE_SHIFT;
    }

    /// What its completions give as their [`owner`](Completion::owner).
    pub(super) fn owner(&self) -> u64 {
        self.owner >> NONCE_SHIFT
    }

    /// The number of the latest request. They count from 1.
    #[inline]
    pub(crate) fn latest(&self) -> u64 {
        self.posted
    }

    /// The request up to which all have completed.
    pub(super) fn retired(&self) -> u64 {
        self.retired
    }

    #[inline]
    pub(crate) fn has_completed(&self, request: u64) -> bool {
        self.retired >= request
    }

    /// What a receive's request must carry for its [arrival](Self::arrival) to give this number.
    pub(super) fn receive_id(&self, number: usize) -> u64 {
        self.owner | number as u64
    }

    /// Does nothing after a failure.
    ///
    /// # Safety
    ///
    /// `first` must begin a valid chain. What it names must be registered, and tolerate being
    /// written until the receive has completed or the queue pair is destroyed.
    #[inline(always)]
    pub(super) unsafe fn post_receives(&mut self, first: *mut sys::ibv_recv_wr) {
        if self.failure.is_none() {
            // SAFETY: the queue pair is valid, and the caller vouches for the rest.
            let code = unsafe { (self.post_recv)(self.qp, first, &raw mut self.refused.1) };
            if code != 0 {
                self.fail_post(code);
            }
        }
    }

    /// Takes a free slot, and gives its request's id and the flag that signals it if that is due.
    #[inline(always)]
    fn take_slot(&mut self, signal: bool) -> (u64, u32) {
        assert!(self.free_slots() > 0, "the send queue would overflow");
        self.posted += 1;
        let is_signalled = signal || self.posted >= self.next_signal;
        if is_signalled {
            self.next_signal = self.posted + self.signal_period;
        }
        (
            self.owner | SENDING | self.posted & NUMBER,
            if is_signalled { flags::IBV_SEND_SIGNALED.0 } else { 0 },
        )
    }

    /// Adds a request to the chain that the next [`submit`](Self::submit) posts. Needs a
    /// [free slot](Self::free_slots).
    ///
    /// # Safety
    ///
    /// `local` must be `len` bytes that stay registered until the request has completed or the queue pair
    /// is destroyed. If the verb writes them, nothing else may touch them until then. If it only reads them,
    /// the peer may get whatever they hold meanwhile.
    #[inline(always)]
    pub(super) unsafe fn stage(
        &mut self,
        verb: Verb,
        local: KeyedAddress,
        len: usize,
        signal: bool,
    ) {
        let (id, mut send_flags) =
            self.take_slot(signal || verb.carries_data() && len >= self.signalled_len);
        if verb.carries_data() && (1..=self.max_inline).contains(&len) {
            send_flags |= flags::IBV_SEND_INLINE.0;
        }
        if self.staged == self.chain.len() {
            self.submit_staged();
        }
        let request = &mut self.chain[self.staged];
        request.set_verb(verb);
        (request.raw.wr_id, request.raw.send_flags, request.entry) =
            (id, send_flags, local.entry(len));
        self.staged += 1;
    }

    /// Has the request that was staged last report its completion, unless it has been submitted.
    pub(super) fn signal_staged(&mut self) {
        if let Some(last) = self.chain[..self.staged].last_mut() {
            last.raw.send_flags |= flags::IBV_SEND_SIGNALED.0;
            self.next_signal = self.posted + self.signal_period;
        }
    }

    /// Posts the staged requests, with one call and one doorbell.
    #[inline(always)]
    pub(super) fn submit(&mut self) {
        if self.staged > 0 {
            self.submit_staged();
        }
    }

    fn submit_staged(&mut self) {
        let first = match &mut self.chain[..mem::take(&mut self.staged)] {
            // The loop is unrolled, and takes longer to enter than one request takes to link.
            [only] => only.link(ptr::null_mut()),
            several => Request::chain(several),
        };
        if self.failure.is_none() {
            // SAFETY: the chain has taken its slots, and `stage` was vouched the bytes.
            unsafe { self.post_chain(first) };
        }
    }

    /// # Safety
    ///
    /// `first` must begin a valid chain, whose requests have slots and name bytes as for
    /// [`stage`](Self::stage), or go inline. The queue pair must not have failed.
    #[inline(always)]
    unsafe fn post_chain(&mut self, first: *mut sys::ibv_send_wr) {
        // SAFETY: a queue pair that has not failed is valid, and the caller vouches for the rest.
        let code = unsafe { (self.post_send)(self.qp, first, &raw mut self.refused.0) };
        if code != 0 {
            self.fail_post(code);
        }
    }

    /// Stages a request and submits it.
    ///
    /// # Safety
    ///
    /// As [`stage`](Self::stage).
    #[inline(always)]
    pub(super) unsafe fn post(
        &mut self,
        verb: Verb,
        local: KeyedAddress,
        len: usize,
        signal: bool,
    ) {
        // SAFETY: the caller vouches for the same.
        unsafe { self.stage(verb, local, len, signal) };
        self.submit_staged();
    }

    /// Posts an empty WRITE, which the peer's card acknowledges without its program.
    pub(super) fn probe(&mut self, registered: KeyedAddress) {
        // No key is checked for 0 bytes, but iWARP reserves the key 0.
        let nowhere = KeyedAddress { address: 0, key: 1 };
        // SAFETY: it touches no memory.
        unsafe { self.post(Verb::Write(nowhere), registered, 0, true) };
    }

    /// The number of the receive that has completed. Any other request's is above all such numbers.
    #[inline(always)]
    pub(super) fn receive_number(&self, completion: Completion<'_>) -> usize {
        (completion.id() ^ self.owner) as usize
    }

    /// The receive's number, if the completion says that something has arrived.
    #[inline(always)]
    pub(super) fn arrival(&self, completion: Completion<'_>) -> Option<usize> {
        let number = self.receive_number(completion);
        let is_success = completion.status() == sys::ibv_wc_status::IBV_WC_SUCCESS;
        (number <= NUMBER as usize && is_success).then_some(number)
    }

    /// Accounts for a completion. Returns the receive's number if something has arrived.
    #[inline(always)]
    pub(super) fn complete(&mut self, completion: Completion<'_>) -> Option<usize> {
        let arrival = self.arrival(completion);
        if arrival.is_none() {
            self.complete_with(completion, |request| request);
        }
        arrival
    }

    /// For a completion that is no arrival. `settle` gets the number of a request that has
    /// completed, and says up to which all have.
    #[inline(always)]
    pub(super) fn complete_with(
        &mut self,
        completion: Completion<'_>,
        settle: impl FnOnce(u64) -> u64,
    ) {
        if (completion.id() ^ self.owner) >> NONCE_SHIFT != 0 {
            return;
        }
        if completion.status() != sys::ibv_wc_status::IBV_WC_SUCCESS {
            return self.fail(failure::explain(completion.status()));
        }
        let number = completion.id() & NUMBER;
        let retired = settle(self.retired + (number.wrapping_sub(self.retired) & NUMBER));
        assert!(retired <= self.posted, "a request completed that was never posted");
        let freed = retired - mem::replace(&mut self.retired, retired);
        self.add_slots(freed);
    }

    /// Fails it, and gives the errand that destroys it. That alone ends all that it has posted.
    pub(super) fn destruction(&mut self) -> Errand {
        self.fail(CloseReason::Aborted);
        let (id, destruction) = (self.id.clone(), self.destruction.clone());
        Box::new(move || {
            destruction.call_once(|| {
                id.disconnect();
                // SAFETY: the id has the queue pair, on which nothing is posted any more. When the
                // call returns, the card is done with it.
                unsafe { sys::rdma_destroy_qp(id.as_ptr()) };
            });
        })
    }

    pub(super) fn is_destroyed(&self) -> bool {
        self.destruction.is_completed()
    }

    pub(super) fn id(&self) -> &Arc<CmId> {
        &self.id
    }
}

impl Drop for QueuePair {
    fn drop(&mut self) {
        self.destruction()();
    }
}

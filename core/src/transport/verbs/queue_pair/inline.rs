//! Posting a request whose bytes are copied at once, so that they need no key and no owner.
//!
//! Its `unsafe` rests on the queue pair's invariant.

use std::ptr;

use super::QueuePair;
use crate::transport::verbs::request::Verb;
use crate::transport::verbs::sys::ibv_send_flags as flags;

impl QueuePair {
    /// Such a request must not pass those that are staged.
    #[inline(always)]
    pub(in crate::transport::verbs) fn can_send_inline(&self, len: usize) -> bool {
        len <= self.max_inline && self.free_slots() > 0 && self.staged == 0
    }

    /// Posts a signalled SEND or WRITE whose bytes are copied now. Needs [`can_send_inline`](Self::can_send_inline).
    #[inline(always)]
    pub(in crate::transport::verbs) fn post_inline(&mut self, verb: Verb, bytes: &[u8]) {
        assert!(verb.carries_data() && self.can_send_inline(bytes.len()));
        let ((id, signal), request) = (self.take_slot(true), &mut self.chain[0]);
        request.set_verb(verb);
        (request.raw.wr_id, request.raw.send_flags) = (id, signal | flags::IBV_SEND_INLINE.0);
        request.raw.next = ptr::null_mut();
        let request = request.with_bytes(bytes);
        // SAFETY: a failed queue pair would have had no slot, and the bytes go inline.
        unsafe { self.post_chain(request) };
    }

    /// The same for a SEND that is signalled only if that is due.
    #[inline(always)]
    pub(in crate::transport::verbs) fn send_inline(&mut self, bytes: &[u8]) {
        assert!(self.can_send_inline(bytes.len()));
        if self.posted + 1 >= self.next_signal {
            return self.send_signalled(bytes);
        }
        self.posted += 1;
        let request = self.inline_send.with_bytes(bytes);
        // SAFETY: as above.
        unsafe { self.post_chain(request) };
    }

    #[cold]
    #[inline(never)]
    fn send_signalled(&mut self, bytes: &[u8]) {
        self.post_inline(Verb::Send, bytes);
    }
}

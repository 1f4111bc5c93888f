//! Beginning reads, writes and atomics, in order with frames.

use std::sync::atomic::Ordering;

use super::{Holds, Link};
use crate::transport::verbs::landing::Reader;
use crate::transport::verbs::operation::PostedOperation;
use crate::transport::verbs::outbox::Haste;
use crate::transport::verbs::request::{KeyedAddress, Verb};
use crate::transport::{Action, Link as _, Operation};
use crate::wire::frame;

impl Link {
    #[inline(always)]
    pub(super) fn post_operation(&mut self, operation: Operation) {
        let Operation { ref key, offset, ref action, notice, .. } = operation;
        let remote = KeyedAddress { address: key.address, key: key.rkey }.plus(offset);
        // A write that goes inline leaves first, and is booked while it is on its way.
        if let (Action::Write(bytes), None) = (action, notice)
            && !self.outbox.has_unposted()
            && self.packets.can_write_inline(bytes.len())
        {
            self.packets.qp.post_inline(Verb::Write(remote), bytes);
            return self.book(operation, remote, Some(self.packets.qp.latest()));
        }
        self.book_and_post(operation, remote);
    }

    /// Adds an operation to those that are open, with its request if that has been posted.
    #[inline(always)]
    fn book(&mut self, operation: Operation, remote: KeyedAddress, request: Option<u64>) {
        let mut booked = PostedOperation::new(operation.action, remote, self.started);
        (booked.token, booked.last_request) = (operation.token, request);
        booked.started_at = self.local.now_ms.load(Ordering::Relaxed);
        self.operations.push_back(booked);
        self.started += 1;
    }

    #[inline(never)]
    fn book_and_post(&mut self, operation: Operation, remote: KeyedAddress) {
        // Frames that were sent earlier go first, if they have credit.
        if self.outbox.has_unposted() {
            self.stage(Haste::Now);
        }
        let notice = operation.notice;
        self.book(operation, remote, None);
        self.stage_newest_operation();
        if let Some(notice) = notice {
            self.stage_notice(notice);
        }
        self.packets.qp.submit();
    }

    /// Its frame joins the chain behind its write, unless it can share a packet with the rest of a burst.
    fn stage_notice(&mut self, notice: u32) {
        // The write is only staged, so the frame must not leave by itself.
        self.holds |= Holds::BACKLOG;
        self.put(frame::NOTIFY, &[], &notice.to_le_bytes());
        self.stage(if self.holds.contains(Holds::BURST) { Haste::WhenFull } else { Haste::Flush });
        self.holds |= Holds::BURST;
    }

    #[inline(always)]
    pub(super) fn stage_newest_operation(&mut self) {
        let newest = self.operations.back_mut();
        self.is_operation_waiting =
            newest.is_some_and(|newest| !newest.stage(&mut self.packets, Reader::Operation));
        self.note_backlog();
    }
}

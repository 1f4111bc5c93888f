//! Windows over verbs: grants, and reads, writes and atomics in order with frames.

use std::sync::atomic::Ordering;

use sidelane_mempool::Pool;

use super::{Holds, Link};
use crate::memory::Transfer;
use crate::transport::verbs::landing::ReadFor;
use crate::transport::verbs::operation::PostedOperation;
use crate::transport::verbs::outbox::Haste;
use crate::transport::verbs::queue_pair::SIGNAL_EVERY;
use crate::transport::verbs::request::{KeyedAddress, Verb};
use crate::transport::{Action, Link as _, OneSided, Operation, Update};
use crate::wire::frame::{self, Grant};
use crate::wire::{Violation, WindowKey};
use crate::{Error, Outcome, Result, Rights, Window};

impl OneSided for Link {
    fn take_grant(&mut self, _grant: &Grant) -> Result<bool, Violation> {
        self.expect_operations();
        Ok(true)
    }

    #[inline]
    fn check_access(&self, _key: &WindowKey, right: Rights) -> Result<()> {
        if right == Rights::ATOMIC && self.packets.card.domain.atomics.is_none() {
            return Err(Error::Denied("this RDMA device has no atomic operations"));
        }
        Ok(())
    }

    #[inline]
    fn can_start(&self) -> bool {
        self.operations.len() < self.local.settings.operations && !self.is_operation_waiting
    }

    #[inline(always)]
    fn start(&mut self, operation: Operation) {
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

    #[inline]
    fn has_operations(&self) -> bool {
        self.operations.len() > self.abandoned
    }

    #[inline(always)]
    fn take_done(&mut self, pool: &mut Pool) -> Option<(u64, Result<Outcome>)> {
        let recycle = |buf| pool.recycle(buf);
        if self.abandoned == 0
            && let Some((token, outcome)) =
                PostedOperation::take_if_complete(&mut self.operations, &self.packets, recycle)
        {
            self.may_have_results &= !self.operations.is_empty();
            return Some((token, Ok(outcome)));
        }
        self.may_have_results = false;
        self.packets.qp.failure()?;
        let token = self.operations.get(self.abandoned)?.token;
        self.abandoned += 1;
        Some((token, Err(Error::Interrupted)))
    }

    fn begin_transfer(&mut self, transfer: Transfer) {
        self.transfers.begin(transfer, &self.packets);
    }

    #[inline]
    fn transfer(&self, at: usize) -> Option<&Transfer> {
        self.transfers.get(at)
    }

    fn advance_transfers(&mut self) -> Option<(u64, Result<()>)> {
        let ended = self.transfers.advance(&mut self.packets);
        while let Some(errand) = self.transfers.errands.pop_front() {
            let run = || {
                errand();
                Ok(())
            };
            self.delegate(run, |_, ()| {});
        }
        ended
    }

    fn prepare_grant(&self, window: &Window) -> Result<()> {
        self.packets.card.domain.atomics.map_or(Ok(()), |source| window.claim_atomics(source))
    }

    fn grant(&mut self, header: &[u8], grant: Grant, window: &Window) {
        self.outbox.put_grant(&self.packets, header, grant);
        // The frames before it need not wait for the registration.
        self.post(Haste::Now);
        let (card, granted, window) =
            (self.packets.card.clone(), self.granted.clone(), window.clone());
        let register = move || card.register(&window, &granted, grant.key.slot);
        self.delegate(register, |link, start| link.outbox.complete_grant(start));
    }
}

impl Link {
    /// Makes room for operations, which a connection with no window to reach never needs.
    pub(in crate::transport::verbs) fn expect_operations(&mut self) {
        let most = self.local.settings.operations;
        self.operations.reserve(most.saturating_sub(self.operations.len()));
        self.packets.qp.allow_long_chains();
        self.packets.qp.signal_every(SIGNAL_EVERY);
    }

    /// Adds an operation to those that are open, with its request if that has been posted.
    #[inline(always)]
    fn book(&mut self, operation: Operation, remote: KeyedAddress, inline_request: Option<u64>) {
        let mut booked = PostedOperation::new(operation.action, remote, self.started);
        if let Some(request) = inline_request {
            booked = booked.posted_inline(request);
        }
        booked.token = operation.token;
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
        let haste = if self.holds.contains(Holds::BURST) { Haste::WhenFull } else { Haste::Flush };
        self.put(frame::NOTIFY, &[], &notice.to_le_bytes());
        self.stage(haste);
        self.holds |= Holds::BURST;
    }

    #[inline(always)]
    pub(super) fn stage_newest_operation(&mut self) {
        let newest = self.operations.back_mut();
        self.is_operation_waiting =
            newest.is_some_and(|newest| !newest.stage(&mut self.packets, ReadFor::Operation));
        self.note_backlog();
    }

    /// Has the control thread run `errand`. The link then gets its result, and is tended.
    fn delegate<T: Send + 'static>(
        &self,
        errand: impl FnOnce() -> Result<T> + Send + 'static,
        then: fn(&mut Self, T),
    ) {
        let (conn, local) = (self.conn, self.local.clone());
        self.local.courier.run(Box::new(move || match errand() {
            Ok(result) => {
                local.on_worker(conn, move |_, link| _ = link.map(|link| then(link, result)))
            }
            Err(error) => local.courier.update(conn, Update::Lost(error.into())),
        }));
    }
}

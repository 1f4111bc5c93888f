//! Windows over TCP, where an operation is a request that the window's owner answers.

use std::sync::atomic::Ordering;

use sidelane_mempool::Pool;

use super::Link;
use crate::memory::{CPU_ATOMICS, Transfer};
use crate::transport::tcp::exchange::Exchange;
use crate::transport::{Action, Link as _, OneSided, Operation};
use crate::wire::frame::{self, Grant};
use crate::wire::{Violation, WindowKey};
use crate::{Outcome, Result, Rights, Window};

impl OneSided for Link {
    fn take_grant(&mut self, _grant: &Grant) -> Result<bool, Violation> {
        self.expect_operations();
        Ok(true)
    }

    #[inline]
    fn check_access(&self, _key: &WindowKey, _right: Rights) -> Result<()> {
        Ok(())
    }

    #[inline]
    fn can_start(&self) -> bool {
        self.exchange.asking.operations() < self.local.settings.operations
    }

    #[inline(never)]
    fn start(&mut self, operation: Operation) {
        let (Exchange { outbox, asking, .. }, notice) = (&mut self.exchange, operation.notice);
        let len = if let Action::Write(buf) = &operation.action { buf.len() } else { 0 };
        asking.start(operation, outbox.committed(), self.local.now_ms.load(Ordering::Relaxed));
        notice.into_iter().for_each(|notice| outbox.put(frame::NOTIFY, &[], &notice.to_le_bytes()));
        self.send_bulk_soon(len);
    }

    #[inline]
    fn has_operations(&self) -> bool {
        self.exchange.asking.operations() > 0
    }

    fn take_done(&mut self, pool: &mut Pool) -> Option<(u64, Result<Outcome>)> {
        self.exchange.asking.take_done(pool)
    }

    fn begin_transfer(&mut self, transfer: Transfer) {
        self.exchange.asking.begin_transfer(transfer);
    }

    #[inline]
    fn transfer(&self, at: usize) -> Option<&Transfer> {
        self.exchange.asking.transfer(at)
    }

    fn advance_transfers(&mut self) -> Option<(u64, Result<()>)> {
        self.exchange.asking.take_transferred(&mut self.output)
    }

    fn prepare_grant(&self, window: &Window) -> Result<()> {
        window.claim_atomics(CPU_ATOMICS)
    }

    fn grant(&mut self, header: &[u8], grant: Grant, window: &Window) {
        self.exchange.serving.grant(grant.key.slot, grant.key.generation, window);
        self.put(frame::GRANT, header, &grant.encode());
    }

    fn withdraw(&mut self, slot: u8) {
        self.exchange.serving.withdraw(slot);
        self.output.withdraw(slot);
    }
}

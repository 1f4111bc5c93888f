//! Windows over shared memory, where an operation is over as soon as it has been started.

use std::sync::Arc;

use sidelane_mempool::{Mapping, Pool};

use super::{Details, Link};
use crate::memory::{CPU_ATOMICS, Transfer};
use crate::transport::shm::one_sided::{self, Import};
use crate::transport::{Link as _, OneSided, Operation, Update};
use crate::wire::frame::{self, Grant};
use crate::wire::{Violation, WindowKey};
use crate::{Error, Outcome, Result, Rights, Window};

impl Link {
    /// Returns the import that it replaces, for the control thread to unmap.
    pub(in crate::transport::shm) fn import(&mut self, import: Import) -> Option<Import> {
        self.details.imports.insert(import)
    }
}

impl OneSided for Link {
    fn take_grant(&mut self, grant: &Grant) -> Result<bool, Violation> {
        self.details.imports.cover(grant)
    }

    #[inline]
    fn check_access(&self, key: &WindowKey, _right: Rights) -> Result<()> {
        if one_sided::is_granted(&self.theirs, key) { Ok(()) } else { Err(Error::Revoked) }
    }

    #[inline]
    fn can_start(&self) -> bool {
        self.details.done.len() < self.details.local.settings.operations
    }

    #[inline]
    fn start(&mut self, operation: Operation) {
        let (token, notice) = (operation.token, operation.notice);
        let result = self.details.imports.perform(&self.ours, &self.theirs, operation);
        if let (Ok(_), Some(notice)) = (&result, notice) {
            self.put(frame::NOTIFY, &[], &notice.to_le_bytes());
        }
        self.details.done.push_back((token, result));
    }

    #[inline]
    fn has_operations(&self) -> bool {
        !self.details.done.is_empty()
    }

    #[inline]
    fn take_done(&mut self, _pool: &mut Pool) -> Option<(u64, Result<Outcome>)> {
        self.details.done.pop_front()
    }

    fn begin_transfer(&mut self, transfer: Transfer) {
        self.details.transfers.push_back(transfer);
    }

    #[inline]
    fn transfer(&self, at: usize) -> Option<&Transfer> {
        self.details.transfers.get(at)
    }

    fn advance_transfers(&mut self) -> Option<(u64, Result<()>)> {
        let Details { transfers, imports, is_halted, .. } = &mut *self.details;
        let transfer = transfers.front_mut()?;
        let result = match is_halted {
            true => Err(Error::Interrupted),
            false => imports.copy_some(&self.ours, &self.theirs, transfer),
        };
        let has_ended = result.is_err() || transfer.is_complete();
        Some(has_ended.then(|| transfers.pop_front())??.end(result))
    }

    fn map_window(&self, key: &WindowKey) -> Result<Arc<Mapping>> {
        self.details.imports.mapping(key).cloned()
    }

    fn prepare_grant(&self, window: &Window) -> Result<()> {
        window.check_shareable().and_then(|()| window.claim_atomics(CPU_ATOMICS))
    }

    fn grant(&mut self, header: &[u8], grant: Grant, window: &Window) {
        let Grant { key, shipped } = grant;
        one_sided::set_granted(&self.ours, key.slot, key.generation);
        self.put(frame::GRANT, header, &grant.encode());
        // A peer that has the memory already needs only the frame.
        if shipped > self.details.last_generation {
            let (window, conn, local) =
                (window.clone(), self.details.conn, self.details.local.clone());
            self.on_socket(move |socket| {
                if let Err(error) = socket.pass_window(Some(&window), key) {
                    local.courier.update(conn, Update::Lost(error.into()));
                }
            });
        }
        self.details.last_generation = self.details.last_generation.max(key.generation);
    }

    fn withdraw(&mut self, slot: u8) {
        one_sided::set_granted(&self.ours, slot, 0);
    }

    /// A peer of version 1 lets go of a slot's memory only when it is given other memory for it.
    fn recall_memory(&mut self, slot: u8, generation: u32, version: u8) {
        let key = WindowKey { slot, generation, ..WindowKey::first(1, Rights::READ) };
        self.on_socket(move |socket| {
            let one_page = (version == 1).then(|| Window::new(key.len, key.rights)).transpose();
            if let Err(cause) = one_page.and_then(|page| socket.pass_window(page.as_ref(), key)) {
                tracing::warn!(%cause, "a peer keeps a revoked window's memory");
            }
        });
    }

    fn is_being_changed(&self, generation: u32) -> bool {
        !self.details.has_peer_hung_up
            && one_sided::being_changed(&self.theirs) == u64::from(generation)
    }
}

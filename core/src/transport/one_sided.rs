//! The half of a [link](super::Link) that reaches the peer's windows and opens ours.

use std::sync::Arc;

use sidelane_mempool::{Mapping, Pool};

use crate::memory::Transfer;
use crate::wire::frame::Grant;
use crate::wire::{Violation, WindowKey};
use crate::{Buf, Error, Result, Rights, SharedBuf, Window};

/// A method with a body is for what only some transports need.
pub(crate) trait OneSided {
    // The peer's windows.

    /// Says whether a window that the peer has granted can be used yet.
    fn take_grant(&mut self, grant: &Grant) -> Result<bool, Violation>;

    /// Fails if only the transport knows that the operation would.
    fn check_access(&self, key: &WindowKey, right: Rights) -> Result<()>;

    fn can_start(&self) -> bool;

    /// Needs [`can_start`](Self::can_start), and for a notice [`has_room`](super::Link::has_room).
    fn start(&mut self, operation: Operation);

    fn has_operations(&self) -> bool;

    /// The oldest operation's token and result, if it has ended. A write's buffer is recycled.
    fn take_done(&mut self, pool: &mut Pool) -> Option<(u64, Result<Outcome>)>;

    fn begin_transfer(&mut self, transfer: Transfer);

    /// The scattered transfers that have no result yet, oldest first.
    fn transfer(&self, at: usize) -> Option<&Transfer>;

    /// Moves those on, and gives the oldest one's token and result if it has ended.
    fn advance_transfers(&mut self) -> Option<(u64, Result<()>)>;

    /// The memory of a peer's window, for any thread to use.
    fn map_window(&self, _key: &WindowKey) -> Result<Arc<Mapping>> {
        Err(Error::Denied("only a same-host peer's window can be reached directly"))
    }

    // Our windows.

    /// Fails if this transport cannot open the window, and otherwise binds its atomics.
    fn prepare_grant(&self, window: &Window) -> Result<()>;

    /// Opens the window to the peer, and tells it. Needs [`has_room`](super::Link::has_room).
    fn grant(&mut self, header: &[u8], grant: Grant, window: &Window);

    /// Closes a slot's window at once, if that is not left to [`Setup::withdraw`](super::Setup::withdraw).
    fn withdraw(&mut self, _slot: u8) {}

    /// Has the peer let go of the memory of a withdrawn grant, if it keeps that for the next one.
    /// `generation` is newer than every grant so far.
    fn recall_memory(&mut self, _slot: u8, _generation: u32, _version: u8) {}

    /// Whether the peer may still be changing the window of a withdrawn grant.
    fn is_being_changed(&self, _generation: u32) -> bool {
        false
    }
}

/// A one-sided operation whose range and rights have been checked against its key.
pub(crate) struct Operation {
    pub(crate) token: u64,
    pub(crate) key: WindowKey,
    pub(crate) offset: usize,
    pub(crate) action: Action,
    /// What to tell the peer once a write has landed.
    pub(crate) notice: Option<u32>,
}

pub(crate) enum Action {
    Read(Buf),
    Write(SharedBuf),
    CompareSwap { expected: u64, new: u64 },
    FetchAdd(u64),
}

/// What a one-sided operation came to.
#[derive(Debug)]
#[non_exhaustive]
pub enum Outcome {
    /// A read has filled its buffer.
    Read(Buf),
    /// A write has reached the peer.
    Written,
    /// The value that an atomic operation found.
    Previous(u64),
}

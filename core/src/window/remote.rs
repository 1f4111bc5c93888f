//! A window as a peer sees it.

use super::Rights;
use crate::ConnId;

/// A peer's window, for one-sided operations on the connection that it came by.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct RemoteWindow {
    pub(crate) conn: ConnId,
    pub(crate) key: WindowKey,
}

impl RemoteWindow {
    /// The connection that it belongs to.
    pub fn conn(&self) -> ConnId {
        self.conn
    }

    /// The length in bytes.
    pub fn size(&self) -> usize {
        self.key.len
    }

    /// What this side may do.
    pub fn rights(&self) -> Rights {
        self.key.rights
    }
}

/// One grant of a window, as it travels.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct WindowKey {
    pub(crate) address: u64,
    pub(crate) len: usize,
    pub(crate) rkey: u32,
    /// Counts the connection's grants from 1.
    pub(crate) generation: u32,
    pub(crate) slot: u8,
    pub(crate) rights: Rights,
}

impl WindowKey {
    /// The most windows that one side can have open on a connection.
    pub(crate) const SLOTS: usize = 64;

    /// The key of the window in a hello, less what a card adds.
    pub(crate) fn first(len: usize, rights: Rights) -> Self {
        Self { address: 0, len, rkey: 0, generation: 1, slot: 0, rights }
    }
}

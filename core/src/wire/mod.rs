//! The bytes that every transport's peers exchange. This is encoding alone, with no state.
//! `docs/wire-formats.md` has the rules that go with them.

pub(crate) mod frame;
pub(crate) mod hello;
pub(crate) mod meeting;
pub(crate) mod pattern;
pub(crate) mod refusal;
pub(crate) mod tag;

use crate::Rights;

/// How a peer broke the protocol.
pub(crate) type Violation = &'static str;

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

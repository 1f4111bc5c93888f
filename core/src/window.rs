//! Memory opened to peers, as its owner and as a peer see it.

use std::fmt;
use std::ops::BitOr;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::sync::{Arc, Weak};

use sidelane_mempool::{Access, Region, RegionOptions};

use crate::control::next_serial;
use crate::{Backing, ConnId, Error, Policy, Result};

/// What peers may do to a window. Combine them with `|`.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Rights(u8);

impl Rights {
    /// One-sided reads.
    pub const READ: Self = Self(1);
    /// One-sided writes.
    pub const WRITE: Self = Self(2);
    /// Compare-and-swap and fetch-and-add.
    pub const ATOMIC: Self = Self(4);
    /// All three.
    pub const ALL: Self = Self(7);

    /// Whether all of `other` is included.
    pub fn contains(self, other: Self) -> bool {
        self.0 & other.0 == other.0
    }

    pub(crate) fn can_change(self) -> bool {
        self.contains(Self::WRITE) || self.contains(Self::ATOMIC)
    }

    pub(crate) fn access(self) -> Access {
        if self.can_change() { Access::ReadWrite } else { Access::Read }
    }

    pub(crate) fn bits(self) -> u8 {
        self.0
    }

    pub(crate) fn from_bits(bits: u8) -> Self {
        Self(bits & Self::ALL.0)
    }
}

impl BitOr for Rights {
    type Output = Self;

    fn bitor(self, other: Self) -> Self {
        Self(self.0 | other.0)
    }
}

impl fmt::Debug for Rights {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let all = [(Self::READ, "READ"), (Self::WRITE, "WRITE"), (Self::ATOMIC, "ATOMIC")];
        let held = all.iter().filter(|(right, _)| self.contains(*right)).map(|(_, name)| *name);
        f.write_str(&held.collect::<Vec<_>>().join(" | "))
    }
}

const UNCLAIMED: u64 = 0;
/// The atomics of every CPU, and of cards that report `IBV_ATOMIC_GLOB`, agree with each other.
pub(crate) const CPU_ATOMICS: u64 = u64::MAX;
const SEVERAL_ENDPOINTS: u64 = u64::MAX;
const BEING_REVOKED: u64 = u64::MAX - 1;

/// Zeroed memory that can be opened to peers, in a [`Hello`](crate::Hello) or with
/// [`Endpoint::send_window`](crate::Endpoint::send_window).
///
/// Peers may be writing to it at any time, so it is reached by copying. A copy that races with a
/// write can be torn, unless both are of one aligned 8-byte word. Clones share the memory, which
/// stays open to a peer until it is [revoked](crate::Endpoint::revoke) or the connection closes.
#[derive(Clone)]
pub struct Window(Arc<Inner>);

struct Inner {
    region: Region,
    len: usize,
    rights: Rights,
    /// Changes when the window moves to fresh pages.
    pages_id: AtomicU64,
    /// Whose atomics it takes: the address of a card's context, or `CPU_ATOMICS`.
    atomics: AtomicU64,
    /// The endpoint through which peers can change it.
    grantor: AtomicU64,
    /// A same-host client was given it in a handshake that failed, and so cannot be asked about it.
    is_exposed: AtomicBool,
}

impl Window {
    /// The longest window, in bytes.
    pub const MAX_LEN: usize = (1 << 48) - 1;

    /// Obtains `len` bytes outside any pool, on hugepages if it is at least 2 MiB and the host has
    /// them. This makes system calls, so keep it off a busy worker.
    ///
    /// # Errors
    ///
    /// For a length of 0, or when the host has too little memory.
    pub fn new(len: usize, rights: Rights) -> Result<Self> {
        if !(1..=Self::MAX_LEN).contains(&len) {
            let most = Self::MAX_LEN;
            return Err(Error::Invalid(format!("a window needs 1 to {most} bytes, not {len}")));
        }
        let mut options = RegionOptions::new(len);
        (options.name, options.peers) = ("sidelane-window", rights.access());
        options.hugepages = if len >= 2 << 20 { Policy::Prefer } else { Policy::Off };
        Ok(Self(Arc::new(Inner {
            region: Region::new(&options)?,
            len,
            rights,
            pages_id: next_serial().into(),
            atomics: UNCLAIMED.into(),
            grantor: UNCLAIMED.into(),
            is_exposed: false.into(),
        })))
    }

    /// The length in bytes.
    #[inline]
    pub fn size(&self) -> usize {
        self.0.len
    }

    /// What peers may do.
    pub fn rights(&self) -> Rights {
        self.0.rights
    }

    /// The pages that it is on.
    pub fn backing(&self) -> Backing {
        self.0.region.backing()
    }

    /// Copies bytes out.
    ///
    /// # Errors
    ///
    /// [`Error::OutOfBounds`].
    #[inline]
    pub fn read(&self, offset: usize, into: &mut [u8]) -> Result<()> {
        check_range(offset, into.len(), self.size())?;
        self.0.region.mapping().read(offset, into);
        Ok(())
    }

    /// Copies bytes in.
    ///
    /// # Errors
    ///
    /// [`Error::OutOfBounds`].
    #[inline]
    pub fn write(&self, offset: usize, from: &[u8]) -> Result<()> {
        check_range(offset, from.len(), self.size())?;
        self.0.region.mapping().write(offset, from);
        Ok(())
    }

    /// Adds to the word at `offset`, wrapping, and returns what it held.
    ///
    /// # Errors
    ///
    /// For a bad offset, and [`Error::Denied`] once the window takes a card's atomics.
    pub fn fetch_add(&self, offset: usize, add: u64) -> Result<u64> {
        Ok(self.word(offset)?.fetch_add(add, Ordering::SeqCst))
    }

    /// Stores `new` at `offset` if `expected` is there, and returns what was there.
    ///
    /// # Errors
    ///
    /// As [`fetch_add`](Self::fetch_add).
    pub fn compare_swap(&self, offset: usize, expected: u64, new: u64) -> Result<u64> {
        Ok(compare_swap(self.word(offset)?, expected, new))
    }

    fn word(&self, offset: usize) -> Result<&AtomicU64> {
        check_word(offset, self.size())?;
        self.claim_atomics(CPU_ATOMICS)?;
        Ok(self.0.region.mapping().atomic(offset))
    }

    /// Binds the window's atomics to one source, since two would not be atomic to each other.
    pub(crate) fn claim_atomics(&self, source: u64) -> Result<()> {
        if !self.rights().contains(Rights::ATOMIC)
            || self.0.atomics.load(Ordering::Relaxed) == source
        {
            return Ok(());
        }
        match compare_swap(&self.0.atomics, UNCLAIMED, source) {
            found if found == UNCLAIMED || found == source => Ok(()),
            _ => Err(Error::Denied(
                "a window takes atomics from one card or from CPUs, never both; \
                 use a window for each",
            )),
        }
    }

    pub(crate) fn note_grant(&self, endpoint: u64) -> Result<()> {
        let note = |grantor| match grantor {
            BEING_REVOKED => None,
            _ if grantor == UNCLAIMED || grantor == endpoint => Some(endpoint),
            _ => Some(SEVERAL_ENDPOINTS),
        };
        let noted = self.0.grantor.fetch_update(Ordering::SeqCst, Ordering::SeqCst, note);
        noted.map(drop).map_err(|_| Self::being_revoked())
    }

    /// Moving to fresh pages would strand the peers of other endpoints, so they must have none.
    pub(crate) fn begin_revocation(&self, endpoint: u64) -> Result<()> {
        if !self.rights().can_change() {
            return Ok(());
        }
        let own = |grantor| (grantor == UNCLAIMED || grantor == endpoint).then_some(BEING_REVOKED);
        match self.0.grantor.fetch_update(Ordering::SeqCst, Ordering::SeqCst, own) {
            Ok(_) => Ok(()),
            Err(BEING_REVOKED) => Err(Self::being_revoked()),
            Err(_) => Err(Error::Denied(
                "a writable window that another endpoint has granted cannot be revoked; \
                 use a window for each endpoint",
            )),
        }
    }

    pub(crate) fn end_revocation(&self) {
        compare_swap(&self.0.grantor, BEING_REVOKED, UNCLAIMED);
    }

    pub(crate) fn being_revoked() -> Error {
        Error::Denied("the window is being revoked; wait for its Revoked event")
    }

    pub(crate) fn note_exposure(&self) {
        self.0.is_exposed.store(self.rights().can_change(), Ordering::SeqCst);
    }

    pub(crate) fn is_exposed(&self) -> bool {
        self.0.is_exposed.load(Ordering::SeqCst)
    }

    pub(crate) fn move_to_fresh_pages(&self) -> Result<()> {
        self.0.pages_id.store(next_serial(), Ordering::SeqCst);
        self.0.region.move_to_fresh_pages()?;
        self.0.is_exposed.store(false, Ordering::SeqCst);
        Ok(())
    }

    pub(crate) fn pages_id(&self) -> u64 {
        self.0.pages_id.load(Ordering::SeqCst)
    }

    pub(crate) fn region(&self) -> &Region {
        &self.0.region
    }

    pub(crate) fn watch(&self) -> WindowWatch {
        WindowWatch(Arc::downgrade(&self.0))
    }
}

impl PartialEq for Window {
    fn eq(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.0, &other.0)
    }
}

impl Eq for Window {}

impl fmt::Debug for Window {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Window({} bytes, {:?})", self.size(), self.rights())
    }
}

/// Tells whether a window still exists, without keeping its memory.
pub(crate) struct WindowWatch(Weak<Inner>);

impl WindowWatch {
    pub(crate) fn is_gone(&self) -> bool {
        self.0.strong_count() == 0
    }
}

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

#[inline]
pub(crate) fn check_range(offset: usize, len: usize, window_len: usize) -> Result<()> {
    if offset <= window_len && len <= window_len - offset {
        Ok(())
    } else {
        Err(Error::OutOfBounds { offset, len, window_len })
    }
}

pub(crate) fn check_word(offset: usize, window_len: usize) -> Result<()> {
    check_range(offset, 8, window_len)?;
    if offset.is_multiple_of(8) { Ok(()) } else { Err(Error::Misaligned) }
}

pub(crate) fn compare_swap(word: &AtomicU64, expected: u64, new: u64) -> u64 {
    let (Ok(found) | Err(found)) =
        word.compare_exchange(expected, new, Ordering::SeqCst, Ordering::SeqCst);
    found
}

//! Memory opened to peers, as its owner sees it.

use std::any::Any;
use std::io;
use std::ops::Range;
use std::os::fd::{AsFd, OwnedFd};
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::sync::{Arc, Mutex, Weak};

use sidelane_mempool::{Mapping, Region, RegionOptions};
use sidelane_polling::fork::{Origin, ProcessBound};

use crate::base::{Tally, Ticket, next_serial};
use crate::{Backing, Error, Policy, Refused, Result, Rights};

const UNCLAIMED: u64 = 0;
/// The atomics of every CPU, and of cards that report `IBV_ATOMIC_GLOB`, agree with each other.
pub(crate) const CPU_ATOMICS: u64 = u64::MAX;
const SEVERAL_ENDPOINTS: u64 = u64::MAX;
const BEING_REVOKED: u64 = u64::MAX - 1;

/// Memory that can be opened to peers, in a [`Hello`](crate::Hello) or with
/// [`Endpoint::send_window`](crate::Endpoint::send_window).
///
/// Peers may be writing to it at any time, so it is reached by copying. A copy that races with a
/// write can be torn, unless both are of one aligned 8-byte word. Clones share the memory, which
/// stays open to a peer until it is [revoked](crate::Endpoint::revoke) or the connection closes.
/// With [`Rights::DIRECT`] a close is not enough: revoke it before the memory is used again.
#[derive(Clone, derive_more::Debug)]
#[debug("Window({} bytes, {:?})", self.size(), self.rights())]
pub struct Window(Arc<Inner>);

enum Memory {
    Shareable(Region),
    Adopted(Mapping),
}

/// What transports have made of a window, which lasts exactly as long as it does.
type Registrations = Mutex<Vec<Box<dyn Any + Send>>>;

struct Inner {
    /// Before the memory, so that they are dropped first.
    registrations: ProcessBound<Registrations>,
    memory: Memory,
    origin: Origin,
    len: usize,
    rights: Rights,
    /// Changes when the window moves to fresh pages.
    pages_id: AtomicU64,
    /// Whose atomics it takes: a card's number, or `CPU_ATOMICS`.
    atomics: AtomicU64,
    /// Its grants on cards.
    card_grants: Tally,
    /// The endpoint through which peers can change it.
    grantor: AtomicU64,
    /// A same-host client was given it in a handshake that failed, and so cannot be asked about it.
    is_exposed: AtomicBool,
}

impl Window {
    /// The longest window, in bytes.
    pub const MAX_LEN: usize = (1 << 48) - 1;

    /// Obtains `len` zeroed bytes outside any pool, on hugepages if it is at least 2 MiB and the host has
    /// them. This makes system calls, so keep it off a busy worker.
    ///
    /// # Errors
    ///
    /// For a length of 0, or when the host has too little memory.
    pub fn new(len: usize, rights: Rights) -> Result<Self> {
        Self::check_len(len)?;
        let mut options = RegionOptions::new(len);
        (options.name, options.peers) = ("sidelane-window", rights.access());
        options.closes_on_fork = true;
        options.hugepages = if len >= 2 << 20 { Policy::Prefer } else { Policy::Off };
        Ok(Self::over(Memory::Shareable(Region::new(&options)?), len, rights))
    }

    /// Makes a window of memory that the application has already, such as a `Vec<u8>`, with no copy.
    /// [`into_memory`](Self::into_memory) gives it back.
    ///
    /// It can be opened to RDMA and TCP peers, and be this side's end of a
    /// [scattered transfer](crate::Endpoint::read_many) on any transport. **It cannot be opened over
    /// shared memory**, since Linux has no way to share private pages: that gives [`Error::Denied`].
    ///
    /// Unless it is given back, it may be dropped on a thread of the library's, so its destructor must
    /// not block or use a [handle](crate::handle).
    ///
    /// # Errors
    ///
    /// For a length of 0, and for [`Rights::ATOMIC`] on memory that is not aligned to 8 bytes. The
    /// memory comes back with the error.
    pub fn adopt<T: AsMut<[u8]> + Send + 'static>(
        memory: T,
        rights: Rights,
    ) -> Result<Self, Refused<T>> {
        let mapping = Mapping::adopt(memory);
        let len = mapping.size();
        let is_aligned = mapping.as_ptr().addr().is_multiple_of(8);
        let error = match Self::check_len(len) {
            Err(error) => error,
            Ok(()) if rights.contains(Rights::ATOMIC) && !is_aligned => Error::Misaligned,
            Ok(()) => return Ok(Self::over(Memory::Adopted(mapping), len, rights)),
        };
        Err(Refused { error, buf: mapping.into_owner().expect("it is from a T") })
    }

    /// Gives [adopted](Self::adopt) memory back. That works once its transfers have ended, it is
    /// [revoked](crate::Endpoint::revoke) if it was opened, and no clone is left.
    ///
    /// # Errors
    ///
    /// [`Error::Denied`] until then, and if it was not adopted from a `T`. The window comes back.
    pub fn into_memory<T: 'static>(self) -> Result<T, Refused<Self>> {
        if !self.mapping().is_from::<T>() {
            let error = Error::Denied("the window was not adopted from memory of this type");
            return Err(Refused { error, buf: self });
        }
        let inner = Arc::try_unwrap(self.0).map_err(|inner| Refused {
            error: Error::Denied(
                "the window is in use; end its transfers, revoke it and drop its clones",
            ),
            buf: Self(inner),
        })?;
        drop(inner.registrations);
        let Memory::Adopted(mapping) = inner.memory else { unreachable!("it is from a T") };
        Ok(mapping.into_owner().expect("it is from a T"))
    }

    fn check_len(len: usize) -> Result<()> {
        let most = Self::MAX_LEN;
        let error = || Error::Invalid(format!("a window needs 1 to {most} bytes, not {len}"));
        (1..=most).contains(&len).then_some(()).ok_or_else(error)
    }

    fn over(memory: Memory, len: usize, rights: Rights) -> Self {
        Self(Arc::new(Inner {
            registrations: ProcessBound::default(),
            memory,
            origin: Origin::here(),
            len,
            rights,
            pages_id: next_serial().into(),
            atomics: UNCLAIMED.into(),
            grantor: UNCLAIMED.into(),
            card_grants: Tally::default(),
            is_exposed: false.into(),
        }))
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

    /// The pages that it is on, unless it was adopted.
    pub fn backing(&self) -> Option<Backing> {
        self.region().ok().map(Region::backing)
    }

    /// Copies bytes out.
    ///
    /// # Errors
    ///
    /// [`Error::OutOfBounds`].
    #[inline]
    pub fn read(&self, offset: usize, into: &mut [u8]) -> Result<()> {
        self.check(offset, into.len())?;
        self.mapping().read(offset, into);
        Ok(())
    }

    /// Copies bytes in.
    ///
    /// # Errors
    ///
    /// [`Error::OutOfBounds`].
    #[inline]
    pub fn write(&self, offset: usize, from: &[u8]) -> Result<()> {
        self.check(offset, from.len())?;
        self.mapping().write(offset, from);
        Ok(())
    }

    /// Reads from a file straight into `range`, with one `pread` at `position`, or one `read` if there
    /// is none. Gives the number of bytes, which is 0 at the end of the file.
    ///
    /// # Errors
    ///
    /// The system call's, or a range that is out of bounds.
    pub fn fill_from(
        &self,
        range: Range<usize>,
        file: impl AsFd,
        position: Option<u64>,
    ) -> io::Result<usize> {
        self.check(range.start, range.len())?;
        self.mapping().fill_from(range, file.as_fd(), position)
    }

    /// Writes `range` straight to a file, with one `pwrite` at `position`, or one `write` if there is
    /// none. Gives the number of bytes, which may be fewer.
    ///
    /// # Errors
    ///
    /// As [`fill_from`](Self::fill_from).
    pub fn store_to(
        &self,
        range: Range<usize>,
        file: impl AsFd,
        position: Option<u64>,
    ) -> io::Result<usize> {
        self.check(range.start, range.len())?;
        self.mapping().store_to(range, file.as_fd(), position)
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

    #[inline]
    fn check(&self, offset: usize, len: usize) -> Result<()> {
        self.check_origin()?;
        check_range(offset, len, self.size())
    }

    /// A forked child does not have the memory.
    #[inline]
    pub(crate) fn check_origin(&self) -> Result<()> {
        if self.0.origin.is_inherited() { Err(Error::Inherited) } else { Ok(()) }
    }

    fn word(&self, offset: usize) -> Result<&AtomicU64> {
        self.check_origin()?;
        check_word(offset, self.size())?;
        self.claim_atomics(CPU_ATOMICS)?;
        Ok(self.mapping().atomic(offset))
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

    /// Keeps a card's claim to its atomics from being released, until the ticket drops.
    #[cfg_attr(not(verbs), expect(dead_code))]
    pub(crate) fn count_card_grant(&self) -> Ticket {
        self.0.card_grants.ticket()
    }

    /// Takes its atomics back from a card that has no grant of it, as after a failed handshake. Only
    /// the control thread calls this, since that makes those grants.
    pub(crate) fn release_unused_atomics(&self) {
        let source = self.0.atomics.load(Ordering::SeqCst);
        if source != CPU_ATOMICS && self.0.card_grants.count() == 0 {
            compare_swap(&self.0.atomics, source, UNCLAIMED);
        }
    }

    pub(crate) fn note_grant(&self, endpoint: u64) -> Result<()> {
        self.check_origin()?;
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
        self.check_origin()?;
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

    pub(crate) fn is_being_revoked(&self) -> bool {
        self.0.grantor.load(Ordering::SeqCst) == BEING_REVOKED
    }

    pub(crate) fn being_revoked() -> Error {
        Error::Denied("the window is being revoked; wait for its Revoked event")
    }

    pub(crate) fn note_exposure(&self) {
        self.0.is_exposed.store(true, Ordering::SeqCst);
    }

    /// Whether a same-host peer could be changing it without having said so.
    pub(crate) fn is_exposed(&self) -> bool {
        (self.rights().can_change() && self.region().is_ok())
            && (self.rights().contains(Rights::DIRECT) || self.0.is_exposed.load(Ordering::SeqCst))
    }

    pub(crate) fn move_to_fresh_pages(&self) -> Result<()> {
        self.0.pages_id.store(next_serial(), Ordering::SeqCst);
        self.region()?.move_to_fresh_pages()?;
        self.0.is_exposed.store(false, Ordering::SeqCst);
        Ok(())
    }

    pub(crate) fn pages_id(&self) -> u64 {
        self.0.pages_id.load(Ordering::SeqCst)
    }

    fn region(&self) -> Result<&Region> {
        match &self.0.memory {
            Memory::Shareable(region) => Ok(region),
            Memory::Adopted(_) => Err(Error::Denied(
                "adopted memory cannot be opened over shared memory; \
                 keep the data in a window from Window::new, or connect over RDMA or TCP",
            )),
        }
    }

    pub(crate) fn check_shareable(&self) -> Result<()> {
        self.region().map(drop)
    }

    pub(crate) fn file(&self) -> Result<Arc<OwnedFd>> {
        self.region().map(Region::file)
    }

    #[inline]
    pub(crate) fn mapping(&self) -> &Mapping {
        match &self.0.memory {
            Memory::Shareable(region) => region.mapping(),
            Memory::Adopted(mapping) => mapping,
        }
    }

    #[cfg_attr(not(verbs), expect(dead_code))]
    pub(crate) fn registrations(&self) -> &Registrations {
        self.0.registrations.get().expect("a transfer checks its window's origin")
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

/// Tells whether a window still exists, without keeping its memory.
pub(crate) struct WindowWatch(Weak<Inner>);

impl WindowWatch {
    pub(crate) fn is_gone(&self) -> bool {
        self.0.strong_count() == 0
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

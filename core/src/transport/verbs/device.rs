//! A card: its protection domain, and the memory that is registered with it.
//!
//! Invariant: each pointer is valid until its wrapper drops, each wrapper holds what it was made
//! from, and registered memory stays mapped for as long as it is registered.
#![allow(unsafe_code)]

use std::ffi::CStr;
use std::ptr::NonNull;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::{io, mem};

use sidelane_mempool::{Mapping, PoolMemory};

use super::cm::{CmId, ReadDepths};
use super::presence::Device;
use super::request::KeyedAddress;
use super::sys::{self, created, ibv_access_flags as access, status};
use crate::memory::CPU_ATOMICS;
use crate::{Error, Result, Rights, Window};

/// The vendor of siw, Linux's software iWARP.
const SOFT_IWARP: u32 = 0x0062_6d74;

/// Lets a card reorder its accesses, which is quicker over PCIe. That suits memory which is looked at
/// only after a completion, and so no window. rdma-core drops it where the kernel does not know it.
const RELAXED: access = access::IBV_ACCESS_RELAXED_ORDERING;

/// A protection domain, and what its card can do.
pub(super) struct Domain {
    pd: NonNull<sys::ibv_pd>,
    pub(super) context: *mut sys::ibv_context,
    pub(super) name: String,
    pub(super) read_depths: ReadDepths,
    /// What a window's atomics are bound to, if the card has atomics.
    pub(super) atomics: Option<u64>,
    pub(super) is_iwarp: bool,
    /// It names registered memory by its real address, whichever other it is given.
    ignores_aliases: bool,
    pub(super) max_completions: usize,
    pub(super) device: Arc<Device>,
}

// SAFETY: libibverbs' objects may be used from any thread, and from several at once.
unsafe impl Send for Domain {}
// SAFETY: as above.
unsafe impl Sync for Domain {}

impl Domain {
    pub(super) fn open(id: &CmId) -> Result<Arc<Self>> {
        Self::create(id).map(Arc::new).map_err(|cause| Error::os("open the RDMA device", cause))
    }

    fn create(id: &CmId) -> io::Result<Self> {
        let context = id.context()?;
        // SAFETY: the id keeps the context open now, and `device` does from here on. The
        // attributes are plain integers, and the device's name is a C string.
        unsafe {
            let device = Device::of(context)?;
            let mut card: sys::ibv_device_attr = mem::zeroed();
            status(sys::ibv_query_device(context, &raw mut card))?;
            let depth = |most: i32| most.clamp(0, 16) as u8;
            Ok(Self {
                pd: created(sys::ibv_alloc_pd(context))?,
                context,
                name: CStr::from_ptr((*(*context).device).name.as_ptr())
                    .to_string_lossy()
                    .into_owned(),
                read_depths: ReadDepths {
                    served: depth(card.max_qp_rd_atom),
                    issued: depth(card.max_qp_init_rd_atom),
                },
                atomics: match card.atomic_cap {
                    sys::ibv_atomic_cap::IBV_ATOMIC_NONE => None,
                    sys::ibv_atomic_cap::IBV_ATOMIC_GLOB => Some(CPU_ATOMICS),
                    // A device that is added again has a new context, and the same GUID.
                    _ if card.node_guid != 0 => Some(card.node_guid),
                    _ => Some(context.addr() as u64),
                },
                is_iwarp: (*(*context).device).transport_type
                    == sys::ibv_transport_type::IBV_TRANSPORT_IWARP,
                ignores_aliases: card.vendor_id == SOFT_IWARP,
                max_completions: card.max_cqe as usize,
                device,
            })
        }
    }

    pub(super) fn as_ptr(&self) -> *mut sys::ibv_pd {
        self.pd.as_ptr()
    }
}

impl Drop for Domain {
    fn drop(&mut self) {
        // SAFETY: all that was made in the domain holds it, and so is gone.
        unsafe { sys::ibv_dealloc_pd(self.as_ptr()) };
    }
}

/// Memory that a card may use, until this drops.
pub(super) struct Registered<M> {
    mr: NonNull<sys::ibv_mr>,
    address: u64,
    lkey: u32,
    rkey: u32,
    pub(super) memory: M,
    _domain: Arc<Domain>,
}

// SAFETY: as for `Domain`.
unsafe impl<M: Send> Send for Registered<M> {}
// SAFETY: as for `Domain`.
unsafe impl<M: Sync> Sync for Registered<M> {}

impl<M> Registered<M> {
    /// # Safety
    ///
    /// `memory` must keep the range mapped, and tolerate all that `flags` lets peers do to it.
    unsafe fn new(
        domain: &Arc<Domain>,
        memory: M,
        range: (*mut u8, usize),
        flags: access,
    ) -> Result<Self> {
        // SAFETY: the caller vouches for the same.
        unsafe { Self::named(domain, memory, range, range.0.expose_provenance() as u64, flags) }
    }

    /// Requests will name its first byte `address`, which has the same offset in its page.
    ///
    /// # Safety
    ///
    /// As [`new`](Self::new).
    unsafe fn named(
        domain: &Arc<Domain>,
        memory: M,
        (start, len): (*mut u8, usize),
        address: u64,
        flags: access,
    ) -> Result<Self> {
        // SAFETY: the domain is valid, and the caller vouches for the range.
        let mr = created(unsafe {
            sys::ibv_reg_mr_iova2(domain.as_ptr(), start.cast(), len, address, flags.0 as _)
        })
        .map_err(|cause| {
            pinning_error(&format!("register {len} bytes with {}", domain.name), len, cause)
        })?;
        // SAFETY: just created.
        let sys::ibv_mr { lkey, rkey, .. } = *unsafe { mr.as_ref() };
        Ok(Self { mr, address, lkey, rkey, memory, _domain: domain.clone() })
    }

    /// How this side's requests name a byte of it.
    #[inline(always)]
    pub(super) fn local_at(&self, offset: usize) -> KeyedAddress {
        KeyedAddress { address: self.address, key: self.lkey }.plus(offset)
    }

    /// How a peer's requests do.
    pub(super) fn remote_at(&self, offset: usize) -> KeyedAddress {
        KeyedAddress { key: self.rkey, ..self.local_at(offset) }
    }
}

impl Registered<PoolMemory> {
    pub(super) fn pool(domain: &Arc<Domain>, pool: &PoolMemory, is_readable: bool) -> Result<Self> {
        let mut flags = access::IBV_ACCESS_LOCAL_WRITE | RELAXED;
        if is_readable {
            flags |= access::IBV_ACCESS_REMOTE_READ;
        }
        // SAFETY: it is the pool's own range, and peers can at most read it.
        unsafe { Self::new(domain, pool.clone(), (pool.as_ptr(), pool.size()), flags) }
    }
}

impl Registered<Mapping> {
    /// Send and receive buffers, which no peer can name.
    pub(super) fn private(domain: &Arc<Domain>, mapping: Mapping) -> Result<Self> {
        let range = (mapping.as_ptr(), mapping.size());
        // SAFETY: it is the mapping's own range, with no remote access.
        unsafe { Self::new(domain, mapping, range, access::IBV_ACCESS_LOCAL_WRITE | RELAXED) }
    }
}

impl Registered<Arc<Mapping>> {
    /// Memory that the peer may write.
    pub(super) fn exposed(domain: &Arc<Domain>, mapping: Arc<Mapping>) -> Result<Self> {
        let range = (mapping.as_ptr(), mapping.size());
        let flags = access::IBV_ACCESS_LOCAL_WRITE | access::IBV_ACCESS_REMOTE_WRITE;
        // SAFETY: it is the mapping's own range, which tolerates changes.
        unsafe { Self::new(domain, mapping, range, flags) }
    }
}

impl Registered<Window> {
    pub(super) fn window(domain: &Arc<Domain>, window: &Window) -> Result<Self> {
        // Linux wants the local right beside each remote one that changes memory.
        let rights = [
            (Rights::READ, access::IBV_ACCESS_REMOTE_READ),
            (Rights::WRITE, access::IBV_ACCESS_REMOTE_WRITE | access::IBV_ACCESS_LOCAL_WRITE),
            (Rights::ATOMIC, access::IBV_ACCESS_REMOTE_ATOMIC | access::IBV_ACCESS_LOCAL_WRITE),
        ];
        let granted = rights.into_iter().filter(|(right, _)| window.rights().contains(*right));
        let flags = granted.fold(access(0), |flags, (_, flag)| flags | flag);
        let (start, len) = (window.mapping().as_ptr(), window.size());
        let real = start.expose_provenance() as u64;
        let address = if domain.ignores_aliases { real } else { fresh_alias(real, len as u64) };
        // SAFETY: it is the window's own range, which is only ever reached by racy copies.
        unsafe { Self::named(domain, window.clone(), (start, len), address, flags) }
    }
}

/// An address for this range that no other registration of the process has had.
///
/// mlx5 hands a key out again as soon as it is free, so the address alone keeps a late write to a
/// revoked window out of the next one. siw, which takes no alias, draws its keys at random.
fn fresh_alias(real: u64, len: u64) -> u64 {
    // Above all that a process can map, since other memory is registered at its real address.
    static NEXT: AtomicU64 = AtomicU64::new(1 << 57);
    // It keeps its offset in the largest page that it could fill, so that the card can use such pages.
    let page = len.next_power_of_two().clamp(64 << 10, 1 << 30);
    NEXT.fetch_add(len + 2 * page, Ordering::Relaxed).next_multiple_of(page) + real % page
}

impl Registered<()> {
    /// This side's end of scattered transfers, which no peer can name.
    ///
    /// # Safety
    ///
    /// The result must drop before `mapping` does.
    pub(super) unsafe fn local(
        domain: &Arc<Domain>,
        mapping: &Mapping,
        is_written: bool,
    ) -> Result<Self> {
        let range = (mapping.as_ptr(), mapping.size());
        let flags = if is_written { access::IBV_ACCESS_LOCAL_WRITE } else { access(0) };
        // SAFETY: the caller keeps the range mapped, and it gets no remote access.
        unsafe { Self::new(domain, (), range, flags) }
    }
}

impl<M> Drop for Registered<M> {
    fn drop(&mut self) {
        // SAFETY: the registration is valid. The memory drops after this.
        unsafe { sys::ibv_dereg_mr(self.mr.as_ptr()) };
    }
}

/// Explains `EFAULT`, and the locked-memory limit, which is what `ENOMEM` nearly always means here.
pub(super) fn pinning_error(action: &str, len: usize, cause: io::Error) -> Error {
    let limit = rustix::process::getrlimit(rustix::process::Resource::Memlock).current;
    match (cause.raw_os_error(), limit) {
        (Some(libc::ENOMEM | libc::EPERM), Some(limit)) => Error::Host(format!(
            "cannot {action}: the memlock limit is {limit} bytes; raise it by at least {len} \
             (`ulimit -l unlimited`, LimitMEMLOCK=infinity in systemd), or lower pool.size"
        )),
        (Some(libc::EFAULT), _) => Error::Host(format!(
            "cannot {action}: Linux will not pin these pages, as it will not a mapped file's for a card \
             to write; use anonymous memory or tmpfs, or give the window Rights::READ alone"
        )),
        _ => Error::os(action, cause),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn aliases_never_overlap_and_keep_their_offset_in_the_page() {
        let mut end = 1 << 57;
        for (real, len, page) in [
            (0x7f00_0000_fff8, 8, 1 << 16),
            (0x7f00_0000_fff8, 8, 1 << 16),
            (0x7f00_0020_0010, 2 << 20, 2 << 20),
            (0x7f00_3fff_ffff, 5 << 30, 1 << 30),
            (1, 1, 1 << 16),
        ] {
            let alias = fresh_alias(real, len);
            assert!(alias >= end && alias % page == real % page, "{alias:x} for {real:x}");
            end = alias + len;
        }
    }
}

//! Zeroed shared memory, faulted in, and on huge pages where they can be had.

use std::fs::File;
use std::os::fd::AsRawFd;
use std::path::Path;
use std::ptr::null_mut;

use anyhow::Result;
use rustix::fs::{MemfdFlags, memfd_create};
use rustix::mm::{MapFlags, ProtFlags, mmap, mmap_anonymous};

use crate::peer::wait_for;

const HUGE_PAGE: usize = 2 << 20;
/// Linux 6.1 and later then use huge pages even where they are off for shared memory.
const MADV_COLLAPSE: i32 = 25;

/// It stays mapped until the process ends.
pub struct Region {
    file: File,
    start: *mut u8,
    len: usize,
    pub pages: &'static str,
}

// SAFETY: it only hands out raw pointers, to memory that is never unmapped.
unsafe impl Sync for Region {}

impl Region {
    pub fn new(len: usize) -> Result<Self> {
        let create = |flags| {
            let file = File::from(memfd_create("floor", MemfdFlags::CLOEXEC | flags)?);
            file.set_len(len.next_multiple_of(HUGE_PAGE) as u64)?;
            Self::map(file)
        };
        create(MemfdFlags::HUGETLB | MemfdFlags::HUGE_2MB).or_else(|_| create(MemfdFlags::empty()))
    }

    /// Lets another process [`open`](Self::open) it.
    pub fn publish(&self, path: &Path) -> Result<()> {
        let source = format!("/proc/{}/fd/{}", std::process::id(), self.file.as_raw_fd());
        Ok(std::os::unix::fs::symlink(source, path)?)
    }

    pub fn open(path: &Path) -> Result<Self> {
        let open = || Ok(File::options().read(true).write(true).open(path).ok());
        Self::map(wait_for("the server's memory", open)?)
    }

    fn map(file: File) -> Result<Self> {
        let len = file.metadata()?.len() as usize;
        // SAFETY: the file is mapped over address space that was reserved here, and the advice
        // changes no contents.
        let (start, is_collapsed) = unsafe {
            let space =
                mmap_anonymous(null_mut(), len + HUGE_PAGE, ProtFlags::empty(), MapFlags::PRIVATE)?;
            let aligned = space.map_addr(|address| address.next_multiple_of(HUGE_PAGE));
            let flags = MapFlags::SHARED | MapFlags::FIXED | MapFlags::POPULATE;
            let start = mmap(aligned, len, ProtFlags::READ | ProtFlags::WRITE, flags, &file, 0)?;
            let is_collapsed = libc::madvise(start, len, MADV_COLLAPSE) == 0;
            libc::madvise(start, len, libc::MADV_POPULATE_WRITE);
            (start.cast(), is_collapsed)
        };
        let pages = if rustix::fs::fstatfs(&file)?.f_bsize as usize == HUGE_PAGE {
            "reserved huge pages"
        } else if is_collapsed {
            "transparent huge pages"
        } else {
            "ordinary pages"
        };
        Ok(Self { file, start, len, pages })
    }

    /// Makes it ready for a new link, once the last is no longer in use.
    pub fn clear(&mut self, len: usize) {
        // SAFETY: no more than is mapped is written.
        unsafe { self.start.write_bytes(0, len.min(self.len)) };
    }

    /// The `len` bytes that this side writes, and those that it reads.
    pub(super) fn directions(&self, len: usize, is_server: bool) -> (*mut u8, *mut u8) {
        assert!(2 * len <= self.len);
        let (first, second) = (self.start, self.start.wrapping_add(len));
        if is_server { (second, first) } else { (first, second) }
    }
}

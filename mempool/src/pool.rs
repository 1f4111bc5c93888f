//! A region cut into buffers by one thread, and given back by any.

use std::fmt;
use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU32, Ordering};
use std::task::Waker;

use crossbeam_queue::ArrayQueue;

use crate::allocator::{Allocator, GRANULE};
use crate::host::check_memory;
use crate::{Backing, Buf, Error, Region, RegionOptions, SharedBuf, Usage};

/// Returned buffers taken in by one allocation that succeeds, which bounds its time.
const RETURNS_PER_ALLOCATION: usize = 4;
/// Recycled buffers that are kept whole.
const RECYCLED: usize = 16;
/// What is written at once for each buffer: a slot of `returned`, and two of `sharers`.
const TABLE_BYTES_PER_BUFFER: usize = 24;

/// What a pool shares with its buffers, which may outlive it.
pub(crate) struct Shared {
    memory: Memory,
    /// For each block, how many handles to it exist once it is frozen.
    pub(crate) sharers: Box<[AtomicU32]>,
    returned: ArrayQueue<u32>,
    usage: Usage,
    awaited: AtomicBool,
    waker: Option<Waker>,
}

/// What keeps the buffers' bytes valid.
enum Memory {
    Region(Arc<Region>),
    /// One buffer's, which belongs to no pool.
    Heap(Vec<u8>),
}

impl Shared {
    /// For one block, numbered 0.
    pub(crate) fn on_heap(bytes: Vec<u8>) -> Self {
        Self::new(Memory::Heap(bytes), 1, 1, None)
    }

    fn new(memory: Memory, blocks: usize, buffers: usize, waker: Option<Waker>) -> Self {
        Self {
            memory,
            sharers: (0..blocks).map(|_| AtomicU32::new(1)).collect(),
            returned: ArrayQueue::new(buffers),
            usage: Usage::default(),
            awaited: AtomicBool::new(false),
            waker,
        }
    }

    /// Its memory's first byte.
    pub(crate) fn start(&self) -> *mut u8 {
        match &self.memory {
            Memory::Region(region) => region.mapping().as_ptr(),
            Memory::Heap(bytes) => bytes.as_ptr().cast_mut(),
        }
    }

    pub(crate) fn give_back(&self, block: u32, granules: u32) {
        self.usage.note_dropped(granules);
        let pushed = self.returned.push(block);
        debug_assert!(pushed.is_ok(), "the queue has room for every buffer");
        self.wake_if_awaited();
    }

    // The queue's indices are sequentially consistent, as this flag is: either the thread that
    // returns a buffer sees the flag, or the one that set it sees the buffer.
    fn wake_if_awaited(&self) {
        if self.awaited.load(Ordering::SeqCst)
            && self.awaited.swap(false, Ordering::SeqCst)
            && let Some(waker) = &self.waker
        {
            waker.wake_by_ref();
        }
    }
}

/// A fixed amount of memory, handed out as [`Buf`]s with no system call, lock or heap allocation.
///
/// It holds at most one buffer for each KiB of its size, but at least 1,024 and at most 1,048,576.
pub struct Pool {
    allocator: Allocator,
    shared: Arc<Shared>,
    region: Arc<Region>,
    /// Free, but still allocated. The latest is last.
    recycled: Vec<Buf>,
    starved: bool,
    /// A recovery that a further failed allocation would otherwise hide.
    recovered: bool,
}

impl Pool {
    /// The largest pool, in bytes.
    pub const MAX_SIZE: usize = 128 << 30;

    /// Obtains the memory. After an allocation has failed, `waker` is woken by the next buffer
    /// that comes back.
    ///
    /// # Errors
    ///
    /// As [`Region::new`], and for a size above [`Pool::MAX_SIZE`].
    pub fn new(options: &RegionOptions, waker: Option<Waker>) -> Result<Self, Error> {
        if options.len > Self::MAX_SIZE {
            return Err(Error::TooLarge { len: options.len, available: Self::MAX_SIZE });
        }
        // Buffers are plain slices, so nobody else may ever write to them.
        let region = Region::new(&RegionOptions { peers: crate::Access::Read, ..options.clone() })?;
        let size = region.mapping().size();
        let buffers = (size >> 10).clamp(1 << 10, 1 << 20);
        check_memory(buffers * TABLE_BYTES_PER_BUFFER)?;
        let allocator = Allocator::new((size / GRANULE) as u32, buffers);
        let region = Arc::new(region);
        let memory = Memory::Region(region.clone());
        let shared = Arc::new(Shared::new(memory, allocator.block_count(), buffers, waker));
        let recycled = Vec::with_capacity(RECYCLED);
        Ok(Self { allocator, shared, region, recycled, starved: false, recovered: false })
    }

    /// A buffer of `len` bytes, aligned to 64, or `None` if there is no room now. It holds
    /// whatever was last written there.
    #[inline]
    pub fn alloc(&mut self, len: usize) -> Option<Buf> {
        if let Some(buf) = self.reuse()
            && let Some(offset) = self.allocator.offset_if_sized_for(buf.block(), len)
        {
            return Some(buf.covering(self.region.mapping().as_ptr().wrapping_add(offset), len));
        }
        self.cut(len)
    }

    #[inline]
    fn reuse(&mut self) -> Option<Buf> {
        self.recycled.pop().inspect(|buf| self.shared.usage.note_taken(buf.granules()))
    }

    /// The bytes of the [recycled](Self::recycle) buffer that would be handed out next.
    #[doc(hidden)]
    #[inline]
    pub fn next_reused(&self) -> Option<&[u8]> {
        self.recycled.last().map(|buf| &buf[..])
    }

    /// Drops a buffer. If the next allocation is as long, it gets the same memory with no search
    /// and no atomic operation.
    #[inline]
    pub fn recycle(&mut self, buf: SharedBuf) {
        if !self.starved
            && self.recycled.len() < RECYCLED
            && let Some(buf) = buf.thaw(&self.shared)
        {
            self.shared.usage.note_recycled(buf.granules());
            self.recycled.push(buf);
        }
    }

    fn cut(&mut self, len: usize) -> Option<Buf> {
        self.collect(RETURNS_PER_ALLOCATION);
        let (block, offset) = self.allocator.allocate(len).or_else(|| self.last_try(len))?;
        let buf = Buf::new(self.shared.clone(), block, offset, len);
        self.shared.usage.note_taken(buf.granules());
        Some(buf)
    }

    #[cold]
    fn last_try(&mut self, len: usize) -> Option<(u32, usize)> {
        self.collect_all();
        let found = self.allocator.allocate(len);
        if found.is_none() {
            self.await_return();
        }
        found
    }

    /// Has the next buffer that comes back count as a [recovery](Self::take_recovery), as a failed
    /// allocation does. So does one that has come back and is yet to be merged.
    #[doc(hidden)]
    pub fn await_return(&mut self) {
        self.recovered = self.take_recovery();
        self.starved = true;
        self.shared.awaited.store(true, Ordering::SeqCst);
        if !self.shared.returned.is_empty() {
            self.shared.wake_if_awaited();
        }
    }

    /// [Block numbers](crate::Extent::block) are below this.
    #[doc(hidden)]
    pub fn block_count(&self) -> usize {
        self.allocator.block_count()
    }

    /// No other pool has the same while this one or any of its buffers exists.
    #[doc(hidden)]
    #[inline]
    pub fn id(&self) -> usize {
        Arc::as_ptr(&self.shared).addr()
    }

    fn collect_all(&mut self) {
        while self.reuse().is_some() {}
        self.collect(usize::MAX);
    }

    fn collect(&mut self, most: usize) {
        for _ in 0..most {
            // Unlike `pop`, this needs no fence to find the queue empty.
            if self.shared.returned.is_empty() {
                break;
            }
            if let Some(block) = self.shared.returned.pop() {
                self.allocator.release(block);
            }
        }
    }

    /// True once for each time that a buffer came back after a failed allocation.
    pub fn take_recovery(&mut self) -> bool {
        let recovered = self.starved && !self.shared.awaited.load(Ordering::SeqCst);
        self.starved &= !recovered;
        std::mem::take(&mut self.recovered) || recovered
    }

    /// The bytes that are not in any buffer.
    pub fn free_bytes(&mut self) -> usize {
        self.collect_all();
        self.allocator.free_bytes()
    }

    /// How much is in buffers, for any thread to read.
    #[inline]
    pub fn usage(&self) -> &Usage {
        &self.shared.usage
    }

    /// The size in bytes.
    #[inline]
    pub fn size(&self) -> usize {
        self.region.mapping().size()
    }

    /// What was obtained.
    pub fn backing(&self) -> Backing {
        self.region.backing()
    }

    /// Where `bytes` start within this pool, or `None` if they are elsewhere.
    #[inline]
    pub fn offset_of(&self, bytes: &[u8]) -> Option<usize> {
        let offset = bytes.as_ptr().addr().checked_sub(self.region.mapping().as_ptr().addr())?;
        (offset < self.size()).then_some(offset)
    }

    /// A handle for registering the memory with a device or passing it to a peer.
    pub fn memory(&self) -> PoolMemory {
        PoolMemory(self.region.clone())
    }
}

impl Drop for Pool {
    fn drop(&mut self) {
        while self.reuse().is_some() {}
    }
}

impl fmt::Debug for Pool {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Pool({} bytes on {})", self.size(), self.backing().pages)
    }
}

/// Keeps a pool's memory mapped, and says where it is.
#[derive(Clone)]
pub struct PoolMemory(Arc<Region>);

impl PoolMemory {
    /// The first byte.
    pub fn as_ptr(&self) -> *mut u8 {
        self.0.mapping().as_ptr()
    }

    /// The size in bytes.
    pub fn size(&self) -> usize {
        self.0.mapping().size()
    }

    /// The descriptor, which is sealed so that it can only be read.
    pub fn file(&self) -> Arc<OwnedFd> {
        self.0.file()
    }
}

impl fmt::Debug for PoolMemory {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.mapping().fmt(f)
    }
}

//! Pools and regions through their public API.

use std::fs::OpenOptions;
use std::io::Write;
use std::os::fd::{AsFd, AsRawFd};
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::task::Wake;

use sidelane_mempool::{Access, Error, Mapping, Pages, Policy, Pool, Region, RegionOptions};

const MIB: usize = 1 << 20;

fn pool(len: usize) -> Pool {
    Pool::new(&RegionOptions::new(len), None).unwrap()
}

#[test]
fn three_large_buffers_fit_between_long_lived_small_ones() {
    let mut pool = pool(64 * MIB);
    let mut small = Vec::new();
    for _ in 0..20 {
        let large: Vec<_> = (0..3)
            .map(|_| {
                small.push(pool.alloc(3000).unwrap());
                pool.alloc(16 * MIB).unwrap()
            })
            .collect();
        assert!(pool.alloc(16 * MIB).is_none());
        drop(large);
    }
}

#[test]
fn a_recycled_buffer_is_used_again_only_once_nobody_else_has_it() {
    let (mut pool, mut other) = (pool(4 * MIB), pool(4 * MIB));
    let frozen = pool.alloc(MIB).unwrap().freeze();
    let (start, part) = (frozen.as_ptr(), frozen.slice(64..128));
    pool.recycle(frozen);
    assert_ne!(pool.alloc(MIB).unwrap().as_ptr(), start);
    pool.recycle(part);
    let again = pool.alloc(MIB - 1).unwrap();
    assert_eq!((again.as_ptr(), again.len()), (start, MIB - 1));

    pool.recycle(again.freeze());
    pool.recycle(other.alloc(MIB).unwrap().freeze());
    assert_eq!(other.free_bytes(), 4 * MIB);
    let whole = pool.alloc(4 * MIB).expect("recycled memory merges with the rest");
    assert!(pool.alloc(1).is_none());
    pool.recycle(whole.freeze());
    assert!(pool.take_recovery());
}

#[test]
fn memory_moves_from_small_buffers_to_a_large_one() {
    let mut pool = pool(4 * MIB);
    let small: Vec<_> = std::iter::from_fn(|| pool.alloc(4096)).collect();
    assert_eq!(small.len(), 1024);
    std::thread::spawn(move || drop(small)).join().unwrap();
    assert!(pool.alloc(4 * MIB).is_some());
}

#[test]
fn frozen_memory_returns_with_its_last_handle() {
    let mut pool = pool(2 * MIB);
    for _ in 0..2 {
        let mut buf = pool.alloc(2 * MIB).unwrap();
        buf[10..15].copy_from_slice(b"hello");
        let whole = buf.freeze();
        let part = whole.slice(10..20).slice(..5);
        drop(whole);
        assert_eq!(&part[..], b"hello");
        assert!(pool.alloc(1).is_none());
    }
    assert_eq!(pool.free_bytes(), 2 * MIB);
}

#[test]
fn a_buffer_outlives_its_pool() {
    let mut buf = pool(2 * MIB).alloc(100).unwrap();
    buf.fill(7);
    assert_eq!(buf[..], [7; 100]);
}

#[test]
fn the_first_return_after_a_refusal_wakes_once() {
    struct Count(AtomicUsize);
    impl Wake for Count {
        fn wake(self: Arc<Self>) {
            self.0.fetch_add(1, Ordering::Relaxed);
        }
    }
    let wakes = Arc::new(Count(AtomicUsize::new(0)));
    let mut pool = Pool::new(&RegionOptions::new(2 * MIB), Some(wakes.clone().into())).unwrap();
    let halves = [pool.alloc(MIB), pool.alloc(MIB)];
    assert!(pool.alloc(1).is_none() && !pool.take_recovery());
    drop(halves);
    assert_eq!(wakes.0.load(Ordering::Relaxed), 1);
    assert!(pool.alloc(3 * MIB).is_none(), "a further refusal must not hide the recovery");
    assert!(pool.take_recovery() && !pool.take_recovery());
}

#[test]
fn a_pools_descriptor_cannot_be_written_even_when_reopened() {
    let file = pool(2 * MIB).memory().file();
    assert!(Mapping::open(file.as_fd(), Access::Read).is_ok());
    assert!(Mapping::open(file.as_fd(), Access::ReadWrite).is_err());
    let path = format!("/proc/self/fd/{}", file.as_raw_fd());
    let mut reopened = OpenOptions::new().write(true).open(path).unwrap();
    assert!(reopened.write(b"x").is_err() && reopened.set_len(0).is_err());
}

#[test]
fn a_file_that_could_shrink_or_is_vast_and_sparse_is_not_mapped() {
    let file = rustix::fs::memfd_create("unsealed", rustix::fs::MemfdFlags::ALLOW_SEALING).unwrap();
    rustix::fs::ftruncate(&file, 4096).unwrap();
    assert!(matches!(Mapping::open(file.as_fd(), Access::Read), Err(Error::Unsealed)));
    rustix::fs::ftruncate(&file, 1 << 45).unwrap();
    rustix::fs::fcntl_add_seals(&file, rustix::fs::SealFlags::SHRINK).unwrap();
    assert!(matches!(Mapping::open(file.as_fd(), Access::Read), Err(Error::TooLarge { .. })));
}

#[test]
fn fresh_pages_keep_the_contents_and_leave_peers_behind() {
    let mut options = RegionOptions::new(2 * MIB);
    options.peers = Access::ReadWrite;
    let region = Region::new(&options).unwrap();
    let peer = Mapping::open(region.file().as_fd(), Access::ReadWrite).unwrap();
    peer.write(MIB, b"before");
    region.move_to_fresh_pages().unwrap();
    peer.write(MIB, b"after!");
    let mut seen = [0; 6];
    region.mapping().read(MIB, &mut seen);
    assert_eq!(&seen, b"before");
}

#[test]
fn what_cannot_be_had_is_an_error_when_required_and_reported_when_preferred() {
    let mut options = RegionOptions::new(2 * MIB);
    (options.hugepages, options.numa, options.numa_node) = (Policy::Off, Policy::Prefer, 999);
    let backing = Region::new(&options).unwrap().backing();
    assert_eq!((backing.pages, backing.numa_node), (Pages::Ordinary, None));
    options.numa = Policy::Require;
    assert!(matches!(Region::new(&options), Err(Error::Numa { .. })));

    let mut options = RegionOptions::new(1 << 45);
    assert!(matches!(Region::new(&options), Err(Error::TooLarge { .. })));
    options.hugepages = Policy::Require;
    assert!(Region::new(&options).unwrap_err().to_string().contains("vm.nr_hugepages"));
}

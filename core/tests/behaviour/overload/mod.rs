//! Peers that flood, freeze and vanish, beside healthy ones. `tests/simulation` has the finer points.

mod calls;
mod memory;
#[cfg(feature = "tokio")]
mod on_tokio;
mod topics;
mod upgrades;

use sidelane::handle::Handle;
use sidelane::stats::{Stats, Worker};

use crate::harness::*;

pub fn tests() -> Vec<Test> {
    #[allow(unused_mut)]
    let mut all = [calls::tests(), memory::tests(), topics::tests(), upgrades::tests()].concat();
    #[cfg(feature = "tokio")]
    all.extend(on_tokio::tests());
    all
}

/// The default size. The guest has an eighth of it, and of each size that fills it.
fn scaled(net: &Net, bytes: usize) -> usize {
    if net.is_rdma() { bytes / 8 } else { bytes }
}

fn pool(net: &Net) -> String {
    format!("pool.size={} workers.pinning=off", scaled(net, 64 * MIB))
}

fn handle(settings: &str) -> Handle {
    Handle::spawn(&config(&format!("workers.pinning=off {settings}"))).unwrap()
}

fn counters(stats: &Stats) -> Worker {
    stats.snapshot().workers.remove(0)
}

#[track_caller]
fn becomes_whole(stats: &Stats) {
    eventually("the pool is whole", || counters(stats).pool_used_bytes == 0);
}

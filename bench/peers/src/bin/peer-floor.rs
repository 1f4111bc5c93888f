//! One side of the floor.

use anyhow::{Result, ensure};
use clap::Parser;
use sidelane_peers::floor::{Region, ring, slots};
use sidelane_peers::payload::Pattern;
use sidelane_peers::peer::{Options, pin};

#[derive(Parser)]
struct Floor {
    #[command(flatten)]
    peer: Options,
    /// Slots each way, a power of two
    #[arg(long, default_value_t = slots::Layout::SMALL.slots)]
    slots: usize,
    /// How many slots ahead the sender asks for cache lines. Round trips go one ahead at most
    #[arg(long, default_value_t = 0)]
    prefetch: u64,
    /// A stream's sender stores its count once for this many messages
    #[arg(long, default_value_t = 1)]
    batch: u64,
}

fn main() -> Result<()> {
    let Floor { peer, slots, prefetch, batch } = Floor::parse();
    pin(peer.core)?;
    let share = |len| {
        let path = peer.dir.join("floor");
        if !peer.server {
            return Region::open(&path);
        }
        let region = Region::new(len)?;
        region.publish(&path).map(|()| region)
    };
    let small = || Pattern::new(ring::MESSAGE, true);
    if peer.stream {
        ensure!(peer.size == ring::MESSAGE, "it streams only {} bytes", ring::MESSAGE);
        let layout = ring::Layout { slots: slots as u64, batch, prefetch };
        let region = share(layout.region_len())?;
        return peer.run_with(layout.link(&region, peer.server), small, region.pages);
    }
    let layout = slots::Layout { size: peer.size, slots, prefetches: prefetch > 0 };
    let region = share(layout.region_len())?;
    let link = layout.link(&region, peer.server);
    if peer.size == small().size {
        peer.run_with(link, small, region.pages)
    } else {
        peer.run(link, region.pages)
    }
}

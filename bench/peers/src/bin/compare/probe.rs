//! A quick reading of the 32 B floor, which tells how the two cores are placed just now.

use std::time::Instant;

use anyhow::Result;
use sidelane_peers::exchange::End;
use sidelane_peers::floor::Region;
use sidelane_peers::floor::slots::Layout;
use sidelane_peers::payload::Pattern;
use sidelane_peers::peer::pin;

use crate::placement::median;

/// The median of the batches is the reading, so that an interrupt does not spoil it.
const BATCHES: usize = 15;
const ROUND_TRIPS: u64 = 500;

pub struct Probe {
    cores: [usize; 2],
    region: Region,
}

impl Probe {
    pub fn new(cores: [usize; 2]) -> Result<Self> {
        Ok(Self { cores, region: Region::new(Layout::SMALL.region_len())? })
    }

    /// Nanoseconds for a round trip.
    pub fn read(&mut self) -> f64 {
        self.region.clear(Layout::SMALL.region_len());
        let end = |is_server: bool| {
            // The cores were tried at the start. Unpinned, the two threads still finish.
            let _ = pin(self.cores[usize::from(is_server)]);
            let pattern = || Pattern::new(Layout::SMALL.size, true);
            End::new(Layout::SMALL.link(&self.region, is_server), pattern, 1)
        };
        let client = || {
            let mut end = end(false);
            end.round_trips(ROUND_TRIPS);
            end.tally();
            let batch = |_| {
                let start = Instant::now();
                end.round_trips(ROUND_TRIPS);
                start.elapsed().as_nanos() as f64 / ROUND_TRIPS as f64
            };
            let reading = median((0..BATCHES).map(batch)).expect("there are batches");
            end.tally();
            reading
        };
        std::thread::scope(|scope| {
            scope.spawn(|| end(true).serve::<true>());
            scope.spawn(client).join().expect("the floor's payloads are right")
        })
    }
}

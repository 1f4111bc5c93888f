//! What two sides can try, and at which sizes.

use std::collections::BTreeSet;
use std::time::Duration;

use super::client::{Tried, Trouble};
use super::protocol::Side;
use crate::report::units;

/// Every size up to this is tried, which takes in what most devices inline, less any header.
const EVERY_SIZE_TO: usize = 256;
/// More than our headers add to a message in a packet.
const HEADERS: usize = 48;
/// The longest message that RDMA sends with no READ, one reader's share of iWARP's landing ring,
/// and the longest request.
const THRESHOLDS: [usize; 3] = [8 << 10, 128 << 10, 1 << 20];

pub(super) struct Plan<'a> {
    pub(super) client: &'a Side,
    pub(super) server: &'a Side,
}

impl Plan<'_> {
    fn sides(&self) -> [&Side; 2] {
        [self.client, self.server]
    }

    /// A pool may hold a message, its answer, and the two before them.
    pub(super) fn longest_operation(&self) -> usize {
        self.client.pool_free_bytes / 4
    }

    pub(super) fn longest_message(&self) -> usize {
        let longest = |side: &Side| side.connection.max_message.min(side.pool_free_bytes / 4);
        longest(self.client).min(longest(self.server))
    }

    /// Calls `attempt` with sizes on each side of every threshold, and says which they were.
    pub(super) fn at_each_size(
        &self,
        longest: usize,
        mut attempt: impl FnMut(usize) -> Tried,
    ) -> Tried<String> {
        let all = self.sizes();
        for size in all.range(..=longest) {
            attempt(*size).map_err(|trouble| Trouble::At(*size, Box::new(trouble)))?;
        }
        let (count, last) = (all.range(..=longest).count(), all.range(..=longest).next_back());
        let tried = format!("{count} sizes from 0 to {} bytes", last.unwrap_or(&0));
        Ok(match count < all.len() {
            true => format!("{tried}; the settings allow none above {}", units::size(longest)),
            false => tried,
        })
    }

    fn sizes(&self) -> BTreeSet<usize> {
        let devices = self.sides().into_iter().flat_map(|side| &side.connection.device);
        let per_request = devices.flat_map(|device| [Some(device.inline), device.path_mtu]);
        // The server's figures could be anything.
        let per_request = per_request.flatten().filter(|size| *size <= THRESHOLDS[0]);
        let thresholds = THRESHOLDS.into_iter().chain([self.client.connection.small_message]);
        (0..=EVERY_SIZE_TO)
            .chain(per_request.flat_map(|size| size.saturating_sub(HEADERS)..=size + 1))
            .chain(thresholds.flat_map(|size| size - 1..=size + 1))
            .collect()
    }

    pub(super) fn check_reads(&self) -> Tried {
        match self.client.connection.can_read {
            true => Ok(()),
            false => Err(Trouble::Lacking("the server has rdma.remote_reads = false".to_owned())),
        }
    }

    pub(super) fn check_atomics(&self) -> Tried {
        for (whose, side) in ["client", "server"].into_iter().zip(self.sides()) {
            if let Some(device) = side.connection.device.as_ref().filter(|it| !it.has_atomics) {
                let lack = format!("the {whose}'s {} has no atomic operations", device.name);
                return Err(Trouble::Lacking(lack));
            }
        }
        self.check_reads()
    }

    /// The longer of the two sides' times between heartbeats.
    pub(super) fn heartbeat(&self) -> Option<Duration> {
        let times = self.sides().map(|side| side.connection.heartbeat_ms);
        times.into_iter().max()?.map(Duration::from_millis)
    }
}

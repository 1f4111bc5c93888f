//! Sleeping on shared-memory links. Their arrivals need no poller: the endpoint watches their rings.

use std::sync::Arc;
use std::sync::atomic::{Ordering, fence};
use std::time::Duration;

use sidelane_mempool::Mapping;

use super::large_ring::LargeRing;
use super::{Import, Link};
use crate::Transport;
use crate::transport::{Links, Local};

/// Thousands of times longer than a store takes to leave a core.
const STORE_GRACE: Duration = Duration::from_millis(1);

pub(crate) struct Poller {
    /// The connection that ended the last sleep, and so is the likeliest to end the next.
    last_waker: usize,
    local: Arc<Local>,
}

impl Poller {
    pub(crate) fn new(local: Arc<Local>) -> Self {
        Self { last_waker: 0, local }
    }

    /// Gives a link the memory of a window. What that leaves unused is unmapped off the worker.
    pub(super) fn import(&self, link: Option<&mut Link>, import: Import) {
        let unused = if let Some(link) = link { link.import(import) } else { Some(import) };
        self.unmap(unused);
    }

    /// The same for a large ring of the peer's.
    pub(super) fn import_ring(&self, link: Option<&mut Link>, ring: Mapping, depth: u8) {
        self.unmap(if let Some(link) = link { link.import_ring(ring, depth) } else { Some(ring) });
    }

    /// The same for one of ours, if one could be made.
    pub(super) fn offer_ring(&self, link: Option<&mut Link>, ring: Option<LargeRing>) {
        match link {
            Some(link) => link.offer_ring(ring),
            None => self.unmap(ring),
        }
    }

    fn unmap(&self, unused: Option<impl Send + 'static>) {
        unused
            .into_iter()
            .for_each(|unused| self.local.courier.run(Box::new(move || drop(unused))));
    }
}

impl crate::transport::Poller for Poller {
    fn arm(&mut self, links: &mut impl Links) {
        self.local.may_sleep.store(true, Ordering::Relaxed);
        let mut was_spinning = false;
        links.each_unarmed(|link: &mut Link| was_spinning |= link.arm());
        fence(Ordering::SeqCst);
        if was_spinning {
            std::thread::sleep(STORE_GRACE);
        }
    }

    fn on_waking(&mut self, links: &mut impl Links) {
        links.get(self.last_waker).into_iter().for_each(Link::give_head_start);
    }

    fn on_ready(&mut self, links: &mut impl Links, token: u64) {
        if let Some(index) = Local::value_of(token, Transport::Shm) {
            links.wake(index);
            self.last_waker = index;
        }
    }
}

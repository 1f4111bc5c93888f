//! What a transport knows of the endpoint that it serves.

use std::os::fd::OwnedFd;
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::sync::{Arc, Mutex};

use sidelane_mempool::{PoolMemory, RegionOptions};

use super::{AnyLink, Knocks, LargeRings, Link, Pollers, Privacy};
use crate::config::Settings;
use crate::{CloseReason, ConnId, Policy, Transport};

/// Something that blocks or makes system calls, and so is not for a worker.
pub(crate) type Errand = Box<dyn FnOnce() + Send>;

/// What a transport's code on the control thread has to tell its code on a worker.
pub(crate) enum Update {
    /// Nothing more will come on the connection.
    Lost(CloseReason),
    Run(LinkErrand),
}

/// It gets the connection's link, unless that has yet to come or has gone.
type LinkErrand = Box<dyn FnOnce(&mut Pollers, &mut Option<AnyLink>) + Send>;

/// Carries work between a transport's code on a worker and on the control thread. Each direction
/// keeps its order.
pub(crate) trait Courier: Send + Sync {
    /// Has the control thread run it.
    fn run(&self, errand: Errand);

    /// Has the worker apply it, and then tend the connection.
    fn update(&self, conn: ConnId, update: Update);
}

/// This side of all of one endpoint's connections.
pub(crate) struct Local {
    /// Tells the endpoint from every other of the process.
    pub(crate) id: u64,
    pub(crate) settings: Arc<Settings>,
    pub(crate) pool: PoolMemory,
    pub(crate) privacy: Mutex<Privacy>,
    pub(crate) knocks: Knocks,
    pub(crate) large_rings: LargeRings,
    pub(crate) numa_node: Option<usize>,
    /// What the endpoint sleeps on. A transport adds its descriptors under its [tokens](Self::token).
    pub(crate) epoll: Arc<OwnedFd>,
    /// Whether the endpoint has ever slept, or is configured to.
    pub(crate) may_sleep: AtomicBool,
    /// Whether each poll is sure to be followed by another or by a flush, as a runtime's is.
    pub(crate) polls_on: AtomicBool,
    /// The time in milliseconds, which the control thread keeps up while any link needs ticks.
    pub(crate) now_ms: AtomicU64,
    pub(crate) courier: Box<dyn Courier>,
}

impl Local {
    /// The token of descriptors that only end a sleep: the doorbell, timers and the application's.
    pub(crate) const NO_TRANSPORT: u64 = u64::MAX;

    pub(crate) fn token(transport: Transport, value: usize) -> u64 {
        (transport as u64) << 32 | value as u64
    }

    /// The value in a token, if it is this transport's.
    pub(crate) fn value_of(token: u64, transport: Transport) -> Option<usize> {
        (token >> 32 == transport as u64).then_some(token as u32 as usize)
    }

    /// Has the worker run `errand`, and then tend the connection.
    pub(super) fn on_worker<L: Link>(
        &self,
        conn: ConnId,
        errand: impl FnOnce(&mut Pollers, Option<&mut L>) + Send + 'static,
    ) {
        self.courier
            .update(conn, Update::Run(Box::new(|pollers, slot| errand(pollers, L::of(slot)))));
    }

    /// Ordinary pages for one connection, on the pool's node wherever the control thread runs.
    pub(crate) fn region(&self, name: &'static str, len: usize) -> RegionOptions {
        let mut options = RegionOptions::new(len);
        (options.name, options.hugepages) = (name, Policy::Off);
        if let Some(node) = self.numa_node {
            (options.numa, options.numa_node) = (Policy::Prefer, node);
        }
        options
    }
}

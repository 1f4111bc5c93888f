//! Noticing a dead host while bytes are queued for it, when the kernel's keep-alive does not run.
//!
//! A link counts on its peer's keep-alive to tell a full window from a dead host. A stream's peer may
//! send none, so here the test is whether the kernel's own resends and probes go unanswered.

use std::os::fd::{AsFd, OwnedFd};
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use crate::Result;
use crate::base::{Watched, lock, millis, new_timer, set_timer};
use crate::transport::tcp::sys;

const LOOK_EVERY: Duration = Duration::from_millis(500);
/// Probes of a full window can be minutes apart, so the time alone would condemn a live host.
const UNANSWERED: u8 = 3;

pub(super) struct HostWatch {
    /// Something was written since the kernel last had nothing queued.
    is_on: AtomicBool,
    next_look: Mutex<Instant>,
    /// Wakes those who wait on the stream, just after the next look is due.
    timer: Watched<OwnedFd>,
    timeout: Duration,
}

impl HostWatch {
    /// `epoll` has an edge whenever it is time to call [`is_host_dead`](Self::is_host_dead).
    pub(super) fn new(epoll: &Arc<OwnedFd>, timeout: Duration) -> Result<Self> {
        let (timer, next_look) = (new_timer(epoll, 0)?, Instant::now().into());
        Ok(Self { is_on: false.into(), next_look, timer, timeout })
    }

    #[inline]
    pub(super) fn on_write(&self) {
        if !self.is_on.swap(true, SeqCst) {
            self.plan_look(&mut lock(&self.next_look));
        }
    }

    fn plan_look(&self, next_look: &mut Instant) {
        *next_look = Instant::now() + LOOK_EVERY;
        set_timer(&self.timer, LOOK_EVERY, Duration::ZERO);
    }

    /// Asks the kernel only when a look is due.
    pub(super) fn is_host_dead(&self, socket: impl AsFd) -> bool {
        let mut next_look = lock(&self.next_look);
        // Switched off before the look, so that a write which it misses switches it on again.
        if Instant::now() < *next_look || !self.is_on.swap(false, SeqCst) {
            return false;
        }
        let info = sys::tcp_info(socket.as_fd());
        let is_dead = info.tcpi_retransmits.max(info.tcpi_probes) >= UNANSWERED
            && u64::from(info.tcpi_last_ack_recv) >= millis(self.timeout);
        if !is_dead && (info.tcpi_unacked > 0 || info.tcpi_notsent_bytes > 0) {
            self.is_on.store(true, SeqCst);
            self.plan_look(&mut next_look);
        }
        is_dead
    }
}

//! What a worker writes as it goes. Each word has one writer, so counting is a plain addition.

use std::sync::atomic::{AtomicU64, Ordering};

use super::Traffic;
use super::calls::CallMeters;

#[derive(Default)]
pub(crate) struct Meter(AtomicU64);

impl Meter {
    #[inline(always)]
    pub(crate) fn get(&self) -> u64 {
        self.0.load(Ordering::Relaxed)
    }

    #[inline(always)]
    pub(crate) fn set(&self, value: u64) {
        self.0.store(value, Ordering::Relaxed);
    }

    #[inline(always)]
    pub(crate) fn add(&self, more: u64) {
        self.set(self.get().wrapping_add(more));
    }

    #[inline(always)]
    pub(crate) fn subtract(&self, less: u64) {
        self.set(self.get() - less);
    }

    #[inline(always)]
    pub(crate) fn raise_to(&self, value: u64) {
        if value > self.get() {
            self.set(value);
        }
    }
}

#[derive(Default)]
pub(crate) struct Volume {
    pub(crate) count: Meter,
    pub(crate) bytes: Meter,
}

impl Volume {
    #[inline(always)]
    pub(crate) fn add(&self, count: u64, bytes: usize) {
        self.count.add(count);
        self.bytes.add(bytes as u64);
    }
}

/// Times are by the CPU's counter.
#[derive(Default)]
#[repr(align(128))] // No other worker's words share its cache lines.
pub(crate) struct WorkerMeters {
    pub(crate) calls: CallMeters,
    pub(crate) busy: Meter,
    pub(crate) longest_turn: Meter,
    /// 0 while it sleeps.
    pub(crate) turn_began: Meter,
    pub(crate) sleeps: Meter,
    pub(crate) pool_refusals: Meter,
    pub(crate) updates_missed: Meter,
}

#[derive(Default)]
#[repr(C, align(128))] // As above, with what a message touches in the first line.
pub(crate) struct ConnMeters {
    pub(crate) sent: Volume,
    pub(crate) received: Volume,
    pub(crate) progress_at: Meter,
    pub(crate) open_calls: Meter,
    pub(crate) lent_bytes: Meter,
    pub(crate) queued: Meter,
    pub(crate) operations: Volume,
    pub(crate) refusals: Meter,
    /// These three are for a link that has no [`QueueProbe`](super::QueueProbe).
    pub(crate) credits: Meter,
    pub(crate) packets_out: Meter,
    pub(crate) packets_in: Meter,
}

impl ConnMeters {
    pub(super) fn traffic(&self) -> Traffic {
        Traffic {
            messages_sent: self.sent.count.get(),
            bytes_sent: self.sent.bytes.get(),
            messages_received: self.received.count.get(),
            bytes_received: self.received.bytes.get(),
            operations: self.operations.count.get(),
            operation_bytes: self.operations.bytes.get(),
            refusals: self.refusals.get(),
        }
    }
}

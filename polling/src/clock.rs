use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::{Duration, Instant};

/// The time as handlers and their timers see it, which a test can take over.
#[derive(Clone, Debug, Default)]
pub struct Clock(Option<Arc<Manual>>);

#[derive(Debug)]
struct Manual {
    start: Instant,
    elapsed_ns: AtomicU64,
}

impl Clock {
    /// The monotonic clock. This is the default.
    pub fn system() -> Self {
        Self(None)
    }

    /// A clock that stands still until it, or a clone, is [advanced](Self::advance).
    pub fn manual() -> Self {
        Self(Some(Arc::new(Manual { start: Instant::now(), elapsed_ns: AtomicU64::new(0) })))
    }

    /// The time now.
    pub fn now(&self) -> Instant {
        match &self.0 {
            None => Instant::now(),
            Some(clock) => {
                clock.start + Duration::from_nanos(clock.elapsed_ns.load(Ordering::Acquire))
            }
        }
    }

    /// Moves a manual clock on. It does nothing to the system's.
    pub fn advance(&self, by: Duration) {
        if let Some(clock) = &self.0 {
            clock.elapsed_ns.fetch_add(by.as_nanos() as u64, Ordering::Release);
        }
    }

    /// Whether this clock moves only by hand, so that no real sleep can wait for it.
    pub fn is_manual(&self) -> bool {
        self.0.is_some()
    }
}

//! What every other module builds on: errors, addresses, ids, timers and a little of epoll.

mod address;
mod bits;
mod call_error;
mod epoll;
mod error;
mod fallback;
mod ids;
mod peer;
pub(crate) mod prefetch;
mod rights;
mod tally;
pub(crate) mod timers;

use std::sync::{Mutex, MutexGuard, PoisonError};

pub use address::{Address, Transport};
pub(crate) use address::{Location, is_plain};
pub(crate) use call_error::{CAUSE_LABELS, LIBRARY_CODES};
pub use call_error::{CallError, Cause};
pub(crate) use epoll::{
    EDGES, WAIT_BATCH, Watched, new_epoll, new_eventfd, new_timer, set_timer, wait,
};
pub use error::{CloseReason, Ending, Error, Refused, Result};
pub use fallback::{Fallback, FallbackCause};
pub(crate) use ids::next_serial;
pub use ids::{CallId, ConnId, PerConnection, Responder, StreamEnd, SubscriptionId, TopicId};
pub use peer::{Certificate, Credentials, Peer};
pub use rights::Rights;
pub(crate) use tally::{Tally, Ticket};
pub(crate) use timers::{Standstill, millis};

/// The longest message or one-sided operation.
pub(crate) const MAX_MESSAGE: usize = 1 << 30;

/// No invariant here rests on a critical section's running to its end, so poison is ignored.
#[inline]
pub(crate) fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Has the compiler lay the branch that calls it out of the way.
#[cold]
#[inline(always)]
pub(crate) fn unlikely() {}

//! How Python's threads and event loops wait for a handle's futures.

mod engine;
mod operation;
mod seats;
mod sleeper;
mod wakeups;

pub use engine::Engine;
pub use operation::{MOST_COPIED_WITH_GIL, Operation, wait_for};
pub use wakeups::Wakeups;

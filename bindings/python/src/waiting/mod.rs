//! How Python's threads and event loops wait for a handle's futures.

mod engine;
mod operation;
mod seats;
mod sleeper;
mod wakeups;

pub use engine::Engine;
pub use operation::Operation;
pub use wakeups::Wakeups;

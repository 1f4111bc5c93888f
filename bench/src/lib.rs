//! Sidelane's benchmarks: a server, the workloads that run against it, and their reports. All of it
//! goes through `sidelane`'s public, safe API.

mod client;
mod clock;
mod payload;
mod protocol;
mod recorder;
mod report;
mod run;
mod server;

pub use clock::Clock;
pub use protocol::{Mode, Op, Workload};
pub use recorder::Recorder;
pub use report::{Percentiles, Placement, Report};
pub use run::{Failure, Length, run};
pub use server::Server;

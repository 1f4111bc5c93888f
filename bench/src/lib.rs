//! Sidelane's benchmarks, and the means of measuring your own handlers in the same way. All of it
//! goes through `sidelane`'s public, safe API.
//!
//! | To | Use |
//! | --- | --- |
//! | Run the standard workloads | [`run`] a [`Workload`] against a [`Server`] |
//! | Try every operation against one, and check every byte | [`check_up`] |
//! | Time anything | A [`Clock`], a [`Recorder`] on the measuring thread, and its [`Collector`] on another |
//! | Send at a fixed rate | An [`OpenLoop`] in your handler |
//! | Print the outcome | A [`Report`] |
//! | Keep it as files and plots | [`Results`] and an [`OutDir`] |
//! | Overlay kept results | A [`Comparison`] |

mod checkup;
mod client;
mod clock;
mod collector;
mod open_loop;
mod output;
mod payload;
mod protocol;
mod recorder;
mod report;
mod run;
mod schedule;
mod server;
mod timeline;
mod workload;

pub use checkup::{Checkup, check_up};
pub use clock::Clock;
pub use collector::Collector;
pub use open_loop::OpenLoop;
pub use output::{Comparison, FileError, OutDir, Results};
pub use recorder::Recorder;
pub use report::{Percentiles, Placement, Rate, Report};
pub use run::{Failure, Progress, run};
pub use server::Server;
pub use workload::{Length, Mode, Op, Workload};

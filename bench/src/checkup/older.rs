//! What can be tried with a server that knows only the benchmarks.

use std::ops::ControlFlow;

use sidelane::{Address, Config, Error};

use super::protocol::Side;
use super::report::{Status, Step};
use crate::{Failure, Length, Mode, Op, Workload};

pub(super) fn warning() -> Step {
    let detail = "the server is older than this check, so each operation is tried at few sizes, \
                  and the MTUs, bursts, transfers, revocation and heartbeats not at all";
    let remedy = Some("run this version's `sidelane bench serve`".to_owned());
    Step { remedy, ..Step::new(Status::Warning, "server", detail) }
}

pub(super) fn try_workloads(config: &Config, address: &Address, ours: &Side, op: Op) -> Step {
    let terms = &ours.connection;
    let longest = terms.max_message.min(ours.pool_free_bytes / 4);
    let mut sizes = vec![32, terms.small_message + 1, (1 << 20) + 1];
    sizes.retain(|size| *size <= longest);
    if op == Op::Atomic {
        sizes = vec![8];
    }
    for size in &sizes {
        let mut workload = Workload::new(Mode::Latency, op, *size);
        (workload.verify, workload.length) = (true, Length::Count(2));
        let fault = match crate::run(config, address, &workload, |_| ControlFlow::Continue(())) {
            Ok(report) => report.fault(),
            Err(Failure::Library(Error::Denied(lack))) => {
                return Step::new(Status::Skipped, op.name(), lack);
            }
            Err(failure) => Some(failure.to_string()),
        };
        if let Some(fault) = fault {
            return Step::new(Status::Error, op.name(), format!("at {size} bytes: {fault}"));
        }
    }
    Step::new(Status::Ok, op.name(), format!("{sizes:?} bytes"))
}

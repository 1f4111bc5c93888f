//! The limits on file size, address space, threads and data.

use std::io;
use std::sync::{Arc, RwLock};

use sidelane_mempool::Error;
use sidelane_mempool::host::{check_address_space, check_aligned_mapping, check_file_size};
use sidelane_polling::spawn;

use super::host::mib;
use super::{Findings, Severity};
use crate::Transport;
use crate::config::Settings;
use crate::runtime::placement::Placement;

/// `ordinary_pool` is the size of the largest pool that gets no reserved hugepages.
pub(super) fn examine(
    findings: &mut Findings,
    settings: &Settings,
    workers: &[Placement],
    ordinary_pool: usize,
) {
    let pools = || workers.iter().map(|worker| worker.settings.pool_size);
    // A ring's file and a stream's are whole pages, and longer than what they carry.
    let file_for = |len: usize| (len + 1).next_multiple_of(rustix::param::page_size());
    let files = [
        (Severity::Error, "a pool", "pool.size", pools().max().unwrap_or(settings.pool_size)),
        (Severity::Warning, "a connection", "connection.ring", file_for(settings.ring_for(0))),
        (
            Severity::Warning,
            "a stream",
            "stream.buffer",
            file_for(2 * settings.buffer_for(Transport::Shm)),
        ),
    ];
    for (severity, what, key, len) in files {
        report(findings, severity, "file size", (what, key), check_file_size(len));
    }
    let mapped = check_address_space(pools().sum());
    report(findings, Severity::Error, "mappings", ("the pools", "pool.size"), mapped);
    // The control thread is one more.
    if let Err(error) = try_threads(workers.len() + 1) {
        findings.add(Severity::Error, "threads", error, "raise that limit, or run fewer workers");
    }
    // After the threads, whose stacks the C library keeps, so that those count as they will.
    let aligned = check_aligned_mapping(ordinary_pool);
    report(findings, Severity::Error, "mappings", ("a pool", "pool.size"), aligned);
}

/// These limits count other processes' threads too, so only trying shows whether there is room.
fn try_threads(count: usize) -> io::Result<()> {
    let gate = Arc::new(RwLock::new(()));
    let closed = gate.write();
    let start = |gate: Arc<RwLock<()>>| spawn("sidelane-probe", move || drop(gate.read()));
    let threads: Vec<_> = (0..count).map(|_| start(gate.clone())).collect();
    drop(closed);
    threads.into_iter().try_for_each(|thread| thread.map(|thread| drop(thread.join())))
}

fn report(
    findings: &mut Findings,
    severity: Severity,
    subject: &'static str,
    (what, key): (&str, &str),
    checked: Result<(), Error>,
) {
    if let Err(Error::Limit { name, limit, needed, setting }) = checked {
        findings.add(
            severity,
            subject,
            format_args!(
                "{name} is {}, and with {what} the whole process needs a limit of {}",
                mib(limit),
                mib(needed)
            ),
            format_args!("raise {setting}, or lower {key}"),
        );
    }
}

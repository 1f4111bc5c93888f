//! The memory of a run's two processes together, beyond their pools.

use std::fs;
use std::process::Command;
use std::time::Duration;

use anyhow::{Context, Result};
use serde::{Deserialize, Serialize};
use serde_json::Value;

use crate::host::Host;
use crate::process::{Process, Scratch};
use crate::sidelane;
use crate::work::CONNECTIONS;

const SAMPLE_EVERY: Duration = Duration::from_millis(100);
const PATIENCE: Duration = Duration::from_secs(60);

/// Bytes, or why they could not be measured.
pub type Reading = Result<f64, String>;

#[derive(Serialize, Deserialize)]
pub struct Memory {
    pub many_connections: Reading,
    pub short_run: Reading,
    pub long_run: Reading,
}

pub fn measure(host: &Host) -> Memory {
    let reading = |arguments: &str| {
        let attempt = || {
            let scratch = Scratch::new()?;
            let mut command = sidelane::bench(host, &scratch, "latency");
            let mut run = Process::start(command.args(arguments.split(' ')), PATIENCE)?;
            peak_beyond_pools(host, &mut run, None)
        };
        attempt().map_err(|error| format!("{error:#}"))
    };
    Memory {
        // Messages of this size soon go all the way round every ring.
        many_connections: reading(&format!(
            "--connections={CONNECTIONS} --size=1KiB --duration=2s"
        )),
        short_run: reading("--duration=1s"),
        long_run: reading("--duration=10s"),
    }
}

/// Watches a run to its end. Its server is the one named, or else its child.
pub fn peak_beyond_pools(host: &Host, run: &mut Process, server: Option<u32>) -> Result<f64> {
    let (mut server, mut samples) = (server, Vec::new());
    while run.outcome()?.is_none() {
        server = server.or_else(|| child_of(run.id()));
        let both = || Some(bytes_of(run.id())? + bytes_of(server?)?);
        samples.extend(both());
        std::thread::sleep(SAMPLE_EVERY);
    }
    sidelane::figures(run)?;
    // The two processes are read in turn, so a page that one maps or unmaps in between may count
    // one and a half times. Such a sample does not repeat.
    let peak = samples.windows(2).map(|pair| pair[0].min(pair[1])).max();
    Ok(peak.context("the run was too short to watch")? as f64 - 2.0 * pool_size(host)?)
}

fn pool_size(host: &Host) -> Result<f64> {
    let mut doctor = Command::new(&host.sidelane);
    let (report, _) = Process::start(doctor.args(["doctor", "--json"]), PATIENCE)?.finish()?;
    let report: Value = serde_json::from_str(&report)?;
    report["config"]["pool"]["size"].as_f64().context("the doctor gave no pool size")
}

fn child_of(parent: u32) -> Option<u32> {
    let mut ids = fs::read_dir("/proc").ok()?.flatten();
    ids.find_map(|entry| {
        let id = entry.file_name().to_str()?.parse().ok()?;
        let status = fs::read_to_string(entry.path().join("status")).ok()?;
        (field(&status, "PPid:")? == u64::from(parent)).then_some(id)
    })
}

fn bytes_of(process: u32) -> Option<u64> {
    let read = |name| fs::read_to_string(format!("/proc/{process}/{name}")).ok();
    share(&read("smaps_rollup")?, &read("status")?)
}

/// A process's share of what it maps, and its page tables. `Pss` leaves reserved huge pages out.
fn share(maps: &str, status: &str) -> Option<u64> {
    let huge = field(maps, "Private_Hugetlb:")? + field(maps, "Shared_Hugetlb:")? / 2;
    Some((field(maps, "Pss:")? + huge + field(status, "VmPTE:")?) * 1024)
}

fn field(text: &str, name: &str) -> Option<u64> {
    text.lines().find_map(|line| line.strip_prefix(name)?.split_whitespace().next()?.parse().ok())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn shared_pages_count_half_and_page_tables_count() {
        let maps = "Rss: 900 kB\nPss_Anon: 1 kB\nPss:  500 kB\n\
                    Shared_Hugetlb: 4096 kB\nPrivate_Hugetlb: 2048 kB\n";
        assert_eq!(share(maps, "VmPTE:\t 12 kB\n"), Some((500 + 2048 + 2048 + 12) * 1024));
        assert_eq!(share("", "State: Z"), None);
    }
}

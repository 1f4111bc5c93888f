//! The machine, its two cores, and the programs that run on them.

use std::fs;
use std::path::PathBuf;

use anyhow::{Context, Result, ensure};
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use rustix::thread::{CpuSet, sched_getaffinity};
use sidelane_peers::peer::pin;

use crate::options::Options;

pub struct Host {
    /// The client's, then the server's.
    pub cores: [usize; 2],
    pub sidelane: PathBuf,
    /// Where this program and the peers' programs are.
    pub programs: PathBuf,
}

impl Host {
    pub fn new(options: &Options) -> Result<Self> {
        // A connection takes several descriptors, and children inherit the limit.
        let maximum = getrlimit(Resource::Nofile).maximum;
        setrlimit(Resource::Nofile, Rlimit { current: maximum, maximum })?;
        let cores = options.cores.map_or_else(pick_cores, Ok)?;
        let trial = std::thread::spawn(move || cores.into_iter().try_for_each(pin));
        trial.join().expect("pinning does not panic")?;
        let programs = std::env::current_exe()?.with_file_name("");
        Ok(Self { cores, sidelane: options.sidelane.clone(), programs })
    }

    pub fn describe(&self) -> String {
        let cpus = fs::read_to_string("/proc/cpuinfo").unwrap_or_default();
        let model = cpus.lines().find_map(|line| line.strip_prefix("model name")?.split_once(':'));
        let model = model.map_or(std::env::consts::ARCH, |(_, model)| model.trim());
        let kind = if cpus.contains(" hypervisor") { "virtual cores" } else { "cores" };
        let kernel = fs::read_to_string("/proc/sys/kernel/osrelease").unwrap_or_default();
        let [client, server] = self.cores;
        format!("{model}, {kind} {client} and {server}, Linux {}", kernel.trim())
    }
}

fn pick_cores() -> Result<[usize; 2]> {
    let allowed = sched_getaffinity(None)?;
    let mut cores: Vec<_> = (0..CpuSet::MAX_CPU).filter(|&core| allowed.is_set(core)).collect();
    ensure!(cores.len() >= 2, "the comparison needs two cores");
    let siblings = |core: usize| {
        fs::read(format!("/sys/devices/system/cpu/cpu{core}/topology/thread_siblings_list")).ok()
    };
    let server = cores.pop().expect("there are two");
    let is_apart = |core: &usize| siblings(*core).is_none_or(|own| Some(own) != siblings(server));
    let client = cores.into_iter().rfind(is_apart);
    Ok([client.context("the cores are all one physical core; name two with --cores")?, server])
}

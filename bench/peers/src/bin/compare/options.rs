//! The command line.

use std::path::PathBuf;

use clap::builder::RangedU64ValueParser;
use clap::{Parser, ValueEnum};
use serde::{Deserialize, Serialize};

use crate::contestant::Contestant;
use crate::work::Group;

#[derive(Clone, Copy, Default, PartialEq, ValueEnum, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Transport {
    /// Shared memory, against the floor, Aeron, UCX, iceoryx2 and TCP
    #[default]
    Shm,
    /// Loopback TCP and TLS, against bare sockets, UCX, OMQ and ZeroMQ
    Tcp,
    /// Verbs, against perftest, on the device that SIDELANE_TEST_IP names
    Rdma,
}

/// Measures Sidelane beside its peers, and prints one table
#[derive(Parser)]
pub struct Options {
    #[arg(default_value = "shm")]
    pub transport: Transport,
    /// Only this work
    #[arg(long, value_delimiter = ',')]
    pub work: Vec<Group>,
    /// Only these contestants
    #[arg(long, value_delimiter = ',')]
    pub with: Vec<Contestant>,
    /// The sizes of the sweep
    #[arg(long, value_delimiter = ',', value_parser = parse_size)]
    #[arg(default_value = "8,32,64,128,256,1K,4K,16K,64K,256K,1M,4M,16M")]
    pub sizes: Vec<usize>,
    /// The client's core, then the server's [default: the last two that share no physical core]
    #[arg(long, value_name = "A,B", value_parser = parse_cores)]
    pub cores: Option<[usize; 2]>,
    /// Stop the rounds after this long [default: 420, 300 for tcp, or none with --rounds]
    #[arg(long, value_name = "SECONDS", value_parser = positive())]
    pub time: Option<u64>,
    /// Stop after this many rounds of each [default: none, and 15 for rdma]
    #[arg(long, value_name = "N", value_parser = positive())]
    pub rounds: Option<u64>,
    /// The length of a closed-loop round, after a warm-up [default: 50, and 100 for tcp]
    #[arg(long, value_name = "MS", value_parser = positive(), hide_default_value = true)]
    #[arg(default_value = "50", default_value_if("transport", "tcp", "100"))]
    pub round_ms: u64,
    /// Run a contestant with these arguments in place of its settings. Repeat it to compare them
    #[arg(long = "try", value_name = "CONTESTANT=ARGUMENTS", value_parser = parse_pair)]
    pub settings: Vec<(Contestant, String)>,
    /// Where the table, the plot and the raw rounds go
    #[arg(long, value_name = "DIR")]
    pub out: PathBuf,
    /// Plot the placement nearest this floor [default: the middle of three, else the commonest]
    #[arg(long, value_name = "NS")]
    pub plot_floor: Option<f64>,
    /// Measure nothing, and report the raw rounds in this shm.json or tcp.json
    #[arg(long, value_name = "FILE")]
    pub from: Option<PathBuf>,
    /// The `sidelane` program
    #[arg(long, value_name = "PATH")]
    pub sidelane: PathBuf,
    /// The `ucx_perftest` program
    #[arg(long, value_name = "PATH", default_value = "ucx_perftest")]
    pub ucx: PathBuf,
    /// Why a contestant could not be built
    #[arg(long, value_parser = parse_pair, hide = true)]
    pub missing: Vec<(Contestant, String)>,
}

impl Options {
    pub fn includes(&self, group: Group) -> bool {
        self.work.is_empty() || self.work.contains(&group)
    }

    pub fn enters(&self, contestant: Contestant) -> bool {
        self.with.is_empty() || self.with.contains(&contestant)
    }

    /// What `--try` gives for a contestant, or else its own settings.
    pub fn settings_of(&self, contestant: Contestant, own: Vec<String>) -> Vec<String> {
        let given = self.settings.iter().filter(|(named, _)| *named == contestant);
        let given: Vec<_> = given.map(|(_, arguments)| arguments.clone()).collect();
        if given.is_empty() { own } else { given }
    }
}

fn positive() -> RangedU64ValueParser {
    RangedU64ValueParser::new().range(1..=1_000_000)
}

fn parse_size(text: &str) -> Result<usize, &'static str> {
    let text = text.trim_end_matches(['i', 'B']);
    let (digits, unit) = match (text.strip_suffix('K'), text.strip_suffix('M')) {
        (Some(digits), _) => (digits, 1 << 10),
        (_, Some(digits)) => (digits, 1 << 20),
        _ => (text, 1),
    };
    let size = digits.parse::<usize>().ok().and_then(|number| number.checked_mul(unit));
    size.filter(|size| (8..=16 << 20).contains(size)).ok_or("write a size from 8 to 16M")
}

fn parse_cores(text: &str) -> Result<[usize; 2], &'static str> {
    let parse = |(client, server): (&str, &str)| Some([client.parse().ok()?, server.parse().ok()?]);
    let cores = text.split_once(',').and_then(parse);
    cores.filter(|[client, server]| client != server).ok_or("name two cores, such as 2,3")
}

fn parse_pair(text: &str) -> Result<(Contestant, String), String> {
    let (name, rest) = text.split_once('=').ok_or("write a contestant, then =")?;
    Ok((Contestant::from_str(name, true)?, rest.to_owned()))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn sizes_take_binary_units_within_the_sweeps_range() {
        assert_eq!(["8", "4K", "16MiB"].map(parse_size), [Ok(8), Ok(4096), Ok(16 << 20)]);
        assert!(["", "7", "17M", "K", "1G"].iter().all(|text| parse_size(text).is_err()));
    }
}

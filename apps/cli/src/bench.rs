//! `sidelane bench latency`, `rate` and `bandwidth`.

use std::ops::ControlFlow;
use std::time::Duration;

use clap::Args;
use clap::builder::{PossibleValuesParser, TypedValueParser};
use sidelane::polling::{Topology, allowed_cores, check_core, parse_core_list};
use sidelane::{Address, Config, Policy};
use sidelane_bench::{Length, Mode, Op, Workload};

use crate::WorkerOptions;
use crate::failure::{Failure, log, print};
use crate::serve::ChildServer;
use crate::values::{parse_rate, parse_size};

const DEFAULT_DURATION: Duration = Duration::from_secs(2);

#[derive(Args)]
pub struct Options {
    /// The address of a `bench serve` [default: a server process of its own, over shared memory]
    #[arg(long, value_name = "ADDR")]
    connect: Option<Address>,
    /// The operation to time
    #[arg(long, default_value = "send", value_parser = op_parser())]
    op: Op,
    /// The bytes in each, such as 32 or 4KiB [default: 32, and 1MiB for bandwidth]
    #[arg(long, value_parser = parse_size, allow_hyphen_values = true)]
    size: Option<usize>,
    /// How many to time
    #[arg(long, value_name = "N", value_parser = parse_count, allow_hyphen_values = true)]
    count: Option<u64>,
    /// How long to run, such as 5s [default: 2s]
    #[arg(long, conflicts_with = "count", value_parser = parse_length, allow_hyphen_values = true)]
    duration: Option<Duration>,
    /// Send on a schedule, such as 1000 or 1M, and time each from when it was due [default: as fast as it goes]
    #[arg(long, value_name = "PER_SECOND", value_parser = parse_rate, allow_hyphen_values = true)]
    rate: Option<f64>,
    /// The connections that the traffic goes round
    #[arg(long, value_name = "N", default_value = "1", value_parser = parse_count, allow_hyphen_values = true)]
    connections: u64,
    /// Further connections, which stay silent
    #[arg(long, value_name = "N", default_value = "0", value_parser = parse_number, allow_hyphen_values = true)]
    idle_connections: u64,
    /// The most that are unfinished at once [default: 1 for latency without --rate]
    #[arg(long, value_name = "N", value_parser = parse_count, allow_hyphen_values = true)]
    in_flight: Option<u64>,
    /// The client's core, then that of the server it starts [default: picked]
    #[arg(long, value_name = "A[,B]", value_parser = parse_cores, allow_hyphen_values = true)]
    cores: Option<Cores>,
    /// Write and check every byte, not only the ends of payloads over 256 bytes
    #[arg(long)]
    verify: bool,
    /// Print one JSON object
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    worker: WorkerOptions,
}

#[derive(Clone)]
struct Cores(Vec<usize>);

fn op_parser() -> impl TypedValueParser<Value = Op> {
    let named = |name: String| Op::ALL.into_iter().find(|op| op.name() == name).ok_or("unknown");
    PossibleValuesParser::new(Op::ALL.map(Op::name)).try_map(named)
}

fn parse_number(text: &str) -> Result<u64, &'static str> {
    text.trim().replace('_', "").parse().map_err(|_| "write a whole number")
}

fn parse_count(text: &str) -> Result<u64, &'static str> {
    text.replace('_', "")
        .parse()
        .ok()
        .filter(|count| *count > 0)
        .ok_or("write a whole number of at least 1")
}

fn parse_length(text: &str) -> Result<Duration, String> {
    let time = sidelane::parse_duration(text).map_err(|error| error.to_string())?;
    if time.is_zero() { Err("write a time above zero, such as 5s".to_owned()) } else { Ok(time) }
}

fn parse_cores(text: &str) -> Result<Cores, String> {
    let cores = parse_core_list(text).map_err(|error| error.to_string())?;
    if cores.len() <= 2 {
        Ok(Cores(cores))
    } else {
        Err("name one core or two, such as 2,3".to_owned())
    }
}

pub fn run(options: &Options, mode: Mode, default_size: usize) -> Result<(), Failure> {
    let config = options.worker.load()?;
    let mut workload = Workload::new(mode, options.op, options.size.unwrap_or(default_size));
    workload.verify = options.verify;
    if options.size.is_some_and(|size| size != workload.size) {
        log("an atomic operation is always of 8 bytes, so --size has no effect");
    }
    if options.connect.is_some() && options.cores.as_ref().is_some_and(|cores| cores.0.len() > 1) {
        log(
            "the second of --cores is for a server that this starts, so --connect leaves it unused",
        );
    }
    workload.rate = options.rate;
    workload.connections = options.connections as usize;
    workload.idle_connections = options.idle_connections as usize;
    workload.in_flight = options.in_flight.map(|most| most as usize);
    workload.length = options
        .count
        .map_or(Length::Time(options.duration.unwrap_or(DEFAULT_DURATION)), Length::Count);
    let [client_core, server_core] = choose_cores(options, &config)?;
    let config = options.worker.apply(&config, Some(client_core)).build()?;
    workload.check(&config)?;

    let server;
    let address = match &options.connect {
        Some(address) => address,
        None => {
            server = ChildServer::start(server_core, &options.worker)?;
            &server.address
        }
    };
    let report = sidelane_bench::run(&config, address, &workload, |_| ControlFlow::Continue(()))?;
    report.warnings.iter().for_each(|warning| log(format_args!("client: {warning}")));
    if options.json {
        print(format_args!(
            "{}\n",
            serde_json::to_string(&report).map_err(|error| Failure::Run(error.to_string()))?
        ))?;
    } else {
        print(&report)?;
    }
    report.fault().map_or(Ok(()), |fault| Err(Failure::Run(fault)))
}

/// The client's core and the server's: from `--cores`, else from the configuration, else picked.
fn choose_cores(options: &Options, config: &Config) -> Result<[usize; 2], Failure> {
    let (named, place) = match (&options.cores, &options.worker.config) {
        (Some(Cores(cores)), _) => (&cores[..], "--cores".to_owned()),
        (None, path) => (
            config.cores(),
            format!("{}: workers.cores", path.clone().unwrap_or_default().display()),
        ),
    };
    let (allowed, topology) = (allowed_cores(), Topology::detect());
    if config.pinning() == Policy::Require {
        let check = |core: &usize| {
            check_core(*core, &allowed).map_err(|cause| Failure::Usage(format!("{place}: {cause}")))
        };
        named.iter().take(2).try_for_each(check)?;
    }
    let other_than = |taken: &[usize]| {
        let apart = topology.pick(1, None, taken).ok().map(|picked| picked[0]);
        apart
            .or_else(|| allowed.iter().copied().find(|core| !taken.contains(core)))
            .unwrap_or(allowed[0])
    };
    Ok(match *named {
        [client, server, ..] => [client, server],
        [client] => [client, other_than(&[client])],
        // The server gets the first choice, as a `bench serve` of its own would take it.
        [] => [other_than(&[other_than(&[])]), other_than(&[])],
    })
}

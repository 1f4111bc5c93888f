//! `sidelane bench latency`, `rate` and `bandwidth`.

use std::collections::BTreeSet;
use std::path::PathBuf;
use std::time::Duration;

use clap::Args;
use sidelane::{Address, Config, Policy};
use sidelane_bench::{Length, Mode, Op, OutDir, Progress, Report, Results, Workload};

use crate::WorkerOptions;
use crate::cores::{self, Cores, parse_cores};
use crate::failure::{Failure, announce_page, log, print};
use crate::serve::ChildServer;
use crate::sweep::{MAX_RUNS, Sweep};
use crate::values::{op_parser, parse_count, parse_length, parse_number, parse_rates, parse_sizes};
use crate::watch::Watch;

#[derive(Args)]
pub struct Options {
    /// The address of a `bench serve` [default: a server process of its own, over shared memory]
    #[arg(long, value_name = "ADDR")]
    connect: Option<Address>,
    /// The operation to time
    #[arg(long, default_value = "send", value_parser = op_parser())]
    op: Op,
    /// The bytes in each, such as 32 or 4KiB. 8,64 or 8..1MiB makes a sweep [default: 32, and 1MiB for bandwidth]
    #[arg(long, value_parser = parse_sizes, allow_hyphen_values = true)]
    size: Option<Sweep>,
    /// How many to time
    #[arg(long, value_name = "N", value_parser = parse_count, allow_hyphen_values = true)]
    count: Option<u64>,
    /// How long to run, such as 5s [default: 2s]
    #[arg(long, conflicts_with = "count", value_parser = parse_length, allow_hyphen_values = true)]
    duration: Option<Duration>,
    /// Send on a schedule, such as 1000 or 1M, and time each from when it was due. 1k,5k or 1k..1Mx10 makes a sweep [default: as fast as it goes]
    #[arg(long, value_name = "PER_SECOND", value_parser = parse_rates, allow_hyphen_values = true)]
    rate: Option<Sweep>,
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
    /// Keep the results in this directory, with histograms, plots and a page
    #[arg(long, value_name = "DIR")]
    out: Option<PathBuf>,
    #[command(flatten)]
    worker: WorkerOptions,
}

impl Options {
    /// Every rate at every size.
    fn workloads(&self, mode: Mode, default_size: usize) -> Result<Vec<Workload>, Failure> {
        let sizes = self.size.clone().map_or(vec![default_size as f64], |sizes| sizes.0);
        let rates = self
            .rate
            .as_ref()
            .map_or(vec![None], |rates| rates.0.iter().copied().map(Some).collect());
        let runs = sizes.len() * rates.len();
        if runs > MAX_RUNS {
            return Err(Failure::Usage(format!(
                "--size and --rate make {runs} runs together, and a sweep has at most {MAX_RUNS}"
            )));
        }
        if self.op == Op::Atomic && sizes.len() > 1 {
            return Err(Failure::usage(
                "--size: an atomic operation is always of 8 bytes, so there is nothing to sweep",
            ));
        } else if self.op == Op::Atomic && self.size.is_some() && sizes != [8.0] {
            log("an atomic operation is always of 8 bytes, so --size has no effect");
        }
        let workload = |size: f64, rate| {
            let mut workload = Workload::new(mode, self.op, size as usize);
            let length = self.count.map(Length::Count).or(self.duration.map(Length::Time));
            workload.length = length.unwrap_or(workload.length);
            (workload.rate, workload.verify) = (rate, self.verify);
            workload.connections = self.connections as usize;
            workload.idle_connections = self.idle_connections as usize;
            workload.in_flight = self.in_flight.map(|most| most as usize);
            workload.keeps_timeline = self.out.is_some();
            workload
        };
        Ok(sizes.iter().flat_map(|size| rates.iter().map(|rate| workload(*size, *rate))).collect())
    }
}

pub fn run(options: &Options, mode: Mode, default_size: usize) -> Result<(), Failure> {
    let config = options.worker.source.load()?;
    let workloads = options.workloads(mode, default_size)?;
    if options.connect.is_some() && options.cores.as_ref().is_some_and(|cores| cores.0.len() > 1) {
        log(
            "the second of --cores is for a server that this starts, so --connect leaves it unused",
        );
    }
    let cores @ [client_core, server_core] =
        cores::choose(options.cores.as_ref(), &options.worker, &config)?;
    let config = options.worker.apply(&config, Some(client_core)).build()?;
    workloads.iter().try_for_each(|workload| workload.check(&config))?;
    let out = options.out.as_ref().map(OutDir::prepare).transpose().map_err(Failure::usage)?;

    let watch = Watch::start(workloads.len())?;
    let server;
    let address = match &options.connect {
        Some(address) => address,
        None => {
            server = ChildServer::start(server_core, &options.worker)?;
            &server.address
        }
    };
    // A worker that is not pinned would inherit the narrower choice.
    if config.pinning() != Policy::Off {
        cores::keep_off(&cores);
    }
    let mut reports = Vec::new();
    let measured = measure(&config, address, &workloads, &watch, &mut reports);
    watch.clear();

    // Whatever ended a sweep, the runs before it are kept.
    if !reports.is_empty() {
        let mut results = Results::new(&config, reports);
        results.planned_runs = workloads.len();
        deliver(&results, options.json, out)?;
        return measured.and_then(|()| judge(&results));
    }
    measured
}

fn measure(
    config: &Config,
    address: &Address,
    workloads: &[Workload],
    watch: &Watch,
    reports: &mut Vec<Report>,
) -> Result<(), Failure> {
    for (at, workload) in workloads.iter().enumerate() {
        let show = |progress| watch.show(at, workload, progress);
        let outcome = if watch.is_interrupted() {
            Err(sidelane_bench::Failure::Interrupted)
        } else {
            // A short run is over before it is first watched.
            let _ = show(Progress::default());
            sidelane_bench::run(config, address, workload, show)
        };
        match outcome {
            Err(sidelane_bench::Failure::Interrupted) if at > 0 => {
                return Err(Failure::Run("the sweep was interrupted".to_owned()));
            }
            outcome => reports.push(outcome?),
        }
    }
    Ok(())
}

/// Prints the results and writes their files. A failure of one does not prevent the other.
fn deliver(results: &Results, as_json: bool, out: Option<OutDir>) -> Result<(), Failure> {
    let warnings: BTreeSet<_> = results.runs.iter().flat_map(|run| &run.warnings).collect();
    warnings.iter().for_each(|warning| log(format_args!("client: {warning}")));
    let printed = print(if as_json { results.to_json() + "\n" } else { results.to_string() });
    out.map_or(Ok(()), |out| announce_page(out.write(results))).and(printed)
}

fn judge(results: &Results) -> Result<(), Failure> {
    let faults: Vec<String> = results.runs.iter().filter_map(Report::fault).collect();
    match (faults.first(), results.planned_runs) {
        (None, _) => Ok(()),
        (Some(fault), 1) => Err(Failure::Run(fault.clone())),
        (Some(fault), runs) => Err(Failure::Run(format!(
            "{} of {runs} runs failed; in the first, {fault}",
            faults.len()
        ))),
    }
}

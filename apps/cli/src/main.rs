//! The `sidelane` command.

mod bench;
mod cores;
mod doctor;
mod failure;
mod report;
mod serve;
mod sweep;
mod values;
mod watch;

use std::path::PathBuf;
use std::process::ExitCode;

use clap::{Args, Parser, Subcommand, ValueEnum};
use failure::Failure;
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use sidelane::{Config, ConfigBuilder, Idle};
use sidelane_bench::Mode;

/// Kernel-bypass, zero-copy messaging over RDMA and shared memory.
#[derive(Parser)]
#[command(name = "sidelane", version)]
struct Cli {
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    /// Measure latency, message rate or bandwidth
    #[command(subcommand)]
    Bench(Bench),
    /// Check a configuration against this host, and print the effective settings
    Doctor(doctor::Options),
}

#[derive(Subcommand)]
enum Bench {
    /// Serve any number of runs until stopped
    Serve(serve::Options),
    /// Time round trips
    Latency(bench::Options),
    /// Stream small payloads one way
    Rate(bench::Options),
    /// Stream large payloads one way
    Bandwidth(bench::Options),
    /// Overlay kept results in one table and one page
    Report(report::Options),
}

/// The options that shape a worker.
#[derive(Args)]
struct WorkerOptions {
    /// What a worker does with no work [default: the configuration's, else spin]
    #[arg(long, value_enum, ignore_case = true)]
    idle: Option<IdleMode>,
    /// A TOML configuration file
    #[arg(long, value_name = "FILE")]
    config: Option<PathBuf>,
}

#[derive(Clone, Copy, ValueEnum)]
enum IdleMode {
    Spin,
    Adaptive,
    Sleep,
}

impl WorkerOptions {
    fn load(&self) -> sidelane::Result<Config> {
        self.config.as_ref().map_or_else(|| Ok(Config::default()), Config::load)
    }

    /// The configuration with these options on top, and with one worker if a core is given.
    fn apply(&self, config: &Config, core: Option<usize>) -> ConfigBuilder {
        let builder = core
            .map_or(config.to_builder(), |core| config.to_builder().clear_workers().cores(&[core]));
        match self.idle {
            Some(IdleMode::Spin) => builder.idle(Idle::Spin),
            Some(IdleMode::Adaptive) => builder.idle(Idle::Adaptive),
            Some(IdleMode::Sleep) => builder.idle(Idle::Sleep),
            None => builder,
        }
    }
}

/// A connection takes several descriptors, and the usual soft limit is only 1,024.
fn raise_descriptor_limit() {
    let limit = getrlimit(Resource::Nofile);
    // If this fails and the limit is reached, that error names it.
    let _ = setrlimit(Resource::Nofile, Rlimit { current: limit.maximum, ..limit });
}

fn run() -> Result<(), Failure> {
    let command = Cli::try_parse()?.command;
    // The doctor reports the limit that a service would get.
    if matches!(command, Command::Bench(_)) {
        raise_descriptor_limit();
    }
    match command {
        Command::Doctor(options) => doctor::run(&options),
        Command::Bench(Bench::Serve(options)) => serve::run(&options),
        Command::Bench(Bench::Report(options)) => report::run(&options),
        Command::Bench(Bench::Latency(options)) => bench::run(&options, Mode::Latency, 32),
        Command::Bench(Bench::Rate(options)) => bench::run(&options, Mode::Stream, 32),
        Command::Bench(Bench::Bandwidth(options)) => bench::run(&options, Mode::Stream, 1 << 20),
    }
}

fn main() -> ExitCode {
    run().map_or_else(Failure::report, |()| ExitCode::SUCCESS)
}

//! The `sidelane` command.

mod bench;
mod cores;
mod doctor;
mod examples;
mod failure;
mod manual;
mod ninep;
mod report;
mod run;
mod serve;
mod sigpipe;
mod stat;
mod stream;
mod sweep;
mod values;
mod watch;

use std::path::PathBuf;
use std::process::ExitCode;

use clap::{Args, CommandFactory, Parser, Subcommand, ValueEnum};
use failure::{Failure, print};
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use sidelane::{Config, ConfigBuilder, Idle};
use sidelane_bench::Mode;
use signal_hook::consts::SIGXFSZ;
use tracing_subscriber::filter::{LevelFilter, Targets};
use tracing_subscriber::prelude::*;

/// Kernel-bypass, zero-copy messaging over RDMA and shared memory, and TCP everywhere else.
#[derive(Parser)]
#[command(name = "sidelane", version, after_help = examples::ALL)]
struct Cli {
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    /// Measure latency, message rate or bandwidth
    #[command(subcommand, after_help = examples::BENCH)]
    Bench(Bench),
    /// Check a configuration against this host or a connection to another, and print the effective settings
    #[command(after_help = examples::DOCTOR)]
    Doctor(doctor::Options),
    /// Show the workers and connections of a live process
    #[command(after_help = examples::STAT)]
    Stat(stat::Options),
    /// Test a byte stream, as rdma-core's rstream does, and against it
    #[command(after_help = examples::STREAM)]
    Stream(stream::Options),
    /// Run a program with its TCP connections carried over shared memory or RDMA
    #[command(after_help = examples::RUN)]
    Run(run::Options),
    /// Serve a directory over 9P, or copy files to and from such a server
    #[command(name = "9p", subcommand, after_help = examples::NINEP)]
    Ninep(ninep::Command),
    /// Write the manual pages
    #[command(after_help = examples::MAN)]
    Man {
        /// The directory to write them to
        directory: PathBuf,
    },
    /// Print a shell's completion script
    #[command(after_help = examples::COMPLETIONS)]
    Completions {
        /// The shell
        #[arg(ignore_case = true)]
        shell: clap_complete::Shell,
    },
}

#[derive(Subcommand)]
enum Bench {
    /// Serve any number of runs until stopped
    #[command(after_help = examples::SERVE)]
    Serve(serve::Options),
    /// Time round trips
    #[command(after_help = examples::LATENCY)]
    Latency(bench::Options),
    /// Stream small payloads one way
    #[command(after_help = examples::RATE)]
    Rate(bench::Options),
    /// Stream large payloads one way
    #[command(after_help = examples::BANDWIDTH)]
    Bandwidth(bench::Options),
    /// Overlay kept results in one table and one page
    #[command(after_help = examples::REPORT)]
    Report(report::Options),
}

/// The options that shape a worker.
#[derive(Args)]
struct WorkerOptions {
    /// What a worker does with no work [default: the configuration's, else spin]
    #[arg(long, value_enum, ignore_case = true)]
    idle: Option<IdleMode>,
    #[command(flatten)]
    source: ConfigSource,
}

/// Where the settings are. `SIDELANE_*` variables override them.
#[derive(Args)]
struct ConfigSource {
    /// A TOML configuration file [default: an empty one]
    #[arg(long, value_name = "FILE")]
    config: Option<PathBuf>,
    /// The table of that file that has the settings [default: its top]
    #[arg(long, value_name = "NAME", requires = "config")]
    table: Option<String>,
}

impl ConfigSource {
    fn load(&self) -> sidelane::Result<Config> {
        let table = self.table.as_deref().unwrap_or_default();
        self.config.as_ref().map_or_else(Config::from_env, |path| Config::load_table(path, table))
    }
}

#[derive(Clone, Copy, ValueEnum)]
enum IdleMode {
    Spin,
    Adaptive,
    Sleep,
}

impl WorkerOptions {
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

/// Starts a thread that lasts as long as the command.
fn in_background(task: impl FnOnce() + Send + 'static) -> Result<(), Failure> {
    let thread = sidelane::polling::spawn("sidelane-cli", task);
    thread.map(drop).map_err(|cause| Failure::Run(cause.to_string()))
}

/// Prints what the host does to a running command, such as removing its socket or unpinning it.
fn log_host_warnings() {
    // Colour would be on, even in a file, whenever another crate of the build enables it.
    let lines = tracing_subscriber::fmt::layer().without_time().with_target(false).with_ansi(false);
    let host = Targets::new().with_targets(
        ["sidelane::host", "sidelane::tls"].map(|target| (target, LevelFilter::WARN)),
    );
    tracing_subscriber::registry().with(lines.with_writer(std::io::stderr)).with(host).init();
}

fn run() -> Result<(), Failure> {
    let command = Cli::try_parse()?.command;
    log_host_warnings();
    // The doctor reports the limit that a service would get.
    if matches!(command, Command::Bench(_)) {
        raise_descriptor_limit();
    }
    // With this caught, a write beyond `ulimit -f` is an error. A program that is run must inherit
    // the signal as it was.
    if !matches!(command, Command::Run(_)) {
        signal_hook::flag::register(SIGXFSZ, Default::default()).map_err(Failure::signals)?;
    }
    match command {
        Command::Doctor(options) => doctor::run(&options),
        Command::Stat(options) => stat::run(&options),
        Command::Stream(options) => stream::run(&options),
        Command::Run(options) => run::run(&options),
        Command::Ninep(command) => ninep::run(&command),
        Command::Man { directory } => manual::write(Cli::command(), &directory),
        Command::Completions { shell } => {
            let mut script = Vec::new();
            clap_complete::generate(shell, &mut Cli::command(), "sidelane", &mut script);
            print(String::from_utf8_lossy(&script))
        }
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

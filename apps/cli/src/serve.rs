//! `sidelane bench serve`, and the same as a child process for a run that has no `--connect`.

use std::io::{BufRead, BufReader};
use std::process::{Child, Command, Stdio};

use clap::{Args, ValueEnum};
use rustix::process::{Pid, Signal, kill_process};
use sidelane::{Address, Runtime};
use sidelane_bench::Server;
use signal_hook::consts::{SIGINT, SIGTERM};
use signal_hook::iterator::Signals;

use crate::WorkerOptions;
use crate::failure::{Failure, log, print};

const READY: &str = "listening on ";

#[derive(Args)]
pub struct Options {
    /// Where to listen: shm://NAME, or one of auto://, tcp://, tls:// and rdma:// with HOST:PORT
    #[arg(value_name = "ADDR")]
    address: Address,
    /// The core to pin to [default: the configuration's workers, else one that is picked]
    #[arg(long, value_name = "N", allow_hyphen_values = true)]
    core: Option<usize>,
    #[command(flatten)]
    worker: WorkerOptions,
    /// Log nothing, and stop when standard input closes
    #[arg(long, hide = true)]
    child: bool,
}

pub fn run(options: &Options) -> Result<(), Failure> {
    let config = options.worker.apply(&options.worker.source.load()?, options.core).build()?;
    let mut signals = Signals::new([SIGINT, SIGTERM]).map_err(Failure::signals)?;
    let runtime = Runtime::start(&config, Server::new)
        .map_err(|error| name_option(error, options.core.map(|_| "--core")))?;
    let listener = runtime.listen(&options.address)?;
    let (stopper, is_child) = (runtime.stopper(), options.child);
    crate::in_background(move || {
        // Ctrl-C reaches a child too, but its parent needs it in order to finish the run.
        let stops = signals.forever().filter(|signal| !(is_child && *signal == SIGINT));
        stops.for_each(|_| stopper.stop());
    })?;
    if options.child {
        let stopper = runtime.stopper();
        crate::in_background(move || {
            let _ = std::io::copy(&mut std::io::stdin(), &mut std::io::sink());
            stopper.stop();
        })?;
    } else {
        for worker in runtime.workers() {
            let core =
                worker.core.map_or("no fixed core".to_owned(), |core| format!("core {core}"));
            log(format_args!("{} runs on {core}, with {}", worker.name, worker.pool.pages));
            worker
                .warnings
                .iter()
                .for_each(|warning| log(format_args!("{}: {warning}", worker.name)));
        }
    }
    print(format_args!("{READY}{}\n", listener.address()))?;
    Ok(runtime.join()?)
}

/// Puts the blame for a wrong core on the option that gave it, if one did.
pub fn name_option(error: sidelane::Error, option: Option<&str>) -> Failure {
    match (error.to_string().strip_prefix("workers.cores"), option) {
        (Some(cause), Some(option)) => Failure::Usage(format!("{option}{cause}")),
        _ => error.into(),
    }
}

/// A server process that ends with this one, however that ends.
pub struct ChildServer {
    child: Child,
    pub address: Address,
}

impl ChildServer {
    pub fn start(core: usize, worker: &WorkerOptions) -> Result<Self, Failure> {
        let fail = |error: std::io::Error| {
            Failure::Run(format!("cannot start the server process: {error}"))
        };
        // Containers that share a socket directory can have the same process ids.
        let unique = std::time::UNIX_EPOCH.elapsed().map_or(0, |time| time.subsec_nanos());
        let address: Address = format!("shm://bench-{}-{unique:x}", std::process::id()).parse()?;
        let mut command = Command::new(std::env::current_exe().map_err(fail)?);
        command.args(["bench", "serve", address.as_ref(), "--child", "--core", &core.to_string()]);
        if let Some(idle) = worker.idle.and_then(|idle| idle.to_possible_value()) {
            command.args(["--idle", idle.get_name()]);
        }
        if let Some(path) = &worker.source.config {
            command.arg("--config").arg(path);
        }
        command.args(worker.source.table.iter().map(|table| format!("--table={table}")));
        let mut server = Self {
            child: command.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().map_err(fail)?,
            address,
        };
        let mut line = String::new();
        if let Some(output) = server.child.stdout.take() {
            BufReader::new(output).read_line(&mut line).map_err(fail)?;
        }
        if line.starts_with(READY) {
            return Ok(server);
        }
        let status = server.child.wait().map_err(fail)?;
        Err(status.code().filter(|code| *code != 0).map_or_else(
            || Failure::Run(format!("the server process ended early ({status})")),
            |code| Failure::Reported(code as u8),
        ))
    }
}

impl Drop for ChildServer {
    fn drop(&mut self) {
        // A child that was stopped could not end.
        if let Ok(None) = self.child.try_wait() {
            let _ = kill_process(Pid::from_child(&self.child), Signal::CONT);
        }
        // This closes its standard input first.
        let _ = self.child.wait();
    }
}

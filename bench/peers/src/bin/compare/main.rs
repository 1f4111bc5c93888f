//! Measures Sidelane beside its peers, and prints one table. `scripts/compare` builds and runs it.

mod contestant;
mod driven;
mod host;
mod memory;
mod options;
mod placement;
mod plot;
mod probe;
mod process;
mod rdma;
mod report;
mod rounds;
mod schedule;
mod sidelane;
mod summary;
mod table;
mod targets;
mod tcp;
mod ucx;
mod work;

use std::fs;
use std::process::ExitCode;

use anyhow::{Context, Result};
use clap::Parser;

use crate::host::Host;
use crate::options::{Options, Transport};
use crate::rounds::Results;
use crate::summary::Summary;

fn main() -> ExitCode {
    match run(&Options::parse()) {
        Ok(()) if process::is_interrupted() => ExitCode::from(130),
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("compare: {error:#}");
            ExitCode::FAILURE
        }
    }
}

fn run(options: &Options) -> Result<()> {
    process::catch_signals()?;
    fs::create_dir_all(&options.out)
        .with_context(|| format!("cannot make {}", options.out.display()))?;
    let save = |name: &str, contents: &str| {
        let path = options.out.join(name);
        fs::write(&path, contents).with_context(|| format!("cannot write {}", path.display()))
    };
    if options.transport == Transport::Rdma {
        let results = rdma::measure(options, &Host::new(options)?)?;
        let table = results.table();
        print!("{table}");
        save("rdma.json", &serde_json::to_string_pretty(&results)?)?;
        return save("rdma.md", &table);
    }
    let results: Results = match &options.from {
        Some(path) => serde_json::from_slice(
            &fs::read(path).with_context(|| format!("cannot read {}", path.display()))?,
        )?,
        None => rounds::measure(options, &Host::new(options)?)?,
    };
    let name = if results.transport == Transport::Tcp { "tcp" } else { "shm" };
    save(&format!("{name}.json"), &serde_json::to_string(&results)?)?;
    let summary = Summary::new(&results);
    let table = report::render(&summary, !options.settings.is_empty());
    print!("{table}");
    save(&format!("{name}.md"), &table)?;
    if results.transport == Transport::Tcp {
        return Ok(());
    }
    save("shm.svg", &plot::draw(&summary, options.plot_floor)?)
}

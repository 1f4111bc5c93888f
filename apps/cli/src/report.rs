//! `sidelane bench report`.

use std::path::PathBuf;

use clap::Args;
use sidelane_bench::{Comparison, OutDir};

use crate::failure::{Failure, announce_page, print};

const DEFAULT_NAME: &str = "sidelane-report";

#[derive(Args)]
pub struct Options {
    /// Directories that --out wrote, or files with what --json printed
    #[arg(value_name = "DIR", required = true)]
    results: Vec<PathBuf>,
    /// Where to write the page and the plots [default: a new sidelane-report, or sidelane-report-2, ...]
    #[arg(long, value_name = "DIR")]
    out: Option<PathBuf>,
}

pub fn run(options: &Options) -> Result<(), Failure> {
    let comparison = Comparison::load(&options.results).map_err(Failure::usage)?;
    let named = options.out.as_ref().map(OutDir::prepare).transpose().map_err(Failure::usage)?;
    print(&comparison)?;
    let out = named.map_or_else(|| OutDir::prepare(unused_name()), Ok);
    announce_page(out.and_then(|out| out.write_comparison(&comparison)))
}

fn unused_name() -> PathBuf {
    let numbered = (2_u64..).map(|number| format!("{DEFAULT_NAME}-{number}"));
    let mut names = std::iter::once(DEFAULT_NAME.to_owned()).chain(numbered).map(PathBuf::from);
    names.find(|name| name.symlink_metadata().is_err()).expect("the names never run out")
}

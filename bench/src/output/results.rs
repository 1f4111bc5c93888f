//! The runs of one command, and their JSON forms.
//!
//! One run is its report's object, and a sweep is an object with `runs`. A result file is the same,
//! with the origin's keys at the top and `detail` in each run. Either form can be read back.

use std::fmt;
use std::fs::File;
use std::io::Read;
use std::path::Path;

use serde::Serialize;
use serde::de::DeserializeOwned;
use serde_json::Value;
use sidelane::Config;

use super::origin::Origin;
use super::table::Table;
use super::{FileError, Source};
use crate::Report;
use crate::report::units::plain;
use crate::report::{Detail, FORMAT};

pub(super) const FILE_NAME: &str = "results.json";
/// Several times the longest sweep's.
const MAX_FILE_BYTES: u64 = 256 << 20;

/// One run or a sweep, with the machine, command and configuration. It displays as the report or
/// as a table.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Results {
    /// The reports, in the order of their runs.
    pub runs: Vec<Report>,
    /// How many runs were meant. Raise it for a sweep that ended early.
    pub planned_runs: usize,
    pub(super) origin: Origin,
}

#[derive(Serialize)]
#[serde(untagged)]
enum Body<'a> {
    One(Run<'a>),
    Sweep { format: u32, planned_runs: usize, runs: Vec<Run<'a>> },
}

#[derive(Serialize)]
struct Run<'a> {
    #[serde(flatten)]
    report: &'a Report,
    #[serde(skip_serializing_if = "Option::is_none")]
    detail: Option<&'a Detail>,
}

#[derive(Serialize)]
struct Document<'a> {
    #[serde(flatten)]
    body: Body<'a>,
    #[serde(flatten)]
    origin: Option<&'a Origin>,
}

impl Results {
    /// The results of runs that this process has made with these settings.
    pub fn new(config: &Config, runs: Vec<Report>) -> Self {
        Self { planned_runs: runs.len(), runs, origin: Origin::here(config) }
    }

    /// The one object that `--json` prints.
    pub fn to_json(&self) -> String {
        self.serialise(false)
    }

    pub(super) fn to_file(&self) -> String {
        self.serialise(true) + "\n"
    }

    /// The report, unless this is a sweep.
    pub(super) fn only_run(&self) -> Option<&Report> {
        self.runs.first().filter(|_| self.runs.len().max(self.planned_runs) == 1)
    }

    /// Says so if a sweep has ended early.
    pub(super) fn shortfall(&self) -> Option<String> {
        let (made, planned) = (self.runs.len(), self.planned_runs);
        (made < planned).then(|| format!("the sweep ended after {made} of {planned} runs"))
    }

    fn serialise(&self, is_file: bool) -> String {
        let run = |report| Run { report, detail: is_file.then_some(&report.detail) };
        let body = match self.only_run() {
            Some(report) => Body::One(run(report)),
            None => Body::Sweep {
                format: FORMAT,
                planned_runs: self.planned_runs.max(self.runs.len()),
                runs: self.runs.iter().map(run).collect(),
            },
        };
        serde_json::to_string(&Document { body, origin: is_file.then_some(&self.origin) })
            .expect("every key is a string")
    }

    /// Reads a directory of results, its JSON file, or what `--json` printed.
    pub(super) fn load(path: &Path) -> Result<Self, FileError> {
        let path = if path.is_dir() { path.join(FILE_NAME) } else { path.to_owned() };
        let mut bytes = Vec::new();
        File::open(&path)
            .and_then(|file| file.take(MAX_FILE_BYTES + 1).read_to_end(&mut bytes))
            .map_err(|cause| {
                FileError::new(&path, format!("{cause}; name a directory that --out wrote"))
            })?;
        Self::parse(&bytes).map_err(|cause| FileError::new(&path, cause))
    }

    fn parse(bytes: &[u8]) -> Result<Self, String> {
        if bytes.len() as u64 > MAX_FILE_BYTES {
            return Err("it is over 256 MiB, and so is no result file".to_owned());
        }
        let value: Value =
            serde_json::from_str(&decode(bytes)?).map_err(|cause| match cause.is_eof() {
                true => "it is empty or cut short".to_owned(),
                false => format!("it is not valid JSON: {cause}"),
            })?;
        match value["format"].as_u64() {
            None | Some(0) => Err("it has no format number, and so is no result file".to_owned()),
            Some(format) if format > FORMAT.into() => Err(format!(
                "it has format {format}, and this version reads up to {FORMAT}; use a newer sidelane"
            )),
            Some(_) => {
                let runs = match value.get("runs") {
                    Some(runs) => read::<Vec<Report>>(runs, "runs")?,
                    None => vec![read(&value, "")?],
                };
                let planned_runs =
                    value["planned_runs"].as_u64().map_or(runs.len(), |count| count as usize);
                Ok(Self { runs, planned_runs, origin: read(&value, "")? })
            }
        }
    }
}

/// Text as editors and shells save it: UTF-8 or UTF-16, with or without a byte-order mark.
fn decode(bytes: &[u8]) -> Result<String, &'static str> {
    let utf16 = |bytes: &[u8], unit: fn([u8; 2]) -> u16| {
        let units: Vec<u16> = bytes.as_chunks().0.iter().copied().map(unit).collect();
        String::from_utf16(&units).ok()
    };
    let text = match bytes {
        [0xff, 0xfe, rest @ ..] => utf16(rest, u16::from_le_bytes),
        [0xfe, 0xff, rest @ ..] => utf16(rest, u16::from_be_bytes),
        [0xef, 0xbb, 0xbf, rest @ ..] | rest => String::from_utf8(rest.to_vec()).ok(),
    };
    text.ok_or("it is not text in UTF-8 or UTF-16")
}

fn read<T: DeserializeOwned>(value: &Value, key: &str) -> Result<T, String> {
    serde_path_to_error::deserialize(value).map_err(|error| {
        match format!("{key}{}", error.path()).as_str() {
            "." => format!("it is damaged: {}", error.inner()),
            place => format!("it is damaged at {place}: {}", error.inner()),
        }
    })
}

impl fmt::Display for Results {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if let Some(report) = self.only_run() {
            return report.fmt(f);
        }
        if let Some(first) = self.runs.first() {
            writeln!(
                f,
                "{} over {}: {} runs",
                plain(&first.op),
                plain(&first.transport),
                self.runs.len()
            )?;
            first.write_setting(f)?;
            write!(f, "\n{}", Table::of_runs(&[Source { name: "", results: self }]))?;
        }
        self.shortfall().map_or(Ok(()), |shortfall| writeln!(f, "\n{shortfall}"))
    }
}

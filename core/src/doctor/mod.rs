//! Checks a configuration against this host before anything fails, as `sidelane doctor` does.
//!
//! ```
//! use sidelane::doctor::{self, Severity};
//!
//! for finding in doctor::examine(&sidelane::Config::default()) {
//!     if finding.severity > Severity::Fine {
//!         eprintln!("{finding}");
//!     }
//! }
//! ```

mod auto;
mod connection;
mod cores;
mod host;
mod limits;
mod memory;
mod rdma;
mod system;
mod tcp;
mod tls;
mod trial;

use std::fmt;

pub use connection::{Connection, Device, describe};

use crate::Config;
use crate::runtime::placement;

/// How much a finding matters.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Severity {
    /// Nothing needs doing.
    Fine,
    /// The configuration runs, but more slowly, or not with every transport or load.
    Warning,
    /// The configuration cannot run.
    Error,
}

/// One thing that was checked.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Finding {
    /// How much it matters.
    pub severity: Severity,
    /// What was checked, such as `hugepages`.
    pub subject: &'static str,
    /// What was found.
    pub detail: String,
    /// The command or the setting that mends it. Every warning and error has one.
    pub remedy: Option<String>,
}

/// Checks cores, memory, RDMA devices, limits, the socket directory and the files of TLS. It starts no worker, and
/// changes nothing but to create the default socket directory. On each active RDMA port, an endpoint
/// connects to itself, which takes a pool for a moment.
pub fn examine(config: &Config) -> Vec<Finding> {
    let mut findings = Findings::default();
    let workers = placement::place(config).or_else(|error| {
        findings.add(
            Severity::Error,
            "cores",
            error,
            "change workers.cores, or widen the cpuset (taskset, AllowedCPUs=)",
        );
        // The other checks need only to know which workers there are.
        placement::place(&config.to_builder().pinning(crate::Policy::Off).build()?)
    });
    let workers = workers.unwrap_or_default();
    cores::examine(&mut findings, &workers);
    let ordinary_pool = memory::examine(&mut findings, &workers);
    limits::examine(&mut findings, &config.settings, &workers, ordinary_pool);
    rdma::examine(&mut findings, config, &workers);
    system::examine(&mut findings, &config.settings, workers.len());
    tcp::examine(&mut findings, &config.settings);
    tls::examine(&mut findings, &config.settings);
    auto::examine(&mut findings, &config.settings);
    findings.0
}

#[derive(Default)]
struct Findings(Vec<Finding>);

impl Findings {
    fn fine(&mut self, subject: &'static str, detail: impl fmt::Display) {
        self.0.push(Finding {
            severity: Severity::Fine,
            subject,
            detail: detail.to_string(),
            remedy: None,
        });
    }

    fn warn(
        &mut self,
        subject: &'static str,
        detail: impl fmt::Display,
        remedy: impl fmt::Display,
    ) {
        self.add(Severity::Warning, subject, detail, remedy);
    }

    fn add(
        &mut self,
        severity: Severity,
        subject: &'static str,
        detail: impl fmt::Display,
        remedy: impl fmt::Display,
    ) {
        self.0.push(Finding {
            severity,
            subject,
            detail: detail.to_string(),
            remedy: Some(remedy.to_string()),
        });
    }
}

impl Severity {
    fn error_if(is_needed: bool) -> Self {
        if is_needed { Self::Error } else { Self::Warning }
    }
}

impl fmt::Display for Severity {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Fine => "ok",
            Self::Warning => "warning",
            Self::Error => "error",
        })
    }
}

impl fmt::Display for Finding {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:8}{:13}{}", self.severity, self.subject, self.detail)?;
        self.remedy.iter().try_for_each(|remedy| write!(f, "\n{:21}fix: {remedy}", ""))
    }
}

//! `sidelane doctor`.

use std::time::Duration;

use clap::Args;
use serde_json::{Value, json};
use sidelane::Address;
use sidelane::doctor::{Finding, Severity, examine};
use sidelane_bench::{Checkup, check_up};

use crate::ConfigSource;
use crate::failure::{Failure, print};
use crate::values::parse_length;

/// The version of the JSON form.
const FORMAT: u32 = 1;

#[derive(Args)]
pub struct Options {
    #[command(flatten)]
    source: ConfigSource,
    /// Also try every operation against the `bench serve` at this address
    #[arg(long, value_name = "ADDR")]
    connect: Option<Address>,
    /// How long that server may take over any one answer
    #[arg(long, value_name = "TIME", default_value = "20s", requires = "connect", value_parser = parse_length, allow_hyphen_values = true)]
    timeout: Duration,
    /// Print one JSON object
    #[arg(long)]
    json: bool,
}

pub fn run(options: &Options) -> Result<(), Failure> {
    let config = options.source.load()?;
    let findings = examine(&config);
    let fatal = findings.iter().find(|finding| finding.severity == Severity::Error);
    let visit = |address| check_up(&config, address, options.timeout);
    let checkup = options.connect.as_ref().map(visit).transpose()?;
    let fault = fatal
        .map(|finding| format!("this configuration cannot run here: {}", finding.detail))
        .or_else(|| checkup.as_ref().and_then(Checkup::fault));
    if options.json {
        let findings: Vec<Value> = findings.iter().map(finding_json).collect();
        let settings =
            toml::from_str(&config.to_toml()).map_err(|error| Failure::Run(error.to_string()))?;
        let report = json!({ "format": FORMAT, "ok": fault.is_none(), "findings": findings, "connect": checkup, "config": sizes_in_bytes(settings) });
        print(format_args!("{report}\n"))?;
    } else {
        let mut lines: String = findings.iter().map(|finding| format!("{finding}\n")).collect();
        if let Some((address, checkup)) = options.connect.as_ref().zip(checkup) {
            lines += &format!("\n# The connection to {address}\n{checkup}");
        }
        print(format_args!("{lines}\n# The effective configuration\n{}", config.to_toml()))?;
    }
    fault.map_or(Ok(()), |fault| Err(Failure::Run(fault)))
}

fn finding_json(finding: &Finding) -> Value {
    let Finding { severity, subject, detail, remedy, .. } = finding;
    json!({ "severity": severity.to_string(), "subject": subject, "detail": detail, "remedy": remedy })
}

/// No other kind of value reads as a size.
fn sizes_in_bytes(value: Value) -> Value {
    match value {
        Value::Object(table) => {
            table.into_iter().map(|(key, value)| (key, sizes_in_bytes(value))).collect()
        }
        Value::String(text) => sidelane::parse_size(&text).map_or(Value::String(text), Value::from),
        other => other,
    }
}

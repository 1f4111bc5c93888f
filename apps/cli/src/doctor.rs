//! `sidelane doctor`.

use clap::Args;
use serde_json::{Value, json};
use sidelane::doctor::{Finding, Severity, examine};

use crate::ConfigSource;
use crate::failure::{Failure, print};

/// The version of the JSON form.
const FORMAT: u32 = 1;

#[derive(Args)]
pub struct Options {
    #[command(flatten)]
    source: ConfigSource,
    /// Print one JSON object
    #[arg(long)]
    json: bool,
}

pub fn run(options: &Options) -> Result<(), Failure> {
    let config = options.source.load()?;
    let findings = examine(&config);
    let fatal = findings.iter().find(|finding| finding.severity == Severity::Error);
    if options.json {
        let findings: Vec<Value> = findings.iter().map(finding_json).collect();
        let settings =
            toml::from_str(&config.to_toml()).map_err(|error| Failure::Run(error.to_string()))?;
        let report = json!({ "format": FORMAT, "ok": fatal.is_none(), "findings": findings, "config": sizes_in_bytes(settings) });
        print(format_args!("{report}\n"))?;
    } else {
        let lines: String = findings.iter().map(|finding| format!("{finding}\n")).collect();
        print(format_args!("{lines}\n# The effective configuration\n{}", config.to_toml()))?;
    }
    fatal.map_or(Ok(()), |finding| {
        Err(Failure::Run(format!("this configuration cannot run here: {}", finding.detail)))
    })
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

//! One HTML page that needs no other file and runs no script.

use std::time::{Duration, UNIX_EPOCH};

use super::markup::escape;
use super::table::{Table, describe};
use super::{Source, join};
use crate::report::units;
use crate::{Placement, Report};

const STYLE: &str = "
body { font: 15px/1.5 sans-serif; color: #222; background: #fff; max-width: 1000px; margin: 2em auto; padding: 0 1em }
h1 { font-size: 1.5em } h2 { font-size: 1.2em; margin-top: 1.8em } h1, h2 { overflow-wrap: anywhere }
svg { display: block; max-width: 100%; height: auto; margin: 1.5em 0 }
table { border-collapse: collapse; font-size: 14px } .wide { overflow-x: auto }
th, td { padding: .3em .6em; border-bottom: 1px solid #e3e3e3; text-align: left; vertical-align: top }
.number { text-align: right; white-space: nowrap; font-variant-numeric: tabular-nums }
.fault { color: #b3261e; font-weight: bold; white-space: nowrap } .facts td { overflow-wrap: anywhere }
pre { background: #f5f5f5; padding: 1em; overflow-x: auto } summary { cursor: pointer; margin-top: 1em }
";
/// The last second that a date can be written for.
const YEAR_10000: f64 = 253_402_300_799.0;

pub(super) fn page(sources: &[Source<'_>], plots: &[(&str, String)]) -> String {
    let title = match sources {
        [Source { name: "", results }] => results.runs.first().map(describe).unwrap_or_default(),
        _ => "a comparison".to_owned(),
    };
    let title = escape(&format!("Sidelane: {title}"));
    let mut html = format!(
        "<!DOCTYPE html>\n<html lang=\"en\">\n<head>\n<meta charset=\"utf-8\">\n\
         <meta name=\"viewport\" content=\"width=device-width, initial-scale=1\">\n\
         <meta http-equiv=\"Content-Security-Policy\" content=\"default-src 'none'; style-src 'unsafe-inline'\">\n\
         <title>{title}</title>\n<style>{STYLE}</style>\n</head>\n<body>\n<h1>{title}</h1>\n"
    );
    html += &Table::of_runs(sources).to_html();
    html.extend(plots.iter().map(|(_, svg)| svg.as_str()));
    html.extend(sources.iter().map(setting));
    html + "</body>\n</html>\n"
}

/// How one set of results was measured.
fn setting(Source { name, results }: &Source<'_>) -> String {
    let (origin, machine) = (&results.origin, &results.origin.machine);
    let hardware = match machine.threads {
        0 => String::new(),
        threads => format!(
            "{threads} hardware threads, {:.1} GiB",
            machine.memory_bytes as f64 / f64::from(1 << 30)
        ),
    };
    let mut facts = vec![
        ("Command", origin.command.clone()),
        ("Machine", join(&[&machine.host, &machine.cpu, &hardware, &machine.kernel])),
        ("Version", origin.version.clone()),
    ];
    facts.extend(results.runs.first().into_iter().flat_map(placement));
    if let Some(run) = results.only_run() {
        facts.push(("Measured", format!("{} operations in {:.3} s", run.messages, run.seconds)));
    }
    facts.extend(results.shortfall().map(|shortfall| ("Warning", shortfall)));
    for warning in results.runs.iter().flat_map(|run| &run.warnings) {
        if facts.iter().all(|(_, known)| known != warning) {
            facts.push(("Warning", warning.clone()));
        }
    }
    let known = facts.iter().filter(|(_, fact)| !fact.is_empty());
    let rows: String = known
        .map(|(subject, fact)| format!("<tr><th>{subject}</th><td>{}</td></tr>\n", escape(fact)))
        .collect();
    let heading = if name.is_empty() { "How it was measured" } else { name };
    let mut html =
        format!("<h2>{}</h2>\n<table class=\"facts\">\n{rows}</table>\n", escape(heading));
    if !origin.config.is_empty() {
        let lines: Vec<String> = origin.config.lines().map(escape).collect();
        html += &format!(
            "<details><summary>The effective configuration</summary><pre>{}</pre></details>\n",
            lines.join("\n")
        );
    }
    html
}

fn placement(run: &Report) -> [(&'static str, String); 4] {
    let started = (1.0..YEAR_10000).contains(&run.started).then(|| {
        humantime::format_rfc3339_seconds(UNIX_EPOCH + Duration::from_secs_f64(run.started))
            .to_string()
    });
    let side =
        |side: &Option<Placement>| side.as_ref().map(Placement::to_string).unwrap_or_default();
    let (cost, drift) = (units::time(run.clock_read_ns), run.clock_drift_ppm.abs());
    [
        ("Started", started.unwrap_or_default()),
        ("Client", side(&run.client)),
        ("Server", side(&run.server)),
        (
            "Clock",
            format!("{}, {cost} a reading, {drift:.0} ppm from the monotonic clock", run.clock),
        ),
    ]
}

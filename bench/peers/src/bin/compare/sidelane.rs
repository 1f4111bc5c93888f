//! Running `sidelane bench`.

use std::process::Command;

use anyhow::{Result, ensure};
use serde_json::Value;

use crate::host::Host;
use crate::process::{Process, Scratch};
use crate::rounds::{Outcome, Turn};
use crate::work::{CONNECTIONS, Metric, Work};

/// A run that starts its own server, over shared memory.
pub fn bench(host: &Host, scratch: &Scratch, mode: &str) -> Command {
    let mut command = Command::new(&host.sidelane);
    let [client, server] = host.cores;
    command.env("SIDELANE_DIR", scratch.path());
    command.args(["bench", mode, "--json", "--idle=spin", &format!("--cores={client},{server}")]);
    command
}

/// Waits for a run's report. One that fell behind its rate fails, but its figures still count.
pub fn figures(run: &mut Process) -> Result<Value> {
    let (output, _) = run.finish()?;
    let figures: Value = serde_json::from_str(&output).map_err(|_| run.failure())?;
    ensure!(figures["errors"] == 0, "{} payloads were wrong or missing", figures["errors"]);
    Ok(figures)
}

pub fn round(turn: Turn<'_>) -> Result<Outcome> {
    let (scratch, work) = (Scratch::new()?, turn.entry.work);
    let mode = if work.metrics() == [Metric::Rate] { "rate" } else { "latency" };
    let mut command = bench(turn.host, &scratch, mode);
    command.arg(format!("--size={}", work.size()));
    command.arg(format!("--duration={}ms", turn.milliseconds));
    command.arg(format!("--connections={}", work.connections()));
    command.args(work.verifies().then_some("--verify"));
    command.args(work.rate().map(|rate| format!("--rate={rate}")));
    command.args(match work {
        Work::BesideIdle => Some(format!("--idle-connections={CONNECTIONS}")),
        Work::Call | Work::PipelinedCalls => Some("--op=call".to_owned()),
        _ => None,
    });
    command.args(turn.entry.settings.split_whitespace());

    let before = turn.probe.read();
    let figures = figures(&mut Process::start(&mut command, turn.patience())?)?;
    let after = turn.probe.read();
    let about = format!("pool on {}", figures["client"]["pages"].as_str().unwrap_or("any pages"));
    Ok(Outcome { floor_ns: [before, after], figures, about })
}

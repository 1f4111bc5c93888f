//! A round of a contestant that we drive: the floor, Aeron, iceoryx2, a socket, OMQ, ZeroMQ, tonic,
//! or a layer of Sidelane that `sidelane bench` does not measure.

use std::path::Path;
use std::process::Command;

use anyhow::Result;

use crate::contestant::Contestant;
use crate::process::{Process, Scratch};
use crate::rounds::{Outcome, Turn};
use crate::tcp;
use crate::work::Work;

/// Spares a peer that allocates each large message the page faults of fresh memory.
const KEEP_FREED_MEMORY: &str =
    "glibc.malloc.mmap_threshold=33554432:glibc.malloc.trim_threshold=1073741824";

pub fn round(turn: Turn<'_>) -> Result<Outcome> {
    let scratch = Scratch::new()?;
    let mut settings: Vec<_> = turn.entry.settings.split_whitespace().collect();
    let _driver = match turn.entry.contestant {
        Contestant::Aeron => Some(start_aeron_driver(&turn, scratch.path(), &mut settings)?),
        _ => None,
    };
    if turn.entry.work == Work::Tcp(tcp::Work::EncryptedBulk) {
        tcp::certify(scratch.path())?;
    }
    let start = |is_server| {
        Process::start(side(&turn, scratch.path(), is_server).args(&settings), turn.patience())
    };
    let (mut server, mut client) = (start(true)?, start(false)?);
    server.read_line()?;
    let about = client.read_line()?;

    let before = turn.probe.read();
    server.write_line()?;
    client.write_line()?;
    // The server ends first if a payload is wrong, and the client would then wait in vain.
    server.read_line()?;
    let figures = client.read_line()?;
    let after = turn.probe.read();
    Ok(Outcome { floor_ns: [before, after], figures: serde_json::from_str(&figures)?, about })
}

fn side(turn: &Turn<'_>, dir: &Path, is_server: bool) -> Command {
    let (work, contestant) = (turn.entry.work, turn.entry.contestant);
    let name = match work {
        Work::Sleeping { .. } => "tokio".to_owned(),
        _ if work.is_from_tasks() && contestant != Contestant::Tonic => "tasks".to_owned(),
        _ if work.subscribers().is_some() && contestant == Contestant::Sidelane => {
            "fanout".to_owned()
        }
        Work::FromC { .. } => "c".to_owned(),
        Work::Tcp(tcp::Work::EncryptedBulk) => "rustls".to_owned(),
        _ if contestant == Contestant::Bare => "tcp".to_owned(),
        _ if contestant == Contestant::OmqThread => "omq".to_owned(),
        _ => contestant.name().to_lowercase(),
    };
    let mut command = Command::new(turn.host.programs.join(format!("peer-{name}")));
    command.env("RUST_BACKTRACE", "0").arg("--dir").arg(dir);
    command.arg(format!(
        "--core={}",
        turn.host.cores[usize::from(is_server && work != Work::Sleeping { shares_core: true })]
    ));
    command.arg(format!("--size={}", work.size()));
    command.arg(format!("--milliseconds={}", turn.milliseconds));
    command.args((contestant == Contestant::Unix).then_some("--unix"));
    command.args((contestant == Contestant::OmqThread).then_some("--io-thread"));
    if contestant == Contestant::Channels {
        command.arg(format!("--channels-to={}", turn.host.cores[1]));
    }
    if let Work::Tcp(work) = work {
        command.args((contestant == Contestant::Sidelane).then_some("--typed"));
        command.env("GLIBC_TUNABLES", KEEP_FREED_MEMORY);
        command.args((work == tcp::Work::SleepingRoundTrip).then_some("--sleep"));
    }
    command.args((work == Work::FromC { is_polled: true }).then_some("--poll"));
    command.args(is_server.then_some("--server"));
    command.args(work.verifies().then_some("--verify"));
    command.args(work.is_one_way().then_some("--stream"));
    command.args(work.subscribers().map(|count| format!("--subscribers={count}")));
    command.args(work.rate().map(|rate| format!("--rate={rate}")));
    command
}

/// The driver is a third process, and is not pinned. It takes `--nap TIME` out of the settings.
fn start_aeron_driver(turn: &Turn<'_>, dir: &Path, settings: &mut Vec<&str>) -> Result<Process> {
    let at = settings.windows(2).position(|pair| pair[0] == "--nap");
    let nap = at.and_then(|at| settings.drain(at..at + 2).next_back()).unwrap_or("1ms");
    let mut command = Command::new(turn.host.programs.join("aeron-driver"));
    command.env("AERON_DIR", dir.join("aeron")).envs([
        ("AERON_THREADING_MODE", "SHARED"),
        ("AERON_SHARED_IDLE_STRATEGY", "sleep-ns"),
        ("AERON_SHARED_IDLE_STRATEGY_INIT_ARGS", nap),
        ("AERON_TERM_BUFFER_SPARSE_FILE", "false"),
        // The clients do no chores during a round, heartbeats among them.
        ("AERON_CLIENT_LIVENESS_TIMEOUT", "3000s"),
        ("AERON_PUBLICATION_UNBLOCK_TIMEOUT", "6000s"),
    ]);
    let mut driver = Process::start(&mut command, turn.patience())?;
    driver.read_line()?;
    Ok(driver)
}

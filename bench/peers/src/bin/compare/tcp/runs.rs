//! `sidelane bench` over loopback, against a server of its own.

use std::fs;
use std::net::{Ipv4Addr, TcpListener};
use std::path::Path;
use std::process::Command;
use std::time::Duration;

use anyhow::Result;

use super::{IDLE_CONNECTIONS, Work};
use crate::host::Host;
use crate::memory::{self, Reading};
use crate::process::{Process, Scratch, output_of};
use crate::rounds::{Outcome, Turn};
use crate::sidelane;

const MEMORY_PATIENCE: Duration = Duration::from_secs(60);
const TLS_SETTINGS: &str = "[tls]
certificate = 'DIR/certificate.pem'
key = 'DIR/key.pem'
authority = 'DIR/certificate.pem'
";

/// Puts `certificate.pem` for the loopback address in `dir`, with its `key.pem`.
pub fn certify(dir: &Path) -> Result<()> {
    let arguments = "req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -days 1 \
        -subj /CN=compare -addext subjectAltName=IP:127.0.0.1 -addext basicConstraints=CA:FALSE \
        -keyout key.pem -out certificate.pem";
    output_of(Command::new("openssl").args(arguments.split(' ')).current_dir(dir)).map(drop)
}

/// A client and its server, which are ended when it is dropped.
struct Run {
    client: Process,
    server: Process,
    _scratch: Scratch,
}

impl Run {
    /// `settings` go to both sides.
    fn start(
        host: &Host,
        (work, milliseconds): (Work, u64),
        settings: &str,
        patience: Duration,
    ) -> Result<Self> {
        let (scratch, is_encrypted) = (Scratch::new()?, work == Work::EncryptedBulk);
        let config = scratch.path().join("tls.toml");
        if is_encrypted {
            certify(scratch.path())?;
            fs::write(&config, TLS_SETTINGS.replace("DIR", &scratch.path().to_string_lossy()))?;
        }
        let side = |mode| {
            let mut command = Command::new(&host.sidelane);
            let idle = if work == Work::SleepingRoundTrip { "--idle=sleep" } else { "--idle=spin" };
            command.env("SIDELANE_DIR", scratch.path()).args(["bench", mode, idle]);
            command.args(is_encrypted.then(|| format!("--config={}", config.display())));
            command.args(settings.split_whitespace());
            command
        };
        let free = TcpListener::bind((Ipv4Addr::LOCALHOST, 0))?.local_addr()?;
        let address = format!("{}://{free}", if is_encrypted { "tls" } else { "tcp" });
        let mut server = side("serve");
        server.arg(&address).arg(format!("--core={}", host.cores[1]));
        let mut server = Process::start(&mut server, patience)?;
        server.read_line()?;

        let mut client = side(match work {
            Work::Stream => "rate",
            Work::Bulk | Work::EncryptedBulk => "bandwidth",
            _ => "latency",
        });
        client.args(["--json", "--connect", &address, &format!("--cores={}", host.cores[0])]);
        client.args([format!("--size={}", work.size()), format!("--duration={milliseconds}ms")]);
        let idle_connections = format!("--idle-connections={IDLE_CONNECTIONS}");
        client.args((work == Work::BesideIdle).then_some(idle_connections));
        Ok(Self { client: Process::start(&mut client, patience)?, server, _scratch: scratch })
    }
}

pub fn round(turn: Turn<'_>, work: Work) -> Result<Outcome> {
    // A server that spins would spoil the probe's readings, so it lives between them.
    let before = turn.probe.read();
    let (length, settings) = (turn.milliseconds, &turn.entry.settings);
    let figures = sidelane::figures(
        &mut Run::start(turn.host, (work, length), settings, turn.patience())?.client,
    )?;
    Ok(Outcome { floor_ns: [before, turn.probe.read()], figures, about: String::new() })
}

/// The bytes that each end of an idle connection adds to its process.
pub fn idle_memory(host: &Host) -> Reading {
    let peak = |work| {
        let mut run = Run::start(host, (work, 1000), "", MEMORY_PATIENCE)?;
        memory::peak_beyond_pools(host, &mut run.client, Some(run.server.id()))
    };
    let added = || anyhow::Ok(peak(Work::BesideIdle)? - peak(Work::RoundTrip)?);
    added().map(|bytes| bytes / (2 * IDLE_CONNECTIONS) as f64).map_err(|error| format!("{error:#}"))
}

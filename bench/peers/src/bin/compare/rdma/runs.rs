//! `sidelane bench` over an RDMA device, against a server of its own.

use std::cell::Cell;
use std::path::Path;
use std::process::Command;
use std::time::Duration;

use anyhow::{Context, Result};

use super::perftest::Test;
use crate::host::Host;
use crate::process::Process;
use crate::sidelane;
use crate::work::Metric;

/// Emulated CPUs under callgrind are very slow.
pub const PATIENCE: Duration = Duration::from_secs(240);
const FIRST_PORT: u16 = 18600;

pub struct Device<'a> {
    pub host: &'a Host,
    pub address: String,
    next_port: Cell<u16>,
}

impl<'a> Device<'a> {
    pub fn new(host: &'a Host, address: String) -> Self {
        Self { host, address, next_port: Cell::new(FIRST_PORT) }
    }

    /// A port that was in use a moment ago may not be free yet.
    pub fn fresh_port(&self) -> u16 {
        self.next_port.replace(FIRST_PORT + (self.next_port.get() - FIRST_PORT + 1) % 1000)
    }

    pub fn fresh_address(&self) -> String {
        match (&self.address, self.fresh_port()) {
            (host, port) if host.contains(':') => format!("rdma://[{host}]:{port}"),
            (host, port) => format!("rdma://{host}:{port}"),
        }
    }

    /// Starts a client and its server. Each command is `sidelane`, or something that runs it.
    pub fn start(
        &self,
        commands: [Command; 2],
        arguments: &str,
        config: Option<&Path>,
    ) -> Result<[Process; 2]> {
        let ([mut client, mut server], cores) = (commands, self.host.cores);
        let address = self.fresh_address();
        // perftest's server sleeps through reads too, and a spinning one slows a core that it shares.
        let idle = if arguments.contains("--op=read") { "--idle=sleep" } else { "--idle=spin" };
        server.args(["bench", "serve", &address, idle, &format!("--core={}", cores[1])]);
        let config = config.map(|path| format!("--config={}", path.display()));
        let mut server = Process::start(server.args(&config), PATIENCE)?;
        server.read_line()?;
        client.arg("bench").args(arguments.split_whitespace()).args(&config);
        client.args(["--connect", &address, "--json", "--idle=spin"]);
        Ok([Process::start(client.arg(format!("--cores={}", cores[0])), PATIENCE)?, server])
    }

    pub fn plain(&self) -> [Command; 2] {
        [(); 2].map(|()| Command::new(&self.host.sidelane))
    }

    /// The same figure as perftest gives for this test.
    pub fn time(&self, test: Test, settings: &str) -> Result<f64> {
        let work = match test {
            Test::Send => "latency --op=send",
            Test::Write => "latency --op=write",
            Test::Read => "latency --op=read",
            Test::Bandwidth => "bandwidth --op=write",
        };
        let arguments =
            format!("{work} --size={} --count={} {settings}", test.size(), test.count());
        let [mut client, _server] = self.start(self.plain(), &arguments, None)?;
        let figures = sidelane::figures(&mut client)?;
        match test {
            Test::Bandwidth => figures["bytes_per_s"].as_f64(),
            _ => Metric::P50.read(&figures),
        }
        .context("the report lacks a figure")
    }
}

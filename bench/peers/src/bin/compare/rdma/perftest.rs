//! Running perftest's programs, and reading what they print.

use std::process::Command;
use std::time::Duration;

use anyhow::{Context, Result};
use serde::Serialize;

use super::runs::Device;
use crate::process::{Process, output_of};

const PATIENCE: Duration = Duration::from_secs(60);

#[derive(Clone, Copy, PartialEq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Test {
    Send,
    Write,
    Read,
    Bandwidth,
}

impl Test {
    pub const ALL: [Self; 4] = [Self::Send, Self::Write, Self::Read, Self::Bandwidth];

    pub fn title(self) -> &'static str {
        match self {
            Self::Send => "32 B send round trip, p50",
            Self::Write => "32 B write each way, p50",
            Self::Read => "32 B read, p50",
            Self::Bandwidth => "64 KiB writes, bandwidth",
        }
    }

    pub fn size(self) -> usize {
        if self == Self::Bandwidth { 64 << 10 } else { 32 }
    }

    pub fn count(self) -> u64 {
        if self == Self::Bandwidth { 500 } else { 3000 }
    }

    /// Each gets rounds of its own, and the table shows the best.
    pub fn settings(self) -> Vec<String> {
        let listed: &[&str] = match self {
            Self::Send | Self::Write => &["--inline_size=32"],
            Self::Read => &[""],
            Self::Bandwidth => &["--tx-depth=4", "--tx-depth=32"],
        };
        listed.iter().map(|&settings| settings.to_owned()).collect()
    }

    fn program(self) -> &'static str {
        match self {
            Self::Send => "ib_send_lat",
            Self::Write => "ib_write_lat",
            Self::Read => "ib_read_lat",
            Self::Bandwidth => "ib_write_bw",
        }
    }
}

pub fn run(device: &Device<'_>, test: Test, settings: &str) -> Result<f64> {
    let (port, size, count) = (device.fresh_port(), test.size(), test.count());
    let side = |core: usize| {
        let all = format!("-c {core} {} -R -F -p {port} -s {size} -n {count}", test.program());
        let mut command = Command::new("taskset");
        command.args(all.split(' ')).args(settings.split_whitespace());
        command
    };
    let mut server = Process::start(&mut side(device.host.cores[1]), PATIENCE)?;
    let is_ours = |line: &str| line.contains("LISTEN") && line.contains(&format!(":{port}"));
    let listeners = || output_of(Command::new("rdma").args(["resource", "show", "cm_id"]));
    listeners()?;
    server.wait_until(|| listeners().is_ok_and(|all| all.lines().any(is_ours)))?;
    let output =
        Process::start(side(device.host.cores[0]).arg(&device.address), PATIENCE)?.output()?;
    parse(test, &output).with_context(|| format!("{} printed no result", test.program()))
}

/// The median round trip in nanoseconds, or the mean bytes a second.
fn parse(test: Test, output: &str) -> Option<f64> {
    let mut lines = output.lines().skip_while(|line| !line.contains("#bytes"));
    let names = lines.next()?.replace("BW ", "");
    let mut rows = lines.map(|line| line.split_whitespace().map(|word| word.parse::<f64>().ok()));
    let values = rows.find(|row| row.clone().next().flatten().is_some())?;
    let (name, scale) = match test {
        // These two print half a round trip.
        Test::Send | Test::Write => ("t_typical[usec]", 2e3),
        Test::Read => ("t_typical[usec]", 1e3),
        // Its MB has always been a MiB, and later versions say so.
        Test::Bandwidth => ("average[M", f64::from(1 << 20)),
    };
    let (_, value) = names.split_whitespace().zip(values).find(|(at, _)| at.starts_with(name))?;
    Some(value? * scale).filter(|figure| figure.is_normal())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn half_round_trips_are_doubled_and_a_read_is_whole() {
        let output = "----\n #bytes #iterations    t_min[usec]    t_max[usec]  t_typical[usec]    \
            t_avg[usec]    t_stdev[usec]   99% percentile[usec]   99.9% percentile[usec] \n\
            Conflicting CPU frequency values detected\n \
            32      1000          22.90          4233.51      26.5    \t 177.91 \t684.73 \t4038.35";
        let figures = [Test::Send, Test::Write, Test::Read].map(|test| parse(test, output));
        assert_eq!(figures, [Some(53_000.0), Some(53_000.0), Some(26_500.0)]);
    }

    #[test]
    fn bandwidth_is_the_average_and_not_the_peak() {
        let output = " #bytes     #iterations    BW peak[MB/sec]    BW average[MB/sec]   \
            MsgRate[Mpps]\n 65536      200              3.98               2.00   \t   0.000013\n";
        assert_eq!(parse(Test::Bandwidth, output), Some(2_097_152.0));
        assert_eq!(parse(Test::Bandwidth, "Unable to init the socket connection"), None);
    }
}

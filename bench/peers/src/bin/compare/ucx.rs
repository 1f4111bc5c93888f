//! A round of UCX, which its own `ucx_perftest` drives.

use std::collections::HashMap;
use std::fs;
use std::net::{Ipv4Addr, TcpListener};
use std::path::Path;
use std::process::Command;

use anyhow::{Context, Result};
use serde_json::json;

use crate::contestant::Contestant;
use crate::process::{Process, output_of};
use crate::rounds::{Outcome, Turn};
use crate::tcp;
use crate::work::Work;

pub struct Perftest<'a> {
    program: &'a Path,
    about: String,
    /// It runs for a count and not for a time, so the count comes from the rate of the last round.
    rates: HashMap<(Contestant, Work), f64>,
}

impl<'a> Perftest<'a> {
    pub fn new(program: &'a Path) -> Self {
        let info = output_of(Command::new(program.with_file_name("ucx_info")).arg("-v"));
        let version = info.ok().and_then(|info| parse_version(&info));
        let about = format!("version {}", version.as_deref().unwrap_or("unknown"));
        Self { program, about, rates: HashMap::new() }
    }

    pub fn round(&mut self, turn: Turn<'_>) -> Result<Outcome> {
        let (contestant, work) = (turn.entry.contestant, turn.entry.work);
        let (least_ns, transports): (_, &[_]) = match work {
            Work::Tcp(_) => (20_000, &[("UCX_TLS", "tcp"), ("UCX_NET_DEVICES", "lo")]),
            _ => (1000, &[("UCX_TLS", "sm,self")]),
        };
        let guess = 1e9 / (least_ns + work.size() / 4) as f64;
        let rate = self.rates.entry((contestant, work)).or_insert(guess);
        let count = ((*rate * turn.milliseconds as f64 / 1e3) as u64).max(10);
        let port = TcpListener::bind((Ipv4Addr::LOCALHOST, 0))?.local_addr()?.port();
        let test = match (contestant, work) {
            (_, Work::Tcp(tcp::Work::SleepingRoundTrip)) => "-t ucp_am_lat -E sleep",
            (Contestant::Ucp, _) if work.is_one_way() => "-t ucp_am_bw",
            (Contestant::Ucp, _) => "-t ucp_am_lat",
            (_, Work::Stream) => "-t am_bw -x posix -d memory",
            _ => "-t am_lat -x posix -d memory",
        };
        // Settings are arguments, or variables of its environment.
        let (variables, arguments): (Vec<_>, Vec<_>) =
            turn.entry.settings.split_whitespace().partition(|word| word.starts_with("UCX_"));
        let side = |core: usize| {
            let size = work.size();
            let all = format!("{test} -s {size} -n {count} -w {count} -p {port} -c {core} -f -v");
            let mut command = Command::new(self.program);
            command.envs(transports.iter().copied()).args(all.split(' ')).args(&arguments);
            command.envs(variables.iter().filter_map(|variable| variable.split_once('=')));
            command
        };
        let mut server = Process::start(&mut side(turn.host.cores[1]), turn.patience())?;
        server.wait_until(|| is_listening(port))?;

        let before = turn.probe.read();
        let mut client = side(turn.host.cores[0]);
        let output = Process::start(client.arg("127.0.0.1"), turn.patience())?.output()?;
        server.finish()?;
        let after = turn.probe.read();

        let messages = parse_rate(&output).context("ucx_perftest printed no result")?;
        // A latency test counts a message each way.
        *rate = if work.is_one_way() { messages } else { messages / 2.0 };
        let mut figures = json!({ "messages": count, "messages_per_s": *rate });
        if !work.is_one_way() {
            figures["round_trip_ns"] = json!({ "mean": 1e9 / *rate });
        }
        Ok(Outcome { floor_ns: [before, after], figures, about: self.about.clone() })
    }
}

/// Connecting to find out would use up the server's one connection.
fn is_listening(port: u16) -> bool {
    let listener = format!(":{port:04X} 00000000:0000 0A");
    fs::read_to_string("/proc/net/tcp").is_ok_and(|sockets| sockets.contains(&listener))
}

fn parse_version(info: &str) -> Option<String> {
    let mut words = info.lines().next()?.split([' ', '=']);
    words.find(|word| word.starts_with(char::is_numeric)).map(str::to_owned)
}

/// Messages a second over the whole test. The rate is printed whole and the time in microseconds to
/// three places, so whichever has more digits is taken.
fn parse_rate(output: &str) -> Option<f64> {
    let mut lines = output.lines().skip_while(|line| !line.contains("overall_mr"));
    let (names, values) = (lines.next()?, lines.next()?);
    let column = |wanted| {
        let mut pairs = names.split(',').zip(values.split(','));
        pairs.find(|(name, _)| name.trim() == wanted)?.1.trim().parse::<f64>().ok()
    };
    let (rate, microseconds) = (column("overall_mr")?, column("overall_lat")?);
    Some(if rate > microseconds * 1e3 { rate } else { 1e6 / microseconds })
        .filter(|r| r.is_normal())
}

#[cfg(test)]
mod tests {
    use super::*;

    const NAMES: &str =
        "iterations,50.0_percentile_lat,avg_lat,overall_lat,avg_bw,overall_bw,avg_mr,overall_mr";

    #[test]
    fn the_overall_rate_is_read_from_the_more_exact_column() {
        let fast =
            format!("a warning\n{NAMES}\n1000000,0.040,0.531,0.053,57.42,57.42,1,18815860\n");
        assert_eq!(parse_rate(&fast), Some(18_815_860.0));
        let slow = format!("{NAMES}\n10,7000.1,8000.0,8000.000,2000.0,2000.0,124,124\n");
        assert_eq!(parse_rate(&slow), Some(125.0));
        assert_eq!(parse_rate(NAMES), None);
        assert_eq!(parse_rate("UCX ERROR no device"), None);
    }

    #[test]
    fn old_and_new_versions_are_read() {
        assert_eq!(parse_version("# Library version: 1.22.0\n# x").unwrap(), "1.22.0");
        assert_eq!(parse_version("# UCT version=1.12.1 revision dc9").unwrap(), "1.12.1");
    }
}

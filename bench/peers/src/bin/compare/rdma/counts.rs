//! What Sidelane does for each message on verbs, and the memory of its connections.
//!
//! A count is the difference between a long run and a short one, over the difference in messages.
//! That leaves out starting, connecting and stopping. The calls are counted by `verbs-watch.c`.

use std::fs;
use std::path::Path;
use std::process::Command;

use anyhow::{Context, Result, ensure};

use super::runs::Device;
use super::{Count, callgrind};
use crate::memory::peak_beyond_pools;
use crate::options::Options;
use crate::process::{Scratch, is_interrupted};
use crate::sidelane;
use crate::work::Group;

const CONNECTIONS: usize = 200;
const CLIENT: usize = 0;
const SERVER: usize = 1;
/// Connecting under callgrind on emulated CPUs takes longer than the defaults allow.
const PATIENT: &str = "[timeouts]\nconnect = '2min'\naccept = '2min'\n";

/// How a run is watched.
#[derive(Clone, Copy)]
struct Watch {
    mode: &'static str,
    lengths: [u64; 2],
    /// Whether the client and the server run under callgrind.
    is_profiled: [bool; 2],
    /// After this many empty polls in a row, a profiled side's next poll waits for a completion.
    free_polls: u32,
}

const STREAM: Watch =
    Watch { mode: "rate", lengths: [200_000, 2_200_000], is_profiled: [false; 2], free_polls: 0 };
/// A sender that finds no completion may still have room to send, so one empty poll returns.
const PROFILED_STREAM: Watch =
    Watch { mode: "rate", lengths: [20_000, 220_000], is_profiled: [true; 2], free_polls: 1 };
/// The server receives one message and sends one, and keeps no histogram.
const PROFILED_ECHO: Watch =
    Watch { mode: "latency", lengths: [1000, 11_000], is_profiled: [false, true], free_polls: 0 };

#[derive(Clone, Copy, Default)]
struct Tally {
    posts: f64,
    signalled: f64,
    empty_polls: f64,
    instructions: f64,
    with_libc: f64,
}

pub fn measure(options: &Options, device: &Device<'_>) -> Vec<Count> {
    let mut counts = Vec::new();
    type Line = (&'static str, Option<f64>, fn(Tally) -> f64);
    let mut count = |group, watch: Watch, lines: &[Line]| {
        if !options.includes(group) || is_interrupted() {
            return;
        }
        eprintln!("compare: {}", lines[0].0);
        let run = |length| tally(device, watch, length, &options.out);
        let runs = run(0).and_then(|short| Ok((short, run(1)?)));
        let runs = runs.map_err(|error| format!("{error:#}"));
        let messages = (watch.lengths[1] - watch.lengths[0]) as f64;
        counts.extend(lines.iter().map(|&(title, most, pick)| {
            let figure = runs.clone().map(|(short, long)| (pick(long) - pick(short)) / messages);
            Count { title, unit: "", most, figure }
        }));
    };
    let calls: [Line; 2] = [
        ("Posts for each message, streaming 32 B", Some(1.0 / 8.0), |tally| tally.posts),
        ("Signalled completions for each message", Some(1.0 / 16.0), |tally| tally.signalled),
    ];
    count(Group::Rate, STREAM, &calls);
    for (watch, title) in [
        (PROFILED_STREAM, "Instructions for 32 B sent and received, streaming"),
        (PROFILED_ECHO, "Instructions for a lone 32 B received and answered"),
    ] {
        let lines: [Line; 3] = [
            (title, Some(300.0), |tally| tally.instructions),
            ("… with its calls to the C library", None, |tally| tally.with_libc),
            ("… empty polls among them", None, |tally| tally.empty_polls),
        ];
        count(Group::Instructions, watch, &lines);
    }
    if options.includes(Group::Memory) && !is_interrupted() {
        eprintln!("compare: memory");
        let figure = memory(device).map_err(|error| format!("{error:#}"));
        let title = "Memory beyond the pools, 200 connections";
        counts.push(Count { title, unit: " MiB", most: Some(64.0), figure });
    }
    counts
}

/// The sum over the profiled sides of one run, or over both if neither is. The profiles are left
/// in `out`, for `callgrind_annotate`.
fn tally(device: &Device<'_>, watch: Watch, length: usize, out: &Path) -> Result<Tally> {
    let (scratch, program) = (Scratch::new()?, device.host.sidelane.canonicalize()?);
    let watcher = device.host.programs.join("verbs-watch.so");
    ensure!(watcher.exists(), "verbs-watch.so was not built");
    let file = |name: &str, side: usize| scratch.path().join(format!("{name}-{side}"));
    let profile = |side: usize| {
        let (side, messages) = (["client", "server"][side], watch.lengths[length]);
        out.join(format!("{}-{side}-{messages}.callgrind", watch.mode))
    };
    let config = scratch.path().join("patient.toml");
    fs::write(&config, PATIENT)?;
    let command = |side: usize| {
        let mut command = Command::new(&program);
        if watch.is_profiled[side] {
            command = callgrind::command(&program, &profile(side));
            command.env("VERBS_WATCH_FREE_POLLS", watch.free_polls.to_string());
        }
        command.env("LD_PRELOAD", &watcher).env("VERBS_WATCH_FILE", file("calls", side));
        command
    };
    let arguments = format!("{} --size=32 --count={}", watch.mode, watch.lengths[length]);
    let [mut client, mut server] =
        device.start([CLIENT, SERVER].map(command), &arguments, Some(&config))?;
    sidelane::figures(&mut client)?;
    server.interrupt()?;
    server.output()?;

    let mut sum = Tally::default();
    let counts = |&side: &usize| watch.is_profiled[side] || watch.is_profiled == [false; 2];
    for side in [CLIENT, SERVER].into_iter().filter(counts) {
        let calls = fs::read(file("calls", side)).context("no call to libibverbs was seen")?;
        let [posts, signalled, empty_polls]: [f64; 3] = serde_json::from_slice(&calls)?;
        sum.posts += posts;
        sum.signalled += signalled;
        sum.empty_polls += empty_polls;
        if watch.is_profiled[side] {
            let counted = callgrind::parse(&fs::read_to_string(profile(side))?, &program);
            ensure!(counted.own > 0, "callgrind saw none of the program's code");
            sum.instructions += counted.own as f64;
            sum.with_libc += (counted.own + counted.libc) as f64;
        }
    }
    Ok(sum)
}

fn memory(device: &Device<'_>) -> Result<f64> {
    let arguments = format!("latency --connections={CONNECTIONS} --size=1KiB --count=10000");
    let [mut client, server] = device.start(device.plain(), &arguments, None)?;
    Ok(peak_beyond_pools(device.host, &mut client, Some(server.id()))? / f64::from(1 << 20))
}

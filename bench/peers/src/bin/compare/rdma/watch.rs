//! Running programs under `verbs-watch.c` and callgrind, and reading their counts.

use std::fs;
use std::path::Path;
use std::process::Command;

use anyhow::{Context, Result, ensure};
use serde::Deserialize;

use super::callgrind;
use super::runs::{Device, PATIENCE};
use crate::process::{Process, Scratch};
use crate::sidelane;

const CLIENT: usize = 0;
const SERVER: usize = 1;
/// Connecting under callgrind on emulated CPUs takes longer than the defaults allow.
const PATIENT: &str = "[timeouts]\nconnect = '2min'\naccept = '2min'\n";

/// A run of `sidelane bench`, and how it is watched.
#[derive(Clone, Copy)]
pub struct Watch {
    /// Its profiles' names start with this.
    pub name: &'static str,
    pub arguments: &'static str,
    /// Whether the client and the server run under callgrind.
    pub is_profiled: [bool; 2],
    /// After this many empty polls in a row, a profiled side's next poll waits for a completion.
    pub free_polls: u32,
    /// For so long the server takes nothing, once the first message has come.
    pub stall_seconds: u32,
}

#[derive(Clone, Copy, Default, Deserialize)]
#[serde(default)]
pub struct Tally {
    pub posts: f64,
    pub signalled: f64,
    pub reads: f64,
    /// The posts that begin with a READ.
    pub read_posts: f64,
    pub empty_polls: f64,
    /// The most bytes that one side sent with no packet from the other between.
    pub most_unanswered: f64,
    pub instructions: f64,
    pub with_libc: f64,
}

impl Tally {
    fn read(file: &Path) -> Result<Self> {
        Ok(serde_json::from_slice(&fs::read(file).context("no call to libibverbs was seen")?)?)
    }

    fn add(&mut self, other: Self) {
        self.posts += other.posts;
        self.signalled += other.signalled;
        self.reads += other.reads;
        self.read_posts += other.read_posts;
        self.empty_polls += other.empty_polls;
        self.most_unanswered = self.most_unanswered.max(other.most_unanswered);
    }
}

fn watched(mut command: Command, device: &Device<'_>, counts: &Path) -> Result<Command> {
    let watcher = device.host.programs.join("verbs-watch.so");
    ensure!(watcher.exists(), "verbs-watch.so was not built");
    command.env("LD_PRELOAD", &watcher).env("VERBS_WATCH_FILE", counts);
    Ok(command)
}

/// The sum over the profiled sides of one run, or over both if neither is. The profiles are left
/// in `out`, for `callgrind_annotate`.
pub fn bench(device: &Device<'_>, watch: Watch, messages: u64, out: &Path) -> Result<Tally> {
    let (scratch, program) = (Scratch::new()?, device.host.sidelane.canonicalize()?);
    let counts = |side: usize| scratch.path().join(format!("calls-{side}"));
    let profile = |side: usize| {
        out.join(format!("{}-{}-{messages}.callgrind", watch.name, ["client", "server"][side]))
    };
    let config = scratch.path().join("patient.toml");
    fs::write(&config, PATIENT)?;
    let command = |side: usize| {
        let mut command = Command::new(&program);
        if watch.is_profiled[side] {
            command = callgrind::command(&program, &profile(side));
            command.env("VERBS_WATCH_FREE_POLLS", watch.free_polls.to_string());
        }
        if side == SERVER {
            command.env("VERBS_WATCH_STALL", watch.stall_seconds.to_string());
        }
        watched(command, device, &counts(side))
    };
    let arguments = format!("{} --count={messages}", watch.arguments);
    let [mut client, mut server] =
        device.start([command(CLIENT)?, command(SERVER)?], &arguments, Some(&config))?;
    sidelane::figures(&mut client)?;
    server.interrupt()?;
    server.output()?;

    let mut sum = Tally::default();
    let is_counted = |&side: &usize| watch.is_profiled[side] || watch.is_profiled == [false; 2];
    for side in [CLIENT, SERVER].into_iter().filter(is_counted) {
        sum.add(Tally::read(&counts(side))?);
        if watch.is_profiled[side] {
            let counted = callgrind::parse(&fs::read_to_string(profile(side))?, &program);
            ensure!(counted.own > 0, "callgrind saw none of the program's code");
            sum.instructions += counted.own as f64;
            sum.with_libc += (counted.own + counted.libc) as f64;
        }
    }
    Ok(sum)
}

/// One of the library's examples, which takes an address and has both sides in one process.
pub fn example(device: &Device<'_>, name: &str) -> Result<Tally> {
    let scratch = Scratch::new()?;
    let (command, counts) =
        (Command::new(device.host.programs.join(name)), scratch.path().join("calls"));
    Process::start(watched(command, device, &counts)?.arg(device.fresh_address()), PATIENCE)?
        .output()?;
    Tally::read(&counts)
}

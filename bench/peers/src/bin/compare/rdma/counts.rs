//! What Sidelane does for each message on verbs, and the memory of its connections.
//!
//! A count is the difference between a long run and a short one, over the difference in messages.
//! That leaves out starting, connecting and stopping.

use anyhow::Result;

use super::Count;
use super::runs::Device;
use super::watch::{self, Tally, Watch};
use crate::memory::peak_beyond_pools;
use crate::options::Options;
use crate::process::is_interrupted;
use crate::table::Bound::{self, AtLeast, AtMost};
use crate::work::{CONNECTIONS, Group};

/// The pieces of the example `scattered_transfer`.
const PIECES: f64 = 10_000.0;

const fn plain(name: &'static str, arguments: &'static str) -> Watch {
    Watch { name, arguments, is_profiled: [false; 2], free_polls: 0, stall_seconds: 0 }
}

/// The server receives one message and sends one, and keeps no histogram.
const fn profiled_echo(name: &'static str, arguments: &'static str) -> Watch {
    Watch { is_profiled: [false, true], ..plain(name, arguments) }
}

/// A sender that finds no completion may still have room to send, so one empty poll returns.
const PROFILED_STREAM: Watch =
    Watch { is_profiled: [true; 2], free_polls: 1, ..plain("rate", "rate --size=32") };

/// Its title, its target, and how it is read from a run.
type Line = (&'static str, Option<Bound>, fn(Tally) -> f64);

struct Counter<'a> {
    options: &'a Options,
    device: &'a Device<'a>,
    counts: Vec<Count>,
}

pub fn measure(options: &Options, device: &Device<'_>) -> Vec<Count> {
    let mut counter = Counter { options, device, counts: Vec::new() };
    counter.count_posts();
    counter.count_instructions();
    let title = "Memory beyond the pools, 1,000 connections";
    counter.once(Group::Memory, (title, " MiB", AtMost(128.0)), || memory(device));
    counter.counts
}

impl Counter<'_> {
    fn count_posts(&mut self) {
        let (device, out) = (self.device, &self.options.out);
        let lines: [Line; 2] = [
            ("Posts for each message, streaming 32 B", Some(AtMost(1.0 / 8.0)), |all| all.posts),
            ("Signalled completions for each message", Some(AtMost(1.0 / 16.0)), |all| {
                all.signalled
            }),
        ];
        self.for_each_message(
            Group::Rate,
            plain("rate", "rate --size=32"),
            [200_000, 2_200_000],
            &lines,
        );

        let stalled = Watch { stall_seconds: 2, ..plain("stalled", "rate --size=2KiB") };
        let title = "In flight to a peer that stands still, in messages of 2 KiB";
        self.once(Group::Rate, (title, " KiB", AtLeast(256.0)), || {
            Ok(watch::bench(device, stalled, 2000, out)?.most_unanswered / 1024.0)
        });
        for (title, arguments) in [
            ("READs in 1,000 round trips of 4 KiB", "latency --size=4KiB"),
            ("READs in 1,000 round trips of 8 KiB", "latency --size=8KiB"),
        ] {
            self.once(Group::Large, (title, "", AtMost(0.0)), || {
                Ok(watch::bench(device, plain("medium", arguments), 1000, out)?.reads)
            });
        }
        let title = "Posts for each scattered piece of 4 KiB";
        self.once(Group::Large, (title, "", AtMost(1.0 / 16.0)), || {
            Ok(watch::example(device, "scattered_transfer")?.read_posts / PIECES)
        });
    }

    fn count_instructions(&mut self) {
        let echoes = [1000, 11_000];
        for (title, most, watch, lengths) in [
            (
                "Instructions for 32 B sent and received, streaming",
                150.0,
                PROFILED_STREAM,
                [20_000, 220_000],
            ),
            (
                "Instructions for a lone 32 B received and answered",
                450.0,
                profiled_echo("latency", "latency --size=32"),
                echoes,
            ),
            (
                "Instructions for a lone 32 B call received and answered",
                600.0,
                profiled_echo("call", "latency --op=call --size=32"),
                echoes,
            ),
        ] {
            let lines: [Line; 3] = [
                (title, Some(AtMost(most)), |tally| tally.instructions),
                ("… with its calls to the C library", None, |tally| tally.with_libc),
                ("… empty polls among them", None, |tally| tally.empty_polls),
            ];
            self.for_each_message(Group::Instructions, watch, lengths, &lines);
        }
    }

    fn is_wanted(&self, group: Group, title: &str) -> bool {
        let is_wanted = self.options.includes(group) && !is_interrupted();
        if is_wanted {
            eprintln!("compare: {title}");
        }
        is_wanted
    }

    fn once(
        &mut self,
        group: Group,
        (title, unit, target): (&'static str, &'static str, Bound),
        measure: impl FnOnce() -> Result<f64>,
    ) {
        if self.is_wanted(group, title) {
            let figure = measure().map_err(|error| format!("{error:#}"));
            self.counts.push(Count::new(title, unit, Some(target), figure));
        }
    }

    fn for_each_message(&mut self, group: Group, watch: Watch, lengths: [u64; 2], lines: &[Line]) {
        if !self.is_wanted(group, lines[0].0) {
            return;
        }
        let run = |messages| watch::bench(self.device, watch, messages, &self.options.out);
        let runs = run(lengths[0]).and_then(|short| Ok((short, run(lengths[1])?)));
        let runs = runs.map_err(|error| format!("{error:#}"));
        let messages = (lengths[1] - lengths[0]) as f64;
        self.counts.extend(lines.iter().map(|&(title, target, pick)| {
            let figure = runs.clone().map(|(short, long)| (pick(long) - pick(short)) / messages);
            Count::new(title, "", target, figure)
        }));
    }
}

fn memory(device: &Device<'_>) -> Result<f64> {
    let arguments = format!("latency --connections={CONNECTIONS} --size=1KiB --count=10000");
    let [mut client, server] = device.start(device.plain(), &arguments, None)?;
    Ok(peak_beyond_pools(device.host, &mut client, Some(server.id()))? / f64::from(1 << 20))
}

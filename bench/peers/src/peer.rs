//! The life of a contestant's process. It connects, prints a line, and sleeps until it reads one.
//! After the run it prints again and sleeps again. So the floor can be read right beside the run,
//! with neither set-up nor tear-down in between.

use std::io::stdin;
use std::path::PathBuf;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use clap::Args;
use hdrhistogram::Histogram;
use rustix::thread::{CpuSet, sched_setaffinity};
use serde_json::{Value, json};

use crate::clock::Clock;
use crate::exchange::End;
use crate::link::{Receiver, Sender};
use crate::payload::Pattern;

const WARM_UP: Duration = Duration::from_millis(100);
pub const CONNECT_TIMEOUT: Duration = Duration::from_secs(15);
/// The clock is read between batches, which grow until one takes this long.
const BATCH_NS: u64 = 200_000;

#[derive(Args, Clone)]
pub struct Options {
    /// Be the passive side
    #[arg(long)]
    pub server: bool,
    /// An empty directory in which the two sides meet
    #[arg(long)]
    pub dir: PathBuf,
    #[arg(long)]
    pub core: usize,
    #[arg(long)]
    pub size: usize,
    /// Write and check every byte, not only the ends of payloads over 256 bytes
    #[arg(long)]
    pub verify: bool,
    /// Send one way
    #[arg(long)]
    pub stream: bool,
    /// Publish, or as the server be so many subscribers
    #[arg(long, conflicts_with = "stream")]
    pub subscribers: Option<usize>,
    /// Over TCP, sleep while there is nothing to do
    #[arg(long)]
    pub sleep: bool,
    /// Begin this many round trips a second
    #[arg(long, conflicts_with = "stream")]
    pub rate: Option<u64>,
    #[arg(long)]
    pub milliseconds: u64,
    /// `pause` instructions after a poll that found nothing, or a stream's that caught up
    #[arg(long, default_value_t = 1)]
    pub pauses: u32,
}

pub fn pin(core: usize) -> Result<()> {
    ensure!(core < CpuSet::MAX_CPU, "there is no core {core}");
    let mut cores = CpuSet::new();
    cores.set(core);
    sched_setaffinity(None, &cores).with_context(|| format!("cannot run on core {core}"))
}

/// Tries until the other side has done its part of the set-up.
pub fn wait_for<T>(what: &str, mut attempt: impl FnMut() -> Result<Option<T>>) -> Result<T> {
    let start = Instant::now();
    loop {
        if let Some(found) = attempt()? {
            return Ok(found);
        }
        ensure!(start.elapsed() < CONNECT_TIMEOUT, "gave up waiting for {what}");
        std::thread::sleep(Duration::from_millis(1));
    }
}

impl Options {
    /// Runs one side. `about` says what the contestant is, for the legend.
    pub fn run(&self, link: (impl Sender, impl Receiver), about: &str) -> Result<()> {
        let pattern = Pattern::new(self.size, self.verify);
        self.run_with(link, move || pattern, about)
    }

    pub fn run_with(
        &self,
        link: (impl Sender, impl Receiver),
        pattern: impl Fn() -> Pattern + Copy,
        about: &str,
    ) -> Result<()> {
        let mut end = End::new(link, pattern, self.pauses);
        let clock = Clock::new();
        self.on_cue(about, || {
            match (self.server, self.stream) {
                (true, true) => end.serve::<false>(),
                (true, false) => end.serve::<true>(),
                (false, _) => {
                    let length = Duration::from_millis(self.milliseconds);
                    self.spell(&mut end, &clock, length.min(WARM_UP))?;
                    return self.spell(&mut end, &clock, length);
                }
            }
            Ok(Value::Null)
        })
    }

    /// Says that this side is ready, runs when told to, prints the figures and waits to be ended.
    pub fn on_cue(&self, about: &str, run: impl FnOnce() -> Result<Value>) -> Result<()> {
        println!("{about}");
        ensure!(stdin().read_line(&mut String::new())? > 0, "nobody said when to start");
        println!("{}", run()?);
        stdin().read_line(&mut String::new())?;
        Ok(())
    }

    /// Gives its figures under the keys of `sidelane bench --json`.
    fn spell(
        &self,
        end: &mut End<impl Sender, impl Receiver, impl Fn() -> Pattern + Copy>,
        clock: &Clock,
        length: Duration,
    ) -> Result<Value> {
        if let Some(rate) = self.rate {
            let mut times = Histogram::new_with_bounds(1, 3_600_000_000_000, 3)?;
            let count = ((length.as_secs_f64() * rate as f64) as u64).max(1);
            let start = clock.now();
            end.paced(count, rate, clock, &mut times);
            let seconds = (clock.now() - start) as f64 / 1e9;
            end.tally();
            let at = |quantile| times.value_at_quantile(quantile);
            return Ok(json!({
                "messages": count,
                "messages_per_s": count as f64 / seconds,
                "round_trip_ns":
                    { "mean": times.mean(), "p50": at(0.5), "p99": at(0.99), "p99_9": at(0.999) },
            }));
        }
        let start = clock.now();
        let (mut now, mut messages, mut batch) = (start, 0, 1);
        while u128::from(now - start) < length.as_nanos() {
            if self.stream {
                end.stream(batch)
            } else {
                end.round_trips(batch)
            }
            messages += batch;
            let before = std::mem::replace(&mut now, clock.now());
            if now - before < BATCH_NS {
                batch *= 2;
            }
        }
        end.tally();
        // A stream has arrived only when the server says so.
        let elapsed = (if self.stream { clock.now() } else { now } - start) as f64;
        let mut figures =
            json!({ "messages": messages, "messages_per_s": messages as f64 * 1e9 / elapsed });
        if !self.stream {
            figures["round_trip_ns"] = json!({ "mean": elapsed / messages as f64 });
        }
        Ok(figures)
    }
}

//! A run's results, as JSON and as text.

use std::fmt;

use serde::Serialize;
use sidelane::Transport;

use crate::client::Measurement;
use crate::{Clock, Mode, Recorder, Workload};

/// The version of the JSON form.
const FORMAT: u32 = 1;
const BAR_WIDTH: u64 = 40;
const MAX_ROWS: usize = 16;

/// Where one side of a run was.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct Placement {
    /// The core that it was pinned to.
    pub core: Option<usize>,
    /// `spin`, `adaptive` or `sleep`.
    pub idle: String,
    /// The size of its pool's pages, in bytes.
    pub page_size: usize,
    /// The kind of those pages, in words.
    pub pages: String,
}

/// Times in nanoseconds. The mean is the run's length over its count, and so is exact.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
#[allow(missing_docs)]
pub struct Percentiles {
    pub mean: f64,
    pub min: u64,
    pub p50: u64,
    pub p90: u64,
    pub p99: u64,
    pub p99_9: u64,
    pub p99_99: u64,
    pub max: u64,
}

/// What a run measured. It displays as text, and serialises as the object that `--json` prints.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct Report {
    /// The version of the serialised form.
    pub format: u32,
    /// `shm` or `rdma`.
    pub transport: String,
    /// The operation's name.
    pub op: String,
    /// The bytes in each.
    pub size: usize,
    /// Whether every byte was written and checked.
    pub verify: bool,
    /// The round trips, or the operations of a stream.
    pub messages: u64,
    /// The payloads that either side found wrong or missing, warm-up included.
    pub errors: u64,
    /// The run's length.
    pub seconds: f64,
    /// `messages` over `seconds`.
    pub messages_per_s: f64,
    /// That times `size`.
    pub bytes_per_s: f64,
    /// For a latency run.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub round_trip_ns: Option<Percentiles>,
    /// The measuring side.
    pub client: Placement,
    /// The other side.
    pub server: Placement,
    /// The clock's name.
    pub clock: String,
    /// What one reading of it costs.
    pub clock_read_ns: f64,
    /// What may have spoiled the figures.
    pub warnings: Vec<String>,
    #[serde(skip)]
    round_trips: Recorder,
}

impl Report {
    pub(crate) fn new(
        transport: Transport,
        workload: Workload,
        measurement: Measurement,
        client: Placement,
        mut warnings: Vec<String>,
        clock: &Clock,
    ) -> Self {
        let Measurement { messages, errors, elapsed_ns, round_trips, server } = measurement;
        let seconds = elapsed_ns.max(1) as f64 / 1e9;
        let at = |percent| round_trips.0.value_at_percentile(percent);
        if transport == Transport::Shm && client.core.is_some() && client.core == server.core {
            warnings
                .push("it shares its core with the server; name another with --cores".to_owned());
        }
        Self {
            format: FORMAT,
            transport: transport.to_string(),
            op: workload.op.name().to_owned(),
            size: workload.size,
            verify: workload.verify,
            messages,
            errors,
            seconds,
            messages_per_s: messages as f64 / seconds,
            bytes_per_s: messages as f64 * workload.size as f64 / seconds,
            round_trip_ns: (workload.mode == Mode::Latency).then(|| Percentiles {
                mean: elapsed_ns as f64 / messages as f64,
                min: round_trips.0.min(),
                p50: at(50.0),
                p90: at(90.0),
                p99: at(99.0),
                p99_9: at(99.9),
                p99_99: at(99.99),
                max: round_trips.0.max(),
            }),
            client,
            server,
            clock: clock.name().to_owned(),
            clock_read_ns: clock.cost(),
            warnings,
            round_trips,
        }
    }

    /// Rows of equal ratio from the fastest time to p99.9, and one more for the rest.
    fn write_histogram(&self, f: &mut fmt::Formatter<'_>, times: &Percentiles) -> fmt::Result {
        let (low, high) = (times.min.max(1) as f64, times.p99_9 as f64 + 1.0);
        let edge =
            |row: usize| (low * (high / low).powf(row as f64 / MAX_ROWS as f64)).round() as u64;
        let mut rows: Vec<(u64, u64)> = (0..=MAX_ROWS).map(|row| (edge(row), 0)).collect();
        rows.dedup();
        for bucket in self.round_trips.0.iter_recorded() {
            let row = rows
                .partition_point(|(from, _)| *from <= bucket.value_iterated_to())
                .saturating_sub(1);
            rows[row].1 += bucket.count_at_value();
        }
        let tallest = rows.iter().map(|(_, count)| *count).max().unwrap_or(0).max(1);
        writeln!(f, "\n{:>12}  {:>7}", "from", "share")?;
        for (from, count) in rows {
            let bar = "#".repeat((count * BAR_WIDTH).div_ceil(tallest) as usize);
            let line = format!(
                "{:>12}  {:6.2}%  {bar}",
                time(from as f64),
                100.0 * count as f64 / self.messages as f64
            );
            writeln!(f, "{}", line.trim_end())?;
        }
        Ok(())
    }
}

impl fmt::Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { op, size, transport, messages, seconds, errors, .. } = self;
        let noun = if self.round_trip_ns.is_some() { "round trips" } else { "operations" };
        writeln!(
            f,
            "{op}, {size} bytes over {transport}: {messages} {noun} in {seconds:.3} s, {errors} errors"
        )?;
        writeln!(f, "  client  {}\n  server  {}", self.client, self.server)?;
        writeln!(f, "  clock   {}, {} a reading", self.clock, time(self.clock_read_ns))?;
        let (rate, bandwidth) = (
            scaled(self.messages_per_s, &["", "k", "M", "G"]),
            scaled(self.bytes_per_s, &["B", "kB", "MB", "GB", "TB", "PB"]),
        );
        writeln!(f, "  rate    {rate}/s, {bandwidth}/s")?;
        let Some(times) = &self.round_trip_ns else { return Ok(()) };
        let Percentiles { mean, min, p50, p90, p99, p99_9, p99_99, max } = *times;
        let columns = [
            ("min", min),
            ("p50", p50),
            ("p90", p90),
            ("p99", p99),
            ("p99.9", p99_9),
            ("p99.99", p99_99),
            ("max", max),
        ];
        let names: String = columns.iter().map(|(name, _)| format!("{name:>9}")).collect();
        let values: String =
            columns.iter().map(|(_, value)| format!("{:>9}", time(*value as f64))).collect();
        writeln!(f, "\n{:>12}{names}\n{:>12}{values}", "mean", time(mean))?;
        self.write_histogram(f, times)
    }
}

impl fmt::Display for Placement {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let core = self.core.map_or("not pinned".to_owned(), |core| format!("core {core}"));
        write!(f, "{core}, {}, {}", self.idle, self.pages)
    }
}

fn time(nanoseconds: f64) -> String {
    if nanoseconds < 999.5 {
        format!("{nanoseconds:.0} ns")
    } else {
        scaled(nanoseconds, &["ns", "µs", "ms", "s"])
    }
}

/// Three significant figures, in the unit that suits. Each unit is a thousand of the one before.
fn scaled(mut value: f64, units: &[&str]) -> String {
    let mut unit = 0;
    while value >= 999.5 && unit + 1 < units.len() {
        (value, unit) = (value / 1000.0, unit + 1);
    }
    let decimals = [9.995, 99.95].iter().filter(|limit| value < **limit).count();
    format!("{value:.decimals$} {}", units[unit]).trim_end().to_owned()
}

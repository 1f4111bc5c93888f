//! A report as a terminal shows it.

use std::fmt;

use super::units::{self, plain, time};
use super::{Percentiles, Placement, Rate, Report};

const BAR_WIDTH: u64 = 40;
const MAX_ROWS: usize = 16;

impl Report {
    /// The connections and the number in flight, unless they are the usual ones.
    pub(crate) fn load(&self) -> Vec<String> {
        let Self { connections, idle_connections, .. } = *self;
        let in_flight = self.in_flight.unwrap_or(0);
        let parts = [
            (connections > 1, format!("{connections} connections")),
            (idle_connections > 0, format!("{idle_connections} idle connections")),
            (in_flight > 1, format!("at most {in_flight} in flight")),
        ];
        parts.into_iter().filter(|(is_shown, _)| *is_shown).map(|(_, part)| part).collect()
    }

    /// The lines that all the runs of a sweep have in common.
    pub(crate) fn write_setting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        for (side, placement) in [("client", &self.client), ("server", &self.server)] {
            placement.iter().try_for_each(|placement| writeln!(f, "  {side}  {placement}"))?;
        }
        if !self.load().is_empty() {
            writeln!(f, "  load    {}", self.load().join(", "))?;
        }
        writeln!(f, "  clock   {}, {} a reading", plain(&self.clock), time(self.clock_read_ns))
    }

    fn write_pace(&self, f: &mut fmt::Formatter<'_>, rate: Rate) -> fmt::Result {
        let verdict = if rate.held { "held" } else { "NOT HELD" };
        write!(f, "  asked   {}, {verdict}", units::rate(rate.asked_per_s))?;
        match rate.scheduled.saturating_sub(self.messages) {
            0 => writeln!(f)?,
            missing => writeln!(f, "; {missing} more were due, and are not in the times")?,
        }
        let end = if self.delay_ns.is_some() { "it had gone" } else { "its answer" };
        writeln!(f, "  times   from when each was due until {end}")
    }

    /// Rows of equal ratio from the fastest time to p99.9, and one more for the rest.
    fn write_histogram(&self, f: &mut fmt::Formatter<'_>, times: &Percentiles) -> fmt::Result {
        let histogram = self.timeline.total();
        if histogram.is_empty() {
            return Ok(());
        }
        let (low, high) = (times.min.max(1) as f64, times.p99_9 as f64 + 1.0);
        let edge =
            |row: usize| (low * (high / low).powf(row as f64 / MAX_ROWS as f64)).round() as u64;
        let mut rows: Vec<(u64, u64)> = (0..=MAX_ROWS).map(|row| (edge(row), 0)).collect();
        rows.dedup();
        for bucket in histogram.iter_recorded() {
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
        let Self { size, messages, seconds, errors, .. } = self;
        let (op, transport) = (plain(&self.op), plain(&self.transport));
        let noun = if self.round_trip_ns.is_some() { "round trips" } else { "operations" };
        let ending = if self.interrupted { ", interrupted" } else { "" };
        writeln!(
            f,
            "{op}, {size} bytes over {transport}: {messages} {noun} in {seconds:.3} s, {errors} errors{ending}"
        )?;
        self.write_setting(f)?;
        let (rate, bandwidth) =
            (units::rate(self.messages_per_s), units::bandwidth(self.bytes_per_s));
        writeln!(f, "  rate    {rate}, {bandwidth}")?;
        self.rate.map_or(Ok(()), |rate| self.write_pace(f, rate))?;
        let Some(times) = &self.times() else { return Ok(()) };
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
        write!(f, "{core}, {}, {}", plain(&self.idle), plain(&self.pages))
    }
}

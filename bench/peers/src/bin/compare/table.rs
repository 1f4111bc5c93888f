//! Markdown tables, and how figures and verdicts are written in them.

use std::fmt;

const MIB: f64 = (1 << 20) as f64;

#[derive(Clone, Copy)]
pub enum Bound {
    AtMost(f64),
    Below(f64),
    AtLeast(f64),
    Above(f64),
}

/// A target, and what was measured against it.
pub struct Check {
    bound: Bound,
    unit: String,
    value: Option<f64>,
    /// Why the figures can show it to be missed, but not to be met.
    doubt: Option<&'static str>,
}

impl Check {
    pub fn new(bound: Bound, unit: &str, value: Option<f64>) -> Self {
        Self { bound, unit: unit.to_owned(), value, doubt: None }
    }

    pub fn ratio(bound: Bound, other: &str, ratio: Option<f64>) -> Self {
        Self::new(bound, &format!(" × {other}"), ratio)
    }

    pub fn mebibytes(most: f64, bytes: Option<f64>) -> Self {
        Self::new(Bound::AtMost(most), " MiB", bytes.map(|bytes| bytes / MIB))
    }

    pub fn unproven(self, doubt: &'static str) -> Self {
        Self { doubt: self.doubt.or(Some(doubt)), ..self }
    }
}

impl fmt::Display for Check {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (sign, limit, holds): (_, _, fn(&f64, &f64) -> bool) = match self.bound {
            Bound::AtMost(limit) => ("≤", limit, f64::le),
            Bound::Below(limit) => ("<", limit, f64::lt),
            Bound::AtLeast(limit) => ("≥", limit, f64::ge),
            Bound::Above(limit) => (">", limit, f64::gt),
        };
        write!(out, "{sign} {limit}{}: ", self.unit)?;
        let Some(value) = self.value else { return write!(out, "no figure") };
        let verdict =
            if holds(&value, &limit) { self.doubt.unwrap_or("met") } else { "**missed**" };
        let shown = if (0.1..1.0).contains(&value) { format!("{value:.2}") } else { number(value) };
        write!(out, "{shown}, {verdict}")
    }
}

/// To three significant figures, or whole.
pub fn number(value: f64) -> String {
    let places = if value == 0.0 { 0.0 } else { 2.0 - (value.abs() * 1.0005).log10().floor() };
    format!("{value:.*}", places.clamp(0.0, 6.0) as usize)
}

pub fn time(nanoseconds: f64) -> String {
    match nanoseconds {
        ..999.5 => format!("{nanoseconds:.0} ns"),
        ..999_500.0 => format!("{} µs", number(nanoseconds / 1e3)),
        _ => format!("{} ms", number(nanoseconds / 1e6)),
    }
}

pub fn rate(per_second: f64) -> String {
    format!("{} M/s", number(per_second / 1e6))
}

pub fn bandwidth(bytes_per_second: f64) -> String {
    format!("{} GB/s", number(bytes_per_second / 1e9))
}

pub fn mebibytes(bytes: f64) -> String {
    format!("{} MiB", number(bytes / MIB))
}

/// `5`, or `3–7` for counts that differ.
pub fn count_range(counts: impl Iterator<Item = usize> + Clone) -> String {
    match (counts.clone().min().unwrap_or(0), counts.max().unwrap_or(0)) {
        (least, most) if least == most => least.to_string(),
        (least, most) => format!("{least}–{most}"),
    }
}

/// The first row is the heading. Every column but the last is padded, to be read on a terminal too.
pub fn markdown(rows: &[Vec<String>]) -> String {
    let columns = rows[0].len();
    let widest = |column: usize| rows.iter().map(|row| row[column].chars().count()).max();
    let widths: Vec<_> =
        (0..columns).map(|at| widest(at).filter(|_| at + 1 < columns).unwrap_or(0)).collect();
    let rule = widths.iter().map(|&width| "-".repeat(width.max(3))).collect();
    let line = |row: &Vec<String>| {
        let cells = row.iter().zip(&widths).map(|(cell, &width)| format!("| {cell:width$} "));
        cells.collect::<String>() + "|\n"
    };
    [&rows[0], &rule].into_iter().chain(&rows[1..]).map(line).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn times_have_three_figures_and_a_unit() {
        let times = [72.4, 999.6, 68_250.0, 2_345_678.0].map(time);
        assert_eq!(times, ["72 ns", "1.00 µs", "68.2 µs", "2.35 ms"]);
    }
}

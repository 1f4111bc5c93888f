//! Option values as people type them.

use std::time::Duration;

use clap::builder::{PossibleValuesParser, TypedValueParser};
use sidelane_bench::{Op, Workload};

use crate::sweep::{self, Sweep};

pub fn parse_sizes(text: &str) -> Result<Sweep, String> {
    let Sweep(exact) = sweep::parse(text, |size| parse_size(size).map(|size| size as f64))?;
    // A factor can give fractions of a byte, of which several round to the same size.
    let alike = exact.chunk_by(|a, b| a != b && a.round() == b.round());
    Ok(Sweep(alike.map(|sizes| sizes[0].round()).collect()))
}

pub fn parse_rates(text: &str) -> Result<Sweep, String> {
    sweep::parse(text, parse_rate)
}

fn parse_size(text: &str) -> Result<usize, String> {
    let size = sidelane::parse_size(text).map_err(|error| error.to_string())?;
    if size <= Workload::MAX_SIZE { Ok(size) } else { Err("the most is 1GiB".to_owned()) }
}

/// Reads `1000`, `1_000`, `1k`, `2.5M/s`, `1e6` or `0.5`.
fn parse_rate(text: &str) -> Result<f64, String> {
    let number = text.trim().trim_end_matches("/s").replace('_', "");
    // A small `m` is left out: it could as well mean a thousandth, or a minute.
    let prefixes = [("k", "e3"), ("K", "e3"), ("M", "e6"), ("G", "e9"), ("", "")];
    let with_exponent = prefixes.iter().find_map(|(prefix, exponent)| {
        Some(format!("{}{exponent}", number.strip_suffix(prefix)?.trim_end()))
    });
    let rate = with_exponent.and_then(|number| number.parse::<f64>().ok());
    rate.filter(|rate| rate.is_finite() && *rate > 0.0).ok_or_else(|| {
        format!("{text:?} is not a rate; write a number above zero, such as 500, 20k or 1.5M")
    })
}

pub fn op_parser() -> impl TypedValueParser<Value = Op> {
    let named =
        |name: String| Op::ALL.iter().copied().find(|op| op.name() == name).ok_or("unknown");
    PossibleValuesParser::new(Op::ALL.iter().map(|op| op.name())).try_map(named)
}

pub fn parse_number(text: &str) -> Result<u64, &'static str> {
    text.trim().replace('_', "").parse().map_err(|_| "write a whole number")
}

pub fn parse_count(text: &str) -> Result<u64, &'static str> {
    parse_number(text).ok().filter(|count| *count > 0).ok_or("write a whole number of at least 1")
}

pub fn parse_length(text: &str) -> Result<Duration, String> {
    let time = sidelane::parse_duration(text).map_err(|error| error.to_string())?;
    if time.is_zero() { Err("write a time above zero, such as 5s".to_owned()) } else { Ok(time) }
}

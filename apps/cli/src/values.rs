//! Option values as people type them.

use sidelane_bench::Workload;

pub fn parse_size(text: &str) -> Result<usize, String> {
    let size = sidelane::parse_size(text).map_err(|error| error.to_string())?;
    if size <= Workload::MAX_SIZE { Ok(size) } else { Err("the most is 1GiB".to_owned()) }
}

/// Reads `1000`, `1_000`, `1k`, `2.5M/s`, `1e6` or `0.5`.
pub fn parse_rate(text: &str) -> Result<f64, String> {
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

//! Lists and ranges of option values.

/// The most runs of one command.
pub const MAX_RUNS: usize = 256;

/// The values that an option takes, in the order given.
#[derive(Clone, Debug, PartialEq)]
pub struct Sweep(pub Vec<f64>);

enum Stride {
    Add(f64),
    Multiply(f64),
}

/// Reads values and ranges between commas. A range such as `8..1KiB` has both its ends, and doubles
/// unless it ends in a factor (`x10`) or a step (`+8`).
pub fn parse(text: &str, value: impl Fn(&str) -> Result<f64, String>) -> Result<Sweep, String> {
    let mut values = Vec::new();
    for (at, item) in text.trim().trim_end_matches(',').split(',').map(str::trim).enumerate() {
        if at > 0 && matches!(item.as_bytes(), [b'0', b'0'..=b'9', ..]) {
            return Err("a comma separates values; write a thousand as 1000 or 1_000".to_owned());
        }
        match item.split_once("..") {
            Some((first, rest)) => values.extend(range(first, rest, &value)?),
            None => values.push(value(item)?),
        }
        if values.len() > MAX_RUNS {
            return Err(format!("a sweep has at most {MAX_RUNS} runs; take longer steps"));
        }
    }
    Ok(Sweep(values))
}

/// Stops once it is too long.
fn range(
    first: &str,
    rest: &str,
    value: impl Fn(&str) -> Result<f64, String>,
) -> Result<Vec<f64>, String> {
    let rest = rest.trim_start_matches('=');
    // The plus of an exponent, as in 1e+6, begins no step.
    let sign =
        rest.rmatch_indices(['x', '*', '+']).find(|(at, _)| !rest[..*at].ends_with(['e', 'E']));
    let (last, stride) = match sign {
        None => (rest, Stride::Multiply(2.0)),
        Some((at, "+")) => (&rest[..at], Stride::Add(value(&rest[at + 1..])?)),
        Some((at, _)) => {
            let factor = rest[at + 1..].trim().parse().ok().filter(|factor| *factor > 1.0);
            (&rest[..at], Stride::Multiply(factor.ok_or("write a factor above 1, such as x10")?))
        }
    };
    let (first, last) = (value(first)?, value(last.trim_end().trim_end_matches(':'))?);
    match stride {
        _ if first > last => return Err("the range runs backwards; put the lower end first".into()),
        Stride::Add(0.0) => return Err("write a step above 0".into()),
        Stride::Multiply(_) if first == 0.0 => {
            return Err("multiplying 0 leads nowhere; write it as in 0,1..64 or 0..64+8".into());
        }
        _ => {}
    }
    let series = (0..=MAX_RUNS as i32).map(|step| match stride {
        Stride::Add(size) => first + size * f64::from(step),
        Stride::Multiply(factor) => first * factor.powi(step),
    });
    // A value that misses the end only by rounding is the end.
    Ok(series.take_while(|value| *value < last * (1.0 - 1e-12)).chain([last]).collect())
}

#[cfg(test)]
mod tests {
    use crate::values::{parse_rates, parse_sizes};

    #[test]
    fn lists_and_ranges_read_as_people_type_them() {
        let sizes: [(&str, &[f64]); 6] = [
            ("8, 64,4KiB,", &[8.0, 64.0, 4096.0]),
            ("0,8..40", &[0.0, 8.0, 16.0, 32.0, 40.0]),
            ("1K..=16KiB:x4", &[1024.0, 4096.0, 16384.0]),
            ("0 .. 16 + 8", &[0.0, 8.0, 16.0]),
            ("1..3x1.2", &[1.0, 2.0, 3.0]),
            ("7..7", &[7.0]),
        ];
        for (text, values) in sizes {
            assert_eq!(parse_sizes(text).unwrap().0, values, "{text}");
        }
        for text in ["1000", "1_000", "1k", "1 K/s", "0.001M", "1e3", "1e+3"] {
            assert_eq!(parse_rates(text).unwrap().0, [1000.0], "{text}");
        }
        assert_eq!(parse_rates("0.5..1e+2*10").unwrap().0, [0.5, 5.0, 50.0, 100.0]);
        assert_eq!(parse_rates("0.1..0.4+0.1").unwrap().0.len(), 4);
    }

    #[test]
    fn mistakes_are_refused() {
        for text in
            ["", "8,,9", "1,024", "9..8", "0..8", "8..", "1..8x1", "1..8+0", "1..1M+1", "2GiB"]
        {
            assert!(parse_sizes(text).is_err(), "{text}");
        }
        for text in ["0", "-1", "nan", "inf", "1m", "1,000", "1e999", "1..2xnan", "1..2x1.0000001"]
        {
            assert!(parse_rates(text).is_err(), "{text}");
        }
    }
}

//! Quantities and other people's text, in the form that is shown.

pub(crate) fn time(nanoseconds: f64) -> String {
    if nanoseconds < 999.5 {
        format!("{nanoseconds:.0} ns")
    } else {
        scaled(nanoseconds, &["ns", "µs", "ms", "s"])
    }
}

pub(crate) fn rate(per_second: f64) -> String {
    scaled(per_second, &["/s", "k/s", "M/s", "G/s", "T/s", "P/s"]).replace(" /", "/")
}

pub(crate) fn bandwidth(bytes_per_second: f64) -> String {
    scaled(bytes_per_second, &["B/s", "kB/s", "MB/s", "GB/s", "TB/s", "PB/s"])
}

/// Exact, in the largest unit that divides it.
pub(crate) fn size(bytes: usize) -> String {
    let units = [(30, "GiB"), (20, "MiB"), (10, "KiB")];
    let unit = units.iter().find(|(shift, _)| bytes > 0 && bytes.trailing_zeros() >= *shift);
    unit.map_or(format!("{bytes} B"), |(shift, unit)| format!("{} {unit}", bytes >> shift))
}

/// Three significant figures, in the unit that suits. Each unit is a thousand of the one before.
fn scaled(mut value: f64, units: &[&str]) -> String {
    let mut unit = 0;
    while value >= 999.5 && unit + 1 < units.len() {
        (value, unit) = (value / 1000.0, unit + 1);
    }
    let limits = [0.9995, 9.995, 99.95];
    let decimals = limits.iter().filter(|limit| value > 0.0 && value < **limit).count();
    format!("{value:.decimals$} {}", units[unit])
}

/// One line of text that can neither steer a terminal nor break a file's syntax.
pub(crate) fn plain(text: &str) -> String {
    let is_special = |c: char| {
        c.is_control()
            || matches!(c, '\u{2028}'..='\u{202e}' | '\u{2066}'..='\u{2069}' | '\u{fffe}' | '\u{ffff}')
    };
    let show = |c: char| if is_special(c) { c.escape_default().to_string() } else { c.to_string() };
    text.chars().map(show).collect()
}

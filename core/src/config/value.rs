//! Reading single values as people write them, and writing them back.

use std::net::IpAddr;
use std::path::PathBuf;
use std::time::Duration;

use crate::base::is_plain;
use crate::{Error, Idle, Policy, Result, Transport};

/// A value from a file, or from [`ConfigBuilder::set`](crate::ConfigBuilder::set). Numbers and
/// booleans are kept as text, so that quoting one changes nothing.
#[derive(Clone, Debug)]
pub(super) enum Value {
    One(String),
    List(Vec<String>),
}

pub(super) type Read<T> = Result<T, String>;

impl Value {
    fn text(&self) -> Read<&str> {
        match self {
            Self::One(text) => Ok(text.trim()),
            Self::List(_) => Err("a list is not allowed here; give one value".to_owned()),
        }
    }

    fn joined(&self) -> String {
        match self {
            Self::One(text) => text.clone(),
            Self::List(items) => items.join(","),
        }
    }

    fn choice<T: Copy>(&self, choices: &[(&str, T)]) -> Read<T> {
        let text = self.text()?;
        let found = choices.iter().find(|(name, _)| name.eq_ignore_ascii_case(text));
        found.map(|(_, value)| *value).ok_or_else(|| {
            let names: Vec<&str> = choices.iter().map(|(name, _)| *name).collect();
            format!("{text:?} is not a choice; write one of {}", names.join(", "))
        })
    }
}

/// How one kind of value is read and shown.
pub(super) trait Kind<T> {
    fn read(value: &Value) -> Read<T>;
    /// As TOML, or `None` for a setting that is not set.
    fn show(value: &T) -> Option<String>;
}

macro_rules! kinds {
    ($($kind:ident: $type:ty, |$value:ident| $read:expr, $show:expr;)*) => {$(
        pub(super) struct $kind;

        impl Kind<$type> for $kind {
            fn read($value: &Value) -> Read<$type> {
                $read
            }

            fn show($value: &$type) -> Option<String> {
                Some($show)
            }
        }

        impl Kind<Option<$type>> for $kind {
            fn read(value: &Value) -> Read<Option<$type>> {
                <Self as Kind<$type>>::read(value).map(Some)
            }

            fn show(value: &Option<$type>) -> Option<String> {
                <Self as Kind<$type>>::show(value.as_ref()?)
            }
        }
    )*};
}

const IDLES: [(&str, Idle); 3] =
    [("spin", Idle::Spin), ("adaptive", Idle::Adaptive), ("sleep", Idle::Sleep)];
const POLICIES: [(&str, Policy); 3] =
    [("require", Policy::Require), ("prefer", Policy::Prefer), ("off", Policy::Off)];
const TRANSPORTS: [(&str, Transport); 4] = [
    ("shm", Transport::Shm),
    ("rdma", Transport::Rdma),
    ("tcp", Transport::Tcp),
    ("tls", Transport::Tls),
];

kinds! {
    Count: usize, |value| read_count(value.text()?), value.to_string();
    Size: usize, |value| read_size(value.text()?), format!("{:?}", show_size(*value));
    Time: Duration, |value| read_duration(value.text()?), format!("{:?}", show_duration(*value));
    Flag: bool, |value| value.choice(&[("true", true), ("false", false)]), value.to_string();
    Idling: Idle, |value| value.choice(&IDLES), format!("\"{value:?}\"").to_lowercase();
    Insistence: Policy, |value| value.choice(&POLICIES), format!("\"{value:?}\"").to_lowercase();
    Ip: IpAddr, |value| read_ip(value.text()?), format!("\"{value}\"");
    File: PathBuf, |value| read_path(value.text()?), quoted(&value.to_string_lossy());
    Host: String, |value| read_host(value.text()?), quoted(value);
    Transports: Vec<Transport>, |value| read_transports(value), format!("{:?}", Vec::from_iter(value.iter().map(Transport::to_string)));
    Cores: Vec<usize>, |value| read_cores(&value.joined()), format!("{value:?}");
    Users: Vec<u32>, |value| read_ids(value, "user", user_id), format!("{value:?}");
    Groups: Vec<u32>, |value| read_ids(value, "group", group_id), format!("{value:?}");
}

fn read_count(text: &str) -> Read<usize> {
    let count = text.replace('_', "").parse();
    count.map_err(|_| format!("{text:?} is not a count; write a whole number, such as 4"))
}

fn read_ip(text: &str) -> Read<IpAddr> {
    text.parse().map_err(|_| format!("{text:?} is not an IP address; write one with no port"))
}

/// The text is not repeated, since it may be a private key.
fn read_path(text: &str) -> Read<PathBuf> {
    if text.is_empty() || text.contains(char::is_control) || text.contains("-----BEGIN") {
        return Err("this is not a path; name a file, and keep the PEM text in that".to_owned());
    }
    Ok(text.into())
}

fn read_host(text: &str) -> Read<String> {
    let bare = text.trim_start_matches('[').trim_end_matches(']');
    if is_plain(bare) || bare.parse::<IpAddr>().is_ok() {
        return Ok(bare.to_owned());
    }
    Err(format!("{text:?} is not a host; write a name or an IP address, with no port"))
}

/// A string of JSON's is one of TOML's.
fn quoted(text: &str) -> String {
    serde_json::Value::from(text).to_string()
}

pub(super) fn is_for_auto(transport: &Transport) -> bool {
    TRANSPORTS.iter().any(|(_, named)| named == transport)
}

fn read_transports(value: &Value) -> Read<Vec<Transport>> {
    let text = value.joined();
    let names = text.split(',').map(str::trim).filter(|name| !name.is_empty());
    names.map(|name| Value::One(name.to_owned()).choice(&TRANSPORTS)).collect()
}

fn read_cores(text: &str) -> Read<Vec<usize>> {
    sidelane_polling::parse_core_list(text).map_err(|error| error.to_string())
}

fn user_id(name: &str) -> Option<u32> {
    Some(uzers::get_user_by_name(name)?.uid())
}

fn group_id(name: &str) -> Option<u32> {
    Some(uzers::get_group_by_name(name)?.gid())
}

fn read_ids(value: &Value, noun: &str, look_up: fn(&str) -> Option<u32>) -> Read<Vec<u32>> {
    let id = |name: &str| {
        let id = name.parse().ok().or_else(|| look_up(name));
        id.ok_or_else(|| format!("there is no {noun} {name:?}; give a known name or a numeric id"))
    };
    value.joined().split(',').map(str::trim).filter(|name| !name.is_empty()).map(id).collect()
}

/// Reads a number, which may have a fraction, and scales it exactly by the unit that follows.
fn read_scaled(text: &str, scale_of: impl Fn(&str) -> Option<u64>) -> Option<u64> {
    let text = text.replace('_', "").to_lowercase();
    let (number, unit) = text.split_at(text.find(char::is_alphabetic).unwrap_or(text.len()));
    let (whole, fraction) = number.trim().split_once('.').unwrap_or((number.trim(), ""));
    let digits: u128 = format!("{whole}{fraction}").parse().ok()?;
    let divisor = 10_u128.checked_pow(fraction.len().try_into().ok()?)?;
    let scale = scale_of(unit.trim())?;
    let scaled = digits.checked_mul(scale.into())?;
    // "1.000" bytes may well mean a thousand.
    let exact = scaled.is_multiple_of(divisor) && (scale > 1 || fraction.is_empty());
    exact.then(|| (scaled / divisor).try_into().ok())?
}

fn read_size(text: &str) -> Read<usize> {
    let scale_of = |unit: &str| match unit {
        "" | "b" | "byte" | "bytes" => Some(1),
        _ => {
            let (prefix, rest) = unit.split_at_checked(1)?;
            let power = "kmgt".find(prefix)? + 1;
            ["", "i", "b", "ib"].contains(&rest).then_some(1 << (10 * power))
        }
    };
    let size = read_scaled(text, scale_of).map(|size| size as usize);
    size.ok_or_else(|| format!("{text:?} is not a size; write whole bytes, such as 4096 or 64MiB"))
}

fn read_duration(text: &str) -> Read<Duration> {
    if text == "0" || text.eq_ignore_ascii_case("off") {
        return Ok(Duration::ZERO);
    }
    let scale_of = |unit: &str| match unit {
        "ns" => Some(1),
        "us" | "µs" | "μs" => Some(1_000),
        "ms" => Some(1_000_000),
        "s" | "sec" | "secs" | "second" | "seconds" => Some(1_000_000_000),
        "m" | "min" | "minute" | "minutes" => Some(60_000_000_000),
        "h" | "hour" | "hours" => Some(3_600_000_000_000),
        _ => None,
    };
    let time = read_scaled(text, scale_of).map(Duration::from_nanos);
    time.ok_or_else(|| format!("{text:?} is not a time; write it with a unit, such as 5s or 200us"))
}

pub(crate) fn show_size(bytes: usize) -> String {
    let units = [(30, "GiB"), (20, "MiB"), (10, "KiB")];
    match units.iter().find(|(shift, _)| bytes > 0 && bytes.is_multiple_of(1 << shift)) {
        Some((shift, unit)) => format!("{}{unit}", bytes >> shift),
        None => bytes.to_string(),
    }
}

fn show_duration(time: Duration) -> String {
    if time.is_zero() { "off".to_owned() } else { format!("{time:?}").replace('µ', "u") }
}

/// Reads a size as the configuration does: `4096`, `64MiB`, `64 MiB` or `64M`. Every unit is a
/// power of 1,024.
///
/// # Errors
///
/// [`Error::Invalid`].
pub fn parse_size(text: &str) -> Result<usize> {
    read_size(text.trim()).map_err(Error::Invalid)
}

/// Reads a time as the configuration does: `200us`, `1.5s` or `2min`.
///
/// # Errors
///
/// [`Error::Invalid`].
pub fn parse_duration(text: &str) -> Result<Duration> {
    read_duration(text.trim()).map_err(Error::Invalid)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn sizes() {
        for text in ["64MiB", "64 MiB", "64M", "64mb", "64Mi", "67_108_864", "0.0625GiB", "65536k"]
        {
            assert_eq!(parse_size(text), Ok(64 << 20), "{text}");
        }
        for text in
            ["", "MiB", "-1", "1,024", "1.000", "0.1KiB", "64 bits", "1e3", "9999999999T", "4é"]
        {
            assert!(parse_size(text).is_err(), "{text}");
        }
    }

    #[test]
    fn times() {
        for text in ["1.5s", "1500 ms", "1500000µs", "0.025MIN"] {
            assert_eq!(parse_duration(text), Ok(Duration::from_millis(1500)), "{text}");
        }
        assert!(parse_duration("5").is_err() && parse_duration("-5s").is_err());
    }
}

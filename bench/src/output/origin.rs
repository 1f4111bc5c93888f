//! Where and how results came about.

use serde::{Deserialize, Serialize};
use sidelane::Config;

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub(super) struct Origin {
    pub(super) command: String,
    pub(super) version: String,
    pub(super) machine: Machine,
    /// The effective settings, as TOML.
    pub(super) config: String,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub(super) struct Machine {
    pub(super) host: String,
    pub(super) kernel: String,
    pub(super) cpu: String,
    /// The hardware threads that are online.
    pub(super) threads: usize,
    pub(super) memory_bytes: u64,
}

impl Origin {
    pub(super) fn here(config: &Config) -> Self {
        let words: Vec<String> =
            std::env::args_os().map(|word| shell_word(&word.to_string_lossy())).collect();
        Self {
            command: words.join(" "),
            version: env!("CARGO_PKG_VERSION").to_owned(),
            machine: Machine::here(),
            config: config.to_toml(),
        }
    }
}

impl Machine {
    fn here() -> Self {
        let (names, system) = (rustix::system::uname(), rustix::system::sysinfo());
        let cpus = std::fs::read_to_string("/proc/cpuinfo").unwrap_or_default();
        let values = |key: &'static str| {
            let fields = cpus.lines().filter_map(|line| line.split_once(':'));
            fields.filter(move |(name, _)| name.trim() == key).map(|(_, value)| value.trim())
        };
        let architecture = names.machine().to_string_lossy();
        Self {
            host: names.nodename().to_string_lossy().into_owned(),
            kernel: format!("Linux {}", names.release().to_string_lossy()),
            cpu: values("model name").next().unwrap_or(&architecture).to_owned(),
            threads: values("processor").count(),
            memory_bytes: system.totalram * u64::from(system.mem_unit),
        }
    }
}

/// Quoted, if a shell would otherwise change it.
fn shell_word(word: &str) -> String {
    let is_safe = |c: char| c.is_ascii_alphanumeric() || "-_./:,=+@%".contains(c);
    match !word.is_empty() && word.chars().all(is_safe) {
        true => word.to_owned(),
        false => format!("'{}'", word.replace('\'', r"'\''")),
    }
}

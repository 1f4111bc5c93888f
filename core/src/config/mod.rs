//! The configuration: one TOML file, or a builder with the same settings.

mod embedded;
mod environment;
mod file;
mod named;
mod service_links;
mod settings;
mod value;

use std::collections::HashMap;
use std::path::Path;
use std::str::FromStr;
use std::sync::Arc;

pub use named::NamedWorker;
pub(crate) use settings::Settings;
use value::Value;
pub(crate) use value::show_size;
pub use value::{parse_duration, parse_size};

use crate::{Error, Policy, Result, Transport};

/// Checked settings for endpoints and workers. Cheap to clone.
///
/// ```
/// use sidelane::{Config, Idle};
///
/// let parsed: Config = "[workers]\ncores = \"2-3\"\nidle = \"sleep\"".parse()?;
/// let built = Config::builder().cores(&[2, 3]).idle(Idle::Sleep).build()?;
/// assert_eq!(parsed.to_toml(), built.to_toml());
/// # Ok::<(), sidelane::Error>(())
/// ```
#[derive(Clone, Debug, Default)]
pub struct Config {
    pub(crate) settings: Arc<Settings>,
    origins: Arc<Origins>,
}

/// Where each key was set, such as `app.toml:3`.
type Origins = HashMap<String, String>;

impl Config {
    /// A builder that starts from the defaults.
    pub fn builder() -> ConfigBuilder {
        ConfigBuilder::default()
    }

    /// Reads a TOML file, and lets [variables](ConfigBuilder::env) override it.
    ///
    /// # Errors
    ///
    /// [`Error::Invalid`], with the line or the variable, the cause and the remedy.
    pub fn load(path: impl AsRef<Path>) -> Result<Self> {
        Self::load_table(path, "")
    }

    /// As [`load`](Self::load), from one table of the service's own file, such as `sidelane` or
    /// `net.sidelane`. The rest of the file is left alone.
    ///
    /// # Errors
    ///
    /// As [`load`](Self::load), and if the file has no such table.
    pub fn load_table(path: impl AsRef<Path>, table: &str) -> Result<Self> {
        let path = path.as_ref();
        let mut builder = file::parse(&file::read(path)?, &format!("{}:", path.display()), table)?;
        let directory = path.parent().unwrap_or(path);
        builder.settings.paths().for_each(|named| *named = directory.join(&named));
        builder.env().build()
    }

    /// The defaults, overridden by [variables](ConfigBuilder::env).
    ///
    /// # Errors
    ///
    /// As [`load`](Self::load).
    pub fn from_env() -> Result<Self> {
        Self::builder().env().build()
    }

    /// A builder that starts from these settings.
    pub fn to_builder(&self) -> ConfigBuilder {
        let (settings, origins) = ((*self.settings).clone(), (*self.origins).clone());
        ConfigBuilder { settings, origins, error: None }
    }

    /// The cores that `workers.cores` names, if any.
    pub fn cores(&self) -> &[usize] {
        &self.settings.cores
    }

    /// The setting `workers.pinning`.
    pub fn pinning(&self) -> Policy {
        self.settings.pinning
    }

    /// The setting of a key that holds a count or a size, such as `pool.size`, if it is set.
    pub fn number(&self, key: &str) -> Option<usize> {
        parse_size(&self.shown(key)?).ok()
    }

    /// The setting of a key that holds a time, such as `timeouts.accept`.
    pub fn duration(&self, key: &str) -> Option<std::time::Duration> {
        parse_duration(&self.shown(key)?).ok()
    }

    fn shown(&self, key: &str) -> Option<String> {
        let (_, shown) = self.settings.shown().into_iter().find(|(known, _)| *known == key)?;
        Some(shown?.trim_matches('"').to_owned())
    }

    /// The effective settings, as a file that reads back the same.
    pub fn to_toml(&self) -> String {
        let mut text = String::new();
        let mut current = "";
        for (key, value) in self.settings.shown() {
            let (table, name) = key.split_once('.').unwrap_or_default();
            if table != std::mem::replace(&mut current, table) {
                text += &format!("\n[{table}]\n");
            }
            if let Some(value) = value.filter(|value| value != "[]") {
                text += &format!("{name} = {value}\n");
            }
        }
        self.settings.named.iter().for_each(|worker| text += &worker.to_toml());
        text.trim_start().to_owned()
    }

    /// An error about `key`, which says where that was set.
    pub(crate) fn invalid(&self, key: &str, cause: impl std::fmt::Display) -> Error {
        invalid(&self.origins, key, &cause.to_string())
    }
}

impl FromStr for Config {
    type Err = Error;

    fn from_str(toml: &str) -> Result<Self> {
        file::parse(toml, "line ", "")?.build()
    }
}

/// Makes a [`Config`]. Each method has the key of the same setting in a file.
#[derive(Clone, Debug, Default)]
pub struct ConfigBuilder {
    settings: Settings,
    origins: Origins,
    error: Option<Error>,
}

impl ConfigBuilder {
    /// Sets any key from text, such as `set("pool.size", "1GiB")`. A mistake is reported by
    /// [`build`](Self::build).
    #[must_use]
    pub fn set(mut self, key: &str, value: &str) -> Self {
        self.origins.remove(key);
        let outcome = self.assign(key, &Value::One(value.to_owned()));
        self.error = self.error.or(outcome.err());
        self
    }

    /// As [`set`](Self::set), but it reports a mistake at once. Only [`build`](Self::build) checks
    /// ranges, and keys against each other.
    ///
    /// # Errors
    ///
    /// [`Error::Invalid`], for an unknown key or a value of the wrong kind.
    pub fn try_set(self, key: &str, value: &str) -> Result<Self> {
        let mut builder = self.set(key, value);
        builder.error.take().map_or(Ok(builder), Err)
    }

    /// Adds a worker with a name and settings of its own.
    #[must_use]
    pub fn worker(mut self, worker: NamedWorker) -> Self {
        self.settings.named.push(worker);
        self
    }

    /// Forgets `cores`, `count` and the named workers, so that they can be given anew.
    #[must_use]
    pub fn clear_workers(mut self) -> Self {
        (self.settings.cores, self.settings.count) = (Vec::new(), None);
        self.settings.named.clear();
        self.origins.retain(|key, _| !["workers.cores", "workers.count"].contains(&key.as_str()));
        self
    }

    /// Checks the settings.
    ///
    /// # Errors
    ///
    /// [`Error::Invalid`], with the key, the cause and the remedy.
    pub fn build(mut self) -> Result<Config> {
        if let Some(error) = self.error {
            return Err(error);
        }
        // The files are read again later, when the process may have changed its directory.
        for path in self.settings.paths() {
            *path = std::path::absolute(&path).unwrap_or_else(|_| path.clone());
        }
        check(&self.settings).map_err(|(key, cause)| invalid(&self.origins, &key, &cause))?;
        Ok(Config { settings: Arc::new(self.settings), origins: Arc::new(self.origins) })
    }

    fn assign(&mut self, key: &str, value: &Value) -> Result<()> {
        let outcome = match key.strip_prefix(named::PREFIX) {
            Some(rest) => Some(named::assign(&mut self.settings.named, rest, value)),
            None => self.settings.assign(key, value),
        };
        let outcome = outcome.unwrap_or_else(|| Err(unknown_key(key, Settings::KEYS)));
        outcome.map_err(|cause| invalid(&self.origins, key, &cause))
    }
}

fn check(settings: &Settings) -> Result<(), (String, String)> {
    settings.check_ranges()?;
    let fail = |key: &str, cause: String| Err((key.to_owned(), cause));
    if !settings.cores.is_empty() && settings.count.is_some() {
        return fail("workers.count", "workers.cores is set too; keep one of them".to_owned());
    }
    let (small, ring) = (settings.small_message, settings.ring_for(0));
    for (key, size) in [("connection.small_message", small), ("connection.ring", ring)] {
        if !size.is_power_of_two() {
            let next = show_size(size.next_power_of_two());
            return fail(key, format!("{size} is not a power of two; try {next}"));
        }
    }
    if ring < 4 * small {
        let least = show_size(4 * small);
        return fail(
            "connection.ring",
            format!(
                "a ring must hold four small messages; set connection.ring to at least {least}"
            ),
        );
    }
    check_tls(settings).or_else(|(key, cause)| fail(key, cause.to_owned()))?;
    check_auto(&settings.auto_transports)
        .or_else(|cause| fail("auto.transports", cause.to_owned()))?;
    named::check(&settings.named)
}

fn check_auto(listed: &[Transport]) -> Result<(), &'static str> {
    if listed.is_empty() || !listed.iter().all(value::is_for_auto) {
        Err("list one or more of shm, rdma, and tcp or tls")
    } else if listed.contains(&Transport::Tcp) && listed.contains(&Transport::Tls) {
        Err("with tcp beside tls, anyone could go round TLS; keep one of them")
    } else {
        Ok(())
    }
}

fn check_tls(settings: &Settings) -> Result<(), (&'static str, &'static str)> {
    match (&settings.tls_certificate, &settings.tls_key, &settings.tls_authority) {
        (Some(_), None, _) => Err(("tls.certificate", "it needs its private key; set tls.key")),
        (None, Some(_), _) => Err(("tls.key", "it needs its certificate; set tls.certificate")),
        (.., None) if settings.tls_client_certificates != Policy::Off => {
            Err(("tls.client_certificates", "nothing says who may sign them; set tls.authority"))
        }
        _ => Ok(()),
    }
}

fn invalid(origins: &Origins, key: &str, cause: &str) -> Error {
    let place = origins.get(key).map(|place| format!("{place}: ")).unwrap_or_default();
    Error::Invalid(format!("{place}{}: {cause}", key.escape_debug()))
}

/// Suggests the nearest key, also when the right name stands in the wrong table.
fn unknown_key(key: &str, known: &[&str]) -> String {
    let key = key.to_lowercase();
    let name = |key: &str| key.rsplit('.').next().unwrap_or_default().to_owned();
    let distance = |candidate: &&&str| {
        let whole = strsim::damerau_levenshtein(&key, candidate);
        (whole.min(strsim::damerau_levenshtein(&name(&key), &name(candidate)) + 2), whole)
    };
    format!("unknown key; did you mean {}?", known.iter().min_by_key(distance).unwrap_or(&""))
}

#[cfg(test)]
mod tests;

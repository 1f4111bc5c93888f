//! Workers with a name and settings of their own: `[workers.named.NAME]`.

use super::settings::{POOL_SIZES, Settings, within};
use super::unknown_key;
use super::value::{Count, Idling, Insistence, Kind, Read, Size, Value};
use crate::{Idle, Policy};

pub(super) const PREFIX: &str = "workers.named.";
pub(super) const KEYS: [&str; 5] = ["core", "idle", "pool.size", "pool.hugepages", "pool.numa"];

/// A worker that differs from the rest. What it does not set, it takes from the configuration.
#[derive(Clone, Debug, Default, PartialEq)]
#[must_use]
pub struct NamedWorker {
    pub(crate) name: String,
    pub(crate) core: Option<usize>,
    idle: Option<Idle>,
    pool_size: Option<usize>,
    hugepages: Option<Policy>,
    numa: Option<Policy>,
}

impl NamedWorker {
    /// A worker called `name`, of letters, digits, `-` and `_`, on a core that is picked for it.
    pub fn new(name: impl Into<String>) -> Self {
        Self { name: name.into(), ..Self::default() }
    }

    /// Its core.
    pub fn core(self, core: usize) -> Self {
        Self { core: Some(core), ..self }
    }

    /// What it does when it has no work.
    pub fn idle(self, idle: Idle) -> Self {
        Self { idle: Some(idle), ..self }
    }

    /// The bytes in its pool.
    pub fn pool_size(self, bytes: usize) -> Self {
        Self { pool_size: Some(bytes), ..self }
    }

    /// Whether its pool must be on hugepages.
    pub fn hugepages(self, policy: Policy) -> Self {
        Self { hugepages: Some(policy), ..self }
    }

    /// Whether its pool must be on its NUMA node.
    pub fn numa(self, policy: Policy) -> Self {
        Self { numa: Some(policy), ..self }
    }

    pub(crate) fn settings(&self, common: &Settings) -> Settings {
        Settings {
            idle: self.idle.unwrap_or(common.idle),
            pool_size: self.pool_size.unwrap_or(common.pool_size),
            hugepages: self.hugepages.unwrap_or(common.hugepages),
            numa: self.numa.unwrap_or(common.numa),
            ..common.clone()
        }
    }

    pub(crate) fn key(&self, key: &str) -> String {
        format!("{PREFIX}{}.{key}", self.name)
    }

    pub(super) fn to_toml(&self) -> String {
        let values = [
            Count::show(&self.core),
            Idling::show(&self.idle),
            Size::show(&self.pool_size),
            Insistence::show(&self.hugepages),
            Insistence::show(&self.numa),
        ];
        let lines = KEYS
            .iter()
            .zip(values)
            .filter_map(|(key, value)| Some(format!("{key} = {}\n", value?)));
        format!("\n[{PREFIX}{}]\n{}", self.name, lines.collect::<String>())
    }
}

pub(super) fn find_or_add<'a>(
    workers: &'a mut Vec<NamedWorker>,
    name: &str,
) -> &'a mut NamedWorker {
    let at = workers.iter().position(|worker| worker.name == name).unwrap_or_else(|| {
        workers.push(NamedWorker::new(name));
        workers.len() - 1
    });
    &mut workers[at]
}

/// `path` is `NAME.KEY`.
pub(super) fn assign(workers: &mut Vec<NamedWorker>, path: &str, value: &Value) -> Read<()> {
    let (name, key) =
        path.split_once('.').ok_or("a named worker is a table; write [workers.named.NAME]")?;
    let worker = find_or_add(workers, name);
    match key {
        "core" => worker.core = Count::read(value)?,
        "idle" => worker.idle = Idling::read(value)?,
        "pool.size" => worker.pool_size = Size::read(value)?,
        "pool.hugepages" => worker.hugepages = Insistence::read(value)?,
        "pool.numa" => worker.numa = Insistence::read(value)?,
        _ => return Err(unknown_key(key, &KEYS)),
    }
    Ok(())
}

pub(super) fn check(workers: &[NamedWorker]) -> Result<(), (String, String)> {
    for (at, worker) in workers.iter().enumerate() {
        let fail = |cause: &str| Err((format!("{PREFIX}{}", worker.name), cause.to_owned()));
        let legal = |c: char| c.is_ascii_alphanumeric() || "-_".contains(c);
        if worker.name.is_empty() || !worker.name.chars().all(legal) {
            return fail("this is not a worker's name; use letters, digits, - and _");
        }
        if workers[..at].iter().any(|earlier| earlier.name == worker.name) {
            return fail("two workers have this name; rename one");
        }
        if let Some(size) = &worker.pool_size {
            within::<Size, _>(size, POOL_SIZES)
                .map_err(|cause| (worker.key("pool.size"), cause))?;
        }
    }
    Ok(())
}

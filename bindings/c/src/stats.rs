//! Counters.

use std::ffi::{c_char, c_int};

use crate::arguments::{Out, Text, give_text, required};
use crate::endpoint::{Endpoint, on_endpoint};
use crate::failure::{Failed, free, guard};
use crate::runtime::{Runtime, no_such_worker};

pub struct Stats(sidelane::stats::Stats);

#[unsafe(no_mangle)]
extern "C" fn sidelane_endpoint_stats(
    endpoint: Option<&Endpoint>,
    stats: Out<Box<Stats>>,
) -> c_int {
    on_endpoint(endpoint, |_, core| stats.fill("stats", || Ok(Box::new(Stats(core.stats())))))
}

#[unsafe(no_mangle)]
extern "C" fn sidelane_runtime_stats(runtime: Option<&Runtime>, stats: Out<Box<Stats>>) -> c_int {
    let make = || Ok(Box::new(Stats(required(runtime, "runtime")?.stats.clone())));
    guard(|| stats.fill("stats", make))
}

#[unsafe(no_mangle)]
extern "C" fn sidelane_stats_free(stats: Option<Box<Stats>>) {
    free(stats);
}

#[unsafe(no_mangle)]
extern "C" fn sidelane_stats_get(
    stats: Option<&Stats>,
    worker: usize,
    key: Text,
    value: Out<u64>,
) -> c_int {
    guard(|| {
        let (workers, key) = (required(stats, "stats")?.0.snapshot().workers, key.get("key")?);
        let found = workers.get(worker).ok_or_else(|| no_such_worker(worker, workers.len()))?;
        let unknown =
            || Failed::invalid(format_args!("a worker has no whole number called {key:?}"));
        value.fill("value", || serde_json::json!(found)[key].as_u64().ok_or_else(unknown))
    })
}

#[unsafe(no_mangle)]
extern "C" fn sidelane_stats_to_json(stats: Option<&Stats>, text: Out<*mut c_char>) -> c_int {
    let make = || give_text(serde_json::json!(required(stats, "stats")?.0.snapshot()));
    guard(|| text.fill("text", make))
}

#[unsafe(no_mangle)]
extern "C" fn sidelane_stats_to_prometheus(stats: Option<&Stats>, text: Out<*mut c_char>) -> c_int {
    guard(|| {
        text.fill("text", || give_text(required(stats, "stats")?.0.snapshot().to_prometheus()))
    })
}

//! Calls' counters: how long they take, and why they fail.

use std::collections::BTreeMap;
use std::fmt::Write;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::Worker;
use super::meters::Meter;
use super::prometheus::{COUNTER, label, seconds, write_family, write_heading};
use crate::CallError;
use crate::base::{CAUSE_LABELS, LIBRARY_CODES};

/// 1, 2 and 5 in each decade, from 500 ns to 10 s.
const BOUNDS_NS: [u64; 23] = {
    let (mut bounds, mut at) = ([500; 23], 1);
    while at < bounds.len() {
        bounds[at] = if at % 3 == 0 { bounds[at - 1] / 2 * 5 } else { bounds[at - 1] * 2 };
        at += 1;
    }
    bounds
};

/// One endpoint's calls, on all its connections, open or closed.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Calls {
    /// How long its own have taken, from their sending until their end, whatever that was. Streamed
    /// calls are left out.
    pub latency: Histogram,
    /// How many of its own have ended in a [`CallError`]: by that error's variant in snake case, and
    /// then by its [`Cause`](crate::Cause) or its code. The library's codes go by their names in lower
    /// case, and all others as `application`.
    pub failures: BTreeMap<String, BTreeMap<String, u64>>,
    /// How many of its peers' it has failed, by the code's name.
    pub failures_sent: BTreeMap<String, u64>,
}

/// Times, of which a sample was measured. Up to 128 calls a second are all timed. Of more, about as many
/// are picked at random, and each counts for the calls that were made since the one before.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Histogram {
    /// The longest time in each bucket but the last, which has no bound.
    pub bounds_ns: Vec<u64>,
    /// The calls in each bucket alone.
    pub counts: Vec<u64>,
    /// The sum of those calls' times.
    pub sum_ns: f64,
    /// The calls that were really timed.
    pub samples: u64,
}

/// Failures are counted from any thread, since a handle's task meets some by itself.
#[derive(Default)]
pub(crate) struct CallMeters {
    buckets: [Meter; BOUNDS_NS.len() + 1],
    /// The bits of a float, since a whole number of nanoseconds could overflow within weeks.
    sum_ns: Meter,
    samples: Meter,
    never_sent: [AtomicU64; CAUSE_LABELS.len()],
    outcome_unknown: [AtomicU64; CAUSE_LABELS.len()],
    failed: ByCode,
    failures_sent: ByCode,
}

impl CallMeters {
    pub(crate) fn note_latency(&self, latency: Duration, weight: u64) {
        let ns = latency.as_nanos() as u64;
        self.buckets[BOUNDS_NS.partition_point(|bound| *bound < ns)].add(weight);
        self.sum_ns.set((f64::from_bits(self.sum_ns.get()) + ns as f64 * weight as f64).to_bits());
        self.samples.add(1);
    }

    /// One of this side's calls has ended so.
    #[cold]
    pub(crate) fn note_failure(&self, error: &CallError) {
        let count = match error {
            CallError::NeverSent(cause) => &self.never_sent[cause.index()],
            CallError::OutcomeUnknown(cause) => &self.outcome_unknown[cause.index()],
            CallError::Failed { code, .. } => &self.failed[code_index(*code)],
        };
        count.fetch_add(1, Relaxed);
    }

    pub(crate) fn note_failure_sent(&self, code: u32) {
        self.failures_sent[code_index(code)].fetch_add(1, Relaxed);
    }

    pub(super) fn read(&self) -> Calls {
        let failures = [
            ("never_sent", by_label(CAUSE_LABELS, &self.never_sent)),
            ("outcome_unknown", by_label(CAUSE_LABELS, &self.outcome_unknown)),
            ("failed", by_label(code_labels(), &self.failed)),
        ];
        let failures = failures.into_iter().filter(|(_, causes)| !causes.is_empty());
        Calls {
            latency: Histogram {
                bounds_ns: BOUNDS_NS.to_vec(),
                counts: self.buckets.iter().map(Meter::get).collect(),
                sum_ns: f64::from_bits(self.sum_ns.get()),
                samples: self.samples.get(),
            },
            failures: failures.map(|(error, causes)| (error.to_owned(), causes)).collect(),
            failures_sent: by_label(code_labels(), &self.failures_sent),
        }
    }
}

/// A count for each of the library's codes, and then one for all others.
type ByCode = [AtomicU64; LIBRARY_CODES.len() + 1];

fn code_index(code: u32) -> usize {
    LIBRARY_CODES.iter().take_while(|(known, _)| *known != code).count()
}

fn code_labels() -> impl Iterator<Item = &'static str> {
    LIBRARY_CODES.into_iter().map(|(_, label)| label).chain(["application"])
}

fn by_label(
    labels: impl IntoIterator<Item = &'static str>,
    counts: &[AtomicU64],
) -> BTreeMap<String, u64> {
    let all = labels.into_iter().zip(counts).map(|(label, count)| (label, count.load(Relaxed)));
    all.filter(|(_, count)| *count > 0).map(|(label, count)| (label.to_string(), count)).collect()
}

/// `workers` are given with their labels.
pub(super) fn write_prometheus(text: &mut String, workers: &[(String, &Worker)]) {
    let (mut failures, mut sent, mut samples) = (Vec::new(), Vec::new(), Vec::new());
    write_heading(text, ("call_seconds", "histogram", "How long calls took, from a sample."));
    for (labels, Worker { calls, .. }) in workers {
        write_histogram(text, labels, &calls.latency);
        samples.push((labels, calls.latency.samples as f64));
        for (error, causes) in &calls.failures {
            failures.extend(by_cause(&format!("{labels},{}", label("error", error)), causes));
        }
        sent.extend(by_cause(labels, &calls.failures_sent));
    }
    let heading = ("call_samples_total", COUNTER, "Calls that were timed.");
    write_family(text, heading, samples.into_iter());
    let heading = ("call_failures_total", COUNTER, "Calls of this side that ended in an error.");
    write_family(text, heading, failures.iter().map(|(labels, count)| (labels, *count)));
    let heading = ("call_failures_sent_total", COUNTER, "Calls of peers that this side failed.");
    write_family(text, heading, sent.iter().map(|(labels, count)| (labels, *count)));
}

fn by_cause(labels: &str, counts: &BTreeMap<String, u64>) -> Vec<(String, f64)> {
    let series =
        |(cause, count): (_, &u64)| (format!("{labels},{}", label("cause", cause)), *count as f64);
    counts.iter().map(series).collect()
}

fn write_histogram(text: &mut String, labels: &str, histogram: &Histogram) {
    let bounds = histogram.bounds_ns.iter().map(|ns| seconds(*ns).to_string());
    let mut calls = 0;
    for (bound, count) in bounds.chain(["+Inf".to_owned()]).zip(&histogram.counts) {
        calls += count;
        let _ = writeln!(text, "sidelane_call_seconds_bucket{{{labels},le=\"{bound}\"}} {calls}");
    }
    let _ = writeln!(text, "sidelane_call_seconds_sum{{{labels}}} {}", histogram.sum_ns / 1e9);
    let _ = writeln!(text, "sidelane_call_seconds_count{{{labels}}} {calls}");
}

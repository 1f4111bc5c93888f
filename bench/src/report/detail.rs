//! What the plots are drawn from.

use serde::{Deserialize, Serialize};

use crate::timeline::{Timeline, Times, time_at};

/// Points of the curve from one "nine" to the next.
const POINTS_PER_DECADE: f64 = 40.0;

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub(crate) struct Detail {
    /// Pairs of a quantile and its time in nanoseconds.
    pub(crate) percentiles: Vec<(f64, u64)>,
    pub(crate) intervals: Vec<Interval>,
}

/// The operations that finished in part of a run.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub(crate) struct Interval {
    pub(crate) from_s: f64,
    pub(crate) until_s: f64,
    pub(crate) messages: u64,
    pub(crate) p50_ns: u64,
    pub(crate) p99_ns: u64,
    pub(crate) max_ns: u64,
}

impl Detail {
    pub(crate) fn new(total: &Times, timeline: &Timeline) -> Self {
        // The curve ends where one sample is left, and that is the slowest.
        let decades = (total.len().max(2) as f64).log10();
        let quantile = |decades: f64| 1.0 - 0.1_f64.powf(decades);
        let steps = (0..).map(|step| f64::from(step) / POINTS_PER_DECADE);
        let quantiles = steps.take_while(|at| *at < decades).map(quantile);
        let curve = quantiles.map(|at| (at, time_at(total, at)));
        let curve = curve.chain([(quantile(decades), total.max())]);
        let intervals = timeline.intervals().map(|(span, times)| Interval {
            from_s: span.from_ns as f64 / 1e9,
            until_s: span.until_ns as f64 / 1e9,
            messages: times.len(),
            p50_ns: time_at(&times, 0.5),
            p99_ns: time_at(&times, 0.99),
            max_ns: times.max(),
        });
        Self {
            percentiles: curve.filter(|_| !total.is_empty()).collect(),
            intervals: intervals.collect(),
        }
    }
}

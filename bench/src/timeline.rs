//! A run's histograms over time, in bounded memory.

use hdrhistogram::Histogram;
use hdrhistogram::serialization::{Deserializer, Serializer, V2Serializer};

/// An hour. Longer times are recorded as this.
const LONGEST_NS: u64 = 3_600_000_000_000;
/// Beyond this many, neighbours are merged.
pub(crate) const MAX_INTERVALS: usize = 300;

/// A histogram of nanoseconds.
pub(crate) type Times = Histogram<u64>;

pub(crate) fn empty_times() -> Times {
    Histogram::new_with_bounds(1, LONGEST_NS, 3).expect("the bounds are valid")
}

/// The time at the nearest rank, as HdrHistogram's C and Python implementations choose it.
pub(crate) fn time_at(times: &Times, quantile: f64) -> u64 {
    let count = times.len().max(1) as f64;
    let rank = (quantile * count).round().max(1.0);
    times.value_at_quantile((rank - 0.5) / count)
}

/// Part of a run, counted from its start.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Span {
    pub(crate) from_ns: u64,
    pub(crate) until_ns: u64,
}

impl Span {
    pub(crate) fn length_ns(self) -> u64 {
        self.until_ns - self.from_ns
    }
}

/// The intervals in which something was recorded, each packed into a few kilobytes.
#[derive(Clone, Debug, Default)]
pub(crate) struct Timeline(Vec<(Span, Box<[u8]>)>);

impl Timeline {
    pub(crate) fn push(&mut self, span: Span, times: &Times) {
        if !times.is_empty() {
            self.0.push((span, pack(times)));
        }
        if self.0.len() > MAX_INTERVALS {
            self.merge_narrowest_pair();
        }
    }

    /// The end of a run leaves a sliver with a few times, whose percentiles would mislead.
    pub(crate) fn absorb_sliver(&mut self) {
        if let [.., (before, _), (last, _)] = self.0[..]
            && before.until_ns == last.from_ns
            && last.length_ns() < before.length_ns() / 2
        {
            self.merge_with_next(self.0.len() - 2);
        }
    }

    /// One pair at a time, so that this thread never keeps a core from a worker for long.
    fn merge_narrowest_pair(&mut self) {
        if let Some(at) = (0..self.0.len() - 1).min_by_key(|at| self.joined(*at).length_ns()) {
            self.merge_with_next(at);
        }
    }

    fn joined(&self, at: usize) -> Span {
        Span { until_ns: self.0[at + 1].0.until_ns, ..self.0[at].0 }
    }

    fn merge_with_next(&mut self, at: usize) {
        let (span, (_, later)) = (self.joined(at), self.0.remove(at + 1));
        self.0[at] = (span, pack(&(unpack(&self.0[at].1) + unpack(&later))));
    }

    pub(crate) fn intervals(&self) -> impl Iterator<Item = (Span, Times)> {
        self.0.iter().map(|(span, packed)| (*span, unpack(packed)))
    }

    pub(crate) fn total(&self) -> Times {
        self.intervals().fold(empty_times(), |total, (_, times)| total + times)
    }
}

fn pack(times: &Times) -> Box<[u8]> {
    let mut packed = Vec::new();
    V2Serializer::new()
        .serialize(times, &mut packed)
        .expect("the counts fit, and so does a vector");
    packed.into()
}

fn unpack(mut packed: &[u8]) -> Times {
    Deserializer::new().deserialize(&mut packed).expect("it was packed here")
}

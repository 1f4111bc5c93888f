use hdrhistogram::Histogram;

/// An hour. Longer times are recorded as this.
const LONGEST_NS: u64 = 3_600_000_000_000;

/// A histogram of times to three significant figures, which never allocates while it records.
#[derive(Clone, Debug)]
pub struct Recorder(pub(crate) Histogram<u64>);

impl Recorder {
    /// An empty one.
    pub fn new() -> Self {
        Self(Histogram::new_with_bounds(1, LONGEST_NS, 3).expect("the bounds are valid"))
    }

    /// Records one time.
    #[inline]
    pub fn record(&mut self, nanoseconds: u64) {
        self.0.saturating_record(nanoseconds);
    }
}

impl Default for Recorder {
    fn default() -> Self {
        Self::new()
    }
}

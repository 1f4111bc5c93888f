//! The two text formats that HdrHistogram's own tools read.

use std::time::{Duration, UNIX_EPOCH};

use hdrhistogram::serialization::V2DeflateSerializer;
use hdrhistogram::serialization::interval_log::IntervalLogWriterBuilder;

use crate::Report;
use crate::report::units::plain;

/// Rows between one percentile and that with half as many beyond it, as those tools print.
const TICKS_PER_HALF_DISTANCE: u32 = 5;
const LEGEND: &str =
    r#""StartTimestamp","Interval_Length","Interval_Max","Interval_Compressed_Histogram""#;

/// The percentile distribution, in microseconds.
pub(super) fn percentile_file(run: &Report) -> String {
    let times = run.timeline.total();
    let mut text = format!(
        "{:>12} {:>14} {:>10} {:>14}\n\n",
        "Value", "Percentile", "TotalCount", "1/(1-Percentile)"
    );
    let mut count = 0;
    for row in times.iter_quantiles(TICKS_PER_HALF_DISTANCE) {
        count += row.count_since_last_iteration();
        let (value, quantile) = (row.value_iterated_to() as f64 / 1e3, row.quantile_iterated_to());
        text += &format!("{value:12.3} {quantile:2.12} {count:10}");
        if quantile < 1.0 {
            text += &format!(" {:14.2}", 1.0 / (1.0 - quantile));
        }
        text.push('\n');
    }
    let [mean, deviation, max] =
        [times.mean(), times.stdev(), times.max() as f64].map(|ns| ns / 1e3);
    let buckets = usize::from(times.buckets());
    let sub_buckets = 2 * times.distinct_values() / (buckets + 1);
    text += &format!("#[Mean    = {mean:12.3}, StdDeviation   = {deviation:12.3}]\n");
    text += &format!("#[Max     = {max:12.3}, Total count    = {count:12}]\n");
    text + &format!("#[Buckets = {buckets:12}, SubBuckets     = {sub_buckets:12}]\n")
}

/// The interval log. Its histograms hold nanoseconds, and its column of maxima milliseconds.
pub(super) fn interval_log(run: &Report, command: &str) -> Vec<u8> {
    let started = Duration::try_from_secs_f64(run.started).unwrap_or_default();
    let started = UNIX_EPOCH.checked_add(started).unwrap_or(UNIX_EPOCH);
    let (mut log, mut serializer) = (Vec::new(), V2DeflateSerializer::new());
    let mut header = IntervalLogWriterBuilder::new();
    header
        .add_comment("[Histogram log format version 1.3]")
        .add_comment(&format!(" Nanoseconds, from: {}", plain(command)))
        .with_start_time(started)
        .with_base_time(started)
        .with_max_value_divisor(1e6);
    let mut writer = header.begin_log_with(&mut log, &mut serializer).expect("a vector takes it");
    for (span, times) in run.timeline.intervals() {
        let [from, length] = [span.from_ns, span.length_ns()].map(Duration::from_nanos);
        writer.write_histogram(&times, from, length, None).expect("the counts fit");
    }
    // The writer leaves out the legend, which belongs between the comments and the intervals.
    let comments = log.split_inclusive(|byte| *byte == b'\n').take_while(|line| line[0] == b'#');
    let at: usize = comments.map(<[u8]>::len).sum();
    log.splice(at..at, format!("{LEGEND}\n").into_bytes());
    log
}

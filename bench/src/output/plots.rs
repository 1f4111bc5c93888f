//! Which charts a set of results has, and what is on them.

use super::axis::Quantity;
use super::chart::{Chart, MAX_SERIES, Point, Series};
use super::table::asked;
use super::{Source, join};
use crate::report::{Interval, units};
use crate::{Percentiles, Report};

/// Gives `None` unless the runs have what it shows.
type Plot = fn(&[Run<'_>]) -> Option<Chart>;

/// Each plot and its file's name.
pub(super) const PLOTS: [(&str, Plot); 8] = [
    ("size-latency.svg", |runs| latency_sweep(runs, BY_SIZE, "Latency by size")),
    ("size-rate.svg", |runs| sweep(runs, BY_SIZE, "Rate by size", RATE, &[ACHIEVED])),
    ("size-bandwidth.svg", |runs| {
        let bytes: Measure = ("", |run| Some(run.bytes_per_s));
        sweep(runs, BY_SIZE, "Bandwidth by size", (Quantity::Bandwidth, "bandwidth"), &[bytes])
    }),
    ("rate-latency.svg", |runs| latency_sweep(runs, BY_RATE, "Latency by rate")),
    ("rate-achieved.svg", |runs| sweep(runs, BY_RATE, "Achieved rate", RATE, &[ACHIEVED])),
    ("percentiles.svg", by_percentile),
    ("timeline.svg", latency_over_time),
    ("throughput.svg", rate_over_time),
];

const ELAPSED: (Quantity, &str) = (Quantity::Elapsed, "time into the run");
const RATE: (Quantity, &str) = (Quantity::Rate, "operations a second");
const ACHIEVED: Measure = ("", |run| Some(run.messages_per_s));

/// A run, and the parts of the label that tells it from the others.
pub(super) struct Run<'a> {
    report: &'a Report,
    source: &'a str,
    size: String,
    rate: String,
}

impl Run<'_> {
    fn label(&self) -> String {
        join(&[self.source, &self.size, &self.rate])
    }
}

/// Each plot that these results have: its file's name, and its SVG.
pub(super) fn draw(sources: &[Source<'_>]) -> Vec<(&'static str, String)> {
    let mut runs = Vec::new();
    for Source { name, results } in sources {
        let varying = |part: fn(&Report) -> String, report| {
            let varies = results.runs.iter().any(|other| part(other) != part(report));
            if varies { part(report) } else { String::new() }
        };
        runs.extend(results.runs.iter().map(|report| Run {
            report,
            source: name,
            size: varying(|run| units::size(run.size), report),
            rate: varying(asked, report),
        }));
    }
    PLOTS.iter().filter_map(|(name, plot)| Some((*name, plot(&runs)?.to_svg()))).collect()
}

/// `None` if there is nothing to draw. Of more lines than can be told apart, some are left out.
fn chart(
    title: &str,
    [x, y]: [(Quantity, &'static str); 2],
    mut series: Vec<Series>,
) -> Option<Chart> {
    series.retain(|series| series.strokes.iter().any(|stroke| !stroke.is_empty()));
    let (count, mut notes) = (series.len(), Vec::new());
    if count > MAX_SERIES {
        series = series.into_iter().step_by(count.div_ceil(MAX_SERIES)).collect();
        series.iter_mut().enumerate().for_each(|(at, line)| (line.colour, line.dash) = (at, 0));
        notes
            .push(format!("{} of {count} lines are drawn. The table has every run.", series.len()));
    }
    (count > 0).then(|| Chart { title: title.to_owned(), x, y, series, bands: Vec::new(), notes })
}

/// A line for each run.
fn overlay(runs: &[Run<'_>], strokes: impl Fn(&Report) -> Vec<Vec<Point>>) -> Vec<Series> {
    let series = |(colour, run): (usize, &Run<'_>)| Series {
        label: run.label(),
        colour,
        strokes: strokes(run.report),
        ..Series::default()
    };
    runs.iter().enumerate().map(series).collect()
}

fn time_axis(runs: &[Run<'_>]) -> (Quantity, &'static str) {
    let any = |times: fn(&Report) -> Option<Percentiles>| {
        runs.iter().any(|run| times(run.report).is_some())
    };
    let title = match (any(|run| run.round_trip_ns), any(|run| run.delay_ns)) {
        (true, true) => "round trip, or a stream's delay",
        (false, true) => "delay behind the schedule",
        (_, false) => "round trip",
    };
    (Quantity::Time, title)
}

fn by_percentile(runs: &[Run<'_>]) -> Option<Chart> {
    let curve = |run: &Report| {
        let curve = match (run.times(), &run.detail.percentiles[..]) {
            // What `--json` printed has only its few percentiles.
            (Some(Percentiles { min, p50, p90, p99, p99_9, p99_99, .. }), []) => {
                vec![
                    (0.0, min),
                    (0.5, p50),
                    (0.9, p90),
                    (0.99, p99),
                    (0.999, p99_9),
                    (0.9999, p99_99),
                ]
            }
            (_, curve) => curve.to_vec(),
        };
        vec![curve.into_iter().map(|(quantile, time)| (quantile, time as f64)).collect()]
    };
    let axes = [(Quantity::Percentile, "percentile"), time_axis(runs)];
    chart("Latency by percentile", axes, overlay(runs, curve))
}

/// A level for each interval, with a break wherever nothing finished.
fn levels(run: &Report, pick: fn(&Interval) -> u64) -> Vec<Vec<Point>> {
    let intervals = if run.times().is_some() { &run.detail.intervals[..] } else { &[] };
    let level = |it: &Interval| [it.from_s, it.until_s].map(|at| (at, pick(it) as f64));
    let unbroken = intervals.chunk_by(|earlier, later| later.from_s <= earlier.until_s);
    unbroken.map(|intervals| intervals.iter().flat_map(level).collect()).collect()
}

fn latency_over_time(runs: &[Run<'_>]) -> Option<Chart> {
    let axes = [ELAPSED, time_axis(runs)];
    let [Run { report, .. }] = runs else {
        let series = overlay(runs, |run| levels(run, |interval| interval.p99_ns));
        return chart("Latency over time: p99 of each interval", axes, series);
    };
    let line = |label: &str, colour, pick| Series {
        label: label.to_owned(),
        colour,
        strokes: levels(report, pick),
        ..Series::default()
    };
    let series = vec![
        line("p50", 0, |interval| interval.p50_ns),
        line("p99", 2, |interval| interval.p99_ns),
        line("max", 1, |interval| interval.max_ns),
    ];
    let mut chart = chart("Latency over time", axes, series)?;
    chart.bands = stalls(&report.detail.intervals);
    if !chart.bands.is_empty() {
        chart.notes.push("Shaded: a message was waiting, and nothing finished.".to_owned());
    }
    Some(chart)
}

/// The parts of the gaps between intervals that a message is known to have waited through.
fn stalls(intervals: &[Interval]) -> Vec<(f64, f64)> {
    let gap_starts = std::iter::once(0.0).chain(intervals.iter().map(|interval| interval.until_s));
    let waits = gap_starts.zip(intervals).map(|(gap_start, next)| {
        (gap_start.max(next.until_s - next.max_ns as f64 / 1e9), next.from_s)
    });
    waits.filter(|(from, until)| from < until).collect()
}

fn rate_over_time(runs: &[Run<'_>]) -> Option<Chart> {
    let line = |run: &Report| {
        let (mut points, mut reached) = (Vec::new(), 0.0);
        for &Interval { from_s, until_s, messages, .. } in &run.detail.intervals {
            // The run's last moments are too short to have a rate of their own.
            if until_s - from_s < 0.05_f64.min(run.seconds / 2.0) {
                continue;
            }
            if from_s > reached {
                points.extend([(reached, 0.0), (from_s, 0.0)]);
            }
            points.extend([from_s, until_s].map(|at| (at, messages as f64 / (until_s - from_s))));
            reached = until_s;
        }
        vec![points]
    };
    // A sweep's rates lie too far apart for one linear axis, and have plots of their own.
    let has_sweep = runs.iter().any(|run| !run.size.is_empty() || !run.rate.is_empty());
    let axes = [ELAPSED, (Quantity::LinearRate, RATE.1)];
    chart("Rate over time", axes, overlay(runs, line)).filter(|_| !has_sweep)
}

/// What a sweep varies.
#[derive(Clone, Copy)]
struct Variable {
    axis: (Quantity, &'static str),
    value: fn(&Report) -> Option<f64>,
    /// The label of the line that a run belongs to.
    line: fn(&Run<'_>) -> String,
}

const BY_SIZE: Variable = Variable {
    axis: (Quantity::Size, "size"),
    value: |run| Some(run.size as f64),
    line: |run| join(&[run.source, &run.rate]),
};
const BY_RATE: Variable = Variable {
    axis: (Quantity::Rate, "asked rate"),
    value: |run| Some(run.rate?.asked_per_s),
    line: |run| join(&[run.source, &run.size]),
};

type Measure = (&'static str, fn(&Report) -> Option<f64>);

fn latency_sweep(runs: &[Run<'_>], variable: Variable, title: &str) -> Option<Chart> {
    let measures: [Measure; 3] = [
        ("p50", |run| Some(run.times()?.p50 as f64)),
        ("p99", |run| Some(run.times()?.p99 as f64)),
        ("p99.9", |run| Some(run.times()?.p99_9 as f64)),
    ];
    sweep(runs, variable, title, time_axis(runs), &measures)
}

fn sweep(
    runs: &[Run<'_>],
    variable: Variable,
    title: &str,
    y: (Quantity, &'static str),
    measures: &[Measure],
) -> Option<Chart> {
    let mut lines: Vec<(String, Vec<(f64, &Report)>)> = Vec::new();
    for run in runs {
        let (Some(x), label) = ((variable.value)(run.report), (variable.line)(run)) else {
            continue;
        };
        match lines.iter_mut().find(|(known, _)| *known == label) {
            Some((_, members)) => members.push((x, run.report)),
            None => lines.push((label, vec![(x, run.report)])),
        }
    }
    lines.iter_mut().for_each(|(_, members)| members.sort_by(|a, b| a.0.total_cmp(&b.0)));
    lines.iter().find(|(_, members)| members[0].0 < members[members.len() - 1].0)?;
    // The more lines, the fewer percentiles of each can be read.
    let measures = &measures[..measures.len().min(match lines.len() {
        1 => 3,
        2..=4 => 2,
        _ => 1,
    })];
    let mut series = Vec::new();
    for (line, (label, members)) in lines.iter().enumerate() {
        for (at, (name, measure)) in measures.iter().enumerate() {
            let mark =
                |(x, run): &(f64, &Report)| Some(((*x, measure(run)?), run.fault().is_none()));
            let marks: Vec<(Point, bool)> = members.iter().filter_map(mark).collect();
            let (colour, dash) = if lines.len() == 1 { (at, 0) } else { (line, at) };
            let strokes = vec![marks.iter().map(|(point, _)| *point).collect()];
            series.push(Series { label: join(&[label, name]), colour, dash, strokes, marks });
        }
    }
    let mut chart = chart(title, [variable.axis, y], series)?;
    if chart.series.iter().flat_map(|series| &series.marks).any(|(_, is_sound)| !is_sound) {
        chart.notes.push(
            "Hollow: the run did not hold its rate, had errors or was interrupted.".to_owned(),
        );
    }
    Some(chart)
}

//! A row for each run, as text or as HTML.

use std::fmt;

use super::markup::escape;
use super::{Source, join};
use crate::report::units::{self, plain};
use crate::{Percentiles, Report};

struct Column {
    heading: &'static str,
    is_numeric: bool,
    cells: Vec<String>,
}

pub(super) struct Table(Vec<Column>);

impl Table {
    pub(super) fn of_runs(sources: &[Source<'_>]) -> Self {
        let rows: Vec<(&str, &Report)> = sources
            .iter()
            .flat_map(|source| source.results.runs.iter().map(|run| (source.name, run)))
            .collect();
        let column = |heading, is_numeric, cell: &dyn Fn(&str, &Report) -> String| Column {
            heading,
            is_numeric,
            cells: rows.iter().map(|(name, run)| plain(&cell(name, run))).collect(),
        };
        let time = |heading, pick: fn(Percentiles) -> f64| {
            column(heading, true, &|_, run| {
                run.times().map(pick).map(units::time).unwrap_or_default()
            })
        };
        // Results that stand alone say in their heading what all their runs have in common.
        let mut work = column("work", false, &|_, run| describe(run));
        if sources.len() == 1
            && sources[0].name.is_empty()
            && work.cells.windows(2).all(|pair| pair[0] == pair[1])
        {
            work.cells.clear();
        }
        let mut columns = vec![
            column("results", false, &|name, _| name.to_owned()),
            work,
            column("size", true, &|_, run| units::size(run.size)),
            column("asked", true, &|_, run| asked(run)),
            column("rate", true, &|_, run| units::rate(run.messages_per_s)),
            column("bandwidth", true, &|_, run| units::bandwidth(run.bytes_per_s)),
            time("mean", |times| times.mean),
            time("p50", |times| times.p50 as f64),
            time("p99", |times| times.p99 as f64),
            time("p99.9", |times| times.p99_9 as f64),
            time("max", |times| times.max as f64),
            column("", false, &|_, run| remarks(run)),
        ];
        columns.retain(|column| column.cells.iter().any(|cell| !cell.is_empty()));
        Self(columns)
    }

    fn rows(&self) -> impl Iterator<Item = impl Iterator<Item = (&Column, &str)>> {
        let count = self.0.first().map_or(0, |column| column.cells.len());
        (0..=count).map(move |row| {
            self.0.iter().map(move |column| {
                (column, row.checked_sub(1).map_or(column.heading, |row| &column.cells[row]))
            })
        })
    }

    pub(super) fn to_html(&self) -> String {
        let rows = self.rows().enumerate().map(|(row, cells)| {
            let tag = if row == 0 { "th" } else { "td" };
            let cells = cells.map(|(column, cell)| {
                let class = match (column.is_numeric, column.heading) {
                    (true, _) => "number",
                    (false, "") => "fault",
                    (false, _) => "words",
                };
                format!("<{tag} class=\"{class}\">{}</{tag}>", escape(cell))
            });
            format!("<tr>{}</tr>\n", cells.collect::<String>())
        });
        format!("<div class=\"wide\"><table>\n{}</table></div>\n", rows.collect::<String>())
    }
}

impl fmt::Display for Table {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let widest = |column: &Column| {
            column
                .cells
                .iter()
                .map(|cell| cell.chars().count())
                .fold(column.heading.len(), usize::max)
        };
        let widths: Vec<usize> = self.0.iter().map(widest).collect();
        for cells in self.rows() {
            let cells = cells.zip(&widths).map(|((column, cell), width)| {
                let padding = " ".repeat(width - cell.chars().count());
                if column.is_numeric { padding + cell } else { format!("{cell}{padding}") }
            });
            writeln!(f, "{}", cells.collect::<Vec<_>>().join("  ").trim_end())?;
        }
        Ok(())
    }
}

/// What was run, but for its size and rate.
pub(super) fn describe(run: &Report) -> String {
    let kind = if run.round_trip_ns.is_some() { "" } else { " stream" };
    let verified = if run.verify { "verified" } else { "" };
    join(&[&format!("{}{kind} over {}", run.op, run.transport), verified, &run.load().join(", ")])
}

pub(super) fn asked(run: &Report) -> String {
    run.rate.map(|rate| units::rate(rate.asked_per_s)).unwrap_or_default()
}

fn remarks(run: &Report) -> String {
    let errors = if run.errors > 0 { format!("{} errors", run.errors) } else { String::new() };
    let pace = if run.rate.is_some_and(|rate| !rate.held) { "not held" } else { "" };
    join(&[&errors, pace, if run.interrupted { "interrupted" } else { "" }])
}

//! The table of the comparison over shared memory or TCP, and its legend.

use std::collections::BTreeMap;

use crate::contestant::Contestant;
use crate::memory::{Memory, Reading};
use crate::options::Transport;
use crate::rounds::Round;
use crate::summary::{Scope, Summary};
use crate::table::{self, Bound, Check};
use crate::targets;
use crate::work::{Metric, Work};

/// Two runs' memory is the same if it differs by less than what a few pages more or less make.
const SAME_MEMORY_MIB: f64 = 0.5;
/// An open-loop round has fallen behind if it made less than this share of its rate.
const HELD: f64 = 0.99;

pub fn render(summary: &Summary<'_>, lists_settings: bool) -> String {
    let names = summary.results.contestants.keys().map(|contestant| contestant.name());
    let heading = ["Work", "Placement"].into_iter().chain(names).chain(["Rounds", "Target"]);
    let mut rows = vec![heading.map(str::to_owned).collect()];
    let scopes = scopes(summary);
    rows.extend(scopes.iter().map(|&scope| row(summary, scope)));
    rows.extend(summary.results.memory.iter().flat_map(|memory| memory_rows(summary, memory)));
    rows.extend(summary.results.idle_memory.iter().map(|bytes| idle_memory_row(summary, bytes)));
    let mut notes = legend(summary);
    if lists_settings {
        notes.extend(scopes.iter().flat_map(|&scope| settings_tried(summary, scope)));
    }
    let notes: String = notes.iter().map(|note| format!("- {note}\n")).collect();
    format!("{}\n{notes}", table::markdown(&rows))
}

/// A row for each placement in which the work was measured, or one empty row if there is none.
fn scopes(summary: &Summary<'_>) -> Vec<Scope> {
    let mut scopes = Vec::new();
    for &work in &summary.results.works {
        let has_rounds = |&at: &Option<usize>| {
            !work.outlasts_placements() && summary.rounds_in(at).any(|r| r.entry.work == work)
        };
        let mut placements: Vec<_> =
            (0..summary.floors.len()).map(Some).filter(has_rounds).collect();
        if placements.is_empty() {
            placements.push(summary.usual_placement().filter(|_| !work.outlasts_placements()));
        }
        for &metric in work.metrics() {
            scopes.extend(placements.iter().map(|&placement| Scope { work, metric, placement }));
        }
    }
    scopes
}

fn show(metric: Metric, value: f64) -> String {
    match metric {
        Metric::Rate => table::rate(value),
        Metric::Bandwidth => table::bandwidth(value),
        _ => table::time(value),
    }
}

fn placement_name(summary: &Summary<'_>, scope: Scope) -> String {
    scope.placement.map_or("any".to_owned(), |placement| table::time(summary.floors[placement]))
}

fn row(summary: &Summary<'_>, scope: Scope) -> Vec<String> {
    let mut cells = vec![scope.work.title(scope.metric), placement_name(summary, scope)];
    let mut counts = Vec::new();
    for &contestant in summary.results.contestants.keys() {
        let mut failed = summary.results.failures.iter().map(|(entry, _)| entry);
        let cell = if let Some(best) = summary.figures(contestant, scope).first() {
            counts.push(best.rounds);
            let spread = best.spread.map(|spread| format!(" ±{:.0}%", 100.0 * spread));
            show(scope.metric, best.median) + &spread.unwrap_or_default()
        } else if failed.any(|entry| (entry.contestant, entry.work) == (contestant, scope.work)) {
            "missing".to_owned()
        } else {
            if contestant.takes_part(scope.work) { "no round" } else { "" }.to_owned()
        };
        cells.push(cell);
    }
    let checks: Vec<_> = targets::checks(summary, scope).iter().map(Check::to_string).collect();
    cells.extend([table::count_range(counts.into_iter()), checks.join("; ")]);
    cells
}

/// A row that only Sidelane has a figure in.
fn own_row(
    summary: &Summary<'_>,
    title: String,
    figure: Result<String, String>,
    check: Option<Check>,
) -> Vec<String> {
    let shown = figure.as_deref().unwrap_or("missing");
    let cell = |&one| if one == Contestant::Sidelane { shown.to_owned() } else { String::new() };
    let mut cells = vec![title, "any".to_owned()];
    cells.extend(summary.results.contestants.keys().map(cell));
    let target = figure.clone().err().or(check.map(|check| check.to_string()));
    cells.extend([usize::from(figure.is_ok()).to_string(), target.unwrap_or_default()]);
    cells
}

fn idle_memory_row(summary: &Summary<'_>, bytes: &Reading) -> Vec<String> {
    let kibibytes = bytes.clone().map(|bytes| bytes / 1024.0);
    let check = Check::new(Bound::AtMost(32.0), " KiB", kibibytes.clone().ok());
    let title = "Memory for each end of an idle connection, the kernel's aside".to_owned();
    own_row(summary, title, kibibytes.map(|figure| table::number(figure) + " KiB"), Some(check))
}

fn memory_rows(summary: &Summary<'_>, memory: &Memory) -> Vec<Vec<String>> {
    let row = |title: &str, reading: &Reading, check| {
        let title = format!("Memory beyond the pools, {title}");
        own_row(summary, title, reading.clone().map(table::mebibytes), check)
    };
    let [many, short, long] = [&memory.many_connections, &memory.short_run, &memory.long_run];
    let growth = long.as_ref().ok().zip(short.as_ref().ok()).map(|(long, short)| long - short);
    let growth = growth.map(|bytes| bytes / f64::from(1 << 20));
    let same = Check::new(Bound::AtMost(SAME_MEMORY_MIB), " MiB more", growth);
    vec![
        row("1,000 connections", many, Some(Check::mebibytes(300.0, many.clone().ok()))),
        row("a run of 1 s", short, None),
        row("a run of 10 s", long, Some(same)),
    ]
}

fn legend(summary: &Summary<'_>) -> Vec<String> {
    let results = summary.results;
    let mut notes = vec![
        format!(
            "{}. Each contestant is two pinned processes, which spin unless the work says otherwise.",
            results.machine
        ),
        format!(
            "A placement is named by its 32 B floor, read before and after every round. Of {} \
             rounds, {} were dropped because it moved. Where there are three placements, the \
             targets are meant for the middle one, but those against peers for sizes and the \
             one-way rate hold in each.",
            results.rounds.len(),
            summary.dropped()
        ),
        "A figure is the median over the rounds kept, ± half the distance between their quartiles. \
         A round trip is a mean unless it says otherwise. Rounds at 1,000/s, and those that sleep, \
         have no one placement, so all are kept."
            .to_owned(),
    ];
    for (contestant, about) in &results.contestants {
        let payload = match contestant.touches_payload() {
            true => "writes and checks every byte, unless only stamped",
            false => "moves the payload, but neither writes nor reads it",
        };
        let about = if about.is_empty() { String::new() } else { format!(" ({about})") };
        notes.push(format!("{}{about} {payload}.", contestant.name()));
        if *contestant == Contestant::Floor {
            notes.push(
                "The floor is the fastest of its forms, which for a 32 B round trip include the \
                 reading that names the placement."
                    .to_owned(),
            );
        }
        if *contestant == Contestant::Aeron {
            notes.push(
                "Aeron's driver is a third process, which naps and is not pinned.".to_owned(),
            );
        }
        let own = results.rounds.iter().filter(|round| round.entry.contestant == *contestant);
        match own.filter(|round| fell_behind(round)).count() {
            0 => {}
            count => notes.push(format!(
                "{} fell behind the rate in {count} rounds, which are kept.",
                contestant.name()
            )),
        }
    }
    let mut failures = BTreeMap::<_, usize>::new();
    for (entry, why) in &results.failures {
        *failures.entry((entry.contestant, why)).or_default() += 1;
    }
    notes.extend(failures.iter().map(|((contestant, why), count)| {
        format!("**{} is missing from {count} rounds**: {why}", contestant.name())
    }));
    notes.push(
        match results.transport {
            Transport::Tcp => {
                "Over TLS, Bare is a rustls stream with the provider and cipher of tls://. A \
                 contestant that is quicker asleep, or with its I/O thread unpinned, runs so."
            }
            _ => "`scripts/compare tcp` and `scripts/compare rdma` have the other transports.",
        }
        .to_owned(),
    );
    notes
}

fn fell_behind(round: &Round) -> bool {
    let (Work::Paced { rate }, Some(made)) = (round.entry.work, Metric::Rate.read(&round.figures))
    else {
        return false;
    };
    made < rate as f64 * HELD || round.figures["rate"]["held"] == false
}

fn settings_tried(summary: &Summary<'_>, scope: Scope) -> Vec<String> {
    let (title, placement) = (scope.work.title(scope.metric), placement_name(summary, scope));
    let mut lines = Vec::new();
    for &contestant in summary.results.contestants.keys() {
        let figures = summary.figures(contestant, scope);
        lines.extend(figures.iter().filter(|_| figures.len() > 1).map(|figure| {
            let (name, shown) = (contestant.name(), show(scope.metric, figure.median));
            let (settings, rounds) = (figure.settings, figure.rounds);
            format!("{title}, {placement}, {name} `{settings}`: {shown} in {rounds} rounds")
        }));
    }
    lines
}

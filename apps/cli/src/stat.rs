//! `sidelane stat`.

use std::collections::BTreeMap;
use std::fmt::Write;
use std::time::Duration;

use clap::Args;
use indicatif::BinaryBytes;
use sidelane::stats::{Calls, Connection, Histogram, Holder, Snapshot, Topic, Worker};

use crate::failure::{Failure, print};

/// A turn that has lasted this long is pointed out.
const STUCK: Duration = Duration::from_millis(100);

#[derive(Args)]
pub struct Options {
    /// A process of this user that has an endpoint
    #[arg(allow_hyphen_values = true)]
    pid: u32,
    /// Print one JSON object
    #[arg(long)]
    json: bool,
}

fn is_under_the_provider(pid: u32) -> bool {
    let maps = std::fs::read(format!("/proc/{pid}/maps")).unwrap_or_default();
    String::from_utf8_lossy(&maps).contains(crate::run::LIBRARY)
}

pub fn run(options: &Options) -> Result<(), Failure> {
    let pid = options.pid;
    let snapshot = Snapshot::of_process(pid).map_err(|error| match is_under_the_provider(pid) {
        true => Failure::Run(format!(
            "{error}; it runs under `sidelane run`, whose --log FILE shows each connection's route"
        )),
        false => error.into(),
    })?;
    if options.json {
        let json = serde_json::to_string(&snapshot).expect("it has only strings as keys");
        return print(json + "\n");
    }
    print(snapshot.workers.iter().map(describe).collect::<Vec<_>>().join("\n"))
}

fn time(ns: u64) -> String {
    format!("{:.1?}", Duration::from_nanos(ns))
}

/// Another process's text must not steer the terminal.
fn plain(text: &str) -> String {
    text.replace(char::is_control, "?")
}

fn describe(worker: &Worker) -> String {
    let state = match worker.current_turn_ns {
        Some(ns) if Duration::from_nanos(ns) >= STUCK => format!("STUCK: no poll for {}", time(ns)),
        Some(_) => "polling".to_owned(),
        None => "asleep".to_owned(),
    };
    let traffic = &worker.traffic;
    let mut text = format!(
        "{}: {state}\n  up {}, busy {:.1}%, longest turn {}, {} sleeps\n  \
         pool {} of {} in use ({} by connections, {} by the application), refused {} times\n  \
         sent {} ({}), received {} ({}), {} operations ({}), no room {} times\n",
        plain(&worker.name),
        time(worker.uptime_ns),
        100.0 * worker.busy_share,
        time(worker.longest_turn_ns),
        worker.sleeps,
        BinaryBytes(worker.pool_used_bytes),
        BinaryBytes(worker.pool_bytes),
        BinaryBytes(worker.pool_connection_bytes),
        BinaryBytes(worker.pool_used_bytes.saturating_sub(worker.pool_connection_bytes)),
        worker.pool_refusals,
        traffic.messages_sent,
        BinaryBytes(traffic.bytes_sent),
        traffic.messages_received,
        BinaryBytes(traffic.bytes_received),
        traffic.operations,
        BinaryBytes(traffic.operation_bytes),
        traffic.refusals,
    );
    text += &calls(&worker.calls);
    if !worker.connections.is_empty() {
        text += &connections_table(&worker.connections);
    }
    text += &fallbacks(worker);
    if !worker.topics.is_empty() {
        text += &topics_table(&worker.topics);
    }
    if worker.updates_missed > 0 {
        let _ = writeln!(text, "  its subscriptions missed {} messages", worker.updates_missed);
    }
    if !worker.holders.is_empty() {
        text += &holders_table(&worker.holders);
    }
    if !worker.closes.is_empty() {
        let _ = writeln!(text, "  closes: {}", tally(&worker.closes));
    }
    for close in &worker.recent_closes {
        let peer = plain(close.peer.as_deref().unwrap_or("(never opened)"));
        let (ago, detail) = (time(close.ago_ns), plain(&close.detail));
        let _ = writeln!(text, "    {ago} ago, #{} {peer}: {detail}", close.id);
    }
    text
}

fn tally(counts: &BTreeMap<String, u64>) -> String {
    let parts = counts.iter().map(|(name, count)| format!("{count} {}", plain(name)));
    parts.collect::<Vec<_>>().join(", ")
}

fn calls(calls: &Calls) -> String {
    let mut text = latency(&calls.latency).unwrap_or_default();
    for (error, causes) in &calls.failures {
        let _ = writeln!(text, "  calls {}: {}", plain(&error.replace('_', " ")), tally(causes));
    }
    if !calls.failures_sent.is_empty() {
        let _ = writeln!(text, "  peers' calls failed here: {}", tally(&calls.failures_sent));
    }
    text
}

/// A percentile is given as the bound of its bucket.
fn latency(histogram: &Histogram) -> Option<String> {
    let Histogram { bounds_ns, counts, sum_ns, samples, .. } = histogram;
    let total = counts.iter().map(|count| *count as f64).sum::<f64>();
    let longest = bounds_ns.last().filter(|_| total > 0.0)?;
    let percentiles = [50, 90, 99, 100].map(|percent| {
        let mut so_far = 0.0;
        let bound = counts.iter().zip(bounds_ns).find(|(count, _)| {
            so_far += **count as f64;
            100.0 * so_far >= f64::from(percent) * total
        });
        match bound {
            Some((_, ns)) => format!("{percent}% within {:?}", Duration::from_nanos(*ns)),
            None => format!("under {percent}% within {:?}", Duration::from_nanos(*longest)),
        }
    });
    let (mean, percentiles) = (time((sum_ns / total) as u64), percentiles.join(", "));
    Some(format!("  about {total} calls ({samples} timed): mean {mean}, {percentiles}\n"))
}

/// The totals, and then each reason that open connections have, with the first of those.
fn fallbacks(worker: &Worker) -> String {
    let mut text = String::new();
    for (transport, causes) in &worker.fallbacks {
        let _ = writeln!(text, "  fallbacks from {}: {}", plain(transport), tally(causes));
        let mut by_reason = BTreeMap::<_, Vec<_>>::new();
        for one in &worker.connections {
            one.fallbacks
                .get(transport)
                .inspect(|why| by_reason.entry(*why).or_default().push(one.id));
        }
        for (reason, ids) in by_reason {
            let more =
                if ids.len() > 1 { format!(" and {} more", ids.len() - 1) } else { String::new() };
            let _ = writeln!(text, "    #{}{more}: {}", ids[0], plain(reason));
        }
    }
    text
}

fn pid(pid: Option<u32>) -> String {
    pid.map_or("-".to_owned(), |pid| pid.to_string())
}

fn holders_table(holders: &[Holder]) -> String {
    let row = |one: &Holder| {
        let state = match (one.is_open, &one.peer) {
            (true, _) => "open",
            (false, Some(_)) => "closed",
            (false, None) => "connecting",
        };
        let who = [
            format!("#{}", one.id),
            plain(one.peer.as_deref().unwrap_or("-")),
            pid(one.pid),
            state.to_owned(),
        ];
        let held =
            [one.bytes(), one.lent_bytes, one.queued_bytes, one.backlog_bytes, one.kept_bytes];
        who.into_iter().chain(held.map(|bytes| BinaryBytes(bytes).to_string())).collect()
    };
    table("holder,peer,pid,state,of the pool,lent,queued,backlog,kept", holders.iter().map(row))
}

fn topics_table(topics: &[Topic]) -> String {
    let heading = "topic,newest,subscribers,waiting,lag,missed,too slow,held back,history";
    let row = |one: &Topic| {
        let counts = [
            one.newest,
            one.subscribers,
            one.waiting,
            one.lag,
            one.missed,
            one.too_slow,
            one.refusals,
        ];
        let mut history = format!("{} ({})", one.history_messages, BinaryBytes(one.history_bytes));
        if one.history_dropped > 0 {
            let _ = write!(history, ", CUT SHORT by {}: raise pool.size", one.history_dropped);
        }
        let cells = [plain(&one.name)].into_iter().chain(counts.map(|count| count.to_string()));
        cells.chain([history]).collect()
    };
    table(heading, topics.iter().map(row))
}

fn connections_table(connections: &[Connection]) -> String {
    let heading =
        "conn,peer,pid,over,sent,received,to send,to receive,credits,lent,kept,calls,progress";
    let row = |one: &Connection| {
        vec![
            format!("#{}", one.id),
            match &one.certificate {
                Some(name) => plain(&format!("{} ({name})", one.peer)),
                None => plain(&one.peer),
            },
            pid(one.pid),
            plain(&one.transport),
            one.traffic.messages_sent.to_string(),
            one.traffic.messages_received.to_string(),
            one.send_queue.to_string(),
            one.receive_queue.to_string(),
            one.credits.to_string(),
            BinaryBytes(one.lent_bytes).to_string(),
            BinaryBytes(one.kept_bytes).to_string(),
            one.open_calls.to_string(),
            format!("{} ago", time(one.since_progress_ns)),
        ]
    };
    table(heading, connections.iter().map(row))
}

fn table(heading: &str, body: impl Iterator<Item = Vec<String>>) -> String {
    let mut rows = vec![heading.split(',').map(str::to_owned).collect::<Vec<_>>()];
    rows.extend(body);
    let width =
        |column: usize| rows.iter().map(|row| row[column].chars().count()).max().unwrap_or(0);
    let widths: Vec<usize> = (0..rows[0].len()).map(width).collect();
    let line = |row: &Vec<String>| {
        let cells = row.iter().zip(&widths).map(|(cell, width)| format!("  {cell:width$}"));
        format!("{}\n", cells.collect::<String>().trim_end())
    };
    rows.iter().map(line).collect()
}

#[cfg(test)]
mod tests {
    #[test]
    fn calls_show_by_percentile_and_by_cause() {
        let calls = serde_json::json!({
            "latency": { "bounds_ns": [1000, 2000], "counts": [50, 49, 1], "sum_ns": 15e4, "samples": 9 },
            "failures": { "outcome_unknown": { "closed": 1, "timed_out": 2 } },
            "failures_sent": { "overloaded": 3 },
        });
        assert_eq!(
            super::calls(&serde_json::from_value(calls).unwrap()),
            "  about 100 calls (9 timed): mean 1.5µs, 50% within 1µs, 90% within 2µs, 99% within 2µs, \
             under 100% within 2µs\n  \
             calls outcome unknown: 1 closed, 2 timed_out\n  \
             peers' calls failed here: 3 overloaded\n"
        );
        assert_eq!(super::calls(&Default::default()), "");
    }
}

//! Prometheus's text format, version 0.0.4.

use std::fmt::{Display, Write};

use super::{Connection, Holder, Snapshot, Traffic, Worker};

pub(super) const COUNTER: &str = "counter";
pub(super) const GAUGE: &str = "gauge";

/// A name, a type, a help text, and how to read it.
pub(super) type Metric<T> = (&'static str, &'static str, &'static str, fn(&T) -> f64);

#[rustfmt::skip]
const TRAFFIC: [Metric<Traffic>; 7] = [
    ("messages_sent_total", COUNTER, "Messages sent.", |t| t.messages_sent as f64),
    ("sent_bytes_total", COUNTER, "Bytes in messages sent.", |t| t.bytes_sent as f64),
    ("messages_received_total", COUNTER, "Messages received.", |t| t.messages_received as f64),
    ("received_bytes_total", COUNTER, "Bytes in messages received.", |t| t.bytes_received as f64),
    ("operations_total", COUNTER, "One-sided operations begun.", |t| t.operations as f64),
    ("operation_bytes_total", COUNTER, "Bytes in one-sided operations.", |t| t.operation_bytes as f64),
    ("refusals_total", COUNTER, "Times that a connection had no room.", |t| t.refusals as f64),
];

#[rustfmt::skip]
const WORKER: [Metric<Worker>; 10] = [
    ("busy_seconds_total", COUNTER, "Time in turns that did work.", |w| seconds(w.busy_ns)),
    ("longest_turn_seconds", GAUGE, "The longest turn so far.", |w| seconds(w.longest_turn_ns)),
    ("current_turn_seconds", GAUGE, "The current turn so far.", |w| seconds(w.current_turn_ns.unwrap_or(0))),
    ("sleeps_total", COUNTER, "Times gone to sleep.", |w| w.sleeps as f64),
    ("pool_size_bytes", GAUGE, "The size of the pool.", |w| w.pool_bytes as f64),
    ("pool_used_bytes", GAUGE, "Bytes of the pool in buffers.", |w| w.pool_used_bytes as f64),
    ("pool_connection_bytes", GAUGE, "Bytes of the pool that connections hold.", |w| w.pool_connection_bytes as f64),
    ("pool_refusals_total", COUNTER, "Times that the pool had no room.", |w| w.pool_refusals as f64),
    ("updates_missed_total", COUNTER, "Messages that its own subscriptions have missed.", |w| w.updates_missed as f64),
    ("connections", GAUGE, "Open connections.", |w| w.connections.len() as f64),
];

#[rustfmt::skip]
const CONNECTION: [Metric<Connection>; 7] = [
    ("send_queue", GAUGE, "Messages, or RDMA packets, that wait for the peer.", |c| c.send_queue as f64),
    ("receive_queue", GAUGE, "Messages, or RDMA packets, that wait for this side.", |c| c.receive_queue as f64),
    ("credits", GAUGE, "Room for sending, in bytes or RDMA packets.", |c| c.credits as f64),
    ("lent_bytes", GAUGE, "Bytes of buffers that the peer holds.", |c| c.lent_bytes as f64),
    ("kept_bytes", GAUGE, "Bytes of messages that this side keeps.", |c| c.kept_bytes as f64),
    ("open_calls", GAUGE, "Calls that wait for their responses.", |c| c.open_calls as f64),
    ("idle_seconds", GAUGE, "Time since the last progress.", |c| seconds(c.since_progress_ns)),
];

pub(super) fn seconds(ns: u64) -> f64 {
    ns as f64 / 1e9
}

pub(super) fn label(name: &str, value: impl Display) -> String {
    let value = value.to_string().replace('\\', r"\\").replace('"', "\\\"").replace('\n', r"\n");
    format!("{name}=\"{value}\"")
}

pub(super) fn write_heading(text: &mut String, (name, kind, help): (&str, &str, &str)) {
    let _ = writeln!(text, "# HELP sidelane_{name} {help}\n# TYPE sidelane_{name} {kind}");
}

pub(super) fn write_family<'a>(
    text: &mut String,
    heading @ (name, ..): (&str, &str, &str),
    samples: impl Iterator<Item = (&'a String, f64)>,
) {
    write_heading(text, heading);
    samples.for_each(|(labels, value)| _ = writeln!(text, "sidelane_{name}{{{labels}}} {value}"));
}

pub(super) fn write_families<S, T>(
    text: &mut String,
    prefix: &str,
    metrics: &[Metric<T>],
    sources: &[(String, &S)],
    part: fn(&S) -> &T,
) {
    for (name, kind, help, read) in metrics {
        let samples = sources.iter().map(|(labels, source)| (labels, read(part(source))));
        write_family(text, (&format!("{prefix}{name}"), kind, help), samples);
    }
}

fn held_series(worker: &str, holder: &Holder) -> [(String, f64); 4] {
    let who = [
        label("connection", holder.id),
        label("peer", holder.peer.as_deref().unwrap_or_default()),
        label("pid", holder.pid.map(|pid| pid.to_string()).unwrap_or_default()),
    ];
    let kinds = [
        ("lent", holder.lent_bytes),
        ("queued", holder.queued_bytes),
        ("backlog", holder.backlog_bytes),
        ("kept", holder.kept_bytes),
    ];
    kinds.map(|(kind, bytes)| {
        (format!("{worker},{},{}", who.join(","), label("kind", kind)), bytes as f64)
    })
}

fn fallback_series(labels: &str, worker: &Worker) -> impl Iterator<Item = (String, f64)> {
    worker.fallbacks.iter().flat_map(move |(transport, causes)| {
        causes.iter().map(move |(cause, count)| {
            let (transport, cause) = (label("transport", transport), label("cause", cause));
            (format!("{labels},{transport},{cause}"), *count as f64)
        })
    })
}

impl Snapshot {
    /// The text for a `/metrics` page, with series for each worker and each open connection.
    pub fn to_prometheus(&self) -> String {
        let workers: Vec<_> =
            self.workers.iter().map(|worker| (label("worker", &worker.name), worker)).collect();
        let (mut closes, mut connections, mut held) = (Vec::new(), Vec::new(), Vec::new());
        let (mut fallbacks, mut transports) = (Vec::new(), Vec::new());
        for (labels, worker) in &workers {
            fallbacks.extend(fallback_series(labels, worker));
            for (reason, count) in &worker.closes {
                closes.push((format!("{labels},{}", label("reason", reason)), *count as f64));
            }
            held.extend(worker.holders.iter().flat_map(|holder| held_series(labels, holder)));
            for connection in &worker.connections {
                let (id, peer) =
                    (label("connection", connection.id), label("peer", &connection.peer));
                transports.push(format!(
                    "{labels},{id},{peer},{}",
                    label("transport", &connection.transport)
                ));
                connections.push((format!("{labels},{id},{peer}"), connection));
            }
        }
        let mut text = String::new();
        write_families(&mut text, "", &TRAFFIC, &workers, |worker| &worker.traffic);
        write_families(&mut text, "", &WORKER, &workers, |worker| worker);
        super::calls::write_prometheus(&mut text, &workers);
        let heading = ("closes_total", COUNTER, "Connections that closed or failed to open.");
        write_family(&mut text, heading, closes.iter().map(|(labels, count)| (labels, *count)));
        let heading =
            ("fallbacks_total", COUNTER, "Times that auto:// did without a better transport.");
        write_family(&mut text, heading, fallbacks.iter().map(|(labels, count)| (labels, *count)));
        let heading = ("connection_info", GAUGE, "Always 1, with the connection's transport.");
        write_family(&mut text, heading, transports.iter().map(|labels| (labels, 1.0)));
        write_families(&mut text, "connection_", &TRAFFIC, &connections, |one| &one.traffic);
        write_families(&mut text, "connection_", &CONNECTION, &connections, |one| one);
        let heading =
            ("pool_held_bytes", GAUGE, "Bytes of the pool that a connection is charged for.");
        write_family(&mut text, heading, held.iter().map(|(labels, bytes)| (labels, *bytes)));
        super::topics::write_prometheus(&mut text, &workers);
        text
    }
}

#[cfg(test)]
mod tests {
    #[test]
    fn a_label_stays_text() {
        assert_eq!(super::label("peer", "a\"} 1\nb\\"), r#"peer="a\"} 1\nb\\""#);
    }
}

//! Calls' latency and failures, with times that are exact.

use std::time::Duration;

use serde_json::json;
use sidelane::stats::{Calls, Snapshot};
use sidelane::testing::{Node, Probe, Simulation};
use sidelane::{CallError, ConnId};

use crate::{ADDRESS, config, pair};

const MILLISECOND: Duration = Duration::from_millis(1);
const SECOND: Duration = Duration::from_secs(1);

struct Pair {
    sim: Simulation,
    server: Node<Probe>,
    client: Node<Probe>,
    conn: ConnId,
}

impl Pair {
    fn new() -> Self {
        let (sim, server, client, conn) = pair("");
        Self { sim, server, client, conn }
    }

    /// Makes a burst of calls, and answers each after its time. Those must not fall.
    fn run_burst(&mut self, times: &[Duration]) {
        let Self { sim, server, client, conn } = self;
        sim.with(*client, |probe, cx| {
            *probe = Probe::default();
            times.iter().for_each(|_| _ = cx.call(*conn, 0, b"", Duration::MAX, 0).unwrap());
        });
        sim.settle();
        let (start, calls) = (sim.now(), std::mem::take(sim.handler(*server)).calls);
        for (time, (responder, ..)) in times.iter().zip(calls) {
            if start + *time > sim.now() {
                sim.advance(start + *time - sim.now());
            }
            sim.with(*server, |_, cx| cx.respond(responder, b"")).unwrap();
        }
        sim.settle();
    }

    fn calls(&self) -> Calls {
        calls_of(&self.sim, self.client)
    }

    /// The calls in the bucket with this bound.
    fn count_at(&self, bound: Duration) -> u64 {
        let latency = self.calls().latency;
        latency.counts[latency.bounds_ns.binary_search(&(bound.as_nanos() as u64)).unwrap()]
    }
}

fn calls_of<H>(sim: &Simulation, node: Node<H>) -> Calls {
    sim.stats(node).snapshot().workers.remove(0).calls
}

#[test]
fn few_calls_are_all_timed_and_show_in_every_form() {
    let mut pair = Pair::new();
    let just_over = MILLISECOND + Duration::from_nanos(1);
    pair.run_burst(&[Duration::ZERO, MILLISECOND, just_over, 2 * MILLISECOND, 11 * SECOND]);
    let latency = pair.calls().latency;
    assert_eq!((latency.samples, latency.sum_ns), (5, 11_004_000_001.0));
    assert_eq!(latency.bounds_ns[..5], [500, 1000, 2000, 5000, 10_000]);

    let snapshot = pair.sim.stats(pair.client).snapshot();
    let json = serde_json::to_string(&snapshot).unwrap();
    assert_eq!(serde_json::from_str::<Snapshot>(&json).unwrap().workers[0].calls, pair.calls());
    let text = snapshot.to_prometheus().replace(&snapshot.workers[0].name, "w");
    for line in [
        "# TYPE sidelane_call_seconds histogram",
        r#"sidelane_call_seconds_bucket{worker="w",le="0.0000005"} 1"#,
        r#"sidelane_call_seconds_bucket{worker="w",le="0.001"} 2"#,
        r#"sidelane_call_seconds_bucket{worker="w",le="0.002"} 4"#,
        r#"sidelane_call_seconds_bucket{worker="w",le="10"} 4"#,
        r#"sidelane_call_seconds_bucket{worker="w",le="+Inf"} 5"#,
        r#"sidelane_call_seconds_sum{worker="w"} 11.004000001"#,
        r#"sidelane_call_seconds_count{worker="w"} 5"#,
        r#"sidelane_call_samples_total{worker="w"} 5"#,
    ] {
        assert!(text.lines().any(|found| found == line), "{line} is not in {text}");
    }
}

#[test]
fn a_sample_of_many_calls_has_their_number_and_their_shape() {
    // In each burst of 32, the last four are slow. A fixed stride or a tick would not find that share.
    let (mut pair, bursts) = (Pair::new(), 1000);
    let times: Vec<_> = (0..32).map(|at| if at < 28 { 1 } else { 10 } * MILLISECOND).collect();
    (0..bursts).for_each(|_| pair.run_burst(&times));
    let (quick, slow) = (pair.count_at(MILLISECOND), pair.count_at(10 * MILLISECOND));
    assert!((quick + slow).abs_diff(32 * bursts) < 320, "{quick} and {slow}");
    assert!(slow.abs_diff(4 * bursts) < 800, "{slow}");
    // Ten seconds, of which the first is spent finding the rate.
    assert!((1000..2000).contains(&pair.calls().latency.samples), "{:?}", pair.calls());

    // Once it is quiet, each is timed again, and none stands for the busy spell.
    (0..3).for_each(|_| pair.run_burst(&[SECOND]));
    (0..50).for_each(|_| pair.run_burst(&[100 * MILLISECOND]));
    assert_eq!(pair.count_at(100 * MILLISECOND), 50);
}

#[test]
fn a_handle_counts_its_failures_by_cause_and_none_of_its_own_timers() {
    let mut sim = Simulation::new().unwrap();
    let [(server_node, server), (client_node, client)] =
        [(); 2].map(|()| sim.start_handle(&config("connection.calls = 1")).unwrap());
    let acceptor = server.listen(ADDRESS).unwrap();
    sim.spawner(server_node).spawn(async move {
        let (conn, mut unanswered) = (acceptor.accept().await.unwrap(), Vec::new());
        while let Ok(Some(call)) = conn.next_call().await {
            match call.method() {
                0 => unanswered.push(call),
                1 => drop(call),
                code => call.fail(code, ""),
            }
        }
    });
    let conn = sim.block_on(SECOND, client.connect(ADDRESS)).unwrap().unwrap();
    for method in [0, 1, 7, 8, CallError::OVERLOADED] {
        sim.block_on(2 * SECOND, conn.call(method, b"", SECOND)).unwrap().unwrap_err();
    }
    // The second finds no room before its deadline, and the first is then dropped.
    let both = async {
        let calls = [Duration::MAX, SECOND].map(|timeout| Box::pin(conn.call(0, b"", timeout)));
        futures_util::future::select_all(calls).await.0
    };
    sim.block_on(2 * SECOND, both).unwrap().unwrap_err();

    let (made, served) = (calls_of(&sim, client_node), calls_of(&sim, server_node));
    let by_code = json!({ "application": 2, "dropped": 1, "overloaded": 1 });
    let expected = json!({
        "failed": by_code,
        "never_sent": { "timed_out": 1 },
        "outcome_unknown": { "cancelled": 1, "timed_out": 1 },
    });
    assert_eq!((json!(made.failures), made.latency.samples), (expected, 6));
    assert_eq!((json!(served.failures_sent), served.latency.samples), (by_code, 0));
    assert!(made.failures_sent.is_empty() && served.failures.is_empty());

    for (node, series) in [
        (client_node, r#"call_failures_total{worker="w",error="never_sent",cause="timed_out"} 1"#),
        (server_node, r#"call_failures_sent_total{worker="w",cause="application"} 2"#),
    ] {
        let snapshot = sim.stats(node).snapshot();
        assert!(snapshot.to_prometheus().replace(&snapshot.workers[0].name, "w").contains(series));
    }
}

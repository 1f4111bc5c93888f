//! Fixed rates, several connections, several in flight, and sweeps.

use super::terminal::OnTerminal;
use super::*;

fn now() -> f64 {
    std::time::UNIX_EPOCH.elapsed().unwrap().as_secs_f64()
}

#[track_caller]
fn number(value: &Value, pointer: &str) -> f64 {
    value.pointer(pointer).and_then(Value::as_f64).unwrap_or_else(|| panic!("{pointer} in {value}"))
}

mod shm {
    use super::*;

    #[test]
    fn every_operation_verifies_under_every_load() {
        let directory = tempfile::tempdir().unwrap();
        let config = config_file("pool.size = '2MiB'");
        let settings = format!("--config {}", config.path().display());
        let loads = [
            ("spin", "--rate 50k"),
            ("spin", "--rate 1e9 --connections 3 --verify"),
            ("adaptive", "--rate 5k --idle-connections 2"),
            ("sleep", "--rate 1e9 --verify"),
            ("sleep", "--connections 7"),
            ("spin", "--in-flight 5"),
            ("sleep", "--in-flight 50 --connections 3 --verify"),
        ];
        for (idle, load) in loads {
            let (_server, address) = Running::server(&format!(
                "{}-{} --idle {idle} {settings}",
                address(&directory),
                load.replace(' ', "")
            ));
            let more = format!("{load} --idle {idle} --connect {address} {settings}");
            for op in OPS {
                expect_clean_run("shm", "latency", op, "33", &more);
                if op != "send" || !load.contains("--in-flight") {
                    expect_clean_run("shm", "rate", op, "9000", &more);
                }
            }
        }
    }

    #[test]
    fn row_27_a_stall_shows_in_the_percentiles_and_in_its_place_and_the_rate_is_held() {
        let directory = tempfile::tempdir().unwrap();
        let (server, address) = Running::server(&format!("{} --idle sleep", address(&directory)));
        let out = directory.path().join("out");
        let client = OnTerminal::measuring(&format!(
            "bench latency --connect {address} --rate 10k --duration 5s --json --out {}",
            out.display()
        ));
        server.signal(Signal::STOP);
        let stopped = now();
        std::thread::sleep(Duration::from_secs(1));
        let resumed = now();
        server.signal(Signal::CONT);
        let (status, report) = client.running.finish();
        assert!(status.success() && report["rate"]["held"] == true, "{report}");
        assert_eq!(report["messages"], 50_000);
        // The slowest hundredth were due in the stall's first 50 ms.
        let p99 = number(&report, "/round_trip_ns/p99") / 1e9;
        assert!((0.8..resumed - stopped + 1.0).contains(&p99), "{report}");
        assert!(number(&report, "/clock_drift_ppm").abs() < 1000.0, "{report}");

        let kept: Value =
            serde_json::from_slice(&fs::read(out.join("results.json")).unwrap()).unwrap();
        let intervals = kept["detail"]["intervals"].as_array().unwrap();
        let spike = intervals.iter().find(|interval| number(interval, "/max_ns") > 0.8e9).unwrap();
        let offset = number(&report, "/started") + number(spike, "/from_s") - resumed;
        assert!((-0.2..1.0).contains(&offset), "{offset}");
        assert!(fs::read_to_string(out.join("timeline.svg")).unwrap().contains("Shaded"));
    }

    #[test]
    fn a_rate_that_is_not_held_is_reported_and_fails_but_the_sweep_goes_on() {
        let output =
            command("bench latency --rate 1e12,10 --duration 100ms --json").output().unwrap();
        let sweep = json(&output);
        assert_eq!(output.status.code(), Some(1));
        assert!(text(&output.stderr).contains("not held: 1.00 T/s asked"), "{output:?}");
        let rate = &sweep["runs"][0]["rate"];
        assert!(rate["held"] == false && rate["asked_per_s"] == 1e12, "{sweep}");
        assert!(number(rate, "/achieved_per_s") < 1e10 && number(rate, "/scheduled") == 1e11);
        assert_eq!(sweep["runs"][1]["messages"], 1);
    }

    #[test]
    fn a_fixed_rate_run_ends_with_a_report_if_its_server_never_comes_back() {
        let directory = tempfile::tempdir().unwrap();
        let (server, address) = Running::server(&address(&directory));
        let run = format!(
            "bench latency --connect {address} --rate 1k --duration 3s --idle sleep --json"
        );
        let client = OnTerminal::measuring(&run);
        server.signal(Signal::STOP);
        let (status, report) = client.running.finish();
        assert!(status.code() == Some(1) && report["rate"]["held"] == false, "{report}");
        assert!(number(&report, "/messages") < 3000.0 && report["rate"]["scheduled"] == 3000);
    }

    #[test]
    fn more_connections_than_the_soft_descriptor_limit_or_the_pending_requests_allow_at_once() {
        let config = config_file("limits.pending_requests = 8");
        let script = "ulimit -Sn 64; exec $0 bench latency --connections 100 --idle-connections 150 \
            --count 300 --idle sleep --json --config $1";
        let output = Command::new("sh")
            .args(["-ec", script, &binary()])
            .arg(config.path())
            .output()
            .unwrap();
        let report = json(&output);
        assert!(output.status.success() && report["messages"] == 300, "{report}");
        assert!(report["connections"] == 100 && report["idle_connections"] == 150);
        let (mean, seconds) = (number(&report, "/round_trip_ns/mean"), number(&report, "/seconds"));
        assert!((mean * 300.0 / 1e9 - seconds).abs() < 1e-9, "{report}");
    }
}

mod rdma {
    use super::*;

    #[test]
    #[ignore = "needs an RDMA device"]
    fn every_operation_verifies_under_load() {
        let (_server, address) = Running::server(&crate::rdma::address());
        let loads = ["--rate 500 --connections 3 --idle sleep --verify", "--in-flight 5"];
        for (op, load) in OPS.iter().flat_map(|op| loads.map(|load| (op, load))) {
            expect_clean_run("rdma", "latency", op, "33", &format!("{load} --connect {address}"));
        }
        expect_clean_run("rdma", "rate", "send", "33", &format!("--rate 1k --connect {address}"));
    }
}

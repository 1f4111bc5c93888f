//! The commands over TCP and `auto://`.

use super::*;

#[test]
fn every_operation_verifies_at_every_size() {
    let (_server, address) = Running::server("tcp://127.0.0.1:0");
    let sizes = "0 8 9 120 121 129 2KiB 2049 256KiB 262145 16MiB";
    verify_everything("tcp", &address, sizes, "32 2049 1048577");
}

#[test]
fn a_sleeping_server_serves_every_operation_and_shows_in_stat() {
    let (server, address) = Running::server("tcp://127.0.0.1:0 --idle sleep");
    let connect = format!("--idle sleep --connect {address}");
    OPS.iter().for_each(|op| expect_clean_run("tcp", "latency", op, "4KiB", &connect));
    let client = Running::start(&format!("bench latency {connect} --duration 1h"));
    let stat = |option| command(&format!("stat {} {option}", server.0.id())).output().unwrap();
    eventually("traffic shows", || {
        json(&stat("--json"))["workers"][0]["connections"][0]["messages_sent"].as_u64() > Some(999)
    });
    assert!(text(&stat("").stdout).contains("tcp://127.0.0.1:"));
    drop(server);
    expect_failure(&client.output(), 1, &["the peer was lost"]);
}

#[test]
fn stat_shows_how_long_a_clients_calls_take() {
    let (_server, address) = Running::server("tcp://127.0.0.1:0 --idle sleep");
    let calls = format!("bench latency --op call --idle sleep --connect {address} --duration 1h");
    let client = Running::start(&calls);
    let stat = |option| command(&format!("stat {} {option}", client.0.id())).output().unwrap();
    eventually("calls show", || text(&stat("").stdout).contains(", 99% within "));
    let latency = &json(&stat("--json"))["workers"][0]["calls"]["latency"];
    assert!(latency["samples"].as_u64() > Some(0) && latency["sum_ns"].as_f64() > Some(0.0));
}

#[test]
fn bench_stat_and_doctor_say_what_auto_has_chosen_and_why() {
    let (server, address) = Running::server("auto://127.0.0.1:0 --idle sleep");
    let connect = format!("--idle sleep --connect {address}");
    expect_clean_run("shm", "latency", "send", "32", &connect);

    let config = config_file("[auto]\ntransports = ['rdma', 'tcp']");
    let config = format!("--config {}", config.path().display());
    let run = |words: String| json(&command(&format!("{words} {config} --json")).output().unwrap());
    let report = run(format!("bench latency {connect} --count 10"));
    assert_eq!(report["transport"], "tcp");
    assert!(report["warnings"].to_string().contains("not rdma: at the server"), "{report}");

    let report = run(format!("doctor --timeout 90s --connect {address}"));
    assert!(report["findings"].to_string().contains("auto://"));
    checkup::expect_step(&report["connect"], "transport", "ok", &["chosen tcp"]);
    checkup::expect_step(&report["connect"], "fallback", "warning", &["not rdma"]);

    let _client = Running::start(&format!("bench latency {connect} {config} --duration 1h"));
    eventually("the reason shows", || {
        let stat = success(command(&format!("stat {}", server.0.id())).output().unwrap());
        stat.contains("fallbacks from rdma: 3 failed\n    #") && stat.contains(": at the server: ")
    });
}

#[test]
fn doctor_names_the_kernels_limits() {
    let report = json(&command("doctor --json").output().unwrap());
    assert!(finding(&report, "tcp", "ok")["detail"].as_str().unwrap().contains("4s"));
    // In a network of its own, so that no setting of the host's is changed.
    let script = "cd /proc/sys/net; echo 16 >core/somaxconn; echo 4096 8192 65536 >ipv4/tcp_wmem; \
            exec $0 doctor --json";
    let unshare = ["--map-root-user", "--net", "sh", "-ec", script, &binary()];
    let report = json(&Command::new("unshare").args(unshare).output().unwrap());
    for (subject, setting) in [("tcp buffers", "tcp_wmem"), ("tcp backlog", "somaxconn")] {
        assert!(finding(&report, subject, "warning")["remedy"].as_str().unwrap().contains(setting));
    }
}

#[test]
fn doctor_tries_every_operation_on_a_connection() {
    let (_server, address) = Running::server("tcp://127.0.0.1:0 --idle sleep");
    let doctor = format!("doctor --timeout 90s --json --connect {address}");
    let output = command(&doctor).output().unwrap();
    let report = &json(&output)["connect"];
    assert!(output.status.success(), "{report}");
    for trial in "send call burst read write notify atomic scatter revocation close".split(' ') {
        checkup::expect_step(report, trial, "ok", &[]);
    }
}

//! The commands over shared memory.

use super::*;

#[test]
fn latency_prints_a_histogram_from_two_pinned_processes_and_leaves_nothing() {
    let directory = tempfile::tempdir().unwrap();
    let output = command("bench latency --count 5000")
        .env("SIDELANE_DIR", directory.path())
        .output()
        .unwrap();
    let parts =
        ["5000 round trips", "client  core", "server  core", "pages", "clock", "p99.9", "%  ####"];
    assert!(parts.iter().all(|part| text(&output.stdout).contains(part)), "{output:?}");
    assert_eq!(fs::read_dir(&directory).unwrap().count(), 0);
}

#[test]
fn every_operation_verifies_at_every_size() {
    let directory = tempfile::tempdir().unwrap();
    let (_server, address) = Running::server(&address(&directory));
    verify_everything("shm", &address, SIZES, SIZES);
}

#[test]
fn every_operation_works_in_every_idle_mode() {
    for (op, idle) in OPS.iter().flat_map(|op| [(op, "adaptive"), (op, "sleep")]) {
        expect_clean_run("shm", "latency", op, "32", &format!("--idle {idle}"));
        expect_clean_run("shm", "rate", op, "4KiB", &format!("--idle {idle}"));
    }
}

#[test]
fn bad_input_gets_one_line_and_status_2() {
    let config = config_file("[pool]\nhugepage = 'off'");
    let cases: &[(&str, &[&str])] = &[
        ("bench latency --rate fast", &["--rate", "such as 500"]),
        ("bench latency --rate 1e16", &["rate", "choose from"]),
        ("bench latency --size 1..1MiB+1", &["--size", "at most 256"]),
        ("bench latency --size 1..20+1 --rate 1..20+1", &["400 runs", "at most 256"]),
        ("bench latency --size 8,512MiB --duration 1h", &["size", "raise pool.size"]),
        ("bench latency --op atomic --size 8,16", &["--size", "nothing to sweep"]),
        ("bench latency --connections 0", &["--connections", "at least 1"]),
        ("bench latency --idle-connections 4096", &["4097", "raise limits.connections"]),
        ("bench latency --op read --size 16MiB --connections 999", &["windows", "4GiB"]),
        ("bench latency --op read --in-flight 33", &["raise connection.operations"]),
        ("bench rate --in-flight 2", &["in-flight", "nothing answers"]),
        (
            "bench latency --connect udp://host:1",
            &[
                "--connect",
                "auto://HOST:PORT, tcp://HOST:PORT, tls://HOST:PORT or rdma://HOST:PORT",
            ],
        ),
        ("bench serve rdma://host", &["ADDR", "no port"]),
        ("bench latency --size 4XB", &["--size", "such as 4096"]),
        ("bench latency --size -1", &["--size", "not a size"]),
        ("bench latency --size 1GiB", &["size", "raise pool.size"]),
        ("bench latency --cores 0,1023", &["--cores: core 1023", "choose from"]),
        ("bench serve shm://x --core 1023", &["--core: core 1023", "choose from"]),
        ("bench rate --count 0", &["--count", "at least 1"]),
        ("bench rate --count 5 --duration 1s", &["--count", "--duration"]),
        ("bench rate --op sned", &["--op", "send"]),
        ("doctor --timeout 1s", &["--connect"]),
        ("doctor --config /no/such/file", &["/no/such/file", "check the path"]),
        (
            &format!("bench latency --config {}", config.path().display()),
            &[":2: pool.hugepage", "did you mean pool.hugepages?"],
        ),
    ];
    for (arguments, parts) in cases {
        expect_failure(&command(arguments).output().unwrap(), 2, parts);
    }
}

#[test]
fn a_missing_server_or_device_gets_one_line_and_status_1() {
    let directory = tempfile::tempdir().unwrap();
    let output =
        command(&format!("bench latency --connect {}", address(&directory))).output().unwrap();
    expect_failure(&output, 1, &["nobody listens"]);
    if fs::read_dir("/sys/class/infiniband").map_or(0, Iterator::count) == 0 {
        for arguments in
            ["bench latency --connect rdma://127.0.0.1:7471", "bench serve rdma://127.0.0.1:0"]
        {
            expect_failure(
                &command(arguments).output().unwrap(),
                1,
                &["this machine has no RDMA device"],
            );
        }
    }
}

#[test]
fn deaths() {
    let directory = tempfile::tempdir().unwrap();
    a_client_reports_its_servers_death(&address(&directory));
    a_server_outlives_killed_clients(&address(&directory), 40);
}

#[test]
fn doctor_fails_only_a_configuration_that_cannot_run() {
    let examine = |contents| {
        command("doctor --json --config").arg(config_file(contents).path()).output().unwrap()
    };
    let output = examine("[pool]\nsize = '32 M'");
    let report = json(&output);
    assert!(
        output.status.success()
            && report["config"]["pool"]["size"] == 32 << 20
            && report["config"]["workers"]["idle"] == "spin"
    );
    for (contents, subject) in [
        ("workers.cores = 1023", "cores"),
        ("[pool]\nsize = '127G'\nhugepages = 'require'", "hugepages"),
    ] {
        let output = examine(contents);
        let finding = finding(&json(&output), subject, "error");
        assert!(output.status.code() == Some(1) && finding["remedy"].is_string());
    }
    assert!(text(&command("doctor").output().unwrap().stdout).contains("[pool]\nsize = \"64MiB\""));
}

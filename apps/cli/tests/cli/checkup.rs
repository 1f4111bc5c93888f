//! `sidelane doctor --connect`.

use super::*;

const TRIALS: &str = "send call burst read write notify atomic scatter revocation heartbeats close";
/// Generous, because the guest is slow.
const DOCTOR: &str = "doctor --timeout 90s --json --connect";

fn serve(address: &str) -> (Running, String) {
    Running::server(&format!("{address} --idle sleep"))
}

#[track_caller]
fn report_of(mut doctor: Command, is_ok: bool) -> Value {
    let output = doctor.output().unwrap();
    let report = json(&output);
    assert_eq!(output.status.code(), Some(if is_ok { 0 } else { 1 }), "{}", report["connect"]);
    assert_eq!(report["ok"], is_ok);
    report["connect"].clone()
}

#[track_caller]
fn check_up(address: &str, is_ok: bool) -> Value {
    report_of(command(&format!("{DOCTOR} {address}")), is_ok)
}

/// The step must have this severity, and each part in its detail or its remedy.
#[track_caller]
pub fn expect_step(report: &Value, subject: &str, severity: &str, parts: &[&str]) {
    let step = report["steps"].as_array().unwrap().iter().rfind(|step| step["subject"] == subject);
    let is_right = |step: &Value| {
        step["severity"] == severity && parts.iter().all(|part| step.to_string().contains(part))
    };
    assert!(step.is_some_and(is_right), "{subject} is not {severity} with {parts:?}: {report}");
}

#[track_caller]
fn expect_all_but(report: &Value, lacking: &[&str]) {
    for trial in TRIALS.split(' ') {
        expect_step(report, trial, if lacking.contains(&trial) { "skipped" } else { "ok" }, &[]);
    }
}

fn nobody_listens(listen_at: &str) {
    let (server, address) = serve(listen_at);
    drop(server);
    let report = check_up(&address, false);
    expect_step(&report, "connect", "error", &["nobody listens", "bench serve"]);
    assert!(report["client"]["kernel"].is_string() && report["server"].is_null());
}

mod shm {
    use super::*;

    #[test]
    fn everything_passes_as_json_and_as_text() {
        let directory = tempfile::tempdir().unwrap();
        let (_server, address) = serve(&address(&directory));
        let report = check_up(&address, true);
        expect_all_but(&report, &["heartbeats"]);
        expect_step(&report, "send", "ok", &["0 to 1048577 bytes"]);
        assert!(report["client"]["wire_version"] == 2 && report["server"]["device"].is_null());
        let printed = success(command(&format!("doctor --connect {address}")).output().unwrap());
        let parts =
            ["negotiated   wire version 2, small message 2 KiB", "ok      scatter", "[pool]"];
        assert!(parts.iter().all(|part| printed.contains(part)), "{printed}");
    }

    #[test]
    fn the_least_settings_pass_with_fewer_sizes() {
        let directory = tempfile::tempdir().unwrap();
        let config = config_file(
            "pool.size = '256KiB'\n[connection]\nsmall_message = 64\nring = '4KiB'\noperations = 1",
        );
        let with_config = |words| format!("{words} --config {}", config.path().display());
        let (_server, address) = serve(&with_config(address(&directory)));
        for words in [address.clone(), with_config(address)] {
            let report = check_up(&words, true);
            expect_all_but(&report, &["heartbeats"]);
            expect_step(&report, "call", "ok", &["allow none above"]);
            assert_eq!(report["client"]["small_message"], 64);
        }
    }

    #[test]
    fn it_names_an_address_where_nobody_listens() {
        nobody_listens(&address(&tempfile::tempdir().unwrap()));
    }

    /// A server that gives its own answer to messages, and leaves all else to the real one.
    struct Faulty(sidelane_bench::Server, fn(&[u8]) -> Option<Vec<u8>>);

    impl sidelane::Handler for Faulty {
        fn event(&mut self, cx: &mut sidelane::Context<'_>, event: sidelane::Event<'_>) {
            match event {
                sidelane::Event::Message(message) if message.len() == 8193 => {
                    (self.1)(&message).map(|answer| cx.send(message.conn(), &answer));
                }
                other => self.0.event(cx, other),
            }
        }
    }

    fn against_faulty(answer: fn(&[u8]) -> Option<Vec<u8>>, timeout: &str) -> Value {
        let (directory, config) = (tempfile::tempdir().unwrap(), sidelane::Config::builder());
        let config = config.idle(sidelane::Idle::Sleep).pinning(sidelane::Policy::Off);
        let make = move |worker: &_| Faulty(sidelane_bench::Server::new(worker), answer);
        let runtime = sidelane::Runtime::start(&config.build().unwrap(), make).unwrap();
        let listener = runtime.listen(address(&directory)).unwrap();
        let words = format!("doctor --json --timeout {timeout} --connect {}", listener.address());
        report_of(command(&words), false)
    }

    #[test]
    fn one_wrong_byte_fails_its_step_alone() {
        let spoil = |bytes: &[u8]| Some([&bytes[..5000], &[!bytes[5000]], &bytes[5001..]].concat());
        let report = against_faulty(spoil, "90s");
        expect_step(&report, "send", "error", &["at 8193 bytes", "other bytes"]);
        expect_step(&report, "call", "ok", &[]);
        expect_step(&report, "close", "ok", &[]);
    }

    #[test]
    fn a_lost_answer_ends_it_at_the_deadline() {
        let report = against_faulty(|_| None, "3s");
        expect_step(&report, "send", "error", &["at 8193 bytes", "no answer within 3s"]);
        expect_step(&report, "call", "skipped", &["not tried"]);
    }
}

mod rdma {
    use super::*;
    use crate::rdma::address;

    #[test]
    #[ignore = "needs an RDMA device"]
    fn everything_that_the_device_has_passes() {
        let (_server, address) = serve(&address());
        let report = check_up(&address, true);
        let device = &report["client"]["device"];
        expect_all_but(&report, if device["has_atomics"] == true { &[] } else { &["atomic"] });
        expect_step(&report, "revocation", "ok", &["ends its connection"]);
        assert!(
            *device == report["server"]["device"] && report["client"]["credits"].as_u64() > Some(0)
        );
        if std::env::var_os("SIDELANE_TEST_SOFT_ROCE").is_some() {
            let found =
                ["name", "driver", "kind", "port_mtu", "has_atomics"].map(|key| &device[key]);
            let known =
                [r#"["rxe0","rxe","RoCE",1024,true]"#, r#"["siw0","siw","iWARP",1024,false]"#];
            assert!(known.contains(&&*serde_json::json!(found).to_string()), "{device}");
        }
    }

    #[test]
    #[ignore = "needs an RDMA device"]
    fn it_names_a_port_where_nobody_listens() {
        nobody_listens(&address());
    }
}

mod guest {
    use super::*;

    /// Root is exempt from the limit.
    fn with_little_memlock(words: &str) -> Command {
        let mut limited = Command::new("prlimit");
        limited.args(["--memlock=1048576", "setpriv", "--reuid=65534", &binary()]);
        limited.args(words.split(' '));
        limited
    }

    #[test]
    #[ignore = "needs the guest"]
    fn it_names_a_low_memlock_limit_on_either_side() {
        let limit = "memlock limit is 1048576 bytes";
        let (_server, address) = serve(&crate::rdma::address());
        let report = report_of(with_little_memlock(&format!("{DOCTOR} {address}")), false);
        expect_step(&report, "connect", "error", &[limit, r#""remedy":"ulimit -l"#]);

        let words = format!("bench serve {} --idle sleep", crate::rdma::address());
        let (_server, address) = Running::spawn(&mut with_little_memlock(&words)).listening();
        expect_step(&check_up(&address, false), "connect", "error", &[limit, "on the server"]);
    }
}

/// Checks the other guest between two shell commands. A small pool keeps that short.
fn between_hosts(spoil: &str, mend: &str) -> (bool, Value) {
    let address = format!("rdma://{}:7471", std::env::var("SIDELANE_TEST_REMOTE").unwrap());
    await_server(&address);
    let shell = |line| success(Command::new("sh").args(["-ec", line]).output().unwrap());
    shell(spoil);
    let output = command(&format!("{DOCTOR} {address}")).env("SIDELANE_POOL_SIZE", "1MiB").output();
    shell(mend);
    let output = output.unwrap();
    (output.status.success(), json(&output)["connect"].clone())
}

#[test]
#[ignore = "needs two guests"]
fn between_hosts_it_names_mtus_that_differ() {
    let with_mtu =
        |mtu| between_hosts(&format!("ip link set rdma0 mtu {mtu}"), "ip link set rdma0 mtu 1500");
    let (is_ok, report) = with_mtu(4200);
    expect_step(&report, "path mtu", "error", &["MTUs differ", "4096", "1024", "ip link set"]);
    assert!(!is_ok);

    // This way round, the connection works.
    let (is_ok, report) = with_mtu(1000);
    expect_step(&report, "path mtu", "warning", &["MTUs differ", "512", "1024"]);
    expect_all_but(&report, &[]);
    assert!(is_ok);
}

#[test]
#[ignore = "needs two guests"]
fn between_hosts_it_suspects_a_switch_that_drops_long_packets() {
    // The filter takes those whose length has the bit for 1,024.
    let (is_ok, report) = between_hosts(
        "tc qdisc add dev rdma0 clsact
         tc filter add dev rdma0 ingress protocol ip u32 match u16 0x400 0x400 at 2 action drop",
        "tc qdisc del dev rdma0 clsact",
    );
    expect_step(&report, "path mtu", "ok", &[]);
    expect_step(&report, "send", "error", &["a switch's MTU"]);
    assert!(!is_ok);
}

//! The `sidelane` command, run as its users run it.
//!
//! The ignored tests need what their modules say, and `scripts/test` runs them in the guest.
//! `SIDELANE_TEST_BINARY` picks another build, and `SIDELANE_TEST_REMOTE` a server on another host.

mod checkup;
mod files;
mod guest;
mod living;
mod load;
mod ninep;
mod provider;
mod rdma;
mod released;
mod shm;
mod streams;
mod tcp;
mod terminal;
#[cfg(feature = "tls")]
mod tls;

use std::fs;
use std::io::{BufRead, BufReader};
use std::os::fd::OwnedFd;
use std::process::{Child, Command, ExitStatus, Output, Stdio};
use std::time::{Duration, Instant};

use rustix::process::{Pid, Signal, kill_process};
use serde_json::Value;

const OPS: [&str; 5] = ["send", "write", "read", "atomic", "call"];
/// Each side of: nothing, a word, a ring's line, an inline write and packet, a whole check, a small
/// message, a verbs chunk, and a window on hugepages.
const SIZES: &str =
    "0 1 7 8 9 56 57 112 113 128 129 256 257 2KiB 2049 1MiB 1048577 2097151 2MiB 16MiB";

fn binary() -> String {
    std::env::var("SIDELANE_TEST_BINARY").unwrap_or(env!("CARGO_BIN_EXE_sidelane").into())
}

fn command(arguments: &str) -> Command {
    let mut command = Command::new(binary());
    command.args(arguments.split_whitespace());
    command
}

fn text(bytes: &[u8]) -> &str {
    std::str::from_utf8(bytes).unwrap()
}

#[track_caller]
fn json(output: &Output) -> Value {
    serde_json::from_slice(&output.stdout).unwrap_or_else(|_| panic!("{}", text(&output.stderr)))
}

#[track_caller]
fn success(output: Output) -> String {
    assert!(output.status.success(), "{}{}", text(&output.stdout), text(&output.stderr));
    String::from_utf8(output.stdout).unwrap()
}

#[track_caller]
fn expect_failure(output: &Output, status: i32, parts: &[&str]) {
    let message = text(&output.stderr);
    assert_eq!(
        (output.status.code(), message.lines().count(), text(&output.stdout)),
        (Some(status), 1, ""),
        "{message}"
    );
    assert!(parts.iter().all(|part| message.contains(part)), "{message}");
}

#[track_caller]
fn eventually(what: &str, mut condition: impl FnMut() -> bool) {
    let start = Instant::now();
    while !condition() {
        assert!(start.elapsed() < Duration::from_secs(90), "never happened: {what}");
        std::thread::sleep(Duration::from_millis(2));
    }
}

fn config_file(contents: &str) -> tempfile::NamedTempFile {
    let file = tempfile::NamedTempFile::new().unwrap();
    fs::write(&file, contents).unwrap();
    file
}

/// Killed on drop.
struct Running(Child);

impl Running {
    fn start(arguments: &str) -> Self {
        Self::spawn(&mut command(arguments))
    }

    fn spawn(command: &mut Command) -> Self {
        Self(command.stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap())
    }

    /// Waits for its end, and gives what it printed, which must fit in the pipes.
    fn output(mut self) -> Output {
        eventually("the command ends", || self.0.try_wait().unwrap().is_some());
        let [stdout, stderr] =
            [OwnedFd::from(self.0.stdout.take().unwrap()), self.0.stderr.take().unwrap().into()]
                .map(|pipe| std::io::read_to_string(fs::File::from(pipe)).unwrap().into_bytes());
        Output { status: self.0.wait().unwrap(), stdout, stderr }
    }

    /// A server, and its address.
    fn server(arguments: &str) -> (Self, String) {
        Self::start(&format!("bench serve {arguments}")).listening()
    }

    /// Waits until it says where it listens.
    fn listening(mut self) -> (Self, String) {
        let Some(line) = BufReader::new(self.0.stdout.as_mut().unwrap()).lines().next() else {
            panic!("{}", text(&self.output().stderr))
        };
        (self, line.unwrap().trim_start_matches("listening on ").to_owned())
    }

    fn signal(&self, signal: Signal) {
        kill_process(Pid::from_child(&self.0), signal).unwrap();
    }

    /// Waits for its end, and gives the object that it printed.
    fn finish(mut self) -> (ExitStatus, Value) {
        eventually("the command ends", || self.0.try_wait().unwrap().is_some());
        let printed = std::io::read_to_string(self.0.stdout.take().unwrap()).unwrap();
        (self.0.wait().unwrap(), serde_json::from_str(&printed).unwrap_or_default())
    }

    fn maps(&self) -> String {
        fs::read_to_string(format!("/proc/{}/maps", self.0.id())).unwrap()
    }

    /// Waits until it has the memory of a connection, or until it has none.
    fn await_connection(&self, is_wanted: bool) {
        eventually("a connection", || {
            ["sidelane-ring", "sidelane-packets"].iter().any(|name| self.maps().contains(name))
                == is_wanted
        });
    }
}

impl Drop for Running {
    fn drop(&mut self) {
        let _ = (self.0.kill(), self.0.wait());
    }
}

#[track_caller]
fn expect_clean_run(transport: &str, mode: &str, op: &str, size: &str, more: &str) {
    let bytes = if op == "atomic" { 8 } else { sidelane::parse_size(size).unwrap() };
    let count = if bytes > 100_000 { 3 } else { 200 };
    let arguments = format!("bench {mode} --op {op} --size {size} --count {count} --json {more}");
    let output = command(&arguments).output().unwrap();
    let report = json(&output);
    let expected = serde_json::json!({ "transport": transport, "op": op, "size": bytes, "messages": count, "errors": 0 });
    assert!(
        expected.as_object().unwrap().iter().all(|(key, value)| report[key] == *value),
        "{arguments}: {report}"
    );
    assert!(
        // Whether a short run holds its rate is up to the host.
        output.status.success() == (report["rate"]["held"] != false)
            && report["messages_per_s"].as_f64() > Some(0.0)
            && report["bytes_per_s"].is_number()
    );
    assert_eq!(report["delay_ns"].is_object(), mode != "latency" && more.contains("--rate"));
    let times = ["p50", "p99", "p99_9", "max"].map(|key| report["round_trip_ns"][key].as_u64());
    assert!(
        times.is_sorted() && report["round_trip_ns"]["mean"].is_number() == (mode == "latency")
    );
}

fn verify_everything(transport: &str, address: &str, sizes: &str, streamed_sizes: &str) {
    let connect = format!("--connect {address}");
    for op in OPS {
        for (mode, sizes) in [("latency", sizes), ("bandwidth", streamed_sizes)] {
            for size in sizes.split(' ').take(if op == "atomic" { 1 } else { usize::MAX }) {
                expect_clean_run(transport, mode, op, size, &format!("{connect} --verify"));
            }
        }
        expect_clean_run(transport, "latency", op, "32", &connect);
        expect_clean_run(transport, "rate", op, "300", &connect);
    }
}

fn a_client_reports_its_servers_death(listen_at: &str) {
    // A kill can also land in the handshake, and the reason is then another.
    eventually("a kill lands in the run", || {
        let (mut server, address) = Running::server(listen_at);
        let mut client =
            Running::start(&format!("bench latency --connect {address} --duration 1h"));
        [&server, &client].into_iter().for_each(|side| side.await_connection(true));
        std::thread::sleep(Duration::from_millis(200));
        let start = Instant::now();
        server.0.kill().unwrap();
        eventually("the client ends", || client.0.try_wait().unwrap().is_some());
        eprintln!("the client ended after {:.1?}", start.elapsed());
        let message = std::io::read_to_string(client.0.stderr.take().unwrap()).unwrap();
        assert_eq!(client.0.wait().unwrap().code(), Some(1), "{message}");
        message.contains("during the run: the peer was lost")
    });
}

fn a_server_outlives_killed_clients(listen_at: &str, quick: usize) {
    let (server, address) = Running::server(listen_at);
    let config = config_file("pool.size = '2MiB'");
    let kill_clients = |count| {
        for op in OPS.iter().cycle().take(count) {
            let client = Running::start(&format!(
                "bench rate --op {op} --size 9000 --duration 1h --connect {address} --config {}",
                config.path().display()
            ));
            server.await_connection(true);
            drop(client);
            server.await_connection(false);
        }
    };
    let usage = || {
        let status = fs::read_to_string(format!("/proc/{}/status", server.0.id())).unwrap();
        // Not the resident size, which jumps when the kernel gathers the heap into hugepages.
        let heap = status
            .lines()
            .find_map(|line| line.strip_prefix("VmData:"))
            .unwrap()
            .split_whitespace()
            .next()
            .unwrap();
        let descriptors = fs::read_dir(format!("/proc/{}/fd", server.0.id())).unwrap().count();
        // A card's shared buffers stay, as the pool does.
        let maps = server.maps().replace("memfd:sidelane-shared", "");
        (descriptors, maps.matches("memfd:").count(), heap.parse::<usize>().unwrap())
    };
    kill_clients(4);
    eventually("only the pool and the knocks are mapped", || usage().1 == 2);
    let (descriptors, _, heap_kib) = usage();
    let count = if std::env::var_os("SIDELANE_TEST_FULL").is_some() { 1000 } else { quick };
    kill_clients(count);
    eventually("all is as it was", || matches!(usage(), (now, 2, _) if now <= descriptors));
    eprintln!(
        "after {count} killed clients: {:?}, from {descriptors} descriptors and {heap_kib} KiB of heap",
        usage()
    );
    assert!(usage().2 < heap_kib + 256);
    expect_clean_run(
        &address[..address.find(':').unwrap()],
        "latency",
        "send",
        "32",
        &format!("--connect {address}"),
    );
}

fn address(directory: &tempfile::TempDir) -> String {
    format!("shm://{}/bench", directory.path().display())
}

#[track_caller]
fn finding(report: &Value, subject: &str, severity: &str) -> Value {
    let findings = report["findings"].as_array().unwrap();
    let found = findings
        .iter()
        .find(|finding| finding["subject"] == subject && finding["severity"] == severity);
    found.unwrap_or_else(|| panic!("no {severity} about {subject} in {report}")).clone()
}

fn await_server(address: &str) {
    let mut probe = command(&format!("bench latency --count 1 --connect {address}"));
    eventually("the server is up", || probe.output().unwrap().status.success());
}

/// A shorter run, for the other binding and for two hosts.
#[test]
#[ignore = "needs an RDMA device"]
fn briefly_every_operation_verifies() {
    let remote = std::env::var("SIDELANE_TEST_REMOTE").map(|host| format!("rdma://{host}:7471"));
    let local = remote.is_err().then(|| Running::server(&rdma::address()));
    let address = remote.unwrap_or_else(|_| local.as_ref().unwrap().1.clone());
    await_server(&address);
    verify_everything("rdma", &address, "32 2049 1048577", "2KiB");
}

//! `sidelane 9p`, and Linux's own client on it.

mod guest;
mod rdma;
mod shm;
mod tcp;

use std::ffi::OsStr;
use std::fs;
use std::io::{BufRead, BufReader, Read, Write};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{MetadataExt, PermissionsExt, symlink};
use std::os::unix::process::ExitStatusExt;
use std::path::PathBuf;
use std::process::{Command, Output, Stdio};

use rustix::process::Signal;

use super::{Running, binary, command, eventually, expect_failure, json, success, text};

/// A server of `export`, and clients that work in the directory above that.
struct Served {
    server: Running,
    addresses: Vec<String>,
    scratch: tempfile::TempDir,
}

impl Served {
    /// `options` has one `--listen` at least. The server runs behind `wrapper`.
    fn start(wrapper: &str, options: &str) -> Self {
        let scratch = tempfile::tempdir().unwrap();
        for dir in [scratch.path(), &scratch.path().join("export")] {
            fs::create_dir_all(dir).unwrap();
            fs::set_permissions(dir, fs::Permissions::from_mode(0o777)).unwrap();
        }
        let options = options.replace("shm://", &format!("shm://{}/", scratch.path().display()));
        let mut serve = Command::new("env");
        serve.args(wrapper.split_whitespace()).args([&binary(), "9p", "serve", "export"]);
        let mut server = Running::spawn(serve.args(options.split(' ')).current_dir(&scratch));
        let lines = BufReader::new(server.0.stdout.as_mut().unwrap()).lines();
        let addresses = lines.take(options.matches("--listen").count());
        let addresses: Vec<_> =
            addresses.map(|line| line.unwrap().replace("listening on ", "")).collect();
        assert!(!addresses.is_empty(), "{:?}", server.output());
        Self { server, addresses, scratch }
    }

    fn path(&self, path: &str) -> PathBuf {
        self.scratch.path().join(path)
    }

    /// The address goes behind the first word.
    fn client(&self, words: &str) -> Command {
        let (verb, rest) = words.split_once(' ').unwrap_or((words, ""));
        let mut client = command(&format!("9p {verb} {} {rest}", self.addresses[0]));
        client.current_dir(&self.scratch);
        client
    }

    fn run(&self, words: &str) -> Output {
        self.client(words).output().unwrap()
    }

    #[track_caller]
    fn shell(&self, script: &str) -> String {
        // Linux lets a call on a broken mount wait until it is killed.
        let mut shell = Command::new("timeout");
        shell.args(["-s", "KILL", "8m", "bash", "-euo", "pipefail", "-c", script]);
        success(shell.current_dir(&self.scratch).output().unwrap())
    }

    fn counter(&self, name: &str) -> u64 {
        let stat = json(&command(&format!("stat {} --json", self.server.0.id())).output().unwrap());
        stat["workers"]
            .as_array()
            .unwrap()
            .iter()
            .map(|worker| worker[name].as_u64().unwrap())
            .sum()
    }

    fn status(&self, key: &str) -> u64 {
        let status = fs::read_to_string(format!("/proc/{}/status", self.server.0.id())).unwrap();
        let value = status.lines().find_map(|line| line.strip_prefix(key)).unwrap();
        value.split_whitespace().next().unwrap().parse().unwrap()
    }

    /// Reads the server's log up to the next line about a mount's end.
    fn next_ending(&mut self) -> String {
        // Unbuffered, so that later lines stay in the pipe.
        let log = BufReader::with_capacity(1, self.server.0.stderr.as_mut().unwrap());
        log.lines().map(Result::unwrap).find(|line| line.contains("the mount from")).unwrap()
    }

    fn exported(&self) -> usize {
        fs::read_dir(self.path("export")).unwrap().count()
    }

    /// Each 8 bytes of it hold their own offset.
    fn make_file(&self, name: &str, size: u64) {
        let mut file = std::io::BufWriter::new(fs::File::create(self.path(name)).unwrap());
        (0..size).step_by(8).for_each(|at| file.write_all(&at.to_le_bytes()).unwrap());
        file.into_inner().unwrap().set_len(size).unwrap();
    }
}

/// Gives the bytes that went each way.
fn round_trips(served: &Served, options: &str, sizes: &[u64]) -> u64 {
    for size in sizes {
        served.make_file("original", *size);
        success(served.run(&format!("put {options} remote original")));
        success(served.run(&format!("get {options} remote copy")));
        served
            .shell("cmp original export/remote; cmp original copy; rm original export/remote copy");
    }
    sizes.iter().sum()
}

fn files_move_one_sidedly(served: &Served, largest: u64) {
    let mut total = round_trips(served, "", &[0, 1, 4097, (1 << 20) - 1, 1 << 20, (7 << 20) + 1]);
    let memory = served.status("VmHWM:");
    total += round_trips(served, "", &[largest]);
    assert!(served.counter("operation_bytes") >= 2 * total);
    assert!(served.counter("bytes_sent") + served.counter("bytes_received") < total / 100);
    // A client's windows may still be mapped when the next one's come.
    assert!(served.status("VmHWM:") < memory + (24 << 10));
}

fn a_tree_with_odd_names_round_trips(served: &Served) {
    served.shell("mkdir -p 'tree/a b/empty'; echo one >'tree/a b/-c d'; : >tree/nothing; chmod 700 tree/nothing");
    let odd = OsStr::from_bytes(b"\xff\x1b[2J\n");
    fs::write(served.path("tree").join(odd), "odd").unwrap();
    symlink("/nowhere", served.path("tree/link")).unwrap();
    for _ in 0..2 {
        success(served.run("put tree"));
        success(served.run("get /tree/. copy"));
        served
            .shell("diff -r --no-dereference tree export/tree; diff -r --no-dereference tree copy");
    }
    success(served.run("put / copy"));
    success(served.run("get copy copy"));
    served.shell("diff -r --no-dereference tree copy/copy");
    assert_eq!(fs::metadata(served.path("copy/nothing")).unwrap().mode() & 0o777, 0o700);
    assert_eq!(success(served.run("ls tree")), "a b\nlink\nnothing\n\\xff\\x1b[2J\\x0a\n");
    assert!(success(served.run("ls -l tree")).contains(" link -> /nowhere\n-rwx------ "));
    success(served.client("get").arg(PathBuf::from("tree").join(odd)).output().unwrap());
    assert_eq!(fs::read(served.scratch.path().join(odd)).unwrap(), b"odd");
}

const OVER_TCP: &str = "--listen tcp://127.0.0.1:0 --allow 127.0.0.1";

fn serve_on_device(wrapper: &str, options: &str) -> Served {
    let address =
        format!("--listen rdma://{}:0 {options}", std::env::var("SIDELANE_TEST_IP").unwrap());
    Served::start(wrapper, address.trim())
}

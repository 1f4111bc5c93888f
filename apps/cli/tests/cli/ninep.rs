//! `sidelane 9p`, and Linux's own client on it.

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

mod shm {
    use super::*;

    fn serve(options: &str) -> Served {
        Served::start("", format!("--listen shm://socket {options}").trim())
    }

    #[test]
    fn files_up_to_a_gibibyte_round_trip() {
        files_move_one_sidedly(&serve(""), 1 << 30);
    }

    #[test]
    fn trees_round_trip() {
        a_tree_with_odd_names_round_trips(&serve(""));
    }

    #[test]
    fn pipes_devices_links_and_directories_are_targets() {
        let served = serve("--listen shm://second");
        let (sidelane, address) = (binary(), &served.addresses[1]);
        served.shell(&format!(
            "nine() {{ {sidelane} 9p $1 {address} ${{@:2}}; }}
            mkdir export/dir here; seq 500000 >numbers; ln -s dir/../piped export/link
            cat numbers | nine put piped -; nine get link - | cmp - numbers
            test $(nine get piped - | head -1) = 1
            mkfifo pipe; nine get piped pipe & cmp pipe numbers; wait $!; test -p pipe
            nine put dir numbers; nine get dir/numbers here; cmp numbers here/numbers
            chmod 600 export/piped numbers; echo new | nine put link -; nine get piped numbers
            test $(stat -c %a export/piped)$(stat -c %a numbers)$(cat numbers) = 600600new; test -L export/link"
        ));
    }

    #[test]
    fn what_cp_would_spare_is_spared_and_the_umask_holds() {
        // Root may write to anything, unless it gives that up.
        let is_root = rustix::process::geteuid().is_root();
        let plain = if is_root { "setpriv --bounding-set -dac_override" } else { "" };
        let served = Served::start(plain, "--listen shm://socket");
        let (sidelane, address) = (binary(), &served.addresses[0]);
        served.shell(&format!(
            "nine() {{ {plain} {sidelane} 9p $1 {address} ${{@:2}}; }}
            refused() {{ test \"$(nine ${{@:2}} 2>&1 | grep -c $1)\" = 1; }}
            echo old | tee kept >export/kept; chmod 444 kept export/kept; mkdir -m 777 dir
            echo new >dir/pipe; chmod 666 dir/pipe; mkfifo pipe export/pipe; ln -s gone dangling
            umask 027; nine put dir; test $(stat --printf %a export/dir export/dir/pipe) = 750640
            refused denied put kept dir/pipe; refused denied get dir/pipe kept
            refused socket put pipe dir/pipe; refused socket get dir/. .; refused such get kept dangling
            test $(cat kept)$(cat export/kept) = oldold -a -p pipe -a -p export/pipe -a -L dangling"
        ));
    }

    #[test]
    fn an_interrupted_put_leaves_the_old_file_whole() {
        let served = serve("");
        fs::write(served.path("export/file"), "old").unwrap();
        for signal in [Signal::INT, Signal::TERM, Signal::KILL] {
            let mut put = Running::spawn(served.client("put file -").stdin(Stdio::piped()));
            put.0.stdin.as_mut().unwrap().write_all(&vec![1; 3 << 20]).unwrap();
            put.signal(signal);
            drop(put.0.stdin.take());
            assert_eq!(put.output().status.signal(), Some(signal.as_raw()));
            assert_eq!(fs::read(served.path("export/file")).unwrap(), b"old");
            assert_eq!(served.exported(), 1 + usize::from(signal == Signal::KILL));
        }
    }

    #[test]
    fn a_get_ends_when_it_is_interrupted_or_its_server_fails() {
        let served = serve("");
        served.shell("truncate -s 1T export/huge; mkdir here; echo old >here/huge");
        let entries = || fs::read_dir(served.path("here")).unwrap().count();
        let cases = [
            (Signal::STOP, "", Some(Signal::INT), ""),
            (Signal::STOP, "--timeout 3s", None, "no answer"),
            (Signal::KILL, "", None, "was lost"),
        ];
        for (to_server, options, to_client, message) in cases {
            let get = Running::spawn(&mut served.client(&format!("get huge here {options}")));
            eventually("the copy begins", || entries() == 2);
            served.server.signal(to_server);
            if let Some(signal) = to_client {
                get.signal(signal);
                assert_eq!(get.output().status.signal(), Some(signal.as_raw()));
            } else {
                expect_failure(&get.output(), 1, &[message]);
            }
            served.server.signal(Signal::CONT);
            assert_eq!(
                (entries(), fs::read(served.path("here/huge")).unwrap()),
                (1, b"old\n".to_vec())
            );
        }
    }

    #[test]
    fn a_copy_beyond_the_file_size_limit_fails_and_leaves_no_draft() {
        let served = serve("");
        served.shell("truncate -s 64M export/large; mkdir here");
        let mut get = Command::new("prlimit");
        get.args(["--fsize=33554432", &binary(), "9p", "get", &served.addresses[0], "large"]);
        let output = get.current_dir(served.path("here")).output().unwrap();
        expect_failure(&output, 1, &["File too large"]);
        assert_eq!(fs::read_dir(served.path("here")).unwrap().count(), 0);
    }

    #[test]
    fn an_idle_server_sleeps_and_stops_on_sigterm() {
        let served = serve("");
        served.make_file("export/file", 8 << 20);
        let mut reader = Running::spawn(&mut served.client("get file -"));
        reader.0.stdout.as_mut().unwrap().read_exact(&mut [0]).unwrap();
        eventually("the server stays asleep", || {
            let before = served.status("voluntary_ctxt_switches:");
            std::thread::sleep(std::time::Duration::from_millis(500));
            served.shell(&format!("grep -c '^State:.S' /proc/{}/status || :", served.server.0.id()))
                == "1\n"
                && served.status("voluntary_ctxt_switches:") == before
        });
        served.server.signal(Signal::TERM);
        success(served.server.output());
    }

    #[test]
    fn bad_input_gets_one_line() {
        let served = serve("--read-only");
        served
            .shell("echo x >file; mkdir export/dir; ln -s /etc export/out; ln -s loop export/loop");
        let fails = |words, status, part| expect_failure(&served.run(words), status, &[part]);
        fails("get missing", 1, "missing on the server: No such file");
        fails("get dir -", 1, "Is a directory");
        fails("ls out", 1, "absolute target");
        fails("ls loop", 1, "Too many levels");
        fails("put missing", 1, "missing: No such file");
        fails("put file", 1, "Read-only");
        fails("put /", 2, "give LOCAL");
        fails("ls --plain", 2, "need rdma://");
        let fails = |words: &str, status, part| {
            expect_failure(&command(&format!("9p {words}")).output().unwrap(), status, &[part]);
        };
        fails("ls shm:///nonexistent/socket", 1, "nobody listens");
        fails("serve /nonexistent --listen shm://x", 2, "No such file");
        fails("serve . --listen shm://x --allow 10.0.0/8", 2, "such as 10.0.0.0/24");
        fails("serve . --listen shm://x --msize 2M", 2, "4KiB to 1MiB");
        fails("serve .", 2, "--listen");
    }
}

const OVER_TCP: &str = "--listen tcp://127.0.0.1:0 --allow 127.0.0.1";

mod tcp {
    use std::net::TcpStream;

    use super::*;

    fn socket_of(served: &Served) -> &str {
        served.addresses[0].trim_start_matches("tcp://")
    }

    #[test]
    fn files_and_trees_round_trip() {
        let served = Served::start("", OVER_TCP);
        round_trips(&served, "", &[0, 1, (1 << 20) - 24, 1 << 20, (40 << 20) + 1]);
        a_tree_with_odd_names_round_trips(&served);
        served.server.signal(Signal::TERM);
        let output = served.server.output();
        assert!(text(&output.stderr).contains("every user of this host can connect"));
        success(output);
    }

    #[test]
    fn diodcat_reads_a_file() {
        let served = Served::start("", OVER_TCP);
        served.make_file("export/file", (3 << 20) + 1);
        served.shell(&format!(
            "PATH+=:/usr/sbin; diodcat -s {} -a / file | cmp - export/file",
            socket_of(&served)
        ));
    }

    #[test]
    fn files_are_not_served_to_whoever_can_reach_the_port() {
        let served = Served::start("", "--listen tcp://127.0.0.1:0 --allow 198.51.100.0/24");
        expect_failure(&served.run("ls"), 1, &["not in an allowed network"]);
        let fails = |words: &str, status, part| {
            expect_failure(&Running::start(&format!("9p {words}")).output(), status, &[part]);
        };
        let serve = format!("serve {} --listen", served.path("export").display());
        fails(&format!("{serve} tcp://127.0.0.1:0"), 2, "give --allow");
        fails(&format!("{serve} tcp://127.0.0.1:0/files --allow ::1"), 2, "no service name");
        fails(&format!("{serve} tls://127.0.0.1:0 --allow ::1"), 2, "not carried over tls");
        fails(&format!("{serve} {} --allow ::1", served.addresses[0]), 1, "is in use");
    }

    #[test]
    fn row_47_a_lost_mount_is_logged_and_a_lost_server_reported() {
        let mut served = Served::start("", OVER_TCP);
        served.make_file("export/file", 8 << 20);
        success(served.run("get file"));
        assert!(served.next_ending().ends_with("has ended"));
        let [lost, mut left] = [(); 2].map(|()| {
            let mut reader = Running::spawn(&mut served.client("get file -"));
            reader.0.stdout.as_mut().unwrap().read_exact(&mut [0]).unwrap();
            reader
        });
        lost.signal(Signal::KILL);
        let ending = served.next_ending();
        assert!(ending.contains("the peer was lost: "), "{ending}");

        served.server.signal(Signal::KILL);
        std::io::copy(left.0.stdout.as_mut().unwrap(), &mut std::io::sink()).unwrap();
        expect_failure(&left.output(), 1, &["was lost"]);
    }

    #[test]
    fn silent_callers_do_not_use_up_its_descriptors() {
        // Root could raise the limit again, unless it gives that up.
        let is_root = rustix::process::geteuid().is_root();
        let plain = if is_root { "setpriv --bounding-set -sys_resource" } else { "" };
        let served = Served::start(&format!("prlimit --nofile=100 {plain}"), OVER_TCP);
        let _silent = [(); 500].map(|()| TcpStream::connect(socket_of(&served)).unwrap());
        round_trips(&served, "", &[100_000]);
        assert!(fs::read_dir(format!("/proc/{}/fd", served.server.0.id())).unwrap().count() < 50);
    }
}

fn serve_on_device(wrapper: &str, options: &str) -> Served {
    let address =
        format!("--listen rdma://{}:0 {options}", std::env::var("SIDELANE_TEST_IP").unwrap());
    Served::start(wrapper, address.trim())
}

mod rdma {
    use sidelane::raw::{Buffers, Connection};

    use super::*;

    #[test]
    #[ignore = "needs an RDMA device"]
    fn files_and_trees_round_trip_with_the_extension_and_without() {
        let served = serve_on_device("", "");
        round_trips(&served, "--plain", &[0, 1, (9 << 20) + 1]);
        assert_eq!(served.counter("operations"), 0);
        files_move_one_sidedly(&served, 64 << 20);
        a_tree_with_odd_names_round_trips(&served);
    }

    #[test]
    #[ignore = "needs an RDMA device"]
    fn row_47_a_lost_mount_is_logged_with_the_reason() {
        let mut served = serve_on_device("", "");
        served.make_file("export/file", 8 << 20);
        success(served.run("get --plain file"));
        assert!(served.next_ending().ends_with("has ended"));

        let mut reader = Running::spawn(&mut served.client("get --plain file -"));
        reader.0.stdout.as_mut().unwrap().read_exact(&mut [0]).unwrap();
        reader.signal(Signal::KILL);
        let ending = served.next_ending();
        assert!(ending.contains("the peer was lost: "), "{ending}");
    }

    #[test]
    #[ignore = "needs an RDMA device"]
    fn only_allowed_networks_get_in() {
        let served = serve_on_device("", "--allow 198.51.100.0/24");
        expect_failure(&served.run("ls"), 1, &["not in an allowed network"]);
        expect_failure(&served.run("ls --plain"), 1, &["cannot connect"]);
        let own = std::env::var("SIDELANE_TEST_IP").unwrap();
        let served = serve_on_device("", &format!("--allow 198.51.100.0/24,{own}"));
        ["ls", "ls --plain"].into_iter().for_each(|words| drop(success(served.run(words))));
    }

    #[test]
    #[ignore = "needs an RDMA device"]
    fn a_malformed_send_closes_its_connection_alone() {
        let served = serve_on_device("", "--msize 4k");
        for message in [&[][..], &[9, 0, 0, 0, 100, 0, 0], &[1; 5000]] {
            let (buffers, config) = (Buffers::new(1, 8192).unwrap(), Default::default());
            let mut link =
                Connection::connect(&served.addresses[0], &[], buffers, &config).unwrap();
            link.send(message).unwrap();
            eventually("the connection closes", || link.receive().is_err());
        }
        round_trips(&served, "--plain", &[100_000]);
    }
}

mod guest {
    use super::*;

    const AS_NOBODY: &str = "setpriv --reuid 65534 --regid 65534 --clear-groups";

    /// Runs a function of `mounted.sh`.
    fn on_mounts(served: &Served, call: &str) {
        let (transport, place) = served.addresses[0].split_once("://").unwrap();
        let (host, port) = place.split_once(':').unwrap();
        let (script, pid) = (include_str!("mounted.sh"), served.server.0.id());
        served.shell(&format!(
            "transport={transport} host={host} port={port} server={pid} sidelane={}\n{script}\n{call}",
            binary()
        ));
    }

    #[test]
    #[ignore = "needs root and Linux's 9P client"]
    fn linux_mounts_it_with_each_cache_and_msize() {
        // The plain user cannot write to a read-only file, which a caching client needs.
        let (by_root, by_nobody) = (serve_on_device("", ""), serve_on_device(AS_NOBODY, ""));
        for (served, options) in [
            (&by_root, "cache=none,msize=4096"),
            (&by_root, "cache=none"),
            (&by_nobody, "cache=none,msize=1048576"),
            (&by_root, "cache=loose,msize=4096"),
            (&by_nobody, "cache=loose"),
            (&by_root, "cache=loose,msize=1048576"),
        ] {
            println!("{options}");
            on_mounts(served, &format!("everyday_work {options} {}", env!("CARGO_MANIFEST_DIR")));
        }
    }

    #[test]
    #[ignore = "needs root and Linux's 9P client"]
    fn a_mount_carries_files_both_ways() {
        on_mounts(&serve_on_device("", ""), "brief_work");
    }

    #[test]
    #[ignore = "needs root and Linux's 9P client"]
    fn linux_mounts_it_over_tcp() {
        let mut served = Served::start("", OVER_TCP);
        on_mounts(&served, "brief_work");
        let ending = served.next_ending();
        assert!(ending.ends_with("has ended"), "{ending}");
    }

    #[test]
    #[ignore = "needs root and Linux's 9P client"]
    fn two_mounts_share_writes_and_locks() {
        on_mounts(&serve_on_device("", ""), "two_mounts");
    }

    #[test]
    #[ignore = "needs root and Linux's 9P client"]
    fn a_mount_hears_of_a_full_disk_and_never_hangs_at_a_stop() {
        let served = serve_on_device("", "");
        on_mounts(&served, "full_disk; stop_under_load");
        success(served.server.output());
    }

    #[test]
    #[ignore = "needs root and Linux's 9P client"]
    fn files_are_the_servers_unless_it_acts_as_the_user() {
        on_mounts(&serve_on_device("", ""), "owners 0");
        on_mounts(&serve_on_device("", "--as-user"), "owners 65534");
    }

    #[test]
    #[ignore = "needs root and Linux's 9P client"]
    fn row_47_git_makes_a_shared_repository_and_the_unmount_is_logged_as_clean() {
        let mut served = serve_on_device("", "--as-user");
        on_mounts(&served, "shared_repository");
        let ending = served.next_ending();
        assert!(ending.ends_with("has ended"), "{ending}");
    }
}

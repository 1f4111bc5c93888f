//! `sidelane 9p` over shared memory.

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
    served.shell("echo x >file; mkdir export/dir; ln -s /etc export/out; ln -s loop export/loop");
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

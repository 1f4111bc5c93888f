//! `sidelane 9p` over TCP.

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

//! `sidelane 9p` on an RDMA device.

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
        let mut link = Connection::connect(&served.addresses[0], &[], buffers, &config).unwrap();
        link.send(message).unwrap();
        eventually("the connection closes", || link.receive().is_err());
    }
    round_trips(&served, "--plain", &[100_000]);
}

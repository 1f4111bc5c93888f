//! Linux's own client on `sidelane 9p serve`.

use super::*;

const AS_NOBODY: &str = "setpriv --reuid 65534 --regid 65534 --clear-groups";

/// Runs a function of `mounted.sh`.
fn on_mounts(served: &Served, call: &str) {
    let (transport, place) = served.addresses[0].split_once("://").unwrap();
    let (host, port) = place.split_once(':').unwrap();
    let (script, pid) = (include_str!("../mounted.sh"), served.server.0.id());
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

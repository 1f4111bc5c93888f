//! Hosts that lack something, or take it away.

use std::time::Duration;

use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use sidelane::{CloseReason, Config, Endpoint, Pages, Runtime};

use crate::harness::*;
use crate::workers::Echo;

tests! {
    SHM_AND_TCP: row_19_running_out_of_descriptors_fails_only_that_request;
    GUEST_SHM: row_16_a_shortage_of_hugepages_is_an_error_or_a_fallback,
        row_18_containers_that_share_only_a_directory_meet_and_notice_deaths;
    GUEST_RDMA: row_15_a_low_memlock_limit_gives_one_clear_error;
    REMOVAL: row_25_the_device_is_removed_in_a_storm_of_connects;
}

fn row_15_a_low_memlock_limit_gives_one_clear_error(net: &Net) {
    let server = net.server("", Node::echo);
    let attempt = |limit: usize, settings: &str| {
        let limit = format!("--memlock={limit}");
        let unprivileged =
            ["prlimit", &limit, "setpriv", "--reuid=65534", "--regid=65534", "--clear-groups"];
        let mut client =
            Process::wrapped(&unprivileged, "client", &server.address, settings, |client| {
                client.endpoint.connect(&client.address).unwrap();
                match client.next() {
                    Seen::Closed(_, reason, _) => say(reason),
                    _ => say("connected"),
                }
            });
        client.hear()
    };
    for limit in [64 * KIB, 8 * MIB] {
        let error = attempt(limit, "pool.size=64MiB");
        let parts =
            [&format!("limit is {limit} bytes")[..], "67108864 bytes", "ulimit -l", "pool.size"];
        assert!(parts.iter().all(|part| error.contains(part)), "{error}");
    }
    assert_eq!(attempt(8 * MIB, "pool.size=6MiB"), "connected");
}

fn check_shortage(_: &mut Node) {
    let with = |policy| {
        Config::builder().pool_size(32 * MIB).set("pool.hugepages", policy).build().unwrap()
    };
    let error = Endpoint::new(&with("require")).unwrap_err().to_string();
    assert!(error.contains("16 free pages") && error.contains("vm.nr_hugepages"), "{error}");
    let runtime = Runtime::start(&with("prefer"), |_| Echo).unwrap();
    let worker = &runtime.workers()[0];
    assert!(matches!(worker.pool.pages, Pages::Transparent | Pages::Ordinary));
    let warns = worker.warnings.iter().any(|warning| warning.contains("vm.nr_hugepages"));
    assert_eq!(warns, worker.pool.pages == Pages::Ordinary);
}

fn row_16_a_shortage_of_hugepages_is_an_error_or_a_fallback(_: &Net) {
    let reserved = std::fs::read_to_string("/proc/sys/vm/nr_hugepages").unwrap();
    for pages in ["0", "15", &reserved] {
        std::fs::write("/proc/sys/vm/nr_hugepages", pages).unwrap();
        if pages != reserved {
            Process::client("", "pool.hugepages=off", check_shortage).finish();
        }
    }
    // The pages can be reserved, but this cgroup refuses them at the first touch.
    shell(
        "mkdir /tmp/cgroup; mount -t cgroup2 none /tmp/cgroup; cd /tmp/cgroup; \
         echo +hugetlb >cgroup.subtree_control; mkdir tight; echo 4194304 >tight/hugetlb.2MB.max",
    );
    let inside = ["sh", "-c", "echo $$ >/tmp/cgroup/tight/cgroup.procs; exec \"$0\" \"$@\""];
    Process::wrapped(&inside, "client", "", "pool.hugepages=off", check_shortage).finish();
    shell("grep -q 'max [1-9]' /tmp/cgroup/tight/hugetlb.2MB.events");
}

fn row_18_containers_that_share_only_a_directory_meet_and_notice_deaths(net: &Net) {
    let container = [
        "unshare",
        "--pid",
        "--net",
        "--ipc",
        "--uts",
        "--mount-proc",
        "--kill-child",
        "sh",
        "-c",
        "mount -t tmpfs none /dev/shm; exec \"$0\" \"$@\"",
    ];
    let mut server = Process::wrapped(&container, "server", &net.address(), "", Node::echo);
    let mut client = Process::wrapped(&container, "client", &server.address, "", |client| {
        let conn = client.dial(&client.address.clone());
        client.round_trip(conn, &payload(MIB, 0));
        assert_eq!(
            (std::process::id(), client.peer(conn).unwrap().credentials.as_ref().unwrap().pid),
            (1, None)
        );
        say("connected");
        assert!(matches!(client.closed(conn), CloseReason::PeerLost(_)));
    });
    client.hear();
    server.kill();
    client.finish();
}

fn row_19_running_out_of_descriptors_fails_only_that_request(net: &Net) {
    let (mut client, steady, mut server) = net.pair("", |server| {
        std::thread::spawn(|| {
            setrlimit(
                Resource::Nofile,
                Rlimit { current: Some(64), ..getrlimit(Resource::Nofile) },
            )
            .unwrap();
            let mut hoard = Vec::new();
            loop {
                let spare: usize = hear().parse().unwrap();
                // The last refusal's descriptors are closed just after the client hears of it.
                std::thread::sleep(Duration::from_millis(100));
                hoard.extend(std::iter::from_fn(|| std::fs::File::open("/dev/null").ok()));
                hoard.truncate(hoard.len().saturating_sub(spare));
                say("ready");
            }
        });
        server.echo();
    });
    let cpu_ticks = |server: &Process| -> u64 {
        let stat = std::fs::read_to_string(format!("/proc/{}/stat", server.pid())).unwrap();
        stat.split(' ').skip(13).take(2).map(|ticks| ticks.parse::<u64>().unwrap()).sum()
    };
    client.round_trip(steady, b"all set up");
    // Each further descriptor lets the accept get one step further.
    for spare in [0, 0, 0, 1, 2, 3].into_iter().filter(|spare| net.is_shm() || *spare == 0) {
        server.say(spare);
        server.hear();
        let reason = client.refusal(&server.address);
        assert!(spare > 1 || reason.to_string().contains("ulimit -n"), "{reason}");
        client.round_trip(steady, b"still served");
    }
    let before = cpu_ticks(&server);
    client.linger(Duration::from_millis(500));
    assert!(cpu_ticks(&server) - before < 10, "it spins");
    server.say(64);
    server.hear();
    client.dial(&server.address);
}

/// Connects and aborts until the device has gone, and so has every connection.
fn storm(client: &mut Node) {
    let steady = client.dial(&client.address.clone());
    say("storming");
    let start = std::time::Instant::now();
    loop {
        assert!(start.elapsed() < DEADLINE, "the removal was never reported");
        (client.connections().count()..8)
            .for_each(|_| _ = client.endpoint.connect(&client.address).unwrap());
        match client.next() {
            Seen::Connected(conn, _) => client.abort(conn),
            Seen::Closed(_, reason, _) if reason.to_string().contains("RDMA device") => break,
            _ => {}
        }
    }
    client.until("every connection ends", |client| client.connections().count() == 0);
    assert_eq!(client.send(steady, b""), Err(sidelane::Error::Closed));
}

fn row_25_the_device_is_removed_in_a_storm_of_connects(net: &Net) {
    let mut server = net.server("timeouts.connect=3s", |server| {
        server.admit();
        server.until("every connection ends", |server| {
            while let Some(seen) = server.seen.pop_front() {
                if let Seen::Request(request) = seen {
                    server.accept(request).unwrap();
                }
            }
            server.connections().count() == 0
        });
    });
    let mut client = Process::client(&server.address, "timeouts.connect=3s", storm);
    client.hear();
    // Soft-RoCE's removal ends only once nobody has the device open.
    let mut removal = std::process::Command::new("sh")
        .args(["-c", "sleep 0.3; rdma link delete rxe0"])
        .spawn()
        .unwrap();
    assert_eq!([client.hear(), server.hear()], ["finished"; 2]);
    eventually("the removal ends", || removal.try_wait().unwrap().is_some());

    shell("rdma link add rxe0 type rxe netdev rdma0");
    let server = net.server("", Node::echo);
    Process::client(&server.address, "", |client| {
        let conn = client.dial(&client.address.clone());
        client.round_trip(conn, &payload(MIB, 0));
    })
    .finish();
}

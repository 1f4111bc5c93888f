//! Released and today's programs talk to each other, in both roles.

use super::*;
use crate::checkup::expect_step;
use crate::provider::await_listener;
use crate::streams::between_when;

/// Calls `check` with a server's build and a client's, both ways round.
fn in_both_roles(check: impl Fn(&Build, &Build)) {
    with_each_release(|released, today| {
        check(released, today);
        check(today, released);
    });
}

fn benchmarks(listen_at: &str) {
    in_both_roles(|server, client| {
        let (serving, address) = server.serve(&format!("sidelane bench serve {listen_at}"));
        for (mode, op) in OPS.iter().flat_map(|op| [("latency", op), ("rate", op)]) {
            let sizes = if *op == "atomic" { "8" } else { "32,2049" };
            let words = format!(
                "sidelane bench {mode} --op {op} --size {sizes} --count 50 --verify --connect {address}"
            );
            // A wrong or missing payload makes it fail.
            client.printed(&words);
        }
        let stat = client.json(&format!("sidelane stat {} --json", serving.0.id()));
        let worker = &stat["workers"][0];
        assert!(worker["messages_received"].as_u64() >= Some(400), "{stat}");
    });
}

fn checkup(listen_at: &str) {
    with_each_release(|released, today| {
        let (_serving, address) = released.serve(&format!("sidelane bench serve {listen_at}"));
        let report = &today.json(&format!("sidelane doctor --json --connect {address}"))["connect"];
        expect_step(report, "server", "warning", &["older"]);
        OPS.iter().for_each(|op| expect_step(report, op, "ok", &[]));
        assert_eq!(report["client"]["wire_version"], 1);
    });
}

fn peers(listen_at: &str) {
    in_both_roles(|server, client| {
        let (_serving, address) = server.serve(&format!("peer serve {listen_at}"));
        client.printed(&format!("peer connect {address}"));
    });
}

/// Runs a verified `sidelane stream` at `place`, with each side behind the words of `launcher`.
fn streams(place: impl Fn() -> String, launcher: &str, options: &str) {
    in_both_roles(|server, client| {
        let lines = [server, client].map(|build| {
            format!("{launcher} sidelane stream")
                .replace("sidelane ", &(build.program("sidelane") + " "))
        });
        let [server, client] =
            [0, 1].map(|side| lines[side].split_whitespace().collect::<Vec<_>>());
        let (place, test) = (place(), format!("-T v -T b -S 70001 -C 20 -I 2{options}"));
        // A provider's client that makes its offer too early may still connect, over plain TCP.
        let port = place.rsplit(' ').next().filter(|_| !launcher.is_empty());
        let await_server =
            || port.into_iter().for_each(|port| await_listener(port.parse().unwrap()));
        between_when(await_server, &server, &client, &place, &test);
    });
}

fn host_and_free_port(host: &str) -> String {
    let port = std::net::TcpListener::bind((host, 0)).unwrap().local_addr().unwrap().port();
    format!("{host} -p {port}")
}

fn provider(host: &str, transport: &str) {
    let log = tempfile::NamedTempFile::new().unwrap();
    let run = format!("sidelane run --via {transport} --log {} --", log.path().display());
    streams(|| host_and_free_port(host), &run, " -T s");
    let routes = fs::read_to_string(&log).unwrap();
    let is_carried = |route: &str| route.ends_with(&format!(": {transport}"));
    assert!(routes.lines().count() >= 4 && routes.lines().all(is_carried), "{routes}");
}

fn files(listen_at: &str, modes: &[&str]) {
    in_both_roles(|server, client| {
        let scratch = tempfile::tempdir().unwrap();
        let here = scratch.path().display();
        let bytes: Vec<u8> = (0..1_100_000).map(|at| (at % 251) as u8).collect();
        fs::write(format!("{here}/file"), &bytes).unwrap();
        let (_serving, address) =
            server.serve(&format!("sidelane 9p serve {here} --listen {listen_at}"));
        for mode in modes {
            let run = |verb, rest: &str| {
                client.printed(&format!("sidelane 9p {verb} {mode} {address} {rest}"))
            };
            run("put", &format!("put{mode} {here}/file"));
            run("get", &format!("put{mode} {here}/got{mode}"));
            assert!(fs::read(format!("{here}/got{mode}")).unwrap() == bytes);
            assert!(run("ls", "").contains(&format!("put{mode}\n")));
        }
    });
}

mod shm {
    use super::*;

    fn at_an_address(check: impl Fn(&str)) {
        check(&address(&tempfile::tempdir().unwrap()));
    }

    #[test]
    #[ignore = "needs the releases"]
    fn benchmarks_and_stat() {
        at_an_address(benchmarks);
    }

    #[test]
    #[ignore = "needs the releases"]
    fn doctor_tries_what_a_released_server_can() {
        at_an_address(checkup);
    }

    #[test]
    #[ignore = "needs the releases"]
    fn messages_calls_topics_and_windows() {
        at_an_address(peers);
    }

    #[test]
    #[ignore = "needs the releases"]
    fn byte_streams() {
        at_an_address(|address| streams(|| address.to_owned(), "", ""));
    }

    #[test]
    #[ignore = "needs the releases"]
    fn sockets_under_the_provider() {
        provider("127.0.0.1", "shm");
    }

    #[test]
    #[ignore = "needs the releases"]
    fn files_over_9p() {
        at_an_address(|address| files(address, &[""]));
    }
}

mod rdma {
    use super::*;
    use crate::rdma::address;

    fn ip() -> String {
        std::env::var("SIDELANE_TEST_IP").unwrap()
    }

    #[test]
    #[ignore = "needs the releases and an RDMA device"]
    fn benchmarks_and_stat() {
        benchmarks(&address());
    }

    #[test]
    #[ignore = "needs the releases and an RDMA device"]
    fn messages_calls_topics_and_windows() {
        peers(&address());
    }

    #[test]
    #[ignore = "needs the releases and an RDMA device"]
    fn byte_streams() {
        streams(|| host_and_free_port(&ip()), "", "");
    }

    #[test]
    #[ignore = "needs the releases and an RDMA device"]
    fn sockets_under_the_provider() {
        provider(&ip(), "rdma");
    }

    #[test]
    #[ignore = "needs the releases and an RDMA device"]
    fn files_over_9p() {
        files(&address(), &["", "--plain"]);
    }
}

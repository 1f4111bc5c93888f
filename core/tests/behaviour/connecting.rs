//! Addresses, matching, and the server's answers.

use std::io::{BufRead, BufReader};
use std::process::Stdio;
use std::time::Duration;

use sidelane::{CloseReason, ConnectOptions, Error, Hello, ListenOptions, Transport};

use crate::harness::*;

tests! {
    ALL_AND_AUTO: hellos_carry_the_applications_bytes_both_ways,
        connecting_where_nobody_listens_fails,
        the_echo_examples_work,
        three_services_share_an_address,
        listeners_are_told_apart_by_a_pattern_under_a_mask,
        a_rejection_reaches_the_client,
        a_request_can_be_answered_later_on_another_thread_and_endpoint,
        an_unanswered_request_times_out,
        either_side_can_give_up_while_connecting,
        a_close_that_the_peer_ignores_times_out,
        limits_on_connections_and_requests_name_their_settings,
        row_25_a_listener_closes_in_a_storm_of_connects;
    SHM: a_name_lives_in_the_socket_directory_and_leaves_nothing_behind;
    GUEST_RDMA: wildcards_host_names_and_ipv6_work;
    GUEST_SHM: another_user_is_refused_until_configured;
}

fn hellos_carry_the_applications_bytes_both_ways(net: &Net) {
    let server = net.server("", |server| {
        let request = server.request();
        assert_eq!(request.peer().data, [0; 24]);
        say(format!(
            "{:?} {}",
            request.peer().credentials.as_ref().map(|peer| peer.pid),
            request.peer().address
        ));
        let conn = server.accept_with(request, &Hello::new().data(b"welcome")).unwrap();
        server.closed(conn);
    });
    let (mut client, mut server) = (Node::new(""), server);
    let with = |data: &[u8]| ConnectOptions::new().hello(Hello::new().data(data));
    assert!(matches!(
        client.connect_with(&server.address, &with(&[0; 25])),
        Err(Error::TooLarge { limit: 24, .. })
    ));
    let conn = client.connect_with(&server.address, &with(&[0; 24])).unwrap();
    client.established(conn);
    let peer = client.peer(conn).unwrap();
    assert_eq!((&peer.data[..], peer.address.as_ref()), (&b"welcome"[..], &server.address[..]));
    let seen_by_server = match net.transport {
        Transport::Shm => format!("Some(Some({})) shm://", std::process::id()),
        Transport::Tcp | Transport::Tls | Transport::Auto => {
            format!("None {}://127.0.0.1:", net.transport)
        }
        _ => format!("None rdma://{}:", Net::ip()),
    };
    assert!(server.hear().starts_with(&seen_by_server));
}

fn connecting_where_nobody_listens_fails(net: &Net) {
    assert_eq!(Node::new("").refusal(&net.vacant_address()), CloseReason::NoListener);
}

fn the_echo_examples_work(net: &Net) {
    let example = |name: &str| {
        let path = std::env::current_exe().unwrap().with_file_name("../examples").join(name);
        assert!(path.exists(), "build the examples first, as a whole `cargo test` does");
        let mut command = std::process::Command::new(path);
        command.envs(certificates::common_variables());
        command
    };
    let mut server =
        example("echo_server").arg(net.address()).stdout(Stdio::piped()).spawn().unwrap();
    let line = BufReader::new(server.stdout.take().unwrap()).lines().next().unwrap().unwrap();
    let output = example("echo_client").arg(line.trim_start_matches("listening on ")).output();
    let _ = (server.kill(), server.wait());
    assert_eq!(output.unwrap().stdout, b"hello\n");
}

/// Tells each client which listener it reached.
fn name_the_listener(server: &mut Node, names: &[(sidelane::Listener, &str)]) {
    say("ready");
    loop {
        let request = server.request();
        let (_, name) = names.iter().find(|(listener, _)| listener == request.listener()).unwrap();
        server.accept_with(request, &Hello::new().data(name.as_bytes())).unwrap();
    }
}

fn three_services_share_an_address(net: &Net) {
    let mut server = net.server("", |server| {
        let prefix = hear();
        let mut others = ["orders", "quotes"].map(|name| (Node::new(""), name));
        for (other, name) in &mut others {
            other.listen(format!("{prefix}{name}")).unwrap();
        }
        for (mut other, name) in others {
            std::thread::spawn(move || {
                loop {
                    other.admit_with(&Hello::new().data(name.as_bytes()));
                }
            });
        }
        let error = server.listen(format!("{prefix}orders")).unwrap_err();
        assert!(matches!(&error, Error::AddressInUse(text) if text.contains(&format!("listener at {prefix}orders"))));
        let fills = server.listen(format!("{prefix}fills")).unwrap();
        name_the_listener(server, &[(fills, "fills")]);
    });
    server.say(net.service(&server.address, ""));
    server.hear();
    let mut client = Node::new("");
    for name in ["quotes", "fills", "orders", "quotes"] {
        let conn = client.dial(&net.service(&server.address, name));
        assert_eq!(client.peer(conn).unwrap().data, name.as_bytes());
    }
    assert_eq!(client.refusal(&net.service(&server.address, "Orders")), CloseReason::NoSuchService);
    assert!(
        matches!(client.listen(&server.address), Err(Error::AddressInUse(_))),
        "another process has it"
    );
}

fn listeners_are_told_apart_by_a_pattern_under_a_mask(net: &Net) {
    let mut server = Process::client(&net.vacant_address(), "", |server| {
        let address = server.address.clone();
        let mut listen = |pattern: &[u8], mask: &[u8]| {
            server.listen_with(&address, &ListenOptions::new().matching(pattern, mask))
        };
        let names = [
            (listen(&[0x10], &[0xf0]).unwrap(), "high"),
            (listen(&[0x20, 7], &[0xf0, 0xff]).unwrap(), "pair"),
        ];
        let error = listen(&[0, 1], &[0, 1]).unwrap_err().to_string();
        assert!(error.contains("pattern [10], mask [f0]"), "{error}");
        assert!(matches!(listen(&[1], &[]), Err(Error::Invalid(_))));
        name_the_listener(server, &names);
    });
    server.hear();
    let mut client = Node::new("");
    for (data, expected) in [
        (&[0x1f, 7][..], Some("high")),
        (&[0x2a, 7, 9], Some("pair")),
        (&[0x20], None),
        (&[], None),
    ] {
        let conn = client
            .connect_with(&server.address, &ConnectOptions::new().hello(Hello::new().data(data)))
            .unwrap();
        match expected {
            Some(name) => assert_eq!(
                (client.established(conn), &client.peer(conn).unwrap().data[..]).1,
                name.as_bytes()
            ),
            None => assert_eq!(client.closed(conn), CloseReason::NoSuchService),
        }
    }
}

fn a_rejection_reaches_the_client(net: &Net) {
    let server = net.server("", |server| {
        server.request().reject(u32::MAX, &payload(139, 0)).unwrap();
        assert!(server.request().reject(2, &[1; 140]).is_err());
        drop(server.request());
        hear();
    });
    let mut client = Node::new("");
    assert_eq!(
        client.refusal(&server.address),
        CloseReason::Rejected { code: u32::MAX, data: payload(139, 0) }
    );
    assert_eq!(
        client.refusal(&server.address),
        CloseReason::Rejected { code: 2, data: Vec::new() }
    );
    assert!(client.refusal(&server.address).to_string().contains("dropped the request"));
}

fn a_request_can_be_answered_later_on_another_thread_and_endpoint(net: &Net) {
    let (mut client, conn, _server) = net.pair("", |server| {
        let (request, mut other) = (server.request(), Node::new(""));
        server.linger(Duration::from_millis(50));
        assert_eq!(
            resources(std::process::id()).1,
            4,
            "only the two endpoints' pools and knocks are mapped before the accept"
        );
        std::thread::spawn(move || (other.accept(request), other.echo()))
            .join()
            .unwrap()
            .0
            .unwrap();
    });
    client.round_trip(conn, &payload(MIB, 0));
}

fn an_unanswered_request_times_out(net: &Net) {
    let mut server = net.server("timeouts.accept=100ms", |server| {
        let request = server.request();
        hear();
        let conn = server.accept(request).unwrap();
        assert!(server.closed(conn).to_string().contains("timeouts.accept"));
    });
    assert!(Node::new("").refusal(&server.address).to_string().contains("timeouts.accept"));
    server.freeze();
    assert!(matches!(
        Node::new("timeouts.connect=100ms").refusal(&server.address),
        CloseReason::TimedOut(_)
    ));
    server.thaw();
    server.say("too late");
    server.finish();
}

fn either_side_can_give_up_while_connecting(net: &Net) {
    let (mut server, mut client) = (Node::new(""), Node::new(""));
    let address = server.listen(net.address()).unwrap().address().clone();
    let conn = client.connect(&address).unwrap();
    let request = server.request();
    client.close(conn);
    assert_eq!(client.closed(conn), CloseReason::Local);
    let accepted = server.accept(request).unwrap();
    let reason = server.closed(accepted);
    assert!(matches!(reason, CloseReason::PeerLost(_)), "{reason}");

    let conn = client.connect(&address).unwrap();
    let request = server.request();
    let accepted = server.accept(request).unwrap();
    server.abort(accepted);
    assert_eq!(server.closed(accepted), CloseReason::Aborted);
    assert!(!client.closed(conn).is_graceful());
    assert_eq!((client.connections().count(), server.connections().count()), (0, 0));
}

fn a_close_that_the_peer_ignores_times_out(net: &Net) {
    let (mut client, conn, mut server) = net.pair("timeouts.close=200ms", |server| {
        let conn = server.admit();
        say("connected");
        hear();
        assert_eq!(
            (server.receive(), server.closed(conn)),
            (b"last words".to_vec(), CloseReason::PeerClosed)
        );
    });
    server.hear();
    client.post(conn, b"last words");
    client.close(conn);
    assert!(client.closed(conn).to_string().contains("timeouts.close"));
    server.say("wake up");
    server.finish();
}

fn limits_on_connections_and_requests_name_their_settings(net: &Net) {
    let (server, mut client) =
        (net.server("limits.connections=2", Node::echo), Node::new("limits.connections=3"));
    let first = (client.dial(&server.address), client.dial(&server.address)).0;
    assert!(client.refusal(&server.address).to_string().contains("limits.connections"));
    client.close(first);
    client.closed(first);
    let patient = ConnectOptions::new().wait_for_listener(DEADLINE);
    let third = client.connect_with(&server.address, &patient).unwrap();
    client.established(third);
    client.connect_with(&server.address, &patient).unwrap();
    assert!(
        client.connect(&server.address).unwrap_err().to_string().contains("limits.connections")
    );

    // This server never polls, so a flood of requests could only pile up.
    let (deaf, mut client) =
        (net.server("limits.pending_requests=5", |_| drop(hear())), Node::new(""));
    (0..25).for_each(|_| _ = client.connect(&deaf.address).unwrap());
    for _ in 5..25 {
        let reason = wait_for!(client, Seen::Closed(_, reason, _) => reason);
        assert!(reason.to_string().contains("limits.pending_requests"), "{reason}");
    }
}

fn row_25_a_listener_closes_in_a_storm_of_connects(net: &Net) {
    let mut server = Process::client(&net.vacant_address(), "timeouts.connect=20s", |server| {
        let mut baseline = None;
        for _ in 0..5 {
            let listener = server.endpoint.listen(&server.address).unwrap();
            let requests: Vec<_> = (0..3).map(|_| server.request()).collect();
            listener.close();
            requests.into_iter().for_each(|request| _ = server.accept(request).unwrap());
            server.until("every connection ends", |server| {
                server.seen.clear();
                server.connections().count() == 0
            });
            baseline.get_or_insert_with(|| resources(std::process::id()));
        }
        eventually("nothing has leaked", || {
            server.turn();
            server.seen.clear();
            resources(std::process::id()) <= baseline.unwrap()
        });
    });
    let (mut client, mut connected, mut refused) = (Node::new("timeouts.connect=20s"), 0, 0);
    let start = std::time::Instant::now();
    while connected < 15 {
        assert!(start.elapsed() < DEADLINE, "only {connected} connected");
        (client.connections().count()..8)
            .for_each(|_| _ = client.connect(&server.address).unwrap());
        match client.next() {
            Seen::Connected(conn, _) => connected += (client.abort(conn), 1).1,
            Seen::Closed(_, reason, _) => refused += usize::from(reason != CloseReason::Aborted),
            other => panic!("{other:?}"),
        }
    }
    client.until("every attempt ends", |client| client.connections().count() == 0);
    assert!(refused > 0);
    assert_eq!(server.hear(), "finished");
}

fn a_name_lives_in_the_socket_directory_and_leaves_nothing_behind(net: &Net) {
    let directory = net.directory.path().join("made/on/demand");
    let variable = format!("SIDELANE_DIR={}", directory.display());
    let server =
        Process::wrapped(&["env", &variable], "server", "shm://hub/orders", "", |server| {
            let conn = server.admit();
            server.closed(conn);
        });
    Node::new("").dial(&format!("shm://{}/hub#orders", directory.display()));
    server.finish();
    assert_eq!(std::fs::read_dir(&directory).unwrap().count(), 0);

    std::fs::write(directory.join("precious"), "data").unwrap();
    assert!(Node::new("").listen(format!("shm://{}/precious", directory.display())).is_err());
    assert_eq!(std::fs::read(directory.join("precious")).unwrap(), b"data");
}

fn wildcards_host_names_and_ipv6_work(_: &Net) {
    shell("printf '192.0.2.1 card.test\\n' >/tmp/hosts; mount --bind /tmp/hosts /etc/hosts");
    let cases = [
        ("*", "192.0.2.1"),
        ("card.test", "card.test"),
        ("[2001:db8::1]", "[2001:db8::1]"),
        ("[::]", "[2001:db8::1]"),
    ];
    let mut client = Node::new("");
    for (listen_at, connect_to) in cases {
        let server = Process::server(&format!("rdma://{listen_at}:0"), "", Node::echo);
        let port = server.address.parse::<sidelane::Address>().unwrap().port().unwrap();
        let conn = client.dial(&format!("rdma://{connect_to}:{port}"));
        client.round_trip(conn, &payload(5000, 0));
    }
    assert!(client.refusal("rdma://nowhere.test:1").to_string().contains("is not known"));
    assert!(
        client
            .listen("rdma://192.0.2.99:0")
            .unwrap_err()
            .to_string()
            .contains("no RDMA device here")
    );
    shell("umount /etc/hosts");
}

fn another_user_is_refused_until_configured(net: &Net) {
    shell(&format!("chmod 755 {}", net.directory.path().display()));
    let attempt = |settings: &str| {
        let server = net.server(settings, Node::echo);
        let as_nobody = ["setpriv", "--reuid=65534", "--regid=65534", "--groups=7,44"];
        let mut client = Process::wrapped(&as_nobody, "client", &server.address, "", |client| {
            let conn = client.endpoint.connect(&client.address).unwrap();
            client.post(conn, &payload(MIB, 0));
            match client
                .take("the outcome", |seen| matches!(seen, Seen::Message(..) | Seen::Closed(..)))
            {
                Seen::Closed(_, reason, _) => say(reason),
                _ => say("admitted"),
            }
        });
        client.hear()
    };
    for settings in ["", "shm.allow_users=1234 shm.allow_groups=45"] {
        let outcome = attempt(settings);
        assert!(outcome.starts_with("refused") && outcome.contains("shm.allow_users"), "{outcome}");
    }
    assert_eq!(
        [attempt("shm.allow_users=nobody"), attempt("shm.allow_groups=44")],
        ["admitted"; 2]
    );
}

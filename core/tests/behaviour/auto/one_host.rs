//! Between real endpoints, with no card.

use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use sidelane::FallbackCause::{Failed, TimedOut, Unlisted};
use sidelane::handle::{Blocking, Handle};
use sidelane::{CloseReason, Transport};

use super::*;

tests! {
    AUTO: one_host_gets_shared_memory_by_either_socket_and_nothing_is_left,
        both_hellos_keep_their_bytes_and_windows_wherever_they_end_up,
        both_sides_know_and_count_why_they_stay_on_tcp,
        only_a_fallback_that_needs_mending_is_logged_as_a_warning,
        the_accepting_endpoint_can_forbid_a_move,
        plain_tcp_and_auto_connect_in_both_roles,
        with_no_transport_in_common_every_reason_is_given,
        a_redirect_keeps_to_the_clients_transports,
        a_client_that_is_stopped_in_its_meeting_gets_tcp,
        a_lack_of_descriptors_at_any_step_leaves_both_sides_agreed,
        a_rush_of_clients_all_move_and_those_that_leave_cost_nothing;
    GUEST_AUTO: a_user_whom_shared_memory_would_refuse_stays_on_tcp;
}

fn one_host_gets_shared_memory_by_either_socket_and_nothing_is_left(net: &Net) {
    let [shared, apart] = ["shared", "apart"].map(|name| net.directory.path().join(name));
    let [in_shared, in_apart] =
        [&shared, &apart].map(|it| format!("SIDELANE_DIR={}", it.display()));
    let server = Process::wrapped(&["env", &in_shared], "server", &net.address(), "", Node::echo);
    expect(&["env", &in_shared], (&server.address, ""), "shm", &[]);
    expect(&["env", &in_apart], (&server.address, ""), "shm", &[]);

    // The overflow user has no abstract socket, like a container with a network of its own.
    let nobody = |directory| ["unshare", "--map-user=65534", "env", directory];
    let server = Process::wrapped(&nobody(&in_shared), "server", &net.address(), "", Node::echo);
    expect(&nobody(&in_shared), (&server.address, ""), "shm", &[]);
    let reasons =
        ["[unreachable, not shm: at the client: the server is on another host", "not rdma"];
    expect(&nobody(&in_apart), (&server.address, ""), "tcp", &reasons);
    assert_eq!(std::fs::read_dir(shared).unwrap().count(), 0);
}

fn both_hellos_keep_their_bytes_and_windows_wherever_they_end_up(net: &Net) {
    assert_eq!(exchange_windows(&net.address(), ""), Transport::Shm);
    assert_eq!(exchange_windows(&net.address(), "auto.transports=rdma,tcp"), Transport::Tcp);
}

fn both_sides_know_and_count_why_they_stay_on_tcp(net: &Net) {
    let (mut client, mut server) =
        (Node::new(""), listening(&net.address(), "auto.transports=rdma,tcp"));
    let address = server.address.clone();
    let (transport, fallbacks) = join(&mut client, &mut server, &address);
    assert_eq!((transport, causes(&fallbacks)), (Transport::Tcp, vec![Unlisted, Failed]));
    assert_eq!(fallbacks[0].to_string(), "not shm: the server's auto.transports does not list it");
    // No device has a loopback address, if there is one at all.
    let reason = &fallbacks[1].reason;
    assert!(reason.starts_with("at the server: ") && reason.contains("RDMA"), "{reason}");
    for node in [&client, &server] {
        let counters = node.counters();
        assert_eq!(
            (counters.fallbacks["shm"]["unlisted"], counters.fallbacks["rdma"]["failed"]),
            (1, 1)
        );
        let conn = &counters.connections[0];
        assert_eq!((&conn.transport[..], &conn.fallbacks["rdma"]), ("tcp", reason));
        let text = node.stats().snapshot().to_prometheus();
        assert!(text.contains(r#",transport="rdma",cause="failed"} 1"#), "{text}");
        assert!(text.contains(r#",transport="tcp"} 1"#), "{text}");
    }

    let server = net.server("", Node::echo);
    let handle = Handle::spawn(&config("workers.pinning=off auto.transports=tcp")).unwrap();
    let conn = handle.connect(&server.address).wait(DEADLINE).unwrap();
    assert_eq!(
        (conn.peer().transport, causes(&conn.peer().fallbacks)),
        (Transport::Tcp, vec![Unlisted; 2])
    );
    assert!(conn.peer().fallbacks[0].reason.contains("the client's auto.transports"));
}

fn only_a_fallback_that_needs_mending_is_logged_as_a_warning(net: &Net) {
    let server = net.server("", Node::echo);
    let mut client = Process::client(&server.address, "auto.transports=rdma,tcp", |client| {
        tracing_subscriber::fmt().with_ansi(false).init();
        client.dial(&client.address.clone());
    });
    let lines = std::iter::from_fn(|| client.try_hear()).filter(|line| line.contains("fell back"));
    let lines: Vec<_> = lines.collect();
    let expected = [
        ["INFO", "from=shm to=tcp", "does not list"],
        ["WARN", "from=rdma to=tcp", "at the server"],
    ];
    let has = |(line, parts): (&String, [&str; 3])| parts.iter().all(|part| line.contains(part));
    assert!(lines.len() == 2 && lines.iter().zip(expected).all(has), "{lines:#?}");
}

fn the_accepting_endpoint_can_forbid_a_move(net: &Net) {
    let (mut client, mut front) = (Node::new(""), listening(&net.address(), ""));
    for (settings, transport) in [("auto.transports=tcp", Transport::Tcp), ("", Transport::Shm)] {
        let (mut back, _) = (Node::new(settings), client.connect(&front.address).unwrap());
        let request = front.request();
        assert_eq!(
            (request.peer().transport, &request.peer().credentials),
            (Transport::Auto, &None)
        );
        let conn = back.accept(request).unwrap();
        back.established(conn);
        let peer = back.peer(conn).unwrap();
        let pid = peer.credentials.as_ref().and_then(|credentials| credentials.pid);
        assert_eq!(peer.transport, transport);
        assert_eq!(pid, (transport == Transport::Shm).then(std::process::id));
    }
}

fn plain_tcp_and_auto_connect_in_both_roles(net: &Net) {
    let (mut client, mut server) = (Node::new(""), listening(&net.address(), ""));
    let plain = server.address.replace("auto:", "tcp:");
    assert_eq!(join(&mut client, &mut server, &plain), (Transport::Tcp, Vec::new()));

    // One port serves both.
    server.listen(format!("{plain}/plain")).unwrap();
    let conn = client.connect(format!("{}/plain", server.address)).unwrap();
    server.admit();
    client.established(conn);
    let (transport, fallbacks) = outcome_of(&client, conn);
    assert_eq!((transport, causes(&fallbacks)), (Transport::Tcp, vec![Unlisted; 2]));
    assert!(fallbacks[0].reason.contains("listens at tcp://"));

    let strict = listening(&net.address(), "auto.transports=shm");
    let reason = client.refusal(&strict.address.replace("auto:", "tcp:"));
    assert!(
        matches!(&reason, CloseReason::Refused(why) if why.contains("auto.transports")),
        "{reason}"
    );
    let plain = Net::new(Transport::Tcp).server("", Node::echo);
    let reason = Node::new("auto.transports=shm").refusal(&plain.address.replace("tcp:", "auto:"));
    assert!(
        matches!(&reason, CloseReason::Refused(why) if why.contains("listens at tcp://")),
        "{reason}"
    );
}

fn with_no_transport_in_common_every_reason_is_given(net: &Net) {
    let (mut client, mut server) =
        (Node::new("auto.transports=rdma"), listening(&net.address(), ""));
    let ours = client.connect(&server.address).unwrap();
    let request = server.request();
    let theirs = server.accept(request).unwrap();
    let reason = client.closed(ours);
    assert_eq!(reason, server.closed(theirs));
    let CloseReason::Unreachable(text) = reason else { panic!("{reason}") };
    let parts = ["(not shm: the client's", "(not rdma: at the server: ", "(not tcp: the client's"];
    assert!(parts.iter().all(|part| text.contains(part)), "{text}");
}

fn a_redirect_keeps_to_the_clients_transports(net: &Net) {
    let (mut front, back) = (listening(&net.address(), ""), net.server("", Node::echo));
    let plain = back.address.replace("auto:", "tcp:");
    let from = front.address.clone();
    let mut follow = |settings, to: &str| follow_redirect(&mut front, settings, (&from, to));
    assert_eq!(follow("auto.transports=shm", &back.address), Ok(Transport::Shm));
    assert_eq!(follow("", &plain), Ok(Transport::Tcp));
    for (settings, to) in [
        ("auto.transports=shm", plain.clone()),
        ("auto.transports=shm,tcp", plain.replace("tcp:", "rdma:")),
    ] {
        assert!(follow(settings, &to).unwrap_err().contains("auto.transports"));
    }
}

fn a_client_that_is_stopped_in_its_meeting_gets_tcp(net: &Net) {
    let mut server = listening(&net.address(), "auto.timeout=100ms");
    let mut client = Process::client(&server.address, "", |client| {
        let conn = client.dial(&client.address.clone());
        say(format!("{:?}", outcome_of(client, conn)));
    });
    let request = server.request();
    client.freeze();
    let before = resources(std::process::id()).0;
    let conn = server.accept(request).unwrap();
    // The accept over TCP gives the endpoint its set of sockets, and the invitation's two have gone.
    eventually("the invitation expires", || {
        server.turn();
        by_hand::unread_bytes(&server.address) > 200
    });
    assert_eq!(resources(std::process::id()).0, before + 1);
    client.thaw();
    server.established(conn);
    let outcome = outcome_of(&server, conn);
    assert_eq!((outcome.0, outcome.1[0].cause), (Transport::Tcp, TimedOut));
    assert_eq!(client.hear(), format!("{outcome:?}"));
}

/// Makes one connection with each count of descriptors to spare, and says what each came to.
fn connect_in_want(node: &mut Node) {
    let limit = Rlimit { current: Some(96), ..getrlimit(Resource::Nofile) };
    setrlimit(Resource::Nofile, limit).unwrap();
    loop {
        let spare: usize = hear().parse().unwrap();
        let mut hoard =
            Vec::from_iter(std::iter::from_fn(|| std::fs::File::open("/dev/null").ok()));
        hoard.truncate(hoard.len() - spare);
        say("ready");
        let conn = match hear().as_str() {
            "accept" => {
                let request = node.request();
                node.accept(request).unwrap()
            }
            address => node.connect(address).unwrap(),
        };
        say(ending(node, conn));
    }
}

fn ending(node: &mut Node, conn: ConnId) -> String {
    match node.take(
        "the outcome",
        |seen| matches!(seen, Seen::Connected(id, _) | Seen::Closed(id, ..) if *id == conn),
    ) {
        Seen::Connected(..) => format!("{:?}", outcome_of(node, conn)),
        _ => "closed".to_owned(),
    }
}

fn a_lack_of_descriptors_at_any_step_leaves_both_sides_agreed(net: &Net) {
    for is_server_in_want in [true, false] {
        let (mut ours, mut theirs) =
            (listening(&net.address(), ""), net.server("", connect_in_want));
        let outcomes = (2..12).map(|spare| {
            theirs.say(spare);
            theirs.hear();
            let conn = if is_server_in_want {
                theirs.say("accept");
                ours.connect(&theirs.address).unwrap()
            } else {
                theirs.say(&ours.address);
                let request = ours.request();
                ours.accept(request).unwrap()
            };
            let outcome = ending(&mut ours, conn);
            assert_eq!(outcome, theirs.hear());
            outcome
        });
        let outcomes: Vec<_> = outcomes.collect();
        let side = if is_server_in_want { "at the server" } else { "at the client" };
        let has_true_reason =
            |it: &String| it.starts_with("(Tcp") && it.contains(side) && it.contains("ulimit -n");
        let (fallen, moved) =
            outcomes.split_at(outcomes.iter().take_while(|it| has_true_reason(it)).count());
        assert!(fallen.len() > 2 && !moved.is_empty(), "{outcomes:#?}");
        assert!(moved.iter().all(|it| it == "(Shm, [])"), "{outcomes:#?}");
    }
}

fn a_rush_of_clients_all_move_and_those_that_leave_cost_nothing(net: &Net) {
    let (server, mut client) = (net.server("", Node::echo), Node::new(""));
    let before = resources(server.pid());
    let conns = [(); 100].map(|()| client.connect(&server.address).unwrap());
    for pair in conns.chunks(2) {
        client.abort(pair[1]);
        client.round_trip(pair[0], b"moved");
        assert_eq!(outcome_of(&client, pair[0]), (Transport::Shm, Vec::new()));
    }
    conns.into_iter().for_each(|conn| client.abort(conn));
    eventually("the server has what it had", || {
        client.turn();
        resources(server.pid()) == before
    });
}

/// It is not given RDMA either, over which it could read the pool too.
fn a_user_whom_shared_memory_would_refuse_stays_on_tcp(_: &Net) {
    let address = format!("auto://{}:0", Net::ip());
    let [first, second] = [["--reuid=1234", "--regid=1234"], ["--reuid=1235", "--regid=1235"]]
        .map(|[user, group]| ["setpriv", user, group, "--clear-groups"]);
    let refused = |why| [why, "shm.allow_users", "[refused, not rdma"];
    let server = Process::wrapped(&first, "server", &address, "", Node::echo);
    let why = "[refused, not shm: at the client: the server does not admit this user";
    expect(&second, (&server.address, "shm.allow_users=1234"), "tcp", &refused(why));

    let server = Process::wrapped(&first, "server", &address, "shm.allow_users=1235", Node::echo);
    let why = "[refused, not shm: at the client: the server runs as user 1234";
    expect(&second, (&server.address, ""), "tcp", &refused(why));
    expect(&second, (&server.address, "shm.allow_users=1234"), "shm", &[]);
}

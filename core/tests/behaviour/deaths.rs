//! Peers that die or stop.
#![allow(unsafe_code)]

use std::time::{Duration, Instant};

use sidelane::{CloseReason, ConnectOptions, Error, Hello, Rights, Window};

use crate::harness::*;

tests! {
    ALL: row_1_a_killed_sender_leaves_no_partial_message,
        row_2_a_sleeping_sender_hears_of_its_full_receivers_death,
        row_2_a_sender_that_paused_until_there_is_room_hears_too,
        row_2_a_paused_connection_that_is_lost_in_mid_write_lets_its_endpoint_sleep,
        row_3_killed_receivers_leak_nothing,
        row_4_a_listener_killed_at_any_step_can_be_restarted,
        row_4_of_sixteen_listeners_exactly_one_gets_the_name,
        row_6_a_stopped_peer_is_stalled_and_not_dead,
        row_8_a_frozen_peer_holds_up_nobody_else,
        row_12_forks_and_spawned_programs_do_no_harm;
    RDMA: row_22_failing_every_full_queue_pair_overruns_nothing;
}

fn numbered(n: usize) -> Vec<u8> {
    payload([40, 1500, 8, 30_000][n % 4], n)
}

fn die() {
    rustix::process::kill_process(rustix::process::getpid(), rustix::process::Signal::KILL)
        .unwrap();
}

/// How many of the numbered messages arrive before the close, which must be a loss.
fn count_until_lost(client: &mut Node) -> usize {
    let is_last = |n: &usize| match client.next() {
        Seen::Message(_, _, body) => (assert!(body == numbered(*n), "message {n}"), false).1,
        Seen::Closed(_, CloseReason::PeerLost(_), _) => true,
        other => panic!("{other:?}"),
    };
    (0..).find(is_last).unwrap()
}

fn row_1_a_killed_sender_leaves_no_partial_message(net: &Net) {
    let (mut client, conn, _server) = net.pair("", |server| {
        let conn = server.admit();
        (0..3).for_each(|n| server.post(conn, &numbered(n)));
        server.flush();
        server.receive();
        let _ = server.send_with(conn, 1000, |space| (space[..500].fill(1), die(), 1000).2);
    });
    client.until("the whole messages", |client| client.seen.len() == 3);
    client.post(conn, b"now die in the middle of one");
    assert_eq!(count_until_lost(&mut client), 3);

    let mut random = random();
    for _ in 0..repeats(5, 200) {
        let (mut client, _, mut server) = net.pair("", |server| {
            let conn = server.admit();
            (0..usize::MAX).for_each(|n| server.post(conn, &numbered(n)));
        });
        let at_least = random.usize(1..400);
        client.until("some messages", |client| client.seen.len() >= at_least);
        server.kill();
        assert!(count_until_lost(&mut client) >= at_least);
    }
}

fn row_2_a_sleeping_sender_hears_of_its_full_receivers_death(net: &Net) {
    let mut receiver = net.server("", |server| drop((server.admit(), say("connected"), hear())));
    let mut sender = Process::client(&receiver.address, "", |client| {
        let conn = client.dial(&client.address.clone());
        hear();
        client.fill(conn, numbered);
        say("full");
        assert!(matches!(client.closed(conn), CloseReason::PeerLost(_)));
        assert_eq!(client.send(conn, b""), Err(Error::Closed));
        say("told");
    });
    sender.say(receiver.hear());
    sender.hear();
    let stat = format!("/proc/{}/stat", sender.pid());
    eventually("the sender sleeps", || std::fs::read_to_string(&stat).unwrap().contains(") S "));
    let start = Instant::now();
    receiver.kill();
    assert_eq!(sender.hear(), "told");
    eprint!("(told after {:.1?}) ", start.elapsed());
}

fn row_2_a_sender_that_paused_until_there_is_room_hears_too(net: &Net) {
    let (mut client, conn, mut server) = net.pair("", |server| {
        let conn = server.admit();
        hear();
        server.post(conn, b"held up by the pause");
        say("sent");
        hear();
    });
    client.pause(conn);
    server.say("go");
    server.hear();
    client.fill(conn, numbered);
    server.kill();
    wait_for!(client, Seen::Writable(_) => ());
    assert_eq!(client.send(conn, b""), Err(Error::Closed));
    client.resume(conn);
    client.receive();
    assert!(matches!(client.closed(conn), CloseReason::PeerLost(_)));
}

fn row_2_a_paused_connection_that_is_lost_in_mid_write_lets_its_endpoint_sleep(net: &Net) {
    let (mut client, conn, mut server) = net.pair("", |server| {
        let window = Window::new(KIB, Rights::WRITE).unwrap();
        let conn = server.admit_with(&Hello::new().window(&window));
        hear();
        server.post(conn, b"held up by the pause");
        server.flush();
        say("sent");
        hear();
    });
    client.pause(conn);
    server.say("go");
    server.hear();
    client.until("the message", |client| client.counters().connections[0].receive_queue > 0);
    server.kill();
    let (window, buf) = (client.hello_window.unwrap(), client.buf(b"too late"));
    client.write(&window, 0, buf, 1).unwrap();
    assert!(matches!(client.done(1), Ok(_) | Err(Error::Interrupted)));
    client.until("the loss", |client| client.send(conn, b"") == Err(Error::Closed));
    // A card goes on reporting the requests that it has flushed.
    client.linger(Duration::from_millis(200));
    client.until("leave to sleep", |client| client.prepare_sleep());
    client.resume(conn);
    client.receive();
    assert!(matches!(client.closed(conn), CloseReason::PeerLost(_)));
}

fn row_3_killed_receivers_leak_nothing(net: &Net) {
    let (address, mut sender) = (net.vacant_address(), Node::new(""));
    let cycle = |sender: &mut Node| {
        let mut receiver = Process::server(&address, "pool.size=1MiB", |server| {
            server.keeps = true;
            server.admit();
            server.until("the messages", |server| server.seen.len() == 3);
            say("holding");
            hear();
        });
        let conn = sender.dial(&address);
        (0..3).for_each(|_| sender.post(conn, &[1; 50_000]));
        receiver.hear();
        (0..3).for_each(|_| sender.post(conn, &[2; 50_000]));
        sender
            .send_window(conn, &sidelane::Window::new(8, sidelane::Rights::ALL).unwrap(), &[])
            .unwrap();
        receiver.kill();
        assert!(matches!(sender.closed(conn), CloseReason::PeerLost(_)));
    };
    // The first opens the device, which stays open.
    let (free, mappings) = (sender.pool_free(), resources(std::process::id()).1);
    cycle(&mut sender);
    let is_tidy = |sender: &mut Node| {
        (sender.turn(), sender.pool_free(), resources(std::process::id()).1) == (0, free, mappings)
    };
    eventually("the first is cleared up", || is_tidy(&mut sender));
    let descriptors = resources(std::process::id()).0;
    (0..repeats(10, 1000)).for_each(|_| cycle(&mut sender));
    eventually("all is as it was", || {
        is_tidy(&mut sender) && resources(std::process::id()).0 <= descriptors
    });
}

fn row_4_a_listener_killed_at_any_step_can_be_restarted(net: &Net) {
    let steps: [Script; 4] = [
        |_| die(),
        |server| drop((server.request(), die())),
        |server| {
            let request = server.request();
            let _ = (server.accept(request), die());
        },
        |server| _ = (server.admit(), die()),
    ];
    let (address, mut client) = (net.vacant_address(), Node::new("timeouts.connect=3s"));
    for step in steps {
        let mut server = Process::server(&address, "", step);
        assert!(!client.refusal(&address).is_graceful());
        assert!(!server.wait().success());
    }
    if net.is_shm() {
        // What a death between taking the lock and binding, or binding and listening, leaves.
        std::fs::remove_file(address.trim_start_matches("shm://")).unwrap();
        drop(std::os::unix::net::UnixDatagram::bind(address.trim_start_matches("shm://")).unwrap());
    }
    let _server = Process::server(&address, "", Node::echo);
    let conn = client.dial(&address);
    client.round_trip(conn, b"no clean-up was needed");
}

fn row_4_of_sixteen_listeners_exactly_one_gets_the_name(net: &Net) {
    let mut dead = net.server("", Node::echo);
    dead.kill();
    let contend: Script = |node| {
        hear();
        match node.endpoint.listen(&node.address) {
            Ok(_) => (say("won"), node.echo()).1,
            Err(error) => say(if matches!(error, Error::AddressInUse(_)) {
                "lost".into()
            } else {
                error.to_string()
            }),
        }
    };
    let mut rivals: Vec<_> =
        (0..16).map(|_| Process::client(&dead.address, "pool.size=1MiB", contend)).collect();
    rivals.iter_mut().for_each(|rival| rival.say("go"));
    let mut outcomes: Vec<_> = rivals.iter_mut().map(Process::hear).collect();
    let winner = &rivals[outcomes.iter().position(|outcome| outcome == "won").unwrap()];
    outcomes.retain(|outcome| outcome != "lost");
    assert_eq!(outcomes, ["won"]);

    let mut client = Node::new("");
    winner.freeze();
    assert!(
        matches!(client.listen(&dead.address), Err(Error::AddressInUse(_))),
        "a stopped owner is alive"
    );
    winner.thaw();
    client.dial(&dead.address);
}

fn row_6_a_stopped_peer_is_stalled_and_not_dead(net: &Net) {
    let (mut client, conn, server) = net.pair("timeouts.stall=1s", Node::echo);
    client.round_trip(conn, b"a quiet peer is not stalled");
    client.linger(Duration::from_millis(1500));
    assert!(client.seen.is_empty(), "{:?}", client.seen);

    server.freeze();
    (0..8).for_each(|n| client.post(conn, &numbered(n)));
    wait_for!(client, Seen::Stalled => ());
    // Longer than it takes to give up on a dead host.
    client.linger(Duration::from_secs(repeats(if net.is_shm() { 1 } else { 4 }, 30) as u64));
    std::iter::from_fn(|| client.alloc(10_000).ok())
        .collect::<Vec<_>>()
        .iter_mut()
        .for_each(|buf| buf.fill(0xee));
    server.thaw();
    (0..8).for_each(|n| assert!(client.receive() == numbered(n)));
    wait_for!(client, Seen::Resumed => ());

    server.freeze();
    client.post(conn, b"unheard");
    wait_for!(client, Seen::Stalled => ());
    client.abort(conn);
    assert_eq!(client.closed(conn), CloseReason::Aborted);
}

fn row_8_a_frozen_peer_holds_up_nobody_else(net: &Net) {
    let mut hub = Node::new("");
    let peers: Vec<_> = (0..8).map(|_| net.server("pool.size=2MiB", Node::echo)).collect();
    let conns: Vec<_> = peers.iter().map(|peer| hub.dial(&peer.address)).collect();
    let free = hub.pool_free();
    peers[0].freeze();
    assert!(hub.fill(conns[0], |_| vec![0; 200 * KIB]) > 1);
    hub.fill(conns[0], |_| vec![0; 100]);
    for round in 0..20 {
        conns[1..].iter().for_each(|conn| hub.round_trip(*conn, &numbered(round)));
        assert_eq!(hub.send(conns[0], &[0; 200 * KIB]), Err(Error::Full));
        assert!(hub.pool_free() > free * 2 / 3);
    }
}

fn row_12_forks_and_spawned_programs_do_no_harm(net: &Net) {
    let (mut client, conn, mut server) = net.pair("", |server| {
        let (conn, mut programs) = (server.admit(), Vec::new());
        for n in 0..200 {
            server.post(conn, &numbered(n));
            // SAFETY: the child only exits.
            if n % 20 == 0 && unsafe { libc::fork() } == 0 {
                // SAFETY: it ends the child without running anything.
                unsafe { libc::_exit(0) };
            }
        }
        // It lives until the test closes the line that both have as standard input.
        programs.push(
            std::process::Command::new("sh").args(["-c", "echo $$; exec cat"]).spawn().unwrap(),
        );
        server.echo();
    });
    (0..200).for_each(|n| assert!(client.receive() == numbered(n)));
    let program = server.hear();
    client.round_trip(conn, &numbered(3));
    server.kill();
    assert!(matches!(client.closed(conn), CloseReason::PeerLost(_)));
    assert!(
        std::fs::exists(format!("/proc/{program}/fd/0")).unwrap(),
        "the program outlived its parent"
    );
}

fn row_22_failing_every_full_queue_pair_overruns_nothing(net: &Net) {
    let script: Script = |server| {
        let window = sidelane::Window::new(MIB, sidelane::Rights::READ).unwrap();
        loop {
            let request = server.request();
            let conn =
                server.accept_with(request, &sidelane::Hello::new().window(&window)).unwrap();
            server.pause(conn);
        }
    };
    // Room for five queue pairs of 76 entries each, and one deep window.
    let mut client = Node::new("pool.size=40MiB rdma.completion_queue=404");
    for _ in 0..3 {
        let (mut server, mut operations) = (net.server("", script), 0);
        let conns = [(); 5].map(|()| {
            let mut conn = None;
            eventually("the last round's entries are free again", || {
                let id = client.connect_with(&server.address, &ConnectOptions::new()).unwrap();
                let outcome = client
                    .take("set-up", |seen| matches!(seen, Seen::Connected(..) | Seen::Closed(..)));
                conn = if let Seen::Connected(_, window) = outcome {
                    window.map(|window| (id, window))
                } else {
                    None
                };
                conn.is_some()
            });
            conn.unwrap()
        });
        assert!(client.refusal(&server.address).to_string().contains("rdma.completion_queue"));
        for (conn, window) in &conns {
            client.fill(*conn, |_| vec![0; 2000]);
            // On iWARP, a connection's reads have 128 KiB to land in.
            let len =
                if client.device(*conn).unwrap().kind == "iWARP" { 4 * KIB } else { 100 * KIB };
            while let Ok(buf) = client.alloc(len)
                && client.read(window, 0, buf, 0).is_ok()
            {
                operations += 1;
            }
        }
        server.kill();
        // Unpolled, so that every flushed request has to fit in the queue at once.
        std::thread::sleep(Duration::from_millis(500));
        conns.iter().for_each(|(conn, _)| assert!(!client.closed(*conn).is_graceful()));
        assert_eq!(
            (
                operations,
                client.seen.drain(..).filter(|seen| matches!(seen, Seen::Done(..))).count()
            ),
            (160, 160)
        );
    }
}

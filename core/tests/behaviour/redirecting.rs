//! Clients that end up somewhere else: redirects, fallbacks, reconnecting and draining.

use std::time::Duration;

use sidelane::{CloseReason, ConnectOptions, Error, Event, Hello, ListenOptions};

use crate::harness::*;

tests! {
    ALL_AND_AUTO: a_redirect_is_followed_unless_refused,
        redirect_loops_and_long_chains_are_reported,
        redirects_share_the_first_deadline,
        a_client_falls_back_and_waits_for_its_listener,
        row_5_reconnecting_makes_a_new_connection_and_old_handles_fail,
        a_server_is_replaced_under_load_and_no_accepted_message_is_lost,
        a_drain_ends_by_its_deadline_whatever_peers_do;
    REMOTE_AND_AUTO: a_remote_server_cannot_redirect_to_shared_memory;
}

fn redirector(net: &Net, to: &str) -> Process {
    let mut server = net.server("", |server| {
        let to = hear();
        loop {
            server.request().redirect(if to.is_empty() { &server.address } else { &to }).unwrap();
        }
    });
    server.say(to);
    server
}

fn why_not_followed(reason: CloseReason) -> &'static str {
    let CloseReason::Redirected { why, .. } = reason else { panic!("{reason:?}") };
    why
}

fn a_redirect_is_followed_unless_refused(net: &Net) {
    let target = net.server("", |server| {
        let conn = server.admit();
        assert_eq!(server.peer(conn).unwrap().data, b"same hello");
        server.echo();
    });
    let (front, mut client) = (redirector(net, &target.address), Node::new(""));
    let options = ConnectOptions::new().hello(Hello::new().data(b"same hello"));
    let conn = client.connect_with(&front.address, &options).unwrap();
    client.round_trip(conn, b"sent before the redirect");
    assert_eq!(client.peer(conn).unwrap().address.as_ref(), target.address);

    let conn = client.connect_with(&front.address, &options.refuse_redirects()).unwrap();
    assert!(
        matches!(client.closed(conn), CloseReason::Redirected { to, .. } if to.as_ref() == target.address)
    );
}

fn redirect_loops_and_long_chains_are_reported(net: &Net) {
    let (circle, mut client) = (redirector(net, ""), Node::new(""));
    assert!(why_not_followed(client.refusal(&circle.address)).contains("loop"));

    let mut chain = net.server("", |server| {
        let prefix = hear();
        (0..12).for_each(|hop| _ = server.listen(format!("{prefix}{hop}")).unwrap());
        say("ready");
        loop {
            let request = server.request();
            match request.listener().address().service().unwrap().parse::<usize>().unwrap() {
                0 => _ = server.accept(request).unwrap(),
                hop => request.redirect(format!("{prefix}{}", hop - 1)).unwrap(),
            }
        }
    });
    chain.say(net.service(&chain.address, ""));
    chain.hear();
    client.dial(&net.service(&chain.address, "8"));
    assert!(
        why_not_followed(client.refusal(&net.service(&chain.address, "9"))).contains("the most")
    );
}

fn redirects_share_the_first_deadline(net: &Net) {
    // Each hop is well within the deadline, and a deadline for each would end in "too many".
    let mut slow = net.server("", |server| {
        let prefix = hear();
        for hop in 0.. {
            let request = server.request();
            server.listen(format!("{prefix}{hop}")).unwrap();
            std::thread::sleep(Duration::from_millis(300));
            request.redirect(format!("{prefix}{hop}")).unwrap();
        }
    });
    slow.say(net.service(&slow.address, ""));
    assert!(matches!(
        Node::new("timeouts.connect=1s").refusal(&slow.address),
        CloseReason::TimedOut(_)
    ));
}

fn a_remote_server_cannot_redirect_to_shared_memory(net: &Net) {
    let shm = Net::new(sidelane::Transport::Shm);
    let local = shm.server("", Node::echo);
    let (remote, mut client) = (redirector(net, &local.address), Node::new(""));
    assert!(why_not_followed(client.refusal(&remote.address)).contains("shared memory"));

    let remote = net.server("", Node::echo);
    client.dial(&redirector(&shm, &remote.address).address);
}

fn a_client_falls_back_and_waits_for_its_listener(net: &Net) {
    let (first, second, mut client) = (net.vacant_address(), net.vacant_address(), Node::new(""));
    let options = ConnectOptions::new().fallback(&second);
    let conn = client
        .connect_with(&first, &options.clone().wait_for_listener(Duration::from_millis(100)))
        .unwrap();
    assert_eq!(client.closed(conn), CloseReason::NoListener);

    let conn = client.connect_with(&first, &options.wait_for_listener(DEADLINE)).unwrap();
    client.linger(Duration::from_millis(100));
    let _server = Process::server(&second, "", Node::echo);
    client.round_trip(conn, b"worth the wait");
    assert_eq!(client.peer(conn).unwrap().address.as_ref(), second);
}

fn row_5_reconnecting_makes_a_new_connection_and_old_handles_fail(net: &Net) {
    let script: Script = |server| {
        server.admit_with(
            &Hello::new().window(&sidelane::Window::new(8, sidelane::Rights::ALL).unwrap()),
        );
        server.echo();
    };
    let (mut server, mut client) = (net.server("", script), Node::new(""));
    let old = client.connect_with(&server.address, &ConnectOptions::new().reconnect()).unwrap();
    client.round_trip(old, b"first life");
    let old_window = (client.established(old), client.hello_window.unwrap()).1;
    server.freeze();
    client.post(old, b"never answered, and never sent again");
    server.kill();
    let new =
        wait_for!(client, Seen::Closed(_, CloseReason::PeerLost(_), Some(successor)) => successor);

    let server = Process::server(&server.address, "", script);
    client.established(new);
    client.round_trip(new, b"second life");
    assert_eq!(
        (client.send(old, b"stale"), client.store(&old_window, 0, b"stale")),
        (Err(Error::Closed), Err(Error::Closed))
    );
    let plain = client.dial(&server.address);
    client.round_trip(plain, b"a first attempt works too");

    client.close(new);
    assert_eq!(
        wait_for!(client, Seen::Closed(_, reason, successor) => (reason, successor)),
        (CloseReason::Local, None)
    );
}

/// Takes over the address, counts messages, and drains when it has had enough. Says which it had.
fn serve_a_shift(server: &mut Node) {
    server
        .endpoint
        .listen_with(&server.address, &ListenOptions::new().wait_for_address(DEADLINE))
        .unwrap();
    let mut numbers = Vec::new();
    loop {
        match server.next() {
            Seen::Request(request) => drop(server.accept(request)),
            Seen::Message(_, _, body) => {
                numbers.push(usize::from_le_bytes(*body.first_chunk().unwrap()))
            }
            Seen::Other(Event::Drained) => break,
            Seen::Closed(_, reason, _) => assert!(reason.is_graceful(), "{reason}"),
            _ => continue,
        }
        if numbers.len() == 200 {
            server.drain(DEADLINE);
        }
    }
    assert!(numbers.windows(2).all(|pair| pair[0] + 1 == pair[1]));
    say(format!("{} {}", numbers[0], numbers.len()));
}

fn a_server_is_replaced_under_load_and_no_accepted_message_is_lost(net: &Net) {
    let (address, mut client) = (net.vacant_address(), Node::new(""));
    let mut servers = vec![Process::client(&address, "", serve_a_shift)];
    let (mut conn, mut sent) =
        (client.connect_with(&address, &ConnectOptions::new().reconnect()).unwrap(), 0_usize);
    let mut shifts = 0;
    while shifts < 3 {
        let mut body = vec![0; [8, 100, 9000][sent % 3]];
        body[..8].copy_from_slice(&sent.to_le_bytes());
        match client.send(conn, &body) {
            Ok(()) => sent += (client.turn(), 1).1,
            Err(_) => client.until("a change", |client| !client.seen.is_empty()),
        }
        while let Some(seen) = client.seen.pop_front() {
            match seen {
                Seen::Connected(..) if servers.len() < 3 => {
                    servers.push(Process::client(&address, "", serve_a_shift))
                }
                Seen::Draining(conn) => client.close(conn),
                Seen::Closed(_, CloseReason::Local, Some(successor)) => {
                    (conn, shifts) = (successor, shifts + 1)
                }
                other => {
                    assert!(matches!(other, Seen::Writable(_) | Seen::Connected(..)), "{other:?}")
                }
            }
        }
    }
    let received = servers.iter_mut().fold(0, |expected, server| {
        let report = server.hear();
        let (first, count) = report.split_once(' ').unwrap();
        assert_eq!(first, expected.to_string());
        expected + count.parse::<usize>().unwrap()
    });
    assert_eq!(received, sent);
}

fn a_drain_ends_by_its_deadline_whatever_peers_do(net: &Net) {
    let mut server = Node::new("");
    let address = server.listen(net.address()).unwrap().address().to_string();
    let stay: Script = |client| {
        let conn = client.dial(&client.address.clone());
        wait_for!(client, Seen::Draining(_) => ());
        assert_eq!(client.closed(conn), CloseReason::PeerClosed);
    };
    let (heedless, first) = (Process::client(&address, "", stay), server.admit());
    let (frozen, second) = (Process::client(&address, "", stay), server.admit());
    frozen.freeze();
    server.drain(Duration::from_secs(3));
    assert_eq!(server.closed(first), CloseReason::Local);
    assert!(matches!(server.closed(second), CloseReason::TimedOut(_)));
    wait_for!(server, Seen::Other(Event::Drained) => ());
    assert_eq!(server.refusal(&address), CloseReason::NoListener);
    heedless.finish();
}

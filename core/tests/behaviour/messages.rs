//! Delivery, flow control and the ownership of buffers.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::time::Duration;

use sidelane::{CloseReason, Endpoint, Error, Event, Transport};

use crate::harness::*;

tests! {
    ALL: every_size_arrives_whole,
        a_frozen_buffer_goes_to_several_connections_behind_headers,
        a_message_can_be_encoded_in_place,
        what_is_sent_before_connecting_and_before_closing_arrives,
        dropping_the_endpoint_loses_nothing,
        a_lone_message_leaves_without_a_poll,
        a_flush_lets_go_of_what_was_sent_before_a_window,
        a_full_peer_gives_the_buffer_back_and_then_an_event,
        what_can_never_be_sent_is_an_error,
        an_empty_pool_is_followed_by_an_event,
        a_message_can_be_kept_when_the_pool_is_empty,
        quiet_connections_among_many_are_still_heard,
        a_handler_cannot_pull_its_message_away,
        an_endpoint_works_on_after_its_handler_panics,
        row_14_a_kept_message_outlives_its_sender_and_its_endpoint,
        row_20_floods_both_ways_at_the_smallest_window,
        row_21_a_receiver_that_keeps_everything_holds_the_sender_back,
        row_23_no_wake_up_is_lost;
    SHM: a_large_message_is_read_from_the_pages_that_the_sender_filled,
        a_closed_connections_loans_are_not_reused_while_the_peer_holds_them;
    REMOTE: one_endpoint_serves_both_transports,
        a_pool_that_is_too_full_closes_a_connection_only_if_nothing_moves;
    RDMA: a_connection_can_refuse_to_be_read_from;
}

fn every_size_arrives_whole(net: &Net) {
    let (mut client, conn, _server) = net.pair("pool.size=64MiB", Node::echo);
    let thresholds =
        [1, 8, 56, 112, 2 * KIB, MIB].into_iter().flat_map(|size| [size - 1, size, size + 1]);
    for size in thresholds.chain([16 * MIB]) {
        client.round_trip(conn, &payload(size, size));
    }
}

fn a_frozen_buffer_goes_to_several_connections_behind_headers(net: &Net) {
    let (mut client, first, server) = net.pair("", Node::echo);
    let (second, free) = (client.dial(&server.address), client.pool_free());
    let frozen = client.buf(&payload(100 * KIB, 0)).freeze();
    for (conn, header, range) in
        [(first, &b"one"[..], 0..100 * KIB), (second, &[2; 64], 8..9000), (second, b"3", 16..20)]
    {
        client.send_buf_with_header(conn, header, frozen.slice(range.clone())).unwrap();
        let echo = wait_for!(client, Seen::Message(conn, header, body) => (conn, header, body));
        assert!(echo == (conn, header.to_vec(), frozen[range].to_vec()));
    }
    drop(frozen);
    client.until("the buffer comes back", |client| client.pool_free() == free);
}

fn a_message_can_be_encoded_in_place(net: &Net) {
    let (mut client, conn, _server) = net.pair("", Node::echo);
    for (max_len, len) in [(1000, 3), (1000, 1000), (0, 0), (MIB, 3), (MIB, 5000)] {
        let encode = |space: &mut [u8]| {
            assert!(space.len() == max_len && space.as_ptr().addr().is_multiple_of(8));
            space.copy_from_slice(&payload(max_len, len));
            len
        };
        client.send_with(conn, max_len, encode).unwrap();
        assert_eq!(client.receive(), payload(max_len, len)[..len]);
    }
}

fn mixed(n: usize) -> Vec<u8> {
    payload([0, 32, 2000, 3000, 70_000, 9][n % 6], n)
}

fn expect_mixed_then_close(server: &mut Node) {
    server.admit();
    for n in 0..300 {
        assert!(
            matches!(server.next(), Seen::Message(_, _, body) if body == mixed(n)),
            "message {n}"
        );
    }
    assert!(matches!(server.next(), Seen::Closed(_, CloseReason::PeerClosed, None)));
}

fn what_is_sent_before_connecting_and_before_closing_arrives(net: &Net) {
    let (server, mut client) = (
        net.server("", expect_mixed_then_close),
        Node::new("connection.ring=8KiB connection.credits=2"),
    );
    let conn = client.connect(&server.address).unwrap();
    assert_eq!(client.fill(conn, mixed), 16);
    (16..300).for_each(|n| client.post(conn, &mixed(n)));
    client.close(conn);
    assert_eq!(client.send(conn, b"late"), Err(Error::Closed));
    assert_eq!(client.closed(conn), CloseReason::Local);
    server.finish();
}

fn dropping_the_endpoint_loses_nothing(net: &Net) {
    let (mut client, conn, server) = net.pair("", expect_mixed_then_close);
    (0..300).for_each(|n| client.post(conn, &mixed(n)));
    drop(client);
    server.finish();

    let server = net.server("", |server| assert_eq!((server.admit(), server.receive()).1, b"only"));
    let mut client = Node::new("");
    let conn = client.connect(&server.address).unwrap();
    client.send(conn, b"only").unwrap();
    drop(client);
    server.finish();
}

fn a_lone_message_leaves_without_a_poll(net: &Net) {
    let (mut client, conn, mut server) = net.pair("", |server| {
        server.admit();
        (0..3).for_each(|_| say(server.receive().len()));
    });
    client.send(conn, b"1").unwrap();
    assert_eq!(server.hear(), "1");
    client.turn();
    client.send(conn, b"22").unwrap();
    assert_eq!(server.hear(), "2");
    client.send(conn, b"333").unwrap();
    client.flush();
    assert_eq!(server.hear(), "3");
}

fn a_flush_lets_go_of_what_was_sent_before_a_window(net: &Net) {
    let (mut client, conn, mut server) = net.pair("", |server| {
        let conn = server.admit();
        let first = server.receive();
        server.post(conn, &first);
        assert_eq!([server.receive(), server.receive()], [b"lone", b"held"]);
        say("both came");
    });
    client.round_trip(conn, b"it is open");
    [b"lone", b"held"].iter().for_each(|body| client.send(conn, *body).unwrap());
    let window = sidelane::Window::new(8, sidelane::Rights::READ).unwrap();
    client.send_window(conn, &window, b"").unwrap();
    client.flush();
    server.hear();
}

fn a_full_peer_gives_the_buffer_back_and_then_an_event(net: &Net) {
    for size in [1000, 100 * KIB] {
        let (mut client, conn, mut server) = net.pair("", |server| {
            let request = server.request();
            let conn = server.accept(request).unwrap();
            server.pause(conn);
            server.established(conn);
            let (count, size): (usize, usize) = (hear().parse().unwrap(), hear().parse().unwrap());
            server.linger(Duration::from_millis(50));
            assert!(server.seen.is_empty(), "delivered while paused");
            server.resume(conn);
            (0..=count).for_each(|n| assert!(server.receive() == payload(size, n)));
        });
        let count = client.fill(conn, |n| payload(size, n));
        let buf = client.buf(&payload(size, count));
        let refused = client.send_buf(conn, buf).unwrap_err();
        assert!(count > 1 && refused.error == Error::Full);
        server.say(format!("{count}\n{size}"));
        wait_for!(client, Seen::Writable(id) if *id == conn => ());
        client.send_buf(conn, refused.buf).unwrap();
        client.closed(conn);
        server.finish();
    }
}

fn what_can_never_be_sent_is_an_error(net: &Net) {
    let (server, mut client) =
        (net.server("connection.max_message=1MiB", Node::echo), Node::new(""));
    let conn = client.dial(&server.address);
    let error = client.send(conn, &vec![0; MIB + 1]).unwrap_err().to_string();
    assert!(
        error.contains("limit of 1048576") && error.contains("connection.max_message"),
        "{error}"
    );
    assert!(client.alloc(9 * MIB).unwrap_err().to_string().contains("pool.size"));
    assert!(matches!(
        client.send_with_header(conn, &[0; 65], b""),
        Err(Error::TooLarge { limit: 64, .. })
    ));
    let mut other = Node::new("");
    assert_eq!(
        client.send_buf(conn, other.buf(b"foreign")).unwrap_err().error,
        Error::ForeignBuffer
    );
    assert_eq!(other.send(conn, b"not its connection"), Err(Error::Closed));
    client.round_trip(conn, &payload(MIB, 0));

    let early = client.connect(&server.address).unwrap();
    client.send(early, &vec![0; MIB + 1]).unwrap();
    assert!(matches!(client.closed(early), CloseReason::Failed(Error::TooLarge { .. })));
}

fn exhaust(node: &mut Node) -> Vec<sidelane::Buf> {
    [MIB, KIB, 1]
        .into_iter()
        .flat_map(|size| std::iter::from_fn(|| node.alloc(size).ok()).collect::<Vec<_>>())
        .collect()
}

fn an_empty_pool_is_followed_by_an_event(net: &Net) {
    let (mut client, conn, _server) = net.pair("", Node::echo);
    let all = exhaust(&mut client);
    assert_eq!(client.alloc(1).unwrap_err(), Error::PoolEmpty);
    assert_eq!(client.send(conn, &[0; 10_000]), Err(Error::Full));
    client.round_trip(conn, b"small ones need no pool");
    assert!(client.seen.is_empty());
    std::thread::spawn(move || drop(all));
    wait_for!(client, Seen::Other(Event::PoolReady) => ());
    wait_for!(client, Seen::Writable(_) => ());
    client.round_trip(conn, &[0; 10_000]);
}

fn a_message_can_be_kept_when_the_pool_is_empty(net: &Net) {
    let (mut client, conn, _server) = net.pair("", Node::echo);
    let all = exhaust(&mut client);
    client.keeps = true;
    (0..2).for_each(|n| client.post(conn, &payload(2 * KIB, n)));
    let first = wait_for!(client, Seen::Kept(message) => message);
    client.linger(Duration::from_millis(100));
    assert!(first[..] == payload(2 * KIB, 0) && client.seen.is_empty());
    drop(all);
    assert_eq!(wait_for!(client, Seen::Kept(message) => message)[..], payload(2 * KIB, 1));
}

fn quiet_connections_among_many_are_still_heard(net: &Net) {
    let (server, mut client) = (net.server("", Node::echo), Node::new("workers.idle=spin"));
    let conns: Vec<_> = (0..30).map(|_| client.connect(&server.address).unwrap()).collect();
    // This client never sleeps, so only the sweep can find a connection that has gone cold.
    let spin_for = |client: &mut Node, count| {
        eventually("events", || (client.turn(), client.seen.len()).1 == count)
    };
    spin_for(&mut client, 30);
    server.freeze();
    conns.iter().for_each(|conn| client.send(*conn, b"ping").unwrap());
    (0..10_000).for_each(|_| assert_eq!(client.turn(), 0));
    server.thaw();
    spin_for(&mut client, 60);
    // It said that it only spins, and can sleep all the same.
    client.seen.clear();
    conns.iter().for_each(|conn| client.round_trip(*conn, b"again"));
}

fn a_handler_cannot_pull_its_message_away(net: &Net) {
    // In a process of its own, because a replaced endpoint is leaked.
    let server = net.server("", Node::echo);
    Process::client(&server.address, "", |client| {
        std::panic::set_hook(Box::new(|_| {}));
        let conn = client.dial(&client.address.clone());
        let mut outcome_of = |misdeed: fn(&mut Endpoint)| {
            let mut intact = false;
            client.send(conn, b"still here").unwrap();
            let panic = catch_unwind(AssertUnwindSafe(|| {
                loop {
                    client.poll(|endpoint, event| {
                        let _ = catch_unwind(AssertUnwindSafe(|| misdeed(endpoint)));
                        intact = matches!(event, Event::Message(message) if &message[..] == b"still here");
                        panic!("the handler gives up");
                    });
                }
            }));
            panic.is_err() && intact
        };
        assert!(outcome_of(|endpoint| _ = endpoint.poll(|_, _| std::process::abort())));
        assert!(outcome_of(|endpoint| *endpoint = Endpoint::new(&config("")).unwrap()));
    })
    .finish();
}

fn an_endpoint_works_on_after_its_handler_panics(net: &Net) {
    let (mut client, conn, _server) =
        net.pair("connection.ring=8KiB connection.loan_bytes=0", |server| {
            server.admit();
            loop {
                server.wait(None);
                let _ = catch_unwind(AssertUnwindSafe(|| {
                    server.poll(|_, _| std::panic::resume_unwind(Box::new(())))
                }));
            }
        });
    let free = client.pool_free();
    (0..100).for_each(|n| client.post(conn, &vec![0; [2000, 2000, 2000, 9000][n % 4]]));
    client.until("every loan is back", |client| client.pool_free() == free);
}

fn a_pool_that_is_too_full_closes_a_connection_only_if_nothing_moves(net: &Net) {
    let (mut client, conn, _server) =
        net.pair("connection.loan_bytes=8MiB timeouts.operation=2s", |server| {
            let conn = server.admit();
            server.receive();
            while server.insist(|server| server.send(conn, &[0; 100 * KIB])).is_ok() {}
        });
    // Room for one message, so the next always waits for the one that is kept.
    let len = client.pool_free() - 150 * KIB;
    let _hog = client.alloc(len).unwrap();
    client.keeps = true;
    client.post(conn, b"go");
    for _ in 0..15 {
        let _kept = wait_for!(client, Seen::Kept(message) => message);
        client.linger(Duration::from_millis(200));
    }
    assert!(client.closed(conn).to_string().contains("raise pool.size"));
}

fn row_14_a_kept_message_outlives_its_sender_and_its_endpoint(net: &Net) {
    let (mut client, conn, mut server) = net.pair("", Node::echo);
    client.keeps = true;
    let kept = [20, MIB].map(|size| {
        client.send_with_header(conn, b"head", &payload(size, 1)).unwrap();
        wait_for!(client, Seen::Kept(message) => message)
    });
    server.kill();
    assert!(matches!(client.closed(conn), CloseReason::PeerLost(_)));
    drop(client);
    let check = move || {
        kept.iter()
            .all(|message| message.header() == b"head" && message[..] == payload(message.len(), 1))
    };
    assert!(std::thread::spawn(check).join().unwrap());
}

fn flood(node: &mut Node, conn: sidelane::ConnId) {
    let message = |n: usize| payload([0, 8, 64, 65, 40, 5000, 1][n % 7], n);
    (0..1500).for_each(|n| node.post(conn, &message(n)));
    (0..1500).for_each(|n| assert!(node.receive() == message(n), "message {n}"));
}

fn row_20_floods_both_ways_at_the_smallest_window(net: &Net) {
    let server = net.server("connection.small_message=16KiB connection.credits=200", |server| {
        let conn = server.admit();
        flood(server, conn);
    });
    let mut client = Node::new(
        "connection.small_message=64 connection.ring=4KiB connection.credits=1 connection.loan_bytes=0",
    );
    let conn = client.dial(&server.address);
    flood(&mut client, conn);
    assert!(client.closed(conn).is_graceful());
    server.finish();
}

fn row_21_a_receiver_that_keeps_everything_holds_the_sender_back(net: &Net) {
    const COUNT: usize = 600;
    for size in [1000, 20_000] {
        let (mut client, conn, mut server) = net.pair("connection.loan_bytes=100KiB", |server| {
            let (conn, size) = (server.admit(), hear().parse().unwrap());
            (0..COUNT).for_each(|n| server.post(conn, &payload(size, n)));
        });
        let free = client.pool_free();
        client.keeps = true;
        server.say(size);
        client
            .until("the share is used up", |client| client.seen.len() * size.max(KIB) > 100 * KIB);
        client.linger(Duration::from_millis(200));
        assert!(client.seen.len() * size < 140 * KIB && free - client.pool_free() < 140 * KIB);
        for n in 0..COUNT {
            let message = wait_for!(client, Seen::Kept(message) => message);
            assert!(message[..] == payload(size, n));
            if n % 50 == 0 {
                std::thread::spawn(move || drop(message));
            }
        }
        assert_eq!(client.closed(conn), CloseReason::PeerClosed);
        eventually("all memory is back", || client.pool_free() == free);
    }
}

fn row_23_no_wake_up_is_lost(net: &Net) {
    let server = net.server("", Node::echo);
    let (mut client, mut random) = (Node::new("workers.idle=spin"), random());
    let conn = client.dial(&server.address);
    let sleeps = || -> usize {
        let status = std::fs::read_to_string(format!("/proc/{}/status", server.pid())).unwrap();
        status
            .lines()
            .find_map(|line| line.strip_prefix("voluntary_ctxt_switches:"))
            .unwrap()
            .trim()
            .parse()
            .unwrap()
    };
    let (before, start) = (sleeps(), std::time::Instant::now());
    // The client spins, so each send falls at some point of the server's way to sleep.
    let (rounds, longest_delay) =
        if net.is_shm() { (repeats(50_000, 1_000_000), 9) } else { (2000, 14) };
    for round in 0..rounds {
        let longest = 1 << random.u32(0..=longest_delay);
        (0..random.u32(0..longest)).for_each(|step| _ = std::hint::black_box(step));
        client.send(conn, b"ping").unwrap();
        while client.turn() == 0 {
            assert!(
                start.elapsed() < DEADLINE * repeats(1, 10) as u32,
                "no answer in round {round}"
            );
        }
        client.seen.clear();
    }
    assert!(sleeps() > before, "the server never slept");
}

fn a_large_message_is_read_from_the_pages_that_the_sender_filled(net: &Net) {
    let (mut client, conn, mut server) = net.pair("", |server| {
        server.keeps = true;
        server.admit();
        let message = wait_for!(server, Seen::Kept(message) => message);
        assert!(message[..] == payload(MIB, 5));
        say(format!("{:?}", file_position(&message)));
    });
    let (_before, buf) = (client.alloc(MIB), client.buf(&payload(MIB, 5)));
    let (inode, offset) = file_position(&buf);
    client.send_buf(conn, buf).unwrap();
    assert!(inode != 0 && offset != 0);
    assert_eq!(server.hear(), format!("{:?}", (inode, offset)));
}

fn a_closed_connections_loans_are_not_reused_while_the_peer_holds_them(net: &Net) {
    let (mut client, conn, mut server) = net.pair("", |server| {
        server.keeps = true;
        let conn = server.admit();
        let message = wait_for!(server, Seen::Kept(message) => message);
        server.abort(conn);
        server.closed(conn);
        hear();
        assert!(message[..] == payload(MIB, 0));
        drop(message);
        server.echo();
    });
    let free = client.pool_free();
    client.post(conn, &payload(MIB, 0));
    assert!(matches!(client.closed(conn), CloseReason::PeerLost(_)));
    exhaust(&mut client).iter_mut().for_each(|buf| buf.fill(0xee));
    assert_eq!(client.pool_free(), free - MIB);
    server.say("let go");
    client.until("the loan comes back", |client| client.pool_free() == free);
    client.dial(&server.address);
}

fn one_endpoint_serves_both_transports(net: &Net) {
    let (mut client, remote, _server) = net.pair("", Node::echo);
    let shm = Net::new(Transport::Shm);
    let near = shm.server("", Node::echo);
    let local = client.dial(&near.address);
    let frozen = client.buf(&payload(MIB, 0)).freeze();
    for conn in [remote, local] {
        client.send_buf(conn, frozen.clone()).unwrap();
    }
    assert!((0..2).all(|_| client.receive() == frozen[..]));
}

fn a_connection_can_refuse_to_be_read_from(net: &Net) {
    let server = net.server("rdma.remote_reads=false", |server| {
        let window = sidelane::Window::new(8, sidelane::Rights::ALL).unwrap();
        let conn = server.admit_with(&sidelane::Hello::new().window(&window));
        assert_eq!(server.receive().len(), MIB);
        assert!(
            server.send(conn, &[0; 5000]).unwrap_err().to_string().contains("rdma.remote_reads")
        );
    });
    let mut client = Node::new("");
    let conn = client.dial(&server.address);
    let (window, buf) = (client.hello_window.unwrap(), client.alloc(8).unwrap());
    assert!(matches!(client.read(&window, 0, buf, 0).unwrap_err().error, Error::Denied(_)));
    client.store(&window, 0, b"writable").unwrap();
    client.post(conn, &payload(MIB, 0));
    assert_eq!(client.closed(conn), CloseReason::PeerClosed);
    server.finish();
}

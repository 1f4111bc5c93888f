//! Windows, and the operations on them.

use std::time::Duration;

use sidelane::{ConnId, ConnectOptions, Endpoint, Error, Hello, Outcome, Rights, Window};

use crate::harness::*;

tests! {
    BOTH: the_hello_alone_opens_each_sides_memory_while_its_owner_is_stopped;
    ALL: a_notification_comes_after_its_bytes_and_in_order_with_messages,
        small_writes_keep_their_order_after_any_run_of_messages,
        further_windows_travel_in_order_with_messages,
        a_revoked_window_can_be_granted_again,
        direct_use_needs_its_right_and_is_left_behind_by_a_revocation,
        limits_on_windows_and_operations_are_enforced,
        random_operations_agree_with_a_model,
        revocation_does_not_wait_for_a_connection_that_is_being_made,
        row_10_an_aborted_operation_never_touches_reused_memory,
        row_11_bounds_and_rights_are_checked,
        row_11_a_window_stands_still_once_revoked_under_a_writer,
        row_26_a_ping_goes_on_beside_20_000_scattered_writes;
    SHM: row_11_a_writer_stopped_in_mid_write_is_left_behind,
        row_11_a_client_whose_accept_was_given_up_is_left_behind;
    RDMA: a_window_takes_atomics_from_a_card_or_from_cpus;
}

fn contents(window: &Window) -> Vec<u8> {
    let mut bytes = vec![0; window.size()];
    window.read(0, &mut bytes).unwrap();
    bytes
}

fn offer(server: &mut Node, len: usize, rights: Rights) -> (ConnId, Window) {
    let window = Window::new(len, rights).unwrap();
    window.write(0, &payload(len, 0)).unwrap();
    (server.admit_with(&Hello::new().window(&window)), window)
}

fn dial_offering(client: &mut Node, address: &str, window: &Window) -> ConnId {
    let conn = client
        .connect_with(address, &ConnectOptions::new().hello(Hello::new().window(window)))
        .unwrap();
    client.established(conn)
}

fn previous(node: &mut Node) -> u64 {
    let Ok(Outcome::Previous(value)) = node.done(0) else { panic!("the atomic failed") };
    value
}

fn the_hello_alone_opens_each_sides_memory_while_its_owner_is_stopped(net: &Net) {
    let mut server = net.server("", |server| {
        let (_, window) = offer(server, 3 * MIB, Rights::ALL);
        say("connected");
        hear();
        assert!(
            contents(&window)[8..] == payload(3 * MIB - 8, 1)
                && contents(&window)[..8] == 47_u64.to_le_bytes()
        );
        let theirs = server.hello_window.unwrap();
        assert_eq!(server.fetch(&theirs, 0, 6), b"client");
        server.store(&theirs, 0, b"server").unwrap();
        assert!(server.seen.is_empty(), "no message was exchanged");
    });
    let (mut client, ours) = (Node::new(""), Window::new(6, Rights::READ | Rights::WRITE).unwrap());
    ours.write(0, b"client").unwrap();
    let conn = dial_offering(&mut client, &server.address, &ours);
    server.hear();
    server.freeze();

    let theirs = client.hello_window.unwrap();
    assert!(client.fetch(&theirs, 0, 3 * MIB) == payload(3 * MIB, 0));
    client.store(&theirs, 8, &payload(3 * MIB - 8, 1)).unwrap();
    if client.has_atomics(conn) {
        client.store(&theirs, 0, &5_u64.to_le_bytes()).unwrap();
        for (expected, found) in [(4, 5), (5, 5), (5, 40)] {
            client.compare_swap(&theirs, 0, expected, 40, 0).unwrap();
            assert_eq!(previous(&mut client), found);
        }
        client.fetch_add(&theirs, 0, 7, 0).unwrap();
        assert_eq!(previous(&mut client), 40);
    } else {
        assert!(matches!(client.fetch_add(&theirs, 0, 47, 0), Err(Error::Denied(_))));
        client.store(&theirs, 0, &47_u64.to_le_bytes()).unwrap();
    }
    assert!(client.seen.is_empty());

    server.thaw();
    server.say("your turn");
    server.finish();
    assert_eq!(contents(&ours), b"server");
}

fn a_notification_comes_after_its_bytes_and_in_order_with_messages(net: &Net) {
    let (mut client, conn, server) =
        net.pair("pool.size=80MiB connection.operations=1", |server| {
            let (_, window) = offer(server, 40 * MIB, Rights::WRITE);
            assert!(matches!(server.next(), Seen::Message(_, _, body) if body == b"before"));
            assert!(matches!(server.next(), Seen::Notified(77)));
            assert!(contents(&window) == payload(40 * MIB, 1));
            assert!(matches!(server.next(), Seen::Message(_, _, body) if body == b"after"));
        });
    // Longer than the send queue holds at once, over RDMA.
    let (window, buf) = (client.hello_window.unwrap(), client.buf(&payload(40 * MIB, 1)));
    client.send(conn, b"before").unwrap();
    client.write_notify(&window, 0, buf, 77, 9).unwrap();
    client.send(conn, b"after").unwrap();
    assert!(matches!(client.done(9), Ok(Outcome::Written)));
    client.closed(conn);
    server.finish();
}

/// Over RDMA, the messages leave more or fewer of the send queue's slots unsignalled. Small writes go
/// inline and by themselves, and those with a notice in a chain.
fn small_writes_keep_their_order_after_any_run_of_messages(net: &Net) {
    const WRITES: usize = 120;
    for messages in [1, 46, 47, 48] {
        let (mut client, conn, server) = net.pair("", |server| {
            let (conn, window) = (server.admit(), Window::new(WRITES, Rights::WRITE).unwrap());
            while server.receive() != b"last" {
                server.post(conn, b"more");
            }
            server.send_window(conn, &window, &[]).unwrap();
            for last in (2..WRITES).step_by(3) {
                assert!(matches!(server.next(), Seen::Notified(notice) if notice == last as u32));
                assert!(contents(&window)[..=last].iter().all(|byte| *byte == 1));
            }
            server.receive();
        });
        for _ in 1..messages {
            client.post(conn, b"more");
            client.receive();
        }
        client.post(conn, b"last");
        let window = wait_for!(client, Seen::Window(window, _) => window);
        for at in 0..WRITES {
            let write = |client: &mut Endpoint| {
                let mut buf = client.alloc(1)?;
                buf[0] = 1;
                Ok(match at % 3 {
                    2 => client.write_notify(&window, at, buf, at as u32, at as u64),
                    _ => client.write(&window, at, buf, at as u64),
                }?)
            };
            client.insist(write).unwrap();
        }
        (0..WRITES).for_each(|at| assert!(matches!(client.done(at as u64), Ok(Outcome::Written))));
        client.post(conn, b"done");
        // A write is done before its notice has had credit, so the client must go on polling.
        client.closed(conn);
        server.finish();
    }
}

fn further_windows_travel_in_order_with_messages(net: &Net) {
    let (mut client, _, _server) = net.pair("", |server| {
        let conn = server.admit();
        for n in 0..10_u8 {
            let window = Window::new(100, Rights::READ).unwrap();
            window.write(0, &[n; 100]).unwrap();
            server.insist(|server| server.send_window(conn, &window, &[n])).unwrap();
            server.post(conn, &[n]);
        }
        server.echo();
    });
    let windows: Vec<_> = (0..10)
        .map(|n| match (client.next(), client.next()) {
            (Seen::Window(window, header), Seen::Message(_, _, body))
                if header == [n] && body == [n] =>
            {
                window
            }
            other => panic!("{other:?}"),
        })
        .collect();
    for (n, window) in windows.iter().enumerate() {
        assert_eq!((window.size(), window.rights()), (100, Rights::READ));
        assert_eq!(client.fetch(window, 0, 100), [n as u8; 100]);
    }
}

fn a_revoked_window_can_be_granted_again(net: &Net) {
    let (mut client, conn, _server) = net.pair("", |server| {
        let (conn, window) = offer(server, 8, Rights::READ | Rights::WRITE);
        loop {
            assert_eq!(server.receive(), contents(&window));
            server.revoke(&window).unwrap();
            assert!(matches!(server.send_window(conn, &window, &[]), Err(Error::Denied(_))));
            wait_for!(server, Seen::Revoked(result) => result).unwrap();
            server.insist(|server| server.send_window(conn, &window, &[])).unwrap();
        }
    });
    let mut current = client.hello_window.unwrap();
    for round in 0..70_u64 {
        client.store(&current, 0, &round.to_le_bytes()).unwrap();
        client.post(conn, &round.to_le_bytes());
        let stale =
            std::mem::replace(&mut current, wait_for!(client, Seen::Window(window, _) => window));
        assert_eq!(client.store(&stale, 0, b"too late"), Err(Error::Revoked));
    }
}

fn direct_use_needs_its_right_and_is_left_behind_by_a_revocation(net: &Net) {
    let (mut client, conn, server) = net.pair("", |server| {
        let (conn, _plain) = offer(server, 8, Rights::WRITE);
        let window = Window::new(8, Rights::WRITE | Rights::DIRECT).unwrap();
        server.insist(|server| server.send_window(conn, &window, &[])).unwrap();
        let expected = server.receive();
        server.revoke(&window).unwrap();
        wait_for!(server, Seen::Revoked(result) => result).unwrap();
        server.post(conn, b"revoked");
        server.receive();
        assert_eq!(contents(&window), expected);
    });
    let plain = client.hello_window.unwrap();
    let window = wait_for!(client, Seen::Window(window, _) => window);
    assert!(matches!(client.direct(&plain, 0, 8, Rights::WRITE), Err(Error::Denied(_))));
    assert!(matches!(client.direct(&window, 0, 8, Rights::READ), Err(Error::Denied(_))));
    assert!(matches!(client.direct(&window, 1, 8, Rights::WRITE), Err(Error::OutOfBounds { .. })));
    let part = match client.direct(&window, 2, 4, Rights::WRITE) {
        Err(Error::Denied(_)) if !net.is_shm() => return,
        part => part.unwrap(),
    };
    let file = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&file, "abcdef").unwrap();
    assert_eq!(part.fill_from(1..4, &file, Some(3)).unwrap(), 3);
    assert!(
        part.fill_from(1..5, &file, None).is_err() && part.store_to(0..1, &file, None).is_err()
    );
    client.post(conn, b"\0\0\0def\0\0");
    client.receive();
    assert_eq!(part.fill_from(0..4, &file, None).unwrap(), 4);
    client.post(conn, b"written");
    server.finish();
}

fn limits_on_windows_and_operations_are_enforced(net: &Net) {
    let (mut client, conn, _server) = net.pair("connection.operations=4", |server| {
        offer(server, 8, Rights::ATOMIC | Rights::WRITE);
        server.echo();
    });
    let window = client.hello_window.unwrap();
    let has_atomics = client.has_atomics(conn);
    let mut start = |token| {
        if has_atomics {
            return client.fetch_add(&window, 0, 1, token);
        }
        let buf = client.buf(b"x");
        Ok(client.write(&window, 0, buf, token)?)
    };
    (0..4).for_each(|token| start(token).unwrap());
    assert_eq!(start(4), Err(Error::Full));
    (0..4).for_each(|token| drop(client.done(token).unwrap()));
    wait_for!(client, Seen::Writable(_) => ());

    let ours: Vec<_> = (0..65).map(|_| Window::new(1, Rights::WRITE).unwrap()).collect();
    let grant = |client: &mut Node, n: usize| {
        client.insist(|client| client.send_window(conn, &ours[n], &[]))
    };
    (0..64).for_each(|n| grant(&mut client, n).unwrap());
    assert!(matches!(grant(&mut client, 64), Err(Error::Limit { limit: 64, .. })));
    client.revoke(&ours[3]).unwrap();
    grant(&mut client, 64).unwrap();
    client.round_trip(conn, b"all is well");
    assert!(matches!(Node::new("").revoke(&ours[0]), Err(Error::Denied(_))));
    assert!(Window::new(0, Rights::ALL).is_err());
}

fn random_operations_agree_with_a_model(net: &Net) {
    const LEN: usize = 10_000;
    let (mut client, conn, _server) =
        net.pair("connection.ring=8KiB connection.credits=3", |server| {
            offer(server, LEN, Rights::ALL);
            server.echo();
        });
    let (window, mut model, mut random) = (client.hello_window.unwrap(), payload(LEN, 0), random());
    let (mut unanswered, free) = (std::collections::VecDeque::new(), client.pool_free());
    let has_atomics = client.has_atomics(conn);
    for step in 0..repeats(1500, 30_000) {
        let offset = random.usize(..LEN - 8);
        let (len, word) = (random.usize(..=LEN - offset) >> random.u32(..12), offset & !7);
        let held = u64::from_le_bytes(model[word..][..8].try_into().unwrap());
        match random.u32(..8) {
            0 => assert_eq!(client.fetch(&window, offset, len), model[offset..][..len]),
            1 => {
                model[offset..][..len].copy_from_slice(&payload(len, step));
                client.store(&window, offset, &payload(len, step)).unwrap();
            }
            2 if has_atomics => {
                let add = random.u64(..);
                client.fetch_add(&window, word, add, 0).unwrap();
                assert_eq!(previous(&mut client), held);
                model[word..][..8].copy_from_slice(&held.wrapping_add(add).to_le_bytes());
            }
            3 => unanswered.drain(..).for_each(|sent| assert_eq!(client.receive(), sent)),
            _ => {
                client.post(conn, &payload(len, step));
                unanswered.push_back(payload(len, step));
            }
        }
    }
    unanswered.drain(..).for_each(|sent| assert_eq!(client.receive(), sent));
    assert_eq!(client.fetch(&window, 0, LEN), model);
    client.until("every buffer is back", |client| client.pool_free() == free);
}

fn revocation_does_not_wait_for_a_connection_that_is_being_made(net: &Net) {
    let (mut client, window, address) =
        (Node::new(""), Window::new(8, Rights::WRITE).unwrap(), net.vacant_address());
    let options = ConnectOptions::new().hello(Hello::new().window(&window)).reconnect();
    let conn = client.connect_with(&address, &options).unwrap();
    client.revoke(&window).unwrap();
    wait_for!(client, Seen::Revoked(result) => result).unwrap();
    let server = Process::server(&address, "", |server| {
        assert_eq!((server.admit(), server.hello_window).1, None)
    });
    client.established(conn);
    server.finish();
}

fn row_10_an_aborted_operation_never_touches_reused_memory(net: &Net) {
    // Over RDMA, this is more than the send queue holds, so it cannot be over before the abort.
    let (mut client, conn, _server) =
        net.pair("pool.size=42MiB connection.operations=1", |server| {
            offer(server, 40 * MIB, Rights::READ);
            server.echo();
        });
    let (window, buf) = (client.hello_window.unwrap(), client.alloc(40 * MIB).unwrap());
    client.read(&window, 0, buf, 0).unwrap();
    client.abort(conn);
    assert_eq!(client.done(0).err(), (!net.is_shm()).then_some(Error::Interrupted));
    expect_canary_to_survive(&mut client, 40 * MIB, Duration::from_millis(300));
}

/// Takes the memory of an abandoned read as soon as it can be had.
pub fn expect_canary_to_survive(client: &mut Node, len: usize, time: Duration) {
    eventually("the buffer is back", || client.pool_free() > len);
    let mut canary = client.alloc(len).unwrap();
    canary.fill(0xca);
    client.linger(time);
    assert!(canary.iter().all(|byte| *byte == 0xca));
    assert!(!client.seen.iter().any(|seen| matches!(seen, Seen::Done(..))), "it ended twice");
}

fn row_11_bounds_and_rights_are_checked(net: &Net) {
    let (mut client, conn, server) = net.pair("", |server| {
        let (conn, writable) = offer(server, 100, Rights::WRITE | Rights::ATOMIC);
        let readable = Window::new(100, Rights::READ).unwrap();
        server.send_window(conn, &readable, &[]).unwrap();
        server.receive();
        assert_eq!((contents(&writable), contents(&readable)), (payload(100, 0), vec![0; 100]));
    });
    let (writable, readable) =
        (client.hello_window.unwrap(), wait_for!(client, Seen::Window(window, _) => window));
    for offset in [99, 100, usize::MAX] {
        assert_eq!(
            client.store(&writable, offset, b"xx"),
            Err(Error::OutOfBounds { offset, len: 2, window_len: 100 })
        );
    }
    assert!(matches!(client.fetch_add(&writable, 96, 1, 0), Err(Error::OutOfBounds { .. })));
    assert_eq!(client.fetch_add(&writable, 4, 1, 0), Err(Error::Misaligned));
    assert!(matches!(client.store(&readable, 0, b"x"), Err(Error::Denied(_))));
    assert!(matches!(client.compare_swap(&readable, 0, 0, 1, 0), Err(Error::Denied(_))));
    let buf = client.alloc(1).unwrap();
    assert!(matches!(client.read(&writable, 0, buf, 0).unwrap_err().error, Error::Denied(_)));
    client.store(&writable, 100, b"").unwrap();
    client.post(conn, b"look");
    client.closed(conn);
    server.finish();
}

/// Writes ever new bytes over the client's whole window until that fails.
fn scribble(server: &mut Node) {
    server.admit();
    let window = server.hello_window.unwrap();
    let coats = [1, 2].map(|coat| server.buf(&vec![coat; window.size()]).freeze());
    let mut paint = |coat: &sidelane::SharedBuf| {
        server.write(&window, 0, coat.clone(), 0)?;
        server.done(0)
    };
    let error = coats.iter().cycle().find_map(|coat| paint(coat).err()).unwrap();
    assert!(matches!(error, Error::Revoked | Error::Interrupted | Error::Closed), "{error}");
}

/// The kernel's record of where this process's only window is, and of which file.
fn window_mapping() -> String {
    let maps = std::fs::read_to_string("/proc/self/maps").unwrap();
    maps.lines().find(|line| line.contains("sidelane-window")).unwrap().to_owned()
}

/// Says whether the window had to move to fresh pages.
fn revoke_under_a_writer(net: &Net, len: usize, is_frozen: bool) -> bool {
    let (server, mut client) = (net.server("pool.size=20MiB", scribble), Node::new(""));
    let window = Window::new(len, Rights::WRITE).unwrap();
    let first_pages = window_mapping();
    dial_offering(&mut client, &server.address, &window);
    eventually("the writes begin", || (client.turn(), contents(&window)[0]).1 != 0);
    if is_frozen {
        server.freeze();
    }
    client.revoke(&window).unwrap();
    wait_for!(client, Seen::Revoked(result) => result).unwrap();
    window.write(0, &vec![0xca; len]).unwrap();
    server.thaw();
    client.linger(Duration::from_millis(100));
    drop(client);
    server.finish();
    assert!(contents(&window).iter().all(|byte| *byte == 0xca));
    window_mapping() != first_pages
}

fn row_11_a_window_stands_still_once_revoked_under_a_writer(net: &Net) {
    for len in [8, 100 * KIB] {
        revoke_under_a_writer(net, len, false);
    }
}

fn row_11_a_writer_stopped_in_mid_write_is_left_behind(net: &Net) {
    eventually("a stop lands inside a write", || revoke_under_a_writer(net, 8 * MIB, true));
}

fn row_11_a_client_whose_accept_was_given_up_is_left_behind(net: &Net) {
    let (mut server, window) = (Node::new(""), Window::new(8, Rights::WRITE).unwrap());
    let address = server.listen(net.address()).unwrap().address().to_string();
    let client = Process::client(&address, "", |client| _ = client.dial(&client.address.clone()));
    let (request, first_pages) = (server.request(), window_mapping());
    client.freeze();
    let conn = server.accept_with(request, &Hello::new().window(&window)).unwrap();
    server.abort(conn);
    server.closed(conn);
    server.revoke(&window).unwrap();
    wait_for!(server, Seen::Revoked(result) => result).unwrap();
    assert_ne!(window_mapping(), first_pages);
}

fn row_26_a_ping_goes_on_beside_20_000_scattered_writes(net: &Net) {
    const SEGMENTS: u64 = 20_000;
    let (mut client, conn, _server) = net.pair("", |server| {
        offer(server, 2 * MIB, Rights::READ | Rights::WRITE);
        server.echo();
    });
    let (window, source) = (client.hello_window.unwrap(), client.buf(&[7; 64]).freeze());
    let (mut started, mut ended, mut pings) = (0, 0, 0);
    client.post(conn, &[0; 64]);
    while ended < SEGMENTS {
        while started < SEGMENTS
            && client.write(&window, started as usize * 104, source.clone(), started).is_ok()
        {
            started += 1;
        }
        client.until("progress", |client| !client.seen.is_empty());
        assert!(client.seen.len() <= 32 + 2, "one poll did {} things", client.seen.len());
        // The writes cannot finish unless pings get through beside them.
        if ended / 2000 >= pings {
            client.until("the ping", |client| {
                client.seen.iter().any(|seen| matches!(seen, Seen::Message(..)))
            });
        }
        for seen in std::mem::take(&mut client.seen) {
            match seen {
                Seen::Done(token, Ok(_)) if token == ended => ended += 1,
                Seen::Message(..) => pings += u64::from(client.send(conn, &[0; 64]).is_ok()),
                other => assert!(matches!(other, Seen::Writable(_)), "{other:?}"),
            }
        }
    }
    assert!(pings >= 10);
    assert_eq!(client.fetch(&window, (SEGMENTS as usize - 1) * 104, 64), [7; 64]);
}

fn a_window_takes_atomics_from_a_card_or_from_cpus(net: &Net) {
    let (mut client, conn, _server) = net.pair("", Node::echo);
    let [remote, local] = [(); 2].map(|()| Window::new(8, Rights::ATOMIC).unwrap());
    client.send_window(conn, &remote, &[]).unwrap();
    assert_eq!((local.fetch_add(0, 3), local.compare_swap(0, 3, 4)), (Ok(0), Ok(3)));
    let outcomes = [remote.fetch_add(0, 1).map(drop), client.send_window(conn, &local, &[])];
    // Soft-RoCE's atomics are not the CPU's. A card's may be, or it has none, and then both are allowed.
    let is_refused = client.has_atomics(conn) && (outcomes[0].is_err() || is_guest());
    assert!(outcomes.iter().all(|outcome| matches!(outcome, Err(Error::Denied(_))) == is_refused));
}

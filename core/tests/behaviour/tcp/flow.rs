//! One stream carries everything, and nothing on it may hold up the rest.

use std::io::{Read, Write};
use std::net::{TcpListener, TcpStream};
use std::time::Duration;

use sidelane::{CloseReason, ConnectOptions, Error, Hello, Outcome, Piece, Rights, Window};

use super::{allow_many_descriptors, open_socket, socket_of};
use crate::harness::*;

tests! {
    TCP_AND_TLS: a_stream_that_is_cut_anywhere_carries_everything,
        large_messages_that_find_no_room_hold_up_nothing_and_arrive_later,
        row_8_a_sender_that_freezes_within_a_message_gives_the_pool_to_others,
        an_operation_waits_for_its_owner_to_poll_until_its_deadline,
        the_hello_alone_opens_each_sides_memory,
        a_word_is_never_torn;
    TCP:        an_idle_connection_takes_under_32_kib_even_after_a_burst;
}

fn serve_window(server: &mut Node) {
    let window = Window::new(MIB, Rights::ALL).unwrap();
    server.admit_with(&Hello::new().window(&window));
    server.echo();
}

/// Passes each direction on in pieces of random lengths, with a pause in which each can be read alone.
fn dribble(to: &str) -> String {
    let listener = TcpListener::bind((Net::loopback(), 0)).unwrap();
    let address =
        format!("{}{}", to.trim_end_matches(socket_of(to)), listener.local_addr().unwrap());
    let (to, mut random) = (to.to_owned(), random());
    std::thread::spawn(move || {
        let (client, server) = (listener.accept().unwrap().0, open_socket(&to));
        client.set_nodelay(true).unwrap();
        for (from, to) in [(&client, &server), (&server, &client)] {
            let [mut from, mut to] = [from, to].map(|socket| TcpStream::try_clone(socket).unwrap());
            let (mut random, mut bytes) = (random.fork(), [0; 4096]);
            std::thread::spawn(move || {
                while let most = 1 + (random.usize(..4096) >> random.u32(..12))
                    && let Ok(len @ 1..) = from.read(&mut bytes[..most])
                    && to.write_all(&bytes[..len]).is_ok()
                {
                    std::thread::sleep(Duration::from_micros(20));
                }
            });
        }
    });
    address
}

fn a_stream_that_is_cut_anywhere_carries_everything(net: &Net) {
    let (server, mut client) = (net.server("", serve_window), Node::new("connection.ring=8KiB"));
    let conn = client.dial(&dribble(&server.address));
    let (window, local) = (client.hello_window.unwrap(), Window::new(MIB, Rights::NONE).unwrap());
    for (n, len) in
        [0, 1, 8, 9, 100, 129, 2048, 2049, 5000].repeat(8).into_iter().chain([300_000]).enumerate()
    {
        let bytes = payload(len, n);
        (0..3).for_each(|_| client.post(conn, &bytes));
        client.store(&window, 8, &bytes).unwrap();
        assert!(client.fetch(&window, 8, len) == bytes);
        client.read_many(&window, &local, &[Piece { local: 0, remote: 8, len }], 0).unwrap();
        wait_for!(client, Seen::Transferred(_, result) => result).unwrap();
        let mut landed = vec![0; len];
        local.read(0, &mut landed).unwrap();
        client.fetch_add(&window, 0, 1, 0).unwrap();
        assert!(matches!(client.done(0), Ok(Outcome::Previous(found)) if found == n as u64));
        assert!(landed == bytes && (0..3).all(|_| client.receive() == bytes), "round {n}");
    }
    client.close(conn);
    assert_eq!(client.closed(conn), CloseReason::Local);
}

fn large_messages_that_find_no_room_hold_up_nothing_and_arrive_later(net: &Net) {
    const COUNT: usize = 40;
    fn message(n: usize) -> Vec<u8> {
        payload([600 * KIB, 3000, 10, 70_000][n % 4], n)
    }
    let mut server = net.server("pool.size=64MiB", |server| {
        let window = Window::new(MIB, Rights::ALL).unwrap();
        let conn = server.admit_with(&Hello::new().window(&window));
        hear();
        (0..COUNT).for_each(|n| server.post(conn, &message(n)));
        say("sent");
        (0..1000).for_each(|n| assert!(server.receive() == payload(1000, n)));
        server.closed(conn);
    });
    let mut client = Node::new("pool.size=2MiB");
    let conn = client.dial(&server.address);
    let (window, free) = (client.hello_window.unwrap(), client.pool_free());
    client.pause(conn);
    server.say("go");
    server.hear();
    // Credit and answers come from behind three times as many bytes as the pool has.
    (0..1000).for_each(|n| client.post(conn, &payload(1000, n)));
    client.store(&window, 0, b"answered").unwrap();
    client.resume(conn);
    (0..COUNT).for_each(|n| assert!(client.receive() == message(n), "message {n}"));
    client.close(conn);
    assert_eq!((client.closed(conn), client.pool_free()), (CloseReason::Local, free));
    server.finish();
}

fn row_8_a_sender_that_freezes_within_a_message_gives_the_pool_to_others(net: &Net) {
    const LEN: usize = 30 * MIB;
    let mut server = Node::new("pool.size=34MiB");
    let address = server.listen(net.address()).unwrap().address().to_string();
    let script: Script = |client| {
        let conn = client.dial(&client.address.clone());
        client.post(conn, &payload(hear().parse().unwrap(), 0));
        hear();
        client.closed(conn);
    };
    let [mut frozen, mut healthy] = [(); 2].map(|()| {
        let client = Process::client(&address, "pool.size=34MiB", script);
        server.admit();
        client
    });
    frozen.say(LEN);
    server.until("the message has its room", |server| server.pool_free() < 5 * MIB);
    healthy.say(format!("{}\nkeep polling", 5 * MIB));
    assert!(server.receive() == payload(5 * MIB, 0));
    frozen.say("go on");
    assert!(server.receive() == payload(LEN, 0));
}

fn an_operation_waits_for_its_owner_to_poll_until_its_deadline(net: &Net) {
    let server = net.server("", |server| {
        let window = Window::new(8, Rights::ALL).unwrap();
        (0..2).for_each(|_| _ = server.admit_with(&Hello::new().window(&window)));
        say("no longer polling");
        hear();
    });
    let (mut server, mut client) = (server, Node::new("timeouts.operation=300ms"));
    let [(first, word), (second, whole)] =
        [(); 2].map(|()| (client.dial(&server.address), client.hello_window.unwrap()));
    server.hear();
    assert_eq!(client.store(&word, 0, b"unlanded"), Err(Error::Interrupted));
    let local = Window::new(8, Rights::NONE).unwrap();
    client.read_many(&whole, &local, &[Piece { local: 0, remote: 0, len: 8 }], 0).unwrap();
    assert_eq!(wait_for!(client, Seen::Transferred(_, result) => result), Err(Error::Interrupted));
    for conn in [first, second] {
        assert!(
            matches!(client.closed(conn), CloseReason::TimedOut(why) if why.contains("must poll"))
        );
    }
}

fn the_hello_alone_opens_each_sides_memory(net: &Net) {
    let server = net.server("", |server| {
        let window = Window::new(8, Rights::ATOMIC).unwrap();
        let conn = server.admit_with(&Hello::new().window(&window));
        let theirs = server.hello_window.unwrap();
        server.store(&theirs, 0, b"server").unwrap();
        server.closed(conn);
        assert_eq!(window.fetch_add(0, 0), Ok(40));
    });
    let (mut client, ours, mut landed) =
        (Node::new(""), Window::new(6, Rights::WRITE).unwrap(), [0; 6]);
    let options = ConnectOptions::new().hello(Hello::new().window(&ours));
    let conn = client.connect_with(&server.address, &options).unwrap();
    client.established(conn);
    let theirs = client.hello_window.unwrap();
    for (expected, found) in [(4, 0), (0, 0), (0, 40)] {
        client.compare_swap(&theirs, 0, expected, 40, 0).unwrap();
        assert!(matches!(client.done(0), Ok(Outcome::Previous(value)) if value == found));
    }
    client
        .until("the server's write", |_| ours.read(0, &mut landed).is_ok() && landed == *b"server");
    client.close(conn);
    client.closed(conn);
    server.finish();
}

fn a_word_is_never_torn(net: &Net) {
    let server = net.server("", |server| {
        let window = Window::new(8, Rights::WRITE).unwrap();
        server.admit_with(&Hello::new().window(&window));
        // All that a poll has done shows after it.
        let mut word = [0; 8];
        while word != [200; 8] {
            server.wait(None);
            server.turn();
            window.read(0, &mut word).unwrap();
            assert_eq!(word, [word[0]; 8]);
        }
    });
    let mut client = Node::new("");
    client.dial(&dribble(&server.address));
    let window = client.hello_window.unwrap();
    (1..=200).for_each(|byte| client.store(&window, 0, &[byte; 8]).unwrap());
    server.finish();
}

fn an_idle_connection_takes_under_32_kib_even_after_a_burst(net: &Net) {
    const COUNT: usize = 500;
    allow_many_descriptors();
    // A hugepage of heap would count as 2 MiB.
    rustix::thread::disable_transparent_huge_pages(true).unwrap();
    let (mut client, first, server) = net.pair("", Node::echo);
    let resident = || {
        let status = std::fs::read_to_string(format!("/proc/{}/status", server.pid())).unwrap();
        let line = status.lines().find_map(|line| line.strip_prefix("RssAnon:")).unwrap();
        line.trim_end_matches("kB").trim().parse::<usize>().unwrap() * KIB
    };
    let burst = |client: &mut Node, conn| {
        let sent = client.fill(conn, |_| vec![0; 2000]);
        client.post(conn, &[0; 5000]);
        (0..=sent).for_each(|_| _ = client.receive());
        client.seen.clear();
    };
    burst(&mut client, first);
    let before = resident();
    for _ in 0..COUNT {
        let conn = client.dial(&server.address);
        burst(&mut client, conn);
    }
    // Each has two buffers, of which a page stays.
    let limit = 24 * KIB + 2 * rustix::param::page_size();
    eventually("the bursts' memory is freed", || resident() < before + COUNT * limit);
}

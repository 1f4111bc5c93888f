//! Scattered transfers, and windows of the application's own memory.

use std::time::Duration;

use sidelane::{CloseReason, ConnectOptions, Error, Hello, Piece, Rights, Window};

use crate::harness::*;

tests! {
    ALL: thousands_of_pieces_go_each_way_as_one_operation,
        a_bad_transfer_moves_nothing_and_too_many_wait_for_room,
        messages_pass_a_long_transfer_which_shows_its_progress,
        after_a_failure_nothing_touches_the_memory;
    REMOTE: adopted_memory_is_opened_with_no_copy_and_comes_back;
    SHM: adopted_memory_cannot_be_opened_over_shared_memory;
    SHM_AND_TCP: a_revocation_ends_a_transfer;
}

const LEN: usize = 4 * MIB;

fn serve_window(server: &mut Node) {
    let window = Window::new(LEN, Rights::READ | Rights::WRITE).unwrap();
    window.write(0, &payload(LEN, 0)).unwrap();
    server.admit_with(&Hello::new().window(&window));
    server.echo();
}

fn adopted(bytes: Vec<u8>) -> Window {
    Window::adopt(bytes, Rights::NONE).unwrap()
}

fn transferred(node: &mut Node) -> (u64, sidelane::Result<()>) {
    wait_for!(node, Seen::Transferred(token, result) => (token, result))
}

fn thousands_of_pieces_go_each_way_as_one_operation(net: &Net) {
    let (mut client, _, _server) = net.pair("", serve_window);
    let (remote, mut random) = (client.hello_window.unwrap(), random());
    let mut places: Vec<usize> = (0..3000).collect();
    random.shuffle(&mut places[1000..]);
    let piece = |(at, place): (usize, &usize)| {
        let len = if at < 1000 { 100 } else { random.usize(..=100) };
        Piece { local: 100 * at, remote: 100 * place, len }
    };
    let pieces: Vec<_> = places.iter().enumerate().map(piece).collect();

    let (mut theirs, mut ours) = (payload(LEN, 0), vec![0; 300_000]);
    let local = adopted(ours.clone());
    client.read_many(&remote, &local, &pieces, 1).unwrap();
    assert_eq!(transferred(&mut client), (1, Ok(())));
    for Piece { local, remote, len } in &pieces {
        ours[*local..][..*len].copy_from_slice(&theirs[*remote..][..*len]);
    }
    assert!(local.into_memory::<Vec<u8>>().unwrap() == ours);

    let ours = payload(300_000, 1);
    client.write_many(&remote, &adopted(ours.clone()), &pieces, 2).unwrap();
    client.write_many(&remote, &adopted(vec![0]), &[], 3).unwrap();
    assert_eq!([transferred(&mut client), transferred(&mut client)], [(2, Ok(())), (3, Ok(()))]);
    for Piece { local, remote, len } in &pieces {
        theirs[*remote..][..*len].copy_from_slice(&ours[*local..][..*len]);
    }
    assert!(client.fetch(&remote, 0, 400_000) == theirs[..400_000]);
}

fn a_bad_transfer_moves_nothing_and_too_many_wait_for_room(net: &Net) {
    let (mut client, conn, _server) = net.pair("connection.operations=2", serve_window);
    let (remote, local) = (client.hello_window.unwrap(), adopted(vec![0; 100]));
    let good = Piece { local: 0, remote: 0, len: 10 };
    let outside = client.write_many(&remote, &local, &[good, Piece { remote: LEN, ..good }], 0);
    assert!(matches!(outside, Err(Error::OutOfBounds { .. })));
    assert!(matches!(client.write_many(&remote, &local, &[good, good], 0), Err(Error::Invalid(_))));
    assert!(client.fetch(&remote, 0, 10) == payload(LEN, 0)[..10]);

    let outcomes = [1, 2, 3].map(|token| client.read_many(&remote, &local, &[good], token));
    assert_eq!(outcomes, [Ok(()), Ok(()), Err(Error::Full)]);
    let local = local.into_memory::<Vec<u8>>().unwrap_err().buf;
    wait_for!(client, Seen::Writable(id) if *id == conn => ());
    client.read_many(&remote, &local, &[good], 3).unwrap();
    client.close(conn);
    assert_eq!([(); 3].map(|()| transferred(&mut client)), [1, 2, 3].map(|token| (token, Ok(()))));
    assert!(client.closed(conn).is_graceful());
    let local = local.into_memory::<Box<[u8]>>().unwrap_err().buf;
    assert!(local.into_memory::<Vec<u8>>().unwrap()[..10] == payload(LEN, 0)[..10]);
}

/// The peer's window again and again, into one many times as long.
fn long_read(client: &mut Node, times: usize) -> Window {
    let local = adopted(vec![0; times * LEN]);
    let pieces: Vec<_> =
        (0..times).map(|at| Piece { local: at * LEN, remote: 0, len: LEN }).collect();
    let remote = client.hello_window.unwrap();
    client.read_many(&remote, &local, &pieces, 1).unwrap();
    client.until("it begins", |client| client.transfer_progress(remote.conn(), 1) > Some(0));
    local
}

fn messages_pass_a_long_transfer_which_shows_its_progress(net: &Net) {
    let (mut client, conn, mut server) = net.pair("", |server| {
        let window = Window::new(LEN, Rights::READ).unwrap();
        let conn = server.admit_with(&Hello::new().window(&window));
        server.receive();
        server.post(conn, b"pong");
        say("answered");
        server.echo();
    });
    long_read(&mut client, 4);
    client.post(conn, b"ping");
    assert_eq!(server.hear(), "answered");
    assert_eq!(client.receive(), b"pong");
    assert!((1..4 * LEN).contains(&client.transfer_progress(conn, 1).unwrap()));
    assert_eq!(transferred(&mut client), (1, Ok(())));
    assert_eq!(client.transfer_progress(conn, 1), None);
}

fn after_a_failure_nothing_touches_the_memory(net: &Net) {
    for kills in [false, true] {
        let (mut client, conn, mut server) = net.pair("", serve_window);
        let local = long_read(&mut client, if kills && net.is_shm() { 128 } else { 8 });
        if kills {
            server.kill();
            // Its memory stays readable, so only the news of its death can end the copying.
            client.linger(Duration::ZERO);
            std::thread::sleep(Duration::from_millis(20));
        } else {
            client.abort(conn);
        }
        let seen = client.next();
        assert!(matches!(seen, Seen::Transferred(1, Err(Error::Interrupted))), "{seen:?}");
        let mut memory: Vec<u8> = local.into_memory().unwrap();
        memory[..8 * LEN].fill(7);
        assert_eq!(client.closed(conn) == CloseReason::Aborted, !kills);
        client.linger(Duration::from_millis(200));
        assert!(memory[..8 * LEN].iter().all(|byte| *byte == 7));
    }
}

fn adopted_memory_is_opened_with_no_copy_and_comes_back(net: &Net) {
    let (mut client, conn, _server) = net.pair("", |server| {
        let conn = server.admit();
        let window = wait_for!(server, Seen::Window(window, _) => window);
        assert!(server.fetch(&window, 1, 5000) == payload(5001, 0)[1..]);
        server.store(&window, 3, b"written").unwrap();
        server.post(conn, b"done");
        server.echo();
    });
    let memory = payload(5001, 0);
    let start = memory.as_ptr();
    let window = Window::adopt(memory, Rights::READ | Rights::WRITE).unwrap();
    client.send_window(conn, &window, &[]).unwrap();
    assert_eq!(client.receive(), b"done");
    let window = window.into_memory::<Vec<u8>>().unwrap_err().buf;
    client.revoke(&window).unwrap();
    wait_for!(client, Seen::Revoked(result) => result.unwrap());
    let memory: Vec<u8> = window.into_memory().unwrap();
    assert_eq!((memory.as_ptr(), &memory[3..10]), (start, &b"written"[..]));
}

fn adopted_memory_cannot_be_opened_over_shared_memory(net: &Net) {
    let (mut client, conn, server) = net.pair("", Node::echo);
    let window = Window::adopt(vec![0; 64], Rights::READ).unwrap();
    let error = client.send_window(conn, &window, &[]).unwrap_err();
    assert!(error.to_string().contains("Window::new, or connect over RDMA"), "{error}");
    client.round_trip(conn, b"unharmed");
    let options = ConnectOptions::new().hello(Hello::new().window(&window));
    let conn = client.connect_with(&server.address, &options).unwrap();
    assert_eq!(client.closed(conn), CloseReason::Failed(error));
    assert!(Window::adopt(Vec::new(), Rights::READ).is_err());
}

fn a_revocation_ends_a_transfer(net: &Net) {
    let (mut client, conn, mut server) = net.pair("", |server| {
        let window = Window::new(LEN, Rights::READ).unwrap();
        server.admit_with(&Hello::new().window(&window));
        server.receive();
        server.revoke(&window).unwrap();
        say("revoked");
        server.echo();
    });
    long_read(&mut client, 4);
    client.post(conn, b"revoke");
    server.hear();
    assert_eq!(transferred(&mut client), (1, Err(Error::Revoked)));
    client.round_trip(conn, b"unharmed");
}

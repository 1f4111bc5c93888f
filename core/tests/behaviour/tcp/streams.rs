//! Streams whose peer is a plain socket, or whose host dies.

use std::io::{BufRead, ErrorKind, Read, Write};
use std::net::{TcpListener, TcpStream};
use std::time::{Duration, Instant};

use sidelane::stream::{Listener, Stream};

use super::hosts::in_own_network;
use super::open_socket;
use crate::harness::*;
use crate::streams::{kind, pair};

tests! {
    TCP: a_plain_socket_is_a_peer_in_either_role, a_peek_sees_beyond_what_was_buffered,
        a_close_with_bytes_unread_still_delivers, only_a_close_or_a_shutdown_is_a_clean_end,
        a_full_window_is_no_death_and_a_dead_link_is;
}

/// A stream to a plain socket, which sends no keep-alive probes.
fn to_a_socket(listener: &TcpListener) -> (Stream, TcpStream) {
    let address = format!("tcp://{}", listener.local_addr().unwrap());
    (Stream::connect_with(address, &config("")).unwrap(), listener.accept().unwrap().0)
}

/// Writes until the peer's kernel and ours take no more, and says how much that was.
fn fill(mut stream: &Stream) -> usize {
    stream.set_write_timeout(Some(Duration::from_millis(300)));
    let written = std::iter::from_fn(|| stream.write(&[7; 64 * KIB]).ok()).sum();
    stream.set_write_timeout(None);
    written
}

fn a_plain_socket_is_a_peer_in_either_role(net: &Net) {
    let listener = Listener::bind(net.address()).unwrap();
    let caller = open_socket(listener.local_addr().as_ref());
    let accepted = (listener.accept().unwrap().0, caller);
    let dialled = to_a_socket(&TcpListener::bind((Net::loopback(), 0)).unwrap());
    for (mut stream, mut socket) in [accepted, dialled] {
        assert_eq!(stream.peer_addr().as_ref(), format!("tcp://{}", socket.local_addr().unwrap()));
        stream.write_all(b"220 ready").unwrap();
        stream.shutdown(std::net::Shutdown::Write).unwrap();
        assert_eq!(std::io::read_to_string(&socket).unwrap(), "220 ready");
        socket.write_all(b"QUIT").unwrap();
        drop(socket);
        assert_eq!(std::io::read_to_string(stream).unwrap(), "QUIT");
    }
}

fn a_peek_sees_beyond_what_was_buffered(net: &Net) {
    let ((mut client, mut server), mut seen) = (pair(net, ""), [0; 5]);
    client.write_all(b"abc").unwrap();
    assert_eq!(server.fill_buf().unwrap(), b"abc");
    server.consume(1);
    client.write_all(b"defg").unwrap();
    eventually("all has come", || server.pipe().status().unread == 6);
    assert_eq!((server.peek(&mut seen).unwrap(), &seen), (5, b"bcdef"));
    assert_eq!([3, 1].map(|most| server.pipe().skip(most).unwrap()), [2, 1]);
    assert_eq!((server.read(&mut seen).unwrap(), &seen[..3]), (3, &b"efg"[..]));
    assert_eq!(server.pipe().status().received, 7);
}

fn a_close_with_bytes_unread_still_delivers(net: &Net) {
    let (client, mut server) = pair(net, "");
    server.write_all(&[1; 1000]).unwrap();
    eventually("they have come", || client.pipe().status().unread == 1000);
    let written = fill(&client);
    drop(client);
    assert_eq!(std::io::copy(&mut server, &mut std::io::sink()).unwrap(), written as u64);
}

fn only_a_close_or_a_shutdown_is_a_clean_end(net: &Net) {
    let endings: [fn(Stream); 2] = [|it| it.pipe().abort(), |it| it.pipe().leave_to_others()];
    for end in endings {
        let ((mut client, mut server), mut bytes) = (pair(net, ""), Vec::new());
        client.write_all(b"half").unwrap();
        server.peek(&mut [0]).unwrap();
        end(client);
        // The kernel tells only the first call.
        eventually("a write fails", || server.write(b"?").is_err());
        assert_eq!(kind(server.read_to_end(&mut bytes)), ErrorKind::ConnectionReset);
        assert_eq!(bytes, b"half");
    }
}

fn a_full_window_is_no_death_and_a_dead_link_is(_: &Net) {
    in_own_network(|_| {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let [idle, busy, spinning, full, patient] = [(); 5].map(|()| to_a_socket(&listener));
        let written = fill(&patient.0);
        // Longer than `tcp.timeout`.
        patient.0.set_write_timeout(Some(Duration::from_secs(repeats(5, 60) as u64)));
        assert_eq!(kind((&patient.0).write_all(&vec![7; 8 * MIB])), ErrorKind::TimedOut);
        (&patient.1).read_exact(&mut vec![0; written]).unwrap();

        fill(&full.0);
        shell("ip link set lo down");
        let start = Instant::now();
        for mut stream in [&busy.0, &spinning.0] {
            stream.write_all(b"unheard").unwrap();
        }
        spinning.0.set_nonblocking(true);
        let assert_lost = |error: std::io::Error| {
            assert!(error.to_string().contains("tcp.timeout"), "{error}");
        };
        std::thread::scope(|scope| {
            for mut stream in [&idle.0, &busy.0] {
                stream.set_read_timeout(Some(DEADLINE));
                scope.spawn(move || assert_lost(stream.read(&mut [0]).unwrap_err()));
            }
            scope.spawn(|| assert_lost((&full.0).write_all(&vec![7; 8 * MIB]).unwrap_err()));
            let read = || (&spinning.0).read(&mut [0]).unwrap_err();
            eventually("the link is given up", || read().kind() != ErrorKind::WouldBlock);
            assert_lost(read());
        });
        eprint!("(all failed after {:.1?}) ", start.elapsed());
        // By itself the kernel takes 15 s at the least, and a quarter of an hour before Linux 6.15.
        assert!(start.elapsed() < Duration::from_secs(12));
    });
}

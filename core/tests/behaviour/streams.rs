//! Byte streams.

use std::io::{BufRead, ErrorKind, IoSlice, IoSliceMut, Read, Write};
use std::net::Shutdown;
use std::os::unix::net::UnixStream;
use std::time::{Duration, Instant};

use rustix::fs::{MemfdFlags, SealFlags};
use sidelane::stream::driver::{End, Interest, Rings, Side};
use sidelane::stream::{Listener, Stream};

use crate::harness::{
    DEADLINE, MIB, Net, Process, config, eventually, hear, payload, random, resources, say, tests,
};

tests! {
    STREAMS: bytes_arrive_whole_both_ways_at_once, peeks_vectors_and_lines, half_close_and_close,
        timeouts_and_non_blocking_use, a_killed_peer_is_an_error_after_its_bytes,
        a_writer_that_waits_for_a_killed_peer_fails, bytes_outlive_their_writer,
        wrong_addresses_and_wrong_peers_are_named, streams_leave_nothing_behind;
    SHM: exchanges_touch_only_a_few_pages, an_unknown_ending_is_no_news,
        rings_beyond_the_largest_buffer_are_refused;
    RDMA: streams_and_endpoints_share_a_port;
}

pub fn pair(net: &Net, settings: &str) -> (Stream, Stream) {
    let listener = Listener::bind_with(net.address(), &config(settings)).unwrap();
    let client = Stream::connect_with(listener.local_addr(), &config(settings)).unwrap();
    let (server, peer) = listener.accept().unwrap();
    assert_eq!((&peer, client.peer_addr()), (client.local_addr(), server.local_addr()));
    [&client, &server].iter().for_each(|stream| stream.set_read_timeout(Some(DEADLINE)));
    (client, server)
}

pub fn kind<T: std::fmt::Debug>(outcome: std::io::Result<T>) -> ErrorKind {
    outcome.unwrap_err().kind()
}

fn bytes_arrive_whole_both_ways_at_once(net: &Net) {
    for (settings, len) in [("stream.buffer=4KiB stream.spin_for=0s", MIB / 4), ("", 5 * MIB)] {
        let (client, server) = pair(net, settings);
        let (bytes, (mut reading, mut writing)) = (&payload(len, 1), client.split());
        std::thread::scope(|scope| {
            scope.spawn(move || std::io::copy(&mut &server, &mut &server).unwrap());
            scope.spawn(move || {
                let (mut rest, mut random) = (&bytes[..], random());
                while !rest.is_empty() {
                    let most = 1 << random.u8(0..19);
                    rest = &rest
                        [writing.write(&rest[..rest.len().min(random.usize(1..=most))]).unwrap()..];
                }
            });
            let mut echoed = Vec::new();
            reading.read_to_end(&mut echoed).unwrap();
            assert!(echoed == *bytes);
        });
    }
}

fn peeks_vectors_and_lines(net: &Net) {
    let (mut client, mut server) = pair(net, "");
    let parts = [b"one\ntw".as_slice(), b"", b"o\nrest"].map(IoSlice::new);
    assert_eq!(client.write_vectored(&parts).unwrap(), 12);
    let (mut first, mut second) = ([0; 3], [0; 9]);
    assert_eq!((server.peek(&mut first).unwrap(), &first), (3, b"one"));
    assert_eq!(server.read(&mut []).unwrap(), 0);
    let place = crate::harness::file_position(server.fill_buf().unwrap());
    assert!(place.0 != 0 || net.is_tcp(), "the bytes are not in the receive buffer");
    assert_eq!(
        (&mut server).lines().take(2).map(Result::unwrap).collect::<Vec<_>>(),
        ["one", "two"]
    );
    let into = &mut [IoSliceMut::new(&mut first), IoSliceMut::new(&mut second)];
    assert_eq!((server.read_vectored(into).unwrap(), &first, second[0]), (4, b"res", b't'));
}

fn half_close_and_close(net: &Net) {
    let (mut client, mut server) = pair(net, "");
    client.write_all(b"question").unwrap();
    client.shutdown(Shutdown::Write).unwrap();
    assert_eq!(kind(client.write(b"more")), ErrorKind::BrokenPipe);
    assert_eq!(std::io::read_to_string(&mut server).unwrap(), "question");
    server.write_all(b"answer").unwrap();
    drop(server);
    assert_eq!(std::io::read_to_string(&mut client).unwrap(), "answer");

    let (mut client, server) = pair(net, "");
    drop(server);
    assert_eq!(client.read(&mut [0]).unwrap(), 0);
    if net.is_tcp() {
        // The peer's close looks like its shutdown, until it has refused a write.
        client.write_all(b"late").unwrap();
        eventually("the peer refuses it", || client.pipe().status().end == Some(End::Closed));
    }
    assert_eq!(kind(client.write(b"late")), ErrorKind::BrokenPipe);
}

fn timeouts_and_non_blocking_use(net: &Net) {
    let (mut client, mut server) = pair(net, "stream.buffer=64KiB");
    client.set_read_timeout(Some(Duration::from_millis(20)));
    client.set_write_timeout(Some(Duration::from_millis(500)));
    assert_eq!(kind(client.read(&mut [0])), ErrorKind::TimedOut);
    assert_eq!(kind(client.write_all(&vec![7; 64 * MIB])), ErrorKind::TimedOut);
    client.set_nonblocking(true);
    // A kernel takes a little more than it announces room for.
    while net.is_tcp() && client.write(&[7; 1000]).is_ok() {}
    assert_eq!([kind(client.read(&mut [0])), kind(client.write(&[7]))], [ErrorKind::WouldBlock; 2]);
    server.read_exact(&mut [0; 32 << 10]).unwrap();
    eventually("there is room", || {
        // A kernel opens its window only once much of its buffer is free.
        let _ = net.is_tcp().then(|| server.pipe().skip(MIB));
        client.write(&[7]).is_ok()
    });

    let listener = Listener::bind(net.address()).unwrap();
    listener.set_nonblocking(true);
    assert_eq!(kind(listener.accept()), ErrorKind::WouldBlock);
}

/// A stream to a process that writes a word, and then waits to be told to exit.
fn to_a_process(net: &Net) -> (Stream, Process) {
    let listener = Listener::bind(net.address()).unwrap();
    let mut process = Process::client(listener.local_addr().as_ref(), "", |node| {
        let mut stream = Stream::connect(&node.address).unwrap();
        stream.write_all(b"word").unwrap();
        say("written");
        hear();
        stream.write_all(&payload(MIB / 16, 2)).unwrap();
    });
    assert_eq!(process.hear(), "written");
    (listener.accept().unwrap().0, process)
}

fn a_killed_peer_is_an_error_after_its_bytes(net: &Net) {
    let (mut stream, mut process) = to_a_process(net);
    stream.peek(&mut [0]).unwrap();
    let reader = std::thread::spawn(move || {
        let mut bytes = Vec::new();
        (kind(stream.read_to_end(&mut bytes)), bytes, kind(stream.read(&mut [0])))
    });
    let start = Instant::now();
    process.kill();
    let reset = ErrorKind::ConnectionReset;
    assert_eq!(reader.join().unwrap(), (reset, b"word".to_vec(), reset));
    eprint!("(noticed after {:.1?}) ", start.elapsed());
}

fn a_writer_that_waits_for_a_killed_peer_fails(net: &Net) {
    let (mut stream, mut process) = to_a_process(net);
    let writer = std::thread::spawn(move || kind(stream.write_all(&vec![0; 64 * MIB])));
    process.kill();
    assert_eq!(writer.join().unwrap(), ErrorKind::ConnectionReset);
}

fn bytes_outlive_their_writer(net: &Net) {
    let ((mut stream, mut process), mut bytes) = (to_a_process(net), Vec::new());
    process.say("exit");
    assert!(process.wait().success());
    stream.read_to_end(&mut bytes).unwrap();
    assert!(bytes == [&b"word"[..], &payload(MIB / 16, 2)].concat());
}

fn wrong_addresses_and_wrong_peers_are_named(net: &Net) {
    assert_eq!(kind(Stream::connect("orders")), ErrorKind::InvalidInput);
    assert_eq!(kind(Stream::connect(net.vacant_address())), ErrorKind::ConnectionRefused);
    let listener = Listener::bind(net.address()).unwrap();
    assert_eq!(kind(Listener::bind(listener.local_addr())), ErrorKind::AddrInUse);
    for address in ["tls://localhost:0", "auto://localhost:0"] {
        for error in [Stream::connect(address).unwrap_err(), Listener::bind(address).unwrap_err()] {
            assert!(error.to_string().contains("neither encrypted nor upgraded"), "{error}");
        }
    }
    if net.is_tcp() {
        let named = Listener::bind(net.service(&net.address(), "orders")).unwrap_err();
        // A plain stream cannot know what it has reached, so the rest does not apply.
        return assert!(named.to_string().contains("takes no service name"), "{named}");
    }
    let endpoint = net.server("", |_| drop(hear()));
    let first_read =
        Stream::connect(&endpoint.address).and_then(|mut stream| stream.read(&mut [0]));
    assert_eq!(kind(first_read), ErrorKind::ConnectionRefused);
}

fn streams_leave_nothing_behind(net: &Net) {
    let _keeps_the_control_thread = pair(net, "");
    let before = resources(std::process::id());
    for _ in 0..10 {
        let (mut client, mut server) = pair(net, "stream.spin_for=0s");
        server.set_read_timeout(Some(Duration::from_millis(1)));
        assert!(server.read(&mut [0]).is_err() && client.write(b"unread").is_ok());
    }
    eventually("all is freed", || resources(std::process::id()) <= before);
}

fn exchanges_touch_only_a_few_pages(net: &Net) {
    let (mut client, mut server) = pair(net, "");
    for _ in 0..10_000 {
        client.write_all(&[1; 1000]).unwrap();
        server.read_exact(&mut [0; 1000]).unwrap();
    }
    client.write_all(b"where").unwrap();
    assert!(crate::harness::file_position(server.fill_buf().unwrap()).1 < 32 << 10);
}

fn an_unknown_ending_is_no_news(_: &Net) {
    const MAKERS_ENDING: u64 = 16;
    let (rings, (lifeline, _peer)) =
        (Rings::new(&config("")).unwrap(), UnixStream::pair().unwrap());
    rustix::io::pwrite(&rings.0[0], &8_u64.to_le_bytes(), MAKERS_ENDING).unwrap();
    let mut stream = Stream::over_rings(rings, Side::Taker, lifeline, &config("")).unwrap();
    assert!(!stream.pipe().seems_ready(Interest::Read));
    stream.set_read_timeout(Some(Duration::from_millis(10)));
    assert_eq!(kind(stream.read(&mut [0])), ErrorKind::TimedOut);
}

fn rings_beyond_the_largest_buffer_are_refused(_: &Net) {
    const HEADER: usize = 4096;
    let open = |size: usize| {
        let (mut rings, mut header) = (Rings::new(&config("")).unwrap(), [0; HEADER]);
        rustix::io::pread(&rings.0[0], &mut header, 0).unwrap();
        let memory = rustix::fs::memfd_create("rings", MemfdFlags::ALLOW_SEALING).unwrap();
        rustix::io::write(&memory, &header).unwrap();
        rustix::fs::ftruncate(&memory, (HEADER + 2 * size) as u64).unwrap();
        rustix::fs::fcntl_add_seals(&memory, SealFlags::SHRINK | SealFlags::GROW | SealFlags::SEAL)
            .unwrap();
        rings.0[0] = memory;
        Stream::over_rings(rings, Side::Taker, UnixStream::pair().unwrap().0, &config(""))
    };
    open(256 * MIB).unwrap();
    assert!(open(512 * MIB).unwrap_err().to_string().contains("another size"));
}

fn streams_and_endpoints_share_a_port(net: &Net) {
    let plain = Listener::bind(net.address()).unwrap();
    let named = Listener::bind(net.service(plain.local_addr().as_ref(), "named")).unwrap();
    let mut node = crate::harness::Node::new("");
    node.listen(plain.local_addr()).unwrap();
    for listener in [&named, &plain] {
        write!(Stream::connect(listener.local_addr()).unwrap(), "{}", listener.local_addr())
            .unwrap();
        let heard = std::io::read_to_string(listener.accept().unwrap().0).unwrap();
        assert_eq!(heard, listener.local_addr().as_ref());
    }
    let unknown = net.service(plain.local_addr().as_ref(), "unknown");
    assert_eq!(kind(Stream::connect(unknown)), ErrorKind::ConnectionRefused);
}

#[cfg(feature = "tokio")]
pub mod on_tokio {
    use super::*;

    tests! {
     STREAMS: tasks_echo;
    }

    fn tasks_echo(net: &Net) {
        use sidelane::stream::{AsyncListener, AsyncStream};
        use tokio::io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt};

        tokio::runtime::Runtime::new().unwrap().block_on(async {
            let listener = AsyncListener::bind(net.address()).unwrap();
            let mut client = AsyncStream::connect(listener.local_addr()).await.unwrap();
            let (mut server, _) = listener.accept().await.unwrap();
            let mut line = String::new();
            let dropped =
                tokio::time::timeout(Duration::from_millis(10), server.read_line(&mut line));
            assert!(dropped.await.is_err());
            client.write_all(b"first\n").await.unwrap();
            assert_eq!((server.read_line(&mut line).await.unwrap(), &*line), (6, "first\n"));

            tokio::spawn(async move {
                let (mut reading, mut writing) = tokio::io::split(server);
                tokio::io::copy(&mut reading, &mut writing).await.unwrap();
            });
            let ((mut reading, mut writing), mut echoed) = (tokio::io::split(client), Vec::new());
            tokio::spawn(async move {
                writing.write_all(&payload(3 * MIB, 3)).await.unwrap();
                writing.shutdown().await.unwrap();
            });
            tokio::time::timeout(DEADLINE, reading.read_to_end(&mut echoed))
                .await
                .unwrap()
                .unwrap();
            assert!(echoed == payload(3 * MIB, 3));
        });
    }
}

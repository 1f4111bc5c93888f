//! Callers over TCP that are silent, slow, deaf or no 9P clients at all.

use std::io::{ErrorKind, Read, Write};
use std::net::TcpStream;

use sidelane::Config;

use super::*;
use crate::Client;
use crate::wire::{MAX_MSIZE, NO_TAG};

fn serve(options: ServerOptions, accept_timeout: &str) -> Served {
    let config = Config::builder().set("timeouts.accept", accept_timeout).build().unwrap();
    let options = options.config(config).allow("127.0.0.1/32".parse().unwrap());
    Served::at(Some("tcp://127.0.0.1:0"), options)
}

fn call(served: &Served, first: &[u8]) -> TcpStream {
    let mut socket = TcpStream::connect(served.address.trim_start_matches("tcp://")).unwrap();
    socket.set_read_timeout(Some(Duration::from_secs(60))).unwrap();
    socket.set_nodelay(true).unwrap();
    socket.write_all(first).unwrap();
    socket
}

fn version() -> Vec<u8> {
    Request::Version { msize: MAX_MSIZE, version: VERSION }.encode(NO_TAG)
}

fn reply(socket: &mut TcpStream) -> Reply {
    let mut message = vec![0; 4];
    socket.read_exact(&mut message).unwrap();
    message.resize(u32::from_le_bytes(*message.first_chunk().unwrap()) as usize, 0);
    socket.read_exact(&mut message[4..]).unwrap();
    Reply::decode(&message).unwrap()
}

fn after_version(served: &Served) -> TcpStream {
    let mut socket = call(served, &version());
    assert!(matches!(reply(&mut socket), Reply::Version { .. }));
    socket
}

#[track_caller]
fn assert_closed(mut socket: TcpStream) {
    let outcome = socket.read(&mut [0]).map_err(|error| error.kind());
    assert!(matches!(outcome, Ok(0) | Err(ErrorKind::ConnectionReset)), "{outcome:?}");
}

#[test]
fn strangers_are_closed_at_their_first_bytes() {
    let served = serve(ServerOptions::new(), "1h");
    let (no_version, too_long) = (Request::Statfs { fid: ROOT }.encode(1), 4097_u32.to_le_bytes());
    for first in [&b"GET / HTTP/1.1\r\n"[..], &[0; 4], &[0xff; 4], &too_long, &no_version] {
        assert_closed(call(&served, first));
    }
    served.attach().walk("a/b");
}

#[test]
fn silent_callers_take_no_clients_place_and_few_of_them_wait() {
    let served = serve(ServerOptions::new().max_clients(1), "1h");
    let mut silent = Vec::from_iter((0..100).map(|n| call(&served, &version()[..n % 10])));
    let mut client = served.attach();
    client.walk("a/b");
    // One more has made way if the client had to wait too.
    let (mut late, _waiting) = (silent.pop().unwrap(), silent.split_off(100 - 64));
    silent.into_iter().for_each(assert_closed);
    late.write_all(&version()[9..]).unwrap();
    assert_eq!(reply(&mut late), Errno::USERS.into());
    assert!(Client::connect(&served.address).unwrap_err().to_string().contains("as many clients"));
}

#[test]
fn a_caller_has_until_timeouts_accept_for_its_version() {
    let served = serve(ServerOptions::new(), "50ms");
    [0, 3, 12].map(|len| call(&served, &version()[..len])).into_iter().for_each(assert_closed);
}

#[test]
fn messages_can_be_cut_anywhere_and_half_of_one_holds_up_nobody() {
    let served = serve(ServerOptions::new().max_clients(2), "1h");
    let (mut bystander, mut slow) = (served.attach(), call(&served, b""));
    let attach = Request::Attach { fid: ROOT, auth: NONE, user: b"", tree: b"", uid: NONE };
    for byte in [version(), attach.encode(1)].concat() {
        slow.write_all(&[byte]).unwrap();
        bystander.walk("a");
    }
    assert!(matches!(reply(&mut slow), Reply::Version { .. }));
    assert!(matches!(reply(&mut slow), Reply::Attach { .. }));
    slow.write_all(&MAX_MSIZE.to_le_bytes()).unwrap();
    bystander.walk("a");
    drop(slow);
    eventually(|| Client::connect(&served.address).is_ok());
}

#[test]
fn a_wrong_size_closes_a_client_before_the_body_comes() {
    let served = serve(ServerOptions::new().msize(8192), "1h");
    for size in [0, 6, 8193, u32::MAX] {
        let mut socket = after_version(&served);
        socket.write_all(&size.to_le_bytes()).unwrap();
        assert_closed(socket);
    }
}

#[test]
fn a_client_that_takes_no_replies_is_served_only_so_far_ahead() {
    let served = serve(ServerOptions::new(), "1h");
    fs::write(served.path("file"), vec![7; 1_000_000]).unwrap();
    let mut deaf = after_version(&served);
    for request in [
        Request::Attach { fid: ROOT, auth: NONE, user: b"", tree: b"", uid: NONE },
        Request::Walk { fid: ROOT, new: 1, names: vec![b"file"] },
        Request::Open { fid: 1, flags: open::READ },
    ] {
        deaf.write_all(&request.encode(1)).unwrap();
        reply(&mut deaf);
    }
    // These are fewer than may be in flight, and far more than the kernel's buffers hold.
    let read = Request::Read { fid: 1, offset: 0, count: 1_000_000 };
    let last = Request::Mkdir { dir: ROOT, name: b"last", mode: 0o755, gid: NONE }.encode(60);
    let requests = (0..60).flat_map(|tag| read.encode(tag)).chain(last);
    deaf.write_all(&Vec::from_iter(requests)).unwrap();
    let mut bystander = served.attach();
    for _ in 0..500 {
        assert_eq!(bystander.walk_from(ROOT, "last"), Err(Errno::NOENT));
    }
    let whole = Reply::Read { data: Data(vec![7; 1_000_000]) };
    assert_eq!((0..61).filter(|_| reply(&mut deaf) == whole).count(), 60);
    bystander.walk("last");
}

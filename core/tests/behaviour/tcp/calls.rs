//! The worker's socket calls. This program defines them in place of the C library, as a preloaded
//! stack would, and so sees each one.
#![allow(unsafe_code)]

use std::cell::RefCell;
use std::ops::Range;

use libc::{c_int, c_void, epoll_event, msghdr};

use crate::harness::*;

tests! {
    TCP: a_lone_message_takes_one_call_and_a_burst_few,
        a_large_body_goes_from_pool_to_socket_to_pool,
        idle_connections_add_no_call_to_a_poll;
}

/// A call's name, and the addresses of the bytes that it moved.
type Call = (&'static str, Vec<Range<usize>>);

thread_local!(static CALLS: RefCell<Option<Vec<Call>>> = const { RefCell::new(None) });

fn calls_of(action: impl FnOnce()) -> Vec<Call> {
    CALLS.set(Some(Vec::new()));
    action();
    CALLS.take().unwrap()
}

fn note(name: &'static str, vectors: &[libc::iovec], outcome: libc::c_long) -> isize {
    let (mut left, errno) = (outcome.max(0) as usize, std::io::Error::last_os_error());
    let moved = vectors.iter().map(|vector| {
        let (start, len) = (vector.iov_base.addr(), vector.iov_len.min(left));
        left -= len;
        start..start + len
    });
    let _ = CALLS.try_with(|calls| {
        calls.borrow_mut().as_mut().map(|calls| calls.push((name, moved.collect())))
    });
    // SAFETY: it is this thread's own.
    unsafe { *libc::__errno_location() = errno.raw_os_error().unwrap_or(0) };
    outcome as isize
}

macro_rules! stand_in {
    ($plain:ident: $plain_number:ident, $vectored:ident: $vectored_number:ident) => {
        #[unsafe(no_mangle)]
        unsafe extern "C" fn $plain(
            socket: c_int,
            iov_base: *mut c_void,
            iov_len: usize,
            flags: c_int,
        ) -> isize {
            // SAFETY: the caller's arguments are passed on.
            let outcome = unsafe {
                libc::syscall(
                    libc::$plain_number,
                    socket,
                    iov_base,
                    iov_len,
                    flags,
                    0_usize,
                    0_usize,
                )
            };
            note(stringify!($plain), &[libc::iovec { iov_base, iov_len }], outcome)
        }

        #[unsafe(no_mangle)]
        unsafe extern "C" fn $vectored(socket: c_int, message: *mut msghdr, flags: c_int) -> isize {
            // SAFETY: the caller's arguments are passed on, and its message has so many vectors.
            unsafe {
                let outcome = libc::syscall(libc::$vectored_number, socket, message, flags);
                let vectors = match (*message).msg_iovlen {
                    0 => &[],
                    count => std::slice::from_raw_parts((*message).msg_iov, count),
                };
                note(stringify!($plain), vectors, outcome)
            }
        }
    };
}

stand_in!(send: SYS_sendto, sendmsg: SYS_sendmsg);
stand_in!(recv: SYS_recvfrom, recvmsg: SYS_recvmsg);

#[unsafe(no_mangle)]
unsafe extern "C" fn epoll_wait(
    epoll: c_int,
    events: *mut epoll_event,
    most: c_int,
    timeout: c_int,
) -> c_int {
    // SAFETY: the caller's arguments are passed on.
    let outcome = unsafe { libc::epoll_pwait(epoll, events, most, timeout, std::ptr::null()) };
    note("epoll_wait", &[], outcome.into()) as c_int
}

fn names(calls: &[Call]) -> Vec<&str> {
    calls.iter().map(|(name, _)| *name).collect()
}

fn a_lone_message_takes_one_call_and_a_burst_few(net: &Net) {
    let (mut client, conn, _server) = net.pair("connection.ring=1MiB", Node::echo);
    for len in [32, 2048, 4096] {
        client.flush();
        assert_eq!(names(&calls_of(|| client.send(conn, &vec![0; len]).unwrap())), ["send"]);
        client.receive();
    }
    let burst = calls_of(|| {
        (0..1000).for_each(|_| client.send(conn, &[0; 32]).unwrap());
        client.flush();
    });
    assert_eq!(names(&burst), ["send"; 2]);
    (0..1000).for_each(|_| _ = client.receive());
}

fn a_large_body_goes_from_pool_to_socket_to_pool(net: &Net) {
    let (mut client, conn, _server) = net.pair("", Node::echo);
    let (body, mut echo) = (client.buf(&payload(MIB, 0)).freeze(), None);
    client.keeps = true;
    let calls = calls_of(|| {
        client.send_buf(conn, body.clone()).unwrap();
        echo = Some(wait_for!(client, Seen::Kept(message) => message));
    });
    let echo = echo.unwrap();
    let moved = |name, bytes: &[u8]| -> usize {
        let place = bytes.as_ptr().addr()..bytes.as_ptr().addr() + bytes.len();
        let ranges = calls.iter().filter(|call| call.0 == name).flat_map(|call| &call.1);
        ranges.filter(|range| place.contains(&range.start)).map(Range::len).sum()
    };
    assert!(echo[..] == body[..] && moved("send", &body) == MIB);
    // The start of each of its four pieces may come with that piece's header.
    assert!(moved("recv", &echo) > MIB - 4 * 4500, "{}", moved("recv", &echo));
}

fn idle_connections_add_no_call_to_a_poll(net: &Net) {
    let (server, mut client) = (net.server("", Node::echo), Node::new("workers.idle=spin"));
    let turns = |client: &mut Node| {
        let calls = calls_of(|| (0..10).for_each(|_| _ = client.turn()));
        // A tick may fall in between, and return credit.
        calls.iter().filter(|call| call.0 != "send").count()
    };
    assert_eq!(turns(&mut client), 0);
    let active = client.dial(&server.address);
    client.round_trip(active, b"alone");
    assert_eq!(turns(&mut client), 10);

    let idle = [(); 200].map(|()| client.dial(&server.address));
    client.round_trip(active, b"among many");
    assert!(turns(&mut client) <= 20);
    eventually("all of them take one call", || {
        (0..100).map(|_| turns(&mut client)).last() == Some(10)
    });

    idle.into_iter().chain([active]).for_each(|conn| client.abort(conn));
    client.until("all are closed", |client| client.connections().count() == 0);
    assert_eq!(turns(&mut client), 0);
}

//! Headers, notices and revocation.

use sidelane::handle::Blocking;
use sidelane::{Error, Rights, Window};

use super::unread::pair;
use crate::harness::*;

tests! {
    ALL: headers_and_bodies_that_are_written_in_place_arrive,
        notices_follow_their_bytes_and_hold_up_nobody_who_ignores_them,
        a_revoked_window_is_closed_and_can_be_granted_again;
}

fn headers_and_bodies_that_are_written_in_place_arrive(net: &Net) {
    let (conn, peer, _) = pair(net, "");
    for len in [0, 100, 100 * KIB] {
        let body = payload(len, 1);
        let write = |space: &mut [u8]| (space[..len].copy_from_slice(&body), len).1;
        let mut buf = conn.handle().alloc(len).wait(DEADLINE).unwrap();
        buf.copy_from_slice(&body);
        conn.send_with_header(b"copied", &body).wait(DEADLINE).unwrap();
        conn.send_buf_with_header(b"handed over", buf).wait(DEADLINE).unwrap();
        conn.send_with(len + 10, write).wait(DEADLINE).unwrap();
        for header in [&b"copied"[..], b"handed over", b""] {
            let message = peer.recv().wait(DEADLINE).unwrap().unwrap();
            assert!(message.header() == header && *message == body);
        }
        std::thread::scope(|scope| {
            scope.spawn(|| {
                let call = peer.next_call().wait(DEADLINE).unwrap().unwrap();
                assert!(*call == body);
                call.respond_with(len + 10, write).wait(DEADLINE).unwrap();
            });
            assert!(*conn.call_with(0, len + 10, write, DEADLINE).wait(DEADLINE).unwrap() == body);
        });
    }
    let refused = conn.send_with_header(&[0; 65], b"").wait(DEADLINE);
    assert!(matches!(refused, Err(Error::TooLarge { limit: 64, .. })));
}

fn notices_follow_their_bytes_and_hold_up_nobody_who_ignores_them(net: &Net) {
    /// More than a connection leaves unread.
    const COUNT: u32 = 300;
    let (conn, peer, _) = pair(net, "");
    let window = Window::new(4 * KIB, Rights::WRITE).unwrap();
    peer.send_window(&window, b"").wait(DEADLINE).unwrap();
    let (remote, _) = conn.next_window().wait(DEADLINE).unwrap().unwrap();
    let write = |n: u32| {
        let mut buf = conn.handle().alloc(4).wait(DEADLINE).unwrap();
        buf.copy_from_slice(&n.to_le_bytes());
        conn.write_notify(&remote, 4 * n as usize, buf, n).wait(DEADLINE).unwrap();
    };
    let check = |n: u32| {
        assert_eq!(peer.next_notice().wait(DEADLINE), Ok(Some(n)));
        let mut found = [0; 4];
        window.read(4 * n as usize, &mut found).unwrap();
        assert_eq!(found, n.to_le_bytes());
    };
    (0..COUNT).for_each(write);
    conn.send(b"behind them").wait(DEADLINE).unwrap();
    assert_eq!(&peer.recv().wait(DEADLINE).unwrap().unwrap()[..], b"behind them");
    std::thread::scope(|scope| {
        scope.spawn(|| (0..2 * COUNT).for_each(check));
        (COUNT..2 * COUNT).for_each(write);
    });
    conn.close().wait(DEADLINE).unwrap();
    assert_eq!(peer.next_notice().wait(DEADLINE), Ok(None));
}

fn a_revoked_window_is_closed_and_can_be_granted_again(net: &Net) {
    let (conn, peer, owner) = pair(net, "");
    let window = Window::new(4 * KIB, Rights::READ | Rights::WRITE).unwrap();
    for content in [b"one", b"two"] {
        window.write(0, content).unwrap();
        peer.send_window(&window, b"").wait(DEADLINE).unwrap();
        let (remote, _) = conn.next_window().wait(DEADLINE).unwrap().unwrap();
        assert_eq!(conn.read(&remote, 0, 3).wait(DEADLINE).unwrap()[..], *content);
        owner.revoke(&window).wait(DEADLINE).unwrap();
        // Over RDMA, a read that came before the news would close the connection.
        peer.send(b"revoked").wait(DEADLINE).unwrap();
        conn.recv().wait(DEADLINE).unwrap();
        assert_eq!(conn.read(&remote, 0, 3).wait(DEADLINE).unwrap_err(), Error::Revoked);
    }
}

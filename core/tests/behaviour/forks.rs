//! A process that is not the library's alone: it forks, and it has plans for its signals.
#![allow(unsafe_code)]

use std::fmt::Debug;
use std::io::{Read, Write};
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::time::Duration;

use rustix::process::{Pid, Signal, WaitOptions, kill_process, waitpid};
use sidelane::handle::{Blocking, Handle};
use sidelane::stream::{Listener, Stream};
use sidelane::{CloseReason, Hello, Lag, Rights, Runtime, TopicOptions, Window};

use crate::harness::*;
use crate::workers::Echo;

tests! {
    ALL: row_33_a_child_makes_endpoints_of_its_own, row_33_an_inherited_endpoint_fails_and_harms_nobody,
        row_33_inherited_workers_and_handles_fail_and_harm_nobody,
        row_33_a_child_does_not_hide_its_parents_death, row_33_a_fork_at_any_moment_leaves_no_lock_held,
        row_34_no_thread_takes_a_blocked_signal;
    STREAMS: row_33_dropping_an_inherited_stream_harms_nobody;
    SHM: a_child_can_take_a_stream_over;
}

/// A forked child, which is killed on drop.
struct Child(Option<Pid>);

impl Child {
    /// Runs `script` on `inherited` in a child, and gives it back in the parent.
    fn fork<T>(inherited: T, script: impl FnOnce(T)) -> (Self, T) {
        // SAFETY: the child runs only the script, and the C library's allocator survives a fork.
        let pid = unsafe { libc::fork() };
        if pid == 0 {
            let has_failed = catch_unwind(AssertUnwindSafe(|| script(inherited))).is_err();
            // SAFETY: it ends the child without running anything.
            unsafe { libc::_exit(has_failed.into()) };
        }
        (Self(Pid::from_raw(pid)), inherited)
    }

    #[track_caller]
    fn finish(mut self) {
        let mut ended = None;
        eventually("the child ends", || {
            ended = waitpid(self.0, WaitOptions::NOHANG).unwrap();
            ended.is_some()
        });
        self.0 = None;
        assert_eq!(ended.unwrap().1.exit_status(), Some(0), "{ended:?}");
    }

    #[track_caller]
    fn run<T>(inherited: T, script: impl FnOnce(T)) -> T {
        let (child, inherited) = Self::fork(inherited, script);
        child.finish();
        inherited
    }
}

impl Drop for Child {
    fn drop(&mut self) {
        self.0.into_iter().for_each(|pid| _ = kill_process(pid, Signal::KILL));
    }
}

#[track_caller]
fn assert_inherited<T: Debug, E: Debug>(outcome: Result<T, E>) {
    let error = format!("{:?}", outcome.unwrap_err());
    assert!(error.contains("forked"), "{error}");
}

/// Listens and connects, with messages that are copied and lent.
fn talk_to_itself(address: &str) {
    let mut node = Node::new("");
    let address = node.listen(address).unwrap().address().to_string();
    let conn = node.connect(&address).unwrap();
    node.admit();
    node.established(conn);
    for body in [payload(10, 1), payload(100 * KIB, 2)] {
        node.post(conn, &body);
        assert!(node.receive() == body);
    }
}

fn row_33_a_child_makes_endpoints_of_its_own(net: &Net) {
    let server = net.server("", Node::echo);
    let mut parent = Process::client(&server.address, "", |parent| {
        let (server, addresses) = (parent.address.clone(), [hear(), hear(), hear()]);
        // Before and after the parent has used the transport, and then in a grandchild.
        Child::run((), |()| talk_to_itself(&addresses[0]));
        let conn = parent.dial(&server);
        Child::run((), |()| {
            talk_to_itself(&addresses[1]);
            let mut node = Node::new("");
            let conn = node.dial(&server);
            Child::run((), |()| talk_to_itself(&addresses[2]));
            node.round_trip(conn, &payload(MIB, 3));
        });
        parent.round_trip(conn, &payload(MIB, 4));
    });
    (0..3).for_each(|_| parent.say(net.address()));
    parent.finish();
}

fn row_33_an_inherited_endpoint_fails_and_harms_nobody(net: &Net) {
    let server = net.server("", Node::echo);
    let mut parent = Process::client(&server.address, "", |node| {
        let (mut parent, addresses) = (Node::new(""), [hear(), hear()]);
        let listener = parent.listen(&addresses[0]).unwrap();
        let window = Window::new(MIB, Rights::ALL).unwrap();
        let conn = parent.dial(&node.address);
        let incoming = node.connect(listener.address()).unwrap();
        parent.admit_with(&Hello::new().window(&window));
        node.established(incoming);
        let waiting = node.connect(listener.address()).unwrap();
        let request = parent.request();
        parent.keeps = true;
        parent.post(conn, &payload(MIB, 1));
        let kept = wait_for!(parent, Seen::Kept(kept) => kept);
        parent.keeps = false;
        let (buf, topic) = (parent.buf(b"mine"), parent.topic("t", TopicOptions::new()).unwrap());

        parent.linger(Duration::from_millis(10));
        let all = (parent, listener, window, request, kept, buf);
        let all = Child::run(all, |(mut child, listener, window, request, kept, buf)| {
            // Its memory would land where the parent's was.
            let mut fresh = Node::new("");
            let canary = fresh.buf(&payload(4 * MIB, 2));
            assert_inherited(child.send(conn, b"x"));
            assert_inherited(child.call(conn, 1, b"x", DEADLINE, 0));
            assert_inherited(child.subscribe(conn, "t", Lag::Skip));
            assert_inherited(child.publish(topic, b"x"));
            assert_inherited(child.alloc(1));
            assert_inherited(child.connect(listener.address()));
            assert_inherited(child.listen(&addresses[1]));
            assert_inherited(child.revoke(&window));
            assert_inherited(window.write(0, b"x"));
            assert_inherited(fresh.accept(request));
            assert_inherited(Err::<(), _>(child.closed(conn)));
            assert!(child.stats().snapshot().workers.is_empty());
            child.close(conn);
            child.drain(Duration::ZERO);
            listener.close();
            drop((child, listener, window, kept, buf));
            assert!(canary[..] == payload(4 * MIB, 2));
            talk_to_itself(&addresses[1]);
        });

        let (mut parent, listener, window, request, kept, buf) = all;
        assert!(kept[..] == payload(MIB, 1) && &buf[..] == b"mine");
        parent.round_trip(conn, &payload(MIB, 5));
        parent.accept(request).unwrap();
        let remote = node.hello_window.unwrap();
        node.established(waiting);
        let (buf, mut landed) = (node.buf(b"granted"), [0; 7]);
        node.write(&remote, 0, buf, 0).unwrap();
        node.flush();
        eventually("the write lands", || {
            parent.turn();
            window.read(0, &mut landed).is_ok() && landed == *b"granted"
        });
        node.connect(listener.address()).unwrap();
        parent.admit();
        // Neither side is polled while the other is dropped.
        Vec::from_iter(parent.connections()).into_iter().for_each(|conn| parent.abort(conn));
        node.until("the aborts", |node| parent.turn() == 0 && node.connections().count() == 0);
    });
    (0..2).for_each(|_| parent.say(net.address()));
    parent.finish();
}

fn row_33_inherited_workers_and_handles_fail_and_harm_nobody(net: &Net) {
    let parent = Process::client(&net.address(), "", |node| {
        let runtime = Runtime::start(&config("workers.pinning=off"), |_| Echo).unwrap();
        let address = runtime.listen(&node.address).unwrap().address().to_string();
        // A spinning worker has the handle's lock nearly all the time.
        let handle = Handle::spawn(&config("workers.pinning=off workers.idle=spin")).unwrap();
        let connection = handle.connect(&address).wait(DEADLINE).unwrap();
        let all = Child::run((runtime, handle, connection), |(runtime, handle, connection)| {
            assert_inherited(connection.send(b"x").wait(DEADLINE));
            assert_inherited(connection.recv().wait(DEADLINE));
            assert_inherited(handle.connect(&address).wait(DEADLINE));
            assert_inherited(runtime.listen(&address));
            assert!(runtime.mailbox(0).unwrap().send(()).is_err());
            drop((connection, handle));
            assert_inherited(runtime.drain(DEADLINE));
        });
        let (_runtime, _handle, connection) = Child::run(all, drop);
        connection.send(b"still here").wait(DEADLINE).unwrap();
        assert_eq!(&connection.recv().wait(DEADLINE).unwrap().unwrap()[..], b"still here");
        drop((connection, _handle));
    });
    parent.finish();
}

fn row_33_a_child_does_not_hide_its_parents_death(net: &Net) {
    let (mut client, conn, mut server) = net.pair("", |server| {
        server.admit();
        // It lives until the test closes the line that both have as standard input.
        let (child, ()) =
            Child::fork((), |()| while rustix::io::read(std::io::stdin(), &mut [0]) == Ok(1) {});
        say(child.0.unwrap().as_raw_nonzero());
        server.echo();
    });
    let child = server.hear();
    server.kill();
    assert!(matches!(client.closed(conn), CloseReason::PeerLost(_)));
    eventually("the address is free", || client.listen(&server.address).is_ok());
    let descriptors = std::fs::read_dir(format!("/proc/{child}/fd")).expect("the child lives");
    let mut targets = descriptors.map(|entry| std::fs::read_link(entry.unwrap().path()).unwrap());
    assert_eq!(targets.find(|target| target.to_string_lossy().contains("sidelane-pool")), None);
}

fn row_33_a_fork_at_any_moment_leaves_no_lock_held(net: &Net) {
    let server = net.server("", Node::echo);
    let parent = Process::client(&server.address, "", |parent| {
        let address = parent.address.clone();
        for round in 0..if is_guest() { 4 } else { 40 } {
            // The control thread is setting this up, and tearing the last one down.
            let conn = parent.connect(&address).unwrap();
            std::thread::sleep(Duration::from_micros(round * 20));
            Child::run((), |()| {
                let mut child = Node::new("");
                let conn = child.dial(&address);
                child.round_trip(conn, b"child");
            });
            parent.established(conn);
            parent.abort(conn);
            parent.closed(conn);
        }
    });
    parent.finish();
}

fn stream_pair(address: &str) -> (Listener, Stream, Stream) {
    let listener = Listener::bind_with(address, &config("")).unwrap();
    let client = Stream::connect_with(listener.local_addr(), &config("")).unwrap();
    let (server, _) = listener.accept().unwrap();
    [&client, &server].iter().for_each(|stream| stream.set_read_timeout(Some(DEADLINE)));
    (listener, client, server)
}

fn row_33_dropping_an_inherited_stream_harms_nobody(net: &Net) {
    let parent = Process::client(&net.address(), "", |node| {
        let (listener, client, server) = stream_pair(&node.address);
        let all = Child::run((listener, client, server.split()), |(listener, client, _halves)| {
            assert_inherited(listener.accept());
            if !node.address.starts_with("shm") {
                assert_inherited((&client).write(b"x"));
            }
        });
        let (listener, mut client, (mut reading, mut writing)) = all;
        let mut byte = [0];
        client.write_all(b"a").unwrap();
        assert_eq!((reading.read(&mut byte).unwrap(), &byte), (1, b"a"));
        writing.write_all(b"b").unwrap();
        assert_eq!((client.read(&mut byte).unwrap(), &byte), (1, b"b"));
        let _second = Stream::connect_with(listener.local_addr(), &config("")).unwrap();
        listener.accept().unwrap();
    });
    parent.finish();
}

fn a_child_can_take_a_stream_over(net: &Net) {
    let parent = Process::client(&net.address(), "", |node| {
        let (_listener, mut client, server) = stream_pair(&node.address);
        let (child, server) = Child::fork(server, |mut server| {
            server.read_exact(&mut [0; 8]).unwrap();
            server.write_all(b"answer").unwrap();
        });
        server.pipe().leave_to_others();
        drop(server);
        client.pipe().check_peer();
        client.write_all(b"question").unwrap();
        assert_eq!(std::io::read_to_string(client).unwrap(), "answer");
        child.finish();
    });
    parent.finish();
}

fn blocks_termination(thread: &std::path::Path) -> bool {
    let status = std::fs::read_to_string(thread.join("status")).unwrap();
    let mask = status.lines().find_map(|line| line.strip_prefix("SigBlk:\t")).unwrap();
    u64::from_str_radix(mask, 16).unwrap() & 1 << (libc::SIGTERM - 1) != 0
}

fn row_34_no_thread_takes_a_blocked_signal(net: &Net) {
    // A child has no thread of the harness's.
    let script = |address: &str| {
        let settings = config("workers.pinning=off");
        let runtime = Runtime::start(&settings, |_| Echo).unwrap();
        let address = runtime.listen(address).unwrap().address().to_string();
        let handle = Handle::spawn(&settings).unwrap();
        let _connection = handle.connect(&address).wait(DEADLINE).unwrap();
        assert!(!blocks_termination("/proc/thread-self".as_ref()), "the caller's mask changed");
        // SAFETY: zeroes are an empty set, and each call only uses that set.
        let signal = unsafe {
            let mut wanted = std::mem::zeroed();
            libc::sigaddset(&raw mut wanted, libc::SIGTERM);
            libc::pthread_sigmask(libc::SIG_BLOCK, &raw const wanted, std::ptr::null_mut());
            kill_process(rustix::process::getpid(), Signal::TERM).unwrap();
            libc::sigwaitinfo(&raw const wanted, std::ptr::null_mut())
        };
        assert_eq!(signal, libc::SIGTERM);
        let threads = Vec::from_iter(std::fs::read_dir("/proc/self/task").unwrap());
        assert!(threads.len() >= 4);
        assert!(threads.into_iter().all(|thread| blocks_termination(&thread.unwrap().path())));
    };
    Child::run(&net.address()[..], script);
}

//! Every kind of future, dropped at each point at which it waits.
//!
//! A future is polled by hand, and the peer is an endpoint of this thread, so it does only what it
//! is told. Afterwards the pool must be whole, and no waker, call or message may be left behind.

use std::pin::Pin;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::task::{Context, Poll, Wake, Waker};
use std::time::Duration;

use sidelane::handle::{Blocking, Connection, Handle, Update};
use sidelane::{CallError, ConnId, Hello, Lag, Piece, RemoteWindow, Rights, TopicOptions, Window};

use crate::harness::*;

tests! {
    ALL: connect_and_accept, receives, sends_and_close, calls, responses_and_allocations,
        one_sided_operations, subscriptions_and_publications;
}

/// Where a future is when it is dropped. One that was never polled has done nothing.
#[derive(Clone, Copy, PartialEq)]
enum Stage {
    Waiting,
    /// What it waits for has happened, but it has not been polled since.
    Woken,
}

const STAGES: [Stage; 2] = [Stage::Waiting, Stage::Woken];
const WINDOW: usize = 2 * MIB;

#[derive(Default)]
struct Flag(AtomicBool);

impl Wake for Flag {
    fn wake(self: Arc<Self>) {
        self.0.store(true, SeqCst);
    }
}

struct Held<'a, T> {
    future: Pin<Box<dyn Future<Output = T> + Send + 'a>>,
    flag: Arc<Flag>,
}

impl<'a, T> Held<'a, T> {
    fn start(future: impl Future<Output = T> + Send + 'a) -> Result<T, Self> {
        let mut held = Self { future: Box::pin(future), flag: Arc::default() };
        let waker = Waker::from(held.flag.clone());
        match held.future.as_mut().poll(&mut Context::from_waker(&waker)) {
            Poll::Ready(value) => Ok(value),
            Poll::Pending => Err(held),
        }
    }

    #[track_caller]
    fn pending(future: impl Future<Output = T> + Send + 'a) -> Self {
        Self::start(future).err().expect("it has to wait")
    }

    /// For an operation that needs nothing of the peer, and so may end within its first poll.
    fn drop_if_pending(future: impl Future<Output = T> + Send + 'a, stage: Stage, peer: &mut Node) {
        if let Err(held) = Self::start(future) {
            held.drop_at(stage, peer, |_| {});
        }
    }

    /// Drops it, after `cause` has had its effect if the stage says so, and else before.
    fn drop_at(self, stage: Stage, peer: &mut Node, cause: impl FnOnce(&mut Node)) {
        let flag = self.flag.clone();
        if stage == Stage::Waiting {
            drop(self);
            cause(peer);
        } else {
            cause(peer);
            eventually("it is woken", || (peer.turn(), flag.0.load(SeqCst)).1);
            drop(self);
        }
        eventually("its waker is let go", || Arc::strong_count(&flag) == 1);
    }
}

struct Rig {
    handle: Handle,
    conn: Connection,
    remote: RemoteWindow,
    window: Window,
    peer: Node,
    theirs: ConnId,
    address: String,
}

/// Blocks on a future while the peer is polled.
#[track_caller]
fn finish<T>(peer: &mut Node, future: impl Future<Output = T> + Send) -> T {
    let (mut future, mut value) = (Box::pin(future), None);
    eventually("the future ends", || {
        peer.turn();
        if let Poll::Ready(ready) = future.as_mut().poll(&mut Context::from_waker(Waker::noop())) {
            value = Some(ready);
        }
        value.is_some()
    });
    value.unwrap()
}

/// Runs a test at each stage with each kind of driver.
fn each(net: &Net, test: impl Fn(&mut Rig, Stage)) {
    let settings = "connection.operations=1 connection.calls=1 connection.ring=8KiB";
    let run = |handle: Handle| {
        let (mut peer, window) = (Node::new(""), Window::new(WINDOW, Rights::ALL).unwrap());
        let address = peer.listen(net.address()).unwrap().address().to_string();
        let counters = || handle.stats().snapshot().workers.remove(0);
        let idle = counters().pool_used_bytes;
        for stage in STAGES {
            let mut connecting = Held::pending(handle.connect(&address));
            let theirs = peer.admit_with(&Hello::new().window(&window));
            let conn = finish(&mut peer, &mut connecting.future).unwrap();
            let remote = conn.window().wait(DEADLINE).unwrap().unwrap();
            let (handle, window, address) = (handle.clone(), window.clone(), address.clone());
            let mut rig = Rig { handle, conn, remote, window, peer, theirs, address };
            test(&mut rig, stage);
            peer = rig.peer;
            eventually("nothing is left behind", || {
                peer.turn();
                peer.seen.retain(|seen| matches!(seen, Seen::Closed(..)));
                let worker = counters();
                let is_clear =
                    |one: &sidelane::stats::Connection| one.open_calls + one.kept_bytes == 0;
                worker.pool_used_bytes == idle && worker.connections.iter().all(is_clear)
            });
            drop(rig.conn);
            assert!(peer.closed(theirs).is_graceful());
        }
    };
    run(super::sleeping(settings));
    run(super::spinning(settings));
    #[cfg(feature = "tokio")]
    {
        let runtime =
            tokio::runtime::Builder::new_multi_thread().worker_threads(1).enable_io().build();
        let runtime = runtime.unwrap();
        run(runtime.block_on(async { Handle::on_tokio(&config(settings)).unwrap() }));
    }
}

fn connect_and_accept(net: &Net) {
    each(net, |Rig { handle, peer, address, .. }, stage| {
        let (connecting, mut accepted) = (Held::pending(handle.connect(&*address)), None);
        let request = peer.request();
        connecting.drop_at(stage, peer, |peer| accepted = peer.accept(request).ok());
        peer.closed(accepted.unwrap());

        let (acceptor, mut client) = (handle.listen(net.address()).unwrap(), None);
        let accepting = Held::pending(acceptor.accept());
        accepting.drop_at(stage, peer, |peer| client = peer.connect(acceptor.address()).ok());
        let conn = finish(peer, acceptor.accept()).unwrap();
        peer.post(client.unwrap(), b"not lost");
        assert_eq!(&finish(peer, conn.recv()).unwrap().unwrap()[..], b"not lost");
    });
}

fn receives(net: &Net) {
    each(net, |Rig { conn, peer, theirs, window, .. }, stage| {
        for body in [payload(10, 0), payload(100 * KIB, 1)] {
            // A second receiver must not be stranded by the one that is dropped.
            let (first, mut second) = (Held::pending(conn.recv()), Held::pending(conn.recv()));
            first.drop_at(stage, peer, |peer| peer.post(*theirs, &body));
            eventually("the other is woken", || (peer.turn(), second.flag.0.load(SeqCst)).1);
            assert!(*finish(peer, &mut second.future).unwrap().unwrap() == body);
        }
        let call = |peer: &mut Node| _ = peer.call(*theirs, 7, b"asked", DEADLINE, 0).unwrap();
        Held::pending(conn.next_call()).drop_at(stage, peer, call);
        finish(peer, conn.next_call()).unwrap().unwrap().fail(1, "no");
        assert!(matches!(peer.response(), (0, Err(CallError::Failed { code: 1, .. }))));
        let grant = |peer: &mut Node| peer.send_window(*theirs, window, b"more").unwrap();
        Held::pending(conn.next_window()).drop_at(stage, peer, grant);
        assert_eq!(finish(peer, conn.next_window()).unwrap().unwrap().1, b"more");
    });
}

/// Sends until a send has to wait, and gives the count and that send.
fn fill<'a>(conn: &'a Connection, body: &'a [u8]) -> (usize, Held<'a, sidelane::Result<()>>) {
    (0..).find_map(|count| Held::start(conn.send(body)).err().map(|held| (count, held))).unwrap()
}

fn sends_and_close(net: &Net) {
    each(net, |Rig { handle, conn, peer, theirs, .. }, stage| {
        for body in [payload(2000, 0), payload(600 * KIB, 1)] {
            let mut sent = 0;
            // Room that was on its way can arrive between the two sends.
            let (waiting, behind_it) = loop {
                let (more, waiting) = fill(conn, &body);
                sent += more;
                let mut buf = handle.alloc(body.len()).wait(DEADLINE).unwrap();
                buf.copy_from_slice(&body);
                match Held::start(conn.send_buf(buf)) {
                    Ok(outcome) => outcome.map(|()| sent += 1).unwrap(),
                    Err(behind_it) => break (waiting, behind_it),
                }
            };
            behind_it.drop_at(Stage::Waiting, peer, |_| {});
            waiting.drop_at(stage, peer, |peer| {
                (0..sent).for_each(|_| assert!(peer.receive() == body))
            });
            finish(peer, conn.send(b"next")).unwrap();
            assert_eq!(peer.receive(), b"next");
        }
        finish(peer, conn.send(b"last")).unwrap();
        Held::pending(conn.close())
            .drop_at(stage, peer, |peer| assert_eq!(peer.receive(), b"last"));
        finish(peer, conn.close()).unwrap();
        assert!(peer.send(*theirs, b"").is_err());
    });
}

fn calls(net: &Net) {
    each(net, |Rig { conn, peer, .. }, stage| {
        let large = payload(100 * KIB, 0);
        let sent = Held::pending(conn.call(1, &large, DEADLINE));
        let unsent = Held::pending(conn.call(2, b"waits for room", DEADLINE));
        let (responder, _, request) = peer.next_call();
        let respond = |peer: &mut Node| peer.respond(responder, &large).unwrap();
        if stage == Stage::Waiting {
            unsent.drop_at(stage, peer, |_| {});
            sent.drop_at(stage, peer, respond);
            assert_eq!(wait_for!(peer, Seen::Cancelled(cancelled) => cancelled), responder);
        } else {
            sent.drop_at(stage, peer, respond);
            unsent.drop_at(stage, peer, |_| {});
        }
        // The dropped call's request is still on loan, so this must not get its memory.
        let next = payload(100 * KIB, 1);
        let mut again = Held::pending(conn.call(3, &next, DEADLINE));
        let (responder, method, _) = peer.next_call();
        peer.respond(responder, b"its own").unwrap();
        assert_eq!((method, &finish(peer, &mut again.future).unwrap()[..]), (3, &b"its own"[..]));
        assert!(*request == large);
    });
}

fn responses_and_allocations(net: &Net) {
    each(net, |Rig { handle, conn, peer, theirs, .. }, stage| {
        peer.call(*theirs, 0, b"", DEADLINE, 0).unwrap();
        let (call, large) = (finish(peer, conn.next_call()).unwrap().unwrap(), vec![0; 3 * MIB]);
        let hoard = || handle.alloc(6 * MIB).wait(DEADLINE).unwrap();
        let hoarded = hoard();
        Held::pending(handle.alloc(3 * MIB)).drop_at(stage, peer, |_| drop(hoarded));
        let hoarded = hoard();
        Held::pending(call.respond(&large)).drop_at(stage, peer, |_| drop(hoarded));
        drop(call);
        assert!(matches!(peer.response(), (0, Err(CallError::Failed { code: u32::MAX, .. }))));
    });
}

fn one_sided_operations(net: &Net) {
    each(net, |Rig { handle, conn, remote, window, peer, .. }, stage| {
        let (theirs, ours) = (payload(WINDOW, 0), payload(WINDOW, 1));
        // An operation after the dropped one ends only when that has.
        let settle = |peer: &mut Node| drop(finish(peer, conn.read(remote, 0, 8)).unwrap());
        // Takes and overwrites all of the pool that is free, but for room to settle with.
        let scribble = || {
            let bufs = std::iter::from_fn(|| Held::start(handle.alloc(MIB / 4 - 64)).ok());
            bufs.map(Result::unwrap).map(|mut buf| (buf.fill(7), buf).1).collect::<Vec<_>>()
        };
        window.write(0, &theirs).unwrap();
        Held::drop_if_pending(conn.read(remote, 0, WINDOW), stage, peer);
        // While that is in flight, this one waits for room.
        drop(Held::start(conn.compare_swap(remote, 0, 0, 0)));
        let scribbled = scribble();
        settle(peer);
        assert!(scribbled.into_iter().all(|buf| buf.iter().all(|byte| *byte == 7)));

        let mut buf = handle.alloc(WINDOW).wait(DEADLINE).unwrap();
        buf.copy_from_slice(&ours);
        Held::drop_if_pending(conn.write(remote, 0, buf), stage, peer);
        drop(scribble());
        settle(peer);
        let mut landed = vec![0; WINDOW];
        window.read(0, &mut landed).unwrap();
        assert!(landed == ours);

        let local = Window::adopt(vec![0; WINDOW], Rights::NONE).unwrap();
        let whole = [Piece { local: 0, remote: 0, len: WINDOW }];
        Held::drop_if_pending(conn.read_many(remote, &local, &whole), stage, peer);
        drop(Held::start(conn.write_many(remote, &local, &[])));
        let mut local = Some(local);
        eventually("the memory comes back, whole", || {
            peer.turn();
            match local.take().unwrap().into_memory::<Vec<u8>>() {
                Ok(memory) => (assert!(memory == ours), true).1,
                Err(refused) => local.replace(refused.buf).is_some(),
            }
        });
    });
}

fn subscriptions_and_publications(net: &Net) {
    each(net, |Rig { handle, conn, peer, theirs, .. }, stage| {
        let topic = peer.topic("news", TopicOptions::new()).unwrap();
        Held::pending(conn.subscribe("news", Lag::Hold)).drop_at(stage, peer, |_| {});
        wait_for!(peer, Seen::Left(..) => ());
        let news = finish(peer, conn.subscribe("news", Lag::Hold)).unwrap();
        Held::pending(news.recv())
            .drop_at(stage, peer, |peer| _ = peer.publish(topic, b"1").unwrap());
        assert!(matches!(finish(peer, news.recv()), Ok(Some(Update::Message { sequence: 1, .. }))));
        peer.close_topic(topic);

        let (ours, body) =
            (handle.topic("ours", TopicOptions::new().backlog(1)).unwrap(), [0; 2000]);
        peer.subscribe(*theirs, "ours", Lag::Hold).unwrap();
        wait_for!(peer, Seen::Subscribed(_) => ());
        // Credit that was on its way must not end the wait.
        let published =
            std::iter::from_fn(|| ours.publish(&body).wait(Duration::from_millis(300)).ok())
                .count();
        let take_all = |peer: &mut Node| {
            (0..published).for_each(|_| wait_for!(peer, Seen::Published(..) => ()))
        };
        Held::pending(ours.publish(&body)).drop_at(stage, peer, take_all);
        assert_eq!(finish(peer, ours.publish(b"next")), Ok(published as u64 + 1));
        assert_eq!(&wait_for!(peer, Seen::Published(_, body) => body)[..], b"next");
    });
}

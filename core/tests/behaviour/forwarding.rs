//! Received messages that are sent on: what is copied, and who is charged.

use std::collections::VecDeque;
use std::time::Instant;

use sidelane::handle::{Blocking, Handle, Update};
use sidelane::{
    ConnId, Endpoint, Error, Event, Hello, KeptMessage, Lag, Payload, Refused, RemoteWindow,
    Responder, Rights, SharedBuf, TopicId, TopicOptions, Window,
};

use crate::harness::*;

tests! {
    ALL: a_message_of_any_size_goes_wherever_a_buffer_does,
        it_is_copied_only_over_shared_memory_and_once_for_all_receivers,
        a_frozen_next_stage_holds_the_origin_back_and_leaves_the_pool_to_others,
        a_message_that_fills_most_of_the_pool_gets_through,
        another_endpoint_copies_it_into_its_own_pool,
        handles_forward_in_every_way;
    TLS: plain_text_reaches_a_reader_of_pools_only_through_an_endpoint_of_its_own;
}

const SIZES: [usize; 5] = [0, 100, 5 * KIB, 100 * KIB, MIB];
const ORIGIN: usize = 0;
const STAGE: usize = 1;
const SINK: usize = 2;

/// An origin, a stage and some sinks, all on this thread.
struct Pipeline {
    nodes: Vec<Node>,
    /// By node: its connection to the stage, and the stage's to it.
    to_stage: Vec<ConnId>,
    from_stage: Vec<ConnId>,
    topic: TopicId,
    /// The nodes from this one on are not polled.
    frozen_from: usize,
}

impl Pipeline {
    fn new(net: &Net, sinks: usize) -> Self {
        let mut nodes: Vec<_> = (0..SINK + sinks).map(|_| Node::new("")).collect();
        let address = nodes[STAGE].listen(net.address()).unwrap().address().to_string();
        let topic = nodes[STAGE].topic("out", TopicOptions::new()).unwrap();
        let frozen_from = nodes.len();
        let mut pipeline = Self { nodes, to_stage: vec![], from_stage: vec![], topic, frozen_from };
        for at in 0..frozen_from {
            pipeline.nodes[at].keeps = true;
            // The stage connects to itself, which keeps the lists in step.
            pipeline.to_stage.push(pipeline.nodes[at].connect(&address).unwrap());
            let request = pipeline.nodes[STAGE].request();
            let conn = pipeline.nodes[STAGE].accept(request).unwrap();
            pipeline.from_stage.push(conn);
            pipeline.until("both sides are connected", |it| {
                it.nodes[STAGE].peer(conn).is_some() && it.nodes[at].peer(it.to_stage[at]).is_some()
            });
        }
        pipeline
    }

    #[track_caller]
    fn until(&mut self, what: &str, mut condition: impl FnMut(&mut Self) -> bool) {
        let start = Instant::now();
        while !condition(self) {
            assert!(start.elapsed() < DEADLINE, "never happened: {what}");
            if self.nodes[..self.frozen_from].iter_mut().map(Node::turn).sum::<usize>() == 0 {
                std::thread::yield_now();
            }
        }
    }

    /// A node's next message, request, response or publication.
    #[track_caller]
    fn arrival(&mut self, at: usize) -> KeptMessage {
        let mut found = None;
        self.until("a message arrives", |it| {
            found = next_body(&mut it.nodes[at].seen);
            found.is_some()
        });
        found.unwrap()
    }

    /// Has the origin send this, and the stage keep it.
    fn feed(&mut self, body: &[u8]) -> KeptMessage {
        self.send_from_origin(body);
        self.arrival(STAGE)
    }

    fn send_from_origin(&mut self, body: &[u8]) {
        self.until("there is room", |it| it.nodes[ORIGIN].send(it.to_stage[ORIGIN], body).is_ok());
        self.nodes[ORIGIN].flush();
    }

    fn subscribe(&mut self, at: usize, lag: Lag) {
        let count = self.nodes[STAGE].subscribers(self.topic).count();
        self.nodes[at].subscribe(self.to_stage[at], "out", lag).unwrap();
        self.until("it has joined", |it| it.nodes[STAGE].subscribers(it.topic).count() > count);
    }

    /// Has the first sink make a call, which the stage then owes.
    fn call_stage(&mut self) -> Responder {
        self.nodes[SINK].call(self.to_stage[SINK], 0, b"", DEADLINE, 0).unwrap();
        self.until("the call arrives", |it| {
            it.nodes[STAGE].seen.iter().any(|seen| matches!(seen, Seen::Call(..)))
        });
        self.nodes[STAGE].next_call().0
    }

    /// The bytes of the stage's pool that are in use, and those of them that connections hold.
    fn usage(&self) -> (usize, usize) {
        let counters = self.nodes[STAGE].counters();
        (counters.pool_used_bytes as usize, counters.pool_connection_bytes as usize)
    }

    #[track_caller]
    fn await_empty_pool(&mut self) {
        self.frozen_from = self.nodes.len();
        self.until("the pool is empty", |it| it.usage() == (0, 0));
        assert_eq!(self.nodes[STAGE].counters().holders, []);
    }
}

fn next_body(seen: &mut VecDeque<Seen>) -> Option<KeptMessage> {
    std::iter::from_fn(|| seen.pop_front()).find_map(|seen| match seen {
        Seen::Kept(body) | Seen::Call(_, _, body) | Seen::Published(_, body) => Some(body),
        Seen::Response(_, result) => Some(result.unwrap()),
        Seen::Closed(_, reason, _) => panic!("{reason}"),
        _ => None,
    })
}

#[derive(Clone, Copy)]
enum Way {
    Send(ConnId),
    Call(ConnId),
    Respond(Responder),
    Publish(TopicId),
    Write(RemoteWindow),
}

impl Way {
    fn take<B: Payload>(self, stage: &mut Endpoint, body: B) -> Result<(), Refused<B>> {
        match self {
            Self::Send(conn) => stage.send_buf(conn, body),
            Self::Call(conn) => stage.call_buf(conn, 0, body, 10 * DEADLINE, 0).map(drop),
            Self::Respond(to) => stage.respond_buf(to, body),
            Self::Publish(topic) => stage.publish_buf(topic, body).map(drop),
            Self::Write(window) => stage.write_notify(&window, 0, body, 0, 0),
        }
    }
}

fn a_message_of_any_size_goes_wherever_a_buffer_does(net: &Net) {
    let mut it = Pipeline::new(net, 1);
    it.subscribe(SINK, Lag::Hold);
    let (sink, window) = (it.from_stage[SINK], Window::new(MIB, Rights::ALL).unwrap());
    it.nodes[SINK].send_window(it.to_stage[SINK], &window, b"").unwrap();
    it.until("the window arrives", |it| {
        it.nodes[STAGE].seen.iter().any(|seen| matches!(seen, Seen::Window(..)))
    });
    let remote = wait_for!(it.nodes[STAGE], Seen::Window(window, _) => window);
    for (seed, len) in SIZES.into_iter().cycle().take(SIZES.len() * 5 * 4).enumerate() {
        let way = match seed / SIZES.len() % 5 {
            0 => Way::Send(sink),
            1 => Way::Call(sink),
            2 => Way::Respond(it.call_stage()),
            3 => Way::Publish(it.topic),
            _ => Way::Write(remote),
        };
        let body = payload(len, seed);
        match seed / SIZES.len() / 5 {
            0 => forward_in_handler(&mut it, &body, way),
            form => {
                let (kept, stage) = (it.feed(&body), &mut it.nodes[STAGE]);
                match form {
                    1 => way.take(stage, kept).unwrap(),
                    2 => way.take(stage, &kept).unwrap(),
                    _ => way.take(stage, SharedBuf::from(kept)).unwrap(),
                }
            }
        }
        if let Way::Write(_) = way {
            it.until("the write lands", |it| {
                it.nodes[SINK].seen.drain(..).any(|seen| matches!(seen, Seen::Notified(_)))
            });
            let mut landed = vec![0; len];
            window.read(0, &mut landed).unwrap();
            assert!(landed == body, "case {seed}");
        } else {
            assert!(it.arrival(SINK)[..] == body, "case {seed}");
        }
        it.await_empty_pool();
    }
}

fn forward_in_handler(it: &mut Pipeline, body: &[u8], way: Way) {
    it.send_from_origin(body);
    let mut is_forwarded = false;
    eventually("the message comes", || {
        it.nodes[ORIGIN].turn();
        it.nodes[STAGE].poll(|stage, event| {
            if let Event::Message(message) = event {
                way.take(stage, message).unwrap();
                is_forwarded = true;
            }
        });
        is_forwarded
    });
}

fn it_is_copied_only_over_shared_memory_and_once_for_all_receivers(net: &Net) {
    let (mut it, len) = (Pipeline::new(net, 3), 256 * KIB);
    (SINK..SINK + 3).for_each(|at| it.subscribe(at, Lag::Hold));
    let own_pool = file_position(&it.nodes[STAGE].alloc(1).unwrap()).0;
    for is_published in [true, false] {
        let body = payload(len, usize::from(is_published));
        let kept = it.feed(&body);
        assert_eq!(file_position(&kept).0 != own_pool, net.is_shm());
        assert_eq!(it.usage().0, if net.is_shm() { 0 } else { len });
        // With the rest of the pool taken, there is nowhere to copy it to.
        let stage = &mut it.nodes[STAGE];
        let room = stage.alloc(len).ok().filter(|_| net.is_shm());
        let rest: Vec<_> = std::iter::from_fn(|| stage.alloc(64 * KIB).ok()).collect();
        drop(room);
        if is_published {
            stage.publish_buf(it.topic, kept).unwrap();
            drop(rest);
        } else {
            it.from_stage[SINK..].iter().for_each(|sink| stage.send_buf(*sink, &kept).unwrap());
            drop(rest);
            assert_eq!(it.usage(), (len, len), "it counts once, while it is kept and lent");
            drop(kept);
        }
        for at in SINK..SINK + 3 {
            let arrived = it.arrival(at);
            assert!(arrived[..] == body);
            assert_eq!(file_position(&arrived).0 == own_pool, net.is_shm());
        }
        it.await_empty_pool();
    }
}

fn a_frozen_next_stage_holds_the_origin_back_and_leaves_the_pool_to_others(net: &Net) {
    const LEN: usize = 128 * KIB;
    // Twice what the stage's pool holds.
    const COUNT: usize = 128;
    let noise = payload(LEN + COUNT, 0);
    let body = |number: usize| &noise[number..][..LEN];
    for is_published in [false, true] {
        let mut it = Pipeline::new(net, 2);
        let frozen = SINK + 1;
        it.subscribe(frozen, Lag::Hold);
        it.frozen_from = frozen;
        let way =
            if is_published { Way::Publish(it.topic) } else { Way::Send(it.from_stage[frozen]) };
        let (mut sent, mut waiting) = (0, VecDeque::new());
        // Says whether anything has moved. The stage keeps all that it cannot forward.
        let mut step = |it: &mut Pipeline| {
            let before = (sent, waiting.len());
            while sent < COUNT && it.nodes[ORIGIN].send(it.to_stage[ORIGIN], body(sent)).is_ok() {
                sent += 1;
            }
            waiting.extend(std::iter::from_fn(|| next_body(&mut it.nodes[STAGE].seen)));
            while let Some(message) = waiting.pop_front() {
                let address = message.as_ptr();
                if let Err(Refused { error, buf }) = way.take(&mut it.nodes[STAGE], message) {
                    assert_eq!((error, buf.as_ptr(), buf.len()), (Error::Full, address, LEN));
                    waiting.push_front(buf);
                    break;
                }
            }
            (before != (sent, waiting.len()), sent, waiting.len())
        };
        let mut quiet_turns = 0;
        it.until("the origin is held back", |it| {
            let (has_moved, sent, waiting) = step(it);
            assert!(sent < COUNT, "nothing held it back");
            quiet_turns = if has_moved || waiting == 0 { 0 } else { quiet_turns + 1 };
            quiet_turns == 200
        });
        assert!(it.usage().0 <= 6 * MIB, "{:?}", it.usage());
        it.nodes[STAGE].send(it.from_stage[SINK], body(0)).unwrap();
        assert!(it.arrival(SINK)[..] == *body(0));

        it.frozen_from += 1;
        let mut received = 0;
        it.until("all have arrived", |it| {
            step(it);
            while let Some(message) = next_body(&mut it.nodes[frozen].seen) {
                assert!(message[..] == *body(received), "message {received}");
                received += 1;
            }
            received == COUNT
        });
        it.await_empty_pool();
    }
}

fn a_message_that_fills_most_of_the_pool_gets_through(net: &Net) {
    let mut it = Pipeline::new(net, 2);
    it.subscribe(SINK, Lag::Hold);
    it.subscribe(SINK + 1, Lag::Disconnect);
    let (body, sink) = (payload(5 * MIB, 0), it.from_stage[SINK]);
    let responder = it.call_stage();
    for way in [Way::Send(sink), Way::Call(sink), Way::Respond(responder), Way::Publish(it.topic)] {
        let kept = it.feed(&body);
        way.take(&mut it.nodes[STAGE], kept).unwrap();
        assert!(it.arrival(SINK)[..] == body);
        if let Way::Publish(_) = way {
            assert!(it.arrival(SINK + 1)[..] == body);
        }
        it.await_empty_pool();
    }
}

fn another_endpoint_copies_it_into_its_own_pool(net: &Net) {
    let (mut first, mut second) = (Pipeline::new(net, 0), Pipeline::new(net, 2));
    for (seed, len) in SIZES.into_iter().enumerate() {
        let (body, sinks) = (payload(len, seed), second.from_stage[SINK..].to_vec());
        let kept = first.feed(&body);
        let stage = &mut second.nodes[STAGE];
        if len == MIB {
            let all: Vec<_> = std::iter::from_fn(|| stage.alloc(64 * KIB).ok()).collect();
            assert_eq!(stage.send_buf(sinks[0], &kept).unwrap_err().error, Error::Full);
            let refused = stage.publish_buf(second.topic, &kept).unwrap_err();
            assert_eq!(refused.error, Error::PoolEmpty);
            drop(all);
        }
        stage.send_buf(sinks[0], &kept).unwrap();
        stage.send_buf(sinks[1], kept).unwrap();
        assert!(second.usage().0 <= len.next_multiple_of(64), "one copy serves both");
        first.await_empty_pool();
        assert!(second.arrival(SINK)[..] == body && second.arrival(SINK + 1)[..] == body);
        second.await_empty_pool();
    }
}

fn plain_text_reaches_a_reader_of_pools_only_through_an_endpoint_of_its_own(net: &Net) {
    let (mut private, body) = (Pipeline::new(net, 0), payload(MIB, 0));
    let local = Net::new(sidelane::Transport::Shm);
    let mut open = Pipeline::new(&local, 1);
    let kept = private.feed(&body);
    let private_pool = file_position(&kept).0;
    open.nodes[STAGE].send_buf(open.from_stage[SINK], kept).unwrap();
    let arrived = open.arrival(SINK);
    let open_pool = file_position(&open.nodes[STAGE].alloc(1).unwrap()).0;
    assert!(arrived[..] == body && file_position(&arrived).0 == open_pool);
    assert_ne!(open_pool, private_pool);
}

fn handles_forward_in_every_way(net: &Net) {
    let [origin, stage, sink] =
        [(); 3].map(|()| Handle::spawn(&config("workers.pinning=off")).unwrap());
    let acceptor = stage.listen(net.address()).unwrap();
    let [(source, upstream), (drain, downstream)] = [&origin, &sink].map(|peer| {
        std::thread::scope(|scope| {
            let accepted = scope.spawn(|| {
                stage.accept(acceptor.request().wait(DEADLINE).unwrap(), &Hello::new()).unwrap()
            });
            (peer.connect(acceptor.address()).wait(DEADLINE).unwrap(), accepted.join().unwrap())
        })
    });
    let topic = stage.topic("out", TopicOptions::new()).unwrap();
    let updates = drain.subscribe("out", Lag::Hold).wait(DEADLINE).unwrap();
    let bodies: Vec<_> = (0..40).map(|seed| payload(SIZES[seed % SIZES.len()], seed)).collect();
    std::thread::scope(|scope| {
        scope.spawn(|| {
            for body in &bodies {
                assert!(source.call(0, body, DEADLINE).wait(DEADLINE).unwrap()[..] == *body);
            }
        });
        scope.spawn(|| {
            for _ in &bodies {
                let mut call = upstream.next_call().wait(DEADLINE).unwrap().unwrap();
                let request = call.take_body();
                downstream.send_buf(&request).wait(DEADLINE).unwrap();
                topic.publish_buf(&request).wait(DEADLINE).unwrap();
                let response = downstream.call_buf(0, request, DEADLINE).wait(DEADLINE).unwrap();
                call.respond_buf(response).wait(DEADLINE).unwrap();
            }
        });
        for body in &bodies {
            assert!(drain.recv().wait(DEADLINE).unwrap().unwrap()[..] == *body);
            let update = updates.recv().wait(DEADLINE).unwrap();
            assert!(
                matches!(update, Some(Update::Message { message, .. }) if message[..] == *body)
            );
            let mut call = drain.next_call().wait(DEADLINE).unwrap().unwrap();
            let request = call.take_body();
            call.respond_buf(request).wait(DEADLINE).unwrap();
        }
    });
    eventually("the pool is empty", || stage.stats().snapshot().workers[0].pool_used_bytes == 0);
}

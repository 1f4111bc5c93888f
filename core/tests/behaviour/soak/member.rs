//! One process of the soak: an endpoint, and beside it a handle.

use std::collections::{HashMap, HashSet, VecDeque};
use std::sync::mpsc;
use std::time::{Duration, Instant};

use sidelane::{
    CloseReason, ConnId, ConnectOptions, Error, Hello, KeptMessage, Lag, Outcome, RemoteWindow,
    Rights, TopicId, TopicOptions, Window,
};

use super::visitor::Visitor;
use super::{TABLE, TOPIC, check_response, message, report};
use crate::harness::*;

#[derive(Default)]
struct Flow {
    /// 0 for a handle's connection, which carries no plain messages.
    salt: u64,
    /// Where it leads, if this side made it.
    target: Option<String>,
    window: Option<RemoteWindow>,
    is_open: bool,
    is_full: bool,
    sent: u64,
    received: u64,
}

struct Member<'a> {
    node: &'a mut Node,
    flows: HashMap<ConnId, Flow>,
    kept: VecDeque<(KeptMessage, u64, u64)>,
    table: Window,
    topic: TopicId,
    published: u64,
    /// The tokens of its open calls, each of which is also the salt of its request.
    calls: HashSet<u64>,
    /// The next update's number. It follows one peer's topic at a time.
    following: Option<u64>,
    visitor: Visitor,
    random: fastrand::Rng,
    is_resting: bool,
}

impl Member<'_> {
    fn dial(&mut self, target: String) {
        let salt = self.random.u64(..);
        let hello = Hello::new().data(&salt.to_le_bytes()).window(&self.table);
        let conn = self
            .node
            .connect_with(&target, &ConnectOptions::new().hello(hello).wait_for_listener(DEADLINE))
            .unwrap();
        self.flows.insert(conn, Flow { salt, target: Some(target), ..Flow::default() });
    }

    /// A kept message is checked when it is let go, so a reuse of its memory shows too.
    fn check_kept(&mut self, leave: usize) {
        while self.kept.len() > leave {
            let (kept, salt, n) = self.kept.pop_front().unwrap();
            if kept[..] != message(salt, n) {
                report("corrupt");
            }
        }
    }

    fn pass(&mut self, sequences: std::ops::Range<u64>) {
        let next = self.following.as_mut().unwrap();
        report(if std::mem::replace(next, sequences.end) == sequences.start {
            "update"
        } else {
            "misordered"
        });
    }

    fn on_event(&mut self, seen: Seen) {
        match seen {
            Seen::Request(request) => {
                let salt = u64::from_le_bytes(request.peer().data[..].try_into().unwrap());
                self.flows
                    .insert(self.node.accept(request).unwrap(), Flow { salt, ..Flow::default() });
            }
            Seen::Connected(conn, window) => {
                let flow = self.flows.get_mut(&conn).unwrap();
                (flow.is_open, flow.window) = (true, window);
            }
            Seen::Writable(conn) => self.flows.get_mut(&conn).unwrap().is_full = false,
            Seen::Kept(kept) => {
                let flow = self.flows.get_mut(&kept.conn()).unwrap();
                if kept.header() != flow.received.to_le_bytes() {
                    report("misordered");
                }
                self.kept.push_back((kept, flow.salt, flow.received));
                flow.received += 1;
            }
            Seen::Done(offset, Ok(Outcome::Read(buf)))
                if buf[..] != payload(TABLE, 0)[offset as usize..] =>
            {
                report("corrupt")
            }
            Seen::Call(responder, _, request) => match self.node.respond(responder, &request) {
                Err(Error::PoolEmpty) => self.node.fail(responder, 0, "no room").unwrap(),
                outcome => assert!(matches!(outcome, Ok(()) | Err(Error::Closed))),
            },
            Seen::Response(token, result) if self.calls.remove(&token) => {
                check_response(token, result)
            }
            Seen::Response(..) => report("misordered"),
            Seen::Subscribed(first) => self.following = Some(first),
            Seen::Published(sequence, update) => {
                self.pass(sequence..sequence + 1);
                self.kept.push_back((update, 0, sequence));
            }
            Seen::Missed(sequences) => self.pass(sequences),
            Seen::Unsubscribed(_) => self.following = None,
            Seen::Closed(conn, reason, _) => {
                let Flow { salt, target, sent, received, is_open, .. } =
                    self.flows.remove(&conn).unwrap();
                match reason {
                    CloseReason::Local | CloseReason::PeerClosed if salt == 0 => {}
                    CloseReason::Local | CloseReason::PeerClosed if is_open => {
                        report(format!("graceful {salt} {sent} {received}"))
                    }
                    CloseReason::Local | CloseReason::PeerLost(_) => {
                        report(format!("broken {received}"))
                    }
                    other => report(format!("hang {other}")),
                }
                target
                    .filter(|_| !self.is_resting)
                    .into_iter()
                    .for_each(|target| self.dial(target));
            }
            _ => {}
        }
    }

    /// Says whether it did anything.
    fn turn(&mut self) -> bool {
        let mut is_busy = self.node.turn() > 0 || !self.kept.is_empty();
        while let Some(seen) = self.node.seen.pop_front() {
            self.on_event(seen);
        }
        self.check_kept(self.kept.len() / 2);
        for (conn, flow) in self.flows.iter_mut().filter(|(_, flow)| flow.is_open && !flow.is_full)
        {
            for _ in 0..if flow.salt == 0 { 0 } else { self.random.u32(1..20) } {
                flow.is_full = self
                    .node
                    .send_with_header(
                        *conn,
                        &flow.sent.to_le_bytes(),
                        &message(flow.salt, flow.sent),
                    )
                    .is_err();
                flow.sent += u64::from(!flow.is_full);
            }
            match (self.random.u32(..500), &flow.window, self.random.usize(..TABLE)) {
                (0, ..) => self.node.close(*conn),
                (1..10, Some(window), offset) => {
                    _ = self
                        .node
                        .alloc(TABLE - offset)
                        .map(|buf| self.node.read(window, offset, buf, offset as u64))
                }
                (10..60, ..) if self.calls.len() < 100 => {
                    let token = self.random.u64(..);
                    let call = self.node.call(*conn, 0, &message(token, 0), DEADLINE / 2, token);
                    self.calls.extend(call.as_ref().map(|_| token));
                    call.into_iter()
                        .filter(|_| token.is_multiple_of(8))
                        .for_each(|call| _ = self.node.cancel(call));
                }
                (60..120, ..) => {
                    let published = self.node.publish(self.topic, &message(0, self.published + 1));
                    self.published = published.unwrap_or(self.published);
                }
                (120..130, ..) if self.following.is_none() && flow.salt != 0 => {
                    let lag = if self.random.bool() { Lag::Hold } else { Lag::Skip };
                    self.following = self.node.subscribe(*conn, TOPIC, lag).ok().map(|_| 0);
                }
                _ => {}
            }
            is_busy = true;
        }
        is_busy
    }

    /// The pool's free bytes, the descriptors, and the mappings.
    fn holdings(&mut self) -> (usize, (usize, usize)) {
        (self.node.pool_free(), resources(std::process::id()))
    }
}

pub fn take_part(node: &mut Node) {
    let (seed, (sender, orders), waker) = (hear().parse().unwrap(), mpsc::channel(), node.waker());
    std::thread::spawn(move || {
        while sender.send(hear()).is_ok() {
            waker.wake_by_ref()
        }
    });
    let table = Window::new(TABLE, Rights::READ).unwrap();
    table.write(0, &payload(TABLE, 0)).unwrap();
    node.keeps = true;
    let random = fastrand::Rng::with_seed(seed);
    let (topic, visitor) =
        (node.topic(TOPIC, TopicOptions::new().backlog(100)).unwrap(), Visitor::new());
    let mut member = Member {
        node,
        flows: HashMap::new(),
        kept: VecDeque::new(),
        table,
        topic,
        published: 0,
        calls: HashSet::new(),
        following: None,
        visitor,
        random,
        is_resting: false,
    };
    let (free, (descriptors, mappings)) = member.holdings();
    // Each endpoint's first connection opens a completion channel or an epoll set, which stays.
    let descriptors = descriptors + 2 * usize::from(!member.node.address.starts_with("shm"));
    loop {
        let is_busy = member.turn();
        match orders.try_recv().as_deref() {
            Ok("rest") => {
                member.is_resting = true;
                member.visitor.rest();
                member
                    .flows
                    .iter()
                    .filter(|(_, flow)| flow.target.is_some())
                    .for_each(|(conn, _)| member.node.close(*conn));
            }
            Ok("audit") => {
                let (start, mut is_tidy) = (Instant::now(), false);
                while !is_tidy && start.elapsed() < DEADLINE * 5 / 6 {
                    if !member.turn() {
                        member.node.wait(Some(Duration::from_millis(5)));
                    }
                    is_tidy = member.flows.is_empty()
                        && member.calls.is_empty()
                        && member.visitor.is_tidy()
                        && matches!(member.holdings(), (now, (open, mapped)) if now == free && open <= descriptors && mapped == mappings);
                }
                report(match (is_tidy, member.flows.len()) {
                    (true, _) => "audited".to_owned(),
                    (false, 0) => format!(
                        "leak {:?}, from {:?}\naudited",
                        member.holdings(),
                        (free, descriptors, mappings)
                    ),
                    (false, open) => format!("hang of {open} connections\naudited"),
                });
            }
            Ok(target) => {
                member.is_resting = false;
                member.dial(target.to_owned());
                member.visitor.visit(target.to_owned());
            }
            Err(_) if is_busy => {}
            Err(_) => member.node.wait(None),
        }
    }
}

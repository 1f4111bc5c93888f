//! An endpoint that a test can drive one step at a time.

use std::collections::VecDeque;
use std::ops::{Deref, DerefMut, Range};
use std::time::{Duration, Instant};

use sidelane::{
    Buf, CallError, CloseReason, ConnId, Ending, Endpoint, Error, Event, Hello, KeptMessage,
    Outcome, RemoteWindow, Request, Responder,
};

use super::{DEADLINE, config};

/// An event that owns its data.
#[derive(Debug)]
pub enum Seen {
    Message(ConnId, Vec<u8>, Vec<u8>),
    Kept(KeptMessage),
    Window(RemoteWindow, Vec<u8>),
    Notified(u32),
    Other(Event<'static>),
    Request(Request),
    Connected(ConnId, Option<RemoteWindow>),
    Done(u64, sidelane::Result<Outcome>),
    Writable(ConnId),
    Closed(ConnId, CloseReason, Option<ConnId>),
    Revoked(sidelane::Result<()>),
    Stalled,
    Resumed,
    Draining(ConnId),
    Transferred(u64, sidelane::Result<()>),
    Call(Responder, u32, KeptMessage),
    Response(u64, Result<KeptMessage, CallError>),
    Cancelled(Responder),
    Finished,
    Subscribed(u64),
    Published(u64, KeptMessage),
    Missed(Range<u64>),
    Unsubscribed(Ending),
    Joined(ConnId),
    Left(ConnId, Ending),
    TopicReady,
}

pub struct Node {
    pub endpoint: Endpoint,
    pub seen: VecDeque<Seen>,
    /// Whether messages are kept instead of copied.
    pub keeps: bool,
    /// In a server process, where it listens. In a client process, where to connect.
    pub address: String,
    /// The window in the hello of the peer that connected last.
    pub hello_window: Option<RemoteWindow>,
}

/// Waits for the first event that matches, leaving the others where they are.
macro_rules! wait_for {
    ($node:expr, $pattern:pat $(if $guard:expr)? => $value:expr) => {
        match $node.take(stringify!($pattern), |seen| {
            #[allow(unused_variables)]
            let matches = matches!(seen, $pattern $(if $guard)?);
            matches
        }) {
            #[allow(unused_variables)]
            $pattern => $value,
            _ => unreachable!(),
        }
    };
}
pub(crate) use wait_for;

impl Node {
    pub fn new(settings: &str) -> Self {
        let endpoint = Endpoint::new(&config(settings)).unwrap();
        Self {
            endpoint,
            seen: VecDeque::new(),
            keeps: false,
            address: String::new(),
            hello_window: None,
        }
    }

    pub fn turn(&mut self) -> usize {
        self.endpoint.poll(|endpoint, event| {
            self.seen.push_back(match event {
                Event::Message(message) if self.keeps => Seen::Kept(endpoint.keep(message)),
                Event::Message(message) => {
                    assert!(message.as_ptr().addr().is_multiple_of(8));
                    Seen::Message(message.conn(), message.header().to_vec(), message.to_vec())
                }
                Event::Window { window, header, .. } => Seen::Window(window, header.to_vec()),
                Event::Notified { notice, .. } => Seen::Notified(notice),
                Event::Request(request) => Seen::Request(request),
                Event::Connected { conn, window, .. } => Seen::Connected(conn, window),
                Event::Done { token, result, .. } => Seen::Done(token, result),
                Event::Writable { conn, .. } => Seen::Writable(conn),
                Event::Closed { conn, reason, successor, .. } => {
                    Seen::Closed(conn, reason, successor)
                }
                Event::Revoked { result, .. } => Seen::Revoked(result),
                Event::Stalled { .. } => Seen::Stalled,
                Event::Resumed { .. } => Seen::Resumed,
                Event::Draining { conn, .. } => Seen::Draining(conn),
                Event::Transferred { token, result, .. } => Seen::Transferred(token, result),
                Event::Call { responder, method, body, .. } => {
                    Seen::Call(responder, method, endpoint.keep(body))
                }
                Event::Response { token, result, .. } => {
                    Seen::Response(token, result.map(|body| endpoint.keep(body)))
                }
                Event::Cancelled { responder, .. } => Seen::Cancelled(responder),
                Event::Subscribed { first, .. } => Seen::Subscribed(first),
                Event::Published { sequence, message, .. } => {
                    Seen::Published(sequence, endpoint.keep(message))
                }
                Event::Missed { sequences, .. } => Seen::Missed(sequences),
                Event::Unsubscribed { reason, .. } => Seen::Unsubscribed(reason),
                Event::Joined { conn, .. } => Seen::Joined(conn),
                Event::Left { conn, reason, .. } => Seen::Left(conn, reason),
                Event::TopicReady { .. } => Seen::TopicReady,
                Event::PoolReady => Seen::Other(Event::PoolReady),
                Event::Drained => Seen::Other(Event::Drained),
                Event::CallFinished { .. } => Seen::Finished,
                other => panic!("unknown event {other:?}"),
            });
        })
    }

    /// Polls, and sleeps in between with no timer but the deadline, so a lost wake-up fails.
    #[track_caller]
    pub fn until(&mut self, what: &str, mut condition: impl FnMut(&mut Self) -> bool) {
        let deadline = Instant::now() + DEADLINE;
        let mut is_idle = false;
        while !condition(self) {
            if is_idle {
                self.endpoint.wait(Some(deadline.saturating_duration_since(Instant::now())));
            }
            let last = || self.seen.iter().rev().take(4).map(Seen::brief).collect::<Vec<_>>();
            assert!(
                Instant::now() < deadline,
                "never happened: {what}; the last events were {:?}",
                last()
            );
            is_idle = self.turn() == 0;
        }
    }

    /// Polls for a while, to give something that must not happen its chance.
    pub fn linger(&mut self, time: Duration) {
        let end = Instant::now() + time;
        while let Some(left) = end.checked_duration_since(Instant::now()) {
            self.endpoint.wait(Some(left));
            self.turn();
        }
    }

    #[track_caller]
    pub fn take(&mut self, what: &str, wanted: impl Fn(&Seen) -> bool) -> Seen {
        self.until(what, |node| node.seen.iter().any(&wanted));
        self.seen.remove(self.seen.iter().position(wanted).unwrap()).unwrap()
    }

    #[track_caller]
    pub fn next(&mut self) -> Seen {
        self.take("any event", |_| true)
    }

    #[track_caller]
    pub fn established(&mut self, conn: ConnId) -> ConnId {
        match self.take(
            "the end of set-up",
            |seen| matches!(seen, Seen::Connected(id, _) | Seen::Closed(id, ..) if *id == conn),
        ) {
            Seen::Connected(_, window) => self.hello_window = window,
            other => panic!("{other:?}"),
        }
        conn
    }

    #[track_caller]
    pub fn dial(&mut self, address: &str) -> ConnId {
        let conn = self.connect(address).unwrap();
        self.established(conn)
    }

    /// Why connecting to `address` fails.
    #[track_caller]
    pub fn refusal(&mut self, address: &str) -> CloseReason {
        let conn = self.connect(address).unwrap();
        self.closed(conn)
    }

    #[track_caller]
    pub fn request(&mut self) -> Request {
        wait_for!(self, Seen::Request(request) => request)
    }

    #[track_caller]
    pub fn admit(&mut self) -> ConnId {
        self.admit_with(&Hello::new())
    }

    #[track_caller]
    pub fn admit_with(&mut self, hello: &Hello) -> ConnId {
        let request = self.request();
        let conn = self.accept_with(request, hello).unwrap();
        self.established(conn)
    }

    #[track_caller]
    pub fn closed(&mut self, conn: ConnId) -> CloseReason {
        wait_for!(self, Seen::Closed(id, reason, _) if *id == conn => reason)
    }

    #[track_caller]
    pub fn receive(&mut self) -> Vec<u8> {
        wait_for!(self, Seen::Message(_, _, body) => body)
    }

    #[track_caller]
    pub fn done(&mut self, token: u64) -> sidelane::Result<Outcome> {
        let (ended, result) = wait_for!(self, Seen::Done(token, result) => (token, result));
        assert_eq!(ended, token);
        result
    }

    /// Repeats a call after each `Writable` until it is not refused for lack of room.
    #[track_caller]
    pub fn insist(
        &mut self,
        mut call: impl FnMut(&mut Endpoint) -> sidelane::Result<()>,
    ) -> sidelane::Result<()> {
        loop {
            match call(&mut self.endpoint) {
                Err(Error::Full) => {
                    self.until("room", |node| {
                        node.seen
                            .iter()
                            .any(|seen| matches!(seen, Seen::Writable(_) | Seen::Closed(..)))
                    });
                    self.seen.retain(|seen| !matches!(seen, Seen::Writable(_)));
                    self.turn();
                }
                outcome => return outcome,
            }
        }
    }

    /// Sends and flushes, since a test may block on something else next.
    #[track_caller]
    pub fn post(&mut self, conn: ConnId, body: &[u8]) {
        self.insist(|endpoint| endpoint.send(conn, body)).unwrap();
        self.flush();
    }

    /// Sends until there is no room, and says how many messages that took.
    #[track_caller]
    pub fn fill(&mut self, conn: ConnId, body: impl Fn(usize) -> Vec<u8>) -> usize {
        (0..)
            .find(|n| {
                self.send(conn, &body(*n))
                    .inspect_err(|error| assert_eq!(*error, Error::Full))
                    .is_err()
            })
            .unwrap()
    }

    #[track_caller]
    pub fn round_trip(&mut self, conn: ConnId, body: &[u8]) {
        self.post(conn, body);
        let echo = wait_for!(self, Seen::Message(id, _, body) if *id == conn => body);
        assert!(echo == body, "the echo of {} bytes differs", body.len());
    }

    #[track_caller]
    pub fn next_call(&mut self) -> (Responder, u32, KeptMessage) {
        wait_for!(self, Seen::Call(responder, method, body) => (responder, method, body))
    }

    #[track_caller]
    pub fn response(&mut self) -> (u64, Result<Vec<u8>, CallError>) {
        wait_for!(self, Seen::Response(token, result) => (token, result.map(|body| body.to_vec())))
    }

    /// The RDMA device that carries an open connection.
    pub fn device(&self, conn: ConnId) -> Option<sidelane::doctor::Device> {
        sidelane::doctor::describe(self, conn).unwrap().device
    }

    pub fn has_atomics(&self, conn: ConnId) -> bool {
        self.device(conn).is_none_or(|device| device.has_atomics)
    }

    pub fn counters(&self) -> sidelane::stats::Worker {
        self.stats().snapshot().workers.remove(0)
    }

    pub fn buf(&mut self, bytes: &[u8]) -> Buf {
        let mut buf = self.alloc(bytes.len()).unwrap();
        buf.copy_from_slice(bytes);
        buf
    }

    #[track_caller]
    pub fn fetch(&mut self, window: &RemoteWindow, offset: usize, len: usize) -> Vec<u8> {
        let buf = self.alloc(len).unwrap();
        self.read(window, offset, buf, 0).unwrap();
        let Ok(Outcome::Read(buf)) = self.done(0) else { panic!("the read failed") };
        buf.to_vec()
    }

    #[track_caller]
    pub fn store(
        &mut self,
        window: &RemoteWindow,
        offset: usize,
        bytes: &[u8],
    ) -> sidelane::Result<()> {
        let buf = self.buf(bytes);
        self.write(window, offset, buf, 0)?;
        self.done(0).map(drop)
    }

    /// Accepts everyone and sends everything back, for as long as the process lives.
    pub fn echo(&mut self) {
        loop {
            if self.seen.is_empty() && self.turn() == 0 {
                self.endpoint.wait(None);
            }
            match self.seen.pop_front() {
                Some(Seen::Request(request)) => drop(self.accept(request)),
                Some(Seen::Message(conn, header, body)) => {
                    drop(self.insist(|endpoint| endpoint.send_with_header(conn, &header, &body)))
                }
                Some(Seen::Call(responder, _, body)) => drop(self.respond(responder, &body)),
                _ => {}
            }
        }
    }
}

impl Seen {
    fn brief(&self) -> String {
        match self {
            Self::Message(conn, _, body) => format!("Message({conn}, {} bytes)", body.len()),
            other => format!("{other:?}"),
        }
    }
}

impl Deref for Node {
    type Target = Endpoint;

    fn deref(&self) -> &Endpoint {
        &self.endpoint
    }
}

impl DerefMut for Node {
    fn deref_mut(&mut self) -> &mut Endpoint {
        &mut self.endpoint
    }
}

//! Where the driver files events until a future takes them.

use std::collections::{BTreeMap, HashMap, VecDeque};
use std::task::Waker;

use smallvec::SmallVec;

use super::Update;
use super::hub::Halt;
use crate::{
    CallError, CloseReason, ConnId, Ending, Endpoint, Error, Event, KeptMessage, Outcome, Peer,
    RemoteWindow, Request, Responder, Result, SubscriptionId, TopicId,
};

/// With this much unread, a connection is paused until half has been taken.
pub(super) const MOST_UNREAD: usize = 256;

/// What a future waits for.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Sign {
    /// It has opened or closed.
    Standing(ConnId),
    Message(ConnId),
    Call(ConnId),
    Window(ConnId),
    Room(ConnId),
    Result(u64),
    Request(u64),
    Update(SubscriptionId),
    Topic(TopicId),
    Pool,
}

/// A connection that some handle still has.
#[derive(Default)]
pub(super) struct Line {
    /// Known once it has opened.
    pub(super) peer: Option<Peer>,
    pub(super) closed: Option<CloseReason>,
    pub(super) hello_window: Option<RemoteWindow>,
    pub(super) messages: VecDeque<KeptMessage>,
    pub(super) calls: VecDeque<(Responder, u32, KeptMessage)>,
    pub(super) windows: VecDeque<(RemoteWindow, Vec<u8>)>,
    /// In those three, and in its subscriptions.
    pub(super) unread: usize,
    pub(super) is_paused: bool,
    /// The peer's answer to a close comes after its messages, so those must be let in.
    pub(super) is_closing: bool,
}

#[derive(Default)]
pub(super) struct Feed {
    pub(super) has_begun: bool,
    pub(super) updates: VecDeque<Update>,
    pub(super) ending: Option<Ending>,
}

pub(super) enum Ended {
    Operation(Result<Outcome>),
    Transfer(Result<()>),
    Call(Result<KeptMessage, CallError>),
}

#[derive(Default)]
pub(super) struct State {
    pub(super) lines: HashMap<ConnId, Line>,
    /// By token: whom to wake, and the result once it has come.
    pub(super) results: HashMap<u64, (Sign, Option<Ended>)>,
    pub(super) feeds: HashMap<SubscriptionId, Feed>,
    /// By listener.
    pub(super) requests: HashMap<u64, VecDeque<Request>>,
    /// Listeners that are being opened, whose requests may come before they are known.
    pub(super) opening: usize,
    last_serial: u64,
    waiting: BTreeMap<(Sign, u64), Waker>,
    due: SmallVec<[Waker; 4]>,
}

impl State {
    pub(super) fn next_serial(&mut self) -> u64 {
        self.last_serial += 1;
        self.last_serial
    }

    pub(super) fn wait(&mut self, sign: Sign, waker: Waker) -> (Sign, u64) {
        let place = (sign, self.next_serial());
        self.waiting.insert(place, waker);
        place
    }

    pub(super) fn stop_waiting(&mut self, place: (Sign, u64)) -> Option<Waker> {
        self.waiting.remove(&place)
    }

    /// Wakes all who wait for it, so that one who is dropped first strands no other.
    pub(super) fn wake(&mut self, sign: Sign) {
        while let Some((&place, _)) = self.waiting.range((sign, 0)..=(sign, u64::MAX)).next() {
            self.due.extend(self.waiting.remove(&place));
        }
    }

    pub(super) fn wake_all(&mut self) {
        self.due.extend(std::mem::take(&mut self.waiting).into_values());
    }

    pub(super) fn take_due(&mut self) -> SmallVec<[Waker; 4]> {
        std::mem::take(&mut self.due)
    }

    pub(super) fn line(&mut self, conn: ConnId) -> &mut Line {
        self.lines.get_mut(&conn).expect("a line lasts as long as its handles")
    }

    /// What a refusal on this connection means to a future.
    pub(super) fn halt(&mut self, conn: ConnId, error: Error) -> Halt {
        match (error, &self.line(conn).closed) {
            (Error::Full, _) => Halt::Until(Sign::Room(conn)),
            (Error::PoolEmpty, _) => Halt::Until(Sign::Pool),
            (Error::Closed, Some(reason)) => Error::Disconnected(Box::new(reason.clone())).into(),
            (error, _) => error.into(),
        }
    }

    pub(super) fn file(&mut self, endpoint: &mut Endpoint, event: Event<'_>) {
        match event {
            Event::Message(message) => {
                let conn = message.conn();
                if let Some(line) = self.arrival(endpoint, conn, Sign::Message(conn)) {
                    line.messages.push_back(endpoint.keep(message));
                }
            }
            Event::Call { responder, method, body } => {
                let conn = responder.conn();
                if let Some(line) = self.arrival(endpoint, conn, Sign::Call(conn)) {
                    line.calls.push_back((responder, method, endpoint.keep(body)));
                }
            }
            Event::Window { window, header } => {
                if let Some(line) =
                    self.arrival(endpoint, window.conn(), Sign::Window(window.conn()))
                {
                    line.windows.push_back((window, header.to_vec()));
                }
            }
            Event::Response { token, result, .. } => {
                self.end(token, || Ended::Call(result.map(|message| endpoint.keep(message))));
            }
            Event::Done { token, result, .. } => self.end(token, || Ended::Operation(result)),
            Event::Transferred { token, result, .. } => self.end(token, || Ended::Transfer(result)),
            Event::Published { subscription, sequence, message } => {
                if let Some(feed) = self.feed_arrival(endpoint, subscription) {
                    feed.updates
                        .push_back(Update::Message { sequence, message: endpoint.keep(message) });
                }
            }
            Event::Missed { subscription, sequences } => {
                if let Some(feed) = self.feed_arrival(endpoint, subscription) {
                    feed.updates.push_back(Update::Missed(sequences));
                }
            }
            Event::Subscribed { subscription, .. } => {
                self.feeds.entry(subscription).and_modify(|feed| feed.has_begun = true);
                self.wake(Sign::Update(subscription));
            }
            Event::Unsubscribed { subscription, reason } => {
                self.feeds.entry(subscription).and_modify(|feed| feed.ending = Some(reason));
                self.wake(Sign::Update(subscription));
            }
            Event::Request(request) => {
                let listener = request.listener().serial;
                if self.opening > 0 || self.requests.contains_key(&listener) {
                    self.requests.entry(listener).or_default().push_back(request);
                    self.wake(Sign::Request(listener));
                }
            }
            Event::Connected { conn, window } => {
                self.lines.entry(conn).and_modify(|line| {
                    (line.peer, line.hello_window) = (endpoint.peer(conn).cloned(), window)
                });
                self.wake(Sign::Standing(conn));
            }
            Event::Closed { conn, reason, .. } => {
                self.lines.entry(conn).and_modify(|line| line.closed = Some(reason));
                for sign in [Sign::Standing, Sign::Message, Sign::Call, Sign::Window, Sign::Room] {
                    self.wake(sign(conn));
                }
                // A response may be waiting for the pool.
                self.wake(Sign::Pool);
            }
            Event::Writable { conn } => self.wake(Sign::Room(conn)),
            Event::PoolReady => self.wake(Sign::Pool),
            Event::TopicReady { topic } => self.wake(Sign::Topic(topic)),
            _ => {}
        }
    }

    /// Counts one more unread item, unless nobody has the connection any more.
    fn arrival(&mut self, endpoint: &mut Endpoint, conn: ConnId, sign: Sign) -> Option<&mut Line> {
        self.wake(sign);
        let line = self.lines.get_mut(&conn)?;
        line.unread += 1;
        if line.unread >= MOST_UNREAD && !line.is_closing {
            line.is_paused = true;
            endpoint.pause(conn);
        }
        Some(line)
    }

    fn feed_arrival(&mut self, endpoint: &mut Endpoint, id: SubscriptionId) -> Option<&mut Feed> {
        self.feeds.get(&id)?;
        self.arrival(endpoint, id.conn(), Sign::Update(id));
        self.feeds.get_mut(&id)
    }

    /// A result that nobody waits for any more is dropped.
    fn end(&mut self, token: u64, result: impl FnOnce() -> Ended) {
        if let Some((sign, ended)) = self.results.get_mut(&token) {
            *ended = Some(result());
            let sign = *sign;
            self.wake(sign);
        }
    }
}

//! Handing the library's events to a callback.
//!
//! Invariant: an endpoint's `keepable` is set only while the callback of that event runs.

use std::ffi::c_void;
use std::io::Write;
use std::ptr::{self, NonNull};

use sidelane::{Buf, CallError, CloseReason, ConnId, Message, Outcome, RemoteWindow, Request};

use crate::endpoint::{Endpoint, Lender};
use crate::event::*;
use crate::failure::{Failed, Result};
use crate::one_sided::Remote;
use crate::status::Status;

/// Room for an event's `reason`. A peer's text is at most 1 KiB, before escapes.
const REASON_BYTES: usize = 2048;

pub type EventFn = extern "C" fn(endpoint: &Endpoint, event: *const Event, user: *mut c_void);

/// An event's data, which its callback may keep.
pub enum Keepable<'a> {
    Message(Message<'a>),
    Read(Buf),
}

impl Endpoint {
    /// Takes the data of the event that is being delivered. It must not outlast the exported call.
    pub fn take_keepable(&self, event: *const Event) -> Result<Keepable<'_>> {
        if event.is_null() {
            return Err(Failed::null("event"));
        }
        let current = self.keepable.get().filter(|(current, _)| *current == event);
        // SAFETY: see the invariant. The deliverer leaves the data alone until the callback returns.
        let data = current.and_then(|(_, mut data)| unsafe { data.as_mut() }.take());
        data.ok_or_else(|| {
            Failed::invalid(
                "only an event with a message or a read can be kept: once, in its callback",
            )
        })
    }
}

#[derive(Clone, Copy)]
pub struct Recipient<'a> {
    pub endpoint: &'a Endpoint,
    pub on_event: EventFn,
    pub user: *mut c_void,
}

impl Recipient<'_> {
    #[inline(always)]
    pub fn deliver(self, lender: &mut impl Lender, event: sidelane::Event<'_>) {
        match event {
            sidelane::Event::Message(message) => self.deliver_message(lender, message),
            other => self.deliver_other(lender, other),
        }
    }

    #[inline(always)]
    pub fn deliver_message(self, lender: &mut impl Lender, message: Message<'_>) {
        let shown = self.endpoint.message_event.get();
        // SAFETY: C reads it only in a callback, and an endpoint's callbacks do not nest.
        let filling = unsafe { &mut *shown };
        filling.conn = message.conn().to_bits();
        filling.set_data(&message);
        filling.set_header(message.header());
        self.show_keepable(lender, shown, Keepable::Message(message));
    }

    #[inline(always)]
    pub fn show(self, lender: &mut impl Lender, event: *const Event) {
        self.endpoint.lend(lender, || (self.on_event)(self.endpoint, event, self.user));
    }

    #[inline(always)]
    fn show_keepable(self, lender: &mut impl Lender, event: *const Event, data: Keepable<'_>) {
        let mut data = Some(data);
        self.endpoint.keepable.set(Some((event, NonNull::from(&mut data).cast())));
        self.show(lender, event);
        self.endpoint.keepable.set(None);
    }

    fn show_message(self, lender: &mut impl Lender, mut event: Event, message: Message<'_>) {
        event.set_data(&message);
        self.show_keepable(lender, &event, Keepable::Message(message));
    }

    /// The words are on the stack, since calls that time out are part of the data path.
    #[inline(never)]
    fn show_ending(self, lender: &mut impl Lender, event: Event, why: &dyn Status) {
        let mut words = [0; REASON_BYTES];
        // What does not fit is cut off, before the last zero.
        let _ = write!(&mut words[..REASON_BYTES - 1], "{why}");
        self.show(lender, &Event { status: why.status(), reason: words.as_ptr().cast(), ..event });
    }

    fn show_result(self, lender: &mut impl Lender, event: Event, result: sidelane::Result<()>) {
        match result {
            Ok(()) => self.show(lender, &event),
            Err(error) => self.show_ending(lender, event, &error),
        }
    }

    #[inline(never)]
    pub fn deliver_other(self, lender: &mut impl Lender, event: sidelane::Event<'_>) {
        use sidelane::Event as Rust;
        let records = &self.endpoint.records;
        match event {
            Rust::Request(request) => self.on_request(lender, request),
            Rust::Connected { conn, window, .. } => self.on_connected(lender, conn, window),
            Rust::Closed { conn, reason, successor, .. } => {
                self.on_closed(lender, conn, &reason, successor)
            }
            Rust::Call { responder, .. } if responder.is_streamed() => {
                let why = "this server is written in C, which has no streamed calls";
                let _ = lender.core().fail(responder, CallError::UNKNOWN_METHOD, why);
            }
            Rust::Call { responder, method, body, .. } => {
                let event = Event::on(responder.conn(), EVENT_CALL);
                self.show_message(
                    lender,
                    Event { responder: responder.into(), method, ..event },
                    body,
                )
            }
            Rust::Response { call, token, result, .. } => {
                let event =
                    Event { call: call.into(), token, ..Event::on(call.conn(), EVENT_RESPONSE) };
                self.on_response(lender, event, result)
            }
            Rust::Published { subscription, sequence, message, .. } => {
                let event = Event::of_subscription(subscription, EVENT_PUBLISHED);
                self.show_message(lender, Event { sequence, ..event }, message)
            }
            Rust::Unsubscribed { subscription, reason, .. } => {
                records.borrow_mut().subscriptions.remove(&subscription);
                self.show_ending(
                    lender,
                    Event::of_subscription(subscription, EVENT_UNSUBSCRIBED),
                    &reason,
                )
            }
            Rust::Left { topic, conn, reason, .. } => {
                let event = Event { topic: topic.into(), ..Event::on(conn, EVENT_LEFT) };
                self.show_ending(lender, event, &reason)
            }
            Rust::Window { window, header, .. } => {
                let mut event = Event::on(window.conn(), EVENT_WINDOW);
                event.set_header(header);
                self.show(lender, &Event { remote: &Remote(window), ..event })
            }
            Rust::Done { conn, token, result, .. } => {
                self.on_done(lender, Event { token, ..Event::on(conn, EVENT_DONE) }, result)
            }
            Rust::Transferred { conn, token, result, .. } => self.show_result(
                lender,
                Event { token, ..Event::on(conn, EVENT_TRANSFERRED) },
                result,
            ),
            Rust::Revoked { window, result, .. } => {
                let token = records.borrow_mut().end_revocation(&window);
                self.show_result(lender, Event { token, ..Event::new(EVENT_REVOKED) }, result)
            }
            other => {
                if let Some(event) = plain(&other) {
                    self.show(lender, &event)
                }
            }
        }
    }

    fn on_request(self, lender: &mut impl Lender, request: Request) {
        let client = OwnedPeer::new(request.peer(), Some(request.listener()));
        let request = self.endpoint.records.borrow_mut().requests.add(request);
        let mut event = Event { request, peer: &client.peer, ..Event::new(EVENT_REQUEST) };
        event.set_data(&client.hello);
        self.show(lender, &event);
        self.endpoint.records.borrow_mut().requests.drop_unless_deferred(request);
    }

    fn on_connected(self, lender: &mut impl Lender, conn: ConnId, window: Option<RemoteWindow>) {
        let other = OwnedPeer::new(lender.core().peer(conn).expect("it is connected"), None);
        let remote = window.map(Remote);
        let remote = remote.as_ref().map_or(ptr::null(), ptr::from_ref);
        let mut event = Event { peer: &other.peer, remote, ..Event::on(conn, EVENT_CONNECTED) };
        event.set_data(&other.hello);
        self.show(lender, &event);
    }

    fn on_closed(
        self,
        lender: &mut impl Lender,
        conn: ConnId,
        reason: &CloseReason,
        successor: Option<ConnId>,
    ) {
        let mut event = Event::on(conn, EVENT_CLOSED);
        event.successor = successor.map_or(0, |successor| self.endpoint.add_conn(successor));
        if let CloseReason::Rejected { code, data } = reason {
            event.code = *code;
            event.set_data(data);
        }
        self.show_ending(lender, event, reason);
        self.endpoint.records.borrow_mut().connections.remove(conn);
    }

    fn on_response(
        self,
        lender: &mut impl Lender,
        mut event: Event,
        result: std::result::Result<Message<'_>, CallError>,
    ) {
        let error = match result {
            Ok(message) => return self.show_message(lender, event, message),
            Err(error) => error,
        };
        event.never_sent = matches!(error, CallError::NeverSent(_));
        if let CallError::Failed { code, message } = &error {
            event.code = *code;
            event.set_data(message.as_bytes());
        }
        self.show_ending(lender, event, &error);
    }

    fn on_done(
        self,
        lender: &mut impl Lender,
        mut event: Event,
        result: sidelane::Result<Outcome>,
    ) {
        match result {
            Ok(Outcome::Read(buf)) => {
                event.set_data(&buf);
                self.show_keepable(lender, &event, Keepable::Read(buf))
            }
            Ok(Outcome::Previous(value)) => self.show(lender, &Event { value, ..event }),
            other => self.show_result(lender, event, other.map(drop)),
        }
    }
}

/// The events that point to nothing and change no record. Those of streamed and relayed calls, which
/// C cannot begin, have no counterpart.
fn plain(event: &sidelane::Event<'_>) -> Option<Event> {
    use sidelane::Event as Rust;
    Some(match *event {
        Rust::Writable { conn, .. } => Event::on(conn, EVENT_WRITABLE),
        Rust::PoolReady => Event::new(EVENT_POOL_READY),
        Rust::Stalled { conn, .. } => Event::on(conn, EVENT_STALLED),
        Rust::Resumed { conn, .. } => Event::on(conn, EVENT_RESUMED),
        Rust::Draining { conn, .. } => Event::on(conn, EVENT_DRAINING),
        Rust::DrainBegun { within, .. } => {
            let value = within.as_nanos().try_into().unwrap_or(u64::MAX);
            Event { value, ..Event::new(EVENT_DRAIN_BEGUN) }
        }
        Rust::Drained => Event::new(EVENT_DRAINED),
        Rust::Cancelled { responder, .. } => {
            Event { responder: responder.into(), ..Event::on(responder.conn(), EVENT_CANCELLED) }
        }
        Rust::Subscribed { subscription, first, instance, .. } => {
            let event = Event::of_subscription(subscription, EVENT_SUBSCRIBED);
            Event { sequence: first, value: instance, ..event }
        }
        Rust::Missed { subscription, ref sequences, .. } => {
            let event = Event::of_subscription(subscription, EVENT_MISSED);
            Event { sequence: sequences.start, value: sequences.end - sequences.start, ..event }
        }
        Rust::Joined { topic, conn, .. } => {
            Event { topic: topic.into(), ..Event::on(conn, EVENT_JOINED) }
        }
        Rust::TopicReady { topic, .. } => {
            Event { topic: topic.into(), ..Event::new(EVENT_TOPIC_READY) }
        }
        Rust::Notified { conn, notice, .. } => {
            Event { value: notice.into(), ..Event::on(conn, EVENT_NOTIFIED) }
        }
        _ => return None,
    })
}

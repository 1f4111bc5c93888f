//! One turn of an endpoint, and going to sleep without missing anything.

use std::os::fd::{AsFd, BorrowedFd};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::task::Wake;
use std::time::Duration;

use sidelane_polling::Doorbell;

use super::Endpoint;
use crate::base::{WAIT_BATCH, unlikely, wait};
use crate::connection::{Connections, Handler, Host, LastCall, serve_hot};
use crate::control::Notice;
use crate::transport::{Poller, Update, each_poller};
use crate::wire::Violation;
use crate::wire::tag::{Tag, kind};
use crate::{CallError, CallId, CloseReason, ConnId, Error, Event, Message, calls};

/// Notices in one poll, so that a storm of connects does not hold up traffic.
const NOTICES: usize = 16;

/// The application's waker. A poll answers the doorbell, so this keeps a wake for the next sleep.
pub(super) struct Wakeup {
    pub(super) is_pending: AtomicBool,
    pub(super) doorbell: Arc<Doorbell>,
}

impl Wake for Wakeup {
    fn wake(self: Arc<Self>) {
        self.wake_by_ref();
    }

    fn wake_by_ref(self: &Arc<Self>) {
        self.is_pending.store(true, Ordering::Release);
        self.doorbell.ring();
    }
}

/// Clears the endpoint's mark when a poll ends, even by a panic.
struct Polling<'a> {
    endpoint: &'a mut Endpoint,
    id: u64,
    is_complete: bool,
}

impl Drop for Polling<'_> {
    #[inline]
    fn drop(&mut self) {
        if self.is_complete {
            self.endpoint.is_polling = false;
        } else if self.endpoint.connections.id == self.id {
            self.endpoint.is_polling = false;
            self.endpoint.connections.mend_after_panic();
        }
    }
}

impl Endpoint {
    /// Does a bounded amount of work without blocking, hands each event to `handler`, and returns
    /// how many frames and events there were, and over TCP how many one-sided requests it served. It
    /// also lets go of sends that were held for batching.
    ///
    /// # Panics
    ///
    /// If the handler polls this endpoint again, or puts another in its place.
    #[inline]
    pub fn poll(&mut self, handler: impl FnMut(&mut Endpoint, Event<'_>)) -> usize {
        self.poll_inline(handler)
    }

    /// For a worker's loop, where a call in every turn would show in the time of a round trip.
    #[inline(always)]
    pub(crate) fn poll_inline(
        &mut self,
        mut handler: impl FnMut(&mut Endpoint, Event<'_>),
    ) -> usize {
        assert!(!self.is_polling, "an endpoint cannot be polled from its own handler");
        if self.connections.origin.is_inherited() {
            return self.poll_inherited(&mut handler);
        }
        self.is_polling = true;
        let mut polling = Polling { id: self.connections.id, endpoint: self, is_complete: false };
        let work = polling.endpoint.turn(polling.id, &mut handler);
        polling.is_complete = true;
        work
    }

    #[inline(always)]
    fn turn(&mut self, id: u64, handler: &mut impl FnMut(&mut Endpoint, Event<'_>)) -> usize {
        let mut work = 0;
        if !self.doorbell.is_quiet() {
            self.answer_doorbell(&mut work);
        }
        each_poller!(self.pollers, poller => poller.poll(&mut self.connections));
        self.emit_queued(handler, &mut work);
        serve_hot(self, id, handler, &mut work);
        self.connections.rotate(work);
        self.connections.rest(|connections| {
            let mut has_found = false;
            each_poller!(self.pollers, poller => has_found |= poller.poll_while_resting(connections));
            has_found
        });
        if work == 0 {
            let account = &mut self.connections.account;
            account.warming.use_idle_turn(&account.pool);
        }
        if self
            .connections
            .timing
            .end_turn(work)
            .is_some_and(|now| self.calls.are_due_for_a_look(now))
        {
            self.calls.keep_deadlines(&mut self.connections);
        }
        work
    }

    /// Reports each connection as closed, so that a child's loop which waits for events comes to an end.
    #[cold]
    fn poll_inherited(&mut self, handler: &mut dyn FnMut(&mut Endpoint, Event<'_>)) -> usize {
        let mut count = 0;
        for index in 0..self.connections.slots.len() {
            if self.connections.disown(index) {
                let (conn, reason) = (self.connections.slots[index].id, Error::Inherited.into());
                self.emit(handler, Event::Closed { conn, reason, successor: None });
                count += 1;
            }
        }
        count
    }

    /// Counts the messages that have come from other workers in `work`.
    #[cold]
    fn answer_doorbell(&mut self, work: &mut usize) {
        if self.connections.timing.is_asleep() {
            each_poller!(self.pollers, poller => poller.on_waking(&mut self.connections));
        }
        self.doorbell.answer();
        self.connections.timing.wake();
        if self.has_wakeups {
            self.collect_wakeups(Some(Duration::ZERO));
        }
        for _ in 0..NOTICES {
            let Some(notice) = self.shared().queues.notices.pop() else { break };
            self.on_notice(notice);
        }
        if !self.shared().queues.notices.is_empty() {
            self.doorbell.ring();
        }
        self.connections.take_returns();
        let now = self.shared().local.now_ms.load(Ordering::Relaxed);
        if now != self.last_tick {
            self.advance_revocations(now);
            self.topics.tick(&mut self.connections);
            let is_needed = self.connections.tick(now, std::mem::replace(&mut self.last_tick, now))
                | self.calls.tick(&mut self.connections);
            if !is_needed && self.revocations.is_empty() {
                self.shared().wants_ticks.store(false, Ordering::Relaxed);
            }
        }
        self.connections.end_drain_if_done();
        self.topics.ask_for_latest(&mut self.connections);
        *work += self.topics.take_news(&mut self.connections);
    }

    /// A slot is held until the control thread has reported the end of its set-up, so only notices
    /// about open connections can be stale.
    fn on_notice(&mut self, notice: Notice) {
        let connections = &mut self.connections;
        match notice {
            Notice::Request(request) => connections.events.push_back(Event::Request(request)),
            Notice::Drain(within, runtime) => connections.begin_drain(within, Some(runtime)),
            Notice::Established(conn, established) => {
                let refusals = (established.terms.version == 1)
                    .then(|| self.topics.recall_from_version_1(connections, conn.index()));
                self.calls.on_version(connections, conn, established.terms.version);
                connections.on_established(conn.index(), *established);
                connections.events.extend(refusals.into_iter().flatten());
                each_poller!(self.pollers, poller => poller.on_open(connections, conn.index()));
                self.calls.on_room(connections, conn);
            }
            Notice::Failed(conn, reason) => Connections::finish(self, conn.index(), reason),
            Notice::Update(conn, update) => {
                let index = connections.find(conn);
                match update {
                    Update::Run(errand) => {
                        let slot = index.map(|index| &mut connections.slots[index].link);
                        errand(&mut self.pollers, slot.unwrap_or(&mut None));
                    }
                    Update::Lost(reason) => {
                        // The news can overtake the last arrivals.
                        each_poller!(self.pollers, poller => poller.drain(connections));
                        index.into_iter().for_each(|index| connections.lose(index, reason.clone()));
                    }
                }
                index.into_iter().for_each(|index| connections.nudge(index));
            }
            Notice::Withdrawn(window) => self.on_withdrawn(&window),
            Notice::Moved(window, result) => self.end_revocation(window, result),
        }
    }

    /// Flushes, and sleeps until there may be something to [`poll`](Self::poll) for, a
    /// [`waker`](Self::waker) is woken, or `timeout` has passed. It may return early.
    pub fn wait(&mut self, timeout: Option<Duration>) {
        if self.prepare_sleep() {
            self.collect_wakeups(timeout);
        }
    }

    /// Flushes, and arms the descriptor that [`as_fd`](AsFd::as_fd) gives. If this returns `true`,
    /// sleep until the descriptor is readable and then poll. If `false`, poll again first.
    ///
    /// An endpoint with `idle = "spin"` has told its same-host peers that they need never wake it.
    /// It can sleep all the same, but the first attempt takes a millisecond to take that back.
    #[must_use = "sleeping after `false` could last for ever"]
    pub fn prepare_sleep(&mut self) -> bool {
        if self.connections.origin.is_inherited() {
            return false;
        }
        self.calls.prepare_sleep(&mut self.connections);
        self.connections.flush();
        if self.wakeup.is_pending.swap(false, Ordering::Acquire) {
            return false;
        }
        each_poller!(self.pollers, poller => poller.arm(&mut self.connections));
        let may_sleep = self.connections.fall_asleep(self.is_polling);
        self.has_wakeups |= may_sleep;
        may_sleep
    }

    pub(crate) fn collect_wakeups(&mut self, timeout: Option<Duration>) {
        let mut tokens = [0; WAIT_BATCH];
        let ready = wait(&self.shared().local.epoll, timeout, &mut tokens);
        // An edge-triggered sleep on our descriptor would not be woken for the rest.
        self.has_wakeups = ready.len() == WAIT_BATCH;
        if self.has_wakeups {
            self.doorbell.ring();
        }
        for &token in ready {
            each_poller!(self.pollers, poller => poller.on_ready(&mut self.connections, token));
        }
    }

    /// Hands a message that is neither a plain call nor the response to one to its layer.
    #[inline(never)]
    fn on_rarer_tag(
        &mut self,
        index: usize,
        tag: Result<Tag, Violation>,
        message: Message<'_>,
        handler: &mut dyn FnMut(&mut Self, Event<'_>),
    ) {
        if let Ok(tag @ Tag { kind: kind::RESPONSE | kind::FAILURE, .. }) = tag {
            return self.on_rarer_answer(tag, message, handler);
        }
        let (connections, conn) = (&mut self.connections, message.conn());
        let is_version_2 = connections.slots[index].terms.version > 1;
        let event = tag.and_then(|tag| match tag.kind {
            kind::START..=kind::END => {
                connections.slots[index].details.layers.publications += 1;
                self.topics.on_feed(connections, index, tag, message)
            }
            kind::SHARE if is_version_2 => {
                connections.slots[index].details.layers.publications += 1;
                self.topics.on_share(index, tag);
                Ok(None)
            }
            kind::LAST_CALL if is_version_2 => {
                connections.slots[index].details.layers.last_served = Some(tag.serial);
                Ok(None)
            }
            kind::CANCEL => Ok(self.calls.on_cancel(connections, conn, tag)),
            kind::STREAMED_CALL..=kind::RESPONSE_CREDIT if is_version_2 => {
                self.calls.on_streamed(connections, tag, message)
            }
            kind::SUBSCRIBE => self.topics.on_subscribe(connections, conn, tag, &message),
            kind::UNSUBSCRIBE => {
                self.topics.on_unsubscribe(connections, index, tag);
                Ok(None)
            }
            kind::CREDIT if is_version_2 => {
                self.topics.on_credit(connections, index, tag);
                Ok(None)
            }
            kind::SEEK if is_version_2 => self.topics.on_seek(index, tag, &message).map(|()| None),
            kind::FIRST_OPTIONAL.. if is_version_2 => Ok(None),
            _ => Err("a tag is of no known kind"),
        });
        match event {
            Ok(Some(event)) => handler(self, event),
            Ok(None) => {}
            Err(violation) => self.connections.cut(index, CloseReason::Protocol(violation)),
        }
    }

    /// Takes a failure, or the response to a call that is streamed, relayed or over.
    fn on_rarer_answer(
        &mut self,
        tag: Tag,
        message: Message<'_>,
        handler: &mut dyn FnMut(&mut Self, Event<'_>),
    ) {
        match self.calls.on_answer(&mut self.connections, tag, message) {
            Some((call, key, outcome)) if call.is_relayed() => {
                // The application looks first, since passing the response on gives it up.
                let (responder, token) = self.calls.report_relay(key as usize);
                let result = outcome.as_deref().map_err(CallError::clone);
                self.emit(handler, Event::Relayed { responder, token, result });
                self.calls.pass_back(&mut self.connections, key as usize, outcome);
            }
            Some((call, token, result)) => handler(self, Event::Response { call, token, result }),
            None => {}
        }
    }
}

impl Host for Endpoint {
    #[inline(always)]
    fn connections(&mut self) -> &mut Connections {
        &mut self.connections
    }

    #[inline(always)]
    fn on_tagged(
        &mut self,
        index: usize,
        mut message: Message<'_>,
        handler: &mut (impl Handler<Self> + ?Sized),
    ) {
        let words = Tag::snapshot(message.take_header());
        match words.map(Tag::from_words) {
            Ok(tag) if tag.kind == kind::CALL => {
                self.connections.slots[index].last_call =
                    LastCall { serial: tag.serial, budget: tag.budget };
                let responder = calls::responder(message.conn(), tag);
                return handler(self, Event::Call { responder, method: tag.number, body: message });
            }
            Ok(tag) if tag.kind == kind::RESPONSE => {
                let call = CallId { conn: message.conn(), serial: tag.serial };
                if let Some(token) = self.calls.end(&mut self.connections, call) {
                    return handler(self, Event::Response { call, token, result: Ok(message) });
                }
            }
            _ => {}
        }
        unlikely();
        self.on_rarer_tag(index, words.map(Tag::from_words), message, &mut |this, event| {
            handler(this, event)
        });
    }

    fn on_room(&mut self, index: usize) {
        self.topics.catch_up(&mut self.connections, index);
    }

    fn on_room_for_calls(&mut self, index: usize) {
        let conn = self.connections.slots[index].id;
        self.calls.on_room(&mut self.connections, conn);
    }

    fn forgoes(&mut self, index: usize, tag: Tag, waited: Duration) -> bool {
        let conn = self.connections.slots[index].id;
        self.calls.forgoes(&mut self.connections, conn, tag, waited)
    }

    fn on_closed(&mut self, index: usize, reason: &CloseReason) {
        self.calls.on_closed(&mut self.connections, index, reason);
        self.topics.on_closed(&mut self.connections, index);
    }

    fn on_superseded(&mut self, conn: ConnId, reason: &CloseReason, successor: Option<ConnId>) {
        self.calls.on_superseded(&mut self.connections, (conn, reason), successor);
    }
}

impl AsFd for Endpoint {
    /// The descriptor to sleep on after [`prepare_sleep`](Self::prepare_sleep). Do not read it.
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.shared().local.epoll.as_fd()
    }
}

//! Serving the peer's calls.

use std::ops::Deref;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use super::Connection;
use super::connection::hand_over;
use super::hub::{Core, Guard};
use super::inbound::Inbound;
use super::lines::{Condition, Size, Work};
use super::parcel::Parcel;
use super::state::State;
use super::waiter::{Patience, Unfinished};
#[cfg(doc)]
use crate::CallError;
use crate::connection::{Encoded, WhenFull};
use crate::{Buf, Endpoint, Error, KeptMessage, Message, Payload, Responder, Result, calls};

/// A peer's call. It derefs to the request. Dropping it unanswered fails it with
/// [`DROPPED`](Self::DROPPED), so that the caller need not wait for its deadline.
#[derive(Debug)]
pub struct Call {
    pub(super) served: Parcel,
}

#[derive(Debug)]
pub(super) struct Served {
    method: u32,
    body: KeptMessage,
    pub(super) owed: Owed,
}

#[derive(Debug)]
pub(super) struct Owed {
    pub(super) connection: Connection,
    pub(super) responder: Responder,
    deadline: Option<Instant>,
    is_answered: AtomicBool,
}

/// A call of the peer's, less its body.
pub(super) struct Arrived {
    pub(super) responder: Responder,
    method: u32,
    /// What the request says of its timeout, until the turn ends and that gives the deadline.
    budget: Option<u32>,
    deadline: Option<Instant>,
}

impl Connection {
    /// The peer's next call, or `None` after a graceful close.
    ///
    /// # Errors
    ///
    /// As [`recv`](Self::recv).
    pub async fn next_call(&self) -> Result<Option<Call>> {
        let take = |inbound: &mut Inbound| {
            Parcel::of(|| inbound.take_call(self)).map(|served| Call { served })
        };
        let condition = Condition::Call(self.shared.first);
        self.hub().until(condition, |core| self.shared.try_take(core, take)).await
    }
}

impl Call {
    /// The code of the failure that a dropped call is answered with.
    pub const DROPPED: u32 = crate::CallError::DROPPED;

    /// The number that the caller gave.
    pub fn method(&self) -> u32 {
        self.served.method
    }

    /// When the caller gives up, by this side's clock: the time that it had left as it sent the call,
    /// counted from the call's arrival. So it is never early. `None` if the caller waits for ever, or
    /// has only wire version 1.
    pub fn deadline(&self) -> Option<Instant> {
        self.served.owed.deadline
    }

    /// The time until its [deadline](Self::deadline), which is the timeout for calls made on its behalf.
    pub fn time_left(&self) -> Option<Duration> {
        self.served.owed.time_left()
    }

    /// Whether nobody waits for an answer any more: its deadline has passed, its caller has cancelled it
    /// or has gone, or it has been answered.
    pub fn is_expired(&self) -> bool {
        let is_awaited = |mut core: Guard<'_>| core.state.is_awaited(self.served.owed.responder);
        self.served.owed.is_overdue()
            || !self.served.owed.connection.hub().lock().is_ok_and(is_awaited)
    }

    /// Waits until it [is expired](Self::is_expired). Race the call's work against this.
    pub async fn cancelled(&self) {
        let call = self.served.owed.responder;
        let patience = Patience { timeout: self.time_left().unwrap_or(Duration::MAX), call: None };
        let attempt = |core: &mut Core, _| match core.state.is_awaited(call) {
            true => Err(Unfinished::Later),
            false => Ok(()),
        };
        let condition = Condition::Cancel(call.conn(), call.0.serial);
        // It fails at the deadline and at the endpoint's end, which both end the call too.
        let _ = self.served.owed.connection.hub().within(patience, condition, attempt).await;
    }

    /// Answers with a copy of `body`. Only the first answer counts.
    ///
    /// It waits only while the connection gets no more of the pool, and then no longer than the
    /// caller does. A response that the caller has given up on counts as sent.
    ///
    /// # Errors
    ///
    /// As [`Connection::send`]. After `timeouts.operation` it is [`Error::TimedOut`], and the call has
    /// been failed with [`CallError::OVERLOADED`]. It is [`Error::TooLarge`] if the pool cannot hold
    /// both the request and the response, so [let go of the request](Self::take_body) first.
    pub async fn respond(&self, body: &[u8]) -> Result<()> {
        self.check_len(body.len())?;
        let respond = |endpoint: &mut Endpoint, to| {
            Ok(endpoint.calls.respond(
                &mut endpoint.connections,
                to,
                body,
                WhenFull::QueueOrRefuse,
            )?)
        };
        self.served.owed.answer(Size::of(body.len()), respond).await
    }

    /// As [`respond`](Self::respond), with a response that is written in place, as in
    /// [`Connection::send_with`].
    ///
    /// # Errors
    ///
    /// As [`respond`](Self::respond).
    pub async fn respond_with(
        &self,
        max_len: usize,
        mut encode: impl FnMut(&mut [u8]) -> usize,
    ) -> Result<()> {
        self.check_len(max_len)?;
        let respond = |endpoint: &mut Endpoint, to| {
            let body = Encoded(max_len, &mut encode);
            Ok(endpoint.calls.respond(
                &mut endpoint.connections,
                to,
                body,
                WhenFull::QueueOrRefuse,
            )?)
        };
        self.served.owed.answer(Size::of(max_len), respond).await
    }

    /// As [`respond`](Self::respond), for a buffer from [`alloc`](Self::alloc) or
    /// [`Handle::alloc`](super::Handle::alloc).
    ///
    /// # Errors
    ///
    /// As [`respond`](Self::respond) and [`Connection::send_buf`]. The buffer does not wait for a
    /// caller that has stopped reading while the pool runs out: that is [`Error::PoolEmpty`], and the
    /// call has been failed.
    pub async fn respond_buf(&self, body: impl Payload) -> Result<()> {
        let (size, mut body) = (Size::of_buffer(&body), Some(body));
        let respond = |endpoint: &mut Endpoint, to: Responder| {
            let Endpoint { connections, calls, .. } = endpoint;
            match hand_over(&mut body, |body| {
                calls.respond(connections, to, body, WhenFull::QueueOrRefuse)
            }) {
                Err(Error::Full) if connections.is_starving_others(to.conn().index()) => {
                    Err(Error::PoolEmpty)
                }
                outcome => outcome,
            }
        };
        self.served.owed.answer(size, respond).await
    }

    /// A buffer for the response, as soon as the connection may have that much more of the pool.
    ///
    /// # Errors
    ///
    /// As [`respond`](Self::respond), and [`Error::TimedOut`] too once the caller has given up.
    pub async fn alloc(&self, len: usize) -> Result<Buf> {
        self.check_len(len)?;
        let alloc = |core: &mut Core, to: Responder| {
            core.endpoint()?.connections.alloc_response(to.conn(), len)
        };
        self.served
            .owed
            .wait_for_room(Work::AllocResponse, Size::of(len), alloc)
            .await?
            .ok_or(Error::TimedOut)
    }

    /// Takes the request out and leaves an empty one, so that its memory can be let go before the
    /// call is answered.
    pub fn take_body(&mut self) -> KeptMessage {
        let empty = KeptMessage::empty(self.served.owed.responder.conn());
        std::mem::replace(&mut self.served.body, empty)
    }

    fn check_len(&self, len: usize) -> Result<()> {
        let (pool, request) = (
            self.served.owed.connection.hub().endpoint.local.pool.size(),
            self.served.body.pooled_len(),
        );
        let remedy = match len <= pool {
            true => {
                "the pool holds the request too, so drop that first with Call::take_body, or raise pool.size"
            }
            false => "raise pool.size",
        };
        Error::check_len(len, pool - request, remedy)
    }

    /// Answers with [`CallError::Failed`].
    pub fn fail(&self, code: u32, text: &str) {
        self.served.owed.fail(code, text);
    }

    /// The request, to be kept beyond the call. A call that is unanswered by now counts as dropped.
    pub fn into_body(mut self) -> KeptMessage {
        self.take_body()
    }
}

impl Deref for Call {
    type Target = [u8];

    #[inline]
    fn deref(&self) -> &[u8] {
        &self.served.body
    }
}

impl Owed {
    fn time_left(&self) -> Option<Duration> {
        Some(self.deadline?.saturating_duration_since(self.connection.hub().clock.now()))
    }

    fn is_overdue(&self) -> bool {
        self.deadline.is_some_and(|deadline| deadline <= self.connection.hub().clock.now())
    }

    /// It tries at once. The wait is rare, and unboxed it would swell a task that is spawned for each call.
    #[inline]
    fn answer(
        &self,
        size: Size,
        mut send: impl FnMut(&mut Endpoint, Responder) -> Result<()>,
    ) -> impl Future<Output = Result<()>> {
        let mut send = move |core: &mut Core, call| {
            send(core.endpoint()?, call)?;
            self.is_answered.store(true, Ordering::Relaxed);
            core.state.note_answered(call);
            Ok(())
        };
        let room = Condition::Room(self.responder.conn(), Work::Respond, size);
        let is_sent = self.connection.hub().lock().is_ok_and(|mut core| {
            !core.state.lines.must_queue(room) && send(&mut core, self.responder).is_ok()
        });
        let wait = (!is_sent).then(|| Box::pin(self.wait_for_room(Work::Respond, size, send)));
        async move {
            if let Some(wait) = wait
                && wait.await?.is_none()
            {
                self.end(|_| {});
            }
            Ok(())
        }
    }

    /// Repeats `action` until it has room, or gives `None` once the caller has given up. The wait
    /// holds the caller's request, so it fails the call rather than go on for ever.
    async fn wait_for_room<T>(
        &self,
        work: Work,
        size: Size,
        mut action: impl FnMut(&mut Core, Responder) -> Result<T>,
    ) -> Result<Option<T>> {
        let (hub, first, call) =
            (self.connection.hub(), self.connection.shared.first, self.responder);
        let attempt = |core: &mut Core, _| match action(core, call) {
            Err(Error::PoolEmpty) => Err(Unfinished::Failed(Error::PoolEmpty)),
            outcome => {
                outcome.map_err(|error| core.state.inbound(first).unfinished_on(call.conn(), error))
            }
        };
        let timeout = hub.endpoint.local.settings.operation_timeout;
        let patience = Patience { timeout, call: Some((call, self.deadline)) };
        match hub.within(patience, Condition::Room(call.conn(), work, size), attempt).await {
            Err(Error::TimedOut) if self.is_overdue() || hub.lock()?.state.is_cancelled(call) => {
                Ok(None)
            }
            Err(error @ (Error::TimedOut | Error::PoolEmpty)) => {
                self.end(|endpoint| {
                    endpoint.calls.fail_as_overloaded(&mut endpoint.connections, call)
                });
                Err(error)
            }
            outcome => outcome.map(Some),
        }
    }

    fn fail(&self, code: u32, text: &str) {
        // If the connection has closed, the caller hears of that.
        self.end(|endpoint| drop(endpoint.fail(self.responder, code, text)));
    }

    /// Counts it as answered by what `send` does, unless it is answered already.
    fn end(&self, send: impl FnOnce(&mut Endpoint)) {
        if !self.is_answered.swap(true, Ordering::Relaxed)
            && let Ok(mut core) = self.connection.hub().lock()
        {
            let _ = core.endpoint().map(send);
            core.state.note_answered(self.responder);
        }
    }
}

impl Drop for Owed {
    fn drop(&mut self) {
        if self.time_left() == Some(Duration::ZERO) {
            // A failure could reach the caller just before its own timeout, and hide that.
            self.end(|_| ());
        } else {
            self.fail(Call::DROPPED, "the server dropped the call");
        }
        if self.responder.is_streamed() {
            self.connection.forget_stream(self.responder.into());
        }
    }
}

impl State {
    pub(super) fn on_call(
        &mut self,
        endpoint: &mut Endpoint,
        responder: Responder,
        method: u32,
        body: Message<'_>,
    ) {
        let (conn, len) = (responder.conn(), body.len());
        let first = self.first_of(conn);
        let Some(inbound) = self.inbound.get_mut(&first) else { return };
        let Some(leg) = inbound.leg(conn) else { return };
        if leg.has_had_last_call {
            return endpoint.calls.fail_as_too_late(&mut endpoint.connections, responder);
        }
        leg.unanswered.insert(responder.0.serial, false);
        let budget = Some(endpoint.connections.slots[conn.index()].last_call.budget);
        inbound.note_arrival(endpoint, conn);
        if responder.is_streamed() {
            inbound.open_stream(endpoint, responder.into());
        }
        inbound
            .calls
            .push(endpoint.keep(body), Arrived { responder, method, budget, deadline: None });
        if self.newly_called.last() != Some(&first) {
            self.newly_called.push(first);
        }
        self.lines.wake_first(Condition::Call(first));
        self.on_queued(&mut endpoint.connections, conn, len);
    }

    /// One reading of the clock serves all of a turn's calls. It comes after them, so that no deadline
    /// is early.
    pub(super) fn set_deadlines(&mut self, now: Instant) {
        // Most have the same timeout.
        let mut latest = (None, None);
        for first in self.newly_called.drain(..) {
            let Some(inbound) = self.inbound.get_mut(&first) else { continue };
            for arrived in inbound.calls.newest_first() {
                let Some(budget) = arrived.budget.take() else { break };
                if latest.0 != Some(budget) {
                    latest = (Some(budget), calls::timeout_of(budget).map(|timeout| now + timeout));
                }
                arrived.deadline = latest.1;
            }
        }
    }

    /// Whether the peer has given it up, unless it has been answered or its leg has closed.
    fn unanswered(&mut self, call: Responder) -> Option<&mut bool> {
        self.leg(call.conn())?.unanswered.get_mut(&call.0.serial)
    }

    pub(super) fn on_cancelled(&mut self, call: Responder) {
        self.end_items(call.into(), Err(Error::StreamEnded));
        let Some(is_cancelled) = self.unanswered(call) else { return };
        *is_cancelled = true;
        self.lines.wake_first(Condition::Cancel(call.conn(), call.0.serial));
        self.answering.get(&call).copied().into_iter().for_each(|token| self.ring_alarm(token));
    }

    pub(super) fn is_cancelled(&mut self, call: Responder) -> bool {
        self.unanswered(call).is_some_and(|is_cancelled| *is_cancelled)
    }

    /// Whether its caller may still be waiting for an answer.
    fn is_awaited(&mut self, call: Responder) -> bool {
        self.unanswered(call).is_some_and(|is_cancelled| !*is_cancelled)
    }

    fn note_answered(&mut self, call: Responder) {
        if call.is_streamed() {
            self.end_items(call.into(), Err(Error::StreamEnded));
        }
        self.leg(call.conn()).map(|leg| leg.unanswered.remove(&call.0.serial));
        self.lines.wake_first(Condition::Cancel(call.conn(), call.0.serial));
    }
}

impl Inbound {
    #[inline(always)]
    fn take_call(&mut self, connection: &Connection) -> Option<Served> {
        let (body, Arrived { responder, method, deadline, .. }) = self.calls.take()?;
        if let Some(leg) = self.leg(responder.conn()) {
            leg.last_taken = responder.0.serial;
        }
        let (connection, is_answered) = (connection.clone(), false.into());
        Some(Served { method, body, owed: Owed { connection, responder, deadline, is_answered } })
    }
}

//! Making calls, and serving them.

use std::ops::Deref;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use super::Connection;
use super::connection::hand_over;
use super::hub::Core;
use super::lines::{Condition, Size, Work};
use super::pending::PendingResult;
use super::state::{Arrived, Ended};
use super::waiter::{Patience, Unfinished};
use crate::connection::WhenFull;
use crate::{
    Buf, CallError, CallId, Cause, Endpoint, Error, KeptMessage, Payload, Responder, Result, calls,
};

/// A peer's call. It derefs to the request. Dropping it unanswered fails it with
/// [`DROPPED`](Self::DROPPED), so that the caller need not wait for its deadline.
#[derive(Debug)]
pub struct Call {
    method: u32,
    body: KeptMessage,
    owed: Owed,
}

#[derive(Debug)]
struct Owed {
    connection: Connection,
    responder: Responder,
    /// The caller's timeout, as it travels.
    budget: u32,
    is_answered: AtomicBool,
}

impl Connection {
    /// Makes a call, and waits for its response. The timeout covers the wait for room too. Dropping
    /// the future cancels the call.
    ///
    /// # Errors
    ///
    /// One that says whether the server may have seen the request.
    pub async fn call(
        &self,
        method: u32,
        body: &[u8],
        timeout: Duration,
    ) -> Result<KeptMessage, CallError> {
        let conn = self.id();
        self.make_call(Size::of(body.len()), timeout, |endpoint, left, token| {
            endpoint.call(conn, method, body, left, token)
        })
        .await
    }

    /// As [`call`](Self::call), for a buffer from [`Handle::alloc`](super::Handle::alloc).
    ///
    /// # Errors
    ///
    /// As [`call`](Self::call).
    pub async fn call_buf(
        &self,
        method: u32,
        body: impl Payload,
        timeout: Duration,
    ) -> Result<KeptMessage, CallError> {
        let (conn, size, mut body) = (self.id(), Size::of_buffer(&body), Some(body));
        let send = |endpoint: &mut Endpoint, left, token| {
            hand_over(&mut body, |body| endpoint.call_buf(conn, method, body, left, token))
        };
        self.make_call(size, timeout, send).await
    }

    /// The peer's next call, or `None` after a graceful close.
    ///
    /// # Errors
    ///
    /// As [`recv`](Self::recv).
    pub async fn next_call(&self) -> Result<Option<Call>> {
        let condition = Condition::Call(self.id());
        let next = self
            .hub()
            .until(condition, |core| self.shared.try_take(core, |inbound| inbound.calls.take()));
        Ok(next.await?.map(|(body, Arrived { responder, method, budget })| Call {
            method,
            body,
            owed: Owed { connection: self.clone(), responder, budget, is_answered: false.into() },
        }))
    }

    async fn make_call(
        &self,
        size: Size,
        timeout: Duration,
        mut send: impl FnMut(&mut Endpoint, Duration, u64) -> Result<CallId>,
    ) -> Result<KeptMessage, CallError> {
        let mut pending = PendingResult::new(self.hub());
        let attempt = |core: &mut Core, waited| {
            let left = timeout.saturating_sub(waited);
            let sent = pending.begin(core, |endpoint, token| send(endpoint, left, token).map(Some));
            sent.map_err(|error| core.state.unfinished(self.id(), error))
        };
        let sent = self.hub().within(
            Patience { timeout, call: None },
            self.shared.room(Work::Call, size),
            attempt,
        );
        sent.await.map_err(|error| CallError::NeverSent(cause_of(error)))?;
        match pending.result().await {
            Ok(Ended::Call(result)) => result,
            Ok(_) => unreachable!("a token is for one thing"),
            Err(error) => Err(CallError::OutcomeUnknown(cause_of(error))),
        }
    }
}

fn cause_of(error: Error) -> Cause {
    match error {
        Error::TimedOut => Cause::TimedOut,
        Error::Disconnected(reason) => Cause::Closed(reason),
        other => Cause::Refused(Box::new(other)),
    }
}

impl Call {
    /// The code of the failure that a dropped call is answered with.
    pub const DROPPED: u32 = u32::MAX;

    /// The number that the caller gave.
    pub fn method(&self) -> u32 {
        self.method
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
            Ok(calls::respond(&mut endpoint.connections, to, body, WhenFull::QueueOrRefuse)?)
        };
        self.owed.answer(Size::of(body.len()), respond).await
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
            let connections = &mut endpoint.connections;
            match hand_over(&mut body, |body| {
                calls::respond(connections, to, body, WhenFull::QueueOrRefuse)
            }) {
                Err(Error::Full) if connections.is_starving_others(to.conn().index()) => {
                    Err(Error::PoolEmpty)
                }
                outcome => outcome,
            }
        };
        self.owed.answer(size, respond).await
    }

    /// A buffer for the response, as soon as the connection may have that much more of the pool.
    ///
    /// # Errors
    ///
    /// As [`respond`](Self::respond), and [`Error::TimedOut`] too once the caller has given up.
    pub async fn alloc(&self, len: usize) -> Result<Buf> {
        self.check_len(len)?;
        let alloc = |endpoint: &mut Endpoint, to: Responder| {
            endpoint.connections.alloc_response(to.conn(), len)
        };
        self.owed
            .wait_for_room(Work::AllocResponse, Size::of(len), alloc)
            .await?
            .ok_or(Error::TimedOut)
    }

    /// Takes the request out and leaves an empty one, so that its memory can be let go before the
    /// call is answered.
    pub fn take_body(&mut self) -> KeptMessage {
        std::mem::replace(&mut self.body, KeptMessage::empty(self.owed.responder.conn()))
    }

    fn check_len(&self, len: usize) -> Result<()> {
        let (pool, request) =
            (self.owed.connection.hub().endpoint.local.pool.size(), self.body.pooled_len());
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
        self.owed.fail(code, text);
    }

    /// The request, to be kept beyond the call. A call that is unanswered by now counts as dropped.
    pub fn into_body(self) -> KeptMessage {
        self.body
    }
}

impl Deref for Call {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        &self.body
    }
}

impl Owed {
    async fn answer(
        &self,
        size: Size,
        send: impl FnMut(&mut Endpoint, Responder) -> Result<()>,
    ) -> Result<()> {
        self.wait_for_room(Work::Respond, size, send).await?;
        self.is_answered.store(true, Ordering::Relaxed);
        Ok(())
    }

    /// Repeats `action` until it has room, or gives `None` once the caller has given up. The wait
    /// holds the caller's request, so it fails the call rather than go on for ever.
    async fn wait_for_room<T>(
        &self,
        work: Work,
        size: Size,
        mut action: impl FnMut(&mut Endpoint, Responder) -> Result<T>,
    ) -> Result<Option<T>> {
        let (hub, shared, call) = (self.connection.hub(), &self.connection.shared, self.responder);
        let attempt = |core: &mut Core, _| match action(core.endpoint()?, call) {
            Err(Error::PoolEmpty) => Err(Unfinished::Failed(Error::PoolEmpty)),
            outcome => outcome.map_err(|error| core.state.unfinished(call.conn(), error)),
        };
        let (timeout, is_callers) = calls::patience(&hub.endpoint.local.settings, self.budget);
        match hub
            .within(Patience { timeout, call: Some(call) }, shared.room(work, size), attempt)
            .await
        {
            Err(Error::TimedOut) if is_callers || hub.lock()?.state.is_cancelled(call) => Ok(None),
            Err(error @ (Error::TimedOut | Error::PoolEmpty)) => {
                if !self.is_answered.swap(true, Ordering::Relaxed) {
                    hub.with_endpoint(|endpoint| {
                        calls::fail_as_overloaded(&mut endpoint.connections, call)
                    })?;
                }
                Err(error)
            }
            outcome => outcome.map(Some),
        }
    }

    fn fail(&self, code: u32, text: &str) {
        if !self.is_answered.swap(true, Ordering::Relaxed) {
            // If the connection has closed, the caller hears of that.
            let fail = |endpoint: &mut Endpoint| endpoint.fail(self.responder, code, text);
            let _ = self.connection.hub().with_endpoint(fail);
        }
    }
}

impl Drop for Owed {
    fn drop(&mut self) {
        self.fail(Call::DROPPED, "the server dropped the call");
    }
}

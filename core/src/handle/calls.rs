//! Making calls.

use std::future::poll_fn;
use std::task::{Poll, ready};
use std::time::Duration;

use super::Connection;
use super::connection::hand_over;
use super::handoff::Handoff;
use super::hub::{Core, Hub};
use super::lines::{Size, Work};
use super::pending::PendingResult;
use super::results::Ended;
use super::trays::Request;
use super::waiter::{Patience, Waiter};
use crate::{CallError, CallId, Cause, ConnId, Endpoint, Error, KeptMessage, Payload, Result};

impl Connection {
    /// Makes a call, and waits for its response. The timeout covers the wait for room, and for a
    /// server to reconnect to. Dropping the future cancels the call.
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
        let copy = |space: &mut [u8]| {
            space.copy_from_slice(body);
            body.len()
        };
        if let Some(handoff) = Handoff::filled(self.hub(), body.len(), copy) {
            return handoff.call(self, Request { first: self.shared.first, method, timeout }).await;
        }
        self.make_call(Size::of(body.len()), timeout, |endpoint, conn, left, token| {
            endpoint.call(conn, method, body, left, token)
        })
        .await
    }

    /// As [`call`](Self::call), with a request that is written in place, as in
    /// [`send_with`](Self::send_with). For a spinning worker, one of up to 4 KiB is written at once, and
    /// handed over.
    ///
    /// # Errors
    ///
    /// As [`call`](Self::call).
    pub async fn call_with(
        &self,
        method: u32,
        max_len: usize,
        mut encode: impl FnMut(&mut [u8]) -> usize,
        timeout: Duration,
    ) -> Result<KeptMessage, CallError> {
        if let Some(handoff) = Handoff::filled(self.hub(), max_len, &mut encode) {
            return handoff.call(self, Request { first: self.shared.first, method, timeout }).await;
        }
        self.make_call(Size::of(max_len), timeout, |endpoint, conn, left, token| {
            endpoint.call_with(conn, method, max_len, &mut encode, left, token)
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
        let (size, mut body) = (Size::of_buffer(&body), Some(body));
        let send = |endpoint: &mut Endpoint, conn, left, token| {
            hand_over(&mut body, |body| endpoint.call_buf(conn, method, body, left, token))
        };
        self.make_call(size, timeout, send).await
    }

    /// For a call that fails without its endpoint's knowing.
    pub(crate) fn count_failure(&self, error: CallError) -> CallError {
        self.hub().endpoint.board.meters.calls.note_failure(&error);
        error
    }

    pub(super) fn count_unsent(&self, error: Error) -> CallError {
        self.count_failure(CallError::NeverSent(cause_of(error)))
    }

    fn make_call(
        &self,
        size: Size,
        timeout: Duration,
        send: impl FnMut(&mut Endpoint, ConnId, Duration, u64) -> Result<CallId>,
    ) -> impl Future<Output = Result<KeptMessage, CallError>> {
        let waiter = Waiter::new(self.hub(), Some(Patience { timeout, call: None }));
        self.call_in_turn(waiter, size, timeout, send)
    }

    /// Has `waiter` repeat `send` until the request has been taken, and then waits for the response.
    pub(super) fn call_in_turn(
        &self,
        mut waiter: Waiter<&Hub>,
        size: Size,
        timeout: Duration,
        mut send: impl FnMut(&mut Endpoint, ConnId, Duration, u64) -> Result<CallId>,
    ) -> impl Future<Output = Result<KeptMessage, CallError>> {
        let mut pending = PendingResult::new(self.hub());
        poll_fn(move |cx| {
            if pending.has_begun() {
                return pending.poll(cx).map(response_in);
            }
            let begun = waiter.poll(cx, self.shared.room(Work::Call, size), |core, waited| {
                core.attempt_on_current_leg(self.shared.first, |core, conn| {
                    pending.begin_for(core, Some(cx.waker()), |endpoint, token| {
                        send(endpoint, conn, timeout.saturating_sub(waited), token).map(Some)
                    })
                })
            });
            ready!(begun).map_err(|error| self.count_unsent(error))?;
            self.hub().note_wait();
            Poll::Pending
        })
    }

    /// Repeats `begin`, with the leg and the time that is left, until the request has been taken.
    pub(super) async fn begin_call<T>(
        &self,
        size: Size,
        timeout: Duration,
        mut begin: impl FnMut(&mut Core, ConnId, Duration) -> Result<T>,
    ) -> Result<T, CallError> {
        let attempt = |core: &mut Core, waited| {
            let left = timeout.saturating_sub(waited);
            core.attempt_on_current_leg(self.shared.first, |core, conn| begin(core, conn, left))
        };
        let (patience, room) =
            (Patience { timeout, call: None }, self.shared.room(Work::Call, size));
        let begun = self.hub().within(patience, room, attempt).await;
        begun.map_err(|error| self.count_unsent(error))
    }
}

impl PendingResult<'_> {
    pub(super) async fn response(self) -> Result<KeptMessage, CallError> {
        response_in(self.result().await)
    }
}

#[inline]
pub(super) fn response_in(ended: Result<Ended>) -> Result<KeptMessage, CallError> {
    match ended {
        Ok(Ended::Call(result)) => result,
        Ok(_) => unreachable!("a token is for one thing"),
        Err(error) => Err(CallError::OutcomeUnknown(cause_of(error))),
    }
}

pub(super) fn cause_of(error: Error) -> Cause {
    match error {
        Error::TimedOut => Cause::TimedOut,
        Error::Disconnected(reason) => Cause::Closed(reason),
        other => Cause::Refused(Box::new(other)),
    }
}

//! Relaying a call to an upstream, which may be a connection of any handle.

use std::future::{pending, poll_fn};
use std::pin::pin;
use std::task::Poll;
use std::time::Duration;

use super::hub::Core;
use super::items::CallEnd;
use super::lines::{Condition, Size};
use super::pending::PendingResult;
use super::streaming::call_error;
use super::waiter::{Patience, Unfinished, Waiter};
use super::{Call, CallStream, Connection};
use crate::calls::{NO_ROOM_FOR_CALLER, SLOW_CALLER, relayed_failure};
use crate::connection::Unread;
use crate::{CallError, Cause, Endpoint, Error, KeptMessage, Result};

/// How often a response that waits looks at whether its caller has stopped reading.
const LOOK_EVERY: Duration = Duration::from_millis(100);

/// The output of whichever is ready first. `second` is polled only while `first` is not.
async fn race<T>(first: impl Future<Output = T>, second: impl Future<Output = T>) -> T {
    let (mut first, mut second) = (pin!(first), pin!(second));
    poll_fn(|cx| match first.as_mut().poll(cx) {
        Poll::Pending => second.as_mut().poll(cx),
        ready => ready,
    })
    .await
}

impl Call {
    /// Passes it on to `upstream`, and the answer back, which it also returns. The time that it has left
    /// and its cancellation go with it, and so do a streamed call's items, both ways.
    ///
    /// While the upstream is full or reconnecting, it waits until its deadline, and for at most
    /// `timeouts.operation`.
    ///
    /// # Errors
    ///
    /// Why the upstream gave no response. The caller has been failed then: with the upstream's own code,
    /// [`CallError::NOT_RELAYED`] or [`CallError::IN_DOUBT`].
    pub async fn relay(mut self, upstream: &Connection) -> Result<KeptMessage, CallError> {
        let request = self.take_body();
        let mut outcome = match self.is_streamed() {
            true => self.relay_streamed(upstream, request).await,
            false => self.relay_plain(upstream, request).await,
        };
        let failure = match &mut outcome {
            Ok(response) => self.pass_back(upstream, response).await.err().map(call_error),
            Err(error) => Some(error.clone()),
        };
        if let Some((code, text)) = failure.as_ref().map(relayed_failure) {
            self.fail(code, &text);
        }
        outcome
    }

    async fn relay_plain(
        &self,
        upstream: &Connection,
        request: KeptMessage,
    ) -> Result<KeptMessage, CallError> {
        let (size, mut result) = (Size::of_buffer(&request), PendingResult::new(upstream.hub()));
        let begin = |core: &mut Core, conn, left| {
            result.begin(core, |endpoint, token| {
                Ok(Some(endpoint.call_buf(conn, self.method(), &request, left, token)?))
            })
        };
        self.before_sending(upstream.begin_call(size, self.timeout(), begin)).await?;
        drop(request);
        self.after_sending(result.response()).await
    }

    async fn relay_streamed(
        &self,
        upstream: &Connection,
        request: KeptMessage,
    ) -> Result<KeptMessage, CallError> {
        let size = Size::of_buffer(&request);
        let begin = |endpoint: &mut Endpoint, conn, left, token| {
            let request = (conn, self.method(), &request);
            Ok(endpoint.calls.stream(&mut endpoint.connections, request, left, token)?)
        };
        let stream =
            self.before_sending(upstream.begin_stream(size, self.timeout(), begin)).await?;
        drop(request);
        self.after_sending(race(self.feed_caller(&stream), self.feed_upstream(&stream))).await
    }

    fn timeout(&self) -> Duration {
        self.time_left().unwrap_or(Duration::MAX)
    }

    async fn before_sending<T>(
        &self,
        send: impl Future<Output = Result<T, CallError>>,
    ) -> Result<T, CallError> {
        let longest = self.served.owed.connection.hub().endpoint.local.settings.operation_timeout;
        let too_long = async {
            self.nap(longest).await;
            Cause::TimedOut
        };
        let give_up = async { Err(CallError::NeverSent(race(self.given_up(), too_long).await)) };
        let mut send = pin!(send);
        let unless_expired =
            poll_fn(|cx| if self.is_expired() { Poll::Pending } else { send.as_mut().poll(cx) });
        race(unless_expired, give_up).await
    }

    async fn after_sending<T>(
        &self,
        answer: impl Future<Output = Result<T, CallError>>,
    ) -> Result<T, CallError> {
        race(answer, async { Err(CallError::OutcomeUnknown(self.given_up().await)) }).await
    }

    async fn given_up(&self) -> Cause {
        if !self.is_expired() {
            self.cancelled().await;
        }
        if self.timeout().is_zero() { Cause::TimedOut } else { Cause::Cancelled }
    }

    async fn nap(&self, time: Duration) {
        let (hub, patience) =
            (self.served.owed.connection.hub(), Patience { timeout: time, call: None });
        let _ = hub.within(patience, Condition::Nap, |_, _| Err::<(), _>(Unfinished::Later)).await;
    }

    /// It ends only by failing, since the status is what ends a stream.
    async fn feed_upstream(&self, stream: &CallStream) -> Result<KeptMessage, CallError> {
        let pass_all = async {
            while self.call_end().has_item().await? {
                self.call_end().pass_oldest(stream.call_end()).await?;
            }
            Ok(())
        };
        match pass_all.await {
            Ok(()) => stream.finish(),
            Err(error @ Error::TooLarge { .. }) => return Err(call_error(error)),
            // One side or the other has ended, and says why itself.
            Err(_) => {}
        }
        pending().await
    }

    async fn feed_caller(&self, stream: &CallStream) -> Result<KeptMessage, CallError> {
        let from = stream.call_end();
        while from.has_item().await.map_err(call_error)? {
            let too_slow = async {
                loop {
                    self.nap(SLOW_CALLER).await;
                    if from.with_items(|items, at| items.cannot_make_way(&mut at.connections))? {
                        return Err(NO_ROOM_FOR_CALLER);
                    }
                }
            };
            match race(from.pass_oldest(self.call_end()), too_slow).await {
                Ok(()) => {}
                // The caller has given up, or soon will have.
                Err(Error::StreamEnded | Error::Closed | Error::Disconnected(_)) => pending().await,
                Err(error) => return Err(call_error(error)),
            }
        }
        stream.response().await
    }

    /// A response that waits holds its upstream back, so it does not wait there for a caller that is stuck.
    async fn pass_back(&self, upstream: &Connection, response: &mut KeptMessage) -> Result<()> {
        let (hub, caller) = (self.served.owed.connection.hub(), self.served.owed.responder.conn());
        let is_stuck = |endpoint: &mut Endpoint| {
            endpoint.connections.find(caller).is_some_and(|at| endpoint.connections.is_stuck(at))
        };
        let stuck = async {
            while hub.with_endpoint(is_stuck) == Ok(false) {
                self.nap(LOOK_EVERY).await;
            }
            None
        };
        if let Some(outcome) = race(async { Some(self.respond_buf(&*response).await) }, stuck).await
        {
            return outcome;
        }
        match upstream.hub().with_endpoint(|endpoint| endpoint.connections.set_aside(response))? {
            true => self.respond(response).await,
            false => Err(NO_ROOM_FOR_CALLER),
        }
    }
}

impl CallEnd<'_> {
    /// Waits for an item, and says whether one has come or they have ended.
    async fn has_item(self) -> Result<bool> {
        let shared = &self.connection.shared;
        let attempt = |core: &mut Core| Ok(shared.try_inbox(&mut core.state, self.end)?.is_some());
        self.connection.hub().until(Condition::Item(self.end.into()), attempt).await
    }

    /// Sends its oldest item on. While that waits it is in the inbox, where it can be set aside.
    async fn pass_oldest(self, to: CallEnd<'_>) -> Result<()> {
        let mut waiter = Waiter::new(to.connection.hub(), None);
        poll_fn(|cx| {
            // It is taken out for each attempt, so that two handles' locks are never held together.
            let Some((item, was_moved)) = self.with_items(|items, _| items.take())? else {
                return Poll::Ready(Ok(()));
            };
            let sent = waiter.poll(cx, Condition::ItemRoom(to.end.into()), |core, _| {
                let sent = core.endpoint()?.send_item_buf(to.end, &item);
                sent.map_err(|refused| to.unfinished(core, refused.error))
            });
            self.with_items(|items, Endpoint { calls, connections, .. }| match sent {
                Poll::Ready(Ok(())) => calls.streams.note_read(connections, self.end, item.len()),
                _ => items.put_back(item, was_moved),
            })?;
            sent
        })
        .await
    }

    fn with_items<T>(
        self,
        action: impl FnOnce(&mut Unread<KeptMessage>, &mut Endpoint) -> T,
    ) -> Result<T> {
        let mut core = self.connection.hub().lock()?;
        let (endpoint, state) = core.parts()?;
        let inbox = state.inbound(self.connection.shared.first).streams.get_mut(&self.end);
        Ok(action(&mut inbox.expect("it lasts as long as its call").items, endpoint))
    }
}

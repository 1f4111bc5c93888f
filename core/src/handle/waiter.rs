//! One future's wait: its place in a line, and its deadline.

use std::ops::Deref;
use std::task::{Context, Poll, Waker};
use std::time::{Duration, Instant};

use super::hub::{Core, Hub};
use super::lines::{Condition, Place};
use crate::{CallId, Clock, Error, Responder, Result};

/// Why an attempt did not succeed.
pub(super) enum Unfinished {
    /// It is to be repeated when its line is woken.
    Later,
    /// The same, but it is the pool that has no room.
    WhenPoolIsReady,
    Failed(Error),
}

impl From<Error> for Unfinished {
    fn from(error: Error) -> Self {
        match error {
            Error::Full => Self::Later,
            Error::PoolEmpty => Self::WhenPoolIsReady,
            error => Self::Failed(error),
        }
    }
}

/// How long a wait may last. The time counts from its first refusal, so most read no clock.
#[derive(Clone, Copy)]
pub(super) struct Patience {
    pub(super) timeout: Duration,
    /// The peer's call that it is for, and that call's deadline. Its cancel ends the wait too.
    pub(super) call: Option<(Responder, Option<Instant>)>,
}

/// How far a wait has come. Only a [`Waiter`] can give it up.
pub(super) struct Wait {
    place: Option<Place>,
    patience: Option<Patience>,
    /// The reminder of its deadline, and when that was set.
    alarm: Option<(CallId, Instant)>,
}

pub(super) struct Waiter<H: Deref<Target = Hub>> {
    hub: H,
    wait: Wait,
}

impl<H: Deref<Target = Hub>> Waiter<H> {
    pub(super) fn new(hub: H, patience: Option<Patience>) -> Self {
        Self::resume(hub, Wait::new(patience))
    }

    pub(super) fn resume(hub: H, wait: Wait) -> Self {
        Self { hub, wait }
    }

    /// `attempt` gets the time that has been waited. Past the deadline, it ends in [`Error::TimedOut`].
    #[inline]
    pub(super) fn poll<T>(
        &mut self,
        cx: &Context<'_>,
        condition: Condition,
        attempt: impl FnOnce(&mut Core, Duration) -> Result<T, Unfinished>,
    ) -> Poll<Result<T>> {
        // Declared first, so that it is dropped after the lock.
        let stale: Option<Waker>;
        let mut core = self.hub.lock()?;
        stale = self.wait.place.and_then(|place| core.state.lines.leave(place));
        let waker = (cx.waker(), self.wait.place.is_some() && stale.is_none());
        let outcome = self.wait.step(&mut core, &self.hub.clock, waker, condition, attempt);
        if outcome.is_pending() {
            self.hub.note_wait();
        }
        outcome
    }
}

impl<H: Deref<Target = Hub>> Drop for Waiter<H> {
    #[inline]
    fn drop(&mut self) {
        if let Some(place) = self.wait.place {
            drop(self.hub.lock().map(|mut core| self.wait.give_up(&mut core, place)));
        }
    }
}

impl Wait {
    pub(super) fn new(patience: Option<Patience>) -> Self {
        Self { place: None, patience, alarm: None }
    }

    /// Makes an attempt if it may, and otherwise stands in line. It must not be asleep there now.
    #[inline]
    pub(super) fn step<T>(
        &mut self,
        core: &mut Core,
        clock: &Clock,
        (waker, was_woken): (&Waker, bool),
        condition: Condition,
        attempt: impl FnOnce(&mut Core, Duration) -> Result<T, Unfinished>,
    ) -> Poll<Result<T>> {
        let outcome = match (self.place, self.alarm) {
            (None, _) if core.state.lines.must_queue(condition) => Err(Unfinished::Later),
            (Some((_, serial)), Some(_)) if !core.state.alarms.contains_key(&serial) => {
                Err(Unfinished::Failed(Error::TimedOut))
            }
            (_, alarm) => {
                attempt(core, alarm.map_or(Duration::ZERO, |(_, since)| clock.now() - since))
            }
        };
        let result = match outcome {
            Ok(value) => Ok(value),
            Err(unfinished) => {
                match self.stand_in_line(core, clock, waker, condition, unfinished) {
                    Ok(()) => return Poll::Pending,
                    Err(error) => Err(error),
                }
            }
        };
        if let Some((_, serial)) = self.place {
            self.end(core, (condition, serial), was_woken);
        }
        Poll::Ready(result)
    }

    /// Fails if there is nothing to wait for.
    fn stand_in_line(
        &mut self,
        core: &mut Core,
        clock: &Clock,
        waker: &Waker,
        condition: Condition,
        unfinished: Unfinished,
    ) -> Result<()> {
        if let Unfinished::Failed(error) = unfinished {
            return Err(error);
        } else if core.is_retired() {
            return Err(Error::Closed);
        }
        let serial = self.place.map_or_else(|| core.state.next_serial(), |(_, serial)| serial);
        let place = (condition, serial);
        if let (Some(patience), None) = (self.patience, self.alarm) {
            let now = clock.now();
            self.alarm = Some((core.set_alarm(place, patience, now)?, now));
        }
        if matches!(unfinished, Unfinished::WhenPoolIsReady) {
            core.state.lines.await_pool(condition);
        }
        core.state.lines.sleep(place, waker.clone());
        self.place = Some(place);
        Ok(())
    }

    /// Gives its waker, to be dropped after the lock.
    fn give_up(&mut self, core: &mut Core, place: Place) -> Option<Waker> {
        let stale = core.state.lines.leave(place);
        self.end(core, place, stale.is_none());
        stale
    }

    fn end(&mut self, core: &mut Core, place: Place, was_woken: bool) {
        self.place = None;
        core.state.lines.pass_on(place, was_woken);
        if let Some((reminder, _)) = self.alarm.take() {
            core.state.alarms.remove(&place.1);
            self.patience.and_then(|patience| core.state.answering.remove(&patience.call?.0));
            let _ = core.endpoint().map(|endpoint| endpoint.cancel(reminder));
        }
    }
}

impl Core {
    fn set_alarm(
        &mut self,
        (condition, token): Place,
        Patience { mut timeout, call }: Patience,
        now: Instant,
    ) -> Result<CallId> {
        if call.is_some_and(|(call, _)| self.state.is_cancelled(call)) {
            return Err(Error::TimedOut);
        }
        if let Some((_, Some(deadline))) = call {
            timeout = timeout.min(deadline.saturating_duration_since(now));
        }
        let (endpoint, state) = self.parts()?;
        let reminder = endpoint.calls.remind(timeout, token)?;
        state.alarms.insert(token, condition);
        state.answering.extend(call.map(|(call, _)| (call, token)));
        Ok(reminder)
    }
}

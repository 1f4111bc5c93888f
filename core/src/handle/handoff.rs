//! Making a call through a [tray](super::trays), on both sides of it.
//!
//! Whoever takes the hub's lock first sends what has been submitted. So a call keeps its place among
//! all else that its task does, and one that is given up is never still on its way.

use std::future::poll_fn;
use std::task::{Context, Poll, Waker};

use super::Connection;
use super::calls::response_in;
use super::hub::{Core, Hub};
use super::lines::{Condition, Size, Work};
use super::results::Slot;
use super::state::State;
use super::trays::{LONGEST_REQUEST, Request, Settled, Stage, Trays};
use super::waiter::{Patience, Wait, Waiter};
use crate::{CallError, Clock, Error, KeptMessage};

/// A caller's hold on a tray. Dropping it cancels the call.
pub(super) struct Handoff<'a> {
    hub: &'a Hub,
    trays: &'a Trays,
    index: usize,
    /// It has been submitted, and has not been taken back.
    is_away: bool,
}

impl<'a> Handoff<'a> {
    /// A tray with the request that `encode` writes, if the hub has one for that length.
    #[inline]
    pub(super) fn filled(
        hub: &'a Hub,
        max_len: usize,
        encode: impl FnOnce(&mut [u8]) -> usize,
    ) -> Option<Self> {
        let trays = hub.trays().filter(|_| max_len <= LONGEST_REQUEST)?;
        let handoff = Self { hub, trays, index: trays.take_free()?, is_away: false };
        let body = &mut trays.lock(handoff.index).body;
        // Cleared, since its last request may have been for another peer.
        body.clear();
        body.resize(max_len, 0);
        let len = encode(body);
        assert!(len <= max_len, "the encoder claims more bytes than it was given");
        body.truncate(len);
        Some(handoff)
    }

    pub(super) async fn call(
        mut self,
        connection: &Connection,
        request @ Request { method, timeout, .. }: Request,
    ) -> Result<KeptMessage, CallError> {
        let waiter = match poll_fn(|cx| self.poll(cx, request)).await {
            Settled::Ended(ended) => return response_in(Ok(ended)),
            Settled::Lost => return response_in(Err(Error::Closed)),
            Settled::NeverSent(error) => return Err(connection.count_unsent(error)),
            Settled::Waiting(wait) => Waiter::resume(self.hub, wait),
        };
        let size = Size::of(self.trays.lock(self.index).body.len());
        let call = connection.call_in_turn(waiter, size, timeout, |endpoint, conn, left, token| {
            endpoint.call(conn, method, &self.trays.lock(self.index).body, left, token)
        });
        call.await
    }

    /// The first poll submits it.
    fn poll(&mut self, cx: &Context<'_>, request: Request) -> Poll<Settled> {
        // After a fork, its lock may be held by a thread that this process lacks.
        let Some(trays) = self.hub.trays() else { return Poll::Ready(Settled::Lost) };
        // Declared first, so that it is dropped after the lock.
        let _stale: Option<Waker>;
        let mut tray = trays.lock(self.index);
        match std::mem::take(&mut tray.stage) {
            Stage::Settled(settled) => {
                self.is_away = false;
                return Poll::Ready(settled);
            }
            Stage::Empty => tray.stage = Stage::Submitted(request),
            unsettled => tray.stage = unsettled,
        }
        _stale = tray.waker.replace(cx.waker().clone());
        drop(tray);
        if !std::mem::replace(&mut self.is_away, true) && !trays.submitted.add(self.index) {
            // The worker has gone, and taking the lock tells that.
            self.hub.lock().into_iter().for_each(|mut core| {
                core.send_from_trays(trays, [self.index], &self.hub.clock);
            });
        }
        self.hub.note_wait();
        Poll::Pending
    }

    #[cold]
    fn take_back(&mut self) {
        let Ok(mut core) = self.hub.lock() else { return };
        let mut tray = self.trays.lock(self.index);
        let (stage, _stale) = (std::mem::take(&mut tray.stage), tray.waker.take());
        drop(tray);
        if let Stage::Open { token, call } = stage {
            core.abandon(token, Some(call));
        }
        drop(core);
        if let Stage::Settled(Settled::Waiting(wait)) = stage {
            drop(Waiter::resume(self.hub, wait));
        }
    }
}

impl Drop for Handoff<'_> {
    fn drop(&mut self) {
        if self.is_away {
            self.take_back();
        }
        self.trays.give_back(self.index);
    }
}

impl Core {
    #[inline(never)]
    pub(super) fn send_from_trays(
        &mut self,
        trays: &Trays,
        indices: impl IntoIterator<Item = usize>,
        clock: &Clock,
    ) {
        indices.into_iter().for_each(|index| self.send_from_tray(trays, index, clock));
    }

    /// Does what the first poll of the call's future would have done under the lock.
    fn send_from_tray(&mut self, trays: &Trays, index: usize, clock: &Clock) {
        let mut tray = trays.lock(index);
        let Stage::Submitted(Request { first, method, timeout }) = tray.stage else {
            unreachable!("it was in the list")
        };
        let token = self.state.results.next_token();
        let mut wait = Wait::new(Some(Patience { timeout, call: None }));
        let room = Condition::Room(first, Work::Call, Size::of(tray.body.len()));
        let waker = tray.waker.as_ref().expect("it was submitted with one");
        let sent = wait.step(self, clock, (waker, false), room, |core, _| {
            core.attempt_on_current_leg(first, |core, conn| {
                core.endpoint()?.call(conn, method, &tray.body, timeout, token)
            })
        });
        match sent {
            Poll::Ready(Ok(call)) => {
                tray.stage = Stage::Open { token, call };
                self.state.results.insert(Slot::ForTray(index));
            }
            Poll::Ready(Err(error)) => {
                self.state.lines.wake_outside(tray.settle(Settled::NeverSent(error)));
            }
            // The line has a clone of the waker, so the caller sleeps on until its turn comes.
            Poll::Pending => drop(tray.settle(Settled::Waiting(wait))),
        }
    }
}

impl State {
    pub(super) fn settle_tray(&mut self, index: usize, settled: Settled) {
        let trays = self.trays.as_ref().expect("a call has come in one");
        self.lines.wake_outside(trays.lock(index).settle(settled));
    }
}

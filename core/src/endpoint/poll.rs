//! One turn of an endpoint, and the choice of which connections it looks at.

use super::connection::State;
use super::{Endpoint, Event};
use crate::transport::Link;

/// This many connections are served every turn however quiet they are.
const ALWAYS_HOT: usize = 4;
/// A further connection goes cold after one to two such spells with nothing to do.
const TURNS_PER_SPELL: u32 = 2048;
/// Cold connections looked at in a turn that found nothing else. A busy turn looks at one.
const SWEEP: usize = 8;

/// Clears the endpoint's mark when a poll ends, even by a panic.
struct Polling<'a> {
    endpoint: &'a mut Endpoint,
    serial: u64,
    is_complete: bool,
}

impl Drop for Polling<'_> {
    #[inline]
    fn drop(&mut self) {
        if self.endpoint.serial == self.serial {
            self.endpoint.is_polling = false;
            if !self.is_complete {
                self.endpoint.mend_after_panic();
            }
        }
    }
}

impl Endpoint {
    /// Does a bounded amount of work without blocking, hands each event to `handler`, and returns
    /// how many frames and events there were. It also lets go of sends that were held for batching.
    ///
    /// # Panics
    ///
    /// If the handler polls this endpoint again, or puts another in its place.
    #[inline]
    pub fn poll(&mut self, mut handler: impl FnMut(&mut Endpoint, Event<'_>)) -> usize {
        assert!(!self.is_polling, "an endpoint cannot be polled from its own handler");
        self.is_polling = true;
        let mut polling = Polling { serial: self.serial, endpoint: self, is_complete: false };
        let work = polling.endpoint.turn(&mut handler);
        polling.is_complete = true;
        work
    }

    /// Does what a handler's panic cut short, so that an endpoint that outlives it works on.
    #[cold]
    fn mend_after_panic(&mut self) {
        self.give_back_delivered_loan();
        for index in self.hot.clone() {
            self.conns[index].link.iter_mut().for_each(Link::end_batch);
            self.nudge(index);
        }
    }

    #[inline(always)]
    fn turn(&mut self, handler: &mut impl FnMut(&mut Endpoint, Event<'_>)) -> usize {
        if !self.doorbell.is_quiet() {
            self.attend();
        }
        #[cfg(verbs)]
        if !self.lanes.is_empty() {
            self.poll_completions();
        }
        let mut work = self.emit_queued(handler);
        let mut at = 0;
        while let Some(&index) = self.hot.get(at) {
            work += self.serve(index, handler);
            at += 1;
        }
        if self.conns.len() > 1 || self.hot.is_empty() || !self.vacated.is_empty() {
            self.rotate(work);
        }
        work
    }

    #[inline(always)]
    fn serve(&mut self, index: usize, handler: &mut impl FnMut(&mut Endpoint, Event<'_>)) -> usize {
        let mut work = self.deliver(index, handler);
        if self.conns[index].is_attentive {
            self.tend(index);
            work += self.emit_queued(handler);
        } else if work == 0 {
            return 0;
        }
        let conn = &mut self.conns[index];
        conn.is_active |= work > 0;
        conn.link.iter_mut().for_each(Link::flush);
        work
    }

    #[inline(always)]
    pub(super) fn emit(
        &mut self,
        handler: &mut (impl FnMut(&mut Endpoint, Event<'_>) + ?Sized),
        event: Event<'_>,
    ) {
        let serial = self.serial;
        handler(self, event);
        assert!(
            self.serial == serial,
            "a handler cannot replace the endpoint that is being polled"
        );
    }

    #[inline(always)]
    fn emit_queued(&mut self, handler: &mut impl FnMut(&mut Endpoint, Event<'_>)) -> usize {
        if self.events.is_empty() { 0 } else { self.emit_all(handler) }
    }

    #[inline(never)]
    fn emit_all(&mut self, handler: &mut impl FnMut(&mut Endpoint, Event<'_>)) -> usize {
        let mut count = 0;
        while let Some(event) = self.events.pop_front() {
            self.emit(handler, event);
            count += 1;
        }
        count
    }

    /// Has the connection served every turn.
    #[inline]
    pub(super) fn heat(&mut self, index: usize) {
        let conn = &mut self.conns[index];
        if conn.is_hot || conn.state == State::Vacant {
            return;
        }
        (conn.is_hot, conn.is_active) = (true, true);
        conn.refresh();
        self.hot.push(index);
        if std::mem::take(&mut conn.is_armed) {
            conn.link.iter_mut().filter_map(Link::as_shm).for_each(|link| link.disarm());
            self.unarmed.push(index);
        }
    }

    /// Has the connection looked at afresh before the endpoint next sleeps.
    #[inline]
    pub(super) fn nudge(&mut self, index: usize) {
        let conn = &mut self.conns[index];
        if conn.state != State::Vacant {
            (conn.is_attentive, conn.is_due, conn.is_blocked) = (true, true, false);
            self.heat(index);
        }
    }

    /// Moves connections between the hot list and the cold rest, and frees slots.
    fn rotate(&mut self, work: usize) {
        if !self.vacated.is_empty() {
            for list in [&mut self.hot, &mut self.unarmed] {
                list.retain(|index| self.conns[*index].state != State::Vacant);
            }
            self.free.append(&mut self.vacated);
        }
        self.turns = self.turns.wrapping_add(1);
        if self.turns.is_multiple_of(TURNS_PER_SPELL) && self.hot.len() > ALWAYS_HOT {
            self.cool(false);
        }
        let cold = self.conns.len() - self.free.len() - self.hot.len();
        for _ in 0..cold.min(if work == 0 { SWEEP } else { 1 }) {
            self.sweep_cursor =
                if self.sweep_cursor + 1 < self.conns.len() { self.sweep_cursor + 1 } else { 0 };
            let conn = &mut self.conns[self.sweep_cursor];
            if !conn.is_hot && conn.has_work(self.loan_limit) {
                self.heat(self.sweep_cursor);
            }
        }
    }

    /// Takes connections off the hot list: `all` of them, or those that have been quiet.
    pub(super) fn cool(&mut self, all: bool) {
        self.hot.retain(|index| {
            let conn = &mut self.conns[*index];
            conn.is_hot = !all && (std::mem::take(&mut conn.is_active) || conn.is_due);
            if !conn.is_hot {
                conn.link.iter_mut().for_each(Link::flush);
                conn.refresh();
            }
            conn.is_hot
        });
    }
}

//! Ending an endpoint's work in order.
//!
//! Clients go first: the requests that wait, and the connections that were accepted. In a runtime
//! they are counted for all the workers together, since any worker may yet be handed a request or
//! asked to use its own connections. Those are closed once no client is left and they are idle.

use std::sync::Arc;
use std::time::Duration;

use super::{Connection, Connections, Event};
use crate::base::millis;
use crate::control::RuntimeDrain;
use crate::{CloseReason, ConnId};

pub(crate) const CUT_BY_DRAIN: CloseReason =
    CloseReason::TimedOut("the drain reached its deadline");

pub(super) struct Drain {
    close_at: u64,
    cut_at: u64,
    /// The endpoint's owner knows which calls are unanswered, and does the closing that is due at `close_at`.
    is_closed_by_caller: bool,
    runtime: Option<Arc<RuntimeDrain>>,
}

impl Connections {
    /// A runtime has already stopped listening, for all its workers at once.
    pub(crate) fn begin_drain(&mut self, within: Duration, runtime: Option<Arc<RuntimeDrain>>) {
        if runtime.is_some() {
            self.events.push_back(Event::DrainBegun { within });
        } else {
            // Until the control thread has obeyed, it may still bring a request.
            let (endpoint, until_obeyed) = (self.endpoint.clone(), self.endpoint.load.ticket());
            self.endpoint.command(move |controller| {
                controller.stop_listening(endpoint.local.id);
                drop(until_obeyed);
                endpoint.queues.doorbell.ring();
            });
        }
        let cut_at = self.endpoint.now_ms().saturating_add(millis(within));
        let close_at = cut_at - millis(self.endpoint.local.settings.close_timeout.min(within / 2));
        let runtime = runtime.or(self.drain.take().and_then(|earlier| earlier.runtime));
        self.drain = Some(Drain { close_at, cut_at, is_closed_by_caller: false, runtime });
        for index in 0..self.slots.len() {
            self.slots[index].details.owes_drain = true;
            self.nudge(index);
        }
        self.endpoint.start_ticks();
    }

    pub(crate) fn leave_closing_to_caller(&mut self) {
        self.drain.iter_mut().for_each(|drain| drain.is_closed_by_caller = true);
    }

    pub(crate) fn is_drain_due_to_close(&self) -> bool {
        self.drain.as_ref().is_some_and(|drain| self.endpoint.now_ms() >= drain.close_at)
    }

    pub(crate) fn was_accepted(&self, conn: ConnId) -> bool {
        self.find(conn).is_some_and(|index| self.slots[index].details.as_client.is_some())
    }

    pub(crate) fn end_drain_if_done(&mut self) {
        let Some(Drain { runtime, .. }) = &self.drain else { return };
        let has_clients = runtime.is_some() && self.endpoint.runtime_clients().count() > 0;
        if !has_clients && self.endpoint.load.count() == 0 {
            self.end_drain();
        }
    }

    fn end_drain(&mut self) {
        self.drain
            .take()
            .and_then(|drain| drain.runtime)
            .iter()
            .for_each(|runtime| runtime.ring_all());
        self.events.push_back(Event::Drained);
    }

    pub(super) fn tick_drain(&mut self, now: u64) {
        let Some(Drain { close_at, cut_at, is_closed_by_caller, ref runtime }) = self.drain else {
            return;
        };
        let is_due = now >= close_at && !is_closed_by_caller;
        let live = || self.slots.iter().filter(|conn| conn.is_live());
        let has_clients = match runtime {
            Some(_) => self.endpoint.runtime_clients().count() > 0,
            None => {
                self.endpoint.load.count()
                    > live().filter(|conn| conn.details.as_client.is_none()).count()
            }
        };
        if now >= cut_at && live().next().is_none() {
            return self.end_drain();
        }
        for index in 0..self.slots.len() {
            let is_idle = self.slots[index].is_idle(now);
            if now >= cut_at {
                self.cut(index, CUT_BY_DRAIN);
            } else if (is_due || is_idle && !has_clients) && self.slots[index].is_usable() {
                self.begin_close(index, CloseReason::Local);
            }
        }
    }
}

impl Connection {
    /// Whether it has no work left, and has carried nothing but a topic's updates since the last
    /// tick. A peer that has made calls on it, or has a window of ours, is left to close it as a
    /// client is, since it alone knows when it is done.
    fn is_idle(&mut self, now: u64) -> bool {
        let is_served = self.last_call.serial != 0 || self.details.grants.has_open();
        let is_link_busy = self
            .link
            .as_ref()
            .is_some_and(|link| link.has_operations() || link.backlog().is_some());
        let has_unsent =
            !self.state().queue.is_empty() || !self.wants.is_empty() || self.owes_layer();
        let is_busy = is_served
            || is_link_busy
            || has_unsent
            || self.open_calls() > 0
            || self.has_transfers();
        let traffic = self.meters.sent.count.get() + self.meters.received.count.get()
            - self.details.layers.publications;
        self.details.stall.traffic.look((!is_busy).then_some(traffic), now).is_some()
    }
}

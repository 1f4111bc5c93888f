//! The ways in which a connection ends. [`Phase`] has the states.

use super::phase::{Exchanged, Graceful, Phase};
use super::schedule::Attention;
use super::{Connection, Connections, Event, Host, Wants};
use crate::CloseReason;
use crate::base::millis;
use crate::memory::Holding;
use crate::transport::AnyLink;

/// Takes the next step of a close, and says whether the connection needs nothing else.
#[cold]
pub(super) fn wind_down(host: &mut impl Host, index: usize) -> bool {
    let connections = host.connections();
    connections.send_close(index);
    let conn = &mut connections.slots[index];
    let Some(reason) = conn.link.as_ref().and_then(|link| conn.state().phase.verdict(link)) else {
        return false;
    };
    conn.link.iter_mut().for_each(|link| link.halt());
    connections.report_one_sided_work(index);
    if connections.slots[index].has_transfers() {
        // Their results come first, and wait until the card has let go of their memory.
        connections.change(index, |state| state.phase.cut(reason));
        connections.slots[index].marks.attend(Attention::Chores);
    } else if connections.schedule.may_finish() {
        Connections::finish(host, index, reason);
    } else {
        connections.cut(index, reason);
    }
    true
}

impl Connections {
    pub(crate) fn begin_close(&mut self, index: usize, reason: CloseReason) {
        let conn = &mut self.slots[index];
        if !conn.is_live() {
            return;
        }
        conn.link.iter_mut().for_each(|link| link.leave_log());
        if reason == CloseReason::Local && !conn.details.peer_is_draining {
            conn.details.redial = None;
        }
        if conn.is_connecting() && conn.state().queue.is_empty() {
            self.cancel_set_up(index);
        }
        let deadline = self.endpoint.now_ms() + millis(self.endpoint.local.settings.close_timeout);
        self.change(index, |state| state.phase.begin_close(Graceful { reason, deadline }));
        self.send_close(index);
        self.nudge(index);
        self.endpoint.start_ticks();
    }

    /// Sends the closing frame once all else has gone. Operations end first, because the peer may
    /// disconnect as soon as it has the frame.
    fn send_close(&mut self, index: usize) {
        let conn = &mut self.slots[index];
        let is_due = !conn.is_usable() && conn.state().phase.can_send();
        let has_more = conn.has_backlog() || conn.owes_layer() || conn.has_transfers();
        if is_due
            && !has_more
            && conn.link.as_mut().is_some_and(|link| !link.has_operations() && link.put_close())
        {
            self.change(index, |state| state.phase.on_close_sent());
        }
    }

    /// Ends it at the next poll, whatever is on its way.
    #[cold]
    pub(crate) fn cut(&mut self, index: usize, reason: CloseReason) {
        if self.slots[index].is_connecting() {
            self.cancel_set_up(index);
        }
        self.link(index).into_iter().for_each(|link| link.leave_log());
        self.change(index, |state| state.phase.cut(reason));
        self.nudge(index);
    }

    /// Does nothing if the connection is open by the time the control thread hears of it.
    fn cancel_set_up(&self, index: usize) {
        let serial = self.slots[index].id.serial();
        self.endpoint.command(move |controller| controller.cancel(serial, CloseReason::Local));
    }

    /// Nothing more will arrive.
    pub(crate) fn lose(&mut self, index: usize, reason: CloseReason) {
        self.link(index).into_iter().for_each(|link| link.halt());
        let was_lost = self.slots[index].is_lost();
        self.change(index, |state| state.phase.lose(reason));
        if !was_lost {
            // Its next frame may be waiting for something that will now never come.
            self.nudge(index);
        }
    }

    /// Reports the end of a connection. One that was cut ends for that reason.
    #[cold]
    pub(crate) fn finish(host: &mut impl Host, index: usize, mut reason: CloseReason) {
        if let Phase::Cut(cut) = &host.connections().slots[index].state().phase {
            reason = cut.clone();
        }
        host.on_closed(index, &reason);
        let this = host.connections();
        this.discard_queue(index);
        this.change(index, |state| state.phase = Phase::Lingering);
        let conn = &mut this.slots[index];
        let (id, was_open, logged) = (conn.id, conn.link.is_some(), reason.clone());
        this.endpoint.report(move |board| board.close(id, &logged));
        // Whoever waits to respond again learns that there is no need.
        this.events
            .extend(conn.wants.contains(Wants::POOL_READY_EVENT).then_some(Event::PoolReady));
        (conn.wants, conn.details.awaited, conn.details.load, conn.details.as_client) =
            Default::default();
        conn.link.iter_mut().for_each(|link| link.close());
        let redial = conn.details.redial.take().filter(|_| was_open && this.drain.is_none());
        let successor = redial.and_then(|(plan, hello)| this.redial(plan, hello));
        host.on_superseded(id, &reason, successor);
        let this = host.connections();
        this.events.push_back(Event::Closed { conn: id, reason, successor });
        this.schedule.note_finished(this.events.len());
        this.linger(index);
        if this.drain.is_some() {
            this.endpoint.queues.doorbell.ring();
        }
    }

    /// Frees the slot, unless its link must stay.
    pub(super) fn linger(&mut self, index: usize) {
        let conn = &mut self.slots[index];
        if conn.link.as_mut().is_some_and(|link| link.must_linger()) {
            return conn.marks.attend(Attention::Chores);
        }
        conn.marks.attention = Attention::None;
        self.schedule.vacate(index, &mut conn.marks);
        if let Some(link) = conn.link.take() {
            link.loans().for_each(|buf| self.account.discharge(&conn.holdings, Holding::Lent, buf));
            let (serial, remains) = (conn.id.serial(), (link, conn.details.grants.take_windows()));
            self.endpoint.command(move |controller| controller.retire(serial, remains));
        }
        self.change(index, |state| state.phase = Phase::Vacant);
    }

    /// Begins to close everything, for good.
    pub(crate) fn close_all(&mut self) {
        let id = self.id;
        self.endpoint.command(move |controller| controller.stop_listening(id));
        for index in 0..self.slots.len() {
            self.slots[index].details.redial = None;
            self.change(index, |state| state.is_paused = false);
            self.begin_close(index, CloseReason::Local);
        }
        // Nobody will read what arrives now, so what is kept must not hold it up.
        self.account.limits.fixed_allowance = Some(usize::MAX);
    }

    /// Whether something that was sent cannot yet reach its peer without this side.
    pub(crate) fn owes_any_peer(&self) -> bool {
        self.slots.iter().any(|conn| match (&conn.state().phase, &conn.link) {
            (Phase::Closing(_, Exchanged::Ours | Exchanged::Both), Some(link)) => {
                !link.is_settled()
            }
            (phase, link) => phase.can_send() && (link.is_some() || !conn.state().queue.is_empty()),
        })
    }

    /// Shuts every peer out, and gives up the links, for the control thread to destroy.
    pub(crate) fn take_links(&mut self) -> Vec<AnyLink> {
        self.schedule.words.clear();
        let mut links =
            Vec::from_iter(self.slots.drain(..).filter_map(|Connection { link, .. }| link));
        links.iter_mut().for_each(|link| link.close());
        links
    }

    /// For a forked child: gives up a connection without touching it, unless it had ended.
    pub(crate) fn disown(&mut self, index: usize) -> bool {
        self.slots[index].is_live()
            && self
                .change(index, |state| std::mem::replace(&mut state.phase, Phase::Vacant).is_live())
    }
}

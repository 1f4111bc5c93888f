//! A connection's chores: all that it needs besides delivery.

use std::collections::VecDeque;

use sidelane_mempool::Pool;

use super::phase::Phase;
use super::schedule::Attention;
use super::{Connection, Connections, Event, Handler, Host};
use crate::memory::{Account, Tab};
use crate::transport::{Link, OneSided, Operation, dispatch};
use crate::{CloseReason, ConnId, Outcome, Result};

type Events = VecDeque<Event<'static>>;

/// Does a connection's chores. Only a poll calls it, after delivering `delivered` frames. Returns that
/// count plus the events emitted.
#[inline(never)]
pub(super) fn tend<L: Link, H: Host>(
    host: &mut H,
    index: usize,
    delivered: usize,
    handler: &mut impl Handler<H>,
) -> usize {
    let (Connections { slots, account, events, .. }, mut work) = (host.connections(), delivered);
    let conn = &mut slots[index];
    match conn.take_results::<L>(account, events) {
        Results::Taken(Some((token, result))) => {
            let conn = conn.id;
            host.emit(handler, Event::Done { conn, token, result });
            work += 1;
        }
        Results::Taken(None) => {}
        Results::NeedChores => do_chores::<L, H>(host, index),
    }
    host.emit_queued(handler, &mut work);
    let Connections { slots, timing, .. } = host.connections();
    let conn = &mut slots[index];
    conn.marks.is_active |= work > 0;
    L::of(&mut conn.link).into_iter().for_each(L::flush);
    conn.end_turn(delivered, timing);
    work
}

enum Results {
    /// No chores are needed. Holds the token and result of the first ended operation, if any, which
    /// bypasses the event queue.
    Taken(Option<(u64, Result<Outcome>)>),
    NeedChores,
}

impl Connection {
    /// Takes back the loans and ends the operations of a connection that waits for nothing else.
    #[inline(always)]
    fn take_results<L: Link>(&mut self, account: &mut Account, events: &mut Events) -> Results {
        if self.marks.has_chores() {
            return Results::NeedChores;
        }
        let Some(link) = L::of(&mut self.link).filter(|link| link.has_unreported_work()) else {
            return Results::Taken(None);
        };
        link.reclaim(&mut Tab { account, holdings: &self.holdings, is_peer_lost: false });
        if !link.shows_what_it_awaits() {
            return Results::NeedChores;
        }
        let first = link.take_done(&mut account.pool);
        if link.has_operations() {
            report_operations(self.id, link, &mut account.pool, events);
        }
        link.show_levels(&self.meters);
        self.marks.attention = if link.is_waiting() { Attention::Results } else { Attention::None };
        Results::Taken(first)
    }
}

#[inline(never)]
fn report_operations(conn: ConnId, link: &mut impl Link, pool: &mut Pool, events: &mut Events) {
    while let Some((token, result)) = link.take_done(pool) {
        events.push_back(Event::Done { conn, token, result });
    }
}

#[inline(never)]
fn do_chores<L: Link, H: Host>(host: &mut H, index: usize) {
    let connections = host.connections();
    let conn = &mut connections.slots[index];
    // It counts as having chores until the end shows otherwise, whatever is lent meanwhile.
    conn.marks.attention = Attention::Chores;
    let Some((link, mut tab)) = conn.with_tab::<L>(&mut connections.account) else { return };
    let outcome = link.tend(&mut tab);
    let has_one_sided_work = link.has_operations() || link.transfer(0).is_some();
    if let Phase::Lingering = conn.state().phase {
        return connections.linger(index);
    }
    let has_backlog = conn.has_backlog();
    if let Err(reason) = outcome {
        connections.on_link_failure(index, reason);
    }
    if has_one_sided_work {
        connections.report_one_sided_work(index);
    }
    if has_backlog {
        connections.send_backlog(index);
    }
    if connections.slots[index].owes_layer() {
        host.on_room(index);
    }
    if !host.connections().slots[index].is_usable() && super::closing::wind_down(host, index) {
        return;
    }
    let connections = host.connections();
    if !connections.slots[index].wants.is_empty() && connections.report_room(index) {
        host.on_room_for_calls(index);
    }
    let connections = host.connections();
    let conn = &mut connections.slots[index];
    conn.show_levels();
    let is_held_up = !conn.wants.is_empty() || conn.has_backlog() || conn.owes_layer();
    let is_pressing = is_held_up || conn.marks.is_due() || !conn.is_usable();
    if !is_pressing {
        conn.marks.attention = Attention::None;
    }
    let Some(link) = L::of(&mut conn.link) else { return };
    link.show_levels(&conn.meters);
    if !is_pressing && link.is_waiting() {
        conn.marks.attention = Attention::for_waiting(link);
    } else if is_held_up && link.needs_ticks() {
        connections.endpoint.start_ticks();
    }
}

impl Connection {
    /// Its link, if that is of this transport, and its part of the account.
    #[inline(always)]
    pub(super) fn with_tab<'a, L: Link>(
        &'a mut self,
        account: &'a mut Account,
    ) -> Option<(&'a mut L, Tab<'a>)> {
        let tab = Tab { account, holdings: &self.holdings, is_peer_lost: self.is_lost() };
        Some((L::of(&mut self.link)?, tab))
    }

    /// Whether a layer has something for the peer, and may still send it.
    #[inline(always)]
    pub(super) fn owes_layer(&self) -> bool {
        self.details.layers.need.is_some() && self.state().phase.can_send()
    }

    #[inline(always)]
    pub(super) fn show_levels(&self) {
        self.meters.queued.set(self.state().queue.len() as u64);
    }

    pub(super) fn has_transfers(&self) -> bool {
        self.link.as_ref().is_some_and(|link| link.transfer(0).is_some())
    }
}

impl Connections {
    #[cold]
    pub(super) fn on_link_failure(&mut self, index: usize, reason: CloseReason) {
        match reason {
            CloseReason::Protocol(_) => self.cut(index, reason),
            _ => self.lose(index, reason),
        }
    }

    /// Moves scattered transfers on, and reports those and the operations that have ended.
    pub(super) fn report_one_sided_work(&mut self, index: usize) {
        let Connection { id, link, details, meters, marks, .. } = &mut self.slots[index];
        let (conn, pool) = (*id, &mut self.account.pool);
        dispatch!(&mut *link, link: L => report_operations(conn, link, pool, &mut self.events));
        if let Some(link) = link.as_mut().filter(|link| link.transfer(0).is_some()) {
            while let Some((token, result)) = link.advance_transfers() {
                details.transfers_left += 1;
                self.events.push_back(Event::Transferred { conn, token, result });
            }
            meters.progress_at.set(self.timing.note_work());
            marks.is_active = true;
        }
    }

    /// Counts one-sided work that the application begins.
    #[inline(always)]
    pub(crate) fn count_operation(&mut self, index: usize, len: usize) {
        let Connection { marks, meters, .. } = &mut self.slots[index];
        marks.is_active = true;
        meters.operations.add(1, len);
        meters.progress_at.set(self.timing.note_work());
    }

    /// Begins an operation that was admitted.
    #[inline(always)]
    pub(crate) fn start_operation(&mut self, index: usize, operation: Operation) {
        let Connection { link, marks, .. } = &mut self.slots[index];
        dispatch!(link, link: L => {
            link.start(operation);
            if !link.shows_what_it_awaits() {
                marks.attend(Attention::Due);
            } else if link.has_unreported_work() {
                marks.attend(Attention::Results);
            }
        })
        .expect("the operation was admitted");
    }

    /// Whether serving it would achieve anything. Some transports give no other sign of that.
    pub(super) fn has_work(&mut self, index: usize) -> bool {
        let conn = &self.slots[index];
        let Some(link) = &conn.link else { return conn.marks.is_due() };
        let has_frame = conn.is_receiving() && link.has_frame();
        if conn.marks.is_due() || has_frame && (!conn.marks.is_blocked || self.is_unblocked(index))
        {
            return true;
        }
        conn.marks.is_attended() && (link.has_unreported_work() || self.can_go_on_sending(index))
    }

    fn can_go_on_sending(&mut self, index: usize) -> bool {
        let (conn, account) = (&mut self.slots[index], &self.account);
        conn.can_send_backlog(account)
            || conn.owes_layer()
                && conn.details.layers.need.is_some_and(|need| conn.has_room_for(account, need))
            || self.has_wanted_room(index)
    }
}

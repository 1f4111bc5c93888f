//! Following a connection as its legs open and close.
//!
//! When a server drains, the next leg is dialled at once and takes all new work. The old one stays
//! until no call is open on it, so that neither a slow call nor the new ones wait for the other.

use super::Status;
use super::inbound::{Inbound, Leg};
use super::lines::Condition;
use super::state::State;
use crate::{CloseReason, ConnId, Endpoint, RemoteWindow};

impl State {
    /// The id of the connection that this is a leg of.
    #[inline]
    pub(super) fn first_of(&self, conn: ConnId) -> ConnId {
        self.successors.get(&conn).copied().unwrap_or(conn)
    }

    /// The connection that this is a leg of, unless nobody has it any more.
    pub(super) fn owner_of(&mut self, conn: ConnId) -> Option<&mut Inbound> {
        self.inbound.get_mut(&self.first_of(conn))
    }

    pub(super) fn leg(&mut self, conn: ConnId) -> Option<&mut Leg> {
        self.owner_of(conn)?.leg(conn)
    }

    pub(super) fn on_connected(
        &mut self,
        endpoint: &mut Endpoint,
        conn: ConnId,
        window: Option<RemoteWindow>,
    ) {
        let (Some(inbound), Some(peer)) = (self.owner_of(conn), endpoint.peer(conn)) else {
            return;
        };
        let first = inbound.first;
        inbound.first_peer.get_or_insert_with(|| peer.clone());
        inbound.hello_window = window;
        self.change_status(first, Status::Open { peer: peer.clone() });
        self.renew_subscriptions(endpoint, first);
        self.lines.wake_first(Condition::Standing(first));
        self.lines.wake_for_room(first);
    }

    pub(super) fn on_draining(&mut self, endpoint: &mut Endpoint, conn: ConnId) {
        let Some(inbound) = self.owner_of(conn).filter(|inbound| inbound.current == conn) else {
            return;
        };
        let (first, is_closing) = (inbound.first, inbound.is_closing);
        self.change_status(first, Status::Draining);
        if !is_closing && let Some(next) = endpoint.connections.redial_now(conn) {
            self.add_leg(first, next);
            self.leaving.push(conn);
            self.leave_idle_legs(endpoint);
        }
    }

    fn add_leg(&mut self, first: ConnId, next: ConnId) {
        let inbound = self.inbound(first);
        inbound.current = next;
        inbound.legs.push(Leg::new(next));
        self.successors.insert(next, first);
    }

    /// Closes those legs to draining servers that have no call open any more.
    pub(super) fn leave_idle_legs(&mut self, endpoint: &mut Endpoint) {
        for conn in std::mem::take(&mut self.leaving) {
            let Some(leg) = self.leg(conn) else { continue };
            if leg.has_calls(&endpoint.connections) {
                self.leaving.push(conn);
            } else {
                // A call of the server's may be crossing the close.
                leg.take_no_more_calls(&mut endpoint.connections);
                endpoint.close(conn);
            }
        }
    }

    pub(super) fn on_closed(
        &mut self,
        endpoint: &mut Endpoint,
        conn: ConnId,
        reason: CloseReason,
        successor: Option<ConnId>,
    ) {
        let first = self.successors.remove(&conn).unwrap_or(conn);
        let is_wanted = self.inbound.get(&first).is_some_and(|inbound| !inbound.is_closing);
        successor.filter(|_| !is_wanted).into_iter().for_each(|next| endpoint.abort(next));
        let Some(inbound) = self.inbound.get_mut(&first) else { return };
        inbound.legs.retain(|leg| leg.conn != conn);
        if conn == inbound.current || inbound.last_close.is_none() {
            inbound.last_close = Some(reason.clone());
        }
        let was_carrying = conn == inbound.current || matches!(inbound.status, Status::Draining);
        successor.filter(|_| is_wanted).into_iter().for_each(|next| self.add_leg(first, next));
        match self.inbound(first).closed().cloned() {
            Some(reason) => self.change_status(first, Status::Closed { reason }),
            None if was_carrying && is_wanted => {
                self.change_status(first, Status::Reconnecting { reason })
            }
            None => {}
        }
        self.renew_subscriptions(endpoint, first);
        self.lines.wake_first(Condition::Standing(first));
        Condition::ARRIVALS.into_iter().for_each(|arrival| self.lines.wake_first(arrival(first)));
        self.lines.wake_for_cancels(conn);
        self.wake_for_room(conn, first);
    }

    /// Work that belongs to a leg waits under that leg's id, and the rest under the connection's.
    pub(super) fn wake_for_room(&mut self, conn: ConnId, first: ConnId) {
        self.lines.wake_for_room(conn);
        if first != conn {
            self.lines.wake_for_room(first);
        }
    }
}

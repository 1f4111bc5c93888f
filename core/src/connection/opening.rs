//! Giving a connection its slot, and then its link.

use super::{Connection, Connections, Event};
use crate::base::next_serial;
use crate::control::{EndpointParty, Established, Plan};
use crate::memory::Holdings;
use crate::transport::Offer;
use crate::wire::hello::Purpose;
use crate::{Address, CloseReason, ConnId, Error, Hello, Result, Transport};

impl Connections {
    pub(crate) fn check_room(&self, limit: usize) -> Result<()> {
        let error =
            Error::Limit { limit, remedy: "close some connections, or raise limits.connections" };
        if self.slots.len() - self.schedule.free.len() < limit { Ok(()) } else { Err(error) }
    }

    /// Takes a slot for a connection that is about to be made at one of these addresses. Needs
    /// [room](Self::check_room).
    pub(crate) fn add(&mut self, serial: u64, at: &[Address], hello: Hello) -> Box<EndpointParty> {
        let index = self.schedule.free.pop().unwrap_or(self.slots.len());
        let (endpoint, holdings) =
            (self.endpoint.clone(), Holdings::new(index, self.account.totals.clone()));
        let mut conn = Connection::new(
            ConnId::new(serial, index),
            holdings,
            endpoint.load.ticket(),
            endpoint.local.settings.operations,
        );
        let is_tls = |address| endpoint.local.settings.first_transport(address) == Transport::Tls;
        conn.details.begins_on_tls = at.iter().any(is_tls);
        let offer = Offer {
            local: endpoint.local.clone(),
            conn: conn.id,
            data: hello.data,
            window: hello.window,
            purpose: Purpose::Connect,
        };
        let party = EndpointParty {
            endpoint,
            offer,
            meters: conn.meters.clone(),
            holdings: conn.holdings.clone(),
        };
        let previous = match self.slots.get_mut(index) {
            Some(slot) => Some(std::mem::replace(slot, conn).marks),
            None => {
                self.slots.push(conn);
                None
            }
        };
        self.schedule.add(index, self.slots.len(), previous);
        Box::new(party)
    }

    pub(crate) fn dial(&mut self, plan: Plan, hello: Hello, reconnects: bool) -> ConnId {
        let (serial, redial) = (next_serial(), reconnects.then(|| (plan.clone(), hello.clone())));
        let party = self.add(serial, &plan.addresses, hello);
        let conn = party.offer.conn;
        self.slots[conn.index()].details.redial = redial;
        self.endpoint.command(move |controller| controller.connect(serial, party, plan));
        conn
    }

    /// Begins the connection that follows a closed one, whose slot may not be free yet.
    pub(super) fn redial(&mut self, plan: Plan, hello: Hello) -> Option<ConnId> {
        self.check_room(2 * self.endpoint.local.settings.connections).ok()?;
        Some(self.dial(Plan { is_reconnect: true, ..plan }, hello, true))
    }

    /// Begins the successor of a connection that reconnects, without waiting for its close.
    pub(crate) fn redial_now(&mut self, conn: ConnId) -> Option<ConnId> {
        let index = self.find(conn).filter(|_| self.drain.is_none())?;
        let (plan, hello) = self.slots[index].details.redial.clone()?;
        self.redial(plan, hello).inspect(|_| self.slots[index].details.redial = None)
    }

    pub(crate) fn on_established(&mut self, index: usize, established: Established) {
        let Established { link, terms, peer, our_window, their_window } = established;
        let needs_ticks =
            link.needs_ticks() || !self.endpoint.local.settings.stall_timeout.is_zero();
        // The link knows nothing of a sleep that began before it came.
        self.disarm(index);
        let conn = &mut self.slots[index];
        (conn.link, conn.terms, conn.details.peer) = (Some(link), terms, Some(peer));
        conn.details.owes_drain = self.drain.is_some();
        our_window.into_iter().for_each(|window| conn.details.grants.add_first(window));
        let window = their_window.map(|key| conn.details.grants.note_remote(conn.id, key));
        conn.meters.progress_at.set(self.timing.note_work());
        self.events.push_back(Event::Connected { conn: conn.id, window });
        let too_long = conn.check_len(conn.state().queue.longest()).err();
        self.change(index, |state| {
            too_long.map(|error| state.phase.cut(CloseReason::Failed(error)))
        });
        self.send_backlog(index);
        self.nudge(index);
        if needs_ticks {
            self.endpoint.start_ticks();
        }
    }
}

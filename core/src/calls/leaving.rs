//! Leaving a server that drains, without losing a call.

use super::Calls;
use crate::connection::Connections;
use crate::{CloseReason, ConnId};

impl Calls {
    pub(crate) fn leave(&mut self, connections: &mut Connections, conn: ConnId) -> Option<ConnId> {
        connections.find(conn).filter(|index| connections.slots[*index].is_live())?;
        let successor = connections.redial_now(conn);
        successor.into_iter().for_each(|successor| self.move_relays(conn, successor));
        self.leaving.push(conn);
        if self.close_those_left(connections) {
            connections.endpoint.start_ticks();
        }
        successor
    }

    /// Closes each connection that is being left and has no call open. Says whether any remains. A tick
    /// does this, so that the end of a call need not.
    pub(super) fn close_those_left(&mut self, connections: &mut Connections) -> bool {
        self.leaving.retain(|conn| {
            let Some(index) = connections.find(*conn) else { return false };
            let has_calls = connections.slots[index].open_calls() > 0;
            if !has_calls {
                connections.begin_close(index, CloseReason::Local);
            }
            has_calls
        });
        !self.leaving.is_empty()
    }
}

//! A draining server's word on which calls it serves, so that the caller has no doubt of the rest.

use super::Calls;
use crate::connection::Connections;
use crate::wire::tag::{Tag, kind};
use crate::{CallError, ConnId, Responder};

/// Promises the peer that no call after the one with this serial number is served.
pub(crate) fn announce_last_call(connections: &mut Connections, conn: ConnId, serial: u64) {
    let found = connections.find(conn);
    if let Some(index) = found.filter(|index| connections.slots[*index].terms.version > 1) {
        connections.post(index, Tag::new(kind::LAST_CALL, 0, serial), &[]);
    }
}

impl Calls {
    /// Ends a call that came after the last at once. Only a caller of version 1 sees the code and the text.
    pub(crate) fn fail_as_too_late(&mut self, connections: &mut Connections, responder: Responder) {
        let why = "the server is shutting down, and has not acted on the call";
        let _ = self.fail(connections, responder, CallError::OVERLOADED, why);
    }
}

/// Whether the peer has said that it does not serve our call with this serial number.
pub(super) fn is_unserved(connections: &Connections, conn: ConnId, serial: u64) -> bool {
    let last = connections
        .find(conn)
        .and_then(|index| connections.slots[index].details.layers.last_served);
    last.is_some_and(|last| serial > last)
}

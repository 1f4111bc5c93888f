//! Passing a peer's call on to an **upstream**, and what comes of it back.
//!
//! What cannot go on at once is kept, on the account of the connection that it came from. A stream's
//! credit goes back only as its items go on, so each side is held back by the other.

mod failure;
mod passing;
mod request;

use std::collections::HashMap;
use std::time::Instant;

use dlv_list::{Index, VecList};
pub(crate) use failure::{NO_ROOM_FOR_CALLER, SLOW_CALLER, relayed_failure};
use slab::Slab;

use crate::connection::Unread;
use crate::{CallError, CallId, ConnId, KeptMessage, PerConnection, Responder};

struct Relay {
    responder: Responder,
    token: u64,
    stage: Stage,
    /// While it waits. It is never set aside, since it is meant to hold its caller back.
    request: Option<KeptMessage>,
    to_upstream: Unread<KeptMessage>,
    /// Items, and in the end the response.
    to_caller: Unread<KeptMessage>,
    /// Its place in a line, while its request or its response waits for room.
    place: Option<RelayPlace>,
    /// The first tick at which it had something for the caller, since the caller last took anything.
    still_since: Option<Instant>,
}

enum Stage {
    Waiting(Destination),
    Open(CallId),
    /// The application has been told the outcome, which is about to be passed back.
    Reported,
    Responding,
    Failing(CallError),
}

#[derive(Clone, Copy)]
struct Destination {
    upstream: ConnId,
    method: u32,
    deadline: Option<Instant>,
    /// The request waits no longer than this.
    give_up_at: Instant,
}

#[derive(Clone, Copy)]
enum RelayLine {
    Requests,
    Responses,
}

type RelayPlace = (ConnId, RelayLine, Index<usize>);

#[derive(Default)]
struct OnConnection {
    /// The relays of the peer's calls.
    by_responder: HashMap<Responder, usize>,
    /// By [`RelayLine`]: the relays that wait for room on it.
    lines: [VecList<usize>; 2],
}

#[derive(Default)]
pub(super) struct Relays {
    all: Slab<Relay>,
    connections: PerConnection<OnConnection>,
}

impl Relays {
    pub(super) fn is_empty(&self) -> bool {
        self.all.is_empty()
    }

    fn first(&self, conn: ConnId, line: RelayLine) -> Option<usize> {
        self.connections.get(conn)?.lines[line as usize].front().copied()
    }

    fn join_line(&mut self, key: usize, conn: ConnId, line: RelayLine) {
        let waiting = &mut self.connections.get_or_default(conn).lines[line as usize];
        self.all[key].place.get_or_insert_with(|| (conn, line, waiting.push_back(key)));
    }

    fn leave_line(&mut self, key: usize) {
        if let Some((conn, line, index)) = self.all[key].place.take() {
            self.connections.get_mut(conn).and_then(|on| on.lines[line as usize].remove(index));
        }
    }

    fn remove(&mut self, key: usize) -> Relay {
        self.leave_line(key);
        let relay = self.all.remove(key);
        if let Some(on) = self.connections.get_mut(relay.responder.conn()) {
            on.by_responder.remove(&relay.responder);
        }
        relay
    }
}

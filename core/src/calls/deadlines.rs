//! What a server can know of its callers' deadlines, with no clock in common.
//!
//! A request says how long its caller had left as it was sent, and not how long it has waited since.
//! So when asked, the server **looks ahead** at the frames behind it. A cancel there shows that the caller
//! has given up, and each request there counts from this first sight of it.

use std::collections::{BTreeSet, VecDeque};
use std::time::{Duration, Instant};

use super::Calls;
use crate::base::timers::LONGEST;
use crate::connection::{Connections, LastCall};
use crate::transport::AnyLink;
use crate::wire::tag::{kind, unpack_timeout};
use crate::{Cause, Responder};

/// A look holds for this long for each frame that it passed, so that looking takes a small part of
/// the time, however much is waiting.
const HOLDS_PER_FRAME: Duration = Duration::from_nanos(500);
/// A peer can have no more calls open. Only one that numbers them out of order gets this far.
const MOST_CALLS: usize = 1 << 20;

/// `None` if the caller has not said, or means to wait for ever.
pub(crate) fn timeout_of(budget: u32) -> Option<Duration> {
    unpack_timeout(budget).filter(|timeout| *timeout < LONGEST)
}

/// What has been seen of one connection's calls before their turn. Their serial numbers rise.
#[derive(Default)]
pub(super) struct Lookahead {
    /// The highest serial number at each look that found a new one, and the time.
    sightings: VecDeque<(u64, Instant)>,
    cancelled: BTreeSet<u64>,
    holds_until: Option<Instant>,
}

impl Lookahead {
    /// When the call whose turn it is was first seen, and whether its cancel has been.
    fn consult(&mut self, link: &AnyLink, serial: u64, now: Instant) -> (Instant, bool) {
        while self.sightings.front().is_some_and(|(highest, _)| *highest < serial) {
            self.sightings.pop_front();
        }
        while self.cancelled.first().is_some_and(|first| *first < serial) {
            self.cancelled.pop_first();
        }
        if self.sightings.is_empty() || self.holds_until.is_none_or(|until| until <= now) {
            self.look(link, serial, now);
        }
        (self.sightings[0].1, self.cancelled.contains(&serial))
    }

    fn look(&mut self, link: &AnyLink, serial: u64, now: Instant) {
        let (mut highest, mut frames) = (serial, 0);
        link.peek_tags(&mut |tag| {
            frames += 1;
            if tag.is_request() {
                highest = highest.max(tag.serial);
            } else if tag.kind == kind::CANCEL
                && (serial..=highest).contains(&tag.serial)
                && self.cancelled.len() < MOST_CALLS
            {
                self.cancelled.insert(tag.serial);
            }
        });
        let is_new = self.sightings.back().is_none_or(|(earlier, _)| *earlier < highest);
        if is_new && self.sightings.len() < MOST_CALLS {
            self.sightings.push_back((highest, now));
        }
        self.holds_until = Some(now + HOLDS_PER_FRAME * frames);
    }
}

/// What is known of a peer's call.
#[derive(Default)]
pub(crate) struct Prospects {
    pub(crate) deadline: Option<Instant>,
    /// Why its caller is sure to have given up.
    pub(crate) expiry: Option<Cause>,
}

impl Calls {
    /// No state is kept for a plain call, so only a connection's latest has a known deadline.
    pub(crate) fn prospects(&mut self, connections: &Connections, call: Responder) -> Prospects {
        let (conn, stream) = (call.conn(), self.streams.get(call.into()));
        if !connections.is_usable(conn) || call.is_streamed() && stream.is_none() {
            return Prospects { deadline: None, expiry: Some(Cause::Cancelled) };
        }
        let (slot, now) = (&connections.slots[conn.index()], self.clock.now());
        let LastCall { serial, budget } = slot.last_call;
        let (mut deadline, mut is_cancelled) = (stream.and_then(|stream| stream.deadline), false);
        if let Some(link) = slot.link.as_ref().filter(|_| serial == call.0.serial) {
            let seen;
            (seen, is_cancelled) = self.lookahead.get_or_default(conn).consult(link, serial, now);
            let by_sighting = timeout_of(budget).map(|timeout| seen + timeout);
            deadline = deadline.into_iter().chain(by_sighting).min();
        }
        let timed_out = deadline.filter(|deadline| *deadline <= now).map(|_| Cause::TimedOut);
        Prospects { deadline, expiry: timed_out.or(is_cancelled.then_some(Cause::Cancelled)) }
    }
}

//! How a link fails, and all that it does by the clock.

use std::io::{self, ErrorKind};

use super::{Link, Writing};
use crate::base::millis;
use crate::transport::tcp::exchange::Exchange;
use crate::transport::tcp::liveness::Vitals;
use crate::{CloseReason, Error, transport};

/// After so many milliseconds without a frame, the memory that bursts have used is freed.
const TRIM_AFTER: u64 = 1000;
/// A body that has stood still for so many milliseconds gives its room to those who wait for the pool.
const GIVE_WAY_AFTER: u64 = 500;

const DEAD_HOST: CloseReason =
    CloseReason::PeerLost("its host has not answered within tcp.timeout");

impl Link {
    /// What the peer has sent must still be read, so the failure is reported at the stream's end.
    #[cold]
    pub(super) fn stop_writing(&mut self, cause: io::Error) {
        self.failure.get_or_insert(reason_for(cause));
        self.socket.shut();
        self.set_writing(Writing::Over);
    }

    #[cold]
    pub(super) fn fail(&mut self, reason: CloseReason) {
        self.failure.get_or_insert(reason);
        transport::Link::halt(self);
    }

    #[inline]
    pub(super) fn check(&self) -> Result<(), CloseReason> {
        self.failure.as_ref().filter(|_| self.is_halted).cloned().map_or(Ok(()), Err)
    }

    pub(super) fn keep_time(&mut self, now: u64, polled: u64) -> Result<(), CloseReason> {
        if self.is_halted {
            return Ok(());
        }
        if let Err(reason) = self.keep_deadlines(now, polled) {
            self.fail(reason);
        }
        // Lets the peer tell a quiet receiver from a stalled one.
        if self.exchange.has_untold_credit() {
            self.exchange.hasten_credit();
            self.transmit();
        }
        // No event tells of the acknowledgement that settles a close, so this asks for one.
        if self.has_sent_close && self.writing == Writing::Ready {
            self.set_writing(Writing::Waiting);
        }
        self.trim_if_quiet(now);
        self.check()
    }

    /// The kernel's keep-alive then watches the peer.
    pub(super) fn has_nothing_to_time(&self) -> bool {
        let Exchange { outbox, inbox, asking, fetching, .. } = &self.exchange;
        let has_work = asking.operations() > 0 || asking.transfer(0).is_some();
        let is_owing = self.exchange.has_untold_credit() || self.exchange.has_output();
        let is_open = self.writing == Writing::Ready && !self.has_sent_close;
        is_open
            && !(has_work || is_owing || fetching.has_rooms() || self.liveness.is_watching())
            && outbox.buffer.is_trimmed()
            && inbox.is_trimmed()
    }

    fn keep_deadlines(&mut self, now: u64, polled: u64) -> Result<(), CloseReason> {
        let settings = &self.local.settings;
        let is_overdue =
            |since: u64| polled.saturating_sub(since) > millis(settings.operation_timeout);
        if let Some(why) = self.exchange.asking.overdue(now, is_overdue) {
            return Err(CloseReason::TimedOut(why));
        }
        // Nothing would ever take such a body out of the pool.
        if self.exchange.fetching.has_rooms() && !self.exchange.inbox.has_frame() {
            return Err(CloseReason::Protocol("a large message came without its frame"));
        }
        let silence = self.liveness.silence((now, polled), || Vitals::of(&self.socket));
        if silence >= Some(millis(settings.tcp_timeout)) { Err(DEAD_HOST) } else { Ok(()) }
    }

    fn trim_if_quiet(&mut self, now: u64) {
        let Exchange { outbox, inbox, .. } = &mut self.exchange;
        let since = self.quiet.look(Some(outbox.committed() + inbox.taken()), now);
        if since.is_some_and(|since| now - since >= TRIM_AFTER) {
            outbox.buffer.trim();
            inbox.trim();
        }
    }

    pub(super) fn give_way_if_stopped(&mut self, now: u64, polled: u64) {
        let since = self.body.look(self.exchange.fetching.progress(), now);
        if since.is_some_and(|since| polled.saturating_sub(since) >= GIVE_WAY_AFTER) {
            self.exchange.give_way();
            self.transmit();
        }
    }
}

#[cold]
pub(super) fn reason_for(cause: io::Error) -> CloseReason {
    use ErrorKind::*;
    match cause.kind() {
        UnexpectedEof | ConnectionReset | ConnectionAborted | BrokenPipe => {
            CloseReason::PeerLost("it died or aborted the connection")
        }
        // The kernel gives up with the last error that the network reported, if there was one.
        TimedOut | HostUnreachable | NetworkUnreachable | NetworkDown | ConnectionRefused => {
            DEAD_HOST
        }
        _ if cause.raw_os_error() == Some(libc::EHOSTDOWN) => DEAD_HOST,
        _ => Error::os("use a connection's socket", cause).into(),
    }
}

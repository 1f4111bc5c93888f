//! A connection over TCP: its exchange and its socket, as the contract sees them.

mod encrypted;
mod pump;
mod stream;
mod watch;
mod watcher;
mod windows;

use std::sync::Arc;

use self::encrypted::Encryption;
pub(super) use self::pump::ReadOutcome;
use self::stream::{StreamDetector, Verdict};
use self::watcher::Watcher;
use super::exchange::Exchange;
use super::inbox::Frames;
use super::input::Input;
use super::liveness::{Liveness, Vitals};
use super::output::Output;
use super::socket::{Socket, SocketSet};
use crate::base::Standstill;
use crate::memory::Tab;
use crate::stats::ConnMeters;
use crate::transport::{self, AnyLink, Borrowed, Local, Offer, Terms};
use crate::wire::frame::{self, Frame, Loan};
use crate::wire::tag::Tag;
use crate::wire::{Violation, WindowKey};
use crate::{CloseReason, Error, Result, SharedBuf};

/// A burst is written once it has so many bytes, so that the peer can work on it meanwhile.
const BURST: usize = 192 << 10;

/// Whether the socket can be written.
#[derive(Clone, Copy, PartialEq)]
enum Writing {
    Ready,
    /// Not until the poller finds room.
    Waiting,
    Over,
}

pub(crate) struct Link {
    exchange: Exchange,
    output: Output,
    input: Input,
    encryption: Option<Encryption>,
    writing: Writing,
    /// Whether something was sent since the last flush, so that more should share a call.
    in_burst: bool,
    /// The bytes of frames, and of bodies, that a burst may hold back.
    burst: usize,
    held_back: usize,
    stream: StreamDetector,
    /// A stream's frames were held back, and nothing was written since. Reading waits for that too.
    is_holding: bool,
    /// The turns since the socket was read, and how far the frames had been taken in the last.
    unread_turns: (u8, u64),
    /// Its socket is out of the set, and is neither read nor written.
    is_halted: bool,
    /// Why the stream has ended, or will once all that came before is read.
    failure: Option<CloseReason>,
    has_sent_close: bool,
    liveness: Liveness,
    quiet: Standstill,
    body: Standstill,
    socket: Arc<Socket>,
    pub(super) set: Arc<SocketSet>,
    watcher: Watcher,
    index: usize,
    local: Arc<Local>,
}

impl Link {
    /// Puts the socket in the set.
    pub(super) fn new(
        (socket, set): (Arc<Socket>, Arc<SocketSet>),
        offer: &Offer,
        ring: usize,
        terms: Terms,
    ) -> Result<Self> {
        let mut exchange = Exchange::new(ring, terms)
            .map_err(|cause| Error::os("map a connection's buffers (connection.ring)", cause))?;
        if let Some(window) = &offer.window {
            let key = WindowKey::first(window.size(), window.rights());
            exchange.serving.grant(key.slot, key.generation, window);
        }
        let index = offer.conn.index();
        set.add(&*socket, index).map_err(|cause| Error::os("watch a socket", cause))?;
        Ok(Self {
            exchange,
            output: Output::new(),
            input: Input::new(),
            encryption: None,
            writing: Writing::Ready,
            in_burst: false,
            burst: BURST.min(ring / 4),
            held_back: 0,
            stream: StreamDetector::default(),
            is_holding: false,
            unread_turns: (0, 0),
            is_halted: false,
            failure: None,
            has_sent_close: false,
            liveness: Liveness::default(),
            quiet: Standstill::default(),
            body: Standstill::default(),
            socket,
            set,
            watcher: Watcher::Sockets,
            index,
            local: offer.local.clone(),
        })
    }

    pub(super) fn expect_operations(&mut self) {
        self.exchange.asking.expect_operations(self.local.settings.operations);
    }
}

impl Drop for Link {
    fn drop(&mut self) {
        transport::Link::halt(self);
    }
}

impl transport::Link for Link {
    type Frames<'a> = Frames<'a>;

    #[inline(always)]
    fn of(slot: &mut Option<AnyLink>) -> Option<&mut Self> {
        if let Some(AnyLink::Tcp(link)) = slot { Some(link) } else { None }
    }

    #[inline(never)]
    fn claim(&mut self, frame: Frame) -> Option<&mut [u8]> {
        self.exchange.outbox.claim(frame)
    }

    #[inline(never)]
    fn commit(&mut self, frame: Frame) {
        self.exchange.outbox.commit(frame);
        self.send_soon();
    }

    #[inline(never)]
    fn flush(&mut self) {
        self.stream.end();
        self.end_burst();
    }

    #[inline(never)]
    fn begin_turn(&mut self) {
        let outbox = &self.exchange.outbox;
        match self.stream.after_turn(outbox.committed(), outbox.queued()) {
            Verdict::Hold if self.may_hold_frames() => self.is_holding = true,
            Verdict::Write if self.may_hold_frames() => self.transmit(),
            _ => self.end_burst(),
        }
    }

    #[inline]
    fn has_room(&mut self) -> bool {
        self.exchange.outbox.has_room()
    }

    /// The outbox keeps room for it.
    fn put_close(&mut self) -> bool {
        self.exchange.outbox.commit(Frame::new(frame::CLOSE, 0, 0));
        self.has_sent_close = true;
        self.transmit();
        true
    }

    #[inline]
    fn can_lend(&mut self) -> bool {
        self.exchange.lending.has_room() && self.has_room()
    }

    #[inline]
    fn reclaim(&mut self, tab: &mut Tab<'_>) {
        let Exchange { lending, outbox, .. } = &mut self.exchange;
        std::iter::from_fn(|| lending.take_return(outbox.taken()))
            .for_each(|buf| tab.take_back(buf));
    }

    fn loans(&self) -> Box<dyn Iterator<Item = &SharedBuf> + '_> {
        Box::new(self.exchange.lending.buffers())
    }

    #[inline(never)]
    fn lend(&mut self, kind: u8, header: &[u8], body: SharedBuf, _offset: usize) {
        let (Exchange { outbox, lending, .. }, len) = (&mut self.exchange, body.len());
        outbox.put(kind, header, &Loan { place: 0, len, key: 0 }.encode());
        lending.add(outbox.committed(), body);
        self.send_bulk_soon(len);
    }

    #[inline(always)]
    fn has_frame(&self) -> bool {
        self.exchange.inbox.has_frame()
    }

    #[inline(always)]
    fn frames(&mut self) -> Result<Option<Frames<'_>>, Violation> {
        self.exchange.inbox.frames()
    }

    #[inline(always)]
    fn consume(&mut self, frames: &Frames<'_>) {
        self.exchange.inbox.consume(frames.passed());
    }

    fn peek_tags(&self, visit: &mut dyn FnMut(Tag)) {
        self.exchange.inbox.unread().filter_map(Tag::of).for_each(visit);
    }

    /// The flush that follows sends the credit.
    #[inline(always)]
    fn end_batch(&mut self) {}

    #[inline(always)]
    fn take_served(&mut self) -> usize {
        std::mem::take(&mut self.exchange.serving.served)
    }

    fn borrow(&mut self, loan: Loan, tab: &mut Tab<'_>) -> Result<Borrowed<'_>, Violation> {
        self.exchange.fetching.take(loan.len, tab)
    }

    fn forgo(&mut self, _loan: Loan) -> Result<(), Violation> {
        self.exchange.fetching.pass();
        Ok(())
    }

    #[inline]
    fn tend(&mut self, tab: &mut Tab<'_>) -> Result<(), CloseReason> {
        self.reclaim(tab);
        self.check()
    }

    #[inline]
    fn is_waiting(&self) -> bool {
        false
    }

    fn needs_ticks(&self) -> bool {
        true
    }

    fn is_dormant(&self) -> bool {
        self.has_nothing_to_time()
    }

    fn tick(&mut self, now: u64, polled: u64) -> Result<(), CloseReason> {
        self.keep_time(now, polled)
    }

    fn give_way(&mut self, now: u64, polled: u64) {
        self.give_way_if_stopped(now, polled);
    }

    /// Bytes that the kernel still holds would be lost to a reset, which any word of the peer's would cause.
    fn is_settled(&self) -> bool {
        let Exchange { outbox, lending, .. } = &self.exchange;
        let is_written = lending.bytes() == 0 && outbox.buffer.len() == 0 && self.output.is_empty();
        self.has_sent_close
            && is_written
            && !self.holds_ciphertext()
            && (outbox.untaken() == 0 || !Vitals::of(&self.socket).has_queued)
    }

    fn halt(&mut self) {
        if !std::mem::replace(&mut self.is_halted, true) {
            self.writing = Writing::Over;
            self.leave_sets();
            self.exchange.asking.halt();
            self.output.clear();
        }
    }

    fn backlog(&self) -> Option<u64> {
        let outbox = &self.exchange.outbox;
        (outbox.untaken() > 0).then_some(outbox.taken())
    }

    fn untaken_bytes(&self) -> usize {
        self.exchange.outbox.untaken() + self.exchange.lending.bytes()
    }

    #[inline]
    fn show_levels(&self, meters: &ConnMeters) {
        let Exchange { outbox, inbox, lending, .. } = &self.exchange;
        meters.lent_bytes.set(lending.bytes() as u64);
        meters.credits.set(outbox.credit() as u64);
        meters.packets_out.set(outbox.untaken() as u64);
        meters.packets_in.set(inbox.len() as u64);
    }
}

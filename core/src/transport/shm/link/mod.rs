//! A connection's data path over shared memory.

mod borrowing;
mod logs;
mod rings;
mod waking;
mod windows;

use std::collections::VecDeque;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use super::frames::Frames;
use super::half::Half;
use super::layout::{LINE, Ring};
use super::loans::{Borrowings, Lent, PeerPool};
use super::log::{ChunkLoan, Tail};
use super::one_sided::{self, Imports};
use super::pace::Pace;
use super::ring::{FrameShape, FrameWord, Likeness, Reader, Writer};
use super::segment::{self, Segment};
use super::sleep::{SleepFlag, SleepWatch};
use super::socket::{Doorbells, Socket};
use super::volley::Volley;
use crate::base::unlikely;
use crate::memory::{PoolId, Tab, Transfer};
use crate::stats::{ConnMeters, QueueProbe};
use crate::transport::knocks::Knocker;
use crate::transport::{self, AnyLink, Borrowed, Lease, Local, Offer, OneSided, WatchedWord};
use crate::wire::frame::{self, Frame, Incoming, Loan, WORD};
use crate::wire::tag::Tag;
use crate::wire::{Violation, WindowKey};
use crate::{CloseReason, ConnId, Outcome, Result, SharedBuf};
use logs::Detour;
use rings::RingsInUse;

/// How far ahead the writer takes cache lines back from the reader. Nearer, a burst would catch up
/// with a line that is still on its way.
const LOOK_AHEAD: u64 = 16 * LINE as u64;

/// Enough for the longest frame under the default settings.
const MOST_TAKEN_BACK: u64 = 34 * LINE as u64;

/// More than a writer of small messages sends in one cycle of the CPU's counter.
const BYTES_IN_A_CYCLE: u64 = 4;

const OUTSIDE_THE_POOL: Violation = "a loan lies outside the sender's pool";

pub(crate) struct Link {
    ours: Segment,
    theirs: Segment,
    writer: Writer,
    reader: Reader,
    /// Those of the frame that began the last batch.
    shape: FrameShape,
    kind: u8,
    /// The word of `shape` if such a frame needs no copy or prefetch, or else `Likeness::NONE`. On a match
    /// no address depends on the loaded word, so the CPU fetches both of the frame's cache lines at once.
    expected: Likeness,
    /// Whether the last frame read was written in a burst.
    is_in_burst: bool,
    pace: Pace,
    volley: Volley,
    sleep_watch: SleepWatch,
    /// As in [`Half`].
    scratch: Option<Box<Segment>>,
    details: Box<Details>,
}

/// What a small message never touches.
struct Details {
    sleep_flag: SleepFlag,
    rings: RingsInUse,
    doorbells: Doorbells,
    /// Present if both sides knock.
    knocker: Option<Knocker>,
    /// The log that the peer reads, and the way back from the one that this side reads.
    log: Option<Arc<Tail>>,
    detour: Option<Detour>,
    lent: Lent,
    borrowings: Borrowings,
    /// The number of the loan that a handler is looking at.
    on_show: Option<u8>,
    peer_pool: Arc<PeerPool>,
    imports: Imports,
    done: VecDeque<(u64, Result<Outcome>)>,
    transfers: VecDeque<Transfer>,
    /// That of our latest grant, or 0.
    last_generation: u32,
    has_sent_close: bool,
    is_halted: bool,
    /// Whether each side has said that it holds none of the other's buffers.
    has_peer_hung_up: bool,
    has_hung_up: bool,
    conn: ConnId,
    local: Arc<Local>,
}

impl Link {
    pub(super) fn new(
        half: Half,
        theirs: Segment,
        doorbells: Doorbells,
        peer_pool: PeerPool,
        offer: &Offer,
    ) -> Self {
        let Half { segment: ours, sleep_flag, mirror, scratch, can_move, first_ring } = half;
        let details = Details {
            sleep_flag,
            rings: RingsInUse::new(&ours, mirror, &theirs, can_move),
            doorbells,
            knocker: None,
            log: None,
            detour: None,
            lent: Lent::new(),
            borrowings: Borrowings::default(),
            on_show: None,
            peer_pool: Arc::new(peer_pool),
            imports: Imports::default(),
            done: VecDeque::with_capacity(offer.local.settings.operations),
            transfers: VecDeque::new(),
            last_generation: offer.window.is_some().into(),
            has_sent_close: false,
            is_halted: false,
            has_peer_hung_up: false,
            has_hung_up: false,
            conn: offer.conn,
            local: offer.local.clone(),
        };
        let mut link = Self {
            writer: Writer::new(&ours),
            reader: Reader::default(),
            ours,
            theirs,
            shape: FrameShape::EMPTY_MESSAGE,
            kind: frame::MESSAGE,
            expected: Likeness::NONE,
            is_in_burst: false,
            pace: Pace::default(),
            volley: Volley::new(offer.local.polls_on.load(Relaxed)),
            sleep_watch: SleepWatch::default(),
            scratch: scratch.map(Box::new),
            details: Box::new(details),
        };
        first_ring.into_iter().for_each(|ring| link.begin_in_our_ring(ring));
        link
    }

    /// Prefetches, for writing, as many bytes as were just written, except the first cache line, which the
    /// reader polls. Otherwise a store could stall on a later line, and the reader could take the first
    /// line back before the frame's word is in it.
    #[inline(always)]
    fn take_lines_back(&self, written: u64) {
        let position = self.writer.position();
        self.ours.prefetch_for_writing::<1>(position + LOOK_AHEAD);
        if written > LINE as u64 {
            unlikely();
            let lines = (LINE as u64..written.min(MOST_TAKEN_BACK)).step_by(LINE);
            lines.for_each(|line| self.ours.prefetch_for_writing::<1>(position + line));
        }
    }

    #[inline(always)]
    fn take_shape(&mut self, word: FrameWord) -> Result<(), Violation> {
        let (frame, shape) = word.frame();
        if !self.theirs.expect(frame) {
            return Err(frame::TOO_LONG);
        }
        (self.kind, self.shape, self.expected) = (frame.kind, shape, Likeness::NONE);
        self.volley.on_unlike_frame(frame);
        if let Some(scratch) = &mut self.scratch {
            scratch.copy_frame(&self.theirs, word.position, frame);
        } else if WORD + frame.content_len() > 2 * LINE {
            // A CPU fetches only a pair of lines by itself.
            self.theirs.prefetch_content(word.position, frame.content_len());
        } else {
            self.expected = shape.likeness();
        }
        Ok(())
    }

    /// The next frame is in other memory.
    fn start_reading_afresh(&mut self) {
        // This segment has yet to be told a frame's layout.
        self.expected = Likeness::NONE;
        self.pace.found_nothing(self.reader.position());
    }

    /// Has the control thread do something with the socket.
    fn on_socket(&self, action: impl FnOnce(&Socket) + Send + 'static) {
        let socket = self.details.peer_pool.socket.clone();
        self.details.local.courier.run(Box::new(move || action(&socket)));
    }

    pub(super) fn note_hang_up(&mut self) {
        self.details.has_peer_hung_up = true;
    }
}

impl transport::Link for Link {
    type Frames<'a> = Frames<'a>;

    #[inline(always)]
    fn of(slot: &mut Option<AnyLink>) -> Option<&mut Self> {
        if let Some(AnyLink::Shm(link)) = slot { Some(link) } else { None }
    }

    /// A short frame and the word after it lie within two cache lines.
    fn prepare_to_send(&self) {
        self.ours.prefetch_for_writing::<2>(self.writer.position());
    }

    #[inline(always)]
    fn claim(&mut self, frame: Frame) -> Option<&mut [u8]> {
        let fits = frame.is_within(self.ours.small_message())
            && (self.writer.fits_at_once(frame.content_len())
                || self.pass_checkpoint(frame.content_len()));
        if fits { Some(self.ours.content_mut(self.writer.position(), frame)) } else { None }
    }

    #[inline(always)]
    fn commit(&mut self, frame: Frame) {
        self.writer.commit(&self.ours, frame);
        if !SleepWatch::is_spinning(&self.theirs) {
            unlikely();
            self.announce_frame();
        }
    }

    #[inline(always)]
    fn flush(&mut self) {
        if let Some(written) = self.writer.end_burst() {
            self.volley.on_flush(written);
            self.take_lines_back(written);
        }
        if self.sleep_watch.end_burst() {
            self.announce_burst();
        }
    }

    #[inline]
    fn has_room(&mut self) -> bool {
        let longest = Frame::max_content(self.ours.small_message());
        self.writer.would_fit(&self.ours, &self.theirs, longest)
    }

    /// The ring keeps room for it.
    fn put_close(&mut self) -> bool {
        self.seal_log();
        self.commit(Frame::new(frame::CLOSE, 0, 0));
        self.details.has_sent_close = true;
        true
    }

    #[inline]
    fn can_lend(&mut self) -> bool {
        self.details.lent.has_room() && self.has_room()
    }

    #[inline]
    fn reclaim(&mut self, tab: &mut Tab<'_>) {
        if !self.details.lent.is_empty() {
            self.details.lent.reclaim(&self.theirs, |buf| tab.take_back_from_core(buf));
        }
    }

    fn loans(&self) -> Box<dyn Iterator<Item = &SharedBuf> + '_> {
        Box::new(self.details.lent.buffers())
    }

    #[inline]
    fn lend(&mut self, kind: u8, header: &[u8], body: SharedBuf, offset: usize) {
        let loan = Loan { place: offset as u64, len: body.len(), key: self.details.lent.add(body) };
        self.put(kind, header, &loan.encode());
    }

    /// A peer that knocks has version 2, and reads our memory in place.
    fn can_read_log(&self) -> bool {
        self.details.knocker.is_some() && self.details.log.is_none()
    }

    fn lend_log(&mut self, chunk_loan: ChunkLoan) -> WatchedWord {
        self.send_into_log(chunk_loan)
    }

    fn announce_logged(&mut self) {
        if !SleepWatch::is_spinning(&self.theirs) {
            self.announce_frame();
        }
    }

    fn leave_log(&mut self) {
        self.seal_log();
    }

    #[inline(always)]
    fn has_frame(&self) -> bool {
        self.reader.look(&self.theirs).is_frame()
    }

    #[inline(always)]
    fn has_more_for_turn(&mut self) -> bool {
        !self.volley.ends_turn() && self.has_frame()
    }

    #[inline(always)]
    fn frames(&mut self) -> Result<Option<Frames<'_>>, Violation> {
        let word = self.reader.look(&self.theirs);
        // A peer can write any word, so one that is not trusted must not get by on that alone.
        let source = if word.is_like(self.expected) && self.scratch.is_none() {
            if self.volley.on_like_frame() {
                self.ours.prefetch_for_writing::<1>(self.writer.position());
            }
            &self.theirs
        } else if word.is_frame() {
            unlikely();
            self.take_shape(word)?;
            self.scratch.as_deref().unwrap_or(&self.theirs)
        } else {
            return Ok(None);
        };
        let (reader, position) = (source.reader(), word.position);
        Ok(Some(Frames { reader, kind: self.kind, shape: self.shape, position }))
    }

    #[inline(always)]
    fn consume(&mut self, frames: &Frames<'_>) {
        self.reader.move_to(frames.position);
        self.is_in_burst = frames.shape.is_packed();
    }

    fn peek_tags(&self, visit: &mut dyn FnMut(Tag)) {
        let frames = self.reader.unread(&self.theirs);
        frames
            .take_while(|(_, frame)| frame.is_within(self.theirs.small_message()))
            .filter_map(|(position, frame)| self.theirs.copy_tag(position, frame))
            .for_each(visit);
    }

    #[inline(always)]
    fn end_batch(&mut self) {
        if self.reader.release(&self.ours, &self.theirs) {
            self.wake_peer();
        }
    }

    #[inline(always)]
    fn found_nothing(&mut self) {
        self.volley.found_nothing();
        self.pace.found_nothing(self.reader.position());
    }

    #[inline(always)]
    fn ran_dry(&mut self) -> Option<u32> {
        let cycles =
            self.pace.ran_dry(self.reader.position(), self.writer.position(), self.is_in_burst)?;
        // The writer must not run out of room meanwhile.
        Some(cycles.min((self.theirs.ring() / BYTES_IN_A_CYCLE) as u32))
    }

    #[inline]
    fn borrow(&mut self, loan: Loan, tab: &mut Tab<'_>) -> Result<Borrowed<'_>, Violation> {
        if self.scratch.is_some() {
            return self.copy_loan(loan, tab);
        }
        let Details { peer_pool, borrowings, on_show, .. } = &mut *self.details;
        let bytes = segment::lent(&peer_pool.mapping, loan.place as usize, loan.len)
            .ok_or(OUTSIDE_THE_POOL)?;
        *on_show = Some(borrowings.add(loan.key)?);
        Ok(Borrowed::InPlace(bytes))
    }

    fn forgo(&mut self, loan: Loan) -> Result<(), Violation> {
        let number = self.details.borrowings.add(loan.key)?;
        self.give_back_loan(number);
        Ok(())
    }

    fn keep_borrowed(&mut self) -> Option<Lease> {
        Some(Lease { number: self.details.on_show.take()?, lender: self.details.peer_pool.clone() })
    }

    #[inline]
    fn end_borrow(&mut self) {
        if let Some(number) = self.details.on_show.take() {
            self.give_back_loan(number);
        }
    }

    #[inline]
    fn tend(&mut self, tab: &mut Tab<'_>) -> Result<(), CloseReason> {
        if !self.details.borrowings.is_empty() {
            for (at, bits) in self.details.peer_pool.take_released().into_iter().enumerate() {
                if bits != 0 {
                    self.give_back(at, bits);
                }
            }
        }
        self.reclaim(tab);
        if self.writer.fills() > 0 {
            unlikely();
            self.move_to_offered_ring();
        }
        self.writer.check().and(self.details.lent.check()).map_err(CloseReason::Protocol)
    }

    #[inline]
    fn is_waiting(&self) -> bool {
        !self.details.lent.is_empty() || !self.details.transfers.is_empty()
    }

    #[inline]
    fn shows_what_it_awaits(&self) -> bool {
        self.details.transfers.is_empty() && self.details.lent.check().is_ok()
    }

    fn needs_ticks(&self) -> bool {
        self.has_filled_small_ring()
    }

    fn tick(&mut self, now: u64, _polled: u64) -> Result<(), CloseReason> {
        self.review_ring(now);
        Ok(())
    }

    fn take_move(&mut self, frame: Incoming<'_>) -> Result<(), Violation> {
        match frame.kind {
            frame::JOIN => self.enter_log(frame),
            frame::LEAVE if self.come_back_from_log() => Ok(()),
            frame::MOVE if self.details.detour.is_none() => self.follow_peer(),
            _ => Err("a frame says to go on where it cannot"),
        }
    }

    #[inline]
    fn has_unreported_work(&self) -> bool {
        self.details.lent.has_returns(&self.theirs)
            || self.has_operations()
            || !self.details.transfers.is_empty()
    }

    fn ask_to_knock(&mut self) {
        if self.details.knocker.is_some() {
            self.details.sleep_flag.ask_to_knock(&self.ours);
        }
    }

    fn watch(&self, word: &mut WatchedWord) -> bool {
        let position = self.reader.position();
        let has_frame =
            FrameWord::new(self.theirs.watch_frame(position, word), position).is_frame();
        if has_frame {
            word.fix(true);
        }
        has_frame || self.details.knocker.is_none()
    }

    fn disarm(&mut self) {
        self.details.sleep_flag.disarm(&self.ours);
    }

    /// The peer's own mappings keep all that was sent readable.
    fn is_settled(&self) -> bool {
        true
    }

    /// Nothing is ever in flight.
    fn halt(&mut self) {
        self.seal_log();
        self.details.is_halted = true;
    }

    /// Kept messages hold the socket open, so its hang-up could come much later.
    fn close(&mut self) {
        self.seal_log();
        if self.details.last_generation > 0 {
            (0..WindowKey::SLOTS as u8).for_each(|slot| self.withdraw(slot));
        }
        self.on_socket(Socket::say_farewell);
    }

    /// Closed is not dead: a live peer may be reading a lent buffer, or be in the middle of a write.
    fn must_linger(&mut self) -> bool {
        self.come_back_from_log();
        let details = &mut *self.details;
        if !details.borrowings.is_empty() {
            return true;
        }
        let granted = 1..=u64::from(details.last_generation);
        let is_writing = granted.contains(&one_sided::being_changed(&self.theirs));
        let must_linger = !details.has_peer_hung_up && (!details.lent.is_empty() || is_writing);
        // The peer may be waiting for the same of us.
        if must_linger && !std::mem::replace(&mut details.has_hung_up, true) {
            self.on_socket(Socket::release);
        }
        must_linger
    }

    fn backlog(&self) -> Option<u64> {
        self.writer.backlog(&self.theirs).filter(|read| !self.is_only_moving(*read))
    }

    fn untaken_bytes(&self) -> usize {
        let unread = self.backlog().map_or(0, |read| self.writer.position().saturating_sub(read));
        unread as usize + self.details.lent.bytes()
    }

    #[inline]
    fn show_levels(&self, meters: &ConnMeters) {
        meters.lent_bytes.set(self.details.lent.bytes() as u64);
    }

    fn probe(&self) -> Option<Box<dyn QueueProbe>> {
        Some(Box::new(self.details.rings.probe.clone()))
    }

    fn jam(&mut self, pool: PoolId, is_jammed: bool) {
        if self.details.peer_pool.id == pool {
            self.seal_log();
            self.writer.jam(is_jammed);
        }
    }
}

//! Moving each direction of a link between its small ring and [a large one](super::super::large_ring).

use std::mem::replace;
use std::os::fd::AsFd;
use std::sync::atomic::Ordering::{Acquire, Relaxed};
use std::sync::{Arc, Mutex};

use sidelane_mempool::Mapping;

use super::Link;
use crate::base::lock;
use crate::config::Settings;
use crate::transport::shm::half::ring_size;
use crate::transport::shm::large_ring::{FILLS_OF_A_STREAM, LargeRing, Writing};
use crate::transport::shm::layout::{PROGRESS, RINGS_MAPPED, Ring, Words};
use crate::transport::shm::probe::{Probe, RingView, View};
use crate::transport::shm::ring::Writer;
use crate::transport::shm::segment::Segment;
use crate::transport::shm::socket::RING;
use crate::wire::Violation;

const BAD_RING: Violation = "the peer's ring is too short, or was never passed";

pub(super) struct RingsInUse {
    writing: Writing,
    /// Our ring was full at some time before the last tick.
    was_filled: bool,
    /// The peer's small ring, while it writes a large one.
    their_small: Option<Segment>,
    /// The large ring that the peer will move to next, and the logarithm of its size.
    their_next: Option<(Mapping, u8)>,
    /// How many large rings each side has passed since the handshake.
    passed: u64,
    mapped: u64,
    /// Our segment, as the peer sees it.
    mirror: Arc<Mapping>,
    pub(super) probe: Probe,
}

impl RingsInUse {
    pub(super) fn new(
        ours: &Segment,
        mirror: Arc<Mapping>,
        theirs: &Segment,
        can_move: bool,
    ) -> Self {
        let views = [
            View { words: mirror.clone(), ring: ours.view_through(mirror.clone()) },
            View { words: theirs.words(), ring: theirs.view() },
        ];
        let [ours, theirs] = views.map(|view| Arc::new(Mutex::new(view)));
        Self {
            writing: if can_move { Writing::Small } else { Writing::Fixed },
            was_filled: false,
            their_small: None,
            their_next: None,
            passed: 0,
            mapped: 0,
            mirror,
            probe: Probe { ours, theirs },
        }
    }
}

/// The ring that this side writes.
impl Link {
    /// On the control thread, before any frame.
    pub(super) fn begin_in_our_ring(&mut self, ring: LargeRing) {
        let view = self.write_large(ring, |writer, _, large| *writer = Writer::new(large));
        lock(&self.details.rings.probe.ours).ring = view;
    }

    fn write_large(
        &mut self,
        ring: LargeRing,
        enter: impl FnOnce(&mut Writer, &Segment, &Segment),
    ) -> RingView {
        let LargeRing { mapping, mirror, place } = ring;
        let large =
            self.ours.with_ring(mapping, Settings::LARGE_RING).expect("it was made long enough");
        enter(&mut self.writer, &self.ours, &large);
        let (small, position_at_tick) = (replace(&mut self.ours, large), self.writer.position());
        self.details.rings.writing = Writing::Large { small, place, position_at_tick };
        self.ours.view_through(mirror)
    }

    pub(super) fn has_filled_small_ring(&self) -> bool {
        let RingsInUse { writing, was_filled, .. } = &self.details.rings;
        (self.writer.fills() > 0 || *was_filled)
            && matches!(writing, Writing::Small | Writing::Leaving { .. })
    }

    /// At a tick: asks for a large ring, or gives one up.
    pub(super) fn review_ring(&mut self, now: u64) {
        let is_streaming = self.writer.fills() >= FILLS_OF_A_STREAM;
        self.details.rings.was_filled = self.writer.fills() > 0;
        self.writer.forget_fills();
        let (position, read) = (self.writer.position(), self.theirs.load(PROGRESS, Acquire));
        let large_rings = &self.details.local.large_rings;
        match &mut self.details.rings.writing {
            Writing::Small if is_streaming && large_rings.has_free() => self.ask_for_ring(),
            Writing::Small if is_streaming => large_rings.want(now),
            Writing::Offered(_) => self.move_to_offered_ring(),
            Writing::Large { small, position_at_tick, .. } => {
                let is_quiet = position - replace(position_at_tick, position) < small.ring();
                if is_quiet && read == position && large_rings.is_wanted(now) {
                    self.move_to_small_ring();
                }
            }
            Writing::Leaving { frame: (_, end), .. } if read >= *end => {
                self.details.rings.writing = Writing::Small;
            }
            _ => {}
        }
    }

    fn ask_for_ring(&mut self) {
        self.details.rings.writing = Writing::Asking;
        let (local, conn) = (self.details.local.clone(), self.details.conn);
        let small_message = self.ours.small_message();
        self.on_socket(move |socket| {
            let made = LargeRing::make(&local, small_message).unwrap_or_else(|cause| {
                tracing::debug!(%conn, %cause, "a connection keeps its small ring");
                None
            });
            let packet = [RING, Settings::LARGE_RING.ilog2() as u8];
            let passed = made.filter(|(_, file)| socket.send(&packet, &[file.as_fd()]).is_ok());
            let ring = passed.map(|(ring, _)| ring);
            local.on_worker(conn, |pollers, link| pollers.shm.offer_ring(link, ring));
        });
    }

    /// Takes the control thread's answer.
    pub(in crate::transport::shm) fn offer_ring(&mut self, ring: Option<LargeRing>) {
        self.details.rings.passed += u64::from(ring.is_some());
        self.details.rings.writing = ring.map_or(Writing::Small, Writing::Offered);
    }

    #[inline(never)]
    pub(super) fn move_to_offered_ring(&mut self) {
        let rings = &self.details.rings;
        let is_ready = matches!(rings.writing, Writing::Offered(_))
            && self.theirs.load(RINGS_MAPPED, Relaxed) == rings.passed;
        if is_ready
            && self.can_move()
            && let Writing::Offered(ring) = replace(&mut self.details.rings.writing, Writing::Small)
        {
            let view = self.write_large(ring, Writer::move_ring);
            self.after_our_move(view, None);
        }
    }

    /// The peer must have read all that was written.
    fn move_to_small_ring(&mut self) {
        if self.can_move()
            && let Writing::Large { small, place, .. } =
                replace(&mut self.details.rings.writing, Writing::Small)
        {
            let start = self.writer.position();
            self.writer.move_ring(&self.ours, &small);
            let large = replace(&mut self.ours, small);
            self.details.rings.writing =
                Writing::Leaving { frame: (start, self.writer.position()), _place: place };
            self.after_our_move(
                self.ours.view_through(self.details.rings.mirror.clone()),
                Some(large),
            );
        }
    }

    fn can_move(&mut self) -> bool {
        !self.details.has_sent_close
            && !self.details.is_halted
            && self.details.log.is_none()
            && self.writer.fits(&self.ours, &self.theirs, 0)
    }

    fn after_our_move(&mut self, ring: RingView, left: Option<Segment>) {
        self.announce_frame();
        // A cold link is not flushed by any turn.
        crate::transport::Link::flush(self);
        self.show_move(self.details.rings.probe.ours.clone(), ring, left);
    }

    /// Whether all that a reader at this position has left to read is our move.
    pub(super) fn is_only_moving(&self, read: u64) -> bool {
        matches!(self.details.rings.writing, Writing::Leaving { frame, .. } if frame == (read, self.writer.position()))
    }

    /// Has the control thread point the counters at the new ring, and unmap the one that was left.
    fn show_move(&self, view: Arc<Mutex<View>>, ring: RingView, left: Option<Segment>) {
        self.details.local.courier.run(Box::new(move || {
            lock(&view).ring = ring;
            drop(left);
        }));
    }
}

/// The ring that the peer writes.
impl Link {
    /// On the control thread, before any frame.
    pub(in crate::transport::shm) fn begin_in_their_ring(
        &mut self,
        ring: Mapping,
        depth: u64,
    ) -> Result<(), Violation> {
        self.read_large(ring, depth)?;
        lock(&self.details.rings.probe.theirs).ring = self.theirs.view();
        Ok(())
    }

    fn read_large(&mut self, ring: Mapping, depth: u64) -> Result<(), Violation> {
        let size = ring_size(depth, self.theirs.small_message());
        let large = size.and_then(|size| self.theirs.with_ring(ring, size)).ok_or(BAD_RING)?;
        self.details.rings.their_small = Some(replace(&mut self.theirs, large));
        Ok(())
    }

    /// Returns a ring that the peer passed before and never used, for the control thread to unmap.
    pub(in crate::transport::shm) fn import_ring(
        &mut self,
        ring: Mapping,
        depth: u8,
    ) -> Option<Mapping> {
        let rings = &mut self.details.rings;
        rings.mapped += 1;
        self.ours.store(RINGS_MAPPED, rings.mapped, Relaxed);
        rings.their_next.replace((ring, depth)).map(|(unused, _)| unused)
    }

    /// The peer's next frame is in its other ring.
    pub(super) fn follow_peer(&mut self) -> Result<(), Violation> {
        let left =
            self.details.rings.their_small.take().map(|small| replace(&mut self.theirs, small));
        if left.is_none() {
            let (ring, depth) = self.details.rings.their_next.take().ok_or(BAD_RING)?;
            self.read_large(ring, depth.into())?;
        }
        self.start_reading_afresh();
        self.show_move(self.details.rings.probe.theirs.clone(), self.theirs.view(), left);
        Ok(())
    }
}

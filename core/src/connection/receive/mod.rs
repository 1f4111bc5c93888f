//! The receive loop: turning a connection's frames into events, on any transport.
//!
//! Invariant: a handler gets the endpoint and, beside it, slices of a link's memory. That memory
//! moves on only in `frames`, `end_batch`, `tend`, `tick`, `take_move`, `must_linger` and a poller's `poll`,
//! which nothing but a poll calls; a poll cannot be entered twice; and an endpoint that is dropped during
//! its own poll leaks its links.
#![allow(unsafe_code)]

mod large;

use std::ptr;
use std::time::Duration;

use self::large::deliver_large;
use super::intake::{Blocker, Intake};
use super::schedule::Attention;
use super::tend::tend;
use super::{Connections, Event, Handler, Host, Message};
use crate::CloseReason;
use crate::base::unlikely;
use crate::transport::{Frames, Link, Links, dispatch};
use crate::wire::Violation;
use crate::wire::frame::{self, Incoming, MESSAGE, TAGGED};

/// Frames from one connection in one turn. More would save a little for each, and keep the
/// endpoint's other connections waiting longer.
const BATCH: usize = 64;
/// The same for a run of small messages, each of which takes less time than a turn's own work.
const SMALL_BATCH: usize = 128;
/// And for tagged ones. It is larger because a turn's answers form one burst, and a ring's reader rests
/// only after long bursts.
const TAGGED_BATCH: usize = 256;
const TAGGED_MESSAGE: u8 = MESSAGE | TAGGED;

/// What a connection's turn has come to so far.
#[derive(Clone, Copy)]
struct Batch {
    count: usize,
    flow: Flow,
}

impl Batch {
    const EMPTY: Self = Self { count: 0, flow: Flow::Streaming };
    const ONE_MESSAGE: Self = Self { count: 1, ..Self::EMPTY };

    #[inline(always)]
    fn stopped(self) -> Self {
        Self { flow: Flow::Stopped, ..self }
    }

    #[inline(always)]
    fn after(self, frame: Other) -> Self {
        match frame {
            Other::Delivered => Self { count: self.count + 1, flow: Flow::Mixed },
            Other::HasRoomNow => self,
            Other::Blocked => self.stopped(),
        }
    }
}

#[derive(Clone, Copy, PartialEq)]
enum Flow {
    /// It has had nothing but small messages.
    Streaming,
    Mixed,
    /// The next frame, if there is one, is not for this turn.
    Stopped,
}

/// Serves each hot connection once, and counts the frames and events in `work`. `id` is the
/// endpoint's, which no handler may change.
#[inline(always)]
pub(crate) fn serve_hot<H: Host>(
    host: &mut H,
    id: u64,
    handler: &mut impl Handler<H>,
    work: &mut usize,
) {
    let mut at = 0;
    while let Some(&index) = host.connections().schedule.hot.get(at) {
        let slot = &mut host.connections().slots[index].link;
        match dispatch!(slot, _link: L => serve::<L, H>(host, id, index, handler)) {
            Some(count) => *work += count,
            None => host.connections().slots[index].marks.attention = Attention::None,
        }
        at += 1;
    }
}

/// Delivers one batch of a connection's frames, and does its chores.
#[inline(always)]
fn serve<L: Link, H: Host>(
    host: &mut H,
    id: u64,
    index: usize,
    handler: &mut impl Handler<H>,
) -> usize {
    let connections = host.connections();
    let conn = &mut connections.slots[index];
    let is_receiving = conn.is_receiving();
    let Some(link) = L::of(&mut conn.link) else { return 0 };
    link.begin_turn();
    // SAFETY: the frames are last used in this statement.
    let batch = match if is_receiving { unsafe { detached_frames(link) } } else { Ok(None) } {
        Ok(Some(mut frames))
            if matches!(frames.current().kind, MESSAGE | TAGGED_MESSAGE) && !conn.is_gated =>
        {
            // The first message goes by itself, so that a lone one pays nothing for the loop.
            let Incoming { kind, header, body } = frames.current();
            frames.step_past();
            link.consume(&frames);
            conn.meters.received.add(1, body.len());
            let message = Message::small(conn.id, header, body);
            hand_over(host, index, kind == TAGGED_MESSAGE, message, handler);
            host.connections().check_identity(id);
            match try_to_end::<L, H>(host, index, Batch::ONE_MESSAGE, handler) {
                Some(work) => return work,
                None => Batch::ONE_MESSAGE,
            }
        }
        Ok(Some(frames)) => Batch::EMPTY.after(deliver_other::<L, H>(host, index, frames, handler)),
        Ok(None)
            if conn.marks.is_attended()
                && (conn.marks.has_chores() || link.has_unreported_work()) =>
        {
            return tend::<L, H>(host, index, 0, handler);
        }
        Ok(None) => {
            link.found_nothing();
            let served = link.take_served();
            conn.look_for_progress(&mut connections.timing);
            return served;
        }
        Err(violation) => connections.cut_batch(index, Batch::EMPTY, violation),
    };
    finish_batch::<L, H>(host, index, batch, handler)
}

#[inline(never)]
fn finish_batch<L: Link, H: Host>(
    host: &mut H,
    index: usize,
    mut batch: Batch,
    handler: &mut impl Handler<H>,
) -> usize {
    loop {
        match try_to_end::<L, H>(host, index, batch, handler) {
            Some(work) => return work,
            None => batch = deliver_more::<L, H>(host, index, batch, handler),
        }
    }
}

/// Ends the connection's turn and counts its frames and events, unless another frame may be for this turn.
#[inline(always)]
fn try_to_end<L: Link, H: Host>(
    host: &mut H,
    index: usize,
    batch: Batch,
    handler: &mut impl Handler<H>,
) -> Option<usize> {
    let connections = host.connections();
    let conn = &mut connections.slots[index];
    let Some(link) = L::of(&mut conn.link) else { return Some(batch.count) };
    if batch.flow != Flow::Stopped && link.has_more_for_turn() {
        unlikely();
        return None;
    }
    if batch.count > 0 {
        link.end_batch();
        conn.marks.is_active = true;
    }
    if conn.marks.is_attended() {
        unlikely();
        return Some(tend::<L, H>(host, index, batch.count, handler));
    }
    link.flush();
    if batch.flow == Flow::Streaming
        && connections.may_rest
        && let Some(cycles) = link.ran_dry()
    {
        connections.schedule.resting = Some((index, cycles));
    }
    conn.end_turn(batch.count, &mut connections.timing);
    Some(batch.count)
}

/// The link's frames, which do not keep it borrowed.
///
/// # Safety
///
/// They must be last used before the next call that moves the link's memory on: see the invariant.
#[inline(always)]
unsafe fn detached_frames<'f, L: Link + 'f>(
    link: &mut L,
) -> Result<Option<L::Frames<'f>>, Violation> {
    // SAFETY: the frames keep no reference to the link itself, and the caller vouches for the rest.
    unsafe { &mut *ptr::from_mut(link) }.frames()
}

/// Delivers the next frame, and the small messages of its kind that follow it.
#[inline(never)]
fn deliver_more<L: Link, H: Host>(
    host: &mut H,
    index: usize,
    batch: Batch,
    handler: &mut impl Handler<H>,
) -> Batch {
    let connections = host.connections();
    let conn = &mut connections.slots[index];
    let may_go_on = conn.is_receiving() && batch.count < BATCH;
    let (true, Some(link)) = (may_go_on, L::of(&mut conn.link)) else {
        return batch.stopped();
    };
    // SAFETY: the frames are last used in this function.
    let frames = match unsafe { detached_frames(link) } {
        Ok(Some(frames)) => frames,
        Ok(None) => return batch.stopped(),
        Err(violation) => return connections.cut_batch(index, batch, violation),
    };
    let count = match frames.current().kind {
        MESSAGE if !conn.is_gated => {
            deliver_run::<L, H, false>(host, index, frames, SMALL_BATCH - batch.count, handler)
        }
        TAGGED_MESSAGE if !conn.is_gated => {
            deliver_run::<L, H, true>(host, index, frames, TAGGED_BATCH - batch.count, handler)
        }
        _ => return batch.after(deliver_other::<L, H>(host, index, frames, handler)),
    };
    Batch { count: batch.count + count, ..batch }
}

#[inline(always)]
fn hand_over<H: Host>(
    host: &mut H,
    index: usize,
    is_tagged: bool,
    message: Message<'_>,
    handler: &mut (impl Handler<H> + ?Sized),
) {
    match is_tagged {
        true => host.on_tagged(index, message, handler),
        false => handler(host, Event::Message(message)),
    }
}

/// Tells the link how far its frames were delivered, even if the handler panics.
struct Run<'a, 'f, L: Link + 'f, H: Host> {
    host: &'a mut H,
    id: u64,
    index: usize,
    frames: L::Frames<'f>,
    messages: usize,
    bytes: usize,
}

impl<L: Link, H: Host> Drop for Run<'_, '_, L, H> {
    #[inline(always)]
    fn drop(&mut self) {
        let connections = self.host.connections();
        if connections.id == self.id
            && let Some(conn) = connections.slots.get_mut(self.index)
            && let Some(link) = L::of(&mut conn.link)
        {
            link.consume(&self.frames);
            conn.meters.received.add(self.messages as u64, self.bytes);
            connections.run_limit = 0;
        }
    }
}

/// Delivers up to `most` small messages of one kind, with all that it takes in registers.
#[inline(always)]
fn deliver_run<'f, L: Link + 'f, H: Host, const ARE_TAGGED: bool>(
    host: &mut H,
    index: usize,
    frames: L::Frames<'f>,
    most: usize,
    handler: &mut impl Handler<H>,
) -> usize {
    let connections = host.connections();
    let (id, conn) = (connections.id, connections.slots[index].id);
    connections.run_limit = most;
    let mut run = Run::<L, H> { host, id, index, frames, messages: 0, bytes: 0 };
    loop {
        let Incoming { header, body, .. } = run.frames.current();
        run.frames.step_past();
        (run.messages, run.bytes) = (run.messages + 1, run.bytes + body.len());
        hand_over(run.host, index, ARE_TAGGED, Message::small(conn, header, body), handler);
        // If the handler has put another endpoint in this one's place, that one's limit ends the run.
        if run.messages >= run.host.connections().run_limit || !run.frames.has_another() {
            break;
        }
    }
    let count = run.messages;
    drop(run);
    host.connections().check_identity(id);
    count
}

/// What became of a frame that is not a small message ready for delivery.
pub(super) enum Other {
    Delivered,
    /// It is a small message, and the connection is no longer gated.
    HasRoomNow,
    Blocked,
}

#[inline(never)]
fn deliver_other<'f, L: Link + 'f, H: Host>(
    host: &mut H,
    index: usize,
    mut frames: L::Frames<'f>,
    handler: &mut dyn Handler<H>,
) -> Other {
    let (incoming, id) = (frames.current(), host.connections().id);
    frames.step_past();
    let outcome = match incoming.kind & frame::KIND_MASK {
        frame::LOAN => deliver_large::<L, H>(host, index, incoming, &frames, handler),
        MESSAGE => Ok(deliver_gated::<L, H>(host, index, incoming, &frames, handler)),
        _ => host.connections().take_control::<L>(index, incoming, &frames).map(
            |(outcome, event)| {
                event.into_iter().for_each(|event| handler(host, event));
                outcome
            },
        ),
    };
    let connections = host.connections();
    connections.check_identity(id);
    let outcome = outcome.unwrap_or_else(|violation| {
        connections.cut(index, CloseReason::Protocol(violation));
        Other::Blocked
    });
    let conn = &mut connections.slots[index];
    conn.marks.is_blocked = matches!(outcome, Other::Blocked);
    if !conn.marks.is_blocked {
        conn.details.blocker = Blocker::Elsewhere;
    }
    outcome
}

#[cold]
fn deliver_gated<'f, L: Link + 'f, H: Host>(
    host: &mut H,
    index: usize,
    incoming: Incoming<'_>,
    past_it: &L::Frames<'f>,
    handler: &mut dyn Handler<H>,
) -> Other {
    let connections = host.connections();
    let shed = match connections.admit_small(index, incoming) {
        Intake::Ungated => return Other::HasRoomNow,
        Intake::Blocked => return Other::Blocked,
        Intake::ThisOne => None,
        Intake::Shed(request) => Some(request),
    };
    connections.get::<L>(index).into_iter().for_each(|link| link.consume(past_it));
    let conn = &mut connections.slots[index];
    conn.meters.received.add(1, incoming.body.len());
    let message = Message::small(conn.id, incoming.header, incoming.body);
    match shed {
        Some(request) => _ = host.forgoes(index, request, Duration::MAX),
        None => hand_over(host, index, incoming.kind & TAGGED != 0, message, handler),
    }
    Other::Delivered
}

impl Connections {
    #[cold]
    fn cut_batch(&mut self, index: usize, batch: Batch, violation: Violation) -> Batch {
        self.cut(index, CloseReason::Protocol(violation));
        batch.stopped()
    }

    /// Stops or resumes delivery.
    pub(crate) fn set_paused(&mut self, index: usize, is_paused: bool) {
        self.change(index, |state| state.is_paused = is_paused);
        self.nudge(index);
    }

    /// Does what a handler's panic cut short, so that an endpoint that outlives it works on.
    #[cold]
    pub(crate) fn mend_after_panic(&mut self) {
        for index in 0..self.slots.len() {
            if let Some(link) = self.link(index) {
                link.end_borrow();
                link.end_batch();
                self.nudge(index);
            }
        }
    }
}

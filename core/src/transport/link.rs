//! The contract's third part: one connection's data path.

use std::sync::Arc;

use super::{AnyLink, ChunkLoan, OneSided, WatchedWord};
use crate::memory::{Charged, PoolId, Shortage, Tab};
use crate::stats::{ConnMeters, QueueProbe};
use crate::wire::Violation;
use crate::wire::frame::{self, Frame, Incoming, Loan};
use crate::wire::tag::Tag;
use crate::{CloseReason, Result, SharedBuf};

/// Carries frames in order, and owns each buffer for as long as a peer or a card can touch it.
///
/// It belongs to its endpoint's worker, so it must not block. It hands what might to the
/// [courier](super::Courier). A method with a body is for what only some transports need.
pub(crate) trait Link: OneSided + Send {
    type Frames<'a>: Frames<'a>
    where
        Self: Sized + 'a;

    /// A slot's link, if it has one of this transport.
    fn of(slot: &mut Option<AnyLink>) -> Option<&mut Self>
    where
        Self: Sized;

    // Sending.

    /// A hint that it will be sent a frame once another link has been.
    fn prepare_to_send(&self) {}

    /// Room for a frame's content. `None` if there is none now, or the frame is longer than agreed.
    fn claim(&mut self, frame: Frame) -> Option<&mut [u8]>;

    /// Sends the frame last claimed, whose body may have become shorter.
    fn commit(&mut self, frame: Frame);

    /// Sends the frames that were held back for batching.
    fn flush(&mut self);

    /// Flushes at the start of a turn. If the endpoint [polls on](super::Local::polls_on), the link may
    /// hold a stream's frames back for a later turn.
    #[inline(always)]
    fn begin_turn(&mut self) {
        self.flush();
    }

    /// Whether any one frame would fit.
    fn has_room(&mut self) -> bool;

    /// Sends a frame, or returns `false` if there is no room.
    #[inline(always)]
    fn put(&mut self, kind: u8, header: &[u8], body: &[u8]) -> bool {
        let frame = Frame::new(kind, header.len(), body.len());
        let Some(content) = self.claim(frame) else { return false };
        frame.fill(content, header, body);
        self.commit(frame);
        true
    }

    /// Sends the last frame, or returns `false` if there is no room.
    fn put_close(&mut self) -> bool;

    /// Whether a large message would be taken.
    fn can_lend(&mut self) -> bool;

    /// Takes back the buffers that the peer has finished with.
    fn reclaim(&mut self, tab: &mut Tab<'_>);

    /// The buffers that are on loan.
    fn loans(&self) -> Box<dyn Iterator<Item = &SharedBuf> + '_>;

    /// Sends a large message, which lies at `offset` in the pool. Needs [`can_lend`](Self::can_lend).
    fn lend(&mut self, kind: u8, header: &[u8], body: SharedBuf, offset: usize);

    /// Whether the peer can read [a topic's log](super::Log) in place, and reads none yet.
    fn can_read_log(&self) -> bool {
        false
    }

    /// Has the peer read that until this link next carries a frame. Needs [`can_read_log`](Self::can_read_log)
    /// and [`can_lend`](Self::can_lend). Gives the word that says whether the peer spins.
    fn lend_log(&mut self, _chunk_loan: ChunkLoan) -> WatchedWord {
        unreachable!("its peer can read no log")
    }

    /// Wakes the peer for a frame in the log, as a commit would.
    fn announce_logged(&mut self) {}

    /// Seals the log that the peer reads, if any.
    fn leave_log(&mut self) {}

    // Receiving.

    fn has_frame(&self) -> bool;

    /// Like `has_frame`, but asked after a delivery. If the endpoint [polls on](super::Local::polls_on),
    /// the link may say no and look in the next turn instead.
    #[inline(always)]
    fn has_more_for_turn(&mut self) -> bool {
        self.has_frame()
    }

    /// The frames at the head of what has arrived. Their bytes stay in place and unchanged until the
    /// next call of this, [`end_batch`](Self::end_batch), [`tend`](Self::tend), [`tick`](Self::tick),
    /// [`take_move`](Self::take_move), [`must_linger`](Self::must_linger) or [`Poller::poll`](super::Poller::poll),
    /// whatever else is called, and lie outside the link itself. The receive loop's soundness rests on that.
    fn frames(&mut self) -> Result<Option<Self::Frames<'_>>, Violation>
    where
        Self: Sized;

    /// Takes off the frames that were stepped past.
    fn consume(&mut self, frames: &Self::Frames<'_>)
    where
        Self: Sized;

    /// Gives the room of consumed frames back to the peer.
    fn end_batch(&mut self);

    /// Shows the tags of the frames that have arrived and are not consumed, oldest first, up to any
    /// frame that is malformed. It changes nothing, so a handler can have it called.
    fn peek_tags(&self, visit: &mut dyn FnMut(Tag));

    /// A poll has found no frame.
    fn found_nothing(&mut self) {}

    /// How many of the peer's one-sided requests it has carried out since it was last asked. It is
    /// asked by a poll that has nothing else to count for it.
    #[inline(always)]
    fn take_served(&mut self) -> usize {
        0
    }

    /// A batch of small messages has emptied the link. Gives the cycles for which to leave it alone.
    fn ran_dry(&mut self) -> Option<u32> {
        None
    }

    /// The large message that the first frame announces.
    fn borrow(&mut self, loan: Loan, tab: &mut Tab<'_>) -> Result<Borrowed<'_>, Violation>;

    /// Gives that message back unread, after [`Borrowed::NoRoom`].
    fn forgo(&mut self, loan: Loan) -> Result<(), Violation>;

    /// Has the message that is borrowed [in place](Borrowed::InPlace) stay until the lease drops.
    fn keep_borrowed(&mut self) -> Option<Lease> {
        None
    }

    /// Gives that message back, unless it was kept.
    fn end_borrow(&mut self) {}

    /// Acts on a frame that says where the next one is, and has been consumed.
    fn take_move(&mut self, _frame: Incoming<'_>) -> Result<(), Violation> {
        Err(frame::UNKNOWN_KIND)
    }

    // Chores.

    /// Takes back loans and starts fetches.
    fn tend(&mut self, tab: &mut Tab<'_>) -> Result<(), CloseReason>;

    /// Whether it must be tended whenever it is served.
    fn is_waiting(&self) -> bool;

    /// Whether it waits for nothing but its loans and operations. When it [has work](Self::has_unreported_work),
    /// [`reclaim`](Self::reclaim) and [`take_done`](OneSided::take_done) are then all the tending that it needs.
    #[inline]
    fn shows_what_it_awaits(&self) -> bool {
        false
    }

    /// Whether it has something to do besides frames. It is asked while the link [waits](Self::is_waiting),
    /// after a [`start`](OneSided::start), and once its poller has [noted results](super::Links::note_results).
    fn has_unreported_work(&self) -> bool {
        false
    }

    fn needs_ticks(&self) -> bool {
        false
    }

    /// Whether it can do without ticks until it is next used, or its poller reports it.
    fn is_dormant(&self) -> bool {
        false
    }

    /// Sends heartbeats and enforces deadlines. The link has been polled since `_polled`, so what was
    /// overdue then really is. Both times are in milliseconds.
    fn tick(&mut self, _now: u64, _polled: u64) -> Result<(), CloseReason> {
        Ok(())
    }

    /// Comes before each tick at which others wait for the pool. Lets go of room that is held for a
    /// message whose sender has stopped.
    fn give_way(&mut self, _now: u64, _polled: u64) {}

    /// The link will soon go cold, so its peer is to [knock](super::Knocks) for the next frame, if it can.
    fn ask_to_knock(&mut self) {}

    /// The link is going cold. Unless its poller reports each arrival, it points `word` at memory that the next frame
    /// changes. Returns true if the connection must be swept, since nothing else would report its work.
    fn watch(&self, _word: &mut WatchedWord) -> bool {
        false
    }

    /// The link is looked at every turn again, so its peer need not wake the endpoint, or knock.
    fn disarm(&mut self) {}

    // Closing.

    /// Whether all that was sent would reach the peer even if this side went away now.
    fn is_settled(&self) -> bool;

    /// Stops using the wire. Unfinished operations end as interrupted, but keep their buffers.
    fn halt(&mut self);

    /// The connection is over. Shuts the peer out and tells it, if the link's drop would be too late.
    fn close(&mut self) {}

    /// Whether a closed link must stay, because one side can still reach the other's memory.
    fn must_linger(&mut self) -> bool {
        false
    }

    // Looking on.

    /// If the peer has frames to take, a number that changes when it takes any.
    fn backlog(&self) -> Option<u64>;

    /// What was sent, and is not known to have been finished with.
    fn untaken_bytes(&self) -> usize;

    /// Writes the levels of its queues to the counters.
    fn show_levels(&self, meters: &ConnMeters);

    /// The means for another thread to read the queues themselves, if there is one.
    fn probe(&self) -> Option<Box<dyn QueueProbe>> {
        None
    }

    /// For a simulation: has the link seem full, or no longer, if its peer has this pool.
    fn jam(&mut self, _pool: PoolId, _is_jammed: bool) {}
}

/// A cursor over received frames of one kind. It is small enough to live in registers.
pub(crate) trait Frames<'a> {
    /// The frame that the cursor is at, whose lengths have been checked.
    fn current(&self) -> Incoming<'a>;

    fn step_past(&mut self);

    /// Whether a valid frame of the same kind follows the one stepped past, and is now current.
    fn has_another(&mut self) -> bool;
}

/// The bytes of a large message.
pub(crate) enum Borrowed<'a> {
    /// In the sender's pool, until [`Link::end_borrow`].
    InPlace(&'a [u8]),
    /// In our own pool.
    Fetched(Charged),
    /// Still to come from the sender. If the connection is lost, they never will.
    NotYet,
    /// Within reach, but they need room in our pool, which the account refuses.
    NoRoom(Shortage),
}

/// Keeps a message valid in its sender's pool, on any thread and beyond its link.
pub(crate) struct Lease {
    pub(super) lender: Arc<dyn Lender>,
    pub(super) number: u8,
}

impl Lease {
    /// Whether half of the connection's loans were out when it was made. Low numbers are used first.
    pub(crate) fn is_scarce(&self) -> bool {
        self.number > u8::MAX / 2
    }
}

pub(crate) trait Lender: Send + Sync {
    /// Has the link give this loan back when it is next tended.
    fn release(&self, number: u8);
}

impl Drop for Lease {
    fn drop(&mut self) {
        self.lender.release(self.number);
    }
}

//! Getting the attention of a peer that does not spin on this link, and asking for the same.

use super::Link;
use crate::transport;
use crate::transport::knocks::Knocker;

impl Link {
    pub(in crate::transport::shm) fn use_knocks(&mut self, knocker: Knocker) {
        self.details.knocker = Some(knocker);
    }

    /// Tells a peer that is not spinning on this link of a frame.
    #[inline(never)]
    pub(super) fn announce_frame(&mut self) {
        if self.sleep_watch.published_to_sleeper(&self.theirs) {
            self.details.doorbells.ring();
        }
        self.knock_if_asked();
    }

    /// The same for the frames of a burst that no fence has covered yet.
    #[inline(never)]
    pub(super) fn announce_burst(&mut self) {
        if self.sleep_watch.published_burst(&self.theirs) {
            self.details.doorbells.ring();
        }
        self.knock_if_asked();
    }

    fn knock_if_asked(&mut self) {
        if self.sleep_watch.must_knock(&self.theirs) {
            self.details.knocker.iter().for_each(Knocker::knock);
        }
    }

    #[inline(always)]
    pub(super) fn wake_peer(&mut self) {
        if self.sleep_watch.published(&self.theirs) {
            self.details.doorbells.ring();
        }
    }

    /// See [`SleepFlag::arm`](super::SleepFlag::arm).
    pub(in crate::transport::shm) fn arm(&mut self) -> bool {
        self.details.sleep_flag.arm(&self.ours)
    }

    /// See [`SleepWatch::expects_to_answer`](super::SleepWatch::expects_to_answer).
    pub(in crate::transport::shm) fn give_head_start(&mut self) {
        if transport::Link::has_frame(self) && self.sleep_watch.expects_to_answer(&self.theirs) {
            self.details.doorbells.ring();
        }
    }
}

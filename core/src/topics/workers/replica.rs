//! One worker's side of a runtime's topic: putting its messages into lanes, and taking everyone's
//! out in order.

use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;

use super::shared::{Inlet, Lane, Publication, SharedTopic, Worker};
use crate::SharedBuf;
use crate::memory::{Account, Source};

pub(in crate::topics) struct Replica {
    pub(super) worker: Worker,
    pub(super) shared: Arc<SharedTopic>,
    /// This worker has opened the topic, and so may publish.
    pub(super) is_open: bool,
    /// Its members with `Lag::Hold`.
    pub(super) holders: usize,
    /// The length and source of a message that was refused, for which `TopicReady` is owed.
    pub(super) refused: Option<(usize, Source)>,
    /// One of its holders has no room for the next message that has come.
    pub(super) is_held: bool,
    /// It is among the topics that wait for the pool.
    pub(super) awaits_pool: bool,
    /// The oldest message of each lane.
    heads: Box<[Option<Publication>]>,
    /// A message has left a lane since the publishers were last told.
    has_made_room: bool,
}

/// What has become of the next number.
pub(super) enum Arrival {
    /// It is the head of the lane from this worker, and has this length.
    Message(usize, usize),
    /// It is lost, as are all before this one.
    Gap(u64),
    /// Its publisher has yet to put it in, and will notify.
    NotYet,
}

impl Replica {
    pub(super) fn new(worker: Worker, shared: Arc<SharedTopic>) -> Box<Self> {
        Box::new(Self {
            heads: (0..worker.count()).map(|_| None).collect(),
            worker,
            shared,
            is_open: false,
            holders: 0,
            refused: None,
            is_held: false,
            awaits_pool: false,
            has_made_room: false,
        })
    }

    pub(super) fn inlet(&self) -> &Inlet {
        &self.shared.inlets[self.worker.index]
    }

    /// The number that the next message of any worker will get.
    pub(in crate::topics) fn next_of_runtime(&self) -> u64 {
        self.shared.next.load(SeqCst)
    }

    /// Has this worker look at the topic again in its next poll.
    pub(in crate::topics) fn look_again(&self) {
        self.worker.notify(self.worker.index, &self.shared);
    }

    /// A lane that has no room for a message of this length, and whose worker has holders. That
    /// worker will notify this one when it takes from the lane, or has no holders any more.
    pub(super) fn full_lane(&self, account: &Account, len: usize) -> Option<&Lane> {
        self.shared.inlets.iter().find_map(|inlet| {
            let lane = &inlet.lanes[self.worker.index];
            let is_full = || inlet.has_holders.load(SeqCst) && !lane.has_room(account, len);
            is_full().then(|| lane.is_awaited.store(true, SeqCst))?;
            is_full().then_some(lane)
        })
    }

    /// Gives a message its number, and sends it to each worker that wants it.
    pub(super) fn send(&self, account: &Account, body: &SharedBuf) -> u64 {
        let sequence = self.shared.next.fetch_add(1, SeqCst);
        for (to, inlet) in self.shared.inlets.iter().enumerate() {
            if inlet.wants_messages.load(SeqCst) {
                inlet.put(self.worker.index, account, sequence, body);
                if to != self.worker.index {
                    self.worker.notify(to, &self.shared);
                }
            }
        }
        sequence
    }

    /// Drops all before `next`, and looks for that one.
    pub(super) fn find(&mut self, next: u64) -> Arrival {
        // Read first, so that the lanes show all that was put in before it.
        let lost_through = self.inlet().lost_through.load(SeqCst);
        let mut gap_end = lost_through + 1;
        for from in 0..self.heads.len() {
            match self.head(from, next) {
                Some(head) if head.sequence == next => {
                    return Arrival::Message(from, head.body.len());
                }
                Some(head) => gap_end = gap_end.min(head.sequence),
                None => {}
            }
        }
        if next < gap_end { Arrival::Gap(gap_end) } else { Arrival::NotYet }
    }

    pub(super) fn drop_before(&mut self, next: u64) {
        (0..self.heads.len()).for_each(|from| _ = self.head(from, next));
    }

    /// The lane's first message from `next` on. Older ones are dropped.
    fn head(&mut self, from: usize, next: u64) -> Option<&Publication> {
        loop {
            match &self.heads[from] {
                Some(head) if head.sequence >= next => return self.heads[from].as_ref(),
                Some(_) => drop(self.take(from)),
                None => self.heads[from] = Some(self.inlet().lanes[from].pop()?),
            }
        }
    }

    /// Takes the message that was [found](Self::find).
    pub(super) fn take(&mut self, from: usize) -> SharedBuf {
        let publication = self.heads[from].take().expect("it was found");
        self.inlet().lanes[from].discharge(&publication);
        self.has_made_room = true;
        publication.body
    }

    /// Notifies the publishers that this worker has held back, if it may have ceased to.
    pub(super) fn report_room(&mut self) {
        if std::mem::take(&mut self.has_made_room) || self.holders == 0 {
            for (from, lane) in self.inlet().lanes.iter().enumerate() {
                if lane.is_awaited.load(SeqCst) && lane.is_awaited.swap(false, SeqCst) {
                    self.worker.notify(from, &self.shared);
                }
            }
        }
    }
}

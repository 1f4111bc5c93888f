//! A queue pair that stands alone, with its own completion queue and memory, for a foreign protocol.
//!
//! Invariant: the card is given only ranges of this memory, which is reached by racy copies alone,
//! and which is dropped after the queue pair is destroyed.
#![allow(unsafe_code)]

use std::any::Any;
use std::net::SocketAddr;
use std::ops::Range;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, OnceLock};

use sidelane_mempool::{Mapping, Region, RegionOptions};

use super::channel::Channel;
use super::cm::ReadDepths;
use super::completions::{CompletionQueue, Entries};
use super::device::{Domain, Registered};
use super::queue_pair::{QueuePair, Room};
use super::request::{KeyedAddress, Verb};
use super::sys;
use crate::config::Settings;
use crate::transport::bytes::StreamDoorbell;
use crate::transport::{self, Errand};
use crate::{CloseReason, Error, Policy, Result};

/// Every slot of a deep send queue grows with the inline size, so only a short message goes inline.
const INLINE: u32 = 80;

#[derive(Clone, Copy)]
pub(crate) struct Dimensions {
    pub(crate) sends: usize,
    /// Their buffers come first in the private memory.
    pub(crate) receives: usize,
    pub(crate) receive_len: usize,
    pub(crate) private_len: usize,
    /// Memory that the peer may write.
    pub(crate) exposed_len: usize,
}

/// A SEND, or a WRITE with a word.
pub(crate) struct Arrival {
    pub(crate) receive: usize,
    pub(crate) len: usize,
    pub(crate) word: Option<u32>,
}

/// What the control thread tells a connection's owner.
pub(crate) struct News {
    failure: OnceLock<CloseReason>,
    /// It has failed, or else a heartbeat is due.
    is_unread: AtomicBool,
    doorbell: Arc<StreamDoorbell>,
}

impl News {
    /// Reports a failure, or with none that a heartbeat is due.
    pub(crate) fn tell(&self, failure: Option<CloseReason>) {
        failure.map(|reason| self.failure.set(reason));
        self.is_unread.store(true, Ordering::Release);
        self.doorbell.ring();
    }
}

pub(crate) struct Bare {
    pub(crate) qp: QueuePair,
    receive_len: usize,
    last_probe: u64,
    queue: Arc<CompletionQueue>,
    private: Registered<Mapping>,
    exposed: Option<Registered<Arc<Mapping>>>,
    pub(crate) news: Arc<News>,
    pub(crate) local: SocketAddr,
    pub(crate) peer: SocketAddr,
    /// Runs an errand on the control thread and waits for it. `None` while that thread has this.
    pub(crate) on_control_thread: Option<Box<dyn Fn(Errand) + Send>>,
}

impl Bare {
    /// Creates it with every receive posted, and sends `hello` as the channel's request or accept.
    pub(crate) fn greet(
        channel: &mut dyn transport::Channel,
        dimensions: Dimensions,
        settings: &Settings,
        hello: impl FnOnce(&Self) -> Vec<u8>,
    ) -> Result<Self, CloseReason> {
        let channel: &Channel =
            (channel as &dyn Any).downcast_ref().expect("its address is rdma://");
        let Dimensions { sends, receives, receive_len, private_len, exposed_len } = dimensions;
        let (id, domain) = (&channel.id, Domain::open(&channel.id)?);
        if domain.is_iwarp && exposed_len > 0 {
            return Err(
                Error::Host("streams need InfiniBand or RoCE, and this is iWARP".into()).into()
            );
        }
        let addresses = id.local_address().zip(id.peer_address());
        let (local, peer) =
            addresses.ok_or(CloseReason::Protocol("the connection has no IP addresses"))?;
        let private = Registered::private(&domain, memory(private_len)?)?;
        let expose = || Registered::exposed(&domain, Arc::new(memory(exposed_len)?));
        let exposed = (exposed_len > 0).then(expose).transpose()?;
        let (doorbell, queue) = (
            StreamDoorbell::new()?.into(),
            Arc::new(CompletionQueue::new(&domain, sends + receives)?),
        );
        let news = Arc::new(News { failure: OnceLock::new(), is_unread: false.into(), doorbell });
        let qp =
            QueuePair::new(id, (&domain, &queue), Room { sends, receives, inline: INLINE }, 0)?;
        let mut bare = Self {
            qp,
            receive_len,
            last_probe: 0,
            queue,
            private,
            exposed,
            news,
            local,
            peer,
            on_control_thread: None,
        };
        (0..receives).for_each(|receive| bare.post_receive(receive));
        // Neither foreign protocol has credits for all that it sends, so its sender waits for ever.
        channel.send_hello(&hello(&bare), ReadDepths { served: 0, issued: 0 }, 7, settings)?;
        Ok(bare)
    }

    /// Between them, they give an edge for all that happens after [`arm`](Self::arm).
    pub(crate) fn descriptors(&self) -> (Arc<StreamDoorbell>, Arc<CompletionQueue>) {
        (self.news.doorbell.clone(), self.queue.clone())
    }

    /// Keeps its CM id from being destroyed.
    pub(crate) fn share_id(&self) -> Box<dyn Send> {
        Box::new(self.qp.id().clone())
    }

    pub(crate) fn private(&self) -> &Mapping {
        &self.private.memory
    }

    /// The exposed memory, and the peer's name for its start.
    pub(super) fn exposed(&self) -> Option<(&Arc<Mapping>, KeyedAddress)> {
        self.exposed.as_ref().map(|exposed| (&exposed.memory, exposed.remote_at(0)))
    }

    /// Fails it, and tells the peer.
    pub(crate) fn disconnect(&mut self, reason: CloseReason) {
        self.qp.fail(reason);
        let id = self.qp.id().clone();
        self.run(Box::new(move || id.disconnect()));
    }

    fn run(&self, errand: Errand) {
        match &self.on_control_thread {
            Some(run) => run(errand),
            None => errand(),
        }
    }

    #[inline]
    fn locate(&self, bytes: &Range<usize>) -> KeyedAddress {
        assert!(bytes.start <= bytes.end && bytes.end <= self.private.memory.size());
        self.private.local_at(bytes.start)
    }

    /// `receive` must have arrived since it was last posted.
    #[inline]
    pub(crate) fn post_receive(&mut self, receive: usize) {
        let len = self.receive_len;
        let mut entry = self.locate(&(receive * len..(receive + 1) * len)).entry(len);
        let mut request = sys::ibv_recv_wr {
            wr_id: self.qp.receive_id(receive),
            next: std::ptr::null_mut(),
            sg_list: &raw mut entry,
            num_sge: (len > 0).into(),
        };
        // SAFETY: the buffer is ours: see the invariant.
        unsafe { self.qp.post_receives(&raw mut request) };
    }

    /// Sends private bytes into the peer's next receive.
    pub(crate) fn send(&mut self, bytes: Range<usize>) {
        self.post(Verb::Send, bytes, true);
    }

    /// Writes private bytes to the peer, whose next receive gets `word`.
    #[inline]
    pub(super) fn write(&mut self, bytes: Range<usize>, to: KeyedAddress, word: u32, signal: bool) {
        self.post(Verb::WriteWithWord(to, word), bytes, signal);
    }

    /// Needs a free slot.
    pub(super) fn probe(&mut self) {
        self.qp.probe(self.private.local_at(0));
        self.last_probe = self.qp.latest();
    }

    #[inline(always)]
    fn post(&mut self, verb: Verb, bytes: Range<usize>, signal: bool) {
        if self.qp.failure().is_none() {
            // SAFETY: the bytes are ours: see the invariant.
            unsafe { self.qp.post(verb, self.locate(&bytes), bytes.len(), signal) };
        }
    }

    /// Empties the completion queue, and says whether anything has changed. Once the queue pair has
    /// a failure, this has given all that arrived before. It needs a slot kept free for its heartbeat.
    #[inline]
    pub(crate) fn poll(&mut self, mut arrived: impl FnMut(&mut Self, Arrival)) -> bool {
        let mut has_changed = false;
        // The CM's word can overtake the last completions, so it is taken first.
        if self.news.is_unread.load(Ordering::Relaxed)
            && self.news.is_unread.swap(false, Ordering::Acquire)
        {
            if let Some(reason) = self.news.failure.get() {
                self.qp.fail(reason.clone());
                has_changed = true;
            } else if self.qp.has_completed(self.last_probe) && self.qp.free_slots() > 0 {
                self.probe();
            }
        }
        let mut batch = Entries::new();
        loop {
            let completions = self.queue.poll(&mut batch);
            for completion in completions.iter() {
                if let Some(receive) = self.qp.complete(completion) {
                    arrived(
                        self,
                        Arrival { receive, len: completion.len(), word: completion.word() },
                    );
                }
            }
            has_changed |= !completions.is_empty();
            if !completions.is_full() {
                if let Err(reason) = self.queue.check() {
                    has_changed |= self.qp.failure().is_none();
                    self.qp.fail(reason);
                }
                return has_changed;
            }
        }
    }

    /// To be followed by a poll. Says whether it took an event that another sleeper may have wanted.
    pub(crate) fn arm(&mut self) -> bool {
        let mut has_taken = false;
        while self.queue.take_event().unwrap_or(false) {
            has_taken = true;
        }
        self.queue.arm();
        has_taken
    }
}

impl Drop for Bare {
    fn drop(&mut self) {
        let destruction = self.qp.destruction();
        self.run(destruction);
    }
}

fn memory(len: usize) -> Result<Mapping> {
    let mut options = RegionOptions::new(len);
    (options.name, options.hugepages) = ("sidelane-raw", Policy::Off);
    Ok(Region::new(&options)?.into_mapping())
}

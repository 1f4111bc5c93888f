//! What one endpoint has on one card: a completion queue, the buffers that its connections share,
//! and its registered pool and windows.

use std::collections::HashMap;
use std::net::IpAddr;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, Mutex, Weak};

use rustix::event::epoll::EventFlags;
use sidelane_mempool::PoolMemory;
use smallvec::SmallVec;

use super::Link;
use super::buffers::{Buffer, Buffers};
use super::cm::CmId;
use super::completions::{CompletionQueue, Completions, Entries};
use super::device::{Domain, Registered};
use super::packet::{DEEP_BUFFER, DEEP_RECEIVES};
use super::queue_pair::QueuePair;
use super::request::KeyedAddress;
use crate::base::{Tally, Ticket, Watched, lock};
use crate::transport::Local;
use crate::{ConnId, Error, Result, Transport, Window};

/// A window's registration, shared by the connections that it is granted on, and emptied by a
/// revocation. Only the control thread takes its lock, or those of the lists of them.
type Registration = Mutex<Option<Registered<Window>>>;

/// The registrations of the windows that one connection was granted, by slot.
#[derive(Clone, Default)]
pub(super) struct Granted(Arc<Mutex<HashMap<u8, GrantedWindow>>>);

type GrantedWindow = (Arc<Registration>, Ticket);

pub(super) struct CardQueue {
    pub(super) queue: Watched<CompletionQueue>,
    pub(super) pool: Registered<PoolMemory>,
    pub(super) domain: Arc<Domain>,
    windows: Mutex<Vec<Weak<Registration>>>,
    shared: Option<Arc<Buffers>>,
    /// The deep windows that each peer's host has.
    hosts: Mutex<HashMap<Option<IpAddr>, Weak<Tally>>>,
    pub(super) connections: Tally,
    pub(super) capacity: usize,
    unreserved: AtomicUsize,
    /// Entries of destroyed queue pairs, whose completions may still be in the queue.
    retiring: AtomicUsize,
    /// The ids that have accepted and wait for the handshake's last packet, by their queue pair.
    accepting: Mutex<HashMap<u64, Weak<CmId>>>,
    local: Arc<Local>,
}

/// Lists an id as accepting, until this drops.
pub(super) struct Accepting(Arc<CardQueue>, u64);

impl Drop for Accepting {
    fn drop(&mut self) {
        lock(&self.0.accepting).remove(&self.1);
    }
}

/// One queue pair's entries in the completion queue, which therefore cannot overrun even if
/// everything fails at once.
pub(super) struct Reservation(Arc<CardQueue>, usize);

impl Drop for Reservation {
    fn drop(&mut self) {
        self.0.retiring.fetch_add(self.1, Ordering::Release);
    }
}

/// Shared buffers for one connection to receive in.
pub(super) struct DeepWindow {
    pub(super) buffers: SmallVec<[Buffer; DEEP_RECEIVES]>,
    pub(super) counted: Counted,
}

/// Entries in the completion queue, and a place in a count of connections or of deep windows.
pub(super) type Counted = (Reservation, Ticket);

/// Why a connection would have a deep window.
#[derive(Clone, Copy)]
pub(super) enum Demand {
    /// It is new.
    Expected,
    /// Its peer has asked.
    Shown,
}

impl Demand {
    /// Whether `shared` can spare a deep window for a host that already has `held` of them. A frozen peer
    /// never returns one, so some buffers stay free: a quarter for sending, plus one window for a host that
    /// has none, and at least half unless the peer has asked.
    fn is_met_by(self, shared: &Buffers, held: usize) -> bool {
        let always_kept = shared.count() / 4 + if held > 0 { DEEP_RECEIVES } else { 0 };
        let kept = match self {
            Self::Expected => always_kept.max(shared.count() / 2),
            Self::Shown => always_kept,
        };
        shared.free_count() >= kept + DEEP_RECEIVES
    }
}

/// Connections work without them, so a failure is only logged.
fn share_buffers(domain: &Arc<Domain>, local: &Local) -> Option<Arc<Buffers>> {
    let count =
        Some(local.settings.shared_buffer_bytes() / DEEP_BUFFER).filter(|count| *count > 0)?;
    Buffers::new((domain, local), "sidelane-shared", (count, DEEP_BUFFER), 0)
        .inspect_err(|error| tracing::warn!(%error, "RDMA connections will have no deep windows"))
        .ok()
}

impl CardQueue {
    pub(super) fn open(id: &CmId, local: &Arc<Local>) -> Result<Self> {
        let domain = Domain::open(id)?;
        let pool = Registered::pool(&domain, &local.pool, local.settings.remote_reads)?;
        let capacity = local.settings.completion_queue.min(domain.max_completions);
        let queue = Arc::new(CompletionQueue::new(&domain, capacity)?);
        let queue =
            Watched::new(&local.epoll, queue, Local::token(Transport::Rdma, 0), EventFlags::IN)
                .map_err(|cause| Error::os("watch a completion channel", cause))?;
        Ok(Self {
            queue,
            pool,
            shared: share_buffers(&domain, local),
            domain,
            windows: Mutex::default(),
            hosts: Mutex::default(),
            connections: Tally::default(),
            capacity,
            unreserved: capacity.into(),
            retiring: 0.into(),
            accepting: Mutex::default(),
            local: local.clone(),
        })
    }

    pub(super) fn serves(&self, id: &CmId) -> bool {
        id.context().is_ok_and(|context| context == self.domain.context)
            && self.queue.check().is_ok()
    }

    /// Whether no connection has a queue pair on it.
    pub(super) fn is_unused(&self) -> bool {
        self.unreserved.load(Ordering::Relaxed) + self.retiring.load(Ordering::Relaxed)
            == self.capacity
    }

    /// Has the worker stop polling it. The control thread lets go last, since that makes system calls.
    pub(super) fn retire(self: Arc<Self>) {
        self.local.clone().on_worker::<Link>(ConnId::NONE, move |pollers, _| {
            pollers.verbs.cards.retain(|(card, _)| !Arc::ptr_eq(card, &self));
            self.local.clone().courier.run(Box::new(move || drop(self)));
        });
    }

    pub(super) fn list_as_accepting(self: &Arc<Self>, qp: &QueuePair) -> Accepting {
        lock(&self.accepting).insert(qp.owner(), Arc::downgrade(qp.id()));
        Accepting(self.clone(), qp.owner())
    }

    /// A client that sends has finished its handshake, so the CM need not wait for the last packet
    /// of that, which may be lost.
    pub(super) fn on_early_arrival(self: Arc<Self>, owner: u64) {
        self.local.clone().courier.run(Box::new(move || {
            let id = lock(&self.accepting).get(&owner).and_then(Weak::upgrade);
            id.inspect(|id| id.notify_established());
        }));
    }

    pub(super) fn reserve(self: &Arc<Self>, entries: usize) -> Result<Reservation> {
        let take = |free: usize| free.checked_sub(entries);
        let remedy = "the completion queue has room for no more connections: raise \
                      rdma.completion_queue, or lower connection.credits or connection.operations";
        let reserved = self.unreserved.fetch_update(Ordering::Relaxed, Ordering::Relaxed, take);
        reserved.map_err(|_| Error::Limit { limit: self.connections.count(), remedy })?;
        Ok(Reservation(self.clone(), entries))
    }

    /// A shared buffer to send from, if one is free.
    pub(super) fn send_buffer(&self, user: u64) -> Option<Buffer> {
        self.shared.as_ref()?.take(user)
    }

    /// The count of deep windows that all connections to the host of the id's peer share.
    pub(super) fn windows_of_host(&self, id: &CmId) -> Arc<Tally> {
        let mut hosts = lock(&self.hosts);
        if hosts.len() > 2 * self.connections.count() {
            hosts.retain(|_, windows| windows.strong_count() > 0);
        }
        let entry = hosts.entry(id.peer_address().map(|address| address.ip())).or_default();
        let windows = entry.upgrade().unwrap_or_default();
        *entry = Arc::downgrade(&windows);
        windows
    }

    /// Whether any peer that asked for a deep window would get one.
    pub(super) fn has_deep_window(&self) -> bool {
        self.shared.as_ref().is_some_and(|shared| Demand::Shown.is_met_by(shared, 1))
    }

    pub(super) fn deep_window(
        self: &Arc<Self>,
        demand: Demand,
        host: &Tally,
        user: u64,
    ) -> Option<DeepWindow> {
        let shared =
            self.shared.as_ref().filter(|shared| demand.is_met_by(shared, host.count()))?;
        let counted = (self.reserve(DEEP_RECEIVES).ok()?, host.ticket());
        let buffers = (0..DEEP_RECEIVES).map(|_| shared.take(user)).collect::<Option<_>>()?;
        Some(DeepWindow { buffers, counted })
    }

    /// Whether destroyed queue pairs have entries that only a [`poll`](Self::poll) frees.
    #[inline(always)]
    pub(super) fn has_retiring(&self) -> bool {
        self.retiring.load(Ordering::Relaxed) > 0
    }

    /// Takes the waiting completions, up to a batch. One that is not full has all that those queue
    /// pairs left behind.
    #[inline(always)]
    pub(super) fn poll<'a>(&self, batch: &'a mut Entries) -> Completions<'a> {
        let retiring = self.retiring.load(Ordering::Acquire);
        let completions = self.queue.poll(batch);
        if retiring > 0 && !completions.is_full() {
            self.retiring.fetch_sub(retiring, Ordering::Relaxed);
            self.unreserved.fetch_add(retiring, Ordering::Relaxed);
        }
        completions
    }

    fn registration_of(&self, window: &Window) -> Option<Arc<Registration>> {
        let mut windows = lock(&self.windows);
        windows.retain(|registration| registration.strong_count() > 0);
        let mut live = windows.iter().filter_map(Weak::upgrade);
        live.find(|registration| {
            lock(registration).as_ref().is_some_and(|found| found.memory == *window)
        })
    }

    /// Opens a window to a connection's peer, and gives the peer's name for it.
    pub(super) fn register(
        &self,
        window: &Window,
        granted: &Granted,
        slot: u8,
    ) -> Result<KeyedAddress> {
        self.domain.atomics.map_or(Ok(()), |source| window.claim_atomics(source))?;
        let registration = match self.registration_of(window) {
            Some(known) => known,
            None => {
                let fresh = Arc::new(Mutex::new(Some(Registered::window(&self.domain, window)?)));
                lock(&self.windows).push(Arc::downgrade(&fresh));
                fresh
            }
        };
        let start = lock(&registration).as_ref().expect("it was found or made").remote_at(0);
        lock(&granted.0).insert(slot, (registration, window.count_card_grant()));
        Ok(start)
    }

    /// When this returns, the card lets none of the endpoint's peers at the window.
    pub(super) fn deregister(&self, window: &Window) {
        self.registration_of(window).inspect(|registration| *lock(registration) = None);
    }
}

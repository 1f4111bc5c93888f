//! Where an endpoint's meters are found. The control thread keeps it, and its worker never locks it.

use std::collections::{BTreeMap, VecDeque};
use std::sync::{Arc, Mutex, MutexGuard};
use std::time::Instant;

use sidelane_mempool::Usage;
use sidelane_polling::cycles;
use sidelane_polling::fork::Origin;

use super::meters::{ConnMeters, WorkerMeters};
use super::topics::TopicList;
use super::{Close, Connection, Holder, Traffic, Worker};
use crate::base::lock;
use crate::memory::{Account, Holding, Holdings, Totals};
use crate::{Certificate, CloseReason, ConnId, Fallback, Peer, Transport};

const RECENT_CLOSES: usize = 16;

/// Reads a link's queues from another thread, which works while its worker is stuck.
pub(crate) trait QueueProbe: Send + Sync {
    /// The frames that wait for the peer, and the bytes of room behind them.
    fn outgoing(&self) -> (u64, u64);

    /// The frames that wait for this side.
    fn incoming(&self) -> u64;
}

pub(crate) struct Board {
    pub(crate) name: String,
    pub(crate) meters: Arc<WorkerMeters>,
    pub(crate) topics: TopicList,
    pub(crate) origin: Origin,
    pool: (usize, Usage),
    totals: Arc<Totals>,
    /// The same moment on both clocks, from which the counter's rate follows.
    born: (Instant, u64),
    ledger: Mutex<Ledger>,
}

#[derive(Clone, Default)]
struct Ledger {
    open: BTreeMap<ConnId, Arc<Entry>>,
    /// Connections that may hold part of the pool, though they have yet to open or have closed.
    other_holders: BTreeMap<ConnId, Identity>,
    /// With this many of those, the ones that hold nothing are forgotten.
    most_holders: usize,
    /// That of the connections that have closed.
    past: Traffic,
    closes: BTreeMap<&'static str, u64>,
    fallbacks: BTreeMap<String, BTreeMap<String, u64>>,
    /// Newest first.
    recent: VecDeque<(Instant, Close)>,
    has_stopped: bool,
}

#[derive(Clone)]
struct Identity {
    peer: Option<String>,
    pid: Option<u32>,
    holdings: Arc<Holdings>,
}

struct Entry {
    identity: Identity,
    transport: Transport,
    fallbacks: Vec<Fallback>,
    meters: Arc<ConnMeters>,
    probe: Option<Box<dyn QueueProbe>>,
    certificate: Option<Arc<Certificate>>,
}

fn nanos(since: Instant) -> u64 {
    since.elapsed().as_nanos() as u64
}

impl Board {
    pub(crate) fn new(name: String, account: &Account) -> Self {
        let pool = &account.pool;
        let (pool, born) = ((pool.size(), pool.usage().clone()), (Instant::now(), cycles()));
        Self {
            name,
            meters: Arc::default(),
            topics: TopicList::default(),
            origin: Origin::here(),
            pool,
            totals: account.totals.clone(),
            born,
            ledger: Mutex::default(),
        }
    }

    fn ledger(&self) -> MutexGuard<'_, Ledger> {
        lock(&self.ledger)
    }

    pub(crate) fn open(
        &self,
        conn: ConnId,
        peer: &Peer,
        meters: Arc<ConnMeters>,
        holdings: Arc<Holdings>,
        probe: Option<Box<dyn QueueProbe>>,
    ) {
        let pid = peer.credentials.as_ref().and_then(|credentials| credentials.pid);
        let identity = Identity { peer: Some(peer.address.to_string()), pid, holdings };
        let (transport, fallbacks) = (peer.transport, peer.fallbacks.clone());
        let certificate = peer.certificate.clone();
        let mut ledger = self.ledger();
        for Fallback { transport, cause, .. } in &fallbacks {
            let by_cause = ledger.fallbacks.entry(transport.to_string()).or_default();
            *by_cause.entry(cause.to_string()).or_default() += 1;
        }
        ledger.other_holders.remove(&conn);
        let entry = Entry { identity, transport, fallbacks, meters, probe, certificate };
        ledger.open.insert(conn, Arc::new(entry));
        drop(ledger);
        let (worker, address) = (&self.name, &peer.address);
        tracing::info!(worker, %conn, peer = %address, %transport, "connected");
        for fallback @ Fallback { transport: from, reason, .. } in &peer.fallbacks {
            match fallback.is_expected() {
                true => {
                    tracing::info!(worker, %conn, peer = %address, %from, to = %transport, reason, "fell back")
                }
                false => {
                    tracing::warn!(worker, %conn, peer = %address, %from, to = %transport, reason, "fell back")
                }
            }
        }
    }

    /// A connection holds part of the pool before it is open.
    pub(crate) fn note_holder(&self, conn: ConnId, holdings: Arc<Holdings>) {
        let mut ledger = self.ledger();
        if !ledger.open.contains_key(&conn) {
            ledger.add_holder(conn, Identity { peer: None, pid: None, holdings });
        }
    }

    pub(crate) fn close(&self, conn: ConnId, reason: &CloseReason) {
        let mut ledger = self.ledger();
        let entry = ledger.open.remove(&conn);
        entry.iter().for_each(|entry| ledger.past.add(&entry.meters.traffic()));
        entry.iter().for_each(|entry| ledger.add_holder(conn, entry.identity.clone()));
        *ledger.closes.entry(reason.label()).or_default() += 1;
        let close = Close {
            id: conn.serial(),
            peer: entry.and_then(|entry| entry.identity.peer.clone()),
            reason: reason.label().to_owned(),
            detail: reason.to_string(),
            ago_ns: 0,
        };
        ledger.recent.truncate(RECENT_CLOSES - 1);
        ledger.recent.push_front((Instant::now(), close));
        drop(ledger);
        match reason.is_graceful() {
            true => tracing::info!(worker = self.name, %conn, %reason, "closed"),
            false => tracing::warn!(worker = self.name, %conn, %reason, "closed"),
        }
    }

    /// The endpoint is gone. Its totals stay.
    pub(crate) fn retire(&self) {
        let mut ledger = self.ledger();
        for entry in std::mem::take(&mut ledger.open).into_values() {
            ledger.past.add(&entry.meters.traffic());
        }
        ledger.other_holders.clear();
        ledger.has_stopped = true;
        self.topics.clear();
    }

    pub(super) fn read(&self) -> Worker {
        // A copy, so that the control thread is not kept waiting while the rings are looked at.
        let Ledger {
            open,
            other_holders,
            past: mut traffic,
            closes,
            fallbacks,
            recent,
            has_stopped,
            ..
        } = self.ledger().clone();
        let turn_began = Some(self.meters.turn_began.get()).filter(|at| *at != 0 && !has_stopped);
        let (uptime_ns, now) = (nanos(self.born.0), cycles());
        let rate = uptime_ns as f64 / now.saturating_sub(self.born.1).max(1) as f64;
        let in_ns = |cycles: u64| (cycles as f64 * rate) as u64;
        let since = |at: u64| in_ns(now.saturating_sub(at));

        let read = |(conn, entry): (&ConnId, &Arc<Entry>)| entry.read(*conn, since);
        let connections: Vec<_> = open.iter().map(read).collect();
        connections.iter().for_each(|connection| traffic.add(&connection.traffic));
        let (busy_ns, current_turn_ns) = (in_ns(self.meters.busy.get()), turn_began.map(since));
        let longest_turn_ns = in_ns(self.meters.longest_turn.get());
        let open_holders = open.iter().filter_map(|(conn, entry)| entry.identity.read(*conn, true));
        let others =
            other_holders.iter().filter_map(|(conn, identity)| identity.read(*conn, false));
        let mut holders: Vec<_> = open_holders.chain(others).collect();
        holders.sort_by_key(|holder| std::cmp::Reverse(holder.bytes()));
        let pool_used_bytes = self.pool.1.bytes() as u64;
        Worker {
            name: self.name.clone(),
            uptime_ns,
            busy_ns,
            busy_share: (busy_ns as f64 / uptime_ns.max(1) as f64).min(1.0),
            longest_turn_ns: longest_turn_ns.max(current_turn_ns.unwrap_or(0)),
            current_turn_ns,
            sleeps: self.meters.sleeps.get(),
            pool_bytes: self.pool.0 as u64,
            pool_used_bytes,
            pool_connection_bytes: pool_used_bytes.min(self.totals.bytes() as u64),
            holders,
            pool_refusals: self.meters.pool_refusals.get(),
            traffic,
            calls: self.meters.calls.read(),
            closes: closes.into_iter().map(|(reason, count)| (reason.to_owned(), count)).collect(),
            fallbacks,
            recent_closes: recent
                .into_iter()
                .map(|(at, close)| Close { ago_ns: nanos(at), ..close })
                .collect(),
            connections,
            topics: self.topics.read(),
            updates_missed: self.meters.updates_missed.get(),
        }
    }
}

impl Ledger {
    fn add_holder(&mut self, conn: ConnId, identity: Identity) {
        if self.other_holders.len() >= self.most_holders {
            self.other_holders.retain(|_, holder| holder.holdings.total() > 0);
            self.most_holders = 2 * self.other_holders.len();
        }
        self.other_holders.insert(conn, identity);
    }
}

impl Identity {
    fn read(&self, conn: ConnId, is_open: bool) -> Option<Holder> {
        let bytes = |holding| self.holdings.bytes(holding) as u64;
        let holder = Holder {
            id: conn.serial(),
            peer: self.peer.clone(),
            pid: self.pid,
            is_open,
            lent_bytes: bytes(Holding::Lent),
            queued_bytes: bytes(Holding::Queued),
            backlog_bytes: bytes(Holding::HeldBacklog) + bytes(Holding::Backlog),
            kept_bytes: bytes(Holding::Copied) + bytes(Holding::Fetched),
        };
        (holder.bytes() > 0).then_some(holder)
    }
}

impl Entry {
    fn read(&self, conn: ConnId, since: impl Fn(u64) -> u64) -> Connection {
        let meters = &self.meters;
        let ((send_queue, credits), receive_queue) = match &self.probe {
            Some(probe) => (probe.outgoing(), probe.incoming()),
            None => ((meters.packets_out.get(), meters.credits.get()), meters.packets_in.get()),
        };
        let progress_at = Some(meters.progress_at.get()).filter(|at| *at != 0);
        Connection {
            id: conn.serial(),
            peer: self.identity.peer.clone().unwrap_or_default(),
            pid: self.identity.pid,
            transport: self.transport.to_string(),
            fallbacks: self
                .fallbacks
                .iter()
                .map(|it| (it.transport.to_string(), it.reason.clone()))
                .collect(),
            certificate: self.certificate.as_ref().map(ToString::to_string),
            traffic: meters.traffic(),
            send_queue: send_queue + meters.queued.get(),
            receive_queue,
            credits,
            lent_bytes: meters.lent_bytes.get(),
            kept_bytes: self.identity.holdings.kept_message_bytes() as u64,
            open_calls: meters.open_calls.get(),
            since_progress_ns: progress_at.map_or(0, since),
        }
    }
}

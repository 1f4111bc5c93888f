//! The endpoint: the public face of connections and of the layers on them, on one thread.

mod calls;
mod connecting;
mod messages;
mod one_sided;
mod poll;
mod relay;
mod streaming;
mod topics;
mod windows;

use std::cell::Cell;
use std::marker::PhantomData;
use std::mem;
use std::sync::Arc;
use std::task::Waker;
use std::time::Duration;

use poll::Wakeup;
use sidelane_polling::Doorbell;
use windows::Revocation;

use crate::calls::Calls;
use crate::config::Settings;
use crate::connection::Connections;
use crate::control::{Control, EndpointRef};
use crate::memory::Account;
use crate::stats::Stats;
use crate::topics::Topics;
use crate::transport::Pollers;
use crate::{Backing, Buf, Clock, Config, ConnId, Error, Peer, Result};

/// A pool and its connections, over any mix of transports.
///
/// Nothing happens between calls: [`poll`](Self::poll) it in a loop, and [`wait`](Self::wait)
/// when there is nothing to do. It can move between threads but not be shared; other threads get
/// its attention through a [`waker`](Self::waker).
///
/// In a forked child, all that it is asked fails with [`Error::Inherited`], and dropping it does
/// nothing to the parent's connections.
///
/// Dropping it closes its connections gracefully, which blocks, for at most `timeouts.close`, only
/// while something that was sent cannot yet reach its peer without this side.
#[derive(derive_more::Debug)]
#[debug("Endpoint({} connections, {:?})", self.connections().count(), connections.account.pool)]
pub struct Endpoint {
    pub(crate) connections: Connections,
    pub(crate) calls: Calls,
    pub(crate) topics: Topics,
    revocations: Vec<Revocation>,
    pollers: Pollers,
    doorbell: Arc<Doorbell>,
    wakeup: Arc<Wakeup>,
    is_polling: bool,
    /// The epoll set may have events that no poll has collected.
    has_wakeups: bool,
    last_tick: u64,
    pub(crate) control: Arc<Control>,
    not_sync: PhantomData<Cell<()>>,
}

impl Endpoint {
    /// Obtains the pool and faults it in, on the calling thread's NUMA node. Of the `[workers]`
    /// settings only `idle` matters to it: see [`prepare_sleep`](Self::prepare_sleep). With `pinning`
    /// off, the control thread keeps the affinity that it inherits.
    ///
    /// # Errors
    ///
    /// When the host lacks something that the configuration requires.
    pub fn new(config: &Config) -> Result<Self> {
        let doorbell = Doorbell::new().map_err(|cause| Error::os("create an eventfd", cause))?;
        Self::assemble(config.settings.clone(), None, doorbell, Control::shared()?, Clock::system())
    }

    /// Calls' deadlines go by `clock`.
    pub(crate) fn assemble(
        settings: Arc<Settings>,
        name: Option<&str>,
        doorbell: Arc<Doorbell>,
        control: Arc<Control>,
        clock: Clock,
    ) -> Result<Self> {
        let account = Account::new(&settings, &doorbell)?;
        let shared =
            EndpointRef::new(settings, &account, doorbell.clone(), name, control.commands.clone())?;
        let calls = Calls::new(clock, &shared.local, shared.board.meters.clone())?;
        let attached = shared.clone();
        shared.command(|controller| controller.attach(attached));
        Ok(Self {
            calls,
            topics: Topics::default(),
            revocations: Vec::new(),
            pollers: Pollers::new(&shared.local),
            connections: Connections::new(account, shared),
            wakeup: Arc::new(Wakeup { is_pending: false.into(), doorbell: doorbell.clone() }),
            doorbell,
            is_polling: false,
            has_wakeups: false,
            last_tick: 0,
            control,
            not_sync: PhantomData,
        })
    }

    /// A buffer from the pool, holding whatever was last written there.
    ///
    /// # Errors
    ///
    /// [`Error::PoolEmpty`] if there is no room now, and [`Error::TooLarge`] if there never will be.
    #[inline]
    pub fn alloc(&mut self, len: usize) -> Result<Buf> {
        let Self { connections, topics, .. } = self;
        connections.check_origin()?;
        connections.account.check_len(len)?;
        topics.alloc(connections, len).ok_or_else(|| connections.refuse_alloc())
    }

    /// The bytes of the pool that are in no buffer.
    pub fn pool_free(&mut self) -> usize {
        self.connections.check_origin().map_or(0, |()| self.connections.account.pool.free_bytes())
    }

    /// The pages and the NUMA node that the pool really got.
    pub fn backing(&self) -> Backing {
        self.connections.account.pool.backing()
    }

    /// The other side of a connection, from its `Connected` event through its `Closed` event.
    pub fn peer(&self, conn: ConnId) -> Option<&Peer> {
        self.connections
            .slots
            .get(conn.index())
            .filter(|found| found.id == conn)?
            .details
            .peer
            .as_ref()
    }

    /// The connections that have not had their `Closed` event.
    pub fn connections(&self) -> impl Iterator<Item = ConnId> {
        self.connections.slots.iter().filter(|conn| conn.is_live()).map(|conn| conn.id)
    }

    /// Ends a [`wait`](Self::wait), or the next one, from any thread.
    pub fn waker(&self) -> Waker {
        self.wakeup.clone().into()
    }

    /// The means for any thread to read this endpoint's counters.
    pub fn stats(&self) -> Stats {
        Stats::of([&self.shared().board])
    }

    pub(crate) fn shared(&self) -> &Arc<EndpointRef> {
        &self.connections.endpoint
    }
}

impl Drop for Endpoint {
    fn drop(&mut self) {
        // The links are a parent process's, or a handler has taken the endpoint from under its own
        // poll and may still hold a message.
        if self.connections.origin.is_inherited() || self.is_polling {
            let fresh = Pollers::new(&self.shared().local);
            let pollers = mem::replace(&mut self.pollers, fresh);
            return mem::forget((
                mem::take(&mut self.connections.slots),
                pollers,
                self.control.clone(),
            ));
        }
        // After a panic, peers must not be told that all went well. In a simulation they cannot
        // run meanwhile.
        if !std::thread::panicking() && !self.control.commands.realm.is_simulated() {
            self.connections.close_all();
            while self.connections.owes_any_peer() {
                let work = self.poll(|_, _| {});
                if work == 0
                    && !self
                        .connections
                        .slots
                        .iter()
                        .flat_map(|conn| &conn.link)
                        .any(|link| link.has_unreported_work())
                {
                    std::thread::sleep(Duration::from_micros(100));
                }
            }
            self.flush();
        }
        let (links, endpoint) = (self.connections.take_links(), self.shared().clone());
        let _ = self.control.commands.ask(|controller| controller.detach(endpoint, links));
    }
}

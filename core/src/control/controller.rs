//! The control thread's loop.

use std::collections::{BTreeMap, BTreeSet};
use std::os::fd::OwnedFd;
use std::sync::atomic::Ordering;
use std::sync::{Arc, mpsc};
use std::time::{Duration, Instant};

use super::listen::BoundTarget;
use super::lockstep::Turn;
use super::messages::Command;
use super::pins::PinnedWorkers;
use super::session::Session;
use super::{Commands, EndpointRef, Notice, TICK};
use crate::base::{WAIT_BATCH, wait};
use crate::stats::StatServer;
use crate::transport::{self, AnyLink, Setup};
use crate::{Error, Policy, Result, Transport, Window};

/// Other tokens are the serial numbers of sessions and bound targets.
pub(super) const DOORBELL: u64 = 0;
const SETUP_EVENTS: u64 = u64::MAX;
const STAT_CLIENTS: u64 = u64::MAX - 1;
/// Commands, or one set-up's events, in one round, so that neither starves the rest.
const BATCH: usize = 64;

pub(super) struct Setups(Vec<(Transport, Box<dyn Setup>)>);

impl Setups {
    pub(super) fn get(&mut self, wanted: Transport) -> Result<&mut dyn Setup> {
        let found = self.0.iter_mut().find(|(transport, _)| *transport == wanted);
        let why = || transport::not_built(wanted).expect("any other has a set-up").to_owned();
        Ok(&mut *found.ok_or_else(|| Error::Invalid(why()))?.1)
    }
}

pub(crate) struct Controller {
    epoll: Arc<OwnedFd>,
    pub(super) commands: Arc<Commands>,
    pub(super) sessions: BTreeMap<u64, Session>,
    pub(super) deadlines: BTreeSet<(Instant, u64)>,
    pub(super) bound: BTreeMap<u64, BoundTarget>,
    pub(super) setups: Setups,
    pub(super) endpoints: Vec<Arc<EndpointRef>>,
    next_tick: Option<Instant>,
    /// Each with when it is due.
    postponed: Vec<(Instant, Command)>,
    pub(super) pinned: PinnedWorkers,
    stat_server: Option<StatServer>,
    pub(super) is_stopping: bool,
}

impl Controller {
    pub(super) fn new(epoll: Arc<OwnedFd>, commands: Arc<Commands>) -> Self {
        Self {
            commands,
            sessions: BTreeMap::new(),
            deadlines: BTreeSet::new(),
            bound: BTreeMap::new(),
            setups: Setups(transport::setups(&epoll, SETUP_EVENTS)),
            endpoints: Vec::new(),
            next_tick: None,
            postponed: Vec::new(),
            pinned: PinnedWorkers::default(),
            stat_server: None,
            is_stopping: false,
            epoll,
        }
    }

    pub(super) fn run(mut self) {
        let mut timeout = Some(Duration::ZERO);
        while !self.is_stopping {
            let obeyed = self.round(timeout).1;
            timeout = self.keep_time();
            if obeyed == BATCH || !self.commands.doorbell.prepare_sleep() {
                timeout = Some(Duration::ZERO);
            }
        }
    }

    /// For a simulation: in each turn, works until there is nothing left to do at this time.
    pub(super) fn run_in_turns(mut self, turns: mpsc::Receiver<Turn>) {
        for turn in turns {
            let until_due = loop {
                let was_quiet = self.round(Some(Duration::ZERO)) == (0, 0);
                if self.is_stopping {
                    return;
                }
                let until_due = self.keep_time();
                if was_quiet && until_due != Some(Duration::ZERO) {
                    break until_due;
                }
            };
            let _ = turn.send(until_due.map(|left| self.now() + left));
        }
    }

    /// Counts the descriptors that were ready, and the commands that it obeyed.
    fn round(&mut self, timeout: Option<Duration>) -> (usize, usize) {
        let (commands, mut tokens) = (self.commands.clone(), [0; WAIT_BATCH]);
        let ready = wait(&self.epoll, timeout, &mut tokens).len();
        commands.doorbell.answer();
        // A listener's timer goes by real time, and must not change a simulation's order.
        tokens[..ready].sort_unstable();
        tokens[..ready].iter().for_each(|token| self.on_ready(*token));
        let mut obeyed = 0;
        while obeyed < BATCH
            && !self.is_stopping
            && let Some(command) = commands.take()
        {
            command(self);
            obeyed += 1;
        }
        (ready, obeyed)
    }

    pub(super) fn now(&self) -> Instant {
        self.commands.realm.clock.now()
    }

    fn on_ready(&mut self, token: u64) {
        match (token, &self.stat_server) {
            (SETUP_EVENTS, _) => (0..self.setups.0.len()).for_each(|at| self.take_events(at)),
            (STAT_CLIENTS, Some(server)) => {
                let shown =
                    self.endpoints.iter().filter(|endpoint| endpoint.local.settings.serves_stats);
                server.answer(shown.map(|endpoint| endpoint.board.clone()).collect());
            }
            _ if self.bound.contains_key(&token) => self.take_client(token),
            _ => self.advance(token),
        }
    }

    fn take_events(&mut self, setup: usize) {
        for _ in 0..BATCH {
            let Some(token) = self.setups.0[setup].1.next_ready() else { break };
            self.on_ready(token);
        }
    }

    /// Closes the window to transports, and to connections that are still being made.
    pub(crate) fn withdraw(&mut self, endpoint: &EndpointRef, window: Window) {
        self.withdraw_from_hellos(endpoint.local.id, &window);
        self.setups.0.iter_mut().for_each(|(_, setup)| setup.withdraw(&endpoint.local, &window));
        endpoint.notify(Notice::Withdrawn(window));
    }

    pub(crate) fn attach(&mut self, endpoint: Arc<EndpointRef>) {
        let settings = &endpoint.local.settings;
        if !self.commands.realm.is_simulated() {
            // A new endpoint may come with a newly pinned worker.
            if settings.pinning != Policy::Off || sidelane_polling::has_pinned_threads() {
                sidelane_polling::avoid_pinned_cores();
            }
            if settings.serves_stats && self.stat_server.is_none() {
                let warn = |cause: &_| tracing::warn!(%cause, "`sidelane stat` cannot be served");
                self.stat_server =
                    StatServer::open(&self.epoll, STAT_CLIENTS).inspect_err(warn).ok();
            }
        }
        self.endpoints.push(endpoint);
    }

    /// Ends all that the endpoint has. Its links come along, to be torn down here.
    pub(crate) fn detach(&mut self, endpoint: Arc<EndpointRef>, links: Vec<AnyLink>) {
        let id = endpoint.local.id;
        self.stop_listening(id);
        self.sessions_of(id).into_iter().for_each(|serial| drop(self.remove(serial)));
        drop(links);
        endpoint.board.retire();
        while endpoint.queues.notices.pop().is_some() {}
        self.setups.0.iter_mut().for_each(|(_, setup)| setup.detach(&endpoint.local));
        self.endpoints.retain(|other| other.local.id != id);
    }

    pub(crate) fn run_after(
        &mut self,
        delay: Duration,
        command: impl FnOnce(&mut Self) + Send + 'static,
    ) {
        self.postponed.push((self.now() + delay, Box::new(command)));
    }

    /// Acts on what is due, and says how long it is until the next thing.
    fn keep_time(&mut self) -> Option<Duration> {
        let now = self.now();
        while let Some(&(deadline, serial)) = self.deadlines.first()
            && deadline <= now
        {
            self.deadlines.pop_first();
            self.on_deadline(serial);
        }
        while let Some(at) = self.postponed.iter().position(|(due, _)| *due <= now) {
            self.postponed.swap_remove(at).1(self);
        }
        let wants_ticks =
            |endpoint: &&Arc<EndpointRef>| endpoint.wants_ticks.load(Ordering::Relaxed);
        let mut ticking = self.endpoints.iter().filter(wants_ticks).peekable();
        if ticking.peek().is_none() {
            self.next_tick = None;
        } else if *self.next_tick.get_or_insert(now + TICK) <= now {
            self.next_tick = Some(now + TICK);
            for endpoint in ticking {
                endpoint.stamp_time();
                endpoint.queues.doorbell.ring();
            }
        }
        let deadline = self.deadlines.first().map(|(deadline, _)| *deadline);
        let postponed = self.postponed.iter().map(|(due, _)| *due).min();
        let next = [deadline, postponed, self.next_tick, self.pinned.keep_time(now)]
            .into_iter()
            .flatten()
            .min();
        next.map(|next| next.saturating_duration_since(now))
    }
}

impl Drop for Controller {
    fn drop(&mut self) {
        self.commands.stop();
    }
}

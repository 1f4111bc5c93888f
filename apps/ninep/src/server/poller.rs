//! The polling thread: whose turn it is, and when to sleep or stop.

use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use rustix::event::Timespec;
use rustix::event::epoll::{self, CreateFlags, EventData, EventFlags};
use sidelane::polling::Doorbell;
use sidelane::{CloseReason, Endpoint, Error, Event, raw};

use super::callers::{Callers, LISTENER};
use super::peer::{Finished, Link, Peer, Service};
use super::roster::Roster;
use super::workers::Workers;
use super::{Doors, Notify, ServerOptions};
use crate::files::Export;
use crate::plain::{Plain, watch_edges};

/// As many as Linux's client has requests outstanding, by default.
const RECEIVES: usize = 32;
/// Epoll tokens that are no peer's serial number.
const WAKE_UP: u64 = 0;
const DOOR: u64 = u64::MAX;
/// A mount's request that crosses the disconnect would hang, so a stop waits for this much silence.
const QUIET: Duration = Duration::from_millis(200);
/// How long clients can delay a stop, once every request has been served.
const MOST_DELAY: Duration = Duration::from_secs(5);
/// How long a client may take no reply, since what waits behind that holds buffers of the pool.
const PATIENCE: Duration = Duration::from_secs(30);

pub(super) struct Poller {
    doors: Doors,
    callers: Callers,
    roster: Roster,
    service: Service,
    /// Rung by the workers, and for a stop.
    pub(super) doorbell: Arc<Doorbell>,
    epoll: OwnedFd,
}

impl Poller {
    pub(super) fn new(
        export: Export,
        mut doors: Doors,
        options: ServerOptions,
    ) -> io::Result<Self> {
        let (doorbell, epoll) = (Doorbell::new()?, epoll::create(CreateFlags::CLOEXEC)?);
        watch_edges(&epoll, &doorbell, WAKE_UP)?;
        let callers = Callers::new(std::mem::take(&mut doors.tcp), &epoll, &options)?;
        let (export, workers) = (Arc::new(export), Workers::new(doorbell.clone().into())?);
        let service = Service { export, workers, last_serial: 0, is_stopping: false };
        let roster = Roster { options, ..Roster::default() };
        let poller = Self { doors, callers, roster, service, doorbell, epoll };
        poller.endpoints().try_for_each(|endpoint| poller.watch(endpoint, WAKE_UP))?;
        poller.doors.plain.iter().try_for_each(|door| poller.watch(door, DOOR))?;
        Ok(poller)
    }

    pub(super) fn endpoints(&self) -> impl Iterator<Item = &Endpoint> {
        self.doors.endpoints.iter().map(|(_, endpoint)| endpoint)
    }

    fn watch(&self, source: impl AsFd, token: u64) -> io::Result<()> {
        Ok(epoll::add(&self.epoll, source, EventData::new_u64(token), EventFlags::IN)?)
    }

    pub(super) fn run(mut self, is_stopping: &AtomicBool, notify: &mut Notify<'_>) {
        while !is_stopping.load(Ordering::Acquire) {
            self.turn(None, notify);
        }
        self.service.is_stopping = true;
        self.doors.extended.drain(..).for_each(|listener| listener.close());
        self.doors.plain.clear();
        self.callers.close();
        while self.roster.peers.values().any(Peer::delays_stop) {
            self.turn(None, notify);
        }
        let (start, mut last_work) = (Instant::now(), Instant::now());
        while !self.roster.peers.is_empty() && start.elapsed() < MOST_DELAY {
            if self.turn(Some(QUIET / 4), notify)
                || self.roster.peers.values().any(Peer::is_owed_replies)
            {
                last_work = Instant::now();
            } else if last_work.elapsed() >= QUIET {
                break;
            }
        }
    }

    /// Sleeps if there is nothing to do, then does what there is. Says whether there was anything.
    fn turn(&mut self, timeout: Option<Duration>, notify: &mut Notify<'_>) -> bool {
        let patience = if self.service.is_stopping { MOST_DELAY } else { PATIENCE };
        let timeouts = [timeout, self.roster.check_blocked(patience), self.callers.time_left()];
        let timeout = timeouts.into_iter().flatten().min();
        let can_sleep = self.roster.due.is_empty()
            && self.doorbell.prepare_sleep()
            && self.doors.endpoints.iter_mut().all(|(_, endpoint)| endpoint.prepare_sleep());
        self.collect_wakeups(if can_sleep { timeout } else { Some(Duration::ZERO) }, notify);
        self.doorbell.answer();
        self.callers.tend(&self.epoll, &mut self.roster, &mut self.service, notify);
        for (lane, (_, endpoint)) in self.doors.endpoints.iter_mut().enumerate() {
            endpoint.poll(|endpoint, event| match event {
                Event::Request(request) => {
                    self.roster.on_request(lane, endpoint, request, &mut self.service, notify);
                }
                event => self.roster.on_event(event, &self.service),
            });
        }
        while let Some(finished) = self.service.workers.take_result() {
            self.on_finished(finished, notify);
        }
        let due = std::mem::take(&mut self.roster.due);
        self.close_failed(notify);
        for serial in &due {
            let Some(peer) = self.roster.peers.get_mut(serial) else { continue };
            match peer.tend(&mut self.doors.endpoints, &mut self.service) {
                Ok(false) => drop(self.roster.due.insert(*serial)),
                // It is closing, and an event will say why.
                Ok(true) | Err(Error::Closed) => {}
                Err(error) => self.roster.failed.push((*serial, error)),
            }
            self.roster.blocked.extend(peer.blocked_since.map(|_| *serial));
        }
        self.close_failed(notify);
        !due.is_empty()
    }

    fn collect_wakeups(&mut self, timeout: Option<Duration>, notify: &mut Notify<'_>) {
        let mut events = [std::mem::MaybeUninit::uninit(); 64];
        let timeout = timeout.and_then(|timeout| Timespec::try_from(timeout).ok());
        // It fails only when a signal interrupts it.
        let Ok((events, _)) = epoll::wait(&self.epoll, &mut events, timeout.as_ref()) else {
            return;
        };
        for event in events {
            match event.data.u64() {
                WAKE_UP => {}
                LISTENER => self.callers.on_call(),
                DOOR => self.admit_mounts(notify),
                serial => drop(self.roster.due.insert(serial)),
            }
        }
    }

    fn admit_mounts(&mut self, notify: &mut Notify<'_>) {
        for request in self.doors.plain.iter().filter_map(raw::Listener::take) {
            let (peer, msize) = (request.peer(), self.roster.options.msize);
            if let Some(why) = self.roster.refusal(Some(peer.ip())) {
                notify(format_args!("refused a mount from {peer}: {why}"));
                continue;
            }
            self.roster.arriving += 1;
            self.service.workers.run(move || {
                let accepted =
                    raw::Buffers::new(RECEIVES, msize).and_then(|buffers| request.accept(buffers));
                Some(Finished::Accepted(peer, accepted.into()))
            });
        }
    }

    fn on_finished(&mut self, finished: Finished, notify: &mut Notify<'_>) {
        match finished {
            Finished::Answered { peer, tag, reply, data } => {
                if let Some(found) = self.roster.peers.get_mut(&peer) {
                    found.finish(tag, reply, data);
                    self.roster.due.insert(peer);
                }
            }
            Finished::Accepted(peer, accepted) => {
                self.roster.arriving -= 1;
                let serial = self.service.next_serial();
                let link = accepted.map(|link| Plain::Rdma(link.into())).map_err(io::Error::from);
                match link.and_then(|link| link.watch(&self.epoll, serial).map(|()| link)) {
                    Ok(link) => self.roster.add_mount(serial, peer, link, notify),
                    Err(error) => notify(format_args!("refused a mount from {peer}: {error}")),
                }
            }
        }
    }

    fn close_failed(&mut self, notify: &mut Notify<'_>) {
        for (serial, error) in self.roster.failed.drain(..) {
            let Some(peer) = self.roster.peers.remove(&serial) else { continue };
            if let Link::Extended(link) = &peer.link {
                self.roster.serials.remove(&link.conn);
            }
            match (&error, &peer.link) {
                (Error::Disconnected(reason), _) if reason.is_graceful() => {}
                // Unmounting ends in a bare disconnect, so only the fids tell it from a failure.
                (Error::Disconnected(reason), Link::Plain(_))
                    if matches!(**reason, CloseReason::PeerLost(_)) && peer.has_unmounted() =>
                {
                    notify(format_args!("{} has ended", peer.name));
                }
                _ => notify(format_args!("closed {}: {error}", peer.name)),
            }
            peer.close(&mut self.doors.endpoints, &self.service);
        }
    }
}

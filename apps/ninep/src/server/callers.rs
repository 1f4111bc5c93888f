//! Callers over TCP, until each has sent its Tversion.
//!
//! Anyone can call, so until then a caller is no client, and counts against no limit of theirs. It is
//! one of a few that wait here for a short time, of which the oldest makes way for a new one.

use std::collections::BTreeMap;
use std::io::{self, ErrorKind};
use std::net::SocketAddr;
use std::os::fd::OwnedFd;
use std::time::{Duration, Instant};

use sidelane::stream::{Listener, Stream};

use super::options::descriptor_limit;
use super::peer::Service;
use super::roster::Roster;
use super::{Notify, Refusal, ServerOptions};
use crate::framed::Framed;
use crate::plain::{Plain, watch_edges};
use crate::wire::{MIN_MSIZE, NO_TAG, Request};

/// The epoll token of the listeners. A caller's is the serial number that it will have as a client.
pub(super) const LISTENER: u64 = u64::MAX - 1;
/// A client's Tversion follows its connection at once, so only strangers wait for long.
const MOST_WAITING: usize = 64;
/// Each takes three descriptors, so together they leave nine tenths of the limit to the clients.
const DESCRIPTORS_PER_PLACE: usize = 32;
/// Accepted from each listener in one turn, so that a flood leaves time for the clients.
const BATCH: usize = 8;
/// The pause after an accept has failed, as it does when descriptors have run out.
const RETRY_AFTER: Duration = Duration::from_millis(100);

struct Caller {
    link: Framed,
    address: SocketAddr,
    deadline: Instant,
}

impl Caller {
    fn refuse(mut self, why: Refusal, notify: &mut Notify<'_>) {
        notify(format_args!("refused a mount from {}: {why}", self.address));
        let _ = self.link.send(&why.reply().encode(NO_TAG));
    }
}

pub(super) struct Callers {
    listeners: Vec<Listener>,
    /// When to accept next, if callers may be queued in the kernel.
    accept_at: Option<Instant>,
    /// Whether the last accept failed, which is logged only once.
    is_failing: bool,
    /// By their serial numbers, so the oldest is first.
    waiting: BTreeMap<u64, Caller>,
    places: usize,
    patience: Duration,
}

impl Callers {
    pub(super) fn new(
        listeners: Vec<Listener>,
        epoll: &OwnedFd,
        options: &ServerOptions,
    ) -> io::Result<Self> {
        for listener in &listeners {
            listener.set_nonblocking(true);
            watch_edges(epoll, listener, LISTENER)?;
        }
        let patience = options.config.duration("timeouts.accept").expect("it has a default");
        Ok(Self {
            listeners,
            accept_at: None,
            is_failing: false,
            waiting: BTreeMap::new(),
            places: (descriptor_limit() / DESCRIPTORS_PER_PLACE).clamp(1, MOST_WAITING),
            patience,
        })
    }

    /// Stops listening, and sends away those who wait.
    pub(super) fn close(&mut self) {
        self.listeners.clear();
        self.waiting.clear();
    }

    pub(super) fn on_call(&mut self) {
        self.accept_at.get_or_insert_with(Instant::now);
    }

    /// The time until [`tend`](Self::tend) has something to do by itself.
    pub(super) fn time_left(&self) -> Option<Duration> {
        let oldest = self.waiting.values().next().map(|caller| caller.deadline);
        let next = oldest.into_iter().chain(self.accept_at).min()?;
        Some(next.saturating_duration_since(Instant::now()))
    }

    /// Hears the callers that are due, who may become clients, and then takes new ones.
    pub(super) fn tend(
        &mut self,
        epoll: &OwnedFd,
        roster: &mut Roster,
        service: &mut Service,
        notify: &mut Notify<'_>,
    ) {
        let now = Instant::now();
        let waiting = self.waiting.iter();
        let due = waiting.filter(|(serial, it)| roster.due.contains(serial) || it.deadline <= now);
        for serial in Vec::from_iter(due.map(|(serial, _)| *serial)) {
            let caller = self.waiting.remove(&serial).expect("it was just found");
            self.hear(serial, caller, roster, notify);
        }
        if self.accept_at.take_if(|at| *at <= now).is_some() {
            for (stream, address) in self.accept(notify) {
                let link = Framed::new(stream, MIN_MSIZE);
                let caller = Caller { link, address, deadline: now + self.patience };
                let serial = service.next_serial();
                if !roster.options.admits(address.ip()) {
                    caller.refuse(Refusal::Host, notify);
                } else if caller.link.watch(epoll, serial).is_ok() {
                    self.hear(serial, caller, roster, notify);
                }
            }
        }
    }

    fn accept(&mut self, notify: &mut Notify<'_>) -> Vec<(Stream, SocketAddr)> {
        let mut streams = Vec::new();
        for listener in &self.listeners {
            let outcome = (0..BATCH).try_for_each(|_| {
                let (stream, from) = listener.accept()?;
                let from = from.ip().zip(from.port()).expect("a TCP peer has an IP address");
                streams.push((stream, from.into()));
                self.is_failing = false;
                io::Result::Ok(())
            });
            let pause = match outcome {
                Err(error) if error.kind() == ErrorKind::WouldBlock => continue,
                Ok(()) => Duration::ZERO,
                // Its descriptors are better spent on the next.
                Err(_) if self.waiting.pop_first().is_some() => Duration::ZERO,
                Err(error) => {
                    if !std::mem::replace(&mut self.is_failing, true) {
                        notify(format_args!("takes no clients over TCP for now: {error}"));
                    }
                    RETRY_AFTER
                }
            };
            self.accept_at = Some(Instant::now() + pause);
        }
        streams
    }

    /// Makes it a client, has it wait on, or drops it. Strangers are not worth a line in the log.
    fn hear(
        &mut self,
        serial: u64,
        mut caller: Caller,
        roster: &mut Roster,
        notify: &mut Notify<'_>,
    ) {
        match caller.link.receive() {
            Ok(Some(first)) if matches!(Request::decode(&first), Ok(Request::Version { .. })) => {
                if let Some(why) = roster.refusal(None) {
                    return caller.refuse(why, notify);
                }
                let Caller { mut link, address, .. } = caller;
                link.restart(first, roster.options.msize as u32);
                roster.add_mount(serial, address, Plain::Tcp(link.into()), notify);
            }
            Ok(None) if caller.deadline > Instant::now() => {
                self.waiting.insert(serial, caller);
                if self.waiting.len() > self.places {
                    self.waiting.pop_first();
                }
            }
            _ => {}
        }
    }
}

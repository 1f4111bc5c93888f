//! One client, as the polling thread has it: its open tags, its flushes and its unsent replies.

use std::collections::{HashMap, VecDeque};
use std::net::SocketAddr;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::time::Instant;

use rustix::io::Errno;
use sidelane::{CloseReason, Endpoint, Error, Transport, raw};

use super::extended::{Extended, Outbound};
use super::workers::Workers;
use crate::files::{Export, Session};
use crate::plain::Plain;
use crate::wire::{Header, MIN_MSIZE, Reply, Request, VERSION};

/// Requests being served or waiting to be answered. Further ones wait their turn.
const MOST_IN_FLIGHT: usize = 64;
/// The same for their bytes over TCP, where no limit on locked memory keeps the clients few.
const MOST_BYTES: usize = 8 << 20;

/// What comes back from a worker.
pub(super) enum Finished {
    Answered { peer: u64, tag: u16, reply: Vec<u8>, data: Option<Outbound> },
    Accepted(SocketAddr, Box<sidelane::Result<raw::Connection>>),
}

/// What all peers share.
pub(super) struct Service {
    pub(super) export: Arc<Export>,
    pub(super) workers: Workers<Finished>,
    pub(super) last_serial: u64,
    pub(super) is_stopping: bool,
}

impl Service {
    pub(super) fn next_serial(&mut self) -> u64 {
        self.last_serial += 1;
        self.last_serial
    }

    /// Has a worker answer a request.
    pub(super) fn answer(
        &self,
        (peer, tag): (u64, u16),
        work: impl FnOnce() -> (Reply, Option<Outbound>) + Send + 'static,
    ) {
        self.workers.run(move || {
            let (reply, data) =
                catch_unwind(AssertUnwindSafe(work)).unwrap_or((Errno::IO.into(), None));
            Some(Finished::Answered { peer, tag, reply: reply.encode(tag), data })
        });
    }

    /// Closing files may block.
    fn retire(&self, session: Arc<Session>) {
        self.workers.run(move || {
            session.close();
            None
        });
    }
}

pub(super) enum Link {
    Plain(Plain),
    Extended(Box<Extended>),
}

enum Outgoing {
    Reply(Vec<u8>),
    Data(Outbound),
}

#[derive(Default)]
struct Unanswered {
    /// The tags of the flushes that wait for it.
    flushes: Vec<u16>,
    is_late: bool,
    /// The bytes of the request, and those that it asks for.
    weight: usize,
}

pub(super) struct Peer {
    serial: u64,
    pub(super) name: String,
    pub(super) link: Link,
    max_msize: u32,
    session: Option<Arc<Session>>,
    open: HashMap<u16, Unanswered>,
    outbox: VecDeque<Outgoing>,
    /// Since when the first of those has had no room.
    pub(super) blocked_since: Option<Instant>,
}

type Endpoints = [(Transport, Endpoint)];

pub(super) fn violation(what: &'static str) -> Error {
    Error::Disconnected(CloseReason::Protocol(what).into())
}

impl Peer {
    pub(super) fn new(serial: u64, name: String, link: Link, max_msize: u32) -> Self {
        let (session, open, outbox) = Default::default();
        Self { serial, name, link, max_msize, session, open, outbox, blocked_since: None }
    }

    /// Whether a request from before the server began to stop is still being served.
    pub(super) fn delays_stop(&self) -> bool {
        self.open.values().any(|open| !open.is_late)
    }

    /// Whether it has given back every fid, as Linux does before it unmounts.
    pub(super) fn has_unmounted(&self) -> bool {
        self.session.as_ref().is_some_and(|session| !session.holds_fids())
    }

    pub(super) fn is_owed_replies(&self) -> bool {
        !self.open.is_empty()
            || !self.outbox.is_empty()
            || matches!(&self.link, Link::Plain(link) if !link.is_flushed())
    }

    /// Whether its next request must wait for replies to leave.
    fn is_saturated(&self) -> bool {
        let bytes = || {
            let replies = self.outbox.iter().map(|next| match next {
                Outgoing::Reply(reply) => reply.len(),
                Outgoing::Data(_) => 0,
            });
            self.open.values().map(|open| open.weight).chain(replies).sum::<usize>()
        };
        let is_tcp = matches!(self.link, Link::Plain(Plain::Tcp(_)));
        self.open.len() + self.outbox.len() >= MOST_IN_FLIGHT || (is_tcp && bytes() >= MOST_BYTES)
    }

    /// Queues a reply, and behind it those of the flushes that waited for it.
    pub(super) fn finish(&mut self, tag: u16, reply: Vec<u8>, data: Option<Outbound>) {
        self.outbox.extend(data.map(Outgoing::Data));
        self.outbox.push_back(Outgoing::Reply(reply));
        for flush in self.open.remove(&tag).unwrap_or_default().flushes {
            self.finish(flush, Reply::Flush.encode(flush), None);
        }
    }

    pub(super) fn close(self, endpoints: &mut Endpoints, service: &Service) {
        self.session.into_iter().for_each(|session| service.retire(session));
        match self.link {
            Link::Extended(link) => endpoints[link.lane].1.abort(link.conn),
            // Destroying a queue pair and unlocking its memory take milliseconds.
            Link::Plain(link) => service.workers.run(move || {
                drop(link);
                None
            }),
        }
    }

    /// Does what can be done now, and says whether the rest will be announced by an event.
    pub(super) fn tend(
        &mut self,
        endpoints: &mut Endpoints,
        service: &mut Service,
    ) -> Result<bool, Error> {
        for _ in 0..MOST_IN_FLIGHT {
            self.send(endpoints)?;
            let is_saturated = self.is_saturated();
            let message = match &mut self.link {
                _ if is_saturated => None,
                _ if !self.open.is_empty() && service.workers.is_crowded() => None,
                Link::Plain(link) => {
                    link.receive().map_err(|why| Error::Disconnected(why.into()))?
                }
                Link::Extended(link) => link.inbox.pop_front(),
            };
            match (message, &mut self.link) {
                (Some(message), _) => self.take(message, endpoints, service)?,
                (None, Link::Plain(link)) => return Ok(link.prepare_sleep()),
                (None, Link::Extended(link)) => {
                    return link.advance(&mut endpoints[link.lane].1, service).map(|()| true);
                }
            }
        }
        Ok(false)
    }

    fn send(&mut self, endpoints: &mut Endpoints) -> Result<(), Error> {
        if let Link::Plain(link) = &mut self.link {
            link.flush()?;
        }
        while let Some(next) = self.outbox.front() {
            let sent = match (&mut self.link, next) {
                (Link::Plain(link), Outgoing::Reply(reply)) => link.send(reply),
                (Link::Extended(link), Outgoing::Reply(reply)) => {
                    endpoints[link.lane].1.send(link.conn, reply)
                }
                (Link::Extended(link), Outgoing::Data(data)) => {
                    link.push(&mut endpoints[link.lane].1, data)
                }
                (Link::Plain(_), Outgoing::Data(_)) => unreachable!("a mount has no windows"),
            };
            if sent == Err(Error::Full) {
                self.blocked_since.get_or_insert_with(Instant::now);
                break;
            }
            sent?;
            self.outbox.pop_front();
            self.blocked_since = None;
        }
        Ok(())
    }

    fn take(
        &mut self,
        message: Vec<u8>,
        endpoints: &mut Endpoints,
        service: &mut Service,
    ) -> Result<(), Error> {
        let msize = self.session.as_ref().map_or(self.max_msize, |session| session.msize);
        let header = Header::of(&message).filter(|header| header.size <= msize);
        let Header { tag, .. } =
            header.ok_or(violation("a message's size is wrong, or above msize"))?;
        let request = Request::decode(&message);
        let asked = match request {
            Ok(Request::Read { count, .. } | Request::Readdir { count, .. }) => count.min(msize),
            _ => 0,
        };
        let weight = message.len() + asked as usize;
        let unanswered = Unanswered { flushes: Vec::new(), is_late: service.is_stopping, weight };
        if self.open.insert(tag, unanswered).is_some() {
            return Err(violation("a tag is in use already"));
        }
        let reply = match (request, self.session.clone(), &mut self.link) {
            (Err(errno), ..) => errno.into(),
            (Ok(Request::Flush { old_tag }), ..) => match self.open.get_mut(&old_tag) {
                Some(old) if old_tag != tag => {
                    old.flushes.push(tag);
                    return Ok(());
                }
                _ => Reply::Flush,
            },
            (Ok(Request::Version { .. }), ..) if self.open.len() > 1 => {
                return Err(violation("Tversion came with requests outstanding"));
            }
            (Ok(Request::Version { msize, version }), ..) => {
                self.negotiate(msize, version, service)
            }
            (_, None, _) => Errno::PROTO.into(),
            // A client that is being turned away may still tidy up.
            (Ok(request), ..) if service.is_stopping && !is_tidying(&request) => {
                Errno::SHUTDOWN.into()
            }
            (
                Ok(request @ (Request::ReadWindow { .. } | Request::WriteWindow { .. })),
                Some(session),
                Link::Extended(link),
            ) => {
                match link.begin(
                    &mut endpoints[link.lane].1,
                    service,
                    session,
                    (self.serial, tag),
                    request,
                ) {
                    Ok(()) => return Ok(()),
                    Err(errno) => errno.into(),
                }
            }
            (Ok(_), Some(session), _) => {
                service.answer((self.serial, tag), move || {
                    let request = Request::decode(&message);
                    (request.map_or_else(Reply::from, |request| session.answer(request)), None)
                });
                return Ok(());
            }
        };
        self.finish(tag, reply.encode(tag), None);
        Ok(())
    }

    fn negotiate(&mut self, msize: u32, version: &[u8], service: &mut Service) -> Reply {
        self.session.take().into_iter().for_each(|session| service.retire(session));
        let msize = msize.min(self.max_msize);
        if msize < MIN_MSIZE {
            return Errno::MSGSIZE.into();
        }
        if version != VERSION {
            return Reply::Version { msize, version: b"unknown".to_vec() };
        }
        self.session =
            Some(Arc::new(Session::new(service.export.clone(), service.next_serial(), msize)));
        Reply::Version { msize, version: VERSION.to_vec() }
    }
}

fn is_tidying(request: &Request<'_>) -> bool {
    matches!(request, Request::Clunk { .. } | Request::Remove { .. })
}

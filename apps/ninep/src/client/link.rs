//! The connection: tags, replies, and waiting with a deadline.

use std::collections::HashMap;
use std::mem::MaybeUninit;
use std::os::fd::OwnedFd;
use std::time::{Duration, Instant};

use rustix::event::Timespec;
use rustix::event::epoll::{self, CreateFlags};
use sidelane::stream::Stream;
use sidelane::{
    CloseReason, ConnId, ConnectOptions, Endpoint, Event, Hello, Transport, Window, raw,
};

use super::ClientOptions;
use super::watch::{TICK, Watch};
use crate::framed::{Framed, reason_of};
use crate::plain::Plain;
use crate::server::{extension_settings, without_pool};
use crate::wire::{Header, MAX_MSIZE, NO_TAG, Reply, Request, extension};
use crate::{Error, Result};

/// No more than any server has receives for.
const MOST_OUTSTANDING: usize = 16;
/// How long an interrupted call, or the last one, waits for an answer.
const GRACE: Duration = Duration::from_secs(2);

enum Route {
    Extended(Box<Endpoint>, ConnId),
    /// With an epoll set that watches it.
    Plain(Plain, OwnedFd),
}

pub(crate) struct Link {
    /// `None` once it has failed. Nothing is sent after that, so no window is used again.
    route: Option<Route>,
    /// Each unanswered tag, and whether its reply is wanted.
    outstanding: HashMap<u16, bool>,
    replies: HashMap<u16, Reply>,
    last_tag: u16,
    timeout: Duration,
    pub(super) watch: Watch,
}

pub(super) fn closed(reason: CloseReason) -> Error {
    sidelane::Error::Disconnected(reason.into()).into()
}

impl Route {
    fn extended(address: &str, options: &ClientOptions) -> Result<Self> {
        let config =
            without_pool(extension_settings(&options.config)).remote_reads(true).build()?;
        let mut endpoint = Endpoint::new(&config)?;
        let hello = ConnectOptions::new().hello(Hello::new().data(extension::HELLO));
        let (conn, mut outcome) = (endpoint.connect_with(address, &hello)?, None);
        while outcome.is_none() {
            endpoint.wait(None);
            endpoint.poll(|endpoint, event| match event {
                Event::Connected { .. } => {
                    let agrees =
                        endpoint.peer(conn).is_some_and(|peer| peer.data == extension::HELLO);
                    outcome =
                        Some(agrees.then_some(()).ok_or(Error::Protocol("it is no 9P server")));
                }
                Event::Closed { reason: CloseReason::Rejected { data, .. }, .. } => {
                    outcome =
                        Some(Err(closed(CloseReason::Refused(data.escape_ascii().to_string()))));
                }
                Event::Closed { reason, .. } => outcome = Some(Err(closed(reason))),
                _ => {}
            });
        }
        outcome.transpose().map(|_| Self::Extended(endpoint.into(), conn))
    }

    fn rdma(address: &str, options: &ClientOptions) -> Result<Self> {
        let buffers = raw::Buffers::new(MOST_OUTSTANDING, MAX_MSIZE as usize)?;
        let link = raw::Connection::connect(address, &[], buffers, &options.config)?;
        Self::plain(Plain::Rdma(link.into()))
    }

    fn tcp(address: &str, options: &ClientOptions) -> Result<Self> {
        let stream = Stream::connect_with(address, &options.config).map_err(reason_of);
        Self::plain(Plain::Tcp(Framed::new(stream.map_err(closed)?, MAX_MSIZE).into()))
    }

    fn plain(link: Plain) -> Result<Self> {
        let epoll = epoll::create(CreateFlags::CLOEXEC).map_err(Into::into);
        match epoll.and_then(|epoll| link.watch(&epoll, 0).map(|()| epoll)) {
            Ok(epoll) => Ok(Self::Plain(link, epoll)),
            Err(cause) => Err(sidelane::Error::Host(format!("cannot make an epoll set: {cause}")))?,
        }
    }

    /// Sleeps for up to a tick if nothing has happened, and hands on each message.
    fn receive(&mut self, mut take: impl FnMut(&[u8]) -> Result<()>) -> Result<()> {
        match self {
            Self::Extended(endpoint, _) => {
                let mut outcome = Ok(());
                endpoint.wait(Some(TICK));
                endpoint.poll(|_, event| match event {
                    _ if outcome.is_err() => {}
                    Event::Message(message) => outcome = take(&message),
                    Event::Closed { reason, .. } => outcome = Err(closed(reason)),
                    _ => {}
                });
                outcome
            }
            Self::Plain(link, epoll) => {
                let was_blocked = !link.is_flushed();
                if let Some(message) = link.receive().map_err(closed)? {
                    return take(&message);
                }
                link.flush()?;
                let has_room_now = was_blocked && link.is_flushed();
                if !has_room_now && link.prepare_sleep() {
                    let tick = Timespec::try_from(TICK).ok();
                    let _ = epoll::wait(epoll, &mut [MaybeUninit::uninit(); 2], tick.as_ref());
                }
                Ok(())
            }
        }
    }
}

impl Link {
    pub(crate) fn connect(address: &str, options: &ClientOptions) -> Result<Self> {
        let route = match crate::transport_of(address)? {
            Transport::Tcp => Route::tcp(address, options),
            _ if options.is_plain => Route::rdma(address, options),
            _ => Route::extended(address, options),
        }?;
        let (outstanding, replies, watch) = Default::default();
        Ok(Self {
            route: Some(route),
            outstanding,
            replies,
            last_tag: 0,
            timeout: options.timeout,
            watch,
        })
    }

    pub(super) fn is_plain(&self) -> bool {
        matches!(self.route, Some(Route::Plain(..)))
    }

    pub(crate) fn call(&mut self, request: &Request<'_>) -> Result<Reply> {
        let tag = self.start(request)?;
        self.finish(tag)
    }

    pub(crate) fn start(&mut self, request: &Request<'_>) -> Result<u16> {
        self.wait_until(|link| Ok((link.outstanding.len() < MOST_OUTSTANDING).then_some(())))?;
        let is_taken = |tag| self.outstanding.contains_key(&tag) || self.replies.contains_key(&tag);
        let mut tags = (self.last_tag + 1..NO_TAG).chain(0..NO_TAG);
        self.last_tag = tags.find(|tag| !is_taken(*tag)).expect("few are in use");
        let tag = if matches!(request, Request::Version { .. }) { NO_TAG } else { self.last_tag };
        self.send(&request.encode(tag), tag).map(|()| tag)
    }

    pub(crate) fn send(&mut self, message: &[u8], tag: u16) -> Result<()> {
        self.submit(|route| match route {
            Route::Extended(endpoint, conn) => endpoint.send(*conn, message),
            Route::Plain(link, _) => link.send(message),
        })?;
        self.outstanding.insert(tag, true);
        Ok(())
    }

    pub(crate) fn grant(&mut self, window: &Window, number: u16) -> Result<()> {
        self.submit(|route| match route {
            Route::Extended(endpoint, conn) => {
                endpoint.send_window(*conn, window, &number.to_le_bytes())
            }
            Route::Plain(..) => Ok(()),
        })
    }

    pub(crate) fn finish(&mut self, tag: u16) -> Result<Reply> {
        self.wait_until(|link| Ok(link.replies.remove(&tag)))
    }

    #[cfg(test)]
    pub(crate) fn has_reply(&self, tag: u16) -> bool {
        self.replies.contains_key(&tag)
    }

    /// Sends a request whose reply does not matter.
    pub(super) fn tell(&mut self, request: &Request<'_>) {
        if let Ok(tag) = self.start(request) {
            self.outstanding.insert(tag, false);
        }
    }

    /// Sends a last request, and waits briefly until everything has been answered.
    pub(super) fn leave(&mut self, last: &Request<'_>) {
        self.timeout = self.timeout.min(GRACE);
        self.tell(last);
        // Nothing is lost if the server has gone already.
        let _ = self.wait_until(|link| Ok(link.outstanding.is_empty().then_some(())));
    }

    fn submit(&mut self, mut send: impl FnMut(&mut Route) -> sidelane::Result<()>) -> Result<()> {
        self.wait_until(|link| match link.route.as_mut().map(&mut send) {
            // In the second case, the reason is yet to come.
            Some(Err(sidelane::Error::Full | sidelane::Error::Closed)) | None => Ok(None),
            Some(sent) => Ok(Some(sent?)),
        })
    }

    /// Any error here ends the connection.
    fn wait_until<T>(&mut self, reached: impl FnMut(&mut Self) -> Result<Option<T>>) -> Result<T> {
        self.try_wait_until(reached).inspect_err(|_| {
            if let Some(Route::Extended(mut endpoint, conn)) = self.route.take() {
                endpoint.abort(conn);
            }
        })
    }

    fn try_wait_until<T>(
        &mut self,
        mut reached: impl FnMut(&mut Self) -> Result<Option<T>>,
    ) -> Result<T> {
        let mut since = Instant::now();
        let mut waited = Duration::ZERO;
        loop {
            if let Some(value) = reached(self)? {
                return Ok(value);
            }
            // Time in which this process was stopped is not the server's.
            waited += std::mem::replace(&mut since, Instant::now()).elapsed().min(10 * TICK);
            if waited >= TICK && self.watch.check().is_err() && waited >= GRACE {
                return Err(Error::Interrupted);
            } else if waited >= self.timeout {
                return Err(Error::TimedOut(self.timeout));
            }
            self.route.as_mut().ok_or(sidelane::Error::Closed)?.receive(|message| {
                let tag = Header::of(message).map(|header| header.tag);
                let (tag, reply) = tag
                    .zip(Reply::decode(message).ok())
                    .ok_or(Error::Protocol("a reply is malformed"))?;
                if self
                    .outstanding
                    .remove(&tag)
                    .ok_or(Error::Protocol("a reply has an unknown tag"))?
                {
                    self.replies.insert(tag, reply);
                }
                Ok(())
            })?;
        }
    }
}

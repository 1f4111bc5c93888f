//! A checkup's connection, on which each operation is waited for, and no wait lasts for ever.

use std::collections::VecDeque;
use std::time::{Duration, Instant};

use sidelane::{
    Address, Buf, CallError, Cause, CloseReason, Config, ConnId, ConnectOptions, Endpoint, Error,
    Event, Hello, Outcome, RemoteWindow,
};

use super::protocol::{self, Side, digest};
use crate::protocol::{Purpose, decode_worker};

/// Why a step did not pass.
#[derive(Debug, thiserror::Error)]
pub(super) enum Trouble {
    /// A device, a transport or a setting has no such thing, which is no failure.
    #[error("{0}")]
    Lacking(String),
    #[error("{0}")]
    Wrong(&'static str),
    #[error(transparent)]
    Library(#[from] Error),
    #[error(transparent)]
    Closed(CloseReason),
    #[error("no answer within {}", humantime::format_duration(*.0))]
    Silence(Duration),
    #[error("at {0} bytes: {1}")]
    At(usize, Box<Trouble>),
}

impl Trouble {
    pub(super) fn is_silence(&self) -> bool {
        match self {
            Self::At(_, trouble) => trouble.is_silence(),
            other => matches!(other, Self::Silence(_) | Self::Closed(CloseReason::TimedOut(_))),
        }
    }
}

pub(super) type Tried<T = ()> = Result<T, Trouble>;

pub(super) fn ensure(is_right: bool, otherwise: &'static str) -> Tried {
    if is_right { Ok(()) } else { Err(Trouble::Wrong(otherwise)) }
}

/// What has arrived, and has yet to be looked at.
#[derive(Default)]
pub(super) struct Arrivals {
    pub(super) messages: VecDeque<Vec<u8>>,
    pub(super) window: Option<RemoteWindow>,
    pub(super) is_writable: bool,
    response: Option<sidelane::Result<Vec<u8>>>,
    done: Option<sidelane::Result<Outcome>>,
    transferred: Option<sidelane::Result<()>>,
    is_connected: bool,
    closed: Option<CloseReason>,
}

pub(super) struct Client {
    pub(super) endpoint: Endpoint,
    pub(super) conn: ConnId,
    pub(super) arrivals: Arrivals,
    /// How long the server may take over one thing.
    pub(super) patience: Duration,
}

impl Client {
    pub(super) fn connect(
        config: &Config,
        address: &Address,
        purpose: Purpose,
        patience: Duration,
    ) -> Tried<Self> {
        let mut endpoint = Endpoint::new(config)?;
        let options = ConnectOptions::new().hello(Hello::new().data(&purpose.encode()));
        let conn = endpoint.connect_with(address, &options)?;
        // The library keeps `timeouts.connect`, and then knows more of the cause.
        let mut client =
            Self { endpoint, conn, arrivals: Arrivals::default(), patience: Duration::MAX };
        client.wait(|arrivals| arrivals.is_connected.then_some(()))?;
        client.patience = patience;
        let placement = client.endpoint.peer(conn).and_then(|peer| decode_worker(&peer.data));
        ensure(placement.is_some(), "the server is not `sidelane bench serve`")?;
        Ok(client)
    }

    pub(super) fn poll(&mut self) {
        let arrivals = &mut self.arrivals;
        self.endpoint.poll(|_, event| match event {
            Event::Connected { window, .. } => {
                (arrivals.is_connected, arrivals.window) = (true, window);
            }
            Event::Message(message) => arrivals.messages.push_back(message.to_vec()),
            Event::Window { window, .. } => arrivals.window = Some(window),
            Event::Writable { .. } | Event::PoolReady => arrivals.is_writable = true,
            Event::Response { result, .. } => {
                arrivals.response = Some(result.map(|body| body.to_vec()).map_err(Error::from));
            }
            Event::Done { result, .. } => arrivals.done = Some(result),
            Event::Transferred { result, .. } => arrivals.transferred = Some(result),
            Event::Closed { reason, .. } => arrivals.closed = Some(reason),
            _ => {}
        });
    }

    /// Polls until `take` finds something, for at most `time`.
    pub(super) fn wait_for<T>(
        &mut self,
        time: Duration,
        mut take: impl FnMut(&mut Arrivals) -> Option<T>,
    ) -> Tried<Option<T>> {
        let start = Instant::now();
        loop {
            let left = time.checked_sub(start.elapsed());
            self.poll();
            match (take(&mut self.arrivals), &self.arrivals.closed) {
                (None, Some(reason)) => return Err(Trouble::Closed(reason.clone())),
                (None, None) if left.is_some() => self.endpoint.wait(left),
                (found, _) => return Ok(found),
            }
        }
    }

    pub(super) fn wait<T>(&mut self, take: impl FnMut(&mut Arrivals) -> Option<T>) -> Tried<T> {
        self.wait_for(self.patience, take)?.ok_or(Trouble::Silence(self.patience))
    }

    /// Waits for the connection to end.
    pub(super) fn ending(&mut self) -> Tried<CloseReason> {
        self.wait(|arrivals| arrivals.closed.clone())
    }

    pub(super) fn is_open(&self) -> bool {
        self.arrivals.closed.is_none()
    }

    /// Puts the reason for a close in the place of an error that only tells of one.
    pub(super) fn explain(&mut self, trouble: Trouble) -> Trouble {
        match trouble {
            Trouble::Library(Error::Closed | Error::Interrupted) => {
                self.endpoint.resume(self.conn);
                self.ending().map_or(trouble, Trouble::Closed)
            }
            Trouble::Library(Error::Call(error)) => match *error {
                CallError::NeverSent(Cause::Closed(reason))
                | CallError::OutcomeUnknown(Cause::Closed(reason)) => Trouble::Closed(*reason),
                other => Error::from(other).into(),
            },
            Trouble::At(size, trouble) => Trouble::At(size, Box::new(self.explain(*trouble))),
            other => other,
        }
    }

    pub(super) fn window(&self) -> Tried<RemoteWindow> {
        self.arrivals.window.ok_or(Trouble::Wrong("the server has granted no window"))
    }

    /// Tries again whenever there is room.
    pub(super) fn insist<T>(
        &mut self,
        mut attempt: impl FnMut(&mut Endpoint, ConnId) -> sidelane::Result<T>,
    ) -> Tried<T> {
        let start = Instant::now();
        loop {
            self.arrivals.is_writable = false;
            match attempt(&mut self.endpoint, self.conn) {
                Err(Error::Full | Error::PoolEmpty) if start.elapsed() < self.patience => {
                    self.wait(|arrivals| arrivals.is_writable.then_some(()))?;
                }
                outcome => return Ok(outcome?),
            }
        }
    }

    pub(super) fn buffer(&mut self, bytes: &[u8]) -> Tried<Buf> {
        let mut buf = self.insist(|endpoint, _| endpoint.alloc(bytes.len()))?;
        buf.copy_from_slice(bytes);
        Ok(buf)
    }

    pub(super) fn receive(&mut self) -> Tried<Vec<u8>> {
        self.wait(|arrivals| arrivals.messages.pop_front())
    }

    pub(super) fn begin_call(&mut self, method: u32, body: &[u8]) -> Tried {
        // Our own wait ends first.
        let timeout = 2 * self.patience;
        self.insist(|endpoint, conn| endpoint.call(conn, method, body, timeout, 0).map(drop))
    }

    pub(super) fn call(&mut self, method: u32, body: &[u8]) -> Tried<Vec<u8>> {
        self.begin_call(method, body)?;
        self.response()
    }

    pub(super) fn response(&mut self) -> Tried<Vec<u8>> {
        Ok(self.wait(|arrivals| arrivals.response.take())??)
    }

    pub(super) fn done(&mut self) -> Tried<Outcome> {
        Ok(self.wait(|arrivals| arrivals.done.take())??)
    }

    pub(super) fn transferred(&mut self) -> Tried {
        Ok(self.wait(|arrivals| arrivals.transferred.take())??)
    }

    pub(super) fn write(&mut self, window: &RemoteWindow, offset: usize, bytes: &[u8]) -> Tried {
        let buf = self.buffer(bytes)?;
        self.endpoint.write(window, offset, buf, 0).map_err(Error::from)?;
        self.done().map(drop)
    }

    /// Has the server's own CPU look at the start of its window.
    pub(super) fn expect_window(&mut self, bytes: &[u8]) -> Tried {
        let found = self.call(protocol::DIGEST, &(bytes.len() as u64).to_le_bytes())?;
        ensure(found == digest(bytes), "the server's window holds other bytes than it should")
    }

    pub(super) fn our_side(&mut self) -> Tried<Side> {
        Ok(Side::of(&mut self.endpoint, self.conn).ok_or(Error::Closed)?)
    }

    pub(super) fn their_side(&mut self) -> Tried<Side> {
        let side = serde_json::from_slice(&self.call(protocol::DESCRIBE, &[])?);
        side.map_err(|_| Trouble::Wrong("the server's description of itself is damaged"))
    }
}

impl Drop for Client {
    /// A graceful close would wait for a server that may be the trouble.
    fn drop(&mut self) {
        self.endpoint.abort(self.conn);
    }
}

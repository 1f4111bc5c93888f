//! Why a call failed, and why a connection closed.

use std::{fmt, io};

use super::{Address, CallError};

/// A result whose error is Sidelane's.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// Why a call or an operation failed. Those that the data path returns hold no heap memory.
#[derive(Clone, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// There is no room now. [`Event::Writable`](crate::Event::Writable) follows when there is,
    /// or for a topic [`Event::TopicReady`](crate::Event::TopicReady), or for an item
    /// [`Event::StreamReady`](crate::Event::StreamReady).
    #[error("there is no room now; try again after the event Writable, TopicReady or StreamReady")]
    Full,
    /// The pool has no room now. [`Event::PoolReady`](crate::Event::PoolReady) follows when a
    /// buffer comes back.
    #[error("the pool has no room now; drop some buffers, or raise pool.size")]
    PoolEmpty,
    /// The connection is closed or closing, or is another endpoint's.
    #[error("the connection is closed")]
    Closed,
    /// No amount of waiting would make room for this.
    #[error("{len} bytes are more than the limit of {limit}; {remedy}")]
    TooLarge {
        /// The length given.
        len: usize,
        /// The most that is allowed.
        limit: usize,
        /// What sets the limit.
        remedy: &'static str,
    },
    /// The range does not lie inside the window.
    #[error("{len} bytes at offset {offset} do not fit in a window of {window_len}")]
    OutOfBounds {
        /// Where the range starts.
        offset: usize,
        /// Its length.
        len: usize,
        /// The window's length.
        window_len: usize,
    },
    /// The window's rights, or the connection's settings, forbid this.
    #[error("{0}")]
    Denied(&'static str),
    /// An atomic's offset is not a multiple of 8.
    #[error("an atomic operation needs an offset that is a multiple of 8")]
    Misaligned,
    /// The window's owner has taken it back.
    #[error("the window was revoked")]
    Revoked,
    /// The buffer is from another endpoint's pool.
    #[error("the buffer is from another endpoint's pool; allocate it on the endpoint that uses it")]
    ForeignBuffer,
    /// The connection closed first. The operation may have taken effect, in whole or in part.
    #[error("the connection closed during the operation, whose outcome is unknown")]
    Interrupted,
    /// The connection of a [handle](crate::handle) is over, or never opened.
    #[error("{0}")]
    Disconnected(Box<CloseReason>),
    /// The subscription of a [handle](crate::handle) is over, or was refused.
    #[error("{0}")]
    Unsubscribed(Ending),
    /// A call failed.
    #[error("{0}")]
    Call(Box<CallError>),
    /// A [blocking wait](crate::handle::Blocking::wait) ran out of time.
    #[error("the wait timed out")]
    TimedOut,
    /// A limit on a count was reached.
    #[error("the limit of {limit} was reached; {remedy}")]
    Limit {
        /// The limit.
        limit: usize,
        /// What sets it.
        remedy: &'static str,
    },
    /// An address, a setting or an argument is wrong. The text names the place and the remedy.
    #[error("{0}")]
    Invalid(String),
    /// Another listener has the address, or could match the same requests.
    #[error("{0}")]
    AddressInUse(String),
    /// The host lacks something: memory, a device, descriptors or a permission.
    #[error("{0}")]
    Host(String),
    /// The object was made before a `fork`, and is the parent's.
    #[error("this belongs to the process that forked this one; make a new endpoint here")]
    Inherited,
    /// A handler panicked, and the runtime has stopped.
    #[error("worker {worker} panicked: {message}")]
    Panicked {
        /// The worker's name.
        worker: String,
        /// What it panicked with.
        message: String,
    },
    /// The streamed call carries no more items this way.
    #[error("the streamed call has been answered, cancelled or finished, or is past its deadline")]
    StreamEnded,
}

impl fmt::Debug for Error {
    /// The message, since this is what a user sees when `main` returns the error.
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

impl Error {
    #[inline(always)]
    pub(crate) fn check_len(len: usize, limit: usize, remedy: &'static str) -> Result<()> {
        if len <= limit { Ok(()) } else { Err(Self::TooLarge { len, limit, remedy }) }
    }

    /// A failed system call, with the remedy where the cause is a well-known limit.
    pub(crate) fn os(action: impl fmt::Display, cause: impl Into<io::Error>) -> Self {
        let cause = cause.into();
        let remedy = match cause.raw_os_error() {
            Some(libc::EMFILE | libc::ETOOMANYREFS) => {
                "; raise `ulimit -n` (LimitNOFILE= in systemd)"
            }
            Some(libc::ENFILE) => "; raise fs.file-max",
            _ => "",
        };
        Self::Host(format!("cannot {action}: {cause}{remedy}"))
    }
}

impl From<CallError> for Error {
    fn from(error: CallError) -> Self {
        Self::Call(Box::new(error))
    }
}

impl From<sidelane_mempool::Error> for Error {
    fn from(error: sidelane_mempool::Error) -> Self {
        match error {
            sidelane_mempool::Error::Os(cause) => Self::os("set up shared memory", cause),
            other => Self::Host(other.to_string()),
        }
    }
}

impl From<sidelane_polling::Error> for Error {
    fn from(error: sidelane_polling::Error) -> Self {
        use sidelane_polling::Error as Polling;
        match error {
            Polling::Panicked { worker, message } => Self::Panicked { worker, message },
            Polling::Inherited => Self::Inherited,
            Polling::Os(cause) => Self::os("start a worker", cause),
            Polling::PinRefused(_) | Polling::PinForbidden { .. } => Self::Host(error.to_string()),
            other => Self::Invalid(other.to_string()),
        }
    }
}

/// An error, and the buffer that the call did not take.
#[derive(thiserror::Error, derive_more::Debug)]
#[error("{error}")]
// Without the buffer, which may be gigabytes.
#[debug("Refused({error:?})")]
pub struct Refused<B> {
    /// Why the call was refused.
    pub error: Error,
    /// The buffer, unchanged.
    pub buf: B,
}

impl<B> From<Refused<B>> for Error {
    fn from(refused: Refused<B>) -> Self {
        refused.error
    }
}

/// Why a connection closed, or never opened.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum CloseReason {
    /// This side closed it gracefully.
    #[error("closed by this side")]
    Local,
    /// The peer closed it gracefully, and all that it sent was delivered.
    #[error("closed by the peer")]
    PeerClosed,
    /// This side aborted it.
    #[error("aborted by this side")]
    Aborted,
    /// The peer died or aborted, or its host or link failed.
    #[error("the peer was lost: {0}")]
    PeerLost(&'static str),
    /// Nobody listens at the address.
    #[error("nobody listens there; start the server, or check the address")]
    NoListener,
    /// Somebody listens, but no listener's service name and pattern match.
    #[error("no such service; check the service name and the hello bytes")]
    NoSuchService,
    /// The address could not be resolved or reached.
    #[error("{0}")]
    Unreachable(String),
    /// The server's application said no.
    #[error("rejected by the server with code {code} and data \"{}\"", data.escape_ascii())]
    Rejected {
        /// The code that it gave.
        code: u32,
        /// The bytes that it gave.
        data: Vec<u8>,
    },
    /// The server cannot take a connection now. Trying later may work.
    #[error("the server is not taking connections: {0}")]
    Unavailable(String),
    /// One side does not admit the other's user or certificate, or they share no protocol.
    #[error("refused: {0}")]
    Refused(String),
    /// The server redirected, and the redirect was not followed.
    #[error("redirected to {to}, but {why}")]
    Redirected {
        /// Where to.
        to: Address,
        /// Why not.
        why: &'static str,
    },
    /// A deadline passed. The text names its setting.
    #[error("timed out: {0}")]
    TimedOut(&'static str),
    /// The peer broke the protocol, or an operation broke the peer's protection.
    #[error("protocol error: {0}")]
    Protocol(&'static str),
    /// Something failed on this side.
    #[error(transparent)]
    Failed(#[from] Error),
}

impl CloseReason {
    /// Whether one side closed the connection on purpose and in order.
    pub fn is_graceful(&self) -> bool {
        matches!(self, Self::Local | Self::PeerClosed)
    }

    /// What it is counted under.
    pub(crate) fn label(&self) -> &'static str {
        match self {
            Self::Local => "local",
            Self::PeerClosed => "peer_closed",
            Self::Aborted => "aborted",
            Self::PeerLost(_) => "peer_lost",
            Self::NoListener => "no_listener",
            Self::NoSuchService => "no_such_service",
            Self::Unreachable(_) => "unreachable",
            Self::Rejected { .. } => "rejected",
            Self::Unavailable(_) => "unavailable",
            Self::Refused(_) => "refused",
            Self::Redirected { .. } => "redirected",
            Self::TimedOut(_) => "timed_out",
            Self::Protocol(_) => "protocol",
            Self::Failed(_) => "failed",
        }
    }
}

impl From<Error> for io::Error {
    fn from(error: Error) -> Self {
        let kind = match error {
            Error::Disconnected(reason) => return (*reason).into(),
            Error::Invalid(_) | Error::TooLarge { .. } => io::ErrorKind::InvalidInput,
            Error::AddressInUse(_) => io::ErrorKind::AddrInUse,
            Error::TimedOut => io::ErrorKind::TimedOut,
            _ => io::ErrorKind::Other,
        };
        Self::new(kind, error)
    }
}

impl From<CloseReason> for io::Error {
    fn from(reason: CloseReason) -> Self {
        use CloseReason as Why;
        let kind = match reason {
            Why::Failed(error) => return error.into(),
            Why::Local | Why::PeerClosed => io::ErrorKind::BrokenPipe,
            Why::Aborted => io::ErrorKind::ConnectionAborted,
            Why::PeerLost(_) | Why::Protocol(_) => io::ErrorKind::ConnectionReset,
            Why::Unreachable(_) => io::ErrorKind::HostUnreachable,
            Why::TimedOut(_) => io::ErrorKind::TimedOut,
            _ => io::ErrorKind::ConnectionRefused,
        };
        Self::new(kind, reason)
    }
}

/// Why a subscription is over.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum Ending {
    /// The subscriber ended it.
    #[error("the subscriber ended the subscription")]
    Unsubscribed,
    /// The peer has no topic of that name.
    #[error("the publisher has no such topic; check the name, or subscribe with wait_for_topic")]
    NoSuchTopic,
    /// The topic does not let subscribers hold it back.
    #[error("the publisher will not be held back; subscribe with Lag::Skip or Lag::Disconnect")]
    HoldRefused,
    /// The publisher closed the topic, after its last message.
    #[error("the publisher closed the topic")]
    TopicClosed,
    /// It fell behind under [`Lag::Disconnect`](crate::Lag::Disconnect).
    #[error("the subscriber fell too far behind")]
    TooSlow,
    /// A message is longer than the connection carries.
    #[error(
        "a message is too long for the connection; raise the subscriber's connection.max_message"
    )]
    TooLarge,
    /// The connection closed. Its own event says why.
    #[error("the connection closed")]
    ConnectionClosed,
    /// The publisher has only wire version 1, and the subscription needs version 2.
    #[error(
        "the publisher is too old for Lag::Latest, history or waiting for a topic; upgrade it, or subscribe without those"
    )]
    PublisherTooOld,
}

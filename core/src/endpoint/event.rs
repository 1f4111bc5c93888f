use super::Message;
use crate::{Buf, CloseReason, ConnId, RemoteWindow, Request, Result, Window};

/// What [`Endpoint::poll`](crate::Endpoint::poll) reports.
///
/// A connection's events come in order: `Connected` first, unless it fails to connect, and `Closed`
/// last, exactly once. Match with `..`, since variants may gain fields.
#[derive(Debug)]
#[non_exhaustive]
pub enum Event<'a> {
    /// A message has arrived.
    Message(Message<'a>),
    /// A client wants to connect.
    Request(Request),
    /// A connection is open.
    #[non_exhaustive]
    Connected {
        /// The connection.
        conn: ConnId,
        /// The window in the peer's hello.
        window: Option<RemoteWindow>,
    },
    /// The peer has opened a further window.
    #[non_exhaustive]
    Window {
        /// The window, which knows its connection.
        window: RemoteWindow,
        /// The bytes that the peer sent with it.
        header: &'a [u8],
    },
    /// The peer's write with notification has landed.
    #[non_exhaustive]
    Notified {
        /// The connection.
        conn: ConnId,
        /// The value that the peer gave.
        notice: u32,
    },
    /// A one-sided operation has ended. Those of one connection end in the order they began.
    #[non_exhaustive]
    Done {
        /// The connection.
        conn: ConnId,
        /// The token that it began with.
        token: u64,
        /// What it came to. After a failure, its buffer goes back to the pool when that is safe.
        result: Result<Outcome>,
    },
    /// A connection that answered [`Error::Full`](crate::Error::Full) has room again. It also
    /// comes when a paused one has lost its peer, so that the send can fail and the pause end.
    #[non_exhaustive]
    Writable {
        /// The connection.
        conn: ConnId,
    },
    /// A buffer has come back since [`Error::PoolEmpty`](crate::Error::PoolEmpty).
    PoolReady,
    /// The peer is alive, but has taken no message for `timeouts.stall`.
    #[non_exhaustive]
    Stalled {
        /// The connection.
        conn: ConnId,
    },
    /// A stalled peer is taking messages again.
    #[non_exhaustive]
    Resumed {
        /// The connection.
        conn: ConnId,
    },
    /// The peer is going away. Finish what is outstanding, and close.
    #[non_exhaustive]
    Draining {
        /// The connection.
        conn: ConnId,
    },
    /// A connection is over.
    #[non_exhaustive]
    Closed {
        /// The connection.
        conn: ConnId,
        /// Why.
        reason: CloseReason,
        /// The new connection that is being made in its place, under
        /// [`ConnectOptions::reconnect`](crate::ConnectOptions::reconnect).
        successor: Option<ConnId>,
    },
    /// A [revocation](crate::Endpoint::revoke) has ended.
    #[non_exhaustive]
    Revoked {
        /// The window.
        window: Window,
        /// On success, no peer can change it any more.
        result: Result<()>,
    },
    /// A [drain](crate::Endpoint::drain) has ended, and no connection is left.
    Drained,
}

/// What a one-sided operation came to.
#[derive(Debug)]
#[non_exhaustive]
pub enum Outcome {
    /// A read has filled its buffer.
    Read(Buf),
    /// A write has reached the peer.
    Written,
    /// The value that an atomic operation found.
    Previous(u64),
}

//! What a poll reports.

use std::ops::Range;
use std::time::Duration;

use super::Message;
use crate::{
    CallError, CallId, CloseReason, ConnId, Ending, Outcome, RemoteWindow, Request, Responder,
    Result, StreamEnd, SubscriptionId, TopicId, Window,
};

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
    /// There is more room since [`Error::PoolEmpty`](crate::Error::PoolEmpty), or the connection of
    /// a response that was refused so has closed.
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
    /// A [scattered transfer](crate::Endpoint::read_many) has ended, and touches no memory any more.
    #[non_exhaustive]
    Transferred {
        /// The connection.
        conn: ConnId,
        /// The token that it began with.
        token: u64,
        /// After a failure, any of its pieces may have been moved.
        result: Result<()>,
    },
    /// A peer has made a [call](crate::Endpoint::call).
    #[non_exhaustive]
    Call {
        /// What to [respond](crate::Endpoint::respond) to, now or later.
        responder: Responder,
        /// The number that the caller gave.
        method: u32,
        /// The request.
        body: Message<'a>,
    },
    /// A call of this side has ended. Each does so exactly once.
    #[non_exhaustive]
    Response {
        /// The call, which knows its connection.
        call: CallId,
        /// The token that it was made with.
        token: u64,
        /// The response, or why there is none.
        result: Result<Message<'a>, CallError>,
    },
    /// The caller no longer waits for this response. For a plain call this event is a hint: it may not
    /// come, and it may come after the response was sent. A streamed call that this side has not
    /// answered ends in exactly one, whether by a cancel, its deadline or the connection's close.
    #[non_exhaustive]
    Cancelled {
        /// As in the call's event.
        responder: Responder,
    },
    /// The publisher has taken a [subscription](crate::Endpoint::subscribe).
    #[non_exhaustive]
    Subscribed {
        /// The subscription.
        subscription: SubscriptionId,
        /// From here on, each number comes once and in order, as `Published` or within `Missed`.
        first: u64,
        /// Names this opening of the topic, to [resume](crate::SubscribeOptions::resume) it. Another
        /// has numbers of its own. It is 0 from a publisher of wire version 1.
        instance: u64,
    },
    /// A message of a subscription has arrived.
    #[non_exhaustive]
    Published {
        /// The subscription.
        subscription: SubscriptionId,
        /// Its number in the topic.
        sequence: u64,
        /// The message.
        message: Message<'a>,
    },
    /// A subscription has skipped, by its [`Lag`](crate::Lag), or starts before the topic's history.
    #[non_exhaustive]
    Missed {
        /// The subscription.
        subscription: SubscriptionId,
        /// The messages that will never come.
        sequences: Range<u64>,
    },
    /// A subscription is over, or was refused. This is its last event, and comes exactly once.
    #[non_exhaustive]
    Unsubscribed {
        /// The subscription.
        subscription: SubscriptionId,
        /// Why.
        reason: Ending,
    },
    /// A [topic](crate::Endpoint::topic) of this side has a new subscriber.
    #[non_exhaustive]
    Joined {
        /// The topic.
        topic: TopicId,
        /// The subscriber's connection.
        conn: ConnId,
    },
    /// A topic has lost a subscriber.
    #[non_exhaustive]
    Left {
        /// The topic.
        topic: TopicId,
        /// The subscriber's connection.
        conn: ConnId,
        /// Why.
        reason: Ending,
    },
    /// A topic that answered [`Error::Full`](crate::Error::Full) has room again.
    #[non_exhaustive]
    TopicReady {
        /// The topic.
        topic: TopicId,
    },
    /// This worker's [runtime is draining](crate::Runtime::drain). It takes no new clients, and its
    /// peers are being told. [`Drained`](Self::Drained) follows.
    #[non_exhaustive]
    DrainBegun {
        /// The time until its connections are cut off.
        within: Duration,
    },
    /// The caller of a [streamed call](crate::Endpoint::stream) has sent an item.
    #[non_exhaustive]
    CallItem {
        /// As in the call's event.
        responder: Responder,
        /// The item.
        item: Message<'a>,
    },
    /// The caller of a streamed call has [sent its last item](crate::Endpoint::finish).
    #[non_exhaustive]
    CallFinished {
        /// As in the call's event.
        responder: Responder,
    },
    /// The server of a streamed call has sent an item. They all come before its `Response`.
    #[non_exhaustive]
    ResponseItem {
        /// The call.
        call: CallId,
        /// The token that it was made with.
        token: u64,
        /// The item.
        item: Message<'a>,
    },
    /// A stream that answered [`Error::Full`](crate::Error::Full) has room again.
    #[non_exhaustive]
    StreamReady {
        /// This side's end of it.
        end: StreamEnd,
    },
    /// The upstream's part in a [relayed call](crate::Endpoint::relay) has ended. This comes exactly
    /// once, and needs no action: the endpoint answers the caller.
    #[non_exhaustive]
    Relayed {
        /// As in the call's event.
        responder: Responder,
        /// The token that it was relayed with.
        token: u64,
        /// The upstream's response, or why there is none.
        result: Result<&'a [u8], CallError>,
    },
}

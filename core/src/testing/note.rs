//! Events that own their data.

use std::ops::Range;
use std::time::Duration;

use crate::{
    CallError, CallId, CloseReason, ConnId, Ending, Event, Outcome, Peer, RemoteWindow, Responder,
    Result, StreamEnd, SubscriptionId, TopicId,
};

/// Declares [`Note`] and its making. A field is cloned, unless `=` says how to get it. The match has
/// no wildcard, so an event or a field that is not listed fails to compile.
macro_rules! notes {
    (@value $field:ident) => { $field.clone() };
    (@value $field:ident $value:expr) => { $value };
    ($($kind:ident { $($field:ident: $owned:ty $(= $value:expr)?),+ })+) => {
        /// What a [`Probe`](super::Probe) keeps of an [`Event`]: the same variant and fields, with
        /// copies of the bytes. It holds nothing of a pool or a window. Match with `..`.
        ///
        /// The bytes of `Done` are those that were read, or the little-endian word that an atomic found.
        #[derive(Clone, Debug)]
        #[non_exhaustive]
        pub enum Note {
            /// Of [`Event::Message`].
            #[non_exhaustive]
            Message {
                /// The connection.
                conn: ConnId,
                /// The message's header.
                header: Vec<u8>,
                /// Its body.
                body: Vec<u8>,
            },
            /// Of [`Event::Request`].
            Request(Box<Peer>),
            /// Of [`Event::Revoked`], less the window.
            Revoked(Result<()>),
            /// Of [`Event::PoolReady`].
            PoolReady,
            /// Of [`Event::Drained`].
            Drained,
            $(
                #[doc = concat!("Of [`Event::", stringify!($kind), "`].")]
                #[non_exhaustive]
                $kind { $(#[doc = "As in the event."] $field: $owned),+ },
            )+
        }

        impl Note {
            pub(super) fn of(event: &Event<'_>) -> Self {
                match event {
                    Event::Message(message) => Self::Message {
                        conn: message.conn(),
                        header: message.header().to_vec(),
                        body: message.to_vec(),
                    },
                    Event::Request(request) => Self::Request(request.peer().clone().into()),
                    Event::Revoked { window: _, result } => Self::Revoked(result.clone()),
                    Event::PoolReady => Self::PoolReady,
                    Event::Drained => Self::Drained,
                    $(Event::$kind { $($field),+ } => {
                        Self::$kind { $($field: notes!(@value $field $($value)?)),+ }
                    })+
                }
            }
        }
    };
}

notes! {
    Connected { conn: ConnId, window: Option<RemoteWindow> }
    Window { window: RemoteWindow, header: Vec<u8> = header.to_vec() }
    Notified { conn: ConnId, notice: u32 }
    Done { conn: ConnId, token: u64, result: Result<Vec<u8>> = copy(result, found_by) }
    Transferred { conn: ConnId, token: u64, result: Result<()> }
    Writable { conn: ConnId }
    Stalled { conn: ConnId }
    Resumed { conn: ConnId }
    Draining { conn: ConnId }
    DrainBegun { within: Duration }
    Closed { conn: ConnId, reason: CloseReason, successor: Option<ConnId> }

    Call { responder: Responder, method: u32, body: Vec<u8> = body.to_vec() }
    Response { call: CallId, token: u64, result: Answer = copy(result, |body| body.to_vec()) }
    Cancelled { responder: Responder }
    CallItem { responder: Responder, item: Vec<u8> = item.to_vec() }
    CallFinished { responder: Responder }
    ResponseItem { call: CallId, token: u64, item: Vec<u8> = item.to_vec() }
    StreamReady { end: StreamEnd }
    Relayed { responder: Responder, token: u64, result: Answer = copy(result, |body| body.to_vec()) }

    Subscribed { subscription: SubscriptionId, first: u64, instance: u64 }
    Published { subscription: SubscriptionId, sequence: u64, message: Vec<u8> = message.to_vec() }
    Missed { subscription: SubscriptionId, sequences: Range<u64> }
    Unsubscribed { subscription: SubscriptionId, reason: Ending }
    Joined { topic: TopicId, conn: ConnId }
    Left { topic: TopicId, conn: ConnId, reason: Ending }
    TopicReady { topic: TopicId }
}

type Answer = Result<Vec<u8>, CallError>;

fn copy<T, E: Clone>(result: &Result<T, E>, bytes: fn(&T) -> Vec<u8>) -> Result<Vec<u8>, E> {
    result.as_ref().map(bytes).map_err(E::clone)
}

fn found_by(outcome: &Outcome) -> Vec<u8> {
    match outcome {
        Outcome::Read(buf) => buf.to_vec(),
        Outcome::Written => Vec::new(),
        Outcome::Previous(word) => word.to_le_bytes().to_vec(),
    }
}

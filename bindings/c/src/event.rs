//! An event as C sees it.

use std::ffi::{CString, c_char, c_int, c_void};
use std::ptr::{null, null_mut};

use sidelane::ConnId;

use crate::arguments::c_string;
use crate::ids::Id;
use crate::one_sided::Remote;

pub const EVENT_MESSAGE: c_int = 1;
pub const EVENT_REQUEST: c_int = 2;
pub const EVENT_CONNECTED: c_int = 3;
pub const EVENT_CLOSED: c_int = 4;
pub const EVENT_WRITABLE: c_int = 5;
pub const EVENT_POOL_READY: c_int = 6;
pub const EVENT_STALLED: c_int = 7;
pub const EVENT_RESUMED: c_int = 8;
pub const EVENT_DRAINING: c_int = 9;
pub const EVENT_DRAIN_BEGUN: c_int = 10;
pub const EVENT_DRAINED: c_int = 11;
pub const EVENT_CALL: c_int = 12;
pub const EVENT_RESPONSE: c_int = 13;
pub const EVENT_CANCELLED: c_int = 14;
pub const EVENT_SUBSCRIBED: c_int = 15;
pub const EVENT_PUBLISHED: c_int = 16;
pub const EVENT_MISSED: c_int = 17;
pub const EVENT_UNSUBSCRIBED: c_int = 18;
pub const EVENT_JOINED: c_int = 19;
pub const EVENT_LEFT: c_int = 20;
pub const EVENT_TOPIC_READY: c_int = 21;
pub const EVENT_WINDOW: c_int = 22;
pub const EVENT_DONE: c_int = 23;
pub const EVENT_NOTIFIED: c_int = 24;
pub const EVENT_TRANSFERRED: c_int = 25;
pub const EVENT_REVOKED: c_int = 26;
pub const EVENT_TIMER: c_int = 27;
pub const EVENT_MAIL: c_int = 28;

#[repr(C)]
#[derive(Clone, Copy)]
pub struct Event {
    pub r#type: c_int,
    pub status: c_int,
    pub conn: u64,
    pub data: *const c_void,
    pub size: usize,
    pub header: *const c_void,
    pub header_size: usize,
    pub reason: *const c_char,
    pub token: u64,
    pub sequence: u64,
    pub value: u64,
    pub method: u32,
    pub code: u32,
    pub request: u64,
    pub successor: u64,
    pub call: Id<sidelane::CallId>,
    pub responder: Id<sidelane::Responder>,
    pub topic: Id<sidelane::TopicId>,
    pub subscription: Id<sidelane::SubscriptionId>,
    pub peer: *const Peer,
    pub remote: *const Remote,
    pub mail: *mut c_void,
    pub never_sent: bool,
}

impl Event {
    pub fn new(r#type: c_int) -> Self {
        Self {
            r#type,
            status: 0,
            conn: 0,
            data: null(),
            size: 0,
            header: null(),
            header_size: 0,
            reason: c"".as_ptr(),
            token: 0,
            sequence: 0,
            value: 0,
            method: 0,
            code: 0,
            request: 0,
            successor: 0,
            call: Id::NONE,
            responder: Id::NONE,
            topic: Id::NONE,
            subscription: Id::NONE,
            peer: null(),
            remote: null(),
            mail: null_mut(),
            never_sent: false,
        }
    }

    pub fn on(conn: ConnId, r#type: c_int) -> Self {
        Self { conn: conn.to_bits(), ..Self::new(r#type) }
    }

    pub fn of_subscription(subscription: sidelane::SubscriptionId, r#type: c_int) -> Self {
        Self { subscription: subscription.into(), ..Self::on(subscription.conn(), r#type) }
    }

    #[inline(always)]
    pub fn set_data(&mut self, data: &[u8]) {
        (self.data, self.size) = (data.as_ptr().cast(), data.len());
    }

    #[inline(always)]
    pub fn set_header(&mut self, header: &[u8]) {
        (self.header, self.header_size) = (header.as_ptr().cast(), header.len());
    }
}

#[repr(C)]
pub struct Peer {
    address: *const c_char,
    transport: *const c_char,
    certificate: *const c_char,
    listener: *const c_char,
    pid: i64,
    uid: i64,
    gid: i64,
}

/// A peer, and what it points to.
pub struct OwnedPeer {
    pub peer: Peer,
    pub hello: Vec<u8>,
    _texts: [Option<CString>; 4],
}

impl OwnedPeer {
    pub fn new(from: &sidelane::Peer, listener: Option<&sidelane::Listener>) -> Self {
        let texts = [
            Some(c_string(&from.address)),
            Some(c_string(from.transport)),
            from.certificate.as_ref().map(c_string),
            listener.map(|listener| c_string(listener.address())),
        ];
        let [address, transport, certificate, listener] =
            texts.each_ref().map(|text| text.as_ref().map_or(null(), |text| text.as_ptr()));
        let ids = from.credentials.as_ref().map(|who| [who.pid, Some(who.uid), Some(who.gid)]);
        let [pid, uid, gid] = ids.unwrap_or_default().map(|id| id.map_or(-1, i64::from));
        let peer = Peer { address, transport, certificate, listener, pid, uid, gid };
        Self { peer, hello: from.data.clone(), _texts: texts }
    }
}

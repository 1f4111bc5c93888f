//! The names of connections, calls, topics and subscriptions.

use std::sync::atomic::{AtomicU64, Ordering};

/// Names a connection. It is never used again in the process, so a stale one gives an error.
#[derive(
    Clone, Copy, PartialEq, Eq, Hash, PartialOrd, Ord, derive_more::Debug, derive_more::Display,
)]
#[debug("{self}")]
#[display("#{}", self.serial())]
pub struct ConnId(u64);

impl ConnId {
    pub(crate) const INDEX_BITS: u32 = 20;
    /// No connection has serial number 0.
    pub(crate) const NONE: Self = Self(0);
    /// Marks in the id of a call that has more state than a plain one. A marked id equals no
    /// connection's, so such a call leaves the plain path at a comparison which that makes anyway.
    const STREAMED: u64 = 1 << 63;
    const RELAYED: u64 = 1 << 62;

    pub(crate) fn new(serial: u64, index: usize) -> Self {
        Self(serial << Self::INDEX_BITS | index as u64)
    }

    /// A number that stands for it in this process, for code in another language to hold. It is never 0.
    #[inline]
    pub fn to_bits(self) -> u64 {
        self.0
    }

    /// Undoes [`to_bits`](Self::to_bits). Other bits give `None`, or an id that is treated as any other.
    #[inline]
    pub fn from_bits(bits: u64) -> Option<Self> {
        (1 << Self::INDEX_BITS..Self::RELAYED).contains(&bits).then_some(Self(bits))
    }

    #[inline]
    pub(super) fn from_marked_bits(bits: u64) -> Option<Self> {
        Self::from_bits(Self(bits).unmarked().0).and(Some(Self(bits)))
    }

    /// Its slot in the endpoint.
    #[inline(always)]
    pub(crate) fn index(self) -> usize {
        self.0 as usize & ((1 << Self::INDEX_BITS) - 1)
    }

    pub(crate) fn serial(self) -> u64 {
        self.unmarked().0 >> Self::INDEX_BITS
    }

    #[inline(always)]
    fn unmarked(self) -> Self {
        Self(self.0 & !(Self::STREAMED | Self::RELAYED))
    }
}

/// A value for each connection of one endpoint, found without hashing. Remove it on `Closed`.
#[derive(Clone, Debug)]
pub struct PerConnection<T>(Vec<Option<(ConnId, T)>>);

impl<T> PerConnection<T> {
    /// An empty map.
    pub const fn new() -> Self {
        Self(Vec::new())
    }

    /// Sets the connection's value.
    pub fn insert(&mut self, conn: ConnId, value: T) -> &mut T {
        self.0.resize_with(self.0.len().max(conn.index() + 1), || None);
        &mut self.0[conn.index()].insert((conn, value)).1
    }

    /// The connection's value.
    #[inline]
    pub fn get(&self, conn: ConnId) -> Option<&T> {
        self.0.get(conn.index())?.as_ref().filter(|(id, _)| *id == conn).map(|(_, value)| value)
    }

    /// The connection's value.
    #[inline]
    pub fn get_mut(&mut self, conn: ConnId) -> Option<&mut T> {
        self.0.get_mut(conn.index())?.as_mut().filter(|(id, _)| *id == conn).map(|(_, value)| value)
    }

    /// Takes the connection's value out.
    pub fn remove(&mut self, conn: ConnId) -> Option<T> {
        self.0.get_mut(conn.index())?.take_if(|(id, _)| *id == conn).map(|(_, value)| value)
    }

    /// Every connection and its value.
    pub fn iter_mut(&mut self) -> impl Iterator<Item = (ConnId, &mut T)> {
        self.0.iter_mut().flatten().map(|(id, value)| (*id, value))
    }
}

impl<T: Default> PerConnection<T> {
    /// The connection must still have its slot.
    pub(crate) fn get_or_default(&mut self, conn: ConnId) -> &mut T {
        if self.get(conn).is_none() {
            self.insert(conn, T::default());
        }
        self.get_mut(conn).expect("it is there now")
    }
}

impl<T> Default for PerConnection<T> {
    fn default() -> Self {
        Self::new()
    }
}

/// A number that nothing else in the process has had. Never 0.
pub(crate) fn next_serial() -> u64 {
    static NEXT: AtomicU64 = AtomicU64::new(1);
    NEXT.fetch_add(1, Ordering::Relaxed)
}

/// Names a call of this side. It is never used again, so a late response finds no other call.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct CallId {
    /// With its marks.
    pub(crate) conn: ConnId,
    pub(crate) serial: u64,
}

impl CallId {
    /// No call has serial number 0.
    pub(crate) const NONE: Self = Self { conn: ConnId::NONE, serial: 0 };

    /// The connection that it was made on.
    #[inline]
    pub fn conn(self) -> ConnId {
        self.conn.unmarked()
    }

    pub(crate) fn streamed(self) -> Self {
        Self { conn: ConnId(self.conn.0 | ConnId::STREAMED), ..self }
    }

    /// For a call that a relay has made.
    pub(crate) fn relayed(self) -> Self {
        Self { conn: ConnId(self.conn.0 | ConnId::RELAYED), ..self }
    }

    #[inline(always)]
    pub(crate) fn is_streamed(self) -> bool {
        self.conn.0 & ConnId::STREAMED != 0
    }

    pub(crate) fn is_relayed(self) -> bool {
        self.conn.0 & ConnId::RELAYED != 0
    }
}

/// Names a peer's call, so that it can be answered at any time and in any order. The caller takes
/// the first answer and ignores any other. With none, it waits until its deadline.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Responder(pub(crate) CallId);

impl Responder {
    /// The connection that the call came on.
    #[inline]
    pub fn conn(self) -> ConnId {
        self.0.conn()
    }

    /// Whether the caller made it as a [streamed call](crate::Endpoint::stream).
    #[inline]
    pub fn is_streamed(self) -> bool {
        self.0.is_streamed()
    }
}

/// Names this side's end of a [streamed call](crate::Endpoint::stream). Whatever takes one also takes
/// a [`CallId`] or a [`Responder`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum StreamEnd {
    /// This side made the call.
    Caller(CallId),
    /// The peer did.
    Server(Responder),
}

impl StreamEnd {
    pub(crate) fn call(self) -> CallId {
        let (Self::Caller(call) | Self::Server(Responder(call))) = self;
        call
    }

    pub(crate) fn conn(self) -> ConnId {
        self.call().conn()
    }
}

impl From<CallId> for StreamEnd {
    fn from(call: CallId) -> Self {
        Self::Caller(call)
    }
}

impl From<Responder> for StreamEnd {
    fn from(responder: Responder) -> Self {
        Self::Server(responder)
    }
}

/// Names a topic of one endpoint. It is never used again, so a stale one gives an error.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct TopicId {
    pub(crate) key: usize,
    pub(crate) serial: u64,
}

/// Names a subscription of this side. It is never used again.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct SubscriptionId {
    pub(crate) conn: ConnId,
    pub(crate) number: u32,
    pub(crate) serial: u64,
}

impl SubscriptionId {
    /// The connection to its publisher.
    pub fn conn(self) -> ConnId {
        self.conn
    }
}

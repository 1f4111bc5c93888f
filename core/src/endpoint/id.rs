use std::fmt;

/// Names a connection. It is never used again in the process, so a stale one gives an error.
#[derive(Clone, Copy, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct ConnId(u64);

impl ConnId {
    pub(crate) const INDEX_BITS: u32 = 20;
    /// No connection has serial number 0.
    pub(super) const NONE: Self = Self(0);

    pub(super) fn new(serial: u64, index: usize) -> Self {
        Self(serial << Self::INDEX_BITS | index as u64)
    }

    /// Its slot in the endpoint.
    #[inline(always)]
    pub(crate) fn index(self) -> usize {
        self.0 as usize & ((1 << Self::INDEX_BITS) - 1)
    }

    pub(crate) fn serial(self) -> u64 {
        self.0 >> Self::INDEX_BITS
    }
}

impl fmt::Debug for ConnId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "#{}", self.serial())
    }
}

impl fmt::Display for ConnId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Debug::fmt(self, f)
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

impl<T> Default for PerConnection<T> {
    fn default() -> Self {
        Self::new()
    }
}

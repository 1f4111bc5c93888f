//! Operations on the peer's windows.

use super::Connection;
use super::connection::hand_over;
use super::hub::Core;
use super::lines::{Condition, Size, Work};
use super::pending::PendingResult;
use super::waiter::Unfinished;
use crate::{Buf, Endpoint, Error, Outcome, Payload, Piece, RemoteWindow, Result, Window};

/// The operations are those of [`Endpoint`], with the same errors, and wait for room. One that has
/// begun goes on if its future is dropped.
#[allow(clippy::missing_errors_doc)]
impl Connection {
    /// Reads `len` bytes at `offset` into a buffer of the pool.
    pub async fn read(&self, window: &RemoteWindow, offset: usize, len: usize) -> Result<Buf> {
        crate::memory::check_range(offset, len, window.size())?;
        let conn = window.conn();
        let alloc = |core: &mut Core| {
            self.attempt_on(core, window, |core| {
                let endpoint = core.endpoint()?;
                endpoint.connections.usable(conn).and_then(|_| endpoint.alloc(len))
            })
        };
        let room = Condition::Room(conn, Work::AllocRead, Size::of(len));
        let mut into = Some(self.hub().until(room, alloc).await?);
        let read = self.operate(Work::Operation, window, |endpoint, token| {
            hand_over(&mut into, |into| endpoint.read(window, offset, into, token))
        });
        match read.await? {
            Some(Outcome::Read(buf)) => Ok(buf),
            _ => unreachable!("a read ends with its buffer"),
        }
    }

    /// Writes a buffer from [`Handle::alloc`](super::Handle::alloc) at `offset`, and waits until it
    /// has landed.
    pub async fn write(
        &self,
        window: &RemoteWindow,
        offset: usize,
        from: impl Payload,
    ) -> Result<()> {
        let mut from = Some(from);
        let write = self.operate(Work::Operation, window, |endpoint, token| {
            hand_over(&mut from, |from| endpoint.write(window, offset, from, token))
        });
        write.await.map(drop)
    }

    /// As [`write`](Self::write), and the peer then gets `notice`, on a handle from
    /// [`next_notice`](Self::next_notice).
    pub async fn write_notify(
        &self,
        window: &RemoteWindow,
        offset: usize,
        from: impl Payload,
        notice: u32,
    ) -> Result<()> {
        let mut from = Some(from);
        let write = self.operate(Work::Operation, window, |endpoint, token| {
            hand_over(&mut from, |from| endpoint.write_notify(window, offset, from, notice, token))
        });
        write.await.map(drop)
    }

    /// Stores `new` in the word at `offset` if that holds `expected`, and returns what it held.
    pub async fn compare_swap(
        &self,
        window: &RemoteWindow,
        offset: usize,
        expected: u64,
        new: u64,
    ) -> Result<u64> {
        let swap = |endpoint: &mut Endpoint, token| {
            endpoint.compare_swap(window, offset, expected, new, token)
        };
        self.operate(Work::Operation, window, swap).await.map(previous)
    }

    /// Adds to the word at `offset`, and returns what it held.
    pub async fn fetch_add(&self, window: &RemoteWindow, offset: usize, add: u64) -> Result<u64> {
        self.operate(Work::Operation, window, |endpoint, token| {
            endpoint.fetch_add(window, offset, add, token)
        })
        .await
        .map(previous)
    }

    /// See [`Endpoint::read_many`].
    pub async fn read_many(
        &self,
        remote: &RemoteWindow,
        local: &Window,
        pieces: &[Piece],
    ) -> Result<()> {
        self.operate(Work::Transfer, remote, |endpoint, token| {
            endpoint.read_many(remote, local, pieces, token)
        })
        .await
        .map(drop)
    }

    /// See [`Endpoint::write_many`].
    pub async fn write_many(
        &self,
        remote: &RemoteWindow,
        local: &Window,
        pieces: &[Piece],
    ) -> Result<()> {
        self.operate(Work::Transfer, remote, |endpoint, token| {
            endpoint.write_many(remote, local, pieces, token)
        })
        .await
        .map(drop)
    }

    /// Tries `action`, if the window came by this connection. It lasts as long as the leg that brought it.
    fn attempt_on<T>(
        &self,
        core: &mut Core,
        window: &RemoteWindow,
        action: impl FnOnce(&mut Core) -> Result<T>,
    ) -> Result<T, Unfinished> {
        let (first, conn) = (self.shared.first, window.conn());
        let inbound = core.state.inbound(first);
        if inbound.leg(conn).is_none() && conn != inbound.current {
            let why = "the window came by another connection, or before a reconnect; use it on that one, or get it again";
            return Err(Error::Denied(why).into());
        }
        action(core).map_err(|error| core.state.inbound(first).unfinished_on(conn, error))
    }

    /// A transfer has no outcome.
    async fn operate(
        &self,
        work: Work,
        window: &RemoteWindow,
        mut start: impl FnMut(&mut Endpoint, u64) -> Result<()>,
    ) -> Result<Option<Outcome>> {
        let mut pending = PendingResult::new(self.hub());
        let attempt = |core: &mut Core| {
            self.attempt_on(core, window, |core| {
                pending.begin(core, |endpoint, token| start(endpoint, token).map(|()| None))
            })
        };
        self.hub().until(Condition::Room(window.conn(), work, Size::NONE), attempt).await?;
        pending.one_sided_result().await
    }
}

fn previous(outcome: Option<Outcome>) -> u64 {
    let Some(Outcome::Previous(value)) = outcome else { unreachable!("an atomic finds a value") };
    value
}

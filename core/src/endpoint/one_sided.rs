//! Reads, writes, atomics and scattered transfers on a peer's window.

use super::Endpoint;
#[cfg(doc)]
use crate::Event;
use crate::base::MAX_MESSAGE;
use crate::connection::{Connections, Wants};
use crate::memory::{Direction, Transfer, check_range, check_word};
use crate::transport::{Action, OneSided, Operation, dispatch};
use crate::{
    Buf, ConnId, Direct, Error, Payload, Piece, Refused, RemoteWindow, Result, Rights, Window,
};

/// One-sided operations involve no code of the peer's. Over shared memory and RDMA it need not even
/// be polling. **Over TCP it must be**, since its endpoint carries them out.
///
/// Each that is taken ends in exactly one [`Event::Done`] with its `token`. A
/// write lands before any later operation or message of the connection. Nothing else is ordered:
/// to act on what a read or an atomic found, wait for its event.
///
/// They fail at once with [`Error::Full`], [`Error::Closed`], [`Error::OutOfBounds`],
/// [`Error::Denied`], [`Error::Revoked`], [`Error::ForeignBuffer`] or [`Error::Misaligned`].
#[allow(clippy::missing_errors_doc)]
impl Endpoint {
    /// Fills `into` from the window at `offset`. The buffer comes back in the event.
    #[inline]
    pub fn read(
        &mut self,
        window: &RemoteWindow,
        offset: usize,
        into: Buf,
        token: u64,
    ) -> Result<(), Refused<Buf>> {
        self.copy((window, offset, token), into, Rights::READ, None, |_, into| {
            Ok(Action::Read(into))
        })
    }

    /// Writes `from` into the window at `offset`. The peer is not told, and a card may place the
    /// bytes in any order. A received message that has to be copied may get [`Error::PoolEmpty`].
    #[inline]
    pub fn write<B: Payload>(
        &mut self,
        window: &RemoteWindow,
        offset: usize,
        from: B,
        token: u64,
    ) -> Result<(), Refused<B>> {
        self.copy((window, offset, token), from, Rights::WRITE, None, write_action)
    }

    /// As [`write`](Self::write), and once every byte has landed the peer gets
    /// [`Event::Notified`](crate::Event::Notified) with `notice`, in order with messages.
    pub fn write_notify<B: Payload>(
        &mut self,
        window: &RemoteWindow,
        offset: usize,
        from: B,
        notice: u32,
        token: u64,
    ) -> Result<(), Refused<B>> {
        self.copy((window, offset, token), from, Rights::WRITE, Some(notice), write_action)
    }

    /// Stores `new` in the 8-byte word at `offset` if that holds `expected`.
    pub fn compare_swap(
        &mut self,
        window: &RemoteWindow,
        offset: usize,
        expected: u64,
        new: u64,
        token: u64,
    ) -> Result<()> {
        self.atomic((window, offset, token), Action::CompareSwap { expected, new })
    }

    /// Adds to the 8-byte word at `offset`, wrapping.
    pub fn fetch_add(
        &mut self,
        window: &RemoteWindow,
        offset: usize,
        add: u64,
        token: u64,
    ) -> Result<()> {
        self.atomic((window, offset, token), Action::FetchAdd(add))
    }
}

#[inline(always)]
fn write_action<B: Payload>(connections: &mut Connections, from: B) -> Result<Action, Refused<B>> {
    connections.take_payload(from).map(Action::Write)
}

/// Where in which window an operation is, and its token.
type Aim<'a> = (&'a RemoteWindow, usize, u64);

impl Endpoint {
    /// Takes `len` bytes at `offset` of a same-host peer's window, for any thread to use with
    /// `rights`. It counts as one operation of that length, and has no event.
    ///
    /// # Errors
    ///
    /// As [`read`](Self::read). It is [`Error::Denied`] over RDMA and TCP, and unless the window has
    /// [`Rights::DIRECT`].
    pub fn direct(
        &mut self,
        window: &RemoteWindow,
        offset: usize,
        len: usize,
        rights: Rights,
    ) -> Result<Direct> {
        check_range(offset, len, window.size())?;
        let index = self.check_access(window, rights | Rights::DIRECT)?;
        let mapping = self.connections.link(index).ok_or(Error::Closed)?.map_window(&window.key)?;
        self.connections.count_operation(index, len);
        Ok(Direct { mapping, range: offset..offset + len, rights, origin: self.connections.origin })
    }

    /// Reads pieces of a peer's window straight into one of this side's, which needs no rights and
    /// may be [adopted](Window::adopt). Pieces that adjoin on both sides are merged.
    ///
    /// It ends in one [`Event::Transferred`] with `token`, which comes only when nothing can touch
    /// `local` any more, also after a failure. It goes a little each poll, so messages and other
    /// operations pass it. A connection's transfers end in the order they began.
    ///
    /// # Errors
    ///
    /// As [`read`](Self::read); [`Error::Invalid`](crate::Error::Invalid) if two pieces would land
    /// on the same byte; and [`Error::Limit`](crate::Error::Limit) above [`Piece::MAX_COUNT`].
    /// Nothing has been moved then.
    pub fn read_many(
        &mut self,
        remote: &RemoteWindow,
        local: &Window,
        pieces: &[Piece],
        token: u64,
    ) -> Result<()> {
        self.begin_transfer(Direction::Read, (remote, local), pieces, token)
    }

    /// As [`read_many`](Self::read_many), from this side's window to the peer's. To tell the peer,
    /// send a message after the event.
    ///
    /// # Errors
    ///
    /// As [`read_many`](Self::read_many).
    pub fn write_many(
        &mut self,
        remote: &RemoteWindow,
        local: &Window,
        pieces: &[Piece],
        token: u64,
    ) -> Result<()> {
        self.begin_transfer(Direction::Write, (remote, local), pieces, token)
    }

    /// The bytes that the transfer with this token has moved so far, unless it has ended.
    pub fn transfer_progress(&self, conn: ConnId, token: u64) -> Option<usize> {
        let link = self.connections.slots[self.connections.find(conn)?].link.as_ref()?;
        let mut unfinished = (0..).map_while(|at| link.transfer(at));
        unfinished.find(|transfer| transfer.token == token).map(|transfer| transfer.moved)
    }

    fn begin_transfer(
        &mut self,
        direction: Direction,
        (remote, local): (&RemoteWindow, &Window),
        pieces: &[Piece],
        token: u64,
    ) -> Result<()> {
        local.check_origin()?;
        let right = if direction == Direction::Read { Rights::READ } else { Rights::WRITE };
        let index = self.check_access(remote, right)?;
        let conn = &mut self.connections.slots[index];
        if conn.details.transfers_left == 0 {
            return Err(conn.refuse(Wants::TRANSFER));
        }
        let transfer = Transfer::new(token, direction, (remote.key, local), pieces)?;
        conn.details.transfers_left -= 1;
        self.connections.count_operation(index, transfer.total);
        self.connections.nudge(index);
        self.connections.link(index).expect("it has a window").begin_transfer(transfer);
        Ok(())
    }

    #[inline(always)]
    fn copy<B: Payload>(
        &mut self,
        aim: Aim<'_>,
        buf: B,
        right: Rights,
        notice: Option<u32>,
        action: impl FnOnce(&mut Connections, B) -> Result<Action, Refused<B>>,
    ) -> Result<(), Refused<B>> {
        let len = buf.as_ref().len();
        if let Err(error) = self.admit_copy(aim, &buf, right, notice.is_some()) {
            return Err(Refused { error, buf });
        }
        let action = action(&mut self.connections, buf)?;
        self.start(aim, len, action, notice);
        Ok(())
    }

    #[inline(always)]
    fn admit_copy(
        &mut self,
        (window, offset, _): Aim<'_>,
        buf: &impl Payload,
        right: Rights,
        notifies: bool,
    ) -> Result<()> {
        let len = buf.as_ref().len();
        check_range(offset, len, window.size())?;
        Error::check_len(len, MAX_MESSAGE, "split the operation")?;
        self.connections.account.check_own(buf)?;
        self.admit_operation(window, right, notifies)
    }

    fn atomic(&mut self, aim @ (window, offset, _): Aim<'_>, action: Action) -> Result<()> {
        check_word(offset, window.size())?;
        self.admit_operation(window, Rights::ATOMIC, false)?;
        self.start(aim, 8, action, None);
        Ok(())
    }

    #[inline(always)]
    fn admit_operation(
        &mut self,
        window: &RemoteWindow,
        right: Rights,
        notifies: bool,
    ) -> Result<()> {
        let index = self.check_access(window, right)?;
        let conn = &mut self.connections.slots[index];
        if dispatch!(&mut conn.link, link: L => link.can_start()) != Some(true) {
            return Err(conn.refuse(Wants::OPERATION));
        }
        if notifies && !conn.has_room() {
            return Err(conn.refuse(Wants::FRAME));
        }
        Ok(())
    }

    /// Returns the index of the window's connection.
    #[inline(always)]
    fn check_access(&mut self, window: &RemoteWindow, right: Rights) -> Result<usize> {
        let index = self.connections.usable(window.conn)?;
        let (conn, key) = (&mut self.connections.slots[index], &window.key);
        if conn.link.is_none() {
            return Err(Error::Closed);
        }
        if !key.rights.contains(right) {
            return Err(Error::Denied("the window's rights do not allow this operation"));
        }
        if right != Rights::WRITE && !conn.terms.can_read {
            return Err(Error::Denied(
                "the peer has set rdma.remote_reads = false, so its windows can only be written",
            ));
        }
        dispatch!(&mut conn.link, link: L => link.check_access(key, right)).transpose()?;
        if conn.details.grants.has_remote(key) { Ok(index) } else { Err(Error::Revoked) }
    }

    #[inline(always)]
    fn start(
        &mut self,
        (window, offset, token): Aim<'_>,
        len: usize,
        action: Action,
        notice: Option<u32>,
    ) {
        let (index, operation) =
            (window.conn.index(), Operation { token, key: window.key, offset, action, notice });
        self.connections.start_operation(index, operation);
        self.connections.count_operation(index, len);
    }
}

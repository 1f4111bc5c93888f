//! The descriptors of a connection: its socket, and the eventfds that wake each side.
//!
//! The client's first packet is its bare hello. `docs/wire-formats.md` lists the descriptors that the others carry.
//!
//! ```text
//!           0   1      2        3            7
//! accept    | 1 | the server's hello ...
//! refuse    | 2 | a refusal ...
//! confirm   | 3 |
//! window    | 4 | slot | rights | generation |
//! farewell  | 5 |
//! ring      | 6 | log₂ |
//! ```

use std::io::{IoSlice, IoSliceMut};
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::Arc;

use rustix::event::{EventfdFlags, PollFd, PollFlags, Timespec};
use rustix::io::Errno;
use rustix::net::{
    AddressFamily, RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, ReturnFlags,
    SendAncillaryBuffer, SendAncillaryMessage, SendFlags, Shutdown, SocketFlags, SocketType,
};
use sidelane_mempool::fork::CloseOnFork;

use crate::base::{EDGES, Watched, new_eventfd};
use crate::transport::Local;
use crate::wire::WindowKey;
use crate::wire::refusal::Refusal;
use crate::{CloseReason, ConnId, Error, Transport, Window};

// The first byte of every packet but the client's hello.
pub(super) const ACCEPT: u8 = 1;
pub(super) const REFUSE: u8 = 2;
pub(super) const CONFIRM: u8 = 3;
pub(super) const WINDOW: u8 = 4;
pub(super) const FAREWELL: u8 = 5;
/// Since version 2.
pub(super) const RING: u8 = 6;

/// A segment, a pool, an eventfd, a window, the word to knock on and a large ring.
const MAX_FILES: usize = 6;
const MAX_PACKET: usize = 256;
const ANON_INODE_FS_MAGIC: rustix::fs::FsWord = 0x0904_1934;
const FLAGS: SocketFlags = SocketFlags::CLOEXEC.union(SocketFlags::NONBLOCK);

pub(super) fn create() -> rustix::io::Result<CloseOnFork<OwnedFd>> {
    CloseOnFork::open(|| {
        rustix::net::socket_with(AddressFamily::UNIX, SocketType::SEQPACKET, FLAGS, None)
    })
}

/// A forked child gets no copy, which would hide this process's death from the peer.
pub(crate) struct Socket(pub(super) CloseOnFork<OwnedFd>);

pub(super) enum Received {
    Packet(Vec<u8>, Vec<OwnedFd>),
    Nothing,
    HangUp,
}

impl Socket {
    pub(super) fn accept(listener: impl AsFd) -> rustix::io::Result<Self> {
        CloseOnFork::open(|| rustix::net::accept_with(listener, FLAGS)).map(Self)
    }

    pub(super) fn send(&self, bytes: &[u8], files: &[BorrowedFd<'_>]) -> rustix::io::Result<()> {
        let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(MAX_FILES))];
        let mut control = SendAncillaryBuffer::new(&mut space);
        if !files.is_empty() {
            control.push(SendAncillaryMessage::ScmRights(files));
        }
        let flags = SendFlags::NOSIGNAL | SendFlags::DONTWAIT;
        rustix::net::sendmsg(self, &[IoSlice::new(bytes)], &mut control, flags).map(drop)
    }

    pub(super) fn receive(&self) -> Result<Received, CloseReason> {
        let mut bytes = vec![0; MAX_PACKET];
        let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(MAX_FILES))];
        let mut control = RecvAncillaryBuffer::new(&mut space);
        let flags = RecvFlags::CMSG_CLOEXEC | RecvFlags::DONTWAIT;
        let message = match rustix::net::recvmsg(
            self,
            &mut [IoSliceMut::new(&mut bytes)],
            &mut control,
            flags,
        ) {
            Ok(message) if message.bytes > 0 => message,
            // A reset is reported once, ahead of packets that can still be read.
            Err(Errno::AGAIN | Errno::INTR | Errno::CONNRESET) => return Ok(Received::Nothing),
            Ok(_) if self.has_hung_up() => return Ok(Received::HangUp),
            Ok(_) => return Err(CloseReason::Protocol("an empty packet came on the socket")),
            Err(cause) => return Err(Error::os("read from the peer's socket", cause).into()),
        };
        let files = control.drain().flat_map(|message| match message {
            RecvAncillaryMessage::ScmRights(files) => files.collect(),
            _ => Vec::new(),
        });
        let files: Vec<OwnedFd> = files.collect();
        if message.flags.contains(ReturnFlags::CTRUNC) && files.len() < MAX_FILES {
            return Err(Error::os("take the peer's descriptors", Errno::MFILE).into());
        }
        bytes.truncate(message.bytes);
        Ok(Received::Packet(bytes, files))
    }

    /// Whether the peer has closed its end or its writing, whatever is still unread.
    pub(super) fn has_hung_up(&self) -> bool {
        let mut socket = [PollFd::new(self, PollFlags::RDHUP)];
        let _ = rustix::event::poll(&mut socket, Some(&Timespec::default()));
        socket[0].revents().intersects(PollFlags::RDHUP | PollFlags::HUP)
    }

    pub(crate) fn refuse(&self, refusal: &Refusal) {
        let _ = self.send(&[&[REFUSE], &refusal.encode()[..]].concat(), &[]);
    }

    /// Tells the peer that the connection is over, though we may still hold some of its pool.
    pub(super) fn say_farewell(&self) {
        let _ = self.send(&[FAREWELL], &[]);
    }

    /// A peer that has gone is no failure here, since its hang-up says more.
    pub(super) fn pass_window(&self, window: Option<&Window>, key: WindowKey) -> Result<(), Error> {
        let packet =
            [&[WINDOW, key.slot, key.rights.bits()], &key.generation.to_le_bytes()[..]].concat();
        let file = window.map(Window::file).transpose()?;
        match self.send(&packet, file.as_ref().map(|file| file.as_fd()).as_slice()) {
            Ok(()) | Err(Errno::PIPE | Errno::CONNRESET) => Ok(()),
            Err(cause) => Err(Error::os("pass a window to the peer", cause)),
        }
    }

    /// Tells the peer that we hold nothing of its pool, and never will again.
    pub(super) fn release(&self) {
        let _ = rustix::net::shutdown(self, Shutdown::Write);
    }
}

impl AsFd for Socket {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

impl Drop for Socket {
    fn drop(&mut self) {
        // Closing is not enough while a program that is being spawned has a copy.
        if self.0.is_exclusive() {
            self.release();
        }
    }
}

/// A pipe or a file in an eventfd's place could block the caller or raise a signal.
pub(super) fn check_doorbell(doorbell: &OwnedFd) -> Result<(), CloseReason> {
    let fail = |cause| Error::os("take the peer's eventfd", cause);
    if rustix::fs::fstatfs(doorbell).map_err(fail)?.f_type != ANON_INODE_FS_MAGIC {
        return Err(CloseReason::Protocol("the peer's wake-up descriptor is no eventfd"));
    }
    Ok(rustix::io::ioctl_fionbio(doorbell, true).map_err(fail)?)
}

pub(super) struct Doorbells {
    _ours: Watched<OwnedFd>,
    theirs: OwnedFd,
}

impl Doorbells {
    /// An eventfd that wakes the endpoint for this connection.
    pub(super) fn ours(local: &Local, conn: ConnId) -> Result<Watched<OwnedFd>, Error> {
        let token = Local::token(Transport::Shm, conn.index());
        let doorbell = Arc::new(new_eventfd(0, EventfdFlags::empty())?);
        Watched::new(&local.epoll, doorbell, token, EDGES)
            .map_err(|cause| Error::os("watch an eventfd", cause))
    }

    pub(super) fn new(ours: Watched<OwnedFd>, theirs: OwnedFd) -> Result<Self, CloseReason> {
        check_doorbell(&theirs)?;
        Ok(Self { _ours: ours, theirs })
    }

    #[cold]
    pub(super) fn ring(&self) {
        // A failure leaves only the peer that caused it asleep.
        let _ = rustix::io::write(&self.theirs, &1_u64.to_ne_bytes());
    }
}

//! What byte streams share on every transport.

use std::io::{self, IoSlice, IoSliceMut};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

use rustix::event::EventfdFlags;
use sidelane_mempool::Mapping;

use crate::base::new_eventfd;
use crate::{CloseReason, Result};

/// A copy is published in pieces of this size, so that the other side can work meanwhile.
pub(crate) const PIECE: usize = 64 << 10;

/// An eventfd that is always readable, and gives every edge-triggered epoll an edge at each ring.
/// So any number of threads and processes can wait on it, and nobody drains it.
pub(crate) struct StreamDoorbell(pub(crate) OwnedFd);

impl StreamDoorbell {
    pub(crate) fn new() -> Result<Self> {
        new_eventfd(1, EventfdFlags::empty()).map(Self)
    }

    /// Adding zero cannot block, whatever a peer has done to the counter.
    #[cold]
    pub(crate) fn ring(&self) {
        let _ = rustix::io::write(&self.0, &0_u64.to_ne_bytes());
    }
}

impl AsFd for StreamDoorbell {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

/// What to wait for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Interest {
    /// Bytes, their end, or an error.
    Read,
    /// Room, or an error.
    Write,
}

/// How a stream's peer went.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum End {
    /// It closed the stream.
    Closed,
    /// Its process let go of the stream without a word, having read all that it was sent.
    Vanished,
    /// It aborted, broke the protocol, or was lost with bytes that may not have arrived.
    Reset,
}

/// A stream's state at one moment.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Status {
    /// The bytes that can be read now.
    pub unread: usize,
    /// The bytes that have arrived since the start.
    pub received: u64,
    /// Whether a write would take a fair amount.
    pub has_room: bool,
    /// Whether either side has shut the direction towards this one.
    pub is_read_shut: bool,
    /// Whether this side has shut its writing.
    pub is_write_shut: bool,
    /// How the peer went, if it has.
    pub end: Option<End>,
}

impl Status {
    pub(crate) const RESET: Self = Self {
        unread: 0,
        received: 0,
        has_room: false,
        is_read_shut: false,
        is_write_shut: false,
        end: Some(End::Reset),
    };

    /// Whether that kind of call would do something other than block.
    #[inline]
    pub fn is_ready(&self, interest: Interest) -> bool {
        self.end.is_some()
            || match interest {
                Interest::Read => self.unread > 0 || self.is_read_shut,
                Interest::Write => self.has_room || self.is_write_shut,
            }
    }
}

/// The next unread bytes that lie together in a receive buffer.
pub(crate) struct Front<'a> {
    pub(crate) memory: &'a Mapping,
    pub(crate) offset: usize,
    pub(crate) len: usize,
    /// How many bytes the stream has given before these.
    pub(crate) position: u64,
}

pub(crate) fn would_block<T>() -> io::Result<T> {
    Err(io::ErrorKind::WouldBlock.into())
}

#[cold]
pub(crate) fn broken_pipe<T>(is_ours: bool) -> io::Result<T> {
    Err(if is_ours { CloseReason::Local } else { CloseReason::PeerClosed }.into())
}

/// A ring of bytes in a mapping. Its size is a power of two.
#[derive(Clone, Copy)]
pub(crate) struct Span {
    pub(crate) start: usize,
    pub(crate) size: usize,
}

impl Span {
    /// Where a position is, and how many of `len` bytes follow it without wrapping.
    #[inline(always)]
    pub(crate) fn run(self, position: u64, len: usize) -> (usize, usize) {
        let offset = position as usize & (self.size - 1);
        (self.start + offset, len.min(self.size - offset))
    }

    /// Copies up to `most` bytes from `position` on, and reports the count so far after each piece.
    #[inline(always)]
    pub(crate) fn scatter(
        self,
        memory: &Mapping,
        (position, most): (u64, usize),
        into: &mut [IoSliceMut<'_>],
        mut copied: impl FnMut(usize),
    ) -> usize {
        let mut done = 0;
        for slice in into {
            let mut rest = &mut slice[..];
            while done < most && !rest.is_empty() {
                let wanted = rest.len().min(most - done).min(PIECE);
                let (offset, len) = self.run(position.wrapping_add(done as u64), wanted);
                let (piece, later) = rest.split_at_mut(len);
                memory.read(offset, piece);
                (rest, done) = (later, done + len);
                copied(done);
            }
        }
        done
    }
}

/// The bytes of several slices, taken in order.
pub(crate) struct Gather<'a> {
    current: &'a [u8],
    later: std::slice::Iter<'a, IoSlice<'a>>,
    pub(crate) left: usize,
}

impl<'a> Gather<'a> {
    #[inline(always)]
    pub(crate) fn new(slices: &'a [IoSlice<'a>]) -> Self {
        let left = slices.iter().fold(0_usize, |sum, slice| sum.saturating_add(slice.len()));
        Self { current: &[], later: slices.iter(), left }
    }

    /// Copies the next `len` bytes, which must be left.
    #[inline(always)]
    pub(crate) fn copy_to(&mut self, memory: &Mapping, mut offset: usize, len: usize) {
        let end = offset + len;
        while offset < end {
            if self.current.is_empty() {
                self.current = self.later.next().expect("so many bytes are left");
            }
            let (piece, rest) = self.current.split_at(self.current.len().min(end - offset));
            memory.write(offset, piece);
            (self.current, offset) = (rest, offset + piece.len());
        }
        self.left -= len;
    }
}

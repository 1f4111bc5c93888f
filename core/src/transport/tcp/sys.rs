//! The calls into the C library that no safe wrapper offers. They do not go through `rustix`, which
//! would bypass a preloaded stack such as Onload or XLIO.
//!
//! Invariant: a [`Source`] can be read, and a [`Sink`] written, for as long as its lifetime lasts.
#![allow(unsafe_code)]

use std::marker::PhantomData;
use std::mem::MaybeUninit;
use std::ops::Range;
use std::os::fd::{AsRawFd, BorrowedFd, FromRawFd, OwnedFd};
use std::{io, mem, slice};

use libc::c_int;
use memmap2::{MmapMut, UncheckedAdvice};
use sidelane_mempool::{Access, Mapping};

/// Bytes for the kernel to read. A window's may change meanwhile, so they cannot be a slice.
#[repr(transparent)]
pub(super) struct Source<'a>(libc::iovec, PhantomData<&'a [u8]>);

/// Room for the kernel to write to.
#[repr(transparent)]
pub(super) struct Sink<'a>(libc::iovec, PhantomData<&'a mut [u8]>);

fn part_of(mapping: &Mapping, range: Range<usize>) -> libc::iovec {
    assert!(range.start <= range.end && range.end <= mapping.size());
    libc::iovec {
        iov_base: mapping.as_ptr().wrapping_add(range.start).cast(),
        iov_len: range.len(),
    }
}

impl<'a> Source<'a> {
    #[inline]
    pub(super) fn bytes(bytes: &'a [u8]) -> Self {
        let iov_base = bytes.as_ptr().cast_mut().cast();
        Self(libc::iovec { iov_base, iov_len: bytes.len() }, PhantomData)
    }

    pub(super) fn mapped(mapping: &'a Mapping, range: Range<usize>) -> Self {
        Self(part_of(mapping, range), PhantomData)
    }
}

impl<'a> Sink<'a> {
    #[inline]
    pub(super) fn bytes(bytes: &'a mut [u8]) -> Self {
        Self(libc::iovec { iov_base: bytes.as_mut_ptr().cast(), iov_len: bytes.len() }, PhantomData)
    }

    pub(super) fn mapped(mapping: &'a Mapping, range: Range<usize>) -> Self {
        assert_eq!(mapping.access(), Access::ReadWrite);
        Self(part_of(mapping, range), PhantomData)
    }
}

fn checked(outcome: isize) -> io::Result<usize> {
    outcome.try_into().map_err(|_| io::Error::last_os_error())
}

fn message_of(vectors: *mut libc::iovec, count: usize) -> libc::msghdr {
    // SAFETY: it holds only integers and pointers, for which zero means none.
    let mut message: libc::msghdr = unsafe { mem::zeroed() };
    (message.msg_iov, message.msg_iovlen) = (vectors, count as _);
    message
}

/// Never raises `SIGPIPE`. One source takes the call that has less to copy in.
#[inline]
pub(super) fn send(socket: BorrowedFd<'_>, sources: &[Source<'_>]) -> io::Result<usize> {
    let (socket, flags) = (socket.as_raw_fd(), libc::MSG_NOSIGNAL | libc::MSG_DONTWAIT);
    // SAFETY: each source is an `iovec` of readable bytes, and the kernel changes none of them.
    checked(unsafe {
        match sources {
            [Source(only, _)] => libc::send(socket, only.iov_base, only.iov_len, flags),
            _ => {
                let message = message_of(sources.as_ptr().cast_mut().cast(), sources.len());
                libc::sendmsg(socket, &raw const message, flags)
            }
        }
    })
}

#[inline]
pub(super) fn receive(socket: BorrowedFd<'_>, sinks: &mut [Sink<'_>]) -> io::Result<usize> {
    receive_with(socket, sinks, 0)
}

/// As [`receive`], but the bytes stay in the socket.
pub(super) fn peek(socket: BorrowedFd<'_>, sinks: &mut [Sink<'_>]) -> io::Result<usize> {
    receive_with(socket, sinks, libc::MSG_PEEK)
}

#[inline]
fn receive_with(socket: BorrowedFd<'_>, sinks: &mut [Sink<'_>], flags: c_int) -> io::Result<usize> {
    let (socket, flags) = (socket.as_raw_fd(), flags | libc::MSG_DONTWAIT);
    // SAFETY: each sink is an `iovec` of writable bytes, to which no other slice refers.
    checked(unsafe {
        match sinks {
            [Sink(only, _)] => libc::recv(socket, only.iov_base, only.iov_len, flags),
            _ => {
                let mut message = message_of(sinks.as_mut_ptr().cast(), sinks.len());
                libc::recvmsg(socket, &raw mut message, flags)
            }
        }
    })
}

/// Whether a read would find bytes, an end or an error.
pub(super) fn is_readable(socket: BorrowedFd<'_>) -> bool {
    let mut entry = libc::pollfd { fd: socket.as_raw_fd(), events: libc::POLLIN, revents: 0 };
    // SAFETY: the kernel reads and writes one entry.
    unsafe { libc::poll(&raw mut entry, 1, 0) != 0 }
}

pub(super) fn set_tcp_option(
    socket: BorrowedFd<'_>,
    option: c_int,
    value: c_int,
) -> io::Result<()> {
    let (value, len) = ((&raw const value).cast(), size_of::<c_int>() as libc::socklen_t);
    // SAFETY: the kernel reads `len` bytes, which the value has.
    let status = unsafe { libc::setsockopt(socket.as_raw_fd(), libc::SOL_TCP, option, value, len) };
    checked(status as isize).map(drop)
}

/// What a kernel does not report is 0.
pub(super) fn tcp_info(socket: BorrowedFd<'_>) -> libc::tcp_info {
    let mut len = size_of::<libc::tcp_info>() as libc::socklen_t;
    // SAFETY: it holds only integers, and the kernel writes at most `len` bytes of it.
    unsafe {
        let mut info: libc::tcp_info = mem::zeroed();
        let into = (&raw mut info).cast();
        libc::getsockopt(socket.as_raw_fd(), libc::SOL_TCP, libc::TCP_INFO, into, &raw mut len);
        info
    }
}

pub(super) fn epoll_create() -> io::Result<OwnedFd> {
    // SAFETY: it takes no pointer.
    let epoll = checked(unsafe { libc::epoll_create1(libc::EPOLL_CLOEXEC) } as isize)?;
    // SAFETY: the descriptor is new, and has no other owner.
    Ok(unsafe { OwnedFd::from_raw_fd(epoll as c_int) })
}

pub(super) fn epoll_control(
    epoll: &OwnedFd,
    operation: c_int,
    socket: BorrowedFd<'_>,
    mut event: libc::epoll_event,
) -> io::Result<()> {
    let (epoll, socket) = (epoll.as_raw_fd(), socket.as_raw_fd());
    // SAFETY: the event is valid during the call.
    checked(unsafe { libc::epoll_ctl(epoll, operation, socket, &raw mut event) } as isize).map(drop)
}

/// What is ready now.
#[inline]
pub(super) fn epoll_ready<'a>(
    epoll: &OwnedFd,
    room: &'a mut [MaybeUninit<libc::epoll_event>],
) -> &'a [libc::epoll_event] {
    let (events, most) = (room.as_mut_ptr().cast(), room.len() as c_int);
    // SAFETY: the kernel fills in as many events as it says, and no more than there is room for.
    unsafe {
        let count = libc::epoll_wait(epoll.as_raw_fd(), events, most, 0);
        slice::from_raw_parts(events, count.max(0) as usize)
    }
}

/// Gives the pages of a range of anonymous memory back to the kernel. They then read as zeros.
pub(super) fn release_pages(memory: &mut MmapMut, range: Range<usize>) {
    assert!(range.end <= memory.len());
    // SAFETY: the borrow is exclusive, so nothing refers to the bytes that change.
    let _ = unsafe {
        memory.unchecked_advise_range(UncheckedAdvice::DontNeed, range.start, range.len())
    };
}

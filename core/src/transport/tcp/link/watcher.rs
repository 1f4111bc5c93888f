//! Which epoll set has a link's socket.
//!
//! Each set that an arrival has to tell delays it: by 3.6% of a round trip for the two that usually
//! do, and by 5% for the second if it ends a sleep. A socket that is read every turn needs neither.

use std::io;
use std::os::fd::AsFd;

use super::{Link, Writing};
use crate::Transport;
use crate::transport::Local;
use crate::transport::tcp::sys;

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Watcher {
    /// The set of the endpoint's sockets.
    Sockets,
    /// The set on which the endpoint sleeps, which also has that one.
    Endpoint,
    Nobody,
}

impl Link {
    #[inline]
    pub(crate) fn is_in_set(&self) -> bool {
        self.watcher == Watcher::Sockets
    }

    /// The poller reads it every turn from now on, until it has it [rejoin](Self::rejoin_set).
    pub(crate) fn leave_sets(&mut self) {
        match std::mem::replace(&mut self.watcher, Watcher::Nobody) {
            Watcher::Sockets => self.set.remove(&self.socket),
            Watcher::Endpoint => drop(self.tell_endpoint(libc::EPOLL_CTL_DEL)),
            Watcher::Nobody => {}
        }
    }

    /// Says whether the link is still working.
    pub(crate) fn rejoin_set(&mut self) -> bool {
        if !self.is_in_set() && !self.is_halted {
            self.leave_sets();
            let outcome = self.set.add(&*self.socket, self.index);
            self.note_watcher(Watcher::Sockets, outcome);
        }
        !self.is_halted
    }

    /// Has an arrival end the endpoint's sleep, for a link that has left the set. Says whether the
    /// endpoint may sleep now.
    pub(crate) fn arm_alone(&mut self) -> bool {
        if self.watcher == Watcher::Nobody {
            let outcome = self.tell_endpoint(libc::EPOLL_CTL_ADD);
            self.note_watcher(Watcher::Endpoint, outcome);
        }
        !self.is_halted && !sys::is_readable(self.socket.as_fd())
    }

    pub(super) fn set_writing(&mut self, writing: Writing) {
        self.writing = writing;
        if !self.rejoin_set() {
            return;
        }
        let watch = self.set.watch_for_room(&self.socket, self.index, writing == Writing::Waiting);
        if let (Err(cause), true) = (watch, writing != Writing::Over) {
            self.stop_writing(cause);
        }
    }

    fn tell_endpoint(&self, operation: i32) -> io::Result<()> {
        let (events, token) = (libc::EPOLLIN as u32, Local::token(Transport::Tcp, 0));
        let event = libc::epoll_event { events, u64: token };
        sys::epoll_control(&self.local.epoll, operation, self.socket.as_fd(), event)
    }

    fn note_watcher(&mut self, watcher: Watcher, outcome: io::Result<()>) {
        match outcome {
            Ok(()) => self.watcher = watcher,
            Err(cause) => self.fail(crate::Error::os("watch a socket", cause).into()),
        }
    }
}

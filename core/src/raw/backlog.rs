//! A listener for a foreign protocol, and what the control thread has for its owner to take.

use std::collections::VecDeque;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::{Arc, Mutex};

use rustix::event::EventfdFlags;

use crate::base::lock;
use crate::base::{Tally, Ticket, new_eventfd};
use crate::control::{Control, Server};
use crate::wire::pattern::Pattern;
use crate::wire::refusal::Refusal;
use crate::{Address, Config, Listener, Request, Result};

struct Waiting<T> {
    items: Mutex<VecDeque<(T, Ticket)>>,
    /// Readable while there are any.
    count: OwnedFd,
}

/// One client's place in a backlog, held from its request on.
pub(crate) struct BacklogEntry<T>(Arc<Waiting<T>>, Ticket);

impl<T> BacklogEntry<T> {
    pub(crate) fn fill(self, item: T) {
        let Self(queue, ticket) = self;
        lock(&queue.items).push_back((item, ticket));
        let _ = rustix::io::write(&queue.count, &1_u64.to_ne_bytes());
    }
}

/// Listens until it drops. Its descriptor is readable while it holds anything.
pub(crate) struct Backlog<T> {
    pub(crate) listener: Listener,
    queue: Arc<Waiting<T>>,
    pub(super) control: Arc<Control>,
}

impl<T: Send + 'static> Backlog<T> {
    /// `answer` runs on the control thread, for each request that matches and has a place.
    pub(crate) fn listen(
        address: Address,
        pattern: Pattern,
        config: &Config,
        answer: impl Fn(Request, BacklogEntry<T>) + Send + Sync + 'static,
    ) -> Result<Self> {
        let count = new_eventfd(0, EventfdFlags::SEMAPHORE)?;
        let queue = Arc::new(Waiting { items: Mutex::default(), count });
        let (theirs, places, limit) =
            (queue.clone(), Tally::default(), config.settings.pending_requests);
        let server = Server::Foreign(Arc::new(move |mut request| match places.count() < limit {
            true => answer(request, BacklogEntry(theirs.clone(), places.ticket())),
            false => request.refuse(Refusal::crowded(limit)),
        }));
        let control = Control::shared()?;
        let listen =
            control.commands.prepare_listen(address, pattern, config.settings.clone(), server)?;
        Ok(Self { listener: control.commands.listen(listen)?, queue, control })
    }

    pub(crate) fn pop(&self) -> Option<T> {
        rustix::io::read(&self.queue.count, &mut [0; 8]).ok()?;
        lock(&self.queue.items).pop_front().map(|(item, _)| item)
    }
}

impl<T> Drop for Backlog<T> {
    fn drop(&mut self) {
        self.listener.close();
    }
}

impl<T> AsFd for Backlog<T> {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.queue.count.as_fd()
    }
}

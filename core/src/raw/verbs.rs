//! Raw connections, on a queue pair that stands alone.

use std::collections::VecDeque;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::Arc;
use std::time::Duration;

use super::Buffers;
use super::session::{self, HandOver, Protocol};
use crate::base::{WAIT_BATCH, new_epoll, wait};
use crate::config::Settings;
use crate::transport::verbs::{Arrival, Bare, Dimensions};
use crate::{Address, CloseReason, Config, Error, Request, Result};

/// The send queue's depth. More would keep more short messages in flight, for more pinned memory.
const SENDS: usize = 64;
/// The room for sending, in longest messages.
const OUTBOX: usize = 4;

pub(super) struct Connection {
    bare: Bare,
    buffers: Buffers,
    arrivals: VecDeque<Arrival>,
    /// Each unacknowledged send, and where it starts. Positions run on through the outbox's laps.
    in_flight: VecDeque<(u64, usize)>,
    next_position: usize,
    /// Something has happened that the caller may not have acted on.
    has_news: bool,
    epoll: OwnedFd,
}

fn protocol(Buffers { count, len }: Buffers, hello: Vec<u8>, settings: Arc<Settings>) -> Protocol {
    let private_len = (count + OUTBOX) * len;
    let dimensions =
        Dimensions { sends: SENDS, receives: count, receive_len: len, private_len, exposed_len: 0 };
    Protocol { dimensions, hello: Box::new(move |_| hello.clone()), settings }
}

impl Connection {
    fn new(bare: Bare, buffers: Buffers) -> Result<Self> {
        let (doorbell, queue) = bare.descriptors();
        let epoll = new_epoll([(0, doorbell.as_fd()), (0, queue.as_fd())])?;
        let (arrivals, in_flight) = Default::default();
        Ok(Self { bare, buffers, arrivals, in_flight, next_position: 0, has_news: false, epoll })
    }

    pub(super) fn accept(request: Request, buffers: Buffers, config: &Config) -> Result<Self> {
        let protocol = protocol(buffers, Vec::new(), config.settings.clone());
        match session::await_made(|owner| {
            session::accept(request, protocol, HandOver::Early, move |made| _ = owner.send(made))
        }) {
            Ok((bare, _)) => Self::new(bare, buffers),
            Err(CloseReason::Failed(error)) => Err(error),
            Err(reason) => Err(Error::Disconnected(reason.into())),
        }
    }

    pub(super) fn connect(
        address: &Address,
        private_data: &[u8],
        buffers: Buffers,
        config: &Config,
    ) -> Result<Self> {
        let made = session::connect(
            address,
            protocol(buffers, private_data.to_vec(), config.settings.clone()),
        );
        Self::new(made.map_err(|why| Error::Disconnected(why.into()))?.0, buffers)
    }

    fn poll(&mut self) {
        self.has_news |= self.bare.poll(|_, arrival| self.arrivals.push_back(arrival));
        while self.in_flight.front().is_some_and(|(send, _)| self.bare.qp.has_completed(*send)) {
            self.in_flight.pop_front();
        }
    }

    /// The position for a message, which never wraps. One slot stays free for a heartbeat.
    fn room_for(&self, len: usize) -> Option<usize> {
        let (size, next) = (OUTBOX * self.buffers.len, self.next_position);
        let start = if next % size + len > size { next.next_multiple_of(size) } else { next };
        let oldest = self.in_flight.front().map_or(start, |(_, position)| *position);
        (start + len - oldest <= size && self.bare.qp.free_slots() > 1).then_some(start)
    }

    pub(super) fn send(&mut self, message: &[u8]) -> Result<()> {
        let (len, limit) = (message.len(), self.buffers.len);
        Error::check_len(len, limit, "use longer buffers")?;
        if self.room_for(len).is_none() {
            self.poll();
        }
        if let Some(reason) = self.bare.qp.failure() {
            return Err(Error::Disconnected(reason.clone().into()));
        }
        let position = self.room_for(len).ok_or(Error::Full)?;
        let offset = self.buffers.count * limit + position % (OUTBOX * limit);
        self.bare.private().write(offset, message);
        self.bare.send(offset..offset + len);
        self.in_flight.push_back((self.bare.qp.latest(), position));
        self.next_position = position + len;
        Ok(())
    }

    pub(super) fn receive(&mut self) -> Result<Option<Vec<u8>>, CloseReason> {
        if self.arrivals.is_empty() {
            self.poll();
        }
        let Some(Arrival { receive, len, word }) = self.arrivals.pop_front() else {
            return self.bare.qp.failure().cloned().map_or(Ok(None), Err);
        };
        if word.is_some() || len > self.buffers.len {
            let reason = CloseReason::Protocol("a raw connection takes plain SENDs only");
            self.arrivals.clear();
            self.bare.qp.fail(reason.clone());
            return Err(reason);
        }
        let mut message = vec![0; len];
        self.bare.private().read(receive * self.buffers.len, &mut message);
        self.bare.post_receive(receive);
        Ok(Some(message))
    }

    pub(super) fn is_flushed(&self) -> bool {
        self.in_flight.is_empty()
    }

    pub(super) fn prepare_sleep(&mut self) -> bool {
        wait(&self.epoll, Some(Duration::ZERO), &mut [0; WAIT_BATCH]);
        self.bare.arm();
        self.poll();
        !std::mem::take(&mut self.has_news)
    }

    pub(super) fn descriptor(&self) -> BorrowedFd<'_> {
        self.epoll.as_fd()
    }
}

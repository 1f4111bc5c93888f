//! A stream's data path over RDMA.

use std::collections::VecDeque;
use std::io::{self, IoSlice, IoSliceMut};
use std::net::Shutdown;
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::{Arc, Mutex, MutexGuard};
use std::time::{Duration, Instant};

use rustix::event::{PollFd, PollFlags, Timespec};
use sidelane_mempool::Mapping;

use super::ledger::{Advert, CREDITS, Ledger};
use super::wire::{DESCRIPTOR_LEN, Descriptor, Hello, SLOTS, Word};
use crate::base::lock;
use crate::config::Settings;
use crate::transport::bytes::{
    End, Front, Gather, PIECE, Span, Status, StreamDoorbell, broken_pipe, would_block,
};
use crate::transport::verbs::bare::{Arrival, Bare, Dimensions};
use crate::transport::verbs::completions::CompletionQueue;
use crate::transport::verbs::request::KeyedAddress;
use crate::{CloseReason, Transport};

/// The send queue's depth. More would keep more short writes in flight, for more pinned memory.
const SENDS: usize = 256;
/// Slots that data leaves free, and of those, the ones that offers leave for a heartbeat and the end.
const SLOTS_FOR_OFFERS: usize = 12;
const SLOTS_FOR_THE_END: usize = 4;
/// For words that take no credit.
const SPARE_RECEIVES: usize = 64;
/// Both memories begin with descriptors, and have their buffers after this.
const BUFFER_AT: usize = 64;
const NOWHERE: KeyedAddress = KeyedAddress { address: 0, key: 0 };
const CLOSING_NAP: Timespec = Timespec { tv_sec: 0, tv_nsec: 10_000_000 };

pub(crate) struct Rsocket {
    state: Mutex<State>,
    inbox: Arc<Mapping>,
    buffer: Span,
    doorbell: Arc<StreamDoorbell>,
    queue: Arc<CompletionQueue>,
    close_timeout: Duration,
}

struct State {
    bare: Bare,
    ledger: Ledger,
    theirs: Hello,
    /// Positions in the outgoing stream: copied, known to have left, and last asked about.
    written: u64,
    acknowledged: u64,
    signalled: u64,
    /// Each data request that may be in flight, and the position after it.
    in_flight: VecDeque<(u64, u64)>,
    /// The request that told the peer that writing has ended.
    last_word: Option<u64>,
    is_read_shut: bool,
    is_broken: bool,
    /// Some thread may be asleep, and would miss completions that another takes.
    is_armed: bool,
}

pub(crate) fn dimensions(settings: &Settings) -> Dimensions {
    let len = BUFFER_AT + settings.buffer_for(Transport::Rdma);
    let receives = usize::from(CREDITS) + SPARE_RECEIVES;
    Dimensions { sends: SENDS, receives, receive_len: 0, private_len: len, exposed_len: len }
}

fn exposed(bare: &Bare, offset: usize, len: usize) -> Descriptor {
    let (_, start) = bare.exposed().expect("a stream exposes memory");
    Descriptor { address: start.address + offset as u64, rkey: start.key, len: len as u32 }
}

pub(crate) fn hello(bare: &Bare, settings: &Settings) -> Vec<u8> {
    let first_piece = exposed(bare, BUFFER_AT, settings.buffer_for(Transport::Rdma) / 2);
    Hello { is_big_endian: false, credits: CREDITS, table: exposed(bare, 0, SLOTS), first_piece }
        .encode()
}

impl Rsocket {
    pub(crate) fn new(bare: Bare, theirs: Hello, settings: &Settings) -> Self {
        let buffer = Span { start: BUFFER_AT, size: settings.buffer_for(Transport::Rdma) };
        let (doorbell, queue) = bare.descriptors();
        let inbox = bare.exposed().expect("a stream exposes memory").0.clone();
        let state = Mutex::new(State {
            bare,
            ledger: Ledger::new(buffer.size, &theirs),
            theirs,
            written: 0,
            acknowledged: 0,
            signalled: 0,
            in_flight: VecDeque::with_capacity(SENDS),
            last_word: None,
            is_read_shut: false,
            is_broken: false,
            is_armed: false,
        });
        let close_timeout = settings.close_timeout;
        Self { state, inbox, buffer, doorbell, queue, close_timeout }
    }

    #[inline]
    fn lock(&self) -> MutexGuard<'_, State> {
        lock(&self.state)
    }

    /// The state, with all that has arrived entered and all that is due sent.
    #[inline]
    fn current(&self) -> MutexGuard<'_, State> {
        let mut state = self.lock();
        self.progress(&mut state);
        state
    }

    fn progress(&self, state: &mut State) {
        let State { bare, ledger, is_broken, .. } = state;
        let has_changed = bare.poll(|bare, Arrival { receive, len, word }| {
            let slot = |slot| {
                let mut descriptor = [0; DESCRIPTOR_LEN];
                self.inbox.read(slot * DESCRIPTOR_LEN, &mut descriptor);
                descriptor
            };
            match word.ok_or("the peer used SEND") {
                _ if *is_broken => {}
                word => match word.and_then(|word| ledger.arrive(word, len, slot)) {
                    Ok(()) => bare.post_receive(receive),
                    Err(violation) => {
                        *is_broken = true;
                        bare.disconnect(CloseReason::Protocol(violation));
                    }
                },
            }
        });
        if has_changed {
            while let Some(&(request, end)) = state.in_flight.front()
                && state.bare.qp.has_completed(request)
            {
                state.acknowledged = end;
                state.in_flight.pop_front();
            }
            self.relay(state);
        }
        self.send_offers(state);
    }

    #[inline]
    fn relay(&self, state: &mut State) {
        if std::mem::take(&mut state.is_armed) {
            self.doorbell.ring();
        }
    }

    #[inline]
    fn send_offers(&self, State { bare, ledger, theirs, .. }: &mut State) {
        while bare.qp.free_slots() > SLOTS_FOR_THE_END
            && let Some(Advert { credit, piece }) = ledger.take_offer()
        {
            let Some((slot, position)) = piece else {
                bare.write(0..0, NOWHERE, credit.encode(), false);
                continue;
            };
            let (offset, len) = self.buffer.run(position, self.buffer.size / 2);
            // Each half has its own copy, which has been read by the time that half is offered again.
            let copy = usize::from(offset != BUFFER_AT) * DESCRIPTOR_LEN;
            bare.private().write(copy, &exposed(bare, offset, len).encode(theirs.is_big_endian));
            let address = theirs.table.address.wrapping_add(slot * DESCRIPTOR_LEN as u64);
            let to = KeyedAddress { address, key: theirs.table.rkey };
            bare.write(copy..copy + DESCRIPTOR_LEN, to, credit.encode(), false);
        }
    }

    pub(crate) fn arm(&self) {
        let mut state = self.lock();
        if state.bare.arm() {
            self.relay(&mut state);
        }
        self.progress(&mut state);
        state.is_armed = true;
    }

    pub(crate) fn descriptors(&self) -> [BorrowedFd<'_>; 2] {
        [self.doorbell.as_fd(), self.queue.as_fd()]
    }

    pub(crate) fn status(&self) -> Status {
        let state = self.current();
        let Ledger { read, received, has_peer_finished, has_peer_closed, .. } = state.ledger;
        // A peer need not say more once both sides have shut their writing.
        let is_over = has_peer_finished && state.last_word.is_some();
        Status {
            unread: (received - read) as usize,
            received,
            has_room: self.room(&state) > 0,
            is_read_shut: state.is_read_shut || has_peer_finished,
            is_write_shut: state.last_word.is_some(),
            end: match state.bare.qp.failure() {
                _ if has_peer_closed => Some(End::Closed),
                Some(_) => Some(if is_over { End::Closed } else { End::Reset }),
                None => None,
            },
        }
    }

    #[inline]
    pub(crate) fn read(&self, into: &mut [IoSliceMut<'_>], is_peek: bool) -> io::Result<usize> {
        let mut state = self.current();
        let (read, len) = (state.ledger.read, state.unread()?);
        Ok(self.buffer.scatter(&self.inbox, (read, len), into, |done| {
            if !is_peek {
                state.ledger.read = read + done as u64;
                self.send_offers(&mut state);
            }
        }))
    }

    pub(crate) fn front(&self) -> io::Result<Front<'_>> {
        let state = self.current();
        let position = state.ledger.read;
        let (offset, len) = self.buffer.run(position, state.unread()?);
        Ok(Front { memory: &self.inbox, offset, len, position })
    }

    pub(crate) fn skip(&self, most: usize) -> io::Result<usize> {
        let mut state = self.current();
        let len = state.unread()?.min(most);
        state.ledger.read += len as u64;
        self.send_offers(&mut state);
        Ok(len)
    }

    #[inline]
    fn room(&self, state: &State) -> usize {
        let free = self.buffer.size - (state.written - state.acknowledged) as usize;
        if state.bare.qp.free_slots() > SLOTS_FOR_OFFERS {
            state.ledger.room().min(free)
        } else {
            0
        }
    }

    pub(crate) fn write(&self, from: &[IoSlice<'_>]) -> io::Result<usize> {
        let (mut state, mut from) = (self.current(), Gather::new(from));
        if state.last_word.is_some() || state.ledger.has_peer_closed {
            return broken_pipe(state.last_word.is_some());
        }
        state.check()?;
        let start = state.written;
        while let len @ 1.. = self.room(&state).min(from.left).min(PIECE) {
            let (offset, len) = self.buffer.run(state.written, len);
            from.copy_to(state.bare.private(), offset, len);
            let Descriptor { address, rkey: key, len: count } = state.ledger.spend(len as u32);
            state.written += len as u64;
            let signal = state.written - state.signalled >= self.buffer.size as u64 / 4;
            if signal {
                state.signalled = state.written;
            }
            let word = Word::Data(count).encode();
            state.bare.write(offset..offset + len, KeyedAddress { address, key }, word, signal);
            let entry = (state.bare.qp.latest(), state.written);
            state.in_flight.push_back(entry);
            state.check()?;
        }
        match (state.written - start) as usize {
            0 if from.left > 0 => would_block(),
            len => Ok(len),
        }
    }

    pub(crate) fn shutdown(&self, how: Shutdown) -> io::Result<()> {
        let mut state = self.current();
        state.is_read_shut |= how != Shutdown::Write;
        if how != Shutdown::Read && state.last_word.is_none() {
            state.say_last(Word::Shutdown);
        }
        self.doorbell.ring();
        Ok(())
    }

    /// Blocks until the peer's card has all that was written, or cannot get it.
    pub(crate) fn close(&self, is_graceful: bool) {
        let (mut state, start) = (self.current(), Instant::now());
        if !is_graceful && state.bare.qp.free_slots() > 0 {
            state.bare.probe();
            state.last_word = Some(state.bare.qp.latest());
        } else if is_graceful && !(state.last_word.is_some() && state.ledger.has_peer_finished) {
            state.say_last(Word::Disconnect);
        }
        loop {
            state.bare.arm();
            self.progress(&mut state);
            if state.last_word.is_none_or(|request| state.bare.qp.has_completed(request))
                || state.ledger.has_peer_closed
                || state.bare.qp.failure().is_some()
                || start.elapsed() >= self.close_timeout
            {
                break;
            }
            // The CM's word does not come through the queue, hence the naps.
            let mut queue = [PollFd::new(&self.queue, PollFlags::IN)];
            let _ = rustix::event::poll(&mut queue, Some(&CLOSING_NAP));
        }
        state.bare.disconnect(CloseReason::Local);
        self.doorbell.ring();
    }
}

impl State {
    #[inline]
    fn check(&self) -> io::Result<()> {
        self.bare.qp.failure().map_or(Ok(()), |reason| Err(reason.clone().into()))
    }

    /// None is the end of the stream.
    #[inline]
    fn unread(&self) -> io::Result<usize> {
        match (self.ledger.received - self.ledger.read) as usize {
            0 if !self.is_read_shut && !self.ledger.has_peer_finished => {
                self.check().and_then(|()| would_block())
            }
            len => Ok(len),
        }
    }

    fn say_last(&mut self, word: Word) {
        if !self.ledger.has_peer_closed {
            self.bare.write(0..0, NOWHERE, word.encode(), true);
        }
        self.last_word = Some(self.bare.qp.latest());
    }
}

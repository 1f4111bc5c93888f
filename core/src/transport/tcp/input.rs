//! Cutting the stream into records, and bringing each payload to its place.
//!
//! A read of the socket goes first to where the rest of the current payload belongs, and then to a
//! scratch buffer. What lands there is copied, so it is kept short.

use std::ops::Range;

use super::exchange::Exchange;
use super::record::{HEADER, Record};
use super::sys::Sink;
use crate::Window;
use crate::memory::Tab;
use crate::wire::Violation;

/// The scratch buffer's length, and so the most that one read throws away.
pub(super) const SCRATCH: usize = 64 << 10;
/// How far a read goes beyond what it knows the place of: far enough that a lone message of 4 KiB
/// takes one call. Copying that much costs less than a second.
const LOOK_AHEAD: usize = (4 << 10) + 8 * HEADER;
/// Behind a payload of this length, a read looks only as far as the next one's header is likely to be.
const LONG: usize = 16 << 10;
const LOOK_AHEAD_OF_LONG: usize = 8 * HEADER;
/// A payload up to this long is taken only together with its header, so that it lands in one store.
const WHOLE: usize = 8;

/// Where the next bytes of a payload belong.
pub(super) enum PayloadSink<'a> {
    Bytes(&'a mut [u8]),
    Window(&'a Window, Range<usize>),
    Nowhere,
}

pub(super) struct Input {
    /// The record whose payload is arriving, and how much of that is left.
    current: Option<(Record, usize)>,
    /// The start of a record that could not be taken yet.
    rest: [u8; HEADER + WHOLE],
    rest_len: usize,
}

/// What one read has come to.
pub(super) struct Read {
    pub(super) len: usize,
    /// It filled all its room, so more may be waiting.
    pub(super) is_full: bool,
}

impl Input {
    pub(super) fn new() -> Self {
        Self { current: None, rest: [0; _], rest_len: 0 }
    }

    /// Offers `read` room for the next bytes, and acts on as many as it has put there.
    #[inline]
    pub(super) fn read<E>(
        &mut self,
        (exchange, tab): (&mut Exchange, &mut Tab<'_>),
        scratch: &mut [u8],
        read: impl FnOnce(&mut [Sink<'_>]) -> Result<usize, E>,
    ) -> Result<Result<Read, Violation>, E> {
        let (direct, left, ahead) = match self.current {
            None => (None, 0, LOOK_AHEAD),
            Some((record, left)) => {
                let is_long =
                    record.payload_len() >= LONG && !matches!(record, Record::Frames { .. });
                let ahead = if is_long { LOOK_AHEAD_OF_LONG } else { LOOK_AHEAD };
                match exchange.sink(record, left) {
                    PayloadSink::Bytes(bytes) => (Some(Sink::bytes(bytes)), left, ahead),
                    PayloadSink::Window(window, range) => {
                        (Some(Sink::mapped(window.mapping(), range)), left, ahead)
                    }
                    PayloadSink::Nowhere => (None, 0, (SCRATCH - self.rest_len).min(left + ahead)),
                }
            }
        };
        let spill = Sink::bytes(&mut scratch[self.rest_len..self.rest_len + ahead]);
        let len = match direct {
            Some(direct) => read(&mut [direct, spill])?,
            None => read(&mut [spill])?,
        };
        let placed = len.min(left);
        scratch[..self.rest_len].copy_from_slice(&self.rest[..self.rest_len]);
        let spilled = &scratch[..self.rest_len + len - placed];
        let outcome =
            self.advance(exchange, placed).and_then(|()| self.feed((exchange, tab), spilled));
        Ok(outcome.map(|()| Read { len, is_full: len == left + ahead }))
    }

    /// Acts on bytes that have arrived elsewhere, as decrypted ones do.
    pub(super) fn take(
        &mut self,
        (exchange, tab): (&mut Exchange, &mut Tab<'_>),
        mut bytes: &[u8],
    ) -> Result<(), Violation> {
        while self.rest_len > 0 && !bytes.is_empty() {
            let (mut joined, more);
            (more, bytes) = bytes.split_at(bytes.len().min(self.rest.len() - self.rest_len));
            joined = self.rest;
            joined[self.rest_len..][..more.len()].copy_from_slice(more);
            self.feed((exchange, tab), &joined[..self.rest_len + more.len()])?;
        }
        if bytes.is_empty() { Ok(()) } else { self.feed((exchange, tab), bytes) }
    }

    /// So many more bytes of the current payload are in their place.
    #[inline]
    fn advance(&mut self, exchange: &mut Exchange, len: usize) -> Result<(), Violation> {
        let Some((record, left)) = self.current else { return Ok(()) };
        self.current = (len < left).then(|| (record, left - len));
        exchange.on_payload(record, len, len == left)
    }

    #[inline]
    fn feed(
        &mut self,
        (exchange, tab): (&mut Exchange, &mut Tab<'_>),
        mut bytes: &[u8],
    ) -> Result<(), Violation> {
        loop {
            let (record, left) = match self.current {
                Some(_) if bytes.is_empty() => break,
                Some(current) => current,
                None => {
                    let Some((header, behind)) = bytes.split_first_chunk() else { break };
                    let record = Record::decode(header)?;
                    let len = record.payload_len();
                    if len <= WHOLE && behind.len() < len {
                        break;
                    }
                    exchange.on_header(record, tab)?;
                    bytes = behind;
                    *self.current.insert((record, len))
                }
            };
            let payload;
            (payload, bytes) = bytes.split_at(left.min(bytes.len()));
            match exchange.sink(record, left) {
                PayloadSink::Bytes(room) => room[..payload.len()].copy_from_slice(payload),
                PayloadSink::Window(window, range) => window.mapping().write(range.start, payload),
                PayloadSink::Nowhere => {}
            }
            self.advance(exchange, payload.len())?;
        }
        self.rest[..bytes.len()].copy_from_slice(bytes);
        self.rest_len = bytes.len();
        Ok(())
    }
}

//! The records of one call to the socket, as a list of the places where their bytes lie.
//!
//! It is filled only when it is empty. So what is urgent waits for one batch at most, and each
//! source of records gets a share of every batch.

use std::collections::VecDeque;
use std::ops::Range;

use sidelane_mempool::Mapping;
use smallvec::SmallVec;

use super::buffer::Buffer;
use super::record::{HEADER, PIECE, Record};
use super::sys::Source;
use crate::{SharedBuf, Window};

const PARTS: usize = 64;
const OWN_BYTES: usize = 4 << 10;
/// A payload up to this long is copied behind its header, which costs less than a part. That also
/// reads an aligned word of a window whole.
const COPIED: usize = 128;
/// By how much a source may exceed its share: two headers around a payload.
const SPARE_PARTS: usize = 3;
const SPARE_BYTES: usize = 2 * HEADER + COPIED;

static ZEROS: [u8; 16 << 10] = [0; _];

/// Why a window's bytes are sent.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Purpose {
    /// The peer reads the window that this slot grants.
    Slot(u8),
    /// The transfer with this number writes from it.
    Transfer(usize),
}

enum Place {
    /// The next of the output's own bytes.
    Own,
    /// The front of the outbox.
    Frames,
    Pool(SharedBuf),
    Window(Window, Purpose),
    Zeros,
}

/// What has yet to be written of some bytes.
struct Part(Place, Range<usize>);

/// Where some of the next bytes lie.
pub(super) enum Piece<'a> {
    Bytes(&'a [u8]),
    Mapped(&'a Mapping, Range<usize>),
}

impl Piece<'_> {
    #[inline(always)]
    pub(super) fn len(&self) -> usize {
        match self {
            Self::Bytes(bytes) => bytes.len(),
            Self::Mapped(_, range) => range.len(),
        }
    }
}

pub(super) struct Output {
    parts: VecDeque<Part>,
    /// Headers and short payloads.
    own: Vec<u8>,
    /// The bytes of the batch.
    len: usize,
    /// The parts, the own bytes and the length at which the current share ends.
    share: (usize, usize, usize),
}

impl Output {
    pub(super) fn new() -> Self {
        Self {
            parts: VecDeque::with_capacity(PARTS + 2 * SPARE_PARTS),
            own: Vec::with_capacity(OWN_BYTES + 2 * SPARE_BYTES),
            len: 0,
            share: (0, 0, 0),
        }
    }

    #[inline(always)]
    pub(super) fn is_empty(&self) -> bool {
        self.parts.is_empty()
    }

    /// Gives the next source half of the room that is left, and so many pieces' worth of bytes.
    pub(super) fn begin_share(&mut self, pieces: usize) {
        let (parts, own) = (self.parts.len(), self.own.len());
        self.share = (parts.midpoint(PARTS), own.midpoint(OWN_BYTES), self.len + pieces * PIECE);
    }

    pub(super) fn has_room(&self) -> bool {
        self.parts.len() < self.share.0 && self.own.len() < self.share.1 && self.len < self.share.2
    }

    #[inline]
    pub(super) fn push(&mut self, record: Record) {
        self.push_copy(&record.encode());
    }

    #[inline]
    fn push_copy(&mut self, bytes: &[u8]) {
        let start = self.own.len();
        self.own.extend_from_slice(bytes);
        self.len += bytes.len();
        match self.parts.back_mut() {
            Some(Part(Place::Own, range)) => range.end = self.own.len(),
            _ => self.parts.push_back(Part(Place::Own, start..self.own.len())),
        }
    }

    fn push_part(&mut self, place: Place, range: Range<usize>) {
        self.len += range.len();
        self.parts.push_back(Part(place, range));
    }

    /// Adds the first bytes of the outbox. A batch has them once.
    #[inline]
    pub(super) fn push_frames(&mut self, frames: &mut Buffer, len: usize) {
        if len > COPIED {
            return self.push_part(Place::Frames, 0..len);
        }
        self.push_copy(&frames.bytes()[..len]);
        frames.take(len);
    }

    pub(super) fn push_pooled(&mut self, buf: &SharedBuf, range: Range<usize>) {
        match range.len() {
            ..=COPIED => self.push_copy(&buf[range]),
            _ => self.push_part(Place::Pool(buf.clone()), range),
        }
    }

    /// For a slot, an answer must be pushed next.
    pub(super) fn push_window(&mut self, window: &Window, purpose: Purpose, range: Range<usize>) {
        if range.len() > COPIED {
            return self.push_part(Place::Window(window.clone(), purpose), range);
        }
        let copy = &mut [0; COPIED][..range.len()];
        window.mapping().read(range.start, copy);
        self.push_copy(copy);
    }

    /// Lets go of a revoked window. Its records are made up with zeros, and answered as revoked.
    pub(super) fn withdraw(&mut self, slot: u8) {
        for at in 0..self.parts.len() {
            if matches!(self.parts[at].0, Place::Window(_, purpose) if purpose == Purpose::Slot(slot))
            {
                self.parts[at].0 = Place::Zeros;
                let answer = self.parts[at + 1].1.start;
                self.own[answer..answer + HEADER].copy_from_slice(&Record::Answer(None).encode());
            }
        }
    }

    /// Lets go of the window of a transfer that has ended. Only a peer that answers before it has the
    /// bytes leaves any here, and it must not get what the window holds next.
    pub(super) fn end_transfer(&mut self, number: usize) {
        for Part(place, _) in &mut self.parts {
            if matches!(*place, Place::Window(_, purpose) if purpose == Purpose::Transfer(number)) {
                *place = Place::Zeros;
            }
        }
    }

    /// The next bytes, as far as the first run of zeros that has to be cut.
    #[inline(always)]
    pub(super) fn pieces<'a>(&'a self, frames: &'a Buffer) -> impl Iterator<Item = Piece<'a>> {
        let mut is_cut = false;
        self.parts.iter().map_while(move |Part(place, range)| {
            (!is_cut).then(|| match place {
                Place::Own => Piece::Bytes(&self.own[range.clone()]),
                Place::Frames => Piece::Bytes(&frames.bytes()[..range.len()]),
                Place::Pool(buf) => Piece::Bytes(&buf[range.clone()]),
                Place::Window(window, _) => Piece::Mapped(window.mapping(), range.clone()),
                Place::Zeros => {
                    is_cut = range.len() > ZEROS.len();
                    Piece::Bytes(&ZEROS[..range.len().min(ZEROS.len())])
                }
            })
        })
    }

    /// Offers `write` the next bytes, and takes off as many as it has written. Says how many that
    /// was, and whether it was all that it was offered.
    #[inline]
    pub(super) fn write<E>(
        &mut self,
        frames: &mut Buffer,
        write: impl FnOnce(&[Source<'_>]) -> Result<usize, E>,
    ) -> Result<(usize, bool), E> {
        let (mut sources, mut offered) = (SmallVec::<[_; 2 * PARTS]>::new(), 0);
        for piece in self.pieces(frames) {
            offered += piece.len();
            sources.push(match piece {
                Piece::Bytes(bytes) => Source::bytes(bytes),
                Piece::Mapped(mapping, range) => Source::mapped(mapping, range),
            });
        }
        let written = write(&sources)?;
        drop(sources);
        self.advance(frames, written);
        Ok((written, written == offered))
    }

    /// Takes off so many of the next bytes.
    #[inline]
    pub(super) fn advance(&mut self, frames: &mut Buffer, mut written: usize) {
        while let Some(Part(place, range)) = self.parts.front_mut() {
            let len = written.min(range.len());
            if let Place::Frames = place {
                frames.take(len);
            }
            (range.start, written) = (range.start + len, written - len);
            if range.start < range.end {
                return;
            }
            self.parts.pop_front();
        }
        self.clear();
    }

    #[inline]
    pub(super) fn clear(&mut self) {
        self.parts.clear();
        self.own.clear();
        self.len = 0;
    }
}

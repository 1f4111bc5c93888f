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

/// The parts, and the bytes of headers and short payloads, that one write gathers. More would save
/// calls, and take memory for every connection.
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
pub(super) enum WindowUse {
    /// The peer reads the window that this slot grants.
    Slot(u8),
    /// The transfer with this number writes from it.
    Transfer(usize),
}

enum Storage {
    /// The next of the output's own bytes.
    Own,
    /// The front of the outbox.
    Frames,
    Pool(SharedBuf),
    Window(Window, WindowUse),
    Zeros,
}

/// What one write has come to.
pub(super) struct Written {
    pub(super) len: usize,
    /// The socket took all that it was offered, and so may take more.
    pub(super) is_whole: bool,
}

/// What has yet to be written of some bytes.
struct Part(Storage, Range<usize>);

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
            Some(Part(Storage::Own, range)) => range.end = self.own.len(),
            _ => self.parts.push_back(Part(Storage::Own, start..self.own.len())),
        }
    }

    fn push_part(&mut self, storage: Storage, range: Range<usize>) {
        self.len += range.len();
        self.parts.push_back(Part(storage, range));
    }

    /// Adds the first bytes of the outbox. A batch has them once.
    #[inline]
    pub(super) fn push_frames(&mut self, frames: &mut Buffer, len: usize) {
        if len > COPIED {
            return self.push_part(Storage::Frames, 0..len);
        }
        self.push_copy(&frames.bytes()[..len]);
        frames.take(len);
    }

    pub(super) fn push_pooled(&mut self, buf: &SharedBuf, range: Range<usize>) {
        match range.len() {
            ..=COPIED => self.push_copy(&buf[range]),
            _ => self.push_part(Storage::Pool(buf.clone()), range),
        }
    }

    /// For a slot, an answer must be pushed next.
    pub(super) fn push_window(&mut self, window: &Window, purpose: WindowUse, range: Range<usize>) {
        if range.len() > COPIED {
            return self.push_part(Storage::Window(window.clone(), purpose), range);
        }
        let copy = &mut [0; COPIED][..range.len()];
        window.mapping().read(range.start, copy);
        self.push_copy(copy);
    }

    /// Lets go of a revoked window. Its records are made up with zeros, and answered as revoked.
    pub(super) fn withdraw(&mut self, slot: u8) {
        for at in 0..self.parts.len() {
            if matches!(self.parts[at].0, Storage::Window(_, purpose) if purpose == WindowUse::Slot(slot))
            {
                self.parts[at].0 = Storage::Zeros;
                let answer = self.parts[at + 1].1.start;
                self.own[answer..answer + HEADER].copy_from_slice(&Record::Answer(None).encode());
            }
        }
    }

    /// Lets go of the window of a transfer that has ended. Only a peer that answers before it has the
    /// bytes leaves any here, and it must not get what the window holds next.
    pub(super) fn end_transfer(&mut self, number: usize) {
        for Part(storage, _) in &mut self.parts {
            if matches!(*storage, Storage::Window(_, purpose) if purpose == WindowUse::Transfer(number))
            {
                *storage = Storage::Zeros;
            }
        }
    }

    /// The next bytes, as far as the first run of zeros that has to be cut.
    #[inline(always)]
    pub(super) fn pieces<'a>(&'a self, frames: &'a Buffer) -> impl Iterator<Item = Piece<'a>> {
        let mut is_cut = false;
        self.parts.iter().map_while(move |Part(storage, range)| {
            (!is_cut).then(|| match storage {
                Storage::Own => Piece::Bytes(&self.own[range.clone()]),
                Storage::Frames => Piece::Bytes(&frames.bytes()[..range.len()]),
                Storage::Pool(buf) => Piece::Bytes(&buf[range.clone()]),
                Storage::Window(window, _) => Piece::Mapped(window.mapping(), range.clone()),
                Storage::Zeros => {
                    is_cut = range.len() > ZEROS.len();
                    Piece::Bytes(&ZEROS[..range.len().min(ZEROS.len())])
                }
            })
        })
    }

    /// Offers `write` the next bytes, and takes off as many as it has written.
    #[inline]
    pub(super) fn write<E>(
        &mut self,
        frames: &mut Buffer,
        write: impl FnOnce(&[Source<'_>]) -> Result<usize, E>,
    ) -> Result<Written, E> {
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
        Ok(Written { len: written, is_whole: written == offered })
    }

    /// Takes off so many of the next bytes.
    #[inline]
    pub(super) fn advance(&mut self, frames: &mut Buffer, mut written: usize) {
        while let Some(Part(storage, range)) = self.parts.front_mut() {
            let len = written.min(range.len());
            if let Storage::Frames = storage {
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

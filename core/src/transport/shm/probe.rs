//! Looking at a connection's rings from another thread, which works while its worker is stuck.

use std::sync::{Arc, Mutex};

use sidelane_mempool::Mapping;

use super::layout::{CREDIT, PROGRESS};
use super::ring::{FrameWord, RESERVE};
use crate::base::lock;
use crate::wire::frame::WORD;

/// Counting stops here, so that a look at a huge ring is still quick.
const MOST_FRAMES: u64 = 1 << 20;

/// A ring, for racy reads of single words.
pub(super) struct RingView {
    pub(super) mapping: Arc<Mapping>,
    pub(super) start: usize,
    pub(super) size: u64,
}

/// One side's segment, and the ring that it writes.
pub(super) struct View {
    pub(super) words: Arc<Mapping>,
    pub(super) ring: RingView,
}

/// The control thread changes a view when its ring moves. Frames in the ring that was left are not counted.
#[derive(Clone)]
pub(super) struct Probe {
    pub(super) ours: Arc<Mutex<View>>,
    pub(super) theirs: Arc<Mutex<View>>,
}

fn word(mapping: &Mapping, offset: usize) -> u64 {
    let mut word = [0; WORD];
    mapping.read(offset, &mut word);
    u64::from_le_bytes(word)
}

impl View {
    /// The frames that `reader` has yet to finish with, and the position after them.
    fn unread(&self, reader: &Self) -> (u64, u64) {
        let RingView { mapping, start, size } = &self.ring;
        // A peer may have written anything there.
        let first = word(&reader.words, PROGRESS) & (u64::MAX >> 1) & !(WORD as u64 - 1);
        let (mut count, mut position) = (0, first);
        while count < MOST_FRAMES && position - first < *size {
            let word = FrameWord::new(word(mapping, start + (position % size) as usize), position);
            if !word.is_frame() {
                break;
            }
            (count, position) = (count + 1, word.frame().1.end_from(position));
        }
        (count, position)
    }
}

impl crate::stats::QueueProbe for Probe {
    fn outgoing(&self) -> (u64, u64) {
        let (ours, theirs) = (lock(&self.ours), lock(&self.theirs));
        let (count, position) = ours.unread(&theirs);
        let limit = word(&theirs.words, CREDIT).min(position) + ours.ring.size - RESERVE;
        (count, limit.saturating_sub(position))
    }

    fn incoming(&self) -> u64 {
        let (ours, theirs) = (lock(&self.ours), lock(&self.theirs));
        theirs.unread(&ours).0
    }
}

//! Drives a ring and its ledgers against a segment whose contents a fuzzer chooses.

use std::cell::RefCell;
use std::sync::atomic::Ordering::Relaxed;

use sidelane_mempool::{Mapping, Pool, Region, RegionOptions};

use super::layout::{CREDIT, LINE, RETURNS, RING, Words, segment_len};
use super::loans::{Borrowings, Lent};
use super::ring::{Reader, Writer};
use super::segment::{Segment, published};
use crate::Policy;
use crate::fuzzing::{SMALL_MESSAGE, read_frame};
use crate::transport::frame::{Frame, MESSAGE};

const RING_SIZE: usize = 4096;

fn options(len: usize) -> RegionOptions {
    let mut options = RegionOptions::new(len);
    options.hugepages = Policy::Off;
    options
}

fn memory() -> Mapping {
    Region::new(&options(segment_len(RING_SIZE, SMALL_MESSAGE))).expect("memory").into_mapping()
}

thread_local!(static MEMORY: RefCell<([Segment; 2], Mapping, Pool)> = {
    let pool = Pool::new(&options(1 << 16), None).expect("memory");
    RefCell::new(([memory(), memory()].map(Segment), memory(), pool))
});

/// Each 64 bytes are one step: a frame's line, with the peer's credit and returns in its last words.
pub(crate) fn segment(bytes: &[u8]) {
    MEMORY.with_borrow_mut(|([ours, theirs], their_pool, pool)| {
        let (mut writer, mut reader) = (Writer::new(RING_SIZE), Reader::new(RING_SIZE));
        let (mut lent, mut borrowings, mut position) = (Lent::new(), Borrowings::default(), 0);
        for line in bytes.as_chunks::<LINE>().0 {
            let word = |at: usize| u64::from_le_bytes(line.as_chunks().0[at]);
            theirs.0.write(RING + position % RING_SIZE, line);
            // A fuzzer would hardly guess the position, without which nothing is read.
            theirs.store(RING + position % RING_SIZE, word(0) ^ position as u64, Relaxed);
            theirs.store(CREDIT, word(6), Relaxed);
            theirs.store(RETURNS, word(7), Relaxed);

            if let Ok(Some((frame, offset))) = reader.peek(theirs, SMALL_MESSAGE) {
                let content =
                    published(&theirs.0, offset, frame.content_len()).expect("a valid frame fits");
                if let Some(loan) = read_frame(frame.over(content))
                    && let Some(body) = published(their_pool, loan.place as usize, loan.len)
                    && let Ok(number) = borrowings.add(loan.key)
                    && body[0] == body[loan.len - 1]
                    && line[40] > 0
                {
                    borrowings.give_back(ours, usize::from(number / 64), 1 << (number % 64));
                }
                reader.consume();
                reader.release(ours);
                position += super::layout::span(frame.content_len());
            }
            if let Some(offset) = writer.claim(theirs, line[41].into()) {
                ours.bytes_mut(offset, line[41].into()).fill(line[42]);
                writer.commit(ours, Frame::new(MESSAGE, 0, line[41].into()));
            }
            if lent.has_room(1 << 14) {
                lent.add(pool.alloc(1).expect("loans are bounded").freeze());
            }
            lent.reclaim(theirs);
        }
        drop(lent);
        assert_eq!(pool.free_bytes(), pool.size());
        theirs.0.write(0, &vec![0; theirs.0.size()]);
    });
}

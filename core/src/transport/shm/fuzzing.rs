//! Drives a ring and its ledgers against a segment whose contents a fuzzer chooses.

use std::cell::RefCell;
use std::sync::atomic::Ordering::Relaxed;

use sidelane_mempool::{Mapping, Pool, Region, RegionOptions};

use super::layout::{CREDIT, LINE, RETURNS, RING, Ring, Words, segment_len};
use super::loans::{Borrowings, Lent};
use super::ring::{Reader, Writer};
use super::segment::{self, Segment};
use crate::Policy;
use crate::transport::fuzzing::{SMALL_MESSAGE, read_frame};
use crate::wire::frame::{Frame, Incoming, MESSAGE};

const RING_SIZE: usize = 4096;

fn options(len: usize) -> RegionOptions {
    let mut options = RegionOptions::new(len);
    options.hugepages = Policy::Off;
    options
}

fn memory() -> Mapping {
    let len = segment_len(0, RING_SIZE, SMALL_MESSAGE);
    Region::new(&options(len)).expect("memory").into_mapping()
}

thread_local!(static MEMORY: RefCell<([Segment; 2], Mapping, Pool)> = {
    let pool = Pool::new(&options(1 << 16), None).expect("memory");
    let segment = || Segment::new(memory(), RING_SIZE, SMALL_MESSAGE).expect("it is long enough");
    RefCell::new(([segment(), segment()], memory(), pool))
});

/// Each 64 bytes are one step: the start of a frame, with the peer's credit and returns in its last
/// words.
pub(crate) fn segment(bytes: &[u8]) {
    MEMORY.with_borrow_mut(|([ours, theirs], their_pool, pool)| {
        let (mut writer, mut reader) = (Writer::new(ours), Reader::default());
        let (mut lent, mut borrowings) = (Lent::new(), Borrowings::default());
        for line in bytes.as_chunks::<LINE>().0 {
            let (word, position) =
                (|at: usize| u64::from_le_bytes(line.as_chunks().0[at]), reader.position());
            theirs.mapping().write(RING + position as usize % RING_SIZE, line);
            // A fuzzer would hardly guess the position, without which nothing is read.
            theirs.store_frame(position, word(0) ^ position, Relaxed);
            theirs.store(CREDIT, word(6), Relaxed);
            theirs.store(RETURNS, word(7), Relaxed);

            let word = reader.look(theirs);
            let (frame, shape) = word.frame();
            let mut ring = theirs.reader();
            if word.is_frame() && ring.adjust(frame) {
                let (header, body) = ring.parts_at(position);
                let start = theirs.mapping().as_ptr().addr();
                assert!(body.as_ptr_range().end.addr() - start <= theirs.mapping().size());
                if let Some(loan) = read_frame(Incoming { kind: frame.kind, header, body })
                    && let Some(body) = segment::lent(their_pool, loan.place as usize, loan.len)
                    && let Ok(number) = borrowings.add(loan.key)
                    && body[0] == body[loan.len - 1]
                    && line[40] > 0
                {
                    borrowings.give_back(ours, usize::from(number / 64), 1 << (number % 64));
                }
                reader.move_to(shape.end_from(position));
                reader.release(ours, theirs);
            }
            let frame = Frame::new(MESSAGE, 0, line[41].into());
            if writer.fits(ours, theirs, frame.content_len()) {
                ours.content_mut(writer.position(), frame).fill(line[42]);
                writer.commit(ours, frame);
            }
            if line[43] == 0 {
                _ = writer.end_burst();
            }
            if lent.has_room() {
                lent.add(pool.alloc(1).expect("loans are bounded").freeze());
            }
            lent.reclaim(theirs, |buf| pool.recycle(buf));
        }
        drop(lent);
        assert_eq!(pool.free_bytes(), pool.size());
        theirs.mapping().write(0, &vec![0; theirs.mapping().size()]);
    });
}

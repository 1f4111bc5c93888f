//! The ring, the doorbell and revocation under loom, in every interleaving and with every stale
//! read that the memory model allows. Only the memory is swapped; the code is the real one.
//!
//! Each check runs a second time with one ordering weakened, and must then fail.

use std::panic::catch_unwind;
use std::sync::atomic::Ordering::{self, Acquire, Relaxed, SeqCst};

use loom::sync::Arc;
use loom::sync::atomic::{AtomicU64, fence};
use loom::thread;

use super::layout::{CHANGING, CREDIT, LINE, RETURNS, RING, Ring, Words};
use super::loans::{Borrowings, Lent};
use super::one_sided::{being_changed, change, set_granted};
use super::ring::{Reader, Writer, commit_alone};
use super::sleep::{SleepFlag, SleepWatch};
use crate::wire::WindowKey;
use crate::wire::frame::{Frame, JOIN, LEAVE, MESSAGE, MOVE};
use crate::{Rights, SharedBuf};

/// So small that a few frames wrap around.
const RING_SIZE: usize = 5 * LINE;
const WORDS: usize = (RING + RING_SIZE) / 8;

const NOTHING: usize = usize::MAX;
const FENCES: usize = usize::MAX - 1;

/// A segment in which stores at offset `WEAK` and, for `RING`, beyond it are only relaxed.
struct Memory<const WEAK: usize> {
    words: Vec<AtomicU64>,
    /// Plain memory, so that loom reports any access that races with another.
    contents: Vec<loom::cell::UnsafeCell<u64>>,
}

// SAFETY: whether the cells are accessed without races is the very thing that loom checks.
#[allow(unsafe_code)]
unsafe impl<const WEAK: usize> Sync for Memory<WEAK> {}

impl<const WEAK: usize> Memory<WEAK> {
    fn pair() -> Arc<[Self; 2]> {
        let words = || (0..WORDS).map(|_| AtomicU64::new(0)).collect();
        Arc::new(
            [(); 2].map(|()| Self {
                words: words(),
                contents: (0..WORDS).map(|_| 0.into()).collect(),
            }),
        )
    }

    fn write_content(&self, position: u64) {
        self.contents[offset_of(position) / 8].with_mut(|_| ());
    }

    fn read_content(&self, position: u64) {
        self.contents[offset_of(position) / 8].with(|_| ());
    }
}

fn offset_of(position: u64) -> usize {
    RING + position as usize % RING_SIZE
}

impl<const WEAK: usize> Words for Memory<WEAK> {
    fn load(&self, offset: usize, order: Ordering) -> u64 {
        self.words[offset / 8].load(order)
    }

    fn store(&self, offset: usize, value: u64, order: Ordering) {
        self.words[offset / 8].store(value, if offset.min(RING) == WEAK { Relaxed } else { order });
    }

    fn fence() {
        fence(if WEAK == FENCES { Acquire } else { SeqCst });
    }
}

impl<const WEAK: usize> Ring for Memory<WEAK> {
    fn ring(&self) -> u64 {
        RING_SIZE as u64
    }

    fn load_frame(&self, position: u64, order: Ordering) -> u64 {
        self.load(offset_of(position), order)
    }

    fn store_frame(&self, position: u64, value: u64, order: Ordering) {
        self.store(offset_of(position), value, order);
    }
}

/// Steps past the next frame, and gives it with its position.
fn take(reader: &mut Reader, theirs: &impl Words) -> Option<(Frame, u64)> {
    let word = Some(reader.look(theirs)).filter(|word| word.is_frame())?;
    let (frame, shape) = word.frame();
    reader.move_to(shape.end_from(word.position));
    Some((frame, word.position))
}

fn await_frame(reader: &mut Reader, theirs: &impl Words) -> (Frame, u64) {
    loop {
        match take(reader, theirs) {
            Some(found) => return found,
            None => thread::yield_now(),
        }
    }
}

fn model(check: fn()) {
    let mut builder = loom::model::Builder::new();
    builder.preemption_bound = Some(3);
    builder.check(check);
}

fn frames_arrive_in_order_without_races<const WEAK: usize>() {
    const LENGTHS: [usize; 4] = [60, 60, 8, 24];
    let sides = Memory::<WEAK>::pair();
    let theirs = sides.clone();
    let writing = thread::spawn(move || {
        let [ours, theirs] = &*theirs;
        let mut writer = Writer::new(ours);
        for len in LENGTHS {
            while !writer.fits(ours, theirs, len) {
                thread::yield_now();
            }
            ours.write_content(writer.position());
            writer.commit(ours, Frame::new(MESSAGE, 0, len));
        }
    });
    let ([theirs, ours], mut reader) = (&*sides, Reader::default());
    for len in LENGTHS {
        let (frame, position) = await_frame(&mut reader, theirs);
        assert_eq!(frame, Frame::new(MESSAGE, 0, len));
        theirs.read_content(position);
        reader.release(ours, theirs);
    }
    writing.join().unwrap();
}

#[test]
fn the_ring() {
    model(frames_arrive_in_order_without_races::<NOTHING>);
    assert!(catch_unwind(|| model(frames_arrive_in_order_without_races::<RING>)).is_err());
    assert!(catch_unwind(|| model(frames_arrive_in_order_without_races::<CREDIT>)).is_err());
}

/// The writer goes to a second ring and back, where an old word would pass for its next frame.
fn frames_follow_their_ring<const WEAK: usize>() {
    let (sides, large) = (Memory::<WEAK>::pair(), Memory::<WEAK>::pair());
    let (theirs, their_large) = (sides.clone(), large.clone());
    let last = 3 * LINE as u64;
    sides[0].store_frame(last, Frame::new(MESSAGE, 0, 1).encode() | last, Relaxed);
    let writing = thread::spawn(move || {
        let ([small, theirs], large) = (&*theirs, &their_large[0]);
        let mut writer = Writer::new(small);
        for (from, to) in [(small, large), (large, small)] {
            while !writer.fits(from, theirs, 0) {
                thread::yield_now();
            }
            writer.move_ring(from, to);
            assert!(writer.fits(to, theirs, 8));
            to.write_content(writer.position());
            writer.commit(to, Frame::new(MESSAGE, 0, 8));
        }
    });
    let ([small, ours], mut reader) = (&*sides, Reader::default());
    let (moved, message) = (Frame::new(MOVE, 0, 0), Frame::new(MESSAGE, 0, 8));
    for (ring, expected) in
        [(small, moved), (&large[0], message), (&large[0], moved), (small, message)]
    {
        let (frame, position) = await_frame(&mut reader, ring);
        assert_eq!(frame, expected);
        ring.read_content(position);
        reader.release(ours, ring);
    }
    writing.join().unwrap();
}

#[test]
fn moving_between_rings() {
    model(frames_follow_their_ring::<NOTHING>);
    assert!(catch_unwind(|| model(frames_follow_their_ring::<RING>)).is_err());
}

/// Two readers follow one chunk, in which an old word would pass for its second frame. Each finds the
/// message there before the one behind it in its own ring. The writer reuses the chunk once both have left.
fn a_log_is_read_whole_by_all<const WEAK: usize>() {
    let (chunk, links) = (Memory::<WEAK>::pair(), [(); 2].map(|()| Memory::<WEAK>::pair()));
    let (logged, own) = (Frame::new(MESSAGE, 0, 8), Frame::new(MESSAGE, 0, 16));
    chunk[0].store_frame(LINE as u64, own.encode() | LINE as u64, Relaxed);
    let mut lenders = links.each_ref().map(|link| {
        let (mut writer, mut lent) = (Writer::new(&link[0]), Lent::new());
        lent.add(SharedBuf::on_heap(vec![0]));
        writer.commit(&link[0], Frame::new(JOIN, 0, 0));
        (writer, lent)
    });
    let readers = links.clone().map(|link| {
        let chunk = chunk.clone();
        thread::spawn(move || {
            let (mut reader, mut detour) = (Reader::default(), Reader::on_detour());
            let mut borrowings = Borrowings::default();
            assert_eq!(await_frame(&mut reader, &link[0]).0.kind, JOIN);
            borrowings.add(0).unwrap();
            // A reader that finds no more has been overtaken by nothing, and gives nothing back.
            let Some(first) = take(&mut detour, &chunk[0]) else { return };
            assert_eq!(first, (logged, 0));
            chunk[0].read_content(0);
            let Some((second, _)) = take(&mut detour, &chunk[0]) else { return };
            assert_eq!(second.kind, LEAVE);
            borrowings.give_back(&link[1], 0, 1);
            assert!(take(&mut reader, &link[0]).is_none_or(|(frame, _)| frame == own));
        })
    });
    chunk[0].write_content(0);
    let next = commit_alone(&chunk[0], 0, logged);
    commit_alone(&chunk[0], next, Frame::new(LEAVE, 0, 0));
    lenders[0].0.commit(&links[0][0], own);
    thread::yield_now();
    for ((_, lent), link) in lenders.iter_mut().zip(&links) {
        lent.reclaim(&link[1], drop);
    }
    if lenders.iter().all(|(_, lent)| lent.is_empty()) {
        chunk[0].write_content(0);
    }
    readers.into_iter().for_each(|reader| reader.join().unwrap());
}

#[test]
fn a_topics_log() {
    model(a_log_is_read_whole_by_all::<NOTHING>);
    assert!(catch_unwind(|| model(a_log_is_read_whole_by_all::<RING>)).is_err());
    assert!(catch_unwind(|| model(a_log_is_read_whole_by_all::<RETURNS>)).is_err());
}

/// The reader takes what it sees and then goes to sleep. It must have it all, or be rung for.
fn a_burst_is_seen_or_rung_for<const WEAK: usize>() {
    let sides = Memory::<WEAK>::pair();
    let mut sleep_flag = SleepFlag::new(&sides[1], true);
    let theirs = sides.clone();
    let writing = thread::spawn(move || {
        let ([ours, theirs], mut writer, mut sleep_watch) =
            (&*theirs, Writer::new(&theirs[0]), SleepWatch::default());
        let mut publish = || {
            assert!(writer.fits(ours, theirs, 0));
            writer.commit(ours, Frame::new(MESSAGE, 0, 0));
            sleep_watch.published(theirs)
        };
        let first = publish();
        (
            first,
            first | publish() | (sleep_watch.end_burst() && sleep_watch.published_burst(theirs)),
        )
    });
    let ([theirs, ours], mut reader, mut taken) = (&*sides, Reader::default(), 0);
    sleep_flag.arm(ours);
    Memory::<WEAK>::fence();
    while take(&mut reader, theirs).is_some() {
        taken += 1;
    }
    let (rung_at_once, rung) = writing.join().unwrap();
    assert!((taken >= 1 || rung_at_once) && (taken == 2 || rung), "a wake-up was lost");
}

#[test]
fn sleep_and_wake() {
    model(a_burst_is_seen_or_rung_for::<NOTHING>);
    assert!(catch_unwind(|| model(a_burst_is_seen_or_rung_for::<FENCES>)).is_err());
}

/// If the owner finds no change under way, it may use the window's bytes as its own.
fn a_confirmed_revocation_races_with_no_write<const WEAK: usize>() {
    let (sides, key) = (Memory::<WEAK>::pair(), WindowKey::first(8, Rights::WRITE));
    set_granted(&sides[0], key.slot, key.generation);
    let theirs = sides.clone();
    let writing = thread::spawn(move || {
        drop(change(&theirs[1], &theirs[0], &key, || theirs[0].write_content(0)))
    });
    set_granted(&sides[0], key.slot, 0);
    if being_changed(&sides[1]) != u64::from(key.generation) {
        sides[0].write_content(0);
    }
    writing.join().unwrap();
}

#[test]
fn revocation() {
    model(a_confirmed_revocation_races_with_no_write::<NOTHING>);
    assert!(catch_unwind(|| model(a_confirmed_revocation_races_with_no_write::<FENCES>)).is_err());
    assert!(
        catch_unwind(|| model(a_confirmed_revocation_races_with_no_write::<CHANGING>)).is_err()
    );
}

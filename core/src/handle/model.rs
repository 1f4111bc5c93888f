//! The list of submitted trays under loom, in every interleaving and with every stale read that the
//! memory model allows. Only the atomics are swapped; the code is the real one.
//!
//! Each check runs again with one ordering weakened, and must then fail.

use std::panic::catch_unwind;
use std::sync::atomic::Ordering::{self, Acquire, Relaxed, Release};

use loom::sync::Arc;
use loom::sync::atomic::{AtomicBool, AtomicU32};
use loom::thread;

use super::submitted::{Submitted, Word};

const NOTHING: u8 = 0;
const ADDING: u8 = 1;
const TAKING: u8 = 2;

/// A word on which `WEAK` is only relaxed.
struct Modelled<const WEAK: u8>(AtomicU32);

impl<const WEAK: u8> From<u32> for Modelled<WEAK> {
    fn from(value: u32) -> Self {
        Self(AtomicU32::new(value))
    }
}

impl<const WEAK: u8> Word for Modelled<WEAK> {
    fn load(&self, order: Ordering) -> u32 {
        self.0.load(order)
    }

    fn store(&self, value: u32, order: Ordering) {
        self.0.store(value, order);
    }

    fn change(&self, order: Ordering, change: impl FnMut(u32) -> Option<u32>) -> Option<u32> {
        let is_weak = matches!((WEAK, order), (ADDING, Release) | (TAKING, Acquire));
        self.0.fetch_update(if is_weak { Relaxed } else { order }, Relaxed, change).ok()
    }
}

type List<const WEAK: u8> = Submitted<3, Modelled<WEAK>>;

fn model(check: fn()) {
    let mut builder = loom::model::Builder::new();
    builder.preemption_bound = Some(3);
    builder.check(check);
}

/// Two callers add trays, while the worker takes a turn and then ends.
fn each_tray_is_taken_once_and_in_order_or_is_refused<const WEAK: u8>() {
    let list = Arc::new(List::<WEAK>::new());
    let callers = [&[1, 0][..], &[2]].map(|trays| {
        let list = list.clone();
        let add_all = move || trays.iter().copied().filter(|tray| list.add(*tray)).collect();
        (trays, thread::spawn::<_, Vec<usize>>(add_all))
    });
    let mut taken: Vec<usize> = list.take_all().take(4).collect();
    taken.extend(list.close().take(4));
    for (trays, caller) in callers {
        let theirs: Vec<_> = taken.iter().copied().filter(|tray| trays.contains(tray)).collect();
        assert_eq!(theirs, caller.join().unwrap());
    }
    assert!(list.is_empty() && list.take_all().next().is_none() && !list.add(0));
}

/// The worker settles the first tray at once, and its caller adds it again.
fn a_tray_that_comes_back_early_loses_no_other<const WEAK: u8>() {
    let shared = Arc::new((List::<WEAK>::new(), AtomicBool::new(false)));
    let theirs = shared.clone();
    let caller = thread::spawn(move || {
        let (list, is_settled) = &*theirs;
        assert!(list.add(0) && list.add(1));
        is_settled.load(Acquire) && list.add(0)
    });
    let (list, is_settled) = &*shared;
    let settle = |_: &usize| is_settled.store(true, Release);
    let mut taken: Vec<_> = list.take_all().take(4).inspect(settle).collect();
    let has_come_again = caller.join().unwrap();
    taken.extend(list.take_all().take(4));
    assert_eq!(taken, [0, 1, 0][..2 + usize::from(has_come_again)]);
}

#[test]
fn trays_are_taken_once_and_in_order_or_are_refused() {
    model(each_tray_is_taken_once_and_in_order_or_is_refused::<NOTHING>);
    let weakened: [fn(); 2] = [
        each_tray_is_taken_once_and_in_order_or_is_refused::<ADDING>,
        each_tray_is_taken_once_and_in_order_or_is_refused::<TAKING>,
    ];
    assert!(weakened.into_iter().all(|check| catch_unwind(|| model(check)).is_err()));
}

#[test]
fn trays_can_be_added_again_while_others_are_being_taken() {
    model(a_tray_that_comes_back_early_loses_no_other::<NOTHING>);
    assert!(catch_unwind(|| model(a_tray_that_comes_back_early_loses_no_other::<TAKING>)).is_err());
}

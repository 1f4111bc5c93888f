//! Random work and faults on the real code, with the clock moved by hand. A seed fixes all of it.
//!
//! `SIDELANE_TEST_SEEDS` is one seed, or a range such as `0..10000`. See `docs/testing.md`.

mod calls;
mod handler;
mod ledger;
mod logs;
mod tasks;
mod topics;
mod world;

use std::ops::Range;
use std::panic::catch_unwind;

use ledger::Counts;

fn seeds() -> Range<u64> {
    let Ok(text) = std::env::var("SIDELANE_TEST_SEEDS") else { return 0..400 };
    let number = |text: &str| text.parse().expect("SIDELANE_TEST_SEEDS is a number, or FIRST..END");
    text.split_once("..")
        .map_or_else(|| number(&text)..number(&text) + 1, |(first, end)| number(first)..number(end))
}

/// Gives the counts of what happened with a seed, and a hash of its order.
type World = fn(u64) -> (Counts, u64);

fn run(world: World, seeds: impl Iterator<Item = u64>) -> Counts {
    let mut total = Counts::new();
    for seed in seeds {
        let Ok((counts, trace)) = catch_unwind(|| world(seed)) else {
            panic!(
                "seed {seed} failed; SIDELANE_TEST_SEEDS={seed} scripts/test unit every_promise replays it"
            );
        };
        if seed % 10 == 0 {
            assert_eq!(world(seed).1, trace, "seed {seed} does not replay");
        }
        counts.into_iter().for_each(|(what, count)| *total.entry(what).or_default() += count);
    }
    total
}

/// Each of `troubles` must come about, since a run that never got into trouble would show nothing.
fn check(world: World, troubles: &[&str]) {
    let threads = std::thread::available_parallelism().unwrap().get();
    let mut total = Counts::new();
    std::thread::scope(|scope| {
        let parts = (0..threads)
            .map(|at| scope.spawn(move || run(world, seeds().skip(at).step_by(threads))));
        for (what, count) in Vec::from_iter(parts).into_iter().flat_map(|part| part.join().unwrap())
        {
            *total.entry(what).or_default() += count;
        }
    });
    println!("seeds {:?}: {total:#?}", seeds());
    for what in troubles.iter().filter(|_| seeds().count() >= 100) {
        assert!(total.contains_key(what), "never happened: {what}");
    }
}

#[test]
fn every_promise_of_streams_and_relays_holds_under_random_work_and_faults() {
    check(calls::run, &calls::TROUBLES);
}

#[test]
fn every_promise_of_shared_logs_holds_under_random_work_and_faults() {
    check(logs::run, &logs::TROUBLES);
}

#[test]
fn every_promise_of_topics_holds_under_random_work_and_faults() {
    check(topics::run, &topics::TROUBLES);
}

#[test]
fn every_promise_holds_under_random_work_and_faults() {
    let troubles = [
        "send refused",
        "response refused",
        "publish refused",
        "gap",
        "call timed out",
        "call cancelled",
        "peer lost",
        "drained",
    ];
    check(world::run, &troubles);
}

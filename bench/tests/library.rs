//! The library, as a user's own program has it.

#[allow(dead_code)]
#[path = "../examples/own_handler.rs"]
mod own_handler;

use sidelane_bench::{Comparison, Recorder};

#[test]
fn the_example_measures_its_own_handler_and_keeps_the_results() {
    let directory = tempfile::tempdir().unwrap();
    let results = own_handler::measure(directory.path()).unwrap();
    let report = &results.runs[0];
    assert_eq!((report.messages, report.interrupted), (1000, false));
    assert_eq!(report.rate.unwrap().asked_per_s, 1000.0);
    assert!(report.seconds >= 1.0 && report.round_trip_ns.unwrap().min > 0);
    assert!(results.to_string().contains("echo, 8 bytes over shm: 1000 round trips"));
    for name in ["latency.hlog", "latency.hgrm", "timeline.svg", "report.html"] {
        assert!(directory.path().join(name).is_file(), "{name}");
    }
    assert!(Comparison::load(&[directory]).unwrap().to_string().contains("echo over shm"));
}

#[test]
fn recording_allocates_nothing_even_as_intervals_end() {
    let (mut recorder, collector) = Recorder::new();
    let allocations = allocation_counter::measure(|| {
        let start = recorder.start();
        (0..10_000).for_each(|millis| recorder.record(start, start + millis * 1_000_000));
    });
    drop(recorder);
    assert_eq!((allocations.count_total, collector.report("", "", 0).messages), (0, 10_000));
}

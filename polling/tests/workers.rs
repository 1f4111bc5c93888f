//! Workers through their public API.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use sidelane_polling::{Error, Pinning, Work, WorkerPlan, Workers, allowed_cores};

struct Counting {
    panics: bool,
    stops: Arc<AtomicUsize>,
}

impl Work for Counting {
    fn turn(&mut self) -> usize {
        assert!(!self.panics, "on purpose");
        0
    }

    fn sleep(&mut self) {}

    fn stop(&mut self) {
        self.stops.fetch_add(1, Ordering::Relaxed);
    }
}

fn start(
    plans: &[WorkerPlan],
    panicking: Option<usize>,
    stops: &Arc<AtomicUsize>,
) -> Result<(Workers, Vec<Option<usize>>), Error> {
    let stops = stops.clone();
    Workers::start(plans, move |seat| {
        Ok((Counting { panics: panicking == Some(seat.index), stops: stops.clone() }, seat.core))
    })
}

#[test]
fn a_panic_stops_the_others_and_reaches_the_owner() {
    let stops = Arc::default();
    let plans = ["calm", "doomed", "quiet"].map(WorkerPlan::new);
    let (workers, _) = start(&plans, Some(1), &stops).unwrap();
    assert_eq!(workers.join().unwrap_err().to_string(), "worker doomed panicked: on purpose");
    assert_eq!(stops.load(Ordering::Relaxed), 2);
}

#[test]
fn a_panic_while_building_reaches_the_owner() {
    let build = |_| -> Result<(Counting, ()), Error> { panic!("early") };
    let error = Workers::start(&[WorkerPlan::new("only")], build).unwrap_err();
    assert_eq!(error.to_string(), "worker only panicked: early");
}

#[test]
fn a_core_outside_the_cpuset_fails_when_required_and_is_reported_when_preferred() {
    let (stops, good) = (Arc::default(), allowed_cores()[0]);
    let mut plans = ["good", "bad"].map(WorkerPlan::new);
    plans[0].core = Some((good, Pinning::Require));
    plans[1].core = Some((1023, Pinning::Require));
    let error = start(&plans, None, &stops).unwrap_err().to_string();
    assert!(error.contains("core 1023") && error.contains(&format!("from {good}")), "{error}");
    assert_eq!(stops.load(Ordering::Relaxed), 1, "the good worker was joined");

    plans[1].core = Some((1023, Pinning::Prefer));
    assert_eq!(start(&plans, None, &stops).unwrap().1, [Some(good), None]);
}

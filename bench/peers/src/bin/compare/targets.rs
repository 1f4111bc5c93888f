//! Sidelane's targets over shared memory and TCP, held against what was measured.

use crate::contestant::Contestant::{
    self, Aeron, Bare, Channels, Floor, Sidelane, Tcp, Tonic, Ucp, Unix,
};
use crate::summary::{Scope, Summary};
use crate::table::{Bound, Check};
use crate::tcp;
use crate::work::{FAST_RATE, LARGE, Metric, SMALL, Work};

/// With fewer rounds, two contestants that are 5% apart cannot be told apart.
const ROUNDS_FOR_A_SIZE: usize = 9;

pub fn checks(summary: &Summary<'_>, scope: Scope) -> Vec<Check> {
    let own = summary.best(Sidelane, scope);
    let check = |bound, name: &str, other: Option<f64>| {
        Check::ratio(bound, name, own.zip(other).map(|(own, other)| own / other))
    };
    let against = |bound, other: Contestant| check(bound, other.name(), summary.best(other, scope));
    // A peer with no figure might have been the best, so there is then no verdict.
    let against_best = |bound, name: &str, counts: fn(Contestant) -> bool| {
        let peers = summary.results.contestants.keys().copied();
        let peers = peers.filter(|&peer| peer.is_peer() && peer.takes_part(scope.work));
        let peers: Vec<_> = peers.filter(|&peer| counts(peer)).collect();
        let figures = peers.iter().filter_map(|&peer| summary.best(peer, scope));
        let is_complete = figures.clone().count() == peers.len();
        let best =
            figures.reduce(if scope.metric.is_better_higher() { f64::max } else { f64::min });
        let check = check(bound, name, best);
        if is_complete { check } else { check.unproven("but a peer has no figure") }
    };
    let against_touching = || {
        let counts = Contestant::touches_payload;
        let check = against_best(Bound::AtMost(1.05), "best peer that touches it", counts);
        let rivals = summary.results.contestants.keys().filter(|&&one| counts(one) && one != Floor);
        let mut bests = rivals.filter_map(|&one| summary.figures(one, scope).into_iter().next());
        match bests.all(|best| best.rounds >= ROUNDS_FOR_A_SIZE) {
            true => check,
            false => check.unproven("but on under 9 rounds"),
        }
    };
    let within_microseconds = |most| Check::new(Bound::AtMost(most), " µs", own.map(|ns| ns / 1e3));
    let small = Scope { work: Work::SMALL_ROUND_TRIP, metric: Metric::Mean, ..scope };
    match scope.work {
        Work::RoundTrip { size: SMALL } => vec![
            against(Bound::AtMost(1.25), Floor),
            against_best(Bound::Below(1.0), "best peer", |_| true),
            against_touching(),
        ],
        Work::RoundTrip { size: LARGE } => {
            vec![against(Bound::AtMost(1.1), Floor), against_touching()]
        }
        Work::RoundTrip { .. } => vec![against_touching()],
        Work::Stream => vec![
            against(Bound::AtLeast(0.4), Floor),
            against(Bound::AtLeast(1.25), Aeron),
            against(Bound::AtLeast(1.5), Aeron),
            against(Bound::AtLeast(6.0), Ucp),
            against_best(Bound::AtLeast(1.0), "best peer", |_| true),
        ],
        Work::RoundRobin => {
            let one = summary.best(Sidelane, Scope { work: Work::Stream, ..scope });
            vec![check(Bound::AtLeast(0.5), "one connection", one)]
        }
        Work::Stamped { .. } => vec![
            check(Bound::AtMost(1.75), "32 B round trip", summary.best(Sidelane, small)),
            check(Bound::AtMost(3.0), "32 B floor", summary.best(Floor, small)),
        ],
        Work::Paced { rate: FAST_RATE } if scope.metric == Metric::P50 => {
            vec![against(Bound::Below(1.0), Aeron)]
        }
        Work::Paced { .. } if scope.metric == Metric::P50 => Vec::new(),
        Work::Paced { .. } => vec![against(Bound::AtMost(1.0), Aeron)],
        Work::FromC { .. } => {
            vec![check(Bound::AtMost(1.1), "Rust's", summary.best(Sidelane, small))]
        }
        Work::BesideIdle => {
            vec![check(Bound::AtMost(1.5), "that with none", summary.best(Sidelane, small))]
        }
        Work::Call => vec![check(Bound::AtMost(1.25), "round trip", summary.best(Sidelane, small))],
        Work::PipelinedCalls => {
            let stream = summary.best(Sidelane, Scope { work: Work::Stream, ..scope });
            vec![check(Bound::AtLeast(0.25), "one way", stream)]
        }
        Work::TaskCalls => {
            let workers = summary.best(Sidelane, Scope { work: Work::PipelinedCalls, ..scope });
            // The target is the lesser of the two.
            match workers.zip(summary.best(Channels, scope)) {
                Some((workers, channels)) if 0.7 * channels < 0.06 * workers => {
                    vec![against(Bound::AtLeast(0.7), Channels)]
                }
                _ => vec![check(Bound::AtLeast(0.06), "workers' calls", workers)],
            }
        }
        Work::Sleeping { .. } => vec![against(Bound::AtMost(1.0), Unix)],
        Work::PublishToOne { .. } => Vec::new(),
        Work::Publish { size: size @ ..LARGE } => {
            let one = summary.best(Sidelane, Scope { work: Work::PublishToOne { size }, ..scope });
            vec![
                check(Bound::AtMost(1.5), "one subscriber", one),
                against(Bound::Below(1.0), Aeron),
                against(Bound::Below(1.0), Contestant::Iceoryx2),
            ]
        }
        Work::Publish { .. } => {
            let small = summary.best(Sidelane, Scope { work: Work::SMALL_PUBLISH, ..scope });
            vec![check(Bound::AtMost(2.0), "1 KiB", small)]
        }
        Work::FirstAmongMore => vec![within_microseconds(2.0)],
        Work::FirstMessage => vec![
            within_microseconds(1.0),
            against(Bound::Below(1.0), Tcp),
            check(Bound::Below(1.0), "busy TCP", summary.best(Tcp, small)),
        ],
        Work::Tcp(tcp::Work::RoundTrip | tcp::Work::SleepingRoundTrip) => vec![
            against(Bound::AtMost(1.1), Bare),
            against_best(Bound::Below(1.0), "best peer", |_| true),
        ],
        Work::Tcp(tcp::Work::Stream) => {
            vec![against_best(Bound::AtLeast(4.0), "best peer", |_| true)]
        }
        Work::Tcp(tcp::Work::Bulk) => vec![
            against(Bound::AtLeast(0.85), Bare),
            against_best(Bound::Above(1.0), "best peer", |_| true),
        ],
        Work::Tcp(tcp::Work::EncryptedBulk) => vec![against(Bound::AtLeast(0.85), Bare)],
        Work::Tcp(tcp::Work::TypedCalls) => vec![against(Bound::AtLeast(8.0), Tonic)],
        Work::Tcp(tcp::Work::BesideIdle) => {
            let alone = Scope { work: Work::Tcp(tcp::Work::RoundTrip), ..scope };
            vec![check(Bound::AtMost(1.3), "that with none", summary.best(Sidelane, alone))]
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::rounds::Results;
    use crate::summary::tests::{SCOPE, round};

    fn verdicts(entered: &[Contestant], means: &[(Contestant, f64)]) -> Vec<String> {
        let results = Results {
            contestants: entered.iter().map(|&one| (one, String::new())).collect(),
            rounds: means.iter().map(|&(one, mean)| round(one, "", [100.0; 2], mean)).collect(),
            ..Results::default()
        };
        checks(&Summary::new(&results), SCOPE).iter().map(Check::to_string).collect()
    }

    #[test]
    fn a_target_is_met_only_against_every_peer_that_was_entered() {
        let means = [(Floor, 100.0), (Sidelane, 130.0), (Aeron, 200.0)];
        assert_eq!(
            verdicts(&[Floor, Sidelane, Aeron], &means)[..2],
            ["≤ 1.25 × Floor: 1.30, **missed**", "< 1 × best peer: 0.65, met"]
        );
        assert_eq!(
            verdicts(&[Floor, Sidelane, Aeron, Tcp], &means)[1],
            "< 1 × best peer: 0.65, but a peer has no figure"
        );
    }

    #[test]
    fn a_size_is_met_only_on_nine_rounds_of_each() {
        let verdict = |own, rounds| {
            let means = [vec![(Sidelane, own); 9], vec![(Aeron, 100.0); rounds]].concat();
            verdicts(&[Sidelane, Aeron], &means).remove(2)
        };
        assert!(verdict(104.0, 9).ends_with("1.04, met"));
        assert!(verdict(104.0, 8).ends_with("1.04, but on under 9 rounds"));
        assert!(verdict(106.0, 8).ends_with("**missed**"));
    }

    #[test]
    fn the_floor_is_the_faster_of_its_own_rounds_and_the_probe() {
        // The probe reads 100 ns.
        let verdict = |floor| verdicts(&[Floor, Sidelane], &[(Floor, floor), (Sidelane, 140.0)]);
        assert_eq!(verdict(120.0)[0], "≤ 1.25 × Floor: 1.40, **missed**");
        assert_eq!(verdict(70.0)[0], "≤ 1.25 × Floor: 2.00, **missed**");
    }
}

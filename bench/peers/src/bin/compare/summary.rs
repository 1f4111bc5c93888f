//! From raw rounds to a median for each contestant, piece of work and placement.

use crate::contestant::Contestant;
use crate::placement::{classify, cluster, median, spread, steady};
use crate::rounds::{Results, Round};
use crate::work::{Metric, Work};

pub struct Summary<'a> {
    pub results: &'a Results,
    /// The floor of each placement in nanoseconds, lowest first.
    pub floors: Vec<f64>,
    /// The placement of each round.
    placements: Vec<Option<usize>>,
}

/// Which rounds a figure is taken from.
#[derive(Clone, Copy)]
pub struct Scope {
    pub work: Work,
    pub metric: Metric,
    /// `None` is every round, wherever the cores were.
    pub placement: Option<usize>,
}

pub struct Figure<'a> {
    pub median: f64,
    pub spread: Option<f64>,
    pub rounds: usize,
    pub settings: &'a str,
}

impl<'a> Summary<'a> {
    pub fn new(results: &'a Results) -> Self {
        let readings = results.rounds.iter().map(|round| round.floor_ns);
        let floors = cluster(readings.clone().filter_map(steady).collect());
        let placements = readings.map(|readings| classify(&floors, readings)).collect();
        Self { results, floors, placements }
    }

    pub fn rounds_in(&self, placement: Option<usize>) -> impl Iterator<Item = &'a Round> {
        let rounds = self.results.rounds.iter().zip(&self.placements);
        let is_kept = move |found: Option<usize>| placement.is_none() || found == placement;
        rounds.filter(move |(_, found)| is_kept(**found)).map(|(round, _)| round)
    }

    pub fn dropped(&self) -> usize {
        let rounds = self.results.rounds.iter().zip(&self.placements);
        rounds.filter(|(round, at)| at.is_none() && !round.entry.work.outlasts_placements()).count()
    }

    /// A figure for each of the contestant's settings, the best first. The probe counts as one of
    /// the floor's.
    pub fn figures(&self, contestant: Contestant, scope: Scope) -> Vec<Figure<'a>> {
        let mut rounds: Vec<_> = self.rounds_in(scope.placement).collect();
        rounds
            .retain(|round| (round.entry.contestant, round.entry.work) == (contestant, scope.work));
        rounds.sort_by_key(|round| &round.entry.settings);
        let figure = |alike: &[&'a Round]| {
            let values = alike.iter().filter_map(|round| scope.metric.read(&round.figures));
            let settings = &alike[0].entry.settings;
            let (median, spread) = (median(values.clone())?, spread(values));
            Some(Figure { median, spread, rounds: alike.len(), settings })
        };
        let by_settings = rounds.chunk_by(|one, next| one.entry.settings == next.entry.settings);
        let mut figures: Vec<_> = by_settings.filter_map(figure).collect();
        figures.extend(self.probe(scope).filter(|_| contestant == Contestant::Floor));
        figures.sort_by(|one, other| one.median.total_cmp(&other.median));
        if scope.metric.is_better_higher() {
            figures.reverse();
        }
        figures
    }

    /// The probe makes the same round trips as the floor, but between threads, and can be faster.
    fn probe(&self, scope: Scope) -> Option<Figure<'a>> {
        if (scope.work, scope.metric) != (Work::SMALL_ROUND_TRIP, Metric::Mean) {
            return None;
        }
        let median = *self.floors.get(scope.placement?)?;
        let readings = self.rounds_in(scope.placement).filter_map(|round| steady(round.floor_ns));
        let readings: Vec<_> = readings.collect();
        let (rounds, settings) = (readings.len(), "the placement probe");
        Some(Figure { median, spread: spread(readings), rounds, settings })
    }

    pub fn best(&self, contestant: Contestant, scope: Scope) -> Option<f64> {
        self.figures(contestant, scope).first().map(|figure| figure.median)
    }

    /// The middle placement of three, or else the one with the most rounds.
    pub fn usual_placement(&self) -> Option<usize> {
        match self.floors.len() {
            3 => Some(1),
            count => (0..count).max_by_key(|&index| self.rounds_in(Some(index)).count()),
        }
    }
}

#[cfg(test)]
pub mod tests {
    use serde_json::json;

    use super::*;
    use crate::rounds::Entry;

    pub const SCOPE: Scope =
        Scope { work: Work::SMALL_ROUND_TRIP, metric: Metric::Mean, placement: Some(0) };

    pub fn round(contestant: Contestant, settings: &str, floor_ns: [f64; 2], mean: f64) -> Round {
        let entry = Entry { work: SCOPE.work, contestant, settings: settings.to_owned() };
        Round {
            entry,
            at_seconds: 0.0,
            floor_ns,
            figures: json!({"round_trip_ns": {"mean": mean}}),
        }
    }

    #[test]
    fn a_figure_is_the_best_settings_median_over_the_steady_rounds_of_one_placement() {
        let aeron = |settings, floors, mean| round(Contestant::Aeron, settings, floors, mean);
        let rounds = vec![
            aeron("a", [100.0; 2], 150.0),
            aeron("b", [100.0; 2], 170.0),
            aeron("a", [101.0; 2], 900.0),
            aeron("a", [102.0; 2], 160.0),
            aeron("a", [100.0, 500.0], 1.0),
            aeron("a", [500.0; 2], 600.0),
        ];
        let results = Results { rounds, ..Results::default() };
        let summary = Summary::new(&results);
        assert_eq!(summary.best(Contestant::Aeron, SCOPE), Some(160.0));
        let far = Scope { placement: Some(1), ..SCOPE };
        assert_eq!(summary.best(Contestant::Aeron, far), Some(600.0));
        assert_eq!((summary.best(Contestant::Tcp, SCOPE), summary.dropped()), (None, 1));
    }
}

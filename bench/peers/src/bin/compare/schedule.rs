//! Whose round is next. The entries take turns, but when the cores have moved, those with the
//! fewest rounds in the new placement go first. No result has a say in it.

use crate::contestant::Contestant;
use crate::placement::{REACH, factor};
use crate::work::Work;

/// How many turns an entry may get ahead of another, to make use of a placement.
const LEAD: usize = 3;
/// An entry is not tried again once it has failed this often in a row.
const MOST_FAILURES: usize = 2;

struct History {
    work: Work,
    rounds_a_turn: usize,
    attempts: usize,
    failures_in_a_row: usize,
    /// Of its steady rounds.
    floors: Vec<f64>,
}

pub struct Schedule {
    entries: Vec<History>,
    most_rounds: u64,
}

/// More go to the headlines, and to the sizes, whose target needs nine rounds in every placement. UCX's
/// are slow to start, and it has no part in that target.
fn rounds_a_turn(work: Work, contestant: Contestant) -> usize {
    let is_size = matches!(work, Work::RoundTrip { .. }) && contestant != Contestant::Floor;
    if (work.is_headline() || is_size) && contestant.touches_payload() { 3 } else { 1 }
}

impl History {
    fn turns(&self, rounds: usize) -> usize {
        rounds / self.rounds_a_turn
    }

    fn rounds_near(&self, floor: f64) -> usize {
        if self.work.outlasts_placements() {
            return self.attempts;
        }
        self.floors.iter().filter(|&&other| factor(floor, other) <= REACH).count()
    }
}

impl Schedule {
    pub fn new(
        entries: impl Iterator<Item = (Work, Contestant)>,
        most_rounds: Option<u64>,
    ) -> Self {
        let history = |(work, contestant)| History {
            work,
            rounds_a_turn: rounds_a_turn(work, contestant),
            attempts: 0,
            failures_in_a_row: 0,
            floors: vec![],
        };
        Self {
            entries: entries.map(history).collect(),
            most_rounds: most_rounds.unwrap_or(u64::MAX),
        }
    }

    /// The entry to run, given the latest reading of the floor.
    pub fn next(&self, floor: f64) -> Option<usize> {
        let open = self.entries.iter().enumerate().filter(|(_, entry)| {
            entry.failures_in_a_row < MOST_FAILURES && (entry.attempts as u64) < self.most_rounds
        });
        let last = open.clone().map(|(_, entry)| entry.turns(entry.attempts)).min()?;
        let near_last = open.filter(|(_, entry)| entry.turns(entry.attempts) < last + LEAD);
        let need = |&(_, entry): &(usize, &History)| {
            let rounds = entry.rounds_near(floor);
            (entry.turns(rounds), entry.turns(entry.attempts), rounds, entry.attempts)
        };
        near_last.min_by_key(need).map(|(index, _)| index)
    }

    /// `floor` is `None` if it moved.
    pub fn note_round(&mut self, index: usize, floor: Option<f64>) {
        let entry = &mut self.entries[index];
        (entry.attempts, entry.failures_in_a_row) = (entry.attempts + 1, 0);
        entry.floors.extend(floor);
    }

    pub fn note_failure(&mut self, index: usize) {
        self.entries[index].attempts += 1;
        self.entries[index].failures_in_a_row += 1;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn order(work: Work, floors: &[f64]) -> Vec<usize> {
        let mut schedule = Schedule::new([(work, Contestant::Sidelane); 3].into_iter(), None);
        let run = |&floor: &f64| {
            let index = schedule.next(floor).unwrap();
            schedule.note_round(index, Some(floor));
            index
        };
        floors.iter().map(run).collect()
    }

    #[test]
    fn entries_alternate_in_one_placement() {
        for work in [Work::Stream, Work::BesideIdle] {
            assert_eq!(order(work, &[100.0; 12]), [0, 1, 2].repeat(4));
        }
    }

    #[test]
    fn a_placement_goes_to_those_that_lack_it() {
        let floors = [100.0, 500.0, 500.0, 100.0, 100.0, 500.0];
        assert_eq!(order(Work::BesideIdle, &floors), [0, 1, 2, 1, 2, 0]);
    }

    #[test]
    fn it_ends_when_each_has_had_its_rounds_or_keeps_failing() {
        let mut schedule =
            Schedule::new([(Work::Stream, Contestant::Sidelane); 2].into_iter(), Some(5));
        let mut attempts = [0; 2];
        while let Some(index) = schedule.next(100.0) {
            attempts[index] += 1;
            if index == 0 { schedule.note_round(index, None) } else { schedule.note_failure(index) }
        }
        assert_eq!(attempts, [5, 2]);
    }
}

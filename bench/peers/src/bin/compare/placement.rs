//! Telling the placements of two cores apart by their readings of the floor.
//!
//! A hypervisor moves virtual cores between physical ones, near each other or far. Bare metal has
//! one placement. So none is assumed: they are wherever the readings gather.

/// The floor has moved if its two readings differ by more than this factor.
const STEADY: f64 = 1.2;
/// A reading belongs to a placement within this factor of it.
pub const REACH: f64 = 1.3;
/// A smaller share of the readings is noise.
const LEAST_SHARE: f64 = 0.03;

pub fn median(values: impl IntoIterator<Item = f64>) -> Option<f64> {
    let mut values: Vec<_> = values.into_iter().collect();
    values.sort_by(f64::total_cmp);
    let upper = *values.get(values.len() / 2)?;
    Some((values[(values.len() - 1) / 2] + upper) / 2.0)
}

/// Half the distance between the quartiles, as a share of the median. One value has none.
pub fn spread(values: impl IntoIterator<Item = f64>) -> Option<f64> {
    let mut values: Vec<_> = values.into_iter().collect();
    values.sort_by(f64::total_cmp);
    let last = values.len().checked_sub(1).filter(|last| *last > 0)?;
    Some((values[last - last / 4] - values[last / 4]) / 2.0 / median(values)?)
}

/// The larger over the smaller.
pub fn factor(one: f64, other: f64) -> f64 {
    (one / other).max(other / one)
}

/// The floor during a round, unless it moved.
pub fn steady([before, after]: [f64; 2]) -> Option<f64> {
    (factor(before, after) <= STEADY).then_some((before + after) / 2.0)
}

/// The floor of each placement, lowest first. The densest gathering is taken first, so that stray
/// readings between two cannot join them.
pub fn cluster(mut readings: Vec<f64>) -> Vec<f64> {
    readings.sort_by(f64::total_cmp);
    let least = readings.len() as f64 * LEAST_SHARE;
    let mut floors = Vec::new();
    loop {
        let from = |start: usize| {
            &readings[start..readings.partition_point(|&other| other <= readings[start] * STEADY)]
        };
        let densest = (0..readings.len()).map(from).max_by_key(|window| window.len());
        let densest = densest.filter(|window| window.len() as f64 >= least);
        let Some(floor) = densest.and_then(|window| median(window.iter().copied())) else { break };
        readings.retain(|&reading| factor(reading, floor) > REACH);
        floors.push(floor);
    }
    floors.sort_by(f64::total_cmp);
    floors
}

pub fn nearest(floors: &[f64], reading: f64) -> Option<usize> {
    let distance = |&index: &usize| factor(floors[index], reading);
    (0..floors.len()).min_by(|one, other| distance(one).total_cmp(&distance(other)))
}

/// The placement of a round, if it had just one.
pub fn classify(floors: &[f64], readings: [f64; 2]) -> Option<usize> {
    let reading = steady(readings)?;
    let index = nearest(floors, reading)?;
    let is_one = readings.iter().all(|&reading| nearest(floors, reading) == Some(index));
    (is_one && factor(floors[index], reading) <= REACH).then_some(index)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn evenly(low: f64, high: f64, count: u32) -> impl Iterator<Item = f64> {
        (0..count).map(move |step| low + (high - low) * f64::from(step) / f64::from(count))
    }

    #[test]
    fn medians() {
        assert_eq!(median([]), None);
        assert_eq!(median([9.0, 1.0, 2.0]), Some(2.0));
        assert_eq!(median([9.0, 1.0, 2.0, 4.0]), Some(3.0));
    }

    #[test]
    fn a_spread_leaves_out_the_outer_quarters_once_there_are_five_rounds() {
        assert_eq!(spread([100.0]), None);
        assert_eq!(spread([110.0, 90.0]), Some(0.1));
        assert_eq!(spread([900.0, 105.0, 100.0, 95.0, 1.0]), Some(0.05));
    }

    #[test]
    fn three_placements_are_found_despite_strays_between_them() {
        let readings = evenly(60.0, 75.0, 20).chain(evenly(104.0, 118.0, 100));
        let readings = readings.chain(evenly(480.0, 590.0, 40)).chain([82.0, 90.0, 250.0, 3000.0]);
        let floors = cluster(readings.collect());
        assert_eq!(floors.len(), 3, "{floors:?}");
        let classes = [61.0, 74.0, 110.0, 585.0, 250.0].map(|at| classify(&floors, [at, at]));
        assert_eq!(classes, [Some(0), Some(0), Some(1), Some(2), None]);
    }

    #[test]
    fn a_steady_machine_has_one_placement() {
        assert_eq!(cluster(evenly(190.0, 225.0, 50).collect()).len(), 1);
        assert_eq!(cluster(vec![40.0]), [40.0]);
        assert!(cluster(Vec::new()).is_empty());
    }

    #[test]
    fn a_round_in_which_the_floor_moved_has_no_placement() {
        let floors = [70.0, 110.0];
        assert_eq!(classify(&floors, [108.0, 114.0]), Some(1));
        assert_eq!(classify(&floors, [70.0, 110.0]), None);
        assert_eq!(classify(&floors, [82.0, 95.0]), None);
        assert_eq!(classify(&[], [70.0, 70.0]), None);
    }
}

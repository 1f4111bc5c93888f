//! The range and the ticks of a chart's axis.

use crate::report::units;

const MAX_TICKS: usize = 10;

/// What an axis shows, which settles its scale and its labels.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Quantity {
    /// A quantile, with each further nine as wide as the last.
    Percentile,
    /// Seconds into the run.
    Elapsed,
    /// Nanoseconds, on a log scale.
    Time,
    /// Bytes, in doublings.
    Size,
    /// Operations a second, on a log scale.
    Rate,
    /// The same, from zero.
    LinearRate,
    /// Bytes a second, on a log scale.
    Bandwidth,
}

impl Quantity {
    /// Where a value lies, in the axis's own even measure. Any value gives a modest finite number.
    fn place(self, value: f64) -> f64 {
        let value = if value.is_nan() { 0.0 } else { value.clamp(0.0, 1e21) };
        match self {
            Self::Percentile => -(1.0 - value).max(1e-12).log10(),
            Self::Elapsed | Self::LinearRate => value,
            Self::Size => value.max(0.5).log2(),
            Self::Time | Self::Bandwidth => value.max(1.0).log10(),
            Self::Rate => value.max(1e-3).log10(),
        }
    }

    fn label(self, place: f64) -> String {
        let label = match self {
            Self::Percentile => {
                let decimals = (place - 2.0).max(0.0) as usize;
                format!("{:.decimals$}%", 100.0 - 100.0 * 0.1_f64.powf(place))
            }
            Self::Elapsed if place == 0.0 => "0".to_owned(),
            Self::Elapsed => units::time(place * 1e9),
            Self::Size => units::size(place.exp2() as usize),
            Self::Time => units::time(10_f64.powf(place)),
            Self::Rate => units::rate(10_f64.powf(place)),
            Self::LinearRate => units::rate(place),
            Self::Bandwidth => units::bandwidth(10_f64.powf(place)),
        };
        // Ticks are round numbers, so their zeros after the point say nothing.
        let (number, unit) = label.split_at(label.find([' ', '/', '%']).unwrap_or(label.len()));
        match number.contains('.') {
            true => format!("{}{unit}", number.trim_end_matches('0').trim_end_matches('.')),
            false => label,
        }
    }
}

pub(super) struct Axis {
    quantity: Quantity,
    low: f64,
    high: f64,
    ticks: Vec<f64>,
}

impl Axis {
    /// The axis that holds all these values.
    pub(super) fn fit(quantity: Quantity, values: impl Iterator<Item = f64>) -> Self {
        let bounds = values.map(|value| quantity.place(value)).map(|place| (place, place));
        let (low, high) = bounds.reduce(|a, b| (a.0.min(b.0), a.1.max(b.1))).unwrap_or((0.0, 1.0));
        let (low, high, ticks) = match quantity {
            Quantity::Percentile => (0.0, high.max(1.0), whole_ticks(0.0, high.max(1.0))),
            Quantity::Size => {
                let (low, high) = (low.floor(), high.ceil().max(low.floor() + 1.0));
                (low, high, whole_ticks(low, high))
            }
            Quantity::Elapsed => (0.0, high.max(1e-6), linear_ticks(high.max(1e-6))),
            Quantity::LinearRate => (0.0, high.max(1.0) * 1.1, linear_ticks(high.max(1.0) * 1.1)),
            Quantity::Time | Quantity::Rate | Quantity::Bandwidth => log_ticks(low, high),
        };
        Self { quantity, low, high, ticks }
    }

    /// How far along the axis a value lies, from 0 to 1.
    pub(super) fn fraction(&self, value: f64) -> f64 {
        (self.quantity.place(value) - self.low) / (self.high - self.low)
    }

    /// Each tick's fraction and label.
    pub(super) fn ticks(&self) -> impl Iterator<Item = (f64, String)> {
        let tick = |place: &f64| {
            ((place - self.low) / (self.high - self.low), self.quantity.label(*place))
        };
        self.ticks.iter().map(tick)
    }
}

fn whole_ticks(low: f64, high: f64) -> Vec<f64> {
    let (low, high) = (low as i32, (high + 1e-6) as i32);
    (low..=high).step_by((high - low) as usize / (MAX_TICKS + 2) + 1).map(f64::from).collect()
}

fn linear_ticks(high: f64) -> Vec<f64> {
    let unit = 10_f64.powf((high / MAX_TICKS as f64).log10().floor());
    let steps = [1.0, 2.0, 5.0].map(|digit| digit * unit);
    let step =
        steps.into_iter().find(|step| high / step <= MAX_TICKS as f64 + 0.5).unwrap_or(10.0 * unit);
    (0..=(high / step + 1e-6) as u32).map(|tick| f64::from(tick) * step).collect()
}

/// Runs from a round number to a round number: 1, 2 or 5 in a decade. With many, only 1 has a tick.
fn log_ticks(low: f64, high: f64) -> (f64, f64, Vec<f64>) {
    let decades = low.floor() as i32 - 1..=high.ceil() as i32 + 1;
    let round: Vec<f64> = decades
        .flat_map(|decade| [1.0_f64, 2.0, 5.0].map(|digit| f64::from(decade) + digit.log10()))
        .collect();
    let first = round.partition_point(|place| *place <= low + 1e-9) - 1;
    let last = round.partition_point(|place| *place < high - 1e-9).max(first + 1);
    let ticks = match last - first {
        ..=MAX_TICKS => round[first..=last].to_vec(),
        _ => whole_ticks(round[first].ceil(), round[last].floor()),
    };
    (round[first], round[last], ticks)
}

#[cfg(test)]
mod tests {
    use super::Quantity::*;
    use super::*;

    #[test]
    fn ticks_are_round() {
        let labels = |quantity, values: [f64; 2]| {
            let ticks = Axis::fit(quantity, values.into_iter())
                .ticks()
                .map(|(_, label)| label)
                .collect::<Vec<_>>();
            ticks.join("|")
        };
        assert_eq!(labels(Time, [130.0, 1900.0]), "100 ns|200 ns|500 ns|1 µs|2 µs");
        assert_eq!(labels(Percentile, [0.0, 0.9999]), "0%|90%|99%|99.9%|99.99%");
        assert_eq!(labels(Size, [0.0, 3.0]), "0 B|1 B|2 B|4 B");
        assert_eq!(labels(Rate, [0.5, 1.0]), "0.5/s|1/s");
    }

    #[test]
    fn any_values_fit() {
        let values = [f64::NAN, f64::INFINITY, -1.0, 0.0, 1e-300, 1.0, 1000.0, 1e300];
        for quantity in [Percentile, Elapsed, Time, Size, Rate, LinearRate, Bandwidth] {
            for pair in values.iter().flat_map(|a| values.map(|b| [*a, b])) {
                let axis = Axis::fit(quantity, pair.into_iter());
                assert!(pair.iter().all(|value| (-0.01..1.01).contains(&axis.fraction(*value))));
                assert!((2..=14).contains(&axis.ticks().count()), "{pair:?}");
            }
        }
    }
}

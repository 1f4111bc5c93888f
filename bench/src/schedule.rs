//! When each message of an open loop is due, and whether the loop kept up. It reads no clock.

use crate::clock::nanos;
use crate::{Length, Rate};

/// From one in a quarter of an hour to far more than any host can do.
const RATES: std::ops::RangeInclusive<f64> = 1e-3..=1e15;
/// A loop that is behind at its end has this and a tenth of its length to catch up.
const GRACE_NS: u64 = 1_000_000_000;

pub(crate) fn check_rate(rate: f64) -> sidelane::Result<()> {
    let refusal = || sidelane::Error::Invalid("rate: choose from 0.001 to 1e15 a second".into());
    RATES.contains(&rate).then_some(()).ok_or_else(refusal)
}

#[derive(Debug)]
pub(crate) struct Schedule {
    rate: f64,
    period_ns: f64,
    started_at: u64,
    /// When the message after the last would be due.
    pub(crate) ends_at: u64,
    pub(crate) gives_up_at: u64,
    /// How many are to be sent.
    count: u64,
    pub(crate) sent: u64,
    pub(crate) completed: u64,
    /// When the next is due, or never.
    pub(crate) next_due_at: u64,
    /// An overload builds a backlog that lasts, and a stall one that passes. So the verdict rests
    /// on the best moment of the last tenth, which begins with this message.
    first_of_finish: u64,
    least_time: u64,
    least_time_in_finish: u64,
    least_delay_in_finish: u64,
    is_late: bool,
    cut_at: Option<u64>,
}

impl Schedule {
    pub(crate) fn new(rate: f64, length: Length, started_at: u64) -> Self {
        let period_ns = 1e9 / rate;
        let (count, length_ns) = match length {
            Length::Count(count) => (count, (count as f64 * period_ns) as u64),
            // Less a rounding error, which would otherwise add a message.
            Length::Time(time) => ((time.as_secs_f64() * rate - 1e-6).ceil() as u64, nanos(time)),
        };
        let (count, ends_at) = (count.max(1), started_at.saturating_add(length_ns));
        Self {
            rate,
            period_ns,
            started_at,
            ends_at,
            gives_up_at: ends_at.saturating_add(GRACE_NS + length_ns / 10),
            count,
            sent: 0,
            completed: 0,
            next_due_at: started_at,
            first_of_finish: count - count.div_ceil(10),
            least_time: u64::MAX,
            least_time_in_finish: u64::MAX,
            least_delay_in_finish: u64::MAX,
            is_late: false,
            cut_at: None,
        }
    }

    #[inline(always)]
    pub(crate) fn due_at(&self, number: u64) -> u64 {
        self.started_at.saturating_add((number as f64 * self.period_ns) as u64)
    }

    #[inline(always)]
    pub(crate) fn note_sent(&mut self, now: u64) {
        if self.sent >= self.first_of_finish {
            self.least_delay_in_finish = self.least_delay_in_finish.min(now - self.next_due_at);
        }
        self.sent += 1;
        self.next_due_at = if self.sent < self.count { self.due_at(self.sent) } else { u64::MAX };
    }

    /// Returns when the message was due.
    #[inline(always)]
    pub(crate) fn note_completed(&mut self, number: u64, now: u64) -> u64 {
        let due_at = self.due_at(number);
        let time = now.saturating_sub(due_at);
        self.completed += 1;
        self.least_time = self.least_time.min(time);
        if number >= self.first_of_finish {
            self.least_time_in_finish = self.least_time_in_finish.min(time);
        }
        due_at
    }

    /// Sends no more, because the time to catch up has passed.
    pub(crate) fn give_up(&mut self) {
        (self.is_late, self.next_due_at, self.gives_up_at) = (true, u64::MAX, u64::MAX);
    }

    /// Sends no more, through no fault of the loop's.
    pub(crate) fn cut_short(&mut self, now: u64) {
        if self.next_due_at != u64::MAX {
            (self.cut_at, self.ends_at, self.next_due_at) = (Some(now), now, u64::MAX);
        }
    }

    pub(crate) fn is_settled(&self) -> bool {
        self.next_due_at == u64::MAX && self.completed >= self.sent
    }

    pub(crate) fn has_given_up(&self) -> bool {
        self.is_late
    }

    /// The achieved rate is left for the report to fill in.
    pub(crate) fn verdict(&self) -> Rate {
        let length_ns = (self.ends_at - self.started_at) as f64;
        let (scheduled, has_kept_up) = if self.cut_at.is_some() {
            let scheduled =
                ((length_ns / self.period_ns).ceil() as u64).clamp(self.sent, self.count);
            (scheduled, self.completed + 1 + scheduled / 100 >= scheduled)
        } else {
            let queueing = self.least_time_in_finish - self.least_time;
            let lag = queueing.max(self.least_delay_in_finish) as f64;
            (self.count, self.completed >= self.count && lag <= length_ns / 100.0 + self.period_ns)
        };
        let held = has_kept_up && !self.is_late;
        Rate { asked_per_s: self.rate, achieved_per_s: 0.0, scheduled, held }
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::*;

    const MS: u64 = 1_000_000;

    /// Ten seconds at 1,000 a second, against a server with an endless queue that takes `cost` for
    /// each, stops for `stall`, and is `distance` away. Returns the verdict and the p99.
    fn simulate(cost: u64, stall: std::ops::Range<u64>, distance: u64) -> (bool, u64) {
        let mut schedule = Schedule::new(1000.0, Length::Time(Duration::from_secs(10)), 0);
        let (mut free_at, mut times) = (0, Vec::new());
        while !schedule.is_settled() {
            let (number, now) = (schedule.sent, schedule.next_due_at);
            schedule.note_sent(now);
            free_at = now.max(free_at) + cost;
            free_at = if stall.contains(&free_at) { stall.end } else { free_at };
            times.push(free_at + distance - schedule.note_completed(number, free_at + distance));
            if free_at >= schedule.gives_up_at {
                schedule.give_up();
            }
        }
        times.sort_unstable();
        (schedule.verdict().held, times[times.len() * 99 / 100])
    }

    #[test]
    fn row_27_a_stall_that_is_caught_up_shows_in_the_percentiles_and_holds_the_rate() {
        for from in [0, 4000 * MS, 9500 * MS] {
            let (held, p99) = simulate(1000, from..from + 1000 * MS, 0);
            assert!(held && p99.abs_diff(900 * MS) < 5 * MS, "from {from}: {held}, {p99}");
        }
    }

    #[test]
    fn an_overload_or_an_endless_stall_does_not_hold_the_rate_but_a_distant_server_does() {
        assert!(simulate(MS * 99 / 100, 0..0, 500 * MS).0);
        assert!(!simulate(MS * 103 / 100, 0..0, 0).0);
        assert!(!simulate(1000, 9500 * MS..60_000 * MS, 0).0);
    }

    #[test]
    fn a_length_in_time_gives_the_messages_that_are_due_within_it() {
        for (rate, millis, count) in [(1000.0, 1100, 1100), (0.5, 3000, 2), (0.001, 1, 1)] {
            let length = Length::Time(Duration::from_millis(millis));
            assert_eq!(Schedule::new(rate, length, 7).count, count);
        }
        let endless = Schedule::new(1e15, Length::Time(Duration::MAX), 7);
        assert!(!endless.verdict().held);
    }
}

use std::time::{Duration, Instant};

/// Empty turns between two looks at the clock while an adaptive worker spins.
const TURNS_PER_CLOCK_READ: u64 = 32;
/// Empty turns that do not pause, since a pause is long beside the wait for a near core's answer.
const EAGER_TURNS: u64 = 16;

/// What a worker does when a turn found no work.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Idle {
    /// Keeps polling: the lowest latency, for a whole core.
    Spin,
    /// Spins for a while, then sleeps.
    Adaptive,
    /// Sleeps at once.
    Sleep,
}

/// Applies an [`Idle`] mode to a loop.
#[derive(Debug)]
pub struct Idler {
    mode: Idle,
    spin_for: Duration,
    empty_turns: u64,
    empty_since: Option<Instant>,
}

impl Idler {
    /// `spin_for` is how long [`Idle::Adaptive`] spins.
    pub fn new(mode: Idle, spin_for: Duration) -> Self {
        Self { mode, spin_for, empty_turns: 0, empty_since: None }
    }

    /// Takes the amount of work that a turn did, and says whether to sleep now.
    #[inline]
    pub fn should_sleep(&mut self, work: usize) -> bool {
        if work > 0 {
            self.empty_turns = 0;
            return false;
        }
        self.empty_turns += 1;
        if self.empty_turns > EAGER_TURNS {
            std::hint::spin_loop();
        }
        match self.mode {
            Idle::Spin => false,
            Idle::Sleep => true,
            Idle::Adaptive => self.has_spun_enough(),
        }
    }

    fn has_spun_enough(&mut self) -> bool {
        if self.empty_turns == TURNS_PER_CLOCK_READ {
            self.empty_since = None;
        }
        self.empty_turns.is_multiple_of(TURNS_PER_CLOCK_READ)
            && self.empty_since.get_or_insert_with(Instant::now).elapsed() >= self.spin_for
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_mode_sleeps_when_it_should() {
        let first_sleep = |mode, spin_for| {
            let mut idler = Idler::new(mode, spin_for);
            assert!(!idler.should_sleep(1));
            (1..1000).find(|_| idler.should_sleep(0))
        };
        assert_eq!(first_sleep(Idle::Spin, Duration::ZERO), None);
        assert_eq!(first_sleep(Idle::Sleep, Duration::MAX), Some(1));
        assert_eq!(first_sleep(Idle::Adaptive, Duration::MAX), None);
        assert_eq!(first_sleep(Idle::Adaptive, Duration::ZERO), Some(TURNS_PER_CLOCK_READ));
    }
}

//! Giving up on spinning where it does not pay, as when what is awaited needs this very core.

/// After a run of spins in vain, only one chance in two to this power is taken.
const MOST_MISSES: u8 = 8;

#[derive(Default)]
pub(super) struct Backoff {
    misses: u8,
    chances_passed: u16,
}

impl Backoff {
    /// Whether to spin this time. If so, [`note`](Self::note) how it went.
    pub(super) fn is_worth_a_try(&mut self) -> bool {
        self.chances_passed += 1;
        let is_due = self.chances_passed >= 1 << self.misses;
        if is_due {
            self.chances_passed = 0;
        }
        is_due
    }

    pub(super) fn note(&mut self, has_paid: bool) {
        self.misses = if has_paid { 0 } else { MOST_MISSES.min(self.misses + 1) };
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn tries(backoff: &mut Backoff, chances: usize, do_they_pay: bool) -> usize {
        let take =
            |_: &usize| backoff.is_worth_a_try().then(|| backoff.note(do_they_pay)).is_some();
        (0..chances).filter(take).count()
    }

    #[test]
    fn spins_grow_rare_while_they_are_in_vain_and_come_back_afterwards() {
        let backoff = &mut Backoff::default();
        assert_eq!(tries(backoff, 100, true), 100);
        assert!(tries(backoff, 10_000, false) < 50);
        tries(backoff, 256, true);
        assert_eq!(tries(backoff, 100, true), 100);
    }
}

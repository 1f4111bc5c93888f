//! The credit of one direction of a streamed call.
//!
//! An item may be sent while the credit is above 0, so one of any length can pass. The credit starts
//! small and doubles as the reader reads, so that many streams which nobody reads tie up little.

use crate::memory::LEAST_CHARGE;
use crate::wire::Violation;

/// Both sides count on this from the start. The default `connection.streams` of them come to half of
/// the default pool, which is what one connection may have set aside.
pub(super) const FIRST_CREDIT: usize = 32 << 10;
/// More would keep a fast reader fed across a longer round trip, and tie up more for one that stops.
const MOST_CREDIT: usize = 1 << 20;

/// The credit that an item uses. It has a ceiling, so that one large item can travel while the last is read.
pub(super) fn cost(len: usize) -> usize {
    len.clamp(LEAST_CHARGE, MOST_CREDIT / 2)
}

/// The receiver's side.
pub(super) struct ReceiveCredit {
    size: usize,
    /// The cost of the items that have arrived, and for which no credit has been given back.
    used: usize,
    /// The part of that which has been read.
    read: usize,
}

impl Default for ReceiveCredit {
    fn default() -> Self {
        Self { size: FIRST_CREDIT, used: 0, read: 0 }
    }
}

impl ReceiveCredit {
    pub(super) fn on_arrival(&mut self, len: usize) -> Result<(), Violation> {
        if self.used >= self.size {
            return Err("the peer sent an item without credit");
        }
        self.used += cost(len);
        Ok(())
    }

    /// Counts so much as read, or all that has arrived, and gives the credit to send now.
    pub(super) fn on_read(&mut self, cost: usize) -> Option<usize> {
        self.read = self.used.min(self.read.saturating_add(cost));
        if self.read < self.size / 4 {
            return None;
        }
        let (read, growth) =
            (std::mem::take(&mut self.read), self.size.min(MOST_CREDIT - self.size));
        (self.used, self.size) = (self.used - read, self.size + growth);
        Some(read + growth)
    }
}

#[cfg(test)]
mod tests {
    use std::collections::VecDeque;

    use proptest::prelude::*;

    use super::*;

    proptest! {
        #[test]
        fn a_sender_is_never_refused_wrongly_or_left_without_credit(
            steps in prop::collection::vec((any::<bool>(), 0..22u32), 0..300),
        ) {
            let (mut given, mut unread) = (ReceiveCredit::default(), VecDeque::new());
            let mut credit = FIRST_CREDIT as i64;
            for (is_send, magnitude) in steps {
                if is_send {
                    prop_assert_eq!(given.on_arrival(1 << magnitude).is_ok(), credit > 0);
                    if credit > 0 {
                        credit -= cost(1 << magnitude) as i64;
                        unread.push_back(cost(1 << magnitude));
                    }
                } else if let Some(cost) = unread.pop_front() {
                    credit += given.on_read(cost).unwrap_or(0) as i64;
                }
                prop_assert!(credit > 0 || !unread.is_empty());
                prop_assert!(unread.iter().sum::<usize>() < MOST_CREDIT + MOST_CREDIT / 2);
            }
        }
    }
}

//! Letting many tasks' sends share a flush, while their driver is a task that is about to run.
//!
//! The driver's next turn sends them. But a task may block the thread before that, so the control
//! thread stands by, and flushes in the driver's place.

use std::sync::Weak;
use std::time::Duration;

use super::hub::Hub;
use crate::Endpoint;
use crate::control::Controller;

/// After so many uses of the endpoint it is flushed anyway, so that the peer works on those meanwhile.
/// On an EPYC, typed calls over TCP are six times as fast with 64 as with 1, and with 128 up to a tenth more.
const MOST_HELD: usize = 128;
/// The longest that a blocked thread holds sends up. Under load, the control thread wakes this often.
const STAND_BY_EVERY: Duration = Duration::from_millis(5);

pub(super) struct Batch {
    hub: Weak<Hub>,
    /// Uses of the endpoint since it was last flushed.
    held: usize,
    is_control_standing_by: bool,
    /// Some were held since the control thread last looked.
    is_in_use: bool,
}

impl Batch {
    #[cfg(feature = "tokio")]
    pub(super) fn new(hub: Weak<Hub>) -> Self {
        Self { hub, held: 0, is_control_standing_by: false, is_in_use: false }
    }

    /// A task may have sent something.
    #[inline]
    pub(super) fn hold(&mut self, endpoint: &mut Endpoint) {
        (self.held, self.is_in_use) = (self.held + 1, true);
        if self.held >= MOST_HELD {
            self.flush(endpoint);
        } else if !std::mem::replace(&mut self.is_control_standing_by, true) {
            let hub = self.hub.clone();
            endpoint.shared().queues.commands.send(|controller| stand_by(controller, hub));
        }
    }

    pub(super) fn note_flushed(&mut self) {
        self.held = 0;
    }

    fn flush(&mut self, endpoint: &mut Endpoint) {
        if std::mem::take(&mut self.held) > 0 {
            endpoint.flush();
        }
    }

    /// Says whether the control thread is to look again.
    pub(super) fn flush_for_driver(&mut self, endpoint: &mut Endpoint) -> bool {
        self.flush(endpoint);
        self.is_control_standing_by = std::mem::take(&mut self.is_in_use);
        self.is_control_standing_by
    }
}

fn stand_by(controller: &mut Controller, hub: Weak<Hub>) {
    controller.run_after(STAND_BY_EVERY, |controller| {
        if hub.upgrade().is_some_and(|hub| hub.flush_for_driver()) {
            stand_by(controller, hub);
        }
    });
}

//! Handing the completion queues' entries to their connections.

use std::sync::Arc;

use super::Endpoint;
use super::connection::State;
use crate::transport::Link;
use crate::transport::verbs::{Completion, Lane};

/// More than a queue pair can complete before it has a link. Older ones are of failed attempts.
const MAX_STASHED: usize = 1024;

pub(super) struct LaneState {
    lane: Arc<Lane>,
    is_armed: bool,
}

impl From<Arc<Lane>> for LaneState {
    fn from(lane: Arc<Lane>) -> Self {
        Self { lane, is_armed: false }
    }
}

impl Endpoint {
    /// Takes a batch from each queue, and returns the size of the largest.
    pub(super) fn poll_completions(&mut self) -> usize {
        let lanes = std::mem::take(&mut self.lanes);
        let counts =
            lanes.iter().map(|state| state.lane.poll(|completion| self.on_completion(completion)));
        let largest = counts.max().unwrap_or(0);
        self.lanes = lanes;
        largest
    }

    /// Takes at least all that the queues held when it was called.
    pub(super) fn drain_completions(&mut self) {
        for _ in 0..=self.port.settings.completion_queue / Lane::BATCH {
            if self.poll_completions() < Lane::BATCH {
                break;
            }
        }
    }

    #[inline]
    fn on_completion(&mut self, completion: Completion) {
        let index = completion.index();
        let Some(conn) = self.conns.get_mut(index) else { return };
        if let Some(link) = conn.link.as_mut().and_then(Link::as_verbs) {
            link.complete(completion);
            self.nudge(index);
        } else if conn.state == State::Connecting {
            let stashed = &mut conn.details.stashed;
            if stashed.len() == 2 * MAX_STASHED {
                stashed.drain(..MAX_STASHED);
            }
            stashed.push(completion);
        }
    }

    pub(super) fn replay_completions(&mut self, index: usize) {
        let stashed = std::mem::take(&mut self.conns[index].details.stashed);
        stashed.into_iter().for_each(|completion| self.on_completion(completion));
    }

    /// Asks to be woken by the next completion, and takes in those that came before.
    pub(super) fn arm_lanes(&mut self) {
        for state in self.lanes.iter_mut().filter(|state| !state.is_armed) {
            state.lane.arm();
            state.is_armed = true;
        }
        self.drain_completions();
    }

    pub(super) fn on_lane_wakeup(&mut self) {
        self.lanes.iter_mut().for_each(|state| state.is_armed &= !state.lane.take_event());
    }
}

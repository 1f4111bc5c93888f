//! Handing the completion queues' entries to their connections.

use std::sync::Arc;

use super::Endpoint;
use super::connection::{Conn, State};
use crate::transport::verbs::{Batch, Completion, Lane};
use crate::transport::{Link, unlikely};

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
    #[inline(never)]
    pub(super) fn poll_completions(&mut self) -> usize {
        let (mut batch, mut largest) = (Batch::new(), 0);
        for at in 0..self.lanes.len() {
            let completions = self.lanes[at].lane.poll(&mut batch);
            largest = largest.max(completions.len());
            completions.for_each(|completion| self.on_completion(completion));
        }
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

    #[inline(always)]
    fn on_completion(&mut self, completion: Completion) {
        let index = completion.index();
        let Some(conn) = self.conns.get_mut(index) else { return };
        let Some(link) = conn.link.as_mut().and_then(Link::as_verbs) else {
            return conn.stash(completion);
        };
        if link.complete(completion) || conn.is_attentive || !conn.is_hot {
            unlikely();
            self.nudge(index);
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

impl Conn {
    #[cold]
    fn stash(&mut self, completion: Completion) {
        if self.state == State::Connecting {
            let stashed = &mut self.details.stashed;
            if stashed.len() == 2 * MAX_STASHED {
                stashed.drain(..MAX_STASHED);
            }
            stashed.push(completion);
        }
    }
}

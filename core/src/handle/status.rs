//! How a connection stands, and each change to that.

use std::collections::VecDeque;
use std::sync::Arc;

use super::Connection;
use super::hub::{Core, Hub};
use super::lines::Condition;
use super::state::State;
use super::waiter::Unfinished;
use crate::{CloseReason, ConnId, Error, Peer, Result};

/// The changes that one reader can fall behind by. Older ones are forgotten.
const MOST_CHANGES: usize = 1024;

/// How a [`Connection`] stands.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub enum Status {
    /// It has been accepted, and has yet to open.
    Connecting,
    /// It is open. Under [`reconnect`](crate::ConnectOptions::reconnect), each time that this comes
    /// is a new connection, of which the server knows nothing yet.
    #[non_exhaustive]
    Open {
        /// The other side.
        peer: Peer,
    },
    /// The peer is going away. Under `reconnect`, open calls are still answered, and new ones wait
    /// for its successor. Otherwise, finish what is outstanding and close.
    Draining,
    /// Its server has gone, and it is looking for the next.
    #[non_exhaustive]
    Reconnecting {
        /// How the last connection ended.
        reason: CloseReason,
    },
    /// It is over for good.
    #[non_exhaustive]
    Closed {
        /// Why.
        reason: CloseReason,
    },
}

/// A connection's [`Status`], and then each change to it. It does not keep the connection open.
#[derive(derive_more::Debug)]
#[debug("Changes")]
pub struct Changes {
    hub: Arc<Hub>,
    first: ConnId,
    /// `None` in a forked child.
    key: Option<usize>,
}

/// What a [`Changes`] has yet to give.
#[derive(Default)]
pub(super) struct Watcher {
    unseen: VecDeque<Status>,
    has_ended: bool,
}

impl Watcher {
    fn push(&mut self, status: Status) {
        self.has_ended = matches!(status, Status::Closed { .. });
        if self.unseen.len() == MOST_CHANGES {
            self.unseen.pop_front();
        }
        self.unseen.push_back(status);
    }
}

impl Connection {
    /// How it stands now.
    pub fn status(&self) -> Status {
        match self.hub().lock() {
            Ok(mut core) => core.state.inbound(self.shared.first).status.clone(),
            Err(error) => Status::Closed { reason: error.into() },
        }
    }

    /// Its status now, and then each change in order. A reader that falls 1,024 behind loses the oldest.
    pub fn changes(&self) -> Changes {
        let (hub, first) = (self.handle().hub().clone(), self.shared.first);
        let key = hub.lock().ok().map(|mut core| core.state.watch(first));
        Changes { hub, first, key }
    }
}

impl Changes {
    /// The next status, or `None` after [`Status::Closed`].
    ///
    /// # Errors
    ///
    /// [`Error::Closed`] if the endpoint has ended with its Tokio runtime.
    pub async fn next(&self) -> Result<Option<Status>> {
        let key = self.key.ok_or(Error::Inherited)?;
        let attempt = |core: &mut Core| {
            let watcher = &mut core.state.watchers[key];
            match watcher.unseen.pop_front() {
                None if !watcher.has_ended => Err(Unfinished::Later),
                next => Ok(next),
            }
        };
        self.hub.until(Condition::Change(key), attempt).await
    }
}

impl Drop for Changes {
    fn drop(&mut self) {
        let (Some(key), Ok(mut core)) = (self.key, self.hub.lock()) else { return };
        core.state.watchers.remove(key);
        if let Some(inbound) = core.state.inbound.get_mut(&self.first) {
            inbound.watchers.retain(|watcher| *watcher != key);
        }
    }
}

impl State {
    fn watch(&mut self, first: ConnId) -> usize {
        let (mut watcher, key) = (Watcher::default(), self.watchers.vacant_key());
        let inbound = self.inbound(first);
        watcher.push(inbound.status.clone());
        inbound.watchers.push(key);
        self.watchers.insert(watcher)
    }

    pub(super) fn change_status(&mut self, first: ConnId, status: Status) {
        let inbound = self.inbound.get_mut(&first).expect("it lasts as long as its handles");
        for &key in &inbound.watchers {
            self.watchers[key].push(status.clone());
            self.lines.wake_first(Condition::Change(key));
        }
        inbound.status = status;
    }
}

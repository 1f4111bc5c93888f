//! Granting and revoking windows, and hearing of the peer's grants and writes.

use super::hub::Core;
use super::inbound::{Inbound, disconnected};
use super::lines::{Condition, Size};
use super::pending::PendingResult;
use super::results::Ended;
use super::state::State;
use super::waiter::Unfinished;
use super::{Connection, Handle, Status};
use crate::{ConnId, Endpoint, RemoteWindow, Result, Window};

/// The notices that are kept for an application that has never asked for one.
const MOST_EARLY_NOTICES: usize = 1 << 16;

impl Handle {
    /// Closes a window to all of this handle's peers, and waits until none can change it any more. See
    /// [`Endpoint::revoke`]. It goes on if the future is dropped.
    ///
    /// # Errors
    ///
    /// As there.
    pub async fn revoke(&self, window: &Window) -> Result<()> {
        let mut pending = PendingResult::new(self.hub());
        {
            let mut core = self.hub().lock()?;
            let token =
                pending.begin(&mut core, |endpoint, _| endpoint.revoke(window).map(|()| None))?;
            core.state.revocations.push((window.clone(), token));
        }
        pending.one_sided_result().await.map(drop)
    }
}

/// Their errors are those of [`Endpoint`], and [`Error::Disconnected`](crate::Error::Disconnected).
#[allow(clippy::missing_errors_doc)]
impl Connection {
    /// The window in the peer's hello, once the connection is open. After a reconnect it is the new
    /// server's.
    pub async fn window(&self) -> Result<Option<RemoteWindow>> {
        let attempt = |core: &mut Core| {
            let inbound = core.state.inbound(self.shared.first);
            match (inbound.closed(), &inbound.status) {
                (Some(reason), _) if inbound.first_peer.is_none() => {
                    Err(disconnected(reason).into())
                }
                (None, Status::Connecting) => Err(Unfinished::Later),
                _ if inbound.is_between_legs() => Err(Unfinished::Later),
                _ => Ok(inbound.hello_window),
            }
        };
        self.hub().until(Condition::Standing(self.shared.first), attempt).await
    }

    /// The next further window that the peer opens, with its header, or `None` after a graceful close.
    pub async fn next_window(&self) -> Result<Option<(RemoteWindow, Vec<u8>)>> {
        let take =
            |core: &mut Core| self.shared.try_take(core, |inbound| inbound.windows.pop_front());
        self.hub().until(Condition::Window(self.shared.first), take).await
    }

    /// Opens a further window to the peer, until it is [revoked](Handle::revoke) or the connection closes.
    /// It is not opened again after a reconnect, as one in the hello is.
    pub async fn send_window(&self, window: &Window, header: &[u8]) -> Result<()> {
        self.insist(Size::NONE, |endpoint, conn| endpoint.send_window(conn, window, header)).await
    }

    /// The notice of the peer's next [`write_notify`](Self::write_notify), all of whose bytes have
    /// landed, or `None` after a graceful close.
    ///
    /// From the first use of this on, unread notices hold the peer back as messages do. Before it, the
    /// latest 65,536 are kept.
    pub async fn next_notice(&self) -> Result<Option<u32>> {
        let take = |core: &mut Core| self.shared.try_take(core, Inbound::take_notice);
        self.hub().until(Condition::Notice(self.shared.first), take).await
    }
}

impl Inbound {
    fn take_notice(&mut self) -> Option<u32> {
        if !std::mem::replace(&mut self.reads_notices, true) {
            self.unread += self.notices.len();
        }
        self.notices.pop_front()
    }
}

impl State {
    pub(super) fn on_notice(&mut self, endpoint: &mut Endpoint, conn: ConnId, notice: u32) {
        let Some(inbound) = self.owner_of(conn) else { return };
        inbound.notices.push_back(notice);
        if inbound.reads_notices {
            self.arrival(endpoint, conn, Condition::Notice);
        } else if inbound.notices.len() > MOST_EARLY_NOTICES {
            inbound.notices.pop_front();
        }
    }

    pub(super) fn on_revoked(&mut self, window: &Window, result: Result<()>) {
        if let Some(at) = self.revocations.iter().position(|(revoked, _)| revoked == window) {
            let (_, token) = self.revocations.remove(at);
            self.end(token, || Ended::OneSided(result.map(|()| None)));
        }
    }
}

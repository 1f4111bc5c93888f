//! Granting our windows to peers, and taking them back.

use super::Endpoint;
#[cfg(doc)]
use crate::Error;
use crate::base::millis;
use crate::connection::{Wants, check_header};
use crate::control::{Notice, TICK};
use crate::{ConnId, Event, Result, Window};

pub(super) struct Revocation {
    window: Window,
    /// The grants under which a change may be under way.
    unconfirmed: Vec<(ConnId, u32)>,
    /// When to stop waiting for `unconfirmed`. `None` while the control thread withdraws or moves the window.
    deadline: Option<u64>,
}

impl Endpoint {
    /// Opens a further window to the peer, who gets [`Event::Window`] with `header`, in order with
    /// messages. A connection has up to 64 windows open each way, and has no room for one before
    /// [`Event::Connected`].
    ///
    /// # Errors
    ///
    /// As [`send`](Self::send); [`Error::Limit`]; and [`Error::Denied`] if the window is being
    /// revoked, would take atomics from both a card and CPUs, or is [adopted](Window::adopt) and the
    /// peer is on this host.
    pub fn send_window(&mut self, conn: ConnId, window: &Window, header: &[u8]) -> Result<()> {
        check_header(header.len())?;
        let index = self.connections.usable(conn)?;
        self.note_grant(window)?;
        let found = &mut self.connections.slots[index];
        let (true, Some(link)) = (found.has_room(), &mut found.link) else {
            return Err(found.refuse(Wants::FRAME));
        };
        link.prepare_grant(window)?;
        link.grant(header, found.details.grants.add(window)?, window);
        Ok(())
    }

    /// Closes a window to all of this endpoint's peers. It ends in [`Event::Revoked`], whatever the
    /// peers do, and the window can then be granted again.
    ///
    /// A same-host peer that is stuck in a write is left behind by moving the window to fresh
    /// pages, so do not write to it yourself until the event, and a [`read_many`](Self::read_many)
    /// into it may fail. An RDMA operation that races with the
    /// revocation closes its connection, and so does an accept whose hello has the window.
    ///
    /// # Errors
    ///
    /// [`Error::Denied`] if it is being revoked already, or if it is writable and another endpoint
    /// has granted it too.
    pub fn revoke(&mut self, window: &Window) -> Result<()> {
        self.connections.check_origin()?;
        self.check_not_revoking(window)?;
        window.begin_revocation(self.connections.id)?;
        let unconfirmed = self.withdraw(window);
        self.revocations.push(Revocation { window: window.clone(), unconfirmed, deadline: None });
        let (endpoint, window) = (self.shared().clone(), window.clone());
        self.shared().command(move |controller| controller.withdraw(&endpoint, window));
        Ok(())
    }

    pub(super) fn note_grant(&self, window: &Window) -> Result<()> {
        self.check_not_revoking(window)?;
        window.note_grant(self.connections.id)
    }

    fn check_not_revoking(&self, window: &Window) -> Result<()> {
        match self.revocations.iter().any(|revocation| revocation.window == *window) {
            true => Err(Window::being_revoked()),
            false => Ok(()),
        }
    }

    /// Returns the grants that it ended.
    fn withdraw(&mut self, window: &Window) -> Vec<(ConnId, u32)> {
        let mut ended = Vec::new();
        for index in 0..self.connections.slots.len() {
            let conn = &mut self.connections.slots[index];
            if let Some((_, hello)) = &mut conn.details.redial {
                hello.window.take_if(|offered| offered == window);
            }
            if let Some((slot, generation)) = conn.details.grants.withdraw(window) {
                conn.link.iter_mut().for_each(|link| link.withdraw(slot));
                ended.push((conn.id, generation));
                self.connections.nudge(index);
                // For the peer to let go of its memory.
                self.shared().start_ticks();
            }
        }
        ended
    }

    pub(super) fn on_withdrawn(&mut self, window: &Window) {
        // Connections may have been established with it meanwhile.
        let (late, now) = (self.withdraw(window), self.shared().now_ms());
        let Some(revocation) =
            self.revocations.iter_mut().find(|revocation| revocation.window == *window)
        else {
            return;
        };
        if window.is_exposed() {
            return self.move_to_fresh_pages(window.clone());
        }
        revocation.unconfirmed.extend(late);
        revocation.deadline = Some(now + millis(TICK));
        self.advance_revocations(0);
        if !self.revocations.is_empty() {
            self.shared().start_ticks();
        }
    }

    pub(super) fn advance_revocations(&mut self, now: u64) {
        let (mut confirmed, mut overdue) = (Vec::new(), Vec::new());
        for revocation in &mut self.revocations {
            let Some(deadline) = revocation.deadline else { continue };
            revocation.unconfirmed.retain(|(id, generation)| {
                let conn = &self.connections.slots[id.index()];
                conn.id == *id
                    && conn.link.as_ref().is_some_and(|link| link.is_being_changed(*generation))
            });
            if revocation.unconfirmed.is_empty() || !revocation.window.rights().can_change() {
                confirmed.push(revocation.window.clone());
            } else if now >= deadline {
                revocation.deadline = None;
                overdue.push(revocation.window.clone());
            }
        }
        confirmed.into_iter().for_each(|window| self.end_revocation(window, Ok(())));
        overdue.into_iter().for_each(|window| self.move_to_fresh_pages(window));
    }

    /// Leaves behind every peer that has the window mapped.
    fn move_to_fresh_pages(&self, window: Window) {
        let endpoint = self.shared().clone();
        self.shared().command(move |_| {
            let result = window.move_to_fresh_pages();
            endpoint.notify(Notice::Moved(window, result));
        });
    }

    pub(super) fn end_revocation(&mut self, window: Window, result: Result<()>) {
        self.revocations.retain(|revocation| revocation.window != window);
        self.connections.events.push_back(Event::Revoked { window, result });
    }
}

impl Drop for Revocation {
    fn drop(&mut self) {
        // Also when the endpoint goes first, or the window could never be granted again.
        self.window.end_revocation();
    }
}

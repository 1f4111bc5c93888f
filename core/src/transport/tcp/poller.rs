//! Finding the sockets that have work, at a cost that the idle ones do not add to.
//!
//! The socket that last had something is read directly, which spares its next message a call. One
//! look at an epoll set covers the rest. An endpoint with no TCP connection makes no call at all.

use std::sync::Arc;

use super::Link;
use super::input::SCRATCH;
use super::socket::{Ready, SocketSet};
use crate::transport::Links;

/// After so many turns with nothing, a socket is left to the set, if there are others in that.
const FAVOURED_TURNS: u32 = 4096;

/// Empty until the endpoint's first TCP connection.
#[derive(Default)]
pub(crate) struct Poller(Option<Box<Sockets>>);

struct Sockets {
    set: Arc<SocketSet>,
    reader: Reader,
    /// The last turn did not look at the set.
    has_skipped_set: bool,
}

struct Reader {
    scratch: Box<[u8]>,
    /// The slot that last had something, and the turns since.
    favourite: Option<(usize, u32)>,
}

impl Reader {
    /// Says whether anything came.
    #[inline]
    fn receive(&mut self, links: &mut impl Links, index: usize) -> bool {
        let Some((link, mut tab)) = links.with_tab::<Link>(index) else { return false };
        let Some(needs_tending) = link.receive(&mut self.scratch, &mut tab) else { return false };
        attend(links, index, needs_tending);
        self.favourite = Some((index, 0));
        true
    }
}

#[inline]
fn attend(links: &mut impl Links, index: usize, needs_tending: bool) {
    if needs_tending { links.nudge(index) } else { links.wake(index) }
}

impl Sockets {
    #[inline(never)]
    fn poll(&mut self, links: &mut impl Links) -> bool {
        let (Self { set, reader, has_skipped_set }, mut served) = (self, None);
        let is_alone = set.len() <= 1;
        if let Some((index, turns)) = reader.favourite.take()
            && (is_alone || turns < FAVOURED_TURNS)
            && links.get(index).is_some_and(|link: &mut Link| link.awaits_only_input())
        {
            reader.favourite = Some((index, turns.saturating_add(1)));
            served = reader.receive(links, index).then_some(index);
            // A message is delivered without waiting for the set, but the others never wait twice.
            *has_skipped_set = is_alone || served.is_some() && !*has_skipped_set;
            if *has_skipped_set {
                return served.is_some();
            }
        }
        let mut has_found = served.is_some();
        if set.len() > 0 {
            set.each_ready(|Ready { key: index, can_receive, can_send }| {
                has_found |= can_receive && served != Some(index) && reader.receive(links, index);
                if can_send && let Some(needs_tending) = links.get(index).map(Link::on_room) {
                    attend(links, index, needs_tending);
                }
            });
        }
        has_found
    }
}

impl crate::transport::Poller for Poller {
    #[inline(always)]
    fn poll(&mut self, links: &mut impl Links) -> bool {
        self.0.as_mut().is_some_and(|sockets| sockets.poll(links))
    }

    #[inline(always)]
    fn poll_while_resting(&mut self, _links: &mut impl Links) -> bool {
        false
    }

    fn on_open(&mut self, links: &mut impl Links, index: usize) {
        if let (None, Some(link)) = (&self.0, links.get::<Link>(index)) {
            let reader = Reader { scratch: vec![0; SCRATCH].into(), favourite: None };
            self.0 =
                Some(Box::new(Sockets { set: link.set.clone(), reader, has_skipped_set: false }));
        }
    }

    /// Only a socket that becomes ready ends a sleep, so one that is ready now must prevent it. It
    /// cannot be read here, since a handler that holds a frame may be the one to ask.
    fn arm(&mut self, links: &mut impl Links) {
        if let Some(sockets) = self.0.as_ref().filter(|sockets| sockets.set.len() > 0) {
            sockets.set.each_ready(|ready| links.nudge(ready.key));
        }
    }

    /// The next poll asks the kernel anyway.
    fn on_ready(&mut self, _links: &mut impl Links, _token: u64) {}
}

//! The contract's second part: finding an endpoint's links that have work, and sleeping until one has.

use super::Link;
use crate::memory::Tab;

/// A transport's state for one endpoint. It runs on the endpoint's worker.
///
/// The endpoint looks at each busy link every turn by itself. A poller tells it of the others.
pub(crate) trait Poller {
    /// Takes in a bounded amount at the start of each turn, and says whether there was anything.
    #[inline(always)]
    fn poll(&mut self, _links: &mut impl Links) -> bool {
        false
    }

    /// The same between the spins of a rest, which is too short for a system call.
    #[inline(always)]
    fn poll_while_resting(&mut self, links: &mut impl Links) -> bool {
        self.poll(links)
    }

    /// Takes in at least all that had arrived when it was called.
    fn drain(&mut self, _links: &mut impl Links) {}

    /// The connection in this slot has just been given its link, of any transport.
    fn on_open(&mut self, _links: &mut impl Links, _index: usize) {}

    /// Has the endpoint's epoll set become ready for all that arrives from now on.
    fn arm(&mut self, links: &mut impl Links);

    /// The endpoint is awake, and has yet to ask its epoll set why.
    fn on_waking(&mut self, _links: &mut impl Links) {}

    /// The epoll set has reported `token`, which may be another transport's.
    fn on_ready(&mut self, links: &mut impl Links, token: u64);
}

/// An endpoint's connections, as a poller sees them. Each is known by the index of its slot.
pub(crate) trait Links {
    /// The slot's link, if it has one of this transport.
    fn get<L: Link>(&mut self, index: usize) -> Option<&mut L>;

    /// The same, with its part of the account.
    fn with_tab<L: Link>(&mut self, index: usize) -> Option<(&mut L, Tab<'_>)>;

    /// Visits this transport's links that have been used since the last sleep.
    fn each_unarmed<L: Link>(&mut self, visit: impl FnMut(&mut L));

    /// Whether the slot's connection has yet to get its link.
    #[cfg_attr(not(verbs), expect(dead_code))]
    fn is_connecting(&self, index: usize) -> bool;

    /// Frames or room have arrived for the link.
    fn wake(&mut self, index: usize);

    /// As [`get`](Self::get), but only if it is plain that a [`wake`](Self::wake) would change nothing.
    #[cfg_attr(not(verbs), expect(dead_code))]
    fn get_awake<L: Link>(&mut self, index: usize) -> Option<&mut L>;

    /// Operations of a link that is awake may have ended, and it [needs nothing else](Link::shows_what_it_awaits).
    #[cfg_attr(not(verbs), expect(dead_code))]
    fn note_results(&mut self, index: usize);

    /// The link needs [tending](Link::tend) before the endpoint sleeps.
    fn nudge(&mut self, index: usize);
}

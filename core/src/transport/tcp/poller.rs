//! Finding the sockets that have work, at a cost that the idle ones do not add to.
//!
//! The socket that last had something is read directly, which spares its next message a call. One
//! look at an epoll set covers the rest. An endpoint with no TCP connection makes no call at all.

use std::sync::Arc;

use super::Link;
use super::input::SCRATCH;
use super::link::ReadOutcome;
use super::socket::{Ready, SocketSet};
use crate::transport::Links;

/// After so many turns with nothing, a socket is left to the set, if there are others in that.
const FAVOURED_TURNS: u32 = 4096;
/// After so many reads that found something, with none of another socket between, it leaves the
/// set. That and its return cost about as much as ten arrivals lose by the set.
const READS_TO_LEAVE_SETS: u32 = 64;

/// Empty until the endpoint's first TCP connection.
#[derive(Default)]
pub(crate) struct Poller(Option<Box<Sockets>>);

struct Sockets {
    set: Arc<SocketSet>,
    reader: SocketReader,
    /// The last turn did not look at the set.
    has_skipped_set: bool,
}

struct SocketReader {
    scratch: Box<[u8]>,
    favourite: Option<Favourite>,
}

/// The slot that last had something. Only its link can be out of the set.
#[derive(Clone, Copy)]
struct Favourite {
    index: usize,
    quiet_turns: u32,
    /// The reads that have found something since it became the favourite, or was armed by itself.
    reads: u32,
}

impl SocketReader {
    /// Says whether anything came.
    #[inline]
    fn receive(&mut self, links: &mut impl Links, index: usize) -> bool {
        let Some((link, mut tab)) = links.with_tab::<Link>(index) else { return false };
        let needs_tending = match link.receive(&mut self.scratch, &mut tab) {
            ReadOutcome::Nothing => return false,
            outcome => outcome == ReadOutcome::Chores,
        };
        match &mut self.favourite {
            Some(Favourite { index: same, quiet_turns, reads }) if *same == index => {
                (*quiet_turns, *reads) = (0, reads.wrapping_add(1));
                if *reads == READS_TO_LEAVE_SETS && link.awaits_only_input() {
                    link.leave_sets();
                }
            }
            _ => {
                self.drop_favourite(links);
                self.favourite = Some(Favourite { index, quiet_turns: 0, reads: 0 });
            }
        }
        attend(links, index, needs_tending);
        true
    }

    fn drop_favourite(&mut self, links: &mut impl Links) {
        if let Some(Favourite { index, .. }) = self.favourite.take()
            && links.get(index).is_some_and(|link: &mut Link| !link.rejoin_set())
        {
            links.nudge(index);
        }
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
        if let Some(Favourite { index, quiet_turns, .. }) = &mut reader.favourite {
            let (index, link) = (*index, links.get::<Link>(*index));
            let link = link.filter(|link| link.awaits_only_input());
            let is_alone =
                link.as_ref().is_some_and(|link| set.len() <= usize::from(link.is_in_set()));
            *quiet_turns = quiet_turns.saturating_add(1);
            if is_alone || link.is_some() && *quiet_turns <= FAVOURED_TURNS {
                served = reader.receive(links, index).then_some(index);
                // A message is delivered without waiting for the set, but the others never wait twice.
                *has_skipped_set = is_alone || served.is_some() && !*has_skipped_set;
                if *has_skipped_set {
                    return served.is_some();
                }
            } else {
                reader.drop_favourite(links);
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
            let reader = SocketReader { scratch: vec![0; SCRATCH].into(), favourite: None };
            self.0 =
                Some(Box::new(Sockets { set: link.set.clone(), reader, has_skipped_set: false }));
        }
        if let Some((link, mut tab)) = links.with_tab::<Link>(index)
            && link.take_early_input(&mut tab)
        {
            links.nudge(index);
        }
    }

    /// Only a socket that becomes ready ends a sleep, so one that is ready now must prevent it. It
    /// cannot be read here, since a handler that holds a frame may be the one to ask.
    fn arm(&mut self, links: &mut impl Links) {
        let Some(Sockets { set, reader, .. }) = self.0.as_deref_mut() else { return };
        if let Some(Favourite { index, reads, .. }) = &mut reader.favourite
            && let Some(link) = links.get::<Link>(*index)
            && link.awaits_only_input()
            && !link.is_in_set()
        {
            *reads = 0;
            if !link.arm_alone() {
                links.nudge(*index);
            }
        }
        if set.len() > 0 {
            set.each_ready(|ready| links.nudge(ready.key));
        }
    }

    /// The next poll asks the kernel anyway.
    fn on_ready(&mut self, _links: &mut impl Links, _token: u64) {}
}

//! Frames that are no messages: notices, grants, the steps of a close, and moves to other memory.

use super::intake::Blocker;
use super::phase::Phase;
use super::receive::Other;
use super::{Connections, Event};
use crate::CloseReason;
use crate::transport::{Link, Links, WatchedWord};
use crate::wire::Violation;
use crate::wire::frame::{self, Grant, Incoming};

impl Connections {
    /// The frame needs something that has yet to arrive. If it never will, this is the end.
    pub(super) fn wait_for_rest(&mut self, index: usize) -> Other {
        self.slots[index].details.blocker = Blocker::Elsewhere;
        if let Phase::Lost(reason, _) = &self.slots[index].state().phase {
            self.cut(index, reason.clone());
        }
        Other::Blocked
    }

    /// Acts on a frame that is no message.
    #[cold]
    pub(super) fn take_control<'f, 'e, L: Link + 'f>(
        &mut self,
        index: usize,
        Incoming { kind, header, body }: Incoming<'e>,
        past_it: &L::Frames<'f>,
    ) -> Result<(Other, Option<Event<'e>>), Violation> {
        let found = &mut self.slots[index];
        let (conn, word) = (found.id, || frame::snapshot(body).map(u32::from_le_bytes));
        let event = match kind {
            frame::NOTIFY => Some(Event::Notified { conn, notice: word()? }),
            frame::GRANT => {
                let grant = Grant::decode(body)?;
                if !found.link.as_mut().expect("the frame came by it").take_grant(&grant)? {
                    return Ok((self.wait_for_rest(index), None));
                }
                Some(Event::Window {
                    window: found.details.grants.note_remote(conn, grant.key),
                    header,
                })
            }
            frame::REVOKE => {
                found.details.grants.forget_remote(word()?);
                None
            }
            frame::DRAIN => {
                found.details.peer_is_draining = true;
                Some(Event::Draining { conn })
            }
            frame::CLOSE => {
                self.begin_close(index, CloseReason::PeerClosed);
                self.change(index, |state| state.phase.on_close_received());
                None
            }
            frame::MOVE | frame::JOIN | frame::LEAVE => {
                // It may hold the ring that is left, which the control thread is to unmap.
                self.schedule.words[index] = WatchedWord::default();
                let link = L::of(&mut found.link).expect("the frame came by it");
                link.consume(past_it);
                link.take_move(Incoming { kind, header, body })?;
                return Ok((Other::Delivered, None));
            }
            _ => return Err(frame::UNKNOWN_KIND),
        };
        self.get::<L>(index).into_iter().for_each(|link| link.consume(past_it));
        Ok((Other::Delivered, event))
    }
}

//! What a link does with each of its completions.

use super::{Holds, Link};
use crate::transport::OneSided;
use crate::transport::verbs::completions::Completion;
use crate::transport::verbs::packet::{HEADER, Header};
use crate::transport::verbs::receives::Keep;

/// What a completion leaves for its connection to do, besides delivering frames.
#[derive(Clone, Copy)]
pub(in crate::transport::verbs) enum Due {
    Nothing,
    /// Operations may have ended.
    Results,
    Tending,
}

impl Link {
    /// Takes in a packet that has frames and credit and nothing else. For any other completion it
    /// changes nothing, and gives `None`.
    #[inline(always)]
    pub(in crate::transport::verbs) fn take_plain_packet(
        &mut self,
        completion: Completion<'_>,
    ) -> Option<Due> {
        let (number, len) = (self.packets.qp.receive_number(completion), completion.sent_len()?);
        if !self.packets.receives.has_slot(number) {
            return None;
        }
        let take = |packet: &[u8]| {
            self.outbox.take_credits(Header::plain_credits(packet).ok_or(())?).map_err(drop)?;
            Ok::<_, ()>(Keep::Frames)
        };
        self.packets.receives.arrive(number, len, take).ok()?;
        let has_use_for_credit = self.holds.contains(Holds::BACKLOG) || self.outbox.has_loans();
        Some(if has_use_for_credit { Due::Tending } else { Due::Nothing })
    }

    #[inline(always)]
    pub(in crate::transport::verbs) fn complete(&mut self, completion: Completion<'_>) -> Due {
        let Some(number) = self.packets.qp.arrival(completion) else {
            return self.complete_request(completion);
        };
        self.take_plain_packet(completion)
            .unwrap_or_else(|| self.take_other_packet(number, completion.sent_len().unwrap_or(0)))
    }

    #[inline(always)]
    fn complete_request(&mut self, completion: Completion<'_>) -> Due {
        self.packets.complete(completion);
        self.outbox.recycle(&self.packets);
        self.may_have_results = self.has_operations();
        if self.needs_tending() || self.is_operation_waiting || self.transfers.get(0).is_some() {
            Due::Tending
        } else if self.may_have_results {
            Due::Results
        } else {
            Due::Nothing
        }
    }

    #[inline(never)]
    fn take_other_packet(&mut self, number: usize, len: usize) -> Due {
        let header = self.inbox.arrive(&mut self.packets, number, len);
        if let Err(violation) =
            header.and_then(|header| self.outbox.take_header(&self.packets, header))
        {
            self.packets.qp.fail_for(violation);
        }
        self.note_backlog();
        let may_begin_sending = len == HEADER && self.packets.qp.allow_sends();
        if may_begin_sending || self.needs_tending() { Due::Tending } else { Due::Nothing }
    }

    #[inline(always)]
    fn needs_tending(&self) -> bool {
        self.inbox.has_loans()
            || self.inbox.may_be_urgent()
            || self.outbox.has_unposted()
            || self.outbox.has_returns()
            || self.packets.qp.failure().is_some()
    }
}

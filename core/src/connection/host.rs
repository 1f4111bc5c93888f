//! All that a connection knows of the endpoint, the layers and the application above it.

use std::time::Duration;

use super::{Connections, Event, Message};
use crate::base::unlikely;
use crate::wire::tag::Tag;
use crate::{CloseReason, ConnId};

/// The application's closure.
pub(crate) trait Handler<H>: FnMut(&mut H, Event<'_>) {}

impl<H, F: FnMut(&mut H, Event<'_>) + ?Sized> Handler<H> for F {}

/// What owns the connections and the layers on them, and is handed to the application's handler.
pub(crate) trait Host: Sized {
    fn connections(&mut self) -> &mut Connections;

    /// Hands a tagged message to its layer, and any event that comes of it to the handler.
    fn on_tagged(
        &mut self,
        index: usize,
        message: Message<'_>,
        handler: &mut (impl Handler<Self> + ?Sized),
    );

    /// A layer has said that it [needs room](super::slot::LayerState::need), and there may be some.
    fn on_room(&mut self, index: usize);

    /// What was refused [on behalf of calls](Connections::on_behalf_of_calls) may have room now.
    fn on_room_for_calls(&mut self, index: usize);

    /// A message with this tag has waited this long for room in the pool. Returns true to drop it unread,
    /// in which case its layer has already dealt with the loss, such as by failing the call.
    fn forgoes(&mut self, index: usize, tag: Tag, waited: Duration) -> bool;

    /// The connection is over. What the layers report now comes before its `Closed` event.
    fn on_closed(&mut self, index: usize, reason: &CloseReason);

    /// Follows `on_closed`. The layers move what waited to be sent on `conn` to its successor, or else fail it.
    fn on_superseded(&mut self, conn: ConnId, reason: &CloseReason, successor: Option<ConnId>);

    /// Hands an event to the handler.
    #[inline(always)]
    fn emit(&mut self, handler: &mut (impl Handler<Self> + ?Sized), event: Event<'_>) {
        let id = self.connections().id;
        handler(self, event);
        self.connections().check_identity(id);
    }

    /// Hands the queued events to the handler, and counts them in `work`.
    #[inline(always)]
    fn emit_queued(&mut self, handler: &mut impl Handler<Self>, work: &mut usize) {
        if !self.connections().events.is_empty() {
            unlikely();
            *work += emit_all(self, handler);
        }
    }
}

#[inline(never)]
fn emit_all<H: Host>(host: &mut H, handler: &mut impl Handler<H>) -> usize {
    let mut count = 0;
    while let Some(event) = host.connections().events.pop_front() {
        host.emit(handler, event);
        count += 1;
    }
    count
}

impl Connections {
    #[inline(always)]
    pub(super) fn check_identity(&self, id: u64) {
        assert!(self.id == id, "a handler cannot replace the endpoint that is being polled");
    }
}

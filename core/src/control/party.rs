//! Whom the control thread makes a connection for.

use std::sync::Arc;
use std::time::Duration;

use super::{EndpointRef, Established, Notice};
use crate::config::Settings;
use crate::memory::Holdings;
use crate::stats::ConnMeters;
use crate::transport::{Channel, Offer, Opened, Update};
use crate::wire::hello::{HelloPacket, service_hash};
use crate::{Address, CloseReason, Peer};

/// An endpoint, or the owner of a connection that speaks a foreign protocol.
pub(crate) trait Party: Send {
    fn settings(&self) -> &Arc<Settings>;

    /// Sends a client's hello. Each attempt has a channel of its own.
    fn request(&mut self, channel: &mut dyn Channel, target: &Address) -> Result<(), CloseReason>;

    /// Answers a client's hello.
    fn accept(&mut self, channel: &mut dyn Channel, hello: &[u8]) -> Result<(), CloseReason>;

    /// Takes the connection, to which both sides have agreed. `peer` lacks the data of its hello.
    fn open(
        &mut self,
        channel: &mut dyn Channel,
        peer: Peer,
        answer: Vec<u8>,
    ) -> Result<(), CloseReason>;

    /// A client has given up on a channel, and must let go of all that it made for it.
    fn on_hang_up(&mut self) {}

    /// It never opened.
    fn on_failure(&mut self, reason: CloseReason);

    /// It was open, and nothing more will come on it.
    fn on_loss(&mut self, reason: CloseReason);

    /// How often to call [`on_heartbeat`](Self::on_heartbeat) while it is open.
    fn heartbeat(&self) -> Option<Duration> {
        None
    }

    fn on_heartbeat(&mut self) {}

    fn as_endpoint(&mut self) -> Option<&mut EndpointParty> {
        None
    }

    /// An endpoint's offer.
    fn offer(&mut self) -> Option<&mut Offer> {
        Some(&mut self.as_endpoint()?.offer)
    }
}

pub(crate) struct EndpointParty {
    pub(crate) endpoint: Arc<EndpointRef>,
    pub(crate) offer: Offer,
    pub(crate) meters: Arc<ConnMeters>,
    pub(crate) holdings: Arc<Holdings>,
}

impl EndpointParty {
    /// Sends the endpoint the link that `channel` has made.
    pub(super) fn hand_over(&mut self, channel: &mut dyn Channel, opened: Opened, peer: Peer) {
        let Opened { link, terms, theirs } = opened;
        let (conn, board) = (self.offer.conn, &self.endpoint.board);
        let peer = Peer { credentials: channel.credentials().cloned(), data: theirs.data, ..peer };
        board.open(conn, &peer, self.meters.clone(), self.holdings.clone(), link.probe());
        self.endpoint.stamp_time();
        let (our_window, their_window) = (self.offer.window.take(), theirs.window);
        let established = Established { link, terms, peer, our_window, their_window };
        self.endpoint.notify(Notice::Established(conn, Box::new(established)));
        channel.on_handed_over(&self.offer);
    }
}

impl Party for EndpointParty {
    fn settings(&self) -> &Arc<Settings> {
        &self.offer.local.settings
    }

    fn request(&mut self, channel: &mut dyn Channel, target: &Address) -> Result<(), CloseReason> {
        channel.request(&self.offer, service_hash(target.service()))
    }

    fn accept(&mut self, channel: &mut dyn Channel, hello: &[u8]) -> Result<(), CloseReason> {
        channel.accept(&self.offer, HelloPacket::decode(hello).map_err(CloseReason::Protocol)?)
    }

    fn open(
        &mut self,
        channel: &mut dyn Channel,
        peer: Peer,
        answer: Vec<u8>,
    ) -> Result<(), CloseReason> {
        channel.open(&self.offer, &answer).map(|opened| self.hand_over(channel, opened, peer))
    }

    fn on_failure(&mut self, reason: CloseReason) {
        self.endpoint.notify(Notice::Failed(self.offer.conn, reason));
    }

    fn on_loss(&mut self, reason: CloseReason) {
        self.endpoint.notify(Notice::Update(self.offer.conn, Update::Lost(reason)));
    }

    fn as_endpoint(&mut self) -> Option<&mut EndpointParty> {
        Some(self)
    }
}

//! Rare events, which go to the counters and to `tracing` from here, since either may take a lock.

use super::Port;
use crate::transport::{Link, Offer};
use crate::{CloseReason, ConnId, Peer};

pub(crate) enum Report {
    Closed(CloseReason),
    Stalled,
    /// A subscriber fell too far behind on the topic with this name.
    TooSlow(String),
}

pub(super) fn opened(offer: &Offer, peer: &Peer, link: &Link) {
    let board = &offer.port.board;
    tracing::info!(worker = board.name, conn = %offer.conn, peer = %peer.address, "connected");
    board.open(offer.conn, peer, offer.meters.clone(), link.probe());
}

pub(super) fn report(port: &Port, conn: ConnId, report: Report) {
    let worker = &port.board.name;
    match report {
        Report::Closed(reason) => {
            port.board.close(conn, &reason);
            if reason.is_graceful() {
                tracing::info!(worker, %conn, %reason, "closed");
            } else {
                tracing::warn!(worker, %conn, %reason, "closed");
            }
        }
        Report::Stalled => tracing::warn!(worker, %conn, "the peer takes no messages"),
        Report::TooSlow(topic) => tracing::warn!(worker, %conn, topic, "a subscriber is too slow"),
    }
}

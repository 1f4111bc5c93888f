//! Each transport's readers of a peer's bytes, for the fuzz targets.

use crate::wire::WindowKey;
use crate::wire::frame::{self, Grant, Incoming, Loan};

/// A same-host peer's segment.
pub fn ring(bytes: &[u8]) {
    super::shm::fuzzing::segment(bytes);
}

/// What a TCP peer sends after the handshake, between things that this side does.
pub fn records(bytes: &[u8]) {
    super::tcp::fuzzing::stream(bytes);
}

/// An RDMA packet.
#[cfg(verbs)]
pub fn packet(bytes: &[u8]) {
    use super::Frames as _;
    use super::verbs::frames::{FrameShape, Frames};
    use super::verbs::packet::{HEADER, Header};
    let mut last = FrameShape::default();
    let mut unread = Header::decode(bytes).map_or(&[][..], |_| &bytes[HEADER..]);
    while let Ok(mut frames) = Frames::new(unread, &mut last, SMALL_MESSAGE) {
        loop {
            read_frame(frames.current());
            frames.step_past();
            if !frames.has_another() {
                break;
            }
        }
        assert!(frames.unread().len() < unread.len());
        unread = frames.unread();
    }
}

/// An rsockets peer's private data, and then its words, each with a length and a descriptor.
#[cfg(verbs)]
pub fn rsockets(bytes: &[u8]) {
    use super::verbs::rsockets::ledger::Ledger;
    use super::verbs::rsockets::wire::Hello;
    const BUFFER: u64 = 512;
    let Ok(hello) = Hello::decode(bytes) else { return };
    assert_eq!(Hello::decode(&hello.encode()), Ok(hello));
    let mut ledger = Ledger::new(BUFFER as usize, &hello);
    for &[a, b, c, d, len, taken, wanted, descriptor @ ..] in bytes[40..].as_chunks::<23>().0 {
        if ledger.arrive(u32::from_be_bytes([a, b, c, d]), len.into(), |_| descriptor).is_err() {
            return;
        }
        assert!(ledger.received - ledger.read <= BUFFER);
        ledger.read = ledger.received.min(ledger.read + u64::from(taken));
        while let Some(offer) = ledger.take_offer() {
            assert!(offer.piece.is_none_or(|(slot, start)| {
                slot < hello.table.len.into() && start + BUFFER / 2 - ledger.read <= BUFFER
            }));
        }
        if let len @ 1.. = ledger.room().min(wanted.into()) as u32 {
            assert_eq!(ledger.spend(len).len, len);
        }
    }
}

pub(super) const SMALL_MESSAGE: usize = 256;

/// Returns the loan, if the frame is a valid one.
pub(super) fn read_frame(incoming: Incoming<'_>) -> Option<Loan> {
    assert!(incoming.header.len() <= frame::MAX_HEADER && incoming.body.len() <= SMALL_MESSAGE);
    std::hint::black_box([incoming.header, incoming.body].concat());
    if let (frame::GRANT, Ok(grant)) = (incoming.kind, Grant::decode(incoming.body)) {
        assert!(
            usize::from(grant.key.slot) < WindowKey::SLOTS
                && Grant::decode(&grant.encode()) == Ok(grant)
        );
    }
    Loan::decode(incoming.body, 1 << 20).ok().filter(|_| incoming.kind == frame::LOAN)
}

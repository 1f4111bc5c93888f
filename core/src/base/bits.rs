//! Ids as plain integers, for code in other languages to hold.
//!
//! Any bits may come back. Those that no id ever had either give `None`, or name nothing.

use super::{CallId, ConnId, Responder, SubscriptionId, TopicId};

/// The low bits of a subscription's second word, which hold its number.
const NUMBER_BITS: u32 = 20;

impl CallId {
    /// As [`ConnId::to_bits`].
    #[inline]
    pub fn to_bits(self) -> [u64; 2] {
        [self.conn.to_bits(), self.serial]
    }

    /// As [`ConnId::from_bits`].
    #[inline]
    pub fn from_bits([conn, serial]: [u64; 2]) -> Option<Self> {
        Some(Self { conn: ConnId::from_marked_bits(conn)?, serial })
    }
}

impl Responder {
    /// As [`ConnId::to_bits`].
    #[inline]
    pub fn to_bits(self) -> [u64; 2] {
        self.0.to_bits()
    }

    /// As [`ConnId::from_bits`].
    #[inline]
    pub fn from_bits(bits: [u64; 2]) -> Option<Self> {
        CallId::from_bits(bits).map(Self)
    }
}

impl TopicId {
    /// As [`ConnId::to_bits`].
    #[inline]
    pub fn to_bits(self) -> [u64; 2] {
        [self.key as u64, self.serial]
    }

    /// As [`ConnId::from_bits`].
    #[inline]
    pub fn from_bits([key, serial]: [u64; 2]) -> Option<Self> {
        (serial != 0).then_some(Self { key: key as usize, serial })
    }
}

impl SubscriptionId {
    /// As [`ConnId::to_bits`].
    #[inline]
    pub fn to_bits(self) -> [u64; 2] {
        [self.conn.to_bits(), self.serial << NUMBER_BITS | u64::from(self.number)]
    }

    /// As [`ConnId::from_bits`].
    #[inline]
    pub fn from_bits([conn, rest]: [u64; 2]) -> Option<Self> {
        let (serial, number) = (rest >> NUMBER_BITS, rest as u32 & ((1 << NUMBER_BITS) - 1));
        Some(Self { conn: ConnId::from_bits(conn)?, number, serial })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn ids_come_back_from_their_bits() {
        let conn = ConnId::new(7, 3);
        let call = CallId { conn, serial: 9 }.streamed();
        let subscription = SubscriptionId { conn, number: 65_535, serial: 1 << 41 };
        assert_eq!(ConnId::from_bits(conn.to_bits()), Some(conn));
        assert_eq!(CallId::from_bits(call.to_bits()), Some(call));
        assert_eq!(SubscriptionId::from_bits(subscription.to_bits()), Some(subscription));
    }

    #[test]
    fn the_id_of_a_vacant_slot_cannot_be_made() {
        let marked = CallId::NONE.streamed().to_bits();
        assert_eq!([0, 3, marked[0]].map(ConnId::from_bits), [None; 3]);
        assert_eq!([[0, 1], marked].map(Responder::from_bits), [None; 2]);
    }
}

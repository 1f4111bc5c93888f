//! What the fuzz targets run: each reader of a peer's bytes, and what must hold of its results.
//! Unit tests run them briefly too.

pub use crate::transport::fuzzing::*;
use crate::wire::hello::HelloPacket;
use crate::wire::meeting::Note;
use crate::wire::pattern::Pattern;
use crate::wire::refusal::Refusal;
use crate::{Address, Hello};

/// The private data of a request or an accept.
pub fn hello(bytes: &[u8]) {
    let is_nameless = Pattern::for_service(None, &[], &[]).matches(bytes);
    if let Ok(packet) = HelloPacket::decode(bytes) {
        assert!(packet.data.len() <= Hello::MAX_DATA && packet.small_message <= packet.max_message);
        assert_eq!(is_nameless, packet.service == [0; 6]);
        assert_eq!(HelloPacket::decode(&packet.encode()), Ok(packet));
    }
}

/// The private data of a reject, or a meeting's note, which comes in the same place.
pub fn reject(bytes: &[u8]) {
    if let Ok(note) = Note::decode(bytes) {
        assert_eq!(Note::decode(&note.encode()), Ok(note));
    }
    let text = match Refusal::decode(bytes).into_reason().map_err(|to| to.parse::<Address>()) {
        Ok(reason) => reason.to_string(),
        Err(Err(error)) => error.to_string(),
        Err(Ok(address)) => {
            assert_eq!(address.as_ref().parse(), Ok(address.clone()));
            address.to_string()
        }
    };
    assert!(!text.contains(char::is_control));
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    proptest! {
        #[test]
        fn mostly_small_bytes_break_no_reader(bytes in prop::collection::vec(prop_oneof![Just(0), 0..8_u8, any::<u8>()], 0..400)) {
            super::hello(&[b"SL\x01\x07\x03\x0b\x10", &bytes[..]].concat());
            super::reject(&[b"SL\x01", &bytes[..]].concat());
            super::ring(&bytes);
            super::records(&bytes);
            #[cfg(verbs)]
            [super::rsockets, super::packet].iter().for_each(|read| read(&[&[1], &bytes[..]].concat()));
        }
    }
}

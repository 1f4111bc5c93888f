//! The hello as it travels: 56 bytes, which is all the private data that an RDMA connect has.
//!
//! ```text
//! 0    2         3       4          5       6       7         8         14        22       28     32     56
//! | SL | version | flags | data len | small | depth | largest | service | address | length | rkey | data |
//!                                   '------- limits ----------'         '------ the window -------'
//! ```

use std::ops::Range;

use super::WindowKey;
use crate::base::MAX_MESSAGE;
use crate::{Rights, Transport};

pub(crate) const LEN: usize = 56;
/// The first byte is neither 0 nor 1, with which 9P's and rsockets' private data start.
pub(crate) const MAGIC: [u8; 2] = *b"SL";
/// The highest version of the hello, and of everything that follows it on a connection.
pub(crate) const VERSION: u8 = 2;
/// What refusals, segments and packets carry. They are the same in both versions.
pub(crate) const LAYOUT: u8 = 1;
pub(super) const SERVICE: Range<usize> = 8..14;
pub(super) const DATA: Range<usize> = 32..LEN;
pub(crate) const MAX_DATA: usize = LEN - DATA.start;
const REFUSES_READS: u8 = 8;
/// Since version 2: the data is no application's, but proves an earlier meeting with the server.
const HAS_PROOF: u8 = 32;
/// Since version 2, over RDMA.
const ADAPTS: u8 = 64;
const STARTS_DEEP: u8 = 128;
/// Since version 2, the rest of the data's length byte says what a meeting's client allows.
const DATA_LEN: u8 = 31;

/// The transports that an `auto://` client allows, which are at least one. TCP and TLS share a bit,
/// for the one that the meeting is on.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Allowed(u8);

impl Allowed {
    pub(crate) fn of(transports: &[Transport]) -> Self {
        let bit = |transport: &Transport| match transport {
            Transport::Shm => 32,
            Transport::Rdma => 64,
            Transport::Tcp | Transport::Tls | Transport::Auto => 128,
        };
        Self(transports.iter().map(bit).fold(0, |bits, bit| bits | bit))
    }

    pub(crate) fn has(self, transport: Transport) -> bool {
        self.0 & Self::of(&[transport]).0 != 0
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Purpose {
    /// To connect on this transport.
    Connect,
    /// To meet here, and connect on the best of these.
    Meet(Allowed),
    /// To go on from a meeting, with this side's proof from it in place of the application's bytes.
    Move(u128),
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct HelloPacket {
    pub(crate) version: u8,
    pub(crate) purpose: Purpose,
    pub(crate) refuses_reads: bool,
    /// It can have its RDMA window turn deep and shallow, and follow the peer's.
    pub(crate) adapts: bool,
    pub(crate) starts_deep: bool,
    pub(crate) small_message: usize,
    /// Credits over RDMA, and the logarithm of the ring's size over shared memory.
    pub(crate) depth: u8,
    pub(crate) max_message: usize,
    pub(crate) service: [u8; 6],
    pub(crate) window: Option<WindowKey>,
    pub(crate) data: Vec<u8>,
}

impl HelloPacket {
    pub(crate) fn encode(&self) -> [u8; LEN] {
        let window = self.window.unwrap_or(WindowKey::first(0, Rights::from_bits(0)));
        let mut bytes = [0; LEN];
        bytes[..2].copy_from_slice(&MAGIC);
        bytes[2] = self.version;
        let flag = |is_set, flag| if is_set { flag } else { 0 };
        bytes[3] = window.rights.bits()
            | flag(self.refuses_reads, REFUSES_READS)
            | flag(self.adapts, ADAPTS)
            | flag(self.starts_deep, STARTS_DEEP);
        bytes[4] = self.data.len() as u8;
        bytes[5] = self.small_message.ilog2() as u8;
        bytes[6] = self.depth;
        bytes[7] = pack_size(self.max_message);
        bytes[SERVICE].copy_from_slice(&self.service);
        bytes[14..22].copy_from_slice(&window.address.to_le_bytes());
        bytes[22..28].copy_from_slice(&window.len.to_le_bytes()[..6]);
        bytes[28..32].copy_from_slice(&window.rkey.to_le_bytes());
        bytes[DATA][..self.data.len()].copy_from_slice(&self.data);
        match self.purpose {
            Purpose::Connect => {}
            Purpose::Meet(Allowed(bits)) => bytes[4] |= bits,
            Purpose::Move(proof) => {
                (bytes[3], bytes[4]) = (bytes[3] | HAS_PROOF, 0);
                bytes[DATA].fill(0);
                bytes[DATA][..16].copy_from_slice(&proof.to_le_bytes());
            }
        }
        bytes
    }

    /// Reads a request, of this version or a later one. Padding is ignored.
    pub(crate) fn decode(bytes: &[u8]) -> Result<Self, &'static str> {
        if !bytes.starts_with(&MAGIC) {
            return Err("the hello is not Sidelane's");
        }
        let bytes: &[u8; LEN] = bytes.first_chunk().ok_or("the hello is too short")?;
        let [_, _, version, flags, data_len, small, depth, max, ..] = *bytes;
        if version == 0 {
            return Err("the hello's protocol version is 0, and the oldest is 1");
        }
        let proof = u128::from_le_bytes(std::array::from_fn(|at| bytes[DATA][at]));
        let (purpose, data_len) = match data_len & !DATA_LEN {
            _ if version == 1 => (Purpose::Connect, data_len),
            _ if flags & HAS_PROOF != 0 => (Purpose::Move(proof), 0),
            0 => (Purpose::Connect, data_len),
            bits => (Purpose::Meet(Allowed(bits)), data_len & DATA_LEN),
        };
        if usize::from(data_len) > MAX_DATA || !(6..=16).contains(&small) || depth == 0 {
            return Err("the hello's limits are out of range");
        }
        let window = WindowKey {
            address: little_endian(&bytes[14..22]),
            rkey: little_endian(&bytes[28..32]) as u32,
            ..WindowKey::first(little_endian(&bytes[22..28]) as usize, Rights::from_bits(flags))
        };
        Ok(Self {
            version,
            purpose,
            refuses_reads: flags & REFUSES_READS != 0,
            adapts: version > 1 && flags & ADAPTS != 0,
            starts_deep: version > 1 && flags & STARTS_DEEP != 0,
            small_message: 1 << small,
            depth,
            max_message: unpack_size(max).clamp(1 << small, MAX_MESSAGE),
            service: std::array::from_fn(|at| bytes[SERVICE][at]),
            window: (window.len > 0).then_some(window),
            data: bytes[DATA][..data_len.into()].to_vec(),
        })
    }

    /// Reads an accept, whose version is the one that the connection uses.
    pub(crate) fn decode_accept(bytes: &[u8]) -> Result<Self, &'static str> {
        let accept = Self::decode(bytes)?;
        (accept.version <= VERSION)
            .then_some(accept)
            .ok_or("the server chose a version not offered")
    }
}

/// The low 48 bits of the name's 64-bit FNV-1a hash, or zeros for no name.
pub(crate) fn service_hash(service: Option<&str>) -> [u8; 6] {
    let step = |hash: u64, byte| (hash ^ u64::from(byte)).wrapping_mul(0x100_0000_01b3);
    let hash = service.map_or(0, |name| name.bytes().fold(0xcbf2_9ce4_8422_2325, step));
    std::array::from_fn(|at| hash.to_le_bytes()[at])
}

/// Reads up to eight bytes.
pub(crate) fn little_endian(bytes: &[u8]) -> u64 {
    let mut word = [0; 8];
    word[..bytes.len()].copy_from_slice(bytes);
    u64::from_le_bytes(word)
}

/// A size of at least 8 as five bits of exponent and three of mantissa, rounded down.
fn pack_size(size: usize) -> u8 {
    let exponent = size.ilog2() - 3;
    (exponent as u8) << 3 | (size >> exponent) as u8 & 7
}

fn unpack_size(packed: u8) -> usize {
    usize::from(packed & 7 | 8) << (packed >> 3)
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    fn sample() -> HelloPacket {
        let window = WindowKey::first(0x0100_0000_1000, Rights::READ | Rights::ATOMIC);
        HelloPacket {
            version: 1,
            purpose: Purpose::Connect,
            refuses_reads: true,
            adapts: false,
            starts_deep: false,
            small_message: 2048,
            depth: 16,
            max_message: 60 << 20,
            service: service_hash(Some("a")),
            window: Some(WindowKey { address: 0x0807_0605_0403_0201, rkey: 0xaabb_ccdd, ..window }),
            data: b"hi".to_vec(),
        }
    }

    #[test]
    fn version_1_is_laid_out_as_documented() {
        let mut bytes = b"SL\x01\x0d\x02\x0b\x10\xb7\x8c\xec\x01\x86\x4c\xdc\
            \x01\x02\x03\x04\x05\x06\x07\x08\x00\x10\x00\x00\x00\x01\xdd\xcc\xbb\xaahi"
            .to_vec();
        bytes.resize(LEN, 0);
        assert_eq!(sample().encode()[..], bytes);
        bytes.resize(196, 0);
        assert_eq!(HelloPacket::decode_accept(&bytes), Ok(sample()));
    }

    #[test]
    fn a_later_version_may_be_offered_but_not_chosen() {
        let bytes = HelloPacket { version: VERSION + 1, ..sample() }.encode();
        assert!(HelloPacket::decode(&bytes).is_ok() && HelloPacket::decode_accept(&bytes).is_err());
    }

    #[test]
    fn a_proof_never_passes_for_an_applications_bytes() {
        let hello = HelloPacket { version: 2, purpose: Purpose::Move(u128::MAX - 7), ..sample() };
        let mut bytes = hello.encode();
        assert_eq!(HelloPacket::decode(&bytes), Ok(HelloPacket { data: Vec::new(), ..hello }));
        bytes[2] = 1;
        assert_eq!(HelloPacket::decode(&bytes), Ok(HelloPacket { data: Vec::new(), ..sample() }));
    }

    #[test]
    fn a_meetings_hello_says_what_its_client_allows() {
        let purpose = Purpose::Meet(Allowed::of(&[Transport::Shm, Transport::Tls]));
        let hello = HelloPacket { version: 2, purpose, ..sample() };
        assert_eq!(hello.encode()[4], 0b1010_0010);
        assert_eq!(HelloPacket::decode(&hello.encode()), Ok(hello));
    }

    proptest! {
        #[test]
        fn a_packed_size_is_at_most_an_eighth_short(size in 64..=MAX_MESSAGE) {
            let unpacked = unpack_size(pack_size(size));
            prop_assert!(unpacked <= size && size - unpacked <= size / 8);
        }

        #[test]
        fn whatever_decodes_encodes_to_the_same(at in 0..LEN, byte: u8, len in 50..60_usize) {
            let mut bytes = sample().encode().to_vec();
            bytes[at] = byte;
            bytes.resize(len, 0);
            if let Ok(greeting) = HelloPacket::decode(&bytes) {
                prop_assert_eq!(HelloPacket::decode(&greeting.encode()), Ok(greeting));
            }
        }
    }
}

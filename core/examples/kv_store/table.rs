//! The layout of a shard's table, which clients read while the server writes it.
//!
//! A card may read bytes in any order, so a slot is judged by a checksum of all of it. That covers
//! its key too, so a slot that has gone to another key does not pass for the old one's.

use xxhash_rust::xxh3::xxh3_64;

/// The method that stores a value. Its request is the key's 8 bytes and then the value.
pub const PUT: u32 = 1;
pub const SHARDS: usize = 2;
pub const BUCKETS: usize = 256;
/// A key is in one of its bucket's slots, so one read finds it.
pub const BUCKET: usize = 4 * SLOT;
pub const SLOT: usize = 256;
pub const MAX_VALUE: usize = SLOT - VALUE_AT;

const KEY_AT: usize = 8;
const LEN_AT: usize = 16;
const VALUE_AT: usize = 17;
const EMPTY: u8 = u8::MAX;

pub enum Slot<'a> {
    Empty,
    Holds(u64, &'a [u8]),
    Torn,
}

/// The key's shard, and its bucket's offset there.
pub fn place_of(key: u64) -> (usize, usize) {
    let hash = xxh3_64(&key.to_le_bytes()) as usize;
    (hash % SHARDS, hash / SHARDS % BUCKETS * BUCKET)
}

pub fn encode(entry: Option<(u64, &[u8])>) -> [u8; SLOT] {
    let (mut slot, (key, value)) = ([0; SLOT], entry.unwrap_or_default());
    slot[KEY_AT..LEN_AT].copy_from_slice(&key.to_le_bytes());
    slot[LEN_AT] = if entry.is_some() { value.len() as u8 } else { EMPTY };
    slot[VALUE_AT..][..value.len()].copy_from_slice(value);
    let checksum = xxh3_64(&slot[KEY_AT..]);
    slot[..KEY_AT].copy_from_slice(&checksum.to_le_bytes());
    slot
}

pub fn decode(slot: &[u8]) -> Slot<'_> {
    let word = |at: usize| u64::from_le_bytes(slot[at..at + 8].try_into().expect("8 bytes"));
    if word(0) != xxh3_64(&slot[KEY_AT..]) {
        return Slot::Torn;
    }
    let value = slot[VALUE_AT..].get(..slot[LEN_AT].into());
    value.map_or(Slot::Empty, |value| Slot::Holds(word(KEY_AT), value))
}

//! The default codec: serde's data model in bincode's layout, with integers of fixed width.
//!
//! | Value | Bytes |
//! | --- | --- |
//! | Integer, float | Its own width, little-endian |
//! | `bool` | 0 or 1 |
//! | `char` | Its UTF-8 |
//! | `Option` | 0, or 1 and the value |
//! | Struct, tuple, array | The fields in order |
//! | Enum | The variant's index as a `u32`, and its fields |
//! | String, bytes, sequence, map | The length as a `u64`, and the elements |
//!
//! Varints are too slow for a small call: through postcard, the typed call of `scripts/instructions`
//! took 54% more instructions than an untyped one. The bincode crate is no longer maintained, and
//! does not bound nesting.

mod read;
#[cfg(test)]
mod tests;
mod write;

use serde::Serialize;
use serde::de::DeserializeOwned;
use serde::de::value::Error;

use super::{BoxError, Codec};

/// Any type with serde's traits, in the layout of bincode 1: the fields in their order, with no
/// names, and little-endian integers of fixed width.
///
/// Bytes after the value are ignored. Options, enums, sequences and maps can nest 128 deep.
#[derive(Clone, Copy, Debug)]
pub struct Bincode;

impl<T: Serialize + DeserializeOwned> Codec<T> for Bincode {
    #[inline(always)]
    fn max_len(value: &T) -> Result<usize, BoxError> {
        let mut counter = write::Writer(0);
        value.serialize(&mut counter)?;
        Ok(counter.0)
    }

    #[inline(always)]
    fn encode(value: &T, space: &mut [u8]) -> usize {
        let (room, mut writer) = (space.len(), write::Writer(space));
        // A value behind a lock may have grown since it was measured. The peer then gets no
        // bytes, which do not decode.
        value.serialize(&mut writer).map_or(0, |()| room - writer.0.len())
    }

    #[inline(always)]
    fn decode(bytes: &[u8]) -> Result<T, BoxError> {
        Ok(T::deserialize(&mut read::Reader::new(bytes))?)
    }
}

#[cold]
fn error(why: &str) -> Error {
    serde::de::Error::custom(why)
}

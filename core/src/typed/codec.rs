//! How values become bytes and back, and what each side makes of a codec's errors.

use std::any::type_name;

use super::{BoxError, Failure};
use crate::{CallError, Cause, Error, Result};

/// A format for values of `T`. A [`Method`](super::Method) names one, which is
/// [`Bincode`](super::Bincode) by default.
pub trait Codec<T>: 'static {
    /// How many bytes [`encode`](Self::encode) needs. It may be an upper bound.
    ///
    /// # Errors
    ///
    /// If the value cannot be encoded. Nothing is sent then.
    fn max_len(value: &T) -> Result<usize, BoxError>;

    /// Writes the value to the start of `space`, and returns how many bytes it wrote.
    ///
    /// `space` is the message itself: [`max_len`](Self::max_len) bytes with stale contents. A handle's
    /// lock is held meanwhile, so this must not use the handle, or wait for a thread that does.
    fn encode(value: &T, space: &mut [u8]) -> usize;

    /// Reads a value from a peer's bytes.
    ///
    /// # Errors
    ///
    /// If they are not one. That fails their call alone.
    fn decode(bytes: &[u8]) -> Result<T, BoxError>;
}

/// The two arguments with which a value is written in place.
#[inline(always)]
pub(super) fn encoder<C: Codec<T>, T>(value: &T) -> Result<(usize, impl Fn(&mut [u8]) -> usize)> {
    let max_len = C::max_len(value).map_err(|cause| unencodable(type_name::<T>(), cause))?;
    Ok((max_len, |space: &mut [u8]| C::encode(value, space)))
}

#[inline(always)]
pub(super) fn decode_on_server<C: Codec<T>, T>(method: &str, bytes: &[u8]) -> Result<T, Failure> {
    C::decode(bytes).map_err(|cause| {
        Failure::new(CallError::UNDECODABLE, undecodable(method, type_name::<T>(), cause))
    })
}

#[inline(always)]
pub(super) fn decode_on_client<C: Codec<T>, T>(method: &str, bytes: &[u8]) -> Result<T, CallError> {
    C::decode(bytes).map_err(|cause| {
        let error = Error::Invalid(undecodable(method, type_name::<T>(), cause));
        CallError::OutcomeUnknown(Cause::Undecodable(Box::new(error)))
    })
}

#[cold]
fn unencodable(type_name: &str, cause: BoxError) -> Error {
    Error::Invalid(format!("this {type_name} cannot be encoded: {cause}"))
}

#[cold]
fn undecodable(method: &str, type_name: &str, cause: BoxError) -> String {
    format!(
        "{method}: the bytes do not decode as {type_name} ({cause}); \
         declare the method alike on both sides"
    )
}

//! Declaring methods.

use std::marker::PhantomData;

use super::codec::decode_on_client;
use super::{Bincode, Codec};
use crate::CallError;

/// A call's name and types. Declare it as a constant, where both sides can see it.
///
/// ```
/// # use sidelane::typed::Method;
/// const PRICE: Method<String, u64> = Method::new("shop.price");
/// assert_eq!(PRICE.number(), 3_912_780_010);
/// ```
#[derive(derive_more::Debug)]
#[debug("Method({name:?})")]
pub struct Method<Request, Response, C = Bincode> {
    pub(super) name: &'static str,
    pub(super) number: u32,
    types: PhantomData<fn(Request, C) -> Response>,
}

impl<Request, Response, C> Method<Request, Response, C> {
    /// What travels is the name's 32-bit FNV-1a hash.
    pub const fn new(name: &'static str) -> Self {
        Self { name, number: fnv1a(name.as_bytes()), types: PhantomData }
    }

    /// Sets the number that travels, for a peer that makes or serves untyped calls.
    #[must_use]
    pub const fn with_number(self, number: u32) -> Self {
        Self { number, ..self }
    }

    /// The name that it was declared with.
    pub const fn name(self) -> &'static str {
        self.name
    }

    /// The number that travels.
    pub const fn number(self) -> u32 {
        self.number
    }

    /// Decodes the message of an [`Event::Response`](crate::Event::Response).
    ///
    /// # Errors
    ///
    /// [`Cause::Undecodable`](crate::Cause::Undecodable).
    #[inline(always)]
    pub fn decode_response(self, bytes: &[u8]) -> Result<Response, CallError>
    where
        C: Codec<Response>,
    {
        decode_on_client::<C, _>(self.name, bytes)
    }
}

impl<Request, Response, C> Clone for Method<Request, Response, C> {
    fn clone(&self) -> Self {
        *self
    }
}

impl<Request, Response, C> Copy for Method<Request, Response, C> {}

const fn fnv1a(mut bytes: &[u8]) -> u32 {
    let mut hash: u32 = 0x811c_9dc5;
    while let [byte, rest @ ..] = bytes {
        hash = (hash ^ *byte as u32).wrapping_mul(0x0100_0193);
        bytes = rest;
    }
    hash
}

/// Ends a server that was given two methods with one number.
#[cold]
#[track_caller]
pub(super) fn collide(first: &str, second: &str, number: u32) -> ! {
    panic!(
        "the methods {first:?} and {second:?} both have the number {number}; \
         serve each method once, and rename or renumber one if they differ"
    )
}

//! Ids as C holds them.

use std::marker::PhantomData;
use std::sync::atomic::{AtomicU64, Ordering};

use sidelane::{CallId, ConnId, Error, Responder, SubscriptionId, TimerId, TopicId};

use crate::failure::{Failed, Result};

/// It counts for the whole process, so that one endpoint's id names nothing on another.
pub fn next_serial() -> u64 {
    static NEXT: AtomicU64 = AtomicU64::new(1);
    NEXT.fetch_add(1, Ordering::Relaxed)
}

#[inline(always)]
pub fn conn_id(bits: u64) -> Result<ConnId> {
    ConnId::from_bits(bits).ok_or_else(|| Error::Closed.into())
}

/// The bits of a `T`, if the caller has not made them up.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct Id<T> {
    bits: [u64; 2],
    kind: PhantomData<T>,
}

impl<T> Id<T> {
    pub const NONE: Self = Self { bits: [0; 2], kind: PhantomData };
}

impl Id<TimerId> {
    /// Each worker numbers its own timers, so C's ids have their endpoint mixed in. Twice undoes it.
    pub fn mixed_with(self, endpoint_serial: u64) -> Self {
        Self { bits: [self.bits[0] ^ endpoint_serial.rotate_left(32), self.bits[1]], ..self }
    }
}

macro_rules! ids {
    ($($kind:ty: $name:literal),*) => {$(
        impl From<$kind> for Id<$kind> {
            #[inline(always)]
            fn from(id: $kind) -> Self {
                Self { bits: id.to_bits(), kind: PhantomData }
            }
        }

        impl Id<$kind> {
            #[inline(always)]
            pub fn get(self) -> Result<$kind> {
                <$kind>::from_bits(self.bits).ok_or_else(|| Failed::stale($name))
            }
        }
    )*};
}

ids!(CallId: "call", Responder: "call", TopicId: "topic", SubscriptionId: "subscription", TimerId: "timer");

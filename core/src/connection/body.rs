//! The kinds of header and body that the send path takes.

use sidelane_mempool::Pool;

use crate::memory::{Account, Claim, Holding, Source};
use crate::wire::frame;
use crate::wire::tag::PackedTag;
use crate::{Payload, Result, SharedBuf};

/// What goes before a message's body. Where its type fixes its length, that is a constant here too.
pub(crate) trait Header: Copy {
    /// [`frame::TAGGED`] for a layer's, or else 0.
    fn flag(self) -> u8 {
        0
    }

    fn bytes(self) -> impl AsRef<[u8]>;
}

impl Header for &[u8] {
    #[inline(always)]
    fn bytes(self) -> impl AsRef<[u8]> {
        self
    }
}

impl Header for PackedTag {
    #[inline(always)]
    fn flag(self) -> u8 {
        frame::TAGGED
    }

    #[inline(always)]
    fn bytes(self) -> impl AsRef<[u8]> {
        self.0.to_le_bytes()
    }
}

/// A message's body, which is written into a frame if it is small, and lent from the pool if not.
pub(crate) trait Body: Sized {
    fn max_len(&self) -> usize;

    /// Fails if it cannot be lent from this pool.
    #[inline(always)]
    fn check(&self, _account: &Account) -> Result<()> {
        Ok(())
    }

    /// Writes it to `space`, which has its longest length, and returns how long it is.
    fn write(self, space: &mut [u8], pool: &mut Pool) -> usize;

    /// What it would take of the pool. It must not be empty.
    #[inline(always)]
    fn claim(&self, holding: Holding, _account: &Account) -> Claim {
        Claim::new(holding, self.max_len(), Source::FreeSpace)
    }

    fn into_buffer(self, account: &mut Account) -> Result<SharedBuf, Self> {
        let Some(mut buf) = account.pool.alloc(self.max_len()) else { return Err(self) };
        let len = self.write(&mut buf, &mut account.pool);
        buf.truncate(len);
        Ok(buf.freeze())
    }
}

impl Body for &[u8] {
    #[inline(always)]
    fn max_len(&self) -> usize {
        self.len()
    }

    #[inline(always)]
    fn write(self, space: &mut [u8], _pool: &mut Pool) -> usize {
        space.copy_from_slice(self);
        self.len()
    }
}

/// Up to so many bytes, which the application's encoder writes in place.
pub(crate) struct Encoded<F>(pub(crate) usize, pub(crate) F);

impl<F: FnOnce(&mut [u8]) -> usize> Body for Encoded<F> {
    #[inline(always)]
    fn max_len(&self) -> usize {
        self.0
    }

    #[inline(always)]
    fn write(self, space: &mut [u8], _pool: &mut Pool) -> usize {
        let len = self.1(space);
        assert!(len <= self.0, "the encoder claims more bytes than it was given");
        len
    }
}

/// A buffer or a received message that is handed over.
impl<B: Payload> Body for B {
    #[inline(always)]
    fn max_len(&self) -> usize {
        self.as_ref().len()
    }

    #[inline(always)]
    fn check(&self, account: &Account) -> Result<()> {
        account.check_own(self)
    }

    #[inline(always)]
    fn claim(&self, holding: Holding, account: &Account) -> Claim {
        account.claim_for_payload(holding, self)
    }

    #[inline(always)]
    fn write(self, space: &mut [u8], pool: &mut Pool) -> usize {
        let len = self.as_ref().write(space, pool);
        self.release(pool);
        len
    }

    #[inline(always)]
    fn into_buffer(self, account: &mut Account) -> Result<SharedBuf, Self> {
        self.into_pool(account)
    }
}

/// A buffer that goes to several connections.
impl Body for &SharedBuf {
    #[inline(always)]
    fn max_len(&self) -> usize {
        self.len()
    }

    #[inline(always)]
    fn write(self, space: &mut [u8], pool: &mut Pool) -> usize {
        self[..].write(space, pool)
    }

    fn claim(&self, holding: Holding, account: &Account) -> Claim {
        account.claim_for(holding, self.extent())
    }

    fn into_buffer(self, _account: &mut Account) -> Result<SharedBuf, Self> {
        Ok(self.clone())
    }
}

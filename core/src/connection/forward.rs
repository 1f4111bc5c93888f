//! Received messages as payloads. `docs/forwarding.md` explains it to users.
//!
//! A message stays on its origin's account until the next connection takes it, so a refusal holds
//! the origin back. One that lies in another pool is never lent, since a loan shows the whole pool.
#![expect(private_interfaces, reason = "no other crate can call the sealed trait's methods")]

use sidelane_mempool::{Extent, Pool};

use super::{KeptMessage, Message};
use crate::memory::{Account, Residence, Sealed};
use crate::{Payload, SharedBuf};

impl Payload for Message<'_> {}
impl Payload for KeptMessage {}
impl Payload for &KeptMessage {}

impl Sealed for Message<'_> {
    #[inline]
    fn residence(&self) -> Residence {
        self.buffer().map_or(Residence::Outside, |buf| Residence::Received(buf.pool_id()))
    }

    #[inline]
    fn extent_in(&self, pool: &Pool) -> Option<Extent> {
        self.buffer().filter(|buf| buf.pool_id() == pool.id()).map(|buf| buf.extent())
    }

    fn into_pool(self, account: &mut Account) -> Result<SharedBuf, Self> {
        match self.extent_in(&account.pool) {
            Some(_) => self.into_buffer(),
            None => account.copy_in(&self).ok_or(self),
        }
    }
}

impl KeptMessage {
    /// Its own buffer, and then its spare copy.
    fn buffers(&self) -> impl Iterator<Item = &SharedBuf> {
        self.buffer().into_iter().chain(self.spare.get().map(|spare| &spare.buf))
    }

    fn buffer_in(&self, pool: &Pool) -> Option<&SharedBuf> {
        self.buffers().find(|buf| buf.pool_id() == pool.id())
    }

    fn lies_in(&self, pool: &Pool) -> bool {
        self.buffer().is_some_and(|buf| buf.pool_id() == pool.id())
    }
}

impl Sealed for KeptMessage {
    #[inline]
    fn residence(&self) -> Residence {
        self.buffers().next().map_or(Residence::Outside, |buf| Residence::Received(buf.pool_id()))
    }

    #[inline]
    fn extent_in(&self, pool: &Pool) -> Option<Extent> {
        self.buffer_in(pool).map(SharedBuf::extent)
    }

    fn into_pool(self, account: &mut Account) -> Result<SharedBuf, Self> {
        if self.lies_in(&account.pool) {
            return self.into_buffer();
        }
        self.buffer_in(&account.pool).cloned().or_else(|| account.copy_in(&self)).ok_or(self)
    }

    #[inline]
    fn release(self, pool: &mut Pool) {
        self.into_buffer().into_iter().for_each(|buf| pool.recycle(buf));
    }
}

impl Sealed for &KeptMessage {
    #[inline]
    fn residence(&self) -> Residence {
        KeptMessage::residence(self)
    }

    #[inline]
    fn extent_in(&self, pool: &Pool) -> Option<Extent> {
        KeptMessage::extent_in(self, pool)
    }

    fn into_pool(self, account: &mut Account) -> Result<SharedBuf, Self> {
        if self.lies_in(&account.pool) {
            return self.share_buffer().ok_or(self);
        } else if let Some(spare) = self.buffer_in(&account.pool) {
            return Ok(spare.clone());
        }
        let copy = account.copy_in(self).ok_or(self)?;
        // Only the first endpoint that copies it gets to leave a spare.
        account.spare(&copy).into_iter().for_each(|spare| drop(self.spare.set(spare)));
        Ok(copy)
    }
}

/// As for a [`KeptMessage`].
impl From<Message<'_>> for SharedBuf {
    fn from(message: Message<'_>) -> Self {
        message.into_buffer().unwrap_or_else(|message| Self::on_heap(message.to_vec()))
    }
}

/// Makes the bytes the application's own, so they no longer hold their sender back. A message that
/// is not in its endpoint's pool is copied to the heap, and from there each time that it is sent.
/// To forward a message, hand it over [as it is](Payload).
impl From<KeptMessage> for SharedBuf {
    fn from(message: KeptMessage) -> Self {
        message.into_buffer().unwrap_or_else(|message| Self::on_heap(message.to_vec()))
    }
}

/// As for a [`KeptMessage`], which holds its sender back until it is dropped.
impl From<&KeptMessage> for SharedBuf {
    fn from(message: &KeptMessage) -> Self {
        message.share_buffer().unwrap_or_else(|| Self::on_heap(message.to_vec()))
    }
}

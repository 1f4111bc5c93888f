//! What can be handed over as a message's body.

use sidelane_mempool::{Extent, Pool};

use super::Account;
use crate::{Buf, SharedBuf};

/// A body that can be handed over: a [`Buf`], a [`SharedBuf`], or a received message to forward.
///
/// That is a [`Message`](crate::Message) or a [`KeptMessage`](crate::KeptMessage), or a reference to
/// the latter, which can go to several connections. Its header stays behind. It is lent as it is if
/// it lies in the sending endpoint's pool, as a large one does that came over RDMA or TCP. Otherwise
/// it is copied there, once it is sure to be taken.
pub trait Payload: AsRef<[u8]> + Into<SharedBuf> + sealed::Sealed {}

impl Payload for Buf {}
impl Payload for SharedBuf {}

/// Where a payload lies, and so what sending it asks of the pool.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Residence {
    /// It is in none of this process's pools, and has to be copied.
    Outside,
    /// It is the application's buffer, which only its own pool's endpoint takes.
    Buffer,
    /// It is a message in the pool with this id, and holds its own sender back.
    Received(usize),
}

pub(crate) mod sealed {
    use super::{Account, Extent, Pool, Residence, SharedBuf};

    #[expect(private_interfaces, reason = "no other crate can call these")]
    pub trait Sealed: Sized {
        #[doc(hidden)]
        fn residence(&self) -> Residence;

        /// What it takes of this pool, unless it would have to be copied there.
        #[doc(hidden)]
        fn extent_in(&self, pool: &Pool) -> Option<Extent>;

        /// Its bytes as a buffer of this pool. It comes back if a copy finds no room.
        #[doc(hidden)]
        fn into_pool(self, account: &mut Account) -> Result<SharedBuf, Self>;

        /// Lets it go, now that its bytes have been copied into a frame.
        #[doc(hidden)]
        fn release(self, _pool: &mut Pool) {}
    }
}

#[expect(private_interfaces)]
impl sealed::Sealed for Buf {
    #[inline(always)]
    fn residence(&self) -> Residence {
        Residence::Buffer
    }

    #[inline(always)]
    fn extent_in(&self, _pool: &Pool) -> Option<Extent> {
        Some(self.extent())
    }

    #[inline(always)]
    fn into_pool(self, _account: &mut Account) -> Result<SharedBuf, Self> {
        Ok(self.freeze())
    }

    #[inline(always)]
    fn release(self, pool: &mut Pool) {
        pool.recycle(self.freeze());
    }
}

/// One that was made from a message may be on the heap.
#[expect(private_interfaces)]
impl sealed::Sealed for SharedBuf {
    #[inline(always)]
    fn residence(&self) -> Residence {
        if self.is_on_heap() { Residence::Outside } else { Residence::Buffer }
    }

    #[inline(always)]
    fn extent_in(&self, _pool: &Pool) -> Option<Extent> {
        (!self.is_on_heap()).then(|| self.extent())
    }

    #[inline(always)]
    fn into_pool(self, account: &mut Account) -> Result<SharedBuf, Self> {
        if self.is_on_heap() { account.copy_in(&self).ok_or(self) } else { Ok(self) }
    }

    #[inline(always)]
    fn release(self, pool: &mut Pool) {
        pool.recycle(self);
    }
}

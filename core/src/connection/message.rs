//! Received messages, borrowed and kept.
//!
//! Invariant: a kept loan's bytes stay mapped, and the sender is not told that they are free, until
//! the `KeptMessage` drops. Its lease sees to that even if the endpoint is gone.
#![allow(unsafe_code)]

use std::fmt;
use std::ops::Deref;
use std::ptr::NonNull;
use std::sync::OnceLock;

use smallvec::SmallVec;

use super::Connections;
use crate::memory::{Charged, Holding, Receipt, Spare};
use crate::transport::Lease;
use crate::wire::frame::MAX_HEADER;
use crate::{Buf, ConnId, SharedBuf};

/// A received message, read in place. It derefs to its body.
///
/// It lasts until the handler returns. [`Endpoint::keep`](crate::Endpoint::keep) makes it last longer.
/// It can be [forwarded](crate::Payload) wherever a buffer can be sent.
pub struct Message<'a> {
    conn: ConnId,
    header: &'a [u8],
    /// Not a reference, because once kept and dropped it can be reused before the handler ends.
    body: NonNull<[u8]>,
    /// Present for a large message, and holding its buffer if it was fetched.
    fetched: Option<&'a mut Option<Charged>>,
    _tracked: Tracked,
}

/// The compiler tracks moves only of what needs dropping. Without this, a handler that takes the
/// message out of its event would still call the whole event's destructor, for every message.
struct Tracked;

impl Drop for Tracked {
    #[inline(always)]
    fn drop(&mut self) {}
}

// SAFETY: the body is only read, as a shared slice would be.
unsafe impl Send for Message<'_> {}
// SAFETY: as above.
unsafe impl Sync for Message<'_> {}

impl<'a> Message<'a> {
    #[inline(always)]
    pub(super) fn small(conn: ConnId, header: &'a [u8], body: &'a [u8]) -> Self {
        Self { conn, header, body: body.into(), fetched: None, _tracked: Tracked }
    }

    /// # Safety
    ///
    /// `body` must stay valid and unchanged for as long as the message exists.
    pub(super) unsafe fn large(
        conn: ConnId,
        header: &'a [u8],
        body: NonNull<[u8]>,
        fetched: &'a mut Option<Charged>,
    ) -> Self {
        Self { conn, header, body, fetched: Some(fetched), _tracked: Tracked }
    }

    #[inline(always)]
    pub(crate) fn take_header(&mut self) -> &'a [u8] {
        std::mem::take(&mut self.header)
    }

    /// The connection that it came on.
    #[inline]
    pub fn conn(&self) -> ConnId {
        self.conn
    }

    /// The header that was sent before the body. Empty if there was none.
    #[inline]
    pub fn header(&self) -> &[u8] {
        self.header
    }

    /// The buffer that it was fetched into.
    #[inline(always)]
    pub(super) fn buffer(&self) -> Option<&Buf> {
        self.fetched.as_deref()?.as_ref().map(|charged| &charged.buf)
    }

    /// Takes that buffer, and ends its connection's charge.
    pub(super) fn into_buffer(mut self) -> Result<SharedBuf, Self> {
        let fetched = self.fetched.as_deref_mut().and_then(Option::take);
        fetched.map(|charged| charged.buf.freeze()).ok_or(self)
    }
}

impl AsRef<[u8]> for Message<'_> {
    #[inline(always)]
    fn as_ref(&self) -> &[u8] {
        self
    }
}

impl fmt::Debug for Message<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Message({} bytes on {})", self.len(), self.conn)
    }
}

impl Deref for Message<'_> {
    type Target = [u8];

    #[inline]
    fn deref(&self) -> &[u8] {
        // SAFETY: each constructor has it valid for as long as the message exists.
        unsafe { self.body.as_ref() }
    }
}

/// A message that can be held for any time, on any thread, even after its endpoint has gone.
///
/// While a connection has more kept than its allowance, its sender is held back.
/// It can be [forwarded](crate::Payload) wherever a buffer can be sent.
#[derive(derive_more::Debug)]
#[debug("KeptMessage({} bytes on {conn})", self.len())]
pub struct KeptMessage {
    conn: ConnId,
    header: SmallVec<[u8; MAX_HEADER]>,
    body: KeptBody,
    pub(super) spare: OnceLock<Spare>,
}

enum KeptBody {
    /// The receipt is first, as in [`Charged`].
    Pooled {
        receipt: Receipt,
        buf: SharedBuf,
    },
    /// The lease is before the receipt, so that the worker is woken only once it has been let go.
    Leased {
        bytes: NonNull<[u8]>,
        lease: Lease,
        _receipt: Receipt,
    },
    Heap {
        bytes: Box<[u8]>,
        receipt: Option<Receipt>,
    },
}

impl KeptBody {
    fn pooled(Charged { receipt, buf }: Charged) -> Self {
        Self::Pooled { receipt: receipt.keep(buf.len()), buf: buf.freeze() }
    }
}

// SAFETY: a leased body is only read, and its lease keeps it valid on any thread.
unsafe impl Send for KeptBody {}
// SAFETY: as above.
unsafe impl Sync for KeptBody {}

impl KeptMessage {
    /// The connection that it came on.
    pub fn conn(&self) -> ConnId {
        self.conn
    }

    /// The header that was sent before the body. Empty if there was none.
    pub fn header(&self) -> &[u8] {
        &self.header
    }

    pub(crate) fn empty(conn: ConnId) -> Self {
        let body = KeptBody::Heap { bytes: [].into(), receipt: None };
        Self { conn, header: SmallVec::new(), body, spare: OnceLock::new() }
    }

    /// Its buffer in the pool of the endpoint that received it.
    #[inline]
    pub(super) fn buffer(&self) -> Option<&SharedBuf> {
        if let KeptBody::Pooled { buf, .. } = &self.body { Some(buf) } else { None }
    }

    /// Takes that buffer, and ends its connection's charge.
    #[expect(clippy::result_large_err, reason = "a refusal gives the message back")]
    pub(super) fn into_buffer(self) -> Result<SharedBuf, Self> {
        if let KeptBody::Pooled { buf, .. } = self.body { Ok(buf) } else { Err(self) }
    }

    /// Another handle to that buffer, for other connections to be charged for.
    pub(super) fn share_buffer(&self) -> Option<SharedBuf> {
        let KeptBody::Pooled { receipt, buf } = &self.body else { return None };
        receipt.share();
        Some(buf.clone())
    }

    /// Whether it lies in its sender's pool.
    pub(crate) fn is_leased(&self) -> bool {
        matches!(self.body, KeptBody::Leased { .. })
    }

    /// Whether its sender is running out of loans for this connection.
    pub(crate) fn is_scarce_loan(&self) -> bool {
        matches!(&self.body, KeptBody::Leased { lease, .. } if lease.is_scarce())
    }

    /// The bytes that it takes of this side's pool.
    pub(crate) fn pooled_len(&self) -> usize {
        self.buffer().map_or(0, |buf| buf.len())
    }

    /// Lets go of its memory in either side's pool, and of the charge for that.
    pub(crate) fn move_to_heap(&mut self) {
        self.body = KeptBody::Heap { bytes: self[..].into(), receipt: None };
    }
}

impl Deref for KeptMessage {
    type Target = [u8];

    #[inline]
    fn deref(&self) -> &[u8] {
        match &self.body {
            KeptBody::Pooled { buf, .. } => buf,
            KeptBody::Heap { bytes, .. } => bytes,
            // SAFETY: see the invariant.
            KeptBody::Leased { bytes, .. } => unsafe { bytes.as_ref() },
        }
    }
}

impl AsRef<[u8]> for KeptMessage {
    fn as_ref(&self) -> &[u8] {
        self
    }
}

impl Connections {
    pub(crate) fn keep(&mut self, mut message: Message<'_>) -> KeptMessage {
        let index =
            self.find(message.conn).expect("a message is kept by the endpoint that delivered it");
        let (conn, len) = (&mut self.slots[index], message.body.len());
        let body = match message.fetched.take().map(Option::take) {
            Some(None) => KeptBody::Leased {
                bytes: message.body,
                lease: conn
                    .link
                    .as_mut()
                    .and_then(|link| link.keep_borrowed())
                    .expect("it is on loan"),
                _receipt: Receipt::at_sender(&conn.holdings).keep(len),
            },
            Some(Some(charged)) => KeptBody::pooled(charged),
            None => self.copy_small(index, &message),
        };
        let header = SmallVec::from_slice(message.header);
        KeptMessage { conn: message.conn, header, body, spare: OnceLock::new() }
    }

    fn copy_small(&mut self, index: usize, bytes: &[u8]) -> KeptBody {
        let (holdings, len) = (&self.slots[index].holdings, bytes.len());
        let copy = match self.account.take(holdings, Holding::Copied, len) {
            Some(mut charged) => {
                charged.buf.copy_from_slice(bytes);
                KeptBody::pooled(charged)
            }
            None => KeptBody::Heap {
                bytes: bytes.into(),
                receipt: Some(Receipt::on_heap(holdings, len).keep(len)),
            },
        };
        self.gate_if_needed(index);
        copy
    }

    /// Moves a message to the heap, so that those behind it can come in. Says whether its connection
    /// is still open and may have that much more there.
    pub(crate) fn set_aside(&mut self, message: &mut KeptMessage) -> bool {
        let (len, budget) = (message.len(), self.account.pool.size());
        let holdings = self.find(message.conn).map(|index| &self.slots[index].holdings);
        let receipt = holdings.and_then(|holdings| Receipt::aside(holdings, len, budget));
        let Some(receipt) = receipt.map(|receipt| receipt.keep(len)) else { return false };
        message.body = KeptBody::Heap { bytes: message[..].into(), receipt: Some(receipt) };
        true
    }

    /// Charges a message that was [moved to the heap](KeptMessage::move_to_heap) as a copy
    /// again, so that an application that hoards such messages holds their sender back.
    pub(crate) fn charge_again(&mut self, message: &mut KeptMessage) {
        if let (Some(index), KeptBody::Heap { bytes, receipt }) =
            (self.find(message.conn), &mut message.body)
        {
            *receipt =
                Some(Receipt::on_heap(&self.slots[index].holdings, bytes.len()).keep(bytes.len()));
            self.gate_if_needed(index);
        }
    }
}

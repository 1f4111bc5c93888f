//! Buffers and kept messages, behind handles that are used again.

use std::ffi::{c_int, c_void};
use std::ptr::{NonNull, null, null_mut};
use std::sync::Arc;

use crossbeam_queue::ArrayQueue;
use sidelane::{Buf, Error, KeptMessage, Refused, SharedBuf};

use crate::arguments::{Out, required};
use crate::delivery::Keepable;
use crate::endpoint::{Endpoint, on_endpoint};
use crate::event::Event;
use crate::failure::{Failed, Result, guard};

/// An endpoint's spare handles. Only a program whose count of buffers swings by more allocates.
const SPARE_HANDLES: usize = 4096;

pub enum Contents {
    Writable(Buf),
    Shared(SharedBuf),
    Kept(KeptMessage),
}

/// Both fields are empty while it is spare.
#[derive(Default)]
pub struct Buffer {
    contents: Option<Contents>,
    home: Option<Arc<Handles>>,
}

/// Handles that any thread has freed, so that the data path needs no allocation for the next.
pub struct Handles(ArrayQueue<Box<Buffer>>);

impl Default for Handles {
    fn default() -> Self {
        Self(ArrayQueue::new(SPARE_HANDLES))
    }
}

impl Handles {
    fn wrap(self: &Arc<Self>, contents: Contents) -> Box<Buffer> {
        let mut buffer = self.0.pop().unwrap_or_default();
        *buffer = Buffer { contents: Some(contents), home: Some(self.clone()) };
        buffer
    }
}

impl Buffer {
    fn free(mut self: Box<Self>) {
        self.contents = None;
        if let Some(home) = self.home.take() {
            drop(home.0.push(self));
        }
    }

    fn bytes(&self) -> Option<&[u8]> {
        Some(match self.contents.as_ref()? {
            Contents::Writable(buf) => buf,
            Contents::Shared(buf) => buf,
            Contents::Kept(message) => message,
        })
    }

    fn writable(&mut self) -> Option<&mut Buf> {
        if let Some(Contents::Writable(buf)) = &mut self.contents { Some(buf) } else { None }
    }
}

/// A buffer that a function takes only if it succeeds, or null. Only C makes one.
#[repr(transparent)]
pub struct Offered(Option<NonNull<Buffer>>);

impl Offered {
    /// `send` gets the contents, and a place to put them back if it fails.
    #[inline]
    pub fn take_if_accepted<T>(
        self,
        send: impl FnOnce(Contents, &mut Option<Contents>) -> sidelane::Result<T>,
    ) -> Result<T> {
        let mut handle = required(self.0, "buffer")?;
        // SAFETY: the caller owns it, and uses it on no other thread.
        let place = &mut unsafe { handle.as_mut() }.contents;
        let contents =
            place.take().ok_or_else(|| Failed::invalid("the buffer was freed or taken"))?;
        let sent = send(contents, place)?;
        // SAFETY: it is a box from `wrap`, which the caller now gives up.
        unsafe { Box::from_raw(handle.as_ptr()) }.free();
        Ok(sent)
    }
}

pub fn put_back<B>(
    refused: Refused<B>,
    kind: fn(B) -> Contents,
    place: &mut Option<Contents>,
) -> Error {
    *place = Some(kind(refused.buf));
    refused.error
}

/// Gives an [`Offered`] buffer to a method that takes any kind of payload, as a closure cannot.
macro_rules! hand_over {
    ($buffer:expr, |$body:ident| $send:expr) => {{
        use $crate::buffer::Contents::{Kept, Shared, Writable};
        use $crate::buffer::put_back;
        $buffer.take_if_accepted(|contents, place| match contents {
            Writable($body) => $send.map_err(|refused| put_back(refused, Writable, place)),
            Shared($body) => $send.map_err(|refused| put_back(refused, Shared, place)),
            Kept($body) => $send.map_err(|refused| put_back(refused, Kept, place)),
        })
    }};
}
pub(crate) use hand_over;

#[unsafe(no_mangle)]
extern "C" fn sidelane_alloc(
    endpoint: Option<&Endpoint>,
    size: usize,
    buffer: Out<Box<Buffer>>,
) -> c_int {
    on_endpoint(endpoint, |endpoint, core| {
        buffer.fill("buffer", || Ok(endpoint.handles.wrap(Contents::Writable(core.alloc(size)?))))
    })
}

#[unsafe(no_mangle)]
extern "C" fn sidelane_keep(
    endpoint: Option<&Endpoint>,
    event: *const Event,
    buffer: Out<Box<Buffer>>,
) -> c_int {
    on_endpoint(endpoint, |endpoint, core| {
        buffer.fill("buffer", || {
            Ok(endpoint.handles.wrap(match endpoint.take_keepable(event)? {
                Keepable::Message(message) => Contents::Kept(core.keep(message)),
                Keepable::Read(buf) => Contents::Shared(buf.freeze()),
            }))
        })
    })
}

#[unsafe(no_mangle)]
extern "C" fn sidelane_buffer_data(buffer: Option<&Buffer>) -> *const c_void {
    buffer.and_then(Buffer::bytes).map_or(null(), |bytes| bytes.as_ptr().cast())
}

#[unsafe(no_mangle)]
extern "C" fn sidelane_buffer_size(buffer: Option<&Buffer>) -> usize {
    buffer.and_then(Buffer::bytes).map_or(0, <[u8]>::len)
}

#[unsafe(no_mangle)]
extern "C" fn sidelane_buffer_mutable_data(buffer: Option<&mut Buffer>) -> *mut c_void {
    buffer.and_then(Buffer::writable).map_or(null_mut(), |buf| buf.as_mut_ptr().cast())
}

#[unsafe(no_mangle)]
extern "C" fn sidelane_buffer_truncate(buffer: Option<&mut Buffer>, size: usize) -> c_int {
    guard(|| {
        let buf = required(buffer, "buffer")?.writable();
        buf.map(|buf| buf.truncate(size)).ok_or_else(|| Failed::invalid("the buffer is read-only"))
    })
}

#[unsafe(no_mangle)]
extern "C" fn sidelane_buffer_share(buffer: Option<&mut Buffer>, other: Out<Box<Buffer>>) -> c_int {
    guard(|| {
        let Buffer { contents, home } = required(buffer, "buffer")?;
        other.fill("other", || {
            *contents = match contents.take() {
                Some(Contents::Writable(buf)) => Some(Contents::Shared(buf.freeze())),
                read_only => read_only,
            };
            let (Some(Contents::Shared(buf)), Some(home)) = (contents, home) else {
                return Err(Failed::invalid("a kept message cannot be shared; send copies of it"));
            };
            Ok(home.wrap(Contents::Shared(buf.clone())))
        })
    })
}

#[unsafe(no_mangle)]
extern "C" fn sidelane_buffer_free(buffer: Option<Box<Buffer>>) {
    guard(|| {
        buffer.into_iter().for_each(Buffer::free);
        Ok(())
    });
}

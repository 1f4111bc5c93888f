//! Streamed calls.

use std::time::Duration;

use super::Endpoint;
use crate::connection::Encoded;
use crate::{CallId, ConnId, Payload, Refused, Result, StreamEnd};
#[cfg(doc)]
use crate::{Error, Event};

impl Endpoint {
    /// Makes a streamed call: a request, then [items](Self::send_item) in either direction or both, and
    /// then the server's answer as its status. The peer gets [`Event::Call`], and this side gets
    /// [`Event::ResponseItem`] for each item.
    ///
    /// It ends as a [`call`](Self::call) does. `timeout` is for the whole of it, and `Duration::MAX`
    /// means none.
    ///
    /// # Errors
    ///
    /// As [`call`](Self::call), and [`Error::Denied`] if the peer has only wire version 1. If that is
    /// not known yet, the call ends as never sent once it is.
    pub fn stream(
        &mut self,
        conn: ConnId,
        method: u32,
        request: &[u8],
        timeout: Duration,
        token: u64,
    ) -> Result<CallId> {
        Ok(self.calls.stream(&mut self.connections, (conn, method, request), timeout, token)?)
    }

    /// Sends a copy of `item` on a streamed call: its caller passes the [`CallId`], and its server the
    /// [`Responder`](crate::Responder). Each direction of each call has credit of its own.
    ///
    /// # Errors
    ///
    /// [`Error::Full`] if there is no credit or room now, or the connection is still opening.
    /// [`Event::StreamReady`] follows, unless the call ends first. [`Error::StreamEnded`],
    /// [`Error::Closed`], [`Error::TooLarge`], and [`Error::Invalid`] for a plain call.
    pub fn send_item(&mut self, end: impl Into<StreamEnd>, item: &[u8]) -> Result<()> {
        Ok(self.calls.streams.send(&mut self.connections, end.into(), item)?)
    }

    /// As [`send_item`](Self::send_item), with an item that is written in place, as in
    /// [`send_with`](Self::send_with).
    ///
    /// # Errors
    ///
    /// As [`send_item`](Self::send_item).
    pub fn send_item_with(
        &mut self,
        end: impl Into<StreamEnd>,
        max_len: usize,
        encode: impl FnOnce(&mut [u8]) -> usize,
    ) -> Result<()> {
        Ok(self.calls.streams.send(&mut self.connections, end.into(), Encoded(max_len, encode))?)
    }

    /// As [`send_item`](Self::send_item), with an item that is handed over, as in
    /// [`send_buf`](Self::send_buf).
    ///
    /// # Errors
    ///
    /// As [`send_item`](Self::send_item) and [`send_buf`](Self::send_buf).
    pub fn send_item_buf<B: Payload>(
        &mut self,
        end: impl Into<StreamEnd>,
        item: B,
    ) -> Result<(), Refused<B>> {
        self.calls.streams.send(&mut self.connections, end.into(), item)
    }

    /// Says that the caller has sent its last item. The server gets [`Event::CallFinished`], and can go
    /// on sending. It needs no room, and does nothing to a call that is over.
    pub fn finish(&mut self, call: CallId) {
        self.calls.streams.finish(&mut self.connections, call);
    }

    /// Gives the peer no more credit for this stream, which holds back nothing else. Items still arrive
    /// until it has used what it has: at most 1 MiB and one item, or two large ones.
    pub fn pause_stream(&mut self, end: impl Into<StreamEnd>) {
        self.calls.streams.pause(end.into());
    }

    /// Undoes [`pause_stream`](Self::pause_stream).
    pub fn resume_stream(&mut self, end: impl Into<StreamEnd>) {
        self.calls.streams.resume(&mut self.connections, end.into());
    }
}

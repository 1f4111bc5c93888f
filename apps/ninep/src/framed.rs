//! 9P on a byte stream, where each message starts with its size. Nothing here blocks.

use std::io::{self, BufReader, ErrorKind, Read, Write};
use std::os::fd::OwnedFd;

use sidelane::stream::Stream;
use sidelane::{CloseReason, Error};

use crate::plain::watch_edges;
use crate::wire::Header;

const SIZE_LEN: usize = size_of::<u32>();
/// 9P has no farewell, so only a client's fids tell whether it had finished.
const ENDED: CloseReason = CloseReason::PeerLost("it closed the connection");

pub(crate) struct Framed {
    stream: BufReader<Stream>,
    /// The longest message that it takes. A longer one fails as soon as its size has come.
    max_len: u32,
    /// The message that is arriving, as far as it has.
    arriving: Vec<u8>,
    /// What the stream did not take at once of the last message, and how much of that it has since.
    leaving: Vec<u8>,
    written: usize,
}

/// The reason that a stream's error holds.
pub(crate) fn reason_of(error: io::Error) -> CloseReason {
    match error.downcast::<CloseReason>().map_err(io::Error::downcast::<Error>) {
        Ok(CloseReason::PeerClosed) => ENDED,
        Ok(reason) => reason,
        Err(Ok(error)) => error.into(),
        Err(Err(other)) => Error::Host(other.to_string()).into(),
    }
}

/// Says how much the stream took before it was full.
fn write(mut stream: &Stream, bytes: &[u8]) -> Result<usize, Error> {
    let mut written = 0;
    while written < bytes.len() {
        match stream.write(&bytes[written..]) {
            Ok(len) => written += len,
            Err(error) if error.kind() == ErrorKind::WouldBlock => break,
            Err(error) => return Err(Error::Disconnected(reason_of(error).into())),
        }
    }
    Ok(written)
}

impl Framed {
    pub(crate) fn new(stream: Stream, max_len: u32) -> Self {
        stream.set_nonblocking(true);
        let (arriving, leaving, written) = Default::default();
        Self { stream: BufReader::new(stream), max_len, arriving, leaving, written }
    }

    /// Puts back the message that was just received, and takes longer ones from now on.
    pub(crate) fn restart(&mut self, message: Vec<u8>, max_len: u32) {
        (self.arriving, self.max_len) = (message, max_len);
    }

    /// As [`Plain::watch`](crate::plain::Plain::watch).
    pub(crate) fn watch(&self, epoll: &OwnedFd, token: u64) -> io::Result<()> {
        let descriptors = self.stream.get_ref().pipe().descriptors();
        descriptors.into_iter().try_for_each(|source| watch_edges(epoll, source, token))
    }

    /// Takes all of `message`, unless some of the last one is still here.
    pub(crate) fn send(&mut self, message: &[u8]) -> Result<(), Error> {
        self.flush()?;
        if !self.is_flushed() {
            return Err(Error::Full);
        }
        self.leaving = message[write(self.stream.get_ref(), message)?..].to_vec();
        Ok(())
    }

    /// Writes on with the last message.
    pub(crate) fn flush(&mut self) -> Result<(), Error> {
        self.written += write(self.stream.get_ref(), &self.leaving[self.written..])?;
        if self.written == self.leaving.len() {
            (self.leaving, self.written) = Default::default();
        }
        Ok(())
    }

    pub(crate) fn is_flushed(&self) -> bool {
        self.leaving.is_empty()
    }

    pub(crate) fn receive(&mut self) -> Result<Option<Vec<u8>>, CloseReason> {
        if !self.read_up_to(SIZE_LEN)? {
            return Ok(None);
        }
        let size = u32::from_le_bytes(*self.arriving.first_chunk().expect("it was just read"));
        if !(Header::LEN as u32..=self.max_len).contains(&size) {
            return Err(CloseReason::Protocol("a message's size is wrong, or above msize"));
        }
        Ok(self.read_up_to(size as usize)?.then(|| std::mem::take(&mut self.arriving)))
    }

    /// Says whether `len` bytes of the message have come.
    fn read_up_to(&mut self, len: usize) -> Result<bool, CloseReason> {
        let missing = len.saturating_sub(self.arriving.len());
        self.arriving.reserve_exact(missing);
        match (&mut self.stream).take(missing as u64).read_to_end(&mut self.arriving) {
            Ok(read) if read == missing => Ok(true),
            Ok(_) => Err(ENDED),
            Err(error) if error.kind() == ErrorKind::WouldBlock => Ok(false),
            Err(error) => Err(reason_of(error)),
        }
    }

    /// Lets the stream look for a dead host, as it asks after an edge.
    pub(crate) fn check_peer(&self) {
        self.stream.get_ref().pipe().check_peer();
    }
}

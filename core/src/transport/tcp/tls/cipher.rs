//! One connection's keys, and the records that it has yet to write or to read whole.
//!
//! All that can be decrypted is handed over at once. So nothing waits here that the socket's
//! readiness would not report.

use std::io::{self, BufRead, ErrorKind, IoSlice, Write};
use std::sync::Arc;

use rustls::Connection;
use smallvec::SmallVec;

use super::{certificate, failure};
use crate::transport::tcp::output::Piece;
use crate::transport::tcp::socket::Socket;
use crate::transport::tcp::sys::Source;
use crate::{Certificate, CloseReason};

/// The most plain text in one record of TLS.
const RECORD: usize = 16 << 10;
/// What is encrypted for one call to the socket, and so the most that a full socket leaves here.
const BATCH: usize = 4 * RECORD;

pub(crate) struct Cipher(Box<Connection>);

impl Cipher {
    pub(super) fn new(mut connection: Connection) -> Self {
        // A batch is the limit.
        connection.set_buffer_limit(None);
        Self(Box::new(connection))
    }

    pub(crate) fn is_handshaking(&self) -> bool {
        self.0.is_handshaking()
    }

    /// Whether the peer's first message has come whole, and was acceptable.
    pub(crate) fn has_heard_hello(&self) -> bool {
        self.0.negotiated_cipher_suite().is_some()
    }

    pub(crate) fn is_server(&self) -> bool {
        matches!(*self.0, Connection::Server(_))
    }

    /// The one that the handshake has checked, if the peer showed any.
    pub(crate) fn peer_certificate(&self) -> Result<Option<Arc<Certificate>>, CloseReason> {
        let Some([der, ..]) = self.0.peer_certificates() else { return Ok(None) };
        let parsed = certificate::parse(der).map_err(|cause| {
            CloseReason::Refused(format!("the peer's certificate cannot be read: {cause}"))
        })?;
        Ok(Some(Arc::new(parsed.certificate)))
    }

    /// A secret that only the two sides of this connection have, once the handshake is over.
    pub(crate) fn export_secret(&self, label: &[u8]) -> Option<[u8; 32]> {
        self.0.export_keying_material([0; 32], label, None).ok()
    }

    /// Encrypts the first batch of the pieces, and says how many bytes that was.
    pub(in crate::transport::tcp) fn encrypt(
        &mut self,
        pieces: &mut dyn Iterator<Item = Piece<'_>>,
    ) -> io::Result<usize> {
        let (mut gathered, mut len) = (SmallVec::<[IoSlice<'_>; 16]>::new(), 0);
        while len < BATCH
            && let Some(piece) = pieces.next()
        {
            let taken = piece.len().min(BATCH - len);
            match piece {
                Piece::Bytes(bytes) => gathered.push(IoSlice::new(&bytes[..taken])),
                // A window's bytes may change meanwhile, so rustls cannot be lent them.
                Piece::Mapped(mapping, range) => {
                    self.seal(&std::mem::take(&mut gathered))?;
                    let mut copy = [0; RECORD];
                    for at in (0..taken).step_by(RECORD) {
                        let copy = &mut copy[..RECORD.min(taken - at)];
                        mapping.read(range.start + at, copy);
                        self.seal(&[IoSlice::new(copy)])?;
                    }
                }
            }
            len += taken;
        }
        self.seal(&gathered).map(|()| len)
    }

    /// The slices share records. With no limit on its buffer, rustls takes them whole.
    fn seal(&mut self, slices: &[IoSlice<'_>]) -> io::Result<()> {
        let len = self.0.writer().write_vectored(slices)?;
        let is_whole = len == slices.iter().map(|slice| slice.len()).sum::<usize>();
        if is_whole { Ok(()) } else { Err(ErrorKind::WriteZero.into()) }
    }

    #[inline]
    pub(crate) fn has_output(&self) -> bool {
        self.0.wants_write()
    }

    /// Writes what it holds, and says whether the socket took it all.
    pub(in crate::transport::tcp) fn flush(&mut self, socket: &Socket) -> io::Result<bool> {
        while self.has_output() {
            if self.0.write_tls(&mut Writer(socket))? == 0 {
                return Ok(false);
            }
        }
        Ok(true)
    }

    /// Takes bytes from the socket, and gives `deliver` all the plain text that they complete.
    pub(crate) fn decrypt(
        &mut self,
        mut bytes: &[u8],
        mut deliver: impl FnMut(&[u8]) -> Result<(), CloseReason>,
    ) -> Result<(), CloseReason> {
        while !bytes.is_empty() {
            // It takes 4 KiB at a time, and fails only when a handshake's message has outgrown its buffer.
            self.0.read_tls(&mut bytes).map_err(|_| failure::TOO_LONG)?;
            let outcome = self.0.process_new_packets();
            // The records before a bad one are still the peer's.
            let mut reader = self.0.reader();
            while let Ok(plain @ [_, ..]) = reader.fill_buf() {
                let len = plain.len();
                deliver(plain)?;
                reader.consume(len);
            }
            match outcome {
                Ok(state) if state.peer_has_closed() => return Err(failure::ENDED),
                Ok(_) => {}
                Err(error) => return Err(failure::explain(&error, self.is_server())),
            }
        }
        Ok(())
    }
}

/// Writes nothing when the socket is full.
struct Writer<'a>(&'a Socket);

impl Write for Writer<'_> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.0.send(&[Source::bytes(bytes)])
    }

    fn write_vectored(&mut self, slices: &[IoSlice<'_>]) -> io::Result<usize> {
        let sources = slices.iter().map(|slice| Source::bytes(slice));
        self.0.send(&sources.collect::<SmallVec<[_; 64]>>())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

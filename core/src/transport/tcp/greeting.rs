//! The bytes of a handshake on the control thread, in plain text or inside TLS.

use std::io::ErrorKind;
use std::sync::Arc;

use super::output::Piece;
use super::socket::Socket;
use super::sys::{Sink, Source};
use super::tls::Cipher;
use crate::transport::setup::LEFT_EARLY;
use crate::wire::hello::MAGIC;
use crate::wire::refusal::Refusal;
use crate::{CloseReason, Error};

pub(super) const ACCEPT: u8 = 1;
pub(super) const REFUSE: u8 = 2;
/// The first bytes of TLS's records.
const TLS_ALERT: u8 = 21;
const TLS_HANDSHAKE: u8 = 22;

/// A socket whose connection has yet to open.
pub(super) struct Greeting {
    pub(super) socket: Arc<Socket>,
    pub(super) cipher: Option<Cipher>,
    /// What was decrypted, and has not been asked for. Plain text is left in the socket.
    pub(super) unread: Vec<u8>,
    has_heard: bool,
    is_over: bool,
}

impl Greeting {
    pub(super) fn new(socket: Socket, cipher: Option<Cipher>) -> Self {
        Self {
            socket: Arc::new(socket),
            cipher,
            unread: Vec::new(),
            has_heard: false,
            is_over: false,
        }
    }

    /// Reads on until `bytes` are `len` long, and says whether they are.
    pub(super) fn read_up_to(
        &mut self,
        bytes: &mut Vec<u8>,
        len: usize,
    ) -> Result<bool, CloseReason> {
        let missing = len.saturating_sub(bytes.len());
        if self.cipher.is_some() {
            // A refusal can come together with the end of the stream.
            let outcome = if self.unread.len() < missing { self.advance_tls() } else { Ok(()) };
            bytes.extend(self.unread.drain(..missing.min(self.unread.len())));
            outcome.or_else(|reason| if bytes.len() >= len { Ok(()) } else { Err(reason) })?;
        } else if missing > 0 {
            let mut more = vec![0; missing];
            let read =
                self.socket.receive(&mut [Sink::bytes(&mut more)]).map_err(|_| LEFT_EARLY)?;
            bytes.extend(&more[..read]);
        }
        Ok(bytes.len() >= len)
    }

    /// Whether TLS's own handshake has yet to end.
    pub(super) fn is_securing(&self) -> bool {
        self.cipher.as_ref().is_some_and(Cipher::is_handshaking)
    }

    /// Reads once, and sends what TLS has to say to that.
    pub(super) fn advance_tls(&mut self) -> Result<(), CloseReason> {
        let Some(cipher) = &mut self.cipher else { return Ok(()) };
        let mut bytes = [0; 16 << 10];
        let len = self.socket.receive(&mut [Sink::bytes(&mut bytes)]).map_err(|_| LEFT_EARLY)?;
        if len > 0 && !std::mem::replace(&mut self.has_heard, true) {
            check_is_tls(&self.socket, &bytes[..len], cipher.is_server())?;
        }
        let outcome = cipher.decrypt(&bytes[..len], |plain| {
            self.unread.extend(plain);
            Ok(())
        });
        // After a failure, this is the alert that tells the peer why. If the peer has hung up, its own
        // alert is waiting to be read.
        let flushed = flush(cipher, &self.socket);
        outcome.and(flushed.or_else(|why| if why == LEFT_EARLY { Ok(()) } else { Err(why) }))
    }

    pub(super) fn write(&mut self, bytes: &[u8]) -> Result<(), CloseReason> {
        match &mut self.cipher {
            _ if self.is_over => Err(LEFT_EARLY),
            None => write_plain(&self.socket, bytes),
            Some(cipher) => {
                cipher.encrypt(&mut [Piece::Bytes(bytes)].into_iter()).map_err(|_| LEFT_EARLY)?;
                flush(cipher, &self.socket)
            }
        }
    }

    pub(super) fn answer(&mut self, kind: u8, bytes: &[u8]) -> Result<(), CloseReason> {
        self.write(&answer(kind, bytes))
    }

    /// Gives up the cipher, and what it has decrypted, to the link. Nothing can be written after that.
    pub(super) fn end(&mut self) -> Option<(Cipher, Vec<u8>)> {
        self.is_over = true;
        Some((self.cipher.take()?, std::mem::take(&mut self.unread)))
    }

    /// Nothing is said within TLS's handshake, where the peer could not tell who says it.
    pub(super) fn refuse(&mut self, refusal: &Refusal) {
        if !self.is_securing() {
            let _ = self.answer(REFUSE, &refusal.encode());
        }
    }
}

fn answer(kind: u8, bytes: &[u8]) -> Vec<u8> {
    [&[kind, bytes.len() as u8], bytes].concat()
}

/// A new socket has room for the whole handshake.
fn check_written(is_whole: std::io::Result<bool>) -> Result<(), CloseReason> {
    match is_whole {
        Ok(true) => Ok(()),
        Ok(false) => Err(Error::os("send the handshake", ErrorKind::OutOfMemory).into()),
        Err(_) => Err(LEFT_EARLY),
    }
}

fn write_plain(socket: &Socket, bytes: &[u8]) -> Result<(), CloseReason> {
    check_written(socket.send(&[Source::bytes(bytes)]).map(|written| written == bytes.len()))
}

fn flush(cipher: &mut Cipher, socket: &Socket) -> Result<(), CloseReason> {
    check_written(cipher.flush(socket))
}

/// Names a peer whose first bytes are not TLS's. A plain server's refusal is never acted on, since
/// anyone could have sent it.
fn check_is_tls(socket: &Socket, first: &[u8], is_server: bool) -> Result<(), CloseReason> {
    let refused = |why: &str| Err(CloseReason::Refused(why.to_owned()));
    match first {
        [TLS_HANDSHAKE | TLS_ALERT, ..] => Ok(()),
        _ if is_server && first.starts_with(&MAGIC) => {
            let why = "the server speaks TLS, not plain TCP; dial it with tls://, or list \"tls\" in auto.transports";
            let _ = write_plain(socket, &answer(REFUSE, &Refusal::Refused(why.into()).encode()));
            refused(
                "the client speaks plain TCP, not TLS; have it dial tls://, or list \"tls\" in its auto.transports",
            )
        }
        [REFUSE, _, rest @ ..] if !is_server && rest.starts_with(&MAGIC) => refused(
            "the server speaks plain TCP, not TLS; check the port, and have it listen at tls:// or list \"tls\" in its auto.transports",
        ),
        _ => Err(CloseReason::Protocol("the peer does not speak TLS; check the port")),
    }
}

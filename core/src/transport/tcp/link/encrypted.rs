//! A turn's writing and reading over TLS, which stand in for those of `pump`.

use super::Link;
use super::pump::{BYTES_IN_A_TURN, CALLS_IN_A_TURN};
use super::watch::reason_for;
use crate::CloseReason;
use crate::memory::Tab;
use crate::transport::tcp::sys::Sink;
use crate::transport::tcp::tls::Cipher;

pub(super) struct Encryption {
    cipher: Cipher,
    /// What came in one read with the end of the handshake.
    early: Vec<u8>,
}

impl Link {
    pub(in crate::transport::tcp) fn encrypt_with(&mut self, cipher: Cipher, early: Vec<u8>) {
        self.encryption = Some(Encryption { cipher, early });
    }

    /// Whether records were encrypted that the socket had no room for. The link then waits for room.
    pub(super) fn holds_ciphertext(&self) -> bool {
        self.encryption.as_ref().is_some_and(|it| it.cipher.has_output())
    }

    /// Says whether that leaves nothing to wait for.
    #[inline(never)]
    pub(super) fn write_encrypted(&mut self) -> bool {
        self.try_write_encrypted().unwrap_or_else(|cause| {
            self.stop_writing(cause);
            true
        })
    }

    fn try_write_encrypted(&mut self) -> std::io::Result<bool> {
        let Some(Encryption { cipher, .. }) = &mut self.encryption else { return Ok(true) };
        let mut bytes = 0;
        loop {
            self.liveness.has_written |= cipher.has_output();
            if !cipher.flush(&self.socket)? {
                return Ok(false);
            }
            if self.output.is_empty() && self.exchange.has_output() {
                self.exchange.fill(&mut self.output);
            }
            if self.output.is_empty() || bytes > BYTES_IN_A_TURN {
                return Ok(self.output.is_empty());
            }
            let frames = &mut self.exchange.outbox.buffer;
            let len = cipher.encrypt(&mut self.output.pieces(frames))?;
            self.output.advance(frames, len);
            bytes += len;
        }
    }

    /// Says how many bytes came.
    #[inline(never)]
    pub(super) fn read_encrypted(&mut self, scratch: &mut [u8], tab: &mut Tab<'_>) -> usize {
        let Some(Encryption { cipher, .. }) = &mut self.encryption else { return 0 };
        let mut bytes = 0;
        for _ in 0..CALLS_IN_A_TURN {
            let received = self.socket.receive(&mut [Sink::bytes(scratch)]).map_err(reason_for);
            let outcome = received.and_then(|len| {
                let deliver = |plain: &[u8]| {
                    self.input.take((&mut self.exchange, tab), plain).map_err(CloseReason::Protocol)
                };
                cipher.decrypt(&scratch[..len], deliver).map(|()| len)
            });
            match outcome {
                Ok(len) if len == scratch.len() && bytes + len < BYTES_IN_A_TURN => bytes += len,
                Ok(len) => return bytes + len,
                Err(reason) => {
                    self.fail(reason);
                    break;
                }
            }
        }
        bytes
    }

    /// Acts on what came with the handshake, which no poll would find. Says whether there was any.
    pub(in crate::transport::tcp) fn take_early_input(&mut self, tab: &mut Tab<'_>) -> bool {
        let early = self.encryption.as_mut().map(|it| std::mem::take(&mut it.early));
        let Some(early) = early.filter(|early| !early.is_empty()) else { return false };
        if let Err(violation) = self.input.take((&mut self.exchange, tab), &early) {
            self.fail(CloseReason::Protocol(violation));
        }
        true
    }
}

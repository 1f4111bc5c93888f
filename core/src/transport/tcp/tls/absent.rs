//! What stands in for TLS in a build without it. No value of these types can exist.

use std::io;
use std::sync::Arc;

use super::output::Piece;
use super::socket::Socket;
use crate::config::Settings;
use crate::{Certificate, CloseReason, Result};

pub(crate) enum Cipher {}
#[derive(Clone)]
pub(super) enum Clients {}
pub(super) enum Server {}

impl Cipher {
    pub(super) fn is_handshaking(&self) -> bool {
        match *self {}
    }

    pub(super) fn has_heard_hello(&self) -> bool {
        match *self {}
    }

    pub(super) fn is_server(&self) -> bool {
        match *self {}
    }

    pub(super) fn peer_certificate(&self) -> Result<Option<Arc<Certificate>>, CloseReason> {
        match *self {}
    }

    pub(super) fn export_secret(&self, _: &[u8]) -> Option<[u8; 32]> {
        match *self {}
    }

    pub(super) fn encrypt(&mut self, _: &mut dyn Iterator<Item = Piece<'_>>) -> io::Result<usize> {
        match *self {}
    }

    pub(super) fn has_output(&self) -> bool {
        match *self {}
    }

    pub(super) fn flush(&mut self, _: &Socket) -> io::Result<bool> {
        match *self {}
    }

    pub(super) fn decrypt(
        &mut self,
        _: &[u8],
        _: impl FnMut(&[u8]) -> Result<(), CloseReason>,
    ) -> Result<(), CloseReason> {
        match *self {}
    }
}

impl Clients {
    pub(super) fn begin(&self, _: &str, _: &Settings) -> Result<Cipher> {
        match *self {}
    }
}

impl Server {
    pub(super) fn new(_: &Settings) -> Result<Self> {
        unreachable!("only the set-up of TLS asks, and this build has none")
    }

    pub(super) fn check_agrees(&self, _: &Settings) -> Result<()> {
        match *self {}
    }

    pub(super) fn begin(&mut self) -> Result<Cipher> {
        match *self {}
    }
}

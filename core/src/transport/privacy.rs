//! Keeping the plain text of an endpoint's TLS connections from peers that can read its pool.
//!
//! Whichever kind comes first shuts the other out, unless `tls.share_pool` is set.

use super::Local;
use crate::base::{Tally, Ticket, lock};
use crate::config::Settings;
use crate::{Credentials, Error, Result};

#[derive(Default)]
pub(crate) struct Privacy {
    /// It stays set, since freed buffers keep their bytes.
    has_had_tls: bool,
    /// It stays set, since a mapping cannot be taken back.
    is_mapped: bool,
    card_readers: Tally,
}

/// It has to fit in a refusal.
fn refusal(why: &str) -> Error {
    Error::Invalid(format!("{why}; use an endpoint for each, or set tls.share_pool"))
}

impl Privacy {
    fn check_tls(&self, settings: &Settings) -> Result<()> {
        if settings.tls_share_pool || !self.is_mapped && self.card_readers.count() == 0 {
            return Ok(());
        }
        Err(refusal("another peer can read this endpoint's pool, and so TLS's plain text"))
    }

    fn check_reader(&self, settings: &Settings) -> Result<()> {
        if settings.tls_share_pool || !self.has_had_tls {
            return Ok(());
        }
        Err(refusal("the peer could read this endpoint's pool, and so TLS's plain text"))
    }
}

impl Local {
    pub(super) fn check_tls(&self) -> Result<()> {
        lock(&self.privacy).check_tls(&self.settings)
    }

    /// Comes before any plain text of a TLS connection is put in the pool.
    pub(crate) fn admit_tls(&self) -> Result<()> {
        let mut privacy = lock(&self.privacy);
        privacy.check_tls(&self.settings).map(|()| privacy.has_had_tls = true)
    }

    /// Comes before the pool is passed to a same-host peer. Root and our own user could as well read
    /// the key, unless `shm.copy_received` says that they are not trusted.
    pub(super) fn admit_mapping(&self, peer: &Credentials) -> Result<()> {
        let is_privileged = [0, rustix::process::geteuid().as_raw()].contains(&peer.uid);
        if is_privileged && !self.settings.copy_received {
            return Ok(());
        }
        let mut privacy = lock(&self.privacy);
        privacy.check_reader(&self.settings).map(|()| privacy.is_mapped = true)
    }

    /// Comes before a queue pair is made. The ticket must last as long as that does.
    #[cfg_attr(not(verbs), expect(dead_code))]
    pub(super) fn admit_queue_pair(&self) -> Result<Option<Ticket>> {
        let privacy = lock(&self.privacy);
        let admit = || privacy.check_reader(&self.settings).map(|()| privacy.card_readers.ticket());
        self.settings.remote_reads.then(admit).transpose()
    }
}

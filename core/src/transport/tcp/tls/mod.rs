//! TLS 1.3 through rustls, for `tls://`. Inside it, the stream is that of `tcp://`.
//!
//! The handshake runs on the control thread, which then hands the [`Cipher`] to the link.

mod certificate;
mod cipher;
mod failure;
mod files;
mod sides;

use std::sync::Arc;

pub(crate) use certificate::show_time;
pub(crate) use cipher::Cipher;
pub(crate) use files::{Pair, read_authority};
use rustls::crypto::{CryptoProvider, ring};
pub(super) use sides::{Clients, Server};

/// Named, since the process's default is the application's to choose, and may be none.
// rustls deprecates ring for its lack of post-quantum key exchange. The other provider is a large C build.
#[allow(deprecated)]
fn provider() -> Arc<CryptoProvider> {
    ring::default_provider().into()
}

//! A client's side of making a stream.

use std::io;
use std::os::fd::AsFd;
use std::path::PathBuf;

use super::Stream;
use super::driver::{ByteLink, Rings, Side};
use super::front::FrontCopy;
use crate::base::Location;
use crate::transport::shm::socket_path;
use crate::transport::shm::stream::{self, ByteRings};
use crate::{Address, Config, Error, Result, Transport};

impl Stream {
    /// Connects to a [`Listener`](super::Listener), or to an rsockets server, with the default
    /// settings and any `SIDELANE_*` variables. A listener need not be accepting at that moment.
    ///
    /// # Errors
    ///
    /// [`ConnectionRefused`](io::ErrorKind::ConnectionRefused) if nobody listens there, and
    /// [`TimedOut`](io::ErrorKind::TimedOut) after `timeouts.connect`.
    pub fn connect(address: impl AsRef<str>) -> io::Result<Self> {
        Self::connect_with(address, &Config::from_env()?)
    }

    /// As [`connect`](Self::connect), with these settings.
    ///
    /// # Errors
    ///
    /// As [`connect`](Self::connect).
    pub fn connect_with(address: impl AsRef<str>, config: &Config) -> io::Result<Self> {
        let address = crate::transport::parse_usable(address.as_ref())?;
        #[cfg(verbs)]
        if address.transport() == Transport::Rdma {
            return Ok(super::rdma::connect(&address, config)?);
        }
        let rings = stream::dial(&path_of(&address)?, config)?;
        Ok(Self::new(ByteLink::Shm(rings.into()), (address.clone(), address), config))
    }

    /// One side of a stream whose two processes have met in a way of their own, and passed the
    /// `rings`. `lifeline` is a connected socket between them, which carries nothing more: its
    /// hang-up is how each learns that the other has gone. Both addresses are `shm://unnamed`.
    ///
    /// Its `BufRead` lends a copy, since whoever has had the descriptors can write to the rings.
    ///
    /// # Errors
    ///
    /// If the descriptors are not a stream's, or memory has run out.
    pub fn over_rings(
        rings: Rings,
        side: Side,
        lifeline: impl AsFd + Send + Sync + 'static,
        config: &Config,
    ) -> io::Result<Self> {
        let rings = ByteRings::open(rings, side, Box::new(lifeline))?;
        let address = Address::new(Transport::Shm, Location::Name("unnamed".to_owned()), None);
        let stream = Self::new(ByteLink::Shm(rings.into()), (address.clone(), address), config);
        Ok(Self { front_copy: Some(FrontCopy::default()), ..stream })
    }
}

pub(super) fn path_of(address: &Address) -> Result<PathBuf> {
    match (address.location(), address.service()) {
        (Location::Name(name), None) => socket_path(name),
        (Location::Path(path), None) => Ok(path.clone()),
        (Location::Host(..), _) => Err(Error::Invalid(format!(
            "address \"{address}\": it has no streams; use shm:// or rdma://, or a plain TCP socket"
        ))),
        _ => Err(Error::Invalid(format!(
            "address \"{address}\": a stream over shared memory takes no service name; \
             give each listener a name of its own"
        ))),
    }
}

//! A client's side of making a stream.

use std::io;
use std::os::fd::AsFd;

use super::Stream;
use super::carrier::Carrier;
use super::driver::{ByteLink, Rings, Side};
use super::front::FrontCopy;
use crate::base::Location;
use crate::transport::shm::stream::{self, ByteRings};
use crate::transport::tcp;
use crate::{Address, Config, Transport};

impl Stream {
    /// Connects to a [`Listener`](super::Listener), an rsockets server or any TCP server, with the
    /// default settings and any `SIDELANE_*` variables. A listener need not be accepting at that moment.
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
        let (address, carrier) = Carrier::parse(address.as_ref())?;
        Ok(match carrier {
            Carrier::Shm(path) => {
                let rings = stream::dial(&path, config)?;
                Self::new(ByteLink::Shm(rings.into()), (address.clone(), address), config)
            }
            Carrier::Tcp => Self::over_tcp(tcp::stream::dial(&address, &config.settings)?, config),
            #[cfg(verbs)]
            Carrier::Rdma => super::rdma::connect(&address, config)?,
        })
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

//! Which addresses have streams.

use std::path::PathBuf;

use crate::base::Location;
use crate::transport::parse_usable;
use crate::transport::shm::socket_path;
use crate::{Address, Error, Result, Transport};

/// What carries the streams of an address.
pub(super) enum Carrier {
    /// With the path of the listener's socket.
    Shm(PathBuf),
    Tcp,
    #[cfg(verbs)]
    Rdma,
}

impl Carrier {
    pub(super) fn parse(text: &str) -> Result<(Address, Self)> {
        let address: Address = text.parse()?;
        let invalid = |why: &str| Err(Error::Invalid(format!("address \"{address}\": {why}")));
        if !matches!(address.transport(), Transport::Shm | Transport::Tcp | Transport::Rdma) {
            return invalid(
                "streams are neither encrypted nor upgraded, so name their transport: \
                 shm://NAME, tcp://HOST:PORT or rdma://HOST:PORT",
            );
        }
        let carrier = match (parse_usable(text)?.transport(), address.location()) {
            #[cfg(verbs)]
            (Transport::Rdma, _) => Self::Rdma,
            (transport, _) if address.service().is_some() => {
                let own = if transport == Transport::Shm { "name" } else { "port" };
                return invalid(&format!(
                    "a stream over {transport} takes no service name; \
                     give each listener a {own} of its own"
                ));
            }
            (_, Location::Name(name)) => Self::Shm(socket_path(name)?),
            (_, Location::Path(path)) => Self::Shm(path.clone()),
            (_, Location::Host(..)) => Self::Tcp,
        };
        Ok((address, carrier))
    }
}

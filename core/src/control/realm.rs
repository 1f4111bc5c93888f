//! Where a control thread's endpoints get their time and their addresses: from the host, or from a
//! simulation that has a clock and a directory of its own.

use std::hash::{BuildHasher, DefaultHasher, Hash, Hasher, RandomState};
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicU16, Ordering};
use std::time::Instant;

use crate::base::{Location, millis};
use crate::config::Settings;
use crate::transport::{self, Target};
use crate::{Address, Clock, CloseReason, Result, Transport};

const ANY_HOST: [&str; 3] = ["*", "0.0.0.0", "::"];

pub(crate) struct Realm {
    pub(crate) clock: Clock,
    epoch: Instant,
    /// Where every address of a simulation is a socket.
    sandbox: Option<PathBuf>,
    next_port: AtomicU16,
}

impl Realm {
    pub(crate) fn new(clock: Clock, sandbox: Option<PathBuf>) -> Self {
        Self { epoch: clock.now(), clock, sandbox, next_port: 49_152.into() }
    }

    pub(crate) fn is_simulated(&self) -> bool {
        self.sandbox.is_some()
    }

    pub(crate) fn now_ms(&self) -> u64 {
        millis(self.clock.now() - self.epoch)
    }

    /// A random number, which in a simulation follows from the time.
    pub(super) fn jitter(&self) -> u8 {
        let mut hasher = if self.is_simulated() {
            DefaultHasher::new()
        } else {
            RandomState::new().build_hasher()
        };
        self.now_ms().hash(&mut hasher);
        hasher.finish() as u8
    }

    /// Parses an address that there is a transport for.
    pub(crate) fn parse(&self, text: &str) -> Result<Address> {
        if self.is_simulated() { text.parse() } else { transport::parse_usable(text) }
    }

    /// As [`parse`](Self::parse). A simulation has no kernel to choose a port for port 0.
    pub(super) fn parse_to_listen(&self, text: &str) -> Result<Address> {
        let address = self.parse(text)?;
        let needs_port = self.is_simulated() && address.port() == Some(0);
        Ok(if needs_port {
            address.with_port(self.next_port.fetch_add(1, Ordering::Relaxed))
        } else {
            address
        })
    }

    pub(super) fn transport_of(&self, address: &Address, settings: &Settings) -> Transport {
        if self.is_simulated() { Transport::Shm } else { settings.first_transport(address) }
    }

    /// Whether a connection there may move to another transport.
    pub(super) fn has_meetings(&self, address: &Address) -> bool {
        !self.is_simulated() && address.transport() == Transport::Auto
    }

    /// Whether [`targets_to_dial`](Self::targets_to_dial) has to look a name up.
    pub(super) fn may_block_on(&self, address: &Address) -> bool {
        !self.is_simulated() && address.port().is_some() && address.ip().is_none()
    }

    pub(super) fn target_to_bind(&self, address: &Address) -> Result<Target> {
        if let Some(sandbox) = &self.sandbox {
            return Ok(Target::Socket(stand_in(sandbox, address.location())));
        }
        transport::resolve_to_bind(address)
    }

    pub(super) fn targets_to_dial(&self, address: &Address) -> Result<Vec<Target>, CloseReason> {
        let Some(sandbox) = &self.sandbox else { return transport::resolve(address) };
        let exact = stand_in(sandbox, address.location());
        Ok(vec![Target::Socket(match address.port() {
            // A listener on every host serves it too.
            Some(port) if !exact.exists() => {
                stand_in(sandbox, &Location::Host(ANY_HOST[0].to_owned(), port))
            }
            _ => exact,
        })])
    }
}

fn stand_in(sandbox: &Path, place: &Location) -> PathBuf {
    let mut hasher = DefaultHasher::new();
    match place {
        Location::Host(host, port) if ANY_HOST.contains(&host.as_str()) => port.hash(&mut hasher),
        place => place.hash(&mut hasher),
    }
    sandbox.join(format!("{:x}", hasher.finish()))
}

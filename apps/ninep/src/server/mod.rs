//! The server. One thread polls every connection, and hands all that may block to workers.

mod callers;
mod extended;
mod options;
mod peer;
mod poller;
mod roster;
mod workers;

use std::fmt;
use std::path::Path;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::task::Waker;

pub use options::ServerOptions;
pub(crate) use options::{extension_settings, without_pool};
use poller::Poller;
pub(crate) use roster::Refusal;
use rustix::io::Errno;
use sidelane::stats::Stats;
use sidelane::{Address, Endpoint, ListenOptions, Listener, Transport, raw, stream};

use crate::files::Export;
use crate::wire::extension;
use crate::{Error, Result};

/// All the private data that a request can have. Linux's client sends none.
const PRIVATE_DATA: usize = 56;

type Notify<'a> = dyn FnMut(fmt::Arguments<'_>) + 'a;

/// Serves a directory as 9P2000.L.
///
/// Modes arrive with the client's umask applied, so set this process's to 0 once it is bound. Raise
/// `RLIMIT_NOFILE` before that, since each fid takes a descriptor.
pub struct Server {
    poller: Poller,
    addresses: Vec<Address>,
    stopper: Stopper,
}

/// Stops a [`Server`] from any thread.
#[derive(Clone, Debug)]
pub struct Stopper {
    is_stopping: Arc<AtomicBool>,
    waker: Waker,
}

impl Stopper {
    /// Has the server take no more clients or work, answer what is outstanding, and return.
    pub fn stop(&self) {
        self.is_stopping.store(true, Ordering::Release);
        self.waker.wake_by_ref();
    }
}

/// Where clients come in.
#[derive(Default)]
struct Doors {
    /// One for shared memory and one for RDMA, if they are in use.
    endpoints: Vec<(Transport, Endpoint)>,
    extended: Vec<Listener>,
    plain: Vec<raw::Listener>,
    tcp: Vec<stream::Listener>,
}

impl Doors {
    fn open(&mut self, address: &str, options: &ServerOptions) -> sidelane::Result<Address> {
        let transport = crate::transport_of(address)?;
        if transport == Transport::Tcp {
            return self.open_tcp(address, options);
        }
        let known = self.endpoints.iter().position(|(other, _)| *other == transport);
        let at = known.unwrap_or(self.endpoints.len());
        if known.is_none() {
            self.endpoints.push((transport, Endpoint::new(&options.for_endpoint(transport)?)?));
        }
        let ours = ListenOptions::new().matching(extension::MAGIC, &[0xff; 2]);
        let listener = self.endpoints[at].1.listen_with(address, &ours)?;
        let address = listener.address().clone();
        self.extended.push(listener);
        // A mount cannot name a service.
        if transport == Transport::Rdma && address.service().is_none() {
            let (none, all) = ([0; PRIVATE_DATA], [0xff; PRIVATE_DATA]);
            self.plain.push(raw::Listener::bind(&address, &none, &all, &options.config)?);
        }
        Ok(address)
    }

    fn open_tcp(&mut self, address: &str, options: &ServerOptions) -> sidelane::Result<Address> {
        if options.allowed.is_empty() {
            return Err(sidelane::Error::Invalid(format!(
                "address {address:?}: 9P has no authentication, so over TCP it must be told which \
                 networks may connect; give --allow, or ServerOptions::allow"
            )));
        }
        let listener = stream::Listener::bind_with(address, &options.config).map_err(|error| {
            error.downcast().unwrap_or_else(|other| sidelane::Error::Host(other.to_string()))
        })?;
        let address = listener.local_addr().clone();
        self.tcp.push(listener);
        Ok(address)
    }
}

impl Server {
    /// Opens `directory`, and listens at each address. An `rdma://` address with no service name
    /// takes Linux's mounts as well as [`Client`](crate::Client)s. So does a `tcp://` address,
    /// which needs [`ServerOptions::allow`].
    ///
    /// # Errors
    ///
    /// [`Error::Local`] for the directory, and [`Error::Transport`] for an address or an option.
    pub fn bind(
        directory: impl AsRef<Path>,
        addresses: &[impl AsRef<str>],
        options: &ServerOptions,
    ) -> Result<Self> {
        let export = Export::open(directory.as_ref(), options.rules()?)
            .map_err(|cause| Error::Local { path: directory.as_ref().into(), cause })?;
        let mut doors = Doors::default();
        let bound = addresses.iter().map(|address| doors.open(address.as_ref(), options));
        let addresses = bound.collect::<Result<Vec<_>, _>>()?;
        if addresses.is_empty() {
            return Err(sidelane::Error::Invalid("a server needs an address".into()).into());
        }
        let poller = Poller::new(export, doors, options.clone()).map_err(|cause| {
            let is_short = Errno::from_io_error(&cause) == Some(Errno::MFILE);
            let remedy =
                if is_short { "; raise `ulimit -n` (LimitNOFILE= in systemd)" } else { "" };
            sidelane::Error::Host(format!("cannot start the server: {cause}{remedy}"))
        })?;
        let stopper =
            Stopper { is_stopping: Arc::default(), waker: poller.doorbell.clone().into() };
        Ok(Self { poller, addresses, stopper })
    }

    /// Where clients can connect, with the port that was chosen for port 0.
    pub fn addresses(&self) -> &[Address] {
        &self.addresses
    }

    /// The means to stop it.
    pub fn stopper(&self) -> Stopper {
        self.stopper.clone()
    }

    /// The counters of the extension's connections, one set for each transport that has it. Their
    /// `operation_bytes` are the file data that moved one-sidedly.
    pub fn stats(&self) -> Vec<Stats> {
        self.poller.endpoints().map(Endpoint::stats).collect()
    }

    /// Serves until it is [stopped](Stopper::stop). `notify` hears of mounts, refusals and lost
    /// clients, on this thread, and so must not block.
    pub fn run(self, mut notify: impl FnMut(fmt::Arguments<'_>)) {
        self.poller.run(&self.stopper.is_stopping, &mut notify);
    }
}

impl fmt::Debug for Server {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Server").field(&self.addresses).finish()
    }
}

/// One request's panic must not fail every later one.
pub(crate) fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

//! What a server allows.

use std::net::IpAddr;

use ipnet::IpNet;
use rustix::process::{Resource, geteuid, getrlimit};
use sidelane::{Config, Error, Idle, Policy, Transport};

use crate::files::Rules;
use crate::wire::{MAX_MSIZE, MIN_MSIZE, extension};

const MOST_FIDS: usize = 1 << 18;

/// How to serve.
#[derive(Clone, Debug)]
#[must_use]
pub struct ServerOptions {
    pub(super) config: Config,
    is_read_only: bool,
    acts_as_user: bool,
    pub(super) allowed: Vec<IpNet>,
    max_fids: Option<usize>,
    pub(super) msize: usize,
    pub(super) max_clients: usize,
}

impl Default for ServerOptions {
    fn default() -> Self {
        Self::new()
    }
}

impl ServerOptions {
    /// Anyone who can connect may do what the server's own user may.
    pub fn new() -> Self {
        Self {
            config: Config::default(),
            is_read_only: false,
            acts_as_user: false,
            allowed: Vec::new(),
            max_fids: None,
            msize: MAX_MSIZE as usize,
            max_clients: 256,
        }
    }

    /// The transport's settings. The server chooses its own idling and message sizes.
    pub fn config(self, config: Config) -> Self {
        Self { config, ..self }
    }

    /// Refuses every change with `EROFS`.
    pub fn read_only(self, is_read_only: bool) -> Self {
        Self { is_read_only, ..self }
    }

    /// Acts as whichever user a client claims to be, root included. The server must be root.
    pub fn as_user(self, acts_as_user: bool) -> Self {
        Self { acts_as_user, ..self }
    }

    /// Adds a network that other hosts may connect from. With none, any may over RDMA, and a
    /// `tcp://` address is an error. An allowed host gets in with all of its users, so allowing
    /// loopback admits every local user.
    pub fn allow(mut self, network: IpNet) -> Self {
        self.allowed.push(network);
        self
    }

    /// The longest message of a mount, from 4 KiB to the default of 1 MiB. Each mount over RDMA locks
    /// 36 times as much memory.
    pub fn msize(self, msize: usize) -> Self {
        Self { msize, ..self }
    }

    /// How many clients can be connected at once. The default is 256.
    pub fn max_clients(self, max_clients: usize) -> Self {
        Self { max_clients, ..self }
    }

    /// How many fids each client can have. The default is a third of `RLIMIT_NOFILE`, up to 262,144.
    pub fn max_fids(self, max_fids: usize) -> Self {
        Self { max_fids: Some(max_fids), ..self }
    }

    pub(super) fn rules(&self) -> Result<Rules, Error> {
        if !(MIN_MSIZE as usize..=MAX_MSIZE as usize).contains(&self.msize) {
            return Err(Error::Invalid(format!("msize must be 4KiB to 1MiB, not {}", self.msize)));
        }
        if self.acts_as_user && !geteuid().is_root() {
            return Err(Error::Invalid("only root can act as the attaching user".into()));
        }
        // An open fid takes two descriptors, and some must be left for newcomers.
        let descriptors = descriptor_limit();
        let max_fids = self.max_fids.unwrap_or(MOST_FIDS.min(descriptors / 3));
        let shared_fids = max_fids.max(descriptors / 5 * 2);
        let Self { is_read_only, acts_as_user, .. } = *self;
        Ok(Rules { is_read_only, acts_as_user, max_fids, shared_fids })
    }

    pub(super) fn admits(&self, client: IpAddr) -> bool {
        let client = client.to_canonical();
        self.allowed.is_empty() || self.allowed.iter().any(|network| network.contains(&client))
    }

    /// Same-host clients can read their endpoint's pool, so that one holds nothing.
    pub(super) fn for_endpoint(&self, transport: Transport) -> Result<Config, Error> {
        match transport {
            Transport::Rdma => extension_settings(&self.config).remote_reads(false).build(),
            _ => without_pool(extension_settings(&self.config)).build(),
        }
    }
}

pub(super) fn descriptor_limit() -> usize {
    getrlimit(Resource::Nofile).current.unwrap_or(u32::MAX.into()) as usize
}

/// What both ends of the extension use.
pub(crate) fn extension_settings(config: &Config) -> sidelane::ConfigBuilder {
    let builder = config.to_builder().idle(Idle::Sleep).small_message(extension::MSIZE as usize);
    builder.max_message(64 << 10).ring(128 << 10)
}

pub(crate) fn without_pool(builder: sidelane::ConfigBuilder) -> sidelane::ConfigBuilder {
    builder.pool_size(512 << 10).hugepages(Policy::Off).numa(Policy::Off)
}

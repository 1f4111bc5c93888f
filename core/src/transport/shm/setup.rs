//! Listening and dialling on Unix sockets.

use std::cell::RefCell;
use std::collections::HashMap;
use std::net::SocketAddr;
use std::os::fd::OwnedFd;
use std::path::Path;
use std::rc::Rc;
use std::sync::{Arc, Weak};

use sidelane_mempool::{Access, Mapping};

use super::channel::{Channel, map};
use super::{ListeningSocket, invitation, rendezvous};
use crate::config::Settings;
use crate::memory::PoolId;
use crate::transport::{self, Target};
use crate::{CloseReason, Error, Result};

type Mappings = Rc<RefCell<HashMap<PoolId, Weak<Mapping>>>>;

/// Cheap to clone: each acceptor and channel has a handle.
#[derive(Clone)]
pub(crate) struct Setup {
    pub(super) epoll: Arc<OwnedFd>,
    /// The pools and knock words of peer endpoints. Each is mapped once, however many connections use it.
    pools: Mappings,
    knocks: Mappings,
}

impl Setup {
    pub(crate) fn new(epoll: Arc<OwnedFd>) -> Self {
        Self { epoll, pools: Rc::default(), knocks: Rc::default() }
    }

    pub(super) fn map_pool(&self, file: &OwnedFd, id: PoolId) -> Result<Arc<Mapping>, CloseReason> {
        map_once(&self.pools, file, id, Access::Read)
    }

    pub(super) fn map_knocks(&self, file: &OwnedFd) -> Result<Arc<Mapping>, CloseReason> {
        map_once(&self.knocks, file, PoolId::of(file)?, Access::ReadWrite)
    }
}

fn map_once(
    known: &Mappings,
    file: &OwnedFd,
    id: PoolId,
    access: Access,
) -> Result<Arc<Mapping>, CloseReason> {
    let mut known = known.borrow_mut();
    if let Some(mapping) = known.get(&id).and_then(Weak::upgrade) {
        return Ok(mapping);
    }
    known.retain(|_, mapping| mapping.strong_count() > 0);
    let mapping = Arc::new(map(file, access)?);
    known.insert(id, Arc::downgrade(&mapping));
    Ok(mapping)
}

fn path_of(target: &Target) -> &Path {
    let Target::Socket(path) = target else { unreachable!("its addresses name sockets") };
    path
}

impl transport::Setup for Setup {
    fn listen(&mut self, target: &mut Target, token: u64) -> Result<Box<dyn transport::Acceptor>> {
        if let Target::Invitation(name) = target {
            return Ok(Box::new(invitation::Acceptor::bind(self, *name, token)?));
        }
        Ok(Box::new((ListeningSocket::bind(path_of(target), &self.epoll, token)?, self.clone())))
    }

    fn dial(
        &mut self,
        target: &Target,
        _host: Option<&str>,
        settings: &Settings,
        token: u64,
    ) -> Result<Box<dyn transport::Channel>, CloseReason> {
        let socket = match target {
            Target::Invitation(name) => invitation::dial(*name, settings)?,
            target => rendezvous::dial(path_of(target), settings)?,
        };
        Ok(Box::new(Channel::outgoing(self, socket, token)?))
    }

    fn invitation(&self, name: u64, _server: SocketAddr) -> Target {
        Target::Invitation(name)
    }
}

impl transport::Acceptor for (ListeningSocket, Setup) {
    fn add_listener(&mut self, settings: &Settings) -> Result<()> {
        self.0.open_to_others(settings)
    }

    fn accept(&mut self, token: u64) -> Result<Option<Box<dyn transport::Channel>>> {
        let (listening, setup) = self;
        let client = listening.accept().map_err(|cause| Error::os("accept a client", cause))?;
        let warn = |cause: &Error| tracing::warn!(%cause, "turned a client away");
        let channel = client
            .and_then(|socket| Channel::incoming(setup, socket, token).inspect_err(warn).ok());
        Ok(channel.map(|channel| Box::new(channel) as _))
    }
}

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

/// Cheap to clone: each acceptor and channel has a handle.
#[derive(Clone)]
pub(crate) struct Setup {
    pub(super) epoll: Arc<OwnedFd>,
    /// The pools of peers, each mapped once however many connections use it.
    pools: Rc<RefCell<HashMap<PoolId, Weak<Mapping>>>>,
}

impl Setup {
    pub(crate) fn new(epoll: Arc<OwnedFd>) -> Self {
        Self { epoll, pools: Rc::default() }
    }

    pub(super) fn map_pool(&self, file: &OwnedFd, id: PoolId) -> Result<Arc<Mapping>, CloseReason> {
        let mut pools = self.pools.borrow_mut();
        if let Some(pool) = pools.get(&id).and_then(Weak::upgrade) {
            return Ok(pool);
        }
        pools.retain(|_, pool| pool.strong_count() > 0);
        let pool = Arc::new(map(file, Access::Read)?);
        pools.insert(id, Arc::downgrade(&pool));
        Ok(pool)
    }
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

//! Listening and dialling.

use std::cell::RefCell;
use std::collections::HashMap;
use std::collections::hash_map::Entry;
use std::io;
use std::net::{Ipv4Addr, SocketAddr};
use std::os::fd::OwnedFd;
use std::rc::Rc;
use std::sync::Arc;

use super::acceptor::Acceptor;
use super::channel::Channel;
use super::liveness::keep_alive;
use super::socket::{Socket, SocketSet};
use crate::config::Settings;
use crate::transport::{self, Local, Target};
use crate::{CloseReason, Error, Result, Transport};

/// Cheap to clone: each acceptor and channel has a handle.
#[derive(Clone)]
pub(crate) struct Setup {
    pub(super) epoll: Arc<OwnedFd>,
    /// By the endpoint's id.
    sets: Rc<RefCell<HashMap<u64, Arc<SocketSet>>>>,
}

impl Setup {
    pub(crate) fn new(epoll: Arc<OwnedFd>) -> Self {
        Self { epoll, sets: Rc::default() }
    }

    /// The set of an endpoint's sockets, which is made at its first connection.
    pub(super) fn set_of(&self, endpoint: &Local) -> Result<Arc<SocketSet>> {
        Ok(match self.sets.borrow_mut().entry(endpoint.id) {
            Entry::Occupied(known) => known.get().clone(),
            Entry::Vacant(vacant) => {
                let set = SocketSet::new(&endpoint.epoll, Local::token(Transport::Tcp, 0));
                let set = set.map_err(|cause| Error::os("create an epoll set", cause))?;
                vacant.insert(Arc::new(set)).clone()
            }
        })
    }
}

/// Fails if this process cannot make a socket as a connection needs it. It sends nothing.
pub(crate) fn try_a_socket(settings: &Settings) -> io::Result<()> {
    let socket = Socket::new((Ipv4Addr::UNSPECIFIED, 0).into())?;
    socket.tune_for_latency().and_then(|()| keep_alive(&socket, settings.tcp_timeout))
}

fn ip_of(target: &Target) -> SocketAddr {
    let Target::Ip(address) = target else { unreachable!("its addresses name hosts") };
    *address
}

impl transport::Setup for Setup {
    fn listen(&mut self, target: &mut Target, token: u64) -> Result<Box<dyn transport::Acceptor>> {
        let (acceptor, address) = Acceptor::bind(self, ip_of(target), token)?;
        *target = Target::Ip(address);
        Ok(Box::new(acceptor))
    }

    fn dial(
        &mut self,
        target: &Target,
        _settings: &Settings,
        token: u64,
    ) -> Result<Box<dyn transport::Channel>, CloseReason> {
        Ok(Box::new(Channel::outgoing(self, ip_of(target), token)?))
    }

    fn detach(&mut self, endpoint: &Local) {
        self.sets.borrow_mut().remove(&endpoint.id);
    }
}

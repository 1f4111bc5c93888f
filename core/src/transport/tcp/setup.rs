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
use super::tls::Clients;
use crate::config::Settings;
use crate::transport::{self, Local, Target};
use crate::{CloseReason, Error, Result, Transport};

/// Cheap to clone: each acceptor and channel has a handle.
#[derive(Clone)]
pub(crate) struct Setup {
    pub(super) epoll: Arc<OwnedFd>,
    /// By the endpoint's id.
    sets: Rc<RefCell<HashMap<u64, Arc<SocketSet>>>>,
    /// Present in the set-up of `tls://`.
    pub(super) tls: Option<Clients>,
}

impl Setup {
    pub(crate) fn new(epoll: Arc<OwnedFd>) -> Self {
        Self { epoll, sets: Rc::default(), tls: None }
    }

    /// The set-up of `tls://`, whose links share an endpoint's set and poller with this one's.
    #[cfg(feature = "tls")]
    pub(crate) fn with_tls(&self) -> Self {
        Self { tls: Some(Clients::default()), ..self.clone() }
    }

    pub(super) fn transport(&self) -> Transport {
        if self.tls.is_some() { Transport::Tls } else { Transport::Tcp }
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

pub(super) fn ip_of(target: &Target) -> SocketAddr {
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
        host: Option<&str>,
        settings: &Settings,
        token: u64,
    ) -> Result<Box<dyn transport::Channel>, CloseReason> {
        let begin = |clients: &Clients| clients.begin(host.unwrap_or_default(), settings);
        let cipher = self.tls.as_ref().map(begin).transpose()?;
        Ok(Box::new(Channel::outgoing(self, (ip_of(target), cipher), token)?))
    }

    fn detach(&mut self, endpoint: &Local) {
        self.sets.borrow_mut().remove(&endpoint.id);
    }
}

//! Listeners, and the bound targets that they share.

use std::sync::Arc;

use super::controller::Controller;
use super::{Commands, EndpointRef};
use crate::base::{Tally, next_serial};
use crate::config::Settings;
use crate::transport::{Acceptor, Target};
use crate::wire::pattern::Pattern;
use crate::{Address, Error, Listener, Request, Result, Spread, Transport};

/// Who gets a listener's requests.
#[derive(Clone)]
pub(crate) enum Server {
    Endpoints(Endpoints),
    /// It runs on the control thread, and gets the client's whole hello as the request's data.
    Foreign(Arc<dyn Fn(Request) + Send + Sync>),
}

#[derive(Clone)]
pub(crate) struct Endpoints {
    pub(super) all: Vec<Arc<EndpointRef>>,
    pub(super) spread: Spread,
    pub(super) turn: usize,
}

impl Endpoints {
    pub(super) fn choose(&mut self) -> &Arc<EndpointRef> {
        let in_turn =
            (0..self.all.len()).map(|step| &self.all[(self.turn + step) % self.all.len()]);
        let chosen = in_turn.min_by_key(|endpoint| match self.spread {
            Spread::RoundRobin => 0,
            Spread::LeastLoaded => endpoint.load.count(),
        });
        self.turn += 1;
        chosen.expect("a route is removed with its last endpoint")
    }
}

/// A listener, as the control thread knows it.
#[derive(Clone)]
pub(crate) struct Route {
    pub(super) listener: Listener,
    pub(super) pattern: Pattern,
    pub(super) settings: Arc<Settings>,
    pub(super) server: Server,
}

impl Route {
    /// Keeps only some of its endpoints, and says whether it still has a server.
    fn retain(&mut self, keep: impl FnMut(&Arc<EndpointRef>) -> bool) -> bool {
        let Server::Endpoints(endpoints) = &mut self.server else { return true };
        endpoints.all.retain(keep);
        !endpoints.all.is_empty()
    }
}

pub(crate) type Listen = (Target, Route);

impl Commands {
    /// Blocks for a name lookup, so that the control thread does not.
    pub(crate) fn prepare_listen(
        self: &Arc<Self>,
        address: Address,
        pattern: Pattern,
        settings: Arc<Settings>,
        server: Server,
    ) -> Result<Listen> {
        let target = self.realm.target_to_bind(&address)?;
        let listener = Listener { serial: next_serial(), address, commands: self.clone() };
        Ok((target, Route { listener, pattern, settings, server }))
    }

    pub(crate) fn listen(&self, listen: Listen) -> Result<Listener> {
        self.ask(|controller| controller.listen(listen))?
    }
}

pub(super) struct BoundTarget {
    pub(super) transport: Transport,
    target: Target,
    pub(super) acceptor: Box<dyn Acceptor>,
    /// Never empty, and no two overlap.
    pub(super) routes: Vec<Route>,
    /// Clients that have no answer yet.
    pub(super) waiting: Tally,
}

impl Controller {
    pub(super) fn listen(&mut self, (mut target, mut route): Listen) -> Result<Listener> {
        // A runtime's workers may have stopped.
        if !route.retain(|endpoint| self.endpoints.iter().any(|live| Arc::ptr_eq(live, endpoint))) {
            return Err(Error::Closed);
        }
        let address = &route.listener.address;
        let transport = self.commands.realm.transport_of(address, &route.settings);
        let shares =
            |bound: &&mut BoundTarget| (bound.transport, &bound.target) == (transport, &target);
        let bound = match self.bound.values_mut().find(shares) {
            Some(bound) => {
                if let Some(other) =
                    bound.routes.iter().find(|other| other.pattern.overlaps(&route.pattern))
                {
                    return Err(Error::AddressInUse(format!(
                        "a request for {address} could also match this process's listener at \
                         {}{}; give them different service names or patterns",
                        other.listener.address, other.pattern
                    )));
                }
                bound.acceptor.add_listener(&route.settings)?;
                bound
            }
            None => {
                let (setup, token) = (self.setups.get(transport)?, next_serial());
                let mut acceptor =
                    setup.check_host().and_then(|()| setup.listen(&mut target, token))?;
                acceptor.add_listener(&route.settings)?;
                let (routes, waiting) = Default::default();
                let bound = BoundTarget { transport, target, acceptor, routes, waiting };
                self.bound.entry(token).or_insert(bound)
            }
        };
        if let Target::Ip(socket) = bound.target {
            route.listener.address = address.with_port(socket.port());
        }
        let listener = route.listener.clone();
        tracing::info!(address = %listener.address, "listening");
        bound.routes.push(route);
        Ok(listener)
    }

    pub(super) fn close_listener(&mut self, serial: u64) {
        self.retain_routes(|route| route.listener.serial != serial);
    }

    /// Takes the endpoint with this id off every listener.
    pub(crate) fn stop_listening(&mut self, endpoint: u64) {
        self.retain_routes(|route| route.retain(|other| other.local.id != endpoint));
    }

    fn retain_routes(&mut self, mut keep: impl FnMut(&mut Route) -> bool) {
        self.bound.retain(|_, bound| {
            bound.routes.retain_mut(&mut keep);
            !bound.routes.is_empty()
        });
    }
}

//! The `testing` module, and through it the parts of calls and topics that need an exact order of
//! events. These tests run in parallel, and all at the same addresses.

mod across_workers;
mod calls;
mod counters;
mod expiry;
mod forwarding;
mod handles;
mod history;
mod latest;
mod logs;
mod overload;
mod probe;
mod rings;
mod services;
mod subscribers;
mod topics;
#[cfg(feature = "typed")]
mod typed;

use sidelane::testing::{Node, Probe, Simulation};
use sidelane::{Config, ConnId};

const ADDRESS: &str = "shm://service";

fn config(settings: &str) -> Config {
    format!("pool.size = '4MiB'\nconnection.ring = '8KiB'\n{settings}").parse().unwrap()
}

/// A server, and a client that is connected to it.
fn pair(settings: &str) -> (Simulation, Node<Probe>, Node<Probe>, ConnId) {
    let mut sim = Simulation::new().unwrap();
    let [server, client] =
        [(); 2].map(|()| sim.start(&config(settings), |_| Probe::default()).unwrap());
    sim.listen(server, ADDRESS).unwrap();
    let conn = sim.connect(client, ADDRESS).unwrap();
    (sim, server, client, conn)
}

//! Handles, whose servers come and go.

mod deadlines;
mod draining;
mod reconnecting;
mod renewal;
mod streaming;

use std::time::Duration;

use sidelane::handle::{Call, Changes, Connection, Handle, Status};
use sidelane::testing::{Node, Simulation, Task};
use sidelane::{CallError, ConnectOptions};

use crate::{ADDRESS, config};

const SECOND: Duration = Duration::from_secs(1);
const HOUR: Duration = Duration::from_secs(3600);

/// A handle in a simulation.
struct Party {
    node: Node<Handle>,
    handle: Handle,
}

impl Party {
    fn start(sim: &mut Simulation) -> Self {
        let (node, handle) = sim.start_handle(&config("")).unwrap();
        Self { node, handle }
    }

    /// A server that answers each call with its name, after as many seconds as the method says. It gives
    /// the task of its accepting.
    fn serve(sim: &mut Simulation, name: &'static str) -> (Self, Task<sidelane::Error>) {
        let server = Self::start(sim);
        let (acceptor, tasks) = (server.handle.listen(ADDRESS).unwrap(), sim.spawner(server.node));
        let accepting = sim.spawner(server.node).spawn(async move {
            loop {
                let connection = match acceptor.accept().await {
                    Ok(connection) => connection,
                    Err(error) => return error,
                };
                let inner = tasks.clone();
                tasks.spawn(async move {
                    while let Ok(Some(call)) = connection.next_call().await {
                        let clock = inner.clone();
                        inner.spawn(async move {
                            clock.sleep(call.method() * SECOND).await;
                            call.respond(name.as_bytes()).await
                        });
                    }
                });
            }
        });
        (server, accepting)
    }

    fn connect(&self, sim: &mut Simulation, options: &ConnectOptions) -> Connection {
        sim.block_on(SECOND, self.handle.connect_with(ADDRESS, options)).unwrap().unwrap()
    }

    /// Begins a call, whose result is the response as text.
    fn call(
        &self,
        sim: &mut Simulation,
        connection: &Connection,
        seconds: u32,
        timeout: Duration,
    ) -> Task<Result<String, CallError>> {
        let connection = connection.clone();
        let task = sim.spawner(self.node).spawn(async move {
            let response = connection.call(seconds, b"", timeout).await?;
            Ok(String::from_utf8(response.to_vec()).unwrap())
        });
        sim.settle();
        task
    }

    fn drain(&self, sim: &mut Simulation, within: Duration) -> Task<sidelane::Result<()>> {
        let handle = self.handle.clone();
        let task = sim.spawner(self.node).spawn(async move { handle.drain(within).await });
        sim.settle();
        task
    }
}

/// A server that the test acts for, a client, and their ends of one connection.
fn pair(sim: &mut Simulation, options: &ConnectOptions) -> ([Party; 2], [Connection; 2]) {
    let (server, client) = (Party::start(sim), Party::start(sim));
    let acceptor = server.handle.listen(ADDRESS).unwrap();
    let accepted = sim.spawner(server.node).spawn(async move { acceptor.accept().await.unwrap() });
    let dialled = client.connect(sim, options);
    sim.settle();
    ([server, client], [accepted.take().unwrap(), dialled])
}

fn next_call(sim: &mut Simulation, connection: &Connection) -> Call {
    sim.block_on(Duration::ZERO, connection.next_call()).unwrap().unwrap().unwrap()
}

/// The changes that have come, by name, and `end` after the last.
fn seen(sim: &mut Simulation, changes: &Changes) -> Vec<&'static str> {
    let mut names = Vec::new();
    while names.last() != Some(&"end")
        && let Ok(next) = sim.block_on(Duration::ZERO, changes.next())
    {
        names.push(match next.unwrap() {
            Some(Status::Open { .. }) => "open",
            Some(Status::Draining) => "draining",
            Some(Status::Reconnecting { .. }) => "reconnecting",
            Some(Status::Closed { .. }) => "closed",
            Some(other) => panic!("{other:?}"),
            None => "end",
        });
    }
    names
}

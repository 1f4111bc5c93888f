//! A listener with a backlog, as a socket has: clients get through while Python does something else.

use std::pin::pin;
use std::sync::Mutex;
use std::thread::JoinHandle;
use std::time::Duration;

use async_channel::{Receiver, Sender};
use futures_util::{FutureExt, StreamExt, future, stream};
use pyo3::prelude::*;
use sidelane::handle::{self, Acceptor, Blocking, Status};
use sidelane::polling::fork::ProcessBound;
use sidelane::{Error, Peer, Result};

use crate::connection::Connection;
use crate::errors::exception;
use crate::lock;
use crate::waiting::{Engine, Operation};

/// The most connections that are open and not yet accepted, and the most that are opening.
const BACKLOG: usize = 128;

type Opened = (Unaccepted, Peer);

/// Dropping it aborts it. A graceful close would tell the client that its messages were delivered.
struct Unaccepted {
    connection: handle::Connection,
    is_taken: bool,
}

impl Unaccepted {
    fn take(mut self) -> handle::Connection {
        self.is_taken = true;
        self.connection.clone()
    }
}

impl Drop for Unaccepted {
    fn drop(&mut self) {
        if !self.is_taken {
            self.connection.abort();
        }
    }
}

#[pyclass(frozen, module = "sidelane._native")]
pub struct Listener {
    #[pyo3(get)]
    address: String,
    backlog: ProcessBound<Backlog>,
    engine: Engine,
}

struct Backlog {
    opened: Receiver<Result<Opened>>,
    filler: Mutex<Option<JoinHandle<()>>>,
}

impl Listener {
    pub fn open(engine: &Engine, address: &str) -> Result<Self> {
        let acceptor = engine.running()?.handle.listen(address)?;
        let address = acceptor.address().to_string();
        let (sender, opened) = async_channel::bounded(BACKLOG);
        let filler = Engine::spawn(move || {
            let (filling, closed) = (pin!(fill(&acceptor, &sender)), pin!(sender.closed()));
            let until_either = future::select(filling, closed).map(|_| Ok::<_, Error>(()));
            let _ = until_either.wait(Duration::MAX);
        })?;
        let backlog = ProcessBound::new(Backlog { opened, filler: Mutex::new(Some(filler)) });
        Ok(Self { address, backlog, engine: engine.clone() })
    }
}

#[pymethods]
impl Listener {
    /// Its result is `None` once the listener is closed.
    fn accept(&self) -> PyResult<Operation> {
        let backlog = self.backlog.get().ok_or(Error::Inherited).map_err(exception)?;
        let (opened, engine) = (backlog.opened.clone(), self.engine.clone());
        Ok(Operation::new(&self.engine, async move {
            let next = opened.recv().await.ok().transpose()?;
            Ok(next.map(|(connection, peer)| Connection::new(engine, connection.take(), peer)))
        }))
    }

    fn close(&self, py: Python<'_>) {
        if let Some(backlog) = self.backlog.get() {
            py.detach(|| backlog.close());
        }
    }
}

impl Backlog {
    /// Returns once the address is free.
    fn close(&self) {
        self.opened.close();
        let _ = lock(&self.filler).take().map(JoinHandle::join);
        while self.opened.try_recv().is_ok() {}
    }
}

impl Drop for Backlog {
    fn drop(&mut self) {
        self.close();
    }
}

/// Accepts until the endpoint is closed.
async fn fill(acceptor: &Acceptor, backlog: &Sender<Result<Opened>>) {
    let accepted = stream::repeat(()).then(|()| async {
        Ok(Unaccepted { connection: acceptor.accept().await?, is_taken: false })
    });
    let opened = accepted
        .take_while(|accepted| future::ready(!matches!(accepted, Err(Error::Closed))))
        .map(|accepted| async { until_open(accepted?).await })
        .buffer_unordered(BACKLOG);
    opened.for_each(|opened| async { drop(backlog.send(opened).await) }).await;
}

/// The transport of an `auto://` client is known only once it is open.
async fn until_open(unaccepted: Unaccepted) -> Result<Opened> {
    let connection = &unaccepted.connection;
    let changes = connection.changes();
    let peer = loop {
        match changes.next().await {
            Ok(Some(Status::Connecting)) => {}
            Ok(Some(Status::Open { peer, .. })) => break peer,
            _ => break connection.peer().clone(),
        }
    };
    Ok((unaccepted, peer))
}

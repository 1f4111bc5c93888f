//! A connection's operations.

use std::borrow::Cow;
use std::time::Duration;

use futures_util::{FutureExt, TryFutureExt};
use pyo3::prelude::*;
use sidelane::handle::{self, Status};
use sidelane::{Error, Result, SubscribeOptions};

use crate::calls::Call;
use crate::errors::duration;
use crate::memory::{Body, Held, Message, Staged, copier, unchanging_bytes};
use crate::topics::{Start, Subscription, lag_named};
use crate::waiting::{Engine, MOST_COPIED_WITH_GIL, Operation, wait_for};
use crate::windows::{RemoteWindow, Window};

#[pyclass(frozen, module = "sidelane._native")]
pub struct Connection {
    connection: handle::Connection,
    engine: Engine,
    peer: sidelane::Peer,
}

impl Connection {
    pub fn new(engine: Engine, connection: handle::Connection, peer: sidelane::Peer) -> Self {
        Self { connection, engine, peer }
    }

    /// The operation has the connection to itself, since it may outlive this object.
    fn operation<T, F>(&self, work: impl FnOnce(handle::Connection) -> F) -> Operation
    where
        T: for<'py> IntoPyObject<'py> + Send + 'static,
        F: Future<Output = Result<T>> + Send + 'static,
    {
        Operation::new(&self.engine, work(self.connection.clone()))
    }
}

#[pymethods]
impl Connection {
    #[getter]
    fn peer(&self) -> Peer {
        Peer(self.peer.clone())
    }

    #[getter]
    fn closed(&self) -> bool {
        matches!(self.connection.status(), Status::Closed { .. })
    }

    /// Sends a short message if that needs no wait, at far less cost than an operation. If it says no,
    /// nothing was sent, and `send` finds out why.
    fn try_send(&self, data: &Bound<'_, PyAny>, header: &Bound<'_, PyAny>) -> bool {
        let (Ok(running), Some(body), Some(header)) =
            (self.engine.running(), unchanging_bytes(data), unchanging_bytes(header))
        else {
            return false;
        };
        let send = || self.connection.send_with_header(header, body).now_or_never();
        let is_sent = body.len() <= MOST_COPIED_WITH_GIL && matches!(send(), Some(Ok(())));
        if is_sent {
            running.flush();
        }
        is_sent
    }

    fn wait_for_message(&self, py: Python<'_>, timeout: Option<f64>) -> PyResult<Py<PyAny>> {
        let recv = || self.connection.recv().map_ok(|message| message.map(Message::new));
        wait_for(py, &self.engine, recv, timeout)
    }

    fn send(&self, data: &Bound<'_, PyAny>, header: &Bound<'_, PyAny>) -> PyResult<Operation> {
        let (header, body) = (Held::copy_of(header)?, Body::of(data)?);
        let len = body.len();
        let operation = self.operation(|connection| async move {
            match body.stage(|len| connection.handle().alloc(len)).await? {
                Staged::Bytes(bytes) if header.is_empty() => {
                    connection.send_with(len, copier(bytes)).await?
                }
                Staged::Bytes(bytes) => connection.send_with_header(&header, bytes).await?,
                Staged::Pooled(buf) => connection.send_buf_with_header(&header, buf).await?,
            }
            body.note_sent();
            Ok(())
        });
        Ok(operation.moving(len))
    }

    fn recv(&self) -> Operation {
        self.operation(|connection| async move { Ok(connection.recv().await?.map(Message::new)) })
    }

    fn call(
        &self,
        method: u32,
        data: &Bound<'_, PyAny>,
        timeout: Option<f64>,
    ) -> PyResult<Operation> {
        let (timeout, body) = (timeout.map_or(Ok(Duration::MAX), duration)?, Body::of(data)?);
        let len = body.len();
        let operation = self.operation(|connection| async move {
            let response = match &body {
                Body::Buffer(_, buf) => connection.call_buf(method, buf.clone(), timeout).await?,
                // The call itself waits for room in the pool, so that its timeout covers that.
                _ => connection.call_with(method, len, |space| body.write(space), timeout).await?,
            };
            body.note_sent();
            Ok(Message::new(response))
        });
        Ok(operation.moving(len))
    }

    fn recv_call(&self) -> Operation {
        let engine = self.engine.clone();
        self.operation(|connection| async move {
            Ok(connection.next_call().await?.map(|mut call| {
                let request = Message::new(call.take_body());
                (Call::new(engine, call), request)
            }))
        })
    }

    fn subscribe(
        &self,
        name: String,
        lag: &str,
        start: Option<Start>,
        wait: bool,
    ) -> PyResult<Operation> {
        let options = SubscribeOptions::new(lag_named(lag)?);
        let options = start.map_or(Ok(options), |start| start.apply(options))?;
        let options = if wait { options.wait_for_topic() } else { options };
        let engine = self.engine.clone();
        Ok(self.operation(|connection| async move {
            Ok(Subscription::new(engine, connection.subscribe_with(&name, &options).await?))
        }))
    }

    fn send_window(&self, window: &Window, header: &Bound<'_, PyAny>) -> PyResult<Operation> {
        let (window, header) = (window.window.clone(), Held::copy_of(header)?);
        let send = |connection: handle::Connection| async move {
            connection.send_window(&window, &header).await
        };
        Ok(self.operation(send).moving(0))
    }

    fn recv_window(&self) -> Operation {
        let engine = self.engine.clone();
        self.operation(|connection| async move {
            let next = connection.next_window().await?;
            Ok(next.map(|(window, header)| RemoteWindow { connection, engine, window, header }))
        })
    }

    fn hello_window(&self) -> Operation {
        let (engine, header) = (self.engine.clone(), Vec::new());
        self.operation(|connection| async move {
            let offered = connection.window().await?;
            Ok(offered.map(|window| RemoteWindow { connection, engine, window, header }))
        })
    }

    fn recv_notice(&self) -> Operation {
        self.operation(|connection| async move { connection.next_notice().await })
    }

    fn close(&self) -> Operation {
        self.operation(|connection| async move {
            match connection.close().await {
                // The endpoint has closed it.
                Err(Error::Closed) => Ok(()),
                outcome => outcome,
            }
        })
    }

    fn begin_close(&self) {
        // The close goes on without its future.
        let _ = self.connection.close().now_or_never();
        let _ = self.engine.running().map(|running| running.flush());
    }

    fn abort(&self) {
        self.connection.abort();
    }
}

/// The other side of a connection.
#[pyclass(frozen, module = "sidelane")]
pub struct Peer(sidelane::Peer);

#[pymethods]
impl Peer {
    /// For a client, the address that accepted it. For a server, the client's address, or over
    /// shared memory the listener's.
    #[getter]
    fn address(&self) -> String {
        self.0.address.to_string()
    }

    /// What carries the connection: "shm", "rdma", "tcp" or "tls".
    #[getter]
    fn transport(&self) -> String {
        self.0.transport.to_string()
    }

    /// For auto://, why each better transport is not used.
    #[getter]
    fn fallbacks(&self) -> Vec<String> {
        self.0.fallbacks.iter().map(ToString::to_string).collect()
    }

    /// The bytes that it gave as it connected.
    #[getter]
    fn hello(&self) -> Cow<'_, [u8]> {
        Cow::Borrowed(&self.0.data)
    }

    /// Its process id, over shared memory.
    #[getter]
    fn pid(&self) -> Option<u32> {
        self.0.credentials.as_ref()?.pid
    }

    /// Its user id, over shared memory.
    #[getter]
    fn uid(&self) -> Option<u32> {
        Some(self.0.credentials.as_ref()?.uid)
    }

    /// Its checked TLS certificate, in DER.
    #[getter]
    fn certificate(&self) -> Option<Cow<'_, [u8]>> {
        Some(Cow::Borrowed(&self.0.certificate.as_ref()?.der))
    }

    fn __repr__(&self) -> String {
        format!("<sidelane.Peer {} over {}>", self.0.address, self.0.transport)
    }
}

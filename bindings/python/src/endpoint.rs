//! An endpoint, and all that begins with one.

use std::path::PathBuf;

use pyo3::prelude::*;
use sidelane::handle::Handle;
use sidelane::{Config, ConnectOptions, Hello, Idle, Policy, TopicOptions};

use crate::connection::Connection;
use crate::errors::{duration, exception};
use crate::listener::Listener;
use crate::memory::{Buffer, Held, Layout};
use crate::topics::Topic;
use crate::waiting::{Engine, Operation};
use crate::windows::Window;

#[pyclass(frozen, module = "sidelane._native")]
pub struct Endpoint(Engine);

impl Endpoint {
    fn handle(&self) -> PyResult<Handle> {
        Ok(self.0.running().map_err(exception)?.handle.clone())
    }
}

#[pymethods]
impl Endpoint {
    #[new]
    fn new(
        py: Python<'_>,
        settings: Vec<(String, String)>,
        file: Option<PathBuf>,
        spin: f64,
    ) -> PyResult<Self> {
        let spin = duration(spin)?;
        let start = || {
            let base = file.map_or_else(Config::from_env, Config::load)?.to_builder();
            let builder = settings.iter().fold(base, |builder, (key, text)| builder.set(key, text));
            // Even where waits spin, the background sleeps, so peers must be ready to wake it.
            Engine::start(&builder.idle(Idle::Sleep).pinning(Policy::Off).build()?, spin)
        };
        py.detach(start).map(Self).map_err(exception)
    }

    #[getter]
    fn closed(&self) -> bool {
        !self.0.running().is_ok_and(|running| running.is_open())
    }

    fn listen(&self, py: Python<'_>, address: &str) -> PyResult<Listener> {
        py.detach(|| Listener::open(&self.0, address)).map_err(exception)
    }

    fn connect(&self, address: String, hello: &Bound<'_, PyAny>, wait: f64) -> PyResult<Operation> {
        let hello = Hello::new().data(&Held::copy_of(hello)?);
        let options = ConnectOptions::new().hello(hello).wait_for_listener(duration(wait)?);
        let (engine, handle) = (self.0.clone(), self.handle()?);
        Ok(Operation::new(&self.0, async move {
            let connection = handle.connect_with(address, &options).await?;
            let peer = connection.peer().clone();
            Ok(Connection::new(engine, connection, peer))
        }))
    }

    fn alloc(&self, size: usize) -> PyResult<Operation> {
        let handle = self.handle()?;
        Ok(Operation::new(
            &self.0,
            async move { Ok(Buffer::new(handle.alloc(size).await?, handle)) },
        ))
    }

    fn alloc_array(&self, shape: Vec<isize>, dtype: &str) -> PyResult<Operation> {
        let (layout, handle) = (Layout::named(dtype, shape)?, self.handle()?);
        Ok(Operation::new(&self.0, async move {
            let mut buf = handle.alloc(layout.message_len()).await?;
            layout.write_preamble(&mut buf);
            Ok(Buffer::new(buf, handle))
        }))
    }

    fn topic(&self, name: &str, backlog: usize, history: usize, may_hold: bool) -> PyResult<Topic> {
        let options = TopicOptions::new().backlog(backlog).history(history);
        let options = if may_hold { options } else { options.refuse_hold() };
        let topic = self.handle()?.topic(name, options).map_err(exception)?;
        Ok(Topic::new(self.0.clone(), topic))
    }

    fn revoke(&self, window: &Window) -> PyResult<Operation> {
        let (window, handle) = (window.window.clone(), self.handle()?);
        Ok(Operation::new(&self.0, async move { handle.revoke(&window).await }))
    }

    fn metrics(&self) -> PyResult<String> {
        Ok(self.handle()?.stats().snapshot().to_prometheus())
    }

    fn close(&self, py: Python<'_>) {
        if let Ok(running) = self.0.running() {
            py.detach(|| running.close());
        }
    }
}

//! Answering a peer's call.

use std::sync::Arc;

use pyo3::prelude::*;
use sidelane::handle;

use crate::errors::exception;
use crate::memory::{Body, Staged, copier};
use crate::waiting::{Engine, Operation};

#[pyclass(frozen, module = "sidelane._native")]
pub struct Call {
    call: Arc<handle::Call>,
    engine: Engine,
}

impl Call {
    pub fn new(engine: Engine, call: handle::Call) -> Self {
        Self { call: Arc::new(call), engine }
    }
}

#[pymethods]
impl Call {
    #[getter]
    fn method(&self) -> u32 {
        self.call.method()
    }

    #[getter]
    fn time_left(&self) -> Option<f64> {
        self.call.time_left().map(|left| left.as_secs_f64())
    }

    #[getter]
    fn expired(&self) -> bool {
        self.call.is_expired()
    }

    fn respond(&self, data: &Bound<'_, PyAny>) -> PyResult<Operation> {
        let (call, body) = (self.call.clone(), Body::of(data)?);
        let len = body.len();
        let respond = async move {
            match body.stage(|len| call.alloc(len)).await {
                Ok(Staged::Bytes(bytes)) => call.respond_with(len, copier(bytes)).await?,
                Ok(Staged::Pooled(buf)) => call.respond_buf(buf).await?,
                // As with bytes, a response that the caller has given up on counts as sent.
                Err(_) if call.time_left().is_some_and(|left| left.is_zero()) => {}
                Err(error) => return Err(error),
            }
            body.note_sent();
            Ok(())
        };
        Ok(Operation::new(&self.engine, respond).moving(len))
    }

    fn fail(&self, code: u32, text: &str) -> PyResult<()> {
        let running = self.engine.running().map_err(exception)?;
        self.call.fail(code, text);
        running.flush();
        Ok(())
    }
}

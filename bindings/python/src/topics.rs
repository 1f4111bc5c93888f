//! Publishing and subscribing.

use std::pin::pin;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Mutex};

use async_channel::{Receiver, Sender};
use futures_util::future::{Either, select};
use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;
use sidelane::handle::{self, Update};
use sidelane::polling::fork::ProcessBound;
use sidelane::{Error, Lag, Result, SubscribeOptions};

use crate::errors::exception;
use crate::lock;
use crate::memory::{Body, Message, Staged};
use crate::waiting::{Engine, Operation};

/// Something that ends when it is dropped, and that one thread may close while others wait on it.
struct Closable<T>(ProcessBound<Mutex<Option<Open<T>>>>);

struct Open<T> {
    share: Share<T>,
    /// Nothing is sent on it. Its drop ends the waits.
    _closer: Sender<()>,
}

struct Share<T> {
    value: Arc<T>,
    closed: Receiver<()>,
}

impl<T> Closable<T> {
    fn new(value: T) -> Self {
        let (_closer, closed) = async_channel::bounded(1);
        let share = Share { value: Arc::new(value), closed };
        Self(ProcessBound::new(Mutex::new(Some(Open { share, _closer }))))
    }

    /// It is `None` once closed.
    fn share(&self) -> PyResult<Option<Share<T>>> {
        let open = lock(self.0.get().ok_or(Error::Inherited).map_err(exception)?);
        Ok(open.as_ref().map(|Open { share, .. }| Share {
            value: share.value.clone(),
            closed: share.closed.clone(),
        }))
    }

    fn close(&self) {
        drop(self.0.get().map(|open| lock(open).take()));
    }
}

impl<T> Share<T> {
    async fn unless_closed<R>(&self, work: impl Future<Output = Result<R>>) -> Result<Option<R>> {
        match select(pin!(work), pin!(self.closed.recv())).await {
            Either::Left((result, _)) => result.map(Some),
            Either::Right(_) => Ok(None),
        }
    }
}

#[pyclass(frozen, module = "sidelane._native")]
pub struct Topic {
    topic: Closable<handle::Topic>,
    engine: Engine,
}

impl Topic {
    pub fn new(engine: Engine, topic: handle::Topic) -> Self {
        Self { topic: Closable::new(topic), engine }
    }
}

#[pymethods]
impl Topic {
    #[getter]
    fn subscribers(&self) -> PyResult<usize> {
        Ok(self.topic.share()?.map_or(0, |topic| topic.value.subscribers().len()))
    }

    fn publish(&self, data: &Bound<'_, PyAny>) -> PyResult<Operation> {
        let closed = || Error::Invalid("the topic is closed".to_owned());
        let topic = self.topic.share()?.ok_or_else(closed).map_err(exception)?;
        let handle = self.engine.running().map_err(exception)?.handle.clone();
        let body = Body::of(data)?;
        let len = body.len();
        let operation = Operation::new(&self.engine, async move {
            let publish = async {
                match body.stage(|len| handle.alloc(len)).await? {
                    Staged::Bytes(bytes) => topic.value.publish(bytes).await,
                    Staged::Pooled(buf) => topic.value.publish_buf(buf).await,
                }
            };
            let sequence = topic.unless_closed(publish).await?.ok_or_else(closed)?;
            body.note_sent();
            Ok(sequence)
        });
        Ok(operation.moving(len))
    }

    fn close(&self) {
        self.topic.close();
    }
}

#[pyclass(frozen, module = "sidelane._native")]
pub struct Subscription {
    subscription: Closable<handle::Subscription>,
    missed: Arc<AtomicU64>,
    engine: Engine,
}

impl Subscription {
    pub fn new(engine: Engine, subscription: handle::Subscription) -> Self {
        Self { subscription: Closable::new(subscription), missed: Arc::default(), engine }
    }
}

#[pymethods]
impl Subscription {
    #[getter]
    fn missed(&self) -> u64 {
        self.missed.load(Ordering::Relaxed)
    }

    fn recv(&self) -> PyResult<Operation> {
        let (subscription, missed) = (self.subscription.share()?, self.missed.clone());
        Ok(Operation::new(&self.engine, async move {
            let Some(subscription) = subscription else { return Ok(None) };
            while let Some(Some(update)) =
                subscription.unless_closed(subscription.value.recv()).await?
            {
                match update {
                    Update::Message { sequence, message, .. } => {
                        return Ok(Some(Message::published(message, sequence)));
                    }
                    Update::Missed(gap) => {
                        missed.fetch_add(gap.end - gap.start, Ordering::Relaxed);
                    }
                    _ => {}
                }
            }
            Ok(None)
        }))
    }

    fn close(&self) {
        self.subscription.close();
    }
}

/// Where a subscription begins, if not with the next message.
#[derive(FromPyObject)]
pub enum Start {
    Sequence(u64),
    Named(String),
}

impl Start {
    pub fn apply(self, options: SubscribeOptions) -> PyResult<SubscribeOptions> {
        match self {
            Self::Sequence(sequence) => Ok(options.start_at(sequence)),
            Self::Named(name) if name == "latest" => Ok(options.start_at_latest()),
            Self::Named(name) => Err(PyValueError::new_err(format!(
                "start must be None, 'latest' or a sequence number, not {name:?}"
            ))),
        }
    }
}

pub fn lag_named(name: &str) -> PyResult<Lag> {
    match name {
        "hold" => Ok(Lag::Hold),
        "skip" => Ok(Lag::Skip),
        "latest" => Ok(Lag::Latest),
        "disconnect" => Ok(Lag::Disconnect),
        _ => Err(PyValueError::new_err(format!(
            "lag must be 'hold', 'skip', 'latest' or 'disconnect', not {name:?}"
        ))),
    }
}

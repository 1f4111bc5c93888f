//! From a configuration and a handler to running workers.

mod context;
pub(crate) mod placement;
pub(crate) mod worker;

use std::sync::Arc;
use std::time::Duration;

pub use context::Context;
use sidelane_polling::Workers;
use worker::{Siblings, Worker};

use crate::control::Control;
use crate::stats::Stats;
use crate::{
    Backing, Clock, Config, Event, Idle, ListenOptions, Listener, Mailbox, Result, Stopper,
};

/// The application's part of a worker. It is built on the worker's own thread, so it need not be
/// `Send`. `M` is what other threads can [mail](Runtime::mailbox) to it.
///
/// No method should block, since the worker's connections wait meanwhile.
///
/// A worker's thread blocks signals such as `SIGTERM`, so that they reach the program's own threads.
/// A thread or a process that a handler starts inherits that mask.
#[allow(unused_variables)]
pub trait Handler<M = ()> {
    /// Runs once, before any worker takes a turn.
    ///
    /// # Errors
    ///
    /// An error stops all the workers, and is returned by [`Runtime::start`].
    fn start(&mut self, cx: &mut Context<'_>) -> Result<()> {
        Ok(())
    }

    /// Takes each event of the worker's endpoint.
    fn event(&mut self, cx: &mut Context<'_>, event: Event<'_>);

    /// Runs every turn, and returns how much work it did. The worker idles only when that is 0.
    ///
    /// Quick turns that keep sending over TCP share their calls to the socket. So call
    /// [`flush`](crate::Endpoint::flush) before a turn does long work, or waits for what it has sent.
    #[inline]
    fn turn(&mut self, cx: &mut Context<'_>) -> usize {
        0
    }

    /// Runs when a [timer](Context::set_timer) is due.
    fn timer(&mut self, cx: &mut Context<'_>, token: u64) {}

    /// Takes each item from the worker's mailbox.
    fn mail(&mut self, cx: &mut Context<'_>, mail: M) {}

    /// Runs once after the last turn. The endpoint then closes its connections gracefully.
    fn stop(&mut self, cx: &mut Context<'_>) {}
}

/// What a worker really got.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct WorkerReport {
    /// Its place among the runtime's workers.
    pub index: usize,
    /// Its name, which its thread has too.
    pub name: String,
    /// The core that it is pinned to.
    pub core: Option<usize>,
    /// What it does with no work.
    pub idle: Idle,
    /// Its pool's pages and NUMA node.
    pub pool: Backing,
    /// A line for each thing that was preferred and not obtained, or that will hurt its latency.
    pub warnings: Vec<String>,
}

/// Pinned workers, each with its own endpoint and handler. Dropping it stops and joins them.
///
/// ```
/// use sidelane::{Config, Context, Event, Handler, Runtime};
///
/// struct Echo;
///
/// impl Handler for Echo {
///     fn event(&mut self, cx: &mut Context<'_>, event: Event<'_>) {
///         match event {
///             Event::Request(request) => drop(cx.accept(request)),
///             Event::Message(message) if cx.send(message.conn(), &message).is_err() => {
///                 cx.abort(message.conn());
///             }
///             _ => {}
///         }
///     }
/// }
///
/// # let directory = tempfile::tempdir()?;
/// # let address = format!("shm://{}/echo", directory.path().display());
/// let runtime = Runtime::start(&"workers.count = 1".parse::<Config>()?, |_| Echo)?;
/// runtime.listen(&address)?;
/// runtime.shutdown()?;
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
#[derive(derive_more::Debug)]
#[debug("Runtime({reports:?})")]
pub struct Runtime<M = ()> {
    workers: Workers,
    reports: Vec<WorkerReport>,
    mailboxes: Vec<Mailbox<M>>,
    siblings: Arc<Siblings>,
}

impl<M: Send + 'static> Runtime<M> {
    /// Starts the configured workers, and returns when each has its pool and has run
    /// [`Handler::start`]. `build` is called on each worker's thread.
    ///
    /// # Errors
    ///
    /// When a core or a pool cannot be had, or a handler fails or panics in starting.
    pub fn start<H: Handler<M>>(
        config: &Config,
        build: impl Fn(&WorkerReport) -> H + Send + Sync + 'static,
    ) -> Result<Self> {
        Self::start_with_clock(config, Clock::system(), build)
    }

    /// As [`start`](Self::start), with the clock that handlers, their timers and their calls go by.
    ///
    /// # Errors
    ///
    /// As [`start`](Self::start).
    pub fn start_with_clock<H: Handler<M>>(
        config: &Config,
        clock: Clock,
        build: impl Fn(&WorkerReport) -> H + Send + Sync + 'static,
    ) -> Result<Self> {
        let placements = placement::place(config)?;
        let plans: Vec<_> = placements.iter().map(|placement| placement.plan.clone()).collect();
        let siblings = Siblings::new(&placements, clock, Control::shared()?);
        let theirs = siblings.clone();
        let (workers, started) = Workers::start(&plans, move |seat| {
            Worker::start(&placements[seat.index], seat, theirs.clone(), &build)
        })?;
        let (reports, mailboxes) = started.into_iter().unzip();
        Ok(Self { workers, reports, mailboxes, siblings })
    }
}

impl<M> Runtime<M> {
    /// What each worker got.
    pub fn workers(&self) -> &[WorkerReport] {
        &self.reports
    }

    /// The way to the worker with this index, for any thread.
    pub fn mailbox(&self, worker: usize) -> Option<Mailbox<M>> {
        self.mailboxes.get(worker).cloned()
    }

    /// Listens for all the workers, which get requests in turn.
    ///
    /// # Errors
    ///
    /// As [`Endpoint::listen`](crate::Endpoint::listen).
    pub fn listen(&self, address: impl AsRef<str>) -> Result<Listener> {
        self.listen_with(address, &ListenOptions::new())
    }

    /// As [`listen`](Self::listen), with options.
    ///
    /// # Errors
    ///
    /// As [`Endpoint::listen`](crate::Endpoint::listen).
    pub fn listen_with(
        &self,
        address: impl AsRef<str>,
        options: &ListenOptions,
    ) -> Result<Listener> {
        self.siblings.listen(address.as_ref(), options)
    }

    /// The means for any thread to read the workers' counters.
    pub fn stats(&self) -> Stats {
        self.siblings.stats()
    }

    /// A handle that stops the workers from any thread.
    pub fn stopper(&self) -> Stopper {
        self.workers.stopper()
    }

    /// Waits until the workers are stopped: by a handler, a [`Stopper`] or a panic.
    ///
    /// # Errors
    ///
    /// [`Error::Panicked`](crate::Error::Panicked).
    pub fn join(self) -> Result<()> {
        Ok(self.workers.join()?)
    }

    /// Stops the workers after their current turns, and joins them.
    ///
    /// # Errors
    ///
    /// As [`join`](Self::join).
    pub fn shutdown(self) -> Result<()> {
        self.stopper().stop();
        self.join()
    }

    /// [Drains](crate::Endpoint::drain) every worker's endpoint, then stops and joins the workers.
    /// Each handler gets [`Event::DrainBegun`], and goes on serving until no worker has a client left.
    ///
    /// # Errors
    ///
    /// As [`join`](Self::join).
    pub fn drain(self, within: Duration) -> Result<()> {
        self.siblings.drain(within, self.stopper());
        self.join()
    }
}

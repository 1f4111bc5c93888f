//! Testing a service's real handlers and tasks on one thread, with a clock that is moved by hand.
//!
//! A [`Simulation`] pins nothing and shares no name with any other, so tests can run in parallel
//! and use the addresses of production, `rdma://` ones too. Every connection is a real one over
//! shared memory. Nothing waits in real time, and the same calls give the same events in the same order.
//!
//! ```
//! use std::time::Duration;
//! use sidelane::testing::{Probe, Simulation};
//! use sidelane::{CallError, Cause, Config};
//!
//! let mut sim = Simulation::new()?;
//! let server = sim.start(&Config::default(), |_| Probe::default())?;
//! let client = sim.start(&Config::default(), |_| Probe::default())?;
//! sim.listen(server, "rdma://10.0.0.7:7471")?;
//! let conn = sim.connect(client, "rdma://10.0.0.7:7471")?;
//!
//! sim.stall(server);
//! sim.with(client, |_, cx| cx.call(conn, 1, b"ping", Duration::from_secs(60), 7))?;
//! sim.advance(Duration::from_secs(60));
//! let timed_out = Err(CallError::OutcomeUnknown(Cause::TimedOut));
//! assert_eq!(sim.handler(client).responses, [(7, timed_out)]);
//! # Ok::<(), sidelane::Error>(())
//! ```

mod note;
mod probe;
mod service;
mod tasks;

use std::marker::PhantomData;
use std::pin::pin;
use std::sync::Arc;
use std::task::{self, Poll, Waker};
use std::time::{Duration, Instant};

pub use note::Note;
pub use probe::Probe;
use service::{Fate, Service};
pub use tasks::{Spawner, Task};

use crate::base::timers::deadline_after;
use crate::control::{Control, Realm};
use crate::handle::Handle;
use crate::runtime::worker::Worker;
use crate::stats::Stats;
use crate::{
    Clock, Config, ConnId, Context, Error, Handler, ListenOptions, Listener, Result, WorkerReport,
};

/// Handlers that are still busy after this many turns each will never be quiet.
const MOST_STEPS: usize = 1_000_000;

/// Some services, and the time and the addresses that they share. Nothing happens between calls.
#[derive(derive_more::Debug)]
#[debug("Simulation({} services)", services.len())]
pub struct Simulation {
    services: Vec<Service>,
    clock: Clock,
    control: Arc<Control>,
    _sandbox: tempfile::TempDir,
}

/// Names a service of a [`Simulation`], and one of its workers: at first, worker 0.
#[derive(derive_more::Debug)]
#[debug("Node(service {service}, worker {worker})")]
pub struct Node<H, M = ()> {
    service: usize,
    worker: usize,
    handler: PhantomData<fn(H, M)>,
}

impl<H, M> Node<H, M> {
    /// The same service, with this worker chosen.
    #[must_use]
    pub fn worker(self, worker: usize) -> Self {
        Self { worker, ..self }
    }
}

impl Simulation {
    /// An empty one.
    ///
    /// # Errors
    ///
    /// If it cannot have a temporary directory, or a thread to set connections up on.
    pub fn new() -> Result<Self> {
        let sandbox = tempfile::tempdir().map_err(|cause| Error::os("make a directory", cause))?;
        let clock = Clock::manual();
        let control = Control::private(Realm::new(clock.clone(), Some(sandbox.path().to_owned())))?;
        Ok(Self { services: Vec::new(), clock, control, _sandbox: sandbox })
    }

    /// Starts a service as [`Runtime::start`](crate::Runtime::start) would, with as many workers as
    /// `config` has. What that says of cores, idling, hugepages and NUMA is left out.
    ///
    /// # Errors
    ///
    /// If a pool cannot be had, or a handler fails to start.
    pub fn start<H: Handler<M> + 'static, M: 'static>(
        &mut self,
        config: &Config,
        build: impl FnMut(&WorkerReport) -> H,
    ) -> Result<Node<H, M>> {
        self.services.push(Service::start(config, &self.clock, &self.control, build)?);
        Ok(Node { service: self.services.len() - 1, worker: 0, handler: PhantomData })
    }

    /// Starts a [`Handle`] that this simulation drives. Run its futures with a
    /// [`spawner`](Self::spawner) or [`block_on`](Self::block_on).
    ///
    /// # Errors
    ///
    /// If a pool cannot be had, or `config` has several workers.
    pub fn start_handle(&mut self, config: &Config) -> Result<(Node<Handle>, Handle)> {
        let (service, handle) = Service::start_handle(config, &self.clock, &self.control)?;
        self.services.push(service);
        Ok((Node { service: self.services.len() - 1, worker: 0, handler: PhantomData }, handle))
    }

    /// The means to run tasks as part of a service.
    pub fn spawner<H, M>(&self, node: Node<H, M>) -> Spawner {
        Spawner {
            executor: self.services[node.service].executor.clone(),
            clock: self.clock.clone(),
        }
    }

    /// Takes steps, and moves the time on from deadline to deadline, until `future` is ready.
    ///
    /// # Errors
    ///
    /// [`Error::TimedOut`] if that takes more than `timeout` of the simulation's time.
    pub fn block_on<T>(&mut self, timeout: Duration, future: impl Future<Output = T>) -> Result<T> {
        let (mut future, mut result) = (pin!(future), None);
        self.run_until(timeout, |_| {
            if let Poll::Ready(value) =
                future.as_mut().poll(&mut task::Context::from_waker(Waker::noop()))
            {
                result = Some(value);
            }
            result.is_some()
        });
        result.ok_or(Error::TimedOut)
    }

    /// Listens for all of a service's workers, as [`Runtime::listen`](crate::Runtime::listen) does.
    ///
    /// # Errors
    ///
    /// For a wrong address, or one that is in use in this simulation.
    pub fn listen<H, M>(&mut self, node: Node<H, M>, address: impl AsRef<str>) -> Result<Listener> {
        self.listen_with(node, address, &ListenOptions::new())
    }

    /// As [`listen`](Self::listen), with options. The simulation runs on while it
    /// [waits for the address](ListenOptions::wait_for_address), which a handler's or a handle's own
    /// listen does not wait for.
    ///
    /// # Errors
    ///
    /// As [`listen`](Self::listen).
    pub fn listen_with<H, M>(
        &mut self,
        node: Node<H, M>,
        address: impl AsRef<str>,
        options: &ListenOptions,
    ) -> Result<Listener> {
        let siblings = self.services[node.service].siblings.clone();
        let mut outcome = siblings.listen(address.as_ref(), options);
        if matches!(outcome, Err(Error::AddressInUse(_))) && !options.patience.is_zero() {
            self.run_until(options.patience, |_| {
                outcome = siblings.listen(address.as_ref(), options);
                !matches!(outcome, Err(Error::AddressInUse(_)))
            });
        }
        outcome
    }

    /// Connects from a worker, and [settles](Self::settle). Its handler gets the events.
    ///
    /// # Errors
    ///
    /// As [`Endpoint::connect`](crate::Endpoint::connect).
    pub fn connect<H: Handler<M> + 'static, M: 'static>(
        &mut self,
        node: Node<H, M>,
        address: impl AsRef<str>,
    ) -> Result<ConnId> {
        let conn = self.with(node, |_, cx| cx.connect(address))?;
        self.settle();
        Ok(conn)
    }

    /// Runs `action` with a worker's handler and context, as one of its own methods would be.
    ///
    /// # Panics
    ///
    /// If there is no such worker, or it was killed.
    pub fn with<H: Handler<M> + 'static, M: 'static, T>(
        &mut self,
        node: Node<H, M>,
        action: impl FnOnce(&mut H, &mut Context<'_>) -> T,
    ) -> T {
        let (handler, mut cx) = self.worker(node).parts();
        action(handler, &mut cx)
    }

    /// A worker's handler.
    ///
    /// # Panics
    ///
    /// As [`with`](Self::with).
    pub fn handler<H: Handler<M> + 'static, M: 'static>(&mut self, node: Node<H, M>) -> &mut H {
        self.worker(node).parts().0
    }

    /// A service's counters. Their times are real ones.
    pub fn stats<H, M>(&self, node: Node<H, M>) -> Stats {
        self.services[node.service].siblings.stats()
    }

    /// The time, which handlers, timers, calls and every timeout of the configuration go by.
    pub fn now(&self) -> Instant {
        self.clock.now()
    }

    /// Gives each running worker one turn, and says whether any had something to do.
    pub fn step(&mut self) -> bool {
        self.control.commands.settle();
        let now = self.now();
        self.services.iter_mut().fold(false, |was_busy, service| service.step(now) | was_busy)
    }

    /// Takes steps until nothing more happens unless the time moves on.
    ///
    /// # Panics
    ///
    /// After a million steps, as when two handlers answer each other for ever.
    pub fn settle(&mut self) {
        self.settle_or(&mut |_| false);
    }

    /// Says whether `is_done` has ended it early.
    fn settle_or(&mut self, is_done: &mut impl FnMut(&mut Self) -> bool) -> bool {
        let mut quiet_steps = 0;
        for _ in 0..MOST_STEPS {
            if is_done(self) {
                return true;
            } else if quiet_steps == 3 {
                return false;
            }
            // A quiet step may still have given the control thread something to do.
            quiet_steps = if self.step() { 0 } else { quiet_steps + 1 };
        }
        panic!("the handlers never run out of work; drive them with `step`");
    }

    /// Moves the time on, stopping to [settle](Self::settle) at the start and at every deadline.
    pub fn advance(&mut self, by: Duration) {
        self.run_until(by, |_| false);
    }

    /// As [`advance`](Self::advance), but only until `is_done`, which is asked before each step.
    /// Says whether that came about.
    pub fn run_until(
        &mut self,
        timeout: Duration,
        mut is_done: impl FnMut(&mut Self) -> bool,
    ) -> bool {
        let end = deadline_after(self.now(), timeout);
        while !self.settle_or(&mut is_done) {
            if self.now() >= end {
                return false;
            }
            let deadlines = self.services.iter_mut().filter_map(Service::next_deadline);
            let next = deadlines.chain(self.control.commands.settle()).fold(end, Instant::min);
            self.clock.advance(next.saturating_duration_since(self.now()));
        }
        true
    }

    /// Stops giving a service turns, as if its workers were stuck. Its peers can send until its
    /// rings are full.
    pub fn stall<H, M>(&mut self, node: Node<H, M>) {
        self.services[node.service].is_stalled = true;
    }

    /// The same for the [chosen worker](Node::worker) alone.
    pub fn stall_worker<H, M>(&mut self, node: Node<H, M>) {
        self.services[node.service].stalled_workers.insert(node.worker);
    }

    /// Has each connection that others now have to a service answer [`Error::Full`].
    pub fn fill<H, M>(&mut self, node: Node<H, M>) {
        self.jam(node.service, true);
    }

    /// Undoes [`stall`](Self::stall), [`stall_worker`](Self::stall_worker) and [`fill`](Self::fill).
    pub fn resume<H, M>(&mut self, node: Node<H, M>) {
        self.services[node.service].is_stalled = false;
        self.services[node.service].stalled_workers.clear();
        self.jam(node.service, false);
    }

    /// Ends a service with no warning, as if its process were killed. Its addresses are free again.
    pub fn kill<H, M>(&mut self, node: Node<H, M>) {
        self.services[node.service].kill();
    }

    /// Begins to [drain](crate::Runtime::drain) a service, which stops when that is over. With
    /// nothing to wait for, that is once the simulation has [settled](Self::settle).
    pub fn drain<H, M>(&mut self, node: Node<H, M>, within: Duration) {
        self.services[node.service].drain(within);
    }

    /// Whether a service has neither stopped nor been killed.
    pub fn is_running<H, M>(&self, node: Node<H, M>) -> bool {
        self.services[node.service].fate == Fate::Running
    }

    fn worker<H: 'static, M: 'static>(&mut self, node: Node<H, M>) -> &mut Worker<H, M> {
        self.services[node.service].worker(node.worker)
    }

    fn jam(&mut self, service: usize, is_jammed: bool) {
        for pool in self.services[service].pools.clone() {
            self.services.iter_mut().for_each(|service| service.jam(pool, is_jammed));
        }
    }
}

impl<H, M> Clone for Node<H, M> {
    fn clone(&self) -> Self {
        *self
    }
}

impl<H, M> Copy for Node<H, M> {}

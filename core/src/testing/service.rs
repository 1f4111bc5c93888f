//! A runtime's workers, or a handle's driver, with no threads.

use std::any::Any;
use std::collections::BTreeSet;
use std::rc::Rc;
use std::sync::Arc;
use std::time::{Duration, Instant};

use sidelane_polling::{Seat, Work};

use super::tasks::Executor;
use crate::control::Control;
use crate::handle::{Handle, SimulatedDriver};
use crate::memory::PoolId;
use crate::runtime::placement::{Placement, place};
use crate::runtime::worker::{Siblings, Worker, seat_endpoint};
use crate::{Clock, Config, Endpoint, Error, Handler, Idle, Policy, Result, Stopper, WorkerReport};

/// What polls one endpoint.
trait Driver: Any {
    fn turn(&mut self) -> usize;

    fn with_endpoint(&mut self, action: &mut dyn FnMut(&mut Endpoint));

    fn next_deadline(&mut self) -> Option<Instant>;

    /// Whether it has come to its end by itself.
    fn is_stopping(&self) -> bool {
        false
    }

    fn stop(&mut self) {}
}

impl<H: Handler<M> + 'static, M: 'static> Driver for Worker<H, M> {
    fn turn(&mut self) -> usize {
        Worker::next_deadline(self);
        Work::turn(self)
    }

    fn with_endpoint(&mut self, action: &mut dyn FnMut(&mut Endpoint)) {
        action(&mut self.endpoint);
    }

    fn next_deadline(&mut self) -> Option<Instant> {
        Worker::next_deadline(self)
    }

    fn stop(&mut self) {
        Work::stop(self);
    }
}

impl Driver for SimulatedDriver {
    fn turn(&mut self) -> usize {
        SimulatedDriver::turn(self)
    }

    fn with_endpoint(&mut self, action: &mut dyn FnMut(&mut Endpoint)) {
        SimulatedDriver::with_endpoint(self, action);
    }

    fn next_deadline(&mut self) -> Option<Instant> {
        SimulatedDriver::with_endpoint(self, |endpoint| endpoint.calls.next_deadline())?
    }

    fn is_stopping(&self) -> bool {
        SimulatedDriver::is_stopping(self)
    }
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Fate {
    Running,
    /// Its handlers can still be looked at, but get no more events.
    Stopped,
    Killed,
}

pub(super) struct Service {
    drivers: Vec<Box<dyn Driver>>,
    pub(super) executor: Rc<Executor>,
    pub(super) siblings: Arc<Siblings>,
    pub(super) pools: Vec<PoolId>,
    stopper: Stopper,
    pub(super) is_stalled: bool,
    pub(super) stalled_workers: BTreeSet<usize>,
    pub(super) fate: Fate,
}

fn running<'a>(
    drivers: &'a mut [Box<dyn Driver>],
    stalled: &BTreeSet<usize>,
) -> impl Iterator<Item = &'a mut Box<dyn Driver>> {
    let drivers = drivers.iter_mut().enumerate();
    drivers.filter_map(|(index, driver)| (!stalled.contains(&index)).then_some(driver))
}

impl Service {
    /// One with no drivers yet, and a place for each.
    fn plan(
        config: &Config,
        clock: &Clock,
        control: &Arc<Control>,
    ) -> Result<(Self, Vec<(Placement, Seat)>)> {
        let mut placements = place(&config.to_builder().pinning(Policy::Off).build()?)?;
        for placement in &mut placements {
            let settings = Arc::make_mut(&mut placement.settings);
            (settings.hugepages, settings.numa, settings.idle) =
                (Policy::Off, Policy::Off, Idle::Sleep);
        }
        let seats = Seat::unpinned(placements.len())?;
        let service = Self {
            drivers: Vec::new(),
            executor: Rc::default(),
            siblings: Siblings::new(&placements, clock.clone(), control.clone()),
            pools: Vec::new(),
            stopper: seats[0].stopper.clone(),
            is_stalled: false,
            stalled_workers: BTreeSet::new(),
            fate: Fate::Running,
        };
        Ok((service, placements.into_iter().zip(seats).collect()))
    }

    pub(super) fn start<H: Handler<M> + 'static, M: 'static>(
        config: &Config,
        clock: &Clock,
        control: &Arc<Control>,
        mut build: impl FnMut(&WorkerReport) -> H,
    ) -> Result<Self> {
        let (mut service, places) = Self::plan(config, clock, control)?;
        for (placement, seat) in places {
            let (worker, _) =
                Worker::start(&placement, seat, service.siblings.clone(), &mut build)?;
            service.pools.push(PoolId::of(&worker.endpoint.shared().local.pool.file())?);
            service.drivers.push(Box::new(worker));
        }
        Ok(service)
    }

    pub(super) fn start_handle(
        config: &Config,
        clock: &Clock,
        control: &Arc<Control>,
    ) -> Result<(Self, Handle)> {
        let (mut service, places) = Self::plan(config, clock, control)?;
        let [(placement, seat)] = &places[..] else {
            return Err(Error::Invalid(format!("workers: a handle has one, not {}", places.len())));
        };
        let (mut endpoint, _) = seat_endpoint(placement, seat, control, clock.clone())?;
        service.siblings.seat(0, &mut endpoint);
        service.pools.push(PoolId::of(&endpoint.shared().local.pool.file())?);
        let (driver, handle) = SimulatedDriver::new(endpoint);
        service.drivers.push(Box::new(driver));
        Ok((service, handle))
    }

    pub(super) fn worker<H: 'static, M: 'static>(&mut self, index: usize) -> &mut Worker<H, M> {
        assert!(self.fate != Fate::Killed, "the service was killed");
        let worker: &mut dyn Any =
            &mut **self.drivers.get_mut(index).expect("it has no such worker");
        worker.downcast_mut().expect("the node is of another simulation")
    }

    /// Says whether it had anything to do.
    pub(super) fn step(&mut self, now: Instant) -> bool {
        if self.is_stalled {
            return false;
        }
        let mut was_busy = self.executor.run(now);
        for driver in running(&mut self.drivers, &self.stalled_workers) {
            driver.with_endpoint(&mut |endpoint| {
                _ = endpoint.calls.keep_deadlines(&mut endpoint.connections)
            });
            match self.fate {
                Fate::Running => was_busy |= driver.turn() > 0,
                _ => driver.with_endpoint(&mut |endpoint| was_busy |= endpoint.poll(|_, _| {}) > 0),
            }
            // Only an endpoint that may sleep is sure to have nothing left.
            driver.with_endpoint(&mut |endpoint| was_busy |= !endpoint.prepare_sleep());
        }
        let is_stopping =
            self.stopper.is_stopping() || self.drivers.iter().any(|driver| driver.is_stopping());
        if self.fate == Fate::Running && is_stopping {
            (self.fate, was_busy) = (Fate::Stopped, true);
            for driver in &mut self.drivers {
                driver.stop();
                driver.with_endpoint(&mut |endpoint| endpoint.connections.close_all());
            }
        }
        was_busy
    }

    pub(super) fn next_deadline(&mut self) -> Option<Instant> {
        let drivers = running(&mut self.drivers, &self.stalled_workers)
            .filter(|_| self.fate == Fate::Running);
        let deadlines = drivers
            .filter_map(|driver| driver.next_deadline())
            .chain(self.executor.next_deadline());
        deadlines.min().filter(|_| !self.is_stalled)
    }

    pub(super) fn drain(&self, within: Duration) {
        self.siblings.drain(within, self.stopper.clone());
    }

    pub(super) fn jam(&mut self, pool: PoolId, is_jammed: bool) {
        for driver in &mut self.drivers {
            driver.with_endpoint(&mut |endpoint| endpoint.connections.jam(pool, is_jammed));
        }
    }

    pub(super) fn kill(&mut self) {
        self.fate = Fate::Killed;
        // The endpoints go first, so that no task's drop has anything sent.
        self.drivers.clear();
        self.executor.clear();
    }
}

impl Drop for Service {
    fn drop(&mut self) {
        self.kill();
    }
}

//! Starting, running and joining a set of pinned threads.

use std::any::Any;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, mpsc};
use std::thread::{self, JoinHandle};
use std::time::Duration;

use crate::fork::ProcessBound;
use crate::pin_watch::WatchedThread;
use crate::{Doorbell, Error, Idle, Idler, Pin, PinWatch};

/// How much it matters that a worker is pinned.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Pinning {
    /// Fail if it cannot be.
    Require,
    /// Run unpinned if it cannot be, and report that.
    Prefer,
}

/// Where and how one worker runs.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct WorkerPlan {
    /// The thread's name.
    pub name: String,
    /// The core to pin it to, if any.
    pub core: Option<(usize, Pinning)>,
    /// What it does with no work.
    pub idle: Idle,
    /// How long [`Idle::Adaptive`] spins.
    pub spin_for: Duration,
}

impl WorkerPlan {
    /// An unpinned, spinning worker.
    pub fn new(name: impl Into<String>) -> Self {
        Self { name: name.into(), core: None, idle: Idle::Spin, spin_for: Duration::ZERO }
    }
}

/// What a worker is given on its own thread, once it is pinned.
#[derive(Debug)]
#[non_exhaustive]
pub struct Seat {
    /// Its place among the plans.
    pub index: usize,
    /// The core that it really is pinned to.
    pub core: Option<usize>,
    /// If its plan has a core: the means to keep it there, or why it is not there.
    #[doc(hidden)]
    pub pin: Option<Result<PinWatch, String>>,
    /// Rung when it has to stop. Its sleep must end then.
    pub doorbell: Arc<Doorbell>,
    /// Stops all the workers.
    pub stopper: Stopper,
}

impl Seat {
    /// Seats for workers that the caller runs itself, with no threads and no pinning.
    ///
    /// # Errors
    ///
    /// When descriptors have run out.
    pub fn unpinned(workers: usize) -> Result<Vec<Self>, Error> {
        let stopper = Stopper::new(workers)?;
        Ok((0..workers).map(|index| stopper.seat(index, None)).collect())
    }
}

/// What a worker does.
pub trait Work {
    /// Does a bounded amount of work, and says how much.
    fn turn(&mut self) -> usize;

    /// Blocks until there may be work, or the seat's doorbell rings.
    fn sleep(&mut self);

    /// Runs once after the last turn, unless the worker panicked.
    fn stop(&mut self) {}
}

/// Asks a set of workers to stop, from any thread.
#[derive(Clone, Debug)]
pub struct Stopper(Arc<Stop>);

#[derive(Debug)]
#[repr(align(128))] // Every worker reads it every turn.
struct Stop {
    requested: AtomicBool,
    doorbells: Vec<Arc<Doorbell>>,
}

impl Stopper {
    fn new(workers: usize) -> Result<Self, Error> {
        let doorbells = (0..workers).map(|_| Doorbell::new()).collect::<Result<_, _>>();
        let doorbells = doorbells.map_err(Error::Os)?;
        Ok(Self(Arc::new(Stop { requested: AtomicBool::new(false), doorbells })))
    }

    fn seat(&self, index: usize, pin: Option<Result<PinWatch, String>>) -> Seat {
        let core = pin.iter().flatten().map(PinWatch::core).next();
        Seat { index, core, pin, doorbell: self.0.doorbells[index].clone(), stopper: self.clone() }
    }

    /// Makes each worker stop after its current turn.
    pub fn stop(&self) {
        self.0.requested.store(true, Ordering::Release);
        self.0.doorbells.iter().for_each(|doorbell| doorbell.ring());
    }

    /// Whether the workers were asked to stop, or one of them has ended.
    #[inline]
    pub fn is_stopping(&self) -> bool {
        self.0.requested.load(Ordering::Acquire)
    }
}

/// However one worker ends, the others follow, so that the owner's join returns.
struct StopOnExit(Stopper);

impl Drop for StopOnExit {
    fn drop(&mut self) {
        self.0.stop();
    }
}

/// Running workers. Dropping this stops and joins them.
#[derive(Debug)]
pub struct Workers {
    threads: ProcessBound<Vec<(String, JoinHandle<()>)>>,
    stopper: Stopper,
}

impl Workers {
    /// Starts a thread for each plan and calls `build` on it, after pinning. Returns when all are
    /// built, with the value that each gave for its owner. None takes a turn before then.
    ///
    /// The threads block every signal that is not raised by their own instructions.
    ///
    /// # Errors
    ///
    /// The first failure to pin or build, or a panic in `build`. No worker is left running.
    pub fn start<W, T, E>(
        plans: &[WorkerPlan],
        build: impl Fn(Seat) -> Result<(W, T), E> + Send + Sync + 'static,
    ) -> Result<(Self, Vec<T>), E>
    where
        W: Work,
        T: Send + 'static,
        E: From<Error> + Send + 'static,
    {
        let mut workers =
            Self { threads: ProcessBound::default(), stopper: Stopper::new(plans.len())? };
        let build = Arc::new(build);
        let mut answers = Vec::new();
        // Declared after `workers`, so that it opens before an early return joins them.
        let mut gates = Vec::new();
        for (index, plan) in plans.iter().enumerate() {
            let core = plan.core.map(|(core, _)| core);
            let crowded = plans.iter().filter(|other| other.core.map(|(core, _)| core) == core);
            let shares_core = core.is_some() && crowded.count() > 1;
            let (answer, answered) = mpsc::sync_channel(1);
            let (gate, all_built) = mpsc::sync_channel::<()>(0);
            gates.push(gate);
            let (name, plan) = (plan.name.clone(), plan.clone());
            let (build, stopper) = (build.clone(), workers.stopper.clone());
            let thread = crate::spawn(&name, move || {
                let _exit = StopOnExit(stopper.clone());
                let seated = take_seat(index, &plan, &stopper).map_err(E::from);
                match seated.and_then(|(seat, pin)| Ok((build(seat)?, pin))) {
                    Ok(((work, value), _pin)) => {
                        let _ = answer.send(Ok(value));
                        let _ = all_built.recv();
                        run(work, &plan, shares_core, &stopper);
                    }
                    Err(error) => drop(answer.send(Err(error))),
                }
            });
            workers.threads()?.push((name, thread.map_err(Error::Os)?));
            answers.push(answered);
        }
        let answers = answers.iter().map(mpsc::Receiver::recv).collect::<Result<Vec<_>, _>>();
        drop(gates);
        match answers {
            Ok(built) => Ok((workers, built.into_iter().collect::<Result<_, E>>()?)),
            Err(_) => Err(workers.join().expect_err("only a panic leaves no answer").into()),
        }
    }

    /// A handle that stops the workers.
    pub fn stopper(&self) -> Stopper {
        self.stopper.clone()
    }

    /// Waits for every worker to end.
    ///
    /// # Errors
    ///
    /// [`Error::Panicked`] for the first that panicked, and [`Error::Inherited`] in a forked child.
    pub fn join(mut self) -> Result<(), Error> {
        self.join_all()
    }

    fn threads(&mut self) -> Result<&mut Vec<(String, JoinHandle<()>)>, Error> {
        self.threads.get_mut().ok_or(Error::Inherited)
    }

    fn join_all(&mut self) -> Result<(), Error> {
        let mut outcome = Ok(());
        for (worker, thread) in self.threads()?.drain(..) {
            if let Err(panic) = thread.join() {
                outcome = outcome.and(Err(Error::Panicked { worker, message: describe(&*panic) }));
            }
        }
        outcome
    }
}

impl Drop for Workers {
    fn drop(&mut self) {
        self.stopper.stop();
        // An owner who wants to hear of a panic calls `join`.
        let _ = self.join_all();
    }
}

fn take_seat(
    index: usize,
    plan: &WorkerPlan,
    stopper: &Stopper,
) -> Result<(Seat, Option<(Pin, WatchedThread)>), Error> {
    let Some((core, pinning)) = plan.core else { return Ok((stopper.seat(index, None), None)) };
    match Pin::current_thread(core) {
        Ok(pin) => {
            let watched = WatchedThread::current(core);
            Ok((stopper.seat(index, Some(Ok(watched.0.clone()))), Some((pin, watched))))
        }
        Err(error) if pinning == Pinning::Require => Err(error),
        Err(error) => Ok((stopper.seat(index, Some(Err(error.to_string()))), None)),
    }
}

/// Inlined, so that the work lies in the loop's own frame and needs no register to point to it.
#[inline(always)]
fn run(mut work: impl Work, plan: &WorkerPlan, shares_core: bool, stopper: &Stopper) {
    // The flag is found once, which spares each turn a load.
    let (mut idler, stop_requested) = (Idler::new(plan.idle, plan.spin_for), &stopper.0.requested);
    loop {
        let done = work.turn();
        // Looked at after the turn, which may have answered the stopper's ring.
        if stop_requested.load(Ordering::Acquire) {
            return work.stop();
        }
        if idler.should_sleep(done) {
            work.sleep();
        } else if shares_core && done == 0 {
            thread::yield_now();
        }
    }
}

fn describe(panic: &(dyn Any + Send)) -> String {
    let text = panic.downcast_ref::<&str>().copied();
    let text = text.or_else(|| panic.downcast_ref::<String>().map(String::as_str));
    text.unwrap_or("a value that is not text").to_owned()
}

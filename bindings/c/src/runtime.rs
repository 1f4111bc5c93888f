//! Starting and stopping pinned workers.

use std::ffi::{c_int, c_void};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use sidelane::polling::Undelivered;
use sidelane::{Mailbox, Stopper};

use crate::arguments::{Growable, Out, Text, duration, required};
use crate::config::Config;
use crate::connecting::Listener;
use crate::failure::{Failed, Result, guard};
use crate::status::{ERR_CLOSED, ERR_FULL};
use crate::worker::{Callbacks, Handler, IS_WORKER, Parcel, Plan};

type Workers = sidelane::Runtime<Parcel>;

/// All but `workers` can be used while another thread joins them.
pub struct Runtime {
    workers: Mutex<Option<Workers>>,
    mailboxes: Vec<Mailbox<Parcel>>,
    stopper: Stopper,
    pub stats: sidelane::stats::Stats,
}

impl Runtime {
    fn start(config: &sidelane::Config, plan: Plan) -> Result<Self> {
        let refusal = plan.refusal.clone();
        let started =
            Workers::start(config, move |report| Callbacks::new(plan.clone(), report.clone()));
        let workers = started.map_err(|error| match refusal.get() {
            Some((status, message)) => Failed::new(*status, message),
            None => error.into(),
        })?;
        Ok(Self {
            mailboxes: (0..).map_while(|worker| workers.mailbox(worker)).collect(),
            stopper: workers.stopper(),
            stats: workers.stats(),
            workers: Mutex::new(Some(workers)),
        })
    }

    fn workers(&self) -> MutexGuard<'_, Option<Workers>> {
        self.workers.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn take_workers(&self) -> Result<Workers> {
        check_may_block()?;
        self.workers().take().ok_or_else(joined)
    }
}

fn joined() -> Failed {
    Failed::fixed(ERR_CLOSED, c"the runtime has been joined or drained, or is being so")
}

/// A worker that waited for its own runtime would wait for ever.
fn check_may_block() -> Result {
    match IS_WORKER.get() {
        true => {
            Err(Failed::invalid("a worker cannot wait for a runtime; use sidelane_runtime_stop"))
        }
        false => Ok(()),
    }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn sidelane_runtime_start(
    config: Option<&Config>,
    handler: *const Handler,
    handler_size: usize,
    user: *mut c_void,
    runtime: Out<Box<Runtime>>,
) -> c_int {
    guard(|| {
        // SAFETY: it comes with its size.
        let handler = unsafe { Growable::read(handler, handler_size, "handler") }?;
        let on_event = required(handler.event, "handler->event")?;
        let plan = Plan { handler, on_event, user: Parcel(user), refusal: Arc::default() };
        runtime.fill("runtime", || Runtime::start(&Config::build(config)?, plan).map(Box::new))
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn sidelane_runtime_free(runtime: *mut Runtime) -> c_int {
    guard(|| {
        // SAFETY: it is null or valid.
        let Some(found) = (unsafe { runtime.as_ref() }) else { return Ok(()) };
        check_may_block()?;
        // The workers may use the runtime until they have ended, so they go first, and unlocked.
        let workers = found.workers().take();
        drop(workers);
        // SAFETY: it is from `sidelane_runtime_start`, and nothing is using it.
        drop(unsafe { Box::from_raw(runtime) });
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn sidelane_runtime_listen(
    runtime: Option<&Runtime>,
    address: Text,
    listener: Out<Box<Listener>>,
) -> c_int {
    guard(|| {
        let workers = required(runtime, "runtime")?.workers();
        let opened = workers.as_ref().ok_or_else(joined)?.listen(address.get("address")?)?;
        Listener::offer(opened, listener)
    })
}

#[unsafe(no_mangle)]
extern "C" fn sidelane_runtime_mail(
    runtime: Option<&Runtime>,
    worker: usize,
    mail: *mut c_void,
) -> c_int {
    guard(|| {
        let mailboxes = &required(runtime, "runtime")?.mailboxes;
        let mailbox =
            mailboxes.get(worker).ok_or_else(|| no_such_worker(worker, mailboxes.len()))?;
        mailbox.send(Parcel(mail)).map_err(|undelivered| match undelivered {
            Undelivered::Full(_) => {
                Failed::fixed(ERR_FULL, c"the mailbox is full; try again, or raise workers.mailbox")
            }
            Undelivered::Stopped(_) => Failed::fixed(ERR_CLOSED, c"the worker has stopped"),
        })
    })
}

pub fn no_such_worker(worker: usize, count: usize) -> Failed {
    Failed::invalid(format_args!("there is no worker {worker}; choose below {count}"))
}

#[unsafe(no_mangle)]
extern "C" fn sidelane_runtime_stop(runtime: Option<&Runtime>) -> c_int {
    guard(|| required(runtime, "runtime").map(|runtime| runtime.stopper.stop()))
}

#[unsafe(no_mangle)]
extern "C" fn sidelane_runtime_join(runtime: Option<&Runtime>) -> c_int {
    guard(|| Ok(required(runtime, "runtime")?.take_workers()?.join()?))
}

#[unsafe(no_mangle)]
extern "C" fn sidelane_runtime_drain(runtime: Option<&Runtime>, within_ns: i64) -> c_int {
    guard(|| {
        let within = duration(within_ns, "within_ns")?;
        Ok(required(runtime, "runtime")?.take_workers()?.drain(within)?)
    })
}

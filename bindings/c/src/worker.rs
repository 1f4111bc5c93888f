//! A worker that runs the caller's callbacks, and what those can ask of it.

use std::cell::Cell;
use std::ffi::{c_char, c_int, c_void};
use std::os::fd::BorrowedFd;
use std::rc::Rc;
use std::sync::{Arc, OnceLock};

use sidelane::{Context, Error, TimerId, WorkerReport};

use crate::arguments::{Growable, Out, c_string, duration};
use crate::delivery::{EventFn, Recipient};
use crate::endpoint::{Endpoint, on_worker};
use crate::event::{EVENT_MAIL, EVENT_TIMER, Event};
use crate::failure::{self, Failed, Result};
use crate::ids::Id;
use crate::status::OK;

pub type StartFn =
    extern "C" fn(endpoint: &Endpoint, worker: &Worker, user: &mut *mut c_void) -> c_int;
pub type TurnFn = extern "C" fn(endpoint: &Endpoint, user: *mut c_void) -> usize;
pub type StopFn = extern "C" fn(endpoint: &Endpoint, user: *mut c_void);

#[repr(C)]
#[derive(Clone, Copy)]
pub struct Handler {
    start: Option<StartFn>,
    pub event: Option<EventFn>,
    turn: Option<TurnFn>,
    stop: Option<StopFn>,
}

// SAFETY: each field is eight bytes, and may be zero.
unsafe impl Growable for Handler {
    const FIRST_SIZE: usize = 32;
}

#[repr(C)]
pub struct Worker {
    index: usize,
    count: usize,
    name: *const c_char,
    core: i64,
    warnings: *const c_char,
}

/// A pointer of the caller's, on its way to a worker.
#[derive(Clone, Copy)]
pub struct Parcel(pub *mut c_void);

// SAFETY: only the caller's own code follows it.
unsafe impl Send for Parcel {}
// SAFETY: as above.
unsafe impl Sync for Parcel {}

/// What all of a runtime's workers begin with.
#[derive(Clone)]
pub struct Plan {
    pub handler: Handler,
    pub on_event: EventFn,
    pub user: Parcel,
    /// The status and the message of the first `start` that failed.
    pub refusal: Arc<OnceLock<(c_int, String)>>,
}

thread_local! {
    pub static IS_WORKER: Cell<bool> = const { Cell::new(false) };
}

pub struct Callbacks {
    plan: Plan,
    report: WorkerReport,
    /// From `start` on. C may hold on to its address, so it is neither inline nor a unique `Box`.
    endpoint: Option<Rc<Endpoint>>,
}

impl Callbacks {
    pub fn new(plan: Plan, report: WorkerReport) -> Self {
        Self { plan, report, endpoint: None }
    }

    #[inline(always)]
    fn recipient(&self) -> Recipient<'_> {
        let endpoint = self.endpoint.as_ref().expect("it has started");
        Recipient { endpoint, on_event: self.plan.on_event, user: self.plan.user.0 }
    }
}

impl sidelane::Handler<Parcel> for Callbacks {
    fn start(&mut self, cx: &mut Context<'_>) -> sidelane::Result<()> {
        IS_WORKER.set(true);
        let endpoint = self.endpoint.insert(Endpoint::for_worker(cx).into());
        let Some(start) = self.plan.handler.start else { return Ok(()) };
        let report = &self.report;
        let (name, warnings) = (c_string(&report.name), c_string(report.warnings.join("\n")));
        let worker = Worker {
            index: report.index,
            count: cx.worker_count(),
            name: name.as_ptr(),
            core: report.core.map_or(-1, |core| core as i64),
            warnings: warnings.as_ptr(),
        };
        let status = endpoint.lend(cx, || start(endpoint, &worker, &mut self.plan.user.0));
        if status == OK {
            return Ok(());
        }
        let mut message = format!("the start of worker {} returned {status}", report.name);
        let cause = failure::last();
        if !cause.is_empty() {
            message += &format!(": {cause}");
        }
        self.plan.refusal.get_or_init(|| (status, message.clone()));
        Err(Error::Invalid(message))
    }

    #[inline(always)]
    fn event(&mut self, cx: &mut Context<'_>, event: sidelane::Event<'_>) {
        // Taken apart first. Were it whole where a panic could drop it, each message would be copied.
        match event {
            sidelane::Event::Message(message) => self.recipient().deliver_message(cx, message),
            other => self.recipient().deliver_other(cx, other),
        }
    }

    #[inline(always)]
    fn turn(&mut self, cx: &mut Context<'_>) -> usize {
        let Some(turn) = self.plan.handler.turn else { return 0 };
        let Recipient { endpoint, user, .. } = self.recipient();
        // The worker adds it to its own count.
        endpoint.lend(cx, || turn(endpoint, user)).min(u32::MAX as usize)
    }

    fn timer(&mut self, cx: &mut Context<'_>, token: u64) {
        self.recipient().show(cx, &Event { token, ..Event::new(EVENT_TIMER) });
    }

    fn mail(&mut self, cx: &mut Context<'_>, Parcel(mail): Parcel) {
        self.recipient().show(cx, &Event { mail, ..Event::new(EVENT_MAIL) });
    }

    fn stop(&mut self, cx: &mut Context<'_>) {
        let Recipient { endpoint, user, .. } = self.recipient();
        if let Some(stop) = self.plan.handler.stop {
            endpoint.lend(cx, || stop(endpoint, user));
        }
    }
}

#[unsafe(no_mangle)]
extern "C" fn sidelane_worker_set_timer(
    endpoint: Option<&Endpoint>,
    delay_ns: i64,
    token: u64,
    timer: Out<Id<TimerId>>,
) -> c_int {
    on_worker(endpoint, |endpoint, cx| {
        let id = Id::from(cx.set_timer(duration(delay_ns, "delay_ns")?, token));
        timer.offer(id.mixed_with(endpoint.serial))
    })
}

#[unsafe(no_mangle)]
extern "C" fn sidelane_worker_cancel_timer(
    endpoint: Option<&Endpoint>,
    timer: Id<TimerId>,
) -> c_int {
    on_worker(endpoint, |endpoint, cx| {
        let timer = timer.mixed_with(endpoint.serial).get()?;
        cx.cancel_timer(timer).then_some(()).ok_or_else(|| Failed::stale("timer"))
    })
}

fn descriptor(fd: &c_int) -> Result<BorrowedFd<'_>> {
    if *fd < 0 {
        return Err(Failed::invalid(format_args!("{fd} is not a descriptor")));
    }
    // SAFETY: it is the caller's for this call, and is only named to epoll.
    Ok(unsafe { BorrowedFd::borrow_raw(*fd) })
}

#[unsafe(no_mangle)]
extern "C" fn sidelane_worker_watch(endpoint: Option<&Endpoint>, fd: c_int) -> c_int {
    on_worker(endpoint, |_, cx| Ok(cx.watch(descriptor(&fd)?)?))
}

#[unsafe(no_mangle)]
extern "C" fn sidelane_worker_unwatch(endpoint: Option<&Endpoint>, fd: c_int) -> c_int {
    on_worker(endpoint, |_, cx| descriptor(&fd).map(|fd| cx.unwatch(fd)))
}

#[unsafe(no_mangle)]
extern "C" fn sidelane_worker_hand_off(
    endpoint: Option<&Endpoint>,
    request: u64,
    worker: usize,
) -> c_int {
    on_worker(endpoint, |endpoint, cx| Ok(cx.hand_off(endpoint.take_request(request)?, worker)?))
}

#[unsafe(no_mangle)]
extern "C" fn sidelane_worker_stop_all(endpoint: Option<&Endpoint>) -> c_int {
    on_worker(endpoint, |_, cx| {
        cx.stop();
        Ok(())
    })
}

//! An endpoint as C holds it, which its callbacks use while a poll has it borrowed.
//!
//! Invariant: `core` is the one way to the Rust endpoint that may be used now, and in a worker's
//! callback it is a reborrow from `context`. Whoever borrows through either calls into C only inside
//! [`Endpoint::lend`], which puts reborrows in their place.

use std::cell::{Cell, RefCell, UnsafeCell};
use std::collections::HashSet;
use std::ffi::{c_int, c_void};
use std::ptr::NonNull;
use std::sync::Arc;
use std::task::Waker;

use sidelane::{ConnId, Context, Error, PerConnection, SubscriptionId, TopicId, Window};

use crate::arguments::required;
use crate::buffer::Handles;
use crate::delivery::Keepable;
use crate::event::{EVENT_MESSAGE, Event};
use crate::failure::{Failed, Result, guard};
use crate::ids::{conn_id, next_serial};
use crate::requests::Requests;

pub type Core = sidelane::Endpoint;

type KeepablePlace = NonNull<Option<Keepable<'static>>>;

pub struct Endpoint {
    /// `None` between a worker's callbacks.
    core: Cell<Option<NonNull<Core>>>,
    /// Set in a worker's callbacks.
    context: Cell<Option<NonNull<Context<'static>>>>,
    /// The box of an endpoint that is the caller's own, and no worker's.
    owned: Option<NonNull<Core>>,
    /// Whether it is the caller's own, and no poll has it borrowed.
    is_between_polls: Cell<bool>,
    /// The event that is being delivered, and its data until that is kept.
    pub keepable: Cell<Option<(*const Event, KeepablePlace)>>,
    /// Used again for each message, whose event then takes five stores to fill in.
    pub message_event: UnsafeCell<Event>,
    /// The only field that other threads read.
    pub waker: Waker,
    pub serial: u64,
    pub handles: Arc<Handles>,
    pub records: RefCell<Records>,
}

/// What is open. The Rust API passes over some stale ids in silence, and C is told of them.
#[derive(Default)]
pub struct Records {
    /// With the caller's pointer for each.
    pub connections: PerConnection<*mut c_void>,
    pub requests: Requests,
    pub topics: HashSet<TopicId>,
    pub subscriptions: HashSet<SubscriptionId>,
    /// With their tokens.
    pub revocations: Vec<(Window, u64)>,
}

/// What a callback can be given the use of.
pub trait Lender {
    fn core(&mut self) -> &mut Core;
    /// Gives `endpoint` reborrows of this.
    fn begin_loan(&mut self, endpoint: &Endpoint);
    fn end_loan(endpoint: &Endpoint);
}

impl Lender for Core {
    #[inline(always)]
    fn core(&mut self) -> &mut Core {
        self
    }

    #[inline(always)]
    fn begin_loan(&mut self, endpoint: &Endpoint) {
        endpoint.core.set(Some(self.into()));
    }

    /// C does not run before the next loan, or the end of [`Endpoint::polling`].
    #[inline(always)]
    fn end_loan(_: &Endpoint) {}
}

impl Lender for Context<'_> {
    #[inline(always)]
    fn core(&mut self) -> &mut Core {
        self
    }

    #[inline(always)]
    fn begin_loan(&mut self, endpoint: &Endpoint) {
        let mut context = NonNull::from(self);
        endpoint.context.set(Some(context.cast()));
        // SAFETY: it is `self`, which is borrowed for the loan.
        endpoint.core.set(Some(unsafe { context.as_mut() }.core().into()));
    }

    #[inline(always)]
    fn end_loan(endpoint: &Endpoint) {
        endpoint.core.set(None);
        endpoint.context.set(None);
    }
}

impl Endpoint {
    pub fn owning(core: Core) -> Self {
        let mut endpoint = Self::for_worker(&core);
        endpoint.owned = Some(Box::leak(Box::new(core)).into());
        endpoint.end_poll();
        endpoint
    }

    pub fn for_worker(core: &Core) -> Self {
        Self {
            core: Cell::new(None),
            context: Cell::new(None),
            owned: None,
            is_between_polls: Cell::new(false),
            keepable: Cell::new(None),
            message_event: UnsafeCell::new(Event::new(EVENT_MESSAGE)),
            waker: core.waker(),
            serial: next_serial(),
            handles: Arc::default(),
            records: RefCell::default(),
        }
    }

    /// Runs a callback. It cannot unwind, since its type is `extern "C"`.
    #[inline(always)]
    pub fn lend<L: Lender, T>(&self, lender: &mut L, callback: impl FnOnce() -> T) -> T {
        lender.begin_loan(self);
        let result = callback();
        L::end_loan(self);
        result
    }

    /// Runs a poll, which alone may lend the caller's own endpoint.
    #[inline(always)]
    pub fn polling<T>(&self, poll: impl FnOnce(&mut Core) -> Result<T>) -> Result<T> {
        struct Ending<'a>(&'a Endpoint);
        impl Drop for Ending<'_> {
            #[inline(always)]
            fn drop(&mut self) {
                self.0.end_poll();
            }
        }
        self.check_between_polls()?;
        self.is_between_polls.set(false);
        let _even_after_a_panic = Ending(self);
        self.with_core(poll)
    }

    #[inline(always)]
    fn end_poll(&self) {
        self.core.set(self.owned);
        self.is_between_polls.set(true);
    }

    /// Refuses what a callback must not do to its own endpoint.
    #[inline(always)]
    pub fn check_between_polls(&self) -> Result {
        match self.owned {
            _ if self.is_between_polls.get() => Ok(()),
            Some(_) => Err(Failed::invalid(
                "a callback cannot poll, sleep on or free its endpoint; do that after the poll",
            )),
            None => Err(Failed::invalid(
                "only its runtime polls, sleeps on or frees a worker's endpoint",
            )),
        }
    }

    #[inline(always)]
    pub fn with_core<T>(&self, body: impl FnOnce(&mut Core) -> Result<T>) -> Result<T> {
        let Some(mut core) = self.core.get() else {
            return Err(Failed::invalid("a worker's endpoint can be used only in its callbacks"));
        };
        // SAFETY: see the invariant.
        body(unsafe { core.as_mut() })
    }

    /// A connection that has not been through its `CLOSED` event.
    pub fn open_conn(&self, bits: u64) -> Result<ConnId> {
        let conn = conn_id(bits)?;
        Ok(self.records.borrow().connections.get(conn).and(Some(conn)).ok_or(Error::Closed)?)
    }

    /// Records a new connection, and gives its id for C.
    pub fn add_conn(&self, conn: ConnId) -> u64 {
        self.records.borrow_mut().connections.insert(conn, std::ptr::null_mut());
        conn.to_bits()
    }
}

impl Drop for Endpoint {
    fn drop(&mut self) {
        if let Some(core) = self.owned {
            // SAFETY: it is the box that `owning` leaked, and no poll has it borrowed.
            drop(unsafe { Box::from_raw(core.as_ptr()) });
        }
    }
}

/// Runs the body of an exported function that takes an endpoint.
#[inline(always)]
pub fn on_endpoint(
    endpoint: Option<&Endpoint>,
    body: impl FnOnce(&Endpoint, &mut Core) -> Result,
) -> c_int {
    guard(
        #[inline(always)]
        || {
            let endpoint = required(endpoint, "endpoint")?;
            endpoint.with_core(
                #[inline(always)]
                |core| body(endpoint, core),
            )
        },
    )
}

/// The same, for one that takes only a worker's.
pub fn on_worker(
    endpoint: Option<&Endpoint>,
    body: impl FnOnce(&Endpoint, &mut Context<'_>) -> Result,
) -> c_int {
    guard(|| {
        let endpoint = required(endpoint, "endpoint")?;
        let Some(mut context) = endpoint.context.get() else {
            return Err(Failed::invalid("this needs a worker's endpoint, in one of its callbacks"));
        };
        // SAFETY: see the invariant.
        let context = unsafe { context.as_mut() };
        let outcome = body(endpoint, context);
        // That use has outdated `core`.
        context.begin_loan(endpoint);
        outcome
    })
}

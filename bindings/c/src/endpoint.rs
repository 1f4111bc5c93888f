//! An endpoint as C holds it, which its callbacks use while a poll has it borrowed.
//!
//! Invariant: `access` is the one way to the Rust endpoint that may be used now. Whoever borrows
//! through it calls into C only inside [`Endpoint::lend`], which puts a reborrow in its place.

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
    access: Cell<Access>,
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

/// A fourth kind would make each match a jump through a table, which shows in a round trip.
#[derive(Clone, Copy)]
pub enum Access {
    /// The caller's own: a box between polls, and a reborrow of it in the callback of one.
    Own { core: NonNull<Core>, is_polling: bool },
    /// In a worker's callback.
    Working(NonNull<Context<'static>>),
    /// A worker's, between callbacks.
    None,
}

/// What a callback can be given the use of.
pub trait Lender {
    fn core(&mut self) -> &mut Core;
    fn reborrow(&mut self) -> Access;
}

impl Lender for Core {
    #[inline(always)]
    fn core(&mut self) -> &mut Core {
        self
    }

    #[inline(always)]
    fn reborrow(&mut self) -> Access {
        Access::Own { core: self.into(), is_polling: true }
    }
}

impl Lender for Context<'_> {
    #[inline(always)]
    fn core(&mut self) -> &mut Core {
        self
    }

    #[inline(always)]
    fn reborrow(&mut self) -> Access {
        Access::Working(NonNull::from(self).cast())
    }
}

impl Endpoint {
    pub fn owning(core: Core) -> Self {
        let endpoint = Self::for_worker(&core);
        let core = Box::leak(Box::new(core)).into();
        endpoint.access.set(Access::Own { core, is_polling: false });
        endpoint
    }

    pub fn for_worker(core: &Core) -> Self {
        Self {
            access: Cell::new(Access::None),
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
    pub fn lend<T>(&self, lender: &mut impl Lender, callback: impl FnOnce() -> T) -> T {
        let before = self.access.replace(lender.reborrow());
        let result = callback();
        self.access.set(before);
        result
    }

    /// Refuses what a callback must not do to its own endpoint.
    #[inline(always)]
    pub fn check_between_polls(&self) -> Result {
        match self.access.get() {
            Access::Own { is_polling: false, .. } => Ok(()),
            Access::Own { .. } => Err(Failed::invalid(
                "a callback cannot poll, sleep on or free its endpoint; do that after the poll",
            )),
            _ => Err(Failed::invalid(
                "only its runtime polls, sleeps on or frees a worker's endpoint",
            )),
        }
    }

    #[inline(always)]
    pub fn with_core<T>(&self, body: impl FnOnce(&mut Core) -> Result<T>) -> Result<T> {
        let core = match self.access.get() {
            // SAFETY: see the invariant.
            Access::Own { mut core, .. } => unsafe { core.as_mut() },
            // SAFETY: as above.
            Access::Working(mut context) => unsafe { context.as_mut() }.core(),
            Access::None => {
                return Err(Failed::invalid(
                    "a worker's endpoint can be used only in its callbacks",
                ));
            }
        };
        body(core)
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
        if let Access::Own { core, is_polling: false } = self.access.get() {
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
        let Access::Working(mut context) = endpoint.access.get() else {
            return Err(Failed::invalid("this needs a worker's endpoint, in one of its callbacks"));
        };
        // SAFETY: see the invariant.
        body(endpoint, unsafe { context.as_mut() })
    })
}

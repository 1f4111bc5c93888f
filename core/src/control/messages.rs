//! What endpoints and the control thread say to each other.

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, mpsc};
use std::time::{Duration, Instant};

use crossbeam_queue::SegQueue;
use sidelane_polling::Doorbell;
use sidelane_polling::fork::Origin;

use super::Realm;
use super::controller::Controller;
use super::lockstep::Lockstep;
use crate::transport::{AnyLink, Terms, Update};
use crate::wire::WindowKey;
use crate::{CloseReason, ConnId, Error, Peer, Request, Result, Stopper, Window};

/// A connection, request or listener is known to the controller by its serial number.
pub(super) type Command = Box<dyn FnOnce(&mut Controller) + Send>;

pub(crate) struct Established {
    pub(crate) link: AnyLink,
    pub(crate) terms: Terms,
    pub(crate) peer: Peer,
    pub(crate) our_window: Option<Window>,
    pub(crate) their_window: Option<WindowKey>,
}

/// Each worker of a runtime holds this until it has drained. Then the runtime stops.
pub(crate) struct RuntimeDrain {
    pub(crate) doorbells: Vec<Arc<Doorbell>>,
    pub(crate) stopper: Stopper,
}

impl RuntimeDrain {
    /// Has each worker see whether it is done.
    pub(crate) fn ring_all(&self) {
        self.doorbells.iter().for_each(|doorbell| doorbell.ring());
    }
}

impl Drop for RuntimeDrain {
    fn drop(&mut self) {
        self.stopper.stop();
    }
}

pub(crate) enum Notice {
    Request(Request),
    /// From the runtime that owns the endpoint.
    Drain(Duration, Arc<RuntimeDrain>),
    Established(ConnId, Box<Established>),
    /// The connection was never established.
    Failed(ConnId, CloseReason),
    Update(ConnId, Update),
    Withdrawn(Window),
    /// A revoked window has been moved to fresh pages.
    Moved(Window, Result<()>),
}

/// The control thread's queue. Requests and listeners hold it, and may outlive the thread.
pub(crate) struct Commands {
    queue: SegQueue<Command>,
    pub(crate) doorbell: Arc<Doorbell>,
    pub(crate) realm: Arc<Realm>,
    /// A simulation's thread runs only while its caller waits, so that every run is the same.
    pub(super) lockstep: Option<Lockstep>,
    stopped: AtomicBool,
    origin: Origin,
}

impl Commands {
    pub(super) fn new(realm: Realm, doorbell: Arc<Doorbell>, lockstep: Option<Lockstep>) -> Self {
        Self {
            queue: SegQueue::new(),
            doorbell,
            realm: Arc::new(realm),
            lockstep,
            stopped: false.into(),
            origin: Origin::here(),
        }
    }

    /// Fails in a forked child, where the thread does not exist.
    pub(crate) fn check_origin(&self) -> Result<()> {
        if self.origin.is_inherited() { Err(Error::Inherited) } else { Ok(()) }
    }

    pub(crate) fn send(&self, command: impl FnOnce(&mut Controller) + Send + 'static) {
        if self.origin.is_inherited() {
            // What it carries is the parent's to tear down.
            return std::mem::forget(command);
        }
        self.queue.push(Box::new(command));
        self.doorbell.ring();
        if self.stopped.load(Ordering::SeqCst) {
            self.stop();
        }
    }

    /// Blocks for the reply. It is [`Error::Closed`] if the thread has stopped.
    pub(crate) fn ask<T: Send + 'static>(
        &self,
        question: impl FnOnce(&mut Controller) -> T + Send + 'static,
    ) -> Result<T> {
        self.check_origin()?;
        let (reply, answer) = mpsc::sync_channel(1);
        self.send(move |controller| _ = reply.send(question(controller)));
        self.lockstep.iter().for_each(Lockstep::run);
        answer.recv().map_err(|_| Error::Closed)
    }

    /// Lets a simulation's thread run until it has nothing left to do, and says when it next will have.
    pub(crate) fn settle(&self) -> Option<Instant> {
        let lockstep = self.lockstep.as_ref()?;
        if !self.doorbell.is_quiet() || lockstep.has_work(self.realm.clock.now()) {
            lockstep.run();
        }
        lockstep.due()
    }

    pub(super) fn take(&self) -> Option<Command> {
        self.queue.pop()
    }

    /// Drops what is queued, which frees anyone who waits for a reply.
    pub(super) fn stop(&self) {
        self.stopped.store(true, Ordering::SeqCst);
        while self.take().is_some() {}
    }
}

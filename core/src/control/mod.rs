//! The control thread: one for the process, kept off the workers' cores.
//!
//! It drives each transport's set-up, and runs what links must not do on a worker, so that no
//! worker makes a system call to set a connection up or tear it down. Endpoints send it
//! [`Commands`], and it answers with [`Notice`]s through their [`EndpointRef`]s.

mod answer;
mod controller;
mod dial;
mod endpoint_ref;
mod listen;
mod listener;
mod lockstep;
mod meeting;
mod messages;
mod options;
mod party;
mod pins;
mod realm;
mod request;
mod session;

use std::os::fd::AsFd;
use std::sync::{Arc, Mutex, Weak};
use std::thread::JoinHandle;
use std::time::Duration;

pub(crate) use controller::Controller;
pub(crate) use dial::Plan;
pub(crate) use endpoint_ref::EndpointRef;
pub(crate) use listen::Server;
pub use listener::Listener;
use lockstep::Lockstep;
pub(crate) use messages::{Commands, Established, Notice, RuntimeDrain};
pub use options::{ConnectOptions, Hello, ListenOptions, Spread};
pub(crate) use party::{EndpointParty, Party};
pub(crate) use realm::Realm;
pub use request::Request;
use sidelane_polling::Doorbell;
use sidelane_polling::fork::{PerProcess, ProcessBound};

use crate::base::lock;
use crate::base::new_epoll;
use crate::{Clock, Error, Result};

/// How often an endpoint that has deadlines or heartbeats is told the time. It is how late those
/// can be, and how often such an endpoint is woken.
pub(crate) const TICK: Duration = Duration::from_millis(100);

/// Keeps the control thread running. The last handle to drop joins it.
pub(crate) struct Control {
    pub(crate) commands: Arc<Commands>,
    thread: ProcessBound<Option<JoinHandle<()>>>,
}

impl Control {
    pub(crate) fn shared() -> Result<Arc<Self>> {
        static CURRENT: PerProcess<Mutex<Weak<Control>>> = PerProcess::new(Mutex::default);
        let mut current = lock(CURRENT.get());
        if let Some(control) = current.upgrade() {
            return Ok(control);
        }
        let control = Self::private(Realm::new(Clock::system(), None))?;
        *current = Arc::downgrade(&control);
        Ok(control)
    }

    pub(crate) fn private(realm: Realm) -> Result<Arc<Self>> {
        let fail = |cause| Error::os("start the control thread", cause);
        let doorbell = Doorbell::new().map_err(fail)?;
        let epoll = Arc::new(new_epoll([(controller::DOORBELL, doorbell.as_fd())])?);
        let (lockstep, turns) = realm.is_simulated().then(|| Lockstep::new(epoll.clone())).unzip();
        let commands = Arc::new(Commands::new(realm, doorbell, lockstep));
        let theirs = commands.clone();
        let run = move || match turns {
            None => Controller::new(epoll, theirs).run(),
            Some(turns) => Controller::new(epoll, theirs).run_in_turns(turns),
        };
        let thread = sidelane_polling::spawn("sidelane-ctl", run).map_err(fail)?;
        Ok(Arc::new(Self { commands, thread: ProcessBound::new(Some(thread)) }))
    }

    pub(crate) fn is_current(&self) -> bool {
        let thread = self.thread.get().and_then(Option::as_ref);
        thread.is_some_and(|ours| ours.thread().id() == std::thread::current().id())
    }
}

impl Drop for Control {
    fn drop(&mut self) {
        self.commands.send(|controller| controller.is_stopping = true);
        if !self.is_current() {
            self.commands.lockstep.iter().for_each(Lockstep::run);
            let _ = self.thread.get_mut().and_then(Option::take).map(JoinHandle::join);
        }
    }
}

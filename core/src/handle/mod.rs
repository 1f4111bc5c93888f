//! An endpoint for tasks and plain threads: handles that are `Send`, `Sync` and cheap to clone.
//!
//! Every future here is `Send`, runs on any executor, and is safe to drop at any point. A dropped
//! receive loses nothing, a dropped send has sent all of its message or none, and the buffers of a
//! dropped operation are not used again while it is in flight. [`Blocking`] waits for one on a
//! plain thread.
//!
//! ```
//! use std::time::Duration;
//! use sidelane::handle::{Blocking, Handle};
//!
//! # let directory = tempfile::tempdir()?;
//! # let address = format!("shm://{}/echo", directory.path().display());
//! let handle = Handle::spawn(&"[workers]\nidle = 'sleep'\npinning = 'off'".parse()?)?;
//! let (acceptor, patience) = (handle.listen(&address)?, Duration::from_secs(30));
//! let server = std::thread::spawn(move || acceptor.accept().wait(patience)?.recv().wait(patience));
//!
//! let connection = handle.connect(&address).wait(patience)?;
//! connection.send(b"ping").wait(patience)?;
//! assert_eq!(&server.join().unwrap()?.unwrap()[..], b"ping");
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```

mod acceptor;
mod backoff;
mod batching;
mod blocking;
#[cfg(feature = "tokio")]
mod busy;
mod calls;
mod connection;
mod drain;
mod driver;
mod feeds;
mod handoff;
mod hub;
mod inbound;
mod items;
mod legs;
mod lines;
#[cfg(test)]
mod model;
mod one_sided;
mod parcel;
mod pending;
mod queue;
mod relay;
mod renewal;
mod results;
mod served;
mod simulated;
mod state;
mod status;
mod streaming;
mod submitted;
#[cfg(feature = "tokio")]
mod task;
#[cfg(feature = "tokio")]
mod tokio;
mod trays;
mod unread;
mod waiter;
mod windows;
mod worker;

use std::sync::Arc;

pub use acceptor::Acceptor;
pub use blocking::Blocking;
pub use connection::Connection;
pub use driver::Driver;
pub use feeds::{Subscription, Topic, Update};
use hub::Hub;
use lines::{Condition, Size};
pub use served::Call;
pub(crate) use simulated::SimulatedDriver;
pub use status::{Changes, Status};
pub use streaming::CallStream;
#[cfg(all(feature = "tokio", feature = "typed"))]
pub(crate) use task::share_thread;
#[cfg(feature = "tokio")]
pub use tokio::Items;

use crate::stats::Stats;
use crate::{Backing, Buf, ConnectOptions, Result, WorkerReport};

/// An endpoint that runs by itself: on a worker's thread from [`spawn`](Self::spawn), or with the
/// feature `tokio` as a task from `on_tokio`.
///
/// It ends when the last handle to it, or to anything made from it, is dropped. That closes its
/// connections as dropping an [`Endpoint`](crate::Endpoint) does.
#[derive(Clone, derive_more::Debug)]
#[debug("Handle({:?})", self.hub().endpoint.board.name)]
pub struct Handle(Arc<Owner>);

struct Owner {
    hub: Arc<Hub>,
    backing: Backing,
    worker: Option<worker::Thread>,
}

impl Drop for Owner {
    fn drop(&mut self) {
        let driver = {
            let Ok(mut core) = self.hub.lock() else { return };
            core.is_stopping = true;
            core.driver.clone()
        };
        driver.wake();
    }
}

impl Handle {
    /// Connects to an [`Address`](crate::Address). Dropping the future gives the attempt up.
    ///
    /// # Errors
    ///
    /// As [`Endpoint::connect`](crate::Endpoint::connect), and [`Error::Disconnected`](crate::Error::Disconnected) with the
    /// reason if it does not open.
    pub async fn connect(&self, address: impl AsRef<str>) -> Result<Connection> {
        self.connect_with(address, &ConnectOptions::new()).await
    }

    /// As [`connect`](Self::connect), with options. Under [`reconnect`](ConnectOptions::reconnect) it waits
    /// for the first server too, however long that takes.
    ///
    /// # Errors
    ///
    /// As [`connect`](Self::connect).
    pub async fn connect_with(
        &self,
        address: impl AsRef<str>,
        options: &ConnectOptions,
    ) -> Result<Connection> {
        let address = address.as_ref().to_owned();
        let connection = Connection::open(self, None, options.reconnect, |endpoint| {
            endpoint.connect_with(address, options)
        })?;
        connection.opened().await?;
        Ok(connection)
    }

    /// A buffer from the pool, as soon as there is room for it, however long that takes. For a
    /// response use [`Call::alloc`], whose wait ends with the call.
    ///
    /// # Errors
    ///
    /// [`Error::TooLarge`](crate::Error::TooLarge) if there never will be.
    pub async fn alloc(&self, len: usize) -> Result<Buf> {
        self.hub()
            .until(Condition::Pool(Size::of(len)), |core| Ok(core.endpoint()?.alloc(len)?))
            .await
    }

    /// The means for any thread to read the endpoint's counters.
    pub fn stats(&self) -> Stats {
        Stats::of([&self.hub().endpoint.board])
    }

    /// The pages and the NUMA node that the pool really got.
    pub fn backing(&self) -> Backing {
        self.0.backing
    }

    /// What its worker really got, if it has one.
    pub fn worker(&self) -> Option<&WorkerReport> {
        self.0.worker.as_ref().map(|worker| &worker.report)
    }

    fn hub(&self) -> &Arc<Hub> {
        &self.0.hub
    }
}

//! Kernel-bypass, zero-copy messaging: one safe API over RDMA between hosts and over shared memory
//! within one, and over TCP on any other network. The address picks the transport:
//! `rdma://10.0.0.7:7471`, `shm://orders` or `tcp://10.0.0.7:7471`.
//!
//! An [`Endpoint`] owns a pool and its connections, and is polled from your own loop. A
//! [`Runtime`] runs one endpoint and your [`Handler`] on each core that a [`Config`] names. A
//! [`handle`] serves tasks and plain threads, a [`stream`] carries bytes as a socket does, [`stats`]
//! has the counters, and [`testing`] runs handlers with a clock by hand.
//!
//! ```
//! use sidelane::{Config, Endpoint, Event};
//!
//! # let directory = tempfile::tempdir()?;
//! # let address = format!("shm://{}/orders", directory.path().display());
//! let mut endpoint = Endpoint::new(&Config::default())?;
//! endpoint.listen(&address)?;
//! let server = endpoint.connect(&address)?;
//! endpoint.send(server, b"ping")?;
//!
//! let mut received = None;
//! while received.is_none() {
//!     endpoint.wait(None);
//!     endpoint.poll(|endpoint, event| match event {
//!         Event::Request(request) => drop(endpoint.accept(request)),
//!         Event::Message(message) => received = Some(endpoint.keep(message)),
//!         _ => {}
//!     });
//! }
//! assert_eq!(&received.unwrap()[..], b"ping");
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```

#[cfg(not(all(target_os = "linux", target_endian = "little", target_pointer_width = "64")))]
compile_error!("Sidelane needs 64-bit little-endian Linux");

mod base;
mod calls;
mod config;
mod connection;
mod control;
pub mod doctor;
mod endpoint;
#[cfg(any(test, fuzzing))]
#[doc(hidden)]
pub mod fuzzing;
pub mod handle;
mod memory;
#[cfg(doctest)]
mod misuse;
pub mod raw;
mod runtime;
pub mod stats;
pub mod stream;
pub mod testing;
mod topics;
mod transport;
#[cfg(feature = "typed")]
pub mod typed;
mod wire;

pub use base::timers::TimerId;
pub use base::{
    Address, CallError, CallId, Cause, Certificate, CloseReason, ConnId, Credentials, Ending,
    Error, Fallback, FallbackCause, Peer, PerConnection, Refused, Responder, Result, Rights,
    StreamEnd, SubscriptionId, TopicId, Transport,
};
pub use config::{Config, ConfigBuilder, NamedWorker, parse_duration, parse_size};
pub use connection::{Event, KeptMessage, Message};
pub use control::{ConnectOptions, Hello, ListenOptions, Listener, Request, Spread};
pub use endpoint::Endpoint;
pub use memory::{Direct, Payload, Piece, RemoteWindow, Window};
pub use runtime::{Context, Handler, Runtime, WorkerReport};
pub use sidelane_mempool::{self as mempool, Backing, Buf, Pages, Policy, SharedBuf};
pub use sidelane_polling::{self as polling, Clock, Idle, Mailbox, Stopper};
pub use topics::{Lag, SubscribeOptions, Subscriber, TopicOptions};
pub use transport::Outcome;

/// The manual's examples, compiled and run with the doc tests.
#[cfg(doctest)]
#[doc = include_str!("../../README.md")]
#[doc = include_str!("../../docs/guide.md")]
#[doc = include_str!("../../docs/connecting.md")]
#[doc = include_str!("../../docs/auto.md")]
#[doc = include_str!("../../docs/trust.md")]
#[doc = include_str!("../../docs/tls.md")]
#[doc = include_str!("../../docs/calls.md")]
#[doc = include_str!("../../docs/topics.md")]
#[doc = include_str!("../../docs/forwarding.md")]
#[doc = include_str!("../../docs/gateway.md")]
#[doc = include_str!("../../docs/key-value-store.md")]
#[doc = include_str!("../../docs/tensors.md")]
#[doc = include_str!("../../docs/counters.md")]
#[doc = include_str!("../../docs/sockets.md")]
#[cfg_attr(feature = "tokio", doc = include_str!("../../docs/tokio.md"))]
#[cfg_attr(all(feature = "tokio", feature = "typed"), doc = include_str!("../../docs/typed.md"))]
mod manual {}

//! Calls with declared types: a [`Method`] names its request and response once, for both sides, and a
//! [`StreamMethod`] its items too.
//!
//! | | With a [handle](crate::handle) | With an [`Endpoint`](crate::Endpoint) or a [`Handler`](crate::Handler) |
//! | --- | --- | --- |
//! | Call | [`Connection::call_typed`](crate::handle::Connection::call_typed), or a [`Client`] for tower | [`Endpoint::call_typed`](crate::Endpoint::call_typed) |
//! | Serve | [`Server`] | [`Dispatch`] |
//!
//! ```
//! use std::time::Duration;
//! use sidelane::handle::{Blocking, Handle};
//! use sidelane::typed::{Method, Server};
//!
//! const ADD: Method<(u32, u32), u64> = Method::new("sums.add");
//!
//! # let directory = tempfile::tempdir()?;
//! # let address = format!("shm://{}/sums", directory.path().display());
//! let handle = Handle::spawn(&"[workers]\nidle = 'sleep'\npinning = 'off'".parse()?)?;
//! let (acceptor, patience) = (handle.listen(&address)?, Duration::from_secs(30));
//! let server = Server::new().method(ADD, async |(a, b), _| Ok(u64::from(a) + u64::from(b)));
//! std::thread::spawn(move || server.serve(acceptor).wait(Duration::MAX));
//!
//! let connection = handle.connect(&address).wait(patience)?;
//! assert_eq!(connection.call_typed(ADD, &(2, 3), patience).wait(patience)?, 5);
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```

mod bincode;
mod client;
mod codec;
mod context;
mod dispatch;
mod endpoint;
mod failure;
mod method;
mod server;
mod serving;
mod stream_method;
mod streams;
mod tasks;
mod waiting;

pub use bincode::Bincode;
pub use client::Client;
pub use codec::Codec;
pub use context::Context;
pub use dispatch::Dispatch;
pub use failure::Failure;
pub use method::Method;
pub use server::Server;
pub use stream_method::StreamMethod;
pub use streams::{ClientStream, ServerStream};

/// Any error, as tower and codecs pass them.
pub type BoxError = Box<dyn std::error::Error + Send + Sync>;

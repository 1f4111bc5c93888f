//! 9P2000.L on Sidelane: a [`Server`] that Linux mounts over RDMA or TCP, and a [`Client`] whose
//! file data moves by one-sided transfers over RDMA or shared memory, and in plain 9P over TCP.
//!
//! ```
//! use sidelane_ninep::{Client, Server, ServerOptions};
//!
//! # let scratch = tempfile::tempdir()?;
//! # let (export, copy) = (scratch.path().join("export"), scratch.path().join("copy"));
//! # std::fs::create_dir(&export)?;
//! # let address = format!("shm://{}/files", scratch.path().display());
//! std::fs::write(export.join("notes"), "hello")?;
//! let server = Server::bind(&export, &[&address], &ServerOptions::new())?;
//! let stopper = server.stopper();
//! let serving = std::thread::spawn(move || server.run(|notice| eprintln!("{notice}")));
//!
//! let mut client = Client::connect(&address)?;
//! client.get("notes", &copy)?;
//! assert_eq!(std::fs::read(&copy)?, b"hello");
//!
//! stopper.stop();
//! serving.join().unwrap();
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```

mod client;
mod error;
mod files;
mod framed;
mod plain;
mod server;
#[cfg(test)]
mod tests;
mod wire;

pub use client::{Client, ClientOptions, Entry, Progress, Summary};
pub use error::{Error, Printable, Result};
pub use ipnet::IpNet;
pub use server::{Server, ServerOptions, Stopper};
#[cfg(fuzzing)]
#[doc(hidden)]
pub use wire::check_round_trip;

/// The manual's example, compiled with the doc tests.
#[cfg(doctest)]
#[doc = include_str!("../../../docs/9p.md")]
mod manual {}

/// The transport of an address, if 9P is carried over it.
fn transport_of(address: &str) -> sidelane::Result<sidelane::Transport> {
    use sidelane::Transport::{Rdma, Shm, Tcp};
    let parsed: sidelane::Address = address.parse()?;
    let why = match parsed.transport() {
        Tcp if parsed.service().is_some() => "9P over TCP takes no service name".to_owned(),
        transport @ (Shm | Rdma | Tcp) => return Ok(transport),
        other => format!(
            "9P is not carried over {other}; use shm://NAME, tcp://HOST:PORT or rdma://HOST:PORT"
        ),
    };
    Err(sidelane::Error::Invalid(format!("address {address:?}: {why}")))
}
